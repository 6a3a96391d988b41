//! A large cluster for one real master: stored records, and connections that speak for its agents.

use std::path::Path;
use std::time::{Duration, SystemTime};

use allot_proto::store::{self as stored, record::Record};
use allot_proto::v1;
use allot_proto::v1::agent_link_client::AgentLinkClient;
use allot_proto::v1::agent_order::Order;
use allot_proto::v1::agent_report::Report;
use allot_store::{Batch, Store};
use anyhow::{Context, Result};
use prost::Message;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

const FRAMEWORKS: u64 = 100;
/// No agent has this many cpus free, and the largest have them in all.
pub const TOO_MANY_CPUS: u64 = 24;
const AGENTS_PER_CONNECTION: u64 = 100;
const HEARTBEAT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub struct Fleet {
    pub agents: u64,
    pub tasks: u64,
}

fn resources(cpus: u64) -> Option<v1::Resources> {
    Some(v1::Resources { cpu_millis: cpus * 1000, mem_bytes: cpus << 32, ..Default::default() })
}

fn framework(number: u64) -> stored::Framework {
    let (name, roles) = (format!("service-{number}"), vec![format!("team-{}", number % 10)]);
    let failover_timeout_millis = Some(86_400_000);
    stored::Framework {
        id: format!("f1-{number}"),
        info: Some(v1::FrameworkInfo { name, roles, failover_timeout_millis }),
        instance_id: "one".into(),
        ..Default::default()
    }
}

fn task_id(number: u64) -> String {
    format!("service-{}.0123456789ab.{number}", number % FRAMEWORKS)
}

impl Fleet {
    fn tasks_of(self, agent: u64) -> std::ops::Range<u64> {
        agent * self.tasks / self.agents..(agent + 1) * self.tasks / self.agents
    }

    /// Racks differ in their spare cpus, and so in their load.
    fn agent(self, number: u64) -> v1::AgentInfo {
        let (rack, used) = (number / 40, self.tasks_of(number).count() as u64);
        v1::AgentInfo {
            id: format!("{:032x}", number.reverse_bits()),
            hostname: format!("node-{number}"),
            resources: resources(
                used.max(1) + (rack * 7 + number * number % 5) % (TOO_MANY_CPUS - 1),
            ),
            attributes: [("rack".into(), format!("r{rack}"))].into(),
            isolation: v1::Isolation::CgroupsV2.into(),
            ..Default::default()
        }
    }

    pub fn store(self, dir: &Path) -> Result<()> {
        let (store, mut batch) = (Store::open(dir, allot_master::FORMAT)?, Batch::new());
        let now = SystemTime::UNIX_EPOCH.elapsed()?.as_micros() as u64;
        batch.put("cluster", stored::Cluster { id: "bench".into(), epoch: 1 }.encode_to_vec());
        let mut put = |key: String, record| {
            batch.put(key, stored::Record { record: Some(record) }.encode_to_vec());
            if batch.len() < 1000 { Ok(()) } else { store.commit(std::mem::take(&mut batch)) }
        };
        for owner in (0..FRAMEWORKS).map(framework) {
            put(format!("framework/{}", owner.id), Record::Framework(owner))?;
        }
        for (agent, host) in (0..self.agents).map(|number| (number, self.agent(number))) {
            for number in self.tasks_of(agent) {
                let (id, owner) = (task_id(number), framework(number % FRAMEWORKS));
                let argv = ["python3", "serve.py", "--shard", &id].map(String::from).into();
                let spec = v1::TaskSpec {
                    id: id.clone(),
                    command: Some(v1::Command { argv, ..Default::default() }),
                    resources: resources(1),
                    labels: [("shard".into(), number.to_string())].into(),
                    ..Default::default()
                };
                let info = owner.info.unwrap_or_default();
                // Launches are in no order by id, so the listing has to sort them.
                let launched = now - number * 7919 % 3_600_000 * 1000;
                let record = stored::Task {
                    spec: Some(spec),
                    framework_id: owner.id,
                    framework_name: info.name,
                    role: info.roles[0].clone(),
                    agent_id: host.id.clone(),
                    hostname: host.hostname.clone(),
                    offer_id: "o1-1".into(),
                    resources: resources(1),
                    overhead_policy: v1::OverheadPolicy::Uncharged.into(),
                    launched_unix_micros: launched,
                    ..Default::default()
                };
                put(format!("task/{id}"), Record::Task(record))?;
                let latest = Some(v1::TaskStatus {
                    task_id: id.clone(),
                    sequence: 1,
                    state: v1::TaskState::Running.into(),
                    time_unix_micros: launched,
                    ..Default::default()
                });
                let progress = stored::Progress {
                    latest,
                    started_unix_micros: Some(launched),
                    ..Default::default()
                };
                put(format!("progress/{id}"), Record::Progress(progress))?;
            }
            put(format!("agent/{}", host.id), Record::Agent(stored::Agent { info: Some(host) }))?;
        }
        Ok(store.commit(batch)?)
    }

    /// Registers every agent. They then beat, and answer reads with nothing, in the background.
    pub async fn connect(self, master: &str) -> Result<()> {
        let dial = || AgentLinkClient::connect(format!("http://{master}"));
        let mut client = dial().await?;
        for number in 0..self.agents {
            if number % AGENTS_PER_CONNECTION == 0 {
                client = dial().await?;
            }
            let held = |number| v1::HeldTask {
                id: task_id(number),
                resources: resources(1),
                started: true,
                ..Default::default()
            };
            let register = v1::Register {
                info: Some(self.agent(number)),
                instance_id: "one".into(),
                tasks: self.tasks_of(number).map(held).collect(),
                ..Default::default()
            };
            let (reports, sent) = mpsc::channel(4);
            let send =
                async move |report| reports.send(v1::AgentReport { report: Some(report) }).await;
            send(Report::Register(register)).await?;
            let mut orders = client.session(ReceiverStream::new(sent)).await?.into_inner();
            orders.message().await?.context("an agent was not registered")?;
            tokio::spawn(async move {
                let mut beats = tokio::time::interval(HEARTBEAT);
                loop {
                    let order = tokio::select! {
                        _ = beats.tick() => None,
                        sent = orders.message() => Some(sent.ok().and_then(|it| it?.order)),
                    };
                    let report = match order {
                        None => Report::Heartbeat(v1::Heartbeat {}),
                        Some(Some(Order::Request(read))) => Report::Response(nothing_for(read)),
                        Some(Some(_)) => continue,
                        Some(None) => return,
                    };
                    if send(report).await.is_err() {
                        return;
                    }
                }
            });
        }
        Ok(())
    }
}

fn nothing_for(request: v1::RelayedRequest) -> v1::RelayedResponse {
    use v1::relayed_response::Response;
    let response = match request.request {
        Some(v1::relayed_request::Request::ReadUsage(_)) => Response::ReadUsage(Default::default()),
        _ => Response::ReadOutput(v1::ReadOutputResponse { caught_up: true, ..Default::default() }),
    };
    v1::RelayedResponse { id: request.id, response: Some(response) }
}
