//! `allot secret`.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use allot_json::Secret;
use allot_model::{Invalid, limits};
use allot_sdk::{Operator, SecretName, SecretOwner};
use anyhow::{Context, bail, ensure};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::termios::{LocalFlags, SetArg, tcgetattr, tcsetattr};

use super::output::{self, Format, Listing};
use super::table::Column;
use super::table::Keep::{Always, High, Low};
use crate::signals::StopSignals;

/// A terminal silently cuts a line to this many bytes, with its line break.
const TERMINAL_LINE_BYTES: usize = 4096;
/// The lines of a paste arrive within this many milliseconds of each other.
const PASTE_MILLIS: u8 = 50;

const SET_HELP: &str = "\
Examples:
  allot secret set db-password                 asks for it
  openssl rand -hex 16 | allot secret set db-password
  allot secret set tls-key server.key
  allot run --secret db-password=PGPASSWORD --secret tls-key -- ./serve.sh

A task's file gets the exact bytes. A variable gets them without the line breaks at their end.";

#[derive(clap::Subcommand)]
pub enum Operation {
    /// Add a secret or replace its value, which nobody can read back
    #[command(after_help = SET_HELP)]
    Set {
        #[command(flatten)]
        secret: Named,
        /// The file that holds the value [default: stdin]
        file: Option<PathBuf>,
    },
    /// List your secrets, or everyone's for an admin, without their values
    #[command(after_help = "Examples:\n  allot secret list --json")]
    List(Listing),
    /// Remove a secret; tasks that are running keep its value
    #[command(after_help = "Examples:\n  allot secret remove db-password")]
    Remove(Named),
}

#[derive(clap::Args)]
pub struct Named {
    /// The secret's name
    name: SecretName,
    /// For an admin: the principal that it belongs to [default: your own]
    #[arg(long, value_name = "PRINCIPAL", value_parser = owner)]
    owner: Option<SecretOwner>,
    #[command(flatten)]
    format: Format,
}

fn owner(text: &str) -> Result<SecretOwner, Invalid> {
    if text == "-" { Ok(SecretOwner::Nobody) } else { text.parse().map(SecretOwner::Principal) }
}

const COLUMNS: &[Column<Secret>] = &[
    ("NAME", Always, |it| it.name.clone()),
    ("OWNER", High, |it| it.owner.clone().unwrap_or_default()),
    ("STATE", Always, |it| it.state.into()),
    ("KEY", Low, |it| it.key_id.clone()),
    ("SET", High, |it| it.set_at.to_the_second()),
];

pub async fn operate(operator: &Operator, operation: Operation) -> anyhow::Result<()> {
    let (verb, view, format) = match operation {
        Operation::List(listing) => {
            let secrets: Vec<Secret> =
                operator.secrets().await?.into_iter().map(Into::into).collect();
            return output::listing(listing, &secrets, COLUMNS);
        }
        Operation::Set { secret: Named { name, owner, format }, file } => {
            let value = read_value(&name, file.as_deref()).await?;
            ("set", operator.set_secret(&owner.unwrap_or_default(), &name, value).await?, format)
        }
        Operation::Remove(Named { name, owner, format }) => {
            ("removed", operator.remove_secret(&owner.unwrap_or_default(), &name).await?, format)
        }
    };
    let secret = Secret::from(view);
    if format.json {
        return output::json(&secret);
    }
    let of_owner = secret.owner.map(|owner| format!(" of {owner}")).unwrap_or_default();
    output::escaped_lines([format!("{verb} secret {}{of_owner}", secret.name)])
}

async fn read_value(name: &SecretName, file: Option<&Path>) -> anyhow::Result<Vec<u8>> {
    match file.filter(|path| *path != "-") {
        // The error does not quote the argument, which may be the value itself.
        Some(path) => File::open(path).and_then(read_bounded).context(
            "cannot read the file; give the value in a file or on stdin, and never as an argument",
        ),
        None if io::stdin().is_terminal() => ask(name).await,
        None => read_bounded(io::stdin()).context("cannot read stdin"),
    }
}

/// Reads one byte more than a secret may have, so that a value that is too large is refused.
fn read_bounded(source: impl Read) -> io::Result<Vec<u8>> {
    let mut value = Vec::new();
    source.take(limits::SECRET_BYTES as u64 + 1).read_to_end(&mut value)?;
    Ok(value)
}

/// Reads one line from the terminal without showing it.
async fn ask(name: &SecretName) -> anyhow::Result<Vec<u8>> {
    let mut signals = StopSignals::catch()?;
    let usual = tcgetattr(io::stdin()).context("cannot read the terminal's settings")?;
    let mut silent = usual.clone();
    silent.local_flags.remove(LocalFlags::ECHO);
    silent.local_flags.insert(LocalFlags::ICANON | LocalFlags::ECHONL);
    tcsetattr(io::stdin(), SetArg::TCSANOW, &silent).context("cannot turn off the echo")?;
    let _ = output::bytes(io::stderr(), format!("Value of {name} (not shown): ").as_bytes());
    let line = tokio::select! {
        line = tokio::task::spawn_blocking(read_line) => line.map_err(anyhow::Error::new).flatten(),
        signal = signals.next() => Err(anyhow::anyhow!("{signal}: the secret is not set")),
    };
    // This also discards unread input, which the shell would otherwise run.
    tcsetattr(io::stdin(), SetArg::TCSAFLUSH, &usual).context("cannot turn on the echo")?;
    line
}

fn read_line() -> anyhow::Result<Vec<u8>> {
    let stdin = io::stdin();
    let mut line = vec![0; TERMINAL_LINE_BYTES];
    let length = nix::unistd::read(&stdin, &mut line).context("cannot read the terminal")?;
    ensure!(length < line.len(), "the value is too long for a terminal; give it in a file");
    line.truncate(length);
    line.pop_if(|byte| *byte == b'\n');
    if poll(&mut [PollFd::new(stdin.as_fd(), PollFlags::POLLIN)], PASTE_MILLIS)? != 0 {
        bail!("the value has several lines; give it in a file or through a pipe");
    }
    Ok(line)
}
