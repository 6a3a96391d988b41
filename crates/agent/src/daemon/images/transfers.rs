//! Fetches stored content from the leading master into the cache.
//!
//! Each transfer has a connection of its own, so that no heartbeat or launch waits behind it. When
//! that breaks, or the leader changes, it goes on from where it was.

use std::fs;
use std::io::{self, SeekFrom};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use allot_model::units::{MIB, format_size_rounded};
use allot_model::{ContentId, Outcome, TaskId};
use allot_proto::v1::ReadContentRequest;
use allot_proto::v1::content_client::ContentClient;
use allot_proto::{Backoff, Dialer, root_cause};
use ring::digest::{Context, SHA256};
use tokio::io::{AsyncSeekExt, AsyncWriteExt};
use tokio::sync::{Semaphore, watch};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};
use tonic::{Code, Status};
use tracing::info;

use crate::image::{Cache, Progress};
use crate::sandbox::content::ContentCache;

/// For all tenants together. The master allows an agent 64 connections and streams.
pub(super) const TRANSFERS: usize = 32;
/// A transfer that gets no further for this long is given up, and its tasks are dropped.
const PATIENCE: Duration = Duration::from_secs(120);
/// The leader may first have to copy the content from another master.
const FIRST_PART_TIMEOUT: Duration = Duration::from_secs(600);
const PART_TIMEOUT: Duration = Duration::from_secs(60);
const ROOM_CHECK_BYTES: u64 = 16 * MIB;

/// How the tasks that wait for the content end, and why.
pub(super) type Failure = (Outcome, String);

pub(super) struct Transfer {
    pub dialer: Arc<Dialer>,
    pub content: Arc<ContentCache>,
    pub images: Arc<Cache>,
    pub id: ContentId,
    pub name: String,
    /// One of the tasks that wait. The master serves an agent only the content of its tasks.
    pub task: watch::Receiver<TaskId>,
    pub progress: Arc<Progress>,
}

/// The file so far. Dropping it removes it.
struct Draft {
    path: PathBuf,
    file: tokio::fs::File,
    sum: Context,
    written: u64,
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

enum Interruption {
    Final(Failure),
    Retry(String),
    /// Other agents are ahead in the master's queue.
    Queued,
}

impl From<io::Error> for Interruption {
    fn from(error: io::Error) -> Self {
        Self::Final(cannot_write(error))
    }
}

impl From<Status> for Interruption {
    fn from(status: Status) -> Self {
        let cause = std::error::Error::source(&status).map(root_cause);
        let why = cause.unwrap_or_else(|| status.message().into());
        match status.code() {
            Code::NotFound => Self::Final((Outcome::Failed, why)),
            Code::ResourceExhausted => Self::Queued,
            _ => Self::Retry(why),
        }
    }
}

fn cannot_write(error: impl std::fmt::Display) -> Failure {
    (Outcome::Dropped, format!("cannot write to the agent's cache: {error}"))
}

impl Transfer {
    /// It takes a slot from each of `limits` first.
    pub async fn run(self, limits: [Arc<Semaphore>; 2]) -> Result<(), Failure> {
        self.progress.set(0, self.id.size.max(1));
        let _slots = (limits[0].acquire().await, limits[1].acquire().await);
        self.make_room(self.id.size).await?;
        let path = self.content.draft_path();
        let mut options = tokio::fs::File::options();
        let file = options.write(true).create_new(true).mode(0o400).open(&path).await;
        let file = file.map_err(cannot_write)?;
        let mut draft = Draft { path, file, sum: Context::new(&SHA256), written: 0 };

        let mut backoff = Backoff::gentle();
        let mut furthest = 0;
        let mut advanced_at = Instant::now();
        while let Err(interruption) = self.read_rest(&mut draft).await {
            if self.progress.done() > furthest {
                furthest = self.progress.done();
                advanced_at = Instant::now();
                backoff.reset();
            }
            match interruption {
                Interruption::Final(failure) => return Err(failure),
                Interruption::Queued => advanced_at = Instant::now(),
                Interruption::Retry(why) if advanced_at.elapsed() >= PATIENCE => {
                    return Err((Outcome::Dropped, why));
                }
                Interruption::Retry(_) => {}
            }
            sleep(backoff.next_delay()).await;
        }

        let Self { content, name, task, id, .. } = self;
        let task = task.borrow().clone();
        let publish = move || {
            let draft = draft;
            content.publish(&draft.path, &name, &task)
        };
        spawn_blocking(publish).await.map_err(cannot_write)?.map_err(cannot_write)?;
        info!("fetched {} of content from the master", format_size_rounded(id.size));
        Ok(())
    }

    /// Returns once the draft is complete and verified.
    async fn read_rest(&self, draft: &mut Draft) -> Result<(), Interruption> {
        let retry = |why: &str| Interruption::Retry(why.into());
        let leader = self.dialer.dial().await.map_err(|_| retry("no leading master answers"))?;
        let task_id = self.task.borrow().to_string();
        let request =
            ReadContentRequest { task_id, content: Some(self.id.into()), offset: draft.written };
        let mut client = ContentClient::new(leader.channel());
        let answer = timeout(FIRST_PART_TIMEOUT, client.read_content(request)).await;
        let silent = |_| retry("the master has fallen silent");
        let mut parts = answer.map_err(silent)??.into_inner();
        while draft.written < self.id.size {
            let part = timeout(PART_TIMEOUT, parts.message()).await.map_err(silent)??;
            let data = part.ok_or_else(|| retry("the master stopped sending"))?.data;
            draft.file.write_all(&data).await?;
            draft.sum.update(&data);
            let before = draft.written;
            draft.written += data.len() as u64;
            self.progress.set(draft.written, self.id.size);
            if before / ROOM_CHECK_BYTES != draft.written / ROOM_CHECK_BYTES {
                let rest = self.id.size.saturating_sub(draft.written);
                self.make_room(rest).await.map_err(Interruption::Final)?;
            }
        }
        draft.file.flush().await?;
        let sum = std::mem::replace(&mut draft.sum, Context::new(&SHA256));
        if sum.finish().as_ref() == self.id.sha256 {
            return Ok(());
        }
        // The master checks its own copy only in a read from the start.
        draft.written = 0;
        draft.file.set_len(0).await?;
        draft.file.seek(SeekFrom::Start(0)).await?;
        Err(retry("what the master sends is damaged"))
    }

    /// Idle content goes first, and then idle images. The agent's reserve is never used.
    async fn make_room(&self, bytes: u64) -> Result<(), Failure> {
        let content = self.content.clone();
        let images = self.images.clone();
        let make_room = move || {
            content.make_room(bytes);
            images.make_room(bytes).map_err(|it| (Outcome::Dropped, it.message))
        };
        spawn_blocking(make_room).await.map_err(cannot_write)?
    }
}
