//! Allot's client in the comparison with other schedulers: it stays connected, and runs what it is
//! told.
//!
//! `submit MASTER` prints `ready`. Each line of its input is then a batch, such as
//! `{"command": ["/bin/true"], "count": 100, "cwd": "/tmp"}`, and is answered with `succeeded COUNT`
//! or `failed: WHY`.

use std::os::fd::AsFd;

use allot_sdk::{Event, Framework, Outcome, Task};
use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::unix::pipe;

async fn run(framework: &mut Framework, line: &str) -> Result<u64> {
    let mut batch: Value = serde_json::from_str(line)?;
    let command: Vec<String> = serde_json::from_value(batch["command"].take())?;
    let count = batch["count"].as_u64().context("no count")?;
    let mut task = Task::command(command).resources("cpus:1;mem:64MiB".parse()?);
    if let Some(cwd) = batch["cwd"].as_str() {
        task = task.cwd(cwd);
    }
    (0..count).for_each(|_| drop(framework.submit(task.clone())));
    while let Some(event) = framework.next_event().await? {
        if let Event::TaskEnded { id, outcome, status, .. } = event {
            ensure!(outcome == Outcome::Finished, "task {id} {}: {}", status.state, status.message);
        }
    }
    Ok(count)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let master = std::env::args().nth(1).context("usage: submit MASTER")?;
    let mut framework = Framework::builder("submit").connect(&master).await?;
    println!("ready");
    // Tokio's own stdin would add a thread's wake-up to each submission.
    let input = pipe::Receiver::from_owned_fd(std::io::stdin().as_fd().try_clone_to_owned()?);
    let mut lines = BufReader::new(input.context("the input must be a pipe")?).lines();
    while let Some(line) = lines.next_line().await? {
        match run(&mut framework, &line).await {
            Ok(count) => println!("succeeded {count}"),
            Err(why) => println!("failed: {why}"),
        }
    }
    Ok(framework.finish().await?)
}
