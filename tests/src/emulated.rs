//! Emulated agents. Each has its own connection and says what a real one would, but starts nothing.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use allot_proto::v1::agent_link_client::AgentLinkClient;
use allot_proto::v1::agent_order::Order;
use allot_proto::v1::agent_report::Report;
use allot_proto::{Backoff, Credentials, Dialer, v1};
use anyhow::{Context, Result, anyhow, bail};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;

/// Tasks of one cpu that fit an agent.
pub const SLOTS: usize = 20;
/// A task with this command runs for ever. Any other takes no time.
pub const LASTING: &str = "/bin/sleep";
const RACK: usize = 40;

/// What the agents have seen, all together.
#[derive(Default)]
pub struct Tally {
    pub connected: AtomicUsize,
    /// Tasks that run, or whose end is not acknowledged.
    pub held: AtomicUsize,
    pub launched: AtomicUsize,
    pub killed: AtomicUsize,
}

/// Dropping it ends the agents.
pub struct Agents {
    pub tally: Arc<Tally>,
    _running: JoinSet<()>,
}

impl Agents {
    pub fn start(master: &str, count: usize, credentials: &Credentials) -> Result<Self> {
        let (tally, mut running) = (Arc::<Tally>::default(), JoinSet::new());
        for number in 0..count {
            let dialer = Dialer::new(master.parse()?, credentials.clone(), &[]);
            let (tally, backoff) = (tally.clone(), Backoff::gentle());
            let (tasks, joined) = Default::default();
            running.spawn(Agent { number, tally, backoff, tasks, joined }.run(dialer));
        }
        Ok(Self { tally, _running: running })
    }
}

/// Answers an exec as release 0.1 does, which does not know the request.
fn refuse_exec(v1::RelayedRequest { id, request }: v1::RelayedRequest) -> Option<Report> {
    let error = v1::RelayedError { code: tonic::Code::Unimplemented as i32, message: "?".into() };
    let response = Some(v1::relayed_response::Response::Error(error));
    matches!(request?, v1::relayed_request::Request::StartExec(_))
        .then_some(Report::Response(v1::RelayedResponse { id, response }))
}

struct Held {
    assignment: v1::Assignment,
    ended: bool,
    unacknowledged: Vec<v1::TaskStatus>,
}

struct Agent {
    number: usize,
    tally: Arc<Tally>,
    backoff: Backoff,
    tasks: HashMap<String, Held>,
    joined: v1::Registered,
}

fn status(task_id: &str, sequence: u64, state: v1::TaskState) -> v1::TaskStatus {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let measured = |value| (state == v1::TaskState::Finished).then_some(value);
    v1::TaskStatus {
        task_id: task_id.into(),
        sequence,
        state: state.into(),
        time_unix_micros: now.as_micros() as u64,
        exit_code: measured(0).map(|_| 0),
        mem_limit_bytes: measured(1 << 30),
        mem_peak_bytes: measured(1 << 20),
        output_bytes: measured(0),
        cpu_micros: measured(500),
        ..Default::default()
    }
}

impl Agent {
    async fn run(mut self, dialer: Dialer) {
        loop {
            let _ = self.session(&dialer).await;
            tokio::time::sleep(self.backoff.next_delay()).await;
        }
    }

    fn register(&self) -> v1::Register {
        let (number, slots) = (self.number, SLOTS as u64);
        let (cpu_millis, mem_bytes) = (slots * 1000, slots << 32);
        let key = number.to_le_bytes().to_vec();
        let info = v1::AgentInfo {
            id: allot_proto::agent_id_of(&key),
            hostname: format!("node-{number}"),
            resources: Some(v1::Resources { cpu_millis, mem_bytes, ..Default::default() }),
            attributes: [("rack".into(), format!("r{}", number / RACK))].into(),
            isolation: v1::Isolation::CgroupsV2.into(),
            ..Default::default()
        };
        let held = |(id, task): (&String, &Held)| v1::HeldTask {
            id: id.clone(),
            resources: task.assignment.resources.clone(),
            started: true,
            ended: task.ended,
            receipt: prost::Message::encode_to_vec(&task.assignment),
        };
        v1::Register {
            info: Some(info),
            key,
            instance_id: "one".into(),
            cluster_id: self.joined.cluster_id.clone(),
            epoch: self.joined.epoch,
            tasks: self.tasks.iter().map(held).collect(),
            ..Default::default()
        }
    }

    async fn session(&mut self, dialer: &Dialer) -> Result<()> {
        let leader = dialer.dial().await.map_err(|missed| anyhow!("{missed:?}"))?;
        let (reports, sent) = mpsc::unbounded_channel();
        let send = |report| drop(reports.send(report));
        send(Report::Register(self.register()));
        let sent =
            UnboundedReceiverStream::new(sent).map(|it| v1::AgentReport { report: Some(it) });
        let mut orders = AgentLinkClient::new(leader.channel()).session(sent).await?.into_inner();
        let Some(Order::Registered(joined)) = orders.message().await?.context("closed")?.order
        else {
            bail!("an order came before the registration");
        };
        let mut beats =
            tokio::time::interval(Duration::from_millis(joined.heartbeat_interval_millis));
        self.joined = joined;
        self.backoff.reset();
        let waiting = self.tasks.values().flat_map(|task| task.unacknowledged.clone());
        waiting.map(Report::Update).for_each(send);

        self.tally.connected.fetch_add(1, Relaxed);
        loop {
            tokio::select! {
                _ = beats.tick() => send(Report::Heartbeat(v1::Heartbeat {})),
                order = orders.message() => match order {
                    Ok(Some(v1::AgentOrder { order: Some(Order::Request(request)) })) => {
                        refuse_exec(request).into_iter().for_each(send);
                    }
                    Ok(Some(v1::AgentOrder { order: Some(order) })) => {
                        self.obey(order).into_iter().map(Report::Update).for_each(send);
                    }
                    _ => break,
                },
            }
        }
        self.tally.connected.fetch_sub(1, Relaxed);
        Ok(())
    }

    /// Returns the updates that follow.
    fn obey(&mut self, order: Order) -> Vec<v1::TaskStatus> {
        match order {
            Order::Launch(assignment) => return self.launch(assignment),
            Order::Acknowledge(v1::Acknowledge { task_id, sequence }) => {
                if let Some(task) = self.tasks.get_mut(&task_id) {
                    task.unacknowledged.retain(|status| status.sequence > sequence);
                    if task.ended && task.unacknowledged.is_empty() {
                        self.tasks.remove(&task_id);
                        self.tally.held.fetch_sub(1, Relaxed);
                    }
                }
            }
            Order::Kill(_) => drop(self.tally.killed.fetch_add(1, Relaxed)),
            _ => {}
        }
        Vec::new()
    }

    fn launch(&mut self, assignment: v1::Assignment) -> Vec<v1::TaskStatus> {
        let Some(task) = assignment.task.as_ref().filter(|it| !self.tasks.contains_key(&it.id))
        else {
            return Vec::new();
        };
        let ended = task.command.as_ref().is_none_or(|command| command.argv[0] != LASTING);
        let mut updates = vec![status(&task.id, 1, v1::TaskState::Running)];
        updates.extend(ended.then(|| status(&task.id, 2, v1::TaskState::Finished)));
        let (id, unacknowledged) = (task.id.clone(), updates.clone());
        self.tasks.insert(id, Held { assignment, ended, unacknowledged });
        self.tally.launched.fetch_add(1, Relaxed);
        self.tally.held.fetch_add(1, Relaxed);
        updates
    }
}
