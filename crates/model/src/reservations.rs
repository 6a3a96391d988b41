//! Reservations: parts of one agent's resources that are set apart for a role.

use std::collections::BTreeMap;

use crate::resource_text::entries;
use crate::{Invalid, Resources, RoleName, limits};

/// The parts of an agent's resources that only a role and its sub-roles may use.
pub type Reservations = BTreeMap<RoleName, Resources>;

/// Checks that the reservations together fit within `total`, and share no port or device.
pub fn check_reservations<'a>(
    total: &Resources,
    reservations: impl IntoIterator<Item = (&'a RoleName, &'a Resources)>,
) -> Result<(), Invalid> {
    let reservations: Vec<_> = reservations.into_iter().collect();
    Invalid::unless_within("reservations on one agent", reservations.len(), limits::RESERVATIONS)?;
    let mut left = total.clone();
    // Named ports and devices are taken first. Otherwise `ports:1` might pick the port that a later
    // reservation names.
    let named = reservations.iter().map(|&(role, all)| (role, all, all.named()));
    let counted = reservations.iter().map(|&(role, all)| (role, all, all.lacking(&all.named())));
    for (role, all, part) in named.chain(counted) {
        all.check_limits()?;
        left -= &left.pick(&part).ok_or_else(|| {
            let mut why =
                format!("role {role} cannot have {all} reserved: the agent has {total:#}");
            if left != *total {
                why += &format!(", of which other reservations leave {left:#}");
            }
            Invalid::new(why)
        })?;
    }
    Ok(())
}

/// Takes the entries that name a role out of resource text such as `cpus:2;cpus(eng):4`.
///
/// Returns the text of the entries without a role, and each role's reservation. The reservations
/// are in addition to those entries.
pub fn split_reservations(text: &str) -> Result<(String, Reservations), Invalid> {
    let mut texts = BTreeMap::<Option<RoleName>, String>::new();
    for entry in entries("resources", "cpus:2;cpus(eng):4", text) {
        let (name, value) = entry?;
        let (name, role) = match name.strip_suffix(')').and_then(|name| name.split_once('(')) {
            Some((name, role)) if role.trim() == "*" => (name, None),
            Some((name, role)) => (name, Some(role.trim().parse()?)),
            None => (name, None),
        };
        *texts.entry(role).or_default() += &format!("{name}:{value};");
    }
    let unreserved = texts.remove(&None).unwrap_or_default();
    let reserved = texts.into_iter().filter_map(|(role, text)| Some((role?, text)));
    let parsed = reserved.map(|(role, text)| Ok((role, text.parse()?)));
    Ok((unreserved, parsed.collect::<Result<_, Invalid>>()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_with_a_role_are_split_off() {
        let text = "cpus(*):2;mem:1024;cpus(a/b):4;mem (a/b):2048";
        let (rest, reserved) = split_reservations(text).unwrap();
        assert_eq!(rest, "cpus:2;mem:1024;");
        assert_eq!(format!("{reserved:?}"), "{a/b: cpus:4;mem:2GiB}");
    }

    #[test]
    fn reservations_must_fit_together() {
        let check = |text| {
            let total = "cpus:4;ports:[80-81]".parse().unwrap();
            check_reservations(&total, &split_reservations(text).unwrap().1)
        };
        assert_eq!(check("cpus(a):2;ports(a):1;cpus(b):2;ports(b):[80]"), Ok(()));
        assert!(check("cpus(a):2;cpus(b):2.001").is_err());
        assert!(check("ports(a):[80];ports(b):[80]").is_err());
    }
}
