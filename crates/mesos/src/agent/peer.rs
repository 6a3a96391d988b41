//! The peer of one connection: where it is, who owns its socket, and whose limit it counts against.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use allot_agent::gateway::AgentHandle;
use allot_proto::connections::{Class, Connection, Holder};
use allot_proto::{OpenSocket, PeerSocket};
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::time::sleep;

use super::Api;
use super::callers::{Caller, Proof, unauthorized};
use crate::http::Failure;

/// An executor may have this many connections for its calls, and as many for its stream.
const EXECUTORS_CONNECTIONS: usize = 4;
const READERS_CONNECTIONS: usize = 64;
/// The time allowed for a whole answer, which may be a download.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(600);
/// How often to check that a connection's executor is alive. Another process may have inherited it.
const POLL_INTERVAL: Duration = Duration::from_secs(30);

pub struct Peer {
    pub connection: Connection,
    /// Whether the peer is on this machine.
    pub is_local: bool,
    /// Whether it also connected from a loopback address.
    pub is_loopback: bool,
    /// The peer's socket. `None` if it is remote, or was closed before the connection was accepted.
    pub socket: Option<OpenSocket>,
    /// The executor that was found to own that socket.
    found_in: Mutex<Option<Caller>>,
    is_executors: AtomicBool,
}

impl Peer {
    pub async fn of(stream: &TcpStream, connection: Connection) -> io::Result<Self> {
        let is_local = allot_proto::is_local(stream)?;
        Ok(Self {
            connection,
            is_local,
            is_loopback: stream.peer_addr()?.ip().to_canonical().is_loopback(),
            socket: if is_local { PeerSocket::of(stream).await?.open() } else { None },
            found_in: Mutex::default(),
            is_executors: AtomicBool::new(false),
        })
    }

    /// Succeeds if a process of the executor with these ids owns the peer's socket.
    pub async fn as_process_of(
        &self,
        api: &Api,
        framework: String,
        executor: String,
    ) -> Result<Caller, Failure> {
        let known = self.found_in.lock().clone();
        if let Some(known) = known.filter(|it| it.framework == framework && it.executor == executor)
        {
            return Ok(known);
        }
        let socket = self.socket.ok_or_else(unauthorized)?;
        let caller = api.socket_search.prove(&api.agent, socket, framework, executor).await?;
        *self.found_in.lock() = Some(caller.clone());
        Ok(caller)
    }

    /// Whether the connection stays open after an answer.
    pub fn is_executors(&self) -> bool {
        self.is_executors.load(Relaxed)
    }

    /// Keeps the connection for as long as the executor lives. `purpose` is "calls" or "events".
    pub fn keep_for_executor(
        &self,
        agent: &AgentHandle,
        caller: &Caller,
        purpose: &str,
    ) -> Result<(), String> {
        if self.is_executors() {
            return Ok(());
        }
        let Caller { framework, executor, proof } = caller;
        let name = format!("executor {executor:?} of {framework:?}, for {purpose},");
        self.connection.hold(&Holder {
            class: Class::Worker,
            name,
            most: EXECUTORS_CONNECTIONS,
        })?;
        self.is_executors.store(true, Relaxed);
        self.release_at(has_ended(agent.clone(), proof.clone()));
        Ok(())
    }

    /// Keeps the connection for one answer.
    pub fn keep_for_reader(&self, class: Class, name: &str) -> Result<(), String> {
        if self.connection.hold(&Holder { class, name: name.into(), most: READERS_CONNECTIONS })? {
            self.release_at(sleep(ANSWER_TIMEOUT));
        }
        Ok(())
    }

    fn release_at(&self, end: impl Future<Output = ()> + Send + 'static) {
        let connection = self.connection.clone();
        tokio::spawn(async move { connection.release_at(end).await });
    }
}

async fn has_ended(agent: AgentHandle, proof: Proof) {
    loop {
        sleep(POLL_INTERVAL).await;
        if !proof.clone().fits_any_executor(&agent).await.unwrap_or(false) {
            return;
        }
    }
}
