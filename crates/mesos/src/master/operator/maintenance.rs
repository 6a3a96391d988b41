//! Maintenance schedules, and the calls that take agents out of service, as cordons and drains.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use allot_core::views::AgentView;
use allot_core::{Command, MaintenanceAction};
use allot_model::{AgentId, DrainWindow, MaintenanceKind, Time, limits};
use axum::http::StatusCode;

use super::Writer;
use super::describe::is_deactivated;
use super::snapshot::{self, Scope, Snapshot};
use crate::http::Failure;
use crate::translate::{cluster, unsupported};
use crate::wire::operator::{self as api, MachineId};
use crate::wire::{Id, Unavailability};

/// The reasons stored with a drain. Operators see them, and they identify the drain's origin.
const SCHEDULED: &str = "in the Mesos maintenance schedule";
const STARTED: &str = "Mesos maintenance has started";
const ASKED: &str = "through the Mesos API";

fn drain(agent: &AgentView) -> Option<DrainWindow> {
    match agent.maintenance.as_ref()?.kind {
        MaintenanceKind::Drain(window) => Some(window),
        _ => None,
    }
}

fn has_reason(agent: &AgentView, reason: &str) -> bool {
    agent.maintenance.as_ref().is_some_and(|it| it.reason == reason)
}

fn is_down(agent: &AgentView, now: Time) -> bool {
    drain(agent).is_some_and(|it| it.deadline_or_never() <= now || has_reason(agent, STARTED))
}

fn machine(agent: &AgentView) -> MachineId {
    let ip = cluster::agent_ip(&agent.info);
    MachineId { hostname: Some(agent.info.hostname.to_string()), ip: ip.map(|it| it.to_string()) }
}

pub fn schedule(snapshot: &Snapshot) -> api::Scheduled {
    let mut windows = BTreeMap::<_, BTreeSet<_>>::new();
    for agent in &snapshot.agents {
        drain(agent)
            .into_iter()
            .for_each(|it| _ = windows.entry(it).or_default().insert(machine(agent)));
    }
    let windows = windows.into_iter().map(|(window, machines)| api::Window {
        machine_ids: machines.into_iter().collect(),
        unavailability: cluster::unavailability(window),
    });
    api::Scheduled { schedule: api::Schedule { windows: windows.collect() } }
}

pub fn status(snapshot: &Snapshot) -> api::Maintenance {
    let machines = |down| -> BTreeSet<_> {
        let drained = snapshot.agents.iter().filter(|it| drain(it).is_some());
        drained.filter(|it| is_down(it, snapshot.now) == down).map(machine).collect()
    };
    let draining = machines(false).into_iter().map(|id| api::DrainingMachine { id });
    let draining_machines = draining.collect();
    let down_machines = Vec::from_iter(machines(true));
    api::Maintenance { status: api::MaintenanceStatus { draining_machines, down_machines } }
}

/// The agents by their hostnames, in lower case, and by their addresses.
struct Directory<'a>(HashMap<String, Vec<&'a AgentView>>);

impl<'a> Directory<'a> {
    fn new(agents: &'a [AgentView]) -> Self {
        let mut all = HashMap::<_, Vec<_>>::new();
        for agent in agents {
            let MachineId { hostname, ip } = machine(agent);
            let names = hostname.into_iter().chain(ip).map(|it| it.to_ascii_lowercase());
            for name in names.collect::<BTreeSet<_>>() {
                all.entry(name).or_default().push(agent);
            }
        }
        Self(all)
    }

    /// Matches by hostname if one is given, because the master may not know an agent's address.
    fn find(&self, machines: &[MachineId]) -> Result<Vec<&'a AgentView>, Failure> {
        if machines.is_empty() {
            return Err(Failure::bad_request("no machine is named"));
        }
        let mut names = BTreeSet::new();
        for it in machines {
            let name = [&it.hostname, &it.ip].into_iter().flatten().find(|it| !it.is_empty());
            let name =
                name.ok_or_else(|| Failure::bad_request("a machine has no hostname or ip"))?;
            names.insert(name.to_ascii_lowercase());
        }
        let mut found = BTreeMap::new();
        for name in names {
            let agents = self.0.get(&name).ok_or_else(|| {
                Failure::bad_request(format!("no agent is on the machine '{name:.253}'"))
            })?;
            found.extend(agents.iter().map(|&it| (&it.info.id, it)));
        }
        Ok(found.into_values().collect())
    }
}

/// The drain for a maintenance window. It has no deadline, because a Mesos schedule kills nothing.
fn window(it: &Unavailability, now: Time) -> Result<DrainWindow, Failure> {
    let start = Time::default() + it.start.span();
    if start.since(now) > limits::TIMEOUT {
        return Err(Failure::bad_request("a window must start within a year"));
    }
    let expected_end = it.duration.map(|it| start + it.span().min(limits::TIMEOUT));
    Ok(DrainWindow { start, deadline: None, expected_end })
}

impl Writer {
    /// Finds an agent by its id, and also returns the current time.
    pub async fn agent(&self, id: &Id) -> Result<(AgentView, Time), Failure> {
        let id: AgentId = id.value.parse()?;
        let unknown = Failure::bad_request(format!("no agent has the id {id}"));
        let look =
            move |core: &allot_core::Core, now| Ok(core.agent_with_id(now, &id).zip(Some(now)));
        self.leader.read(look).await?.ok_or(unknown)
    }

    async fn maintain(
        &self,
        agents: &[&AgentView],
        action: MaintenanceAction,
        reason: &str,
    ) -> Result<(), Failure> {
        for some in agents.chunks(limits::TASKS_PER_CALL) {
            let agents = some.iter().map(|it| it.info.id.to_string()).collect();
            self.command(Command::SetMaintenance { agents, action, reason: reason.into() }).await?;
        }
        Ok(())
    }

    /// Drains the agents, revoking tasks after the usual notice. In Mesos these calls kill tasks.
    async fn evict(&self, agents: &[&AgentView], reason: &str) -> Result<(), Failure> {
        let notice = self.leader.read(|core, _| Ok(core.status().revocation_notice)).await?;
        let drain = MaintenanceAction::Drain { start_in: Duration::ZERO, deadline: Some(notice) };
        self.maintain(agents, drain, reason).await
    }

    /// Validates the whole schedule before changing anything. A machine that is down stays down.
    pub async fn replace_schedule(&self, schedule: api::Schedule) -> Result<(), Failure> {
        let Snapshot { agents, now, .. } = snapshot::take(&self.leader, Scope::Agents).await?;
        let directory = Directory::new(&agents);
        let mut named = BTreeSet::new();
        let mut reopened = Vec::new();
        let mut drains = Vec::new();
        for api::Window { machine_ids, unavailability } in &schedule.windows {
            let window = window(unavailability, now)?;
            let mut changed = Vec::new();
            for agent in directory.find(machine_ids)? {
                let host = &agent.info.hostname;
                if !named.insert(&agent.info.id) {
                    return Err(Failure::bad_request(format!("{host} is in two windows")));
                }
                let is_as_it_was = drain(agent).is_some_and(|it| {
                    it == window || cluster::unavailability(it) == *unavailability
                });
                if is_as_it_was || is_down(agent, now) {
                    continue;
                } else if window.expected_end.is_some_and(|end| end <= now) {
                    return Err(Failure::bad_request(format!("the window of {host} is over")));
                } else if window.start > now && is_deactivated(agent, now) {
                    if !has_reason(agent, SCHEDULED) {
                        let why = format!("{host} is out of service now; reactivate it first");
                        return Err(Failure(StatusCode::CONFLICT, why));
                    }
                    reopened.push(agent);
                }
                changed.push(agent);
            }
            drains.push((changed, MaintenanceAction::DrainDuring(window)));
        }
        // End the drains that left the schedule, but not a running drain that came from elsewhere.
        reopened.extend(agents.iter().filter(|it| {
            let is_planned = has_reason(it, SCHEDULED) || !is_deactivated(it, now);
            drain(it).is_some() && is_planned && !is_down(it, now) && !named.contains(&it.info.id)
        }));
        self.maintain(&reopened, MaintenanceAction::Activate, "").await?;
        for (agents, action) in drains {
            self.maintain(&agents, action, SCHEDULED).await?;
        }
        Ok(())
    }

    pub async fn take_down(&self, call: api::Machines) -> Result<(), Failure> {
        let Snapshot { agents, now, .. } = snapshot::take(&self.leader, Scope::Agents).await?;
        let mut named = Directory::new(&agents).find(&call.machines)?;
        named.retain(|it| !is_down(it, now));
        self.evict(&named, STARTED).await
    }

    pub async fn bring_up(&self, call: api::Machines) -> Result<(), Failure> {
        let agents = snapshot::take(&self.leader, Scope::Agents).await?.agents;
        let named = Directory::new(&agents).find(&call.machines)?;
        self.maintain(&named, MaintenanceAction::Activate, "").await
    }

    pub async fn mark_gone(&self, call: api::OfAgent) -> Result<(), Failure> {
        let (agent, _) = self.agent(&call.agent_id).await?;
        self.maintain(&[&agent], MaintenanceAction::Gone { force: true }, ASKED).await
    }

    pub async fn deactivate(&self, call: api::OfAgent) -> Result<(), Failure> {
        let (agent, now) = self.agent(&call.agent_id).await?;
        if is_deactivated(&agent, now) {
            Ok(())
        } else if drain(&agent).is_some() {
            let host = &agent.info.hostname;
            let why =
                format!("this would cancel the window of {host}; take it off the schedule first");
            Err(Failure(StatusCode::CONFLICT, why))
        } else {
            self.maintain(&[&agent], MaintenanceAction::Cordon, ASKED).await
        }
    }

    pub async fn reactivate(&self, call: api::OfAgent) -> Result<(), Failure> {
        match self.agent(&call.agent_id).await? {
            (agent, now) if is_deactivated(&agent, now) => {
                self.maintain(&[&agent], MaintenanceAction::Activate, "").await
            }
            _ => Ok(()),
        }
    }

    pub async fn drain(&self, call: api::DrainAgent) -> Result<(), Failure> {
        if call.max_grace_period.is_some() {
            return Err(unsupported("'max_grace_period' for a drain").into());
        } else if call.mark_gone == Some(true) {
            return Err(
                unsupported("'mark_gone' for a drain; call MARK_AGENT_GONE after it").into()
            );
        }
        match self.agent(&call.agent_id).await? {
            // Draining again would postpone the deadline.
            (agent, _) if drain(&agent).is_some() && has_reason(&agent, ASKED) => Ok(()),
            (agent, now) if is_down(&agent, now) => Ok(()),
            (agent, _) => self.evict(&[&agent], ASKED).await,
        }
    }
}
