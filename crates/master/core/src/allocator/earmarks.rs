//! Earmarks: an agent's resources gather for a demand that smaller ones keep overtaking.
//!
//! An earmark has no time limit, which would starve the demand. If it stops growing, the demand may
//! have a second agent as well, and after that it trades its older one, each time after twice the
//! wait.

use std::collections::{BTreeMap, BTreeSet};

use allot_model::Time;

use super::Allocator;
use super::earmark_limits::EarmarkLimits;
use super::earmark_stalls::Stall;
use super::search::{Candidate, Search};
use crate::Core;
use crate::accounting::{Booking, Slice};
use crate::agents::Agent;
use crate::demands::DemandEntry;
use crate::small_map::SmallMap;
use crate::table::{AccountKey, AgentKey, DemandId, FrameworkKey};
use crate::timers::Timer;

const PER_DEMAND: usize = 2;

pub(crate) struct Earmark {
    pub demand: DemandId,
    pub member: AccountKey,
    pub gathered: Slice,
    /// What `gathered` was while the earmark is lifted.
    lifted: Slice,
    pub since: Time,
    /// A later earmark's is higher.
    number: u64,
    pub(super) stall: Stall,
}

#[derive(Default)]
pub(super) struct Earmarks {
    /// By number.
    agents: BTreeMap<u64, AgentKey>,
    /// Those that may be able to gather more, or may have lost their use.
    dirty: BTreeSet<u64>,
    made: u64,
    pub limits: EarmarkLimits,
}

impl Earmarks {
    pub fn mark_dirty(&mut self, earmark: &Earmark) {
        self.dirty.insert(earmark.number);
    }

    pub fn mark_all_dirty(&mut self) {
        self.dirty.extend(self.agents.keys());
    }
}

impl Core {
    /// The agent and member of each, the oldest first.
    pub(crate) fn earmarks(&self) -> Vec<(AgentKey, AccountKey)> {
        let member = |&agent| Some((agent, self.agents.rows[agent].earmark.as_ref()?.member));
        self.allocator.earmarks.agents.values().filter_map(member).collect()
    }

    /// Says whether that is a change.
    pub(super) fn set_overdue(&mut self, demand: DemandId, is_overdue: bool) -> bool {
        let Allocator { overdue, earmarks, .. } = &mut self.allocator;
        let changed = if is_overdue { overdue.insert(demand) } else { overdue.remove(&demand) };
        if changed {
            let (row, limits) = (&self.demands.rows[demand], &mut earmarks.limits);
            limits.overdue.tally(row.tenant, is_overdue);
            if !row.earmarks.is_empty() {
                limits.stalled = if is_overdue { limits.stalled + 1 } else { limits.stalled - 1 };
            }
            self.update_need(demand);
        }
        changed
    }

    /// The demand has got somewhere, so its wait starts again.
    pub(super) fn note_progress(&mut self, demand: DemandId) {
        self.demands.rows[demand].progress_at = self.now;
        if self.set_overdue(demand, false) {
            self.review_overdue(demand);
        }
    }

    /// The timer is left alone while the demand makes progress, and looks again when it fires.
    pub(crate) fn review_overdue(&mut self, demand: DemandId) {
        let row = &self.demands.rows[demand];
        if !self.settings.protections.earmarks {
            return;
        }
        let doublings = if row.earmarks.is_empty() { 0 } else { row.earmarks_tried.min(16) };
        let due = row.progress_at + self.settings.earmark_after.saturating_mul(1 << doublings);
        if due <= self.now && row.progress_at < self.now {
            self.set_overdue(demand, true);
        } else {
            self.timers.set(
                Timer::Overdue(demand),
                due.max(self.now + std::time::Duration::from_millis(1)),
            );
        }
    }

    /// Whether giving `candidate` to `taker` would pass over a demand that is ahead of it, on an agent
    /// where the demand could start one day.
    pub(super) fn would_pass_over(
        &self,
        key: DemandId,
        taker: AccountKey,
        candidate: &Candidate,
    ) -> bool {
        let (demand, agent) = (&self.demands.rows[key], &self.agents.rows[candidate.agent]);
        let (shape, taken) =
            (demand.spec.shape.amounts(), candidate.fit.request.resources.amounts());
        let is_candidate = agent.earmark.is_none()
            && self.may_earmark_for(key)
            && !shape.least(taken).is_empty()
            && self.could_start_on(demand, agent)
            && !self.has_earmarked_its_share(key, taker);
        is_candidate && {
            // A demand that its quota holds up is passed over only by those who share that quota.
            let quota = self.quota(demand.member);
            let shares = |bound: &crate::roles::Bound| {
                bound.headroom != 0
                    && taken.get(&bound.resource) != 0
                    && self.accounts.is_within(taker, bound.account)
            };
            quota.could_ever_admit(&demand.profile) && quota.blocking(shape).is_none_or(shares)
        }
    }

    /// Whether the demand would be offered the agent if that were empty.
    pub(crate) fn could_start_on(&self, demand: &DemandEntry, agent: &Agent) -> bool {
        agent.is_open()
            && agent.penalised_until(demand.framework).is_none()
            && self.check_eligible(demand, agent).is_ok()
            && demand.excluded_parts(agent).is_none()
            && self
                .needs(demand, agent)
                .resources
                .fits_within(&self.capacity_for(demand.member, agent))
            && self.slots_past_filters(demand, agent) == 1
    }

    /// Those that belong to no revocation, the oldest first.
    fn plain_earmarks(&self, demand: DemandId) -> Vec<AgentKey> {
        let all = self.demands.rows[demand].earmarks.iter().copied();
        all.filter(|agent| !self.revoker.by_agent.contains_key(agent)).collect()
    }

    /// The demand has been served once. It keeps a revocation for each task that it still lacks,
    /// and rather those whose victims have had their signal.
    pub(super) fn drop_needless_earmarks(&mut self, demand: DemandId) {
        if self.demands.rows[demand].earmarks.is_empty() {
            return;
        }
        self.plain_earmarks(demand).into_iter().for_each(|agent| self.drop_earmark(agent));
        self.drop_surplus_revocations(demand);
    }

    pub(crate) fn drop_surplus_revocations(&mut self, demand: DemandId) {
        let mut rest = self.demands.rows[demand].earmarks.clone();
        rest.retain(|agent| self.revoker.by_agent.contains_key(agent));
        rest.sort_by_key(|agent| !self.revoker.by_agent[agent].record.signalled);
        for agent in rest.into_iter().skip(self.demands.rows[demand].unserved() as usize) {
            self.abandon_revocation(agent, "its claimant has room elsewhere, or wants less");
        }
    }

    pub(crate) fn add_earmark(&mut self, demand: DemandId, agent: AgentKey) {
        if let plain @ [oldest, ..] = &self.plain_earmarks(demand)[..]
            && plain.len() == PER_DEMAND
        {
            self.drop_earmark(*oldest);
        }
        let was_overdue = self.set_overdue(demand, false);
        let (row, earmarks) = (&mut self.demands.rows[demand], &mut self.allocator.earmarks);
        if row.earmarks.is_empty() {
            earmarks.limits.count(row.tenant, true);
        }
        earmarks.made += 1;
        row.earmarks.push(agent);
        row.earmarks_tried += 1;
        row.progress_at = self.now;
        let ((gathered, lifted), number) = (Default::default(), earmarks.made);
        self.agents.rows[agent].earmark = Some(Box::new(Earmark {
            demand,
            member: row.member,
            gathered,
            lifted,
            since: self.now,
            number,
            stall: Stall::new(self.now, self.settings.earmark_after),
        }));
        earmarks.agents.insert(number, agent);
        earmarks.dirty.insert(number);
        if was_overdue {
            self.review_overdue(demand);
        }
        self.gather(agent);
    }

    /// Earmarks take what they lack before anybody else is served.
    pub(super) fn gather_all(&mut self) {
        let mut from = 0;
        while let Some(&number) = self.allocator.earmarks.dirty.range(from..).next() {
            let agent = self.allocator.earmarks.agents[&number];
            if !self.depends_on_others(agent) {
                self.allocator.earmarks.dirty.remove(&number);
            }
            self.gather(agent);
            from = number + 1;
        }
    }

    /// Whether what happens on other agents bears on this one's earmark, through a quota or a cap.
    fn depends_on_others(&self, agent: AgentKey) -> bool {
        self.agents.rows[agent].earmark.as_ref().is_some_and(|earmark| {
            let mut caps = self.demands.rows[earmark.demand].constraints.caps();
            self.has_quota(earmark.member) || caps.next().is_some()
        })
    }

    pub(super) fn are_earmarks_consistent(&self) -> bool {
        let Allocator { earmarks, overdue, .. } = &self.allocator;
        let all = self.agents.rows.iter().filter_map(|(key, it)| Some((it.earmark.as_ref()?, key)));
        let (demands, agents): (BTreeSet<_>, BTreeMap<_, _>) =
            all.map(|(earmark, agent)| (earmark.demand, (earmark.number, agent))).unzip();
        let is_tally = |tally: &SmallMap<AccountKey, usize>, demands: &BTreeSet<DemandId>| {
            let mut due = SmallMap::default();
            demands.iter().for_each(|&demand| due.tally(self.demands.rows[demand].tenant, true));
            tally.iter().eq(due.iter())
        };
        let limits = &earmarks.limits;
        (limits.demands, limits.stalled) == (demands.len(), demands.intersection(overdue).count())
            && is_tally(&limits.earmarked, &demands)
            && is_tally(&limits.overdue, overdue)
            && earmarks.agents == agents
            && earmarks.dirty.iter().all(|number| agents.contains_key(number))
            && agents.iter().all(|(number, &agent)| {
                earmarks.dirty.contains(number) || !self.depends_on_others(agent)
            })
    }

    pub(super) fn gather(&mut self, agent: AgentKey) {
        let row = &self.agents.rows[agent];
        let Some(earmark) = &row.earmark else { return };
        let (key, member, since) = (earmark.demand, earmark.member, earmark.since);
        let demand = &self.demands.rows[key];
        let quota = self.quota(member);
        if self.check_eligible(demand, row).is_err() || !quota.could_ever_admit(&demand.profile) {
            return self.drop_earmark(agent);
        }
        let needs = self.needs(demand, row);
        let lacking = Slice {
            resources: needs.resources.lacking(&earmark.gathered.resources),
            uncharged: needs.uncharged.beyond(&earmark.gathered.uncharged),
        };
        let usable = self.usable(member, row, Some(&|offer| demand.may_reclaim(offer)));
        let more = usable.cut(&quota, lacking.part(usable.pool.pick_up_to(&lacking.resources)));
        let blocker = usable.blocking(&quota, &lacking).map(|bound| quota.0[bound].account);
        let is_complete = lacking.resources.fits_within(&more.resources);
        let more = match is_complete {
            true => more,
            false => {
                more.part(more.resources.without(&self.beyond_share(earmark, &more.resources)))
            }
        };
        if !more.resources.is_empty() {
            let more = self.take_resources(key, agent, &more);
            if let Some(earmark) = &mut self.agents.rows[agent].earmark {
                earmark.gathered.resources += &more.resources;
                earmark.gathered.uncharged += &more.uncharged;
                earmark.stall.grew_at = self.now;
                self.book(Booking::Earmark, agent, member, &more);
                self.note_progress(key);
            }
        }
        if is_complete {
            if !self.revoker.by_agent.contains_key(&agent) {
                self.restart_wait(key);
            }
            let from_revocation =
                self.revoker.by_agent.get(&agent).is_some_and(|it| it.record.signalled);
            self.end_revocation(agent, Ok(()));
            self.drop_earmark(agent);
            self.plain_earmarks(key).into_iter().for_each(|other| self.drop_earmark(other));
            let quota = self.quota(member);
            if let Some(candidate) = Search::new(self, &self.demands.rows[key], &quota, false)
                .even_if_avoided()
                .candidate(agent)
            {
                self.serve(key, candidate, since);
                if let Some(&number) = self.agents.rows[agent].offers.get(&member) {
                    self.offers.get_mut(number).from_revocation |= from_revocation;
                }
            }
        } else if let Some(blocker) = blocker {
            self.break_quota_deadlock(agent, key, blocker);
        }
    }

    /// Two earmarks that each hold part of one quota would wait for each other for ever. The older
    /// wins, unless both are one demand's: then the older is the one that stalled.
    fn break_quota_deadlock(&mut self, agent: AgentKey, demand: DemandId, quota: AccountKey) {
        let younger = self.earmarks().into_iter().skip_while(|&(other, _)| other != agent).skip(1);
        let mut younger: Vec<_> = younger.collect();
        younger.retain(|(other, _)| !self.revoker.by_agent.contains_key(other));
        let is_plain = !self.revoker.by_agent.contains_key(&agent);
        for (other, member) in younger {
            if is_plain && self.demands.rows[demand].earmarks.contains(&other) {
                return self.drop_earmark(agent);
            } else if self.accounts.is_within(member, quota) {
                self.drop_earmark(other);
            }
        }
    }

    /// Takes what has gathered off the books, or puts it back, and tells nobody.
    pub(super) fn lift_earmark(&mut self, agent: AgentKey, lifted: bool) {
        let Some(earmark) = &mut self.agents.rows[agent].earmark else { return };
        std::mem::swap(&mut earmark.gathered, &mut earmark.lifted);
        let member = earmark.member;
        if lifted {
            let resources = earmark.lifted.clone();
            self.unbook(Booking::Earmark, agent, member, &resources);
        } else {
            let resources = earmark.gathered.clone();
            self.book(Booking::Earmark, agent, member, &resources);
        }
    }

    pub(crate) fn drop_earmark(&mut self, agent: AgentKey) {
        self.lift_earmark(agent, true);
        let Some(earmark) = self.agents.rows[agent].earmark.take() else { return };
        self.timers.cancel(Timer::Stall(agent));
        self.end_revocation(
            agent,
            Err("its claimant has left, has room elsewhere, or can no longer use the agent"),
        );
        let was_overdue = self.set_overdue(earmark.demand, false);
        let (row, earmarks) =
            (&mut self.demands.rows[earmark.demand], &mut self.allocator.earmarks);
        earmarks.agents.remove(&earmark.number);
        earmarks.dirty.remove(&earmark.number);
        row.earmarks.retain(|&other| other != agent);
        row.progress_at = self.now;
        if row.earmarks.is_empty() {
            earmarks.limits.count(row.tenant, false);
        }
        if was_overdue {
            self.review_overdue(earmark.demand);
        }
        self.came_free(agent, earmark.member);
    }

    pub(crate) fn drop_earmarks_of(&mut self, demand: DemandId) {
        while let Some(&agent) = self.demands.rows[demand].earmarks.last() {
            self.drop_earmark(agent);
        }
    }

    /// A framework that is last on an agent has no earmark there.
    pub(crate) fn drop_earmark_of(&mut self, framework: FrameworkKey, agent: AgentKey) {
        if self.agents.rows[agent]
            .earmark
            .as_ref()
            .is_some_and(|it| self.demands.rows[it.demand].framework == framework)
        {
            self.drop_earmark(agent);
        }
    }
}
