//! Whether one claimant may have one piece of work revoked, and for which reason.

use std::collections::BTreeMap;

use allot_model::{Quantities, Reason, Time};

use super::lost_work::LossLimit;
use crate::Core;
use crate::accounts::{Account, Level};
use crate::allocator::{Rank, equal_split, fraction, rank};
use crate::demands::DemandEntry;
use crate::table::AccountKey;

/// Why work is safe from a claimant. The later, the nearer it is to being revocable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Protection {
    NoGrounds,
    Guaranteed,
    NotRevocable,
    /// It would lose too much. If the claimant holds nothing, that protects it only until then.
    LongRunning(Option<Time>),
    /// Until then.
    Young(Time),
}

/// What each account is about to lose, beyond what is already on its way out.
pub(super) type AccountSums = BTreeMap<AccountKey, Quantities>;

/// How much a victim's owners have, as dominant ranks.
#[derive(Clone, Copy)]
pub(super) struct OwnerRanks {
    /// Where its path parts from the claimant's, then its own role's. Zero in the claimant's role.
    pub roles: (Rank, Rank),
    pub framework: Rank,
}

/// Work that a claimant has its eye on.
pub(super) struct Work<'a> {
    pub member: AccountKey,
    pub amounts: &'a Quantities,
    pub priority: i32,
    pub launched_at: Time,
    /// When the oldest of its tasks with progress to lose was launched.
    pub at_risk_since: Option<Time>,
}

/// One claimant's view of the books, with the revocations in progress taken as done.
pub(super) struct Rules<'a> {
    pub core: &'a Core,
    pub demand: &'a DemandEntry,
    pub loss_limit: LossLimit,
    /// What the claimant lacks on the agent in question, which is what it would take from victims.
    pub lacking: Quantities,
    chain: Vec<AccountKey>,
    terminating: AccountSums,
    coming: AccountSums,
}

pub(super) fn post(core: &Core, sums: &mut AccountSums, member: AccountKey, amounts: &Quantities) {
    core.accounts.chain(member).for_each(|account| *sums.entry(account).or_default() += amounts);
}

impl<'a> Rules<'a> {
    /// Leaves out the revocation on `except`, which is being judged again.
    pub fn new(
        core: &'a Core,
        demand: &'a DemandEntry,
        except: Option<crate::table::AgentKey>,
    ) -> Self {
        let (mut terminating, mut coming) = (AccountSums::new(), AccountSums::new());
        for (&agent, revocation) in
            core.revoker.by_agent.iter().filter(|(agent, _)| Some(**agent) != except)
        {
            let row = &core.agents.rows[agent];
            // Those that have had their signal are in each account's own sum.
            let noticed = revocation
                .record
                .victims
                .iter()
                .filter_map(|victim| row.allocations.get(&victim.task));
            for allocation in noticed.filter(|allocation| !allocation.terminating) {
                allocation
                    .member
                    .into_iter()
                    .for_each(|it| post(core, &mut terminating, it, allocation.booked.amounts()));
            }
            if let Some(claimant) = revocation.demand.map(|demand| &core.demands.rows[demand]) {
                post(
                    core,
                    &mut coming,
                    claimant.member,
                    core.needs(claimant, row).resources.amounts(),
                );
            }
        }
        let loss_limit = LossLimit::new(core, demand, coming.contains_key(&demand.member));
        let chain = core.accounts.chain(demand.member).collect();
        Self {
            core,
            demand,
            loss_limit,
            lacking: Quantities::default(),
            chain,
            terminating,
            coming,
        }
    }

    /// What the account will have once all that is under way has happened, and then `losses`.
    fn outlook(&self, key: AccountKey, losses: &AccountSums) -> Quantities {
        let account = &self.core.accounts[key];
        let mut holds = account.used.beyond(&account.terminating);
        self.coming.get(&key).into_iter().for_each(|coming| holds += coming);
        [&self.terminating, losses]
            .into_iter()
            .filter_map(|it| it.get(&key))
            .fold(holds, |rest, it| rest.beyond(it))
    }

    /// The same, as it counts toward the account's guarantee.
    fn charged(&self, key: AccountKey, losses: &AccountSums) -> Quantities {
        let account = &self.core.accounts[key];
        let mut charged = self.outlook(key, losses).beyond(&account.uncharged_in_use);
        charged += &account.idle_reserved;
        charged
    }

    /// The dominant share, or under the progress floor the share of what dominates `shape`.
    fn rank(&self, key: AccountKey, holds: &Quantities, shape: &Quantities) -> Rank {
        let (account, total) = (&self.core.accounts[key], &self.core.totals.total);
        let share = |name| rank(holds.get(name), total.get(name), account.weight());
        let dominant_rank = holds.iter().map(|(name, _)| share(name)).max().unwrap_or(0);
        let dominant = shape
            .iter()
            .min_by_key(|&(name, amount)| std::cmp::Reverse(fraction(amount, total.get(name))));
        let split = |name| {
            let parent = account.parent.map(|it| &self.core.accounts[it]);
            parent.map_or(0, |parent| equal_split(parent, name, total.get(name)))
        };
        dominant
            .map(|(name, _)| (share(name), split(name)))
            .filter(|(share, split)| share < split && self.core.settings.protections.progress_floor)
            .map_or(dominant_rank, |it| it.0)
    }

    /// The floor neither wins nor shelters a resource that the claimant lacks, so neither side ranks
    /// below its share of those that its task takes.
    fn rank_in_contest(&self, key: AccountKey, holds: &Quantities, shape: &Quantities) -> Rank {
        let contested = holds.least(&self.lacking.least(shape).map(|_, _| u64::MAX));
        self.rank(key, holds, shape).max(self.rank(key, &contested, &Quantities::default()))
    }

    pub fn owner_ranks(&self, member: AccountKey) -> OwnerRanks {
        let rank =
            |key| self.rank(key, &self.outlook(key, &AccountSums::new()), &Quantities::default());
        let theirs = self.core.accounts.chain(member).take_while(|key| !self.chain.contains(key));
        let mut groups = theirs.skip(1).peekable();
        let role = groups.peek().copied().map_or(0, rank);
        OwnerRanks { roles: (groups.last().map_or(0, rank), role), framework: rank(member) }
    }

    pub fn has_guarantee(&self) -> bool {
        self.is_guaranteed(&self.chain[..self.chain.len() - 1])
    }

    /// Whether the task that is wanted lies within a guarantee among `side`.
    fn is_guaranteed(&self, side: &[AccountKey]) -> bool {
        let shape = self.demand.spec.shape.amounts();
        let (mut named, mut unused) = (Quantities::default(), Quantities::default());
        for &key in side {
            let account = &self.core.accounts[key];
            let mut taken = self.charged(key, &AccountSums::new());
            taken += &account.offered();
            taken += &account.terminating;
            taken += &account.children_uncovered();
            named += &account.settings.guarantee;
            unused += &account.settings.guarantee.beyond(&taken);
        }
        let mut covered = shape.iter().filter(|(name, _)| named.get(name) != 0).peekable();
        covered.peek().is_some() && covered.all(|(name, amount)| amount <= unused.get(name))
    }

    /// Work is beyond a guarantee if, without it, the role still has all of one resource that it uses.
    /// Work that lies only partly beyond has borrowed that part, and another guarantee takes it back.
    fn is_within_guarantee(
        &self,
        key: AccountKey,
        work: &Work,
        losses: &AccountSums,
        reason: Reason,
    ) -> bool {
        let guarantee = &self.core.accounts[key].settings.guarantee;
        let mut covered =
            guarantee.iter().filter(|(name, _)| work.amounts.get(name) != 0).peekable();
        covered.peek().is_some() && {
            let left = self.charged(key, losses);
            covered.all(|(name, guaranteed)| match reason {
                Reason::Guarantee => left.get(name) + work.amounts.get(name) <= guaranteed,
                _ => left.get(name) < guaranteed,
            })
        }
    }

    /// Whether any work of the member could be revoked, and the strongest reason. It errs toward yes.
    pub fn may_revoke_from(&self, member: AccountKey) -> Result<Reason, Protection> {
        let account = &self.core.accounts[member];
        let Some(&lowest) = account.priorities.keys().next() else {
            return Err(Protection::NoGrounds);
        };
        // With no shape, the member ranks by its dominant share, which is as high as it can.
        let work = Work {
            member,
            amounts: &Quantities::default(),
            priority: lowest,
            launched_at: Time::default(),
            at_risk_since: None,
        };
        let reason = self.grounds(&work, &AccountSums::new())?;
        if account.non_revocable { Err(Protection::NotRevocable) } else { Ok(reason) }
    }

    /// `losses` includes the work itself.
    pub fn check(
        &self,
        work: &Work,
        losses: &AccountSums,
        now: Time,
    ) -> Result<Reason, Protection> {
        let reason = self.grounds(work, losses)?;
        let mature_at = work.launched_at + self.core.settings.min_runtime;
        if self.core.accounts[work.member].non_revocable {
            Err(Protection::NotRevocable)
        } else if let Some(since) = work.at_risk_since
            && reason == Reason::FairShare
            && since < self.loss_limit.cutoff(now.max(mature_at))
        {
            Err(Protection::LongRunning(self.loss_limit.overridden_at(since)))
        } else if reason != Reason::Guarantee && now < mature_at {
            Err(Protection::Young(mature_at))
        } else {
            Ok(reason)
        }
    }

    fn grounds(&self, work: &Work, losses: &AccountSums) -> Result<Reason, Protection> {
        let accounts = &self.core.accounts;
        let theirs: Vec<_> =
            accounts.chain(work.member).take_while(|key| !self.chain.contains(key)).collect();
        let common = theirs.last().and_then(|&key| accounts[key].parent).unwrap_or(work.member);
        let ours = &self.chain[..self.chain.iter().position(|&key| key == common).unwrap_or(0)];
        if matches!(accounts[common], Account { level: Level::Group | Level::Member, .. }) {
            // Fair shares must not take back what a priority has won, or the two would never settle.
            match work.priority.cmp(&self.demand.spec.priority) {
                std::cmp::Ordering::Less => return Ok(Reason::Priority),
                std::cmp::Ordering::Greater => return Err(Protection::NoGrounds),
                std::cmp::Ordering::Equal => {}
            }
        }
        let (Some(&our_side), Some(&their_side)) = (ours.last(), theirs.last()) else {
            return Err(Protection::NoGrounds);
        };
        let reason = if self.is_guaranteed(ours) {
            Reason::Guarantee
        } else {
            let mut holds = self.outlook(our_side, &AccountSums::new());
            holds += &accounts[our_side].offered();
            // Or killing its own tasks slowly would give a claimant room on top of theirs.
            holds += &accounts[our_side].terminating;
            let (nothing, has_floor) = (Quantities::default(), self.core.has_floor(self.demand));
            let shape = if has_floor { &self.demand.profile } else { &nothing };
            let our_rank = self.rank_in_contest(our_side, &holds, shape);
            let left = self.outlook(their_side, losses);
            let mut their_rank = self.rank_in_contest(their_side, &left, work.amounts);
            if !self.lacking.is_empty() && our_rank < self.rank(our_side, &holds, &nothing) {
                // A claim that rests on the floor holds only against more of what is lacking.
                let of_lacking = left.least(&self.lacking.map(|_, _| u64::MAX));
                their_rank = their_rank.min(self.rank(their_side, &of_lacking, &nothing));
            }
            (our_rank < their_rank).then_some(Reason::FairShare).ok_or(Protection::NoGrounds)?
        };
        match theirs.iter().any(|&key| self.is_within_guarantee(key, work, losses, reason)) {
            true => Err(Protection::Guaranteed),
            false => Ok(reason),
        }
    }
}
