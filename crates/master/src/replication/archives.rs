//! Keeps the members' archives alike: copies one that has a gap, and tells the leader's recorder how
//! far they all are.

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allot_proto::store::replication_client::ReplicationClient;
use allot_proto::store::{CopyArchiveRequest, Greeting};
use tokio::time::sleep;
use tonic::Status;
use tracing::{info, warn};

use super::copies::{self, PART_TIMEOUT};
use super::network::cause;
use super::{Group, blocking};
use crate::archive::Archive;

const POLL: Duration = Duration::from_secs(1);
/// A gap waits this long for a member that does not answer, and might fill it.
const WAIT_FOR_SILENT: Duration = Duration::from_secs(600);

/// What a member says of its archive.
struct Member {
    address: String,
    is_voter: bool,
    /// `None` if it does not answer, and `Some(None)` if it cannot keep an archive.
    position: Option<Option<u64>>,
}

/// Every member that answers, and a majority of the voters, have the entries before this one.
fn common_position(members: &[Member]) -> u64 {
    let voters = members.iter().filter(|it| it.is_voter);
    let has_majority = 2 * voters.clone().filter_map(|it| it.position).count() > voters.count();
    let lowest = members.iter().filter_map(|it| it.position).min().flatten();
    lowest.filter(|_| has_majority).unwrap_or(0)
}

impl Group {
    async fn archives(&self) -> Vec<Member> {
        let membership = self.membership();
        let answers = self.greet_members(&membership).await;
        let own = self.archive().map(|it| it.position());
        let member = |(node, answer): (u64, Result<Greeting, Status>)| {
            let said = answer.ok().filter(|it| it.node == node).map(|it| it.archive_position);
            Member {
                address: membership.get_node(&node).map(|it| it.addr.clone()).unwrap_or_default(),
                is_voter: membership.voter_ids().any(|it| it == node),
                // A member may be unable to reach its own address.
                position: if node == self.node { Some(own) } else { said },
            }
        };
        answers.into_iter().map(member).collect()
    }

    /// Release 0.1 cannot lead a cluster that has an archive.
    pub async fn can_all_keep_archives(&self) -> bool {
        self.archives().await.iter().all(|it| it.position.flatten().is_some())
    }

    /// The leader's part. It returns when a cluster without an archive is ready to begin one.
    pub async fn watch_archives(&self, has_archive: bool) {
        loop {
            sleep(POLL).await;
            match self.archive() {
                Some(own) if has_archive => {
                    own.set_position_of_others(common_position(&self.archives().await))
                }
                Some(_) if self.can_all_keep_archives().await => return,
                _ => {}
            }
        }
    }

    /// Every member's part. It never returns.
    pub(super) async fn fill_gaps(self: Arc<Self>, own: Arc<Archive>) {
        let mut progress = own.progress();
        loop {
            let _ = progress.wait_for(|it| it.has_gap).await;
            let began = Instant::now();
            while progress.borrow().has_gap {
                if let Err(why) = self.fill_gap(&own, began.elapsed() >= WAIT_FOR_SILENT).await {
                    warn!("cannot copy another master's archive: {}", cause(&why));
                    sleep(10 * POLL).await;
                }
                sleep(POLL).await;
            }
        }
    }

    async fn fill_gap(&self, own: &Archive, has_waited: bool) -> Result<(), Status> {
        let members = self.archives().await;
        let furthest = members.iter().max_by_key(|it| it.position.flatten());
        match furthest {
            Some(it) if it.position.flatten() > Some(own.position()) => {
                info!("copying the archive of {}", it.address);
                self.download(&it.address, own).await?;
                own.replace().await
            }
            Some(_) if has_waited || members.iter().all(|it| it.position.is_some()) => {
                own.skip_gap().await
            }
            _ => Ok(()),
        }
    }

    async fn download(&self, address: &str, own: &Archive) -> Result<(), Status> {
        let copy = async |mut client: ReplicationClient<_>| {
            client.copy_archive(CopyArchiveRequest {}).await
        };
        let parts = self.network.call(address, PART_TIMEOUT, copy).await?;
        let path = own.incoming_path();
        let file = copies::receive(parts, blocking(move || File::create(path)).await?).await?;
        Ok(blocking(move || file.sync_all()).await?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_stay_until_a_majority_and_everyone_who_answers_has_them() {
        let position = |positions: &[Option<u64>], voters| {
            let member = |(at, position): (usize, &Option<u64>)| Member {
                address: String::new(),
                is_voter: at < voters,
                position: position.map(Some),
            };
            common_position(&Vec::from_iter(positions.iter().enumerate().map(member)))
        };
        assert_eq!(position(&[Some(9), Some(7), Some(8)], 3), 7);
        assert_eq!(position(&[Some(9), None, Some(8)], 3), 8);
        assert_eq!(position(&[Some(9), None, None, Some(9)], 3), 0);
        assert_eq!(position(&[Some(9), Some(9), Some(9), Some(1)], 3), 1);
    }
}
