//! Clusters large enough for searches by domain, and queues long enough for the fit filter to matter.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allot_core::{Core, Effects, Input, Message, Placement, PlacementPolicy, SessionId, Settings};
use allot_model::agent::{AgentInfo, Isolation, Order, Register, Report};
use allot_model::scheduler::{
    Accept, Call, Event, FrameworkInfo, Launch, Subscribe, SubscribeMode,
};
use allot_model::{
    Command, Demand, Epoch, Outcome, Quantities, Rule, TaskId, TaskSpec, TaskState, TaskStatus,
    Time,
};
use fastrand::Rng;

const AGENTS: usize = 700;
const FRAMEWORKS: usize = 40;

const CONSTRAINTS: [&[&str]; 13] = [
    &[],
    &["zone=z0"],
    &["zone!=z0"],
    &["zone in (z0,z1)", "rack exists"],
    &["rack in (r1,r2,r3,r99)"],
    &["max 1 per hostname"],
    &["max 2 per rack"],
    &["max 9 per zone"],
    &["spread over rack"],
    &["spread over zone"],
    &["spread over hostname"],
    &["spread over rack", "zone=z1"],
    &["spread over zone", "max 1 per rack"],
];

/// The core, and separate accounting that is kept only from its placements.
struct Cluster {
    core: Core,
    now: Time,
    agents: Vec<(AgentInfo, Quantities)>,
    demands: Vec<Demand>,
    /// Each framework's tasks, by agent.
    placed: Vec<Vec<usize>>,
    running: Vec<(usize, usize, TaskId)>,
    launched: usize,
}

impl Cluster {
    fn new(placement: PlacementPolicy) -> Self {
        let mut settings = Settings::default();
        settings.simulation.trace_placements = true;
        settings.placement = placement;
        let (now, agents, demands, placed, running, launched) = Default::default();
        let core = Core::recover(settings, "c".parse().unwrap(), Epoch(1), now, vec![]).unwrap();
        Self { core, now, agents, demands, placed, running, launched }
    }

    fn handle(&mut self, input: Input) -> Effects {
        let mut effects = Effects::default();
        self.core.handle(self.now, input, &mut effects);
        self.core.handle(self.now, Input::Committed(u64::MAX), &mut effects);
        effects
    }

    fn call(&mut self, framework: usize, call: Call) -> Effects {
        self.handle(Input::Scheduler(SessionId((AGENTS + framework) as u64), call))
    }

    fn add_agent(&mut self, random: &mut Rng) {
        let index = self.agents.len();
        let rack =
            if random.u8(..20) == 0 { String::new() } else { format!(";rack:r{}", index % 24) };
        let resources = format!("cpus:{};mem:{}GiB", random.u8(1..6), random.u8(1..8));
        self.add_agent_with(&resources, &rack);
    }

    fn add_agent_with(&mut self, resources: &str, rack: &str) {
        let index = self.agents.len();
        let info = AgentInfo {
            id: index.to_string().parse().unwrap(),
            hostname: format!("h{index}").parse().unwrap(),
            resources: resources.parse().unwrap(),
            reservations: Default::default(),
            attributes: std::sync::Arc::new(format!("zone:z{}{rack}", index % 2).parse().unwrap()),
            overhead: Default::default(),
            isolation: Isolation::None,
            enforces: Default::default(),
            features: allot_model::Features::ALL,
            version: String::new(),
            mesos_address: None,
            task_users: Default::default(),
            containment: Default::default(),
        };
        self.agents.push((info.clone(), info.resources.amounts().clone()));
        let (instance, condition) = ("i".parse().unwrap(), Default::default());
        let register = Register {
            volumes: Vec::new(),
            info,
            instance,
            condition,
            membership: None,
            tasks: vec![],
        };
        self.handle(Input::Agent(SessionId(index as u64), Report::Register(Box::new(register))));
    }

    fn add_framework(&mut self, roles: usize, random: &mut Rng) {
        let shape = format!("cpus:{};mem:{}GiB", random.u8(1..4), random.u8(1..5));
        let constraints = CONSTRAINTS[self.demands.len() % CONSTRAINTS.len()];
        self.add_framework_with(roles, &shape, random.u64(20..120), constraints);
    }

    fn add_framework_with(&mut self, roles: usize, shape: &str, count: u64, constraints: &[&str]) {
        let index = self.demands.len();
        let info = FrameworkInfo {
            name: format!("f{index}").parse().unwrap(),
            roles: vec![format!("r{}", index % roles).parse().unwrap()],
            failover_timeout: Duration::ZERO,
            gateway: None,
        };
        let subscribe =
            Subscribe { info, instance: "i".parse().unwrap(), claim: SubscribeMode::TakeOver };
        self.call(index, Call::Subscribe(subscribe));
        let key = index.to_string().parse().unwrap();
        let mut demand = Demand::new(key, shape.parse().unwrap(), count);
        demand.constraints = constraints.iter().map(|it| it.parse().unwrap()).collect();
        self.demands.push(demand.clone());
        self.placed.push(Vec::new());
        self.call(index, Call::Declare(demand));
    }

    /// The agent had room and met the constraints, and no other was better for a spread.
    fn judge(&mut self, placement: &Placement) {
        let framework: usize = placement.demand.as_ref().unwrap().as_str().parse().unwrap();
        let (demand, agent) = (&self.demands[framework], placement.agent.as_str().parse().unwrap());
        let value = |agent: usize, attribute| self.agents[agent].0.attribute(attribute);
        let mut counts = BTreeMap::<_, u64>::new();
        for attribute in demand.constraints.iter().map(|it| it.attribute()) {
            for &agent in &self.placed[framework] {
                *counts.entry((attribute, value(agent, attribute))).or_default() += 1;
            }
        }
        let beside = |agent, it| counts.get(&(it, value(agent, it))).copied().unwrap_or(0);
        let fits = |&agent: &usize| {
            demand.shape.amounts().fits_within(&self.agents[agent].1)
                && demand.constraints.iter().all(|it| {
                    it.allows(value(agent, it.attribute()), beside(agent, it.attribute()) + 1)
                })
        };
        assert!(fits(&agent), "{demand:?} on {agent}");
        for spread in demand.constraints.iter().filter(|it| *it.rule() == Rule::Spread) {
            let fewest = (0..AGENTS).filter(fits).map(|it| beside(it, spread.attribute())).min();
            assert_eq!(Some(beside(agent, spread.attribute())), fewest, "{demand:?} on {agent}");
        }
        self.agents[agent].1 -= placement.resources.amounts();
        self.placed[framework].push(agent);
    }

    fn tick(&mut self) {
        let effects = self.handle(Input::Tick);
        self.core.check_invariants().unwrap();
        self.core.check_nothing_is_left_free().unwrap();
        effects.placements.iter().for_each(|placement| self.judge(placement));
        for message in effects.messages {
            let Message::Scheduler(session, Event::Offer(offer)) = message else { continue };
            let (framework, (key, slots)) = (session.0 as usize - AGENTS, &offer.slots[0]);
            let launch = |_| {
                self.launched += 1;
                let id = format!("t{}", self.launched).parse().unwrap();
                let shape = self.demands[framework].shape.clone();
                Launch {
                    task: TaskSpec::new(id, shape, Command::new(["true"])),
                    demand: Some(key.clone()),
                }
            };
            let accept = Accept { offer: offer.id, launches: (0..*slots).map(launch).collect() };
            for message in self.call(framework, Call::Accept(accept)).messages {
                if let Message::Agent(agent, Order::Launch(launch)) = message {
                    self.running.push((agent.0 as usize, framework, launch.task.id));
                }
            }
        }
    }

    fn finish(&mut self, index: usize) {
        let (agent, framework, task) = self.running.swap_remove(index);
        let at = self.placed[framework].iter().position(|&it| it == agent).unwrap();
        self.placed[framework].swap_remove(at);
        self.agents[agent].1 += self.demands[framework].shape.amounts();
        let status = TaskStatus::new(task, 1, TaskState::Ended(Outcome::Finished), self.now);
        self.handle(Input::Agent(SessionId(agent as u64), Report::Update(status)));
    }
}

#[test]
fn constraints_hold_spreads_are_even_and_nothing_that_fits_is_left() {
    for seed in 0..4 {
        let mut random = Rng::with_seed(seed);
        let mut cluster =
            Cluster::new([PlacementPolicy::Pack, PlacementPolicy::Spread][seed as usize % 2]);
        (0..AGENTS).for_each(|_| cluster.add_agent(&mut random));
        for index in 0..FRAMEWORKS {
            cluster.add_framework(if seed < 2 { FRAMEWORKS } else { 5 }, &mut random);
            if index % 13 == 12 {
                cluster.tick();
            }
        }
        for ends in [0, 1, 1, 2, 5, 40, 450, 1, 3, 30] {
            assert!(cluster.core.status().waiting_tasks != 0 && cluster.running.len() > ends);
            (0..ends).for_each(|_| cluster.finish(random.usize(..cluster.running.len())));
            cluster.tick();
        }
    }
}

/// Eight frameworks take the shapes in turn, on agents of 8 cpus and 8 GiB.
fn handed_out(shapes: &[&str], count: u64) -> Vec<Vec<usize>> {
    let mut cluster = Cluster::new(PlacementPolicy::Pack);
    (0..AGENTS).for_each(|_| cluster.add_agent_with("cpus:8;mem:8GiB", ""));
    for shape in shapes.iter().cycle().take(8) {
        cluster.add_framework_with(8, shape, count, &[]);
    }
    cluster.tick();
    cluster.placed
}

#[test]
fn a_large_demand_gets_whole_agents_and_shares_stay_equal() {
    for tasks in handed_out(&["cpus:1;mem:512MiB"], 10_000) {
        let agents = BTreeSet::from_iter(&tasks).len();
        assert_eq!(tasks.len(), AGENTS);
        assert!(agents < AGENTS / 6, "its tasks are on {agents} agents");
    }
}

#[test]
fn placement_hints_use_no_more_agents_than_packing_them() {
    let agents = |placed: Vec<Vec<usize>>| BTreeSet::from_iter(placed.concat()).len();
    assert!(agents(handed_out(&["cpus:1;mem:512MiB"], 99)) <= 99 + 1);
    // Two tasks of each shape fill an agent, which holds only two of either shape alone.
    assert!(agents(handed_out(&["cpus:3;mem:1GiB", "cpus:1;mem:3GiB"], 100)) <= 200 + 4);
}

#[test]
fn no_offer_is_rescinded_while_other_agents_are_free() {
    for placement in [PlacementPolicy::Pack, PlacementPolicy::Spread] {
        let mut cluster = Cluster::new(placement);
        (0..AGENTS).for_each(|_| cluster.add_agent_with("cpus:1;mem:1GiB", ""));
        for _ in 0..2 {
            cluster.add_framework_with(2, "cpus:1;mem:1GiB", AGENTS as u64 / 2, &[]);
            let messages = cluster.handle(Input::Tick).messages;
            let is_offer = |it: &Message| matches!(it, Message::Scheduler(_, Event::Offer(_)));
            assert!(messages.iter().all(is_offer) && messages.len() == AGENTS / 2);
            cluster.now = cluster.now + Duration::from_secs(1);
        }
    }
}

#[test]
fn a_framework_that_declines_everything_is_offered_each_agent_once() {
    for placement in [PlacementPolicy::Pack, PlacementPolicy::Spread] {
        let (mut cluster, mut random) = (Cluster::new(placement), Rng::with_seed(0));
        (0..AGENTS).for_each(|_| cluster.add_agent(&mut random));
        cluster.add_framework_with(1, "cpus:1;mem:1GiB", 1, &[]);
        let mut offered = BTreeSet::new();
        for _ in 0..=AGENTS {
            for message in cluster.handle(Input::Tick).messages {
                let Message::Scheduler(_, Event::Offer(offer)) = message else { continue };
                cluster.call(0, Call::Decline { offer: offer.id, refuse: Duration::from_secs(60) });
                assert!(offered.insert(offer.agent.clone()), "{} came twice", offer.agent);
            }
        }
        assert_eq!(offered.len(), AGENTS);
    }
}
