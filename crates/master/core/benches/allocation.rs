//! The cost of allocation in the core alone, on one thread: `cargo bench -p allot-core`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use allot_core::{Command, Core, Effects, Input, Message, RequestId, SessionId, Settings};
use allot_model::agent::{AgentInfo, Isolation, Register, Report};
use allot_model::scheduler::{Accept, Call, Claim, Event, FrameworkInfo, Launch, Subscribe};
use allot_model::{
    Demand, Epoch, Outcome, Resources, RoleUpdate, TaskSpec, TaskState, TaskStatus, Time,
};

const RUNS: usize = 5;
const MACHINE: &str = "cpus:24;mem:96GiB;disk:1TiB;ports:[31000-32000]";
const SHAPES: [&str; 4] =
    ["cpus:1;mem:1GiB", "cpus:2;mem:16GiB", "cpus:4;mem:8GiB;ports:1", "cpus:8;mem:8GiB"];

struct Cluster {
    core: Core,
    agents: u64,
    now: Time,
}

impl Cluster {
    /// Agents have the first sessions, and the frameworks those after them.
    fn new(agents: u64, frameworks: u64, role: fn(u64) -> String) -> Self {
        let cluster = "bench".parse().unwrap();
        let mut settings = Settings::default();
        (settings.max_uncommitted, settings.min_runtime) = (u64::MAX, Duration::ZERO);
        let core = Core::recover(settings, cluster, Epoch(1), Time::default(), vec![]).unwrap();
        let mut this = Self { core, agents, now: Time::default() };
        for index in 0..agents {
            let info = AgentInfo {
                id: format!("{index}").parse().unwrap(),
                hostname: format!("host{index}").parse().unwrap(),
                resources: MACHINE.parse().unwrap(),
                reservations: Default::default(),
                attributes: Arc::default(),
                overhead: Default::default(),
                isolation: Isolation::None,
                enforces: Default::default(),
                version: String::new(),
                mesos_address: None,
            };
            let register = Register {
                info,
                instance: "i".parse().unwrap(),
                condition: Default::default(),
                membership: None,
                tasks: vec![],
            };
            this.handle(Input::Agent(SessionId(index), Report::Register(Box::new(register))));
        }
        for index in 0..frameworks {
            let info = FrameworkInfo {
                name: format!("f{index}").parse().unwrap(),
                roles: vec![role(index).parse().unwrap()],
                failover_timeout: Duration::ZERO,
                mesos: None,
            };
            let subscribe =
                Subscribe { info, instance: "i".parse().unwrap(), claim: Claim::TakeOver };
            this.call(index, Call::Subscribe(subscribe));
        }
        this.handle(Input::Committed(u64::MAX));
        this
    }

    fn handle(&mut self, input: Input) -> Vec<Message> {
        let mut effects = Effects::default();
        self.core.handle(self.now, input, &mut effects);
        effects.messages
    }

    fn call(&mut self, framework: u64, call: Call) {
        self.handle(Input::Scheduler(SessionId(self.agents + framework), call));
    }
}

/// The time of the one tick that offers the whole cluster, and the offers that it makes.
fn first_allocation(
    agents: u64,
    frameworks: u64,
    role: fn(u64) -> String,
    quotas: bool,
) -> (Duration, usize) {
    let mut cluster = Cluster::new(agents, frameworks, role);
    for index in 0..frameworks {
        if quotas {
            let mut update = RoleUpdate::default();
            update.guarantee = Some("cpus:12;mem:48GiB".parse().unwrap());
            update.limit = Some("cpus:36;mem:144GiB".parse().unwrap());
            cluster.handle(Input::Operator(
                RequestId(0),
                Command::SetRole(role(index).parse().unwrap(), update),
            ));
        }
        cluster.call(index, Call::Revive { roles: vec![], minimum: None });
    }
    let start = Instant::now();
    let offers = cluster.handle(Input::Tick);
    let elapsed = start.elapsed();
    assert_eq!(cluster.core.status().capacity.free.cpu_millis(), 0, "not everything was offered");
    (elapsed, offers.len())
}

/// On a full cluster where every framework waits: the time from one task's end to the accepted
/// launches that refill its room, as a mean.
fn refill(agents: u64, frameworks: u64) -> (Duration, usize) {
    const ENDS: usize = 5000;
    let shapes = SHAPES.map(|shape| shape.parse::<Resources>().unwrap());
    let mut cluster = Cluster::new(agents, frameworks, |index| format!("r{}", index / 10));
    for index in 0..frameworks {
        let shape = shapes[index as usize % shapes.len()].clone();
        cluster.call(index, Call::Declare(Demand::new("d".parse().unwrap(), shape, 1_000_000)));
    }
    let mut running = Vec::new();
    let fill = |cluster: &mut Cluster, running: &mut Vec<_>| {
        for message in cluster.handle(Input::Tick) {
            let Message::Scheduler(session, Event::Offer(offer)) = message else { continue };
            let shape = &shapes[(session.0 - agents) as usize % shapes.len()];
            let launch = |_| {
                let id = format!("t{}", running.len()).parse().unwrap();
                let task = TaskSpec::new(id, shape.clone(), allot_model::Command::new(["true"]));
                running.push((SessionId(offer.agent.as_str().parse().unwrap()), task.id.clone()));
                Launch { task, demand: Some(offer.slots[0].0.clone()) }
            };
            let launches = (0..offer.slots[0].1).map(launch).collect();
            cluster.handle(Input::Scheduler(
                session,
                Call::Accept(Accept { offer: offer.id, launches }),
            ));
        }
        cluster.handle(Input::Committed(u64::MAX));
    };
    fill(&mut cluster, &mut running);
    let (before, start) = (running.len(), Instant::now());
    for index in 0..ENDS {
        let (agent, task) = running[index * (before / ENDS)].clone();
        let status = TaskStatus::new(task, 1, TaskState::Ended(Outcome::Finished), Time::default());
        cluster.handle(Input::Agent(agent, Report::Update(status)));
        fill(&mut cluster, &mut running);
    }
    (start.elapsed() / ENDS as u32, running.len() - before)
}

/// On a cluster that `holders` frameworks have filled with 20 tasks an agent: the time of the tick
/// in which victims are chosen for a newcomer's task of this shape, and the notices that it sends.
fn choose_victims(
    agents: u64,
    holders: u64,
    shape: &str,
    constraint: &str,
    ticks_before: u32,
) -> (Duration, usize) {
    let mut cluster = Cluster::new(agents, holders + 1, |index| format!("r{index}"));
    let small: Resources = "cpus:1.2;mem:4GiB".parse().unwrap();
    for index in 0..holders {
        cluster.call(
            index,
            Call::Declare(Demand::new("d".parse().unwrap(), small.clone(), agents * 20 / holders)),
        );
    }
    for message in cluster.handle(Input::Tick) {
        let Message::Scheduler(session, Event::Offer(offer)) = message else { continue };
        let launch = |index| {
            let id = format!("{}-{index}", offer.id).parse().unwrap();
            let task = TaskSpec::new(id, small.clone(), allot_model::Command::new(["true"]));
            Launch { task, demand: Some(offer.slots[0].0.clone()) }
        };
        let launches = (0..offer.slots[0].1).map(launch).collect();
        cluster
            .handle(Input::Scheduler(session, Call::Accept(Accept { offer: offer.id, launches })));
        // Freeing all launches at once would leave the timed tick a heap to tidy.
        cluster.handle(Input::Committed(u64::MAX));
    }
    assert_eq!(cluster.core.status().live_tasks, agents * 20);
    let mut demand = Demand::new("d".parse().unwrap(), shape.parse().unwrap(), 1);
    demand.constraints.push(constraint.parse().unwrap());
    cluster.call(holders, Call::Declare(demand));
    cluster.handle(Input::Tick);
    cluster.handle(Input::Committed(u64::MAX));
    cluster.now = Time::default() + Duration::from_secs(30);
    for _ in 0..ticks_before {
        cluster.handle(Input::Tick);
        cluster.now = cluster.now + Duration::from_secs(2);
    }
    let start = Instant::now();
    cluster.handle(Input::Tick);
    (start.elapsed(), cluster.handle(Input::Committed(u64::MAX)).len())
}

fn report(what: &str, counted: &str, run: impl Fn() -> (Duration, usize)) {
    if std::env::args().skip(1).any(|word| !word.starts_with('-') && !what.contains(&word)) {
        return;
    }
    let mut runs: Vec<_> = (0..RUNS).map(|_| run()).collect();
    runs.sort();
    let (median, count) = runs[RUNS / 2];
    println!("{what:<62} {median:>9.1?}  ({count} {counted})");
}

fn main() {
    let flat = |index| format!("r{index}");
    let nested = |index| format!("p{}/r{index}", index % 50);
    println!("Median of {RUNS} runs");
    report("10,000 agents, 1,000 frameworks: first allocation", "offers", || {
        first_allocation(10_000, 1000, flat, false)
    });
    report("3,000 agents, 3,000 roles with quotas: first allocation", "offers", || {
        first_allocation(3000, 3000, flat, true)
    });
    report("The same, under 50 parent roles", "offers", || {
        first_allocation(3000, 3000, nested, true)
    });
    report("5,000 agents, 1,000 frameworks: one task's end and refill", "launches", || {
        refill(5000, 1000)
    });
    report("The same, 50,000 agents", "launches", || refill(50_000, 1000));
    report("10,000 agents, 200,000 tasks: choosing victims", "notices", || {
        choose_victims(10_000, 100, "cpus:4;mem:8GiB", "hostname exists", 0)
    });
    report("The same, where no agent would do", "notices", || {
        choose_victims(10_000, 100, "cpus:4;mem:8GiB", "rack exists", 0)
    });
    report("The same, at each later tick", "notices", || {
        choose_victims(10_000, 100, "cpus:4;mem:8GiB", "rack exists", 2)
    });
}
