//! Amounts of several resources, with no regard to which ports or devices they are.

use std::ops::{AddAssign, SubAssign};
use std::sync::Arc;

use crate::ResourceName;

static BUILT_IN: [ResourceName; 4] =
    [ResourceName::Cpus, ResourceName::Mem, ResourceName::Disk, ResourceName::Ports];

/// An integer amount of each resource, in the unit that its [`ResourceName`] states.
///
/// Written like `cpus:4;mem:8GiB;gpus:2`. A resource that is absent has the amount zero.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Quantities {
    built_in: [u64; 4],
    /// Sorted by name, with no zeros, and never empty. The allocator copies and adds quantities
    /// constantly, and few have custom resources. So each operation inlines only the built-in part,
    /// and calls a cold function for this one.
    custom: Option<Arc<Vec<(ResourceName, u64)>>>,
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
            None => self.get_custom(name),
        }
    }

    fn get_custom(&self, name: &ResourceName) -> u64 {
        self.custom().find(|&(n, _)| n == name).map_or(0, |(_, amount)| amount)
    }

    /// Replaces the amount of one resource.
    #[inline]
    pub fn set(&mut self, name: &ResourceName, amount: u64) {
        match slot(name) {
            Some(slot) => self.built_in[slot] = amount,
            None => self.set_custom(name, amount),
        }
    }

    fn set_custom(&mut self, name: &ResourceName, amount: u64) {
        let custom = Arc::make_mut(self.custom.get_or_insert_default());
        match (custom.binary_search_by(|(n, _)| n.cmp(name)), amount) {
            (Ok(at), 0) => drop(custom.remove(at)),
            (Ok(at), _) => custom[at].1 = amount,
            (Err(_), 0) => {}
            (Err(at), _) => custom.insert(at, (name.clone(), amount)),
        }
        self.custom.take_if(|custom| custom.is_empty());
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
        let custom = self.custom.as_deref().map_or(&[][..], Vec::as_slice);
        custom.iter().map(|(name, amount)| (name, *amount))
    }

    /// Whether there is some of a custom resource.
    #[inline]
    #[doc(hidden)]
    pub fn has_custom(&self) -> bool {
        self.custom.is_some()
    }

    /// Whether every amount is zero.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.built_in == [0; 4] && !self.has_custom()
    }

    /// Whether `other` has at least this much of everything.
    #[inline]
    pub fn fits_within(&self, other: &Self) -> bool {
        self.built_in.iter().zip(&other.built_in).all(|(mine, theirs)| mine <= theirs)
            && (!self.has_custom() || self.custom_fits_within(other))
    }

    #[cold]
    fn custom_fits_within(&self, other: &Self) -> bool {
        self.custom().all(|(name, amount)| amount <= other.get(name))
    }

    /// The sum, or `None` if an amount would overflow.
    pub fn checked_add(&self, other: &Self) -> Option<Self> {
        let mut sum = self.clone();
        for (name, amount) in other.iter() {
            sum.set(name, self.get(name).checked_add(amount)?);
        }
        Some(sum)
    }

    /// The difference `self - other` for each resource, or zero where `other` has more.
    #[inline]
    pub fn beyond(&self, other: &Self) -> Self {
        self.combine(other, u64::saturating_sub)
    }

    /// The smaller of the two amounts, for each resource.
    #[inline]
    pub fn least(&self, other: &Self) -> Self {
        self.combine(other, u64::min)
    }

    /// `with(0, x)` must be zero, because custom resources that only `other` has are skipped.
    #[inline(always)]
    fn combine(&self, other: &Self, with: impl Fn(u64, u64) -> u64) -> Self {
        let built_in = std::array::from_fn(|at| with(self.built_in[at], other.built_in[at]));
        let custom = match self.custom {
            None => None,
            Some(_) => self.map_custom(&mut |name, amount| with(amount, other.get(name))),
        };
        Self { built_in, custom }
    }

    /// Replaces each amount that is not zero.
    #[inline]
    pub fn map(&self, mut change: impl FnMut(&ResourceName, u64) -> u64) -> Self {
        let built_in = std::array::from_fn(|at| match self.built_in[at] {
            0 => 0,
            amount => change(&BUILT_IN[at], amount),
        });
        let custom = if self.has_custom() { self.map_custom(&mut change) } else { None };
        Self { built_in, custom }
    }

    #[cold]
    fn map_custom(
        &self,
        change: &mut dyn FnMut(&ResourceName, u64) -> u64,
    ) -> Option<Arc<Vec<(ResourceName, u64)>>> {
        let changed = self.custom().map(|(name, amount)| (name.clone(), change(name, amount)));
        let custom: Vec<_> = changed.filter(|&(_, amount)| amount != 0).collect();
        (!custom.is_empty()).then(|| Arc::new(custom))
    }

    #[cold]
    fn update_custom(&mut self, other: &Self, with: fn(u64, u64) -> u64) {
        for (name, amount) in other.custom() {
            self.set(name, with(self.get(name), amount));
        }
    }
}

#[cold]
pub(crate) fn panic_on_underflow(taken: &dyn std::fmt::Display, from: &dyn std::fmt::Display) -> ! {
    panic!("{taken} was taken from {from}")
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
        if other.has_custom() {
            self.update_custom(other, |mine, theirs| mine + theirs);
        }
    }
}

/// # Panics
///
/// If `other` does not fit. Clamping to zero would hide a double spend.
impl SubAssign<&Self> for Quantities {
    #[inline]
    fn sub_assign(&mut self, other: &Self) {
        if !other.fits_within(self) {
            panic_on_underflow(other, self);
        }
        for (mine, theirs) in self.built_in.iter_mut().zip(other.built_in) {
            *mine -= theirs;
        }
        if other.has_custom() {
            self.update_custom(other, |mine, theirs| mine - theirs);
        }
    }
}
