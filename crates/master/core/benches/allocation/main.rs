//! The core alone, in the CPU time of its thread: `cargo bench -p allot-core --bench allocation`.
//! A word after `--` runs only the parts whose names hold it.

mod cluster;

use std::collections::BTreeMap;
use std::time::Duration;

use allot_core::{Command, Input, RequestId, SessionId};
use allot_model::RoleUpdate;
use allot_model::agent::{HeldTask, Report};
use allot_model::records::Record;
use allot_model::scheduler::Call;

use self::cluster::{Cluster, Meter, recover, registration, timed};

/// As in `allot-master`.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const MACHINES: [&str; 3] = ["cpus:16;mem:64GiB", "cpus:32;mem:128GiB", "cpus:16;mem:128GiB"];
const DISK_AND_PORTS: &str = "disk:1TiB;ports:[31000-32000]";
const RACK_SIZE: usize = 40;
const FRAMEWORKS: usize = 1000;

/// The virtual time between two ends, at the 200,000 a second that are the target.
const PACE: Duration = Duration::from_micros(5);

fn show(what: &str, meter: Meter) {
    let each = |time: Duration| time.as_secs_f64() * 1e6 / f64::from(meter.launches);
    let (placing, all) = (each(meter.in_ticks), each(meter.in_all));
    println!(
        "  {what:<32} {placing:>6.2} µs a placement ({:>7.0}/s), {all:>6.2} µs in all, {} tasks",
        1e6 / placing,
        meter.launches
    );
}

/// Agents of three kinds, in racks and four zones, and frameworks that want more than there is.
/// Their tasks have 20 sizes, one in five needs a port, and half have a constraint.
fn mixed(agents: usize, role: fn(usize) -> String) -> Cluster {
    let (mut cluster, mut random) = (Cluster::new(), fastrand::Rng::with_seed(1));
    let racks = agents / RACK_SIZE;
    let mut places: Vec<_> = (0..agents).map(|index| index / RACK_SIZE).collect();
    random.shuffle(&mut places);
    for rack in places {
        let disk = if random.u8(..4) == 0 { "ssd" } else { "hdd" };
        cluster.add_agent(
            &format!("{};{DISK_AND_PORTS}", MACHINES[rack % MACHINES.len()]),
            &format!("rack:r{rack};zone:z{};disk:{disk}", rack % 4),
        );
    }
    (0..FRAMEWORKS).for_each(|index| cluster.subscribe(index, &role(index)));
    cluster.settle();
    for index in 0..FRAMEWORKS {
        let cpus = [1, 2, 3, 4, 8][random.usize(..5)];
        let (mem, ports) = (cpus << random.u8(..4), u8::from(random.u8(..5) == 0));
        let constraint = match random.u8(..14) {
            0 => Some(format!("zone=z{}", random.u8(..4))),
            1 => Some(format!("zone!=z{}", random.u8(..4))),
            2 => Some("disk=ssd".into()),
            3 => {
                let some = [(); 4].map(|()| format!("r{}", random.usize(..racks)));
                Some(format!("rack in ({})", some.join(",")))
            }
            4 => Some("max 1 per hostname".into()),
            5 => Some("spread over rack".into()),
            6 => Some("spread over zone".into()),
            _ => None,
        };
        let shape = format!("cpus:{cpus};mem:{mem}GiB;ports:{ports}");
        cluster.declare(index, &shape, constraint.as_slice(), 1_000_000);
    }
    cluster.deliver();
    cluster
}

/// Ends `ends` tasks that are drawn at random, `at_once` before each tick.
fn churn(cluster: &mut Cluster, ends: usize, at_once: usize) -> Meter {
    let mut random = fastrand::Rng::with_seed(cluster.now.as_micros());
    cluster.meter = Meter::default();
    for _ in 0..ends / at_once {
        (0..at_once).for_each(|_| cluster.finish(random.usize(..cluster.running.len())));
        cluster.now = cluster.now + PACE * at_once as u32;
        cluster.settle();
    }
    cluster.meter
}

fn fill_and_churn(agents: usize, role: fn(usize) -> String) {
    let mut cluster = mixed(agents, role);
    cluster.meter = Meter::default();
    cluster.settle();
    show("filling it", cluster.meter);
    churn(&mut cluster, 50_000, 100);
    show("churn, 100 ends to a tick", churn(&mut cluster, 50_000, 100));
    show("churn, one end to a tick", churn(&mut cluster, 20_000, 1));
    let capacity = cluster.core.status().capacity;
    let used = capacity.used.cpu_millis() as f64 / capacity.total.cpu_millis() as f64;
    println!("  {:.1}% of the cpus are in use", used * 100.0);
    // Freeing it all would take longer than the measurement.
    std::mem::forget(cluster);
}

/// Beneath several parent roles the queue is walked demand by demand, so this ends fewer tasks.
fn nested_churn() {
    let mut cluster = mixed(5000, |index| format!("p{}/r{index}", index % 50));
    cluster.settle();
    show("churn, 100 ends to a tick", churn(&mut cluster, 5000, 100));
    show("churn, one end to a tick", churn(&mut cluster, 1000, 1));
}

const SMALL: &str = "cpus:1.2;mem:4GiB";

/// 10,000 agents that are full with 20 tasks each, of 100 frameworks that want `more` besides.
fn full(more: u64, is_stored: bool) -> Cluster {
    let mut cluster = Cluster::new();
    cluster.stored = is_stored.then(Vec::new);
    (0..10_000).for_each(|_| cluster.add_agent(&format!("cpus:24;mem:96GiB;{DISK_AND_PORTS}"), ""));
    (0..100).for_each(|index| cluster.subscribe(index, &format!("r{index}")));
    cluster.settle();
    (0..100).for_each(|index| cluster.declare(index, SMALL, &[], 2000 + more));
    cluster.settle();
    assert_eq!(cluster.running.len(), 200_000);
    cluster
}

fn cycle() {
    let mut cluster = full(1_000_000, false);
    churn(&mut cluster, 20_000, 100);
    show("churn, 100 ends to a tick", churn(&mut cluster, 100_000, 100));
    cluster.meter = Meter::default();
    (0..10_000).for_each(|agent| cluster.send(Input::Agent(SessionId(agent), Report::Heartbeat)));
    cluster.settle();
    println!("  a heartbeat: {:.0?}", cluster.meter.in_all / 10_000);
    std::mem::forget(cluster);
}

/// Tasks that take no time, of 100 frameworks that each keep 20 under way, with room for all.
fn short_tasks() {
    let mut cluster = Cluster::new();
    (0..10_000).for_each(|_| cluster.add_agent(&format!("cpus:24;mem:96GiB;{DISK_AND_PORTS}"), ""));
    (0..100).for_each(|index| cluster.subscribe(index, &format!("r{index}")));
    cluster.settle();
    cluster.meter = Meter::default();
    for _ in 0..100 {
        (0..100).for_each(|index| cluster.declare(index, SMALL, &[], 20));
        cluster.settle();
        (0..cluster.running.len()).rev().for_each(|index| cluster.finish(index));
        cluster.now = cluster.now + PACE * 2000;
    }
    cluster.settle();
    show("from demand to acknowledged end", cluster.meter);
}

fn restart() {
    let mut cluster = full(0, true);
    let stored = cluster.stored.take().into_iter().flatten();
    let stored: BTreeMap<_, _> = stored.map(|record| (record.key(), record)).collect();
    let mut held = BTreeMap::<_, Vec<_>>::new();
    for record in stored.values() {
        if let Record::Task(task) = record {
            held.entry(task.agent.clone()).or_default().push(HeldTask {
                id: task.spec.id.as_str().parse().unwrap(),
                resources: task.resources.clone(),
                started: true,
                ended: false,
                receipt: None,
            });
        }
    }
    let records = stored.into_values().collect();
    let (recovering, core) = timed(|| recover(2, records));
    std::mem::forget(std::mem::replace(&mut cluster.core, core));
    cluster.meter = Meter::default();
    for (index, info) in cluster.agents.clone().into_iter().enumerate() {
        let tasks = held.remove(&info.id).unwrap();
        cluster.send(registration(index, info, tasks));
    }
    cluster.settle();
    let registering = std::mem::take(&mut cluster.meter).in_all;
    for index in 0..100 {
        cluster.subscribe(index, &format!("r{index}"));
        cluster.call(index, Call::Reconcile(vec![]));
        cluster.settle();
    }
    let status = cluster.core.status();
    assert_eq!((status.live_tasks, status.connected_agents), (200_000, 10_000));
    let reconciling = cluster.meter.in_all;
    println!(
        "  recovering {recovering:.2?}, registering {registering:.2?}, reconciling {reconciling:.2?}"
    );
    std::mem::forget(cluster);
}

/// The ticks in which victims are sought for a newcomer's task.
fn revocation() {
    let mut cluster = full(0, false);
    cluster.subscribe(100, "new");
    for (what, constraint) in [("no agent would do", "rack exists"), ("any", "hostname exists")] {
        cluster.declare(100, "cpus:4;mem:8GiB", &[constraint.into()], 1);
        cluster.settle();
        cluster.now = cluster.now + Duration::from_secs(26);
        let (took, notices) = cluster.tick();
        println!("  where {what}: {took:.1?}, {notices} notices");
    }
    std::mem::forget(cluster);
}

/// The one tick that offers a whole cluster as open offers.
fn open_offers(agents: usize, frameworks: usize, role: fn(usize) -> String, quotas: bool) {
    let mut cluster = Cluster::new();
    (0..agents).for_each(|_| cluster.add_agent(&format!("cpus:24;mem:96GiB;{DISK_AND_PORTS}"), ""));
    for index in 0..frameworks {
        cluster.subscribe(index, &role(index));
        if quotas {
            let mut update = RoleUpdate::default();
            update.guarantee = Some("cpus:12;mem:48GiB".parse().unwrap());
            update.limit = Some("cpus:36;mem:144GiB".parse().unwrap());
            let command = Command::SetRole(role(index).parse().unwrap(), update);
            cluster.send(Input::Operator(RequestId(0), command));
        }
        cluster.call(index, Call::Revive { roles: vec![], minimum: None });
    }
    cluster.deliver();
    let (took, offers) = cluster.tick();
    assert_eq!(cluster.core.status().capacity.free.cpu_millis(), 0, "not everything was offered");
    println!("  {took:.0?} for {offers} offers");
}

fn main() {
    let only = std::env::args().skip(1).find(|word| !word.starts_with('-')).unwrap_or_default();
    let part = |name: &str, run: &dyn Fn()| {
        if name.contains(&only) {
            println!("{name}");
            run();
        }
    };
    let grouped = |index| format!("r{}", index / 10);
    let flat = |index| format!("r{index}");
    let nested = |index| format!("p{}/r{index}", index % 50);
    part("mixed: 5,000 agents, 100 roles", &|| fill_and_churn(5000, grouped));
    part("mixed: 50,000 agents, 100 roles", &|| fill_and_churn(50_000, grouped));
    part("mixed: 5,000 agents, 1,000 roles", &|| fill_and_churn(5000, flat));
    part("mixed: 5,000 agents, nested roles", &nested_churn);
    part("cycle: 10,000 agents, 100 frameworks, one shape", &cycle);
    part("short tasks: 10,000 agents, 100 frameworks", &short_tasks);
    part("restart: 10,000 agents, 200,000 tasks", &restart);
    part("revocation: 10,000 agents, 200,000 tasks", &revocation);
    part("open offers: 10,000 agents, 1,000 roles", &|| open_offers(10_000, 1000, flat, false));
    part("open offers: 3,000 agents and roles with quotas", &|| {
        open_offers(3000, 3000, flat, true)
    });
    part("open offers: the same, nested", &|| open_offers(3000, 3000, nested, true));
}
