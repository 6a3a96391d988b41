//! Containment: keeps each principal's tasks from the processes, files and devices of the others.
//!
//! The tasks of one principal and Unix user share a *cell*: PID and IPC namespaces, an idle init,
//! and a template of mounts. Each task has a mount namespace of its own, copied from the template
//! with only bind mounts added, since a file system for each task gets slower with every live one.
//! Tasks remain children of the supervisor.

mod cell;
mod cells;
mod command;
mod dev;
pub(crate) mod init;
mod mount;
mod mount_plan;
mod probe;
mod task_mounts;
mod template;

use std::fmt::Display;
use std::io;

pub(crate) use cells::Cells;
pub(crate) use command::TaskProcess;
pub(crate) use dev::set_devices_of;
pub(crate) use probe::probe;

/// Adds to an error what could not be done.
trait Context<T> {
    fn cannot(self, action: impl Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn cannot(self, action: impl Display) -> io::Result<T> {
        self.map_err(Into::into)
            .map_err(|error| io::Error::new(error.kind(), format!("cannot {action}: {error}")))
    }
}
