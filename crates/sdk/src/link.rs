//! A framework's connection to the master, on the background thread: it dials, carries calls and
//! events, and detects a silent master.
//!
//! It must not decide what is sent. That belongs to `state`.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use allot_model::scheduler::{Call, Event};
use allot_model::{Epoch, Features, FrameworkId, RefusalKind, limits};
use allot_proto::v1::scheduler_client::SchedulerClient;
use allot_proto::{Backoff, v1};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_stream::wrappers::ReceiverStream;

use crate::Error;
use crate::background::Background;

use crate::dial::{self, Dialer, LEADER_TIMEOUT, Leader};
use crate::shared::Shared;

/// The master answers a subscription only after it has stored it.
const SUBSCRIBE_TIMEOUT: Duration = Duration::from_secs(10);
/// A shorter silence is more likely to mean that this machine is busy than that the master is gone.
const MIN_SILENCE_TIMEOUT: Duration = Duration::from_secs(1);
/// Demand is declared at most this often, so that a burst of submissions makes few calls.
const DEMAND_INTERVAL: Duration = Duration::from_millis(2);
/// How often the declared kinds of task rotate, if there are too many to declare at once.
const ROTATION_INTERVAL: Duration = Duration::from_secs(1);
const CALLS_IN_TRANSIT: usize = 256;

/// The receiver gets the framework's id once its tasks are known. It is closed if connecting fails.
pub(crate) fn start(
    shared: Arc<Shared>,
    dialer: Arc<Dialer>,
    connect_timeout: Duration,
) -> Result<(Background, oneshot::Receiver<FrameworkId>), Error> {
    let (ready, on_ready) = oneshot::channel();
    let driver = Driver {
        shared: shared.clone(),
        dialer,
        backoff: Backoff::gentle(),
        epoch: None,
        ready: Some(ready),
    };
    let on_end = move |result| shared.change(|state| state.stop(result));
    Ok((Background::spawn(driver.run(connect_timeout), on_end)?, on_ready))
}

struct Driver {
    shared: Arc<Shared>,
    dialer: Arc<Dialer>,
    backoff: Backoff,
    /// The master's epoch in the last subscription.
    epoch: Option<Epoch>,
    ready: Option<oneshot::Sender<FrameworkId>>,
}

impl Driver {
    async fn run(mut self, connect_timeout: Duration) -> Result<(), Error> {
        let began = Instant::now();
        loop {
            let mut is_deliberate = false;
            let (error, is_electing) = match dial::leader(&self.dialer).await {
                Ok(leader) => {
                    let Err(error) = self.session(&leader).await else {
                        return self.shared.lock().outcome().unwrap_or(Ok(()));
                    };
                    is_deliberate = self.shared.lock().must_resubscribe;
                    if !is_deliberate {
                        self.dialer.pass_over(&leader);
                    }
                    let is_throttled = error.refusal_kind() == Some(RefusalKind::Busy)
                        && self.dialer.credentials().has_token();
                    (error, self.dialer.is_group() || is_throttled)
                }
                Err(error @ (Error::NoLeader { .. } | Error::Refused(_))) => (error, true),
                Err(error) => (error, false),
            };
            self.shared.change(|state| state.connection_ended(error.clone()));
            if let Some(outcome) = self.shared.lock().outcome() {
                return outcome;
            }
            let limit =
                if is_electing { connect_timeout.max(LEADER_TIMEOUT) } else { connect_timeout };
            if self.ready.is_some() && began.elapsed() >= limit {
                return Err(error.after_waiting(limit));
            }
            tracing::debug!("no connection to the master: {error}");
            if !is_deliberate {
                sleep(self.backoff.next_delay()).await;
            }
        }
    }

    /// One connection. `Ok` means that the framework has detached, or that its state has an
    /// outcome.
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
        let mut known_to_master = Features::ALL;
        loop {
            let (demand_waits, all_sent) = {
                let mut state = self.shared.lock();
                if state.outcome().is_some() {
                    return Ok(());
                }
                if state.must_resubscribe {
                    return Err(broken("reconnecting to add a role"));
                }
                // Calls are taken only as fast as they are sent, so several changes to a demand
                // merge into one call.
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
                    if let Err(error) = unsent.iter().try_for_each(|it| check(it, known_to_master))
                    {
                        state.stop(Err(error));
                        return Ok(());
                    }
                }
                (state.has_changed_demand(), state.is_detached())
            };
            if all_sent && unsent.is_empty() {
                // Close the sending half. The master closes its own once it has read everything.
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
                    if let Some(v1::scheduler_event::Event::Subscribed(it)) = &message.event {
                        known_to_master = it.features.unwrap_or_default().into();
                    }
                    let Some(event) = read(message)? else { continue };
                    if let Event::Subscribed(subscribed) = &event {
                        silence = (subscribed.heartbeat_interval * 3).max(MIN_SILENCE_TIMEOUT);
                    }
                    self.receive(event);
                }
                () = self.shared.wake_link.notified() => {}
                () = sleep_until(demand_due), if demand_waits && unsent.is_empty() => {}
                () = sleep_until(rotate_at.unwrap_or(last_heard)),
                    if rotate_at.is_some() && unsent.is_empty() => {}
                () = sleep_until(last_heard + silence) => return Err(broken("it went silent")),
            }
        }
    }

    fn receive(&mut self, event: Event) {
        // The backoff is not reset on every subscription. Otherwise a master that disconnects right
        // after it would be dialled in a tight loop.
        let is_new_leader = match &event {
            Event::Subscribed(it) => self.epoch.replace(it.epoch) != Some(it.epoch),
            _ => false,
        };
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
}

/// Fails if the master would ignore a part of the call.
fn check(call: &Call, known: Features) -> Result<(), Error> {
    match call {
        Call::Declare(demand) => Error::unless_known(demand.needs, known),
        Call::Accept(accept) => {
            accept.launches.iter().try_for_each(|it| Error::unless_known(it.task.needs(), known))
        }
        _ => Ok(()),
    }
}

/// Returns `None` for a kind of event that a newer master has added.
fn read(message: v1::SchedulerEvent) -> Result<Option<Event>, Error> {
    let event = message.event.is_some().then(|| Event::try_from(message)).transpose();
    event.map_err(|why| Error::Internal(format!("the master sent a malformed event: {why}")))
}
