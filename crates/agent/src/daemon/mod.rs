//! The agent's process: its configuration, its loop, and its links to the master and to executors.

pub(crate) mod agent;
mod committer;
pub(crate) mod config;
mod containment;
mod credential;
mod dir_location;
mod driver;
mod executors;
pub mod gateway;
mod health;
mod housekeeping;
mod isolation;
mod launch;
mod link;
mod state;
mod usage_reads;
