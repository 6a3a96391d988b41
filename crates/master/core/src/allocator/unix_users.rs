//! On an agent that cannot contain tasks, each Unix user belongs to the first principal whose task is
//! launched as that user. This keeps the others' tasks waiting instead of failing there.

use std::sync::Arc;

use allot_model::agent::AgentInfo;
use allot_model::records::{Record, TaskRecord};
use allot_model::{Principal, TaskSpec};

use crate::Core;
use crate::agents::Agent;
use crate::demands::DemandEntry;
use crate::table::{AgentKey, FrameworkKey};

/// As whom a task runs that names this user. An agent ignores a Mesos task's user if it has no such.
pub(crate) fn user_on<'a>(info: &'a AgentInfo, named: Option<&'a str>) -> &'a str {
    named.filter(|it| info.task_users.contains(*it)).unwrap_or(&info.containment.default_user)
}

/// The user that the task's launch gives to its principal, if that has no owner yet.
fn new_user_owner(info: &AgentInfo, task: &TaskRecord) -> Option<(String, Principal)> {
    if !info.containment.one_principal_per_user || task.spec.executor().is_some() {
        return None;
    }
    let user = user_on(info, task.spec.command.user.as_deref());
    let is_unowned = !info.containment.user_principals.contains_key(user);
    task.principal.clone().filter(|_| is_unowned).map(|principal| (user.into(), principal))
}

impl Core {
    fn principal_of(&self, framework: FrameworkKey) -> Option<&Principal> {
        self.frameworks.rows[framework].record.principal.as_ref()
    }

    /// Open offers and Mesos demands name no user, and are taken to be for the token's default.
    pub(crate) fn user_of<'a>(&'a self, demand: &'a DemandEntry, agent: &'a Agent) -> &'a str {
        let grant = self.frameworks.rows[demand.framework].grant.as_ref();
        let default = || grant?.task_users.first().map(String::as_str);
        user_on(&agent.info, demand.spec.user.as_deref().or_else(default))
    }

    /// The user's owner there, unless that is the framework's own principal.
    pub(crate) fn other_owner<'a>(
        &self,
        framework: FrameworkKey,
        agent: &'a Agent,
        user: &str,
    ) -> Option<&'a Principal> {
        let own = self.principal_of(framework)?;
        agent.info.containment.user_principals.get(user).filter(|&owner| owner != own)
    }

    /// Whether the demand's user there belongs to another principal, or is about to.
    #[inline]
    pub(super) fn is_user_taken(&self, demand: &DemandEntry, agent: &Agent) -> bool {
        let containment = &agent.info.containment;
        if !containment.one_principal_per_user || demand.spec.in_executors {
            return false;
        }
        let Some(own) = self.principal_of(demand.framework) else { return false };
        let user = self.user_of(demand, agent);
        if let Some(owner) = containment.user_principals.get(user) {
            return owner != own;
        }
        let offers = self.offers_on(agent).map(|(_, it)| it).filter(|it| !it.rescindable);
        let offered = offers.flat_map(|offer| {
            let open = self.frameworks.rows[offer.framework].open.get(&offer.member);
            offer.slots.keys().chain(open.filter(|_| offer.open))
        });
        offered.chain(agent.earmark.as_ref().map(|it| &it.demand)).any(|&other| {
            let other = &self.demands.rows[other];
            self.principal_of(other.framework).is_some_and(|it| it != own)
                && self.user_of(other, agent) == user
        })
    }

    /// Why the agent would refuse the task, if it would.
    pub(crate) fn user_conflict(
        &self,
        framework: FrameworkKey,
        agent: &Agent,
        task: &TaskSpec,
    ) -> Option<String> {
        let info = &agent.info;
        if !info.containment.one_principal_per_user || task.executor().is_some() {
            return None;
        }
        let user = user_on(info, task.command.user.as_deref());
        let owner = self.other_owner(framework, agent, user)?;
        Some(format!(
            "{} cannot contain tasks, and its user {user:?} belongs to {owner}",
            info.hostname
        ))
    }

    /// The task is being launched.
    pub(crate) fn assign_user(&mut self, agent: AgentKey, task: &TaskRecord) {
        let info = &mut self.agents.rows[agent].info;
        if let Some((user, principal)) = new_user_owner(info, task) {
            Arc::make_mut(info).containment.user_principals.insert(user, principal);
            self.gate.put(Record::Agent(info.clone()));
        }
    }

    /// An agent that registers does not know of the launches that have yet to reach it.
    pub(crate) fn add_pending_user_owners(&self, info: &mut AgentInfo) {
        let agent =
            self.agents.by_id.get(&info.id).filter(|_| info.containment.one_principal_per_user);
        for id in agent.into_iter().flat_map(|&it| self.agents.rows[it].live_tasks()) {
            let task = &self.tasks.rows[id];
            let claim =
                new_user_owner(info, &task.record).filter(|_| task.progress.started_at.is_none());
            info.containment.user_principals.extend(claim);
        }
    }
}
