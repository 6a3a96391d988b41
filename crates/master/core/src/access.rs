//! What a principal may do with frameworks and tasks, and how many of each it may have.
//!
//! Which calls a kind of token may make at all is the shell's to decide. A caller that comes with
//! no grant, on a master without credentials, may do anything.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use allot_model::scheduler::{Claim, Subscribe, Verdict};
use allot_model::{Grant, Principal, Refusal, RefusalKind, TaskId, TaskSpec, TokenKind};

use crate::table::FrameworkKey;
use crate::tasks::Task;
use crate::{Command, Core, SessionId};

#[derive(Default)]
pub(crate) struct Principals {
    /// Of the sessions that have yet to subscribe.
    pub grants: BTreeMap<SessionId, Arc<Grant>>,
    /// None is zero.
    pub usage: BTreeMap<Principal, PrincipalUsage>,
    /// Shut out under this leader, and given no token since. Calls that were let in before that may
    /// still arrive, and must start nothing.
    pub shut_out: BTreeSet<Principal>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct PrincipalUsage {
    pub frameworks: u64,
    pub live_tasks: u64,
}

impl Principals {
    pub fn change(
        &mut self,
        principal: Option<&Principal>,
        change: impl FnOnce(&mut PrincipalUsage),
    ) {
        let Some(principal) = principal else { return };
        let usage = self.usage.entry(principal.clone()).or_default();
        change(usage);
        if *usage == PrincipalUsage::default() {
            self.usage.remove(principal);
        }
    }

    fn of(&self, principal: &Principal) -> PrincipalUsage {
        self.usage.get(principal).copied().unwrap_or_default()
    }
}

fn deny<T>(message: String) -> Result<T, Refusal> {
    Err(Refusal::new(RefusalKind::Denied, message))
}

pub(crate) fn listed(names: &[impl ToString]) -> String {
    names.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}

impl Core {
    pub(crate) fn check_subscriber(&self, grant: &Grant, call: &Subscribe) -> Result<(), Refusal> {
        let (principal, name) = (&grant.principal, &call.info.name);
        // A framework that resumes is told that it was torn down.
        if self.principals.shut_out.contains(principal) && !matches!(call.claim, Claim::Resume(_)) {
            return deny(format!("an admin has shut {principal} out"));
        }
        if let Some(role) = call.info.roles.iter().find(|role| !grant.allows_role(role)) {
            let own = listed(&grant.roles);
            return deny(format!(
                "the token of {principal} is not for the role {role}; it is for {own}"
            ));
        }
        match self.frameworks.by_name.get(name).map(|&it| &self.frameworks.rows[it].record) {
            Some(holder) if grant.rules_over(holder.principal.as_ref()) => Ok(()),
            // It ran before the cluster had credentials, and only it knows its instance's id.
            Some(holder) if holder.principal.is_none() && holder.instance == call.instance => {
                Ok(())
            }
            Some(_) => {
                deny(format!("framework {name} belongs to another principal; choose another name"))
            }
            None if self.principals.of(principal).frameworks >= self.settings.max_frameworks => {
                deny(format!(
                    "{principal} has its limit of {} frameworks; tear down those that are done",
                    self.settings.max_frameworks
                ))
            }
            None => Ok(()),
        }
    }

    /// A framework belongs to the first principal to have it. Says whether that is new.
    pub(crate) fn give_owner(
        &mut self,
        framework: FrameworkKey,
        principal: Option<Principal>,
    ) -> bool {
        let row = &mut self.frameworks.rows[framework];
        let is_new = row.record.principal.is_none() && principal.is_some();
        if is_new {
            self.principals.change(principal.as_ref(), |it| {
                it.frameworks += 1;
                it.live_tasks += row.live_tasks;
            });
            row.record.principal = principal;
        }
        is_new
    }

    pub(crate) fn count_live_task(&mut self, framework: FrameworkKey, added: bool) {
        let count = |count: &mut u64| *count = if added { *count + 1 } else { *count - 1 };
        let row = &mut self.frameworks.rows[framework];
        count(&mut row.live_tasks);
        count(&mut self.tasks.live);
        self.principals.change(row.record.principal.as_ref(), |it| count(&mut it.live_tasks));
    }

    /// Gives the task its token's default user, if it names none.
    pub(crate) fn check_launch_access(
        &self,
        framework: FrameworkKey,
        task: &mut TaskSpec,
    ) -> Result<(), Verdict> {
        if task.executor().is_none() || task.command.user.is_some() {
            self.check_user(framework, &mut task.command.user).map_err(Verdict::Invalid)?;
        }
        self.task_limit_reached(framework).map_or(Ok(()), |why| Err(Verdict::Dropped(why)))
    }

    /// Checks that the framework's token allows the user, and fills in its default if there is none.
    pub(crate) fn check_user(
        &self,
        framework: FrameworkKey,
        user: &mut Option<String>,
    ) -> Result<(), String> {
        let grant = self.frameworks.rows[framework].grant.as_ref();
        let Some(grant) = grant.filter(|it| it.kind != TokenKind::Admin) else { return Ok(()) };
        match user {
            None => *user = grant.task_users.first().cloned(),
            Some(user) if !grant.task_users.contains(user) => {
                let own = match &grant.task_users[..] {
                    [] => "name no user".into(),
                    users => format!("it may use {}", listed(users)),
                };
                let principal = &grant.principal;
                return Err(format!(
                    "the token of {principal} may not run tasks as {user:?}; {own}"
                ));
            }
            Some(_) => {}
        }
        Ok(())
    }

    /// A task from before the cluster had credentials goes with its framework.
    fn owner_of<'a>(&'a self, task: &'a Task) -> Option<&'a Principal> {
        let framework = || self.frameworks.rows[task.framework?].record.principal.as_ref();
        task.record.principal.as_ref().or_else(framework)
    }

    /// Refuses unless the task is the grant's own, or the grant an admin's.
    fn check_task_owner(&self, grant: &Grant, id: &TaskId) -> Result<(), Refusal> {
        match self.tasks.rows.get(id) {
            Some(task) if !grant.rules_over(self.owner_of(task)) => {
                deny(format!("task {id} belongs to another principal than {}", grant.principal))
            }
            _ => Ok(()),
        }
    }

    /// The same, for its output and files. An agent keeps
    /// those for longer than the master keeps an id, so they are this task's only once it has run.
    pub fn check_sandbox_owner(&self, grant: &Grant, id: &TaskId) -> Result<(), Refusal> {
        self.check_task_owner(grant, id)?;
        let Some(progress) = self.tasks.rows.get(id).map(|it| &it.progress) else { return Ok(()) };
        // An agent that refuses a task reports its output too, as empty.
        let has_written = progress.latest.output_bytes.is_some_and(|bytes| bytes != 0);
        if progress.started_at.is_some() || has_written {
            Ok(())
        } else if progress.latest.state.is_ended() {
            Err(Refusal::new(RefusalKind::NotFound, format!("task {id} never started")))
        } else {
            Err(Refusal::new(RefusalKind::Busy, format!("task {id} has not started yet")))
        }
    }

    /// Says so if the framework's principal may have no more live tasks.
    pub(crate) fn task_limit_reached(&self, framework: FrameworkKey) -> Option<String> {
        let (owner, most) =
            (&self.frameworks.rows[framework].record.principal, self.settings.max_live_tasks);
        let principal = owner.as_ref().filter(|it| self.principals.of(it).live_tasks >= most)?;
        Some(format!("{principal} has its limit of {most} live tasks"))
    }

    pub(crate) fn check_command(&self, grant: &Grant, command: &Command) -> Result<(), Refusal> {
        match command {
            _ if grant.kind == TokenKind::Admin => Ok(()),
            Command::KillTask(task) => self.check_task_owner(grant, &self.task_named(task)?),
            Command::TeardownFramework(name) => {
                let record = &self.frameworks.rows[self.framework_named(name)?].record;
                match grant.rules_over(record.principal.as_ref()) {
                    true => Ok(()),
                    false => deny(format!(
                        "framework {name} belongs to another principal than {}",
                        grant.principal
                    )),
                }
            }
            _ => deny("only an admin's token may do this".into()),
        }
    }
}
