//! Conversions for the constraints on a demand, in `scheduler.proto`.

use std::num::NonZeroU32;

use allot_model::{Constraint, Invalid, Rule, limits};

use crate::fields::present;
use crate::v1;
use crate::v1::constraint::{Flag, Rule as Wire, Values};

impl From<Constraint> for v1::Constraint {
    fn from(constraint: Constraint) -> Self {
        let rule = match constraint.rule() {
            Rule::Equals(value) => Some(Wire::Equals(value.clone())),
            Rule::Differs(value) => Some(Wire::Differs(value.clone())),
            Rule::OneOf(set) => Some(Wire::OneOf(Values { values: set.iter().cloned().collect() })),
            Rule::Exists => Some(Wire::Exists(Flag {})),
            Rule::MaxPer(most) => Some(Wire::MaxPer(most.get())),
            Rule::Spread => Some(Wire::Spread(Flag {})),
            // The receiver refuses a constraint without a rule, so none is silently dropped.
            _ => None,
        };
        Self { attribute: constraint.attribute().into(), rule }
    }
}

impl TryFrom<v1::Constraint> for Constraint {
    type Error = Invalid;

    fn try_from(message: v1::Constraint) -> Result<Self, Invalid> {
        let rule = match present("a constraint's rule", message.rule)? {
            Wire::Equals(value) => Rule::Equals(value),
            Wire::Differs(value) => Rule::Differs(value),
            Wire::OneOf(Values { values }) => {
                Invalid::unless_within("values in a set", values.len(), limits::CONSTRAINT_VALUES)?;
                Rule::OneOf(values.into_iter().collect())
            }
            Wire::Exists(_) => Rule::Exists,
            Wire::MaxPer(most) => Rule::MaxPer(NonZeroU32::new(most).ok_or_else(|| {
                Invalid::new("a constraint's max_per is 0, which no agent meets; use at least 1")
            })?),
            Wire::Spread(_) => Rule::Spread,
        };
        Self::new(&message.attribute, rule)
    }
}
