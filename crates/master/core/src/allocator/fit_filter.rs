//! A cheap test by which the line passes over wants, many at a time, that cannot use what has come
//! free. It errs toward letting them through.

use super::free_index::Available;
use crate::agents::{AttributeIndex, Location};
use crate::table::{DomainKey, RowKey};

pub(crate) type Flags = u64;

/// Reasons for a demand to have its turn whatever has come free.
pub(crate) const ALWAYS: Flags = 1;
pub(crate) const OVERDUE: Flags = 1 << 1;

/// What an agent may be. The other bits each stand for some sites.
pub(crate) const ANYWHERE: Flags = 1 << 2;
pub(crate) const SCARCE: Flags = 1 << 3;

/// The most pairs of cpus and memory that a sieve tells apart.
const STEPS: usize = 16;

/// Most agents are at some large site, so those keep to bits of their own.
pub(crate) fn flag_of(domain: DomainKey, domains: &AttributeIndex) -> Flags {
    match domains[domain].size_when_named > super::search::FEW {
        true => 1 << (4 + domain.row() % 13),
        false => 1 << (17 + domain.row() % 47),
    }
}

/// Cpus, and memory in MiB. Rounding both sides down turns no fit into a misfit.
type Coarse = (u32, u32);

fn coarse(cpus: u64, mem: u64) -> Coarse {
    let narrow = |amount| u32::try_from(amount).unwrap_or(u32::MAX);
    (narrow(cpus), narrow(mem >> 20))
}

/// The least that a demand needs of an agent, or that any of several wants does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MinNeed {
    pub amounts: Coarse,
    /// Any one of them will do.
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

/// The most that some agents have.
#[derive(Default)]
pub(crate) struct FitFilter {
    /// Each agent has no more cpus and no more memory than one of these.
    steps: Vec<Coarse>,
    flags: Flags,
    /// The marks that pass whatever the agents have.
    pub forced: Flags,
}

impl FitFilter {
    pub const OPEN: Self = Self { steps: Vec::new(), flags: 0, forced: Flags::MAX };

    /// Passes what one agent with this stock may hold, wherever that is.
    pub fn of(available: Available) -> Self {
        Self { steps: vec![coarse(available.cpus, available.mem)], flags: Flags::MAX, forced: 0 }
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

    /// Forgets the amounts, which are then added again, and keeps the sites.
    pub fn clear_amounts(&mut self) {
        self.steps.clear();
    }

    pub fn may_hold(&self, cpus: u64, mem: u64) -> bool {
        self.covers(coarse(cpus, mem))
    }

    fn covers(&self, (cpus, mem): Coarse) -> bool {
        self.steps.iter().any(|step| step.0 >= cpus && step.1 >= mem)
    }

    pub fn passes(&self, need: &MinNeed) -> bool {
        need.flags & self.forced != 0 || (need.flags & self.flags != 0 && self.covers(need.amounts))
    }
}
