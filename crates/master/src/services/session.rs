//! The life of one stream, a framework's or an agent's: passing on what it says, keeping it alive,
//! noticing when it is of no more use, and telling the log.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use allot_core::{Input, SessionId};
use allot_model::Invalid;
use allot_model::agent::Condition;
use tokio::time::{Instant, MissedTickBehavior};
use tonic::{Code, Request, Status, Streaming};
use tracing::{info, warn};

use super::bundle::Bundle;
use crate::access::Caller;
use crate::inbox::{Inbox, Mail};
use crate::outbox::{self, Outbox, Outgoing};
use crate::peers::Peer;

/// A peer is cut off once it has said nothing at all, or left waiting messages untouched, for this
/// many heartbeat intervals. Beats are counted, not time, so a pause of our own is not its fault.
const PATIENCE_BEATS: u32 = 12;

/// What differs between frameworks and agents.
pub(super) trait Dialect: Send + Sync + 'static {
    type In: prost::Message + 'static;
    type Out: Outgoing;
    const NOUN: &'static str;
    const FIRST_MESSAGE: &'static str;

    /// The input for the core, or `None` for a message that has been dealt with.
    fn understand(&self, session: SessionId, message: Self::In) -> Result<Option<Input>, Invalid>;
}

pub(super) struct Session<D: Dialect> {
    id: SessionId,
    dialect: D,
    inbox: Inbox,
    outbox: Arc<Outbox<D::Out>>,
    from: Option<SocketAddr>,
    caller: Caller,
    /// From the peer's first message.
    name: OnceLock<String>,
}

impl<D: Dialect> Session<D> {
    /// Serves the stream on a task of its own until either side ends it.
    pub(super) fn spawn(
        dialect: D,
        inbox: Inbox,
        (peer, outbox): (Peer, Arc<Outbox<D::Out>>),
        beat: Duration,
        request: Request<Streaming<D::In>>,
    ) -> Result<(), Status> {
        let (id, from, caller) =
            (inbox.next_session(), request.remote_addr(), Caller::of(&request)?);
        let inbox = inbox.of(&caller);
        let session = Self { id, dialect, inbox, outbox, from, caller, name: OnceLock::new() };
        // Each future that it is passed through keeps room for it.
        let messages = Box::new(request.into_inner());
        tokio::spawn(session.serve(peer, beat, messages));
        Ok(())
    }

    async fn serve(self, peer: Peer, beat: Duration, messages: Box<Streaming<D::In>>) {
        if self.inbox.send(Mail::Opened(self.id, peer), 0).await.is_err() {
            return;
        }
        let error = tokio::select! {
            biased;
            void = self.caller.clone().cut_off() => {
                self.outbox.cut_off(Some(void.clone()));
                Some(void)
            }
            error = self.watch(beat) => error,
            heard = self.listen(messages) => heard.err(),
        };
        match (&error, self.outbox.condition().admitted) {
            (None, true) => self.log("disconnected"),
            (Some(why), true) => self.log(&format!("disconnected: {}", why.message())),
            (Some(why), false) => self.log(&format!("refused: {}", why.message())),
            (None, false) => {}
        }
        if self.inbox.send(Mail::Ended(self.id, error), 0).await.is_ok() {
            self.see_out(beat).await;
        }
    }

    /// Passes messages on until the peer hangs up or says something malformed.
    async fn listen(&self, messages: Box<Streaming<D::In>>) -> Result<(), Status> {
        let mut bundle = Bundle::new(&self.inbox, self.id);
        let awaits_teardown = self.read(messages, &mut bundle).await;
        bundle.send().await?;
        if awaits_teardown? {
            // It has no more to say, and still wants its answer. The core ends the stream.
            std::future::pending::<()>().await;
        }
        Ok(())
    }

    /// Returns whether the peer has asked for its teardown.
    async fn read(
        &self,
        mut messages: Box<Streaming<D::In>>,
        bundle: &mut Bundle<'_>,
    ) -> Result<bool, Status> {
        use allot_model::{agent::Report, scheduler::Call};
        let mut awaits_teardown = false;
        let mut condition = Condition::default();
        while let Some(message) = bundle.during(next(&mut messages)).await?? {
            let bytes = prost::Message::encoded_len(&message);
            bundle.during(self.caller.pace(bytes)).await?;
            let input = self.dialect.understand(self.id, message);
            let Some(input) = input.map_err(|why| allot_proto::status_of(why.into()))? else {
                continue;
            };
            match &input {
                Input::Scheduler(_, Call::Subscribe(call)) => {
                    self.call_it(&call.info.name);
                    if let Some(grant) = self.caller.grant() {
                        let vouch = Input::Authenticated(self.id, grant.clone());
                        bundle.add(vouch, 0).await?;
                    }
                }
                Input::Agent(_, Report::Register(call)) => {
                    self.call_it(&call.info.hostname);
                    self.log_change(&mut condition, &call.condition);
                }
                Input::Agent(_, Report::Condition(now)) => self.log_change(&mut condition, now),
                Input::Scheduler(_, Call::Note { .. }) => {
                    bundle.during(self.inbox.pace_notes(1, bytes)).await?;
                }
                Input::Scheduler(_, Call::Swap { swaps, .. }) => {
                    bundle.during(self.inbox.pace_notes(swaps.len(), bytes)).await?;
                }
                Input::Scheduler(_, Call::Teardown) => awaits_teardown = true,
                _ => {}
            }
            bundle.add(input, bytes).await?;
        }
        Ok(awaits_teardown)
    }

    /// Sends heartbeats until the stream is closed, or closes it. Returns the stream's error.
    async fn watch(&self, beat: Duration) -> Option<Status> {
        let mut beats = tokio::time::interval_at(Instant::now() + beat, beat);
        beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut announced, mut taken, mut idle_beats) = (false, 0, 0);
        loop {
            let is_beat = tokio::select! {
                () = self.outbox.changed() => false,
                _ = beats.tick() => true,
            };
            let now = self.outbox.condition();
            if now.admitted && !std::mem::replace(&mut announced, true) {
                self.log("connected");
            }
            if now.closed {
                return self.outbox.error();
            }
            if !is_beat {
                continue;
            }
            let is_mute = self.name.get().is_none();
            let is_deaf = !now.is_empty && now.taken == taken;
            idle_beats = if is_mute || is_deaf { idle_beats + 1 } else { 0 };
            taken = now.taken;
            if idle_beats >= PATIENCE_BEATS {
                let waited = beat * PATIENCE_BEATS;
                self.outbox.cut_off(Some(if is_mute {
                    let first = D::FIRST_MESSAGE;
                    Status::deadline_exceeded(format!(
                        "no {first} within {waited:?}; send it first"
                    ))
                } else {
                    outbox::not_reading(&format!("messages have waited for {waited:?}"))
                }));
            } else if now.admitted
                && now.is_empty
                && let Some(heartbeat) = D::Out::heartbeat()
            {
                self.outbox.push(heartbeat);
            }
        }
    }

    /// Frees the last messages of a closed stream if the peer does not take them.
    async fn see_out(&self, beat: Duration) {
        let mut taken = None;
        loop {
            let now = self.outbox.condition();
            if now.is_empty && now.closed {
                return;
            }
            if taken.replace(now.taken) == Some(now.taken) {
                return self.outbox.cut_off(Some(outbox::not_reading("the stream has ended")));
            }
            tokio::select! {
                () = tokio::time::sleep(beat * PATIENCE_BEATS) => {}
                () = self.outbox.changed() => taken = None,
            }
        }
    }

    fn call_it(&self, name: &impl ToString) {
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

/// The next message, or `None` once the peer is gone.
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
