//! The requirements that decide where a submitted task can run, and the demand key derived from
//! them.

use std::fmt::Write;
use std::sync::Arc;

use allot_model::scheduler::Offer;
use allot_model::{
    Constraint, DemandKey, Enforcement, Features, Invalid, Resources, RoleName, Rule, limits,
};

pub(crate) const KEY_PREFIX: &str = DemandKey::SUBMITTED;
/// Leaves room in a key for the prefix and the hash.
const GROUP_BYTES: usize = 200;

/// Submitted tasks with equal requirements are of one kind, and share a demand.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Requirements {
    pub(crate) resources: Resources,
    pub(crate) role: Option<RoleName>,
    pub(crate) priority: i32,
    pub(crate) requires: Enforcement,
    pub(crate) needs: Features,
    pub(crate) volumes: Vec<allot_model::VolumeUse>,
    pub(crate) constraints: Vec<Constraint>,
    pub(crate) group: Option<String>,
    pub(crate) in_executors: bool,
    pub(crate) user: Option<Arc<str>>,
    /// The image's digest, or else its reference.
    pub(crate) image: Option<String>,
    /// Whether it runs on an agent where it has failed rather than wait for another. This is not
    /// part of the key.
    pub(crate) never_waits: bool,
}

impl Requirements {
    /// Keeps the constraints sorted, so that their order does not change the key. Spreads stay in
    /// the order given, because an earlier spread outweighs a later one.
    pub(crate) fn constrain(&mut self, constraint: Constraint) {
        if !self.constraints.contains(&constraint) {
            self.constraints.push(constraint);
            self.constraints.sort_by_key(|it| (*it.rule() != Rule::Spread).then(|| it.clone()));
        }
    }

    pub(crate) fn validate(&self) -> Result<(), Invalid> {
        Invalid::unless_within("constraints", self.constraints.len(), limits::CONSTRAINTS)?;
        match &self.group {
            Some(group) if group.len() > GROUP_BYTES || group.parse::<DemandKey>().is_err() => {
                let why = format!(
                    "use 1 to {GROUP_BYTES} letters, digits, '.', '_', '-' and '@', and start with \
                     a letter or a digit"
                );
                Err(Invalid::value("group", group, why))
            }
            _ => Ok(()),
        }
    }

    /// The resources that one such task takes from the offer, including executor overhead.
    pub(crate) fn taken_from(&self, offer: &Offer) -> Resources {
        let mut taken = self.resources.clone();
        if !self.in_executors {
            taken += &Resources::from(offer.overhead.clone());
        }
        taken
    }

    /// The first constraint that the offer's agent would fail even for a single task.
    pub(crate) fn unmet_on(&self, offer: &Offer) -> Option<&Constraint> {
        self.constraints.iter().find(|constraint| {
            let value = match constraint.attribute() {
                "hostname" => Some(offer.hostname.as_str()),
                name => offer.attributes.get(name),
            };
            !constraint.allows(value, 1)
        })
    }

    /// The master counts live tasks by this key, so it must be the same in every process and every
    /// release. When you add a field, it must not change `text` while it has its default value.
    pub(crate) fn key(&self, first_role: &RoleName) -> DemandKey {
        let role = self.role.as_ref().unwrap_or(first_role);
        let mut text = format!("{role}\n{}\n{}\n", self.priority, self.requires);
        for (name, amount) in self.resources.amounts().iter() {
            let _ = write!(text, "{name}={amount};");
        }
        let _ = write!(text, "\n{}", self.resources.ports());
        for (kind, names) in self.resources.devices() {
            names.iter().for_each(|name| _ = write!(text, "{kind}={name};"));
        }
        self.constraints.iter().for_each(|constraint| _ = write!(text, "\n{constraint}"));
        for volume in &self.volumes {
            let _ = write!(text, "\nvolume {} {}", volume.name, volume.read_only);
        }
        if !self.needs.is_empty() {
            let _ = write!(text, "\nneeds {}", self.needs);
        }
        if self.in_executors {
            text.push_str("\nin executors");
        }
        // A constraint such as `max 1 per hostname` counts tasks of all users together, so they
        // must share a key.
        if let Some(user) = &self.user
            && !self.constraints.iter().any(Constraint::counts_tasks)
        {
            let _ = write!(text, "\nuser {user}");
        }
        // The same goes for the revisions of a service, whose images differ.
        if let Some(image) = &self.image
            && !self.constraints.iter().any(Constraint::counts_tasks)
        {
            let _ = write!(text, "\nimage {image}");
        }
        let group = self.group.as_ref().map(|group| format!("{group}.")).unwrap_or_default();
        let key = format!("{KEY_PREFIX}{group}{:032x}", fnv1a(text.as_bytes()));
        key.parse().expect("a checked group and a number make a valid key")
    }
}

/// FNV-1a, because the standard library's hash may change between releases. With 128 bits, two
/// kinds do not collide by chance.
fn fnv1a(bytes: &[u8]) -> u128 {
    const BASIS: u128 = 0x6c62272e07bb014262b821756295c58d;
    const PRIME: u128 = (1 << 88) + 0x13b;
    bytes.iter().fold(BASIS, |hash, &byte| (hash ^ u128::from(byte)).wrapping_mul(PRIME))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use crate::{RoleName, Task};

    fn key(task: Task) -> String {
        task.common.requirements.key(&RoleName::default()).to_string()
    }

    fn under(constraints: &[&str]) -> Task {
        let constrain = |task: Task, text: &&str| task.constraint(text.parse().unwrap());
        constraints.iter().fold(Task::command(["true"]), constrain)
    }

    /// If a key changed, an upgraded scheduler's tasks would not count against `max 1 per
    /// hostname`.
    #[test]
    fn a_key_is_the_same_in_every_release() {
        let task = under(&["max 1 per hostname", "rack in (a,b)", "spread over rack"])
            .resources("cpus:0.5;mem:1GiB;ports:[80];gpus:{0}".parse().unwrap())
            .require("mem".parse().unwrap());
        for task in [task.clone(), task.user("www")] {
            assert_eq!(key(task.group("web")), "submit.web.544dd35b226a9d077d56e912888d6c22");
        }
    }

    #[test]
    fn a_key_follows_the_kind_and_not_how_it_was_written() {
        let plain = || under(&["a=1", "b=2"]);
        for same in [
            under(&["b = 2", "A:1", "a=1"]),
            plain().role(RoleName::default()),
            plain().env("A", "1").name("other"),
        ] {
            assert_eq!(key(same), key(plain()));
        }
        let kinds = [
            plain(),
            plain().group("web"),
            plain().group("db"),
            plain().priority(1),
            plain().image("redis"),
            plain().user("alice"),
            plain().role("eng".parse().unwrap()),
            plain().require("mem".parse().unwrap()),
            plain().resources("ports:1".parse().unwrap()),
            plain().resources("ports:[80]".parse().unwrap()),
            under(&["spread over a", "spread over b"]),
            under(&["spread over b", "spread over a"]),
        ];
        assert_eq!(kinds.len(), BTreeSet::from(kinds.map(key)).len());
    }
}
