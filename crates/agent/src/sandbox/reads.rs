//! Answers the master's reads of a task's output. A read can wait for more output to arrive.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use allot_model::{TaskId, limits};
use allot_proto::v1::relayed_response::Response;
use allot_proto::v1::{
    OutputChunk, ReadOutputRequest, ReadOutputResponse, RelayedError, RelayedResponse,
};
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::time::{Instant, timeout_at};
use tonic::Code;

use crate::sandbox::data_dir::{DataDir, Stream};
use crate::sandbox::segments;

const CHUNK_BYTES: u64 = 256 * 1024;
const WAIT: Duration = Duration::from_secs(10);
/// The master confirms a launch before the agent has received it, so a read may arrive first.
const WAIT_FOR_LAUNCH: Duration = Duration::from_secs(3);
/// The most open reads. Most of them are waiting, and there are enough to follow every task.
const OPEN_READS: usize = limits::TASKS_PER_AGENT;
/// How many reads may hold data in memory at one time.
const BUSY_READS: usize = 8;

/// Whether a task has ended, or `None` while the agent does not know it.
type Progress = Option<bool>;

pub(crate) struct Reads {
    dir: DataDir,
    watched: HashMap<TaskId, watch::Sender<Progress>>,
    open: Arc<Semaphore>,
    busy: Arc<Semaphore>,
}

pub(crate) fn refusal(id: u64, code: Code, message: String) -> RelayedResponse {
    RelayedResponse {
        id,
        response: Some(Response::Error(RelayedError { code: code as i32, message })),
    }
}

impl Reads {
    pub fn new(dir: DataDir) -> Self {
        let open = Semaphore::new(OPEN_READS).into();
        let busy = Semaphore::new(BUSY_READS).into();
        Self { dir, watched: HashMap::new(), open, busy }
    }

    /// Wakes the readers of a task that has been launched, has written or has ended.
    pub fn wake(&mut self, task: &str, progress: Progress) {
        let Some(readers) = self.watched.get(task) else { return };
        if readers.send(progress).is_err() || progress == Some(true) {
            self.watched.remove(task);
        }
    }

    /// Sends the answer on `answers` in the background. An error is the answer, to be sent at once.
    pub fn begin(
        &mut self,
        id: u64,
        request: ReadOutputRequest,
        progress: Progress,
        answers: mpsc::Sender<RelayedResponse>,
    ) -> Result<(), (Code, String)> {
        let task = request.task_id.parse::<TaskId>();
        let task = task.map_err(|why| (Code::InvalidArgument, why.to_string()))?;
        let open = self.open.clone().try_acquire_owned().map_err(|_| {
            (Code::Unavailable, format!("the agent is serving {OPEN_READS} reads; try again"))
        })?;
        if self.watched.len() >= 2 * OPEN_READS {
            self.watched.retain(|_, readers| !readers.is_closed());
        }
        let progress = match progress {
            Some(true) => watch::channel(progress).1,
            _ => {
                self.watched.entry(task).or_insert_with(|| watch::Sender::new(progress)).subscribe()
            }
        };
        let reader =
            Reader { id, dir: self.dir.clone(), request, progress, busy: self.busy.clone() };
        tokio::spawn(async move {
            tokio::select! {
                () = reader.answer(&answers) => {}
                () = answers.closed() => {}
            }
            drop(open);
        });
        Ok(())
    }
}

struct Reader {
    id: u64,
    dir: DataDir,
    request: ReadOutputRequest,
    progress: watch::Receiver<Progress>,
    busy: Arc<Semaphore>,
}

impl Reader {
    async fn answer(mut self, answers: &mpsc::Sender<RelayedResponse>) {
        let begun = Instant::now();
        let task = self.request.task_id.clone();
        let _ = timeout_at(begun + WAIT_FOR_LAUNCH, self.progress.wait_for(Option::is_some)).await;
        let mut may_wait = self.request.wait;
        loop {
            // Check this before reading, so that `ended` guarantees that the output is complete.
            let Some(ended) = *self.progress.borrow_and_update() else {
                let why = format!(
                    "the agent has no output of task {task}: it did not run here, or its files were removed"
                );
                let _ = answers.send(refusal(self.id, Code::NotFound, why)).await;
                return;
            };
            let Ok(busy) = self.busy.acquire().await else { return };
            let dir = self.dir.clone();
            let request = self.request.clone();
            let read = tokio::task::spawn_blocking(move || read(&dir, &request, ended)).await;
            let answer = match read.unwrap_or_else(|error| Err(error.into())) {
                Ok(response) if may_wait && !ended && has_no_news(&self.request, &response) => {
                    drop(busy);
                    let changed = timeout_at(begun + WAIT, self.progress.changed()).await;
                    may_wait = matches!(changed, Ok(Ok(())));
                    continue;
                }
                Ok(read) => {
                    RelayedResponse { id: self.id, response: Some(Response::ReadOutput(read)) }
                }
                Err(error) => {
                    let why = format!("the agent cannot read the output of task {task}: {error}");
                    refusal(self.id, Code::Internal, why)
                }
            };
            let _ = answers.send(answer).await;
            return;
        }
    }
}

/// A gap in the output counts as news, even if no data follows it yet.
fn has_no_news(request: &ReadOutputRequest, response: &ReadOutputResponse) -> bool {
    let is_unmoved = |chunk: &Option<OutputChunk>, offset| {
        chunk.as_ref().is_none_or(|chunk| chunk.data.is_empty() && chunk.offset == offset)
    };
    is_unmoved(&response.stdout, request.stdout_offset)
        && is_unmoved(&response.stderr, request.stderr_offset)
}

fn read(dir: &DataDir, request: &ReadOutputRequest, ended: bool) -> io::Result<ReadOutputResponse> {
    let mut caught_up = true;
    let mut chunk = |stream, offset: u64| -> io::Result<_> {
        let first = dir.output(&request.task_id, stream);
        let tail = request.tail_bytes.map_or(0, |tail| segments::size(&first).saturating_sub(tail));
        let part = segments::read(&first, offset.max(tail), CHUNK_BYTES)?;
        caught_up &= part.is_last;
        Ok(Some(OutputChunk { offset: part.offset, data: part.data }))
    };
    let stdout = chunk(Stream::Stdout, request.stdout_offset)?;
    let stderr = chunk(Stream::Stderr, request.stderr_offset)?;
    Ok(ReadOutputResponse { stdout, stderr, caught_up, ended })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(stdout_offset: u64) -> ReadOutputRequest {
        ReadOutputRequest { task_id: "t".into(), stdout_offset, wait: true, ..Default::default() }
    }

    #[test]
    fn a_tail_skips_ahead_and_never_back() {
        let root = tempfile::tempdir().unwrap();
        let dir = DataDir::prepare(root.path(), false).unwrap();
        std::fs::write(dir.output("t", Stream::Stdout), "abcdef").unwrap();
        let got = |(offset, tail)| {
            let request = ReadOutputRequest { tail_bytes: Some(tail), ..request(offset) };
            let chunk = read(&dir, &request, true).unwrap().stdout.unwrap();
            format!("{} {}", chunk.offset, chunk.data.escape_ascii())
        };
        assert_eq!([(0, 2), (5, 2), (0, 99)].map(got), ["4 ef", "5 f", "0 abcdef"]);
    }

    #[test]
    fn long_output_comes_in_chunks_and_any_offset_is_safe() {
        let root = tempfile::tempdir().unwrap();
        let dir = DataDir::prepare(root.path(), false).unwrap();
        std::fs::write(dir.output("t", Stream::Stdout), vec![0; CHUNK_BYTES as usize + 5]).unwrap();
        let got = |offset| {
            let response = read(&dir, &request(offset), true).unwrap();
            (response.stdout.unwrap().data.len() as u64, response.caught_up)
        };
        assert_eq!(
            [0, CHUNK_BYTES, u64::MAX].map(got),
            [(CHUNK_BYTES, false), (5, true), (0, true)]
        );
    }

    #[tokio::test]
    async fn a_read_that_comes_before_its_launch_waits_for_the_first_output() {
        let root = tempfile::tempdir().unwrap();
        let dir = DataDir::prepare(root.path(), false).unwrap();
        let mut reads = Reads::new(dir.clone());
        let (answers, mut answered) = mpsc::channel(1);
        reads.begin(7, request(0), None, answers).unwrap();
        reads.wake("t", Some(false));
        tokio::task::yield_now().await;
        std::fs::write(dir.output("t", Stream::Stdout), "hi").unwrap();
        reads.wake("t", Some(false));

        let answer = answered.recv().await.unwrap();
        let Some(Response::ReadOutput(read)) = answer.response else { panic!("{answer:?}") };
        assert_eq!((answer.id, read.ended, read.stdout.unwrap().data), (7, false, b"hi".to_vec()));
    }
}
