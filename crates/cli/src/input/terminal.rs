//! Connects this process's terminal to a remote one: raw mode, keys, and the window's size.

use std::convert::Infallible;
use std::io;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use allot_model::WindowSize;
use allot_sdk::{Control, Input};
use anyhow::Context;
use nix::sys::signal::Signal;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};

use super::{CANNOT_READ, Kind, Source};

const CTRL_D: u8 = 4;
/// A shell discards a Ctrl-D that arrives before its prompt, so the end of the input is repeated.
const END_INTERVAL: Duration = Duration::from_millis(250);
/// If keys do not get through for this long, Ctrl-C would not either, so it acts here again.
const STALL: Duration = Duration::from_secs(5);
const STALLED: &str = "the task is not taking input; until it does, Ctrl-C acts on this command";

static IS_RAW: AtomicBool = AtomicBool::new(false);

/// The end of a line of this program's own messages. In raw mode a newline does not return.
pub fn line_end() -> &'static str {
    if IS_RAW.load(Ordering::Relaxed) { "\r\n" } else { "\n" }
}

pub fn size() -> WindowSize {
    let sizes = [tcgetwinsize(io::stdin()), tcgetwinsize(io::stdout()), tcgetwinsize(io::stderr())];
    let size = sizes.into_iter().flatten().find(|it| it.ws_row > 0 && it.ws_col > 0);
    size.map(|it| WindowSize { rows: it.ws_row, columns: it.ws_col }).unwrap_or_default()
}

/// The value of `TERM` for the remote terminal.
pub fn term() -> String {
    std::env::var("TERM").ok().filter(|it| !it.is_empty()).unwrap_or_else(|| "xterm".into())
}

/// Restores the terminal's modes when dropped.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> io::Result<Self> {
        let saved = Self(tcgetattr(io::stdin())?);
        saved.apply()?;
        IS_RAW.store(true, Ordering::Relaxed);
        Ok(saved)
    }

    fn apply(&self) -> io::Result<()> {
        let mut raw = self.0.clone();
        raw.make_raw();
        Ok(tcsetattr(io::stdin(), OptionalActions::Now, &raw)?)
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
        IS_RAW.store(false, Ordering::Relaxed);
    }
}

/// Passes on the window's size, and `source` if there is one. It runs until it is dropped, which
/// restores the terminal.
pub async fn pass_to_terminal(
    source: Option<&mut Source>,
    input: &mut Input,
    warn: impl Fn(&str),
) -> anyhow::Result<Infallible> {
    let sizes = pass_sizes(input.control());
    let keys = async {
        match source {
            Some(source) if source.kind == Kind::Terminal => pass_keys(source, input, warn).await?,
            Some(source) => pass_script(source, input).await?,
            None => {}
        }
        std::future::pending().await
    };
    tokio::select! {
        failed = sizes => failed,
        failed = keys => failed,
    }
}

async fn pass_sizes(control: Control) -> anyhow::Result<Infallible> {
    let mut changes = signal(SignalKind::window_change()).context("cannot catch SIGWINCH")?;
    loop {
        // The size may also have changed while the task was starting.
        match control.resize(size()).await {
            Err(error) if error.is_transient() => sleep(Duration::from_secs(1)).await,
            _ => drop(changes.recv().await),
        }
    }
}

async fn pass_keys(
    source: &mut Source,
    input: &mut Input,
    warn: impl Fn(&str),
) -> anyhow::Result<()> {
    let enter = || RawMode::enter().context("cannot put the terminal in raw mode");
    let mut continues = signal(SignalKind::from_raw(Signal::SIGCONT as i32))?;
    let mut raw = enter()?;
    let mut keys: Option<Vec<u8>> = None;
    loop {
        let is_open = {
            let mut write = pin!(async {
                match &keys {
                    // An earlier client may have typed into this terminal.
                    None => input.seek_to_end().await.map(|_| true),
                    Some(keys) => input.write(keys).await,
                }
            });
            match timeout(STALL, &mut write).await {
                Ok(is_open) => is_open?,
                Err(_) => {
                    drop(raw);
                    warn(STALLED);
                    let is_open = write.await?;
                    raw = enter()?;
                    is_open
                }
            }
        };
        if !is_open {
            return Ok(());
        }
        let next = loop {
            tokio::select! {
                next = source.next() => break next,
                // A shell resets the modes when it stops this process.
                _ = continues.recv() => drop(raw.apply()),
            }
        };
        // A terminal that has hung up is no end of input.
        let Ok(Some(next)) = next else { return Ok(()) };
        keys = Some(next);
    }
}

/// Types a file or a pipe's input into the terminal, and then Ctrl-D.
async fn pass_script(source: &mut Source, input: &mut Input) -> anyhow::Result<()> {
    loop {
        let data = source.next().await.context(CANNOT_READ)?;
        if !input.write(data.as_deref().unwrap_or(&[CTRL_D])).await? {
            return Ok(());
        }
        if data.is_none() {
            sleep(END_INTERVAL).await;
        }
    }
}
