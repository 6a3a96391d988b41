//! Conversions for the master's stored records.

use std::sync::Arc;
use std::time::Duration;

use allot_model::records::{
    FrameworkRecord, Progress, Record, ReservationRecord, Restore, RestorePhase, TaskRecord,
};
use allot_model::scheduler::FrameworkInfo;
use allot_model::{Epoch, Invalid, Time};

use crate::fields::{note, optional, present, read_all, required, text_or_empty, write_all};
use crate::resources::{granted, read_overhead, read_policy, write_overhead};
use crate::revocation::upgrade_stored;
use crate::store::record::Record as Stored;
use crate::store::restore::Phase;
use crate::task::{read_reason, write_reason};
use crate::{store, v1};

impl From<Record> for store::Record {
    fn from(record: Record) -> Self {
        let record = match record {
            Record::Agent(info) => {
                Stored::Agent(store::Agent { info: Some(Arc::unwrap_or_clone(info).into()) })
            }
            Record::Framework(framework) => Stored::Framework(store::Framework {
                id: framework.id.to_string(),
                mesos: framework.info.gateway.as_ref().map(|it| it.annotation.to_vec()),
                info: Some(framework.info.into()),
                instance_id: framework.instance.to_string(),
                removed: framework.removed,
                principal: text_or_empty(framework.principal),
            }),
            Record::Token(token) => Stored::Token((*token).into()),
            Record::Secret(secret) => Stored::Secret(Arc::unwrap_or_clone(secret).into()),
            Record::Task(task) => Stored::Task(write_task(Arc::unwrap_or_clone(task))),
            Record::Progress(progress) => Stored::Progress(store::Progress {
                kill_grace_millis: progress.kill_grace.map(crate::fields::millis),
                relayed: progress.relayed,
                latest: Some(progress.latest.into()),
                unacknowledged: write_all(progress.unacknowledged),
                kill: write_reason(progress.kill),
                started_unix_micros: progress.started_at.map(Time::as_micros),
            }),
            Record::Note(framework, key, value) => Stored::Note(store::Note {
                framework_id: framework.to_string(),
                key: key.to_string(),
                value: value.to_vec(),
            }),
            Record::Revocation(revocation) => Stored::Revocation((*revocation).into()),
            Record::Maintenance(agent, maintenance) => Stored::Maintenance(store::Maintenance {
                agent_id: agent.to_string(),
                maintenance: Some(maintenance.into()),
            }),
            Record::RevocationMode { chosen, configured } => {
                Stored::RevocationChoice(store::RevocationChoice {
                    chosen: v1::RevocationMode::from(chosen).into(),
                    configured: v1::RevocationMode::from(configured).into(),
                })
            }
            Record::Restore(Restore { epoch, phase }) => {
                let phase = match phase {
                    RestorePhase::Reconciling => Phase::TakingStock,
                    RestorePhase::Adopting => Phase::Adopting,
                    RestorePhase::Over => Phase::Over,
                };
                Stored::Restore(store::Restore { epoch: epoch.0, phase: phase.into() })
            }
            Record::Volume(volume) => Stored::Volume((*volume).into()),
            Record::Role(name, settings) => Stored::Role(store::Role {
                name: name.to_string(),
                settings: Some(settings.into()),
            }),
            Record::Reservation(reservation) => Stored::Reservation(store::Reservation {
                agent_id: reservation.agent.to_string(),
                hostname: reservation.hostname.to_string(),
                role: reservation.role.to_string(),
                resources: Some(reservation.resources.into()),
            }),
        };
        Self { record: Some(record) }
    }
}

impl TryFrom<store::Record> for Record {
    type Error = Invalid;

    fn try_from(stored: store::Record) -> Result<Self, Invalid> {
        Ok(match present("the record", stored.record)? {
            Stored::Agent(agent) => Self::Agent(Arc::new(required("an agent's info", agent.info)?)),
            Stored::Framework(framework) => Self::Framework(FrameworkRecord {
                id: framework.id.parse()?,
                info: FrameworkInfo {
                    // The record has no field for the option: `mesos` has always implied it.
                    gateway: framework.mesos.map(|annotation| allot_model::GatewayFramework {
                        annotation: annotation.into(),
                        overcommits_overhead: true,
                    }),
                    ..required("a framework's info", framework.info)?
                },
                instance: framework.instance_id.parse()?,
                principal: optional(&framework.principal)?,
                removed: framework.removed,
            }),
            Stored::Token(token) => Self::Token(Box::new(token.try_into()?)),
            Stored::Secret(secret) => Self::Secret(Arc::new(secret.try_into()?)),
            Stored::Task(task) => Self::Task(Arc::new(read_task(task)?)),
            Stored::Progress(progress) => Self::Progress(Box::new(Progress {
                kill_grace: progress.kill_grace_millis.map(std::time::Duration::from_millis),
                relayed: progress.relayed,
                latest: required("a task's latest status", progress.latest)?,
                unacknowledged: read_all(progress.unacknowledged)?.into(),
                kill: read_reason(progress.kill),
                started_at: progress.started_unix_micros.map(Time::from_micros),
            })),
            Stored::Note(it) => {
                Self::Note(it.framework_id.parse()?, it.key.parse()?, note(it.value)?)
            }
            Stored::Revocation(it) => Self::Revocation(Box::new(it.try_into()?)),
            Stored::Maintenance(it) => Self::Maintenance(
                it.agent_id.parse()?,
                upgrade_stored(required("an agent's maintenance", it.maintenance)?),
            ),
            Stored::RevocationChoice(it) => Self::RevocationMode {
                chosen: it.chosen().try_into()?,
                configured: it.configured().try_into()?,
            },
            Stored::Restore(it) => Self::Restore(Restore {
                epoch: Epoch(it.epoch),
                phase: match it.phase() {
                    Phase::TakingStock => RestorePhase::Reconciling,
                    Phase::Adopting => RestorePhase::Adopting,
                    Phase::Over => RestorePhase::Over,
                    Phase::Unspecified => return Err(Invalid::new("its phase is unknown")),
                },
            }),
            Stored::Volume(volume) => Self::Volume(Box::new(volume.try_into()?)),
            Stored::Role(role) => {
                Self::Role(role.name.parse()?, required("a role's settings", role.settings)?)
            }
            Stored::Reservation(reservation) => Self::Reservation(ReservationRecord {
                agent: reservation.agent_id.parse()?,
                hostname: reservation.hostname.parse()?,
                role: reservation.role.parse()?,
                resources: granted(reservation.resources)?,
            }),
        })
    }
}

fn write_task(task: TaskRecord) -> store::Task {
    store::Task {
        spec: Some(task.spec.into()),
        framework_id: task.framework.as_str().into(),
        framework_name: task.framework_name.as_str().into(),
        principal: text_or_empty(task.principal),
        role: task.role.as_str().into(),
        agent_id: task.agent.as_str().into(),
        hostname: task.hostname.as_str().into(),
        offer_id: task.offer.to_string(),
        demand_key: text_or_empty(task.demand),
        priority: task.priority,
        resources: Some(task.resources.into()),
        overhead: write_overhead(task.overhead),
        overhead_policy: v1::OverheadPolicy::from(task.overhead_policy).into(),
        launched_unix_micros: task.launched_at.as_micros(),
        waited_micros: task.waited.map(|span| span.as_micros() as u64),
    }
}

fn read_task(task: store::Task) -> Result<TaskRecord, Invalid> {
    Ok(TaskRecord {
        spec: required("a task's spec", task.spec)?,
        framework: task.framework_id.parse()?,
        framework_name: task.framework_name.parse()?,
        principal: optional(&task.principal)?,
        role: task.role.parse()?,
        agent: task.agent_id.parse()?,
        hostname: task.hostname.parse()?,
        offer: task.offer_id.parse()?,
        demand: optional(&task.demand_key)?,
        priority: task.priority,
        resources: granted(task.resources)?,
        overhead: read_overhead(task.overhead)?,
        overhead_policy: read_policy(task.overhead_policy)?,
        launched_at: Time::from_micros(task.launched_unix_micros),
        waited: task.waited_micros.map(Duration::from_micros),
    })
}
