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

use crate::sandbox::browse::Refused;
use crate::sandbox::data_dir::{DataDir, Stream};
use crate::sandbox::{removals, segments};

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

/// What the readers of a task know of it.
#[derive(Clone)]
struct Known {
    progress: Progress,
    /// Set if the task was launched after a read began, and so after the driver's check.
    tenant: Option<Arc<str>>,
}

pub(crate) struct Reads {
    dir: DataDir,
    watched: HashMap<TaskId, watch::Sender<Known>>,
    open: Arc<Semaphore>,
    busy: Arc<Semaphore>,
}

pub(crate) fn refusal(id: u64, code: Code, message: String) -> RelayedResponse {
    RelayedResponse {
        id,
        response: Some(Response::Error(RelayedError { code: code as i32, message })),
    }
}

/// Refuses a read for `wanted` of files that are known to be another tenant's.
pub(crate) fn check_tenant(task: &str, wanted: &str, actual: Option<&str>) -> Result<(), Refused> {
    if wanted.is_empty() || actual.is_none_or(|it| it == wanted) {
        return Ok(());
    }
    let why = format!("a later task with the same id has replaced the files of task {task}");
    Err((Code::NotFound, why))
}

impl Reads {
    pub fn new(dir: DataDir) -> Self {
        let open = Semaphore::new(OPEN_READS).into();
        let busy = Semaphore::new(BUSY_READS).into();
        Self { dir, watched: HashMap::new(), open, busy }
    }

    /// Wakes the readers of a task that has been launched.
    pub fn launched(&mut self, task: &str, tenant: Option<&Arc<str>>, progress: Progress) {
        if let Some(readers) = self.watched.get(task) {
            readers.send_modify(|known| *known = Known { progress, tenant: tenant.cloned() });
        }
        self.wake(task, progress);
    }

    /// Wakes the readers of a task that has written or has ended.
    pub fn wake(&mut self, task: &str, progress: Progress) {
        let Some(readers) = self.watched.get(task) else { return };
        readers.send_modify(|known| known.progress = progress);
        if readers.is_closed() || progress == Some(true) {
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
        let known = Known { progress, tenant: None };
        let known = match progress {
            Some(true) => watch::channel(known).1,
            _ => {
                let readers = self.watched.entry(task);
                let readers = readers.or_insert_with(|| watch::Sender::new(known.clone()));
                // An entry that nobody reads may be from an earlier task with this id.
                if readers.is_closed() {
                    readers.send_replace(known);
                }
                readers.subscribe()
            }
        };
        let reader = Reader { id, dir: self.dir.clone(), request, known, busy: self.busy.clone() };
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
    known: watch::Receiver<Known>,
    busy: Arc<Semaphore>,
}

impl Reader {
    async fn answer(mut self, answers: &mpsc::Sender<RelayedResponse>) {
        let begun = Instant::now();
        let launch = self.known.wait_for(|it| it.progress.is_some());
        let _ = timeout_at(begun + WAIT_FOR_LAUNCH, launch).await;
        let mut may_wait = self.request.wait;
        loop {
            // Check this before reading, so that `ended` guarantees that the output is complete.
            let known = self.known.borrow_and_update().clone();
            let Ok(busy) = self.busy.acquire().await else { return };
            let dir = self.dir.clone();
            let request = self.request.clone();
            let read = tokio::task::spawn_blocking(move || read_or_refuse(&dir, &request, &known));
            let answer = match read.await.unwrap_or_else(|it| Err((Code::Internal, it.to_string())))
            {
                Ok(read) if may_wait && !read.ended && has_no_news(&self.request, &read) => {
                    drop(busy);
                    let changed = timeout_at(begun + WAIT, self.known.changed()).await;
                    may_wait = matches!(changed, Ok(Ok(())));
                    continue;
                }
                Ok(read) => {
                    RelayedResponse { id: self.id, response: Some(Response::ReadOutput(read)) }
                }
                Err((code, why)) => refusal(self.id, code, why),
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

fn read_or_refuse(
    dir: &DataDir,
    request: &ReadOutputRequest,
    known: &Known,
) -> Result<ReadOutputResponse, Refused> {
    let task = &request.task_id;
    check_tenant(task, &request.tenant, known.tenant.as_deref())?;
    let removal = || removals::explain(dir, task, &request.tenant);
    let Some(ended) = known.progress else {
        let why =
            "it did not run here, or its files were removed and the agent no longer knows when";
        let unknown = || format!("the agent has no output of task {task}: {why}");
        return Err((Code::NotFound, removal().unwrap_or_else(unknown)));
    };
    let response = read(dir, request, ended);
    // The task table learns of a removal only later. Until then, removed output must not pass for
    // empty output. A removal begins with the sandbox, so look for that after the read.
    if ended
        && !dir.sandbox(task).exists()
        && let Some(why) = removal()
    {
        return Err((Code::NotFound, why));
    }
    response.map_err(|error| {
        (Code::Internal, format!("the agent cannot read the output of task {task}: {error}"))
    })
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
    Ok(ReadOutputResponse { stdout, stderr, caught_up, ended, why_partial: String::new() })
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

    #[test]
    fn removed_output_is_explained_and_another_tenants_is_refused() {
        let root = tempfile::tempdir().unwrap();
        let dir = DataDir::prepare(root.path(), false).unwrap();
        let request = ReadOutputRequest { tenant: "ann".into(), ..request(0) };
        let why = |progress, tenant: Option<&str>| {
            let known = Known { progress, tenant: tenant.map(Into::into) };
            read_or_refuse(&dir, &request, &known).unwrap_err().1
        };
        assert!(why(None, None).contains("did not run here"));
        assert!(why(Some(false), Some("bob")).contains("with the same id"));
        let reason = removals::Why::DiskNearlyFull;
        removals::record(&dir, "t", Some("ann"), Default::default(), reason).unwrap();
        assert!(why(None, None).contains("nearly full"));
        assert!(why(Some(true), None).contains("nearly full"));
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
