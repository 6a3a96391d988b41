//! The one path by which a process becomes part of a task: cgroup, namespaces, user and attributes.
//!
//! A task's command, its fetcher, its output writer, its health checks and `allot exec` all start
//! through [`spawn`].

#![allow(unsafe_code)]

mod attributes;
mod binds;
mod exec_mark;
mod failure;
mod fork;
mod helper;
mod init;
mod mount_attributes;
mod namespaces;
mod program;
mod seccomp;
mod spawn;
mod user_namespace;

pub(crate) use binds::Binds;
pub(crate) use exec_mark::ExecMark;
pub(crate) use failure::{Failure, Step};
pub(crate) use fork::test_join;
pub(crate) use helper::in_helper;
pub(crate) use init::start_init;
pub(crate) use mount_attributes::{Change, change_mount};
pub(crate) use namespaces::{LiveMounts, Mounts, Namespaces, OwnMounts, user_namespace};
pub(crate) use program::{Fetcher, Program};
pub(crate) use spawn::{FETCH_REQUEST_FD, Inherited, become_command, spawn};
pub(crate) use user_namespace::{make_user_namespace, own_id_maps};
