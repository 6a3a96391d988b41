//! The core's behaviour: scenario files, and properties under random inputs.

mod any_order;
mod bots;
mod clock;
mod fairness;
mod large;
mod layers;
mod limits;
mod master;
mod reference;
mod remedies;
mod revocation;
mod scenario;
mod script;
mod show;
mod splitting;
mod volumes;
mod watch;
mod world;
