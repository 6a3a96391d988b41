//! An operator's request for maintenance, as a checked command.

use std::time::Duration;

use allot_core::{Command, MaintenanceAction};
use allot_model::{Invalid, limits};
use allot_proto::v1::{self, set_maintenance_request::Action};

const AGENTS: usize = 1000;
const REASON_BYTES: usize = 2048;

pub(super) fn command(request: v1::SetMaintenanceRequest) -> Result<Command, Invalid> {
    let v1::SetMaintenanceRequest { agents, action, reason } = request;
    Invalid::unless_within("agents in one request", agents.len(), AGENTS)?;
    Invalid::unless_within("bytes in a reason", reason.len(), REASON_BYTES)?;
    let action = match action {
        Some(Action::Activate(_)) => MaintenanceAction::Activate,
        Some(Action::Cordon(_)) => MaintenanceAction::Cordon,
        Some(Action::Drain(drain)) => MaintenanceAction::Drain {
            start_in: span(drain.start_in_millis)?,
            deadline: drain.deadline_millis.map(span).transpose()?,
        },
        Some(Action::Gone(gone)) => MaintenanceAction::Gone { force: gone.force },
        None => {
            return Err(Invalid::new("no action is given; use activate, cordon, drain or gone"));
        }
    };
    Ok(Command::SetMaintenance { agents, action, reason })
}

fn span(millis: u64) -> Result<Duration, Invalid> {
    Some(Duration::from_millis(millis))
        .filter(|span| *span <= limits::TIMEOUT)
        .ok_or_else(|| Invalid::new("a drain's start and its deadline are each at most a year"))
}
