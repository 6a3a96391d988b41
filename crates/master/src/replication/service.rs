//! The calls that this member serves to the others.

use std::sync::Arc;
use std::time::SystemTime;

use allot_proto::store::replication_server::{Replication, ReplicationServer};
use allot_proto::store::{self as stored, Addressee};
use openraft::raft::{AppendEntriesRequest, AppendEntriesResponse, VoteRequest};
use tonic::{Request, Response, Status, Streaming};

use super::content::{KEYS_PER_MESSAGE, read_key, read_keys, write_keys};
use super::{Group, RAFT_PREFIX, Raft, state, wire};
use crate::FORMAT;
use crate::content::on_disk;
use crate::services::{Answer, streams};

/// Far above the size of a request, which exceeds its target size by at most one record.
const REQUEST_BYTES: usize = 16 << 20;

pub(crate) struct Service(Arc<Group>);

pub(crate) fn service(group: Arc<Group>) -> ReplicationServer<Service> {
    ReplicationServer::new(Service(group)).max_decoding_message_size(REQUEST_BYTES)
}

/// Refuses a call meant for another node id. A master that has lost its disk has a new id, and must
/// not act for the old one, whose votes it has forgotten.
pub(super) fn check_addressee(to: Option<Addressee>, node: u64, format: u32) -> Result<(), Status> {
    let to = to.unwrap_or_default();
    if to.node != node {
        Err(Status::failed_precondition(super::members::REPLACED))
    } else if to.format != format {
        Err(Status::failed_precondition(format!(
            "it stores format {format}, and the caller format {}; run the same release on both",
            to.format
        )))
    } else {
        Ok(())
    }
}

fn stopped(error: impl ToString) -> Status {
    Status::unavailable(error.to_string())
}

fn check_writes(writes: &[stored::Write]) -> Result<(), Status> {
    let is_bad = |it: &stored::Write| {
        it.key.starts_with(RAFT_PREFIX) || it.key.len() > allot_store::KEY_BYTES
    };
    if writes.iter().any(is_bad) {
        Err(Status::invalid_argument("a key is not that of a cluster's record"))
    } else {
        Ok(())
    }
}

impl Service {
    fn raft(&self, to: Option<Addressee>) -> Result<&Raft, Status> {
        check_addressee(to, self.0.node, FORMAT.version)?;
        self.0.raft.get().ok_or_else(|| stopped("it is still starting"))
    }

    /// Stores the leader's keys before its entries, so that a member that has a secret can read it.
    async fn store_keys(&self, shared: &[Vec<u8>]) -> Result<(), Status> {
        let lacking = self.0.network.keyring.lacking(shared);
        if lacking.is_empty() {
            return Ok(());
        }
        let keyring = self.0.network.keyring.clone();
        crate::master::blocking(move || keyring.add(&lacking)).await.map_err(stopped)
    }
}

#[tonic::async_trait]
impl Replication for Service {
    type CopyArchiveStream = streams::Stream<stored::FilePart>;
    type CopyContentStream = streams::Stream<stored::FilePart>;
    type ListContentStream =
        tokio_stream::Iter<std::vec::IntoIter<Result<stored::ContentKeys, Status>>>;

    async fn copy_archive(
        &self,
        _: Request<stored::CopyArchiveRequest>,
    ) -> Answer<Self::CopyArchiveStream> {
        let archive = self.0.archive().ok_or_else(|| stopped("it keeps no archive"))?;
        let parts = archive.freeze().await?.parts().chain([Ok(Vec::new())]);
        Ok(Response::new(streams::of_parts(parts, |data| stored::FilePart { data })))
    }

    async fn list_content(
        &self,
        request: Request<stored::ContentKeys>,
    ) -> Answer<Self::ListContentStream> {
        let store = &self.0.content;
        let mut keys = read_keys(request.into_inner())?;
        if keys.is_empty() {
            keys.extend(store.list().into_keys());
        } else {
            keys.retain(|key| store.has(key));
        }
        let pages = Vec::from_iter(keys.chunks(KEYS_PER_MESSAGE).map(write_keys).map(Ok));
        Ok(Response::new(tokio_stream::iter(pages)))
    }

    async fn copy_content(
        &self,
        request: Request<stored::CopyContentRequest>,
    ) -> Answer<Self::CopyContentStream> {
        let key = read_key(request.into_inner().key)?;
        if !self.0.content.has(&key) {
            return Err(Status::not_found("it no longer has the content"));
        }
        let parts = self.0.content.parts(key, 0).chain([Ok(Vec::new())]);
        Ok(Response::new(streams::of_parts(parts, |data| stored::FilePart { data })))
    }

    async fn hold_content(
        &self,
        request: Request<stored::HoldContentRequest>,
    ) -> Answer<stored::HoldContentResponse> {
        let stored::HoldContentRequest { to, key, from } = request.into_inner();
        check_addressee(to, self.0.node, FORMAT.version)?;
        let key = read_key(key)?;
        let store = self.0.content.clone();
        let held = key.clone();
        if !on_disk(move || store.touch(&held, SystemTime::now())).await? {
            // A copy needs no node id, because the bytes are verified.
            self.0.content_peer(0, from).copy(key).await?;
        }
        Ok(Response::new(stored::HoldContentResponse {}))
    }

    async fn remove_content(
        &self,
        request: Request<stored::ContentKeys>,
    ) -> Answer<stored::RemoveContentResponse> {
        let keys = read_keys(request.into_inner())?;
        let store = self.0.content.clone();
        let remove = move |key| store.remove_unless_leased(&key, SystemTime::now()).map(drop);
        on_disk(move || keys.into_iter().try_for_each(remove)).await?;
        Ok(Response::new(stored::RemoveContentResponse {}))
    }

    async fn greet(&self, _: Request<stored::GreetRequest>) -> Answer<stored::Greeting> {
        Ok(Response::new(self.0.greeting()))
    }

    async fn append(
        &self,
        request: Request<stored::AppendRequest>,
    ) -> Answer<stored::AppendResponse> {
        let request = request.into_inner();
        let raft = self.raft(request.to)?;
        self.store_keys(&request.secrets_keys).await?;
        for entry in &request.entries {
            if let Some(stored::log_entry::Payload::Changes(changes)) = &entry.payload {
                check_writes(&changes.writes)?;
            }
        }
        let entries = request.entries.into_iter().map(wire::read_entry);
        let request = AppendEntriesRequest {
            vote: wire::read_vote(request.vote),
            prev_log_id: request.previous.map(wire::read_id),
            entries: entries.collect::<Result<_, _>>().map_err(Status::invalid_argument)?,
            leader_commit: request.committed.map(wire::read_id),
        };
        let mut response = stored::AppendResponse::default();
        match raft.append_entries(request).await.map_err(stopped)? {
            AppendEntriesResponse::HigherVote(vote) => {
                response.higher_vote = Some(wire::write_vote(vote))
            }
            answer => {
                response.conflict = answer.is_conflict();
                self.0.note_leader();
            }
        }
        Ok(Response::new(response))
    }

    async fn elect(&self, request: Request<stored::ElectRequest>) -> Answer<stored::ElectResponse> {
        let request = request.into_inner();
        let vote =
            VoteRequest::new(wire::read_vote(request.vote), request.last_log.map(wire::read_id));
        let answer = self.raft(request.to)?.vote(vote).await.map_err(stopped)?;
        Ok(Response::new(stored::ElectResponse {
            vote: Some(wire::write_vote(answer.vote)),
            granted: answer.vote_granted,
            last_log: answer.last_log_id.map(wire::write_id),
        }))
    }

    async fn install(
        &self,
        request: Request<Streaming<stored::SnapshotPart>>,
    ) -> Answer<stored::InstallResponse> {
        let mut parts = request.into_inner();
        let mut next = async || {
            parts.message().await?.ok_or_else(|| Status::aborted("the snapshot is cut short"))
        };
        let mut part = next().await?;
        let raft = self.raft(part.to)?;
        self.store_keys(&part.secrets_keys).await?;
        let vote = wire::read_vote(part.vote);
        let checkpoint =
            part.checkpoint.take().ok_or_else(|| Status::invalid_argument("no checkpoint"))?;
        let mut records = Vec::new();
        loop {
            check_writes(&part.records)?;
            records
                .extend(part.records.into_iter().map(|it| (it.key, it.value.unwrap_or_default())));
            if part.is_last {
                break;
            }
            part = next().await?;
        }
        tracing::info!("catching up from a snapshot of {} records", records.len());
        let snapshot = state::snapshot(
            &checkpoint.into(),
            self.0.state().ok_or_else(|| stopped("it is still starting"))?.received(records),
        );
        let answer = raft.install_full_snapshot(vote, snapshot).await.map_err(stopped)?;
        Ok(Response::new(stored::InstallResponse { vote: Some(wire::write_vote(answer.vote)) }))
    }
}
