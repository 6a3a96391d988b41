//! Bundles of resources: amounts, and the ports and devices behind them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{AddAssign, SubAssign};
use std::sync::Arc;

use crate::quantities::panic_on_underflow;
use crate::{DeviceName, Invalid, Ports, Quantities, ResourceName, limits};

const PER_DEVICE: u64 = 1000;

/// A bundle of resources, written like `cpus:4;mem:8GiB;ports:[31000-32000];gpus:{0,1}`.
///
/// What an agent has, or a task was given, names each of its ports and devices. A request may
/// name them too, or give a count (`ports:2`, `gpus:1`) and leave the choice to
/// [`pick`](Self::pick).
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Resources {
    /// Includes the ports and devices named below.
    amounts: Quantities,
    /// Never empty. Few bundles name ports or devices, so each operation inlines only the amounts.
    named: Option<Arc<Named>>,
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct Named {
    ports: Ports,
    /// No set is empty.
    devices: BTreeMap<ResourceName, BTreeSet<DeviceName>>,
}

static NOTHING_NAMED: Named = Named { ports: Ports::NONE, devices: BTreeMap::new() };

impl Named {
    fn set_devices(&mut self, kind: &ResourceName, names: BTreeSet<DeviceName>) {
        if names.is_empty() {
            self.devices.remove(kind);
        } else {
            self.devices.insert(kind.clone(), names);
        }
    }

    fn is_subset(&self, other: &Self) -> bool {
        self.ports.is_subset(&other.ports)
            && (self.devices.iter())
                .all(|(kind, names)| other.devices.get(kind).is_some_and(|o| names.is_subset(o)))
    }

    fn difference(&self, other: &Self) -> Self {
        let mut rest = Self { ports: self.ports.difference(&other.ports), ..Self::default() };
        let none = BTreeSet::new();
        for (kind, names) in &self.devices {
            rest.set_devices(kind, names - other.devices.get(kind).unwrap_or(&none));
        }
        rest
    }
}

impl From<Quantities> for Resources {
    #[inline]
    fn from(amounts: Quantities) -> Self {
        Self { amounts, named: None }
    }
}

impl Resources {
    /// How much there is of each resource, named or not.
    #[inline]
    pub fn amounts(&self) -> &Quantities {
        &self.amounts
    }

    #[inline]
    fn names(&self) -> &Named {
        self.named.as_deref().unwrap_or(&NOTHING_NAMED)
    }

    fn change_names(&mut self, change: impl FnOnce(&mut Named)) {
        change(Arc::make_mut(self.named.get_or_insert_default()));
        self.named.take_if(|named| named.ports.is_empty() && named.devices.is_empty());
    }

    /// The ports that are named.
    pub fn ports(&self) -> &Ports {
        &self.names().ports
    }

    /// The devices that are named, by kind.
    pub fn devices(&self) -> &BTreeMap<ResourceName, BTreeSet<DeviceName>> {
        &self.names().devices
    }

    /// Whether there is nothing.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.amounts.is_empty()
    }

    /// Sets one amount, which is never less than the ports or devices already named.
    #[must_use]
    pub fn with_amount(mut self, name: &ResourceName, amount: u64) -> Self {
        self.amounts.set(name, amount.max(self.named_amount(name)));
        self
    }

    /// Replaces the ports with exactly these.
    #[must_use]
    pub fn with_ports(mut self, ports: Ports) -> Self {
        self.amounts.set(&ResourceName::Ports, ports.count());
        self.change_names(|named| named.ports = ports);
        self
    }

    /// Replaces the devices of one kind with exactly these. Only a custom resource has devices.
    pub fn with_devices(
        mut self,
        kind: &ResourceName,
        names: BTreeSet<DeviceName>,
    ) -> Result<Self, Invalid> {
        if !kind.is_custom() {
            return Err(Invalid::new(format!("{kind} cannot be a set of devices")));
        }
        self.amounts.set(kind, names.len() as u64 * PER_DEVICE);
        self.change_names(|named| named.set_devices(kind, names));
        Ok(self)
    }

    /// The part of one amount that named ports or devices make up.
    #[doc(hidden)]
    pub fn named_amount(&self, name: &ResourceName) -> u64 {
        match name {
            ResourceName::Ports => self.ports().count(),
            _ => self.devices().get(name).map_or(0, |names| names.len() as u64 * PER_DEVICE),
        }
    }

    /// Only the ports and devices that are named.
    #[inline]
    pub fn named(&self) -> Self {
        match &self.named {
            None => Self::default(),
            named => Self {
                amounts: self.amounts.map(|name, _| self.named_amount(name)),
                named: named.clone(),
            },
        }
    }

    /// Checks the limits on a bundle that comes from outside.
    #[doc(hidden)]
    pub fn check_limits(&self) -> Result<(), Invalid> {
        if let Some((name, _)) = self.amounts.iter().find(|&(_, amount)| amount > limits::AMOUNT) {
            return Err(Invalid::new(format!("the amount of {name} is above the limit of 2^60")));
        }
        let devices = self.devices().values().map(BTreeSet::len).sum();
        let custom = self.amounts.custom().count();
        Invalid::unless_within("custom resources", custom, limits::CUSTOM_RESOURCES)?;
        Invalid::unless_within("devices", devices, limits::DEVICES)?;
        Invalid::unless_within("port ranges", self.ports().ranges().len(), limits::PORT_RANGES)
    }

    /// Checks a bundle that a task or a demand asks for.
    #[doc(hidden)]
    pub fn check_request(&self) -> Result<(), Invalid> {
        self.check_limits().map_err(|why| why.about("resources"))?;
        if self.is_empty() {
            let why = "a task must ask for some resource, such as cpus or mem";
            return Err(Invalid::new(why).about("cpus"));
        }
        let by_count = self.amounts.port_count() - self.ports().count();
        if by_count > limits::PORTS_BY_COUNT {
            return Err(Invalid::new(format!(
                "a task may ask for {} ports by count, not {by_count}; to ask for the port with \
                 that number, write ports:[{by_count}]",
                limits::PORTS_BY_COUNT
            ))
            .about("ports"));
        }
        Ok(())
    }

    /// Checks a bundle that an agent says it has: ports, and any kind with devices, are all named.
    #[doc(hidden)]
    pub fn check_capacity(&self) -> Result<(), Invalid> {
        self.check_limits()?;
        let mut kinds = std::iter::once(&ResourceName::Ports).chain(self.devices().keys());
        match kinds.find(|kind| self.amounts.get(kind) != self.named_amount(kind)) {
            None => Ok(()),
            Some(kind) => Err(Invalid::new(format!(
                "an agent must name each of its {kind}, as in ports:[31000-32000] or gpus:{{0,1}}"
            ))),
        }
    }

    /// Whether `other` has this much of everything, and every port and device that this names.
    #[inline]
    pub fn fits_within(&self, other: &Self) -> bool {
        self.amounts.fits_within(&other.amounts)
            && self.named.as_ref().is_none_or(|named| named.is_subset(other.names()))
    }

    /// The part of this pool that meets `request`, with every port and device named.
    /// A fraction of a device takes the whole device.
    #[inline]
    pub fn pick(&self, request: &Self) -> Option<Self> {
        request.fits_within(self).then(|| self.pick_up_to(request))
    }

    /// As much of `request` as this pool has.
    #[doc(hidden)]
    #[inline]
    pub fn pick_up_to(&self, request: &Self) -> Self {
        let picked = Self::from(request.amounts.least(&self.amounts));
        let may_have_names = picked.amounts.port_count() != 0 || request.amounts.has_custom();
        if may_have_names { self.pick_names(request, picked) } else { picked }
    }

    fn pick_names(&self, request: &Self, mut picked: Self) -> Self {
        let unnamed = |name| request.amounts.get(name) - request.named_amount(name);
        if picked.amounts.port_count() != 0 {
            let have = self.ports();
            let wanted = request.ports();
            picked = picked.with_ports(match unnamed(&ResourceName::Ports) {
                count if wanted.is_empty() => have.lowest(count),
                0 if wanted.is_subset(have) => wanted.clone(),
                count => have.intersection(wanted).union(&have.difference(wanted).lowest(count)),
            });
        }
        let none = BTreeSet::new();
        for (kind, asked) in request.amounts.custom() {
            let wanted = request.devices().get(kind).unwrap_or(&none);
            let Some(have) = self.devices().get(kind) else {
                picked.amounts.set(kind, unnamed(kind).min(self.amounts.get(kind)));
                continue;
            };
            let count = (asked.div_ceil(PER_DEVICE) as usize).saturating_sub(wanted.len());
            let names: BTreeSet<_> = have
                .intersection(wanted)
                .chain(have.difference(wanted).take(count))
                .cloned()
                .collect();
            picked.amounts.set(kind, names.len() as u64 * PER_DEVICE);
            picked.change_names(|named| named.set_devices(kind, names));
        }
        picked
    }

    /// What is left of this pool once as much of `other` as it has is taken out.
    #[inline]
    pub fn without(&self, other: &Self) -> Self {
        let mut rest = self.clone();
        rest -= &self.pick_up_to(other);
        rest
    }

    /// The part of this request that `held` does not cover. `held` must have been picked for it.
    #[doc(hidden)]
    #[inline]
    pub fn lacking(&self, held: &Self) -> Self {
        let mut rest = Self::from(self.amounts.beyond(&held.amounts));
        if let Some(named) = &self.named {
            rest.change_names(|missing| *missing = named.difference(held.names()));
            for (name, _) in self.amounts.iter() {
                rest.amounts.set(name, rest.amounts.get(name).max(rest.named_amount(name)));
            }
        }
        rest
    }

    fn add_names(&mut self, other: &Arc<Named>) {
        if self.named.is_none() {
            self.named = Some(other.clone());
            return;
        }
        self.change_names(|named| {
            if !other.ports.is_empty() {
                named.ports = named.ports.union(&other.ports);
            }
            for (kind, names) in &other.devices {
                named.devices.entry(kind.clone()).or_default().extend(names.iter().cloned());
            }
        });
    }

    fn remove_names(&mut self, other: &Named) {
        if self.names() == other {
            self.named = None;
            return;
        }
        self.change_names(|named| {
            if !other.ports.is_empty() {
                named.ports = named.ports.difference(&other.ports);
            }
            for (kind, names) in &other.devices {
                named.set_devices(kind, &named.devices[kind] - names);
            }
        });
    }
}

/// Joins two bundles that share no port or device.
impl AddAssign<&Self> for Resources {
    #[inline]
    fn add_assign(&mut self, other: &Self) {
        self.amounts += &other.amounts;
        if let Some(named) = &other.named {
            self.add_names(named);
        }
    }
}

/// # Panics
///
/// If `other` does not fit. Clamping to zero would hide a double spend.
impl SubAssign<&Self> for Resources {
    #[inline]
    fn sub_assign(&mut self, other: &Self) {
        if !other.fits_within(self) {
            panic_on_underflow(other, self);
        }
        self.amounts -= &other.amounts;
        if let Some(named) = &other.named {
            self.remove_names(named);
        }
    }
}
