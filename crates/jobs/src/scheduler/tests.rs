//! Tests of the scheduler on virtual time, with a model of its framework.

mod archive;
mod batch;
mod clock;
mod cron;
mod edits;
mod large;
mod notifications;
mod owners;
mod pipelines;
mod releases;
mod repeats;
mod services;
mod shutdown_delay;

use std::time::Duration;

use allot_sdk::api::change_job_request::{Change, Remove, Restart, Rollback, Stop};
use allot_sdk::api::job_spec::Kind;
use allot_sdk::api::{self, JobState};
use allot_sdk::{Command, Outcome, Reason, TaskSpec, TaskState};

use super::*;

const SECOND: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
struct ModelTask {
    /// This may be set before the scheduler gets the task's first status.
    is_launched: bool,
    is_running: bool,
    is_killed: bool,
    /// The job's command when the task was submitted.
    command: String,
    /// Set if it was submitted as part of one.
    array: Option<ArrayId>,
}

struct World {
    scheduler: Scheduler,
    now: Time,
    notes: BTreeMap<String, Vec<u8>>,
    tasks: BTreeMap<TaskId, ModelTask>,
    used_ids: BTreeSet<TaskId>,
    substitutes: Vec<Vec<TaskId>>,
    /// What the changes to the notes have added to the archive.
    archived: Vec<allot_proto::store::ArchiveEntry>,
    failovers: u32,
    /// Seconds by which the wall clock is ahead of `now`.
    clock_error: i64,
}

fn spec(name: &str, count: u64, command: &str, kind: Kind) -> api::JobSpec {
    let task =
        TaskSpec::new("t".parse().unwrap(), "cpus:1".parse().unwrap(), Command::new([command]));
    api::JobSpec {
        name: name.into(),
        count,
        task: Some(task.into()),
        kind: Some(kind),
        ..Default::default()
    }
}

fn scheduler(nonce: &str) -> Scheduler {
    Scheduler::new(None, Arc::default(), nonce.into())
}

fn index(id: &TaskId) -> u64 {
    TaskName::parse(id).unwrap().index
}

fn placement() -> Option<Placement> {
    Some(Placement {
        agent: "a".parse().unwrap(),
        hostname: "host".into(),
        address: None,
        resources: "cpus:1".parse().unwrap(),
    })
}

impl World {
    fn new() -> Self {
        // 2027-01-01, at midnight.
        let (now, (notes, tasks, substitutes)) =
            (Time::from_micros(1_798_761_600_000_000), Default::default());
        Self {
            scheduler: scheduler("0-"),
            now,
            notes,
            tasks,
            used_ids: BTreeSet::new(),
            substitutes,
            archived: Vec::new(),
            failovers: 0,
            clock_error: 0,
        }
    }

    fn apply(&mut self, effects: Effects) {
        let mut answers = Vec::new();
        for effect in effects {
            if let Effect::Store(key, new) = &effect {
                let old = self.notes.get(key.as_str()).map_or(&[][..], |it| it);
                self.archived.extend(archive_entries(None, key.as_str(), [old, new], self.now));
            }
            match effect {
                Effect::Store(key, value) if value.is_empty() => {
                    drop(self.notes.remove(key.as_str()))
                }
                Effect::Store(key, value) => drop(self.notes.insert(key.to_string(), value)),
                Effect::Submit(id, ..) => self.submit(id, None),
                Effect::SubmitArray(array, _, _, indices) => {
                    for index in indices.ranges().flatten() {
                        self.submit(array.task_id(index), Some(array.clone()));
                    }
                }
                Effect::WithdrawArray(array) => {
                    let waits = |_: &TaskId, it: &mut ModelTask| {
                        !it.is_launched && it.array.as_ref() == Some(&array)
                    };
                    let taken =
                        self.tasks.extract_if(.., waits).map(|(id, _)| index(&id)).collect();
                    answers.push(Input::Withdrawn(array, taken));
                }
                Effect::Withdraw(id) => {
                    let task = self.tasks.get_mut(&id).unwrap();
                    task.is_killed |= !task.is_launched;
                }
                Effect::Kill(id) => self.tasks.get_mut(&id).unwrap().is_killed = true,
                Effect::Substitute(_, tasks) => self.substitutes.push(tasks),
            }
        }
        answers.into_iter().for_each(|input| self.handle(input));
    }

    fn submit(&mut self, id: TaskId, array: Option<ArrayId>) {
        assert!(self.used_ids.insert(id.clone()), "{id} is used again");
        let name = TaskName::parse(&id).unwrap();
        let step = self.scheduler.jobs[name.job].spec().step(name.step);
        let command = step.map(|it| it.task.command.argv[0].clone()).unwrap_or_default();
        self.tasks.insert(id, ModelTask { command, array, ..ModelTask::default() });
    }

    /// A new scheduler that has loaded the notes.
    fn successor(&self) -> Scheduler {
        let mut scheduler = scheduler("");
        let notes = self.notes.iter().map(|(key, value)| (key.clone(), &value[..])).collect();
        assert_eq!(scheduler.load(self.now, format!("{}-", self.failovers), &notes), [""; 0]);
        scheduler
    }

    /// Lets time pass, with a tick at each deadline and at no other time.
    fn pass(&mut self, span: Duration) {
        let end = self.now + span;
        for _ in 0..10_000 {
            let Some(due) = self.scheduler.next_deadline().filter(|&it| it <= end) else {
                return self.now = end;
            };
            self.now = self.now.max(due);
            let effects = self.scheduler.tick(self.now);
            self.apply(effects);
        }
        panic!("the machine does not come to rest");
    }

    fn try_run(&mut self, spec: api::JobSpec) -> Result<api::JobPlan, String> {
        self.request(api::RunJobRequest { spec: Some(spec), ..Default::default() })
    }

    fn request(&mut self, request: api::RunJobRequest) -> Result<api::JobPlan, String> {
        let (plan, effects) =
            self.scheduler.run(self.now, None, request).map_err(|it| it.message)?;
        self.apply(effects);
        self.pass(Duration::ZERO);
        Ok(plan)
    }

    fn run(&mut self, spec: api::JobSpec) -> api::JobPlan {
        self.try_run(spec).unwrap()
    }

    fn change(&mut self, name: &str, change: Change) {
        let effects = self.scheduler.change(self.now, None, name, change).unwrap();
        self.apply(effects);
        self.pass(Duration::ZERO);
    }

    fn handle(&mut self, input: Input) {
        let effects = self.scheduler.handle(self.now, input);
        self.apply(effects);
    }

    fn report(&mut self, id: &TaskId, state: TaskState, reason: Option<Reason>) {
        let mut status = TaskStatus::new(id.clone(), 1, state, self.now);
        status.reason = reason;
        if status.state.is_ended() {
            self.handle(Input::Ended(id.clone(), status, Vec::new()));
        } else {
            self.handle(Input::Task(id.clone(), status, placement()));
        }
    }

    fn start(&mut self, id: &TaskId) {
        let task = self.tasks.get_mut(id).unwrap();
        task.is_launched = true;
        task.is_running = true;
        self.report(id, TaskState::Running, None);
        self.pass(Duration::ZERO);
    }

    fn end(&mut self, id: &TaskId, outcome: Outcome) {
        self.tasks.remove(id).unwrap();
        let reason = (outcome == Outcome::Killed).then_some(Reason::KilledByFramework);
        self.report(id, TaskState::Ended(outcome), reason);
        self.pass(Duration::ZERO);
    }

    fn ids(&self, applies: impl Fn(&ModelTask) -> bool) -> Vec<TaskId> {
        self.tasks.iter().filter(|(_, it)| applies(it)).map(|(id, _)| id.clone()).collect()
    }

    fn running(&self) -> Vec<TaskId> {
        self.ids(|it| it.is_running && !it.is_killed)
    }

    fn waiting(&self) -> Vec<TaskId> {
        self.ids(|it| !it.is_running && !it.is_killed)
    }

    fn reap(&mut self) {
        self.ids(|it| it.is_killed).iter().for_each(|id| self.end(id, Outcome::Killed));
    }

    /// Ends the tasks that were killed, and starts those that are queued.
    fn apply_kills_and_starts(&mut self) {
        self.reap();
        self.waiting().iter().for_each(|id| self.start(id));
    }

    /// Applies kills and starts once a second, for this many seconds.
    fn live(&mut self, seconds: u32) {
        for _ in 0..seconds {
            self.apply_kills_and_starts();
            self.pass(SECOND);
        }
    }

    /// A new scheduler gets only the notes and the tasks that were launched.
    fn fail_over(&mut self, outage: Duration) {
        self.failovers += 1;
        self.now = self.now + outage;
        self.tasks.retain(|_, it| it.is_launched);
        self.tasks.values_mut().for_each(|it| it.is_running = true);
        // A new master counts on from its wall clock, right or wrong.
        self.now = self.wall();
        self.clock_error = 0;
        self.scheduler = self.successor();
        for (id, task) in self.tasks.clone() {
            self.handle(Input::Inherited(id.clone(), placement()));
            self.report(
                &id,
                if task.is_killed { TaskState::Killing } else { TaskState::Running },
                None,
            );
        }
        self.pass(Duration::ZERO);
    }

    fn wall(&self) -> Time {
        Time::from_micros(self.now.as_micros().saturating_add_signed(self.clock_error * 1_000_000))
    }

    fn step_clock(&mut self, seconds: i64) {
        self.clock_error += seconds;
        self.scheduler.observe_wall_clock(self.now, self.wall());
        self.pass(Duration::ZERO);
    }

    fn view(&self, name: &str) -> api::JobView {
        self.scheduler.view(self.now, name).unwrap()
    }

    fn state(&self, name: &str) -> JobState {
        self.view(name).state()
    }
}
