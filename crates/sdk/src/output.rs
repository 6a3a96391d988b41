//! Reads a task's output. Each read names its offsets, so a broken connection neither loses nor
//! repeats anything.

use std::collections::VecDeque;
use std::time::Duration;

use allot_model::TaskId;
use allot_proto::v1 as api;

use crate::{Error, Operator, dial};

/// One of a task's two output streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Stream {
    /// Standard output.
    Stdout,
    /// Standard error.
    Stderr,
}

/// The next bytes of one stream. They may end in the middle of a line or of a UTF-8 character.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Output {
    /// The stream that the task wrote them to.
    pub stream: Stream,
    /// The bytes.
    pub data: Vec<u8>,
    /// How many bytes were skipped just before `data`: the agent has rotated them away or could not
    /// store them, or they come before the requested [tail](OutputReader::tail). `data` is empty if
    /// nothing follows the gap yet.
    pub skipped: u64,
}

/// Reads one task's output. Created by [`Operator::output`].
#[derive(Debug)]
pub struct OutputReader {
    operator: Operator,
    request: api::ReadOutputRequest,
    patience: Duration,
    ready: VecDeque<Output>,
    done: bool,
    why_partial: String,
}

impl OutputReader {
    pub(crate) fn new(operator: Operator, task: &TaskId, follow: bool) -> Self {
        let request = api::ReadOutputRequest {
            task_id: task.to_string(),
            wait: follow,
            ..Default::default()
        };
        let patience = Duration::from_secs(if follow { 600 } else { 3 });
        Self {
            operator,
            request,
            patience,
            ready: VecDeque::new(),
            done: false,
            why_partial: String::new(),
        }
    }

    /// Sets how long [`next`](Self::next) keeps trying while the master or the task's agent is
    /// unreachable. The default is 10 minutes when following, and 3 seconds otherwise. Time spent
    /// waiting for an election is added to this.
    #[must_use]
    pub fn patience(mut self, patience: Duration) -> Self {
        self.patience = patience;
        self
    }

    /// Skips this many bytes of each stream, such as those that an earlier reader has already read.
    #[must_use]
    pub fn starting_at(mut self, stdout: u64, stderr: u64) -> Self {
        self.request.stdout_offset = stdout;
        self.request.stderr_offset = stderr;
        self
    }

    /// Starts at most this many bytes before the end of each stream.
    #[must_use]
    pub fn tail(mut self, bytes: u64) -> Self {
        self.request.tail_bytes = Some(bytes);
        self
    }

    /// Makes a task with [backpressure](crate::Task::backpressure) wait for this reader.
    ///
    /// The task stops waiting if the reader is silent for 30 seconds. A reader that may take longer
    /// between two reads should call [`Operator::keep_reading`] in between.
    #[must_use]
    pub fn backpressure(mut self) -> Self {
        self.request.backpressure = true;
        self
    }

    /// Starts or stops following the output, from the present position.
    pub fn set_follow(&mut self, follow: bool) {
        self.request.wait = follow;
        self.done = false;
    }

    /// Set once a read has returned only the end of a failed task's output, which the archive
    /// keeps. It says why the rest cannot be had.
    pub fn why_partial(&self) -> Option<&str> {
        Some(&*self.why_partial).filter(|it| !it.is_empty())
    }

    /// Returns the next piece of output, or `None` at the end. Each stream is in order, but the
    /// order between stdout and stderr is not preserved.
    ///
    /// After the end, an error or a cancellation, another call continues from the same position.
    pub async fn next(&mut self) -> Result<Option<Output>, Error> {
        while self.ready.is_empty() && !self.done {
            let read = || self.operator.read_output(self.request.clone());
            let response = dial::retry(self.patience, read).await?;
            self.request.tail_bytes = None;
            self.why_partial = response.why_partial;
            self.done = response.caught_up && (response.ended || !self.request.wait);
            for (stream, chunk, offset) in [
                (Stream::Stdout, response.stdout, &mut self.request.stdout_offset),
                (Stream::Stderr, response.stderr, &mut self.request.stderr_offset),
            ] {
                let Some(chunk) = chunk else { continue };
                let skipped = chunk.offset.saturating_sub(*offset);
                if skipped > 0 || !chunk.data.is_empty() {
                    *offset = chunk.offset.saturating_add(chunk.data.len() as u64);
                    self.ready.push_back(Output { stream, data: chunk.data, skipped });
                }
            }
        }
        self.done &= !self.ready.is_empty();
        Ok(self.ready.pop_front())
    }
}
