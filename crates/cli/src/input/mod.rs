//! Passes this process's stdin on to a task or an exec, for `allot run` and `allot exec`.

mod source;
pub mod terminal;

use std::time::Duration;

use allot_sdk::Input;
use anyhow::Context;
use tokio::time::timeout;

pub use self::source::{Kind, REPLAY_BYTES, Source, data_arrives};

/// An agent gives up on a writer that has been silent for ten times as long.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(60);
const CANNOT_READ: &str = "cannot read stdin";

/// Returns when the input has ended, or the command takes no more. After an error the command's
/// stdin stays open, so that it cannot take a part of its input for the whole.
pub async fn pass_to_pipe(source: &mut Source, input: &mut Input) -> anyhow::Result<()> {
    loop {
        let data = match timeout(KEEPALIVE_INTERVAL, source.next()).await {
            Ok(data) => data.context(CANNOT_READ)?,
            Err(_) => Some(Vec::new()),
        };
        let Some(data) = data else { return Ok(input.close().await?) };
        if !input.write(&data).await? {
            return Ok(());
        }
    }
}
