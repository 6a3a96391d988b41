//! Starts a process as part of a task.

#![allow(unsafe_code)]

mod as_task;
mod attributes;
mod spawn;

pub(crate) use as_task::join_task;
pub(crate) use spawn::{Failure, Inherited, Program, Step, become_command, spawn, try_entering};
