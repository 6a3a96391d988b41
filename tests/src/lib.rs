//! The harness for end-to-end tests and benchmarks: real daemons, on loopback, in a temporary
//! directory.
//!
//! ```no_run
//! use allot_tests::Cluster;
//!
//! let cluster = Cluster::start();
//! let run = cluster.spawn(["run", "--", "sleep", "600"]);
//! cluster.wait_until("the task runs", || cluster.tasks_in("running").len() == 1);
//! run.signal(allot_tests::Signal::SIGINT);
//! run.wait().failure();
//! ```
//!
//! Everything here panics on failure, and a failing test prints the daemons' logs.

mod binaries;
mod cluster;
pub mod emulated;
mod group;
pub mod images;
pub mod mesos;
mod network;
mod port;
mod process;
mod secured;
mod site;
mod usage;
mod wait;

pub use binaries::binary;
pub use cluster::{Agent, Cluster, DEFAULT_RESOURCES, Daemon};
pub use group::{Client, Group, Member};
pub use network::Network;
pub use nix::sys::signal::Signal;
pub use port::ReservedPort;
pub use process::{Finished, Process};
pub use secured::Secured;
pub use site::{Site, is_alive, is_root};
pub use usage::{Memory, cpu_seconds};
pub use wait::{DEADLINE, wait_for, wait_until, within_deadline};
