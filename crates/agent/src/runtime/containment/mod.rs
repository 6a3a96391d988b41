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

pub(crate) use cells::{Cells, Contained};
pub(crate) use command::TaskProcess;
pub(crate) use dev::set_devices_of;
pub(crate) use probe::probe;

/// How one task is contained.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Containment {
    #[prost(message, required, tag = "1")]
    pub cell: CellSpec,
    /// Whether it has a `/dev` of its own, to which nodes can be added.
    #[prost(bool, tag = "2")]
    pub has_own_dev: bool,
    #[prost(string, repeated, tag = "3")]
    pub device_nodes: Vec<String>,
}

/// Tasks share a cell if they agree in this and in their user.
#[derive(Clone, PartialEq, Eq, Hash, prost::Message)]
pub(crate) struct CellSpec {
    /// The principal, or the framework on a cluster that has no principals.
    #[prost(string, tag = "1")]
    pub owner: String,
    /// Whether each task has a `/tmp`, a `/var/tmp` and a `/dev/shm` of its own.
    #[prost(bool, tag = "2")]
    pub has_private_temp: bool,
    /// Files and directories that tasks do not see.
    #[prost(string, repeated, tag = "3")]
    pub hidden: Vec<String>,
    /// What every task has of `/dev`, beyond the standard devices.
    #[prost(string, repeated, tag = "4")]
    pub shared_devices: Vec<String>,
}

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
