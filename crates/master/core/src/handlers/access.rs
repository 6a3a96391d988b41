//! What a principal may do with frameworks and tasks.
//!
//! The shell decides which calls a kind of token may make at all. On a master without credentials a
//! caller has no grant, and may do anything.

use allot_model::scheduler::{Subscribe, SubscribeMode, Verdict};
use allot_model::{Grant, Principal, Refusal, RefusalKind, TaskId, TaskSpec, TokenKind};

use crate::io::Command;
use crate::reads::{framework_named, task_named};
use crate::state::{State, Task};
use crate::table::FrameworkKey;

fn deny<T>(message: String) -> Result<T, Refusal> {
    Err(Refusal::new(RefusalKind::Denied, message))
}

pub(super) fn listed(names: &[impl ToString]) -> String {
    names.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}

pub(super) fn check_subscriber(
    state: &State,
    grant: &Grant,
    call: &Subscribe,
) -> Result<(), Refusal> {
    let principal = &grant.principal;
    let name = &call.info.name;
    // A framework that resumes is told instead that it was torn down.
    if state.principals().shut_out.contains(principal)
        && !matches!(call.claim, SubscribeMode::Resume(_))
    {
        return deny(format!("an admin has shut {principal} out"));
    }
    if let Some(role) = call.info.roles.iter().find(|role| !grant.allows_role(role)) {
        let own = listed(&grant.roles);
        return deny(format!(
            "the token of {principal} is not for the role {role}; it is for {own}"
        ));
    }
    match state.frameworks().by_name.get(name).map(|&it| &state.framework(it).record) {
        Some(holder) if grant.may_manage(holder.principal.as_ref()) => Ok(()),
        // It has run since before the cluster had credentials. Only it knows its instance id.
        Some(holder) if holder.principal.is_none() && holder.instance == call.instance => Ok(()),
        Some(_) => {
            deny(format!("framework {name} belongs to another principal; choose another name"))
        }
        None if state.principals().of(principal).frameworks >= state.settings().max_frameworks => {
            deny(format!(
                "{principal} has its limit of {} frameworks; tear down those that are done",
                state.settings().max_frameworks
            ))
        }
        None => Ok(()),
    }
}

/// Checks the task's user, its secrets and the principal's limit. It fills in the token's default
/// user.
pub(super) fn check_launch_access(
    state: &State,
    framework: FrameworkKey,
    task: &mut TaskSpec,
) -> Result<(), Verdict> {
    if task.executor().is_none() || task.command.user.is_some() {
        check_user(state, framework, &mut task.command.user).map_err(Verdict::Invalid)?;
    }
    // The secrets are those of the framework's owner, even if an admin has taken it over.
    let owner = state.framework(framework).record.principal.as_ref();
    if let Some(name) = task.secret_names().find(|name| state.secrets().get(owner, name).is_none())
    {
        return Err(Verdict::Invalid(allot_model::unknown_secret(owner, name, false).to_string()));
    }
    state.task_limit_reached(framework).map_or(Ok(()), |why| Err(Verdict::Dropped(why)))
}

/// Checks that the framework's token allows the user, and fills in its default if there is none.
pub(super) fn check_user(
    state: &State,
    framework: FrameworkKey,
    user: &mut Option<String>,
) -> Result<(), String> {
    let grant = state.framework(framework).grant.as_ref();
    let Some(grant) = grant.filter(|it| it.kind != TokenKind::Admin) else { return Ok(()) };
    match user {
        None => *user = grant.task_users.first().cloned(),
        Some(user) if !grant.task_users.contains(user) => {
            let own = match &grant.task_users[..] {
                [] => "name no user".into(),
                users => format!("it may use {}", listed(users)),
            };
            let principal = &grant.principal;
            return Err(format!("the token of {principal} may not run tasks as {user:?}; {own}"));
        }
        Some(_) => {}
    }
    Ok(())
}

/// A task from before the cluster had credentials belongs to its framework's owner.
fn owner_of<'a>(state: &'a State, task: &'a Task) -> Option<&'a Principal> {
    let framework = || state.framework(task.framework?).record.principal.as_ref();
    task.record.principal.as_ref().or_else(framework)
}

/// Refuses unless the task belongs to the grant's principal, or the grant is an admin's.
fn check_task_owner(state: &State, grant: &Grant, id: &TaskId) -> Result<(), Refusal> {
    match state.tasks().get(id) {
        Some(task) if !grant.may_manage(owner_of(state, task)) => {
            deny(format!("task {id} does not belong to {}", grant.principal))
        }
        _ => Ok(()),
    }
}

/// An agent keeps a sandbox for longer than the master remembers the task's id. So until this task
/// has started, a sandbox with its id may be somebody else's.
pub(crate) fn check_sandbox_owner(
    state: &State,
    grant: &Grant,
    id: &TaskId,
) -> Result<(), Refusal> {
    check_task_owner(state, grant, id)?;
    let Some(progress) = state.tasks().get(id).map(|it| &it.progress) else { return Ok(()) };
    // An agent that refuses a task also reports its output, with a size of zero.
    let has_written = progress.latest.output_bytes.is_some_and(|bytes| bytes != 0);
    if progress.started_at.is_some() || has_written {
        Ok(())
    } else if progress.latest.state.is_ended() {
        Err(Refusal::new(RefusalKind::NotFound, format!("task {id} never started")))
    } else {
        Err(Refusal::new(RefusalKind::Busy, format!("task {id} has not started yet")))
    }
}

/// Whether the task is still alive. It is refused if it has yet to start, or belongs to another.
pub(crate) fn check_entry(
    state: &State,
    grant: Option<&Grant>,
    id: &TaskId,
) -> Result<bool, Refusal> {
    grant.into_iter().try_for_each(|grant| check_task_owner(state, grant, id))?;
    match state.tasks().get(id) {
        None => Err(Refusal::new(RefusalKind::NotFound, format!("no task has the id {id}"))),
        Some(task) if task.state().is_ended() => Ok(false),
        Some(task) if task.progress.started_at.is_some() => Ok(true),
        Some(_) => Err(Refusal::new(RefusalKind::Busy, format!("task {id} has not started yet"))),
    }
}

pub(super) fn check_command(
    state: &State,
    grant: &Grant,
    command: &Command,
) -> Result<(), Refusal> {
    match command {
        _ if grant.kind == TokenKind::Admin => Ok(()),
        Command::SetSecret(secret) if grant.may_manage(secret.owner.as_ref()) => Ok(()),
        Command::RemoveSecret { owner, .. } if grant.may_manage(owner.as_ref()) => Ok(()),
        Command::Volume(command) => super::volumes::check_volume_owner(grant, command),
        Command::KillTask(task) => check_task_owner(state, grant, &task_named(state, task)?),
        Command::Exec { task, .. } => check_task_owner(state, grant, task),
        Command::TeardownFramework(name) => {
            let record = &state.framework(framework_named(state, name)?).record;
            if grant.may_manage(record.principal.as_ref()) {
                return Ok(());
            }
            deny(format!("framework {name} does not belong to {}", grant.principal))
        }
        _ => deny("only an admin's token may do this".into()),
    }
}
