//! Finds the executor that is making a call, and checks that the caller really is that executor.
//!
//! A caller without a token is accepted if its Unix user is on the allowed list, or if one of the
//! executor's processes owns the socket. Running as the executor's user is not enough, because
//! other principals' tasks may run as that user too.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use allot_agent::gateway::{AgentHandle, TaskTable, TaskView};
use allot_model::TaskId;
use allot_proto::OpenSocket;
use axum::http::StatusCode;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use crate::http::Failure;

/// An executor may call before the agent has heard that it started, and knows its processes.
const START_TIMEOUT: Duration = Duration::from_secs(5);
const START_POLL: Duration = Duration::from_millis(20);

/// The evidence of who a caller is.
#[derive(Clone)]
pub enum Proof {
    /// The value of `MESOS_EXECUTOR_AUTHENTICATION_TOKEN`.
    Secret(String),
    /// The local user that made the connection. Root may act for any executor.
    User(u32),
    /// A process of this executor owns the socket.
    Process(TaskId),
}

/// The Mesos ids that a call names, and its proof.
#[derive(Clone)]
pub struct Caller {
    pub framework: String,
    pub executor: String,
    pub proof: Proof,
}

pub fn unauthorized() -> Failure {
    let why = "call from one of the executor's own processes, or send \
               MESOS_EXECUTOR_AUTHENTICATION_TOKEN as a bearer token";
    Failure(StatusCode::UNAUTHORIZED, why.into())
}

impl Proof {
    fn fits(&self, executor: &TaskView) -> bool {
        executor.record.gateway.as_ref().is_some_and(|record| match self {
            Self::Secret(secret) => executor.record.has_secret(secret),
            Self::User(uid) => *uid == 0 || *uid == record.uid,
            Self::Process(id) => id == executor.id,
        })
    }

    pub async fn fits_any_executor(self, agent: &AgentHandle) -> Result<bool, Failure> {
        Ok(agent.with_state(move |it| it.table().executors().any(|it| self.fits(&it))).await?)
    }
}

impl Caller {
    /// The live executors that have the caller's ids and that its proof fits.
    fn candidates<'a>(&self, table: &'a TaskTable) -> Result<Vec<TaskView<'a>>, Failure> {
        let is_named = |executor: &TaskView| {
            let record = executor.record.gateway.as_ref();
            record
                .is_some_and(|it| it.framework == self.framework && it.executor_id == self.executor)
        };
        let mut named: Vec<_> = table.executors().filter(is_named).collect();
        if named.is_empty() {
            return Err(Failure::bad_request(
                "no live executor has this framework_id and executor_id; use MESOS_FRAMEWORK_ID \
                 and MESOS_EXECUTOR_ID as the agent set them",
            ));
        }
        named.retain(|executor| self.proof.fits(executor));
        Ok(named)
    }

    /// An executor that is stopping may have the same ids as its successor. If the proof fits both,
    /// this prefers the one that has `task`, and then the successor.
    pub fn find<'a>(
        &self,
        table: &'a TaskTable,
        task: Option<&str>,
    ) -> Result<TaskView<'a>, Failure> {
        let preference = |it: &TaskView| {
            let has_task = task.is_some_and(|task| table.find_gateway_task(it.id, task).is_some());
            (has_task, it.executor.is_some_and(|it| !it.is_stopping))
        };
        self.candidates(table)?.into_iter().max_by_key(preference).ok_or_else(unauthorized)
    }

    /// As [`find`](Self::find), for the calls that must follow a subscription.
    pub fn find_subscribed(
        &self,
        table: &TaskTable,
        task: Option<&str>,
    ) -> Result<TaskId, Failure> {
        let found = self.find(table, task)?;
        if !found.executor.is_some_and(|it| it.has_subscribed) {
            return Err(Failure(StatusCode::FORBIDDEN, "the executor is not subscribed".into()));
        }
        Ok(found.id.clone())
    }
}

/// Searches executors' processes for a socket. Searches for one executor share a lock, so that a
/// flood of them cannot delay the other executors.
pub struct SocketSearch {
    locks: [Mutex<()>; 64],
    hasher: RandomState,
}

impl SocketSearch {
    pub fn new() -> Self {
        Self { locks: std::array::from_fn(|_| Mutex::new(())), hasher: RandomState::new() }
    }

    /// Succeeds if a process of the executor with these ids has the socket open.
    pub async fn prove(
        &self,
        agent: &AgentHandle,
        socket: OpenSocket,
        framework: String,
        executor: String,
    ) -> Result<Caller, Failure> {
        let hash = self.hasher.hash_one((&framework, &executor)) as usize;
        let claim = Caller { framework, executor, proof: Proof::User(socket.uid) };
        let began = Instant::now();
        loop {
            let caller = claim.clone();
            let found = agent.with_state(move |state| {
                let found = caller.candidates(state.table())?;
                let is_starting = found.iter().any(|it| it.record.command_pid.is_none());
                Ok::<_, Failure>((
                    Vec::from_iter(found.iter().map(|it| it.id.clone())),
                    is_starting,
                ))
            });
            let (ids, is_starting) = found.await??;
            let lock = self.locks[hash % self.locks.len()].lock().await;
            if let Some(id) = agent.socket_owner(ids, socket.inode).await? {
                return Ok(Caller { proof: Proof::Process(id), ..claim });
            }
            drop(lock);
            if !is_starting || began.elapsed() > START_TIMEOUT {
                return Err(unauthorized());
            }
            sleep(START_POLL).await;
        }
    }
}
