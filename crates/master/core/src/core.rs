//! [`Core`], which passes each input, timer and read to the module that handles it.

use std::time::Duration;

use allot_model::records::Record;
use allot_model::scheduler::Finding;
use allot_model::{
    AgentId, ClusterId, DemandKey, Epoch, FrameworkName, Grant, OfferId, Quantities, Refusal,
    RoleName, TaskId, Time, TokenRecord,
};

use crate::allocator::Allocator;
use crate::extension::OfferDetails;
use crate::figures::Figures;
use crate::io::{Effects, Input, SessionId};
use crate::revocation::{self, Revoker};
use crate::settings::Settings;
use crate::state::{RecoveryError, State, Timer, Violation};
use crate::views::{
    AgentChanges, AgentDetails, AgentView, Capacity, ClusterEvent, ClusterStatus, EventBatch,
    Explanation, Explanations, FrameworkDetails, FrameworkView, OfferView, Page, PageRequest,
    RoleView, RoomCount, RoomQuery, TaskBrief, TaskFilter, TaskView, WaitingDemand, WatchCursor,
};
use crate::{allocator, avoidance, handlers, reads};

/// The leading master's state and decisions. Made by [`Core::recover`].
pub struct Core {
    state: State,
    allocator: Allocator,
    revoker: Revoker,
}

impl Core {
    /// Builds a core from stored records, in any order. It has no connections, and every timeout
    /// starts again, since no peer is to blame for the master's absence.
    pub fn recover(
        settings: Settings,
        cluster: ClusterId,
        epoch: Epoch,
        now: Time,
        records: Vec<Record>,
    ) -> Result<Self, RecoveryError> {
        let mut state = State::recover(settings, cluster, epoch, now, records)?;
        handlers::resume_maintenance(&mut state);
        let mut core = Self { state, allocator: Allocator::default(), revoker: Revoker::default() };
        core.catch_up();
        Ok(core)
    }

    /// Takes one input, and adds what follows from it to `effects`.
    pub fn handle(&mut self, now: Time, input: Input, effects: &mut Effects) {
        let state = &mut self.state;
        let elapsed = now.since(state.now());
        let first_new = effects.messages.len();
        state.begin_input(now, effects);
        match input {
            Input::Scheduler(session, call) => handlers::on_call(state, session, call),
            Input::Extension(session, call) => handlers::on_extension_call(state, session, call),
            Input::Authenticated(session, grant) => state.authenticate(session, grant),
            Input::Agent(session, report) => handlers::on_report(state, session, report),
            Input::Closed(session) => state.session_closed(session),
            Input::Operator(request, command) => handlers::on_request(state, request, command),
            Input::Committed(changes) => handlers::on_committed(state, changes),
            Input::Paused(span) => state.on_pause(span, span.min(elapsed)),
            Input::WallClock(wall) => state.on_wall_clock(wall),
            Input::Behind(session) => state.extend_holds(session),
            Input::Tick => self.tick(),
        }
        self.catch_up();
        self.state.end_input(effects, first_new);
    }

    /// Lets the allocator and revocation read what has changed in the state.
    fn catch_up(&mut self) {
        self.allocator.catch_up(&mut self.state);
        self.revoker.catch_up(&mut self.state);
    }

    fn tick(&mut self) {
        loop {
            revocation::resume_stored(&mut self.state);
            self.catch_up();
            // Whatever is free must be handed out before anything is revoked.
            let mut after_allocation = Vec::new();
            while let Some(timer) = self.state.pop_due_timer() {
                match timer {
                    Timer::VictimSearch | Timer::Revocation(_) | Timer::StartBy(_) => {
                        after_allocation.push(timer)
                    }
                    _ => self.on_timer(timer),
                }
            }
            self.allocator.run(&mut self.state);
            self.catch_up();
            if after_allocation.is_empty() {
                return self.state.send_new_offers();
            }
            after_allocation.into_iter().rev().for_each(|timer| self.on_timer(timer));
        }
    }

    fn on_timer(&mut self, timer: Timer) {
        let Self { state, allocator, revoker } = self;
        match timer {
            Timer::Silence(agent) => state.check_silence(agent),
            Timer::Losses => state.declare_losses(),
            Timer::Reconciliation => state.review_reconciliation(),
            Timer::Adoption => state.review_adoption(),
            Timer::Failover(framework) => state.end_failover_timeout(framework),
            Timer::Offer(offer) => state.on_offer_timer(offer),
            Timer::Penalty(agent, framework) => state.end_penalty(agent, framework),
            Timer::Filters(agent, member) => state.expire_filters(agent, member),
            Timer::Resend => state.resend_updates(),
            Timer::Floor(tenant) => state.restore_floor(tenant),
            Timer::StartBy(claim) => {
                state.end_claim(claim, Err("the resources did not come free in time"))
            }
            Timer::Drain(agent) => handlers::on_drain_timer(state, agent),
            Timer::Avoidance(demand) => avoidance::review(state, demand),
            Timer::Overdue(demand) => allocator.review_overdue(state, demand),
            Timer::Stall(agent) => allocator.review_stall(state, agent),
            Timer::Contest => allocator.end_contests(state),
            Timer::Revocation(agent) => revocation::end_notice(state, agent),
            Timer::RevokeAfter(demand) => revoker.review_claimant(state, demand),
            Timer::VictimSearch => {
                let mut round =
                    revoker.begin_round(state, |it| allocator.queue_position(state, it).0);
                while self.revoker.search_next(&mut self.state, &mut round) {
                    self.catch_up();
                }
            }
        }
        self.catch_up();
    }

    /// When the next [`Input::Tick`] is due, if no other input comes first.
    pub fn next_deadline(&self) -> Option<Time> {
        self.state.next_deadline()
    }

    /// See [`Settings::heartbeat_interval`].
    pub fn heartbeat_interval(&self) -> Duration {
        self.state.settings().heartbeat_interval()
    }

    /// Checks every sum and index. This takes time in proportion to the cluster, so it is for
    /// tests.
    pub fn check_invariants(&self) -> Result<(), Violation> {
        self.state.check_invariants()?;
        self.allocator.check_indexes(&self.state)
    }

    /// Checks what must hold after a tick: no waiting demand fits on any agent.
    pub fn check_nothing_is_left_free(&self) -> Result<(), Violation> {
        allocator::check_nothing_fits(&self.state)
    }

    /// Whether a restored master still adopts tasks that its backup lacks.
    pub fn is_adopting(&self) -> bool {
        self.state.is_adopting()
    }

    /// Refuses unless the grant may read the task's output and files, and the task has started.
    pub fn check_sandbox_owner(&self, grant: &Grant, id: &TaskId) -> Result<(), Refusal> {
        handlers::check_sandbox_owner(&self.state, grant, id)
    }

    /// Explains the longest waiting demands of the framework with this id, name or prefix.
    pub fn explain(&self, now: Time, framework: &str) -> Result<Explanations, Refusal> {
        reads::explain(&self.state, &self.allocator, now, framework)
    }

    /// Explains one demand of the framework with this id, if it is still declared. Predicting
    /// whether revocation will help may cost a look at every task.
    pub fn explain_demand(
        &self,
        now: Time,
        framework: &str,
        demand: &DemandKey,
        predict_revocation: bool,
    ) -> Option<Explanation> {
        reads::explain_demand(
            &self.state,
            &self.allocator,
            now,
            framework,
            demand,
            predict_revocation,
        )
    }

    /// Explains the first role in which the framework with this id takes open offers.
    pub fn explain_open_offers(&self, now: Time, framework: &str) -> Option<Explanation> {
        reads::explain_open_offers(&self.state, &self.allocator, now, framework)
    }

    /// How many more tasks of one shape would fit. Resources on offer count as available.
    pub fn count_room(&self, query: &RoomQuery) -> Result<RoomCount, Refusal> {
        reads::count_room(&self.state, query)
    }

    pub fn status(&self) -> ClusterStatus {
        reads::status(&self.state)
    }

    pub fn capacity(&self) -> Capacity {
        reads::capacity(&self.state)
    }

    pub fn figures(&self, now: Time) -> Figures {
        reads::figures(&self.state, now)
    }

    /// What is free but of little use: reserved, on a closed agent, or on an agent that has run out
    /// of cpus or memory.
    pub fn stranded(&self) -> Quantities {
        reads::stranded(&self.state)
    }

    /// The share and the fair share of each role that holds or demands something.
    pub fn busy_roles(&self) -> Vec<(RoleName, f64, f64)> {
        reads::busy_roles(&self.state)
    }

    /// How many declared demands `keep` accepts, and a page of them, the longest waiting first.
    pub fn longest_waiting(
        &self,
        now: Time,
        keep: impl Fn(&FrameworkName, &RoleName, &DemandKey) -> bool,
        skip: usize,
        most: usize,
    ) -> (usize, Vec<WaitingDemand>) {
        reads::longest_waiting(&self.state, now, keep, skip, most)
    }

    pub fn list_agents(&self, now: Time, request: &PageRequest) -> Page<AgentView> {
        reads::list_agents(&self.state, now, request)
    }

    pub fn list_agent_credentials(&self, request: &PageRequest) -> Page<TokenRecord> {
        reads::list_agent_credentials(&self.state, request)
    }

    pub fn list_frameworks(&self, request: &PageRequest) -> Page<FrameworkView> {
        reads::list_frameworks(&self.state, request)
    }

    pub fn list_roles(&self, request: &PageRequest) -> Page<RoleView> {
        reads::list_roles(&self.state, request)
    }

    pub fn list_offers(
        &self,
        now: Time,
        request: &PageRequest,
    ) -> Result<Page<OfferView>, Refusal> {
        reads::list_offers(&self.state, now, request)
    }

    pub fn list_tasks(&self, filter: &TaskFilter, request: &PageRequest) -> Page<TaskView> {
        reads::list_tasks(&self.state, filter, request)
    }

    /// Like [`Self::list_tasks`], with less about each task and ten times as many on a page.
    pub fn task_briefs(&self, request: &PageRequest) -> Page<TaskBrief> {
        reads::task_briefs(&self.state, request)
    }

    /// A page of the framework's tasks that are alive, or whose end it has not acknowledged.
    pub fn tracked_tasks(&self, framework: &str, after: Option<&TaskId>) -> Vec<TaskView> {
        reads::tracked_tasks(&self.state, framework, after)
    }

    /// The task with this id or name, or with a unique prefix of either.
    pub fn find_task(&self, text: &str) -> Result<TaskView, Refusal> {
        reads::find_task(&self.state, text)
    }

    /// What to tell a framework about a task that the master does not know.
    pub fn fate_of_unknown_task(&self, agent: Option<&AgentId>) -> Finding {
        reads::fate_of_unknown_task(&self.state, agent)
    }

    /// The agent with this id or hostname, and up to `most` of its live tasks.
    pub fn agent_details(
        &self,
        now: Time,
        agent: &str,
        most: usize,
    ) -> Result<AgentDetails, Refusal> {
        reads::agent_details(&self.state, now, agent, most)
    }

    pub fn agent_with_id(&self, now: Time, id: &AgentId) -> Option<AgentView> {
        reads::agent_with_id(&self.state, now, id)
    }

    /// The framework with this id or name.
    pub fn framework_details(&self, now: Time, text: &str) -> Result<FrameworkDetails, Refusal> {
        reads::framework_details(&self.state, now, text)
    }

    /// `None` if the framework has been removed.
    pub fn framework_with_name(&self, name: &str) -> Option<FrameworkView> {
        reads::framework_with_name(&self.state, name)
    }

    /// `None` once the offer has ended.
    pub fn offer_details(&self, now: Time, id: OfferId) -> Option<OfferDetails> {
        reads::offer_details(&self.state, now, id)
    }

    /// The connection of the agent that has the task's sandbox.
    pub fn session_of_task(&self, id: &TaskId) -> Result<SessionId, Refusal> {
        reads::session_of_task(&self.state, id)
    }

    pub fn session_of_agent(&self, id: &AgentId) -> Result<SessionId, Refusal> {
        reads::session_of_agent(&self.state, id)
    }

    pub fn watch_agents(&self, now: Time, cursor: WatchCursor) -> AgentChanges {
        reads::watch_agents(&self.state, now, cursor)
    }

    /// The id of the latest event. Pass it to [`Self::events_after`] to see only new ones.
    pub fn latest_event(&self) -> String {
        reads::latest_event(&self.state)
    }

    /// The latest `most` events that `keep` accepts, the latest first, each with its number. Their
    /// ids are empty.
    pub fn latest_events(
        &self,
        most: usize,
        keep: impl Fn(u64, &ClusterEvent) -> bool,
    ) -> Vec<(u64, ClusterEvent)> {
        reads::latest_events(&self.state, most, keep)
    }

    /// The events after the one with this id. With an empty id, the oldest that are kept.
    pub fn events_after(&self, after: &str) -> Result<EventBatch, Refusal> {
        reads::events_after(&self.state, after)
    }
}

#[cfg(test)]
mod tests;
