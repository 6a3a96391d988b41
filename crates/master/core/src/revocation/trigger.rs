//! When to look for victims: once a demand has waited, and again only after something has changed.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use allot_model::records::Record;
use allot_model::{RevocationMode, Rule, Time};

use super::rules::{Court, Protection};
use super::victims::{Hindrance, Hunt};
use crate::Core;
use crate::reads::brief;
use crate::table::{AgentKey, FrameworkKey, WantKey};
use crate::timers::Timer;
use crate::wants::Want;

/// A cluster that keeps changing is looked at no more often than this.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
const SEARCHES_PER_LOOK: usize = 16;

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
        self.out.put(Record::RevocationMode { chosen: mode, configured: self.settings.revocation });
        self.log_mode(mode);
        if mode != RevocationMode::On {
            let unsignalled = self.revoker.by_agent.iter().filter(|(_, it)| !it.record.signalled);
            for agent in unsignalled.map(|(&agent, _)| agent).collect::<Vec<_>>() {
                self.abandon_revocation(agent, "revocation was turned off");
            }
            if !self.accounts[self.accounts.root].children_unmet.fits_within(&self.totals.spare) {
                self.take_back_promises(|_, _, _| true, "guarantees are no longer lent");
            }
        }
        self.wake_all_throttled();
        self.note_cluster_change();
    }

    /// The notice is given ahead, so that the signal comes when the demand has waited its time.
    fn claim_begins(&self, want: &Want) -> Time {
        let wait = self.settings.revoke_after.saturating_sub(self.settings.notice());
        let suspension = self.frameworks.rows[want.framework].suspension;
        (want.unserved_since + wait).max(suspension.map(|it| it.0).unwrap_or_default())
    }

    /// Work was killed for the framework, and it has left the room unused.
    pub(crate) fn suspend_claims(&mut self, framework: FrameworkKey) {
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
        self.review_claims_of(framework);
    }

    /// A launch shows that the framework uses what it gets.
    pub(crate) fn restore_claims(&mut self, framework: FrameworkKey) {
        if self.frameworks.rows[framework].suspension.take().is_some() {
            self.review_claims_of(framework);
        }
    }

    fn review_claims_of(&mut self, framework: FrameworkKey) {
        for want in self.frameworks.rows[framework].demands.values().copied().collect::<Vec<_>>() {
            if self.wants.rows[want].waiting {
                self.review_claim(want);
            }
        }
    }

    /// The timer is left alone while the want is being served, and looks again when it fires.
    pub(crate) fn review_claim(&mut self, want: WantKey) {
        let begins = self.claim_begins(&self.wants.rows[want]);
        if self.now < begins {
            self.revoker.claimants.remove(&want);
            self.timers.set(Timer::Claim(want), begins);
        } else {
            self.revoker.claimants.insert(want, 0);
            self.revoker.changed_at = self.allocator.next_turn();
            self.revoker.look_is_due = true;
            self.timers.set(Timer::Look, self.now.max(self.revoker.rests_until));
        }
    }

    /// The want has been served in the ordinary way, so its wait starts again.
    pub(crate) fn restart_claim(&mut self, want: WantKey) {
        self.wants.rows[want].unserved_since = self.now;
        if self.revoker.claimants.contains_key(&want) {
            self.review_claim(want);
        }
    }

    pub(crate) fn end_claim(&mut self, want: WantKey) {
        self.revoker.claimants.remove(&want);
        self.timers.cancel(Timer::Claim(want));
    }

    /// While there are no claimants this costs nothing.
    pub(crate) fn note_cluster_change(&mut self) {
        if !self.revoker.claimants.is_empty() {
            self.revoker.changed_at = self.allocator.next_turn();
            self.look_again_soon();
        }
    }

    fn look_again_soon(&mut self) {
        if !std::mem::replace(&mut self.revoker.look_is_due, true) {
            self.timers.set(Timer::Look, self.now + LOOK_INTERVAL);
        }
    }

    fn wants_another_revocation(&self, want: &Want) -> bool {
        let under_way =
            want.earmarks.iter().filter(|agent| self.revoker.by_agent.contains_key(agent)).count()
                as u64;
        // Two at once could each be for the one task that a rack still has room for.
        let is_capped =
            want.demand.constraints.iter().any(|it| matches!(it.rule(), Rule::MaxPer(_)));
        under_way < if is_capped { 1 } else { want.unserved() }
    }

    /// Runs after allocation, so every claimant is known to fit nowhere.
    pub(crate) fn look_for_victims(&mut self) {
        self.revoker.look_is_due = false;
        if self.revoker.mode == RevocationMode::Off {
            return;
        }
        let mut by_tenant = BTreeMap::<_, Vec<_>>::new();
        for (&want, &looked) in &self.revoker.claimants {
            if looked < self.revoker.changed_at {
                let tenant = &self.accounts[self.wants.rows[want].tenant].role;
                by_tenant.entry(tenant).or_default().push((looked, want));
            }
        }
        let count: usize = by_tenant.values().map(Vec::len).sum();
        if count > SEARCHES_PER_LOOK {
            self.revoker.rests_until = self.now + BUSY_INTERVAL;
        }
        let mut due = self.revoker.paces.choose(by_tenant, SEARCHES_PER_LOOK, self.now);
        let mut is_unfinished = due.len() < count;
        due.sort_by_cached_key(|&want| self.place_in_line(want).0);
        let mut due = VecDeque::from(due);
        for _ in 0..2 * SEARCHES_PER_LOOK {
            let Some(want) = due.pop_front() else { break };
            let tenant = &self.accounts[self.wants.rows[want].tenant].role;
            if self.revoker.paces.has_budget(tenant, self.now) {
                due.extend(self.look_for(want).then_some(want));
            } else {
                is_unfinished = true;
            }
        }
        if is_unfinished || !due.is_empty() {
            self.look_again_soon();
        }
    }

    /// Whether the want's next task lies within a guarantee.
    pub(crate) fn is_guaranteed(&self, want: WantKey) -> bool {
        let want = &self.wants.rows[want];
        self.accounts.chain(want.member).any(|it| !self.accounts[it].settings.guarantee.is_empty())
            && Court::new(self, want, None).has_guarantee()
    }

    /// An agent on which nothing but another's earmark keeps a guaranteed task from starting.
    fn borrowing_earmark(&self, key: WantKey) -> Option<AgentKey> {
        let want = &self.wants.rows[key];
        let hunt = Hunt::new(Court::new(self, want, None), self.now);
        self.earmarks().into_iter().map(|(agent, _)| agent).find(|agent| {
            let row = &self.agents.rows[*agent];
            !self.revoker.by_agent.contains_key(agent)
                && row.earmark.as_ref().is_some_and(|it| !self.is_guaranteed(it.want))
                && self.could_start_on(want, row)
                && hunt.lacking(row, &Default::default(), true).is_empty()
        })
    }

    /// Whether a revocation began.
    fn look_for(&mut self, key: WantKey) -> bool {
        let Some(looked) = self.revoker.claimants.get_mut(&key) else { return false };
        *looked = self.allocator.next_turn();
        let want = &self.wants.rows[key];
        if !self.wants_another_revocation(want) {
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
        let mut hunt = Hunt::new(Court::new(self, want, None), self.now);
        let plan = hunt.plan();
        let matures_at = hunt.matures_at;
        let overrides_at = hunt.overrides_at.map(|at| at.max(self.now + LOOK_INTERVAL));
        match plan {
            Ok(plan) if self.revoker.mode == RevocationMode::On => {
                let cost = Duration::from_secs(plan.victims.len() as u64)
                    / self.settings.revoke_rate.max(1);
                self.revoker.paces.spend(&self.accounts[want.tenant].role, cost, self.now);
                // It may want more, so it is due another look whether or not anything changes.
                self.revoker.claimants.insert(key, 0);
                self.begin_revocation(key, plan.agent, plan.victims);
                return true;
            }
            Ok(plan) => {
                self.log_victims(
                    self.wants.rows[key].framework,
                    &plan.victims,
                    "would_revoke",
                    "would lose",
                );
                self.restart_claim(key);
            }
            Err(hindrance) => {
                let soon =
                    matches!(hindrance, Hindrance::RoomIsComing | Hindrance::IdleExecutorIsNext)
                        .then(|| self.now + Duration::from_secs(30));
                if let Some(at) = [matures_at.or(soon), overrides_at].into_iter().flatten().min() {
                    self.timers.set(Timer::Claim(key), at);
                }
            }
        }
        false
    }

    /// When revocation will help the want, or why it will not.
    pub(crate) fn explain_revocation(&self, want: &Want, now: Time) -> String {
        let mut own = want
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
            _ if want.open => return "nothing is revoked for open offers; declare demand".into(),
            _ if !want.waiting => return String::new(),
            RevocationMode::Off => return "revocation is off".into(),
            _ => {}
        }
        if let Some((until, _)) =
            self.frameworks.rows[want.framework].suspension.filter(|it| now < it.0)
        {
            let wait = brief(until.since(now));
            return format!(
                "it left revoked room unused, so nothing is revoked for it for {wait}, or until it launches a task"
            );
        }
        let at = self.claim_begins(want).max(now);
        let mut hunt = Hunt::new(Court::new(self, want, None), at);
        match hunt.plan() {
            Ok(plan) => {
                let (host, count) = (&self.agents.rows[plan.agent].info.hostname, tasks(plan.victims.len()));
                let verb = if self.revoker.mode == RevocationMode::On { "will" } else { "would, but for the dry run," };
                let (reason, wait) = (plan.victims[0].reason, brief((at + self.settings.notice()).since(now)));
                format!("as things stand, {count} on {host} {verb} be revoked for it in {wait} ({reason})")
            }
            Err(Hindrance::RoomIsComing) => "nothing need be revoked: enough is already on its way out".into(),
            Err(Hindrance::IdleExecutorIsNext) => "an idle executor will be revoked for it, after the revocation that is under way on its agent".into(),
            Err(Hindrance::NoUse) => "revocation cannot help: on no agent would what may be revoked let it start".into(),
            Err(Hindrance::Protected(protection)) => match protection {
                Protection::NoClaim => "revocation cannot help: no guarantee, fair share or priority gives it a claim on enough".into(),
                Protection::Guaranteed => "revocation cannot help: the work in its way is within its role's guarantee".into(),
                Protection::NotRevocable => "revocation cannot help: the work in its way is in a role that is not revocable".into(),
                Protection::LongRunning(_) => {
                    let limit = humantime::format_duration(self.settings.max_lost_work);
                    let why = format!("the work in its way has run longer than --max-lost-work ({limit})");
                    match hunt.overrides_at.map(|at| brief(at.since(now))) {
                        Some(wait) => format!("{why}; since none of these tasks runs, revocation may help in {wait}"),
                        None => format!("revocation cannot help: {why}"),
                    }
                }
                Protection::Young(_) => {
                    let wait = brief(hunt.matures_at.unwrap_or(at).since(now));
                    format!("revocation may help in {wait}, when work in its way has had its minimum runtime")
                }
            },
        }
    }
}
