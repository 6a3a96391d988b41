//! What would start a waiting task, as values that a test can carry out, and the words for them.

use std::fmt::{self, Display};

use allot_model::display::counted;
use allot_model::{
    Constraint, Enforcement, Features, Hostname, Quantities, ResourceName, Resources, RoleName,
};

/// Once all of these steps are taken, a task starts, unless another demand is ahead of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Remedy(pub Vec<Step>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// The resources that are not named stay as they are, here and in `AskForAtLeast`.
    AskForAtMost(Quantities),
    AskForAtLeast(Quantities),
    /// Ask for as many ports and devices, without naming them.
    AskByCount,
    DropConstraint(Constraint),
    DropRequirement(Enforcement),
    RunAs(String),
    RunInRole(RoleName),
    Activate(Hostname),
    Reconnect(Hostname),
    Repair(Hostname),
    Upgrade(Hostname),
    PermitUser {
        host: Hostname,
        user: String,
    },
    LowerOverhead {
        host: Hostname,
        to: Quantities,
        /// The resources of which `to` has none left.
        dropped: Vec<ResourceName>,
    },
    Unreserve {
        host: Hostname,
        role: RoleName,
        dynamic: bool,
    },
    RaiseLimit {
        role: RoleName,
        resource: ResourceName,
        to: u64,
    },
    LowerGuarantee {
        role: RoleName,
        resource: ResourceName,
        to: u64,
    },
    AddAgent(Box<NewAgent>),
    WaitForTasks,
    WaitForOwnTask,
    /// Words alone, where the master cannot work out the effect, such as that of removing a volume.
    Advice(String),
}

/// An agent on which the task would start.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NewAgent {
    pub resources: Resources,
    pub meets: Vec<Constraint>,
    pub permits: Option<String>,
    pub supports: Features,
    pub enforces: Enforcement,
}

impl Remedy {
    pub(crate) fn advice(text: impl Into<String>) -> Vec<Self> {
        vec![Self(vec![Step::Advice(text.into())])]
    }

    /// The remedies as one phrase, in which any one of them will do.
    pub(super) fn any_of(remedies: &[Self]) -> String {
        let texts: Vec<_> = remedies.iter().map(ToString::to_string).collect();
        texts.join(", or ")
    }
}

fn all_of(parts: impl Iterator<Item = impl Display>) -> String {
    parts.map(|part| part.to_string()).collect::<Vec<_>>().join(" and ")
}

/// `3.95 cpus`, or `2GiB of mem`. It is exact, since the reader will type it.
fn amount((name, amount): (&ResourceName, u64)) -> String {
    let number = name.format_amount(amount);
    match name.as_str() {
        "mem" | "disk" => format!("{number} of {name}"),
        plural @ ("cpus" | "gpus" | "ports") => counted(number, plural.trim_end_matches('s')),
        _ => format!("{number} {name}"),
    }
}

impl Display for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&all_of(self.0.iter()))
    }
}

impl Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AskForAtMost(most) => {
                write!(f, "ask for at most {}", all_of(most.iter().map(amount)))
            }
            Self::AskForAtLeast(least) => {
                write!(f, "ask for at least {}", all_of(least.iter().map(amount)))
            }
            Self::AskByCount => f.write_str("ask for ports and devices by count"),
            Self::DropConstraint(constraint) => write!(f, "drop the constraint '{constraint}'"),
            Self::DropRequirement(limits) => write!(f, "do not require limits on {limits}"),
            Self::RunAs(user) => write!(f, "run as user {user:?}"),
            Self::RunInRole(role) => write!(f, "run in role {role}"),
            Self::Activate(host) => write!(f, "activate {host}"),
            Self::Reconnect(host) => write!(f, "get the agent on {host} to connect again"),
            Self::Repair(host) => write!(f, "repair {host}"),
            Self::Upgrade(host) => write!(f, "upgrade Allot on {host}"),
            Self::PermitUser { host, user } => {
                write!(
                    f,
                    "give {host} an account {user:?} that is in the --task-users of an agent run by root"
                )
            }
            Self::LowerOverhead { host, to, dropped } if !to.is_empty() && !dropped.is_empty() => {
                let dropped = all_of(dropped.iter());
                write!(
                    f,
                    "take the {dropped} out of the --executor-overhead of {host} (leaving {to})"
                )
            }
            Self::LowerOverhead { host, to, .. } => {
                let to = if to.is_empty() { "0".into() } else { to.to_string() };
                write!(f, "lower the --executor-overhead of {host} to {to}")
            }
            Self::Unreserve { host, role, dynamic: true } => {
                write!(f, "unreserve what {role} has on {host}")
            }
            Self::Unreserve { host, role, dynamic: false } => {
                write!(f, "end the reservation for {role} in the --resources of {host}")
            }
            Self::RaiseLimit { role, resource, to } => {
                write!(f, "raise the limit of {role} to {}", amount((resource, *to)))
            }
            Self::LowerGuarantee { role, resource, to } => {
                write!(f, "lower the guarantee of {role} to {}", amount((resource, *to)))
            }
            Self::AddAgent(agent) => write!(f, "add {agent}"),
            Self::WaitForTasks => f.write_str("wait for tasks to end"),
            Self::WaitForOwnTask => f.write_str("wait for one of its own tasks to end"),
            Self::Advice(text) => f.write_str(text),
        }
    }
}

impl Display for NewAgent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { resources, meets, permits, supports, enforces } = self;
        let traits = [
            (!meets.is_empty()).then(|| "meets its constraints".to_string()),
            permits.as_ref().map(|user| format!("permits user {user:?}")),
            (!supports.is_empty()).then(|| format!("supports {supports}")),
            (!enforces.is_empty()).then(|| format!("enforces limits on {enforces}")),
        ];
        let traits = all_of(traits.iter().flatten());
        let that = if traits.is_empty() { "" } else { " that " };
        write!(f, "an agent with {resources}{that}{traits}")
    }
}
