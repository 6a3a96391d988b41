//! Conversions for revocation and maintenance.

use std::time::Duration;

use allot_model::records::{RevocationRecord, Victim};
use allot_model::{
    DrainWindow, Invalid, Maintenance, MaintenanceKind, RevocationMode, RevocationNotice, Time,
};

use crate::fields::{self, millis, present};
use crate::task::{read_reason, write_reason};
use crate::v1::maintenance::{Cordon, Gone, Kind};
use crate::{store, v1};

impl From<RevocationMode> for v1::RevocationMode {
    fn from(mode: RevocationMode) -> Self {
        match mode {
            RevocationMode::On => Self::On,
            RevocationMode::DryRun => Self::DryRun,
            RevocationMode::Off => Self::Off,
            other => unreachable!("{other:?} has no form on the wire"),
        }
    }
}

impl TryFrom<v1::RevocationMode> for RevocationMode {
    type Error = Invalid;

    fn try_from(mode: v1::RevocationMode) -> Result<Self, Invalid> {
        match mode {
            v1::RevocationMode::On => Ok(Self::On),
            v1::RevocationMode::DryRun => Ok(Self::DryRun),
            v1::RevocationMode::Off => Ok(Self::Off),
            v1::RevocationMode::Unspecified => {
                Err(Invalid::new("the revocation mode is unknown; use on, dry-run or off"))
            }
        }
    }
}

impl From<RevocationNotice> for v1::RevocationNotice {
    fn from(notice: RevocationNotice) -> Self {
        Self {
            id: notice.id.to_string(),
            task_ids: notice.tasks.iter().map(ToString::to_string).collect(),
            signal_in_millis: millis(notice.signal_in),
            no_deadline: !notice.has_deadline,
            protected_task_ids: notice.protected.iter().map(ToString::to_string).collect(),
            reason: write_reason(notice.reason),
            message: notice.message,
            refusal: notice.refusal.unwrap_or_default(),
        }
    }
}

impl TryFrom<v1::RevocationNotice> for RevocationNotice {
    type Error = Invalid;

    fn try_from(wire: v1::RevocationNotice) -> Result<Self, Invalid> {
        let mut notice = Self::new(wire.id.parse()?);
        notice.tasks = wire.task_ids.iter().map(|id| id.parse()).collect::<Result<_, _>>()?;
        notice.signal_in = Duration::from_millis(wire.signal_in_millis);
        notice.has_deadline = !wire.no_deadline;
        notice.protected =
            wire.protected_task_ids.iter().map(|id| id.parse()).collect::<Result<_, _>>()?;
        notice.reason = read_reason(wire.reason);
        notice.message = fields::message(wire.message);
        notice.refusal = (!wire.refusal.is_empty()).then(|| fields::message(wire.refusal));
        Ok(notice)
    }
}

pub(crate) fn write_window(window: DrainWindow) -> v1::DrainWindow {
    v1::DrainWindow {
        start_unix_micros: window.start.as_micros(),
        deadline_unix_micros: window.deadline_or_never().as_micros(),
        no_deadline: window.deadline.is_none(),
        expected_end_unix_micros: window.expected_end.map(Time::as_micros),
    }
}

pub(crate) fn read_window(window: v1::DrainWindow) -> DrainWindow {
    DrainWindow {
        start: Time::from_micros(window.start_unix_micros),
        deadline: (!window.no_deadline).then(|| Time::from_micros(window.deadline_unix_micros)),
        expected_end: window.expected_end_unix_micros.map(Time::from_micros),
    }
}

/// Release 0.1 stored the end of a window in a Mesos schedule as a deadline, under this reason.
pub(crate) fn upgrade_stored(mut maintenance: Maintenance) -> Maintenance {
    if let MaintenanceKind::Drain(window) = &mut maintenance.kind
        && maintenance.reason == "in the Mesos maintenance schedule"
    {
        window.expected_end = window.deadline.take().or(window.expected_end);
    }
    maintenance
}

impl From<Maintenance> for v1::Maintenance {
    fn from(maintenance: Maintenance) -> Self {
        let kind = match maintenance.kind {
            MaintenanceKind::Cordon => Kind::Cordon(Cordon {}),
            MaintenanceKind::Drain(window) => Kind::Drain(write_window(window)),
            MaintenanceKind::Gone => Kind::Gone(Gone {}),
        };
        Self { kind: Some(kind), reason: maintenance.reason }
    }
}

impl TryFrom<v1::Maintenance> for Maintenance {
    type Error = Invalid;

    fn try_from(wire: v1::Maintenance) -> Result<Self, Invalid> {
        let kind = match present("the maintenance", wire.kind)? {
            Kind::Cordon(_) => MaintenanceKind::Cordon,
            Kind::Drain(window) => MaintenanceKind::Drain(read_window(window)),
            Kind::Gone(_) => MaintenanceKind::Gone,
        };
        Ok(Self { kind, reason: fields::message(wire.reason) })
    }
}

impl From<RevocationRecord> for store::Revocation {
    fn from(record: RevocationRecord) -> Self {
        let victim = |victim: &Victim| store::revocation::Victim {
            task_id: victim.task.to_string(),
            reason: write_reason(Some(victim.reason)),
            volunteered: victim.volunteered,
        };
        Self {
            id: record.id.to_string(),
            agent_id: record.agent.to_string(),
            claimant_id: record.claimant.to_string(),
            demand_key: record.demand.to_string(),
            victims: record.victims.iter().map(victim).collect(),
            signal_unix_micros: record.signal_at.as_micros(),
            signalled: record.signalled,
        }
    }
}

impl TryFrom<store::Revocation> for RevocationRecord {
    type Error = Invalid;

    fn try_from(stored: store::Revocation) -> Result<Self, Invalid> {
        let victim = |victim: &store::revocation::Victim| {
            Ok(Victim {
                task: victim.task_id.parse()?,
                reason: present("a victim's reason", read_reason(victim.reason))?,
                volunteered: victim.volunteered,
            })
        };
        Ok(Self {
            id: stored.id.parse()?,
            agent: stored.agent_id.parse()?,
            claimant: stored.claimant_id.parse()?,
            demand: stored.demand_key.parse()?,
            victims: stored.victims.iter().map(victim).collect::<Result<_, Invalid>>()?,
            signal_at: Time::from_micros(stored.signal_unix_micros),
            signalled: stored.signalled,
        })
    }
}
