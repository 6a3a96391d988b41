//! Converts resources, their reservations in both Mesos formats, and attributes.

use std::collections::{BTreeMap, BTreeSet};

use allot_core::views::ReservationView;
use allot_model::units::MIB;
use allot_model::{
    Attributes, Invalid, Ports, Quantities, ResourceName, Resources, RoleName, limits,
};

use super::unsupported;
use crate::wire::v0::{Flat, Value};
use crate::wire::{
    Attribute, Range, Ranges, Reservation, ReservationType, Resource, Scalar, Set, Text, ValueType,
};

/// The role for which some resources are reserved.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Holder {
    pub role: RoleName,
    pub dynamic: bool,
}

/// Resources grouped by reservation. The unreserved ones are under `None`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Parts(pub BTreeMap<Option<Holder>, Resources>);

/// How reservations are written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReservationFormat {
    /// `role` and `reservation`.
    Old,
    /// `reservations`.
    New,
    /// Both formats, as the operator endpoints write them.
    Both,
}

impl Parts {
    /// Splits `all` into the `reserved` parts and the rest.
    pub fn of(all: &Resources, reserved: &[ReservationView]) -> Self {
        let mut parts = Self::default();
        let mut rest = all.clone();
        for it in reserved {
            let part = rest.pick_up_to(&it.resources);
            rest -= &part;
            parts.add(Some(Holder { role: it.role.clone(), dynamic: it.dynamic }), &part);
        }
        parts.add(None, &rest);
        parts
    }

    pub fn add(&mut self, holder: Option<Holder>, resources: &Resources) {
        if !resources.is_empty() {
            *self.0.entry(holder).or_default() += resources;
        }
    }

    /// Subtracts `wanted`, reservation by reservation. If any part does not fit, it changes
    /// nothing.
    pub fn take(&mut self, wanted: &Self) -> bool {
        let picks =
            wanted.0.iter().map(|(holder, it)| Some((holder, self.0.get(holder)?.pick(it)?)));
        let Some(picks) = picks.collect::<Option<Vec<_>>>() else { return false };
        for (holder, picked) in picks {
            *self.0.entry(holder.clone()).or_default() -= &picked;
        }
        true
    }

    pub fn total(&self) -> Resources {
        sum(self.0.values())
    }

    pub fn read(list: &[Resource]) -> Result<Self, Invalid> {
        let mut parts = Self::default();
        let mut total = Resources::default();
        for resource in list {
            let value = read_value(resource)?;
            if !value.ports().intersection(total.ports()).is_empty()
                || value.devices().iter().any(|(kind, names)| {
                    total.devices().get(kind).is_some_and(|it| !it.is_disjoint(names))
                })
            {
                return Err(Invalid::value("resource", &resource.name, "an item is named twice"));
            }
            total += &value;
            total.check_limits()?;
            parts.add(read_holder(resource)?, &value);
        }
        Ok(parts)
    }

    pub fn write(&self, format: ReservationFormat) -> Vec<Resource> {
        let mut list = Vec::new();
        for (holder, resources) in &self.0 {
            let mut marked = Resource::default();
            if format != ReservationFormat::New {
                marked.role = Some(holder.as_ref().map_or("*".into(), |it| it.role.to_string()));
                marked.reservation =
                    holder.as_ref().filter(|it| it.dynamic).map(|_| Reservation::default());
            }
            if let Some(Holder { role, dynamic }) =
                holder.as_ref().filter(|_| format != ReservationFormat::Old)
            {
                let kind =
                    if *dynamic { ReservationType::Dynamic } else { ReservationType::Static };
                let r#type = Some(kind);
                let role = Some(role.to_string());
                marked.reservations.push(Reservation { r#type, role, ..Reservation::default() });
            }
            let names = resources.amounts().iter().map(|(name, _)| name);
            list.extend(names.map(|name| write_value(resources, name, marked.clone())));
        }
        list
    }
}

impl std::fmt::Display for Parts {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let parts =
            self.0.iter().filter(|(_, it)| !it.is_empty()).map(|(holder, it)| match holder {
                None => it.to_string(),
                Some(Holder { role, dynamic: true }) => {
                    format!("{it} reserved dynamically for {role}")
                }
                Some(Holder { role, dynamic: false }) => format!("{it} reserved for {role}"),
            });
        let text = parts.collect::<Vec<_>>().join(" and ");
        f.write_str(if text.is_empty() { "nothing" } else { &text })
    }
}

/// A port or device that is in several parts counts once, as it does in Mesos.
pub fn sum<'a>(parts: impl IntoIterator<Item = &'a Resources>) -> Resources {
    let mut total = Resources::default();
    parts.into_iter().for_each(|part| total += part);
    total
}

/// Writes the resources as unreserved.
pub fn write(resources: &Resources) -> Vec<Resource> {
    Parts::of(resources, &[]).write(ReservationFormat::Both)
}

pub fn flat_ranges(ranges: &[Range]) -> Value {
    let ranges: Vec<_> = ranges.iter().map(|it| format!("{}-{}", it.begin, it.end)).collect();
    Value::Text(format!("[{}]", ranges.join(", ")))
}

/// Resources as a map by name. It always has the four scalars, which some clients assume.
pub fn flat(all: &Resources) -> Flat {
    let mut flat =
        Flat::from(["cpus", "mem", "disk", "gpus"].map(|it| (it.into(), Value::Number(0.0))));
    for it in write(all) {
        let set = it.set.map(|it| Value::Text(format!("{{{}}}", it.item.join(", "))));
        let value = it.scalar.map(|it| Value::Number(it.value));
        flat.extend(
            value
                .or(it.ranges.map(|it| flat_ranges(&it.range)))
                .or(set)
                .map(|value| (it.name, value)),
        );
    }
    flat
}

/// An amount in Mesos's unit, which is MiB for `mem` and `disk`. It is never rounded up, so that a
/// task that asks for the whole amount fits.
pub fn scalar(name: &ResourceName, amount: u64) -> f64 {
    match name {
        ResourceName::Mem | ResourceName::Disk => {
            (u128::from(amount) * 1000 / u128::from(MIB)) as f64 / 1000.0
        }
        ResourceName::Ports => amount as f64,
        _ => amount as f64 / 1000.0,
    }
}

/// The reverse of [`scalar`], to the nearest thousandth.
pub fn amount(name: &ResourceName, value: f64) -> Result<u64, Invalid> {
    let refuse =
        |why: &str| Err(Invalid::value(&format!("amount of {name}"), &value.to_string(), why));
    let thousandths = (value * 1000.0).round();
    if value < 0.0 || !value.is_finite() {
        return refuse("it must be finite and not negative");
    } else if thousandths == 0.0 && value != 0.0 {
        return refuse("it is below a thousandth");
    }
    let thousandths = u128::from(thousandths as u64);
    let amount = match name {
        ResourceName::Mem | ResourceName::Disk => thousandths * u128::from(MIB) / 1000,
        _ if thousandths % 1000 != 0 && matches!(name.as_str(), "gpus" | "ports") => {
            return refuse("it must be a whole number");
        }
        ResourceName::Ports => thousandths / 1000,
        _ => thousandths,
    };
    match u64::try_from(amount) {
        Ok(amount) if amount <= limits::AMOUNT => Ok(amount),
        _ => refuse("it is too large"),
    }
}

/// A map from names to amounts, as in quotas and minimums.
pub fn quantities(map: &BTreeMap<String, Scalar>) -> Result<Quantities, Invalid> {
    let read = |(name, it): (&String, &Scalar)| {
        let name = name.parse()?;
        amount(&name, it.value).map(|amount| (name, amount))
    };
    map.iter().map(read).collect()
}

fn read_value(resource: &Resource) -> Result<Resources, Invalid> {
    match resource {
        Resource { revocable: Some(_), .. } => {
            return Err(unsupported("revocable resources"));
        }
        Resource { shared: Some(_), .. } => return Err(unsupported("shared resources")),
        Resource { disk: Some(disk), .. } if *disk != Default::default() => {
            return Err(unsupported("persistent volumes or disk sources"));
        }
        _ => {}
    }
    let (name, none): (ResourceName, _) = (resource.name.parse()?, Resources::default());
    let refuse = |why: &str| Invalid::value("resource", &resource.name, why);
    match (resource.r#type, resource) {
        (ValueType::Scalar, Resource { scalar: Some(it), .. }) => {
            Ok(none.with_amount(&name, amount(&name, it.value)?))
        }
        (ValueType::Ranges, Resource { ranges: Some(it), .. }) if name == ResourceName::Ports => {
            let read = |&Range { begin, end }| {
                Some(u16::try_from(begin).ok()?..=u16::try_from(end).ok()?)
                    .filter(|it| !it.is_empty())
            };
            let ports: Option<Ports> = it.range.iter().map(read).collect();
            Ok(none.with_ports(
                ports.ok_or_else(|| refuse("a range must have begin <= end <= 65535"))?,
            ))
        }
        (ValueType::Ranges, Resource { ranges: Some(_), .. }) => {
            Err(unsupported("ranges of anything but ports"))
        }
        (ValueType::Set, Resource { set: Some(it), .. }) => none.with_devices(
            &name,
            it.item.iter().map(|it| it.parse()).collect::<Result<BTreeSet<_>, _>>()?,
        ),
        _ => Err(refuse("it lacks the value that its type requires")),
    }
}

fn read_holder(resource: &Resource) -> Result<Option<Holder>, Invalid> {
    let (role, reservation, dynamic) = match &resource.reservations[..] {
        [] => (
            resource.role.as_deref(),
            resource.reservation.as_ref(),
            resource.reservation.is_some(),
        ),
        [it] => (it.role.as_deref(), Some(it), it.r#type != Some(ReservationType::Static)),
        _ => {
            return Err(unsupported("refined reservations; reserve for the sub-role directly"));
        }
    };
    if reservation.and_then(|it| it.labels.as_ref()).is_some_and(|it| !it.labels.is_empty()) {
        return Err(unsupported("labels on reservations"));
    }
    match role {
        None | Some("*") if reservation.is_none() => Ok(None),
        None | Some("*") => {
            Err(Invalid::value("resource", &resource.name, "its reservation names no role"))
        }
        Some(role) => Ok(Some(Holder { role: role.parse()?, dynamic })),
    }
}

fn write_value(resources: &Resources, name: &ResourceName, mut resource: Resource) -> Resource {
    resource.name = name.to_string();
    // GPUs are written as a count, because Mesos clients know no other form.
    let items = resources.devices().get(name).filter(|_| name.as_str() != "gpus");
    if *name == ResourceName::Ports && !resources.ports().is_empty() {
        let ranges = resources.ports().ranges();
        let range = ranges.map(|it| Range { begin: (*it.start()).into(), end: (*it.end()).into() });
        resource.r#type = ValueType::Ranges;
        resource.ranges = Some(Ranges { range: range.collect() });
    } else if let Some(items) = items {
        let item = items.iter().map(ToString::to_string).collect();
        resource.r#type = ValueType::Set;
        resource.set = Some(Set { item });
    } else {
        resource.scalar = Some(Scalar { value: scalar(name, resources.amounts().get(name)) });
    }
    resource
}

/// A value that parses as a number or as a range like `[1-4]` gets that type. Others are text.
pub fn attributes(attributes: &Attributes) -> Vec<Attribute> {
    let range = |text: &str| {
        let (begin, end) = text.strip_prefix('[')?.strip_suffix(']')?.split_once('-')?;
        Some(Range { begin: begin.trim().parse().ok()?, end: end.trim().parse().ok()? })
    };
    let write = |(name, text): (&str, &str)| {
        let named = Attribute { name: name.into(), ..Attribute::default() };
        match (text.parse().ok().filter(|it: &f64| it.is_finite()), range(text)) {
            (Some(value), _) => Attribute { scalar: Some(Scalar { value }), ..named },
            (_, Some(it)) => Attribute {
                r#type: ValueType::Ranges,
                ranges: Some(Ranges { range: vec![it] }),
                ..named
            },
            _ => Attribute {
                r#type: ValueType::Text,
                text: Some(Text { value: text.into() }),
                ..named
            },
        }
    };
    attributes.iter().map(write).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::json;

    fn read(text: &str) -> Result<Parts, String> {
        Parts::read(&json::read::<Vec<Resource>>(text.as_bytes())?).map_err(|why| why.to_string())
    }

    #[test]
    fn amounts_are_rounded_to_thousandths_and_what_is_offered_can_be_asked_for() {
        assert_eq!(amount(&ResourceName::Cpus, 1.5123), Ok(1512));
        assert_eq!(amount(&ResourceName::Cpus, 0.0), Ok(0));
        assert_eq!(amount(&ResourceName::Mem, 95.367431640625), Ok(99_999_547));
        for value in [0.0004, -1.0, f64::INFINITY, 1e30] {
            assert!(amount(&ResourceName::Cpus, value).is_err(), "{value}");
        }
        assert!(amount(&ResourceName::gpus(), 0.5).is_err());
        for bytes in (0..1000).map(|it| 7_654_321_987 + 997 * it) {
            let asked = amount(&ResourceName::Mem, scalar(&ResourceName::Mem, bytes)).unwrap();
            assert!((bytes - 1050..=bytes).contains(&asked), "{bytes}");
        }
    }

    #[test]
    fn both_spellings_of_a_reservation_mean_the_same() {
        let cpus = |rest: &str| {
            read(&format!(r#"{{"name":"cpus","type":"SCALAR","scalar":{{"value":2}},{rest}}}"#))
        };
        for (old, new) in [
            (r#""role":"*""#, r#""reservations":[]"#),
            (r#""role":"a""#, r#""reservations":[{"type":"STATIC","role":"a"}]"#),
            (r#""role":"a","reservation":{}"#, r#""reservations":[{"type":"DYNAMIC","role":"a"}]"#),
        ] {
            let parts = cpus(old).unwrap();
            assert_eq!(cpus(new).unwrap(), parts);
            for (format, text) in [
                (ReservationFormat::Old, old),
                (ReservationFormat::New, &new.replace(r#""reservations":[]"#, "")),
            ] {
                assert!(
                    String::from_utf8(json::write(&parts.write(format))).unwrap().contains(text)
                );
                assert_eq!(Parts::read(&parts.write(format)).unwrap(), parts);
            }
        }
        assert!(
            cpus(r#""disk":{"persistence":{"id":"v"}}"#)
                .unwrap_err()
                .contains("persistent volumes")
        );
        assert!(
            cpus(r#""reservations":[{"role":"a"},{"role":"a/b"}]"#)
                .unwrap_err()
                .contains("refined")
        );
    }
}
