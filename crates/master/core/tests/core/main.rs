//! The core's behaviour: scenario files, and properties under random inputs.

mod any_order;
mod master;
mod scenario;
mod script;
mod world;
