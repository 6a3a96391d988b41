//! What it costs to run a task: throughput, latency and memory, beside the cost of `fork` alone.
//!
//! docs/contributors/performance.md gives the method.

use std::time::{Duration, Instant};

use allot_sdk::{Credentials, Event, Framework, Outcome, Task, TaskState};
use allot_tests::emulated::Agents;
use allot_tests::{Cluster, DEADLINE, Group, Memory, within_deadline};
use anyhow::{Context, Result, bail, ensure};

const ROUNDS: usize = 3;
const BURST: usize = 2000;
const LATENCY_SAMPLES: usize = 300;
const FAILOVERS: usize = 11;
const SLEEPERS: usize = 1000;
/// Room for 40 tasks of the burst at once, and for all the sleepers.
const AGENT: [&str; 4] = ["--isolation", "cgroups", "--resources", "cpus:4;mem:8GiB"];

fn task(command: &[&str], resources: &str) -> Result<Task> {
    Ok(Task::command(command.iter().copied()).resources(resources.parse()?))
}

fn short_task() -> Result<Task> {
    task(&["/bin/true"], "cpus:0.1;mem:32MiB")
}

async fn connect(cluster: &Cluster) -> Result<Framework> {
    Ok(Framework::builder("bench").connect(&cluster.address()).await?)
}

/// Waits for `count` tasks to be in `state`. A task that fails spoils the measurement.
async fn until(framework: &mut Framework, count: usize, state: TaskState) -> Result<()> {
    let mut seen = 0;
    while seen < count {
        let event = within_deadline("an event", framework.wait_for_event()).await?;
        let (Event::TaskUpdated { status, .. } | Event::TaskEnded { status, .. }) = event else {
            continue;
        };
        if status.state == state {
            seen += 1;
        } else if status.state.is_ended() {
            bail!("task {} {}: {}", status.task, status.state, status.message);
        }
    }
    Ok(())
}

async fn tasks_per_second(framework: &mut Framework, count: usize) -> Result<f64> {
    let start = Instant::now();
    for _ in 0..count {
        framework.submit(short_task()?);
    }
    until(framework, count, TaskState::Ended(Outcome::Finished)).await?;
    Ok(count as f64 / start.elapsed().as_secs_f64())
}

fn xargs_per_second(count: usize) -> Result<f64> {
    let mut shell = std::process::Command::new("/bin/sh");
    // Tasks start with a clean environment. Cargo's library path would slow only this side.
    shell.env_clear().env("PATH", "/usr/bin:/bin");
    shell.args(["-c", &format!("seq {count} | xargs -n1 -P2 /bin/true")]);
    let start = Instant::now();
    ensure!(shell.status()?.success(), "xargs failed");
    Ok(count as f64 / start.elapsed().as_secs_f64())
}

/// Sorted times from `submit` to the news that the task runs, one task at a time.
async fn latencies(framework: &mut Framework) -> Result<Vec<Duration>> {
    let mut samples = Vec::new();
    for _ in 0..LATENCY_SAMPLES {
        let (task, start) = (short_task()?, Instant::now());
        framework.submit(task);
        until(framework, 1, TaskState::Running).await?;
        samples.push(start.elapsed());
        until(framework, 1, TaskState::Ended(Outcome::Finished)).await?;
    }
    samples.sort();
    Ok(samples)
}

/// The proportional set size of the master, and of agent and supervisor together.
fn daemons_kib(cluster: &Cluster) -> Result<[f64; 2]> {
    let tasks = cluster.task_processes();
    let mut daemons = cluster.processes();
    daemons.retain(|pid| !tasks.contains(pid));
    ensure!(daemons.len() == 3, "expected master, agent and supervisor; found {daemons:?}");
    let pss = |&pid: &u32| Ok(Memory::Proportional.mib(pid)? * 1024.0);
    let master = cluster.master.pid();
    Ok([pss(&master)?, daemons.iter().filter(|&&pid| pid != master).map(pss).sum::<Result<_>>()?])
}

/// From the start of an agent, after a `kill -9` of the last, until the master has registered it,
/// which follows the supervisor's account of every task.
fn takeover(cluster: &mut Cluster) -> Result<Duration> {
    cluster.kill_agent(0);
    let (daemon, start) = (&mut cluster.agents[0].daemon, Instant::now());
    daemon.spawn();
    while !daemon.process().stderr().contains("registered with the master") {
        ensure!(daemon.process().is_running() && start.elapsed() < DEADLINE, "{}", daemon.log());
        std::thread::sleep(Duration::from_millis(1));
    }
    let elapsed = start.elapsed();
    ensure!(cluster.task_processes().len() == SLEEPERS, "tasks were lost in the restart");
    Ok(elapsed)
}

/// The daemons are fresh, because memory freed after a burst would hide the growth.
async fn sleepers() -> Result<()> {
    let mut cluster = Cluster::with_agent(&AGENT);
    let mut framework = connect(&cluster).await?;
    tasks_per_second(&mut framework, 1).await?;
    let idle = daemons_kib(&cluster)?;
    for _ in 0..SLEEPERS {
        framework.submit(task(&["/bin/sleep", "3600"], "cpus:0.004;mem:8MiB")?);
    }
    until(&mut framework, SLEEPERS, TaskState::Running).await?;
    let loaded = daemons_kib(&cluster)?;
    let takeovers = (0..ROUNDS).map(|_| Ok(takeover(&mut cluster)?.as_secs_f64() * 1000.0));
    let takeover = median(takeovers.collect::<Result<_>>()?);
    framework.finish().await?;

    let each = |kib: f64| kib / SLEEPERS as f64;
    let (all_idle, all_loaded) = (idle[0] + idle[1], loaded[0] + loaded[1]);
    println!("memory per running task   {:8.1} KiB", each(all_loaded - all_idle));
    println!("  in agent and supervisor {:8.1} KiB", each(loaded[1] - idle[1]));
    println!("  with their idle memory  {:8.1} KiB", each(loaded[1]));
    println!("memory when idle          {:8.1} MiB", all_idle / 1024.0);
    println!("memory with {SLEEPERS} tasks    {:8.1} MiB", all_loaded / 1024.0);
    println!("takeover of {SLEEPERS} tasks    {takeover:8.1} ms");
    Ok(())
}

/// From a `kill -9` of the leader until the client hears that a task submitted just then runs.
async fn failover(group: &mut Group, framework: &mut Framework) -> Result<Duration> {
    let leader = group.wait_for_members(&[0, 1, 2]);
    let start = Instant::now();
    group.masters[leader].daemon.kill();
    framework.submit(short_task()?);
    until(framework, 1, TaskState::Running).await?;
    let elapsed = start.elapsed();
    until(framework, 1, TaskState::Ended(Outcome::Finished)).await?;
    group.restart_master(leader);
    Ok(elapsed)
}

/// One master and three take turns, so that both meet the same machine.
async fn three_masters() -> Result<()> {
    let (single, mut group) = (Cluster::with_agent(&AGENT), Group::start(&[]));
    group.add_agent(&AGENT);
    let masters = group.client(&[0, 1, 2]).masters;
    let mut on_one = connect(&single).await?;
    let mut on_three = Framework::builder("bench").connect(&masters).await?;
    tasks_per_second(&mut on_one, 100).await?;
    tasks_per_second(&mut on_three, 100).await?;
    let (mut ones, mut threes, mut pauses) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        ones.push(tasks_per_second(&mut on_one, BURST).await?);
        threes.push(tasks_per_second(&mut on_three, BURST).await?);
    }
    for _ in 0..FAILOVERS {
        pauses.push(failover(&mut group, &mut on_three).await?.as_secs_f64());
    }
    on_one.finish().await?;
    on_three.finish().await?;

    let (one, three) = (median(ones), median(threes));
    let longest = pauses.iter().copied().fold(0.0, f64::max);
    println!("with one master           {one:8.0} tasks/s");
    println!("with three masters        {three:8.0} tasks/s");
    println!("ratio                     {:8.1} %", 100.0 * three / one);
    println!("failover, median          {:8.2} s", median(pauses));
    println!("failover, longest of {FAILOVERS}   {longest:8.2} s");
    Ok(())
}

/// A master with an archive and one without take turns: with a real agent, and then with emulated
/// ones, where the master is most of the work.
async fn archive() -> Result<()> {
    for (agents, burst) in [("a real agent", BURST), ("emulated agents", 25 * BURST)] {
        let mut sides = Vec::new();
        for flags in [&["--without-archive"][..], &[]] {
            let mut cluster = Cluster::with_master(flags);
            let count = if burst == BURST { cluster.add_agent(&AGENT) } else { 100 };
            let emulated = Agents::start(&cluster.address(), count, &Credentials::none())?;
            let mut framework = connect(&cluster).await?;
            tasks_per_second(&mut framework, burst / 4).await?;
            sides.push((Vec::new(), framework, emulated, cluster));
        }
        for _ in 0..7 {
            for (rates, framework, _, cluster) in &mut sides {
                rates.push(tasks_per_second(framework, burst).await?);
                // This waits for the archive, so that its work does not count against the other.
                cluster.allot(["usage"]);
            }
        }
        let [without, with] = [0, 1].map(|side| median(sides[side].0.clone()));
        let ratio = 100.0 * with / without;
        println!("{agents}: {without:.0}/s without the archive, {with:.0}/s with it, {ratio:.1} %");
    }
    Ok(())
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

#[tokio::main]
async fn main() -> Result<()> {
    // `cargo test --all-targets` runs this too, without the flag.
    if !std::env::args().any(|argument| argument == "--bench") {
        return Ok(());
    }
    if std::env::args().any(|argument| argument == "sleepers") {
        return sleepers().await;
    }
    if std::env::args().any(|argument| argument == "archive") {
        return archive().await;
    }
    if std::env::args().any(|argument| argument == "group") {
        return three_masters().await;
    }
    let cluster = Cluster::with_agent(&AGENT);
    let agent = &cluster.json(["agents"])[0];
    println!(
        "{} build, {} cores, {} enforcing {}, state in {}",
        if cfg!(debug_assertions) { "debug" } else { "release" },
        std::thread::available_parallelism()?,
        agent["isolation"].as_str().context("no isolation")?,
        agent["enforces"],
        cluster.root().display(),
    );
    let mut framework = connect(&cluster).await?;
    tasks_per_second(&mut framework, 100).await?;

    let samples = latencies(&mut framework).await?;
    let millis = |percent: usize| {
        samples[(samples.len() * percent).div_ceil(100) - 1].as_secs_f64() * 1000.0
    };
    let (mut floors, mut rates) = (Vec::new(), Vec::new());
    for round in 1..=ROUNDS {
        let floor = xargs_per_second(BURST)?;
        let rate = tasks_per_second(&mut framework, BURST).await?;
        println!("round {round}: xargs {floor:.0}/s, allot {rate:.0}/s");
        floors.push(floor);
        rates.push(rate);
    }
    framework.finish().await?;
    drop(cluster);
    let (floor, rate) = (median(floors), median(rates));

    println!();
    println!("xargs -P2 /bin/true       {floor:8.0} tasks/s");
    println!("allot /bin/true           {rate:8.0} tasks/s");
    println!("ratio                     {:8.1} %", 100.0 * rate / floor);
    println!("submit to start, median   {:8.1} ms", millis(50));
    println!("submit to start, p99      {:8.1} ms", millis(99));
    sleepers().await?;
    archive().await?;
    three_masters().await
}
