//! Content: the files that are sent with tasks, kept by owner and hash outside the cluster's records.
//!
//! | File | Job |
//! |---|---|
//! | `store`, `draft` | One master's files |
//! | `keeper` | The leader's part: what clients and agents may ask of it |
//! | `uploads` | The uploads in progress |
//! | `needs` | Which content a task or a note still needs |
//! | `eviction` | Quotas, free disk space, and age |
//! | `mirror` | Making the other members' files like the leader's |
//!
//! Nothing about content is stored in the records. So each use gives it a *lease*, a few minutes in
//! which no master removes it. That covers the time until a task or a note names it, and whatever a
//! deposed leader may still decide.

mod draft;
mod eviction;
mod keeper;
mod mirror;
mod needs;
mod store;
#[cfg(test)]
mod tests;
mod uploads;

use std::io::{self, ErrorKind};

use allot_model::{ContentId, ErrorCode, Principal, Refusal, RefusalKind};
use tonic::Status;

pub(crate) use self::keeper::ContentKeeper;
pub(crate) use self::needs::needed_by_records;
pub(crate) use self::store::ContentStore;

/// `None` on a master without credentials.
pub(crate) type Owner = Option<Principal>;

/// The same bytes of two owners are two items, so that neither can learn what the other has.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Key {
    pub owner: Owner,
    pub id: ContentId,
}

/// No principal has this name.
const NOBODY: &str = "-";

impl Key {
    /// The owner as it is written in paths, backups and calls between masters.
    pub fn owner_name(&self) -> &str {
        self.owner.as_ref().map_or(NOBODY, Principal::as_str)
    }

    pub fn named(owner: &str, id: ContentId) -> Option<Self> {
        let owner = (owner != NOBODY).then(|| owner.parse()).transpose().ok()?;
        Some(Self { owner, id })
    }
}

/// Not `RESOURCE_EXHAUSTED`, which clients take as a reason to try again at once.
fn no_room(why: String) -> Status {
    let refusal = Refusal::new(RefusalKind::Conflict, why).with_code(ErrorCode::LimitExceeded);
    allot_proto::status_of(refusal.about(Some("files")))
}

/// Runs a call to the store off the runtime's threads. It goes on if its caller is cancelled.
pub(crate) async fn on_disk<T: Send + 'static>(
    call: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T, Status> {
    let outcome = tokio::task::spawn_blocking(call).await;
    outcome.unwrap_or_else(|why| Err(io::Error::other(why))).map_err(|error| match error.kind() {
        ErrorKind::InvalidData => Status::invalid_argument(error.to_string()),
        ErrorKind::StorageFull => no_room(error.to_string()),
        _ => Status::internal(format!("the master cannot store content: {error}")),
    })
}
