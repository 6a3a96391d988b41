//! Simulated agents. Each starts the tasks that it is sent, and reports their end once their
//! duration has passed.

use std::collections::BTreeMap;

use allot_core::{Input, SessionId};
use allot_model::agent::{AgentInfo, Assignment, HeldTask, Isolation, Order, Register, Report};
use allot_model::{Invalid, Outcome, Resources, TaskId, TaskState, TaskStatus, Time};

use super::event_queue::SimEvent;
use super::frameworks::number_of;
use super::{Peer, World};
use crate::trace::AgentGroup;

pub struct SimAgent<'a> {
    pub group: &'a AgentGroup,
    pub info: AgentInfo,
    pub session: Option<SessionId>,
    /// How many failures disconnect it at present. Not having joined yet counts as one.
    pub absences: u32,
    processes: BTreeMap<u64, Box<Process>>,
}

/// Kept until the master has acknowledged its end.
struct Process {
    id: TaskId,
    resources: Resources,
    executor: Option<u64>,
    stop_time: std::time::Duration,
    /// When and how it ends. `None` for an executor that has not been killed.
    exit: Option<(Time, Outcome)>,
    ended: Option<Outcome>,
}

pub fn from_groups(groups: &[AgentGroup]) -> Result<Vec<SimAgent<'_>>, Invalid> {
    let mut agents = Vec::new();
    for group in groups {
        for index in 0..group.count {
            let info = AgentInfo {
                id: format!("a{:07}", agents.len()).parse()?,
                hostname: group.hostname(index)?,
                resources: group.resources.clone(),
                reservations: group.reservations.clone(),
                overhead: group.overhead.clone(),
                attributes: group.attributes.clone(),
                isolation: Isolation::None,
                enforces: Default::default(),
                features: allot_model::Features::ALL,
                version: String::new(),
                mesos_address: None,
                task_users: Default::default(),
                containment: Default::default(),
            };
            let processes = BTreeMap::new();
            agents.push(SimAgent { group, info, session: None, absences: 1, processes });
        }
    }
    Ok(agents)
}

impl World<'_> {
    /// One of the things that kept the agent away is over.
    pub(super) fn join(&mut self, agent: usize) {
        self.agents[agent].absences -= 1;
        self.last_progress = self.now;
        self.register(agent);
    }

    pub(super) fn register(&mut self, agent: usize) {
        if self.agents[agent].absences != 0 || self.outages != 0 {
            return;
        }
        let session = self.new_session(Peer::Agent(agent));
        let sim_agent = &mut self.agents[agent];
        sim_agent.session = Some(session);
        let held = |it: &Process| HeldTask {
            id: it.id.clone(),
            resources: it.resources.clone(),
            started: true,
            ended: it.ended.is_some(),
            receipt: None,
        };
        let register = Register {
            volumes: Vec::new(),
            info: sim_agent.info.clone(),
            instance: "model".parse().expect("a valid id"),
            membership: None,
            tasks: sim_agent.processes.values().map(|it| held(it)).collect(),
            condition: Default::default(),
        };
        let tasks: Vec<_> = sim_agent.processes.keys().copied().collect();
        self.tell_core(Input::Agent(session, Report::Register(Box::new(register))));
        tasks.into_iter().for_each(|task| self.report(agent, task));
    }

    pub(super) fn disconnect(&mut self, agent: usize) {
        self.agents[agent].absences += 1;
        if let Some(session) = self.agents[agent].session.take() {
            self.tell_core(Input::Closed(session));
        }
    }

    pub(super) fn lose_processes(&mut self, agent: usize) {
        let lost = std::mem::take(&mut self.agents[agent].processes).into_values();
        let executing = lost.filter(|it| it.exit.is_some() && it.ended.is_none());
        self.meter.executing -= executing.count() as u64;
    }

    pub(super) fn agent_receives(&mut self, agent: usize, session: SessionId, order: Order) {
        if self.agents[agent].session != Some(session) {
            return;
        }
        match order {
            Order::Launch(assignment) => self.spawn(agent, *assignment),
            Order::Kill(id) | Order::KillWithin { task: id, .. } => {
                self.terminate(agent, number_of(&id))
            }
            Order::Acknowledge { task, sequence: 2 } => {
                self.agents[agent].processes.remove(&number_of(&task));
            }
            _ => {}
        }
    }

    fn spawn(&mut self, agent: usize, assignment: Assignment) {
        let Assignment { task: spec, mut resources, overhead, .. } = assignment;
        let (task, processes) = (number_of(&spec.id), &mut self.agents[agent].processes);
        let Some(attempt) = self.attempts.get(&task).filter(|_| !processes.contains_key(&task))
        else {
            return;
        };
        let executor = spec.executor().map(number_of);
        let is_orphan =
            executor.is_some_and(|it| processes.get(&it).is_none_or(|it| it.ended.is_some()));
        let exit = match attempt.job {
            _ if is_orphan => Some((self.now, Outcome::Dropped)),
            job => job.map(|job| (self.now + job.duration, Outcome::Finished)),
        };
        resources += &overhead.into();
        let stop_time = spec.grace;
        let id = spec.id;
        processes.insert(
            task,
            Box::new(Process { id, resources, executor, stop_time, exit, ended: None }),
        );
        if let Some((at, _)) = exit {
            self.meter.executing += 1;
            self.events.set(at, SimEvent::Exit { agent, task });
        }
        self.report(agent, task);
    }

    fn terminate(&mut self, agent: usize, task: u64) {
        let Some(process) = self.agents[agent].processes.get_mut(&task) else { return };
        let at = self.now + process.stop_time;
        if process.ended.is_none() && process.exit.is_none_or(|(own, _)| own > at) {
            self.meter.executing += u64::from(process.exit.is_none());
            process.exit = Some((at, Outcome::Killed));
            self.events.set(at, SimEvent::Exit { agent, task });
        }
    }

    pub(super) fn exit(&mut self, agent: usize, task: u64) {
        let processes = &self.agents[agent].processes;
        let alive = processes.get(&task).filter(|it| it.ended.is_none());
        let Some((_, outcome)) = alive.and_then(|it| it.exit) else { return };
        let mut ends = Vec::new();
        if outcome == Outcome::Killed {
            let own =
                processes.iter().filter(|(_, it)| it.executor == Some(task) && it.ended.is_none());
            ends.extend(own.map(|(&task, _)| (task, Outcome::Lost)));
        }
        for (task, outcome) in ends.into_iter().chain([(task, outcome)]) {
            self.agents[agent].processes.entry(task).and_modify(|it| it.ended = Some(outcome));
            self.meter.executing -= 1;
            self.report(agent, task);
        }
        self.last_progress = self.now;
    }

    fn report(&mut self, agent: usize, task: u64) {
        let sim_agent = &self.agents[agent];
        let Some((session, process)) = sim_agent.session.zip(sim_agent.processes.get(&task)) else {
            return;
        };
        let (sequence, state) = match process.ended {
            Some(outcome) => (2, TaskState::Ended(outcome)),
            None => (1, TaskState::Running),
        };
        let status = TaskStatus::new(process.id.clone(), sequence, state, self.now);
        self.tell_core(Input::Agent(session, Report::Update(status)));
    }
}
