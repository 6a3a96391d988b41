//! [`Core`], which passes each input and each timer to the module that handles it.

use std::ops::Deref;
use std::time::Duration;

use allot_model::records::Record;
use allot_model::scheduler::Finding;
use allot_model::{AgentId, ClusterId, Epoch, Grant, Refusal, TaskId, Time};

use crate::allocator::Allocator;
use crate::io::{Effects, Input, SessionId};
use crate::reads::Cluster;
use crate::revocation::{self, Revoker};
use crate::settings::Settings;
use crate::state::{RecoveryError, State, Timer, Violation};
use crate::{allocator, avoidance, handlers, reads};

/// The leading master's state and decisions. Made by [`Core::recover`]. It dereferences to
/// [`Cluster`], which has the listings and explanations.
pub struct Core {
    cluster: Cluster,
    revoker: Revoker,
}

impl Deref for Core {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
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
        let cluster = Cluster { state, allocator: Allocator::default() };
        let mut core = Self { cluster, revoker: Revoker::default() };
        core.catch_up();
        Ok(core)
    }

    /// Takes one input, and adds what follows from it to `effects`.
    pub fn handle(&mut self, now: Time, input: Input, effects: &mut Effects) {
        let state = &mut self.cluster.state;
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
        self.cluster.state.end_input(effects, first_new);
    }

    /// Lets the allocator and revocation read what has changed in the state.
    fn catch_up(&mut self) {
        self.cluster.allocator.apply_changes_and_start_claims(&mut self.cluster.state);
        self.revoker.catch_up(&mut self.cluster.state);
    }

    fn tick(&mut self) {
        loop {
            revocation::resume_stored(&mut self.cluster.state);
            self.catch_up();
            // Whatever is free must be handed out before anything is revoked.
            let mut after_allocation = Vec::new();
            while let Some(timer) = self.cluster.state.pop_due_timer() {
                match timer {
                    Timer::VictimSearch | Timer::Revocation(_) | Timer::StartBy(_) => {
                        after_allocation.push(timer)
                    }
                    _ => self.on_timer(timer),
                }
            }
            self.cluster.allocator.run(&mut self.cluster.state);
            self.catch_up();
            if after_allocation.is_empty() {
                return self.cluster.state.send_new_offers();
            }
            after_allocation.into_iter().rev().for_each(|timer| self.on_timer(timer));
        }
    }

    fn on_timer(&mut self, timer: Timer) {
        let Self { cluster: Cluster { state, allocator }, revoker } = self;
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
                while self.revoker.search_next(&mut self.cluster.state, &mut round) {
                    self.catch_up();
                }
            }
        }
        self.catch_up();
    }

    /// When the next [`Input::Tick`] is due, if no other input comes first.
    pub fn next_deadline(&self) -> Option<Time> {
        self.cluster.state.next_deadline()
    }

    /// See [`Settings::heartbeat_interval`].
    pub fn heartbeat_interval(&self) -> Duration {
        self.cluster.state.settings().heartbeat_interval()
    }

    /// Checks every sum and index. This takes time in proportion to the cluster, so it is for
    /// tests.
    pub fn check_invariants(&self) -> Result<(), Violation> {
        self.cluster.state.check_invariants()?;
        self.cluster.allocator.check_indexes(&self.cluster.state)
    }

    /// Checks what must hold after a tick: no waiting demand fits on any agent.
    pub fn check_nothing_is_left_free(&self) -> Result<(), Violation> {
        allocator::check_nothing_fits(&self.cluster.state)
    }

    /// Whether a restored master still adopts tasks that its backup lacks.
    pub fn is_adopting(&self) -> bool {
        self.cluster.state.is_adopting()
    }

    /// Refuses unless the grant may read the task's output and files, and the task has started.
    pub fn check_sandbox_owner(&self, grant: &Grant, id: &TaskId) -> Result<(), Refusal> {
        handlers::check_sandbox_owner(&self.cluster.state, grant, id)
    }

    /// The session of the agent on which the caller may run a command in the task, or write to its
    /// stdin. `None` if the task has ended.
    pub fn session_to_enter(
        &self,
        grant: Option<&Grant>,
        id: &TaskId,
    ) -> Result<Option<SessionId>, Refusal> {
        let is_live = handlers::check_entry(&self.cluster.state, grant, id)?;
        is_live.then(|| self.cluster.session_of_task(id)).transpose()
    }

    /// What to tell a framework about a task that the master does not know.
    pub fn fate_of_unknown_task(&self, agent: Option<&AgentId>) -> Finding {
        reads::fate_of_unknown_task(&self.cluster.state, agent)
    }
}

#[cfg(test)]
mod tests;
