//! The run's terminal: the tasks' output, the run's own messages, and the progress bar.
//!
//! One thread does all the writing. So a slow reader of the output delays the fetching of more
//! output, but never the handling of Ctrl-C.

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use allot_sdk::Stream;
use indicatif::{ProgressBar, ProgressStyle};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use super::spec::RunSpec;
use crate::failure::escaped;
use crate::input::terminal;

/// Pieces of output that may wait to be written.
const QUEUED_OUTPUT: usize = 64;

#[derive(Clone)]
pub struct Console {
    writes: mpsc::UnboundedSender<Message>,
    capacity: Arc<Semaphore>,
    stderr_failed: Arc<AtomicBool>,
    has_bar: bool,
    quiet: bool,
}

enum Message {
    Write(Stream, Vec<u8>, Option<OwnedSemaphorePermit>),
    Progress { done: u64, message: String },
    Then(Box<dyn FnOnce() + Send>),
    Close(oneshot::Sender<()>),
}

impl Console {
    /// The receiver gets the first failure to write to stdout.
    pub fn start(spec: &RunSpec, quiet: bool) -> io::Result<(Self, mpsc::Receiver<io::Error>)> {
        let tasks = spec.size();
        // A single task's output may stop within a line, where a bar would write over it.
        let bar = (tasks > 1 && !quiet && io::stderr().is_terminal()).then(|| {
            let style = ProgressStyle::with_template("{bar:24} {pos}/{len} {wide_msg}");
            ProgressBar::new(tasks).with_style(style.expect("the template is well formed"))
        });
        let (writes, messages) = mpsc::unbounded_channel();
        let (failed, failure) = mpsc::channel(1);
        let has_bar = bar.is_some();
        let stderr_failed = Arc::<AtomicBool>::default();
        let writer = Writer { bar, failed: Some(failed), stderr_failed: stderr_failed.clone() };
        std::thread::Builder::new().name("console".into()).spawn(move || writer.run(messages))?;
        // With a terminal, Ctrl-C must end a flood of output at once.
        let capacity =
            Arc::new(Semaphore::new(if spec.has_terminal() { 1 } else { QUEUED_OUTPUT }));
        Ok((Self { writes, capacity, stderr_failed, has_bar, quiet }, failure))
    }

    /// Whether some of the tasks' stderr could not be written. No task is stopped for that.
    pub fn stderr_failed(&self) -> bool {
        self.stderr_failed.load(Ordering::Relaxed)
    }

    pub async fn output(&self, stream: Stream, bytes: Vec<u8>) {
        if !bytes.is_empty() {
            let permit = self.capacity.clone().acquire_owned().await.ok();
            let _ = self.writes.send(Message::Write(stream, bytes, permit));
        }
    }

    /// Runs `action` once all that came before has been written.
    pub fn then(&self, action: impl FnOnce() + Send + 'static) {
        let _ = self.writes.send(Message::Then(Box::new(action)));
    }

    /// Prints a problem, even with `--quiet`.
    pub fn warn(&self, text: &str) {
        let line = format!("allot: {}{}", escaped(text), terminal::line_end());
        let _ = self.writes.send(Message::Write(Stream::Stderr, line.into_bytes(), None));
    }

    /// Prints a status message, except with `--quiet`.
    pub fn note(&self, text: &str) {
        if !self.quiet {
            self.warn(text);
        }
    }

    pub fn progress(&self, done: u64, running: usize, failed: u64) {
        if self.has_bar {
            let message = match failed {
                0 => format!("{running} running"),
                _ => format!("{running} running, {failed} failed"),
            };
            let _ = self.writes.send(Message::Progress { done, message });
        }
    }

    /// Waits until everything is written, and removes the progress bar.
    pub async fn close(&self) {
        let (done, flushed) = oneshot::channel();
        let _ = self.writes.send(Message::Close(done));
        let _ = flushed.await;
    }
}

struct Writer {
    bar: Option<ProgressBar>,
    /// `None` once stdout has failed. Further output for it is then discarded.
    failed: Option<mpsc::Sender<io::Error>>,
    stderr_failed: Arc<AtomicBool>,
}

impl Writer {
    fn run(mut self, mut messages: mpsc::UnboundedReceiver<Message>) {
        while let Some(message) = messages.blocking_recv() {
            match message {
                Message::Write(stream, bytes, permit) => match self.bar.clone() {
                    Some(bar) => bar.suspend(|| self.write(stream, &bytes, permit.is_some())),
                    None => self.write(stream, &bytes, permit.is_some()),
                },
                Message::Progress { done, message } => {
                    if let Some(bar) = &self.bar {
                        bar.set_position(done);
                        bar.set_message(message);
                    }
                }
                // Discarded output must not be recorded as shown.
                Message::Then(_) if self.failed.is_none() => {}
                Message::Then(action) => action(),
                Message::Close(done) => {
                    self.bar.take().inspect(|bar| bar.finish_and_clear());
                    let _ = done.send(());
                }
            }
        }
    }

    fn write(&mut self, stream: Stream, bytes: &[u8], is_from_task: bool) {
        match stream {
            Stream::Stderr => {
                if io::stderr().write_all(bytes).is_err() && is_from_task {
                    self.stderr_failed.store(true, Ordering::Relaxed);
                }
            }
            Stream::Stdout if self.failed.is_none() => {}
            Stream::Stdout => {
                let mut stdout = io::stdout().lock();
                if let Err(error) = stdout.write_all(bytes).and_then(|()| stdout.flush())
                    && let Some(failed) = self.failed.take()
                {
                    let _ = failed.try_send(error);
                }
            }
        }
    }
}
