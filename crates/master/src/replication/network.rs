//! The Raft calls that this member makes to the others.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use allot_proto::store::replication_client::ReplicationClient;
use allot_proto::store::{self as stored, Addressee, Greeting};
use allot_proto::{Channel, Credentials, LocalUsers, Route};
use openraft::error::{Fatal, RPCError, RaftError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{Backoff, RPCOption};
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, VoteRequest, VoteResponse,
};
use openraft::{BasicNode, RaftNetwork, RaftNetworkFactory, Snapshot};
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tonic::Status;
use tracing::info;

use super::state::SnapshotData;
use super::{Types, Vote, wire};
use crate::FORMAT;
use crate::secrets::Keyring;
use crate::tls::Tls;

const PART_BYTES: usize = 1 << 20;
const INSTALL_TIMEOUT: Duration = Duration::from_secs(600);
const RETRY_PAUSE: Duration = Duration::from_millis(200);

type CallError = RPCError<u64, BasicNode, RaftError<u64>>;

/// One connection to each address.
#[derive(Clone)]
pub struct Network {
    channels: Arc<Mutex<HashMap<String, Channel>>>,
    tls: Option<Arc<Tls>>,
    /// Without TLS, the local users who may run a member.
    users: LocalUsers,
    pub(super) keyring: Arc<Keyring>,
}

impl Network {
    pub(crate) fn new(tls: Option<Arc<Tls>>, users: LocalUsers, keyring: Arc<Keyring>) -> Self {
        Self { channels: Arc::default(), tls, users, keyring }
    }

    /// The same network, with connections of its own.
    pub(super) fn apart(&self) -> Self {
        Self { channels: Arc::default(), ..self.clone() }
    }

    fn client(&self, address: &str) -> Result<ReplicationClient<Channel>, Status> {
        let mut channels = self.channels.lock();
        if let Some(channel) = channels.get(address) {
            return Ok(ReplicationClient::new(channel.clone()));
        }
        let plain = || Credentials::none().with_master_users(self.users.clone());
        let credentials = self.tls.as_deref().map_or_else(plain, Tls::peer_credentials);
        let route = Route::new(address, &credentials);
        let channel =
            route.map_err(|why| Status::invalid_argument(why.to_string()))?.connect_lazy();
        channels.insert(address.into(), channel.clone());
        Ok(ReplicationClient::new(channel))
    }

    /// Makes one call. After a failure the next call reconnects, because TCP on the old connection
    /// would keep backing off long after the network has recovered.
    pub(super) async fn call<T, F: Future<Output = Result<tonic::Response<T>, Status>>>(
        &self,
        address: &str,
        time_limit: Duration,
        call: impl FnOnce(ReplicationClient<Channel>) -> F,
    ) -> Result<T, Status> {
        let silence =
            |_| Err(Status::deadline_exceeded(format!("no answer within {time_limit:?}")));
        let answer = timeout(time_limit, call(self.client(address)?)).await.unwrap_or_else(silence);
        answer
            .map(tonic::Response::into_inner)
            .inspect_err(|_| drop(self.channels.lock().remove(address)))
    }

    pub async fn greet(&self, address: &str, time_limit: Duration) -> Result<Greeting, Status> {
        let greet =
            async |mut client: ReplicationClient<_>| client.greet(stored::GreetRequest {}).await;
        self.call(address, time_limit, greet).await
    }

    /// Greets all addresses concurrently. Each answer comes with the index of its address.
    pub fn greet_each<'a>(
        &self,
        addresses: impl Iterator<Item = &'a String>,
        time_limit: Duration,
    ) -> JoinSet<(usize, Result<Greeting, Status>)> {
        let greet = |(index, address): (usize, &String)| {
            let network = self.clone();
            let address = address.clone();
            async move { (index, network.greet(&address, time_limit).await) }
        };
        addresses.enumerate().map(greet).collect()
    }

    pub async fn greet_all<'a>(
        &self,
        addresses: impl Iterator<Item = &'a String>,
        time_limit: Duration,
    ) -> Vec<Result<Greeting, Status>> {
        let mut answers = self.greet_each(addresses, time_limit).join_all().await;
        answers.sort_by_key(|&(index, _)| index);
        answers.into_iter().map(|(_, answer)| answer).collect()
    }
}

/// Why a call failed, using the root cause and not tonic's generic message.
pub fn cause(status: &Status) -> String {
    if status.code() == tonic::Code::Unimplemented {
        return "it runs without --peers, as a cluster of its own".into();
    }
    std::error::Error::source(status)
        .map_or_else(|| status.message().into(), allot_proto::root_cause)
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Link;

    async fn new_client(&mut self, node: u64, at: &BasicNode) -> Link {
        let to = Some(Addressee { node, format: FORMAT.version });
        Link { network: self.clone(), to, address: at.addr.clone(), is_down: false }
    }
}

pub struct Link {
    network: Network,
    to: Option<Addressee>,
    address: String,
    is_down: bool,
}

impl Link {
    /// Logs when calls begin to fail, and when they succeed again.
    fn log_state<T>(&mut self, answer: Result<T, Status>) -> Result<T, Unreachable> {
        match (&answer, std::mem::replace(&mut self.is_down, answer.is_err())) {
            (Err(why), false) => {
                tracing::warn!("cannot replicate to {}: {}", self.address, cause(why))
            }
            (Ok(_), true) => info!("replicating to {} again", self.address),
            _ => {}
        }
        answer.map_err(|why| Unreachable::new(&why))
    }
}

impl RaftNetwork<Types> for Link {
    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        option: RPCOption,
    ) -> Result<AppendEntriesResponse<u64>, CallError> {
        let request = stored::AppendRequest {
            to: self.to,
            vote: Some(wire::write_vote(request.vote)),
            previous: request.prev_log_id.map(wire::write_id),
            entries: request.entries.into_iter().map(wire::write_entry).collect(),
            committed: request.leader_commit.map(wire::write_id),
            secrets_keys: self.network.keyring.shared(),
        };
        // Time out just before openraft would cancel the call, so that the failure is logged.
        let time_limit = option.hard_ttl().mul_f32(0.95);
        let append = async |mut client: ReplicationClient<_>| client.append(request).await;
        let answer = self.network.call(&self.address, time_limit, append).await;
        Ok(match self.log_state(answer)? {
            it if it.higher_vote.is_some() => {
                AppendEntriesResponse::HigherVote(wire::read_vote(it.higher_vote))
            }
            it if it.conflict => AppendEntriesResponse::Conflict,
            _ => AppendEntriesResponse::Success,
        })
    }

    async fn vote(
        &mut self,
        request: VoteRequest<u64>,
        option: RPCOption,
    ) -> Result<VoteResponse<u64>, CallError> {
        let request = stored::ElectRequest {
            to: self.to,
            vote: Some(wire::write_vote(request.vote)),
            last_log: request.last_log_id.map(wire::write_id),
        };
        let elect = async |mut client: ReplicationClient<_>| client.elect(request).await;
        let answer = self.network.call(&self.address, option.hard_ttl(), elect).await;
        let answer = answer.map_err(|why| Unreachable::new(&why))?;
        let last_log = answer.last_log.map(wire::read_id);
        Ok(VoteResponse::new(wire::read_vote(answer.vote), last_log, answer.granted))
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot<Types>,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<u64>, StreamingError<Types, Fatal<u64>>> {
        tokio::select! {
            closed = cancel => Err(closed.into()),
            answer = self.install(vote, *snapshot.snapshot) => Ok(self.log_state(answer)?),
        }
    }

    fn backoff(&self) -> Backoff {
        Backoff::new(std::iter::repeat(RETRY_PAUSE))
    }
}

impl Link {
    /// Sends the latest snapshot, which may be newer than the one that openraft asked for.
    async fn install(
        &self,
        vote: Vote,
        data: SnapshotData,
    ) -> Result<SnapshotResponse<u64>, Status> {
        // Check first that the member is up, because reading all records is expensive.
        let greeting = self.network.greet(&self.address, Duration::from_secs(3)).await?;
        super::service::check_addressee(self.to, greeting.node, greeting.format)?;
        let SnapshotData::Stored(state) = data else {
            return Err(Status::internal("the snapshot is not this member's own"));
        };
        let (checkpoint, records) =
            state.latest_snapshot().await.map_err(|why| Status::internal(why.to_string()))?;
        info!("sending {} records to {}", records.len(), self.address);
        let mut parts = Vec::new();
        let mut part = stored::SnapshotPart {
            to: self.to,
            vote: Some(wire::write_vote(vote)),
            checkpoint: Some((&checkpoint).into()),
            secrets_keys: self.network.keyring.shared(),
            ..Default::default()
        };
        let mut bytes = 0;
        for (key, value) in records {
            bytes += key.len() + value.len();
            part.records.push(stored::Write { key, value: Some(value) });
            if bytes >= PART_BYTES {
                parts.push(std::mem::take(&mut part));
                bytes = 0;
            }
        }
        parts.push(stored::SnapshotPart { is_last: true, ..part });
        let install = async |mut client: ReplicationClient<_>| {
            client.install(tokio_stream::iter(parts)).await
        };
        let answer = self.network.call(&self.address, INSTALL_TIMEOUT, install).await?;
        Ok(SnapshotResponse::new(wire::read_vote(answer.vote)))
    }
}
