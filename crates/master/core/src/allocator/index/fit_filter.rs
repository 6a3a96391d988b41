//! The fit filter: a cheap test of whether a demand might fit on any freed agent. The fair queue
//! uses it to skip many demands at once. It may pass a demand that does not fit, but never the
//! reverse.

use super::free_index::Available;
use crate::allocator::FEW;
use crate::state::{AttributeIndex, Location};
use crate::table::{DomainKey, RowKey};

pub(crate) type Flags = u64;

/// The demand gets a turn whatever has come free. It is set for demands that have yet to be tried
/// against all agents, for open offers, and for overdue demands that have a claim.
pub(crate) const ALWAYS_TRY: Flags = 1;

/// The demand is overdue and has no claim. It gets a turn whenever another earmark is allowed.
pub(crate) const OVERDUE: Flags = 1 << 1;

/// Flags for the kind of agent that a demand needs. Each higher bit stands for some domains.
pub(crate) const ANYWHERE: Flags = 1 << 2;

pub(crate) const SCARCE: Flags = 1 << 3;

/// The most pairs of cpus and memory that a filter tells apart.
const STEPS: usize = 16;

/// Most agents are in some large domain, so large domains share no bits with small ones.
pub(crate) fn flag_of(domain: DomainKey, domains: &AttributeIndex) -> Flags {
    if domains[domain].size_when_named > FEW {
        1 << (4 + domain.row() % 13)
    } else {
        1 << (17 + domain.row() % 47)
    }
}

/// Cpus, and memory in MiB. Both sides are rounded down, so whatever fits still passes.
type Coarse = (u32, u32);

fn coarse(cpus: u64, mem: u64) -> Coarse {
    let narrow = |amount| u32::try_from(amount).unwrap_or(u32::MAX);
    (narrow(cpus), narrow(mem >> 20))
}

/// The least that a demand needs of an agent. For several demands, the least that any needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MinNeed {
    pub amounts: Coarse,
    /// It passes if the filter has any one of these.
    pub flags: Flags,
}

impl MinNeed {
    pub const NONE: Self = Self { amounts: (u32::MAX, u32::MAX), flags: 0 };

    pub fn new(cpus: u64, mem: u64, flags: Flags) -> Self {
        Self { amounts: coarse(cpus, mem), flags }
    }

    pub fn or(self, other: Self) -> Self {
        let (mine, theirs) = (self.amounts, other.amounts);
        let amounts = (mine.0.min(theirs.0), mine.1.min(theirs.1));
        Self { amounts, flags: self.flags | other.flags }
    }
}

/// A summary of the most that any of a set of agents has available.
#[derive(Default)]
pub(crate) struct FitFilter {
    /// Each agent has no more cpus and no more memory than one of these.
    steps: Vec<Coarse>,
    flags: Flags,
    /// A demand with any of these flags passes, whatever the agents have available.
    pub bypass_flags: Flags,
}

impl FitFilter {
    pub const PASS_ALL: Self = Self { steps: Vec::new(), flags: 0, bypass_flags: Flags::MAX };

    /// A filter for one agent with this much available, in any domain.
    pub fn of(available: Available) -> Self {
        Self {
            steps: vec![coarse(available.cpus, available.mem)],
            flags: Flags::MAX,
            bypass_flags: 0,
        }
    }

    pub fn clear(&mut self) {
        self.steps.clear();
        self.flags = 0;
    }

    pub fn add(&mut self, available: Available) {
        self.flags |= if available.scarce { ANYWHERE | SCARCE } else { ANYWHERE };
        let (mut cpus, mut mem) = coarse(available.cpus, available.mem);
        if !self.covers((cpus, mem)) {
            self.steps.retain(|step| step.0 > cpus || step.1 > mem);
            if self.steps.len() == STEPS {
                let other = self.steps.swap_remove(0);
                (cpus, mem) = (cpus.max(other.0), mem.max(other.1));
            }
            self.steps.push((cpus, mem));
        }
    }

    pub fn add_location(&mut self, location: &Location, domains: &AttributeIndex) {
        for domain in location.domains().filter(|&domain| domains[domain].named_by != 0) {
            self.flags |= flag_of(domain, domains);
        }
    }

    /// Forgets the amounts, so that they can be added again. It keeps the flags.
    pub fn clear_amounts(&mut self) {
        self.steps.clear();
    }

    pub fn may_have_room(&self, cpus: u64, mem: u64) -> bool {
        self.covers(coarse(cpus, mem))
    }

    fn covers(&self, (cpus, mem): Coarse) -> bool {
        self.steps.iter().any(|step| step.0 >= cpus && step.1 >= mem)
    }

    pub fn passes(&self, need: &MinNeed) -> bool {
        need.flags & self.bypass_flags != 0
            || (need.flags & self.flags != 0 && self.covers(need.amounts))
    }
}
