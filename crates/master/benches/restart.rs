//! A master restarted on a large cluster's data directory, from its start until it answers.
//!
//! `cargo bench -p allot-master --bench restart [-- AGENTS TASKS]`

use std::path::Path;
use std::time::Instant;

use allot_master::{Config, FORMAT, Master};
use allot_proto::store::{self as stored, record::Record};
use allot_proto::v1::{self, operator_client::OperatorClient};
use allot_store::{Batch, Store};
use prost::Message;

const FRAMEWORKS: u64 = 100;
const ROUNDS: usize = 5;

fn resources(cpus: u64) -> Option<v1::Resources> {
    Some(v1::Resources { cpu_millis: cpus * 1000, mem_bytes: cpus << 32, ..Default::default() })
}

fn agent(number: u64, cpus: u64) -> v1::AgentInfo {
    v1::AgentInfo {
        id: format!("{number:032x}"),
        hostname: format!("node-{number}"),
        resources: resources(cpus),
        attributes: [("rack".into(), format!("r{}", number / 40))].into(),
        isolation: v1::Isolation::CgroupsV2.into(),
        ..Default::default()
    }
}

fn framework(number: u64) -> stored::Framework {
    let (name, roles) = (format!("service-{number}"), vec![format!("team-{}", number % 10)]);
    stored::Framework {
        mesos: None,
        id: format!("f1-{number}"),
        info: Some(v1::FrameworkInfo { name, roles, ..Default::default() }),
        instance_id: "one".into(),
        principal: String::new(),
        removed: false,
    }
}

fn task(id: &str, host: v1::AgentInfo, owner: stored::Framework) -> stored::Task {
    let command = v1::Command {
        argv: ["/usr/bin/python3", "serve.py", "--shard", id].map(String::from).into(),
        env: [("SHARD".into(), id.into()), ("MODE".into(), "production".into())].into(),
        ..Default::default()
    };
    let (id, command, info) = (id.into(), Some(command), owner.info.unwrap());
    stored::Task {
        spec: Some(v1::TaskSpec { id, command, resources: resources(1), ..Default::default() }),
        framework_id: owner.id,
        framework_name: info.name,
        role: info.roles[0].clone(),
        agent_id: host.id,
        hostname: host.hostname,
        offer_id: "o1-1".into(),
        demand_key: "work".into(),
        resources: resources(1),
        overhead_policy: v1::OverheadPolicy::Uncharged.into(),
        ..Default::default()
    }
}

fn fill(dir: &Path, agents: u64, tasks: u64) {
    let (store, mut batch) = (Store::open(dir, FORMAT).unwrap(), Batch::new());
    batch.put("cluster", stored::Cluster { id: "bench".into(), epoch: 1 }.encode_to_vec());
    let mut put = |key: String, record| {
        batch.put(key, stored::Record { record: Some(record) }.encode_to_vec());
        if batch.len() >= 1000 {
            store.commit(std::mem::take(&mut batch)).unwrap();
        }
    };
    let cpus = tasks.div_ceil(agents) + 1;
    for info in (0..agents).map(|number| agent(number, cpus)) {
        put(format!("agent/{}", info.id), Record::Agent(stored::Agent { info: Some(info) }));
    }
    for owner in (0..FRAMEWORKS).map(framework) {
        put(format!("framework/{}", owner.id), Record::Framework(owner));
    }
    for number in 0..tasks {
        let id = format!("service-{}.0123456789ab.{number}", number % FRAMEWORKS);
        let record =
            task(&id, agent(number * agents / tasks, cpus), framework(number % FRAMEWORKS));
        put(format!("task/{id}"), Record::Task(record));
        let (task_id, state) = (id.clone(), v1::TaskState::Running.into());
        let latest = Some(v1::TaskStatus { task_id, sequence: 1, state, ..Default::default() });
        let progress =
            stored::Progress { latest, started_unix_micros: Some(1), ..Default::default() };
        put(format!("progress/{id}"), Record::Progress(progress));
    }
    store.commit(batch).unwrap();
}

#[tokio::main]
async fn main() {
    let sizes: Vec<u64> = std::env::args().filter_map(|word| word.parse().ok()).collect();
    let (agents, tasks) = match sizes[..] {
        [] => (10_000, 100_000),
        [agents, tasks] if agents > 0 => (agents, tasks),
        _ => panic!("give a number of agents and a number of tasks, or neither"),
    };
    let dir = tempfile::tempdir().unwrap();
    fill(dir.path(), agents, tasks);

    let mut times = Vec::new();
    for _ in 0..ROUNDS {
        let mut config = Config::new(dir.path());
        config.listen.set_port(0);
        let began = Instant::now();
        let master = Master::start(config).await.unwrap();
        let address = format!("http://{}", master.address());
        let mut client = OperatorClient::connect(address).await.unwrap();
        let status = client.get_status(v1::GetStatusRequest {}).await.unwrap().into_inner();
        times.push(began.elapsed());
        assert_eq!((status.agents, status.live_tasks), (agents, tasks));
        drop(client);
        master.shutdown().await;
    }
    let first = times[0];
    times.sort();
    println!(
        "restart with {agents} agents and {tasks} live tasks: median {:.2?}, first {first:.2?}, \
         slowest {:.2?}",
        times[ROUNDS / 2],
        times[ROUNDS - 1]
    );
}
