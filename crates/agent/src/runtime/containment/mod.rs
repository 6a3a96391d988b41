//! Containment: hides each principal's processes, files and devices from other principals' tasks.
//!
//! The tasks of one principal and Unix user share a *cell*, which is like a Kubernetes pod: PID and
//! IPC namespaces, an idle init process, and a template of mounts. Each task has its own mount
//! namespace, copied from the template. Only bind mounts are added to it, because creating a file
//! system for each task gets slower as more exist. Tasks remain children of the supervisor.
//!
//! A task in an image also has an overlay as its root directory, and a user namespace.

mod cell;
mod cells;
mod command;
mod dev;
pub(crate) mod init;
mod mount;
mod mount_plan;
mod probe;
mod root;
mod task_mounts;
mod template;
mod visible;

use std::fmt::Display;
use std::io;

pub(crate) use cells::Cells;
pub(crate) use command::TaskProcess;
pub(crate) use dev::set_devices_of;
pub(crate) use probe::{probe, probe_images};
pub(crate) use visible::open_as_task;

/// Prefixes an error with the action that failed.
trait Context<T> {
    fn cannot(self, action: impl Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn cannot(self, action: impl Display) -> io::Result<T> {
        self.map_err(Into::into)
            .map_err(|error| io::Error::new(error.kind(), format!("cannot {action}: {error}")))
    }
}
