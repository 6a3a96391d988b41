//! Every model value survives the wire, and what is malformed is refused with its cause.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use allot_model::agent::{
    AgentInfo, Assignment, Condition, HeldTask, Isolation, Order, Register, Report,
};
use allot_model::records::{FrameworkRecord, Progress, Record, ReservationRecord, TaskRecord};
use allot_model::scheduler::*;
use allot_model::*;
use allot_proto::{refusal_of, status_of, store, v1};

const SPAN: Duration = Duration::from_millis(1500);

fn read<T: std::str::FromStr<Err = Invalid>>(text: &str) -> T {
    text.parse().unwrap()
}

#[track_caller]
fn survives<M, T>(value: T)
where
    M: prost::Message + Default + From<T>,
    T: TryFrom<M, Error = Invalid> + Clone + Debug + PartialEq,
{
    let bytes = M::from(value.clone()).encode_to_vec();
    assert_eq!(T::try_from(M::decode(&bytes[..]).unwrap()), Ok(value));
}

#[track_caller]
fn refused<T: TryFrom<M, Error = Invalid> + Debug, M>(message: M, cause: &str) {
    let error = T::try_from(message).unwrap_err().to_string();
    assert!(error.contains(cause), "{error}");
}

fn resources() -> Resources {
    read("cpus:1.5;mem:1GiB;disk:2GiB;ports:[80,90-99];gpus:{a,b};licences:0.5")
}

fn spec() -> TaskSpec {
    let mut command = Command::new(["echo", "hi"]);
    command.env.insert("A".into(), "1".into());
    (command.cwd, command.user) = (Some("/tmp".into()), Some("nobody".into()));
    let mut spec = TaskSpec::new(read("t"), read("cpus:1;ports:2;gpus:1"), command);
    let mut image = allot_model::Image::new("redis:7");
    image.digest = Some("sha256:00".into());
    image.login = Some(read("hub"));
    image.entrypoint = Some(String::new());
    image.user = Some("redis:1".into());
    spec.image = Some(image.into());
    spec.mounts = vec![
        allot_model::Mount::volume("db", "data"),
        allot_model::Mount::host("/srv", "/in").read_only(),
    ];
    spec.secrets = vec![allot_model::SecretRef::variable(read("password"), "PASSWORD")];
    spec.stdin = allot_model::Stdin::Terminal(allot_model::WindowSize { rows: 50, columns: 132 });
    (spec.name, spec.grace, spec.requires) = ("name".into(), SPAN, read("cpus,processes"));
    spec.labels.insert("k".into(), "v".into());
    (spec.cpu_cap, spec.time_limit, spec.kind) = (true, Some(SPAN), TaskKind::Executor);
    spec.checkpoints = true;
    spec.backpressure = true;
    spec
}

fn status() -> TaskStatus {
    let state = TaskState::Ended(Outcome::Failed);
    let mut status = TaskStatus::new(read("t"), 2, state, Time::from_micros(3))
        .because(Reason::OutOfMemory, "too big");
    (status.exit_code, status.signal) = (Some(0), Some(9));
    (status.mem_limit, status.mem_peak, status.output_bytes) = (Some(4), Some(5), Some(0));
    (status.healthy, status.cpu_time) = (Some(false), Some(Duration::from_micros(6)));
    status.leftover_processes = 8;
    status.throttled_time = Some(Duration::from_micros(7));
    status
}

fn framework() -> FrameworkInfo {
    FrameworkInfo {
        name: read("f"),
        roles: vec![read("b/c"), read("a")],
        failover_timeout: SPAN,
        gateway: None,
    }
}

fn agent() -> AgentInfo {
    AgentInfo {
        id: read("a"),
        hostname: read("h"),
        resources: resources(),
        reservations: [(read("a/b"), read("cpus:1;ports:[80];gpus:1"))].into(),
        attributes: Arc::new(read("rack:r1")),
        isolation: Isolation::CgroupsV2,
        enforces: read("mem"),
        features: read("images,stdin"),
        version: "1".into(),
        overhead: read("cpus:0.25;mem:1"),
        mesos_address: None,
        task_users: Default::default(),
        containment: Default::default(),
    }
}

fn offer(resources: Resources) -> Offer {
    Offer {
        id: read("o1-2"),
        role: read("r"),
        agent: read("a"),
        hostname: read("h"),
        attributes: Arc::new(read("rack:r1")),
        resources,
        slots: vec![(read("k"), 3)],
        open: true,
        overhead: read("cpus:0.25"),
        executors: vec![read("e")],
        drain: Some(allot_model::DrainWindow {
            start: Time::from_micros(5),
            deadline: Some(Time::from_micros(7)),
            expected_end: None,
        }),
        held_for: SPAN / 3,
        expires_in: SPAN,
    }
}

fn message() -> ExecutorMessage {
    ExecutorMessage { executor: read("e"), data: vec![0, 255] }
}

fn condition() -> Condition {
    Condition {
        set_aside: Some("ill".into()),
        warnings: vec!["w".into()],
        measured_overhead: read("mem:3"),
    }
}

fn update() -> RoleUpdate {
    let mut update = RoleUpdate::default();
    (update.weight, update.guarantee) = (Some(read("2.5")), Some(read("cpus:1;gpus:1")));
    (update.limit, update.revocable) = (Some(read("cpus:4;disk:0")), Some(false));
    update.force = true;
    update
}

#[test]
fn calls_survive() {
    let mut demand = Demand::new(read("k"), resources(), 7);
    demand.needs = read("mounts,secrets");
    (demand.role, demand.priority, demand.requires) = (Some(read("r")), -1, read("mem"));
    let constraints = ["a=1", "a!=1", "a in (1,2)", "a exists", "max 2 per a", "spread over a"];
    demand.in_executors = true;
    demand.constraints = constraints.map(read).into();
    let subscribe =
        |claim| Call::Subscribe(Subscribe { info: framework(), instance: read("i"), claim });
    let launches = [None, Some(read("k"))].map(|demand| Launch { task: spec(), demand }).into();
    for call in [
        subscribe(SubscribeMode::TakeOver),
        subscribe(SubscribeMode::Exclusive),
        subscribe(SubscribeMode::Resume(read("f1-1"))),
        Call::Declare(demand),
        Call::Declare(Demand::new(read("k"), Resources::default(), 0)),
        Call::Accept(Accept { offer: read("o1-2"), launches }),
        Call::Decline { offer: read("o1-2"), refuse: SPAN },
        Call::Kill(TaskRef { task: read("t"), agent: None }),
        Call::Acknowledge { task: read("t"), sequence: 4 },
        Call::Reconcile(vec![TaskRef { task: read("t"), agent: Some(read("a")) }]),
        Call::Revive { roles: vec![], minimum: None },
        Call::Revive { roles: vec![read("a/b")], minimum: Some(read("cpus:1;ports:2")) },
        Call::Suppress { roles: vec![read("a"), read("b")] },
        Call::Teardown,
        Call::Message(message()),
        Call::Note { key: read("k"), value: [1].into() },
        Call::Swap {
            number: 7,
            swaps: vec![allot_model::scheduler::NoteSwap::new(read("k"), [1], [2, 3])],
        },
    ] {
        survives::<v1::SchedulerCall, _>(call);
    }
}

#[test]
fn events_survive() {
    let verdicts = [Verdict::Accepted, Verdict::Dropped("d".into()), Verdict::Invalid("i".into())];
    let results = verdicts.map(|verdict| LaunchResult { task: read("t"), verdict }).into();
    let findings =
        [Finding::Known(status()), Finding::Gone, Finding::Unreachable, Finding::Unknown];
    let answers = findings.map(|finding| Answer { task: read("t"), finding }).into();
    let (framework, cluster) = (read("f1-1"), read("c"));
    for event in [
        Event::Subscribed(Subscribed {
            framework,
            cluster,
            epoch: Epoch(2),
            heartbeat_interval: SPAN,
            notes: [(read("k"), [1].into())].into(),
        }),
        Event::Offer(offer(resources())),
        Event::Rescinded { offer: read("o1-2"), message: "r".into() },
        Event::Launched { offer: read("o1-2"), results },
        Event::Update(status()),
        Event::Reconciled { answers, last: true },
        Event::DemandRefused { key: read("k"), message: "m".into() },
        Event::Swapped { number: 7, applied: true },
        Event::TornDown,
        Event::Message(message()),
        Event::Heartbeat,
    ] {
        survives::<v1::SchedulerEvent, _>(event);
    }
}

fn volume() -> Volume {
    Volume {
        id: read("v1-2"),
        name: read("db.data.0"),
        owner: Some("ann".parse().unwrap()),
        size: 1 << 30,
        shared: true,
        group: Some(read("db.data")),
        created_at: Time::from_micros(7),
        placement: Some(VolumePlacement { agent: read("a"), hostname: read("h"), role: read("r") }),
        is_made: true,
        is_removed: true,
    }
}

fn assignment() -> Assignment {
    let origin = allot_model::agent::Origin {
        principal: Some("ann".parse().unwrap()),
        framework: read("f1-1"),
        failover_timeout: SPAN,
        role: read("r"),
        offer: read("o1-2"),
        demand: Some(read("k")),
        priority: -3,
        overhead: read("mem:2"),
        overhead_policy: OverheadPolicy::Minimum,
        launched_at: Time::from_micros(8),
    };
    Assignment {
        volumes: vec![volume()],
        task: spec(),
        framework: read("f"),
        resources: resources(),
        overhead: read("mem:1"),
        secrets: Default::default(),
        origin: Some(Box::new(origin)),
    }
}

#[test]
fn reports_and_orders_survive() {
    for membership in [None, Some((read("c"), Epoch(2)))] {
        let tasks = vec![HeldTask {
            id: read("t"),
            resources: resources(),
            started: true,
            ended: false,
            receipt: Some(Box::new(assignment())),
        }];
        let register = Register {
            volumes: vec![HeldVolume { volume: volume(), writers: vec![read("t")] }],
            info: agent(),
            instance: read("i"),
            membership,
            tasks,
            condition: condition(),
        };
        survives::<v1::AgentReport, _>(Report::Register(Box::new(register)));
    }
    survives::<v1::AgentReport, _>(Report::Update(status()));
    survives::<v1::AgentReport, _>(Report::Heartbeat);
    survives::<v1::AgentReport, _>(Report::TaskUsers(allot_model::agent::TaskUsers {
        names: ["ann".into(), "nobody".into()].into(),
        default: "nobody".into(),
    }));
    survives::<v1::AgentReport, _>(Report::Volume(VolumeReport::Measured(read("v1-2"), 0)));
    survives::<v1::AgentReport, _>(Report::Volume(VolumeReport::Deleted(read("v1-2"))));
    survives::<v1::AgentReport, _>(Report::Message(message()));
    survives::<v1::AgentReport, _>(Report::Condition(condition()));
    survives::<v1::AgentReport, _>(Report::Condition(Condition::default()));
    for order in [
        Order::Registered { cluster: read("c"), epoch: Epoch(2), heartbeat_interval: SPAN },
        Order::Launch(Box::new(assignment())),
        Order::Kill(read("t")),
        Order::KillWithin { task: read("t"), grace: Duration::from_millis(1500) },
        Order::Acknowledge { task: read("t"), sequence: 4 },
        Order::Heartbeat,
        Order::Volume(Box::new(volume())),
        Order::Message(message()),
    ] {
        survives::<v1::AgentOrder, _>(order);
    }
}

#[test]
fn records_survive() {
    let (id, instance) = (read("f1-1"), read("i"));
    for record in [
        Record::Agent(Arc::new(agent())),
        Record::Framework(FrameworkRecord {
            id,
            info: framework(),
            instance,
            removed: true,
            principal: Some("ann".parse().unwrap()),
        }),
        Record::Task(Arc::new(TaskRecord {
            principal: Some("ann".parse().unwrap()),
            spec: spec(),
            framework: read("f1-1"),
            framework_name: read("f"),
            role: read("r"),
            agent: read("a"),
            hostname: read("h"),
            offer: read("o1-2"),
            demand: Some(read("k")),
            resources: resources(),
            overhead: read("cpus:0.25"),
            overhead_policy: OverheadPolicy::Minimum,
            priority: -3,
            launched_at: Time::from_micros(8),
            waited: Some(Duration::from_micros(5)),
        })),
        Record::Note(read("f1-1"), read("k"), [1].into()),
        Record::Volume(Box::new(volume())),
        Record::Volume(Box::new(Volume { owner: None, group: None, placement: None, ..volume() })),
        Record::Role(read("a/b"), update().applied_to(&RoleSettings::default())),
        Record::Reservation(ReservationRecord {
            agent: read("a"),
            hostname: read("h"),
            role: read("r"),
            resources: resources(),
        }),
        Record::Progress(Box::new(Progress {
            kill_grace: Some(Duration::from_millis(1500)),
            relayed: 7,
            latest: status(),
            unacknowledged: [status()].into(),
            kill: Some(Reason::KilledByOperator),
            started_at: Some(Time::from_micros(9)),
        })),
    ] {
        survives::<store::Record, _>(record);
    }
}

#[test]
fn every_state_and_reason_of_the_api_has_its_own_in_the_model() {
    let states = (1..64).filter(|&state| v1::TaskState::try_from(state).is_ok());
    let reasons = (0..64).filter(|&reason| v1::Reason::try_from(reason).is_ok());
    for (state, reason) in states.cycle().zip(reasons) {
        let message = v1::TaskStatus { state, reason, ..status().into() };
        assert_eq!(v1::TaskStatus::from(TaskStatus::try_from(message.clone()).unwrap()), message);
    }
}

#[test]
fn a_newer_masters_final_state_is_a_failure_and_long_messages_are_cut() {
    let message = "é".repeat(5000);
    let newer = v1::TaskStatus { state: 99, reason: 99, message, ..status().into() };
    let read = TaskStatus::try_from(newer).unwrap();
    assert_eq!((read.state, read.reason), (TaskState::Ended(Outcome::Failed), None));
    assert_eq!(read.message.len(), limits::MESSAGE_BYTES);
    refused::<TaskStatus, _>(v1::TaskStatus { state: 0, ..status().into() }, "task state 0");
}

#[test]
fn an_offers_ports_may_be_in_more_pieces_than_a_client_may_write() {
    let shredded = Resources::default().with_ports((1..2000).map(|n| 2 * n..=2 * n).collect());
    survives::<v1::Offer, _>(offer(shredded.clone()));
    refused::<Resources, _>(v1::Resources::from(shredded), "too many port ranges");
}

#[test]
fn malformed_resources_are_refused() {
    let none = v1::Resources::default;
    let ports =
        |first, last| v1::Resources { ports: vec![v1::PortRange { first, last }], ..none() };
    let custom = |name: &str| v1::Resources { custom_millis: [(name.into(), 1)].into(), ..none() };
    let many = (0..65).map(|n| (format!("r{n}"), 1)).collect();
    for (message, cause) in [
        (v1::Resources { mem_bytes: u64::MAX, ..none() }, "above the limit"),
        (v1::Resources { custom_millis: many, ..none() }, "too many custom resources"),
        (ports(0, 5), "1-65535"),
        (ports(9, 5), "1-65535"),
        (ports(5, 65536), "1-65535"),
        (custom("cpus"), "a field of its own"),
        (custom("GPUS"), "lower case"),
    ] {
        refused::<Resources, _>(message, cause);
    }
    let unnamed = Some(v1::Resources { port_count: 5, ..none() });
    refused::<AgentInfo, _>(v1::AgentInfo { resources: unnamed, ..agent().into() }, "must name");
}

#[test]
fn malformed_calls_are_refused() {
    refused::<Call, _>(v1::SchedulerCall { call: None }, "missing");
    refused::<TaskSpec, _>(v1::TaskSpec { id: "../x".into(), ..spec().into() }, "invalid task id");
    let many = vec![TaskRef { task: read("t"), agent: None }; 1001];
    refused::<Call, _>(v1::SchedulerCall::from(Call::Reconcile(many)), "limit is 1000");
    let many = vec![Launch { task: spec(), demand: None }; 1001];
    let accept = Call::Accept(Accept { offer: read("o1-1"), launches: many });
    refused::<Call, _>(v1::SchedulerCall::from(accept), "limit is 1000");
    let info = || v1::FrameworkInfo::from(framework());
    let twice = v1::FrameworkInfo { roles: vec!["a".into(), "a".into()], ..info() };
    refused::<FrameworkInfo, _>(twice, "given twice");
    let for_ever = v1::FrameworkInfo { failover_timeout_millis: Some(u64::MAX), ..info() };
    refused::<FrameworkInfo, _>(for_ever, "a year");
}

#[test]
fn what_is_left_out_gets_its_default_and_is_left_for_the_core_to_judge() {
    let info =
        FrameworkInfo::try_from(v1::FrameworkInfo { name: "f".into(), ..Default::default() });
    let expected = (vec![RoleName::default()], DEFAULT_FAILOVER_TIMEOUT);
    assert_eq!(info.map(|info| (info.roles, info.failover_timeout)), Ok(expected));
    let bare = TaskSpec::try_from(v1::TaskSpec { id: "t".into(), ..Default::default() }).unwrap();
    assert_eq!(bare.grace, TaskSpec::DEFAULT_GRACE);
    assert!(bare.validate().is_err());
}

#[test]
fn refusals_survive_and_a_broken_connection_is_none() {
    use RefusalKind::*;
    for kind in [Invalid, NotFound, Taken, Superseded, Conflict, Busy] {
        let refusal = Refusal::new(kind, "why");
        assert_eq!(refusal_of(&status_of(refusal.clone())), Some(refusal));
    }
    let mut broken = tonic::Status::unavailable("tcp connect error");
    broken.set_source(Arc::new(std::io::Error::other("refused")));
    assert_eq!(refusal_of(&broken), None);
}

#[test]
fn a_role_update_tells_leaving_a_setting_from_clearing_it() {
    let mut cleared = RoleUpdate::default();
    (cleared.guarantee, cleared.limit) = (Some(Quantities::default()), Some(Limit::default()));
    for update in [update(), cleared, RoleUpdate::default()] {
        survives::<v1::SetRoleRequest, (RoleName, _)>((read("a/b"), update));
    }
}

#[test]
fn malformed_role_updates_are_refused() {
    use v1::SetRoleRequest as Set;
    let good = || Set::from((read("a"), update()));
    let limit = |name: &str, most| Some(v1::Limit { amounts: [(name.into(), most)].into() });
    for (message, cause) in [
        (Set { role: "a//b".into(), ..good() }, "invalid role"),
        (Set { weight_millis: Some(0), ..good() }, "0.001 to 1000000"),
        (Set { weight_millis: Some(u64::MAX), ..good() }, "0.001 to 1000000"),
        (Set { guarantee: Some(resources().into()), ..good() }, "do not name them"),
        (Set { limit: limit("CPUS", 1), ..good() }, "lower case"),
        (Set { limit: limit("mem", u64::MAX), ..good() }, "above the limit"),
    ] {
        refused::<(RoleName, RoleUpdate), _>(message, cause);
    }
}

#[test]
fn malformed_constraints_and_reservations_are_refused() {
    use v1::constraint::{Rule as Wire, Values};
    let one_of = |n| Some(Wire::OneOf(Values { values: vec!["v".into(); n] }));
    for (attribute, rule, cause) in [
        ("rack", None, "missing"),
        ("rack", Some(Wire::MaxPer(0)), "at least 1"),
        ("rack", one_of(0), "at least one value"),
        ("rack", one_of(257), "limit is 256"),
        ("ra ck", one_of(1), "invalid attribute"),
    ] {
        refused::<Constraint, _>(v1::Constraint { attribute: attribute.into(), rule }, cause);
    }
    let mut demand = Demand::new(read("k"), resources(), 1);
    demand.constraints = vec![read("a=1"); 17];
    refused::<Demand, _>(v1::Demand::from(demand), "limit is 16");
    let reservations = [(read("a"), read("cpus:1")), (read("b"), read("cpus:1"))].into();
    let beyond = v1::AgentInfo::from(AgentInfo { reservations, ..agent() });
    refused::<AgentInfo, _>(beyond, "role b cannot have cpus:1 reserved");
}

#[test]
fn a_task_whose_receipt_cannot_be_read_is_held_without_one() {
    let (id, resources) = ("t".parse().unwrap(), "cpus:1".parse().unwrap());
    let held = HeldTask { id, resources, started: true, ended: false, receipt: None };
    // Cut short, and whole but without a task.
    for receipt in [vec![0x0a, 0x7f], vec![0x12, 1, b'f']] {
        let message = v1::HeldTask { receipt, ..held.clone().into() };
        assert_eq!(HeldTask::try_from(message).unwrap(), held);
    }
}
