//! The ways to the engine: a bounded queue of inputs, another of reads, and two signals.
//!
//! Senders wait for room in turn, which slows a peer that floods down to the core's pace. The
//! signals take no room, so a full queue cannot hold up a commit or a stop.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::Thread;

use allot_core::{Command, Core, Done, Input, SessionId};
use allot_model::{Refusal, Time};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tonic::Status;

use crate::peers::{Peer, Peers};

const INPUT_BYTES: usize = 32 * 1024 * 1024;
const INPUTS: usize = 2048;
pub(crate) const READS: usize = 256;

pub(crate) enum Mail {
    Opened(SessionId, Peer),
    /// Dropped if the session has been closed meanwhile.
    From(SessionId, Input),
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
}

impl Signals {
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
    reads: mpsc::Sender<Queued<Read>>,
    read_room: Arc<Semaphore>,
    sessions: Arc<AtomicU64>,
    signals: Arc<Signals>,
}

pub(crate) fn stopping() -> Status {
    Status::unavailable("the master is stopping; connect again")
}

impl Inbox {
    pub(crate) fn new(signals: Arc<Signals>) -> (Self, Queues) {
        let (mail, queued_mail) = mpsc::channel();
        let (reads, queued_reads) = mpsc::channel();
        let inbox = Self {
            mail,
            mail_room: Arc::new(Semaphore::new(INPUT_BYTES)),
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
        [("inputs", bytes.div_ceil(INPUT_BYTES / INPUTS)), ("reads", reads)]
    }

    /// Queues mail that took `bytes` on the wire, waiting for room.
    pub(crate) async fn send(&self, mail: Mail, bytes: usize) -> Result<(), Status> {
        // With a least weight, one budget bounds both the bytes and the count.
        let weight = bytes.clamp(INPUT_BYTES / INPUTS, INPUT_BYTES) as u32;
        let room = self.mail_room.clone().acquire_many_owned(weight).await;
        self.mail.send((mail, room.map_err(|_| stopping())?)).map_err(|_| stopping())?;
        self.signals.wake();
        Ok(())
    }

    /// Returns once the command's effect is durable.
    pub(crate) async fn command(&self, command: Command, bytes: usize) -> Result<Done, Status> {
        let (reply, replied) = oneshot::channel();
        self.send(Mail::Command(command, reply), bytes).await?;
        replied.await.map_err(|_| stopping())?.map_err(allot_proto::status_of)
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
