//! The steps that make one task fit on one agent: a smaller task, another role, or more space.

use allot_model::units::MIB;
use allot_model::{Quantities, ResourceName, Resources};

use super::obstacles::Diagnosis;
use super::space::{Space, When};
use crate::fit::{self, QuotaBound};
use crate::state::{Agent, Allotment, DemandEntry, disk};
use crate::views::Step;

/// One task of a demand on one agent.
pub(super) struct Request<'a> {
    space: Space<'a>,
    demand: &'a DemandEntry,
    /// Its shape with its defaults, and with `raised`.
    asked: Resources,
    /// What it must ask for at least and does not, under the overhead policy `minimum`.
    pub raised: Quantities,
    /// The executor overhead that comes on top of `asked`.
    overhead: Quantities,
    is_overhead_charged: bool,
}

/// An amount that is no larger, and that a person can type.
pub(super) fn rounded_down(name: &ResourceName, amount: u64, pool: &Resources) -> u64 {
    let unit = match name {
        ResourceName::Mem | ResourceName::Disk if amount >= MIB => MIB,
        _ if *name == ResourceName::gpus() || pool.devices().contains_key(name) => 1000,
        _ => 1,
    };
    amount - amount % unit
}

impl<'a> Request<'a> {
    pub fn new(diagnosis: &Diagnosis<'a>, agent: &'a Agent) -> Self {
        let Diagnosis { state, demand, .. } = *diagnosis;
        let needs = fit::task_needs(state, demand, agent);
        let overhead = fit::overhead_of(state, demand, agent);
        let mut added = overhead.clone();
        added += disk(demand.new_volume_disk()).amounts();
        let mut asked = needs.resources.clone();
        for (name, amount) in added.iter() {
            let rest = asked.amounts().get(name).saturating_sub(amount);
            asked = asked.with_amount(name, rest);
        }
        let mut raised = Quantities::default();
        if fit::is_below_overhead(state, demand, agent) {
            let shape = demand.spec.shape.amounts();
            for (name, least) in agent.info.overhead.iter().filter(|it| shape.get(it.0) < it.1) {
                raised.set(name, least);
                asked = asked.with_amount(name, least);
            }
        }
        let is_overhead_charged = needs.uncharged.is_empty();
        Self { space: diagnosis.space(agent), demand, asked, raised, overhead, is_overhead_charged }
    }

    fn needs_with(&self, asked: &Resources, overhead: &Quantities) -> Allotment {
        let mut resources = asked.clone();
        resources += &disk(self.demand.new_volume_disk());
        resources += &overhead.clone().into();
        let uncharged =
            if self.is_overhead_charged { Default::default() } else { overhead.clone() };
        Allotment { resources, uncharged }
    }

    fn needs(&self) -> Allotment {
        self.needs_with(&self.asked, &self.overhead)
    }

    pub fn fits(&self, when: When) -> bool {
        self.space.fits(&self.needs(), when)
    }

    /// The most of one resource that the task could ask for on the agent, if that were empty.
    pub fn most_of(&self, name: &ResourceName) -> u64 {
        let pool = self.space.pool(When::Idle);
        let added = self.needs().resources.amounts().get(name) - self.asked(name);
        rounded_down(name, pool.amounts().get(name).saturating_sub(added), &pool)
    }

    pub fn asked(&self, name: &ResourceName) -> u64 {
        self.asked.amounts().get(name)
    }

    /// The largest task that fits, if it has some of each resource that this one has.
    pub fn ask_for_less(&self, when: When) -> Option<Vec<Step>> {
        let space = &self.space;
        let pool = space.pool(when);
        let needs = self.needs();
        let mut most = Quantities::default();
        for (name, asked) in self.asked.amounts().iter() {
            let lacking = needs.resources.amounts().beyond(pool.amounts()).get(name);
            let bounds = space.quota.0.iter().filter(|bound| bound.resource == *name);
            let over =
                bounds.map(|bound| space.excess(bound, &needs, when)).fold(lacking, u64::max);
            let fitting = asked.saturating_sub(over);
            let alone = Resources::default().with_amount(name, fitting);
            let fitting = space.exceeded_port_limit(&alone).unwrap_or(fitting);
            if fitting < asked {
                most.set(name, Some(rounded_down(name, fitting, &pool)).filter(|&it| it != 0)?);
            }
        }

        let mut steps = Vec::new();
        let mut asked = self.asked.clone();
        if !asked.named().fits_within(&pool) || most.iter().any(|it| asked.named_amount(it.0) != 0)
        {
            asked = asked.amounts().clone().into();
            steps.push(Step::AskByCount);
        }
        asked = most.iter().fold(asked, |rest, (name, amount)| rest.with_amount(name, amount));
        steps.extend((!most.is_empty()).then_some(Step::AskForAtMost(most)));
        let needs = self.needs_with(&asked, &self.overhead);
        steps.extend((!space.fits(&needs, When::Now)).then_some(Step::WaitForTasks));
        let is_valid =
            asked.check_request().is_ok() && !space.state.is_below_overhead(&asked, space.agent);
        (is_valid && space.fits(&needs, when)).then_some(steps)
    }

    /// A role that the owner's token permits, and whose reservation here would hold the task.
    pub fn change_role(&self) -> Option<Vec<Step>> {
        let Space { state, agent, .. } = self.space;
        let needs = self.needs();
        if needs.resources.fits_within(&self.space.pool(When::Idle)) {
            return None;
        }
        let user = self.demand.spec.user.as_ref();
        agent.reserved.iter().find_map(|reserved| {
            let role = &state.account(reserved.role).role;
            let quota = fit::quota_of(state, reserved.role);
            let space = Space { state, member: reserved.role, quota: &quota, agent };
            let wait = (!space.fits(&needs, When::Now)).then_some(Step::WaitForTasks);
            (state.owner_may_use(self.demand.framework, role, user)
                && space.fits(&needs, When::Idle))
            .then(|| [Step::RunInRole(role.clone())].into_iter().chain(wait).collect())
        })
    }

    /// What an operator would have to change, short of replacing the agent.
    pub fn make_space(&self, when: When) -> Option<Vec<Step>> {
        let space = &self.space;
        let host = || space.agent.info.hostname.clone();
        let idle = space.pool(When::Idle);
        let whole = space.agent.info.resources.without(&disk(space.agent.volume_disk()));
        let bare = self.needs_with(&self.asked, &Quantities::default()).resources;
        let mut needs = self.needs();
        let mut pool = space.pool(When::Now).into_owned();
        let mut steps = Vec::new();
        if space.exceeded_port_limit(&needs.resources).is_some() {
            return None;
        } else if needs.resources.fits_within(&idle) {
            // Only the quota is in the way.
        } else if needs.resources.fits_within(&whole) {
            let lacking = needs.resources.lacking(&idle.pick_up_to(&needs.resources));
            pool = space.unused();
            for it in space.foreign_reservations() {
                if it.resources.amounts().least(lacking.amounts()).is_empty() {
                    pool = pool.without(it.resources);
                } else {
                    let role = it.role.clone();
                    steps.push(Step::Unreserve { host: host(), role, dynamic: it.dynamic });
                }
            }
        } else if bare.fits_within(&idle) {
            let to = self.overhead.least(&idle.amounts().beyond(bare.amounts()));
            needs = self.needs_with(&self.asked, &to);
            let dropped = self.overhead.iter().filter(|it| to.get(it.0) == 0);
            let dropped = dropped.map(|it| it.0.clone()).collect();
            steps.push(Step::LowerOverhead { host: host(), to, dropped });
        } else {
            return None;
        }

        let mut must_wait = !needs.resources.fits_within(&pool);
        for bound in &space.quota.0 {
            let excess = space.excess(bound, &needs, When::Now);
            if space.excess(bound, &needs, when) == 0 {
                must_wait |= excess != 0;
            } else {
                steps.push(self.loosen(bound, excess)?);
            }
        }
        let is_a_change = !steps.is_empty();
        steps.extend(must_wait.then_some(Step::WaitForTasks));
        is_a_change.then_some(steps)
    }

    /// The change to a role's settings that gives the bound `excess` more headroom.
    fn loosen(&self, bound: &QuotaBound, excess: u64) -> Option<Step> {
        let Space { state, member, .. } = self.space;
        let name = &bound.resource;
        let resource = name.clone();
        let account = state.account(bound.account);
        let by = excess.saturating_add(bound.deficit).saturating_add(bound.overdraft);
        if let Some((_, limit)) = account.settings.limit.iter().find(|it| it.0 == name) {
            // A default that the limit has cut grows with it.
            let usual = state.defaults_for(state.root(), &self.demand.spec.shape);
            let growth = usual.beyond(&self.demand.defaults).get(name);
            let to = limit.saturating_add(by).saturating_add(growth);
            return Some(Step::RaiseLimit { role: account.role.clone(), resource, to });
        }
        let others = account.children.iter().filter(|&&it| !state.is_within(member, it));
        others.map(|&it| state.account(it)).find_map(|other| {
            let to = other.settings.guarantee.get(name).checked_sub(by)?;
            // Lowering it below these would free nothing more.
            let floor = other.consumed().get(name).max(other.children_guaranteed.get(name));
            let role = other.role.clone();
            (to >= floor).then(|| Step::LowerGuarantee { role, resource: name.clone(), to })
        })
    }

    /// The resources of a new agent with this one's overhead, and the limits to raise for it.
    pub fn on_new_agent(&self) -> Option<(Resources, Vec<Step>)> {
        let Space { state, quota, .. } = self.space;
        let mut asked = self.demand.spec.shape.clone();
        asked += &self.demand.defaults.clone().into();
        if self.demand.needs_some_mem {
            asked = self.asked.clone();
        }
        let Allotment { mut resources, uncharged } = self.needs_with(&asked, &self.overhead);
        let charged = resources.amounts().beyond(&uncharged);
        let mut steps = Vec::new();
        for bound in &quota.0 {
            let name = &bound.resource;
            let needed = resources.amounts().get(name);
            if bound.account == state.root() && needed != 0 {
                // It must first cover what is missing of other roles' guarantees.
                resources = resources.with_amount(name, needed.saturating_add(bound.deficit));
            } else if charged.get(name) > bound.headroom {
                steps.push(self.loosen(bound, charged.get(name) - bound.headroom)?);
            }
        }
        // An agent keeps a tenth of a large range of ports from any one task.
        let ports = resources.amounts().port_count();
        let ports = fit::ports_for_one_task_of(ports);
        Some((resources.with_amount(&ResourceName::Ports, ports), steps))
    }
}
