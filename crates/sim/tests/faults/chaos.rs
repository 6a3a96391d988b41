//! What happens during the fault phase: faults, operators' commands and new work.

use std::time::Duration;

use allot_core::{Command, MaintenanceAction};
use allot_model::{RevocationMode, RoleUpdate};

use crate::env::{Coverage, parse};
use crate::framework::ROLES;
use crate::network::Peer;
use crate::program::Program;
use crate::world::World;

impl World {
    pub fn inject_fault(&mut self) {
        let (agent, framework) = (self.env.rng.usize(..self.agents.len()), self.any_framework());
        let env = &mut self.env;
        match env.rng.u32(..14) {
            0..4 => {
                let sessions = env.served_sessions();
                if let Some(session) = env.rng.choice(sessions) {
                    env.break_connection(session);
                }
            }
            4..7 => {
                let peers = [Peer::Agent(agent), Peer::Agent(agent), Peer::Framework(framework)];
                let (peer, until) = (env.pick(&peers), env.moment(500..15_000));
                env.partition(peer, until);
            }
            7..9 => self.agents[agent].crash(env, false),
            9 => self.agents[agent].crash(env, true),
            10..12 => self.master.crash(env),
            _ => {
                env.cover(Coverage::Failover);
                // Otherwise the old instance lives on until it is fenced.
                if env.one_in(2) {
                    self.frameworks[framework].die(env);
                }
                self.start_framework(self.frameworks[framework].info.name.clone().as_str());
            }
        }
    }

    pub fn give_command(&mut self) {
        let (agent, framework) = (self.env.rng.usize(..self.agents.len()), self.any_framework());
        let (env, framework) = (&mut self.env, &mut self.frameworks[framework]);
        let (name, role) = (format!("a{agent}"), parse(env.pick(&ROLES)));
        let command = match env.rng.u32(..20) {
            0..6 => {
                env.cover(Coverage::RoleChanged);
                let mut update = RoleUpdate::default();
                update.weight = Some(parse(env.pick(&["1", "3"])));
                update.guarantee = env.one_in(2).then(|| parse("cpus:3"));
                update.limit = env.one_in(4).then(|| parse("cpus:4"));
                (update.revocable, update.force) = (Some(!env.one_in(4)), true);
                Command::SetRole(role, update)
            }
            6 => Command::RemoveRole(role),
            7 => {
                env.cover(Coverage::Reserved);
                Command::Reserve { agent: name, role, resources: parse("cpus:1;mem:1GiB") }
            }
            8 => Command::SetRevocation(env.pick(&[RevocationMode::On, RevocationMode::Off])),
            9..12 => {
                let start_in = Duration::from_millis(env.rng.u64(..2000));
                let deadline = Some(env.rng.u64(..4000)).filter(|&it| it < 3000);
                let deadline = deadline.map(Duration::from_millis);
                maintain(name, MaintenanceAction::Drain { start_in, deadline })
            }
            12 => maintain(name, MaintenanceAction::Cordon),
            // The first agent stays, so that the work can be finished.
            13 if agent > 0 => maintain(name, MaintenanceAction::Gone { force: true }),
            13..16 => maintain(name, MaintenanceAction::Activate),
            16 => Command::TeardownFramework(framework.info.name.to_string()),
            17 => return framework.tear_down(env),
            _ => {
                let tasks: Vec<_> = framework.program.live_tasks().collect();
                let Some((id, _)) = env.rng.choice(tasks) else { return };
                Command::KillTask(id.to_string())
            }
        };
        self.master.command(env, command);
    }

    pub fn bring_work(&mut self) {
        let framework = self.any_framework();
        let action = if self.env.one_in(4) { Program::kill_one } else { Program::submit_some };
        self.frameworks[framework].act(&mut self.env, action);
    }

    /// Takes back the commands that could keep work waiting for ever.
    pub fn lift_restrictions(&mut self) {
        let Some(core) = &self.master.core else { return };
        let mut commands = Vec::new();
        for agent in core.list_agents(self.env.now, &Default::default()).items {
            let name = agent.info.id.to_string();
            for it in agent.reservations {
                commands.push(Command::Unreserve { agent: name.clone(), role: it.role });
            }
            commands.extend(agent.maintenance.map(|_| maintain(name, MaintenanceAction::Activate)));
        }
        let roles = core.list_roles(&Default::default()).items.into_iter();
        let roles = roles.filter(|it| it.settings != Default::default());
        commands.extend(roles.map(|it| Command::RemoveRole(it.name)));
        commands.into_iter().for_each(|command| self.master.command(&mut self.env, command));
    }

    /// One that is alive, if any is.
    fn any_framework(&mut self) -> usize {
        let alive: Vec<_> =
            (0..self.frameworks.len()).filter(|&it| self.frameworks[it].is_alive).collect();
        self.env.rng.choice(alive).unwrap_or(0)
    }
}

fn maintain(agent: String, action: MaintenanceAction) -> Command {
    Command::SetMaintenance { agents: vec![agent], action, reason: String::new() }
}
