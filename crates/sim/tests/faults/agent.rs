//! One agent: the real task table, between a simulated connection, store and [`Host`]. This file does
//! what the agent's `driver` and `link` do in production.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;
use std::time::Duration;

use allot_agent::formats::Launch;
use allot_agent::tasks::{
    ExecutorCommand, LaunchPlan, Rejection, TableConfig, TaskRecord, TaskTable,
};
use allot_core::SessionId;
use allot_model::agent::{AgentInfo, Assignment, Isolation, Order, Register, Report};
use allot_model::{ClusterId, Epoch, Outcome, RefusalKind, TaskId, TaskKind, Time};

use crate::checker::Rule;
use crate::env::{Coverage, Env, PlantedBug, Step, parse};
use crate::host::{Host, HostEvent};
use crate::master::HEARTBEAT;
use crate::network::{Down, Peer, Up};

/// How long the answer to a registration may take.
const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(6);

pub enum Timer {
    Start,
    Exit(TaskId, Outcome),
    ExecutorConnects(TaskId),
    /// Carries the run of the agent that set it, and is ignored in any later run.
    Daemon(u32, DaemonTimer),
}

pub enum DaemonTimer {
    Dial,
    Heartbeat,
    BeginCommit,
    Committed,
    Tick,
}

pub struct Agent {
    index: usize,
    pub info: AgentInfo,
    pub host: Host,
    boots: u32,
    runs: u32,
    pub is_gone: bool,
    /// The store: the cluster that it belongs to, and its tasks in their stored form.
    membership: Option<(ClusterId, Epoch)>,
    stored: BTreeMap<TaskId, Vec<u8>>,
    daemon: Option<Daemon>,
}

/// The memory of the agent's process, which a crash loses.
struct Daemon {
    table: TaskTable,
    session: Option<SessionId>,
    is_registered: bool,
    heard_at: Time,
    /// From when a commit is scheduled until it is done. It is empty until it begins.
    commit: Option<Vec<(TaskId, Option<TaskRecord>)>>,
    tick_at: Option<Time>,
    subscribed_executors: BTreeSet<TaskId>,
}

impl Agent {
    pub fn new(env: &mut Env, index: usize) -> Self {
        let cpus = env.rng.u32(3..6);
        let info = AgentInfo {
            id: parse(&format!("a{index}")),
            hostname: parse(&format!("a{index}")),
            resources: parse(&format!("cpus:{cpus};mem:8GiB;ports:[8000-8003]")),
            reservations: Default::default(),
            overhead: env.pick(&[Default::default(), parse("cpus:0.1;mem:32MiB")]),
            attributes: Default::default(),
            isolation: Isolation::None,
            enforces: Default::default(),
            features: allot_model::Features::ALL,
            version: String::new(),
            mesos_address: None,
            task_users: Default::default(),
            containment: Default::default(),
        };
        env.after(0..500, Step::Agent(index, Timer::Start));
        Self {
            index,
            info,
            host: Host::new(index),
            boots: 0,
            runs: 0,
            is_gone: false,
            membership: None,
            stored: BTreeMap::new(),
            daemon: None,
        }
    }

    pub fn is_registered(&self) -> bool {
        self.daemon.as_ref().is_some_and(|it| it.is_registered)
    }

    /// The tasks in its table.
    pub fn held(&self) -> impl Iterator<Item = &TaskId> {
        self.daemon.iter().flat_map(|it| it.table.tasks().map(|task| task.id))
    }

    pub fn wake(&mut self, env: &mut Env, timer: Timer) {
        match timer {
            Timer::Start => self.start(env),
            Timer::Exit(id, outcome) => self.host.exit(env, id, outcome),
            Timer::ExecutorConnects(id) => self.host.executor_connects(id),
            Timer::Daemon(run, timer) if run == self.runs => self.wake_daemon(env, timer),
            Timer::Daemon(..) => {}
        }
        self.run_until_idle(env);
    }

    fn wake_daemon(&mut self, env: &mut Env, timer: DaemonTimer) {
        let Some(daemon) = &mut self.daemon else { return };
        match timer {
            DaemonTimer::Dial => self.dial(env),
            DaemonTimer::Heartbeat => {
                let timeout =
                    if daemon.is_registered { 3 * HEARTBEAT } else { REGISTRATION_TIMEOUT };
                let is_silent =
                    daemon.session.is_some() && env.now.since(daemon.heard_at) >= timeout;
                if is_silent {
                    env.cover(Coverage::SilenceNoticed);
                    self.redial(env);
                } else {
                    daemon.send(env, Report::Heartbeat);
                }
                env.at(env.now + HEARTBEAT, self.step(DaemonTimer::Heartbeat));
            }
            DaemonTimer::BeginCommit => {
                daemon.commit = Some(daemon.table.begin_commit());
                let most = if env.fault_one_in(10) { 2000 } else { 100 };
                env.after(1..most, self.step(DaemonTimer::Committed));
            }
            DaemonTimer::Committed => {
                daemon.table.committed();
                self.store_commit();
                // The commit is on disk, and what waited for it has not been sent.
                if env.fault_one_in(60) {
                    self.crash(env, false);
                }
            }
            DaemonTimer::Tick => daemon.tick_at = None,
        }
    }

    pub fn receive(&mut self, env: &mut Env, session: SessionId, message: Down) {
        let Some(daemon) = self.daemon.as_mut().filter(|it| it.session == Some(session)) else {
            return;
        };
        daemon.heard_at = env.now;
        match message {
            Down::Order(Order::Registered { cluster, epoch, .. }) => {
                self.membership = Some((cluster, epoch));
                daemon.is_registered = true;
                daemon.send(env, Report::Heartbeat);
                if env.bug != Some(PlantedBug::AgentNeverResends) {
                    daemon.table.registered();
                }
            }
            Down::Order(order) => {
                let is_launch = matches!(order, Order::Launch(_));
                if let Order::Launch(assignment) = &order {
                    self.host.note_allocation(assignment);
                }
                daemon.table.on_order(env.now, order, plan);
                if is_launch && env.fault_one_in(40) {
                    self.crash(env, false);
                }
            }
            Down::Hangup(Some(RefusalKind::Gone)) => {
                env.cover(Coverage::AgentMarkedGone);
                daemon.table.kill_all(env.now);
                self.is_gone = true;
                self.run_until_idle(env);
                self.stop(env);
            }
            Down::Hangup(Some(RefusalKind::Superseded)) => {
                let detail = format!("{} is told to stop, and has no twin", self.info.id);
                env.checker.fail(Rule::FencedForCause, detail);
            }
            Down::Hangup(_) => self.redial(env),
            Down::Event(_) => unreachable!("only frameworks get events"),
        }
        self.run_until_idle(env);
    }

    /// The process dies, and loses what it has not stored. A reboot ends the tasks too.
    pub fn crash(&mut self, env: &mut Env, is_reboot: bool) {
        let Some(daemon) = &self.daemon else { return };
        env.trace(|| format!("{} dies", self.info.id));
        env.cover(if is_reboot { Coverage::AgentReboot } else { Coverage::AgentRestart });
        if daemon.commit.is_some() && env.one_in(2) {
            env.cover(Coverage::AgentRestartLosingWrites);
        } else {
            self.store_commit();
        }
        self.stop(env);
        if is_reboot {
            self.boots += 1;
            self.host.reboot(env);
        }
        let most = env.pick(&[200, 2000, 2000, 15_000]);
        env.after(10..most, Step::Agent(self.index, Timer::Start));
    }

    fn stop(&mut self, env: &mut Env) {
        if let Some(session) = self.daemon.take().and_then(|it| it.session) {
            env.hang_up(session);
        }
    }

    fn start(&mut self, env: &mut Env) {
        self.runs += 1;
        if env.bug == Some(PlantedBug::AgentForgetsIds) {
            self.stored.clear();
            self.host.sandboxes.clear();
        }
        let decode =
            |(id, bytes): (&TaskId, &Vec<u8>)| (id.clone(), TaskRecord::decode(bytes).unwrap());
        self.daemon = Some(Daemon {
            table: TaskTable::recover(
                TableConfig::new(format!("boot-{}", self.boots)),
                self.stored.iter().map(decode).collect(),
                self.host.sandboxes.iter().cloned().collect(),
            ),
            session: None,
            is_registered: false,
            heard_at: env.now,
            commit: None,
            tick_at: None,
            subscribed_executors: BTreeSet::new(),
        });
        self.host.agent_connected(env);
        // The agent dials once it has the supervisor's task list.
        env.after(0..20, self.step(DaemonTimer::Dial));
        env.after(0..2000, self.step(DaemonTimer::Heartbeat));
    }

    fn step(&self, timer: DaemonTimer) -> Step {
        Step::Agent(self.index, Timer::Daemon(self.runs, timer))
    }

    fn dial(&mut self, env: &mut Env) {
        let Some(daemon) = &mut self.daemon else { return };
        daemon.session = env.dial(Peer::Agent(self.index));
        let Some(session) = daemon.session else { return self.redial(env) };
        daemon.heard_at = env.now;
        let mut info = self.info.clone();
        if env.bug == Some(PlantedBug::AgentOverstatesResources) {
            info.resources += &parse("cpus:1");
        }
        let register = Register {
            volumes: Vec::new(),
            info,
            instance: parse(&format!("run-{}", self.runs)),
            membership: self.membership.clone(),
            tasks: daemon.table.held_tasks(),
            condition: Default::default(),
        };
        env.send_up(session, Up::Report(Report::Register(Box::new(register))));
    }

    fn redial(&mut self, env: &mut Env) {
        let Some(daemon) = &mut self.daemon else { return };
        daemon.session.take().into_iter().for_each(|session| env.hang_up(session));
        daemon.is_registered = false;
        env.after(50..1000, self.step(DaemonTimer::Dial));
    }

    fn store_commit(&mut self) {
        for (id, record) in self.daemon.as_mut().and_then(|it| it.commit.take()).unwrap_or_default()
        {
            match record {
                Some(record) => self.stored.insert(id, record.encode()),
                None => self.stored.remove(&id),
            };
        }
    }

    /// Passes the table's effects to the host and the host's events to the table, until both rest.
    fn run_until_idle(&mut self, env: &mut Env) {
        let [begin_commit, tick] =
            [DaemonTimer::BeginCommit, DaemonTimer::Tick].map(|it| self.step(it));
        let Some(daemon) = &mut self.daemon else { return };
        let tick_at = loop {
            let tick_at = daemon.table.tick(env.now);
            daemon.apply_effects(env, &self.info, &mut self.host);
            match self.host.events.pop_front() {
                Some(event) => daemon.on_host_event(env, event),
                None => break tick_at,
            }
        };
        if let Some(at) = tick_at.filter(|&at| daemon.tick_at.is_none_or(|other| at < other)) {
            daemon.tick_at = Some(at);
            env.at(at, tick);
        }
        if daemon.table.has_changes() && daemon.commit.is_none() {
            daemon.commit = Some(Vec::new());
            env.after(if daemon.table.launch_waits() { 0..1 } else { 0..100 }, begin_commit);
        }
    }
}

impl Daemon {
    fn send(&self, env: &mut Env, report: Report) {
        if let Some(session) = self.session.filter(|_| self.is_registered) {
            env.send_up(session, Up::Report(report));
        }
    }

    fn apply_effects(&mut self, env: &mut Env, info: &AgentInfo, host: &mut Host) {
        let effects = take(&mut self.table.effects);
        for command in effects.executor_commands {
            match command {
                ExecutorCommand::Send(id, event) if self.subscribed_executors.contains(&id) => {
                    host.on_executor_event(env, info, id, event);
                }
                ExecutorCommand::Send(..) => {}
                ExecutorCommand::Close(id) => drop(self.subscribed_executors.remove(&id)),
                ExecutorCommand::Resize(..) => unreachable!("the agent has no cgroups"),
            }
        }
        effects.requests.into_iter().for_each(|request| host.on_request(env, info, request));
        effects.updates.into_iter().for_each(|status| self.send(env, Report::Update(status)));
    }

    fn on_host_event(&mut self, env: &mut Env, event: HostEvent) {
        match event {
            HostEvent::Notice(notice) => self.table.on_notice(env.now, notice),
            HostEvent::ExecutorSubscribed { executor, held } => {
                self.table.executor_subscribed(env.now, &executor, &held);
                self.subscribed_executors.insert(executor);
            }
            HostEvent::ExecutorUpdate { executor, task, state } => {
                if self.subscribed_executors.contains(&executor)
                    && let Err(why) = self.table.on_executor_update(
                        env.now,
                        &executor,
                        task,
                        state,
                        String::new(),
                    )
                {
                    env.checker.fail(Rule::ValidCallsPass, why);
                }
            }
        }
    }
}

fn plan(Assignment { task, .. }: Assignment) -> Result<LaunchPlan, Rejection> {
    let launch = Launch {
        id: task.id.to_string(),
        argv: task.command.argv.clone(),
        executor_secret: (task.kind == TaskKind::Executor).then(|| "secret".into()),
        ..Launch::default()
    };
    Ok(LaunchPlan { launch, health: None })
}
