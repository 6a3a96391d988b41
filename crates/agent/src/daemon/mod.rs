//! The agent's process: its configuration, its store, its loop, and its connections.

pub(crate) mod agent;
mod calls;
mod committer;
pub(crate) mod config;
mod containment;
mod credential;
mod dir_location;
mod driver;
mod entry;
mod executors;
pub mod gateway;
mod health;
mod housekeeping;
mod images;
mod interactive;
mod isolation;
mod launch;
mod link;
mod state;
mod task_users;
mod usage_reads;
mod volumes;
