//! Whatever arrives, in whatever order, the invariants hold.
//!
//! The inputs come from small pools of names, so that they collide: stale offers, repeated
//! launches, reports from the wrong agent, crashes that lose what was not synced. [`Master`] checks
//! the invariants and the commit gate after each.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use allot_core::{Command, Input, MaintenanceAction, Message, RequestId, SessionId, Settings};
use allot_model::agent::{AgentInfo, Condition, HeldTask, Isolation, Order, Register, Report};
use allot_model::scheduler::{
    Accept, Call, Event, FrameworkInfo, Launch, Offer, Subscribe, SubscribeMode, TaskRef,
};
use allot_model::{
    Demand, Outcome, Resources, RoleUpdate, TaskId, TaskKind, TaskState, TaskStatus,
    split_reservations,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::master::Master;
use crate::volumes::Volumes;
use crate::world::{mounts, task};

const MACHINES: [&str; 3] =
    ["cpus:4;mem:4GiB;ports:[80-83]", "cpus:2;mem:8GiB;gpus:{a,b}", "cpus:0.5;mem:1GiB;ports:[80]"];
const SHAPES: [&str; 6] = [
    "cpus:0.1;mem:64",
    "cpus:1;mem:3GiB",
    "cpus:3",
    "mem:1GiB;ports:2",
    "cpus:0.5;gpus:1",
    "cpus:0.3;ports:[80]",
];
const QUOTAS: [&str; 4] = ["cpus:1", "cpus:3;mem:4GiB", "gpus:1;mem:1GiB", ""];
const CONSTRAINTS: [&str; 4] =
    ["max 1 per rack", "spread over hostname", "rack=r1", "max 2 per hostname"];
const ROLES: [&str; 4] = ["a", "a/x", "a/y", "b"];

/// A kind of input, and three numbers that choose its details.
type Step = (u8, usize, usize, usize);

#[derive(Default)]
struct Peers {
    sessions: u64,
    agents: [u64; 3],
    frameworks: [u64; 3],
    offers: Vec<(SessionId, Offer)>,
    updates: Vec<(SessionId, TaskStatus)>,
    launches: Vec<(SessionId, HeldTask)>,
    accepts: Vec<(usize, Accept)>,
    /// The last update that any framework saw of each task.
    seen: BTreeMap<TaskId, TaskStatus>,
    /// `None` on a cluster without volumes.
    volumes: Option<Volumes>,
}

fn pick<T: std::str::FromStr<Err: std::fmt::Debug>>(pool: &[&str], index: usize) -> T {
    pool[index % pool.len()].parse().unwrap()
}

fn recent<T>(items: &[T], back: usize) -> Option<&T> {
    items.get(items.len().checked_sub(1 + back % 4)?).or(items.last())
}

impl Peers {
    fn register(&mut self, who: usize, machine: usize, forgotten: usize) -> Input {
        self.sessions += 1;
        self.agents[who] = self.sessions;
        let mut info = AgentInfo {
            id: pick(&["a1", "a2", "a3"], who),
            hostname: pick(&["a1", "a2", "a3"], who),
            resources: pick(&MACHINES, who + machine / 10),
            reservations: split_reservations(["", "", "cpus(a):0.5;mem(a/x):512"][machine % 3])
                .unwrap()
                .1,
            attributes: Arc::new(pick(&["rack:r1", "rack:r1", "", "rack:r2"], who + machine / 8)),
            overhead: pick(&["", "cpus:0.25;mem:64", "", "cpus:0.1"], machine),
            isolation: Isolation::None,
            enforces: Default::default(),
            features: allot_model::Features::ALL,
            version: String::new(),
            mesos_address: None,
            task_users: ["u", "v"].into_iter().skip(machine % 3).map(Into::into).collect(),
            containment: Default::default(),
        };
        let tasks = self.launches.iter().skip(forgotten).map(|(_, task)| task.clone()).collect();
        let volumes = self.volumes.as_mut().map(|it| it.register(self.sessions, &mut info));
        let register = Register {
            volumes: volumes.unwrap_or_default(),
            info,
            instance: "i".parse().unwrap(),
            condition: Default::default(),
            membership: None,
            tasks,
        };
        Input::Agent(SessionId(self.sessions), Report::Register(Box::new(register)))
    }

    fn subscribe(&mut self, who: usize, role: usize, instance: usize) -> Input {
        self.sessions += 1;
        self.frameworks[who] = self.sessions;
        let info = FrameworkInfo {
            name: pick(&["f", "g", "h"], who),
            roles: vec![pick(&ROLES, role), pick(&ROLES, role + 1)],
            failover_timeout: Duration::from_secs(100),
            gateway: None,
        };
        let call = Subscribe {
            info,
            instance: pick(&["1", "2"], instance),
            claim: SubscribeMode::TakeOver,
        };
        Input::Scheduler(SessionId(self.sessions), Call::Subscribe(call))
    }

    fn accept(&mut self, back: usize, first_id: usize) -> Option<Input> {
        let (session, offer) = recent(&self.offers, back)?;
        let launch = |(index, (key, _)): (usize, &(allot_model::DemandKey, u64))| {
            let shape: Resources = pick(&SHAPES, key.as_str().parse().unwrap());
            let mut task = task(&format!("t{}", first_id + index), shape);
            if let Some(executor) = offer.executors.first().filter(|_| first_id.is_multiple_of(2)) {
                task.kind =
                    TaskKind::InExecutor { executor: executor.clone(), data: Arc::default() };
                task.command = Default::default();
            } else if first_id.is_multiple_of(3) {
                task.kind = TaskKind::Executor;
            } else if self.volumes.is_some() {
                // Now and then, not the volumes that the demand has named.
                let key = key.as_str().parse::<usize>().unwrap()
                    + usize::from(first_id.is_multiple_of(7));
                task.mounts = mounts(&Volumes::uses(key));
            }
            Launch { task, demand: Some(key.clone()) }
        };
        let launches = offer.slots.iter().chain(&offer.slots).enumerate().map(launch).collect();
        let accept = Accept { offer: offer.id, launches };
        let who = self.frameworks.iter().position(|&own| own == session.0).unwrap_or(0);
        self.accepts.push((who, accept.clone()));
        Some(Input::Scheduler(*session, Call::Accept(accept)))
    }

    fn input(&mut self, (kind, who, x, y): Step) -> Option<Input> {
        let call = |call| Input::Scheduler(SessionId(self.frameworks[who]), call);
        let launched = recent(&self.launches, x);
        let task_id = launched.map_or_else(|| pick(&["t0", "t1"], y), |(_, task)| task.id.clone());
        let operator = |command| Input::Operator(RequestId(0), command);
        let agent = || ["a1", "a2", "a3"][who].to_string();
        Some(match kind {
            55.. => self.volumes.as_mut()?.input(SessionId(self.agents[who]), x, y)?,
            41..=43 => call(Call::Revive {
                roles: Vec::new(),
                minimum: (y == 0).then(|| pick(&SHAPES, x)),
            }),
            44 if y > 5 => {
                let condition =
                    Condition { set_aside: (y > 8).then(String::new), ..Condition::default() };
                Input::Agent(SessionId(self.agents[who]), Report::Condition(condition))
            }
            44 => call(Call::Suppress { roles: Vec::new() }),
            46 if y > 7 => {
                let action = match x {
                    0..=3 => MaintenanceAction::Activate,
                    4..=6 => MaintenanceAction::Cordon,
                    7..=10 => MaintenanceAction::Drain {
                        start_in: Duration::from_secs(x as u64 - 7),
                        deadline: (x % 2 == 0).then_some(Duration::from_millis(500)),
                    },
                    _ => MaintenanceAction::Gone { force: true },
                };
                operator(Command::SetMaintenance {
                    agents: vec![agent()],
                    action,
                    reason: String::new(),
                })
            }
            46 if y > 5 => {
                operator(Command::SetRevocation(pick(&["on", "off", "on", "dry-run"], x)))
            }
            23 if y > 5 => call(Call::Substitute {
                revocation: pick(&["r1-1", "r1-2", "r2-1"], y),
                tasks: vec![task_id],
            }),
            45..=46 => {
                let mut update = RoleUpdate::default();
                update.weight = (who == 0).then(|| pick(&["1", "3"], y));
                update.guarantee = (who == 1).then(|| pick(&QUOTAS, y));
                update.limit = (who == 2).then(|| pick(&QUOTAS, y));
                update.revocable = Some(y % 3 != 0);
                update.force = x > 5;
                operator(Command::SetRole(pick(&ROLES, x), update))
            }
            47 => operator(Command::Reserve {
                agent: agent(),
                role: pick(&ROLES, x),
                resources: pick(&SHAPES, y),
            }),
            48 if y < 6 => operator(Command::Unreserve { agent: agent(), role: pick(&ROLES, x) }),
            48 => operator(Command::RemoveRole(pick(&ROLES, x))),
            0..=1 => self.register(who, x, y),
            2..=3 => self.subscribe(who, x, y),
            4..=8 => {
                let key = (x % SHAPES.len()).to_string().parse().unwrap();
                let mut demand = Demand::new(key, pick(&SHAPES, x), y as u64);
                demand.in_executors = y == 11;
                demand.priority = (x / SHAPES.len()) as i32;
                demand.constraints.extend((x > 7).then(|| pick(&CONSTRAINTS, x)));
                demand.user = (x == 7).then(|| "u".into());
                demand.avoid.extend((y % 4 == 1).then(|| pick(&["a1", "a2", "a3"], y / 4)));
                demand.avoid_failing = who != 2;
                demand.wait_for_other_agents = who != 1;
                if self.volumes.is_some() && !demand.in_executors {
                    demand.volumes = Volumes::uses(x);
                }
                call(Call::Declare(demand))
            }
            9..=13 => self.accept(who, x * 12 + y)?,
            14 => {
                let (who, accept) = recent(&self.accepts, x)?.clone();
                Input::Scheduler(SessionId(self.frameworks[who]), Call::Accept(accept))
            }
            15 => {
                let (session, offer) = recent(&self.offers, x)?;
                let refuse = Duration::from_secs(y as u64);
                Input::Scheduler(*session, Call::Decline { offer: offer.id, refuse })
            }
            16..=19 => {
                let outcome = if kind == 16 { Outcome::Finished } else { Outcome::Failed };
                let state = [TaskState::Running, TaskState::Ended(outcome)][y % 2];
                let status = TaskStatus::new(task_id, 1 + y as u64 % 2, state, Default::default());
                let session = if y > 9 { SessionId(self.agents[who]) } else { launched?.0 };
                Input::Agent(session, Report::Update(status))
            }
            20..=22 => {
                let (session, status) = recent(&self.updates, x)?.clone();
                Input::Scheduler(
                    session,
                    Call::Acknowledge { task: status.task, sequence: status.sequence },
                )
            }
            23 => call(Call::Kill(TaskRef { task: task_id, agent: None })),
            _ => match y {
                0..=2 => Input::Closed(SessionId(self.agents[who])),
                3..=4 => Input::Closed(SessionId(self.frameworks[who])),
                5 => call(Call::Teardown),
                6 => Input::Operator(RequestId(0), Command::TeardownFramework("f".into())),
                7..=8 => Input::Operator(RequestId(0), Command::KillTask(task_id.to_string())),
                _ => call(Call::Reconcile(Vec::new())),
            },
        })
    }

    fn observe(&mut self, message: &Message) {
        self.volumes.iter_mut().for_each(|volumes| volumes.observe(message));
        match message {
            Message::Scheduler(session, Event::Offer(offer)) => {
                self.offers.push((*session, offer.clone()))
            }
            Message::Scheduler(session, Event::Update(status)) => {
                if let Some(before) = self.seen.insert(status.task.clone(), status.clone()) {
                    let is_same = before.sequence == status.sequence;
                    assert!(!is_same || before == *status, "{before:?} became {status:?}");
                    let is_revived = before.state.is_ended() && status.sequence > before.sequence;
                    assert!(!is_revived, "{status:?} followed {before:?}");
                }
                self.updates.push((*session, status.clone()));
            }
            Message::Agent(session, Order::Launch(launch)) => {
                let (id, resources) = (launch.task.id.clone(), launch.resources.clone());
                self.launches.push((
                    *session,
                    HeldTask { id, resources, started: false, ended: false, receipt: None },
                ));
            }
            _ => {}
        }
    }
}

/// Plays the steps, and returns every message.
fn play(steps: &[Step], volumes: Option<Volumes>) -> Vec<Message> {
    let mut settings = Settings::default();
    (settings.revoke_after, settings.min_runtime) = (Duration::from_secs(1), Duration::ZERO);
    settings.max_lost_work = Duration::from_secs(3);
    let mut master = Master::new(settings);
    let policy = |index| pick(&["uncharged", "charged", "minimum"], index);
    let (mut peers, mut all) = (Peers { volumes, ..Peers::default() }, Vec::new());
    let connect = || (0..3).flat_map(|who| [(0, who, 0, 0), (2, who, who, 0), (30, 0, 0, 9)]);
    let steps = connect().chain(steps.iter().flat_map(|&step| {
        let reconnect = connect().take(if step.0 == 40 { 3 * (step.1 + 1) } else { 0 });
        std::iter::once(step).chain(reconnect)
    }));
    for step @ (kind, _, x, y) in steps {
        let messages = match kind {
            0..=25 | 41..=48 | 55.. => {
                peers.input(step).map(|input| master.handle(input)).unwrap_or_default()
            }
            26..=32 => (0..=y).map_while(|_| master.sync_one()).flatten().collect(),
            33..=39 | 49..=54 => {
                let millis = if kind >= 49 {
                    [100, 300, 600, 600, 1000, 2000, 5000, 11_000][x % 8]
                } else {
                    0
                };
                let millis =
                    if kind == 39 && y < 3 { [31_000, 31_000, 700_000][y] } else { millis };
                master.now = master.now + Duration::from_millis(millis);
                let messages = master.handle(Input::Tick);
                master.check_explanations();
                messages
            }
            40 => {
                master.settings.overhead_policy = policy(x);
                master.crash();
                Vec::new()
            }
        };
        messages.iter().for_each(|message| peers.observe(message));
        peers.volumes.iter().for_each(|volumes| volumes.check_none_is_lost(&master.core));
        all.extend(messages);
    }
    all
}

fn steps(last_kind: u8) -> impl Strategy<Value = Vec<Step>> {
    prop::collection::vec((0..=last_kind, 0usize..3, 0usize..12, 0usize..12), 0..200)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn invariants_hold_and_equal_inputs_give_equal_effects(steps in steps(54)) {
        prop_assert_eq!(play(&steps, None), play(&steps, None));
    }

    #[test]
    fn a_volume_has_one_writer_and_only_removal_loses_it(steps in steps(57)) {
        let create = (0..3).map(|name| (55, 0, name, 0));
        let steps: Vec<_> = [(49, 0, 7, 0)].into_iter().chain(create).chain(steps).collect();
        play(&steps, Some(Volumes::default()));
    }
}
