//! The supervisor: a small separate process that is the parent of all of one agent's tasks.
//!
//! It lets tasks survive a restart of the agent. It starts them, copies their output, reaps them,
//! and keeps each end until the agent has stored it. It runs for as long as it has an agent or a
//! task. It is a single epoll loop (`server`) over a table (`tasks`), and knows nothing of the
//! master. `client` is the agent's side, and `proto/allot/agent/supervisor.proto` is the protocol.

pub(crate) mod client;
mod connection;
mod escaped;
mod execs;
mod exit_log;
pub(crate) mod framing;
mod input;
mod leftovers;
mod output;
mod server;
pub(crate) mod shutdown;
mod spool;
mod start;
mod task;
mod tasks;
mod upgrade;
mod writer;

use std::ffi::{CStr, OsString};
use std::fs::File;
use std::io;

use nix::sys::prctl;
use nix::sys::stat::{Mode, umask};

pub(crate) use self::start::PendingExec;
use crate::formats::Handover;
use crate::host::process;
use crate::runtime::containment::init;
use crate::sandbox::data_dir::DataDir;

/// The process's name, and the `argv[0]` that makes this program run as the supervisor.
const NAME: &CStr = c"allot-supervisor";

/// Runs the supervisor and exits, if this process was started as one. Otherwise does nothing.
///
/// The agent starts its supervisor by executing its own program again, so every program that
/// starts an [`Agent`](crate::Agent) calls this on the first line of `main`.
pub fn supervisor_main_if_requested() {
    let mut args = std::env::args_os();
    let name = args.next();
    if name.as_ref().is_some_and(|name| name == crate::runtime::fetcher::NAME) {
        crate::runtime::fetcher::main();
    }
    if name.as_ref().is_some_and(|name| name == crate::runtime::output_writer::NAME) {
        crate::runtime::output_writer::main(args);
    }
    if name.as_ref().is_some_and(|name| name.as_encoded_bytes() == init::NAME.to_bytes()) {
        init::main();
    }
    if name.is_none_or(|name| name.as_encoded_bytes() != NAME.to_bytes()) {
        return;
    }
    let dir = args.next().ok_or_else(|| io::Error::other("only an agent starts a supervisor"));
    match dir.and_then(|dir| run(DataDir::at(dir.into()), args.next())) {
        Ok(()) => std::process::exit(0),
        Err(error) => {
            log(format_args!("stopping: {error}"));
            std::process::exit(1)
        }
    }
}

fn run(dir: DataDir, handover: Option<OsString>) -> io::Result<()> {
    prctl::set_name(NAME)?;
    if let Some(number) = handover {
        return server::Server::resume(dir, Handover::receive(&number)?)?.run();
    }
    process::close_inherited();
    // A new session, so that the signals that a terminal sends to the agent do not arrive here.
    nix::unistd::setsid()?;
    // Orphaned descendants are reparented to this process, which reaps them.
    prctl::set_child_subreaper(true)?;
    umask(Mode::from_bits_truncate(0o022));
    // Wait for the previous supervisor, which may still be writing its exit log or removing
    // cgroups.
    let lock = File::create(dir.supervisor().join("lock"))?;
    lock.lock()?;
    server::Server::new(dir, lock)?.run()
}

/// Writes a line to the supervisor's log. Errors, such as a full disk, are ignored.
fn log(message: impl std::fmt::Display) {
    use io::Write;
    let seconds = crate::host::clock::now().as_micros() / 1_000_000;
    let _ = writeln!(io::stderr(), "{seconds} {message}");
}
