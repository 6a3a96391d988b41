//! A full cluster: the master's memory, and what it costs to come back after a `kill -9`.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use allot_sdk::{Event, Framework, TaskState};
use allot_tests::emulated::LASTING;
use allot_tests::{Cluster, Memory, cpu_seconds};
use anyhow::{Result, ensure};

use crate::stage::{FRAMEWORKS, Stage, hear, task, until};

/// Returns once the master has dealt with all that the framework has said, and knows its tasks.
async fn settle(mut framework: Framework, count: usize) -> Result<Framework> {
    let tasks = framework.tasks();
    ensure!(tasks.len() == count, "{framework:?} has {} tasks of {count}", tasks.len());
    framework.reconcile(tasks.into_iter().take(1));
    hear(&mut framework, |event| matches!(event, Event::Reconciled { status: Some(_), .. }))
        .await?;
    Ok(framework)
}

async fn fill(mut framework: Framework, count: usize) -> Result<Framework> {
    let task = task(LASTING)?;
    (0..count).for_each(|_| drop(framework.submit(task.clone())));
    for _ in 0..count {
        hear(&mut framework, |event| {
            matches!(event, Event::TaskUpdated { status, .. } if status.state == TaskState::Running)
        })
        .await?;
    }
    settle(framework, count).await
}

/// The SDK asks about each of its tasks when it is back.
async fn come_back(mut framework: Framework, count: usize) -> Result<Framework> {
    hear(&mut framework, |event| matches!(event, Event::Reconnected { .. })).await?;
    settle(framework, count).await
}

fn show_memory(pid: u32) -> Result<()> {
    let (now, most) = (Memory::Resident.mib(pid)?, Memory::Peak.mib(pid)?);
    println!("memory                     {now:8.0} MiB, and {most:.0} MiB at most");
    Ok(())
}

pub async fn measure(agents: usize) -> Result<()> {
    let mut cluster = Cluster::with_master(&[]);
    let mut stage = Stage::connect(&cluster.address(), agents).await?;
    let (tally, each) = (stage.agents.tally.clone(), stage.share);
    let tasks = each * FRAMEWORKS;
    let working = stage.spread(|framework| fill(framework, each));
    stage.gather(working).await?;
    until("all is stored", || cluster.json(["status"])["uncommitted_changes"] == 0).await?;
    println!("{tasks} tasks run on {agents} agents");
    show_memory(cluster.master.pid())?;

    cluster.kill_master();
    until("every agent is cut off", || tally.connected.load(Relaxed) == 0).await?;
    println!("the master is killed, and starts again");
    let began = Instant::now();
    cluster.restart_master();
    let pid = cluster.master.pid();
    let loading = cpu_seconds(pid)?;
    let working = stage.spread(|framework| come_back(framework, each));
    stage.gather(working).await?;
    until("every agent is back", || tally.connected.load(Relaxed) == agents).await?;
    let (cpu, took) = (cpu_seconds(pid)?, began.elapsed());
    show_memory(pid)?;

    let running = cluster.tasks_in("running").len();
    ensure!(running == tasks, "{running} tasks of {tasks} run after the restart");
    ensure!(tally.killed.load(Relaxed) == 0, "the master has ordered tasks killed");
    ensure!(tally.launched.load(Relaxed) == tasks, "a task was launched twice");
    println!("restart, CPU time          {cpu:8.2} s, of which {loading:.2} s before it listens");
    println!("restart, elapsed           {:8.2} s", took.as_secs_f64());
    Ok(())
}
