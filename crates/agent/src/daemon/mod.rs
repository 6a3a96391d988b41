//! The agent's process: its configuration, its loop, and its links to the master and to executors.

pub(crate) mod agent;
pub(crate) mod config;
mod containment;
mod credential;
mod driver;
mod executors;
pub mod gateway;
mod health;
mod housekeeping;
mod isolation;
mod link;
mod meter;
