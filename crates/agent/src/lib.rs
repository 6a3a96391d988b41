//! The Allot agent: reports a machine's resources to the master, and runs tasks on it.
//!
//! Each module uses only those below it:
//!
//! | Module | Job |
//! |---|---|
//! | `daemon` | Configuration, the loop, and the link to the master |
//! | `tasks` | The table of tasks, which decides and does no I/O, and its stored form |
//! | `runtime` | The supervisor, a separate process that is the parent of every task |
//! | `sandbox` | Tasks' files and output |
//! | `host` | The machine |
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

mod daemon;
mod error;
#[doc(hidden)]
pub mod formats;
mod host;
mod runtime;
mod sandbox;
#[doc(hidden)]
pub mod tasks;

pub use daemon::agent::Agent;
pub use daemon::config::{Config, ContainmentMode, IsolationMode};
pub use daemon::gateway;
pub use error::Error;
pub use host::overrides::ResourceOverrides;
pub use runtime::supervisor::supervisor_main_if_requested;
pub use sandbox::sandboxes::TEMP_DIR;
pub use sandbox::tree::remove_tree;
