//! The tokio runtime of a program, from its start to its end.

use anyhow::Context;

/// Runs `program`, and does not wait for what it leaves behind: a thread that is stuck on a disk
/// or in a name lookup must not keep the process from exiting.
pub fn block_on<T>(program: impl Future<Output = T>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Runtime::new().context("cannot start the runtime")?;
    let outcome = runtime.block_on(program);
    runtime.shutdown_background();
    Ok(outcome)
}
