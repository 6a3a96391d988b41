//! Admits an agent, and settles the differences between its list of tasks and the master's.

use std::collections::BTreeMap;
use std::sync::Arc;

use allot_model::agent::{AgentInfo, HeldTask, Order, Register};
use allot_model::records::Record;
use allot_model::{
    ClusterId, Outcome, Reason, Refusal, RefusalKind, TaskEvent, TaskId, check_overhead,
    check_reservations,
};

use super::{Agent, Allocation};
use crate::core::Peer;
use crate::table::AgentKey;
use crate::tasks::Task;
use crate::timers::Timer;
use crate::{Core, Message, SessionId};

/// Kinds of resource in the whole cluster. Every sum carries them all.
const RESOURCE_KINDS: usize = 256;

impl Core {
    pub(crate) fn register(&mut self, session: SessionId, call: Register) -> Result<(), Refusal> {
        self.check_admission(&call)?;
        let agent = self.take_description(call.info);
        if !self.is_accounting_current(agent, &call.tasks) {
            self.uncount_agent(agent);
        }
        let row = &mut self.agents.rows[agent];
        row.session = Some(session);
        row.instance = Some(call.instance);
        row.last_heard = self.now;
        if std::mem::take(&mut row.expected) {
            // Others may be waiting their turn behind it.
            self.extend_agent_grace(self.settings.heartbeat_interval());
        }
        self.remove_from_losses(agent);
        self.agents.connected += 1;
        self.agents.set_awaited(agent, false);
        self.sessions.insert(session, Peer::Agent(agent));
        self.timers.set(Timer::Silence(agent), self.now + self.settings.agent_timeout);
        let registered = Order::Registered {
            cluster: self.cluster.clone(),
            epoch: self.epoch,
            heartbeat_interval: self.settings.heartbeat_interval(),
        };
        self.gate.send(Message::Agent(session, registered));
        self.compare_tasks(agent, call.tasks);
        match self.agents.rows[agent].counted {
            true => self.agent_freed(agent),
            false => self.count_agent(agent),
        }
        self.set_condition(agent, call.condition);
        self.log_agent(agent, "connected", "");
        self.follow_maintenance(agent);
        if self.settings.trust_connections {
            self.end_missing_tasks(agent);
        }
        Ok(())
    }

    pub(super) fn check_cluster(&self, joined: Option<&ClusterId>) -> Result<(), Refusal> {
        let Some(other) = joined.filter(|it| **it != self.cluster) else { return Ok(()) };
        let message = format!(
            "this agent belongs to cluster {other}, and this master leads cluster {}; point it at \
             its own master, or stop its tasks by sending its allot-supervisor SIGTERM and then \
             give it an empty data directory",
            self.cluster
        );
        Err(Refusal::new(RefusalKind::Conflict, message))
    }

    fn check_admission(&self, call: &Register) -> Result<(), Refusal> {
        let refuse = |message: String| Err(Refusal::new(RefusalKind::Conflict, message));
        self.check_cluster(call.membership.as_ref().map(|(cluster, _)| cluster))?;
        match &call.membership {
            Some((_, epoch)) if *epoch > self.epoch => {
                return refuse(format!(
                    "this agent has seen epoch {epoch}, and this master is at epoch {}; the \
                     master is running on an old copy of its data directory",
                    self.epoch
                ));
            }
            _ => {}
        }
        if self.is_gone(&call.info.id) {
            return Err(super::maintenance::gone(&call.info.id));
        }
        let known = self.agents.by_id.get(&call.info.id).map(|&agent| &self.agents.rows[agent]);
        let is_alive = |agent: &&Agent| {
            agent.session.is_some()
                && self.now.since(agent.last_heard) < 2 * self.settings.heartbeat_interval()
        };
        if let Some(twin) =
            known.filter(is_alive).filter(|it| it.instance.as_ref() != Some(&call.instance))
        {
            let message = format!(
                "agent {} is connected from {}; if this data directory is a copy of that one, give \
                 this agent an empty one",
                call.info.id, twin.info.hostname
            );
            return Err(Refusal::new(RefusalKind::Taken, message));
        }
        call.info.resources.check_capacity()?;
        check_overhead(&call.info.overhead, call.info.resources.amounts())?;
        check_reservations(&call.info.resources, &call.info.reservations)?;
        match self.agents.known_total.checked_add(call.info.resources.amounts()) {
            None => refuse("with this agent, a resource of the cluster would exceed 2^64".into()),
            Some(total) if total.iter().count() > RESOURCE_KINDS => refuse(format!(
                "with this agent, the cluster would have more than {RESOURCE_KINDS} kinds of resource"
            )),
            Some(_) => Ok(()),
        }
    }

    /// Leaves the agent known, without a connection and, if it has changed, not counted. Writes
    /// only what is new.
    fn take_description(&mut self, mut info: AgentInfo) -> AgentKey {
        self.add_pending_user_owners(&mut info);
        let info = Arc::new(info);
        let Some(&agent) = self.agents.by_id.get(&info.id) else {
            self.gate.put(Record::Agent(info.clone()));
            return self.agents.add(info, self.now);
        };
        if let Some(old) = self.agents.rows[agent].session {
            let message = format!("agent {} has registered over another connection", info.id);
            // Connections can arrive out of order, so the old one may be the one in use.
            self.close(old, Refusal::new(RefusalKind::Busy, message));
        }
        if self.agents.rows[agent].info != info {
            self.uncount_agent(agent);
            self.clear_location(agent);
            let row = &mut self.agents.rows[agent];
            row.location = self.agents.domains.move_in(agent, &info);
            self.agents.known_total -= row.info.resources.amounts();
            self.agents.known_total += info.resources.amounts();
            row.info = info.clone();
            self.gate.put(Record::Agent(info));
            self.recount_tasks_on(agent);
        }
        agent
    }

    /// Whether booking the agent's tasks afresh would come to what is booked already.
    fn is_accounting_current(&self, agent: AgentKey, held: &[HeldTask]) -> bool {
        let row = &self.agents.rows[agent];
        !row.overbooked
            && row.reserved.is_empty()
            && row.allocations.values().all(|allocation| allocation.member.is_some())
            && held.iter().all(|task| row.allocations.contains_key(&task.id))
    }

    fn compare_tasks(&mut self, agent: AgentKey, held: Vec<HeldTask>) {
        let mut held: BTreeMap<_, _> = held.into_iter().map(|t| (t.id.clone(), t)).collect();
        let row = &mut self.agents.rows[agent];
        row.missing.clear();
        row.allocations.retain(|_, allocation| allocation.member.is_some());
        if self.is_adopting() {
            held.values_mut().for_each(|task| self.adopt_task(agent, task));
        }
        let allocations = self.agents.rows[agent].allocations.iter();
        let mut ids: Vec<_> = allocations.map(|(id, it)| (it.in_executor, id.clone())).collect();
        // An executor's launch goes before its tasks'.
        ids.sort_by_key(|&(in_executor, _)| in_executor);
        for (_, id) in ids {
            match held.remove(&id) {
                // Its final update follows.
                Some(task) if task.ended => {}
                Some(task) => self.resume_task(agent, &id, task.started),
                None => self.handle_missing_task(agent, &id),
            }
        }
        // Their resources stay out of offers until the agent says that they have ended.
        for orphan in held.into_values().filter(|task| !task.ended) {
            self.order_when_durable(agent, Order::Kill(orphan.id.clone()));
            self.add_allocation(agent, orphan.id, Allocation::orphan(orphan.resources));
        }
    }

    fn resume_task(&mut self, agent: AgentKey, id: &TaskId, started: bool) {
        let task = &self.tasks.rows[id];
        if started && task.progress.started_at.is_none() && self.predates_restore(&task.record) {
            // The agent's word of the start went to a master whose records are gone.
            let launched_at = task.record.launched_at;
            self.tasks.get_mut(id).progress.started_at = Some(launched_at);
            let message = "the restored master has found it running";
            if !self.advance(id, TaskEvent::Started, Reason::MasterRestored, message) {
                self.store_progress(id);
            }
        }
        let progress = &self.tasks.rows[id].progress;
        let (started, kill_requested) =
            (started || progress.started_at.is_some(), progress.kill.is_some());
        let event = TaskEvent::AgentReturned { started, doomed: kill_requested };
        self.advance(id, event, Reason::AgentReturned, "its agent is back");
        if kill_requested {
            self.order_when_durable(agent, self.tasks.rows[id].kill_order());
        }
    }

    /// An agent forgets a task only after the master has stored its end. So one that it lacks
    /// never reached it, unless the agent or the master has lost state.
    fn handle_missing_task(&mut self, agent: AgentKey, id: &TaskId) {
        let Task { record, progress, .. } = &*self.tasks.rows[id];
        if progress.started_at.is_some() || progress.kill.is_some() || self.predates_restore(record)
        {
            self.agents.rows[agent].missing.push(id.clone());
        } else {
            self.resume_task(agent, id, false);
            self.send_launch(agent, id);
        }
    }

    /// A registration can come late, on a connection that the agent has given up, and lack tasks
    /// that run. So none is ended for that until the agent is heard again on the same connection.
    pub(crate) fn end_missing_tasks(&mut self, agent: AgentKey) {
        for id in std::mem::take(&mut self.agents.rows[agent].missing) {
            let Task { record, progress, .. } = &*self.tasks.rows[&id];
            let (outcome, reason, message) = match progress.kill {
                _ if self.predates_restore(record) => (
                    Outcome::Lost,
                    Reason::MasterRestored,
                    "its agent no longer has it, and its end is not in the master's backup",
                ),
                Some(reason) if progress.started_at.is_none() => (
                    if reason.is_revocation() { Outcome::Revoked } else { Outcome::Killed },
                    reason,
                    "killed before it started",
                ),
                _ => (Outcome::Lost, Reason::AgentRestarted, "its agent came back without it"),
            };
            self.advance(&id, TaskEvent::Ended(outcome), reason, message);
        }
    }
}
