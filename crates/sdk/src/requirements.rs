//! What the allocator knows of a task, and the demand key that stands for it.

use std::fmt::Write;
use std::sync::Arc;

use allot_model::scheduler::Offer;
use allot_model::{Constraint, DemandKey, Enforcement, Invalid, Resources, RoleName, Rule, limits};

pub(crate) const KEY_PREFIX: &str = "submit.";
/// Leaves room in a key for the prefix and the hash.
const GROUP_BYTES: usize = 200;

/// Submitted tasks that agree in this are of one kind, and share a demand.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Requirements {
    pub(crate) resources: Resources,
    pub(crate) role: Option<RoleName>,
    pub(crate) priority: i32,
    pub(crate) requires: Enforcement,
    pub(crate) constraints: Vec<Constraint>,
    pub(crate) group: Option<String>,
    pub(crate) in_executors: bool,
    pub(crate) user: Option<Arc<str>>,
    /// Whether it would rather run where it has failed than wait. No part of the key.
    pub(crate) never_waits: bool,
}

impl Requirements {
    /// Keeps one order however they were given, but for spreads, where the first weighs the most.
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

    /// What one such task takes from the offer, with its overhead.
    pub(crate) fn taken_from(&self, offer: &Offer) -> Resources {
        let mut taken = self.resources.clone();
        if !self.in_executors {
            taken += &Resources::from(offer.overhead.clone());
        }
        taken
    }

    /// The first constraint that the offer's agent fails, wherever the other tasks are.
    pub(crate) fn unmet_on(&self, offer: &Offer) -> Option<&Constraint> {
        self.constraints.iter().find(|constraint| {
            let value = match constraint.attribute() {
                "hostname" => Some(offer.hostname.as_str()),
                name => offer.attributes.get(name),
            };
            !constraint.allows(value, 1)
        })
    }

    /// The master counts live tasks by this key, so it must be the same in every run and every
    /// release. A field that is added later must leave the text as it is while it has its default.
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
        if self.in_executors {
            text.push_str("\nin executors");
        }
        // Tasks that a constraint counts are counted together, whatever their users.
        if let Some(user) = &self.user
            && !self.constraints.iter().any(Constraint::counts_tasks)
        {
            let _ = write!(text, "\nuser {user}");
        }
        let group = self.group.as_ref().map(|group| format!("{group}.")).unwrap_or_default();
        let key = format!("{KEY_PREFIX}{group}{:032x}", fnv1a(text.as_bytes()));
        key.parse().expect("a checked group and a number make a valid key")
    }
}

/// The standard library's hash may change between releases. At 128 bits, kinds do not collide by
/// chance.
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

    /// A change here lets an upgraded scheduler put a second task beside each of its first.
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
