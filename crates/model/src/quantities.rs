//! Amounts of several resources, with no regard to which ports or devices they are.

use std::ops::{AddAssign, SubAssign};

use crate::ResourceName;

static BUILT_IN: [ResourceName; 4] =
    [ResourceName::Cpus, ResourceName::Mem, ResourceName::Disk, ResourceName::Ports];

/// An integer amount of each resource, in the unit that its [`ResourceName`] states.
///
/// Written like `cpus:4;mem:8GiB;gpus:2`. A resource that is absent has the amount zero.
#[derive(Default, PartialEq, Eq, Hash)]
pub struct Quantities {
    built_in: [u64; 4],
    /// Sorted by name, with no zeros. Usually empty, so that a copy allocates nothing.
    custom: Vec<(ResourceName, u64)>,
}

/// The allocator copies these all the time, and nearly all have nothing custom.
impl Clone for Quantities {
    #[inline]
    fn clone(&self) -> Self {
        let custom = if self.custom.is_empty() { Vec::new() } else { self.custom.clone() };
        Self { built_in: self.built_in, custom }
    }
}

#[inline]
fn slot(name: &ResourceName) -> Option<usize> {
    match name {
        ResourceName::Cpus => Some(0),
        ResourceName::Mem => Some(1),
        ResourceName::Disk => Some(2),
        ResourceName::Ports => Some(3),
        ResourceName::Custom(_) => None,
    }
}

impl Quantities {
    /// Thousandths of a core.
    #[inline]
    pub fn cpu_millis(&self) -> u64 {
        self.built_in[0]
    }

    /// Bytes of memory.
    #[inline]
    pub fn mem_bytes(&self) -> u64 {
        self.built_in[1]
    }

    /// Bytes of sandbox space.
    #[inline]
    pub fn disk_bytes(&self) -> u64 {
        self.built_in[2]
    }

    /// The number of ports.
    #[inline]
    pub fn port_count(&self) -> u64 {
        self.built_in[3]
    }

    /// The amount of one resource.
    #[inline]
    pub fn get(&self, name: &ResourceName) -> u64 {
        match slot(name) {
            Some(slot) => self.built_in[slot],
            None => self.custom.iter().find(|(n, _)| n == name).map_or(0, |&(_, amount)| amount),
        }
    }

    /// Replaces the amount of one resource.
    pub fn set(&mut self, name: &ResourceName, amount: u64) {
        if let Some(slot) = slot(name) {
            self.built_in[slot] = amount;
            return;
        }
        match (self.custom.binary_search_by(|(n, _)| n.cmp(name)), amount) {
            (Ok(at), 0) => drop(self.custom.remove(at)),
            (Ok(at), _) => self.custom[at].1 = amount,
            (Err(_), 0) => {}
            (Err(at), _) => self.custom.insert(at, (name.clone(), amount)),
        }
    }

    /// Each amount that is not zero, the built-in resources first.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (&ResourceName, u64)> {
        let built_in = BUILT_IN.iter().zip(self.built_in).filter(|&(_, amount)| amount != 0);
        built_in.chain(self.custom())
    }

    /// Each amount of a custom resource that is not zero.
    #[inline]
    pub fn custom(&self) -> impl Iterator<Item = (&ResourceName, u64)> {
        self.custom.iter().map(|(name, amount)| (name, *amount))
    }

    /// Whether every amount is zero.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.built_in.iter().all(|&amount| amount == 0) && self.custom.is_empty()
    }

    /// Whether `other` has at least this much of everything.
    #[inline]
    pub fn fits_within(&self, other: &Self) -> bool {
        self.built_in.iter().zip(&other.built_in).all(|(mine, theirs)| mine <= theirs)
            && self.custom.iter().all(|(name, amount)| *amount <= other.get(name))
    }

    /// The sum, or `None` if an amount would overflow.
    pub fn checked_add(&self, other: &Self) -> Option<Self> {
        let mut sum = self.clone();
        for (name, amount) in other.iter() {
            sum.set(name, self.get(name).checked_add(amount)?);
        }
        Some(sum)
    }

    /// What this has beyond `other`.
    pub fn beyond(&self, other: &Self) -> Self {
        self.map(|name, amount| amount.saturating_sub(other.get(name)))
    }

    /// The smaller of the two amounts, for each resource.
    pub fn least(&self, other: &Self) -> Self {
        self.map(|name, amount| amount.min(other.get(name)))
    }

    /// Replaces each amount that is not zero.
    #[inline]
    pub fn map(&self, mut change: impl FnMut(&ResourceName, u64) -> u64) -> Self {
        let built_in = std::array::from_fn(|at| match self.built_in[at] {
            0 => 0,
            amount => change(&BUILT_IN[at], amount),
        });
        let mut custom = Vec::new();
        for (name, amount) in self.custom() {
            let changed = Some(change(name, amount)).filter(|&it| it != 0);
            custom.extend(changed.map(|it| (name.clone(), it)));
        }
        Self { built_in, custom }
    }
}

impl FromIterator<(ResourceName, u64)> for Quantities {
    fn from_iter<I: IntoIterator<Item = (ResourceName, u64)>>(amounts: I) -> Self {
        let mut quantities = Self::default();
        for (name, amount) in amounts {
            quantities.set(&name, amount);
        }
        quantities
    }
}

impl AddAssign<&Self> for Quantities {
    #[inline]
    fn add_assign(&mut self, other: &Self) {
        for (mine, theirs) in self.built_in.iter_mut().zip(other.built_in) {
            *mine += theirs;
        }
        for (name, amount) in other.custom() {
            self.set(name, self.get(name) + amount);
        }
    }
}

/// # Panics
///
/// If `other` does not fit. Clamping to zero would hide a double spend.
impl SubAssign<&Self> for Quantities {
    #[inline]
    fn sub_assign(&mut self, other: &Self) {
        assert!(other.fits_within(self), "{other} was taken from {self}");
        for (mine, theirs) in self.built_in.iter_mut().zip(other.built_in) {
            *mine -= theirs;
        }
        for (name, amount) in other.custom() {
            self.set(name, self.get(name) - amount);
        }
    }
}
