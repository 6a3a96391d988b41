//! Where log lines go, and how they look.

use std::fmt;
use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

/// The values of `--log-level`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum LogLevel {
    Error,
    #[value(alias = "warning")]
    Warn,
    Info,
    Debug,
    Trace,
}

/// The values of `--log-format`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// Read and written only under the lock on stderr.
static ENDED: AtomicBool = AtomicBool::new(false);

/// Runs `last`, and then silences the log. Library threads keep running during exit, and their
/// lines would bury the error that caused it.
pub fn end_with(last: impl FnOnce()) {
    let _stderr = io::stderr().lock();
    last();
    ENDED.store(true, Ordering::Relaxed);
}

/// Stderr, until the log has ended.
struct Log;

impl Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut stderr = io::stderr().lock();
        if !ENDED.load(Ordering::Relaxed) {
            stderr.write_all(line)?;
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Libraries log only warnings and errors, because h2 and sled would drown Allot's debug lines.
fn targets(level: LogLevel) -> Targets {
    let level = match level {
        LogLevel::Error => LevelFilter::ERROR,
        LogLevel::Warn => LevelFilter::WARN,
        LogLevel::Info => LevelFilter::INFO,
        LogLevel::Debug => LevelFilter::DEBUG,
        LogLevel::Trace => LevelFilter::TRACE,
    };
    // openraft repeats an error for each heartbeat to a member that is down. Allot says it once.
    let raft = if level >= LevelFilter::DEBUG { LevelFilter::WARN } else { LevelFilter::OFF };
    let targets = Targets::new().with_target("allot", level).with_target("openraft", raft);
    targets.with_default(level.min(LevelFilter::WARN))
}

/// Lines with a time and a level, on stderr.
pub fn for_daemon(level: LogLevel, format: LogFormat) {
    let colour_is_welcome = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let layer = tracing_subscriber::fmt::layer()
        .with_target(false)
        .with_writer(|| Log)
        // Reporting a closed stderr on stderr would panic.
        .log_internal_errors(false);
    let layer = match format {
        LogFormat::Text => layer.with_ansi(io::stderr().is_terminal() && colour_is_welcome).boxed(),
        LogFormat::Json => layer.json().flatten_event(true).with_span_list(false).boxed(),
    };
    tracing_subscriber::registry().with(layer).with(targets(level)).init();
}

/// Logs only warnings and errors, as plain `warning:` and `error:` lines.
pub fn for_command() {
    let layer = tracing_subscriber::fmt::layer()
        .with_ansi(false)
        .with_writer(|| Log)
        .log_internal_errors(false)
        .event_format(Plain);
    tracing_subscriber::registry().with(layer).with(targets(LogLevel::Warn)).init();
}

struct Plain;

impl<S, F> FormatEvent<S, F> for Plain
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    F: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, F>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let is_error = *event.metadata().level() == Level::ERROR;
        writer.write_str(if is_error { "error: " } else { "warning: " })?;
        context.format_fields(writer.by_ref(), event)?;
        writeln!(writer)
    }
}
