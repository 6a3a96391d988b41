//! When to look for victims: once a demand has waited, and again only after something has changed.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use allot_model::records::Record;
use allot_model::{RevocationMode, Rule, Time};

use super::rules::{Protection, Rules};
use super::victims::{NoPlan, VictimSearch};
use crate::Core;
use crate::demands::DemandEntry;
use crate::reads::brief;
use crate::table::{AgentKey, DemandId, FrameworkKey};
use crate::timers::Timer;

/// A cluster that keeps changing is looked at no more often than this.
const ROUND_INTERVAL: Duration = Duration::from_secs(1);
const SEARCHES_PER_ROUND: usize = 16;

/// While more claimants are due than one look takes, new ones bring on looks no faster than this.
const BUSY_INTERVAL: Duration = Duration::from_millis(250);

/// A suspension doubles each time, up to about a day.
const FIRST_SUSPENSION: Duration = Duration::from_secs(300);
const DOUBLINGS: u32 = 8;

fn tasks(count: usize) -> String {
    if count == 1 { "1 task".into() } else { format!("{count} tasks") }
}

impl Core {
    pub(crate) fn set_revocation_mode(&mut self, mode: RevocationMode) {
        if std::mem::replace(&mut self.revoker.mode, mode) == mode {
            return;
        }
        self.gate
            .put(Record::RevocationMode { chosen: mode, configured: self.settings.revocation });
        self.log_mode(mode);
        if mode != RevocationMode::On {
            let unsignalled = self.revoker.by_agent.iter().filter(|(_, it)| !it.record.signalled);
            for agent in unsignalled.map(|(&agent, _)| agent).collect::<Vec<_>>() {
                self.abandon_revocation(agent, "revocation was turned off");
            }
            if !self.accounts[self.accounts.root].children_unmet.fits_within(&self.totals.spare) {
                self.rescind_where(|_, _, _| true, "guarantees are no longer lent");
            }
        }
        self.all_quotas_changed();
        self.note_cluster_change();
    }

    /// The notice is given ahead, so that the signal comes when the demand has waited its time.
    fn eligible_at(&self, demand: &DemandEntry) -> Time {
        let wait = self.settings.revoke_after.saturating_sub(self.settings.notice());
        let suspension = self.frameworks.rows[demand.framework].suspension;
        (demand.unserved_since + wait).max(suspension.map(|it| it.0).unwrap_or_default())
    }

    /// Work was killed for the framework, and it has left the room unused.
    pub(crate) fn suspend_revocations(&mut self, framework: FrameworkKey) {
        let suspension = &mut self.frameworks.rows[framework].suspension;
        if suspension.is_none_or(|(until, _)| until <= self.now) {
            let times = suspension.map_or(0, |it| it.1 + 1).min(DOUBLINGS);
            *suspension = Some((self.now + FIRST_SUSPENSION * (1 << times), times));
        }
        let claimant = self.frameworks.rows[framework].record.id.clone();
        let own = self.revoker.by_agent.iter().filter(|(_, it)| it.record.claimant == claimant);
        let pending = own.filter(|(_, it)| !it.record.signalled).map(|(&agent, _)| agent);
        for agent in pending.collect::<Vec<_>>() {
            self.abandon_revocation(agent, "its claimant has left revoked room unused");
        }
        self.review_claimants_of(framework);
    }

    /// A launch shows that the framework uses what it gets.
    pub(crate) fn lift_suspension(&mut self, framework: FrameworkKey) {
        if self.frameworks.rows[framework].suspension.take().is_some() {
            self.review_claimants_of(framework);
        }
    }

    fn review_claimants_of(&mut self, framework: FrameworkKey) {
        for demand in self.frameworks.rows[framework].demands.values().copied().collect::<Vec<_>>()
        {
            if self.demands.rows[demand].waiting {
                self.review_claimant(demand);
            }
        }
    }

    /// The timer is left alone while the demand is being served, and looks again when it fires.
    pub(crate) fn review_claimant(&mut self, demand: DemandId) {
        let begins = self.eligible_at(&self.demands.rows[demand]);
        if self.now < begins {
            self.revoker.claimants.remove(&demand);
            self.timers.set(Timer::RevokeAfter(demand), begins);
        } else {
            self.revoker.claimants.insert(demand, 0);
            self.revoker.changed_at = self.allocator.next_turn();
            self.revoker.round_is_due = true;
            self.timers.set(Timer::VictimSearch, self.now.max(self.revoker.next_round_after));
        }
    }

    /// The demand has been served in the ordinary way, so its wait starts again.
    pub(crate) fn restart_wait(&mut self, demand: DemandId) {
        self.demands.rows[demand].unserved_since = self.now;
        if self.revoker.claimants.contains_key(&demand) {
            self.review_claimant(demand);
        }
    }

    pub(crate) fn remove_claimant(&mut self, demand: DemandId) {
        self.revoker.claimants.remove(&demand);
        self.timers.cancel(Timer::RevokeAfter(demand));
    }

    /// While there are no claimants this costs nothing.
    pub(crate) fn note_cluster_change(&mut self) {
        if !self.revoker.claimants.is_empty() {
            self.revoker.changed_at = self.allocator.next_turn();
            self.search_again_soon();
        }
    }

    fn search_again_soon(&mut self) {
        if !std::mem::replace(&mut self.revoker.round_is_due, true) {
            self.timers.set(Timer::VictimSearch, self.now + ROUND_INTERVAL);
        }
    }

    fn needs_another_revocation(&self, demand: &DemandEntry) -> bool {
        let under_way = demand
            .earmarks
            .iter()
            .filter(|agent| self.revoker.by_agent.contains_key(agent))
            .count() as u64;
        // Two at once could each be for the one task that a rack still has room for.
        let is_capped =
            demand.spec.constraints.iter().any(|it| matches!(it.rule(), Rule::MaxPer(_)));
        under_way < if is_capped { 1 } else { demand.unserved() }
    }

    /// Runs after allocation, so every claimant is known to fit nowhere.
    pub(crate) fn search_for_victims(&mut self) {
        self.revoker.round_is_due = false;
        if self.revoker.mode == RevocationMode::Off {
            return;
        }
        let mut by_tenant = BTreeMap::<_, Vec<_>>::new();
        for (&demand, &searched) in &self.revoker.claimants {
            if searched < self.revoker.changed_at {
                let tenant = &self.accounts[self.demands.rows[demand].tenant].role;
                by_tenant.entry(tenant).or_default().push((searched, demand));
            }
        }
        let count: usize = by_tenant.values().map(Vec::len).sum();
        if count > SEARCHES_PER_ROUND {
            self.revoker.next_round_after = self.now + BUSY_INTERVAL;
        }
        let mut due = self.revoker.rate_limits.choose(by_tenant, SEARCHES_PER_ROUND, self.now);
        let mut is_unfinished = due.len() < count;
        due.sort_by_cached_key(|&demand| self.queue_position(demand).0);
        let mut due = VecDeque::from(due);
        for _ in 0..2 * SEARCHES_PER_ROUND {
            let Some(demand) = due.pop_front() else { break };
            let tenant = &self.accounts[self.demands.rows[demand].tenant].role;
            if self.revoker.rate_limits.has_budget(tenant, self.now) {
                due.extend(self.search_for(demand).then_some(demand));
            } else {
                is_unfinished = true;
            }
        }
        if is_unfinished || !due.is_empty() {
            self.search_again_soon();
        }
    }

    /// Whether the demand's next task lies within a guarantee.
    pub(crate) fn is_guaranteed(&self, demand: DemandId) -> bool {
        let demand = &self.demands.rows[demand];
        self.accounts
            .chain(demand.member)
            .any(|it| !self.accounts[it].settings.guarantee.is_empty())
            && Rules::new(self, demand, None).has_guarantee()
    }

    /// An agent on which nothing but another's earmark keeps a guaranteed task from starting.
    fn borrowing_earmark(&self, key: DemandId) -> Option<AgentKey> {
        let demand = &self.demands.rows[key];
        let search = VictimSearch::new(Rules::new(self, demand, None), self.now);
        self.earmarks().into_iter().map(|(agent, _)| agent).find(|agent| {
            let row = &self.agents.rows[*agent];
            !self.revoker.by_agent.contains_key(agent)
                && row.earmark.as_ref().is_some_and(|it| !self.is_guaranteed(it.demand))
                && self.could_start_on(demand, row)
                && search.lacking(row, &Default::default(), true).is_empty()
        })
    }

    /// Whether a revocation began.
    fn search_for(&mut self, key: DemandId) -> bool {
        let Some(searched) = self.revoker.claimants.get_mut(&key) else { return false };
        *searched = self.allocator.next_turn();
        let demand = &self.demands.rows[key];
        if !self.needs_another_revocation(demand) {
            return false;
        }
        if self.revoker.mode == RevocationMode::On
            && self.is_guaranteed(key)
            && let Some(agent) = self.borrowing_earmark(key)
        {
            self.withdraw_from_offer(agent, "its resources are claimed by a guarantee");
            self.add_earmark(key, agent);
            return false;
        }
        let mut search = VictimSearch::new(Rules::new(self, demand, None), self.now);
        let plan = search.plan();
        let matures_at = search.matures_at;
        let overrides_at = search.overrides_at.map(|at| at.max(self.now + ROUND_INTERVAL));
        match plan {
            Ok(plan) if self.revoker.mode == RevocationMode::On => {
                let cost = Duration::from_secs(plan.victims.len() as u64)
                    / self.settings.revoke_rate.max(1);
                self.revoker.rate_limits.spend(&self.accounts[demand.tenant].role, cost, self.now);
                // It may want more, so it is due another look whether or not anything changes.
                self.revoker.claimants.insert(key, 0);
                self.begin_revocation(key, plan.agent, plan.victims);
                return true;
            }
            Ok(plan) => {
                self.log_victims(
                    self.demands.rows[key].framework,
                    &plan.victims,
                    "would_revoke",
                    "would lose",
                );
                self.restart_wait(key);
            }
            Err(no_plan) => {
                let soon = matches!(no_plan, NoPlan::AlreadyFreeing | NoPlan::IdleExecutorIsNext)
                    .then(|| self.now + Duration::from_secs(30));
                if let Some(at) = [matures_at.or(soon), overrides_at].into_iter().flatten().min() {
                    self.timers.set(Timer::RevokeAfter(key), at);
                }
            }
        }
        false
    }

    /// When revocation will help the demand, or why it will not.
    pub(crate) fn explain_revocation(&self, demand: &DemandEntry, now: Time) -> String {
        let mut own = demand
            .earmarks
            .iter()
            .filter_map(|agent| Some((agent, &self.revoker.by_agent.get(agent)?.record)));
        if let Some((&agent, record)) = own.next() {
            let (host, count) =
                (&self.agents.rows[agent].info.hostname, tasks(record.victims.len()));
            return match record.signalled {
                true => {
                    format!("{count} on {host} had the signal, and it starts when the room is free")
                }
                false => format!(
                    "{count} on {host} will be revoked for it in {}",
                    brief(record.signal_at.since(now))
                ),
            };
        }
        match self.revoker.mode {
            _ if demand.open => return "nothing is revoked for open offers; declare demand".into(),
            _ if !demand.waiting => return String::new(),
            RevocationMode::Off => return "revocation is off".into(),
            _ => {}
        }
        if let Some((until, _)) =
            self.frameworks.rows[demand.framework].suspension.filter(|it| now < it.0)
        {
            let wait = brief(until.since(now));
            return format!(
                "it left revoked room unused, so nothing is revoked for it for {wait}, or until it launches a task"
            );
        }
        let at = self.eligible_at(demand).max(now);
        let mut search = VictimSearch::new(Rules::new(self, demand, None), at);
        match search.plan() {
            Ok(plan) => {
                let (host, count) = (&self.agents.rows[plan.agent].info.hostname, tasks(plan.victims.len()));
                let verb = if self.revoker.mode == RevocationMode::On { "will" } else { "would, but for the dry run," };
                let (reason, wait) = (plan.victims[0].reason, brief((at + self.settings.notice()).since(now)));
                format!("as things stand, {count} on {host} {verb} be revoked for it in {wait} ({reason})")
            }
            Err(NoPlan::AlreadyFreeing) => "nothing need be revoked: enough is already on its way out".into(),
            Err(NoPlan::IdleExecutorIsNext) => "an idle executor will be revoked for it, after the revocation that is under way on its agent".into(),
            Err(NoPlan::NoUse) => "revocation cannot help: on no agent would what may be revoked let it start".into(),
            Err(NoPlan::Protected(protection)) => match protection {
                Protection::NoGrounds => "revocation cannot help: no guarantee, fair share or priority gives it a claim on enough".into(),
                Protection::Guaranteed => "revocation cannot help: the work in its way is within its role's guarantee".into(),
                Protection::NotRevocable => "revocation cannot help: the work in its way is in a role that is not revocable".into(),
                Protection::LongRunning(_) => {
                    let limit = humantime::format_duration(self.settings.max_lost_work);
                    let why = format!("the work in its way has run longer than --max-lost-work ({limit})");
                    match search.overrides_at.map(|at| brief(at.since(now))) {
                        Some(wait) => format!("{why}; since none of these tasks runs, revocation may help in {wait}"),
                        None => format!("revocation cannot help: {why}"),
                    }
                }
                Protection::Young(_) => {
                    let wait = brief(search.matures_at.unwrap_or(at).since(now));
                    format!("revocation may help in {wait}, when work in its way has had its minimum runtime")
                }
            },
        }
    }
}
