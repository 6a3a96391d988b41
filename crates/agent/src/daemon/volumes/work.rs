//! The work on volumes' directories that must not block the agent's main loop.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use allot_model::{Outcome, Reason, TaskId, Volume, VolumeId};
use tokio::sync::{Mutex, Semaphore};
use tokio::time::{Duration, Instant, sleep};
use tracing::{info, warn};

use crate::sandbox::volumes::{Ids, VolumeDir};
use crate::tasks::Rejection;

const RETRY_DELETE_AFTER: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub(crate) struct Measurement {
    /// `None` if the volume is too deep to measure.
    pub bytes: Option<u64>,
    pub began: Instant,
    pub took: Duration,
}

pub(crate) enum Done {
    /// Each of the task's volumes, with its measurement if one was asked for.
    Prepared(TaskId, Result<Vec<(VolumeId, Option<Measurement>)>, Rejection>),
    /// `None` if the directory is missing.
    Measured(VolumeId, Option<Measurement>),
    Deleted(VolumeId),
    Stored,
}

/// One volume's directory. Changes to it take turns.
#[derive(Clone)]
pub(super) struct Files {
    dir: VolumeDir,
    /// True once it is deleted, so that work which was already on its way cannot make it again.
    is_deleted: Arc<Mutex<bool>>,
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(value) => value,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down.
        Err(_) => std::future::pending().await,
    }
}

fn measure(dir: &VolumeDir) -> Measurement {
    let began = Instant::now();
    Measurement { bytes: dir.measure(), began, took: began.elapsed() }
}

impl Files {
    pub fn new(dir: VolumeDir) -> Self {
        Self { dir, is_deleted: Arc::default() }
    }

    pub async fn measure(self, id: VolumeId, pause: Duration, permits: Arc<Semaphore>) -> Done {
        sleep(pause).await;
        let _permit = permits.acquire().await;
        Done::Measured(id, blocking(move || self.dir.exists().then(|| measure(&self.dir))).await)
    }

    /// Frees what an overfull volume has only reserved, and measures it again. It must have no
    /// writer. One that comes meanwhile waits for its turn.
    pub fn free_unwritten(self, id: VolumeId) -> impl Future<Output = Done> {
        let turn = self.is_deleted.clone().try_lock_owned();
        blocking(move || {
            if turn.is_ok() {
                self.dir.free_unwritten();
            }
            drop(turn);
            Done::Measured(id, self.dir.exists().then(|| measure(&self.dir)))
        })
    }

    /// A failure is only logged. The master sends the record again with each launch.
    pub async fn store_record(self, volume: Volume) -> Done {
        let _turn = self.is_deleted.lock().await;
        blocking(move || {
            if self.dir.exists()
                && let Err(error) = self.dir.store_record(&volume)
            {
                warn!("cannot store the record of volume {}: {error}", volume.id);
            }
        })
        .await;
        Done::Stored
    }

    pub async fn delete(self, id: VolumeId) -> Done {
        *self.is_deleted.lock().await = true;
        loop {
            let dir = self.dir.clone();
            match blocking(move || dir.delete()).await {
                Ok(()) => break,
                Err(error) => warn!("cannot delete volume {id}, and will try again: {error}"),
            }
            sleep(RETRY_DELETE_AFTER).await;
        }
        info!("deleted volume {id}");
        Done::Deleted(id)
    }
}

/// What to do to one volume before a task starts.
pub(super) struct Prepare {
    /// Dead once the task has ended. Another task may then be writing the volume.
    pub task: Weak<()>,
    /// The files of the task's image, and the volume's path in it.
    pub seed: Option<(PathBuf, String)>,
    pub volume: Volume,
    pub files: Files,
    /// The task's user, if the task may write.
    pub writer: Option<Ids>,
    pub measures: bool,
}

impl Prepare {
    fn run(&self, is_deleted: bool) -> Result<Option<Measurement>, Rejection> {
        let Self { task, seed, volume, files: Files { dir, .. }, writer, measures } = self;
        if task.strong_count() == 0 {
            return Ok(None);
        }
        let name = &volume.name;
        let stored = if is_deleted || volume.is_removed {
            let why = format!("volume {name} has been removed");
            return Err(Rejection::new(Outcome::Failed, Reason::LaunchFailed, why));
        } else if dir.exists() {
            dir.store_record(volume)
        } else if volume.is_made {
            let why = format!(
                "volume {name} is missing from its agent; put {} back, or remove the volume and \
                 create it again",
                dir.data().display()
            );
            return Err(Rejection::new(Outcome::Failed, Reason::LaunchFailed, why));
        } else {
            dir.make(volume)
        };
        let hand_over = |ids| {
            seed.as_ref().map_or(Ok(()), |(tree, path)| dir.seed(tree, path, ids, volume.size))?;
            dir.hand_over(ids)
        };
        stored.and_then(|()| writer.map_or(Ok(()), hand_over)).map_err(|error| {
            let why = format!("cannot prepare volume {name}: {error}");
            match error.kind() {
                ErrorKind::FileTooLarge => Rejection::new(Outcome::Failed, Reason::DiskLimit, why),
                _ => Rejection::agent_fault(why),
            }
        })?;
        // With a writer's ids, no other task is writing.
        if *measures && writer.is_some() {
            dir.free_unwritten();
        }
        Ok(measures.then(|| measure(dir)))
    }
}

pub(super) async fn prepare(task: TaskId, steps: Vec<Prepare>) -> Done {
    let mut ready = Vec::new();
    for step in steps {
        let id = step.volume.id.clone();
        let is_deleted = step.files.is_deleted.clone().lock_owned().await;
        match blocking(move || step.run(*is_deleted)).await {
            Ok(measurement) => ready.push((id, measurement)),
            Err(rejection) => return Done::Prepared(task, Err(rejection)),
        }
    }
    Done::Prepared(task, Ok(ready))
}
