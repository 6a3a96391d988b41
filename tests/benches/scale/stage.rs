//! What every measurement starts from: a real master, with emulated agents and SDK frameworks.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use allot_sdk::{Event, Framework, Task};
use allot_tests::emulated::{Agents, SLOTS};
use allot_tests::{DEADLINE, within_deadline};
use anyhow::{Result, bail, ensure};
use tokio::task::JoinSet;

pub const FRAMEWORKS: usize = 100;
const ROLES: usize = 10;

pub struct Stage {
    pub agents: Agents,
    pub frameworks: Vec<Framework>,
    /// The tasks of each framework that together fill the cluster.
    pub share: usize,
}

impl Stage {
    pub async fn connect(master: &str, count: usize) -> Result<Self> {
        let agents = Agents::start(master, count, &allot_sdk::Credentials::none())?;
        until("every agent is connected", || agents.tally.connected.load(Relaxed) == count).await?;
        let mut frameworks = Vec::new();
        for number in 0..FRAMEWORKS {
            let builder = Framework::builder(format!("framework-{number}"));
            frameworks
                .push(builder.role(format!("team-{}", number % ROLES)).connect(master).await?);
        }
        Ok(Self { agents, frameworks, share: count * SLOTS / FRAMEWORKS })
    }

    /// Starts `work` on every framework at once. [`gather`](Self::gather) takes them back.
    pub fn spread<F>(&mut self, work: impl Fn(Framework) -> F) -> JoinSet<Result<Framework>>
    where
        F: Future<Output = Result<Framework>> + Send + 'static,
    {
        self.frameworks.drain(..).map(work).collect()
    }

    pub async fn gather(&mut self, mut working: JoinSet<Result<Framework>>) -> Result<()> {
        while let Some(done) = working.join_next().await {
            self.frameworks.push(done??);
        }
        Ok(())
    }
}

pub fn task(program: &str) -> Result<Task> {
    Ok(Task::command([program, "infinity"]).resources("cpus:1;mem:1GiB".parse()?))
}

/// Reads events until one is wanted. A task that ends badly spoils the measurement.
pub async fn hear(framework: &mut Framework, is_wanted: impl Fn(&Event) -> bool) -> Result<()> {
    loop {
        match within_deadline("an event", framework.wait_for_event()).await? {
            Event::TaskEnded { outcome, status, .. } if outcome != allot_sdk::Outcome::Finished => {
                bail!("task {} {}: {}", status.task, status.state, status.message)
            }
            event if is_wanted(&event) => return Ok(()),
            _ => {}
        }
    }
}

pub async fn until(what: &str, mut holds: impl FnMut() -> bool) -> Result<()> {
    let began = Instant::now();
    while !holds() {
        ensure!(began.elapsed() < DEADLINE, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Ok(())
}
