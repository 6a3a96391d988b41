//! One run, in three phases: faults, then recovery until the master, the agents and the frameworks
//! agree, then finishing all work.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allot_core::views::TaskFilter;
use allot_core::{Command, Input};
use allot_model::{RoleUpdate, TaskState, Time};

use crate::agent::Agent;
use crate::checker::{Failure, Rule};
use crate::env::{Coverage, Env, PlantedBug, Step, parse};
use crate::framework::{Framework, ROLES};
use crate::master::{HEARTBEAT, Master};
use crate::network::Peer;
use crate::program::Program;

const FAULT_PHASE: Duration = Duration::from_secs(20);
/// Counted from the start. Most runs end long before.
const TIME_LIMIT: Duration = Duration::from_secs(300);
/// Far more than any run takes, so that one which spins fails.
const STEPS: u32 = 200_000;
const NAMES: [&str; 3] = ["f", "g", "h"];

pub struct World {
    pub env: Env,
    pub master: Master,
    pub agents: Vec<Agent>,
    /// Every instance that there has been.
    pub frameworks: Vec<Framework>,
    names: &'static [&'static str],
    /// The most milliseconds between two faults.
    fault_gap: u64,
    views_have_agreed: bool,
    is_over: bool,
}

impl World {
    pub fn new(seed: u64, bug: Option<PlantedBug>, traced: bool) -> Self {
        let mut env = Env::new(seed, bug, traced);
        let mut master = Master::new(&mut env);
        master.start(&mut env);
        for role in &ROLES[1..] {
            let mut update = RoleUpdate::default();
            update.revocable = Some(true);
            master.command(&mut env, Command::SetRole(parse(role), update));
        }
        let agents = (0..env.rng.usize(1..4)).map(|it| Agent::new(&mut env, it)).collect();
        env.after(0..1, Step::Inspect);
        env.after(1..500, Step::Work);
        env.after(1000..4000, Step::Fault);
        env.after(1000..4000, Step::Command);
        Self {
            names: &NAMES[..env.rng.usize(2..4)],
            fault_gap: env.pick(&[1500, 4000, 10_000]),
            env,
            master,
            agents,
            frameworks: Vec::new(),
            views_have_agreed: false,
            is_over: false,
        }
    }

    pub fn run(mut self) -> Result<BTreeMap<Coverage, u64>, Failure> {
        for _ in 0..STEPS {
            match self.env.advance(self.master.deadline()) {
                Some(step) => self.take(step),
                None => self.master.handle(&mut self.env, Input::Tick),
            }
            if let Some(failure) = self.env.checker.failure.take() {
                return Err(failure);
            }
            if self.is_over {
                return Ok(self.env.coverage);
            }
        }
        Err(Failure { rule: Rule::Converges, detail: format!("still busy after {STEPS} steps") })
    }

    pub fn start_framework(&mut self, name: &str) {
        self.frameworks.push(Framework::new(&mut self.env, self.frameworks.len(), name));
    }

    fn take(&mut self, step: Step) {
        let env = &mut self.env;
        match step {
            Step::ToMaster(session, message) => {
                if env.reaches_master(session, &message) {
                    self.master.handle(env, message.into_input(session));
                }
            }
            Step::ToPeer(session, message) if !env.reaches_peer(session, &message) => {}
            Step::ToPeer(session, message) => match env.connection(session).peer {
                Peer::Agent(it) => self.agents[it].receive(env, session, message),
                Peer::Framework(it) => self.frameworks[it].receive(env, session, message),
            },
            Step::Synced(epoch) => self.master.synced(env, epoch),
            Step::Tick(epoch) => self.master.tick(env, epoch),
            Step::MasterStarts => self.master.start(env),
            Step::Agent(it, timer) => self.agents[it].wake(env, timer),
            Step::Framework(it, timer) => self.frameworks[it].wake(env, timer),
            Step::Inspect => self.inspect(),
            Step::Fault | Step::Command | Step::Work if !env.faults_enabled => {}
            Step::Fault => {
                env.after(0..self.fault_gap, step);
                self.inject_fault();
            }
            Step::Command => {
                env.after(0..6000, step);
                self.give_command();
            }
            Step::Work => {
                env.after(0..4000, step);
                self.bring_work();
            }
        }
    }

    fn inspect(&mut self) {
        self.env.at(self.env.now + HEARTBEAT, Step::Inspect);
        self.master.send_heartbeats(&mut self.env);
        // As a service manager would.
        for name in self.names {
            if !self.frameworks.iter().any(|it| it.is_alive && it.info.name.as_str() == *name) {
                self.start_framework(name);
            }
        }
        let age = self.env.now.since(Time::default());
        if age < FAULT_PHASE {
            return;
        }
        self.env.faults_enabled = false;
        let mut result = self.compare_views();
        self.views_have_agreed |= result.is_ok();
        if self.views_have_agreed {
            result = result.and_then(|()| self.check_all_is_done());
            self.lift_restrictions();
            self.frameworks.iter_mut().for_each(|it| it.act(&mut self.env, Program::wind_down));
        }
        match result {
            Ok(()) => self.is_over = true,
            Err(why) if age >= TIME_LIMIT => self.env.checker.fail(Rule::Converges, why),
            Err(why) => self.env.trace(|| format!("not settled: {why}")),
        }
    }

    /// Everybody is connected, and has the same tasks running in the same places.
    fn compare_views(&self) -> Result<(), String> {
        let core = self.master.core.as_ref().ok_or("the master is down")?;
        let frameworks = || self.frameworks.iter().filter(|it| it.is_alive);
        if !self.agents.iter().all(|it| it.is_registered() || it.is_gone)
            || !frameworks().all(Framework::is_ready)
            || frameworks().count() != self.names.len()
        {
            return Err("somebody is not connected, or not fenced".into());
        }
        let filter = TaskFilter { framework: None, live_only: true };
        let live = core.list_tasks(&filter, &Default::default()).items;

        let placed: BTreeSet<_> =
            live.iter().map(|it| (&it.record.agent, &it.record.spec.id)).collect();
        let agents = || self.agents.iter();
        let running =
            agents().flat_map(|it| it.host.running().map(|id| (&it.info.id, id))).collect();
        let held = agents().flat_map(|it| it.held().map(|id| (&it.info.id, id))).collect();
        if placed != running || placed != held {
            return Err(format!("the master has {placed:?}; agents run {running:?} of {held:?}"));
        }

        let states: BTreeSet<_> = (live.iter())
            .map(|it| (&it.record.framework_name, (&it.record.spec.id, it.status.state)))
            .collect();
        let known =
            frameworks().flat_map(|it| it.program.live_tasks().map(|task| (&it.info.name, task)));
        let known: BTreeSet<_> = known.collect();
        if states != known || live.iter().any(|it| it.status.state != TaskState::Running) {
            return Err(format!("the master has {states:?}; frameworks have {known:?}"));
        }
        Ok(())
    }

    fn check_all_is_done(&self) -> Result<(), String> {
        let status = self.master.core.as_ref().ok_or("the master is down")?.status();
        if let Some(busy) = self.frameworks.iter().find(|it| it.is_alive && !it.is_idle()) {
            return Err(format!("framework {} still has tasks", busy.info.name));
        }
        if status.waiting_tasks > 0 {
            return Err(format!("{} tasks wait at the master", status.waiting_tasks));
        }
        if let Some(id) = self.env.checker.unreported_ends().next() {
            return Err(format!("the end of {id} has not reached its framework"));
        }
        let is_at_rest = status.capacity.free == status.capacity.in_service()
            && status.frameworks == self.names.len() as u64
            && status.revocations == 0
            && self.master.is_idle();
        if is_at_rest { Ok(()) } else { Err(format!("the master is not at rest: {status:?}")) }
    }
}
