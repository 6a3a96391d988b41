//! Admits an agent, and reconciles its list of tasks with the master's.
//!
//! An agent registers on every new connection: when it first starts, after its process restarts,
//! and after the master restarts. It lists the tasks that it has. Then, for each task:
//!
//! | The master has it | The agent has it | What happens |
//! |---|---|---|
//! | yes | yes | It goes on. If it was unreachable, it is running again. A pending kill is sent again. |
//! | yes, never started | no | The launch is sent again. |
//! | yes, started or being killed | no | It ends as lost or killed, at the agent's next report. |
//! | no | yes | It is an orphan, and is killed. A restored master adopts it instead. |

use std::collections::BTreeMap;

use allot_model::agent::{HeldTask, Order, Register};
use allot_model::{
    ClusterId, Outcome, Reason, Refusal, RefusalKind, TaskEvent, TaskId, TokenRecord,
    check_overhead, check_reservations,
};

use super::adoption::adopt_task;
use super::maintenance::follow_maintenance;
use crate::io::SessionId;
use crate::state::{Agent, Allocation, State, Task, gone_refusal};
use crate::table::AgentKey;
use crate::views::ClusterEvent;

/// The most kinds of resource in the whole cluster. Each kind makes every sum larger.
const RESOURCE_KINDS: usize = 256;

pub(super) fn register(
    state: &mut State,
    session: SessionId,
    mut call: Register,
) -> Result<(), Refusal> {
    check_admission(state, &call)?;
    // The agent reports which principal owns each Unix user (`user_principals`). Add the owners
    // that it does not know yet, because their launches have not reached it.
    state.add_pending_user_owners(&mut call.info);
    let agent = state.update_agent_info(call.info);
    if !is_accounting_current(state, agent, &call.tasks) {
        state.uncount_agent(agent);
    }
    state.connect_agent(agent, session, call.instance);
    let mut written = state.compare_volumes(agent, call.volumes);
    // An orphan's resources are not offered until the agent reports that it has ended.
    for orphan in compare_tasks(state, agent, call.tasks) {
        state.order_when_durable(agent, Order::Kill(orphan.id.clone()));
        let volumes = written.remove(&orphan.id).unwrap_or_default();
        state.add_allocation(agent, orphan.id, Allocation::orphan(orphan.resources, volumes));
    }
    state.count_agent(agent);
    state.set_condition(agent, call.condition);
    state.set_images(agent, Default::default());
    state.log_agent(agent, "connected", "");
    follow_maintenance(state, agent);
    // A simulated agent that sends no heartbeats may send no next message to wait for.
    if state.settings().simulation.trust_connections {
        end_missing_tasks(state, agent);
    }
    Ok(())
}

fn check_cluster(state: &State, joined: Option<&ClusterId>) -> Result<(), Refusal> {
    let Some(other) = joined.filter(|it| *it != state.cluster()) else { return Ok(()) };
    let message = format!(
        "this agent belongs to cluster {other}, and this master leads cluster {}; point it at \
         its own master, or stop its tasks by sending its allot-supervisor SIGTERM and then \
         give it an empty data directory",
        state.cluster()
    );
    Err(Refusal::new(RefusalKind::Conflict, message))
}

fn check_admission(state: &State, call: &Register) -> Result<(), Refusal> {
    let refuse = |message: String| Err(Refusal::new(RefusalKind::Conflict, message));
    check_cluster(state, call.membership.as_ref().map(|(cluster, _)| cluster))?;
    if let Some((_, epoch)) = &call.membership
        && *epoch > state.epoch()
    {
        return refuse(format!(
            "this agent has seen epoch {epoch}, and this master is at epoch {}; the master is \
             running on an old copy of its data directory",
            state.epoch()
        ));
    }
    if state.is_gone(&call.info.id) {
        return Err(gone_refusal(&call.info.id));
    }
    let known = state.agents().with_id(&call.info.id);
    let is_alive = |agent: &&Agent| {
        agent.session.is_some()
            && state.now().since(agent.last_heard) < 2 * state.settings().heartbeat_interval()
    };
    // An instance id names one process of an agent. Two live processes with the same agent id mean
    // that a data directory was copied.
    if let Some(twin) =
        known.filter(is_alive).filter(|it| it.instance.as_ref() != Some(&call.instance))
    {
        let message = format!(
            "agent {} is connected from {}; if this data directory is a copy of that one, give \
             this agent an empty one",
            call.info.id, twin.info.hostname
        );
        return Err(Refusal::new(RefusalKind::Taken, message));
    }
    call.info.resources.check_capacity()?;
    check_overhead(&call.info.overhead, call.info.resources.amounts())?;
    check_reservations(&call.info.resources, &call.info.reservations)?;
    match state.agents().known_total.checked_add(call.info.resources.amounts()) {
        None => refuse("with this agent, a resource of the cluster would exceed 2^64".into()),
        Some(total) if total.iter().count() > RESOURCE_KINDS => refuse(format!(
            "with this agent, the cluster would have more than {RESOURCE_KINDS} kinds of resource"
        )),
        Some(_) => Ok(()),
    }
}

/// Whether the master's sums for this agent can stay as they are, which saves removing the agent
/// from the cluster's totals and adding it again with all its tasks. They cannot if the agent lists
/// a task that the master does not have there, or if it has orphans, reservations, or tasks that
/// need more than it has.
fn is_accounting_current(state: &State, agent: AgentKey, listed: &[HeldTask]) -> bool {
    let row = state.agent(agent);
    !row.overbooked
        && row.reserved.is_empty()
        && row.allocations.values().all(|allocation| allocation.member.is_some())
        && listed.iter().all(|task| row.allocations.contains_key(&task.id))
}

/// Returns the orphans.
fn compare_tasks(state: &mut State, agent: AgentKey, listed: Vec<HeldTask>) -> Vec<HeldTask> {
    let mut listed: BTreeMap<_, _> = listed.into_iter().map(|t| (t.id.clone(), t)).collect();

    if state.is_adopting() {
        listed.values_mut().for_each(|task| adopt_task(state, agent, task));
    }
    let allocations = state.agent(agent).allocations.iter();
    let mut ids: Vec<_> = allocations.map(|(id, it)| (it.in_executor, id.clone())).collect();
    // If launches are sent again, an executor's must go before those of its tasks.
    ids.sort_by_key(|&(in_executor, _)| in_executor);
    for (_, id) in ids {
        match listed.remove(&id) {
            // The agent is about to send its final update.
            Some(task) if task.ended => {}
            Some(task) => resume_task(state, agent, &id, task.started),
            None => handle_missing_task(state, agent, &id),
        }
    }
    listed.into_values().filter(|task| !task.ended).collect()
}

fn resume_task(state: &mut State, agent: AgentKey, id: &TaskId, started: bool) {
    let task = state.task(id);
    if started && task.progress.started_at.is_none() && state.predates_restore(&task.record) {
        // The agent reported the start to a master whose records have been lost.
        state.assume_started(id);
    }
    let progress = &state.task(id).progress;
    let started = started || progress.started_at.is_some();
    let kill_requested = progress.kill.is_some();
    let event = TaskEvent::AgentReturned { started, kill_requested };
    state.advance(id, event, Reason::AgentReturned, "its agent is back");
    if kill_requested {
        state.order_when_durable(agent, state.task(id).kill_order());
    }
}

/// An agent forgets a task only after the master has stored its end. So a task that it lacks never
/// reached it, unless the agent or the master has lost state.
///
/// An adopted task predates the restore, so it is never launched. If it were, an agent could make
/// up a task to get any secret.
fn handle_missing_task(state: &mut State, agent: AgentKey, id: &TaskId) {
    let Task { record, progress, .. } = state.task(id);
    if progress.started_at.is_some() || progress.kill.is_some() || state.predates_restore(record) {
        state.mark_missing(agent, id.clone());
    } else {
        resume_task(state, agent, id, false);
        state.send_launch(agent, id);
    }
}

/// Ends the tasks that the agent's registration lacked. A registration can arrive late, on a
/// connection that the agent has given up, and so lack tasks that are running. That is why this
/// waits for the agent's next message on the same connection.
pub(super) fn end_missing_tasks(state: &mut State, agent: AgentKey) {
    for id in state.take_missing(agent) {
        let Task { record, progress, .. } = state.task(&id);
        let (outcome, reason, message) = match progress.kill {
            _ if state.predates_restore(record) => (
                Outcome::Lost,
                Reason::MasterRestored,
                "its agent no longer has it, and its end is not in the master's backup",
            ),
            Some(reason) if progress.started_at.is_none() => (
                if reason.is_revocation() { Outcome::Revoked } else { Outcome::Killed },
                reason,
                "killed before it started",
            ),
            _ => (Outcome::Lost, Reason::AgentRestarted, "its agent came back without it"),
        };
        state.advance(&id, TaskEvent::Ended(outcome), reason, message);
    }
}

/// Stores an agent's credential.
///
/// An agent authenticates either with a join token, which `credential` then names, or with the
/// credential that it got earlier. In the second case, the stored hash and join token are kept.
pub(super) fn join_agent(
    state: &mut State,
    mut credential: TokenRecord,
    cluster: Option<ClusterId>,
) -> Result<(), Refusal> {
    let refuse = |kind, message: &str| Err(Refusal::new(kind, message));
    let Some(agent) = &mut credential.agent else {
        return refuse(RefusalKind::Invalid, "the credential names no agent");
    };
    check_cluster(state, cluster.as_ref())?;
    if state.is_gone(&agent.id) {
        return Err(gone_refusal(&agent.id));
    }
    let stored = state.agents().credentials.by_id.get(&credential.id);
    match stored.and_then(|token| Some((token, token.agent.as_ref()?))) {
        Some((_, holder)) if holder.id != agent.id => {
            let why = "this agent's id is too similar to another agent's; give it an \
                       empty data directory";
            return refuse(RefusalKind::Taken, why);
        }
        Some((stored, holder)) => {
            credential.created_at = stored.created_at;
            if agent.join_token.is_none() {
                agent.join_token.clone_from(&holder.join_token);
                credential.hash = stored.hash;
            }
            if credential == *stored {
                return Ok(());
            }
        }
        // A restored master accepts it, since the agent may have joined after the backup was saved.
        None if agent.join_token.is_none() && !state.is_adopting() => {
            let why = "this cluster has no record of the agent's credential; give it a join token";
            return refuse(RefusalKind::Unauthenticated, why);
        }
        None => {
            state.evict_credentials(MOST_CREDENTIALS)?;
            let how = agent.join_token.as_ref().map(|(id, _)| format!(" with token {id}"));
            let message = format!("agent {} has joined{}", agent.hostname, how.unwrap_or_default());
            let event = ClusterEvent::new("agent", "joined", message);
            let hostname = Some(agent.hostname.clone());
            state.log(ClusterEvent { hostname, ..event });
        }
    }
    state.store_credential(credential);
    Ok(())
}

/// When this many agents have credentials, some unused ones are dropped.
const MOST_CREDENTIALS: usize = 100_000;
