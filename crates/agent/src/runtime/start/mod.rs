//! The one path by which a process becomes part of a task: cgroup, namespaces, user and attributes.
//!
//! A task's command, its fetcher, its health checks and `allot exec` all start through [`spawn`].

#![allow(unsafe_code)]

mod attributes;
mod exec_mark;
mod fork;
mod helper;
mod init;
mod namespaces;
mod program;
mod seccomp;
mod spawn;

pub(crate) use exec_mark::ExecMark;
pub(crate) use fork::test_join;
pub(crate) use helper::in_helper;
pub(crate) use init::start_init;
pub(crate) use namespaces::{LiveMounts, Mounts, Namespaces, OwnMounts, user_namespace};
pub(crate) use program::Program;
pub(crate) use spawn::{FETCH_REQUEST_FD, Failure, Inherited, Step, become_command, spawn};
