//! Accepting an offer: each launch is judged, stored, and only then sent to its agent.

use std::sync::Arc;
use std::time::Duration;

use allot_model::agent::{Assignment, Order, Origin};
use allot_model::records::{Record, TaskRecord};
use allot_model::scheduler::{Accept, Event, Launch, LaunchResult, Verdict};
use allot_model::{
    OfferId, Outcome, Quantities, Reason, Resources, TaskEvent, TaskId, TaskKind, TaskSpec, limits,
};

use super::Task;
use super::defaults::Sizing;
use crate::Core;
use crate::allocator::EXECUTORS_PER_TENANT;
use crate::figures::{Observation, OfferEnd};
use crate::offers::Offer;
use crate::table::{AgentKey, FrameworkKey};

/// Ended tasks that one framework may leave unacknowledged and still launch more.
const UNACKNOWLEDGED_ENDS: u64 = 100_000;

/// An offer while it is being spent.
struct Spending {
    offer: Offer,
    left: Resources,
    /// Ports and devices that some launch asks for by name, which the others must not pick.
    named: Resources,
}

impl Spending {
    fn take(&mut self, request: &Resources) -> Option<Resources> {
        let others = Some(self.named.lacking(&request.named())).filter(|it| !it.is_empty());
        let apart = others.and_then(|others| self.left.without(&others).pick(request));
        let picked = apart.or_else(|| self.left.pick(request))?;
        self.left -= &picked;
        Some(picked)
    }
}

impl Core {
    pub(crate) fn accept(&mut self, framework: FrameworkKey, accept: Accept) {
        self.spend_offer(framework, accept);
    }

    /// Returns the offer and what is left of it, if something was launched on it.
    pub(crate) fn spend_offer(
        &mut self,
        framework: FrameworkKey,
        accept: Accept,
    ) -> Option<(Offer, Resources)> {
        let number = self.offer_of(framework, accept.offer);
        let as_offered = number.and_then(|number| self.agent_if_as_offered(number, &accept));
        let open_offer = number.map(|number| &*self.offers.rows[&number]);
        let sizes = open_offer.map(|it| self.size_launches(it, &accept.launches));
        let mut sizes = sizes.into_iter().flatten();
        let matched =
            open_offer.map(|it| self.match_slots(it, &accept.launches)).unwrap_or_default();
        let mut spending = number.map(|number| {
            let offer = self.close_offer(number);
            let mut named = Resources::default();
            let asked = accept.launches.iter().map(|launch| launch.task.resources.named());
            for asked in asked.filter(|asked| !asked.is_empty()) {
                named += &offer.resources.without(&named).pick_up_to(&asked);
            }
            let mut left = offer.resources.clone();
            if !self.settings.protections.visible_overhead {
                // No offer has room for the overhead, so it comes out of what happens to be free.
                let host = &self.agents.rows[offer.agent];
                let all = host.info.overhead.map(|_, it| it * accept.launches.len() as u64);
                left += &host.free.amounts().beyond(left.amounts()).least(&all).into();
            }
            let is_used = !accept.launches.is_empty();
            self.observe_end(&offer, if is_used { OfferEnd::Accepted } else { OfferEnd::Declined });
            Spending { left, offer, named }
        });
        let mut results = Vec::with_capacity(accept.launches.len());
        let mut unasked = Vec::new();
        for (at, launch) in accept.launches.into_iter().enumerate() {
            let task = launch.task.id.clone();
            let verdict = self
                .launch(framework, accept.offer, spending.as_mut().zip(sizes.next()), launch)
                .err();
            if verdict.is_none() && matched.get(at) == Some(&false) {
                unasked.extend(
                    self.tasks.rows.get(&task).map(|it| it.record.resources.amounts().clone()),
                );
            }
            results.push(LaunchResult { task, verdict: verdict.unwrap_or(Verdict::Accepted) });
        }
        spending.iter().for_each(|spent| self.review_floor(&spent.offer, &unasked));
        let any_accepted = results.iter().any(|result| result.verdict == Verdict::Accepted);
        if let Some((agent, free)) = as_offered
            && results.iter().all(|result| result.verdict == Verdict::Accepted)
            && spending.as_ref().is_some_and(|spent| spent.left.is_empty())
            && *self.agents.rows[agent].free.amounts() == free
        {
            self.unmark_freed(agent);
        }
        match &spending {
            Some(spent) if any_accepted => self.note_leftover(&spent.offer, &spent.left),
            None if any_accepted => {}
            Some(unused) => {
                self.penalise(&unused.offer);
                if !results.is_empty() {
                    // The same offer at once would only bring the same launches again.
                    self.filter(&unused.offer, &unused.offer.resources, Duration::ZERO);
                }
            }
            None if results.is_empty() => {}
            None => self.learn_from_late_accept(framework, accept.offer),
        }
        let depends_on = if any_accepted { self.gate.written() } else { 0 };
        self.tell_after(depends_on, framework, Event::Launched { offer: accept.offer, results });
        spending.filter(|_| any_accepted).map(|spent| (spent.offer, spent.left))
    }

    /// The offer's agent and what is free there, if the accept is for just the tasks that the offer
    /// was made for. If they take all of it, nothing fits there afterwards that did not before.
    fn agent_if_as_offered(&self, number: u64, accept: &Accept) -> Option<(AgentKey, Quantities)> {
        let offer = &self.offers.rows[&number];
        let (host, (&demand, &slots)) =
            (&self.agents.rows[offer.agent], offer.slots.iter().next()?);
        let key = Some(&self.demands.rows[demand].spec.key);
        let is_as_offered =
            |it: &Launch| it.demand.as_ref() == key && it.task.kind == TaskKind::Command;
        let is_plain = self.settings.protections.whole_offers
            && offer.slots.len() == 1
            && host.offer_filters.is_empty()
            && !host.info.containment.one_principal_per_user
            && !self.is_newly_freed(offer.agent);
        (is_plain
            && accept.launches.len() as u64 == slots
            && accept.launches.iter().all(is_as_offered))
        .then(|| (offer.agent, host.free.amounts().clone()))
    }

    fn launch(
        &mut self,
        framework: FrameworkKey,
        offer: OfferId,
        spending: Option<(&mut Spending, Sizing)>,
        mut launch: Launch,
    ) -> Result<(), Verdict> {
        // The key comes before the offer, so that a repeat after a failover gets the first answer.
        if let Some(known) = self.tasks.rows.get(&launch.task.id) {
            let is_own = known.record.framework == self.frameworks.rows[framework].record.id;
            return if is_own && known.record.offer == offer {
                Ok(())
            } else {
                Err(reused(&launch.task.id))
            };
        }
        self.check_launch_access(framework, &mut launch.task)?;
        launch.task.validate().map_err(|invalid| Verdict::Invalid(invalid.to_string()))?;
        let (spending, size) = spending.ok_or_else(|| {
            Verdict::Dropped(format!("offer {offer} is no longer valid; launch on a later offer"))
        })?;
        let agent = spending.offer.agent;
        self.check_agent_takes(agent, &launch.task)?;
        self.check_constraints(framework, agent, &launch)?;
        self.check_launch_limits(&spending.offer, &launch.task)?;
        let mut needs = size.map_err(|name| {
            Verdict::Dropped(format!(
                "task {} asks for no {name}, and offer {offer} has too little left to give it the default",
                launch.task.id
            ))
        })?;
        let host = &self.agents.rows[agent];
        let (overhead, overhead_policy) =
            (host.info.overhead.clone(), self.settings.overhead_policy);
        let overhead = match launch.task.executor() {
            Some(executor) => {
                self.check_executor(framework, agent, executor).map(|()| Quantities::default())?
            }
            None if !launch.task.policy().overcommits_overhead
                && self.is_below_overhead(&launch.task.resources, host) =>
            {
                return Err(Verdict::Invalid(format!(
                    "task {} asks for {}, which is below the executor overhead of {overhead} on {}; ask for at least that",
                    launch.task.id, launch.task.resources, host.info.hostname
                )));
            }
            None => overhead,
        };
        let added = if launch.task.policy().overcommits_overhead {
            Resources::default()
        } else {
            Resources::from(overhead_policy.added(&overhead))
        };
        needs += &added;
        let mut resources = spending.take(&needs).ok_or_else(|| {
            let with = if added.is_empty() {
                String::new()
            } else {
                format!(" and executor overhead of {added}")
            };
            Verdict::Invalid(format!(
                "task {} needs {}{with}, and what is left of offer {offer} is {}; ask for less",
                launch.task.id, launch.task.resources, spending.left
            ))
        })?;
        resources -= &added;

        let (owner, host) =
            (&self.frameworks.rows[framework].record, &self.agents.rows[agent].info);
        let demands = &self.frameworks.rows[framework].demands;
        let demand = launch.demand.as_ref().and_then(|key| demands.get(key));
        let demand = demand.map(|&demand| &self.demands.rows[demand]);
        let record = Arc::new(TaskRecord {
            spec: launch.task,
            framework: owner.id.clone(),
            framework_name: owner.info.name.clone(),
            principal: owner.principal.clone(),
            role: self.accounts[spending.offer.member].role.clone(),
            agent: host.id.clone(),
            hostname: host.hostname.clone(),
            offer,
            priority: demand.map_or(0, |demand| demand.spec.priority),
            waited: demand.and_then(|demand| demand.arrivals.oldest()).map(|at| self.now.since(at)),
            demand: launch.demand,
            resources,
            overhead,
            overhead_policy,
            launched_at: self.now,
        });
        self.start(framework, agent, record);
        Ok(())
    }

    fn check_agent_takes(&self, agent: AgentKey, task: &TaskSpec) -> Result<(), Verdict> {
        let row = &self.agents.rows[agent];
        if row.allocations.contains_key(&task.id) {
            return Err(reused(&task.id));
        }
        // An executor's tasks have its user. An agent may ignore a user that is only a preference.
        let is_heeded = task.executor().is_none() && !task.policy().user_is_preference;
        if let Some(user) = task.command.user.as_deref().filter(|_| is_heeded)
            && !row.info.permits(Some(user))
        {
            return Err(Verdict::Invalid(format!(
                "task {} is to run as {user:?}, whom agent {} does not permit; name the user in \
                 the demand too",
                task.id, row.info.hostname
            )));
        }
        let missing = task.requires.missing_from(row.info.enforces);
        if !missing.is_empty() {
            return Err(Verdict::Invalid(format!(
                "task {} requires limits on {missing}, which agent {} does not enforce; require \
                 them in the demand too",
                task.id, row.info.hostname
            )));
        }
        Ok(())
    }

    /// A launch beyond the offer's slots has not been through the allocator's checks.
    fn check_constraints(
        &self,
        framework: FrameworkKey,
        agent: AgentKey,
        launch: &Launch,
    ) -> Result<(), Verdict> {
        let demands = &self.frameworks.rows[framework].demands;
        let demand = launch.demand.as_ref().and_then(|key| demands.get(key));
        let host = &self.agents.rows[agent];
        let Some(demand) = demand.map(|&demand| &self.demands.rows[demand]) else { return Ok(()) };
        demand.constraints.first_violated(&host.location, 1).map_or(Ok(()), |index| {
            Err(Verdict::Invalid(format!(
                "task {} on {} would break the constraint '{}' of demand {}",
                launch.task.id, host.info.hostname, demand.spec.constraints[index], demand.spec.key
            )))
        })
    }

    fn check_launch_limits(&self, offer: &Offer, task: &TaskSpec) -> Result<(), Verdict> {
        let (row, agent) = (&self.frameworks.rows[offer.framework], &self.agents.rows[offer.agent]);
        if let Some(most) = self.exceeded_port_limit(offer.member, &task.resources, agent) {
            return Err(Verdict::Invalid(format!(
                "task {} may have at most {most} of the ports of {}; ask for fewer",
                task.id, agent.info.hostname
            )));
        }
        let tenant = self.tenant_of(offer.framework, offer.member);
        let cause = if self.gate.uncommitted() >= self.settings.max_uncommitted {
            "the master's storage is behind; launch again later".to_string()
        } else if row.tasks.len() as u64 - row.live_tasks >= UNACKNOWLEDGED_ENDS {
            format!("the ends of {UNACKNOWLEDGED_ENDS} tasks await acknowledgement; send it first")
        } else if self.task_slots_left(tenant, agent) == 0 {
            let most = limits::TASKS_PER_AGENT;
            format!("the agent has its limit of {most} tasks, or keeps the rest for other tenants")
        } else if task.kind == TaskKind::Executor && !self.may_add_executor(tenant, agent) {
            let role = &self.accounts[tenant].role;
            format!("{role} has its limit of {EXECUTORS_PER_TENANT} executors on the agent")
        } else if let Some(why) = self.user_conflict(offer.framework, agent, task) {
            why
        } else {
            return Ok(());
        };
        Err(Verdict::Dropped(cause))
    }

    fn start(&mut self, framework: FrameworkKey, agent: AgentKey, record: Arc<TaskRecord>) {
        let id = &record.spec.id;
        self.assign_user(agent, &record);
        self.gate.put(Record::Task(record.clone()));
        let task = Task { durable_at: self.gate.written(), ..Task::new(record.clone()) };
        self.track(task, framework, Some(agent));
        self.lift_suspension(framework);
        let waited = record.demand.as_ref().and_then(|key| self.lower_demand(framework, key));
        self.gate.observe(Observation::Launched { role: record.role.clone(), waited });
        if self.take_early_kill(framework, id) {
            let killed = TaskEvent::Ended(Outcome::Killed);
            self.advance(id, killed, Reason::KilledByFramework, "killed before it started");
        } else {
            self.send_launch(agent, id);
        }
    }

    pub(crate) fn send_launch(&mut self, agent: AgentKey, id: &TaskId) {
        let Task { record, framework, .. } = &*self.tasks.rows[id];
        let origin = framework.map(|framework| Origin {
            framework: record.framework.clone(),
            principal: record.principal.clone(),
            failover_timeout: self.frameworks.rows[framework].record.info.failover_timeout,
            role: record.role.clone(),
            offer: record.offer,
            demand: record.demand.clone(),
            priority: record.priority,
            overhead: record.overhead.clone(),
            overhead_policy: record.overhead_policy,
            launched_at: record.launched_at,
        });
        let assignment = Assignment {
            task: record.spec.clone(),
            framework: record.framework_name.clone(),
            resources: record.resources.clone(),
            overhead: if record.spec.policy().overcommits_overhead {
                record.overhead.clone()
            } else {
                record.overhead_policy.added(&record.overhead)
            },
            origin: origin.map(Box::new),
        };
        self.order_when_durable(agent, Order::Launch(Box::new(assignment)));
    }
}

fn reused(id: &TaskId) -> Verdict {
    Verdict::Invalid(format!("task id {id} has been used; give each attempt an id of its own"))
}
