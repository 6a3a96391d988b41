//! The allocator: decides which demand is offered which resources.
//!
//! # Terms
//!
//! These add to `docs/glossary.md`.
//!
//! | Term | Meaning |
//! |---|---|
//! | account | A node in the tree of roles, with sums of all that is beneath it. See `state::roles::accounts`. |
//! | member | A leaf of that tree: the account of one framework in one role |
//! | side | When two members are compared, each one's account just below their common ancestor. For members of `eng/ci` and `ops`, the sides are `eng` and `ops`. |
//! | held | What an account's tasks use, plus what is offered to it or claimed for it. An offer's *hold* is unrelated: the time before the offer may be rescinded. |
//! | quota | How much more a member may get, given its roles' limits and other roles' guarantees. It has a *bound* for each account and resource that restricts it. |
//! | allotment | Resources on one agent for an offer or a claim. Its *uncharged* amount is executor overhead that counts toward no quota. |
//! | claim | Resources that are kept for one demand as they come free: an earmark, or what a revocation frees. It has one *part* on each of its agents. |
//! | overdue | Said of a declared demand that has made no progress for `--earmark-after`, and so may get an earmark |
//! | open | An open *demand* stands for a framework's open offers. An open *agent* is one whose resources may be offered. |
//! | ranking shape | A demand's shape plus the default resources that its tasks get. For open offers, the shape of the last task launched. |
//! | scarce | Said of custom resources, such as GPUs, however many are free |
//! | domain | All agents with the same value of one attribute, such as those with `rack:r1` |
//! | location | An agent's attribute values, and so the domains that it is in |
//! | need | A task's cpus and memory, and flags for scarce resources and domains (`MinNeed`) |
//! | fit filter | A cheap test that rules out demands too large for any freed agent. An *offer filter* is unrelated: it results from a decline. |
//! | run | One call of [`Allocator::run`] |
//! | round | One pass over the queue within a run. Another follows if it freed something, such as by rescinding an offer. |
//! | turn | One attempt, within a round, to place one task of one demand |
//! | turn number | A counter that rises each time a demand is served. It breaks ties in rank. |
//! | protections | The rules against hoarding and starvation. Only the simulator turns any off. |
//!
//! # How the next task is chosen
//!
//! [`Allocator::run`] is called on every tick. It places one task at a time, like this:
//!
//! 1. **Claims go first** (`claims`). If an agent is being kept for a demand, by an earmark or a
//!    revocation, that demand takes what has come free there.
//! 2. **Pick a demand** (`order`). Walk down the tree of roles. At each level take the child with
//!    the lowest rank, which is normally its weighted dominant share (see `crate::share`). The walk
//!    ends at a framework. Take its demand with the highest priority. On any tie, whoever was served
//!    longest ago goes first.
//! 3. **Pick an agent** (`place`). The task must pass `crate::fit`: constraints, free resources,
//!    reservations, offer filters and quotas. Among a sample of the agents that pass, `--placement`
//!    picks the fullest or the emptiest. If none passes, skip the demand and go back to step 2.
//! 4. **Check two exceptions.** If only the progress floor put the demand first, and its task would
//!    take what a rival is short of, it gives way (`order::floor`). If a demand that was skipped in
//!    step 3 has waited `--earmark-after`, and could run on this agent once more is free, the agent
//!    is earmarked for that demand instead.
//! 5. **Add the task's resources to the framework's offer on that agent.** Offers count toward a
//!    share, so its rank rises. Go back to step 2, until no demand fits anywhere.
//!
//! A framework that has left an offer unused is penalised on that agent, and is served there only
//! after everyone else. The offers are sent at the end of the tick, one for each framework, role
//! and agent.
//!
//! # Why this is cheap
//!
//! After a run, no waiting demand fits on any agent. So the next run tries only new demands against
//! all agents, and old demands only against the agents on which something has come free. The
//! allocator owns the indexes for that (`index`), and keeps them current by reading the state's
//! record of changes (`changes`).

mod changes;
mod claims;
mod index;
mod order;
mod place;
mod quota_blocked;
mod run;

use std::collections::BTreeSet;

use allot_model::Time;

use self::claims::ClaimTracker;
use self::index::AgentIndex;
use self::index::fit_filter::{ALWAYS_TRY, ANYWHERE, FitFilter, MinNeed, OVERDUE, SCARCE, flag_of};
use self::index::free_index::{Available, Buckets, FreeIndex};
use self::index::freed::{EFFORT_OF_A_MISFIT, EFFORT_OF_A_PLACEMENT};
use self::order::floor::review_floor;
use self::order::{FairQueue, QueueEntry};
use self::place::Candidate;
use self::place::sources::{FEW, Scope};
use self::place::take::take_resources;
use crate::fit;
use crate::share::RankBasis;
use crate::small_map::SmallMap;
use crate::state::{DemandEntry, State, Violation};
use crate::table::{AccountKey, Column, DemandId};

#[derive(Default)]
pub(crate) struct Allocator {
    /// The resources in service, against which shares are measured.
    basis: RankBasis,
    /// Every waiting demand, in the order in which they are served.
    queue: FairQueue,
    /// During a round: a second queue, of only the demands that are known to fit somewhere.
    fitting_queue: FairQueue,
    waiting: BTreeSet<DemandId>,
    /// One `Wait` for each demand. A `Column` maps a table's keys to values, with a default.
    waits: Column<Wait>,
    /// How many waiting demands need each amount of cpus, and of memory.
    least_cpus: SmallMap<u64, usize>,
    least_mem: SmallMap<u64, usize>,
    /// Waiting demands that have yet to be tried against all agents.
    unsearched: BTreeSet<DemandId>,
    /// Waiting demands that their quota blocks. Each is listed with every account that restricts
    /// it, so that it is tried again when any of those accounts gives resources back.
    quota_blocked: BTreeSet<(AccountKey, DemandId)>,
    /// How many kinds of resource were being kept free for unmet guarantees in the last round.
    owed_kinds: usize,
    /// Waiting demands that have just given up the progress floor to a rival.
    gave_way: BTreeSet<DemandId>,
    claims: ClaimTracker,
    index: AgentIndex,
}

/// What the allocator remembers about a waiting demand. It repeats some fields of the demand,
/// which may be gone by the time that the allocator hears of it.
#[derive(Default)]
struct Wait {
    member: AccountKey,
    tenant: AccountKey,
    cpus: u64,
    mem: u64,
    claims: u32,
    /// When it began to wait, or was last offered something, or a claim last gathered something.
    progress_at: Time,
    /// Claims opened for it since it was last served.
    claims_tried: u32,
    /// How many turns the demand has failed while overdue. When there have been enough,
    /// `note_failed_turn` checks whether any agent is large enough for it, and resets this count.
    failed_turns: u64,
}

impl Allocator {
    /// The demand's position in the queue from 1, or 0 if it is not waiting, and the queue's
    /// length.
    pub fn queue_position(&self, state: &State, demand: DemandId) -> (u64, u64) {
        let others = self.waiting.iter().copied();
        let ahead = self.queue.count_ahead(demand, others, state.accounts(), &self.basis);
        (ahead.map_or(0, |ahead| ahead as u64 + 1), self.waiting.len() as u64)
    }

    /// Checks that each index agrees with the state.
    pub fn check_indexes(&self, state: &State) -> Result<(), Violation> {
        let AgentIndex { free_index, freed, .. } = &self.index;
        let is_indexed = |(key, agent)| free_index.available(key) == Available::on(agent);
        let has_right_entry = |(key, demand): (_, &DemandEntry)| {
            let is_right = |entry: QueueEntry| {
                entry.need.amounts == self.need(state, key).amounts
                    && (!self.claims.overdue.contains(&key)
                        || entry.need.flags & (ALWAYS_TRY | OVERDUE) != 0)
            };
            demand.waiting == self.waiting.contains(&key)
                && self
                    .queue
                    .entry(key)
                    .map_or(!demand.waiting, |it| demand.waiting && is_right(it))
                && self.fitting_queue.entry(key).is_none()
        };
        let checks = [
            ("what is available", state.agents().iter().all(is_indexed)),
            ("the free index", free_index.is_consistent(state.agents())),
            ("the freed agents", freed.free_index.count() == 0 && freed.agents.is_empty()),
            ("the queue's entries", state.demands().iter().all(has_right_entry)),
            ("the queue", self.queue.is_consistent(state.accounts())),
            ("the claims", self.are_claims_consistent(state)),
        ];
        let wrong = checks.into_iter().find(|(_, holds)| !holds);
        wrong.map_or(Ok(()), |(name, _)| {
            Err(Violation(format!("the allocator is wrong about {name}")))
        })
    }
}

/// Checks what must hold after a run: no waiting demand fits on any agent.
pub(crate) fn check_nothing_fits(state: &State) -> Result<(), Violation> {
    for (_, demand) in state.demands().iter().filter(|(_, it)| it.waiting) {
        let quota = fit::quota_of(state, demand.member);
        let mut agents = state.agents().iter().map(|(_, agent)| agent).filter(|it| it.is_open());
        if let Some(agent) =
            agents.find(|agent| fit::check_fit(state, demand, agent, &quota).is_ok())
        {
            return Err(Violation(format!(
                "demand {} waits, and fits on {}",
                demand.spec.key, agent.info.hostname
            )));
        }
    }
    Ok(())
}
