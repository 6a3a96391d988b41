//! The SDK's thread: dials, carries calls and events, and notices silence.
//!
//! Must not decide what is said; that is `state`'s. It has a runtime of its own, so nothing that
//! the program does to its threads can hold it up.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use allot_model::scheduler::Event;
use allot_model::{Epoch, FrameworkId, Refusal, RefusalKind, limits};
use allot_proto::v1::scheduler_client::SchedulerClient;
use allot_proto::{Backoff, v1};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_stream::wrappers::ReceiverStream;

use crate::Error;
use crate::dial::{self, Dialer, LEADER_TIMEOUT, Leader};
use crate::shared::Shared;
use crate::state::Shutdown;

/// The answer to a subscription waits for a commit.
const SUBSCRIBE_TIMEOUT: Duration = Duration::from_secs(10);
/// A shorter silence says more about a busy machine than about the master.
const MIN_SILENCE_TIMEOUT: Duration = Duration::from_secs(1);
/// Demand is stated at most this often, so that a burst of submissions makes few calls.
const DEMAND_INTERVAL: Duration = Duration::from_millis(2);
/// How long the kinds of task that take turns at being declared each get.
const ROTATION_INTERVAL: Duration = Duration::from_secs(1);
const CALLS_IN_TRANSIT: usize = 256;

/// The thread runs until it has ended by itself, or this is dropped.
pub(crate) struct Link {
    pub(crate) dialer: Arc<Dialer>,
    ended: oneshot::Receiver<Result<(), Error>>,
}

impl Link {
    pub(crate) async fn ended(self) -> Result<(), Error> {
        self.ended.await.unwrap_or_else(|_| Err(stopped()))
    }
}

pub(crate) fn stopped() -> Error {
    Error::Internal("the SDK's thread has stopped; this is a bug in Allot".into())
}

/// The receiver gets the framework's id once its tasks are known, and is closed if that fails.
pub(crate) fn start(
    shared: Arc<Shared>,
    dialer: Arc<Dialer>,
    connect_timeout: Duration,
) -> Result<(Link, oneshot::Receiver<FrameworkId>), Error> {
    let (ready, on_ready) = oneshot::channel();
    let (mut end, ended) = oneshot::channel();
    let link = Link { dialer: dialer.clone(), ended };
    let cannot_start = |error| Error::Internal(format!("cannot start the SDK's thread: {error}"));
    let main = move || {
        let backoff = Backoff::gentle();
        let mut driver =
            Driver { shared: shared.clone(), dialer, backoff, epoch: None, ready: Some(ready) };
        let result = catch_unwind(AssertUnwindSafe(|| {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.map_err(cannot_start)?.block_on(async {
                tokio::select! {
                    result = driver.run(connect_timeout) => result,
                    () = end.closed() => Ok(()),
                }
            })
        }));
        let result = result.unwrap_or_else(|_| Err(stopped()));
        shared.change(|state| state.stop(result.clone().err().unwrap_or_else(stopped)));
        let _ = end.send(result);
    };
    std::thread::Builder::new().name("allot-sdk".into()).spawn(main).map_err(cannot_start)?;
    Ok((link, on_ready))
}

struct Driver {
    shared: Arc<Shared>,
    dialer: Arc<Dialer>,
    backoff: Backoff,
    /// Of the last subscription.
    epoch: Option<Epoch>,
    ready: Option<oneshot::Sender<FrameworkId>>,
}

impl Driver {
    async fn run(&mut self, connect_timeout: Duration) -> Result<(), Error> {
        let began = Instant::now();
        loop {
            let mut is_deliberate = false;
            let (error, is_electing) = match dial::leader(&self.dialer).await {
                Ok(leader) => match self.session(&leader).await {
                    Ok(()) => return Ok(()),
                    Err(error) => {
                        is_deliberate = self.shared.lock().must_resubscribe();
                        if !is_deliberate {
                            self.dialer.pass_over(&leader);
                        }
                        let is_busy = error.refusal_kind() == Some(RefusalKind::Busy);
                        (
                            error,
                            self.dialer.is_group()
                                || is_busy && self.dialer.credentials().has_token(),
                        )
                    }
                },
                Err(error @ Error::NoLeader { .. }) => (error, true),
                Err(error @ Error::Refused(_)) => (error, true),
                Err(error) => (error, false),
            };
            let finishing = self.shared.lock().shutdown() == Some(Shutdown::Finish);
            if finishing && error.refusal_kind() == Some(RefusalKind::NotFound) {
                // The teardown was stored, and its answer lost.
                return Ok(());
            }
            let patience =
                if is_electing { connect_timeout.max(LEADER_TIMEOUT) } else { connect_timeout };
            let is_final = match error {
                Error::Refused(_) => !error.is_transient(),
                // A framework that has been connected waits for the certificate to be mended.
                Error::Untrusted { .. } => self.ready.is_some(),
                _ => false,
            };
            if is_final || (self.ready.is_some() && began.elapsed() >= patience) {
                return Err(error.after_waiting(patience));
            }
            tracing::debug!("no connection to the master: {error}");
            let reason = match error {
                Error::Unreachable { cause, .. } => cause,
                Error::NoLeader { .. } => "the masters have no leader; see `allot masters`".into(),
                error => error.to_string(),
            };
            self.shared.change(|state| state.disconnect(reason));
            if !is_deliberate {
                sleep(self.backoff.next_delay()).await;
            }
        }
    }

    /// One connection. It ends well only when the program has said goodbye.
    async fn session(&mut self, leader: &Leader) -> Result<(), Error> {
        let masters = self.dialer.given().clone();
        let broken = |cause: &str| Error::unreachable(&masters, cause);
        let mut client =
            SchedulerClient::new(leader.channel()).max_decoding_message_size(limits::WIRE_BYTES);
        let (sender, calls) = mpsc::channel::<v1::SchedulerCall>(CALLS_IN_TRANSIT);
        let subscribe = self.shared.lock().subscription();
        sender.try_send(subscribe.into()).expect("the channel is new");
        let mut events = timeout(SUBSCRIBE_TIMEOUT, client.session(ReceiverStream::new(calls)))
            .await
            .map_err(|_| broken("it does not answer"))?
            .map_err(|status| Error::from_status(&masters, &status))?
            .into_inner();

        let mut sender = Some(sender);
        let mut unsent = VecDeque::new();
        let mut silence = SUBSCRIBE_TIMEOUT;
        let mut last_heard = Instant::now();
        let mut demand_due = Instant::now();
        let mut rotate_at = None;
        loop {
            let (demand_waits, all_sent) = {
                let mut state = self.shared.lock();
                if state.must_resubscribe() {
                    return Err(broken("the framework subscribes again, with another role"));
                }
                // Calls are taken only as fast as they leave, so changes to demand pile into one.
                if unsent.is_empty() {
                    if rotate_at.take_if(|end| Instant::now() >= *end).is_some() {
                        state.rotate_kinds();
                    }
                    rotate_at = (state.needs_rotation())
                        .then(|| rotate_at.unwrap_or_else(|| Instant::now() + ROTATION_INTERVAL));
                    if state.has_changed_demand() && Instant::now() >= demand_due {
                        state.declare_changed_demand();
                        demand_due = Instant::now() + DEMAND_INTERVAL;
                    }
                    unsent = state.take_calls();
                }
                (state.has_changed_demand(), state.is_detached())
            };
            if all_sent && unsent.is_empty() {
                // The master hangs up in turn, once it has read all that came before.
                sender = None;
            }
            let capacity = async { sender.as_ref()?.reserve().await.ok() };
            tokio::select! {
                biased;
                Some(permit) = capacity, if !unsent.is_empty() => {
                    if let Some(call) = unsent.pop_front() {
                        permit.send(v1::SchedulerCall::from(call));
                    }
                }
                message = events.message() => {
                    last_heard = Instant::now();
                    let message = match message {
                        Ok(Some(message)) => message,
                        Ok(None) if all_sent => return Ok(()),
                        Ok(None) => return Err(broken("it closed the connection")),
                        Err(status) => return Err(Error::from_status(&masters, &status)),
                    };
                    match read(message)? {
                        Some(Event::TornDown) => return self.torn_down(),
                        Some(event) => {
                            if let Event::Subscribed(subscribed) = &event {
                                silence = (subscribed.heartbeat_interval * 3).max(MIN_SILENCE_TIMEOUT);
                            }
                            self.receive(event);
                        }
                        None => {}
                    }
                }
                () = self.shared.wake_link.notified() => {}
                () = sleep_until(demand_due), if demand_waits && unsent.is_empty() => {}
                () = sleep_until(rotate_at.unwrap_or(last_heard)),
                    if rotate_at.is_some() && unsent.is_empty() => {}
                () = sleep_until(last_heard + silence) => return Err(broken("it fell silent")),
            }
        }
    }

    fn receive(&mut self, event: Event) {
        // Not on every Subscribed: a master that hangs up straight after would be dialled without pause.
        let is_new_leader = matches!(&event, Event::Subscribed(it) if self.epoch.replace(it.epoch) != Some(it.epoch));
        if is_new_leader || event == Event::Heartbeat {
            self.backoff.reset();
        }
        let id = self.shared.change(|state| {
            state.receive(event);
            state.framework_id().filter(|_| self.ready.is_some()).cloned()
        });
        if let Some((id, ready)) = id.and_then(|id| Some((id, self.ready.take()?))) {
            self.backoff.reset();
            let _ = ready.send(id);
        }
    }

    fn torn_down(&self) -> Result<(), Error> {
        if self.shared.lock().shutdown() == Some(Shutdown::Finish) {
            return Ok(());
        }
        let message = "the framework was torn down, and its tasks are killed";
        Err(Refusal::new(RefusalKind::NotFound, message).into())
    }
}

/// An event of a kind that a newer master has added is `None`.
fn read(message: v1::SchedulerEvent) -> Result<Option<Event>, Error> {
    let event = message.event.is_some().then(|| Event::try_from(message)).transpose();
    event.map_err(|why| Error::Internal(format!("the master sent a malformed event: {why}")))
}
