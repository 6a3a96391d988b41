//! `offer_constraints`: limits the agents from which a role gets offers.

use allot_model::agent::AgentInfo;
use allot_model::{Invalid, limits};
use regex_lite::{Regex, RegexBuilder};

use crate::translate::unsupported;
use crate::wire::scheduler::{AttributeConstraint, Pseudoattribute, RoleConstraints, Selector};

const COMPILED_PATTERN_BYTES: usize = 16 * 1024;

/// Groups of constraints. An agent must meet every constraint of at least one group, if there are
/// any.
pub struct Constraints(Vec<Vec<Constraint>>);

struct Constraint {
    attribute: String,
    test: Test,
    is_negated: bool,
}

enum Test {
    Exists,
    Equals(String),
    Matches(Regex),
}

impl Constraints {
    pub fn read(RoleConstraints { groups }: RoleConstraints) -> Result<Self, Invalid> {
        let count = groups.iter().map(|it| it.attribute_constraints.len().max(1)).sum();
        Invalid::unless_within("offer constraints of a role", count, limits::CONSTRAINT_VALUES)?;
        let groups =
            groups.into_iter().map(|it| it.attribute_constraints.into_iter().map(read).collect());
        groups.collect::<Result<_, _>>().map(Self)
    }

    pub fn allow(&self, agent: &AgentInfo) -> bool {
        let holds = |it: &Constraint| {
            let passes = agent.attribute(&it.attribute).is_some_and(|value| match &it.test {
                Test::Exists => true,
                Test::Equals(wanted) => value == wanted,
                Test::Matches(pattern) => pattern.is_match(value),
            });
            passes != it.is_negated
        };
        self.0.is_empty() || self.0.iter().any(|group| group.iter().all(holds))
    }
}

fn read(
    AttributeConstraint { selector, predicate }: AttributeConstraint,
) -> Result<Constraint, Invalid> {
    let attribute = match selector {
        Selector { attribute_name: Some(name), .. } => name.to_ascii_lowercase(),
        Selector { pseudoattribute_type: Some(Pseudoattribute::Hostname), .. } => "hostname".into(),
        Selector { pseudoattribute_type: Some(_), .. } => {
            return Err(unsupported("regions or zones; use an attribute"));
        }
        _ => return Err(Invalid::new("an offer constraint has no selector")),
    };
    let is_negated = predicate.not_exists.is_some()
        || predicate.text_not_equals.is_some()
        || predicate.text_not_matches.is_some();
    let exists = predicate.exists.or(predicate.not_exists);
    let equals = predicate.text_equals.or(predicate.text_not_equals);
    let matches = predicate.text_matches.or(predicate.text_not_matches);
    let test = match (exists, equals, matches) {
        (Some(_), None, None) => Test::Exists,
        (None, Some(text), None) => Test::Equals(text.value),
        (None, None, Some(it)) => {
            let built = RegexBuilder::new(&format!("^(?:{})$", it.regex))
                .size_limit(COMPILED_PATTERN_BYTES)
                .build();
            Test::Matches(built.map_err(|why| Invalid::value("regex", &it.regex, why))?)
        }
        _ => return Err(Invalid::new("an offer constraint needs exactly one predicate")),
    };
    Ok(Constraint { attribute, test, is_negated })
}
