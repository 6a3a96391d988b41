//! The Allot agent: reports a machine's resources to the master, and runs tasks on it.
//!
//! An agent is two processes. The agent proper talks to the master and makes every decision. Its
//! *supervisor* is the parent of all tasks, so that they keep running when the agent stops.
//!
//! Each module uses only those below it:
//!
//! | Module | Job |
//! |---|---|
//! | `daemon` | Configuration, the store, the main loop (the *driver*), and connections to the master and executors |
//! | `tasks` | The task table: a pure state machine that decides what happens to each task |
//! | `runtime` | The supervisor, cgroups, containment, and starting a process |
//! | `image` | Pulling, unpacking and caching container images |
//! | `sandbox` | Tasks' files, their cache, and output |
//! | `host` | The machine's resources, users and processes |
//! | `formats` | The stored records and the supervisor's protocol, from `proto/allot/agent` |
//!
//! # When the agent restarts
//!
//! 1. While no agent runs, the supervisor keeps running the tasks and writing their output. It
//!    records each end in its exit log (`runtime/supervisor/exit_log.rs`), and exits when no task
//!    is left.
//! 2. The new agent reads its id and one record for each task from its store (`daemon/state.rs`),
//!    and rebuilds the task table from them (`TaskTable::recover` in `tasks/mod.rs`).
//! 3. It connects to the supervisor, or starts one (`runtime/supervisor/client.rs`). A supervisor
//!    from another release executes the agent's program (`runtime/supervisor/upgrade.rs`).
//! 4. The supervisor reports every start and end that it knows, and then lists its live tasks. The
//!    table turns the ones that are news into status updates (`tasks/notices.rs`).
//! 5. The table compares that list with its records (`reconcile` in `tasks/notices.rs`). A task with
//!    no record is killed. A recorded task that is missing from the list is never launched again.
//!    The supervisor is asked to recover it (`runtime/supervisor/tasks/adoption.rs`):
//!    - If its command still runs in its cgroup, the supervisor adopts it.
//!    - If it has no sandbox, no start was recorded, and the machine has not rebooted, then it never
//!      started, and is *dropped*.
//!    - Otherwise its exit status is unknown, and it is *lost* (`tasks/final_status.rs`).
//! 6. Health checks resume. Each executor subscribes again and lists its tasks. If it was sent a task
//!    that it does not list, the agent reports that task as ended (`tasks/executors.rs`).
//! 7. The agent registers with the master under its old id (`daemon/link.rs`). It lists its tasks,
//!    and sends every update that the master has not acknowledged (`tasks/registration.rs`). The
//!    master sends again any launch that the agent died too early to store.
//!
//! # Running an agent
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
mod image;
mod runtime;
mod sandbox;
#[doc(hidden)]
pub mod tasks;

pub use daemon::agent::Agent;
pub use daemon::config::{Config, ConfigFile, ContainmentMode, IsolationMode};
pub use daemon::gateway;
pub use error::Error;
pub use host::overrides::ResourceOverrides;
pub use host::users::look_up::check_task_users;
pub use image::{ImageSettings, Mirrors};
pub use runtime::supervisor::supervisor_main_if_requested;
pub use sandbox::sandboxes::TEMP_DIR;
pub use sandbox::tree::remove_tree;
