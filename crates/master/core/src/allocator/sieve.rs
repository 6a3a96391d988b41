//! A cheap test by which the line passes over wants, many at a time, that cannot use what has come
//! free. It errs toward letting them through.

use super::shelves::Stock;
use crate::agents::{Address, Sites};
use crate::table::{RowKey, SiteKey};

pub(crate) type Marks = u64;

/// Reasons for a want to have its turn whatever has come free.
pub(crate) const ALWAYS: Marks = 1;
pub(crate) const OVERDUE: Marks = 1 << 1;

/// What an agent may be. The other bits each stand for some sites.
pub(crate) const ANYWHERE: Marks = 1 << 2;
pub(crate) const SCARCE: Marks = 1 << 3;

/// The most pairs of cpus and memory that a sieve tells apart.
const STEPS: usize = 16;

/// Most agents are at some large site, so those keep to bits of their own.
pub(crate) fn mark_of(site: SiteKey, sites: &Sites) -> Marks {
    match sites[site].size_when_named > super::search::FEW {
        true => 1 << (4 + site.row() % 13),
        false => 1 << (17 + site.row() % 47),
    }
}

/// Cpus, and memory in MiB. Rounding both sides down turns no fit into a misfit.
type Coarse = (u32, u32);

fn coarse(cpus: u64, mem: u64) -> Coarse {
    let narrow = |amount| u32::try_from(amount).unwrap_or(u32::MAX);
    (narrow(cpus), narrow(mem >> 20))
}

/// The least that a want needs of an agent, or that any of several wants does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Need {
    pub amounts: Coarse,
    /// Any one of them will do.
    pub marks: Marks,
}

impl Need {
    pub const OF_NOBODY: Self = Self { amounts: (u32::MAX, u32::MAX), marks: 0 };

    pub fn new(cpus: u64, mem: u64, marks: Marks) -> Self {
        Self { amounts: coarse(cpus, mem), marks }
    }

    pub fn or(self, other: Self) -> Self {
        let (mine, theirs) = (self.amounts, other.amounts);
        let amounts = (mine.0.min(theirs.0), mine.1.min(theirs.1));
        Self { amounts, marks: self.marks | other.marks }
    }
}

/// The most that some agents have.
#[derive(Default)]
pub(crate) struct Sieve {
    /// Each agent has no more cpus and no more memory than one of these.
    steps: Vec<Coarse>,
    marks: Marks,
    /// The marks that pass whatever the agents have.
    pub forced: Marks,
}

impl Sieve {
    pub const OPEN: Self = Self { steps: Vec::new(), marks: 0, forced: Marks::MAX };

    /// Passes what one agent with this stock may hold, wherever that is.
    pub fn of(stock: Stock) -> Self {
        Self { steps: vec![coarse(stock.cpus, stock.mem)], marks: Marks::MAX, forced: 0 }
    }

    pub fn clear(&mut self) {
        self.steps.clear();
        self.marks = 0;
    }

    pub fn add(&mut self, stock: Stock) {
        self.marks |= if stock.scarce { ANYWHERE | SCARCE } else { ANYWHERE };
        let (mut cpus, mut mem) = coarse(stock.cpus, stock.mem);
        if !self.covers((cpus, mem)) {
            self.steps.retain(|step| step.0 > cpus || step.1 > mem);
            if self.steps.len() == STEPS {
                let other = self.steps.swap_remove(0);
                (cpus, mem) = (cpus.max(other.0), mem.max(other.1));
            }
            self.steps.push((cpus, mem));
        }
    }

    pub fn add_address(&mut self, address: &Address, sites: &Sites) {
        for site in address.sites().filter(|&site| sites[site].named_by != 0) {
            self.marks |= mark_of(site, sites);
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

    pub fn passes(&self, need: &Need) -> bool {
        need.marks & self.forced != 0 || (need.marks & self.marks != 0 && self.covers(need.amounts))
    }
}
