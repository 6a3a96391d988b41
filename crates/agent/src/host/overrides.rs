//! Parses `--resources`: amounts that replace the detected ones, and static reservations.

use std::collections::BTreeSet;
use std::str::FromStr;

use allot_model::{
    DeviceName, Invalid, Ports, Reservations, ResourceName, Resources, limits, split_reservations,
};

/// Resources that take the place of those detected. One that is given as zero is not offered.
///
/// An entry that names a role, as in `cpus:2;cpus(eng):4`, is reserved for that role. It is in
/// addition to the plain entry of its resource, or part of the detected amount if there is none.
/// A count of `gpus` stands for devices that are numbered from 0.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ResourceOverrides {
    /// The plain entries and the reserved ones together.
    pub(crate) given: Resources,
    /// The resources that have a plain entry, and so are not detected.
    pub(crate) names: BTreeSet<ResourceName>,
    pub(crate) reservations: Reservations,
}

impl ResourceOverrides {
    /// Offers these ports in place of the default ones, unless it has a plain entry for ports.
    pub fn or_ports(mut self, ports: Ports) -> Self {
        if self.names.insert(ResourceName::Ports) {
            self.given = self.given.with_ports(ports);
        }
        self
    }
}

impl FromStr for ResourceOverrides {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (plain, mut reservations) = split_reservations(text)?;
        let count = reservations.len();
        Invalid::unless_within("reservations on one agent", count, limits::RESERVATIONS)?;
        let (mut given, names) = Resources::parse_with_names(&plain)?;
        number_gpus(std::iter::once(&mut given).chain(reservations.values_mut()).collect())?;

        for (role, reserved) in &reservations {
            let refuse = |why| Err(Invalid::value("resources", text, why));
            if reserved.is_empty() {
                return refuse(format!("it reserves nothing for role {role}; drop its entries"));
            }
            let twice = given.named().pick_up_to(&reserved.named());
            if !twice.is_empty() {
                return refuse(format!(
                    "{twice} is given twice; a role's entry is in addition to the others"
                ));
            }
            // Reserving a count of ports takes them from the default range, and adds none.
            let adds_ports = names.contains(&ResourceName::Ports);
            let ports = if adds_ports { reserved.amounts().port_count() } else { 0 };
            given += &reserved.clone().with_amount(&ResourceName::Ports, ports);
            given.check_limits()?;
        }
        given.check_capacity()?;
        Ok(Self { given, names, reservations })
    }
}

/// Turns each count of gpus into devices, with the lowest numbers that are not already named.
fn number_gpus(parts: Vec<&mut Resources>) -> Result<(), Invalid> {
    let gpus = ResourceName::gpus();
    let named = parts.iter().filter_map(|part| part.devices().get(&gpus));
    let named: BTreeSet<DeviceName> = named.flatten().cloned().collect();
    let mut numbers = (0u32..)
        .map(|number| number.to_string().parse::<DeviceName>())
        .filter(|name| !name.as_ref().is_ok_and(|name| named.contains(name)));
    for part in parts.into_iter().filter(|part| part.named_amount(&gpus) == 0) {
        let count = usize::try_from(part.amounts().get(&gpus) / 1000).unwrap_or(usize::MAX);
        Invalid::unless_within("devices", count, limits::DEVICES)?;
        let names = numbers.by_ref().take(count).collect::<Result<_, _>>()?;
        *part = part.clone().with_devices(&gpus, names)?;
    }
    Ok(())
}
