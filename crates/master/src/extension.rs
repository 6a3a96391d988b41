//! Lets another crate serve paths on the master's port. Its routes are behind the auth layer, and
//! are served only while this master leads.

use std::future::poll_fn;
use std::sync::Arc;

use allot_core::extension::ExtensionCall;
use allot_core::{Command, Core, Done, Input, SessionId};
use allot_model::scheduler::{Call, Event};
use allot_model::{Grant, Principal, Refusal, RefusalKind, TaskId, Time, TokenKind};
use allot_proto::store::ArchiveEntry;
use allot_proto::{Credentials, v1};
use axum::Router;
use axum::http::Uri;
use tonic::Status;

use crate::Config;
use crate::access::AuthLayer;
pub use crate::access::{Caller, Handovers, sign_out_cookie, sign_out_receipt};
pub use crate::archive::{History, NoteChange};
use crate::engine_handle::{EngineHandle, EngineMessage};
use crate::in_process::InProcessConnector;
use crate::metrics::Metrics;
pub use crate::metrics::{Counts, MetricFamily};
use crate::send_queue::{SendQueue, SendStream};
use crate::services::{Sandbox, check_name, find_task};
use crate::sessions::OpenSession;

/// Extra routes on the master's port. A follower redirects requests for them to the leader.
pub trait Extension: std::fmt::Debug + Send + Sync {
    /// Who may use `path`, or `None` if it is not this extension's.
    fn access_level(&self, path: &str) -> Option<AccessLevel>;

    /// Called each time this master becomes the leader. Every request's extensions hold a
    /// [`Caller`].
    fn routes(&self, leader: Leader) -> Router;

    /// The path and query to which a follower sends a request for `uri`.
    fn path_on_leader<'a>(&self, uri: &'a Uri) -> &'a str {
        uri.path_and_query().map_or("/", |it| it.as_str())
    }

    /// What the change adds to the archive. It is stored in the same commit, so this must be quick.
    fn archive_entries(&self, _note: NoteChange<'_>) -> Vec<ArchiveEntry> {
        Vec::new()
    }

    /// What it adds to `/metrics`. This is called for each scrape, and must not wait.
    fn metrics(&self) -> Vec<MetricFamily> {
        Vec::new()
    }
}

/// The kinds of token that may use a path, on a master with credentials.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AccessLevel {
    /// No token is needed.
    Anyone,
    /// Admin and read-only tokens.
    Monitors,
    /// Admin, read-only and framework tokens.
    Readers,
    /// As `Readers`, and also discovery tokens, which every task has.
    Discovery,
    /// Admin and framework tokens.
    Owners,
    /// As `Readers`, and a GET may use the session cookie from [`Leader::sign_in`] instead.
    Pages {
        /// Where a GET without a token or cookie is redirected. The original path follows a `?`.
        sign_in: &'static str,
    },
}

/// An extension's access to the core. After leadership is lost, every call is refused as busy.
#[derive(Clone)]
pub struct Leader {
    pub(crate) engine: EngineHandle,
    pub(crate) address: Arc<str>,
    pub(crate) config: Arc<Config>,
    /// The gRPC services, without the auth layer.
    pub(crate) services: Router,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) auth: Arc<AuthLayer>,
}

fn refusal(status: Status) -> Refusal {
    allot_proto::refusal_of(&status)
        .unwrap_or_else(|| Refusal::new(RefusalKind::Busy, status.message()))
}

impl Leader {
    /// The `host:port` by which others reach this master.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// This master's configuration.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// What this master has counted since its process started.
    pub fn counts(&self) -> Counts {
        self.metrics.counts()
    }

    /// Credentials that connect the SDK to this leader in-process, whatever address it is given.
    /// The client has an admin's rights, and `principal` owns what it starts. Only such a client
    /// may use a framework name that begins with `allot.`.
    pub fn credentials(&self, principal: Option<Principal>) -> Credentials {
        let caller =
            Caller::internal(principal.map(|it| Arc::new(Grant::new(it, TokenKind::Admin))));
        let services = self.services.clone();
        let runtime = tokio::runtime::Handle::current();
        Credentials::within_master(Arc::new(InProcessConnector { services, caller, runtime }))
    }

    /// The `Set-Cookie` value of a session cookie for [`AccessLevel::Pages`]. The cookie lasts for
    /// twelve hours, or until `token` ends or the browser signs out.
    pub fn sign_in(&self, token: &str) -> Result<String, Refusal> {
        self.auth.sign_in(token).map_err(|why| Refusal::new(RefusalKind::Unauthenticated, why))
    }

    /// Ends, on every master, the session whose cookie came with a request for an
    /// [`AccessLevel::Anyone`] path. Returns once that is durable.
    pub async fn sign_out(&self, caller: &Caller) -> Result<(), Refusal> {
        self.auth.sign_out(caller, self.engine.clone()).await.map_err(refusal)
    }

    /// What carries sessions between masters. `None` on a master without credentials.
    pub fn handovers(&self) -> Option<Handovers> {
        self.auth.handovers()
    }

    /// Runs `look` on the core's thread. It must cost no more than one page of a listing.
    pub async fn read<T: Send + 'static>(
        &self,
        look: impl FnOnce(&Core, Time) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        self.engine.read(move |at| look(at.core, at.now)).await.map_err(refusal)
    }

    /// Fails if the cluster has no archive.
    pub fn history(&self) -> Result<History, Refusal> {
        History::of(&self.engine).map_err(refusal)
    }

    /// The task with this id, name or unique prefix, in the core or in the archive.
    pub async fn find_task(&self, text: String) -> Result<v1::TaskView, Refusal> {
        find_task(&self.engine, text).await.map_err(refusal)
    }

    /// Refuses unless the grant may read the task's output and files.
    pub async fn check_sandbox(&self, grant: &Arc<Grant>, task: &TaskId) -> Result<(), Refusal> {
        Sandbox::find(&self.engine, Some(grant), task).await.map(drop).map_err(refusal)
    }

    /// Returns once the command's effect is durable. The core checks that the caller may give it.
    pub async fn command(&self, caller: &Caller, command: Command) -> Result<Done, Refusal> {
        self.engine.of(caller).command(caller.on_behalf(command), 0).await.map_err(refusal)
    }

    /// Queues a command of about `bytes` bytes, and returns a future for its result.
    pub async fn submit(
        &self,
        caller: &Caller,
        command: Command,
        bytes: usize,
    ) -> Result<impl Future<Output = Result<Done, Refusal>> + use<>, Refusal> {
        let engine = self.engine.of(caller);
        let outcome = engine.submit(caller.on_behalf(command), bytes).await.map_err(refusal)?;
        Ok(async { outcome.await.map_err(refusal) })
    }

    /// Opens a framework session for the caller. Its first call must be `Subscribe`.
    pub async fn connect(&self, caller: &Caller) -> Result<FrameworkSession, Refusal> {
        let id = self.engine.next_session();
        let (send_queue, events) = SendQueue::new();
        let session = FrameworkSession { id, engine: self.engine.of(caller), events };
        session
            .engine
            .send(EngineMessage::Opened(id, OpenSession::Framework(send_queue)), 0)
            .await
            .map_err(refusal)?;
        if let Some(grant) = caller.grant() {
            session.input(Input::Authenticated(id, grant.clone()), 0).await?;
        }
        Ok(session)
    }
}

/// One framework's connection to the core. Dropping it disconnects the framework.
pub struct FrameworkSession {
    id: SessionId,
    engine: EngineHandle,
    events: SendStream<Event>,
}

impl FrameworkSession {
    /// The id by which commands refer to this session.
    pub fn id(&self) -> SessionId {
        self.id
    }

    /// Queues a call that holds about this many bytes.
    pub async fn call(&self, call: Call, bytes: usize) -> Result<(), Refusal> {
        check_name(&call)?;
        self.input(Input::Scheduler(self.id, call), bytes).await
    }

    /// As [`Self::call`], for a call that only the Mesos gateway makes.
    pub async fn gateway_call(&self, call: ExtensionCall, bytes: usize) -> Result<(), Refusal> {
        self.input(Input::Extension(self.id, call), bytes).await
    }

    async fn input(&self, input: Input, bytes: usize) -> Result<(), Refusal> {
        self.engine.send(EngineMessage::Inputs(self.id, vec![input]), bytes).await.map_err(refusal)
    }

    /// The next event, or the error that ended the session. `None` after a teardown. Safe to
    /// cancel.
    pub async fn next(&mut self) -> Option<Result<Event, Refusal>> {
        poll_fn(|context| self.events.poll_message(context)).await.map(|it| it.map_err(refusal))
    }
}

impl Drop for FrameworkSession {
    fn drop(&mut self) {
        let engine = self.engine.clone();
        let ended = EngineMessage::Ended(self.id, None);
        // Without a runtime, the master is gone too.
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move { engine.send(ended, 0).await });
        }
    }
}
