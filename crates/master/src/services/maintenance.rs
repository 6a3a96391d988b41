//! Turns a `SetMaintenance` request into a validated command that is safe to repeat.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allot_core::views::{AgentState, PageRequest};
use allot_core::{Command, MaintenanceAction};
use allot_model::{DrainWindow, Invalid, MaintenanceKind, limits};
use allot_proto::v1::{self, set_maintenance_request::Action};
use tonic::Status;

use crate::engine_handle::EngineHandle;

const AGENTS: usize = 1000;
const REASON_BYTES: usize = 2048;

pub(super) fn command(request: v1::SetMaintenanceRequest) -> Result<Command, Invalid> {
    let v1::SetMaintenanceRequest { agents, action, reason } = request;
    if agents.is_empty() {
        return Err(Invalid::new("no agent is named; give at least one hostname or id"));
    }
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

/// Removes from a drain command the agents whose current window starts and ends no later, and
/// returns their ids. The request's times count from now, so each retry would otherwise postpone
/// the window.
pub(super) async fn skip_draining(
    engine: &EngineHandle,
    command: &mut Command,
) -> Result<BTreeSet<String>, Status> {
    let mut skipped = BTreeSet::new();
    let Command::SetMaintenance {
        agents,
        action: MaintenanceAction::Drain { start_in, deadline },
        ..
    } = command
    else {
        return Ok(skipped);
    };
    let asked_start = engine.read(|at| Ok(at.now)).await? + *start_in;
    let asked_deadline = deadline.map_or(DrainWindow::NEVER, |span| asked_start + span);

    // For each name: the agents that have it, and whether each is connected and drained soon
    // enough.
    let mut named: BTreeMap<_, _> = agents.iter().map(|name| (name.clone(), Vec::new())).collect();
    let mut next = Some(String::new());
    while let Some(token) = next {
        let request = PageRequest { size: 0, token };
        let page = engine.read(move |at| Ok(at.core.list_agents(at.now, &request))).await?;
        next = page.next;
        for agent in page.items {
            let is_sooner = matches!(
                agent.maintenance.map(|it| it.kind),
                Some(MaintenanceKind::Drain(window))
                    if window.start <= asked_start && window.deadline_or_never() <= asked_deadline
            );
            let is_connected = agent.state == AgentState::Connected;
            for name in [agent.info.id.as_str(), agent.info.hostname.as_str()] {
                if let Some(matches) = named.get_mut(name) {
                    matches.push((agent.info.id.to_string(), is_connected, is_sooner));
                }
            }
        }
    }
    // As in the core, a connected agent wins over a disconnected one with the same name. The core
    // refuses a name that is still ambiguous.
    for matches in named.values_mut().filter(|it| it.iter().any(|&(_, connected, _)| connected)) {
        matches.retain(|&(_, connected, _)| connected);
    }
    agents.retain(|name| match named[name].as_slice() {
        [(id, _, true)] => {
            skipped.insert(id.clone());
            false
        }
        _ => true,
    });
    Ok(skipped)
}

fn span(millis: u64) -> Result<Duration, Invalid> {
    Some(Duration::from_millis(millis))
        .filter(|span| *span <= limits::TIMEOUT)
        .ok_or_else(|| Invalid::new("a drain's start and its deadline are each at most a year"))
}
