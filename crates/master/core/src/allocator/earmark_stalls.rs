//! An earmark may wait for a task that never ends, and must not idle its agent meanwhile at another
//! tenant's cost. So one that has stalled is held to its tenant's share, until the tasks that were
//! in its way have ended. Then it gathers in full again, and is given longer before it counts as
//! stalled, so that it outlasts tasks of any length in the end.
//!
//! A tenant decides how long its own tasks run, so an earmark that waits for those gets no such time.

use std::time::Duration;

use allot_model::{ResourceName, Resources, TaskId, Time};

use super::earmarks::Earmark;
use super::floor::equal_split;
use crate::Core;
use crate::agents::Agent;
use crate::books::Promise;
use crate::table::{AccountKey, AgentKey};
use crate::timers::Timer;
use crate::wants::Want;

const LEAST_BETWEEN_REVIEWS: Duration = Duration::from_secs(1);

pub(super) struct Stall {
    /// When the earmark last gained something, or began to gather in full.
    pub grew_at: Time,
    /// It has stalled once it has gained nothing for this long.
    patience: Duration,
    /// Since when it is held to its tenant's share.
    held_at: Option<Time>,
}

impl Stall {
    pub fn new(now: Time, earmark_after: Duration) -> Self {
        Self { grew_at: now, patience: earmark_after.saturating_mul(2), held_at: None }
    }
}

impl Core {
    /// Runs from when a plain earmark is made until it is dropped.
    pub(crate) fn review_stall(&mut self, agent: AgentKey) {
        let (row, now) = (&self.agents.rows[agent], self.now);
        let Some(earmark) = &row.earmark else { return };
        let want = &self.wants.rows[earmark.want];
        let Stall { mut grew_at, mut patience, mut held_at } = earmark.stall;
        let is_exempt =
            self.revoker.by_agent.contains_key(&agent) || self.is_guaranteed(earmark.want);
        let was_held = held_at.is_some();
        if let Some(at) = held_at {
            let is_old = |id: &TaskId, _| {
                self.tasks.rows.get(id).is_some_and(|it| it.record.launched_at <= at)
            };
            if is_exempt || !self.is_blocked_by(want, row, is_old) {
                patience = patience.max(now.since(at)).saturating_mul(2);
                (grew_at, held_at) = (now, None);
            }
        }
        if held_at.is_none() && !is_exempt {
            let is_own = |_: &TaskId, member| self.accounts.is_within(member, want.tenant);
            let has_stalled =
                now.since(grew_at) >= patience || self.is_blocked_by(want, row, is_own);
            held_at = (has_stalled && self.keeps_a_rival_waiting(earmark, row)).then_some(now);
        }
        if let Some(earmark) = &mut self.agents.rows[agent].earmark {
            earmark.stall = Stall { grew_at, patience, held_at };
        }
        let pause = self.settings.earmark_after.max(LEAST_BETWEEN_REVIEWS);
        self.timers.set(Timer::Stall(agent), now + pause);
        if was_held || held_at.is_some() {
            self.release_beyond_share(agent);
            self.gather(agent);
        }
    }

    /// Whether the chosen tasks alone leave too little of the agent for the want.
    fn is_blocked_by(
        &self,
        want: &Want,
        agent: &Agent,
        is_chosen: impl Fn(&TaskId, AccountKey) -> bool,
    ) -> bool {
        let mut taken = Resources::default();
        for (id, holding) in agent.holdings.iter() {
            if holding.member.is_some_and(|member| is_chosen(id, member)) {
                taken += &holding.booked;
            }
        }
        let left = self.capacity_for(want.member, agent).without(&taken);
        !self.needs(want, agent).resources.fits_within(&left)
    }

    /// Whether another tenant could start a task on the agent, were it not for the earmark.
    fn keeps_a_rival_waiting(&self, earmark: &Earmark, agent: &Agent) -> bool {
        let tenant = self.wants.rows[earmark.want].tenant;
        let mut idle = agent.free.clone();
        idle += &earmark.gathered.resources;
        self.allocator.waiting.iter().map(|&it| &self.wants.rows[it]).any(|rival| {
            !self.accounts.is_within(rival.member, tenant)
                && self.needs(rival, agent).resources.fits_within(&idle)
                && self.could_start_on(rival, agent)
                && self.allowance(rival.member).blocking(&rival.profile).is_none()
        })
    }

    /// The account's weighted part of a resource, with what the others leave of theirs.
    fn portion(&self, account: AccountKey, name: &ResourceName) -> u64 {
        let row = &self.accounts[account];
        let Some(parent) = row.parent else { return self.totals.total.get(name) };
        let whole = self.portion(parent, name);
        // Ranks are rounded down.
        let split = u128::from(equal_split(&self.accounts[parent], name, whole)) + 1;
        let part = (split * u128::from(row.weight())).saturating_mul(whole.into()) >> 64;
        whole.min(part as u64)
    }

    /// By how much a held earmark's tenant would exceed its share, if it had `more` as well.
    pub(super) fn beyond_share(&self, earmark: &Earmark, more: &Resources) -> Resources {
        if earmark.stall.held_at.is_none() {
            return Resources::default();
        }
        let want = &self.wants.rows[earmark.want];
        let excess = want.profile.map(|name, _| {
            let held = self.accounts[want.tenant].held.get(name);
            let all = held.saturating_add(more.amounts().get(name));
            all.saturating_sub(self.portion(want.tenant, name))
        });
        excess.into()
    }

    fn release_beyond_share(&mut self, agent: AgentKey) {
        let Some(earmark) = &self.agents.rows[agent].earmark else { return };
        let (member, gathered) = (earmark.member, earmark.gathered.clone());
        let excess = self.beyond_share(earmark, &Resources::default());
        let kept = gathered.part(gathered.resources.without(&excess));
        if kept.resources == gathered.resources {
            return;
        }
        self.unbook_promise(Promise::Earmark, agent, member, &gathered);
        self.book_promise(Promise::Earmark, agent, member, &kept);
        if let Some(earmark) = &mut self.agents.rows[agent].earmark {
            earmark.gathered = kept;
        }
        self.came_free(agent, member);
    }
}
