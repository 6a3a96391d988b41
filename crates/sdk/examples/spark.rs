//! A data engine in the manner of Spark: executors hold a data set in memory, and short tasks bring
//! the CPU to work on it. This one program is both the scheduler and the executor.
//!
//! The executors run the program from where it is, so the agents' task user must be able to reach
//! it at the same path.

use std::sync::Arc;

use allot_sdk::{Event, Executor, ExecutorEvent, ExecutorTask, Framework, Outcome, Task};
use anyhow::{Context, bail};

const EXECUTORS: usize = 2;
const PARTITIONS: usize = 20;
const ROWS: usize = 1_000_000;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    if Executor::is_requested() { execute().await } else { schedule().await }
}

async fn schedule() -> anyhow::Result<()> {
    let master = std::env::var("ALLOT_MASTER").unwrap_or("127.0.0.1:5050".into());
    let mut framework = Framework::builder("spark").connect(&master).await?;

    let program = std::env::current_exe()?;
    let executor = Task::executor([program.to_str().context("the program's path is not UTF-8")?])
        .resources("cpus:0.1;mem:256MiB".parse()?);
    let executors: Vec<_> = (0..EXECUTORS).map(|_| framework.submit(executor.clone())).collect();
    // Each takes 1 cpu for as long as it runs, and no memory.
    for partition in 0..PARTITIONS {
        framework.submit(Task::in_executor(partition.to_string()));
    }

    let (mut total, mut done) = (0, 0);
    while done < PARTITIONS {
        match framework.wait_for_event().await? {
            Event::Message { executor, data, .. } => {
                println!("{executor}: {}", String::from_utf8_lossy(&data).escape_debug());
            }
            Event::TaskEnded { id, outcome, status, .. } => {
                if outcome != Outcome::Finished || executors.contains(&id) {
                    framework.finish().await?;
                    bail!("{id}: {outcome}: {}", status.message);
                }
                total += status.message.parse::<u64>()?;
                done += 1;
            }
            _ => {}
        }
    }
    println!("the sum of {ROWS} rows is {total}");
    // This kills the executors.
    Ok(framework.finish().await?)
}

async fn execute() -> anyhow::Result<()> {
    let mut executor = Executor::connect().await?;
    let rows: Arc<[u64]> = (1..=ROWS as u64).collect();
    executor.send_message(format!("holding {} rows", rows.len()))?;
    loop {
        if let ExecutorEvent::Task(task) = executor.next_event().await? {
            let rows = rows.clone();
            std::thread::spawn(move || sum_partition(task, &rows));
        }
    }
}

fn sum_partition(task: ExecutorTask, rows: &[u64]) {
    let number = str::from_utf8(task.data()).ok().and_then(|text| text.parse().ok());
    let Some(partition) = number.and_then(|number| rows.chunks(ROWS / PARTITIONS).nth(number))
    else {
        return task.fail("there is no such partition");
    };
    let mut sum = 0;
    for batch in partition.chunks(10_000) {
        if task.is_killed() {
            return;
        }
        sum += batch.iter().sum::<u64>();
    }
    task.finish(sum.to_string());
}
