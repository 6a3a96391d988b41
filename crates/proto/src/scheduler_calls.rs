//! Conversions for what a framework sends, in `scheduler.proto`.

use std::collections::BTreeSet;

use allot_model::scheduler::{
    Accept, Call, DEFAULT_FAILOVER_TIMEOUT, FrameworkInfo, Launch, NoteSwap, Subscribe,
    SubscribeMode, TaskRef,
};
use allot_model::{Demand, Invalid, RoleName, limits};

use crate::fields::{
    millis, note, optional, present, read_all, required, text_or_empty, timeout, write_all,
};
use crate::resources::counted;
use crate::v1;
use crate::v1::scheduler_call::Call as Wire;

impl From<Call> for v1::SchedulerCall {
    fn from(call: Call) -> Self {
        let call = match call {
            Call::Subscribe(subscribe) => Wire::Subscribe(subscribe.into()),
            Call::Declare(demand) => Wire::Declare(demand.into()),
            Call::Revive { roles, minimum } => Wire::Revive(v1::Revive {
                roles: write_roles(&roles),
                minimum: minimum.map(Into::into),
            }),
            Call::Suppress { roles } => Wire::Suppress(v1::Suppress { roles: write_roles(&roles) }),
            Call::Accept(Accept { offer, launches }) => Wire::Accept(v1::Accept {
                offer_id: offer.to_string(),
                launches: write_all(launches),
            }),
            Call::Decline { offer, refuse } => Wire::Decline(v1::Decline {
                offer_id: offer.to_string(),
                refuse_millis: millis(refuse),
            }),
            Call::Kill(task) => Wire::Kill(task.into()),
            Call::Acknowledge { task, sequence } => {
                Wire::Acknowledge(v1::Acknowledge { task_id: task.to_string(), sequence })
            }
            Call::Reconcile(tasks) => Wire::Reconcile(v1::Reconcile { tasks: write_all(tasks) }),
            Call::Message(message) => Wire::Message(message.into()),
            Call::Swap { number, swaps } => {
                let part = |it: NoteSwap| v1::swap::Part {
                    key: it.key.to_string(),
                    expected: it.expected.to_vec(),
                    value: it.value.to_vec(),
                };
                Wire::Swap(v1::Swap { number, parts: swaps.into_iter().map(part).collect() })
            }
            Call::Note { key, value } => {
                Wire::Note(v1::Note { key: key.to_string(), value: value.to_vec() })
            }
            Call::Substitute { revocation, tasks } => Wire::Substitute(v1::Substitute {
                revocation_id: revocation.to_string(),
                task_ids: tasks.iter().map(ToString::to_string).collect(),
            }),
            Call::Teardown => Wire::Teardown(v1::Teardown {}),
        };
        Self { call: Some(call) }
    }
}

impl TryFrom<v1::SchedulerCall> for Call {
    type Error = Invalid;

    fn try_from(message: v1::SchedulerCall) -> Result<Self, Invalid> {
        Ok(match present("the call", message.call)? {
            Wire::Subscribe(subscribe) => Self::Subscribe(subscribe.try_into()?),
            Wire::Declare(demand) => Self::Declare(demand.try_into()?),
            Wire::Revive(v1::Revive { roles, minimum }) => Self::Revive {
                roles: read_roles(&roles)?,
                minimum: minimum.map(|it| counted("an open offer's minimum", it)).transpose()?,
            },
            Wire::Suppress(v1::Suppress { roles }) => Self::Suppress { roles: read_roles(&roles)? },
            Wire::Accept(v1::Accept { offer_id, launches }) => {
                let what = "launches in one accept";
                Invalid::unless_within(what, launches.len(), limits::TASKS_PER_CALL)?;
                Self::Accept(Accept { offer: offer_id.parse()?, launches: read_all(launches)? })
            }
            Wire::Decline(decline) => Self::Decline {
                offer: decline.offer_id.parse()?,
                refuse: timeout("the time to refuse an offer", decline.refuse_millis)?,
            },
            Wire::Kill(task) => Self::Kill(task.try_into()?),
            Wire::Acknowledge(v1::Acknowledge { task_id, sequence }) => {
                Self::Acknowledge { task: task_id.parse()?, sequence }
            }
            Wire::Reconcile(v1::Reconcile { tasks }) => {
                let what = "tasks in one reconcile request";
                Invalid::unless_within(what, tasks.len(), limits::TASKS_PER_CALL)?;
                Self::Reconcile(read_all(tasks)?)
            }
            Wire::Message(message) => Self::Message(message.try_into()?),
            Wire::Swap(v1::Swap { number, parts }) => {
                Invalid::unless_within("notes in a swap", parts.len(), limits::NOTES)?;
                let read = |it: v1::swap::Part| {
                    Ok(NoteSwap::new(it.key.parse()?, note(it.expected)?, note(it.value)?))
                };
                Self::Swap {
                    number,
                    swaps: parts.into_iter().map(read).collect::<Result<_, Invalid>>()?,
                }
            }
            Wire::Note(v1::Note { key, value }) => {
                Self::Note { key: key.parse()?, value: note(value)? }
            }
            Wire::Substitute(v1::Substitute { revocation_id, task_ids }) => {
                let what = "tasks in one substitution";
                Invalid::unless_within(what, task_ids.len(), limits::TASKS_PER_CALL)?;
                let tasks = task_ids.iter().map(|id| id.parse()).collect::<Result<_, _>>()?;
                Self::Substitute { revocation: revocation_id.parse()?, tasks }
            }
            Wire::Teardown(_) => Self::Teardown,
        })
    }
}

fn write_roles(roles: &[RoleName]) -> Vec<String> {
    roles.iter().map(ToString::to_string).collect()
}

fn read_roles(roles: &[String]) -> Result<Vec<RoleName>, Invalid> {
    Invalid::unless_within("roles", roles.len(), limits::ROLES_PER_FRAMEWORK)?;
    roles.iter().map(|role| role.parse()).collect()
}

impl From<FrameworkInfo> for v1::FrameworkInfo {
    fn from(info: FrameworkInfo) -> Self {
        Self {
            name: info.name.to_string(),
            roles: write_roles(&info.roles),
            failover_timeout_millis: Some(millis(info.failover_timeout)),
        }
    }
}

impl TryFrom<v1::FrameworkInfo> for FrameworkInfo {
    type Error = Invalid;

    fn try_from(message: v1::FrameworkInfo) -> Result<Self, Invalid> {
        let mut roles = read_roles(&message.roles)?;
        let mut seen = BTreeSet::new();
        if let Some(role) = roles.iter().find(|&role| !seen.insert(role)) {
            return Err(Invalid::new(format!("the role {role} is given twice")));
        }
        if roles.is_empty() {
            roles.push(RoleName::default());
        }
        let failover_timeout = match message.failover_timeout_millis {
            Some(millis) => timeout("the failover timeout", millis)?,
            None => DEFAULT_FAILOVER_TIMEOUT,
        };
        Ok(Self { name: message.name.parse()?, roles, failover_timeout, gateway: None })
    }
}

impl From<Subscribe> for v1::Subscribe {
    fn from(subscribe: Subscribe) -> Self {
        let claim = match subscribe.claim {
            SubscribeMode::TakeOver => None,
            SubscribeMode::Exclusive => Some(v1::subscribe::Claim::Exclusive(true)),
            SubscribeMode::Successor(key) => Some(v1::subscribe::Claim::Successor(key.to_string())),
            SubscribeMode::Resume(id) => Some(v1::subscribe::Claim::Resume(id.to_string())),
        };
        let instance_id = subscribe.instance.to_string();
        Self { info: Some(subscribe.info.into()), instance_id, claim }
    }
}

impl TryFrom<v1::Subscribe> for Subscribe {
    type Error = Invalid;

    fn try_from(message: v1::Subscribe) -> Result<Self, Invalid> {
        let claim = match message.claim {
            None | Some(v1::subscribe::Claim::Exclusive(false)) => SubscribeMode::TakeOver,
            Some(v1::subscribe::Claim::Exclusive(true)) => SubscribeMode::Exclusive,
            Some(v1::subscribe::Claim::Successor(key)) => SubscribeMode::Successor(key.parse()?),
            Some(v1::subscribe::Claim::Resume(id)) => SubscribeMode::Resume(id.parse()?),
        };
        let info = required("the framework's info", message.info)?;
        Ok(Self { info, instance: message.instance_id.parse()?, claim })
    }
}

impl From<Demand> for v1::Demand {
    fn from(demand: Demand) -> Self {
        Self {
            key: demand.key.to_string(),
            role: text_or_empty(demand.role),
            shape: Some(demand.shape.into()),
            count: demand.count,
            priority: demand.priority,
            requires: Some(demand.requires.into()),
            needs: crate::write_features(demand.needs),
            volumes: write_all(demand.volumes),
            constraints: write_all(demand.constraints),
            in_executors: demand.in_executors,
            image: demand.image.unwrap_or_default(),
            user: demand.user.unwrap_or_default(),
            avoid: demand.avoid.iter().map(ToString::to_string).collect(),
            avoid_failing: demand.avoid_failing,
            wait_for_other_agents: demand.wait_for_other_agents,
        }
    }
}

impl TryFrom<v1::Demand> for Demand {
    type Error = Invalid;

    fn try_from(message: v1::Demand) -> Result<Self, Invalid> {
        let shape = message.shape.unwrap_or_default().try_into()?;
        let mut demand = Self::new(message.key.parse()?, shape, message.count);
        demand.role = optional(&message.role)?;
        demand.priority = message.priority;
        demand.in_executors = message.in_executors;
        demand.image = Some(message.image).filter(|image| !image.is_empty());
        demand.requires = message.requires.unwrap_or_default().try_into()?;
        demand.needs = message.needs.unwrap_or_default().into();
        Invalid::unless_within("volumes of one demand", message.volumes.len(), limits::MOUNTS)?;
        demand.volumes = read_all(message.volumes)?;
        let count = message.constraints.len();
        Invalid::unless_within("constraints on one demand", count, limits::CONSTRAINTS)?;
        demand.constraints = read_all(message.constraints)?;
        demand.user = Some(message.user).filter(|user| !user.is_empty());
        Invalid::unless_within("agents to avoid", message.avoid.len(), limits::AVOIDED_AGENTS)?;
        demand.avoid = message.avoid.iter().map(|id| id.parse()).collect::<Result<_, _>>()?;
        demand.avoid_failing = message.avoid_failing;
        demand.wait_for_other_agents = message.wait_for_other_agents;
        Ok(demand)
    }
}

impl From<Launch> for v1::Launch {
    fn from(launch: Launch) -> Self {
        Self { task: Some(launch.task.into()), demand_key: text_or_empty(launch.demand) }
    }
}

impl TryFrom<v1::Launch> for Launch {
    type Error = Invalid;

    fn try_from(message: v1::Launch) -> Result<Self, Invalid> {
        let native = message.task.map(|task| v1::TaskSpec { mesos: None, ..task });
        let task = required("a launch's task", native)?;
        Ok(Self { task, demand: optional(&message.demand_key)? })
    }
}

impl From<TaskRef> for v1::TaskRef {
    fn from(task: TaskRef) -> Self {
        Self { task_id: task.task.to_string(), agent_id: text_or_empty(task.agent) }
    }
}

impl TryFrom<v1::TaskRef> for TaskRef {
    type Error = Invalid;

    fn try_from(message: v1::TaskRef) -> Result<Self, Invalid> {
        Ok(Self { task: message.task_id.parse()?, agent: optional(&message.agent_id)? })
    }
}
