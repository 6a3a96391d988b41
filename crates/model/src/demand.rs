//! Demand: a framework's request for offers.

use crate::records::OWN_FRAMEWORKS;
use crate::{
    AgentId, Constraint, DemandKey, Enforcement, Features, FrameworkName, Invalid, Resources,
    RoleName, VolumeUse, limits,
};

/// A number of tasks, all with the same resources, that a framework still wants to launch. The
/// master makes offers to meet it.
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
    /// Only agents that have these features are offered. Set those that the tasks use.
    pub needs: Features,
    /// The volumes that each task mounts. Only their agent is offered, and only while no other task
    /// writes one that is not shared. An offer includes the disk for those that are not placed yet.
    pub volumes: Vec<VolumeUse>,
    /// Only agents that meet all of these are offered.
    pub constraints: Vec<Constraint>,
    /// Whether the tasks will run inside the framework's executors. Only agents that run one of
    /// those executors are then offered, and the offers include no overhead.
    pub in_executors: bool,
    /// Only agents that run tasks as this user are offered. `None` stands for the token's first
    /// task user, or else for each agent's default.
    pub user: Option<String>,
    /// The digest of the tasks' image, or else its reference. Agents that have it are preferred.
    pub image: Option<String>,
    /// Up to 16 agents on which the tasks have failed, most recent first. They are offered only if
    /// no other agent has enough free.
    pub avoid: Vec<AgentId>,
    /// Whether to also avoid the agents, devices and ports on which the master sees tasks under
    /// this key keep failing.
    pub avoid_failing: bool,
    /// Whether to wait for another agent when only avoided ones have enough free. The wait is 20
    /// seconds for an agent in `avoid`. For one found by `avoid_failing`, it lasts as long as tasks
    /// under this key succeed on other agents.
    pub wait_for_other_agents: bool,
}

impl Demand {
    /// A demand for `count` tasks of `shape`, in the framework's first role.
    pub fn new(key: DemandKey, shape: Resources, count: u64) -> Self {
        Self {
            key,
            role: None,
            shape,
            count,
            priority: 0,
            requires: Enforcement::default(),
            needs: Features::default(),
            volumes: Vec::new(),
            constraints: Vec::new(),
            in_executors: false,
            user: None,
            image: None,
            avoid: Vec::new(),
            avoid_failing: false,
            wait_for_other_agents: false,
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
        Invalid::unless_within("agents to avoid", self.avoid.len(), limits::AVOIDED_AGENTS)?;
        Invalid::unless_within("volumes", self.volumes.len(), limits::MOUNTS)?;
        let user = self.user.as_deref().unwrap_or_default();
        Invalid::unless_within("bytes in a user's name", user.len(), limits::NAME_BYTES)?;
        let image = self.image.as_ref().map_or(0, String::len);
        Invalid::unless_within("bytes in an image's name", image, limits::IMAGE_REFERENCE_BYTES)?;
        // A withdrawal needs only its key.
        if self.count == 0 { Ok(()) } else { self.shape.check_request() }
    }
}

impl DemandKey {
    /// The SDK's key for submitted tasks is this, their group and a dot if they have one, and a hash.
    #[doc(hidden)]
    pub const SUBMITTED: &'static str = "submit.";

    /// The job that the demand is for, if `framework` is one of the master's own. Those put each
    /// job's tasks in a group of its name. No other framework can pass its demand off as a job's.
    #[doc(hidden)]
    pub fn job(&self, framework: &FrameworkName) -> Option<&str> {
        let (group, _hash) = self.as_str().strip_prefix(Self::SUBMITTED)?.rsplit_once('.')?;
        // A step's group is `JOB.STEP`.
        group.split('.').next().filter(|_| framework.as_str().starts_with(OWN_FRAMEWORKS))
    }
}
