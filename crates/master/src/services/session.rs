//! Serves one framework's or agent's stream: passes its messages to the core, sends heartbeats,
//! disconnects it if it stalls, and logs its arrival and departure.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use allot_core::{Input, SessionId};
use allot_model::Invalid;
use allot_model::agent::Condition;
use tokio::time::{Instant, MissedTickBehavior};
use tonic::{Code, Request, Status, Streaming};
use tracing::{info, warn};

use super::input_batch::InputBatch;
use crate::access::Caller;
use crate::engine_handle::{EngineHandle, EngineMessage};
use crate::send_queue::{self, Outgoing, SendQueue};
use crate::sessions::OpenSession;

/// A client is disconnected if it has sent no first message, or read none of its waiting messages,
/// for this many heartbeat intervals. Counting ticks and not time excludes pauses of the master.
const MAX_IDLE_BEATS: u32 = 12;

/// What differs between frameworks and agents.
pub(super) trait Protocol: Send + Sync + 'static {
    type In: prost::Message + 'static;
    type Out: Outgoing;
    const NOUN: &'static str;
    const FIRST_MESSAGE: &'static str;

    /// The input for the core, or `None` if the message needs nothing more.
    fn decode(&self, session: SessionId, message: Self::In) -> Result<Option<Input>, Invalid>;
}

/// Serves `Scheduler` and `AgentLink`, which each have one streaming call.
#[derive(Clone)]
pub(crate) struct SessionService {
    pub(crate) engine: EngineHandle,
    pub(crate) heartbeat_interval: Duration,
}

pub(super) struct Session<D: Protocol> {
    id: SessionId,
    protocol: D,
    engine: EngineHandle,
    send_queue: Arc<SendQueue<D::Out>>,
    from: Option<SocketAddr>,
    caller: Caller,
    /// The framework's name or the agent's hostname, from its first message.
    name: OnceLock<String>,
}

impl<D: Protocol> Session<D> {
    /// Serves the stream on a task of its own until either side ends it.
    pub(super) fn spawn(
        protocol: D,
        SessionService { engine, heartbeat_interval }: &SessionService,
        (open_session, send_queue): (OpenSession, Arc<SendQueue<D::Out>>),
        request: Request<Streaming<D::In>>,
    ) -> Result<(), Status> {
        let id = engine.next_session();
        let from = request.remote_addr();
        let caller = Caller::of(&request)?;
        let engine = engine.of(&caller);
        let session =
            Self { id, protocol, engine, send_queue, from, caller, name: OnceLock::new() };
        // Boxed, because every future that it passes through would otherwise reserve space for it.
        let messages = Box::new(request.into_inner());
        tokio::spawn(session.serve(open_session, *heartbeat_interval, messages));
        Ok(())
    }

    async fn serve(
        self,
        open_session: OpenSession,
        beat: Duration,
        messages: Box<Streaming<D::In>>,
    ) {
        if self.engine.send(EngineMessage::Opened(self.id, open_session), 0).await.is_err() {
            return;
        }
        let error = tokio::select! {
            biased;
            status = self.caller.clone().token_ended() => {
                self.send_queue.cut_off(Some(status.clone()));
                Some(status)
            }
            error = self.watch(beat) => error,
            heard = self.listen(messages) => heard.err(),
        };
        match (&error, self.send_queue.status().admitted) {
            (None, true) => self.log("disconnected"),
            (Some(why), true) => self.log(&format!("disconnected: {}", why.message())),
            (Some(why), false) => self.log(&format!("refused: {}", why.message())),
            (None, false) => {}
        }
        if self.engine.send(EngineMessage::Ended(self.id, error), 0).await.is_ok() {
            self.drain(beat).await;
        }
    }

    /// Passes messages to the core until the client disconnects or sends a malformed one.
    async fn listen(&self, messages: Box<Streaming<D::In>>) -> Result<(), Status> {
        let mut batch = InputBatch::new(&self.engine, self.id);
        let awaits_teardown = self.read(messages, &mut batch).await;
        batch.send().await?;
        if awaits_teardown? {
            // The client has closed its side, but still expects the answer. The core ends the
            // stream.
            std::future::pending::<()>().await;
        }
        Ok(())
    }

    /// Returns whether the client has asked for a teardown.
    async fn read(
        &self,
        mut messages: Box<Streaming<D::In>>,
        batch: &mut InputBatch<'_>,
    ) -> Result<bool, Status> {
        use allot_model::{agent::Report, scheduler::Call};
        let mut awaits_teardown = false;
        let mut condition = Condition::default();
        while let Some(message) = batch.during(next(&mut messages)).await?? {
            let bytes = prost::Message::encoded_len(&message);
            batch.during(self.caller.pace(bytes)).await?;
            let input = self.protocol.decode(self.id, message);
            let Some(input) = input.map_err(|why| allot_proto::status_of(why.into()))? else {
                continue;
            };
            match &input {
                Input::Scheduler(_, Call::Subscribe(call)) => {
                    self.set_name(&call.info.name);
                    if let Some(grant) = self.caller.grant() {
                        let authenticated = Input::Authenticated(self.id, grant.clone());
                        batch.add(authenticated, 0).await?;
                    }
                }
                Input::Agent(_, Report::Register(call)) => {
                    self.set_name(&call.info.hostname);
                    self.log_change(&mut condition, &call.condition);
                }
                Input::Agent(_, Report::Condition(now)) => self.log_change(&mut condition, now),
                Input::Scheduler(_, Call::Note { .. }) => {
                    batch.during(self.engine.pace_notes(1, bytes)).await?;
                }
                Input::Scheduler(_, Call::Swap { swaps, .. }) => {
                    batch.during(self.engine.pace_notes(swaps.len(), bytes)).await?;
                }
                Input::Scheduler(_, Call::Teardown) => awaits_teardown = true,
                _ => {}
            }
            batch.add(input, bytes).await?;
        }
        Ok(awaits_teardown)
    }

    /// Sends heartbeats until the stream closes, and closes it if it stalls. Returns its error.
    async fn watch(&self, beat: Duration) -> Option<Status> {
        let mut beats = tokio::time::interval_at(Instant::now() + beat, beat);
        beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut announced = false;
        let mut taken = 0;
        let mut idle_beats = 0;
        loop {
            let is_beat = tokio::select! {
                () = self.send_queue.changed() => false,
                _ = beats.tick() => true,
            };
            let now = self.send_queue.status();
            if now.admitted && !std::mem::replace(&mut announced, true) {
                self.log("connected");
            }
            if now.closed {
                return self.send_queue.error();
            }
            if !is_beat {
                continue;
            }
            let is_silent = self.name.get().is_none();
            let is_not_reading = !now.is_empty && now.taken == taken;
            idle_beats = if is_silent || is_not_reading { idle_beats + 1 } else { 0 };
            taken = now.taken;
            if idle_beats >= MAX_IDLE_BEATS {
                let waited = beat * MAX_IDLE_BEATS;
                self.send_queue.cut_off(Some(if is_silent {
                    let first = D::FIRST_MESSAGE;
                    Status::deadline_exceeded(format!(
                        "no {first} within {waited:?}; send it first"
                    ))
                } else {
                    send_queue::not_reading(&format!("messages have waited for {waited:?}"))
                }));
            } else if now.admitted
                && now.is_empty
                && let Some(heartbeat) = D::Out::heartbeat()
            {
                self.send_queue.push(heartbeat);
            }
        }
    }

    /// Waits for the client to read the rest of a closed stream, and discards that if it stalls.
    async fn drain(&self, beat: Duration) {
        let mut taken = None;
        loop {
            let now = self.send_queue.status();
            if now.is_empty && now.closed {
                return;
            }
            if taken.replace(now.taken) == Some(now.taken) {
                return self
                    .send_queue
                    .cut_off(Some(send_queue::not_reading("the stream has ended")));
            }
            tokio::select! {
                () = tokio::time::sleep(beat * MAX_IDLE_BEATS) => {}
                () = self.send_queue.changed() => taken = None,
            }
        }
    }

    fn set_name(&self, name: &impl ToString) {
        self.name.get_or_init(|| name.to_string());
    }

    /// Logs what is new in an agent's condition, and remembers it.
    fn log_change(&self, before: &mut Condition, now: &Condition) {
        let Some(name) = self.name.get() else { return };
        let plain = |text: &str| text.replace(char::is_control, " ");
        match (&before.set_aside, &now.set_aside) {
            (None, Some(why)) => warn!("agent {name} is set aside: {}", plain(why)),
            (Some(_), None) => info!("agent {name} takes tasks again"),
            (None, None) | (Some(_), Some(_)) => {}
        }
        for warning in now.warnings.iter().filter(|it| !before.warnings.contains(it)) {
            warn!("agent {name} warns: {}", plain(warning));
        }
        before.clone_from(now);
    }

    fn log(&self, event: &str) {
        let name = self.name.get().map(|name| format!(" {name}")).unwrap_or_default();
        let event = event.replace(char::is_control, " ");
        let principal = self.caller.grant().map(|it| it.principal.as_str());
        info!(
            from = self.from.map(tracing::field::display),
            principal,
            "{}{name} {event}",
            D::NOUN
        );
    }
}

/// The next message, or `None` once the client has gone.
async fn next<T>(messages: &mut Streaming<T>) -> Result<Option<T>, Status> {
    match messages.message().await {
        Ok(message) => Ok(message),
        // Only a failure of the transport has a source.
        Err(status) if std::error::Error::source(&status).is_some() => Ok(None),
        // tonic's codes for a message that is too large, and for one that cannot be decoded.
        Err(status) if matches!(status.code(), Code::OutOfRange | Code::Internal) => {
            Err(Status::invalid_argument(status.message()))
        }
        Err(status) => Err(status),
    }
}
