//! Conversions for `resources.proto`.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use allot_model::{
    Enforcement, Features, Invalid, OverheadPolicy, Ports, Quantities, ResourceName, Resources,
    limits,
};

use crate::v1;

impl From<Quantities> for v1::Resources {
    fn from(amounts: Quantities) -> Self {
        Resources::from(amounts).into()
    }
}

impl From<Resources> for v1::Resources {
    fn from(resources: Resources) -> Self {
        let amounts = resources.amounts();
        let ports = resources.ports().ranges().map(|range| v1::PortRange {
            first: (*range.start()).into(),
            last: (*range.end()).into(),
        });
        let devices = resources.devices().iter().map(|(kind, names)| {
            let names = names.iter().map(ToString::to_string).collect();
            (kind.to_string(), v1::Devices { names })
        });
        Self {
            cpu_millis: amounts.cpu_millis(),
            mem_bytes: amounts.mem_bytes(),
            disk_bytes: amounts.disk_bytes(),
            port_count: amounts.port_count(),
            ports: ports.collect(),
            custom_millis: amounts.custom().map(|(name, n)| (name.to_string(), n)).collect(),
            devices: devices.collect(),
        }
    }
}

impl TryFrom<v1::Resources> for Resources {
    type Error = Invalid;

    fn try_from(message: v1::Resources) -> Result<Self, Invalid> {
        let resources = granted(Some(message))?;
        resources.check_limits()?;
        Ok(resources)
    }
}

/// Reads resources that the master allocated on an agent. Their ports may be in any number of
/// ranges, so the limit on ranges that applies to clients is not checked.
pub(crate) fn granted(message: Option<v1::Resources>) -> Result<Resources, Invalid> {
    let message = message.unwrap_or_default();
    // Counted before they are read, because each insertion costs as much as those before it.
    let kinds = message.custom_millis.len().max(message.devices.len());
    Invalid::unless_within("custom resources", kinds, limits::CUSTOM_RESOURCES)?;
    let devices = message.devices.values().map(|devices| devices.names.len()).sum();
    Invalid::unless_within("devices", devices, limits::DEVICES)?;

    let mut resources = Resources::default()
        .with_amount(&ResourceName::Cpus, message.cpu_millis)
        .with_amount(&ResourceName::Mem, message.mem_bytes)
        .with_amount(&ResourceName::Disk, message.disk_bytes)
        .with_amount(&ResourceName::Ports, message.port_count);
    for (kind, devices) in &message.devices {
        let names = devices.names.iter().map(|name| name.parse());
        let names = names.collect::<Result<BTreeSet<_>, _>>()?;
        resources = resources.with_devices(&custom_name(kind)?, names)?;
    }
    for (name, &amount) in &message.custom_millis {
        resources = resources.with_amount(&custom_name(name)?, amount);
    }
    resources.check_limits()?;
    let ports = message.ports.iter().map(port_range).collect::<Result<Ports, _>>()?;
    Ok(resources.with_ports(ports).with_amount(&ResourceName::Ports, message.port_count))
}

/// Reads amounts that stand for any ports or devices, where a name would be silently lost.
pub(crate) fn counted(what: &str, message: v1::Resources) -> Result<Quantities, Invalid> {
    let resources = Resources::try_from(message)?;
    if !resources.named().is_empty() {
        return Err(Invalid::new(format!("{what} counts ports and devices; do not name them")));
    }
    Ok(resources.amounts().clone())
}

pub(crate) fn read_overhead(message: Option<v1::Resources>) -> Result<Quantities, Invalid> {
    counted("executor overhead", message.unwrap_or_default())
}

/// An empty amount is omitted, so that it takes no space on the wire or on disk.
pub(crate) fn write_overhead(overhead: Quantities) -> Option<v1::Resources> {
    (!overhead.is_empty()).then(|| overhead.into())
}

impl From<OverheadPolicy> for v1::OverheadPolicy {
    fn from(policy: OverheadPolicy) -> Self {
        match policy {
            OverheadPolicy::Uncharged => Self::Uncharged,
            OverheadPolicy::Charged => Self::Charged,
            OverheadPolicy::Minimum => Self::Minimum,
            other => unreachable!("the policy {other} has no form on the wire"),
        }
    }
}

/// A policy from a newer release is refused, because a guess would make the accounting wrong.
pub(crate) fn read_policy(number: i32) -> Result<OverheadPolicy, Invalid> {
    use v1::OverheadPolicy as Wire;
    match Wire::try_from(number) {
        Ok(Wire::Unspecified | Wire::Uncharged) => Ok(OverheadPolicy::Uncharged),
        Ok(Wire::Charged) => Ok(OverheadPolicy::Charged),
        Ok(Wire::Minimum) => Ok(OverheadPolicy::Minimum),
        Err(_) => Err(Invalid::new(format!("overhead policy {number} is unknown to this release"))),
    }
}

fn custom_name(text: &str) -> Result<ResourceName, Invalid> {
    let name: ResourceName = text.parse()?;
    if !name.is_custom() {
        return Err(Invalid::value("custom resource", text, "it has a field of its own"));
    }
    // Two spellings of one name would otherwise overwrite each other.
    if name.as_str() != text {
        return Err(Invalid::value("custom resource", text, "write it in lower case"));
    }
    Ok(name)
}

fn port_range(range: &v1::PortRange) -> Result<RangeInclusive<u16>, Invalid> {
    match (u16::try_from(range.first), u16::try_from(range.last)) {
        (Ok(first), Ok(last)) if 0 < first && first <= last => Ok(first..=last),
        _ => Err(Invalid::new(format!(
            "invalid ports {}-{}: give rising ranges within 1-65535",
            range.first, range.last
        ))),
    }
}

impl From<v1::Features> for Features {
    fn from(
        v1::Features { images, mounts, secrets, stdin, content, output, post }: v1::Features,
    ) -> Self {
        let mut set = Self::default();
        set.images = images;
        set.mounts = mounts;
        set.secrets = secrets;
        set.stdin = stdin;
        set.content = content;
        set.output = output;
        set.post = post;
        set
    }
}

/// An empty set is left out of its message.
pub fn write_features(set: Features) -> Option<v1::Features> {
    let Features { images, mounts, secrets, stdin, content, output, post, .. } = set;
    (!set.is_empty()).then_some(v1::Features {
        images,
        mounts,
        secrets,
        stdin,
        content,
        output,
        post,
    })
}

impl From<Enforcement> for v1::Enforcement {
    fn from(set: Enforcement) -> Self {
        Self { cpus: set.cpus, mem: set.mem, processes: set.processes }
    }
}

impl TryFrom<v1::Enforcement> for Enforcement {
    type Error = Invalid;

    fn try_from(message: v1::Enforcement) -> Result<Self, Invalid> {
        let mut set = Self::default();
        set.cpus = message.cpus;
        set.mem = message.mem;
        set.processes = message.processes;
        Ok(set)
    }
}
