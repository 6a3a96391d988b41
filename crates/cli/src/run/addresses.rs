//! Prints the address of each task that has ports, once it runs.

use allot_jobs::{PlacementLookup, host_and_port};
use allot_model::TaskId;
use allot_sdk::Operator;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::console::Console;

/// As many tasks as a run may have at one time.
const QUEUED: usize = 100_000;

/// Looks the addresses up in the background, until it is dropped.
pub struct Addresses {
    tasks: mpsc::Sender<TaskId>,
    _printer: JoinSet<()>,
}

impl Addresses {
    pub fn start(operator: Operator, console: Console) -> Self {
        let (tasks, mut queued) = mpsc::channel::<TaskId>(QUEUED);
        let lookup = PlacementLookup::new(operator);
        let mut printer = JoinSet::new();
        printer.spawn(async move {
            while let Some(task) = queued.recv().await {
                match lookup.of(&task).await {
                    Ok(Some(placement)) => {
                        let host = placement.address.unwrap_or(placement.hostname);
                        let ranges = placement.resources.ports().ranges();
                        let all: Vec<_> = ranges.map(|it| describe(&host, it)).collect();
                        console.note(&format!("task {task} is at {}", all.join(", ")));
                    }
                    Ok(None) => {}
                    Err(why) => console.note(&format!("cannot find the address of {task}: {why}")),
                }
            }
        });
        Self { tasks, _printer: printer }
    }

    pub fn print(&self, task: TaskId) {
        let _ = self.tasks.try_send(task);
    }
}

/// `host:31000`, or `host:31000-31002`.
fn describe(host: &str, ports: std::ops::RangeInclusive<u16>) -> String {
    let first = host_and_port(host, u32::from(*ports.start()));
    if ports.start() == ports.end() { first } else { format!("{first}-{}", ports.end()) }
}
