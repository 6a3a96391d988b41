//! Earmarks: an agent's resources gather for a demand that smaller ones keep overtaking.
//!
//! An earmark has no time limit, which would starve the demand. If it stops growing, the demand may
//! have a second agent as well, and after that it trades its older one, each time after twice the
//! wait.

use std::collections::{BTreeMap, BTreeSet};

use allot_model::Time;

use super::Allocator;
use super::earmark_places::EarmarkPlaces;
use super::earmark_stalls::Stall;
use super::search::{Search, Spot};
use crate::Core;
use crate::agents::Agent;
use crate::books::{Piece, Promise};
use crate::small_map::SmallMap;
use crate::table::{AccountKey, AgentKey, FrameworkKey, WantKey};
use crate::timers::Timer;
use crate::wants::Want;

const PER_WANT: usize = 2;

pub(crate) struct Earmark {
    pub want: WantKey,
    pub member: AccountKey,
    pub gathered: Piece,
    /// What `gathered` was while the earmark is lifted.
    lifted: Piece,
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
    stirred: BTreeSet<u64>,
    made: u64,
    pub places: EarmarkPlaces,
}

impl Earmarks {
    pub fn stir(&mut self, earmark: &Earmark) {
        self.stirred.insert(earmark.number);
    }

    pub fn stir_all(&mut self) {
        self.stirred.extend(self.agents.keys());
    }
}

impl Core {
    /// The agent and member of each, the oldest first.
    pub(crate) fn earmarks(&self) -> Vec<(AgentKey, AccountKey)> {
        let member = |&agent| Some((agent, self.agents.rows[agent].earmark.as_ref()?.member));
        self.allocator.earmarks.agents.values().filter_map(member).collect()
    }

    /// Says whether that is a change.
    pub(super) fn set_overdue(&mut self, want: WantKey, is_overdue: bool) -> bool {
        let Allocator { overdue, earmarks, .. } = &mut self.allocator;
        let changed = if is_overdue { overdue.insert(want) } else { overdue.remove(&want) };
        if changed {
            let (row, places) = (&self.wants.rows[want], &mut earmarks.places);
            places.overdue.tally(row.tenant, is_overdue);
            if !row.earmarks.is_empty() {
                places.stalled = if is_overdue { places.stalled + 1 } else { places.stalled - 1 };
            }
            self.update_need(want);
        }
        changed
    }

    /// The want has got somewhere, so its wait starts again.
    pub(super) fn note_progress(&mut self, want: WantKey) {
        self.wants.rows[want].progress_at = self.now;
        if self.set_overdue(want, false) {
            self.review_overdue(want);
        }
    }

    /// The timer is left alone while the want makes progress, and looks again when it fires.
    pub(crate) fn review_overdue(&mut self, want: WantKey) {
        let row = &self.wants.rows[want];
        if !self.settings.protections.earmarks {
            return;
        }
        let doublings = if row.earmarks.is_empty() { 0 } else { row.earmarks_tried.min(16) };
        let due = row.progress_at + self.settings.earmark_after.saturating_mul(1 << doublings);
        if due <= self.now && row.progress_at < self.now {
            self.set_overdue(want, true);
        } else {
            self.timers
                .set(Timer::Overdue(want), due.max(self.now + std::time::Duration::from_millis(1)));
        }
    }

    /// Whether giving `spot` to `taker` would pass over a want that is ahead of it, on an agent
    /// where the want could start one day.
    pub(super) fn would_pass_over(&self, key: WantKey, taker: AccountKey, spot: &Spot) -> bool {
        let (want, agent) = (&self.wants.rows[key], &self.agents.rows[spot.agent]);
        let (shape, taken) = (want.demand.shape.amounts(), spot.fit.request.resources.amounts());
        let is_candidate = agent.earmark.is_none()
            && self.may_earmark_for(key)
            && !shape.least(taken).is_empty()
            && self.could_start_on(want, agent)
            && !self.has_earmarked_its_share(key, taker);
        is_candidate && {
            // A want that its quota holds up is passed over only by those who share that quota.
            let allowance = self.allowance(want.member);
            let shares = |bound: &crate::roles::Bound| {
                bound.room != 0
                    && taken.get(&bound.resource) != 0
                    && self.accounts.is_within(taker, bound.account)
            };
            allowance.could_ever_admit(&want.profile)
                && allowance.blocking(shape).is_none_or(shares)
        }
    }

    /// Whether the want would be offered the agent if that were empty.
    pub(crate) fn could_start_on(&self, want: &Want, agent: &Agent) -> bool {
        agent.is_open()
            && agent.last_until(want.framework).is_none()
            && self.suits(want, agent).is_ok()
            && want.excluded_parts(agent).is_none()
            && self.needs(want, agent).resources.fits_within(&self.capacity_for(want.member, agent))
            && self.slots_past_filters(want, agent) == 1
    }

    /// Those that belong to no revocation, the oldest first.
    fn plain_earmarks(&self, want: WantKey) -> Vec<AgentKey> {
        let all = self.wants.rows[want].earmarks.iter().copied();
        all.filter(|agent| !self.revoker.by_agent.contains_key(agent)).collect()
    }

    /// The want has been served once. It keeps a revocation for each task that it still lacks,
    /// and rather those whose victims have had their signal.
    pub(super) fn drop_needless_earmarks(&mut self, want: WantKey) {
        if self.wants.rows[want].earmarks.is_empty() {
            return;
        }
        self.plain_earmarks(want).into_iter().for_each(|agent| self.drop_earmark(agent));
        self.drop_surplus_revocations(want);
    }

    pub(crate) fn drop_surplus_revocations(&mut self, want: WantKey) {
        let mut rest = self.wants.rows[want].earmarks.clone();
        rest.retain(|agent| self.revoker.by_agent.contains_key(agent));
        rest.sort_by_key(|agent| !self.revoker.by_agent[agent].record.signalled);
        for agent in rest.into_iter().skip(self.wants.rows[want].unserved() as usize) {
            self.abandon_revocation(agent, "its claimant has room elsewhere, or wants less");
        }
    }

    pub(crate) fn add_earmark(&mut self, want: WantKey, agent: AgentKey) {
        if let plain @ [oldest, ..] = &self.plain_earmarks(want)[..]
            && plain.len() == PER_WANT
        {
            self.drop_earmark(*oldest);
        }
        let was_overdue = self.set_overdue(want, false);
        let (row, earmarks) = (&mut self.wants.rows[want], &mut self.allocator.earmarks);
        if row.earmarks.is_empty() {
            earmarks.places.count(row.tenant, true);
        }
        earmarks.made += 1;
        row.earmarks.push(agent);
        row.earmarks_tried += 1;
        row.progress_at = self.now;
        let ((gathered, lifted), number) = (Default::default(), earmarks.made);
        self.agents.rows[agent].earmark = Some(Box::new(Earmark {
            want,
            member: row.member,
            gathered,
            lifted,
            since: self.now,
            number,
            stall: Stall::new(self.now, self.settings.earmark_after),
        }));
        earmarks.agents.insert(number, agent);
        earmarks.stirred.insert(number);
        if was_overdue {
            self.review_overdue(want);
        }
        self.gather(agent);
    }

    /// Earmarks take what they lack before anybody else is served.
    pub(super) fn gather_all(&mut self) {
        let mut from = 0;
        while let Some(&number) = self.allocator.earmarks.stirred.range(from..).next() {
            let agent = self.allocator.earmarks.agents[&number];
            if !self.depends_on_others(agent) {
                self.allocator.earmarks.stirred.remove(&number);
            }
            self.gather(agent);
            from = number + 1;
        }
    }

    /// Whether what happens on other agents bears on this one's earmark, through a quota or a cap.
    fn depends_on_others(&self, agent: AgentKey) -> bool {
        self.agents.rows[agent].earmark.as_ref().is_some_and(|earmark| {
            let mut caps = self.wants.rows[earmark.want].siting.caps();
            self.has_quota(earmark.member) || caps.next().is_some()
        })
    }

    pub(super) fn are_earmarks_sound(&self) -> bool {
        let Allocator { earmarks, overdue, .. } = &self.allocator;
        let all = self.agents.rows.iter().filter_map(|(key, it)| Some((it.earmark.as_ref()?, key)));
        let (wants, agents): (BTreeSet<_>, BTreeMap<_, _>) =
            all.map(|(earmark, agent)| (earmark.want, (earmark.number, agent))).unzip();
        let is_tally = |tally: &SmallMap<AccountKey, usize>, wants: &BTreeSet<WantKey>| {
            let mut due = SmallMap::default();
            wants.iter().for_each(|&want| due.tally(self.wants.rows[want].tenant, true));
            tally.iter().eq(due.iter())
        };
        let places = &earmarks.places;
        (places.wants, places.stalled) == (wants.len(), wants.intersection(overdue).count())
            && is_tally(&places.earmarked, &wants)
            && is_tally(&places.overdue, overdue)
            && earmarks.agents == agents
            && earmarks.stirred.iter().all(|number| agents.contains_key(number))
            && agents.iter().all(|(number, &agent)| {
                earmarks.stirred.contains(number) || !self.depends_on_others(agent)
            })
    }

    pub(super) fn gather(&mut self, agent: AgentKey) {
        let row = &self.agents.rows[agent];
        let Some(earmark) = &row.earmark else { return };
        let (key, member, since) = (earmark.want, earmark.member, earmark.since);
        let want = &self.wants.rows[key];
        let allowance = self.allowance(member);
        if self.suits(want, row).is_err() || !allowance.could_ever_admit(&want.profile) {
            return self.drop_earmark(agent);
        }
        let needs = self.needs(want, row);
        let lacking = Piece {
            resources: needs.resources.lacking(&earmark.gathered.resources),
            waived: needs.waived.beyond(&earmark.gathered.waived),
        };
        let room = self.room(member, row, Some(&|offer| want.may_reclaim(offer)));
        let more = room.cut(&allowance, lacking.part(room.pool.pick_up_to(&lacking.resources)));
        let blocker = room.blocking(&allowance, &lacking).map(|bound| allowance.0[bound].account);
        let is_complete = lacking.resources.fits_within(&more.resources);
        let more = match is_complete {
            true => more,
            false => {
                more.part(more.resources.without(&self.beyond_share(earmark, &more.resources)))
            }
        };
        if !more.resources.is_empty() {
            let more = self.make_room(key, agent, &more);
            if let Some(earmark) = &mut self.agents.rows[agent].earmark {
                earmark.gathered.resources += &more.resources;
                earmark.gathered.waived += &more.waived;
                earmark.stall.grew_at = self.now;
                self.book_promise(Promise::Earmark, agent, member, &more);
                self.note_progress(key);
            }
        }
        if is_complete {
            if !self.revoker.by_agent.contains_key(&agent) {
                self.restart_claim(key);
            }
            let is_won = self.revoker.by_agent.get(&agent).is_some_and(|it| it.record.signalled);
            self.end_revocation(agent, Ok(()));
            self.drop_earmark(agent);
            self.plain_earmarks(key).into_iter().for_each(|other| self.drop_earmark(other));
            let allowance = self.allowance(member);
            if let Some(spot) = Search::new(self, &self.wants.rows[key], &allowance, false)
                .even_if_avoided()
                .spot(agent)
            {
                self.serve(key, spot, since);
                if let Some(&number) = self.agents.rows[agent].offers.get(&member) {
                    self.offers.get_mut(number).won |= is_won;
                }
            }
        } else if let Some(blocker) = blocker {
            self.settle_rivalry(agent, key, blocker);
        }
    }

    /// Two earmarks that each hold part of one quota would wait for each other for ever. The older
    /// wins, unless both are one want's: then the older is the one that stalled.
    fn settle_rivalry(&mut self, agent: AgentKey, want: WantKey, quota: AccountKey) {
        let younger = self.earmarks().into_iter().skip_while(|&(other, _)| other != agent).skip(1);
        let mut younger: Vec<_> = younger.collect();
        younger.retain(|(other, _)| !self.revoker.by_agent.contains_key(other));
        let is_plain = !self.revoker.by_agent.contains_key(&agent);
        for (other, member) in younger {
            if is_plain && self.wants.rows[want].earmarks.contains(&other) {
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
            self.unbook_promise(Promise::Earmark, agent, member, &resources);
        } else {
            let resources = earmark.gathered.clone();
            self.book_promise(Promise::Earmark, agent, member, &resources);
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
        let was_overdue = self.set_overdue(earmark.want, false);
        let (row, earmarks) = (&mut self.wants.rows[earmark.want], &mut self.allocator.earmarks);
        earmarks.agents.remove(&earmark.number);
        earmarks.stirred.remove(&earmark.number);
        row.earmarks.retain(|&other| other != agent);
        row.progress_at = self.now;
        if row.earmarks.is_empty() {
            earmarks.places.count(row.tenant, false);
        }
        if was_overdue {
            self.review_overdue(earmark.want);
        }
        self.came_free(agent, earmark.member);
    }

    pub(crate) fn drop_earmarks_of(&mut self, want: WantKey) {
        while let Some(&agent) = self.wants.rows[want].earmarks.last() {
            self.drop_earmark(agent);
        }
    }

    /// A framework that is last on an agent has no earmark there.
    pub(crate) fn drop_earmark_of(&mut self, framework: FrameworkKey, agent: AgentKey) {
        if self.agents.rows[agent]
            .earmark
            .as_ref()
            .is_some_and(|it| self.wants.rows[it.want].framework == framework)
        {
            self.drop_earmark(agent);
        }
    }
}
