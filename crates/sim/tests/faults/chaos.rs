//! What happens to a cluster while it is stormy: faults, operators' commands and new work.

use std::time::Duration;

use allot_core::{Command, MaintenanceAction};
use allot_model::{RevocationMode, RoleUpdate};

use crate::framework::ROLES;
use crate::network::Peer;
use crate::stage::{Seen, parse};
use crate::world::World;

impl World {
    pub fn inflict_fault(&mut self) {
        let (agent, framework) = (self.stage.dice.usize(..self.agents.len()), self.any_framework());
        let stage = &mut self.stage;
        match stage.dice.u32(..14) {
            0..4 => {
                let sessions = stage.served_sessions();
                if let Some(session) = stage.dice.choice(sessions) {
                    stage.break_connection(session);
                }
            }
            4..7 => {
                let peers = [Peer::Agent(agent), Peer::Agent(agent), Peer::Framework(framework)];
                let (peer, until) = (stage.pick(&peers), stage.moment(500..15_000));
                stage.partition(peer, until);
            }
            7..9 => self.agents[agent].crash(stage, false),
            9 => self.agents[agent].crash(stage, true),
            10..12 => self.master.crash(stage),
            _ => {
                stage.see(Seen::Failover);
                // Otherwise the old instance lives on until it is fenced.
                if stage.one_in(2) {
                    self.frameworks[framework].die(stage);
                }
                self.start_framework(self.frameworks[framework].info.name.clone().as_str());
            }
        }
    }

    pub fn give_command(&mut self) {
        let (agent, framework) = (self.stage.dice.usize(..self.agents.len()), self.any_framework());
        let (stage, framework) = (&mut self.stage, &mut self.frameworks[framework]);
        let (name, role) = (format!("a{agent}"), parse(stage.pick(&ROLES)));
        let command = match stage.dice.u32(..20) {
            0..6 => {
                stage.see(Seen::RoleChanged);
                let mut update = RoleUpdate::default();
                update.weight = Some(parse(stage.pick(&["1", "3"])));
                update.guarantee = stage.one_in(2).then(|| parse("cpus:3"));
                update.limit = stage.one_in(4).then(|| parse("cpus:4"));
                (update.revocable, update.force) = (Some(!stage.one_in(4)), true);
                Command::SetRole(role, update)
            }
            6 => Command::RemoveRole(role),
            7 => {
                stage.see(Seen::Reserved);
                Command::Reserve { agent: name, role, resources: parse("cpus:1;mem:1GiB") }
            }
            8 => Command::SetRevocation(stage.pick(&[RevocationMode::On, RevocationMode::Off])),
            9..12 => {
                let start_in = Duration::from_millis(stage.dice.u64(..2000));
                let deadline = Some(stage.dice.u64(..4000)).filter(|&it| it < 3000);
                let deadline = deadline.map(Duration::from_millis);
                maintain(name, MaintenanceAction::Drain { start_in, deadline })
            }
            12 => maintain(name, MaintenanceAction::Cordon),
            // The first agent stays, so that the work can be finished.
            13 if agent > 0 => maintain(name, MaintenanceAction::Gone { force: true }),
            13..16 => maintain(name, MaintenanceAction::Activate),
            16 => Command::TeardownFramework(framework.info.name.to_string()),
            17 => return framework.tear_down(stage),
            _ => {
                let tasks: Vec<_> = framework.tasks().collect();
                let Some((id, _)) = stage.dice.choice(tasks) else { return };
                Command::KillTask(id.to_string())
            }
        };
        self.master.command(stage, command);
    }

    pub fn bring_work(&mut self) {
        let framework = self.any_framework();
        match self.stage.one_in(4) {
            true => self.frameworks[framework].kill_one(&mut self.stage),
            false => self.frameworks[framework].submit_some(&mut self.stage),
        }
    }

    /// Takes back the commands that could keep work waiting for ever.
    pub fn lift_restrictions(&mut self) {
        let Some(core) = &self.master.core else { return };
        let mut commands = Vec::new();
        for agent in core.list_agents(self.stage.now, &Default::default()).items {
            let name = agent.info.id.to_string();
            for it in agent.reservations {
                commands.push(Command::Unreserve { agent: name.clone(), role: it.role });
            }
            commands.extend(agent.maintenance.map(|_| maintain(name, MaintenanceAction::Activate)));
        }
        let roles = core.list_roles(&Default::default()).items.into_iter();
        let roles = roles.filter(|it| it.settings != Default::default());
        commands.extend(roles.map(|it| Command::RemoveRole(it.name)));
        commands.into_iter().for_each(|command| self.master.command(&mut self.stage, command));
    }

    /// One that is alive, if any is.
    fn any_framework(&mut self) -> usize {
        let alive: Vec<_> =
            (0..self.frameworks.len()).filter(|&it| self.frameworks[it].is_alive).collect();
        self.stage.dice.choice(alive).unwrap_or(0)
    }
}

fn maintain(agent: String, action: MaintenanceAction) -> Command {
    Command::SetMaintenance { agents: vec![agent], action, reason: String::new() }
}
