//! What a framework says that it still wants to launch.

use crate::{Constraint, DemandKey, Enforcement, Invalid, Resources, RoleName, limits};

/// A number of tasks of one shape, still to be launched. No demand, no offers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Demand {
    /// Declaring a demand replaces the one with the same key.
    pub key: DemandKey,
    /// One of the framework's roles. `None` stands for its first.
    pub role: Option<RoleName>,
    /// What each task needs.
    pub shape: Resources,
    /// How many are still to be launched. Each launch under this key lowers it by one, and at zero
    /// the demand is gone.
    pub count: u64,
    /// Among a framework's demands in one role, a higher priority is served first.
    pub priority: i32,
    /// Only agents that enforce these limits are offered.
    pub requires: Enforcement,
    /// Only agents that meet all of these are offered.
    pub constraints: Vec<Constraint>,
    /// Whether the tasks are for the framework's executors. Only agents that run one are then
    /// offered, and with no room for overhead.
    pub in_executors: bool,
}

impl Demand {
    /// A demand for `count` tasks of `shape`, in the framework's first role.
    pub fn new(key: DemandKey, shape: Resources, count: u64) -> Self {
        let (requires, constraints) = Default::default();
        Self {
            key,
            role: None,
            shape,
            count,
            priority: 0,
            requires,
            constraints,
            in_executors: false,
        }
    }

    /// Checks the limits on a demand.
    pub fn validate(&self) -> Result<(), Invalid> {
        if self.count > limits::DEMAND_COUNT {
            return Err(Invalid::new(format!(
                "demand {} asks for {} tasks, and the limit is {}",
                self.key,
                self.count,
                limits::DEMAND_COUNT
            )));
        }
        Invalid::unless_within("constraints", self.constraints.len(), limits::CONSTRAINTS)?;
        // A withdrawal needs only its key.
        if self.count == 0 { Ok(()) } else { self.shape.check_request() }
    }
}
