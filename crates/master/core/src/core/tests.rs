//! Claims over several agents. No input opens one, so these tests open it through the state.

use std::time::Duration;

use allot_model::agent::{AgentInfo, HeldTask, Isolation, Register, Report};
use allot_model::scheduler::{Call, Event, FrameworkInfo, Subscribe, SubscribeMode};
use allot_model::{Demand, Epoch, Outcome, TaskState, TaskStatus, Time};

use super::Core;
use crate::io::{Effects, Input, Message, SessionId};
use crate::settings::Settings;
use crate::state::{ClaimId, ClaimKind};

const BIG: SessionId = SessionId(10);
const SMALL: SessionId = SessionId(11);

fn parse<T: std::str::FromStr<Err: std::fmt::Debug>>(text: &str) -> T {
    text.parse().unwrap()
}

struct Rig {
    core: Core,
    now: Time,
}

impl Rig {
    /// Agents 0 and 1 each run two tasks of 2 cpus, and are full. `big` waits for two tasks of
    /// 4 cpus and has a claim on both agents. `small` waits for tasks of 1 cpu.
    fn with_claim() -> (Self, ClaimId) {
        let now = Time::default();
        let core = Core::recover(Settings::default(), parse("c"), Epoch(1), now, vec![]).unwrap();
        let mut rig = Self { core, now };
        (0..2).for_each(|agent| rig.add_full_agent(agent));
        rig.add_framework(BIG, "big", Demand::new(parse("d"), parse("cpus:4;mem:1GiB"), 2));
        rig.add_framework(SMALL, "small", Demand::new(parse("d"), parse("cpus:1;mem:1GiB"), 9));
        let state = &mut rig.core.cluster.state;
        let agents: Vec<_> = state.agents().iter().map(|(key, _)| key).collect();
        let (demand, _) = state.demands().iter().next().unwrap();
        let claim = state.open_claim(demand, &agents, ClaimKind::Earmark);
        assert_eq!(rig.send(Input::Tick), [""; 0]);
        (rig, claim)
    }

    fn add_full_agent(&mut self, agent: u64) {
        let info = AgentInfo {
            id: parse(&format!("a{agent}")),
            hostname: parse(&format!("a{agent}")),
            resources: parse("cpus:4;mem:4GiB"),
            reservations: Default::default(),
            attributes: Default::default(),
            overhead: Default::default(),
            isolation: Isolation::None,
            enforces: Default::default(),
            features: allot_model::Features::ALL,
            version: String::new(),
            mesos_address: None,
            task_users: Default::default(),
            containment: Default::default(),
        };
        let task = |number| HeldTask {
            id: parse(&format!("t{agent}{number}")),
            resources: parse("cpus:2"),
            started: true,
            ended: false,
            receipt: None,
        };
        let register = Register {
            volumes: Vec::new(),
            info,
            instance: parse("i"),
            condition: Default::default(),
            membership: None,
            tasks: vec![task(0), task(1)],
        };
        self.send(Input::Agent(SessionId(agent), Report::Register(Box::new(register))));
    }

    fn add_framework(&mut self, session: SessionId, name: &str, demand: Demand) {
        let info = FrameworkInfo {
            name: parse(name),
            roles: vec![parse(name)],
            failover_timeout: Duration::ZERO,
            gateway: None,
        };
        let call = Subscribe { info, instance: parse("i"), claim: SubscribeMode::TakeOver };
        self.send(Input::Scheduler(session, Call::Subscribe(call)));
        self.send(Input::Scheduler(session, Call::Declare(demand)));
    }

    /// Handles the input, commits and ticks. Returns the offers that follow.
    fn send(&mut self, input: Input) -> Vec<String> {
        let mut effects = Effects::default();
        for input in [input, Input::Committed(u64::MAX), Input::Tick] {
            self.core.handle(self.now, input, &mut effects);
            self.core.check_invariants().unwrap();
        }
        let offer = |message| match message {
            Message::Scheduler(_, Event::Offer(it)) => Some(format!(
                "{} on {}: {} tasks",
                it.role,
                it.hostname,
                it.slots.iter().map(|it| it.1).sum::<u64>()
            )),
            _ => None,
        };
        effects.messages.into_iter().filter_map(offer).collect()
    }

    fn end_task(&mut self, agent: u64, number: u64) -> Vec<String> {
        let id = parse(&format!("t{agent}{number}"));
        let status = TaskStatus::new(id, 2, TaskState::Ended(Outcome::Killed), self.now);
        self.send(Input::Agent(SessionId(agent), Report::Update(status)))
    }

    fn claimed_cpus(&self) -> u64 {
        self.core.capacity().earmarked.cpu_millis() / 1000
    }
}

#[test]
fn a_claim_is_offered_only_when_every_part_is_complete() {
    let (mut rig, _) = Rig::with_claim();
    for (agent, number) in [(0, 0), (0, 1), (1, 0)] {
        assert_eq!(rig.end_task(agent, number), [""; 0]);
    }
    assert_eq!(rig.claimed_cpus(), 6);
    assert_eq!(rig.end_task(1, 1), ["big on a0: 1 tasks", "big on a1: 1 tasks"]);
    assert_eq!(rig.claimed_cpus(), 0);
}

#[test]
fn a_claim_frees_all_its_parts_when_one_agent_drops_out() {
    let (mut rig, _) = Rig::with_claim();
    assert_eq!(rig.end_task(0, 0), [""; 0]);
    assert_eq!(rig.send(Input::Closed(SessionId(1))), ["small on a0: 2 tasks"]);
    assert_eq!(rig.claimed_cpus(), 0);
}

#[test]
fn a_claim_frees_all_its_parts_at_its_deadline_which_a_pause_postpones() {
    let (mut rig, claim) = Rig::with_claim();
    let second = Duration::from_secs(1);
    rig.core.cluster.state.set_start_by(claim, rig.now + 2 * second);
    rig.end_task(0, 0);
    rig.end_task(1, 0);
    rig.now = rig.now + 2 * second;
    assert_eq!(rig.send(Input::Paused(second)), [""; 0]);
    assert_eq!(rig.claimed_cpus(), 4);
    rig.now = rig.now + second;
    let mut offers = rig.send(Input::Tick);
    offers.sort();
    assert_eq!(offers, ["small on a0: 2 tasks", "small on a1: 2 tasks"]);
}
