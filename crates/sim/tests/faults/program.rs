//! The program of a framework, which uses the SDK as an author's would.
//!
//! It either submits tasks and lets the SDK place them, or takes open offers and places them itself.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use allot_model::scheduler::Offer;
use allot_model::{OfferId, Reason, Resources, RoleName, TaskId, TaskState, TaskStatus};
use allot_sdk::state::{Delivery, State};
use allot_sdk::{Event, Task};

use crate::checker::Rule;
use crate::env::{Coverage, Env, Step, parse};
use crate::framework::Timer;

/// A kind of task, which is also its command. A service runs until it is killed.
type Kind = &'static str;
const KINDS: [Kind; 5] = ["small", "big", "service", "executor", "in-executor"];

fn shape(kind: Kind) -> Resources {
    parse(match kind {
        "big" => "cpus:2.5;mem:4GiB",
        "service" => "cpus:1.5;mem:1GiB;ports:1",
        "executor" => "cpus:0.5;mem:1GiB",
        _ => "cpus:1;mem:1GiB",
    })
}

fn task(kind: Kind) -> Task {
    let task = match kind {
        "executor" => Task::executor([kind]),
        "in-executor" => Task::in_executor([]),
        _ => Task::command([kind]),
    };
    task.resources(shape(kind)).priority(i32::from(kind == "big")).grace(Duration::from_secs(2))
}

#[derive(Default)]
struct KnownTask {
    /// `None` for a task inherited from an earlier instance.
    kind: Option<Kind>,
    /// The id in the cluster and the state that the program was last told.
    attempt: Option<(TaskId, TaskState)>,
}

pub struct Program {
    framework: usize,
    /// The role in which it takes open offers. `None` if it submits its tasks.
    open_role: Option<RoleName>,
    tasks: BTreeMap<TaskId, KnownTask>,
    /// Tasks that wait for an open offer.
    backlog: VecDeque<(Kind, Task)>,
    offers: BTreeMap<OfferId, Offer>,
    /// Attempts that the SDK may have rerun, and whose earlier updates can still be delivered.
    ended_attempts: Vec<TaskId>,
}

impl Program {
    pub fn new(framework: usize, open_role: Option<RoleName>) -> Self {
        let (tasks, backlog, offers, ended_attempts) = Default::default();
        Self { framework, open_role, tasks, backlog, offers, ended_attempts }
    }

    pub fn start(&mut self, sdk: &mut State, env: &mut Env) {
        for id in sdk.task_ids() {
            env.cover(Coverage::TaskInherited);
            self.tasks.insert(id, KnownTask::default());
        }
    }

    pub fn is_idle(&self) -> bool {
        self.tasks.is_empty() && self.backlog.is_empty()
    }

    pub fn kind_of_launch(&self) -> Coverage {
        if self.open_role.is_some() { Coverage::OpenLaunch } else { Coverage::DeclaredLaunch }
    }

    /// The tasks that it believes to be on an agent, by their id in the cluster.
    pub fn live_tasks(&self) -> impl Iterator<Item = (&TaskId, TaskState)> {
        let attempts = self.tasks.values().filter_map(|it| it.attempt.as_ref());
        attempts.map(|(id, state)| (id, *state)).filter(|it| !self.ended_attempts.contains(it.0))
    }

    pub fn attempt_ended(&mut self, attempt: &TaskId) {
        self.ended_attempts.push(attempt.clone());
    }

    pub fn submit_some(&mut self, sdk: &mut State, env: &mut Env) {
        let kind = env.pick(if self.open_role.is_some() { &KINDS[..3] } else { &KINDS });
        for _ in 0..env.rng.u32(1..4) {
            self.submit(sdk, kind, task(kind));
        }
    }

    fn submit(&mut self, sdk: &mut State, kind: Kind, task: Task) {
        match &self.open_role {
            Some(role) => {
                self.backlog.push_back((kind, task));
                sdk.revive(vec![role.clone()]).unwrap();
            }
            None => self.track(sdk.submit(task), kind),
        }
    }

    fn track(&mut self, id: TaskId, kind: Kind) {
        self.tasks.insert(id, KnownTask { kind: Some(kind), attempt: None });
    }

    pub fn provide_executor(&mut self, sdk: &mut State, _: &mut Env) {
        let has = |kind| self.tasks.values().any(|it| it.kind == Some(kind));
        if has("in-executor") && !has("executor") {
            self.submit(sdk, "executor", task("executor"));
        }
    }

    pub fn kill_one(&mut self, sdk: &mut State, env: &mut Env) {
        if let Some(id) = env.rng.choice(self.tasks.keys()) {
            sdk.kill(id);
        }
    }

    /// Kills the tasks that might run for ever.
    pub fn wind_down(&mut self, sdk: &mut State, _: &mut Env) {
        for (id, task) in &self.tasks {
            if task.kind.is_none_or(|kind| kind == "service") {
                sdk.kill(id);
            }
        }
    }

    pub fn handle(&mut self, sdk: &mut State, env: &mut Env, delivery: Delivery) {
        match delivery {
            Delivery::Offer(offer) => {
                // A late answer is sent even if the offer has been rescinded.
                let most = if env.fault_one_in(8) { 5000 } else { 20 };
                env.after(0..most, Step::Framework(self.framework, Timer::AnswerOffer(offer.id)));
                self.offers.insert(offer.id, *offer);
            }
            Delivery::Event(Event::TaskUpdated { id, status, .. }) => {
                self.told(env, &id, &status);
                let attempt = Some((status.task, status.state));
                self.tasks.entry(id).and_modify(|it| it.attempt = attempt);
            }
            Delivery::Event(Event::TaskEnded { id, status, .. }) => {
                self.told(env, &id, &status);
                self.tasks.remove(&id);
            }
            Delivery::Event(Event::LaunchDropped { id, task, .. }) => {
                let kind = self.tasks.remove(&id).and_then(|it| it.kind);
                self.submit(sdk, kind.expect("it launched the task itself"), task);
            }
            Delivery::Event(Event::Revocation { id, refusal: None, .. }) if env.fault_one_in(3) => {
                let substitute = env.rng.choice(self.tasks.keys()).cloned();
                sdk.substitute(id, substitute.into_iter().collect());
            }
            Delivery::Event(_) => {}
        }
    }

    fn told(&self, env: &mut Env, id: &TaskId, status: &TaskStatus) {
        env.trace(|| format!("the program is told {id} is {}", status.state));
        if !self.tasks.contains_key(id) {
            env.checker.fail(Rule::UpdatesInOrder, format!("{id} has an event after its end"));
        }
        if status.reason == Some(Reason::InvalidTask) {
            env.checker.fail(Rule::ValidCallsPass, format!("{id}: {}", status.message));
        }
        if status.task != *id {
            env.cover(Coverage::Rerun);
        }
        env.program_is_told(status);
    }

    pub fn answer_offer(&mut self, sdk: &mut State, id: OfferId) {
        let Some(offer) = self.offers.remove(&id) else { return };
        let mut left = sdk.offer(id).unwrap_or(&offer).resources.clone();
        let (fitting, waiting): (VecDeque<_>, _) = self.backlog.drain(..).partition(|(kind, _)| {
            let mut needs = shape(kind);
            needs += &offer.overhead.clone().into();
            left.pick(&needs).inspect(|picked| left -= picked).is_some()
        });
        self.backlog = waiting;
        let (kinds, tasks): (Vec<_>, Vec<_>) = fitting.into_iter().unzip();
        for (task, kind) in sdk.launch(&offer, tasks).into_iter().zip(kinds) {
            self.track(task, kind);
        }
        // As when the program drops its `Offer`. It does nothing to an offer that was used.
        sdk.decline(id, Duration::from_secs(3));
        if self.backlog.is_empty() {
            sdk.suppress(self.open_role.iter().cloned().collect()).unwrap();
        }
    }
}
