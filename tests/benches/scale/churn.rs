//! Many tasks that take no time: the master's CPU time for each, and whether it grows.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use allot_sdk::{Event, Framework};
use allot_tests::{Cluster, Memory, cpu_seconds};
use anyhow::{Result, ensure};

use crate::stage::{FRAMEWORKS, Stage, hear, task, until};

const SAMPLES: usize = 10;

/// Keeps `window` tasks submitted until `count` have finished.
async fn churn(mut framework: Framework, count: usize, window: usize) -> Result<Framework> {
    let task = task("/bin/true")?;
    (0..count.min(window)).for_each(|_| drop(framework.submit(task.clone())));
    for finished in 0..count {
        hear(&mut framework, |event| matches!(event, Event::TaskEnded { .. })).await?;
        if finished + window < count {
            framework.submit(task.clone());
        }
    }
    // Asking for more acknowledges the last end.
    framework.next_event().await?;
    Ok(framework)
}

fn disk_mib(path: &Path) -> f64 {
    let inside = std::fs::read_dir(path).into_iter().flatten().flatten();
    let own = path.metadata().map_or(0, |it| it.blocks()) as f64 / 2048.0;
    own + inside.map(|entry| disk_mib(&entry.path())).sum::<f64>()
}

pub async fn measure(agents: usize, tasks: usize) -> Result<()> {
    let cluster = Cluster::with_master(&[]);
    let mut stage = Stage::connect(&cluster.address(), agents).await?;
    let (pid, tally, window) = (cluster.master.pid(), stage.agents.tally.clone(), stage.share);
    let (each, began, before) = (tasks / FRAMEWORKS, Instant::now(), cpu_seconds(pid)?);
    let tasks = each * FRAMEWORKS;
    println!(
        "{tasks} tasks on {agents} agents; the master starts at {:.0} MiB",
        Memory::Resident.mib(pid)?
    );
    println!(
        "{:>10} {:>8} {:>8} {:>11} {:>9}",
        "launched", "seconds", "CPU s", "memory MiB", "disk MiB"
    );

    let working = stage.spread(|framework| churn(framework, each, window));
    let sample = async {
        for launched in (1..=SAMPLES).map(|sample| tasks * sample / SAMPLES) {
            until("more tasks are launched", || tally.launched.load(Relaxed) >= launched).await?;
            println!(
                "{launched:>10} {:>8.1} {:>8.1} {:>11.0} {:>9.0}",
                began.elapsed().as_secs_f64(),
                cpu_seconds(pid)? - before,
                Memory::Resident.mib(pid)?,
                disk_mib(cluster.master.data_dir()),
            );
        }
        Ok(())
    };
    tokio::try_join!(stage.gather(working), sample)?;
    let is_stored = || cluster.json(["status"])["uncommitted_changes"] == 0;
    until("every end is stored", || tally.held.load(Relaxed) == 0 && is_stored()).await?;
    ensure!(tally.launched.load(Relaxed) == tasks, "a task was launched twice");

    let cpu = cpu_seconds(pid)? - before;
    println!("launches per second of CPU {:8.0}", tasks as f64 / cpu);
    println!("launches per second        {:8.0}", tasks as f64 / began.elapsed().as_secs_f64());
    println!("most memory                {:8.0} MiB", Memory::Peak.mib(pid)?);
    Ok(())
}
