//! Conversions for `agent.proto`. Relayed requests and responses have no form in the model, so a
//! receiver matches those on the message before it converts.

use std::collections::BTreeSet;

use allot_model::agent::{
    AgentInfo, Assignment, Condition, Containment, HeldTask, Isolation, Order, Origin, Register,
    Report, TaskUsers,
};
use allot_model::{
    Epoch, Invalid, Reservations, Resources, Time, check_overhead, check_reservations, limits,
};
use prost::Message;

use crate::fields::{
    self, heartbeat_interval, millis, optional, present, read_all, read_attributes, required,
    write_all, write_attributes,
};
use crate::resources::{granted, read_overhead, read_policy, write_overhead};
use crate::v1;
use crate::v1::agent_order::Order as WireOrder;
use crate::v1::agent_report::Report as WireReport;

/// More than `TASKS_PER_AGENT`, because an agent also reports ended tasks whose acknowledgements it
/// missed.
const HELD_TASKS: usize = 2 * limits::TASKS_PER_AGENT;

/// More than `VOLUMES_PER_AGENT`, because an operator may move volumes to an agent.
const HELD_VOLUMES: usize = 2 * limits::VOLUMES_PER_AGENT;

impl From<Isolation> for v1::Isolation {
    fn from(isolation: Isolation) -> Self {
        match isolation {
            Isolation::None => Self::None,
            Isolation::CgroupsV1 => Self::CgroupsV1,
            Isolation::CgroupsV2 => Self::CgroupsV2,
        }
    }
}

impl TryFrom<v1::Isolation> for Isolation {
    type Error = Invalid;

    fn try_from(isolation: v1::Isolation) -> Result<Self, Invalid> {
        match isolation {
            v1::Isolation::None => Ok(Self::None),
            v1::Isolation::CgroupsV1 => Ok(Self::CgroupsV1),
            v1::Isolation::CgroupsV2 => Ok(Self::CgroupsV2),
            v1::Isolation::Unspecified => {
                Err(Invalid::new("the agent's isolation is missing, or is of an unknown kind"))
            }
        }
    }
}

impl From<Containment> for v1::Containment {
    fn from(containment: Containment) -> Self {
        let Containment {
            contained,
            why_not,
            why_no_images,
            one_principal_per_user,
            user_principals,
            default_user,
        } = containment;
        let user_principals =
            user_principals.into_iter().map(|(user, it)| (user, it.to_string())).collect();
        Self {
            contained,
            why_not,
            why_no_images,
            one_principal_per_user,
            user_principals,
            default_user,
        }
    }
}

impl TryFrom<v1::Containment> for Containment {
    type Error = Invalid;

    fn try_from(message: v1::Containment) -> Result<Self, Invalid> {
        let v1::Containment {
            contained,
            why_not,
            why_no_images,
            one_principal_per_user,
            user_principals,
            default_user,
        } = message;
        check_text("reason for not containing tasks", &why_not, Self::REASON_BYTES)?;
        check_text("reason for not running images", &why_no_images, Self::REASON_BYTES)?;
        Invalid::unless_within("task users", user_principals.len(), limits::AGENT_USERS)?;
        for user in user_principals.keys().chain([&default_user]) {
            check_text("task user", user, limits::NAME_BYTES)?;
        }
        let user_principals = (user_principals.into_iter())
            .map(|(user, principal)| Ok((user, principal.parse()?)))
            .collect::<Result<_, Invalid>>()?;
        Ok(Self {
            contained,
            why_not,
            why_no_images,
            one_principal_per_user,
            user_principals,
            default_user,
        })
    }
}

fn check_text(what: &'static str, text: &str, most_bytes: usize) -> Result<(), Invalid> {
    if text.len() > most_bytes || text.contains(char::is_control) {
        let why = format!("use up to {most_bytes} bytes, and no control character");
        return Err(Invalid::value(what, text, why));
    }
    Ok(())
}

fn read_task_users(names: Vec<String>) -> Result<BTreeSet<String>, Invalid> {
    Invalid::unless_within("task users", names.len(), limits::AGENT_USERS)?;
    names.iter().try_for_each(|name| check_text("task user", name, limits::NAME_BYTES))?;
    Ok(names.into_iter().collect())
}

impl From<TaskUsers> for v1::TaskUsers {
    fn from(TaskUsers { names, default }: TaskUsers) -> Self {
        Self { names: names.into_iter().collect(), default_user: default }
    }
}

impl TryFrom<v1::TaskUsers> for TaskUsers {
    type Error = Invalid;

    fn try_from(v1::TaskUsers { names, default_user }: v1::TaskUsers) -> Result<Self, Invalid> {
        check_text("task user", &default_user, limits::NAME_BYTES)?;
        Ok(Self { names: read_task_users(names)?, default: default_user })
    }
}

impl From<AgentInfo> for v1::AgentInfo {
    fn from(info: AgentInfo) -> Self {
        Self {
            id: info.id.to_string(),
            hostname: info.hostname.to_string(),
            resources: Some(info.resources.into()),
            attributes: write_attributes(&info.attributes),
            isolation: v1::Isolation::from(info.isolation).into(),
            enforces: Some(info.enforces.into()),
            features: crate::write_features(info.features),
            version: info.version,
            mesos_address: fields::text_or_empty(info.mesos_address),
            task_users: info.task_users.into_iter().collect(),
            containment: Some(info.containment)
                .filter(|it| *it != Containment::default())
                .map(Into::into),
            overhead: write_overhead(info.overhead),
            reservations: (info.reservations.into_iter())
                .map(|(role, resources)| (role.to_string(), resources.into()))
                .collect(),
        }
    }
}

impl TryFrom<v1::AgentInfo> for AgentInfo {
    type Error = Invalid;

    fn try_from(message: v1::AgentInfo) -> Result<Self, Invalid> {
        let isolation = message.isolation().try_into()?;
        let resources: Resources = message.resources.unwrap_or_default().try_into()?;
        resources.check_capacity()?;
        let count = message.reservations.len();
        Invalid::unless_within("reservations on one agent", count, limits::RESERVATIONS)?;
        let reservations = (message.reservations.into_iter())
            .map(|(role, reserved)| Ok((role.parse()?, reserved.try_into()?)))
            .collect::<Result<Reservations, Invalid>>()?;
        check_reservations(&resources, &reservations)?;
        let overhead = read_overhead(message.overhead)?;
        check_overhead(&overhead, resources.amounts())?;
        let version = message.version;
        check_text("version", &version, limits::NAME_BYTES)?;
        Ok(Self {
            task_users: read_task_users(message.task_users)?,
            containment: message.containment.unwrap_or_default().try_into()?,
            id: message.id.parse()?,
            hostname: message.hostname.parse()?,
            resources,
            reservations,
            overhead,
            attributes: read_attributes(&message.attributes)?,
            isolation,
            enforces: message.enforces.unwrap_or_default().try_into()?,
            features: message.features.unwrap_or_default().into(),
            version,
            mesos_address: (Some(&message.mesos_address).filter(|it| !it.is_empty()))
                .map(|it| it.parse().map_err(|why| Invalid::value("Mesos address", it, why)))
                .transpose()?,
        })
    }
}

impl From<Condition> for v1::Condition {
    fn from(condition: Condition) -> Self {
        Self {
            set_aside: condition.set_aside.unwrap_or_default(),
            warnings: condition.warnings,
            measured_overhead: write_overhead(condition.measured_overhead),
        }
    }
}

impl TryFrom<v1::Condition> for Condition {
    type Error = Invalid;

    /// What is past the limits is cut, so that an agent in trouble keeps its connection.
    fn try_from(message: v1::Condition) -> Result<Self, Invalid> {
        let warnings = message.warnings.into_iter().take(limits::WARNINGS);
        let mut warnings: Vec<_> = warnings.map(fields::message).collect();
        warnings.shrink_to_fit();
        Ok(Self {
            set_aside: Some(fields::message(message.set_aside)).filter(|why| !why.is_empty()),
            warnings,
            measured_overhead: read_overhead(message.measured_overhead)?,
        })
    }
}

impl From<HeldTask> for v1::HeldTask {
    fn from(HeldTask { id, resources, started, ended, receipt }: HeldTask) -> Self {
        let receipt = receipt.map(|it| v1::Assignment::from(*it).encode_to_vec());
        let resources = Some(resources.into());
        let receipt = receipt.unwrap_or_default();
        Self { id: id.to_string(), resources, started, ended, receipt }
    }
}

impl TryFrom<v1::HeldTask> for HeldTask {
    type Error = Invalid;

    fn try_from(message: v1::HeldTask) -> Result<Self, Invalid> {
        let v1::HeldTask { id, resources, started, ended, receipt } = message;
        // A receipt that cannot be read, perhaps from a later release, is ignored so that the
        // registration still succeeds.
        let receipt = Some(receipt).filter(|it| !it.is_empty());
        let receipt = receipt.and_then(|it| v1::Assignment::decode(&*it).ok()?.try_into().ok());
        Ok(Self {
            id: id.parse()?,
            resources: granted(resources)?,
            started,
            ended,
            receipt: receipt.map(Box::new),
        })
    }
}

impl From<Register> for v1::Register {
    fn from(register: Register) -> Self {
        let membership = register.membership.map(|(id, epoch)| (id.to_string(), epoch.0));
        let (cluster_id, epoch) = membership.unwrap_or_default();
        Self {
            info: Some(register.info.into()),
            instance_id: register.instance.to_string(),
            cluster_id,
            epoch,
            tasks: write_all(register.tasks),
            volumes: write_all(register.volumes),
            condition: Some(register.condition.into()),
            key: Vec::new(),
        }
    }
}

impl TryFrom<v1::Register> for Register {
    type Error = Invalid;

    fn try_from(message: v1::Register) -> Result<Self, Invalid> {
        Invalid::unless_within("tasks on one agent", message.tasks.len(), HELD_TASKS)?;
        Invalid::unless_within("volumes on one agent", message.volumes.len(), HELD_VOLUMES)?;
        Ok(Self {
            info: required("the agent's info", message.info)?,
            instance: message.instance_id.parse()?,
            membership: optional(&message.cluster_id)?.map(|id| (id, Epoch(message.epoch))),
            tasks: read_all(message.tasks)?,
            volumes: read_all(message.volumes)?,
            condition: message.condition.unwrap_or_default().try_into()?,
        })
    }
}

impl From<Report> for v1::AgentReport {
    fn from(report: Report) -> Self {
        let report = match report {
            Report::Register(register) => WireReport::Register((*register).into()),
            Report::Update(status) => WireReport::Update(status.into()),
            Report::Condition(condition) => WireReport::Condition(condition.into()),
            Report::TaskUsers(users) => WireReport::TaskUsers(users.into()),
            Report::Message(message) => WireReport::Message(message.into()),
            Report::Images(images) => WireReport::Images(images.into()),
            Report::Volume(report) => WireReport::Volume(report.into()),
            Report::Heartbeat => WireReport::Heartbeat(v1::Heartbeat {}),
        };
        Self { report: Some(report) }
    }
}

impl TryFrom<v1::AgentReport> for Report {
    type Error = Invalid;

    fn try_from(message: v1::AgentReport) -> Result<Self, Invalid> {
        match present("the report", message.report)? {
            WireReport::Register(register) => Ok(Self::Register(Box::new(register.try_into()?))),
            WireReport::Update(status) => Ok(Self::Update(status.try_into()?)),
            WireReport::Condition(condition) => Ok(Self::Condition(condition.try_into()?)),
            WireReport::TaskUsers(users) => Ok(Self::TaskUsers(users.try_into()?)),
            WireReport::Message(message) => Ok(Self::Message(message.try_into()?)),
            WireReport::Images(images) => Ok(Self::Images(images.try_into()?)),
            WireReport::Volume(report) => Ok(Self::Volume(report.try_into()?)),
            WireReport::Heartbeat(_) => Ok(Self::Heartbeat),
            WireReport::Response(_) => Err(Invalid::new("a relayed response is out of place")),
        }
    }
}

impl From<Assignment> for v1::Assignment {
    fn from(assignment: Assignment) -> Self {
        Self {
            task: Some(assignment.task.into()),
            volumes: write_all(assignment.volumes),
            framework_name: assignment.framework.as_str().into(),
            resources: Some(assignment.resources.into()),
            overhead: write_overhead(assignment.overhead),
            origin: assignment.origin.map(|it| (*it).into()),
            secrets: Some(assignment.secrets)
                .filter(|it| *it != Default::default())
                .map(Into::into),
        }
    }
}

impl TryFrom<v1::Assignment> for Assignment {
    type Error = Invalid;

    fn try_from(message: v1::Assignment) -> Result<Self, Invalid> {
        Ok(Self {
            task: required("an assignment's task", message.task)?,
            volumes: read_all(message.volumes)?,
            framework: message.framework_name.parse()?,
            resources: granted(message.resources)?,
            overhead: read_overhead(message.overhead)?,
            origin: message.origin.map(|it| it.try_into().map(Box::new)).transpose()?,
            secrets: message.secrets.unwrap_or_default().try_into()?,
        })
    }
}

impl From<Origin> for v1::Origin {
    fn from(origin: Origin) -> Self {
        Self {
            framework_id: origin.framework.as_str().into(),
            failover_timeout_millis: millis(origin.failover_timeout),
            role: origin.role.as_str().into(),
            offer_id: origin.offer.to_string(),
            demand_key: fields::text_or_empty(origin.demand),
            principal: fields::text_or_empty(origin.principal),
            priority: origin.priority,
            overhead: write_overhead(origin.overhead),
            overhead_policy: v1::OverheadPolicy::from(origin.overhead_policy).into(),
            launched_unix_micros: origin.launched_at.as_micros(),
        }
    }
}

impl TryFrom<v1::Origin> for Origin {
    type Error = Invalid;

    fn try_from(message: v1::Origin) -> Result<Self, Invalid> {
        Ok(Self {
            framework: message.framework_id.parse()?,
            failover_timeout: fields::timeout(
                "the failover timeout",
                message.failover_timeout_millis,
            )?,
            role: message.role.parse()?,
            offer: message.offer_id.parse()?,
            demand: optional(&message.demand_key)?,
            principal: optional(&message.principal)?,
            priority: message.priority,
            overhead: read_overhead(message.overhead)?,
            overhead_policy: read_policy(message.overhead_policy)?,
            launched_at: Time::from_micros(message.launched_unix_micros),
        })
    }
}

impl From<Order> for v1::AgentOrder {
    fn from(order: Order) -> Self {
        let order = match order {
            Order::Registered { cluster, epoch, heartbeat_interval } => {
                WireOrder::Registered(v1::Registered {
                    cluster_id: cluster.to_string(),
                    epoch: epoch.0,
                    heartbeat_interval_millis: millis(heartbeat_interval),
                })
            }
            Order::Launch(assignment) => WireOrder::Launch((*assignment).into()),
            Order::Kill(task) => WireOrder::Kill(v1::TaskRef {
                task_id: task.as_str().into(),
                agent_id: String::new(),
            }),
            Order::KillWithin { task, grace } => WireOrder::KillWithin(v1::KillWithin {
                task_id: task.as_str().into(),
                grace_millis: millis(grace),
            }),
            Order::Acknowledge { task, sequence } => {
                WireOrder::Acknowledge(v1::Acknowledge { task_id: task.as_str().into(), sequence })
            }
            Order::Message(message) => WireOrder::Message(message.into()),
            Order::Volume(volume) => WireOrder::Volume((*volume).into()),
            Order::Heartbeat => WireOrder::Heartbeat(v1::Heartbeat {}),
        };
        Self { order: Some(order) }
    }
}

impl TryFrom<v1::AgentOrder> for Order {
    type Error = Invalid;

    fn try_from(message: v1::AgentOrder) -> Result<Self, Invalid> {
        match present("the order", message.order)? {
            WireOrder::Registered(registered) => Ok(Self::Registered {
                cluster: registered.cluster_id.parse()?,
                epoch: Epoch(registered.epoch),
                heartbeat_interval: heartbeat_interval(registered.heartbeat_interval_millis)?,
            }),
            WireOrder::Launch(assignment) => Ok(Self::Launch(Box::new(assignment.try_into()?))),
            WireOrder::Kill(task) => Ok(Self::Kill(task.task_id.parse()?)),
            WireOrder::KillWithin(v1::KillWithin { task_id, grace_millis }) => {
                let grace =
                    std::time::Duration::from_millis(grace_millis).min(allot_model::limits::GRACE);
                Ok(Self::KillWithin { task: task_id.parse()?, grace })
            }
            WireOrder::Acknowledge(v1::Acknowledge { task_id, sequence }) => {
                Ok(Self::Acknowledge { task: task_id.parse()?, sequence })
            }
            WireOrder::Message(message) => Ok(Self::Message(message.try_into()?)),
            WireOrder::Volume(volume) => Ok(Self::Volume(Box::new(volume.try_into()?))),
            WireOrder::Heartbeat(_) => Ok(Self::Heartbeat),
            WireOrder::Request(_) => Err(Invalid::new("a relayed request is out of place")),
        }
    }
}
