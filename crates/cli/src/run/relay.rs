//! Copies each task's output to the console, with a bounded number of reads in progress.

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

/// This many tasks are followed as they write. The others are polled, `POLLERS` at a time.
const FOLLOWERS: usize = 64;
const POLLERS: usize = 16;
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A task that ends within this time costs one read, or none if it wrote nothing.
const FIRST_READ_AFTER: Duration = Duration::from_millis(50);
/// How long to wait for an ended task's output while the master or the agent is unreachable.
const READ_TIMEOUT: Duration = Duration::from_secs(60);

/// How many keepalive calls are in progress at once.
const KEEPALIVE_CALLS: usize = 8;

/// What a relay needs to know of its task's end.
#[derive(Clone)]
pub struct TaskEnd {
    /// How much the task wrote, if that is known.
    pub bytes: Option<u64>,
    /// Whether its agent can still be asked for the output.
    pub is_readable: bool,
    /// Printed after the output.
    pub message: Option<String>,
    /// Whether this is the last attempt at its index.
    pub is_last: bool,
}

/// Tells a relay that its task has ended. Dropping it says that the task never started.
pub type EndSender = watch::Sender<Option<TaskEnd>>;

pub struct Relays {
    shared: Arc<Shared>,
    running: JoinSet<()>,
    keepalives: JoinSet<()>,
}

struct Shared {
    operator: Operator,
    console: Console,
    shown: Shown,
    is_labelled: bool,
    followers: Semaphore,
    pollers: Semaphore,
}

impl Relays {
    pub fn new(operator: Operator, console: Console, shown: Shown, is_labelled: bool) -> Self {
        let followers = Semaphore::new(FOLLOWERS);
        let pollers = Semaphore::new(POLLERS);
        let shared = Arc::new(Shared { operator, console, shown, is_labelled, followers, pollers });
        Self { shared, running: JoinSet::new(), keepalives: JoinSet::new() }
    }

    pub fn start(&mut self, task: TaskId, attempt: Attempt) -> EndSender {
        let label = self.shared.is_labelled.then(|| format!("[{}] ", attempt.index));
        let offsets = self.shared.shown.offsets(attempt);
        let reader =
            self.shared.operator.output(&task, false).patience(READ_TIMEOUT).backpressure();
        let (end_sender, ending) = watch::channel(None);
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
        end_sender
    }

    pub fn count(&self) -> usize {
        self.running.len()
    }

    pub async fn next_done(&mut self) -> Option<()> {
        if self.running.join_next().await?.is_err() {
            self.shared.shown.mark_incomplete();
        }
        Some(())
    }

    /// Keeps these tasks waiting for the run to read their output, although a slow reader of the
    /// console may block it for hours. Does nothing while the previous keepalives are still being
    /// sent.
    pub fn send_keepalives(&mut self, tasks: Vec<TaskId>) {
        while self.keepalives.try_join_next().is_some() {}
        if !self.keepalives.is_empty() {
            return;
        }
        for share in tasks.chunks(tasks.len().div_ceil(KEEPALIVE_CALLS).max(1)) {
            let operator = self.shared.operator.clone();
            let share = share.to_vec();
            self.keepalives.spawn(async move {
                for task in share {
                    // This fails for a task that has ended or has not started, which is harmless.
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
    async fn run(mut self, mut ending: watch::Receiver<Option<TaskEnd>>) {
        let shared = self.shared.clone();
        let mut pause = FIRST_READ_AFTER;
        while timeout(pause, ended(&mut ending)).await.is_err() {
            // Errors are ignored here, since they may be temporary. The final read reports them.
            let follower = shared.followers.try_acquire();
            let _poller = match follower {
                Ok(_) => None,
                Err(_) => shared.pollers.acquire().await.ok(),
            };
            self.reader.set_follow(follower.is_ok());
            while let Some(output) = self.next_while_alive(&mut ending).await {
                self.show(output).await;
            }
            pause = POLL_INTERVAL;
        }

        let Some(ending) = ending.borrow().clone() else { return };
        let has_more = ending.is_readable && ending.bytes != Some(self.offsets.iter().sum());
        let result = if has_more { self.show_the_rest().await } else { Ok(()) };
        shared.console.output(Stream::Stdout, self.stdout.finish()).await;
        shared.console.output(Stream::Stderr, self.stderr.finish()).await;
        let missing = ending.bytes.unwrap_or(0).saturating_sub(self.offsets.iter().sum());
        if let Err(error) = &result {
            shared.shown.mark_incomplete();
            shared.console.warn(&format!("cannot read the output of {}: {error}", self.task));
        } else if has_more && missing > 0 {
            shared.shown.mark_incomplete();
            shared.console.warn(&format!("task {}: {}", self.task, lost_end(missing)));
        }
        if let Some(message) = &ending.message {
            shared.console.warn(message);
        }
        if ending.is_last {
            let shown = shared.shown.clone();
            shared.console.then(move || shown.finish(self.attempt.index));
        }
    }

    async fn next_while_alive(
        &mut self,
        ending: &mut watch::Receiver<Option<TaskEnd>>,
    ) -> Option<Output> {
        // A read returns by itself when the task ends, unless the agent is gone.
        let overdue = async {
            ended(ending).await;
            sleep(POLL_INTERVAL).await;
        };
        tokio::select! {
            output = self.reader.next() => output.ok().flatten(),
            () = overdue => None,
        }
    }

    async fn show_the_rest(&mut self) -> Result<(), Error> {
        let shared = self.shared.clone();
        let _poller = shared.pollers.acquire().await;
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
            self.shared.shown.mark_incomplete();
        }
        let bytes = lines.push(data);
        if !bytes.is_empty() {
            console.output(stream, bytes).await;
            let shown = self.shared.shown.clone();
            let attempt = self.attempt;
            let offset = *offset - lines.held_back();
            console.then(move || shown.advance(attempt, stream, offset));
        }
    }
}

async fn ended(ending: &mut watch::Receiver<Option<TaskEnd>>) {
    let _ = ending.wait_for(Option::is_some).await;
}
