//! A thread for the changes to sandboxes that the agent's main loop must not wait for.

use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use allot_model::TaskId;
use nix::fcntl::AT_FDCWD;
use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;
use tracing::warn;

use crate::Error;
use crate::sandbox::content::inputs;
use crate::sandbox::data_dir::DataDir;
use crate::sandbox::{sandboxes, tenants};

pub(crate) enum Job {
    /// Stores what a restarted agent needs to know: that the task ended now, and its tenant.
    Stamp(TaskId, Option<Arc<str>>),
    Remove(TaskId),
}

/// Dropping it waits for the jobs that it has been sent.
pub(crate) struct Worker(Option<(mpsc::Sender<Job>, JoinHandle<()>)>);

impl Worker {
    pub fn start(dir: DataDir) -> Result<Self, Error> {
        let (sender, jobs) = mpsc::channel();
        let path = dir.sandboxes();
        let failed = Error::io("start the thread that cleans", &path);
        let work = move || {
            inputs::resume_removals(&dir);
            jobs.into_iter().for_each(|job| run(&dir, job));
        };
        let thread = std::thread::Builder::new().name("sandboxes".into()).spawn(work);
        Ok(Self(Some((sender, thread.map_err(failed)?))))
    }

    pub fn send(&self, job: Job) {
        if let Some((sender, _)) = &self.0 {
            let _ = sender.send(job);
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}

fn run(dir: &DataDir, job: Job) {
    match job {
        Job::Stamp(task, tenant) => {
            let path = dir.sandbox(task.as_str());
            let now = &TimeSpec::UTIME_NOW;
            // This fails for a task that never started, and so has no sandbox.
            if utimensat(AT_FDCWD, &path, now, now, UtimensatFlags::NoFollowSymlink).is_ok()
                && let Some(tenant) = tenant
                && let Err(error) = tenants::write(dir, task.as_str(), &tenant)
            {
                warn!("cannot store the tenant of task {task}: {error}");
            }
        }
        Job::Remove(task) => {
            if let Err(error) = sandboxes::remove(dir, task.as_str()) {
                warn!("cannot remove the files of task {task}: {error}");
            }
        }
    }
}
