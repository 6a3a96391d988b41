//! How the services reach the engine: a bounded queue of inputs, a bounded queue of reads, and
//! signals.
//!
//! Each principal has its own quota in both queues. One that floods the master waits for its quota,
//! and does not block the others. The signals (a commit, a stop) bypass the queues. Agent
//! registrations have a small separate quota, so heartbeats get through when all agents reconnect.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::Thread;
use std::time::{Duration, Instant};

use allot_core::{Command, Core, Done, Input, SessionId};
use allot_model::agent::Report;
use allot_model::{Principal, Refusal, Time, TokenKind};
use axum::Router;
use axum::extract::{Request, State};
use axum::middleware::{self, Next};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tonic::Status;

use crate::access::{Caller, RateLimiter};
use crate::archive::{QUERIES_OF_ONE, Term};
use crate::fair_queue::Tenant;
use crate::sessions::{OpenSession, Sessions};

const INPUT_BYTES: usize = 32 * 1024 * 1024;
const INPUTS: usize = 2048;
const REGISTRATIONS: usize = 64;
/// Every input counts as at least this many bytes, so one budget limits both bytes and count.
const MIN_WEIGHT: usize = INPUT_BYTES / INPUTS;
pub(crate) const READS: usize = 256;
/// How many notes one principal may write a second; each KiB counts as one more. The limit exists
/// because every launch waits for the disk to store what was written before it.
const NOTES_PER_SECOND: u32 = 10_000;
/// Backpressure for a slow disk. After a principal has written this many bytes, its next note waits
/// until they are stored, and then for `NOTE_BACKOFF_FACTOR` times as long again.
const NOTE_WINDOW_BYTES: usize = 256 * 1024;
const NOTE_BACKOFF_FACTOR: u32 = 3;
const MAX_NOTE_BACKOFF: Duration = Duration::from_secs(1);
/// The bytes that storing a note takes besides its value.
const NOTE_OVERHEAD_BYTES: usize = 256;
/// How many reads one principal may have in flight. Its other reads sleep, so that they do not
/// crowd out other principals' work in the tokio runtime.
const PRINCIPAL_READS: usize = 4;

tokio::task_local! {
    /// The quota of the caller whose request this tokio task is serving.
    static QUOTA: Arc<TenantQuota>;
}

pub(crate) enum EngineMessage {
    Opened(SessionId, OpenSession),
    /// Inputs from one session. They are dropped if the session has closed meanwhile.
    Inputs(SessionId, Vec<Input>),
    /// Ends the session's stream, after the answers to its earlier inputs.
    Ended(SessionId, Option<Status>),
    Command(Command, oneshot::Sender<Result<Done, Refusal>>),
    /// Answered once every earlier change is durable.
    Flush(oneshot::Sender<()>),
    /// Entries to be stored for the archive.
    Archive(Vec<allot_proto::store::ArchiveEntry>),
}

/// What a read may look at.
pub(crate) struct ReadContext<'a> {
    pub(crate) now: Time,
    pub(crate) core: &'a Core,
    pub(crate) sessions: &'a Sessions,
}

pub(crate) type Read = Box<dyn FnOnce(ReadContext<'_>) + Send>;

/// An item and its share of the quota, which is released when the permit is dropped.
pub(crate) type Queued<T> = (T, OwnedSemaphorePermit);

/// The receiving ends of the queues, which the engine owns.
pub(crate) struct Queues {
    pub(crate) messages: mpsc::Receiver<(Tenant, Queued<EngineMessage>)>,
    pub(crate) reads: mpsc::Receiver<(Tenant, Queued<Read>)>,
    pub(crate) signals: Arc<Signals>,
}

#[derive(Debug, Default)]
pub(crate) struct Signals {
    thread: OnceLock<Thread>,
    durable: AtomicU64,
    stop: AtomicBool,
    /// Whether the core was restored from a backup, and needs agents' launch receipts to adopt
    /// tasks.
    wants_receipts: bool,
}

impl Signals {
    pub(crate) fn of(core: &Core) -> Self {
        Self { wants_receipts: core.is_adopting(), ..Self::default() }
    }

    /// Records the engine's thread, so that senders can wake it.
    pub(crate) fn attach(&self, thread: Thread) {
        self.thread.get_or_init(|| thread);
    }

    fn wake(&self) {
        if let Some(thread) = self.thread.get() {
            thread.unpark();
        }
    }

    pub(crate) fn set_durable(&self, changes: u64) {
        self.durable.store(changes, Ordering::Release);
        self.wake();
    }

    pub(crate) fn durable(&self) -> u64 {
        self.durable.load(Ordering::Acquire)
    }

    pub(crate) fn stop(&self) {
        self.stop.store(true, Ordering::Release);
        self.wake();
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.stop.load(Ordering::Acquire)
    }
}

/// One tenant's share of the queues.
struct TenantQuota {
    tenant: Tenant,
    message_slots: Arc<Semaphore>,
    read_slots: Arc<Semaphore>,
    read_turns: Semaphore,
    query_turns: Arc<Semaphore>,
    notes: RateLimiter,
    /// The bytes of notes written since the last flush.
    note_bytes: tokio::sync::Mutex<usize>,
}

impl TenantQuota {
    fn new(tenant: Tenant) -> Arc<Self> {
        Arc::new(Self {
            tenant,
            message_slots: Arc::new(Semaphore::new(INPUT_BYTES)),
            read_slots: Arc::new(Semaphore::new(READS)),
            read_turns: Semaphore::new(PRINCIPAL_READS),
            query_turns: Semaphore::new(QUERIES_OF_ONE).into(),
            notes: RateLimiter::new(NOTES_PER_SECOND),
            note_bytes: tokio::sync::Mutex::new(0),
        })
    }
}

/// By principal, and by whether the token is for discovery, so that tasks cannot hold up their
/// owner. The number of tokens bounds this map.
type Quotas = HashMap<(Principal, bool), Arc<TenantQuota>>;

/// The sending ends of the queues. What is sent is charged to the caller whose request the current
/// tokio task serves. A task spawned for a caller must use a handle from [`EngineHandle::of`].
#[derive(Clone)]
pub(crate) struct EngineHandle {
    messages: mpsc::Sender<(Tenant, Queued<EngineMessage>)>,
    registration_slots: Arc<Semaphore>,
    reads: mpsc::Sender<(Tenant, Queued<Read>)>,
    cluster: Arc<TenantQuota>,
    principals: Arc<Mutex<Quotas>>,
    /// Set by [`EngineHandle::of`].
    quota: Option<Arc<TenantQuota>>,
    sessions: Arc<AtomicU64>,
    signals: Arc<Signals>,
    archive: Option<Arc<Term>>,
}

pub(crate) fn stopping() -> Status {
    allot_proto::cut_short("the master is stopping; connect again")
}

impl EngineHandle {
    pub(crate) fn new(signals: Arc<Signals>) -> (Self, Queues) {
        let (messages, queued_messages) = mpsc::channel();
        let (reads, queued_reads) = mpsc::channel();
        let engine = Self {
            messages,
            registration_slots: Arc::new(Semaphore::new(REGISTRATIONS * MIN_WEIGHT)),
            reads,
            cluster: TenantQuota::new(Tenant::CLUSTER),
            principals: Arc::default(),
            quota: None,
            sessions: Arc::default(),
            signals: signals.clone(),
            archive: None,
        };
        (engine, Queues { messages: queued_messages, reads: queued_reads, signals })
    }

    pub(crate) fn with_archive(self, archive: Option<Arc<Term>>) -> Self {
        Self { archive, ..self }
    }

    /// `None` if the cluster has no archive.
    pub(crate) fn archive(&self) -> Option<&Arc<Term>> {
        self.archive.as_ref()
    }

    /// The caller's turns to query the archive.
    pub(crate) fn query_turns(&self) -> Arc<Semaphore> {
        self.quota().query_turns.clone()
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.signals.is_stopping()
    }

    /// Charges what `routes` sends to each request's caller. Apply it inside the auth layer.
    pub(crate) fn with_quotas(&self, routes: Router) -> Router {
        let serve = async |State(engine): State<Self>, request: Request, next: Next| {
            let quota = engine.quota_of(request.extensions().get());
            QUOTA.scope(quota, next.run(request)).await
        };
        routes.layer(middleware::from_fn_with_state(self.clone(), serve))
    }

    /// A handle that charges this caller, whichever tokio task uses it.
    pub(crate) fn of(&self, caller: &Caller) -> Self {
        Self { quota: Some(self.quota_of(Some(caller))), ..self.clone() }
    }

    fn quota_of(&self, caller: Option<&Caller>) -> Arc<TenantQuota> {
        let grant = caller.and_then(Caller::grant).filter(|it| it.kind != TokenKind::Agent);
        let Some(grant) = grant else { return self.cluster.clone() };
        let mut principals = self.principals.lock();
        let next = Tenant(principals.len() + 1);
        let key = (grant.principal.clone(), grant.kind == TokenKind::Discovery);
        principals.entry(key).or_insert_with(|| TenantQuota::new(next)).clone()
    }

    fn quota(&self) -> Arc<TenantQuota> {
        let of_request = || QUOTA.try_with(Arc::clone).ok();
        self.quota.clone().or_else(of_request).unwrap_or_else(|| self.cluster.clone())
    }

    pub(crate) fn next_session(&self) -> SessionId {
        SessionId(self.sessions.fetch_add(1, Ordering::Relaxed))
    }

    /// The queues' lengths. A large input counts as several, as it does toward the quota.
    pub(crate) fn queue_lengths(&self) -> [(&'static str, usize); 2] {
        let mut bytes = 0;
        let mut reads = 0;
        for quota in self.principals.lock().values().chain([&self.cluster]) {
            bytes += INPUT_BYTES - quota.message_slots.available_permits();
            reads += READS - quota.read_slots.available_permits();
        }
        [("inputs", bytes.div_ceil(MIN_WEIGHT)), ("reads", reads)]
    }

    pub(crate) fn wants_receipts(&self) -> bool {
        self.signals.wants_receipts
    }

    pub(crate) fn is_congested(&self) -> bool {
        self.quota().message_slots.available_permits() < INPUT_BYTES / 2
    }

    /// Waits until the caller may write `notes` notes, which took `bytes` on the wire.
    pub(crate) async fn pace_notes(&self, notes: usize, bytes: usize) {
        let quota = self.quota();
        if quota.tenant == Tenant::CLUSTER {
            return;
        }
        quota.notes.spend_on_messages(notes, bytes).await;
        let mut written = quota.note_bytes.lock().await;
        if *written >= NOTE_WINDOW_BYTES {
            let (reply, stored) = oneshot::channel();
            let began = Instant::now();
            // If the master is stopping, sending the note will say so.
            let _ = self.send(EngineMessage::Flush(reply), 0).await;
            let _ = stored.await;
            tokio::time::sleep((began.elapsed() * NOTE_BACKOFF_FACTOR).min(MAX_NOTE_BACKOFF)).await;
            *written = 0;
        }
        *written += bytes + notes * NOTE_OVERHEAD_BYTES;
    }

    /// Queues a message that took `bytes` on the wire, waiting if the quota is used up.
    pub(crate) async fn send(&self, messages: EngineMessage, bytes: usize) -> Result<(), Status> {
        let inputs =
            if let EngineMessage::Inputs(_, inputs) = &messages { &inputs[..] } else { &[] };
        let quota = self.quota();
        let (permit, size) = match inputs {
            [Input::Agent(_, Report::Register(_))] => {
                (&self.registration_slots, REGISTRATIONS * MIN_WEIGHT)
            }
            _ => (&quota.message_slots, INPUT_BYTES),
        };
        let weight = bytes.max(inputs.len().max(1) * MIN_WEIGHT).min(size);
        let permit = permit.clone().acquire_many_owned(weight as u32).await;
        let queued = (messages, permit.map_err(|_| stopping())?);
        self.messages.send((quota.tenant, queued)).map_err(|_| stopping())?;
        self.signals.wake();
        Ok(())
    }

    /// Returns once the command's effect is durable.
    pub(crate) async fn command(&self, command: Command, bytes: usize) -> Result<Done, Status> {
        self.submit(command, bytes).await?.await
    }

    /// Queues the command, and returns a future for its result.
    pub(crate) async fn submit(
        &self,
        command: Command,
        bytes: usize,
    ) -> Result<impl Future<Output = Result<Done, Status>> + use<>, Status> {
        let (reply, replied) = oneshot::channel();
        self.send(EngineMessage::Command(command, reply), bytes).await?;
        Ok(async { replied.await.map_err(|_| stopping())?.map_err(allot_proto::status_of) })
    }

    /// Runs `read_fn` on the engine's thread. It must cost no more than one page of a listing.
    pub(crate) async fn read<T: Send + 'static>(
        &self,
        read_fn: impl FnOnce(ReadContext<'_>) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Status> {
        let (reply, replied) = oneshot::channel();
        let read: Read = Box::new(move |context| {
            if !reply.is_closed() {
                let _ = reply.send(read_fn(context));
            }
        });
        let quota = self.quota();
        let is_principal = quota.tenant != Tenant::CLUSTER;
        let _turn = if is_principal { quota.read_turns.acquire().await.ok() } else { None };
        let permit = quota.read_slots.clone().acquire_owned().await;
        let queued = (read, permit.map_err(|_| stopping())?);
        self.reads.send((quota.tenant, queued)).map_err(|_| stopping())?;
        self.signals.wake();
        replied.await.map_err(|_| stopping())?.map_err(allot_proto::status_of)
    }
}

#[cfg(test)]
mod tests {
    use allot_proto::v1;

    use super::*;

    fn caller(name: &str, kind: TokenKind) -> Caller {
        Caller::internal(Some(Arc::new(allot_model::Grant::new(name.parse().unwrap(), kind))))
    }

    fn is_ready(future: impl Future) -> bool {
        let context = &mut std::task::Context::from_waker(std::task::Waker::noop());
        std::pin::pin!(future).poll(context).is_ready()
    }

    #[tokio::test]
    async fn a_principal_that_fills_its_quota_keeps_out_neither_another_nor_the_agents() {
        let (engine, _queues) = EngineHandle::new(Arc::default());
        let send = |caller: &Caller, bytes| {
            is_ready(engine.of(caller).send(EngineMessage::Ended(SessionId(0), None), bytes))
        };
        assert!(send(&caller("alice", TokenKind::Framework), INPUT_BYTES));
        assert!(!send(&caller("alice", TokenKind::Admin), 1));
        assert!(send(&caller("bob", TokenKind::Framework), 1));
        assert!(send(&caller("alice", TokenKind::Agent), 1));
        assert_eq!(engine.queue_lengths(), [("inputs", INPUTS + 2), ("reads", 0)]);
    }

    #[tokio::test]
    async fn a_principal_that_floods_notes_waits_alone() {
        let (engine, _queues) = EngineHandle::new(Arc::default());
        let write = |caller: &Caller, bytes| is_ready(engine.of(caller).pace_notes(1, bytes));
        let [alice, bob] = ["alice", "bob"].map(|name| caller(name, TokenKind::Framework));
        assert!(write(&alice, allot_model::limits::ALL_NOTES_BYTES));
        assert!(!write(&alice, 1 << 30) && !write(&alice, 1));
        assert!(write(&bob, 1) && write(&Caller::default(), 1 << 30));
    }

    #[tokio::test]
    async fn a_principals_notes_wait_for_the_disk_once_its_window_is_full() {
        let (engine, queues) = EngineHandle::new(Arc::default());
        let alice = engine.of(&caller("alice", TokenKind::Framework));
        assert!(is_ready(alice.pace_notes(1, NOTE_WINDOW_BYTES)));
        let mut next = Box::pin(alice.pace_notes(1, 1));
        assert!(!is_ready(&mut next));
        let Ok((_, (EngineMessage::Flush(stored), _))) = queues.messages.try_recv() else {
            panic!("no flush")
        };
        stored.send(()).unwrap();
        next.await;
        assert!(is_ready(alice.pace_notes(1, 1)));
    }

    #[tokio::test]
    async fn a_read_counts_for_the_caller_of_its_request() {
        let (engine, queues) = EngineHandle::new(Arc::default());
        let read =
            async |State(engine): State<EngineHandle>| assert!(!is_ready(engine.read(|_| Ok(()))));
        let routes = Router::new().route("/", axum::routing::get(read)).with_state(engine.clone());
        let routes = engine.with_quotas(routes);
        for name in [Some("alice"), Some("bob"), None, Some("alice")] {
            let mut request = Request::new(axum::body::Body::empty());
            let caller = name.map(|name| caller(name, TokenKind::ReadOnly));
            request.extensions_mut().insert(caller.unwrap_or_default());
            tower::ServiceExt::oneshot(routes.clone(), request).await.unwrap();
        }
        let tenants = queues.reads.try_iter().map(|(tenant, _)| tenant.0);
        assert_eq!(Vec::from_iter(tenants), [1, 2, 0, 1]);
    }

    #[tokio::test]
    async fn a_heartbeat_passes_ten_thousand_registrations_and_all_of_them_follow() {
        let (engine, queues) = EngineHandle::new(Arc::default());
        let info = v1::AgentInfo {
            id: "a".into(),
            hostname: "a".into(),
            resources: Some(v1::Resources { cpu_millis: 1, mem_bytes: 1, ..Default::default() }),
            isolation: v1::Isolation::None.into(),
            ..Default::default()
        };
        let call = v1::Register { info: Some(info), instance_id: "i".into(), ..Default::default() };
        let register = Report::Register(Box::new(call.try_into().unwrap()));
        let send = |report| {
            let (engine, session) = (engine.clone(), engine.next_session());
            tokio::spawn(async move {
                engine
                    .send(EngineMessage::Inputs(session, vec![Input::Agent(session, report)]), 100)
                    .await
            })
        };
        (0..10_000).for_each(|_| drop(send(register.clone())));
        let heartbeat = send(Report::Heartbeat);
        tokio::time::timeout(Duration::from_secs(60), heartbeat)
            .await
            .expect("it does not wait for the registrations")
            .unwrap()
            .unwrap();

        let mut are_heartbeats = Vec::new();
        for _ in 0..10_000 {
            are_heartbeats.extend(queues.messages.try_iter().map(|(_, (messages, _permit))| {
                matches!(messages, EngineMessage::Inputs(_, it) if matches!(it[..], [Input::Agent(_, Report::Heartbeat)]))
            }));
            tokio::task::yield_now().await;
        }
        assert_eq!(are_heartbeats.iter().position(|&it| it), Some(REGISTRATIONS));
        assert_eq!(are_heartbeats.len(), 10_001);
    }
}
