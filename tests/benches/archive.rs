//! A master whose archive holds ten million tasks: its answers, its memory and its disk.
//!
//! `cargo bench --workspace --bench archive [-- TASKS]`. docs/contributors/performance.md gives the
//! method.

use std::path::Path;
use std::time::{Instant, SystemTime};

use allot_archive::Writer;
use allot_model::Time;
use allot_proto::store::archive_entry::Entry;
use allot_proto::store::{ArchiveEntry, ArchivePage, EndedTask};
use allot_sdk::Operator;
use allot_sdk::api::{self, HistoryFilter, TaskState, UsageBy};
use allot_tests::{Cluster, Memory};
use anyhow::{Result, ensure};

const SECOND: u64 = 1_000_000;
const DAY: u64 = 86_400 * SECOND;
/// Just within the default retention.
const SPAN: u64 = 89 * DAY;
const ARRAY: u64 = 100;
const PAGE: u64 = 1000;

/// Arrays of a hundred tasks, of 200 principals in 50 roles, on 1,000 agents.
fn task(number: u64, ended: u64) -> api::TaskView {
    let array = number / ARRAY;
    let mut of_array = fastrand::Rng::with_seed(array);
    let mut own = fastrand::Rng::with_seed(!number);
    let (owner, index) = (of_array.u32(..200), number % ARRAY);
    let job = format!("sweep-{}", of_array.u32(..20) * 200 + owner);
    let id = format!("{job}.{index}.1.{:08x}", of_array.u32(..));
    let agent = own.u64(..1000);
    let ran = (SECOND << of_array.u32(..13)) + own.u64(..SECOND);
    let resources =
        |cpu_millis, mem_bytes| api::Resources { cpu_millis, mem_bytes, ..Default::default() };
    let status = api::TaskStatus {
        task_id: id.clone(),
        sequence: 2,
        state: TaskState::Finished.into(),
        time_unix_micros: ended,
        message: "exited with code 0".into(),
        exit_code: Some(0),
        mem_limit_bytes: Some(1 << 30),
        mem_peak_bytes: Some(own.u64(..1 << 30)),
        output_bytes: Some(own.u64(..100_000)),
        cpu_micros: Some(own.u64(..ran)),
        ..Default::default()
    };
    api::TaskView {
        id,
        name: format!("{job}.{index}"),
        framework_id: format!("f1-{owner}"),
        framework_name: format!("allot.jobs.user{owner}"),
        role: format!("team{}", owner % 50),
        principal: format!("user{owner}"),
        agent_id: format!("{agent:032x}"),
        hostname: format!("node-{agent}"),
        resources: Some(resources(1000, 1 << 30)),
        overhead: Some(resources(0, 1 << 20)),
        argv: ["python3", "train.py", "--seed", &array.to_string()].map(String::from).into(),
        labels: [("job".into(), job.clone())].into(),
        job,
        status: Some(status),
        launched_unix_micros: ended - ran - 5000,
        started_unix_micros: Some(ended - ran),
        released_unix_micros: Some(ended),
        waited_micros: Some(own.u64(..60 * SECOND)),
        ..Default::default()
    }
}

/// A task's start, and its end.
fn entries(task: api::TaskView) -> [ArchiveEntry; 2] {
    let started = api::ClusterEvent {
        time_unix_micros: task.released_unix_micros(),
        kind: "task".into(),
        what: "running".into(),
        hostname: task.hostname.clone(),
        framework_name: task.framework_name.clone(),
        task_id: task.id.clone(),
        ..Default::default()
    };
    let tenant = task.principal.clone();
    let ended = EndedTask { task: Some(task), is_lost_work: false };
    [Entry::Event(started), Entry::Task(ended)]
        .map(|entry| ArchiveEntry { tenant: tenant.clone(), entry: Some(entry) })
}

fn fill(path: &Path, tasks: u64, now: u64) -> Result<()> {
    let mut writer = Writer::open(path)?;
    let ended = |number| now - SPAN + SPAN / tasks * number;
    let page = |first: u64| ArchivePage {
        first: 1 + 2 * first,
        epoch: 1,
        time_unix_micros: ended(first + PAGE),
        entries: (first..first + PAGE).flat_map(|it| entries(task(it, ended(it)))).collect(),
    };
    for first in (0..tasks).step_by(50 * PAGE as usize) {
        writer.apply((first..tasks.min(first + 50 * PAGE)).step_by(PAGE as usize).map(page))?;
    }
    Ok(())
}

async fn time(what: &str, calls: u64, call: impl AsyncFn(u64) -> Result<()>) -> Result<()> {
    let mut millis = Vec::new();
    for number in 0..calls {
        let began = Instant::now();
        call(number).await?;
        millis.push(began.elapsed().as_secs_f64() * 1000.0);
    }
    millis.sort_by(f64::total_cmp);
    let (median, longest) = (millis[millis.len() / 2], millis[millis.len() - 1]);
    println!("{what:28}{median:8.1} ms, the longest of {calls} {longest:.1} ms");
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    // `cargo test --all-targets` runs this too, without the flag.
    if !std::env::args().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let tasks = std::env::args().find_map(|it| it.parse().ok()).unwrap_or(10_000_000_u64);
    ensure!(tasks != 0 && tasks % PAGE == 0, "give a multiple of {PAGE} tasks");
    let now = Time::from(SystemTime::now()).as_micros();
    let mut cluster = Cluster::with_master(&["--without-archive"]);
    cluster.kill_master();
    let path = cluster.master.data_dir().join("state/archive.sqlite");
    let began = Instant::now();
    fill(&path, tasks, now)?;
    println!(
        "written                     {:8.0} tasks/s",
        tasks as f64 / began.elapsed().as_secs_f64()
    );
    println!("disk for a task             {:8} bytes", path.metadata()?.len() / tasks);
    cluster.master.flags.retain(|it| it != "--without-archive");
    cluster.restart_master();

    let operator = Operator::connect(&cluster.address()).await?;
    for (what, by) in [("a month by role", UsageBy::Role), ("a month by job", UsageBy::Job)] {
        time(what, 21, async |call| {
            // Neither end is a whole hour.
            let until = now - 2 * call * DAY - 1234 * SECOND;
            ensure!(operator.past_usage(by, &[until - 30 * DAY, until]).await?.len() >= 50);
            Ok(())
        })
        .await?;
    }
    let some_task = |call| task(fastrand::Rng::with_seed(call).u64(..tasks), now);
    time("one task", 201, async |call| {
        let id = some_task(call).id;
        ensure!(operator.task(&id).await?.id == id);
        Ok(())
    })
    .await?;
    time("the summary of a job", 21, async |call| {
        let filter = HistoryFilter { job: some_task(call).job, ..Default::default() };
        ensure!(operator.history_summary(filter).await?.tasks >= ARRAY);
        Ok(())
    })
    .await?;
    println!("the master's memory         {:8.1} MiB", Memory::Resident.mib(cluster.master.pid())?);
    Ok(())
}
