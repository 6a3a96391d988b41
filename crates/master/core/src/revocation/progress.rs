//! One revocation from its notice, through the signal, to the hand-over or to being called off.

use std::collections::BTreeSet;
use std::time::Duration;

use allot_model::records::{Record, RecordKey, RevocationRecord, Victim};
use allot_model::scheduler::Event;
use allot_model::{FrameworkName, Reason, RevocationId, RevocationMode, RevocationNotice, TaskId};

use super::Revocation;
use super::rules::Rules;
use super::victims::VictimSearch;
use crate::Core;
use crate::table::{AgentKey, DemandId, FrameworkKey};
use crate::timers::Timer;
use crate::views::ClusterEvent;

fn for_what(reason: Reason, claimant: &FrameworkName) -> String {
    match reason {
        Reason::Guarantee => format!("for the guarantee of {claimant}'s role"),
        Reason::Priority => format!("for {claimant}'s higher priority"),
        _ => format!("for {claimant}'s fair share"),
    }
}

impl Core {
    pub(super) fn begin_revocation(
        &mut self,
        demand: DemandId,
        agent: AgentKey,
        victims: Vec<Victim>,
    ) {
        self.withdraw_from_offer(agent, "its resources are claimed by a revocation");
        let row = &self.demands.rows[demand];
        let framework = row.framework;
        self.revoker.begun += 1;
        let record = RevocationRecord {
            id: RevocationId::numbered(self.epoch, self.revoker.begun),
            agent: self.agents.rows[agent].info.id.clone(),
            claimant: self.frameworks.rows[framework].record.id.clone(),
            demand: row.spec.key.clone(),
            victims: Vec::new(),
            signal_at: self.now + self.settings.notice(),
            signalled: false,
        };
        self.timers.set(Timer::Revocation(agent), record.signal_at);
        self.revoker
            .by_agent
            .insert(agent, Revocation { record, demand: Some(demand), durable_at: 0 });
        self.log_victims(framework, &victims, "noticed", "is to lose");
        self.set_victims(agent, victims);
        self.add_earmark(demand, agent);
    }

    /// Stores the change, and tells each framework whose list it alters.
    fn set_victims(&mut self, agent: AgentKey, victims: Vec<Victim>) {
        let Some(revocation) = self.revoker.by_agent.get_mut(&agent) else { return };
        let old = std::mem::replace(&mut revocation.record.victims, victims.clone());
        self.gate.put(Record::Revocation(Box::new(revocation.record.clone())));
        revocation.durable_at = self.gate.written();
        let only_in = |these: &[Victim], those: &[Victim]| {
            these
                .iter()
                .filter(|it| those.iter().all(|other| other.task != it.task))
                .cloned()
                .collect::<Vec<_>>()
        };
        for framework in self.owners(&[only_in(&old, &victims), only_in(&victims, &old)].concat()) {
            self.send_notice(agent, framework, None);
        }
    }

    fn owners(&self, victims: &[Victim]) -> BTreeSet<FrameworkKey> {
        let live = victims
            .iter()
            .filter_map(|victim| self.tasks.rows.get(&victim.task))
            .filter(|it| it.agent.is_some());
        live.filter_map(|task| task.framework).collect()
    }

    fn claimant_name(&self, record: &RevocationRecord) -> Option<FrameworkName> {
        let framework = *self.frameworks.by_id.get(&record.claimant)?;
        Some(self.frameworks.rows[framework].record.info.name.clone())
    }

    fn send_notice(&mut self, agent: AgentKey, framework: FrameworkKey, refusal: Option<String>) {
        let Revocation { record, durable_at, .. } = &self.revoker.by_agent[&agent];
        let own = record
            .victims
            .iter()
            .filter(|it| self.frameworks.rows[framework].tasks.contains(&it.task));
        let mut notice = RevocationNotice::new(record.id.clone());
        notice.tasks = own.clone().map(|victim| victim.task.clone()).collect();
        notice.reason = own.map(|victim| victim.reason).next();
        notice.message = notice
            .reason
            .zip(self.claimant_name(record))
            .map(|(it, name)| for_what(it, &name))
            .unwrap_or_default();
        if notice.reason == Some(Reason::FairShare) {
            let others = self.agents.rows[agent].live_tasks().filter(|id| {
                self.tasks.rows[*id].framework == Some(framework)
                    && self.loses_too_much(self.at_risk_since(id), record.signal_at)
                    && !notice.tasks.contains(id)
            });
            notice.protected = others.cloned().collect();
        }
        (notice.signal_in, notice.refusal) = (record.signal_at.since(self.now), refusal);
        self.tell_after(*durable_at, framework, Event::Revocation(notice));
    }

    /// The framework has connected again.
    pub(crate) fn repeat_notices(&mut self, framework: FrameworkKey) {
        let tasks =
            self.frameworks.rows[framework].tasks.iter().filter_map(|id| self.tasks.rows[id].agent);
        for agent in tasks.collect::<BTreeSet<_>>() {
            let pending =
                self.revoker.by_agent.get(&agent).map(|it| &it.record).filter(|it| !it.signalled);
            if pending.is_some_and(|record| self.owners(&record.victims).contains(&framework)) {
                self.send_notice(agent, framework, None);
            }
            if let Some(notice) = self.drain_notices(agent).remove(&framework) {
                self.tell(framework, Event::Revocation(notice));
            }
        }
    }

    /// The framework gives up `tasks` in place of its own among the victims.
    pub(crate) fn substitute(
        &mut self,
        framework: FrameworkKey,
        id: RevocationId,
        tasks: Vec<TaskId>,
    ) {
        let found = self.revoker.by_agent.iter().find(|(_, it)| it.record.id == id);
        let Some((&agent, revocation)) =
            found.filter(|(_, it)| self.owners(&it.record.victims).contains(&framework))
        else {
            let agent = id.as_str().strip_prefix("drain-").and_then(|it| self.agents.by_id.get(it));
            let drain = agent.and_then(|&agent| self.drain_notices(agent).remove(&framework));
            let mut notice = drain.unwrap_or_else(|| RevocationNotice::new(id));
            notice.refusal = Some(
                if notice.tasks.is_empty() {
                    "that revocation is over"
                } else {
                    "a drain takes every task"
                }
                .into(),
            );
            return self.tell(framework, Event::Revocation(notice));
        };
        let (row, own) = (&self.agents.rows[agent], &self.frameworks.rows[framework].tasks);
        let (replaced, mut victims): (Vec<_>, Vec<_>) =
            revocation.record.victims.iter().cloned().partition(|it| own.contains(&it.task));
        let stranger = tasks
            .iter()
            .find(|id| !own.contains(*id) || !row.allocations.contains_key(*id))
            .cloned();
        let offered = BTreeSet::from_iter(tasks).into_iter();
        victims.extend(offered.map(|task| Victim {
            task,
            reason: replaced[0].reason,
            volunteered: true,
        }));
        let result = match (stranger, revocation.demand.filter(|_| !revocation.record.signalled)) {
            (_, None) => {
                Err("it is too late, or too soon after a restart of the master".to_string())
            }
            (Some(id), _) => {
                Err(format!("{id} is no live task of this framework on {}", row.info.hostname))
            }
            (None, Some(demand)) => (VictimSearch::new(
                Rules::new(self, &self.demands.rows[demand], Some(agent)),
                self.now,
            ))
            .confirm(row, &victims)
            .ok_or_else(|| "those would not free enough".to_string()),
        };
        match result {
            Ok(victims) if victims != revocation.record.victims => self.set_victims(agent, victims),
            unchanged => self.send_notice(agent, framework, unchanged.err()),
        }
    }

    pub(crate) fn on_revocation_timer(&mut self, agent: AgentKey) {
        let Revocation { record, demand, .. } = &self.revoker.by_agent[&agent];
        let Some(demand) = demand.map(|demand| &self.demands.rows[demand]) else {
            return self.abandon_revocation(agent, "its claimant or its agent did not come back");
        };
        if record.signalled {
            return self.abandon_revocation(agent, "the room did not come free");
        }
        // Much can change during a notice, so the case is heard again.
        let mut search = VictimSearch::new(Rules::new(self, demand, Some(agent)), self.now);
        let confirmed = search.confirm(&self.agents.rows[agent], &record.victims);
        let Some(victims) = confirmed.filter(|_| self.revoker.mode == RevocationMode::On) else {
            return self.abandon_revocation(agent, "the claim no longer holds");
        };
        let claimant = self.frameworks.rows[demand.framework].record.info.name.clone();
        let graces =
            self.agents.rows[agent].live_tasks().map(|id| self.tasks.rows[id].record.spec.grace);
        let timeout = self.timeout(graces);
        self.timers.set(Timer::Revocation(agent), self.now + timeout);
        self.revoker.by_agent.entry(agent).and_modify(|it| it.record.signalled = true);
        self.set_victims(agent, victims.clone());
        // An executor's tasks are told before it is.
        for Victim { task, reason, .. } in victims.iter().rev() {
            if self.tasks.rows[task].grace() > self.settings.max_revoke_grace {
                self.set_kill_grace(task, self.settings.max_revoke_grace);
            }
            self.revoke_task(
                task,
                *reason,
                Some(&claimant),
                &format!("revoked {}", for_what(*reason, &claimant)),
            );
        }
    }

    /// How long a revocation waits for tasks with these grace periods to go.
    fn timeout(&self, graces: impl Iterator<Item = Duration>) -> Duration {
        let longest = graces.max().unwrap_or_default();
        longest.min(self.settings.max_revoke_grace) + self.settings.agent_timeout
    }

    pub(crate) fn revoke_task(
        &mut self,
        id: &TaskId,
        reason: Reason,
        claimant: Option<&FrameworkName>,
        why: &str,
    ) {
        let task = &self.tasks.rows[id];
        if task.progress.kill.is_none() {
            let record = &task.record;
            let message = format!(
                "{} loses {id} ({}) on {}: {why}",
                record.framework_name, record.resources, record.hostname
            );
            let event = ClusterEvent::new("revocation", "signalled", message).about(record);
            self.event_log.add(
                self.now,
                ClusterEvent { reason: Some(reason), claimant: claimant.cloned(), ..event },
            );
            self.kill_because(id, reason, why);
        }
    }

    /// Ends the revocation and lets go of what it has gathered.
    pub(crate) fn abandon_revocation(&mut self, agent: AgentKey, why: &str) {
        self.end_revocation(agent, Err(why));
        self.drop_earmark(agent);
    }

    /// `Ok` if the claimant is being offered the room.
    pub(crate) fn end_revocation(&mut self, agent: AgentKey, outcome: Result<(), &str>) {
        let Some(Revocation { record, durable_at, .. }) = self.revoker.by_agent.remove(&agent)
        else {
            return;
        };
        self.timers.cancel(Timer::Revocation(agent));
        self.gate.delete(RecordKey::Revocation(record.agent.clone()));
        if self.revoker.unclaimed.remove(&agent) {
            self.agents.rows[agent].awaits_claimant = false;
            self.agent_freed(agent);
        }
        if !record.signalled {
            for framework in self.owners(&record.victims) {
                self.tell_after(
                    durable_at,
                    framework,
                    Event::Revocation(RevocationNotice::new(record.id.clone())),
                );
            }
        }
        let (what, how) = match (record.signalled, outcome) {
            (true, Ok(())) => ("completed", "is complete, and the room is offered".to_string()),
            (true, Err(why)) => ("unclaimed", format!("ends with no hand-over: {why}")),
            (false, Ok(())) => ("called_off", "is called off: the room came free".to_string()),
            (false, Err(why)) => ("called_off", format!("is called off: {why}")),
        };
        let (claimant, hostname) =
            (self.claimant_name(&record), self.agents.rows[agent].info.hostname.clone());
        let name = claimant.as_ref().map_or(record.claimant.as_str(), |name| name.as_str());
        let event = ClusterEvent::new(
            "revocation",
            what,
            format!("{} on {hostname} for {name} {how}", record.id),
        );
        self.event_log.add(self.now, ClusterEvent { claimant, hostname: Some(hostname), ..event });
    }

    pub(crate) fn recover_revocation(&mut self, agent: AgentKey, record: RevocationRecord) {
        self.revoker.by_agent.insert(agent, Revocation { record, demand: None, durable_at: 0 });
        self.revoker.unclaimed.insert(agent);
        self.agents.rows[agent].awaits_claimant = true;
        self.timers.set(Timer::Revocation(agent), self.now + self.settings.agent_timeout);
    }

    /// Goes on with each stored revocation whose agent and demand are both back.
    pub(crate) fn resume_revocations(&mut self) {
        for agent in self.revoker.unclaimed.clone() {
            let record = &self.revoker.by_agent[&agent].record;
            let framework =
                self.frameworks.by_id.get(&record.claimant).map(|&it| &self.frameworks.rows[it]);
            let Some(framework) = framework.filter(|it| !it.record.removed) else {
                self.abandon_revocation(agent, "its claimant has left");
                continue;
            };
            let demand = framework
                .demands
                .get(&record.demand)
                .copied()
                .filter(|&demand| self.demands.rows[demand].waiting);
            let Some(demand) = demand.filter(|_| self.agents.rows[agent].session.is_some()) else {
                continue;
            };
            let graces = record
                .victims
                .iter()
                .filter_map(|it| Some(self.tasks.rows.get(&it.task)?.record.spec.grace));
            let timeout = self.timeout(graces);
            self.timers.set(
                Timer::Revocation(agent),
                if record.signalled { self.now + timeout } else { record.signal_at },
            );
            self.revoker.by_agent.entry(agent).and_modify(|it| it.demand = Some(demand));
            self.revoker.unclaimed.remove(&agent);
            self.agents.rows[agent].awaits_claimant = false;
            self.agent_freed(agent);
            match self.agents.rows[agent].is_open() {
                true => self.add_earmark(demand, agent),
                false => self.end_revocation(agent, Err("its agent takes no tasks")),
            }
        }
    }

    pub(super) fn log_victims(
        &mut self,
        claimant: FrameworkKey,
        victims: &[Victim],
        what: &str,
        verb: &str,
    ) {
        let claimant = &self.frameworks.rows[claimant].record.info.name;
        for victim in victims {
            let task = &self.tasks.rows[&victim.task].record;
            let (owner, why) = (&task.framework_name, for_what(victim.reason, claimant));
            let message = format!(
                "{owner} {verb} {} ({}) on {} {why}",
                victim.task, task.resources, task.hostname
            );
            let event = ClusterEvent::new("revocation", what, message).about(task);
            self.event_log.add(
                self.now,
                ClusterEvent {
                    reason: Some(victim.reason),
                    claimant: Some(claimant.clone()),
                    ..event
                },
            );
        }
    }

    pub(super) fn log_mode(&mut self, mode: RevocationMode) {
        self.event_log.add(
            self.now,
            ClusterEvent::new("revocation", "mode", format!("revocation is now {mode}")),
        );
    }
}
