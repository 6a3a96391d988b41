//! Bringing each task's output to the console, with a bounded number of reads in progress.

use std::sync::Arc;
use std::time::Duration;

use allot_model::TaskId;
use allot_sdk::{Error, Operator, Output, OutputReader, Stream};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::attempt::Attempt;
use super::console::Console;
use super::gaps::{lost, lost_end};
use super::lines::Lines;
use super::progress::Shown;

/// Tasks whose output is followed as it is written. The others are looked at in turn.
const FOLLOWERS: usize = 64;
const LOOKERS: usize = 16;
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// A task that ends within this time costs one read, or none if it wrote nothing.
const FIRST_READ_AFTER: Duration = Duration::from_millis(50);
/// How long an ended task's output is waited for, while the master or the agent is away.
const PATIENCE: Duration = Duration::from_secs(60);

/// Calls at a time that tell tasks that the run is still there.
const REMINDERS: usize = 8;

/// What a relay needs to know of its task's end.
#[derive(Clone)]
pub struct Ending {
    /// How much the task wrote, if that is known.
    pub bytes: Option<u64>,
    /// Whether there is an agent to ask for it.
    pub is_readable: bool,
    /// To be said after the output.
    pub remark: Option<String>,
    /// Whether its index is not to be run again.
    pub is_last: bool,
}

/// Tells a relay that its task has ended. Dropping it says that the task never started.
pub type Watcher = watch::Sender<Option<Ending>>;

pub struct Relays {
    shared: Arc<Shared>,
    running: JoinSet<()>,
    reminding: JoinSet<()>,
}

struct Shared {
    operator: Operator,
    console: Console,
    shown: Shown,
    is_labelled: bool,
    followers: Semaphore,
    lookers: Semaphore,
}

impl Relays {
    pub fn new(operator: Operator, console: Console, shown: Shown, is_labelled: bool) -> Self {
        let (followers, lookers) = (Semaphore::new(FOLLOWERS), Semaphore::new(LOOKERS));
        let shared = Arc::new(Shared { operator, console, shown, is_labelled, followers, lookers });
        Self { shared, running: JoinSet::new(), reminding: JoinSet::new() }
    }

    pub fn start(&mut self, task: TaskId, attempt: Attempt) -> Watcher {
        let label = self.shared.is_labelled.then(|| format!("[{}] ", attempt.index));
        let offsets = self.shared.shown.offsets(attempt);
        let reader = self.shared.operator.output(&task, false).patience(PATIENCE).backpressure();
        let (watcher, ending) = watch::channel(None);
        let relay = Relay {
            reader: reader.starting_at(offsets[0], offsets[1]),
            shared: self.shared.clone(),
            task,
            stdout: Lines::new(label.clone()),
            stderr: Lines::new(label),
            attempt,
            offsets,
        };
        self.running.spawn(relay.run(ending));
        watcher
    }

    pub fn count(&self) -> usize {
        self.running.len()
    }

    /// Waits for a relay to end.
    pub async fn next_done(&mut self) -> Option<()> {
        if self.running.join_next().await?.is_err() {
            self.shared.shown.lose();
        }
        Some(())
    }

    /// Keeps these tasks waiting for the run, although a slow reader of the console may leave their
    /// output unread for hours. Does nothing while the last round is still under way.
    pub fn remind(&mut self, tasks: Vec<TaskId>) {
        while self.reminding.try_join_next().is_some() {}
        if !self.reminding.is_empty() {
            return;
        }
        for share in tasks.chunks(tasks.len().div_ceil(REMINDERS).max(1)) {
            let (operator, share) = (self.shared.operator.clone(), share.to_vec());
            self.reminding.spawn(async move {
                for task in share {
                    // A task that has ended, or has yet to start, refuses.
                    let _ = operator.keep_reading(&task).await;
                }
            });
        }
    }
}

struct Relay {
    shared: Arc<Shared>,
    task: TaskId,
    reader: OutputReader,
    stdout: Lines,
    stderr: Lines,
    attempt: Attempt,
    /// How far stdout and stderr have been read.
    offsets: [u64; 2],
}

impl Relay {
    async fn run(mut self, mut ending: watch::Receiver<Option<Ending>>) {
        let shared = self.shared.clone();
        let mut pause = FIRST_READ_AFTER;
        while timeout(pause, ended(&mut ending)).await.is_err() {
            // An error is left for the last read to report, since it may pass.
            let follower = shared.followers.try_acquire();
            let _looker = match follower {
                Ok(_) => None,
                Err(_) => shared.lookers.acquire().await.ok(),
            };
            self.reader.set_follow(follower.is_ok());
            while let Some(output) = self.next_while_alive(&mut ending).await {
                self.show(output).await;
            }
            pause = LOOK_EVERY;
        }

        let Some(ending) = ending.borrow().clone() else { return };
        let has_more = ending.is_readable && ending.bytes != Some(self.offsets.iter().sum());
        let result = if has_more { self.show_the_rest().await } else { Ok(()) };
        shared.console.output(Stream::Stdout, self.stdout.finish()).await;
        shared.console.output(Stream::Stderr, self.stderr.finish()).await;
        let missing = ending.bytes.unwrap_or(0).saturating_sub(self.offsets.iter().sum());
        if let Err(error) = &result {
            shared.shown.lose();
            shared.console.warn(&format!("cannot read the output of {}: {error}", self.task));
        } else if has_more && missing > 0 {
            shared.shown.lose();
            shared.console.warn(&format!("task {}: {}", self.task, lost_end(missing)));
        }
        if let Some(remark) = &ending.remark {
            shared.console.warn(remark);
        }
        if ending.is_last {
            let shown = shared.shown.clone();
            shared.console.then(move || shown.finish(self.attempt.index));
        }
    }

    async fn next_while_alive(
        &mut self,
        ending: &mut watch::Receiver<Option<Ending>>,
    ) -> Option<Output> {
        // A read returns by itself when the task ends, unless the agent is gone.
        let overdue = async {
            ended(ending).await;
            sleep(LOOK_EVERY).await;
        };
        tokio::select! {
            output = self.reader.next() => output.ok().flatten(),
            () = overdue => None,
        }
    }

    async fn show_the_rest(&mut self) -> Result<(), Error> {
        let shared = self.shared.clone();
        let _looker = shared.lookers.acquire().await;
        self.reader.set_follow(false);
        while let Some(output) = self.reader.next().await? {
            self.show(output).await;
        }
        Ok(())
    }

    async fn show(&mut self, Output { stream, data, skipped, .. }: Output) {
        let offset = &mut self.offsets[usize::from(stream == Stream::Stderr)];
        *offset += skipped + data.len() as u64;
        let console = &self.shared.console;
        let lines = if stream == Stream::Stdout { &mut self.stdout } else { &mut self.stderr };
        if skipped > 0 {
            console.output(stream, lines.finish()).await;
            console.warn(&format!("task {}: {}", self.task, lost(stream, skipped)));
            self.shared.shown.lose();
        }
        let bytes = lines.push(data);
        if !bytes.is_empty() {
            console.output(stream, bytes).await;
            let (shown, attempt) = (self.shared.shown.clone(), self.attempt);
            let offset = *offset - lines.held_back();
            console.then(move || shown.advance(attempt, stream, offset));
        }
    }
}

async fn ended(ending: &mut watch::Receiver<Option<Ending>>) {
    let _ = ending.wait_for(Option::is_some).await;
}
