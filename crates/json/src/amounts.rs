//! Amounts of resources, as JSON and as text for tables.

use std::collections::BTreeMap;

use allot_model::display::range;
use allot_model::units::{format_size_rounded, format_thousandths};
use allot_proto::v1 as api;
use serde::Serialize;
use serde_json::Number;

/// In JSON, `{"cpus": 4.0, "mem": 8589934592}`, plus every other resource that is not zero. Sizes
/// are bytes, and `ports` is a count.
#[derive(Clone, Debug, Default)]
pub struct Amounts(api::Resources);

impl From<Option<api::Resources>> for Amounts {
    fn from(resources: Option<api::Resources>) -> Self {
        Self(resources.unwrap_or_default())
    }
}

impl Amounts {
    /// One resource's amount as the API counts it: bytes, ports, or else thousandths.
    pub fn raw(&self, name: &str) -> u64 {
        match name {
            "cpus" => self.0.cpu_millis,
            "mem" => self.0.mem_bytes,
            "disk" => self.0.disk_bytes,
            "ports" => self.0.port_count,
            _ => self.0.custom_millis.get(name).copied().unwrap_or_default(),
        }
    }

    /// `cpus` and `mem`, then every other resource that is not zero.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let Self(resources) = self;
        (["cpus", "mem"].into_iter())
            .chain((resources.disk_bytes != 0).then_some("disk"))
            .chain((resources.port_count != 0).then_some("ports"))
            .chain(resources.custom_millis.keys().map(String::as_str))
    }

    /// One amount as text, such as `8GiB`.
    pub fn text(&self, name: &str) -> String {
        match (name, self.raw(name)) {
            (_, 0) => "0".into(),
            ("mem" | "disk", bytes) => format_size_rounded(bytes),
            ("ports", count) => count.to_string(),
            (_, thousandths) => format_thousandths(thousandths),
        }
    }

    /// Every amount as text: `cpus:4;mem:8GiB`.
    pub fn summary(&self) -> String {
        let entries = self.names().map(|name| format!("{name}:{}", self.text(name)));
        entries.collect::<Vec<_>>().join(";")
    }

    /// As [`summary`](Self::summary), without the zeros. It is empty if there is nothing.
    pub fn brief(&self) -> String {
        let amounts = self.names().map(|name| (name, self.text(name)));
        let entries = amounts.filter(|(_, text)| text != "0");
        entries.map(|(name, text)| format!("{name}:{text}")).collect::<Vec<_>>().join(";")
    }

    pub fn brief_or_none(&self) -> String {
        Some(self.brief()).filter(|text| !text.is_empty()).unwrap_or_else(|| "none".into())
    }

    /// Which ports and devices these are.
    pub fn named(&self) -> Named {
        let devices = self.0.devices.iter().map(|(kind, set)| (kind.clone(), set.names.clone()));
        Named {
            port_ranges: self.0.ports.iter().map(|range| [range.first, range.last]).collect(),
            devices: devices.collect(),
        }
    }
}

impl Serialize for Amounts {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.names().map(|name| (name, number(name, self.raw(name)))))
    }
}

/// An amount from the API as a JSON number: an integer for bytes and ports, and a decimal for the
/// resources that the API counts in thousandths.
pub(crate) fn number(resource: &str, raw: u64) -> Number {
    match resource {
        "mem" | "disk" | "ports" => raw.into(),
        _ => Number::from_f64(raw as f64 / 1000.0).expect("the quotient is finite"),
    }
}

/// The particular ports and devices that some amounts consist of.
#[derive(Clone, Debug, Serialize)]
pub struct Named {
    /// The first and last port of each range.
    pub port_ranges: Vec<[u32; 2]>,
    pub devices: BTreeMap<String, Vec<String>>,
}

impl Named {
    /// `ports:[80,90-99];gpus:{0,1}`.
    pub fn summary(&self) -> String {
        let ranges: Vec<_> = self.port_ranges.iter().map(|&[a, b]| range(a, b)).collect();
        let ports = (!ranges.is_empty()).then(|| format!("ports:[{}]", ranges.join(",")));
        let devices =
            self.devices.iter().map(|(kind, set)| format!("{kind}:{{{}}}", set.join(",")));
        ports.into_iter().chain(devices).collect::<Vec<_>>().join(";")
    }
}

/// Resources by state. `total` is the sum of the other fields except `overcommitted`.
#[derive(Clone, Debug, Serialize)]
pub struct Capacity {
    pub total: Amounts,
    pub used: Amounts,
    pub overhead: Amounts,
    pub offered: Amounts,
    pub earmarked: Amounts,
    pub free: Amounts,
    pub closed: Amounts,
    pub overcommitted: Amounts,
}

impl From<Option<api::Capacity>> for Capacity {
    fn from(capacity: Option<api::Capacity>) -> Self {
        let capacity = capacity.unwrap_or_default();
        Self {
            total: capacity.total.into(),
            used: capacity.used.into(),
            overhead: capacity.overhead.into(),
            offered: capacity.offered.into(),
            earmarked: capacity.earmarked.into(),
            free: capacity.free.into(),
            closed: capacity.closed.into(),
            overcommitted: capacity.overcommitted.into(),
        }
    }
}

impl Capacity {
    /// `used/total` of one resource.
    pub fn usage(&self, name: &str) -> String {
        format!("{}/{}", self.used.text(name), self.total.text(name))
    }
}
