//! Limits the connections to one listening port, so that no caller can use them all up. The master
//! uses this, and so does an agent for its executors and the Mesos API.
//!
//! A connection is anonymous until the server has authenticated the caller. An anonymous connection
//! is short-lived, may send little, and is closed to make space for new ones. After that it is
//! held: it may stay idle for ever, and counts against its holder's limit. This module knows
//! nothing of HTTP or tokens.

mod metered;
mod table;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::{Instant, timeout_at};

pub use self::metered::Metered;
use self::table::{Full, Id, Table};

/// An anonymous connection is asked to end after this long, and is closed `CLOSE_GRACE` later.
const ANONYMOUS_TIMEOUT: Duration = Duration::from_secs(10);
const CLOSE_GRACE: Duration = Duration::from_secs(2);
/// It is also asked to end after this many answers, and is closed after twice as many.
const ANSWERS: u32 = 100;
/// How many anonymous connections may exceed the read limit at once. See
/// [`Connection::meter_in_turns`].
const TURNS: usize = 4;
/// A quarter of the descriptors, and at most this many, are left for files and outgoing connections.
const SPARE_DESCRIPTORS: usize = 1024;

/// The kind of caller. Part of a port's capacity is reserved for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Class {
    /// Admins, and other masters.
    Admin,
    /// Agents, or on an agent's port its executors.
    Worker,
    /// Any other authenticated caller.
    Tenant,
}

/// The authenticated caller that a connection counts against.
#[derive(Clone, Debug)]
pub struct Holder {
    /// Which part of the port's capacity it uses.
    pub class: Class,
    /// Tells holders apart, and appears in refusals.
    pub name: String,
    /// The most connections that it may have.
    pub most: usize,
}

/// All connections of a port.
#[derive(Clone)]
pub struct Connections(Arc<Port>);

struct Port {
    open: Mutex<Open>,
    /// An anonymous connection has closed, or is now held.
    freed: Notify,
    turns: Arc<Semaphore>,
}

struct Open {
    table: Table,
    statuses: HashMap<Id, watch::Sender<Status>>,
    turns: HashMap<Id, OwnedSemaphorePermit>,
}

#[derive(Clone, Copy)]
struct Status {
    stage: Stage,
    is_metered: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Anonymous { until: Instant, answers: u32 },
    Held(Class),
    Closed,
}

/// Permission for one connection to be open. Dropping it frees the capacity.
pub struct Permit(Connection);

/// A handle on one connection.
#[derive(Clone)]
pub struct Connection {
    id: Id,
    port: Arc<Port>,
    status: watch::Sender<Status>,
}

impl Port {
    fn open(&self) -> MutexGuard<'_, Open> {
        self.open.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Stage {
    fn anonymous(now: Instant) -> Self {
        Self::Anonymous { until: now + ANONYMOUS_TIMEOUT, answers: 0 }
    }
}

impl Connections {
    /// Allows `most` connections, or fewer if the process's limit on open files is too low.
    pub fn new(most: usize) -> Self {
        let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft, _)| soft);
        let descriptors = usize::try_from(limit).unwrap_or(usize::MAX);
        let capacity = most.min(descriptors - SPARE_DESCRIPTORS.min(descriptors / 4));
        let open =
            Open { table: Table::new(capacity), statuses: HashMap::new(), turns: HashMap::new() };
        let turns = Semaphore::new(TURNS).into();
        Self(Arc::new(Port { open: Mutex::new(open), freed: Notify::new(), turns }))
    }

    /// Admits a connection that has just been accepted. If the port is full, this closes an
    /// anonymous connection first, which takes at most about a second.
    pub async fn admit(&self, from: IpAddr) -> Permit {
        loop {
            match self.try_admit(from) {
                Ok(permit) => return permit,
                Err(until) => drop(timeout_at(until, self.0.freed.notified()).await),
            }
        }
    }

    /// The error says when to try again.
    fn try_admit(&self, from: IpAddr) -> Result<Permit, Instant> {
        let mut open = self.0.open();
        let now = Instant::now();
        match open.table.admit(now, from) {
            Ok(id) => {
                let stage = Stage::anonymous(now);
                let status = watch::Sender::new(Status { stage, is_metered: true });
                open.statuses.insert(id, status.clone());
                Ok(Permit(Connection { id, port: self.0.clone(), status }))
            }
            Err(Full::Evict(id)) => {
                open.statuses[&id].send_modify(|it| it.stage = Stage::Closed);
                Err(now + CLOSE_GRACE)
            }
            Err(Full::Wait(until)) => Err(until),
        }
    }
}

impl Permit {
    /// The handle on its connection.
    pub fn connection(&self) -> Connection {
        self.0.clone()
    }

    /// Runs `serve`, which owns the socket, until it ends or the connection must close.
    pub async fn keep(self, serve: impl Future<Output = ()>) {
        tokio::select! {
            () = serve => {}
            () = self.0.overdue_by(CLOSE_GRACE) => {}
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let Connection { id, port, status } = &self.0;
        let mut open = port.open();
        open.table.close(*id);
        open.statuses.remove(id);
        open.turns.remove(id);
        status.send_modify(|it| it.stage = Stage::Closed);
        port.freed.notify_one();
    }
}

impl Connection {
    /// Limits what is read from this connection's socket.
    pub fn meter<S>(&self, stream: S) -> Metered<S> {
        let this = self.clone();
        Metered::new(stream, async move { this.unmetered().await })
    }

    /// As [`meter`](Self::meter), for a server that must read a whole call to know its caller. A
    /// few connections at a time may pass the limit, so it must bound a call's size itself.
    pub fn meter_in_turns<S>(&self, stream: S) -> Metered<S> {
        let this = self.clone();
        Metered::new(stream, async move {
            tokio::select! {
                () = this.unmetered() => {}
                Ok(turn) = this.port.turns.clone().acquire_owned() => {
                    let mut open = this.port.open();
                    if matches!(this.status.borrow().stage, Stage::Anonymous { .. }) {
                        open.turns.insert(this.id, turn);
                    }
                }
            }
        })
    }

    /// Lifts that limit, as [`hold`](Self::hold) does too.
    pub fn unmeter(&self) {
        self.status.send_if_modified(|it| std::mem::take(&mut it.is_metered));
    }

    async fn unmetered(&self) {
        let _ = self.status.subscribe().wait_for(|it| !it.is_metered).await;
    }

    /// Whether it has a holder.
    pub fn is_held(&self) -> bool {
        matches!(self.status.borrow().stage, Stage::Held(_))
    }

    /// Counts the connection against `holder`, and returns whether that changed anything. A
    /// connection keeps its first holder, unless the new one is a worker and the first was not. The
    /// error names the limit that was reached.
    pub fn hold(&self, holder: &Holder) -> Result<bool, String> {
        let mut open = self.port.open();
        if let Stage::Held(class) = self.status.borrow().stage
            && (class == Class::Worker || holder.class != Class::Worker)
        {
            return Ok(false);
        }
        open.table.hold(self.id, holder)?;
        open.turns.remove(&self.id);
        self.status.send_replace(Status { stage: Stage::Held(holder.class), is_metered: false });
        self.port.freed.notify_one();
        Ok(true)
    }

    /// Makes it anonymous again once `end` resolves. Returns early if it closes.
    pub async fn release_at(&self, end: impl Future) {
        let mut status = self.status.subscribe();
        tokio::select! {
            _ = end => {}
            _ = status.wait_for(|it| it.stage == Stage::Closed) => return,
        }
        let mut open = self.port.open();
        let now = Instant::now();
        if open.table.release(now, self.id) {
            self.status.send_modify(|it| it.stage = Stage::anonymous(now));
        }
    }

    /// Counts one response. An anonymous connection gets a limited number, because unread responses
    /// would pile up in memory.
    pub fn count_answer(&self) {
        self.status.send_if_modified(|status| {
            let Stage::Anonymous { until, answers } = &mut status.stage else { return false };
            *answers += 1;
            if *answers == ANSWERS {
                *until = Instant::now().min(*until);
            } else if *answers == 2 * ANSWERS {
                status.stage = Stage::Closed;
            }
            true
        });
    }

    /// Resolves when the peer should be asked to end the connection.
    pub async fn expired(&self) {
        self.overdue_by(Duration::ZERO).await;
    }

    async fn overdue_by(&self, extra: Duration) {
        let mut status = self.status.subscribe();
        loop {
            let stage = status.borrow_and_update().stage;
            match stage {
                Stage::Closed => return,
                Stage::Held(_) => drop(status.changed().await),
                Stage::Anonymous { until, .. } => {
                    if timeout_at(until + extra, status.changed()).await.is_err() {
                        return;
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::task::{Context, Waker};

    use tokio::io::{AsyncRead, AsyncReadExt, repeat};

    use super::*;

    /// Whether a megabyte can be read from an endless stream without waiting.
    fn flows(stream: &mut (impl AsyncRead + Unpin)) -> bool {
        let mut piece = [0; 4096];
        (0..256).all(|_| {
            let read = pin!(tokio::task::unconstrained(stream.read(&mut piece)));
            read.poll(&mut Context::from_waker(Waker::noop())).is_ready()
        })
    }

    #[tokio::test]
    async fn only_a_held_connection_or_one_whose_turn_it_is_passes_its_meter() {
        let (port, mut places) = (Connections::new(100), Vec::new());
        for _ in 0..TURNS + 3 {
            places.push(port.admit([10, 0, 0, 1].into()).await);
        }
        let holder = Holder { class: Class::Worker, name: "w".into(), most: 9 };
        let strict = places.pop().unwrap();
        let mut stream = strict.connection().meter(repeat(0));
        assert!(!flows(&mut stream));
        strict.connection().hold(&holder).unwrap();
        assert!(flows(&mut stream));

        let mut streams: Vec<_> =
            places.iter().map(|it| it.connection().meter_in_turns(repeat(0))).collect();
        let mut flowing = || streams.iter_mut().map(flows).filter(|it| *it).count();
        assert_eq!(flowing(), TURNS);
        places[0].connection().hold(&holder).unwrap();
        assert_eq!(flowing(), TURNS + 1);
        drop(places.remove(1));
        assert_eq!(flowing(), TURNS + 2);
    }
}
