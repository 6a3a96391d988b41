//! Conditions on where a demand's tasks may go.

use std::collections::BTreeSet;
use std::fmt;
use std::num::NonZeroU32;
use std::str::FromStr;

use crate::attributes::{attribute_name, attribute_value};
use crate::{Invalid, limits};

/// A condition on one attribute of an agent. Every agent has the attribute `hostname`.
///
/// | Written | Meaning |
/// |---|---|
/// | `rack = r1` | the attribute has this value |
/// | `rack != r1` | it has another value, or is absent |
/// | `rack in (r1, r2)` | it has one of these values |
/// | `rack exists` | it has any value |
/// | `max 2 per rack` | at most this many of the demand's tasks share a value |
/// | `spread over rack` | the value with the fewest of the demand's tasks is preferred |
///
/// The last two count the framework's live tasks that were launched under the demand's key. Agents
/// that lack the attribute count as one value.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Constraint {
    attribute: String,
    rule: Rule,
}

/// What a [`Constraint`] asks of its attribute.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Rule {
    /// It has this value.
    Equals(String),
    /// It has another value, or is absent.
    Differs(String),
    /// It has one of these values.
    OneOf(BTreeSet<String>),
    /// It has any value.
    Exists,
    /// At most this many tasks share a value.
    MaxPer(NonZeroU32),
    /// The value with the fewest tasks is preferred.
    Spread,
}

impl Constraint {
    /// Checks the attribute's name and the rule's values.
    pub fn new(attribute: &str, rule: Rule) -> Result<Self, Invalid> {
        match &rule {
            Rule::Equals(value) | Rule::Differs(value) => drop(attribute_value(value)?),
            Rule::OneOf(values) if values.is_empty() => {
                return Err(Invalid::new("a constraint with 'in' needs at least one value"));
            }
            Rule::OneOf(values) => {
                Invalid::unless_within("values in a set", values.len(), limits::CONSTRAINT_VALUES)?;
                values.iter().try_for_each(|value| attribute_value(value).map(drop))?;
            }
            Rule::Exists | Rule::MaxPer(_) | Rule::Spread => {}
        }
        Ok(Self { attribute: attribute_name(attribute)?, rule })
    }

    /// The attribute's name, in lower case.
    pub fn attribute(&self) -> &str {
        &self.attribute
    }

    /// What is asked of it.
    pub fn rule(&self) -> &Rule {
        &self.rule
    }

    /// Whether the rule depends on where the demand's other tasks are.
    #[doc(hidden)]
    pub fn counts_tasks(&self) -> bool {
        matches!(self.rule, Rule::MaxPer(_) | Rule::Spread)
    }

    /// Whether the constraint is met if a total of `tasks` of the demand's tasks run on agents
    /// where the attribute has `value`.
    #[doc(hidden)]
    pub fn allows(&self, value: Option<&str>, tasks: u64) -> bool {
        match &self.rule {
            Rule::Equals(wanted) => value == Some(wanted),
            Rule::Differs(unwanted) => value != Some(unwanted),
            Rule::OneOf(wanted) => value.is_some_and(|value| wanted.contains(value)),
            Rule::Exists => value.is_some(),
            Rule::MaxPer(most) => tasks <= most.get().into(),
            Rule::Spread => true,
        }
    }
}

fn unquoted(value: &str) -> String {
    let value = value.trim();
    let inner = ['"', '\''].iter().find_map(|&q| value.strip_prefix(q)?.strip_suffix(q));
    inner.unwrap_or(value).to_string()
}

fn split(text: &str) -> Option<(&str, Rule)> {
    let lower = text.to_ascii_lowercase();
    let words: Vec<_> = lower.split_whitespace().collect();
    let last = text.split_whitespace().next_back()?;
    let (name, rest) = text.split_at(text.find([' ', '\t', '=', '!', ':']).unwrap_or(text.len()));
    let rest = rest.trim_start();
    if let Some(value) = rest.strip_prefix("!=") {
        return Some((name, Rule::Differs(unquoted(value))));
    }
    if let Some(value) = ["==", "=", ":"].iter().find_map(|sign| rest.strip_prefix(sign)) {
        // `=~` and `=>` would otherwise pass as values that no agent has.
        let is_operator = value.starts_with(['=', '~', '<', '>', '!']);
        return (!is_operator).then(|| (name, Rule::Equals(unquoted(value))));
    }
    match words[..] {
        ["max", most, "per", _] => Some((last, Rule::MaxPer(most.parse().ok()?))),
        [_, "exists"] => Some((name, Rule::Exists)),
        ["spread", "over", _] | ["spread", _] => Some((last, Rule::Spread)),
        [_, word, ..]
            if word == "in" || ["in(", "in[", "in{"].iter().any(|w| word.starts_with(w)) =>
        {
            let list = rest[2..].trim();
            let mut brackets = [('(', ')'), ('[', ']'), ('{', '}')].into_iter();
            let inner =
                brackets.find_map(|(open, close)| list.strip_prefix(open)?.strip_suffix(close));
            let list = inner
                .or(Some(list).filter(|list| !list.contains(['(', ')', '[', ']', '{', '}'])))?;
            let values = list.split(',').map(unquoted).filter(|value| !value.is_empty());
            Some((name, Rule::OneOf(values.collect())))
        }
        _ => None,
    }
}

impl FromStr for Constraint {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let forms = "write 'rack=r1', 'rack!=r1', 'rack in (r1,r2)', 'rack exists', 'max 1 per \
                     rack' or 'spread over rack'";
        let (attribute, rule) =
            split(text.trim()).ok_or_else(|| Invalid::value("constraint", text, forms))?;
        Self::new(attribute, rule).map_err(|why| Invalid::value("constraint", text, why))
    }
}

impl fmt::Display for Constraint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = &self.attribute;
        match &self.rule {
            Rule::Equals(value) => write!(f, "{name}={value}"),
            Rule::Differs(value) => write!(f, "{name}!={value}"),
            Rule::OneOf(values) => {
                write!(f, "{name} in ({})", Vec::from_iter(values.iter().cloned()).join(","))
            }
            Rule::Exists => write!(f, "{name} exists"),
            Rule::MaxPer(most) => write!(f, "max {most} per {name}"),
            Rule::Spread => write!(f, "spread over {name}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_reads_as_people_type_it() {
        for (clean, spellings) in [
            ("rack=R1", &["Rack == R1", "rack:R1", " rack = 'R1' "][..]),
            ("rack!=r1", &["rack != \"r1\""]),
            ("rack in (a,b)", &["rack IN [b, a]", "rack in a,b", "rack in{a,b,}"]),
            ("gpu exists", &["GPU Exists"]),
            ("max 2 per hostname", &["MAX 2 per Hostname"]),
            ("spread over rack", &["spread rack"]),
            ("max=3", &["max = 3"]),
        ] {
            for text in spellings.iter().chain([&clean]) {
                assert_eq!(text.parse::<Constraint>().unwrap().to_string(), clean, "{text:?}");
            }
        }
    }

    #[test]
    fn malformed_constraints_are_refused() {
        for text in [
            "",
            "rack",
            "=r1",
            "rack=",
            "rack=a,b",
            "rack=~r.*",
            "rack>3",
            "rack>=3",
            "rack in ()",
            "rack in (a",
            "max 0 per rack",
            "max -1 per rack",
            "max 1 per",
            "ra/ck=1",
        ] {
            let error = text.parse::<Constraint>().unwrap_err().to_string();
            assert!(error.starts_with("invalid constraint"), "{text:?}: {error}");
        }
    }
}
