//! The other tenant: each way of sitting at a limit. It has a framework's token and no other right.

use std::convert::Infallible;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use allot_model::{Command, TaskSpec, limits};
use allot_proto::v1::operator_client::OperatorClient;
use allot_proto::v1::scheduler_call::Call;
use allot_proto::v1::{self, job_spec::Kind};
use allot_sdk::{Credentials, Demand, Framework, Operator, Task};
use allot_tests::emulated::{Agents, LASTING};
use anyhow::{Context, Result, bail, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::raw::{self, Stream};

/// Printed once the limit is reached. Each later line is a count of what has been done.
pub const READY: &str = "at the limit";
/// The variable with the token for emulated agents.
pub const AGENT_TOKEN: &str = "AGENT_TOKEN";

const STREAMS: usize = 4000;
const FRAMEWORKS: usize = 1000;
const LIVE_TASKS: usize = 100_000;
const WATCHES: usize = 16;
const JOBS: usize = 1000;
/// Calls that are under way at once, in a flood of them.
const CALLERS: usize = 64;
/// No agent has this much.
const TOO_LARGE: &str = "cpus:1000;mem:64MiB";

static DONE: AtomicU64 = AtomicU64::new(0);

/// Each part runs until the process is killed.
type Parts = JoinSet<Result<Infallible>>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Load {
    Messages,
    Calls,
    MessageSize,
    Streams,
    Connections,
    Frameworks,
    Watches,
    NotReading,
    Demands,
    Notes,
    NoteSize,
    Jobs,
    JobSize,
    LiveTasks,
}

impl Load {
    pub const ALL: [Self; 14] = [
        Self::Messages,
        Self::Calls,
        Self::MessageSize,
        Self::Streams,
        Self::Connections,
        Self::Frameworks,
        Self::Watches,
        Self::NotReading,
        Self::Demands,
        Self::Notes,
        Self::NoteSize,
        Self::Jobs,
        Self::JobSize,
        Self::LiveTasks,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Messages => "messages",
            Self::Calls => "calls",
            Self::MessageSize => "message-size",
            Self::Streams => "streams",
            Self::Connections => "connections",
            Self::Frameworks => "frameworks",
            Self::Watches => "watches",
            Self::NotReading => "not-reading",
            Self::Demands => "demands",
            Self::Notes => "notes",
            Self::NoteSize => "note-size",
            Self::Jobs => "jobs",
            Self::JobSize => "job-size",
            Self::LiveTasks => "live-tasks",
        }
    }

    pub async fn run(self, master: &str) -> Result<()> {
        let mut parts = Parts::new();
        self.start(master, &mut parts).await?;
        println!("{READY}");
        loop {
            println!("{}", DONE.load(Relaxed));
            tokio::select! {
                () = sleep(Duration::from_millis(100)) => {}
                Some(ended) = parts.join_next() => match ended?? {},
            }
        }
    }

    async fn start(self, master: &str, parts: &mut Parts) -> Result<()> {
        match self {
            Self::Messages => flood(master, parts, 1024, |_| acknowledgement()).await,
            Self::Calls => calls(master, parts).await,
            Self::MessageSize => {
                // It writes nothing, since the notes are not as it expects.
                let swap = |key| v1::swap::Part {
                    key: format!("n{key}"),
                    expected: vec![1; limits::NOTE_BYTES - 64],
                    value: vec![2; limits::NOTE_BYTES - 64],
                };
                let swaps = (0..limits::WIRE_BYTES / limits::NOTE_BYTES / 2).map(swap).collect();
                let call = Call::Swap(v1::Swap { number: 1, parts: swaps });
                flood(master, parts, 1, move |_| call.clone()).await
            }
            Self::Streams => streams(master, parts).await,
            Self::Connections => connections(master, parts).await,
            Self::Frameworks => frameworks(master, parts).await,
            Self::Watches => watches(master, parts).await,
            Self::NotReading => not_reading(master, parts).await,
            Self::Demands => demands(master, parts).await,
            Self::Notes => flood(master, parts, 1024, |at| note(at, limits::NOTES, 100)).await,
            Self::NoteSize => {
                let count = limits::ALL_NOTES_BYTES / limits::NOTE_BYTES;
                flood(master, parts, 1, move |at| note(at, count, limits::NOTE_BYTES)).await
            }
            Self::Jobs => jobs(master, parts).await,
            Self::JobSize => large_jobs(master, parts).await,
            Self::LiveTasks => live_tasks(master, parts).await,
        }
    }
}

/// Has `step` done and counted, again and again.
macro_rules! repeat {
    ($parts:expr, $step:expr) => {
        $parts.spawn(async move {
            loop {
                $step;
                DONE.fetch_add(1, Relaxed);
            }
        })
    };
}

fn keep(parts: &mut Parts, what: impl Send + 'static) {
    parts.spawn(async move {
        let _kept = what;
        std::future::pending().await
    });
}

fn acknowledgement() -> Call {
    Call::Acknowledge(v1::Acknowledge { task_id: "none".into(), sequence: 1 })
}

/// Each write changes its note.
fn note(write: usize, notes: usize, bytes: usize) -> Call {
    let value = vec![(write / notes) as u8; bytes];
    Call::Note(v1::Note { key: format!("n{}", write % notes), value })
}

pub fn job(name: &str, count: u64, resources: &str, kind: Kind) -> Result<v1::JobSpec> {
    let task = TaskSpec::new("task".parse()?, resources.parse()?, Command::new(["/bin/true"]));
    let task = Some(task.into());
    Ok(v1::JobSpec { name: name.into(), count, task, kind: Some(kind), ..Default::default() })
}

fn job_without_room(name: &str, count: u64, kind: Kind) -> Result<v1::RunJobRequest> {
    Ok(v1::RunJobRequest { spec: Some(job(name, count, TOO_LARGE, kind)?), ..Default::default() })
}

/// Sends calls on one stream, as fast as the master takes them.
async fn flood(
    master: &str,
    parts: &mut Parts,
    backlog: usize,
    call: impl Fn(usize) -> Call + Send + Sync + 'static,
) -> Result<()> {
    let mut stream = Stream::subscribe(&raw::connect(master).await?, "flood", backlog).await?;
    repeat!(parts, stream.send(call(DONE.load(Relaxed) as usize)).await?);
    Ok(())
}

async fn calls(master: &str, parts: &mut Parts) -> Result<()> {
    let client = OperatorClient::new(raw::connect(master).await?);
    for mut client in vec![client; CALLERS] {
        repeat!(parts, client.get_status(v1::GetStatusRequest {}).await?);
    }
    Ok(())
}

/// Opens streams until one is refused, and goes on asking for more.
async fn streams(master: &str, parts: &mut Parts) -> Result<()> {
    let channel = raw::connect(master).await?;
    for _ in 0..STREAMS {
        keep(parts, Stream::open(&channel, 1).await?);
    }
    for channel in vec![channel; CALLERS] {
        repeat!(parts, ensure!(Stream::open(&channel, 1).await.is_err(), "one more was let in"));
    }
    Ok(())
}

/// Connects until it is refused, and goes on trying.
async fn connections(master: &str, parts: &mut Parts) -> Result<()> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;
    let refusal = loop {
        match raw::connect(master).await {
            Ok(channel) => keep(parts, channel),
            Err(why) => break why.to_string(),
        }
    };
    ensure!(refusal.contains("Refused"), refusal);
    let master = master.to_string();
    repeat!(parts, ensure!(raw::connect(&master).await.is_err(), "one more was let in"));
    Ok(())
}

/// Goes on asking for one more framework, and for a first job, which needs one too.
async fn frameworks(master: &str, parts: &mut Parts) -> Result<()> {
    let (channel, operator) = (raw::connect(master).await?, Operator::connect(master).await?);
    for number in 0..FRAMEWORKS {
        keep(parts, Stream::subscribe(&channel, &format!("f{number}"), 1).await?);
    }
    let check = |refusal: Option<String>| {
        let refusal = refusal.context("one more was let in")?;
        ensure!(refusal.contains("has its limit of"), "{refusal}");
        Ok(())
    };
    repeat!(parts, {
        check(Stream::subscribe(&channel, "more", 1).await.err().map(|it| it.to_string()))?
    });
    let job = job_without_room("more", 1, Kind::Batch(Default::default()))?;
    repeat!(parts, check(operator.run_job(&job).await.err().map(|it| it.to_string()))?);
    Ok(())
}

/// Half follow the agents, and half read the events from their start, again and again.
async fn watches(master: &str, parts: &mut Parts) -> Result<()> {
    let operator = Operator::connect(master).await?;
    for operator in vec![operator; WATCHES / 2] {
        let mut watch = operator.watch_agents();
        repeat!(parts, watch.next().await?);
        repeat!(parts, operator.events(None).await?);
    }
    Ok(())
}

/// Asks for long answers and reads none, until it is cut off. Then it comes back.
async fn not_reading(master: &str, parts: &mut Parts) -> Result<()> {
    let task = |at| v1::TaskRef { task_id: format!("{at:0>100}"), ..Default::default() };
    let tasks = (0..limits::TASKS_PER_CALL).map(task).collect();
    let (call, master) = (Call::Reconcile(v1::Reconcile { tasks }), master.to_string());
    parts.spawn(async move {
        loop {
            let mut stream = Stream::subscribe(&raw::connect(&master).await?, "deaf", 1).await?;
            while stream.send(call.clone()).await.is_ok() {
                DONE.fetch_add(1, Relaxed);
            }
        }
    });
    Ok(())
}

/// As many demands as a framework may have, for as many tasks, each stated anew without pause.
async fn demands(master: &str, parts: &mut Parts) -> Result<()> {
    let shape: allot_sdk::Resources = TOO_LARGE.parse()?;
    let keys = (0..limits::DEMANDS_PER_FRAMEWORK).map(|at| format!("d{at}").parse());
    let keys: Vec<allot_sdk::DemandKey> = keys.collect::<Result<_, _>>()?;
    let declare = move |at: usize| {
        let count = limits::DEMAND_COUNT - (at / keys.len() % 2) as u64;
        Call::Declare(Demand::new(keys[at % keys.len()].clone(), shape.clone(), count).into())
    };
    flood(master, parts, 1024, declare).await
}

/// Cron jobs of 1,000 tasks that find no room, each with a run under way. It lists them without pause.
async fn jobs(master: &str, parts: &mut Parts) -> Result<()> {
    let operator = Operator::connect(master).await?;
    let cron = v1::CronSpec { schedule: "* * * * *".into(), ..Default::default() };
    for name in (0..JOBS).map(|number| format!("cron-{number}")) {
        operator.run_job(&job_without_room(&name, 1000, Kind::Cron(cron.clone()))?).await?;
        // This fails if the minute has just begun, and with it a run.
        if let Err(why) = operator.change_job(&name, allot_sdk::JobChange::Restart).await {
            ensure!(why.to_string().contains("has a run going"), why);
        }
    }
    repeat!(parts, operator.jobs().await?);
    Ok(())
}

/// The largest service and the largest array, with no room. It scales the one and reads both.
async fn large_jobs(master: &str, parts: &mut Parts) -> Result<()> {
    let operator = Operator::connect(master).await?;
    let (service, array) = (Kind::Service(Default::default()), Kind::Batch(Default::default()));
    operator.run_job(&job_without_room("service", 5000, service)?).await?;
    operator.run_job(&job_without_room("array", 10_000_000, array)?).await?;
    for (name, operator) in [("service", operator.clone()), ("array", operator.clone())] {
        repeat!(parts, operator.job(name).await?);
    }
    repeat!(parts, {
        for count in [4999, 5000] {
            operator.change_job("service", allot_sdk::JobChange::Scale(count)).await?;
        }
    });
    Ok(())
}

/// Runs its limit of tasks on emulated agents, wants 1,000 more, and lists them all without pause.
async fn live_tasks(master: &str, parts: &mut Parts) -> Result<()> {
    let credentials = Credentials::none().with_token(std::env::var(AGENT_TOKEN)?.parse()?);
    let agents = Agents::start(master, 2 * LIVE_TASKS / limits::TASKS_PER_AGENT, &credentials)?;
    let mut framework = Framework::builder("many").connect(master).await?;
    let task = Task::command([LASTING]).resources("cpus:0.002;mem:8MiB".parse()?);
    let task = task.constraint("rack=r0".parse()?);
    (0..LIVE_TASKS + 1000).for_each(|_| drop(framework.submit(task.clone())));
    parts.spawn(async move {
        loop {
            if let allot_sdk::Event::TaskEnded { status, .. } = framework.wait_for_event().await? {
                bail!("{}: {}", status.state, status.message);
            }
        }
    });
    while agents.tally.launched.load(Relaxed) < LIVE_TASKS {
        ensure!(parts.try_join_next().transpose()?.transpose()?.is_none());
        sleep(Duration::from_millis(10)).await;
    }
    keep(parts, agents);
    let client = OperatorClient::new(raw::connect(master).await?);
    for mut client in vec![client; CALLERS] {
        repeat!(parts, client.list_tasks(v1::ListTasksRequest::default()).await?);
    }
    Ok(())
}
