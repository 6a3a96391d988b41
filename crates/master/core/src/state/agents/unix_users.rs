//! An agent's task users, and which principal owns each on an agent that cannot contain tasks.
//! There, a user belongs to the first principal whose task is launched as that user.

use std::sync::Arc;

use allot_model::Principal;
use allot_model::agent::{AgentInfo, TaskUsers};
use allot_model::records::{Record, TaskRecord};

use crate::state::State;
use crate::table::AgentKey;

/// The user that a task will run as. An agent uses its default for a user that it does not have.
pub(crate) fn user_on<'a>(info: &'a AgentInfo, named: Option<&'a str>) -> &'a str {
    named.filter(|it| info.task_users.contains(*it)).unwrap_or(&info.containment.default_user)
}

/// The user that this launch assigns to its principal, if that user has no owner yet.
fn new_user_owner(info: &AgentInfo, task: &TaskRecord) -> Option<(String, Principal)> {
    if !info.containment.one_principal_per_user || task.spec.executor().is_some() {
        return None;
    }
    let user = user_on(info, task.spec.command.user.as_deref());
    let is_unowned = !info.containment.user_principals.contains_key(user);
    task.principal.clone().filter(|_| is_unowned).map(|principal| (user.into(), principal))
}

impl State {
    /// Changes the users that a connected agent permits. Its tasks run on, whoever their user is.
    pub fn set_task_users(&mut self, agent: AgentKey, TaskUsers { names, default }: TaskUsers) {
        let before = &self.agents.rows[agent].info;
        let has_same_default = before.containment.default_user == default;
        if has_same_default && before.task_users == names {
            return;
        }
        // An empty list permits any user.
        let only_adds = !before.task_users.is_empty() && before.task_users.is_subset(&names);
        if !(only_adds && has_same_default) {
            self.withdraw_from_offer(agent, "its agent's task users have changed");
        }
        let info = &mut self.agents.rows[agent].info;
        let changed = Arc::make_mut(info);
        changed.task_users = names;
        changed.containment.default_user = default;
        self.gate.put(Record::Agent(info.clone()));
        self.agent_freed(agent);
    }

    /// Assigns the user of a task that is being launched.
    pub(in crate::state) fn assign_user(&mut self, agent: AgentKey, task: &TaskRecord) {
        let info = &mut self.agents.rows[agent].info;
        if let Some((user, principal)) = new_user_owner(info, task) {
            Arc::make_mut(info).containment.user_principals.insert(user, principal);
            self.gate.put(Record::Agent(info.clone()));
        }
    }

    /// Adds the owners from launches that have not yet reached an agent that is registering.
    pub fn add_pending_user_owners(&self, info: &mut AgentInfo) {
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
