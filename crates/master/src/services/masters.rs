//! The `Masters` service: the members of the group, and backups.

use std::sync::{Arc, Weak};

use allot_proto::v1::{self, masters_server::Masters};
use allot_store::{Entry, Store};
use tokio::sync::Semaphore;
use tonic::{Request, Response, Status};

use super::{Answer, invalid, streams};
use crate::access::Caller;
use crate::archive;
use crate::content::{ContentKeeper, on_disk};
use crate::engine_handle::EngineHandle;
use crate::replication::{self, Group, RaftTerm};

/// The most backups being sent at once. Each holds the records in memory.
const BACKUPS: usize = 4;

/// Where the leader finds all of the cluster's records.
pub(crate) enum Records {
    /// Weak, so that a connection that lingers does not keep the data directory locked.
    Local(Weak<Store>),
    Replicated(RaftTerm),
    /// This master does not lead.
    Elsewhere,
}

impl Records {
    /// The records at one moment, with every change that was acknowledged before the call.
    async fn read(&self) -> Result<Vec<Entry>, Status> {
        match self {
            Self::Local(store) => {
                let store = store.upgrade().ok_or_else(crate::engine_handle::stopping)?;
                let entries = crate::master::blocking(move || Ok(store.entries()?)).await;
                entries
                    .map(replication::without_raft_keys)
                    .map_err(|why| Status::internal(why.to_string()))
            }
            Self::Replicated(term) => {
                term.records().await.map_err(|_| crate::engine_handle::stopping())
            }
            Self::Elsewhere => Err(crate::engine_handle::stopping()),
        }
    }
}

pub(crate) struct MastersService {
    pub(crate) group: Option<Arc<Group>>,
    /// This master's address, if it leads.
    pub(crate) address: String,
    pub(crate) records: Records,
    engine: Option<EngineHandle>,
    content: Option<ContentKeeper>,
    backups: Arc<Semaphore>,
}

impl MastersService {
    pub(crate) fn new(
        group: Option<Arc<Group>>,
        address: String,
        records: Records,
        leading: Option<(EngineHandle, ContentKeeper)>,
    ) -> Self {
        let (engine, content) = leading.unzip();
        Self {
            group,
            address,
            records,
            engine,
            content,
            backups: Arc::new(Semaphore::new(BACKUPS)),
        }
    }

    /// Records an action in the process's log and in the event log. A leader that has just removed
    /// itself has no event log any more.
    async fn log(&self, caller: Caller, what: &'static str, description: String) {
        tracing::info!("an operator {description}");
        if let Some(engine) = &self.engine {
            let _ = engine
                .command(caller.on_behalf(allot_core::Command::Log { what, description }), 0)
                .await;
        }
    }

    async fn change(&self, caller: Caller, address: &str, adds: bool) -> Result<(), Status> {
        let masters: allot_proto::Masters = address.parse().map_err(invalid)?;
        let [address] = masters.addresses() else {
            return Err(Status::invalid_argument("name one master at a time"));
        };
        let group = self.group.clone().ok_or_else(|| {
            Status::failed_precondition(
                "this is a single master; to make a group, restart it with --peers, and start the \
                 others with the same list and empty data directories",
            )
        })?;
        if let Some(content) = self.content.as_ref().filter(|_| !adds) {
            content.check_removal(address).await?;
        }
        group.change(address.clone(), adds).await?;
        let (what, verb) =
            if adds { ("add_master", "added") } else { ("remove_master", "removed") };
        self.log(caller, what, format!("{verb} master {address}")).await;
        Ok(())
    }
}

#[tonic::async_trait]
impl Masters for MastersService {
    type SaveBackupStream = streams::Stream<v1::BackupPart>;

    async fn find_leader(
        &self,
        _: Request<v1::FindLeaderRequest>,
    ) -> Answer<v1::FindLeaderResponse> {
        Ok(Response::new(v1::FindLeaderResponse {}))
    }

    async fn list_masters(
        &self,
        _: Request<v1::ListMastersRequest>,
    ) -> Answer<v1::ListMastersResponse> {
        let masters = match &self.group {
            Some(group) => group.list().await,
            None => vec![v1::MasterView {
                address: self.address.clone(),
                state: v1::MasterState::Leader.into(),
                lag: Some(0),
                version: env!("CARGO_PKG_VERSION").into(),
                problem: String::new(),
            }],
        };
        Ok(Response::new(v1::ListMastersResponse { masters }))
    }

    async fn add_master(
        &self,
        request: Request<v1::AddMasterRequest>,
    ) -> Answer<v1::AddMasterResponse> {
        self.change(Caller::of(&request)?, &request.get_ref().address, true).await?;
        Ok(Response::new(v1::AddMasterResponse {}))
    }

    async fn remove_master(
        &self,
        request: Request<v1::RemoveMasterRequest>,
    ) -> Answer<v1::RemoveMasterResponse> {
        self.change(Caller::of(&request)?, &request.get_ref().address, false).await?;
        Ok(Response::new(v1::RemoveMasterResponse {}))
    }

    async fn save_backup(
        &self,
        request: Request<v1::SaveBackupRequest>,
    ) -> Answer<Self::SaveBackupStream> {
        let turn = self.backups.clone().try_acquire_owned().map_err(|_| {
            Status::unavailable(format!("{BACKUPS} backups are being saved; try again later"))
        })?;
        // The archive first: the records then have the pages that it lacks.
        let archive = match self.engine.as_ref().and_then(EngineHandle::archive) {
            Some(term) => Some(term.archive.freeze().await?),
            None => None,
        };
        let records = self.records.read().await?;
        if archive.as_ref().is_some_and(|it| Some(it.position) < archive::first_in(&records)) {
            return Err(Status::unavailable("the leader's archive is behind; try again later"));
        }
        let content = self.content.as_ref().ok_or_else(crate::engine_handle::stopping)?;
        content.catch_up().await?;
        self.log(Caller::of(&request)?, "save_backup", "read a backup".into()).await;
        let archive = archive.map(|it| (it.length, it.parts()));
        let store = content.store.clone();
        let parts = on_disk(move || Ok(crate::backup::parts(records, archive, store))).await?;
        Ok(Response::new(streams::of_parts(parts, move |data| {
            let _held_by_the_stream = &turn;
            v1::BackupPart { data }
        })))
    }
}
