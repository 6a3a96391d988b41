//! One run: a storm, then calm until all views agree, then the end of all work.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allot_core::views::TaskFilter;
use allot_core::{Command, Input};
use allot_model::{RoleUpdate, TaskState, Time};

use crate::agent::Agent;
use crate::framework::{Framework, ROLES};
use crate::master::{HEARTBEAT, Master};
use crate::network::Peer;
use crate::referee::{Failure, Rule};
use crate::stage::{Plant, Seen, Stage, Step, parse};

const STORM: Duration = Duration::from_secs(20);
/// Since the start. A run ends as soon as it has settled, which most do long before.
const PATIENCE: Duration = Duration::from_secs(300);
/// Far more than any run takes, so that one which spins fails.
const STEPS: u32 = 200_000;
const NAMES: [&str; 3] = ["f", "g", "h"];

pub struct World {
    pub stage: Stage,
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
    pub fn new(seed: u64, plant: Option<Plant>, traced: bool) -> Self {
        let mut stage = Stage::new(seed, plant, traced);
        let mut master = Master::new(&mut stage);
        master.start(&mut stage);
        for role in &ROLES[1..] {
            let mut update = RoleUpdate::default();
            update.revocable = Some(true);
            master.command(&mut stage, Command::SetRole(parse(role), update));
        }
        let agents = (0..stage.dice.usize(1..4)).map(|it| Agent::new(&mut stage, it)).collect();
        stage.after(0..1, Step::Inspect);
        stage.after(1..500, Step::Work);
        stage.after(1000..4000, Step::Fault);
        stage.after(1000..4000, Step::Command);
        Self {
            names: &NAMES[..stage.dice.usize(2..4)],
            fault_gap: stage.pick(&[1500, 4000, 10_000]),
            stage,
            master,
            agents,
            frameworks: Vec::new(),
            views_have_agreed: false,
            is_over: false,
        }
    }

    pub fn run(mut self) -> Result<BTreeMap<Seen, u64>, Failure> {
        for _ in 0..STEPS {
            match self.stage.advance(self.master.deadline()) {
                Some(step) => self.take(step),
                None => self.master.handle(&mut self.stage, Input::Tick),
            }
            if let Some(failure) = self.stage.referee.failure.take() {
                return Err(failure);
            }
            if self.is_over {
                return Ok(self.stage.seen);
            }
        }
        Err(Failure { rule: Rule::Settles, detail: format!("still busy after {STEPS} steps") })
    }

    pub fn start_framework(&mut self, name: &str) {
        self.frameworks.push(Framework::new(&mut self.stage, self.frameworks.len(), name));
    }

    fn take(&mut self, step: Step) {
        let stage = &mut self.stage;
        match step {
            Step::ToMaster(session, message) => {
                if stage.reaches_master(session, &message) {
                    self.master.handle(stage, message.into_input(session));
                }
            }
            Step::ToPeer(session, message) if !stage.reaches_peer(session, &message) => {}
            Step::ToPeer(session, message) => match stage.connection(session).peer {
                Peer::Agent(it) => self.agents[it].receive(stage, session, message),
                Peer::Framework(it) => self.frameworks[it].receive(stage, session, message),
            },
            Step::Synced(epoch) => self.master.synced(stage, epoch),
            Step::Tick(epoch) => self.master.tick(stage, epoch),
            Step::MasterStarts => self.master.start(stage),
            Step::Agent(it, alarm) => self.agents[it].wake(stage, alarm),
            Step::Framework(it, alarm) => self.frameworks[it].wake(stage, alarm),
            Step::Inspect => self.inspect(),
            Step::Fault | Step::Command | Step::Work if !stage.stormy => {}
            Step::Fault => {
                stage.after(0..self.fault_gap, step);
                self.inflict_fault();
            }
            Step::Command => {
                stage.after(0..6000, step);
                self.give_command();
            }
            Step::Work => {
                stage.after(0..4000, step);
                self.bring_work();
            }
        }
    }

    fn inspect(&mut self) {
        self.stage.at(self.stage.now + HEARTBEAT, Step::Inspect);
        self.master.send_heartbeats(&mut self.stage);
        // As a service manager would.
        for name in self.names {
            if !self.frameworks.iter().any(|it| it.is_alive && it.info.name.as_str() == *name) {
                self.start_framework(name);
            }
        }
        let age = self.stage.now.since(Time::default());
        if age < STORM {
            return;
        }
        self.stage.stormy = false;
        let mut verdict = self.compare_views();
        self.views_have_agreed |= verdict.is_ok();
        if self.views_have_agreed {
            verdict = verdict.and_then(|()| self.check_all_is_done());
            self.lift_restrictions();
            self.frameworks.iter_mut().for_each(|it| it.wind_down(&mut self.stage));
        }
        match verdict {
            Ok(()) => self.is_over = true,
            Err(why) if age >= PATIENCE => self.stage.referee.fail(Rule::Settles, why),
            Err(why) => self.stage.trace(|| format!("not settled: {why}")),
        }
    }

    /// Everybody is connected, and has the same tasks running in the same places.
    fn compare_views(&self) -> Result<(), String> {
        let core = self.master.core.as_ref().ok_or("the master is down")?;
        let frameworks = || self.frameworks.iter().filter(|it| it.is_alive);
        if !self.agents.iter().all(|it| it.is_registered || it.is_dismissed)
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
        let running = agents().flat_map(|it| it.running().map(|id| (&it.info.id, id))).collect();
        let held = agents().flat_map(|it| it.held().map(|id| (&it.info.id, id))).collect();
        if placed != running || placed != held {
            return Err(format!("the master has {placed:?}; agents run {running:?} of {held:?}"));
        }

        let states: BTreeSet<_> = (live.iter())
            .map(|it| (&it.record.framework_name, (&it.record.spec.id, it.status.state)))
            .collect();
        let known = frameworks().flat_map(|it| it.tasks().map(|task| (&it.info.name, task)));
        let known: BTreeSet<_> = known.collect();
        if states != known || live.iter().any(|it| it.status.state != TaskState::Running) {
            return Err(format!("the master has {states:?}; frameworks have {known:?}"));
        }
        Ok(())
    }

    fn check_all_is_done(&self) -> Result<(), String> {
        let status = self.master.core.as_ref().ok_or("the master is down")?.status();
        let queued: usize =
            self.frameworks.iter().filter(|it| it.is_alive).map(Framework::queued).sum();
        if queued > 0 || status.waiting_tasks > 0 {
            return Err(format!("{queued} tasks wait; the master has {}", status.waiting_tasks));
        }
        if let Some(id) = self.stage.referee.untold().next() {
            return Err(format!("the end of {id} has not reached its framework"));
        }
        let is_at_rest = status.capacity.free == status.capacity.total
            && status.frameworks == self.names.len() as u64
            && status.revocations == 0
            && self.master.is_idle();
        if is_at_rest { Ok(()) } else { Err(format!("the master is not at rest: {status:?}")) }
    }
}
