//! Bundles of resources: amounts, and the ports and devices behind them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{AddAssign, SubAssign};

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
    ports: Ports,
    /// No set is empty.
    devices: BTreeMap<ResourceName, BTreeSet<DeviceName>>,
}

impl From<Quantities> for Resources {
    fn from(amounts: Quantities) -> Self {
        Self { amounts, ..Self::default() }
    }
}

impl Resources {
    /// How much there is of each resource, named or not.
    pub fn amounts(&self) -> &Quantities {
        &self.amounts
    }

    /// The ports that are named.
    pub fn ports(&self) -> &Ports {
        &self.ports
    }

    /// The devices that are named, by kind.
    pub fn devices(&self) -> &BTreeMap<ResourceName, BTreeSet<DeviceName>> {
        &self.devices
    }

    /// Whether there is nothing.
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
        self.ports = ports;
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
        self.set_devices(kind, names);
        Ok(self)
    }

    fn set_devices(&mut self, kind: &ResourceName, names: BTreeSet<DeviceName>) {
        if names.is_empty() {
            self.devices.remove(kind);
        } else {
            self.devices.insert(kind.clone(), names);
        }
    }

    /// The part of one amount that named ports or devices make up.
    #[doc(hidden)]
    pub fn named_amount(&self, name: &ResourceName) -> u64 {
        match name {
            ResourceName::Ports => self.ports.count(),
            _ => self.devices.get(name).map_or(0, |names| names.len() as u64 * PER_DEVICE),
        }
    }

    /// Only the ports and devices that are named.
    pub fn named(&self) -> Self {
        Self { amounts: self.amounts.map(|name, _| self.named_amount(name)), ..self.clone() }
    }

    /// Checks the limits on a bundle that comes from outside.
    #[doc(hidden)]
    pub fn check_limits(&self) -> Result<(), Invalid> {
        if let Some((name, _)) = self.amounts.iter().find(|&(_, amount)| amount > limits::AMOUNT) {
            return Err(Invalid::new(format!("the amount of {name} is above the limit of 2^60")));
        }
        let devices = self.devices.values().map(BTreeSet::len).sum();
        let custom = self.amounts.custom().count();
        Invalid::unless_within("custom resources", custom, limits::CUSTOM_RESOURCES)?;
        Invalid::unless_within("devices", devices, limits::DEVICES)?;
        Invalid::unless_within("port ranges", self.ports.ranges().len(), limits::PORT_RANGES)
    }

    /// Checks a bundle that a task or a demand asks for.
    #[doc(hidden)]
    pub fn check_request(&self) -> Result<(), Invalid> {
        self.check_limits()?;
        if self.is_empty() {
            return Err(Invalid::new("a task must ask for some resource, such as cpus or mem"));
        }
        let by_count = self.amounts.port_count() - self.ports.count();
        if by_count > limits::PORTS_BY_COUNT {
            return Err(Invalid::new(format!(
                "a task may ask for {} ports by count, not {by_count}; to ask for that very \
                 port, write ports:[{by_count}]",
                limits::PORTS_BY_COUNT
            )));
        }
        Ok(())
    }

    /// Checks a bundle that an agent says it has: ports, and any kind with devices, are all named.
    #[doc(hidden)]
    pub fn check_capacity(&self) -> Result<(), Invalid> {
        self.check_limits()?;
        let mut kinds = std::iter::once(&ResourceName::Ports).chain(self.devices.keys());
        match kinds.find(|kind| self.amounts.get(kind) != self.named_amount(kind)) {
            None => Ok(()),
            Some(kind) => Err(Invalid::new(format!(
                "an agent must name each of its {kind}, as in ports:[31000-32000] or gpus:{{0,1}}"
            ))),
        }
    }

    /// Whether `other` has this much of everything, and every port and device that this names.
    pub fn fits_within(&self, other: &Self) -> bool {
        self.amounts.fits_within(&other.amounts)
            && self.ports.is_subset(&other.ports)
            && (self.devices.iter())
                .all(|(kind, names)| other.devices.get(kind).is_some_and(|o| names.is_subset(o)))
    }

    /// The part of this pool that meets `request`, with every port and device named.
    /// A fraction of a device takes the whole device.
    pub fn pick(&self, request: &Self) -> Option<Self> {
        request.fits_within(self).then(|| self.pick_up_to(request))
    }

    /// As much of `request` as this pool has.
    #[doc(hidden)]
    pub fn pick_up_to(&self, request: &Self) -> Self {
        let mut picked = Self::from(request.amounts.least(&self.amounts));
        let unnamed = |name| request.amounts.get(name) - request.named_amount(name);
        if picked.amounts.port_count() != 0 {
            let any = self.ports.difference(&request.ports).lowest(unnamed(&ResourceName::Ports));
            picked = picked.with_ports(self.ports.intersection(&request.ports).union(&any));
        }
        let none = BTreeSet::new();
        for (kind, asked) in request.amounts.custom() {
            let wanted = request.devices.get(kind).unwrap_or(&none);
            let Some(have) = self.devices.get(kind) else {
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
            picked.set_devices(kind, names);
        }
        picked
    }

    /// What is left of this pool once as much of `other` as it has is taken out.
    pub fn without(&self, other: &Self) -> Self {
        let mut rest = self.clone();
        rest -= &self.pick_up_to(other);
        rest
    }

    /// What this request still lacks when it has `held`, which was picked for it.
    #[doc(hidden)]
    pub fn lacking(&self, held: &Self) -> Self {
        let mut rest = Self::from(self.amounts.beyond(&held.amounts));
        rest.ports = self.ports.difference(&held.ports);
        for (kind, names) in &self.devices {
            let got = held.devices.get(kind);
            let missing = names.iter().filter(|name| !got.is_some_and(|got| got.contains(*name)));
            rest.set_devices(kind, missing.cloned().collect());
        }
        for (name, _) in self.amounts.iter() {
            rest.amounts.set(name, rest.amounts.get(name).max(rest.named_amount(name)));
        }
        rest
    }
}

/// Joins two bundles that share no port or device.
impl AddAssign<&Self> for Resources {
    fn add_assign(&mut self, other: &Self) {
        self.amounts += &other.amounts;
        if !other.ports.is_empty() {
            self.ports = self.ports.union(&other.ports);
        }
        for (kind, names) in &other.devices {
            self.devices.entry(kind.clone()).or_default().extend(names.iter().cloned());
        }
    }
}

/// # Panics
///
/// If `other` does not fit. Clamping to zero would hide a double spend.
impl SubAssign<&Self> for Resources {
    fn sub_assign(&mut self, other: &Self) {
        assert!(other.fits_within(self), "{other} was taken from {self}");
        self.amounts -= &other.amounts;
        if !other.ports.is_empty() {
            self.ports = self.ports.difference(&other.ports);
        }
        for (kind, names) in &other.devices {
            let rest = self.devices[kind].difference(names).cloned().collect();
            self.set_devices(kind, rest);
        }
    }
}
