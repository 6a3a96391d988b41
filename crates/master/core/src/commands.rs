//! Operators' commands: each is checked, carried out, and put in the journal with who gave it.

use std::sync::Arc;

use allot_model::records::{Record, RecordKey};
use allot_model::{Grant, Reason, Refusal};

use crate::access::listed;
use crate::views::ClusterEvent;
use crate::{Command, Core, Done, MaintenanceAction};

impl Core {
    pub(crate) fn on_command(&mut self, command: Command) -> Result<Done, Refusal> {
        let (grant, command): (Option<Arc<Grant>>, _) = match command {
            Command::As(grant, command) => (Some(grant), *command),
            command => (None, command),
        };
        grant.iter().try_for_each(|grant| self.check_command(grant, &command))?;
        let described = describe_command(&command);
        let done = self.run_command(command)?;
        if let Some((what, description)) = described {
            let principal = grant.map(|it| it.principal.clone());
            let who = principal.as_ref().map_or("an operator", |it| it.as_str());
            let event = ClusterEvent::new("admin", what, format!("{who} {description}"));
            self.event_log.add(self.now, ClusterEvent { principal, ..event });
        }
        Ok(done)
    }

    fn run_command(&mut self, command: Command) -> Result<Done, Refusal> {
        match command {
            Command::KillTask(task) => {
                let id = self.task_named(&task)?;
                self.kill(&id, Reason::KilledByOperator);
                Ok(Done::Task(id))
            }
            Command::TeardownFramework(name) => {
                let framework = self.framework_named(&name)?;
                let id = self.frameworks.rows[framework].record.id.clone();
                self.tear_down_for_operator(framework);
                Ok(Done::Framework(id))
            }
            Command::SetRole(role, update) => self.set_role(&role, &update).map(Done::Role),
            Command::SetRevocation(mode) => {
                self.set_revocation_mode(mode);
                Ok(Done::RevocationMode)
            }
            Command::SetMaintenance { agents, action, reason } => {
                self.set_maintenance(&agents, action, reason).map(Done::Agents)
            }
            Command::RemoveRole(role) => self.remove_role(&role).map(Done::Role),
            Command::Reserve { agent, role, resources } => {
                self.reserve(&agent, role, resources).map(Done::Agent)
            }
            Command::Unreserve { agent, role } => self.unreserve(&agent, &role).map(Done::Agent),
            Command::ChangeReservations { agent, changes } => {
                self.change_reservations(&agent, &changes).map(|()| Done::Agent(agent))
            }
            Command::AnswerAndReserve { session, answer, changes } => {
                self.answer_and_reserve(session, *answer, &changes).map(Done::Agent)
            }
            Command::StoreToken { token, in_place_of, .. } => {
                in_place_of.into_iter().for_each(|id| self.gate.delete(RecordKey::Token(id)));
                if !token.revoked {
                    self.principals.shut_out.remove(&token.grant.principal);
                }
                self.gate.put(Record::Token(token));
                Ok(Done::Recorded)
            }
            Command::JoinAgent { credential, cluster } => {
                self.join_agent(*credential, cluster).map(|()| Done::Recorded)
            }
            Command::ShutOutAgents { agents, reason, join_tokens, keep_join_tokens } => {
                let done = self.shut_out_agents(&agents, reason, join_tokens, keep_join_tokens)?;
                Ok(Done::AgentsShutOut(Box::new(done)))
            }
            Command::ShutOutPrincipal { principal, tokens, longest_grace } => {
                let done = self.shut_out_principal(principal, tokens, longest_grace)?;
                Ok(Done::PrincipalShutOut(Box::new(done)))
            }
            Command::Log { .. } => Ok(Done::Recorded),
            Command::As(..) => self.on_command(command),
        }
    }
}

/// One word for the event, and the rest of a sentence that begins with who did it.
fn describe_command(command: &Command) -> Option<(&'static str, String)> {
    Some(match command {
        Command::KillTask(task) => ("kill", format!("killed task {task}")),
        Command::TeardownFramework(name) => ("teardown", format!("tore down framework {name}")),
        Command::SetRole(role, it) => {
            let settings = [
                it.weight.map(|it| format!(" weight={it}")),
                it.guarantee.as_ref().map(|it| format!(" guarantee={it}")),
                it.limit.as_ref().map(|it| format!(" limit={it}")),
                it.revocable.map(|it| format!(" revocable={it}")),
            ];
            (
                "set_role",
                format!("set role {role}{}", String::from_iter(settings.into_iter().flatten())),
            )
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
            (
                what,
                format!(
                    "{verb} the {} token {} of {}",
                    token.grant.kind, token.id, token.grant.principal
                ),
            )
        }
        Command::Log { what, description } => (what, description.clone()),
        Command::As(..) | Command::JoinAgent { .. } => return None,
    })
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
