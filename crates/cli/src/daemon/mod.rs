//! What the two daemons share: reading their flags, logging, and how they end.

pub mod agent;
mod data_dir;
pub(crate) mod file;
mod layers;
pub mod master;
pub(crate) mod values;

pub(crate) use values::Span;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use sd_notify::NotifyState;

use crate::failure;
use crate::logging::{self, LogFormat, LogLevel};

const LAYERS_HELP: &str = "\
Every flag is also a variable and a key in the --config file: --data-dir is ALLOT_DATA_DIR and \
data-dir = \"...\". A flag wins over a variable, and a variable over the file.";

#[derive(Debug, clap::Args)]
struct CommonFlags {
    /// A TOML file whose keys are these flags
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where the daemon keeps its state; made if it is missing [required]
    #[arg(long, value_name = "DIR", value_parser = values::directory)]
    data_dir: Option<PathBuf>,
    /// How much to log to stderr
    #[arg(long, value_name = "LEVEL", default_value = "info", ignore_case = true)]
    log_level: LogLevel,
    /// Whether a line of the log is text, or one JSON object
    #[arg(long, value_name = "FORMAT", default_value = "text", ignore_case = true)]
    log_format: LogFormat,
    /// Check the flags, variables and file, and exit without starting
    #[arg(long)]
    check: bool,
}

impl CommonFlags {
    fn data_dir(&self) -> anyhow::Result<PathBuf> {
        let remedy =
            "give --data-dir DIR, set ALLOT_DATA_DIR, or put data-dir in the --config file";
        self.data_dir.clone().with_context(|| format!("no data directory; {remedy}"))
    }
}

/// A daemon, as its flags describe it.
trait Daemon: clap::Parser {
    type Config;

    /// The number of runtime threads. `None` means one for each core.
    const THREADS: Option<usize> = None;

    fn common(&self) -> &CommonFlags;

    /// Refuses flags that contradict each other.
    fn config(&self) -> anyhow::Result<Self::Config>;

    /// Tells the daemon where its configuration file is, so that it can follow changes to it.
    fn watch_file(_: &mut Self::Config, _: PathBuf) {}

    /// Returns once the daemon has stopped.
    async fn serve(config: Self::Config) -> anyhow::Result<()>;
}

/// Notifies systemd, if `NOTIFY_SOCKET` is set.
fn notify(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot write to NOTIFY_SOCKET: {error}");
    }
}

/// Each connection takes a descriptor, and the usual soft limit is 1,024.
fn raise_open_files() -> nix::Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)
}

/// From this process's arguments and variables, and from the file as it is now.
fn read_flags<D: Daemon>() -> anyhow::Result<D> {
    layers::read(&Vec::from_iter(std::env::args_os()), |name| std::env::var_os(name))
}

fn main<D: Daemon>() -> ExitCode {
    let read = read_flags::<D>().and_then(|flags| Ok((flags.config()?, flags)));
    let (mut config, flags) = match read {
        Ok(read) => read,
        Err(error) => return failure::report(&error, failure::USAGE),
    };
    if flags.common().check {
        return ExitCode::SUCCESS;
    }
    let variable = std::env::var_os(layers::FILE_VARIABLE).filter(|it| !it.is_empty());
    if let Some(path) = flags.common().config.clone().or(variable.map(PathBuf::from)) {
        D::watch_file(&mut config, path);
    }
    let CommonFlags { log_level, log_format, .. } = *flags.common();
    logging::for_daemon(log_level, log_format);
    let Err(error) = crate::runtime::block_on_threads(D::THREADS, D::serve(config)).flatten()
    else {
        return ExitCode::SUCCESS;
    };
    // These errors exit with the usage code, since a restart would not fix them.
    let is_gone = matches!(error.downcast_ref(), Some(allot_agent::Error::Gone(_)));
    let is_misconfigured =
        matches!(error.downcast_ref(), Some(allot_master::Error::Credentials { .. }));
    let code = if is_gone || is_misconfigured { failure::USAGE } else { 1 };
    match log_format {
        LogFormat::Text => failure::report(&error, code),
        LogFormat::Json => {
            logging::end_with(|| tracing::error!("{}", failure::one_line(&error)));
            ExitCode::from(code)
        }
    }
}
