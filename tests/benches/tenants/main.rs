//! What one tenant's load costs another: the time from submit to start, while the first sits at
//! each of its limits in turn.
//!
//! docs/contributors/performance.md gives the method.

mod load;
mod raw;

use std::process::Command;
use std::time::{Duration, Instant};

use allot_sdk::{Credentials, Event, Framework, Operator, Outcome, Task, TaskState, api};
use allot_tests::{DEADLINE, Memory, Process, Secured, cpu_seconds, within_deadline};
use anyhow::{Context, Result, bail, ensure};
use tokio::time::sleep;

use crate::load::Load;

const QUIET: Duration = Duration::from_secs(3);
const LOADED: Duration = Duration::from_secs(4);
/// Between samples, so that each begins on daemons that have gone to sleep.
const PAUSE: Duration = Duration::from_millis(10);
const MOST_SLOWDOWN: f64 = 2.0;
const MOST_MIB_FOR_JOBS: f64 = 50.0;
const RESOURCES: &str = "cpus:0.1;mem:32MiB";
/// Keeps the measured tasks off the emulated agents.
const ON_THE_REAL_AGENT: &str = "hostname=agent-0";

/// The tenant that is measured.
struct Neighbour {
    framework: Framework,
    operator: Operator,
    jobs: usize,
}

impl Neighbour {
    async fn connect(master: &str, token: &str) -> Result<Self> {
        let credentials = Credentials::none().with_token(token.parse()?);
        let operator = Operator::connect_with(master, credentials.clone()).await?;
        let framework =
            Framework::builder("quiet").credentials(credentials).connect(master).await?;
        Ok(Self { framework, operator, jobs: 0 })
    }

    /// From `submit` to the news that the task runs.
    async fn time_task(&mut self) -> Result<Duration> {
        let task = Task::command(["/bin/true"]).resources(RESOURCES.parse()?);
        let began = Instant::now();
        self.framework.submit(task.constraint(ON_THE_REAL_AGENT.parse()?));
        let mut took = None;
        loop {
            match within_deadline("an event", self.framework.wait_for_event()).await? {
                Event::TaskUpdated { status, .. } if status.state == TaskState::Running => {
                    took = Some(began.elapsed());
                }
                Event::TaskEnded { outcome: Outcome::Finished, .. } => {
                    return took.context("a task ended without having started");
                }
                Event::TaskEnded { status, .. } => bail!("{}: {}", status.state, status.message),
                _ => {}
            }
        }
    }

    /// From the call that adds a batch job until its view shows that its one task has started.
    async fn time_job(&mut self) -> Result<Duration> {
        self.jobs += 1;
        let name = format!("quiet-{}", self.jobs);
        let kind = api::job_spec::Kind::Batch(Default::default());
        let mut spec = load::job(&name, 1, RESOURCES, kind)?;
        spec.constraints.push(ON_THE_REAL_AGENT.parse::<allot_sdk::Constraint>()?.into());
        let began = Instant::now();
        self.operator
            .run_job(&api::RunJobRequest { spec: Some(spec), ..Default::default() })
            .await?;
        let mut took = None;
        loop {
            let view = self.operator.job(&name).await?;
            if view.running + view.done != 0 {
                let took = *took.get_or_insert(began.elapsed());
                if view.done != 0 {
                    return Ok(took);
                }
            }
            ensure!(view.last_failure.is_empty() && began.elapsed() < DEADLINE, "{view:?}");
            sleep(Duration::from_micros(500)).await;
        }
    }

    /// Of tasks and of jobs, which take turns, in milliseconds.
    async fn medians(&mut self, span: Duration) -> Result<[f64; 2]> {
        let (mut tasks, mut jobs) = (Vec::new(), Vec::new());
        let began = Instant::now();
        while tasks.is_empty() || began.elapsed() < span {
            sleep(PAUSE).await;
            tasks.push(self.time_task().await?);
            sleep(PAUSE).await;
            jobs.push(self.time_job().await?);
        }
        Ok([tasks, jobs].map(|mut samples| {
            samples.sort();
            samples[samples.len() / 2].as_secs_f64() * 1000.0
        }))
    }
}

/// One master and one agent with the default settings, and the agents' token.
fn cluster() -> (Secured, String) {
    let mut cluster = Secured::define(1);
    cluster.init(&format!("--masters {}", cluster.addresses[0])).success();
    let flags = &mut cluster.masters[0].flags;
    flags.iter_mut().filter(|it| *it == "debug").for_each(|level| *level = "info".into());
    cluster.restart_master(0);
    let token = cluster.token("agents --kind agent");
    cluster.add_agent(&token, &["--isolation", "cgroups", "--log-level", "info"]);
    (cluster, token)
}

/// The other tenant runs this program too. It has the lowest priority, as if on its own machine.
fn start_load(cluster: &Secured, load: Load, agent_token: &str) -> Result<Process> {
    let mut command = Command::new("nice");
    command.args(["-n", "19"]).arg(std::env::current_exe()?);
    command.args(["--load", load.name(), &cluster.addresses[0]]);
    command.env("ALLOT_TOKEN", cluster.token("noisy --kind framework"));
    let process = cluster.start(command.env(load::AGENT_TOKEN, agent_token));
    process.wait_for_output(load::READY);
    Ok(process)
}

/// How much the other tenant has done so far.
fn progress(load: &Process) -> Result<f64> {
    ensure!(load.is_running(), "the load has ended: {}", load.stderr());
    Ok(load.stdout().lines().filter_map(|it| it.parse().ok()).fold(0.0, f64::max))
}

/// Prints a row, and returns whether the targets are met.
async fn measure(load: Load) -> Result<bool> {
    let (cluster, agent_token) = cluster();
    let master = cluster.masters[0].pid();
    let token = cluster.token("quiet --kind framework");
    let mut neighbour = Neighbour::connect(&cluster.addresses[0], &token).await?;
    neighbour.medians(Duration::ZERO).await?;
    let quiet = neighbour.medians(QUIET).await?;
    let quiet_mib = Memory::Resident.mib(master)?;

    let noisy = start_load(&cluster, load, &agent_token)?;
    let began = Instant::now();
    let (done_before, cpu_before) = (progress(&noisy)?, cpu_seconds(master)?);
    let loaded = neighbour.medians(LOADED).await?;
    let seconds = began.elapsed().as_secs_f64();
    let rate = (progress(&noisy)? - done_before) / seconds;
    let cores = (cpu_seconds(master)? - cpu_before) / seconds;
    let mib = Memory::Resident.mib(master)? - quiet_mib;

    let ratios = [0, 1].map(|at| loaded[at] / quiet[at]);
    let [task, job] =
        [0, 1].map(|at| format!("{:.1} / {:.1} | {:.2}", quiet[at], loaded[at], ratios[at]));
    println!("| `{}` | {task} | {job} | {rate:.0} | {cores:.2} | {mib:.0} |", load.name());
    let is_small = load != Load::Jobs || mib < MOST_MIB_FOR_JOBS;
    Ok(is_small && ratios.iter().all(|&it| it <= MOST_SLOWDOWN))
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    if let [flag, name, master] = &arguments[..]
        && flag == "--load"
    {
        let load = Load::ALL.into_iter().find(|it| it.name() == name).context("no such load")?;
        return load.run(master).await;
    }
    // `cargo test --all-targets` runs this too, without the flag.
    if !arguments.iter().any(|it| it == "--bench") {
        return Ok(());
    }
    let is_named = |load: &Load| arguments.iter().any(|it| it == load.name());
    let runs_all = !Load::ALL.iter().any(is_named);
    println!(
        "| Load | Task, quiet / loaded, ms | Ratio | Job, quiet / loaded, ms | Ratio \
         | The load, each second | Master, cores | Master, MiB more |\n|{}",
        "---|".repeat(8)
    );
    let mut missed = Vec::new();
    for load in Load::ALL.into_iter().filter(|it| runs_all || is_named(it)) {
        if !measure(load).await? {
            missed.push(load.name());
        }
    }
    ensure!(missed.is_empty(), "a target is missed under {}", missed.join(", "));
    Ok(())
}
