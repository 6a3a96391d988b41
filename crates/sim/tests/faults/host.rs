//! What outlives an agent's process on its machine: the supervisor, the tasks' processes, custom
//! executors and the sandboxes. It is a model, and the ground truth about what ran.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use allot_agent::formats::{Cause, End, Notice, Request, Started, TaskList};
use allot_agent::tasks::ExecutorEvent;
use allot_model::agent::{AgentInfo, Assignment};
use allot_model::{Outcome, Resources, TaskId, TaskState};

use crate::agent::Timer;
use crate::env::{Coverage, Env, Step, parse};

/// What the agent's process is told, if it is running.
pub enum HostEvent {
    Notice(Notice),
    ExecutorSubscribed { executor: TaskId, held: Vec<String> },
    ExecutorUpdate { executor: TaskId, task: TaskId, state: TaskState },
}

struct Process {
    /// The executor that runs it, if one does.
    executor: Option<TaskId>,
    is_executor: bool,
    started_micros: u64,
}

#[derive(Default)]
pub struct Host {
    agent: usize,
    pub events: VecDeque<HostEvent>,
    pub sandboxes: BTreeSet<TaskId>,
    /// What the master has allocated to each task, with overhead.
    allocations: BTreeMap<TaskId, Resources>,
    running: BTreeMap<TaskId, Process>,
    /// The supervisor's exit log.
    ends: BTreeMap<TaskId, End>,
    /// Ends that executors keep until the agent acknowledges them, each with its executor.
    executor_ends: BTreeMap<TaskId, (TaskId, Outcome)>,
}

impl Host {
    pub fn new(agent: usize) -> Self {
        Self { agent, ..Self::default() }
    }

    pub fn running(&self) -> impl Iterator<Item = &TaskId> {
        self.running.keys()
    }

    pub fn note_allocation(&mut self, assignment: &Assignment) {
        let mut resources = assignment.resources.clone();
        resources += &assignment.overhead.clone().into();
        self.allocations.insert(assignment.task.id.clone(), resources);
    }

    /// A new agent process has connected. The supervisor and the executors tell it what they have.
    pub fn agent_connected(&mut self, env: &mut Env) {
        self.events.clear();
        let own: Vec<_> = self.running.iter().filter(|(_, it)| it.executor.is_none()).collect();
        let starts = own.iter().map(|(id, process)| started(id, process));
        let ends = self.ends.values().cloned().map(Notice::Ended);
        let tasks = own.iter().map(|(id, _)| id.to_string()).collect();
        let list = Notice::TaskList(TaskList { tasks, ..TaskList::default() });
        self.events.extend(starts.chain(ends).chain([list]).map(HostEvent::Notice));
        for (id, _) in own.iter().filter(|(_, it)| it.is_executor) {
            env.after(1..1000, Step::Agent(self.agent, Timer::ExecutorConnects((*id).clone())));
        }
    }

    pub fn executor_connects(&mut self, executor: TaskId) {
        if !self.running.contains_key(&executor) {
            return;
        }
        let live = self.tasks_in(&executor).into_iter().map(|task| (task, TaskState::Running));
        let ended = self.executor_ends.iter().filter(|(_, (owner, _))| *owner == executor);
        let ended = ended.map(|(task, (_, outcome))| (task.clone(), TaskState::Ended(*outcome)));
        let states: Vec<_> = live.chain(ended).collect();
        let held = states.iter().map(|(task, _)| task.to_string()).collect();
        self.events.push_back(HostEvent::ExecutorSubscribed { executor: executor.clone(), held });
        for (task, state) in states {
            self.events.push_back(HostEvent::ExecutorUpdate {
                executor: executor.clone(),
                task,
                state,
            });
        }
    }

    pub fn on_request(&mut self, env: &mut Env, info: &AgentInfo, request: Request) {
        match request {
            Request::Launch(launch) if self.holds(&launch.id) => {}
            Request::Launch(launch) => {
                let id: TaskId = parse(&launch.id);
                let is_executor = launch.executor_secret.is_some();
                let process =
                    Process { executor: None, is_executor, started_micros: env.now.as_micros() };
                self.sandboxes.insert(id.clone());
                self.events.push_back(HostEvent::Notice(started(&id, &process)));
                if is_executor {
                    env.after(1..300, Step::Agent(self.agent, Timer::ExecutorConnects(id.clone())));
                }
                self.start(env, info, id, process, launch.argv[0] == "service");
            }
            Request::Kill(id) => self.kill(env, parse(&id)),
            Request::KillWithin(kill) => self.kill(env, parse(&kill.id)),
            Request::Forget(id) => drop(self.ends.remove(id.as_str())),
            Request::Recover(recover) if self.holds(&recover.id) => {}
            Request::Recover(recover) => {
                let id: TaskId = parse(&recover.id);
                let cause =
                    if self.sandboxes.contains(&id) { Cause::Vanished } else { Cause::NoSandbox };
                self.log_end(env, id, End { cause: cause.into(), ..End::default() });
            }
            other => unreachable!("the task table does not send {other:?}"),
        }
    }

    pub fn on_executor_event(
        &mut self,
        env: &mut Env,
        info: &AgentInfo,
        executor: TaskId,
        event: ExecutorEvent,
    ) {
        match event {
            _ if !self.running.contains_key(&executor) => {}
            ExecutorEvent::Launch { launch, .. } => {
                env.cover(Coverage::StartInExecutor);
                let task: TaskId = parse(&launch.task_id);
                let process = Process {
                    executor: Some(executor.clone()),
                    is_executor: false,
                    started_micros: 0,
                };
                self.start(env, info, task.clone(), process, false);
                self.events.push_back(HostEvent::ExecutorUpdate {
                    executor,
                    task,
                    state: TaskState::Running,
                });
            }
            ExecutorEvent::Kill { task, .. } => self.kill(env, parse(&task)),
            ExecutorEvent::Acknowledged { task, .. } => {
                drop(self.executor_ends.remove(task.as_str()))
            }
            ExecutorEvent::Subscribed | ExecutorEvent::Message(_) | ExecutorEvent::Shutdown => {}
        }
    }

    pub fn exit(&mut self, env: &mut Env, id: TaskId, outcome: Outcome) {
        let Some(process) = self.end_process(env, &id, outcome) else { return };
        if let Some(executor) = process.executor {
            self.executor_ends.insert(id.clone(), (executor.clone(), outcome));
            let state = TaskState::Ended(outcome);
            return self.events.push_back(HostEvent::ExecutorUpdate { executor, task: id, state });
        }
        for task in self.tasks_in(&id) {
            self.end_process(env, &task, Outcome::Failed);
        }
        let cause = if outcome == Outcome::Killed { Cause::Killed } else { Cause::Exited };
        let end = End {
            cause: cause.into(),
            exit_code: Some(i32::from(outcome != Outcome::Finished)),
            started_unix_micros: Some(process.started_micros),
            ..End::default()
        };
        self.log_end(env, id, end);
    }

    /// Every process dies. The exit log and the sandboxes are on disk, and stay.
    pub fn reboot(&mut self, env: &mut Env) {
        while let Some(id) = self.running.keys().next().cloned() {
            self.end_process(env, &id, Outcome::Lost);
        }
    }

    fn holds(&self, id: &str) -> bool {
        self.running.contains_key(id) || self.ends.contains_key(id)
    }

    fn tasks_in(&self, executor: &TaskId) -> Vec<TaskId> {
        let tasks = self.running.iter().filter(|(_, it)| it.executor.as_ref() == Some(executor));
        tasks.map(|(id, _)| id.clone()).collect()
    }

    fn start(
        &mut self,
        env: &mut Env,
        info: &AgentInfo,
        id: TaskId,
        process: Process,
        is_service: bool,
    ) {
        if !is_service {
            let millis =
                if process.is_executor { 2000..8000 } else { 1..env.pick(&[100, 3000, 8000]) };
            let outcome = if env.one_in(5) { Outcome::Failed } else { Outcome::Finished };
            env.after(millis, Step::Agent(self.agent, Timer::Exit(id.clone(), outcome)));
        }
        env.trace(|| format!("{} starts {id}", info.id));
        self.running.insert(id.clone(), process);
        env.checker.started(&id, info, self.running.keys().map(|id| &self.allocations[id]));
    }

    fn kill(&mut self, env: &mut Env, id: TaskId) {
        if self.running.contains_key(&id) {
            if env.checker.is_given_up(&id) {
                env.cover(Coverage::OrphanKilled);
            }
            env.after(1..1500, Step::Agent(self.agent, Timer::Exit(id, Outcome::Killed)));
        }
    }

    fn end_process(&mut self, env: &mut Env, id: &TaskId, outcome: Outcome) -> Option<Process> {
        let process = self.running.remove(id)?;
        env.trace(|| format!("on a{}, {id} ends as {outcome}", self.agent));
        env.checker.exited(id, outcome, process.executor.clone());
        Some(process)
    }

    fn log_end(&mut self, env: &Env, id: TaskId, end: End) {
        let end = End { id: id.to_string(), unix_micros: env.now.as_micros(), ..end };
        self.events.push_back(HostEvent::Notice(Notice::Ended(end.clone())));
        self.ends.insert(id, end);
    }
}

fn started(id: &TaskId, process: &Process) -> Notice {
    Notice::Started(Started {
        id: id.to_string(),
        unix_micros: process.started_micros,
        command_pid: None,
    })
}
