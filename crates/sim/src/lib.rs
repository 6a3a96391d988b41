//! Drives the master's own core on virtual time, with model agents and frameworks around it.
//!
//! A [`Source`] is a scenario as it was written. With its variants or a sweep it gives one or more
//! [`Scenario`]s, and [`simulate`] turns each into a [`report::Run`].

pub mod report;
pub mod scenario;
pub mod trace;
mod world;

pub use scenario::{Scenario, ScenarioError, Source};
pub use world::simulate;
