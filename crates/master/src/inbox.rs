//! The ways to the engine: a bounded queue of inputs, another of reads, and two signals.
//!
//! Senders wait for room in turn, which slows a peer that floods down to the core's pace. The
//! signals take no room, so a full queue cannot hold up a commit or a stop. Registrations have a small
//! room of their own, so when every agent comes at once, little stands before a heartbeat.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::Thread;

use allot_core::{Command, Core, Done, Input, SessionId};
use allot_model::agent::Report;
use allot_model::{Refusal, Time};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tonic::Status;

use crate::peers::{Peer, Peers};

const INPUT_BYTES: usize = 32 * 1024 * 1024;
const INPUTS: usize = 2048;
const REGISTRATIONS: usize = 64;
/// With a least weight, one budget bounds both the bytes and the count.
const LEAST_WEIGHT: usize = INPUT_BYTES / INPUTS;
pub(crate) const READS: usize = 256;

pub(crate) enum Mail {
    Opened(SessionId, Peer),
    /// Dropped if the session has been closed meanwhile.
    From(SessionId, Vec<Input>),
    /// Ends the session's stream, after the answers to what came before.
    Ended(SessionId, Option<Status>),
    Command(Command, oneshot::Sender<Result<Done, Refusal>>),
}

/// What a read may look at.
pub(crate) struct Sight<'a> {
    pub(crate) now: Time,
    pub(crate) core: &'a Core,
    pub(crate) peers: &'a Peers,
}

pub(crate) type Read = Box<dyn FnOnce(Sight<'_>) + Send>;

/// An item and the room that it takes, which is given back when the permit is dropped.
type Queued<T> = (T, OwnedSemaphorePermit);

/// The engine's end.
pub(crate) struct Queues {
    pub(crate) mail: mpsc::Receiver<Queued<Mail>>,
    pub(crate) reads: mpsc::Receiver<Queued<Read>>,
    pub(crate) signals: Arc<Signals>,
}

#[derive(Debug, Default)]
pub(crate) struct Signals {
    engine: OnceLock<Thread>,
    durable: AtomicU64,
    stop: AtomicBool,
    /// Set if the core began with tasks to adopt.
    wants_receipts: bool,
}

impl Signals {
    pub(crate) fn of(core: &Core) -> Self {
        Self { wants_receipts: core.is_adopting(), ..Self::default() }
    }

    /// Names the thread that parks while there is nothing to do.
    pub(crate) fn attach(&self, engine: Thread) {
        self.engine.get_or_init(|| engine);
    }

    fn wake(&self) {
        if let Some(engine) = self.engine.get() {
            engine.unpark();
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

/// The services' end.
#[derive(Clone)]
pub(crate) struct Inbox {
    mail: mpsc::Sender<Queued<Mail>>,
    mail_room: Arc<Semaphore>,
    registration_room: Arc<Semaphore>,
    reads: mpsc::Sender<Queued<Read>>,
    read_room: Arc<Semaphore>,
    sessions: Arc<AtomicU64>,
    signals: Arc<Signals>,
}

pub(crate) fn stopping() -> Status {
    allot_proto::cut_short("the master is stopping; connect again")
}

impl Inbox {
    pub(crate) fn new(signals: Arc<Signals>) -> (Self, Queues) {
        let (mail, queued_mail) = mpsc::channel();
        let (reads, queued_reads) = mpsc::channel();
        let inbox = Self {
            mail,
            mail_room: Arc::new(Semaphore::new(INPUT_BYTES)),
            registration_room: Arc::new(Semaphore::new(REGISTRATIONS * LEAST_WEIGHT)),
            reads,
            read_room: Arc::new(Semaphore::new(READS)),
            sessions: Arc::default(),
            signals: signals.clone(),
        };
        (inbox, Queues { mail: queued_mail, reads: queued_reads, signals })
    }

    pub(crate) fn next_session(&self) -> SessionId {
        SessionId(self.sessions.fetch_add(1, Ordering::Relaxed))
    }

    /// An input that is large counts as several, as it does toward the limit.
    pub(crate) fn queue_lengths(&self) -> [(&'static str, usize); 2] {
        let bytes = INPUT_BYTES - self.mail_room.available_permits();
        let reads = READS - self.read_room.available_permits();
        [("inputs", bytes.div_ceil(LEAST_WEIGHT)), ("reads", reads)]
    }

    pub(crate) fn wants_receipts(&self) -> bool {
        self.signals.wants_receipts
    }

    pub(crate) fn is_crowded(&self) -> bool {
        self.mail_room.available_permits() < INPUT_BYTES / 2
    }

    /// Queues mail that took `bytes` on the wire, waiting for room.
    pub(crate) async fn send(&self, mail: Mail, bytes: usize) -> Result<(), Status> {
        let inputs = if let Mail::From(_, inputs) = &mail { &inputs[..] } else { &[] };
        let (room, size) = match inputs {
            [Input::Agent(_, Report::Register(_))] => {
                (&self.registration_room, REGISTRATIONS * LEAST_WEIGHT)
            }
            _ => (&self.mail_room, INPUT_BYTES),
        };
        let weight = bytes.max(inputs.len().max(1) * LEAST_WEIGHT).min(size);
        let room = room.clone().acquire_many_owned(weight as u32).await;
        self.mail.send((mail, room.map_err(|_| stopping())?)).map_err(|_| stopping())?;
        self.signals.wake();
        Ok(())
    }

    /// Returns once the command's effect is durable.
    pub(crate) async fn command(&self, command: Command, bytes: usize) -> Result<Done, Status> {
        self.submit(command, bytes).await?.await
    }

    /// Returns once the command is queued, with what [`Self::command`] would wait for.
    pub(crate) async fn submit(
        &self,
        command: Command,
        bytes: usize,
    ) -> Result<impl Future<Output = Result<Done, Status>> + use<>, Status> {
        let (reply, replied) = oneshot::channel();
        self.send(Mail::Command(command, reply), bytes).await?;
        Ok(async { replied.await.map_err(|_| stopping())?.map_err(allot_proto::status_of) })
    }

    /// Runs `look` on the engine's thread. It must cost no more than one page.
    pub(crate) async fn read<T: Send + 'static>(
        &self,
        look: impl FnOnce(Sight<'_>) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Status> {
        let (reply, replied) = oneshot::channel();
        let read: Read = Box::new(move |sight| {
            if !reply.is_closed() {
                let _ = reply.send(look(sight));
            }
        });
        let room = self.read_room.clone().acquire_owned().await;
        self.reads.send((read, room.map_err(|_| stopping())?)).map_err(|_| stopping())?;
        self.signals.wake();
        replied.await.map_err(|_| stopping())?.map_err(allot_proto::status_of)
    }
}

#[cfg(test)]
mod tests {
    use allot_proto::v1;

    use super::*;

    #[tokio::test]
    async fn a_heartbeat_passes_ten_thousand_registrations_and_all_of_them_follow() {
        let (inbox, queues) = Inbox::new(Arc::default());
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
            let (inbox, session) = (inbox.clone(), inbox.next_session());
            tokio::spawn(async move {
                inbox.send(Mail::From(session, vec![Input::Agent(session, report)]), 100).await
            })
        };
        (0..10_000).for_each(|_| drop(send(register.clone())));
        let heartbeat = send(Report::Heartbeat);
        tokio::time::timeout(std::time::Duration::from_secs(60), heartbeat)
            .await
            .expect("it does not wait for the registrations")
            .unwrap()
            .unwrap();

        let mut are_heartbeats = Vec::new();
        for _ in 0..10_000 {
            are_heartbeats.extend(queues.mail.try_iter().map(|(mail, _room)| {
                matches!(mail, Mail::From(_, it) if matches!(it[..], [Input::Agent(_, Report::Heartbeat)]))
            }));
            tokio::task::yield_now().await;
        }
        assert_eq!(are_heartbeats.iter().position(|&it| it), Some(REGISTRATIONS));
        assert_eq!(are_heartbeats.len(), 10_001);
    }
}
