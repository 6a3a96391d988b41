//! A core among agents and frameworks that answer at once. Only the core's own time is counted.

use std::collections::VecDeque;
use std::sync::LazyLock;
use std::time::Duration;

use allot_core::{Core, Effects, Input, Message, SessionId, Settings};
use allot_model::agent::{AgentInfo, HeldTask, Isolation, Order, Register, Report};
use allot_model::records::{Change, Record};
use allot_model::scheduler::{
    Accept, Call, Event, FrameworkInfo, Launch, Offer, Subscribe, SubscribeMode, Verdict,
};
use allot_model::{
    Command, Demand, Epoch, Outcome, Resources, TaskId, TaskSpec, TaskState, TaskStatus, Time,
};
use nix::time::{ClockId, clock_gettime};

/// The most inputs between two ticks.
const BATCH: usize = 256;

fn cpu_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).unwrap().into()
}

/// The least that it takes to read the clock, which is a system call.
static READING: LazyLock<Duration> = LazyLock::new(|| {
    let readings: Vec<_> = (0..1000).map(|_| cpu_time()).collect();
    readings.windows(2).map(|pair| pair[1] - pair[0]).min().unwrap()
});

/// The CPU time of this thread that `work` takes.
pub fn timed<T>(work: impl FnOnce() -> T) -> (Duration, T) {
    let (start, result) = (cpu_time(), work());
    ((cpu_time() - start).saturating_sub(*READING), result)
}

/// What the core has done, and the time that it took.
#[derive(Clone, Copy, Default)]
pub struct Meter {
    pub in_ticks: Duration,
    pub in_all: Duration,
    pub launches: u32,
}

pub struct Cluster {
    pub core: Core,
    pub now: Time,
    pub meter: Meter,
    /// With the session of each one's agent.
    pub running: Vec<(SessionId, TaskId)>,
    /// Every record that was put, if it is `Some`.
    pub stored: Option<Vec<Record>>,
    pub agents: Vec<AgentInfo>,
    shapes: Vec<Resources>,
    inbox: VecDeque<Input>,
    effects: Effects,
    tasks: u64,
}

pub fn recover(epoch: u64, records: Vec<Record>) -> Core {
    let mut settings = Settings::default();
    settings.min_runtime = Duration::ZERO;
    Core::recover(settings, "bench".parse().unwrap(), Epoch(epoch), Time::default(), records)
        .unwrap()
}

/// As long as a UUID, and as scattered.
fn scattered(number: u64) -> String {
    format!("{:032x}", u128::from(number).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835))
}

pub fn registration(index: usize, info: AgentInfo, tasks: Vec<HeldTask>) -> Input {
    let (instance, condition) = ("i".parse().unwrap(), Default::default());
    let register =
        Register { volumes: Vec::new(), info, instance, condition, membership: None, tasks };
    Input::Agent(SessionId(index as u64), Report::Register(Box::new(register)))
}

impl Cluster {
    pub fn new() -> Self {
        let (now, meter, running, stored, agents, shapes, inbox, effects, tasks) =
            Default::default();
        let core = recover(1, vec![]);
        Self { core, now, meter, running, stored, agents, shapes, inbox, effects, tasks }
    }

    /// Agents have the first sessions, so they come before any framework.
    pub fn add_agent(&mut self, resources: &str, attributes: &str) {
        let index = self.agents.len();
        let info = AgentInfo {
            id: scattered(index as u64).parse().unwrap(),
            hostname: format!("host{index}").parse().unwrap(),
            resources: resources.parse().unwrap(),
            reservations: Default::default(),
            attributes: std::sync::Arc::new(attributes.parse().unwrap()),
            overhead: Default::default(),
            isolation: Isolation::None,
            enforces: Default::default(),
            features: allot_model::Features::ALL,
            version: String::new(),
            mesos_address: None,
            task_users: Default::default(),
            containment: Default::default(),
        };
        self.agents.push(info.clone());
        self.send(registration(index, info, vec![]));
    }

    pub fn subscribe(&mut self, framework: usize, role: &str) {
        let info = FrameworkInfo {
            name: format!("f{framework}").parse().unwrap(),
            roles: vec![role.parse().unwrap()],
            failover_timeout: Duration::from_secs(60),
            gateway: None,
        };
        let (instance, claim) = ("i".parse().unwrap(), SubscribeMode::TakeOver);
        self.call(framework, Call::Subscribe(Subscribe { info, instance, claim }));
    }

    pub fn declare(&mut self, framework: usize, shape: &str, constraints: &[String], count: u64) {
        let mut demand = Demand::new("d".parse().unwrap(), shape.parse().unwrap(), count);
        demand.constraints = constraints.iter().map(|it| it.parse().unwrap()).collect();
        self.shapes.resize(self.shapes.len().max(framework + 1), Resources::default());
        self.shapes[framework] = demand.shape.clone();
        self.call(framework, Call::Declare(demand));
    }

    pub fn call(&mut self, framework: usize, call: Call) {
        self.send(Input::Scheduler(SessionId((self.agents.len() + framework) as u64), call));
    }

    pub fn send(&mut self, input: Input) {
        self.inbox.push_back(input);
    }

    /// Ends the task with this place in `running`.
    pub fn finish(&mut self, index: usize) {
        let (agent, task) = self.running.swap_remove(index);
        let status = TaskStatus::new(task, 2, TaskState::Ended(Outcome::Finished), self.now);
        self.send(Input::Agent(agent, Report::Update(status)));
    }

    /// Passes on all that waits, with no tick and no answers.
    pub fn deliver(&mut self) {
        for input in self.inbox.drain(..).chain([Input::Committed(u64::MAX)]) {
            self.core.handle(self.now, input, &mut Effects::default());
        }
    }

    /// The time of one tick, and the messages that come of it. Nobody answers them.
    pub fn tick(&mut self) -> (Duration, usize) {
        let mut effects = Effects::default();
        let (took, ()) = timed(|| self.core.handle(self.now, Input::Tick, &mut effects));
        self.core.handle(self.now, Input::Committed(u64::MAX), &mut effects);
        (took, effects.messages.len())
    }

    /// Goes on until nothing more happens, as the master does: a batch of inputs and then a tick.
    pub fn settle(&mut self) {
        loop {
            let batch = self.inbox.drain(..self.inbox.len().min(BATCH));
            let (in_inputs, ()) =
                timed(|| batch.for_each(|it| self.core.handle(self.now, it, &mut self.effects)));
            let (in_tick, ()) =
                timed(|| self.core.handle(self.now, Input::Tick, &mut self.effects));
            self.meter.in_ticks += in_tick;
            self.meter.in_all += in_inputs + in_tick;
            self.answer();
            if self.inbox.is_empty() {
                return;
            }
        }
    }

    fn answer(&mut self) {
        let mut effects = std::mem::take(&mut self.effects);
        if !effects.changes.is_empty() {
            self.inbox.push_front(Input::Committed(u64::MAX));
        }
        for change in effects.changes.drain(..) {
            if let (Some(stored), Change::Put(record)) = (&mut self.stored, change) {
                stored.push(record);
            }
        }
        effects.observations.clear();
        for message in effects.messages.drain(..) {
            match message {
                Message::Scheduler(session, Event::Offer(offer)) => self.accept(session, &offer),
                Message::Scheduler(_, Event::Launched { results, .. }) => {
                    assert!(results.iter().all(|it| it.verdict == Verdict::Accepted), "{results:?}")
                }
                Message::Scheduler(session, Event::Update(TaskStatus { task, sequence, .. })) => {
                    self.send(Input::Scheduler(session, Call::Acknowledge { task, sequence }))
                }
                Message::Agent(session, Order::Launch(launch)) => {
                    let task = launch.task.id;
                    self.meter.launches += 1;
                    self.running.push((session, task.clone()));
                    let status = TaskStatus::new(task, 1, TaskState::Running, self.now);
                    self.send(Input::Agent(session, Report::Update(status)));
                }
                Message::Close(_, refusal) => panic!("{refusal:?}"),
                _ => {}
            }
        }
        self.effects = effects;
    }

    /// Like the SDK, a framework numbers its tasks after a prefix of its own.
    fn accept(&mut self, session: SessionId, offer: &Offer) {
        let (key, slots) = &offer.slots[0];
        let shape = &self.shapes[session.0 as usize - self.agents.len()];
        let launch = |_| {
            self.tasks += 1;
            let id = format!("{:.16}-{}", scattered(session.0), self.tasks).parse().unwrap();
            let task = TaskSpec::new(id, shape.clone(), Command::new(["true"]));
            Launch { task, demand: Some(key.clone()) }
        };
        let launches = (0..*slots).map(launch).collect();
        self.send(Input::Scheduler(session, Call::Accept(Accept { offer: offer.id, launches })));
    }
}
