//! Operators' commands. Each is checked, carried out, and put in the event log with who gave it.

use std::sync::Arc;

use allot_model::{Grant, Principal, Reason, Refusal, SecretName};

use super::access::{check_command, listed};
use super::extension::answer_and_reserve;
use super::maintenance::set_maintenance;
use super::registration::join_agent;
use super::reservations::{change_reservations, reserve, unreserve};
use super::roles::{remove_role, set_role};
use super::shut_out::{shut_out_agents, shut_out_principal};
use super::volumes::change_volume;
use crate::io::{Command, Done, MaintenanceAction};
use crate::reads::{framework_named, task_named};
use crate::state::State;
use crate::views::ClusterEvent;

pub(super) fn on_command(state: &mut State, command: Command) -> Result<Done, Refusal> {
    let (grant, command): (Option<Arc<Grant>>, _) = match command {
        Command::As(grant, command) => (Some(grant), *command),
        command => (None, command),
    };
    grant.iter().try_for_each(|grant| check_command(state, grant, &command))?;
    let described = describe_command(&command);
    let entered = match &command {
        Command::Exec { task, .. } => state.tasks().get(task).map(|it| it.record.clone()),
        _ => None,
    };
    let done = run_command(state, command)?;
    if let Some((what, description)) = described {
        let principal = grant.map(|it| it.principal.clone());
        let who = principal.as_ref().map_or("an operator", |it| it.as_str());
        let event = ClusterEvent::new("admin", what, format!("{who} {description}"));
        let event = entered.iter().fold(event, |event, task| event.about(task));
        state.log(ClusterEvent { principal, ..event });
    }
    Ok(done)
}

fn run_command(state: &mut State, command: Command) -> Result<Done, Refusal> {
    match command {
        Command::KillTask(task) => {
            let id = task_named(state, &task)?;
            state.kill(&id, Reason::KilledByOperator);
            Ok(Done::Task(id))
        }
        Command::TeardownFramework(name) => {
            let framework = framework_named(state, &name)?;
            let id = state.framework(framework).record.id.clone();
            state.tear_down_for_operator(framework);
            Ok(Done::Framework(id))
        }
        Command::SetRole(role, update) => set_role(state, &role, &update).map(Done::Role),
        Command::SetRevocation(mode) => {
            state.set_revocation_mode(mode);
            Ok(Done::RevocationMode)
        }
        Command::SetMaintenance { agents, action, reason } => {
            set_maintenance(state, &agents, action, reason).map(Done::Agents)
        }
        Command::Volume(command) => change_volume(state, command),
        Command::RemoveRole(role) => remove_role(state, &role).map(Done::Role),
        Command::Reserve { agent, role, resources } => {
            reserve(state, &agent, role, resources).map(Done::Agent)
        }
        Command::Unreserve { agent, role } => unreserve(state, &agent, &role).map(Done::Agent),
        Command::ChangeReservations { agent, changes } => {
            change_reservations(state, &agent, &changes).map(|()| Done::Agent(agent))
        }
        Command::AnswerAndReserve { session, answer, changes } => {
            answer_and_reserve(state, session, *answer, &changes).map(Done::Agent)
        }
        Command::StoreToken { token, in_place_of, .. } => {
            in_place_of.into_iter().for_each(|id| state.delete_token(id));
            state.store_token(token);
            Ok(Done::Recorded)
        }
        Command::EndSession(token) => {
            state.store_ended_sessions(token);
            Ok(Done::Recorded)
        }
        Command::JoinAgent { credential, cluster } => {
            join_agent(state, *credential, cluster).map(|()| Done::Recorded)
        }
        Command::ShutOutAgents { agents, reason, join_tokens, keep_join_tokens } => {
            let done = shut_out_agents(state, &agents, reason, join_tokens, keep_join_tokens)?;
            Ok(Done::AgentsShutOut(Box::new(done)))
        }
        Command::ShutOutPrincipal { principal, tokens, longest_grace } => {
            let done = shut_out_principal(state, principal, tokens, longest_grace)?;
            Ok(Done::PrincipalShutOut(Box::new(done)))
        }
        Command::SetSecret(secret) => Ok(state.set_secret(secret).map(|()| Done::Recorded)?),
        Command::RemoveSecret { owner, name } => state.remove_secret(owner, name).map(Done::Secret),
        Command::Log { .. } | Command::Exec { .. } => Ok(Done::Recorded),
        Command::As(..) => on_command(state, command),
    }
}

/// The kind of event, and the rest of a sentence that begins with who gave the command.
fn describe_command(command: &Command) -> Option<(&'static str, String)> {
    Some(match command {
        Command::KillTask(task) => ("kill", format!("killed task {task}")),
        Command::Exec { task, program } => ("exec", format!("ran {program:?} in task {task}")),
        Command::TeardownFramework(name) => ("teardown", format!("tore down framework {name}")),
        Command::SetRole(role, it) => {
            let settings = [
                it.weight.map(|it| format!(" weight={it}")),
                it.guarantee.as_ref().map(|it| format!(" guarantee={it}")),
                it.limit.as_ref().map(|it| format!(" limit={it}")),
                it.revocable.map(|it| format!(" revocable={it}")),
            ];
            let settings: String = settings.into_iter().flatten().collect();
            ("set_role", format!("set role {role}{settings}"))
        }
        Command::RemoveRole(role) => ("remove_role", format!("removed role {role}")),
        Command::Reserve { agent, role, resources } => {
            ("reserve", format!("reserved {resources} on {agent} for {role}"))
        }
        Command::Unreserve { agent, role } => {
            ("unreserve", format!("removed the reservation on {agent} for {role}"))
        }
        Command::ChangeReservations { agent, changes } => {
            ("reserve", format!("{} on {agent}", listed(changes)))
        }
        Command::AnswerAndReserve { answer, changes, .. } => {
            ("reserve", format!("{} out of offer {}", listed(changes), answer.accept.offer))
        }
        Command::SetRevocation(mode) => ("set_revocation", format!("set revocation to {mode}")),
        Command::SetMaintenance { agents, action, .. } => {
            let (what, verb) = match action {
                MaintenanceAction::Activate => ("activate", "activated"),
                MaintenanceAction::Cordon => ("cordon", "cordoned"),
                MaintenanceAction::Drain { .. } | MaintenanceAction::DrainDuring(_) => {
                    ("drain", "ordered a drain of")
                }
                MaintenanceAction::Gone { .. } => ("gone", "marked as gone"),
            };
            (what, format!("{verb} {}", some_of(agents)?))
        }
        Command::ShutOutAgents { agents, .. } => {
            ("shut_out_agent", format!("shut out {}", some_of(agents)?))
        }
        Command::ShutOutPrincipal { principal, .. } => {
            ("shut_out_principal", format!("shut out principal {principal}"))
        }
        Command::StoreToken { token, is_new, .. } => {
            let (what, verb) = match (is_new, token.revoked) {
                (true, _) => ("create_token", "created"),
                (false, true) => ("revoke_token", "revoked"),
                (false, false) => ("expire_token", "set an end to"),
            };
            let Grant { kind, principal, .. } = &*token.grant;
            (what, format!("{verb} the {kind} token {} of {principal}", token.id))
        }
        Command::SetSecret(it) => ("set_secret", format!("set {}", secret(&it.owner, &it.name))),
        Command::RemoveSecret { owner, name } => {
            ("remove_secret", format!("removed {}", secret(owner, name)))
        }
        // Every tenant can read events, and a volume's name is its owner's affair.
        Command::Volume(_) => return None,
        Command::Log { what, description } => (what, description.clone()),
        Command::As(..) | Command::JoinAgent { .. } | Command::EndSession(_) => return None,
    })
}

fn secret(owner: &Option<Principal>, name: &SecretName) -> String {
    owner.as_ref().map_or(format!("secret {name}"), |owner| format!("secret {name} of {owner}"))
}

fn some_of(agents: &[String]) -> Option<String> {
    match agents {
        [] => None,
        [first, rest @ ..] if rest.len() > 4 => {
            Some(format!("{first} and {} more agents", rest.len()))
        }
        all => Some(all.join(", ")),
    }
}
