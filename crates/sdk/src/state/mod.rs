//! All that the SDK knows of one framework, and what it says to the master and to the program.
//!
//! Must not touch a socket or wait. This file owns the connection's life and the two queues; tasks,
//! offers and demand have files of their own.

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

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::mem;
use std::sync::Arc;

use allot_model::scheduler::{self, Call, Claim, FrameworkInfo, Launch, Subscribe};
use allot_model::{
    AgentId, FrameworkId, InstanceId, OfferId, RefusalKind, RoleName, TaskId, TaskStatus,
};

use self::arrays::Array;
use self::demands::Demands;
pub(crate) use self::executors::known_as;
use self::notes::{Notes, Swaps};
use self::offers::Held;
use self::open::Open;
use self::tasks::Tracked;
use crate::task::Common;
use crate::{ArrayId, Error, Event};

pub(crate) struct State {
    info: FrameworkInfo,
    instance: InstanceId,
    claim: Claim,
    connected: bool,
    goodbye: Option<Goodbye>,
    stopped: Option<Error>,

    /// For the master. Nothing is kept for a later connection, which starts from the state.
    calls: VecDeque<Call>,
    /// For the program.
    notices: VecDeque<Notice>,

    /// By the id that the program knows.
    tasks: HashMap<TaskId, Tracked>,
    /// Those with tasks that wait.
    arrays: HashMap<ArrayId, Array>,
    /// Counts tasks, to name and to order them.
    numbered: u64,
    /// The template of the last valid submission, so that its clones need no second look.
    checked: Option<Arc<Common>>,
    /// The tasks of an earlier instance, gathered until the first reconciliation is complete.
    inheritance: Option<BTreeMap<TaskId, TaskStatus>>,
    /// The updates that the program has yet to finish with, and the one that it is dealing with.
    unhandled: HashSet<UpdateId>,
    in_hand: Option<UpdateId>,
    /// The tasks to ask about until the master answers: for the SDK, and for the program.
    doubts: HashSet<TaskId>,
    questions: HashSet<TaskId>,

    notes: Notes,
    swaps: Swaps,
    /// The roles have changed, which the master learns only from a subscription.
    must_resubscribe: bool,
    /// Counts the tasks for which the SDK chose an executor.
    executor_turn: usize,
    /// Among the notices.
    unread_messages: usize,

    demands: Demands,
    open: Open,
    offers: BTreeMap<OfferId, Held>,
    /// The offers that the master has rescinded on this connection, and the program still has.
    lapsed: HashSet<OfferId>,
    /// The last offer spent on each agent and role. News of its growth may still be on the way.
    spent: HashMap<(AgentId, RoleName), OfferId>,
    unanswered: BTreeMap<OfferId, Vec<Launch>>,
}

/// Names an update: the task as the cluster knows it, and the sequence number.
type UpdateId = (TaskId, u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Goodbye {
    Finish,
    Detach,
}

/// Something to tell the program. Most are made into events only when it asks, so that what it is
/// told agrees with what it has done in the meantime.
enum Notice {
    /// Never an offer: dropping one takes the lock on this state.
    Event(Event),
    Status(TaskId, TaskStatus),
    LaunchDropped(TaskId, String),
    Offer(OfferId),
}

#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "the large variant is the common one")]
pub(crate) enum News {
    Event(Event),
    Offer(Box<scheduler::Offer>),
}

impl State {
    pub(crate) fn new(info: FrameworkInfo, instance: InstanceId, claim: Claim) -> Self {
        let first_role = info.roles.first().cloned().unwrap_or_default();
        Self {
            info,
            instance,
            claim,
            connected: false,
            goodbye: None,
            stopped: None,
            calls: VecDeque::new(),
            notices: VecDeque::new(),
            tasks: HashMap::new(),
            arrays: HashMap::new(),
            numbered: 0,
            checked: None,
            inheritance: Some(BTreeMap::new()),
            unhandled: HashSet::new(),
            in_hand: None,
            doubts: HashSet::new(),
            questions: HashSet::new(),
            notes: Notes::default(),
            swaps: Swaps::new(),
            must_resubscribe: false,
            demands: Demands::new(first_role),
            executor_turn: 0,
            unread_messages: 0,
            open: Open::default(),
            lapsed: HashSet::new(),
            offers: BTreeMap::new(),
            spent: HashMap::new(),
            unanswered: BTreeMap::new(),
        }
    }

    /// The first call of a connection.
    pub(crate) fn subscription(&mut self) -> Call {
        self.must_resubscribe = false;
        let (info, instance) = (self.info.clone(), self.instance.clone());
        Call::Subscribe(Subscribe { info, instance, claim: self.claim.clone() })
    }

    pub(crate) fn add_role(&mut self, role: RoleName) {
        self.info.roles.push(role);
        self.must_resubscribe = true;
    }

    pub(crate) fn must_resubscribe(&self) -> bool {
        self.must_resubscribe
    }

    /// The framework's id, once the tasks that came with it are known.
    pub(crate) fn ready_as(&self) -> Option<&FrameworkId> {
        match &self.claim {
            Claim::Resume(id) if self.inheritance.is_none() => Some(id),
            _ => None,
        }
    }

    pub(crate) fn receive(&mut self, event: scheduler::Event) {
        use scheduler::Event as Heard;
        match event {
            Heard::Subscribed(subscribed) => self.connect(subscribed),
            Heard::Offer(offer) => self.offered(offer),
            Heard::Rescinded { offer, message } => self.lapse(offer, &message),
            Heard::Launched { offer, results } => self.launched(offer, results),
            Heard::Update(status) => self.update(status),
            Heard::Reconciled { answers, last } => self.reconciled(answers, last),
            Heard::DemandRefused { key, message } => self.demand_refused(key, message),
            Heard::Revocation(notice) if notice.tasks.is_empty() => {
                self.tell(Event::RevocationCalledOff { id: notice.id });
            }
            Heard::Revocation(notice) => self.tell(Event::Revocation {
                id: notice.id,
                tasks: notice.tasks.iter().map(|task| tasks::split_attempt(task).0).collect(),
                deadline: std::time::Instant::now() + notice.signal_in,
                has_deadline: notice.has_deadline,
                protected: notice.protected.iter().map(known_as).collect(),
                reason: notice.reason,
                message: notice.message,
                refusal: notice.refusal,
            }),
            Heard::Heartbeat => {
                self.reclaim_offers();
                self.ask_again();
            }
            Heard::Message(message) => self.message_came(message),
            Heard::Swapped { number, applied } => self.swapped(number, applied),
            Heard::TornDown => {}
        }
    }

    /// Notes go first. Accepts go before kills, so that a kill finds its task, and before demand,
    /// which is stated without them.
    fn connect(&mut self, subscribed: scheduler::Subscribed) {
        self.claim = Claim::Resume(subscribed.framework);
        self.connected = true;
        self.settle_notes(subscribed.notes);
        if self.inheritance.is_some() {
            self.call(Call::Reconcile(Vec::new()));
            return self.restate_open_roles();
        }
        self.tell(Event::Reconnected {});
        if self.goodbye == Some(Goodbye::Finish) {
            return self.call(Call::Teardown);
        }
        self.repeat_accepts();
        self.repeat_kills();
        self.doubt_launched_tasks();
        self.demands.restate_all();
        self.restate_open_roles();
    }

    pub(crate) fn disconnect(&mut self, reason: String) {
        self.calls.clear();
        if mem::take(&mut self.connected) && self.inheritance.is_none() {
            self.tell(Event::Disconnected { message: reason });
        }
        self.forget_offers();
    }

    pub(crate) fn say_goodbye(&mut self, goodbye: Goodbye) {
        self.acknowledge_in_hand();
        self.goodbye = Some(goodbye);
        if goodbye == Goodbye::Finish {
            self.call(Call::Teardown);
        }
    }

    pub(crate) fn goodbye(&self) -> Option<Goodbye> {
        self.goodbye
    }

    /// Whether the program is leaving, and this connection has been given all that it must carry.
    pub(crate) fn is_detached(&self) -> bool {
        self.goodbye == Some(Goodbye::Detach) && self.connected && self.calls.is_empty()
    }

    /// There will be no more connections.
    pub(crate) fn stop(&mut self, error: Error) {
        // What a fenced instance has not seen is its successor's to deal with.
        if error.refusal_kind() == Some(RefusalKind::Superseded) {
            self.notices.clear();
        }
        self.connected = false;
        self.offers.clear();
        self.lapsed.clear();
        self.stopped = Some(error);
        self.swaps.clear();
    }

    fn call(&mut self, call: Call) {
        if self.connected {
            self.calls.push_back(call);
        }
    }

    pub(crate) fn has_calls(&self) -> bool {
        !self.calls.is_empty()
            || self.must_resubscribe
            || self.has_demand_to_state()
            || self.goodbye.is_some()
            || self.kinds_take_turns()
    }

    pub(crate) fn take_calls(&mut self) -> VecDeque<Call> {
        mem::take(&mut self.calls)
    }

    fn tell(&mut self, event: Event) {
        self.notices.push_back(Notice::Event(event));
    }

    pub(crate) fn has_news(&self) -> bool {
        !self.notices.is_empty() || self.stopped.is_some()
    }

    /// Whether nothing that the program has asked for is outstanding.
    pub(crate) fn is_idle(&self) -> bool {
        self.tasks.is_empty()
            && self.questions.is_empty()
            && self.demands.none_declared()
            && self.open.roles.is_empty()
    }

    /// The program has finished with the news before, and wants more.
    pub(crate) fn next_news(&mut self) -> Result<Option<News>, Error> {
        self.acknowledge_in_hand();
        while let Some(notice) = self.notices.pop_front() {
            let news = match notice {
                Notice::Event(event @ Event::Message { .. }) => {
                    self.unread_messages -= 1;
                    Some(News::Event(event))
                }
                Notice::Event(event) => Some(News::Event(event)),
                Notice::Status(id, status) => Some(News::Event(self.hand_over_status(id, status))),
                Notice::LaunchDropped(id, reason) => self.hand_back(id, reason).map(News::Event),
                Notice::Offer(id) => self.hand_over_offer(id),
            };
            if news.is_some() {
                return Ok(news);
            }
        }
        self.stopped.clone().map_or(Ok(None), Err)
    }
}
