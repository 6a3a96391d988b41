//! Whether one claimant may have one piece of work revoked, and for which reason.

use std::cmp::Ordering;

use allot_model::{Quantities, Reason, Time};

use super::lost_work::LossLimit;
use crate::share::{AccountSums, Outlook, Rank, RankBasis};
use crate::state::{Account, DemandEntry, Level, State};
use crate::table::{AccountKey, AgentKey};

/// Why work cannot be revoked for a claimant. Later variants are closer to being revocable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Protection {
    NoGrounds,
    Guaranteed,
    NotRevocable,
    /// It has run longer than `--max-lost-work`. If the claimant holds nothing, this ends at that
    /// time.
    LongRunning(Option<Time>),
    /// It has not had its `--min-runtime`, which it will have at that time.
    Young(Time),
}

/// The dominant ranks of the accounts that own a victim.
#[derive(Clone, Copy)]
pub(super) struct OwnerRanks {
    /// Its side where its path parts from the claimant's, then its own role. Zero in the same role.
    pub roles: (Rank, Rank),
    pub framework: Rank,
}

/// A task, or an executor with its tasks, that might be revoked.
pub(super) struct Work<'a> {
    pub member: AccountKey,
    pub amounts: &'a Quantities,
    pub priority: i32,
    pub launched_at: Time,
    /// When the oldest of its tasks with progress to lose was launched.
    pub at_risk_since: Option<Time>,
}

/// The rules as they apply to one claimant.
pub(super) struct Rules<'a> {
    state: &'a State,
    demand: &'a DemandEntry,
    outlook: Outlook<'a>,
    basis: RankBasis,
    pub loss_limit: LossLimit,
    /// What the claimant lacks on the agent in question, which is what it would take from victims.
    pub lacking: Quantities,
}

/// The part of `held` that is of the resources in `kinds`.
fn only_kinds(held: &Quantities, kinds: &Quantities) -> Quantities {
    held.least(&kinds.map(|_, _| u64::MAX))
}

impl<'a> Rules<'a> {
    /// Leaves out the revocation on `except`, which is being checked again.
    pub fn new(state: &'a State, demand: &'a DemandEntry, except: Option<AgentKey>) -> Self {
        let outlook = Outlook::new(state, except);
        Self {
            state,
            demand,
            loss_limit: LossLimit::new(state, demand, outlook.will_gain(demand.member)),
            outlook,
            basis: RankBasis::of(&state.totals().in_service(), state.protections().progress_floor),
            lacking: Quantities::default(),
        }
    }

    fn dominant_rank(&self, key: AccountKey, held: &Quantities) -> Rank {
        self.basis.dominant_rank(held, self.state.account(key).weight())
    }

    /// The account's rank among the children of `parent`, for a task of this shape. It is never
    /// below the account's share of what the claimant lacks, so the progress floor can neither win
    /// nor protect the very resource that is being fought over.
    fn rank(
        &self,
        parent: &Account,
        key: AccountKey,
        held: &Quantities,
        shape: &Quantities,
    ) -> Rank {
        let contested = only_kinds(held, &self.lacking.least(shape));
        let weight = self.state.account(key).weight();
        self.basis.rank_for(parent, held, weight, shape).max(self.dominant_rank(key, &contested))
    }

    /// The accounts from the member up that the claimant is not within.
    fn side_of(&self, member: AccountKey) -> impl Iterator<Item = AccountKey> {
        self.state.chain(member).take_while(|&key| !self.state.is_within(self.demand.member, key))
    }

    pub fn owner_ranks(&self, member: AccountKey) -> OwnerRanks {
        let rank = |key| self.dominant_rank(key, &self.outlook.used(key, &AccountSums::default()));
        let mut groups = self.side_of(member).skip(1).peekable();
        let role = groups.peek().copied().map_or(0, rank);
        OwnerRanks { roles: (groups.last().map_or(0, rank), role), framework: rank(member) }
    }

    pub fn has_guarantee(&self) -> bool {
        self.outlook.is_guaranteed(self.demand, self.state.root())
    }

    /// Whether the guarantee of `key` protects the work. It does not if the role would still have
    /// its full guarantee of some resource that the work uses. Work that lies only partly beyond
    /// the guarantee has borrowed that part, so it can be revoked for another role's guarantee.
    fn is_within_guarantee(
        &self,
        key: AccountKey,
        work: &Work,
        losses: &AccountSums,
        reason: Reason,
    ) -> bool {
        let guarantee = &self.state.account(key).settings.guarantee;
        let mut covered =
            guarantee.iter().filter(|(name, _)| work.amounts.get(name) != 0).peekable();
        covered.peek().is_some() && {
            let left = self.outlook.charged(key, losses);
            covered.all(|(name, guaranteed)| match reason {
                Reason::Guarantee => left.get(name) + work.amounts.get(name) <= guaranteed,
                _ => left.get(name) < guaranteed,
            })
        }
    }

    /// A quick test of whether any work of the member could be revoked, with the strongest reason.
    /// It may say yes wrongly, but never no.
    pub fn may_revoke_from(&self, member: AccountKey) -> Result<Reason, Protection> {
        let account = self.state.account(member);
        let &priority = account.priorities.keys().next().ok_or(Protection::NoGrounds)?;
        // With no shape, the member ranks by its dominant share, which is its highest rank.
        let amounts = &Quantities::default();
        let work =
            Work { member, amounts, priority, launched_at: Time::default(), at_risk_since: None };
        let reason = self.grounds(&work, &AccountSums::default())?;
        if account.non_revocable { Err(Protection::NotRevocable) } else { Ok(reason) }
    }

    /// Why the work may be revoked, or what protects it. `losses` includes the work itself.
    pub fn check(
        &self,
        work: &Work,
        losses: &AccountSums,
        now: Time,
    ) -> Result<Reason, Protection> {
        let reason = self.grounds(work, losses)?;
        let mature_at = work.launched_at + self.state.settings().min_runtime;
        if self.state.account(work.member).non_revocable {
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

    /// Compares the claimant with the work's owner, at the account where their paths part.
    fn grounds(&self, work: &Work, losses: &AccountSums) -> Result<Reason, Protection> {
        let state = self.state;
        let their_side = self.side_of(work.member).last();
        let common = their_side.and_then(|key| state.account(key).parent).unwrap_or(work.member);
        if matches!(state.account(common).level, Level::Group | Level::Member) {
            // Within a role, priority decides. If a fair share could undo that, the two would keep
            // revoking each other.
            match work.priority.cmp(&self.demand.spec.priority) {
                Ordering::Less => return Ok(Reason::Priority),
                Ordering::Greater => return Err(Protection::NoGrounds),
                Ordering::Equal => {}
            }
        }
        let our_side = state.chain(self.demand.member).take_while(|&key| key != common).last();
        let (ours, theirs) = our_side.zip(their_side).ok_or(Protection::NoGrounds)?;
        let reason = if self.outlook.is_guaranteed(self.demand, common) {
            Reason::Guarantee
        } else if self.ranks_lower(state.account(common), ours, theirs, work, losses) {
            Reason::FairShare
        } else {
            return Err(Protection::NoGrounds);
        };
        if self.side_of(work.member).any(|key| self.is_within_guarantee(key, work, losses, reason))
        {
            return Err(Protection::Guaranteed);
        }
        Ok(reason)
    }

    /// Whether `ours` ranks lower than `theirs` will after its losses.
    fn ranks_lower(
        &self,
        parent: &Account,
        ours: AccountKey,
        theirs: AccountKey,
        work: &Work,
        losses: &AccountSums,
    ) -> bool {
        let mut held = self.outlook.used(ours, &AccountSums::default());
        held += &self.state.account(ours).offered();
        // Otherwise a claimant could gain extra resources by killing its own tasks slowly.
        held += &self.state.account(ours).terminating;
        let no_shape = Quantities::default();
        let shape =
            if self.state.has_floor(self.demand) { &self.demand.ranking_shape } else { &no_shape };
        let our_rank = self.rank(parent, ours, &held, shape);
        let left = self.outlook.used(theirs, losses);
        let mut their_rank = self.rank(parent, theirs, &left, work.amounts);
        if !self.lacking.is_empty() && our_rank < self.dominant_rank(ours, &held) {
            // A claimant that relies on the floor may take only from an account that holds more of
            // what it lacks.
            their_rank =
                their_rank.min(self.dominant_rank(theirs, &only_kinds(&left, &self.lacking)));
        }
        our_rank < their_rank
    }
}
