//! Starts and stops a program's tokio runtime.

use anyhow::Context;

/// Runs `program` without waiting for leftover threads. One that is stuck on a disk or in a DNS
/// lookup must not keep the process from exiting.
pub fn block_on<T>(program: impl Future<Output = T>) -> anyhow::Result<T> {
    block_on_threads(None, program)
}

/// As [`block_on`], with this many worker threads in place of one for each core.
pub fn block_on_threads<T>(
    threads: Option<usize>,
    program: impl Future<Output = T>,
) -> anyhow::Result<T> {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    if let Some(threads) = threads {
        builder.worker_threads(threads);
    }
    let runtime = builder.enable_all().build().context("cannot start the runtime")?;
    let outcome = runtime.block_on(program);
    runtime.shutdown_background();
    Ok(outcome)
}
