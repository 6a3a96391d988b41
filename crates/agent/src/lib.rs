//! The Allot agent: reports a machine's resources to the master, and runs tasks on it.
//!
//! The `ledger` decides, and does no I/O. The `driver` feeds it from the `link` to the master, the
//! store and the `supervisor`, a separate process that is the parent of every task.
//!
//! ```no_run
//! # async fn serve() -> Result<(), allot_agent::Error> {
//! // The first line of `main`, before any thread starts.
//! allot_agent::supervisor_main_if_requested();
//!
//! let mut agent = allot_agent::Agent::start(allot_agent::Config::new("/var/lib/allot")).await?;
//! Err(agent.failed().await)
//! # }
//! ```

#![warn(missing_docs)]

mod agent;
mod browse;
mod cgroups;
mod clock;
mod condition;
mod config;
mod data_dir;
mod detect;
mod devices;
mod driver;
mod ending;
mod environment;
mod error;
mod executors;
mod fetch;
pub mod gateway;
mod health;
mod housekeeping;
mod isolation;
mod launcher;
mod ledger;
mod link;
mod overrides;
mod place;
mod process;
mod procfs;
mod reads;
mod sandboxes;
mod segments;
mod space;
mod state;
mod supervisor;
mod tree;
mod usage;
mod users;

pub use agent::Agent;
pub use config::{Config, IsolationMode};
pub use error::Error;
pub use overrides::ResourceOverrides;
pub use sandboxes::TEMP_DIR;
pub use supervisor::supervisor_main_if_requested;
pub use tree::remove_tree;
