//! The state of one framework: a pure state machine between the program and the master.
//!
//! It decides what is sent again after a reconnection, when an update is acknowledged, which tasks
//! are reconciled, and when the framework stops. It has no socket, clock or random source, and its
//! outputs come in a fixed order. `link` drives it for real, and the fault simulation on virtual
//! time:
//!
//! 1. Call [`State::set_clock`] before each other call.
//! 2. On a new connection, send [`State::subscription`]. Pass what arrives to [`State::receive`].
//! 3. After any call, if [`State::has_changed_demand`], call [`State::declare_changed_demand`].
//!    Send [`State::take_calls`] to the master, and give [`State::next_event`] to the program.
//! 4. When a connection ends or cannot be made, call [`State::connection_ended`]. Connect again
//!    unless [`State::outcome`] has a value.
//!
//! The program's calls are the methods that have the same names as those of
//! [`Framework`](crate::Framework).

#![allow(missing_docs)]

mod arrays;
mod demands;
mod executors;
mod launches;
mod notes;
mod offers;
mod open;
mod queue;
mod queues;
mod tasks;
#[cfg(test)]
mod tests;
mod updates;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::mem;
use std::sync::Arc;
use std::time::Instant;

use allot_model::scheduler::{self, Call, FrameworkInfo, Launch, Subscribe, SubscribeMode};
use allot_model::{
    AgentId, FrameworkId, InstanceId, OfferId, Refusal, RefusalKind, RoleName, TaskId, TaskStatus,
    Time,
};

use self::arrays::Array;
use self::demands::Demands;
use self::notes::{Notes, Swaps};
use self::offers::HeldOffer;
use self::open::Open;
use self::tasks::TrackedTask;
pub(crate) use self::tasks::split_attempt;
use crate::task::Common;
use crate::{ArrayId, Error, Event, Task};

#[derive(Clone, Copy, Debug)]
pub struct Clock {
    /// Only differences matter, so a simulation may add its virtual time to any fixed instant.
    pub monotonic: Instant,
    /// Stamps the statuses that the SDK makes itself.
    pub wall: Time,
}

pub struct State {
    clock: Clock,
    info: FrameworkInfo,
    instance: InstanceId,
    claim: SubscribeMode,
    connected: bool,
    shutdown: Option<Shutdown>,
    /// Set once there will be no more connections.
    outcome: Option<Result<(), Error>>,

    /// Calls waiting to be sent. They are discarded when the connection breaks, and the next
    /// connection works out from the state what to send again.
    calls: VecDeque<Call>,
    /// Events waiting for the program.
    pending_events: VecDeque<PendingEvent>,

    /// Keyed by the id that the program knows, which stays the same across reruns.
    tasks: HashMap<TaskId, TrackedTask>,
    /// The arrays that have queued tasks.
    arrays: HashMap<ArrayId, Array>,
    /// Numbers tasks and note swaps. A task's number gives it its default id and its place in the
    /// queue.
    counter: u64,
    /// The template of the last valid submission, so that its clones are not validated again.
    checked: Option<Arc<Common>>,
    /// The tasks of an earlier instance, collected during the first reconciliation. `None`
    /// afterwards.
    inherited: Option<BTreeMap<TaskId, TaskStatus>>,
    /// The updates that are queued for the program or being handled by it.
    unacknowledged: HashSet<UpdateId>,
    /// The update that the program is handling. It is acknowledged when the program asks for the
    /// next event.
    current_update: Option<UpdateId>,
    /// Launched tasks that the master has not confirmed since the last reconnection.
    unconfirmed: BTreeSet<TaskId>,
    /// Tasks that the program has asked about, and for which no answer has come.
    reconcile_requests: BTreeSet<TaskId>,

    notes: Notes,
    swaps: Swaps,
    /// Set when a role is added, because the master learns of roles only from a subscription.
    pub(crate) must_resubscribe: bool,
    /// Rotates among the framework's executors on an agent.
    executor_turn: usize,
    /// How many of the pending events are messages from executors.
    unread_messages: usize,

    demands: Demands,
    open: Open,
    offers: BTreeMap<OfferId, HeldOffer>,
    /// Offers that the program still holds, although the master has rescinded them on this
    /// connection.
    rescinded_offers: HashSet<OfferId>,
    /// The last offer that was answered, for each agent and role. A larger version of that offer
    /// may already be on its way, and must be ignored.
    last_used_offers: HashMap<(AgentId, RoleName), OfferId>,
    /// Accepts that the master has not answered. They are sent again after a reconnection.
    pending_accepts: BTreeMap<OfferId, Vec<Launch>>,
}

/// Identifies an update by the task's id in the cluster and the sequence number.
type UpdateId = (TaskId, u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shutdown {
    /// Kill the remaining tasks and remove the framework.
    Finish,
    /// Disconnect and leave the tasks running.
    Detach,
}

/// An event that waits for the program. Most become an [`Event`] only on delivery, so that they
/// reflect what the program has done in the meantime.
enum PendingEvent {
    /// Never holds an [`Event::Offer`], because dropping one locks this state.
    Event(Event),
    Status(TaskId, TaskStatus),
    LaunchDropped(TaskId, String),
    Offer(OfferId),
}

/// What [`State::next_event`] returns. The caller wraps an offer in an [`Offer`](crate::Offer).
#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "the large variant is the common one")]
pub enum Delivery {
    Event(Event),
    Offer(Box<scheduler::Offer>),
}

impl State {
    pub fn new(
        info: FrameworkInfo,
        instance: InstanceId,
        claim: SubscribeMode,
        clock: Clock,
    ) -> Self {
        let first_role = info.roles.first().cloned().unwrap_or_default();
        Self {
            clock,
            info,
            instance,
            claim,
            connected: false,
            shutdown: None,
            outcome: None,
            calls: VecDeque::new(),
            pending_events: VecDeque::new(),
            tasks: HashMap::new(),
            arrays: HashMap::new(),
            counter: 0,
            checked: None,
            inherited: Some(BTreeMap::new()),
            unacknowledged: HashSet::new(),
            current_update: None,
            unconfirmed: BTreeSet::new(),
            reconcile_requests: BTreeSet::new(),
            notes: Notes::default(),
            swaps: Swaps::new(),
            must_resubscribe: false,
            demands: Demands::new(first_role),
            executor_turn: 0,
            unread_messages: 0,
            open: Open::default(),
            rescinded_offers: HashSet::new(),
            offers: BTreeMap::new(),
            last_used_offers: HashMap::new(),
            pending_accepts: BTreeMap::new(),
        }
    }

    pub fn set_clock(&mut self, clock: Clock) {
        self.clock = clock;
    }

    /// The first call of a connection.
    pub fn subscription(&mut self) -> Call {
        self.must_resubscribe = false;
        let info = self.info.clone();
        let instance = self.instance.clone();
        Call::Subscribe(Subscribe { info, instance, claim: self.claim.clone() })
    }

    pub fn add_role(&mut self, role: RoleName) {
        self.info.roles.push(role);
        self.must_resubscribe = true;
    }

    /// The framework's id, once the first reconciliation is complete.
    pub fn framework_id(&self) -> Option<&FrameworkId> {
        match &self.claim {
            SubscribeMode::Resume(id) if self.inherited.is_none() => Some(id),
            _ => None,
        }
    }

    pub fn receive(&mut self, event: scheduler::Event) {
        use scheduler::Event as MasterEvent;
        match event {
            MasterEvent::Subscribed(subscribed) => self.connect(subscribed),
            MasterEvent::Offer(offer) => self.on_offer(offer),
            MasterEvent::Rescinded { offer, message } => self.on_rescinded(offer, &message),
            MasterEvent::Launched { offer, results } => self.on_launched(offer, results),
            MasterEvent::Update(status) => self.update(status),
            MasterEvent::Reconciled { answers, last } => self.on_reconciled(answers, last),
            MasterEvent::DemandRefused { key, message } => self.on_demand_refused(key, message),
            MasterEvent::Revocation(notice) if notice.tasks.is_empty() => {
                self.emit(Event::RevocationCalledOff { id: notice.id });
            }
            MasterEvent::Revocation(notice) => self.emit(Event::Revocation {
                id: notice.id,
                tasks: notice.tasks.iter().map(Task::first_id).collect(),
                deadline: self.clock.monotonic + notice.signal_in,
                has_deadline: notice.has_deadline,
                protected: notice.protected.iter().map(Task::first_id).collect(),
                reason: notice.reason,
                message: notice.message,
                refusal: notice.refusal,
            }),
            MasterEvent::Heartbeat => {
                self.reclaim_offers();
                self.repeat_reconciliation();
            }
            MasterEvent::Message(message) => self.on_message(message),
            MasterEvent::Swapped { number, applied } => self.on_swapped(number, applied),
            MasterEvent::TornDown => {
                let message = "the framework was torn down, and its tasks are killed";
                self.connection_ended(Refusal::new(RefusalKind::NotFound, message).into());
            }
        }
    }

    /// Sends what the master may have missed. The order matters: notes come before anything that
    /// depends on them, accepts before kills so that a kill finds its task, and accepts before
    /// demand because the counts leave those launches out.
    fn connect(&mut self, subscribed: scheduler::Subscribed) {
        self.claim = SubscribeMode::Resume(subscribed.framework);
        self.connected = true;
        self.sync_notes(subscribed.notes);
        if self.inherited.is_some() {
            self.call(Call::Reconcile(Vec::new()));
            return self.revive_open_roles();
        }
        self.emit(Event::Reconnected {});
        if self.shutdown == Some(Shutdown::Finish) {
            return self.call(Call::Teardown);
        }
        self.repeat_accepts();
        self.repeat_kills();
        self.reconcile_launched_tasks();
        self.demands.redeclare_all();
        self.revive_open_roles();
    }

    /// Takes in why a connection ended or could not be made, and decides whether that is final.
    pub fn connection_ended(&mut self, error: Error) {
        let is_removed = error.refusal_kind() == Some(RefusalKind::NotFound);
        match error {
            // The teardown is stored, although its answer may have been lost.
            _ if is_removed && self.shutdown == Some(Shutdown::Finish) => self.stop(Ok(())),
            Error::Refused(_) if !error.is_transient() => self.stop(Err(error)),
            // A framework that has been connected before waits for the certificate to be fixed.
            Error::Untrusted { .. } if self.framework_id().is_none() => self.stop(Err(error)),
            Error::Unreachable { cause, .. } => self.disconnect(cause),
            Error::NoLeader { .. } => {
                self.disconnect("the masters have no leader; see `allot masters`".into());
            }
            error => self.disconnect(error.to_string()),
        }
    }

    fn disconnect(&mut self, reason: String) {
        self.calls.clear();
        if mem::take(&mut self.connected) && self.inherited.is_none() {
            self.emit(Event::Disconnected { message: reason });
        }
        self.forget_offers();
    }

    pub fn begin_shutdown(&mut self, shutdown: Shutdown) {
        self.acknowledge_current_update();
        self.shutdown = Some(shutdown);
        if shutdown == Shutdown::Finish {
            self.call(Call::Teardown);
        }
    }

    /// Whether the program is detaching, and every call has been taken for the present connection.
    pub fn is_detached(&self) -> bool {
        self.shutdown == Some(Shutdown::Detach) && self.connected && self.calls.is_empty()
    }

    /// Ends the framework: there will be no more connections.
    pub fn stop(&mut self, outcome: Result<(), Error>) {
        // A fenced instance must not handle further events, because its successor gets them too.
        if outcome.as_ref().is_err_and(|it| it.refusal_kind() == Some(RefusalKind::Superseded)) {
            self.pending_events.clear();
        }
        self.connected = false;
        self.offers.clear();
        self.rescinded_offers.clear();
        self.outcome = Some(outcome);
        self.swaps.clear();
    }

    /// How the framework ended, once it has. `Ok` follows a shutdown that the program asked for.
    pub fn outcome(&self) -> Option<Result<(), Error>> {
        self.outcome.clone()
    }

    /// The error for calls that come after the framework has ended.
    pub fn stop_error(&self) -> Option<Error> {
        Some(self.outcome()?.err().unwrap_or_else(Error::thread_stopped))
    }

    fn call(&mut self, call: Call) {
        if self.connected {
            self.calls.push_back(call);
        }
    }

    pub fn has_calls(&self) -> bool {
        !self.calls.is_empty()
            || self.must_resubscribe
            || self.has_changed_demand()
            || self.shutdown.is_some()
            || self.needs_rotation()
    }

    pub fn take_calls(&mut self) -> VecDeque<Call> {
        mem::take(&mut self.calls)
    }

    fn emit(&mut self, event: Event) {
        self.pending_events.push_back(PendingEvent::Event(event));
    }

    pub fn has_events(&self) -> bool {
        !self.pending_events.is_empty() || self.outcome.is_some()
    }

    /// Whether the program has no tasks, demand, unanswered reconciliations or open offers.
    pub fn is_idle(&self) -> bool {
        self.tasks.is_empty()
            && self.reconcile_requests.is_empty()
            && self.demands.none_declared()
            && self.open.roles.is_empty()
    }

    /// Acknowledges the previous event, and returns the next one if there is one.
    pub fn next_event(&mut self) -> Result<Option<Delivery>, Error> {
        self.acknowledge_current_update();
        while let Some(notice) = self.pending_events.pop_front() {
            let delivery = match notice {
                PendingEvent::Event(event @ Event::Message { .. }) => {
                    self.unread_messages -= 1;
                    Some(Delivery::Event(event))
                }
                PendingEvent::Event(event) => Some(Delivery::Event(event)),
                PendingEvent::Status(id, status) => {
                    Some(Delivery::Event(self.deliver_status(id, status)))
                }
                PendingEvent::LaunchDropped(id, reason) => {
                    self.deliver_dropped_launch(id, reason).map(Delivery::Event)
                }
                PendingEvent::Offer(id) => self.deliver_offer(id),
            };
            if delivery.is_some() {
                return Ok(delivery);
            }
        }
        self.stop_error().map_or(Ok(None), Err)
    }
}
