//! What an operator sets on a role: its weight, guarantee and limit.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use crate::{Invalid, Quantities, ResourceName, Resources, limits, units};

/// A role's weight relative to its sibling roles, from 0.001 to 1,000,000. The default is 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
#[display("{}", units::format_thousandths(self.0))]
pub struct Weight(u64);

impl Weight {
    /// The weight of this many thousandths.
    pub fn from_thousandths(thousandths: u64) -> Result<Self, Invalid> {
        if !(1..=1_000_000_000).contains(&thousandths) {
            let text = units::format_thousandths(thousandths);
            return Err(Invalid::value("weight", &text, "it must be from 0.001 to 1000000"));
        }
        Ok(Self(thousandths))
    }

    /// The weight in thousandths.
    pub fn thousandths(self) -> u64 {
        self.0
    }
}

impl Default for Weight {
    fn default() -> Self {
        Self(1000)
    }
}

impl FromStr for Weight {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let refuse = |why| Invalid::value("weight", text, format!("{why}; use 0.001 to 1000000"));
        Self::from_thousandths(units::parse_thousandths(text).map_err(refuse)?)
    }
}

/// The most that a role may hold of some resources. Written like `cpus:8;gpus:0`, or `none`.
///
/// A resource that is not named has no limit, and zero forbids it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Limit(BTreeMap<ResourceName, u64>);

impl Limit {
    /// A limit on each of these resources, in its unit.
    pub fn new(amounts: impl IntoIterator<Item = (ResourceName, u64)>) -> Result<Self, Invalid> {
        let amounts: BTreeMap<_, _> = amounts.into_iter().collect();
        Invalid::unless_within("limited resources", amounts.len(), limits::CUSTOM_RESOURCES)?;
        Resources::from(Quantities::from_iter(amounts.clone())).check_limits()?;
        Ok(Self(amounts))
    }

    /// Each limited resource and its limit.
    pub fn iter(&self) -> impl Iterator<Item = (&ResourceName, u64)> {
        self.0.iter().map(|(name, &amount)| (name, amount))
    }

    /// Whether nothing is limited.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The first resource of which `amounts` has more than is allowed, and its limit.
    #[doc(hidden)]
    pub fn exceeded_by(&self, amounts: &Quantities) -> Option<(&ResourceName, u64)> {
        self.iter().find(|&(name, most)| amounts.get(name) > most)
    }
}

impl FromStr for Limit {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if text.trim().eq_ignore_ascii_case("none") {
            return Ok(Self::default());
        }
        let (resources, names) = Resources::parse_with_names(text)?;
        if !resources.named().is_empty() {
            return Err(Invalid::value("limit", text, "count ports and devices; do not name them"));
        }
        Self::new(names.into_iter().map(|name| (name.clone(), resources.amounts().get(&name))))
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries =
            self.iter().map(|(name, most)| format!("{name}:{}", name.format_amount(most)));
        let text = entries.collect::<Vec<_>>().join(";");
        f.pad(if text.is_empty() { "none" } else { &text })
    }
}

/// Everything that is set on one role. Each covers the role's sub-roles too.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RoleSettings {
    /// Its weight relative to its sibling roles.
    pub weight: Weight,
    /// What it can always get. The unused part is lent only to tasks that can be revoked.
    pub guarantee: Quantities,
    /// The most that it may hold.
    pub limit: Limit,
    /// Whether its work may be revoked.
    pub revocable: bool,
}

impl Default for RoleSettings {
    fn default() -> Self {
        Self {
            weight: Weight::default(),
            guarantee: Quantities::default(),
            limit: Limit::default(),
            revocable: true,
        }
    }
}

/// A change to a role's settings. What is `None` stays as it is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RoleUpdate {
    /// A new weight.
    pub weight: Option<Weight>,
    /// Replaces the whole guarantee.
    pub guarantee: Option<Quantities>,
    /// Replaces the whole limit.
    pub limit: Option<Limit>,
    /// Whether its work may be revoked.
    pub revocable: Option<bool>,
    /// Accept guarantees beyond the cluster's capacity, and a limit below what the role holds.
    /// Nothing is killed for either.
    pub force: bool,
}

impl RoleUpdate {
    /// The settings that result from `old`.
    #[doc(hidden)]
    pub fn applied_to(&self, old: &RoleSettings) -> RoleSettings {
        RoleSettings {
            weight: self.weight.unwrap_or(old.weight),
            guarantee: self.guarantee.as_ref().unwrap_or(&old.guarantee).clone(),
            limit: self.limit.as_ref().unwrap_or(&old.limit).clone(),
            revocable: self.revocable.unwrap_or(old.revocable),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn absurd_weights_are_refused() {
        assert_eq!("2.5".parse::<Weight>().unwrap().thousandths(), 2500);
        for text in ["0", "-1", "NaN", "inf", "0.0001", "1000001", "1e99", ""] {
            let error = text.parse::<Weight>().unwrap_err().to_string();
            assert!(error.contains("0.001 to 1000000"), "{text:?}: {error}");
        }
    }

    #[test]
    fn a_limit_of_zero_is_not_the_absence_of_one() {
        let limit: Limit = "gpus:0;cpus:2".parse().unwrap();
        assert_eq!(limit.to_string(), "cpus:2;gpus:0");
        assert!(limit.exceeded_by(&"cpus:2;mem:1TiB".parse().unwrap()).is_none());
        assert!(limit.exceeded_by(&"gpus:1".parse().unwrap()).is_some());
    }
}
