//! Conversions for a task's files and health check, and for messages to and from its executor.

use std::time::Duration;

use allot_model::scheduler::ExecutorMessage;
use allot_model::{File, HealthCheck, Invalid, Probe, Source, limits};

use crate::fields::{millis, present};
use crate::v1;
use crate::v1::file::Source as WireSource;
use crate::v1::health_check::{CommandProbe, HttpProbe, Probe as WireProbe, TcpProbe};

impl From<File> for v1::File {
    fn from(file: File) -> Self {
        let source = match file.source {
            Source::Content(content) => WireSource::Content(content.to_vec()),
            Source::AgentPath(path) => WireSource::AgentPath(path),
            Source::Url(url) => WireSource::Url(url),
            Source::Stored(id) => WireSource::Stored(id.into()),
            Source::Post { url, json } => WireSource::Post(v1::Post { url, json }),
            other => unreachable!("{other:?} has no form on the wire"),
        };
        Self {
            path: file.path,
            source: Some(source),
            sha256: file.sha256.unwrap_or_default(),
            unpack: file.unpack,
            executable: file.executable,
        }
    }
}

impl TryFrom<v1::File> for File {
    type Error = Invalid;

    fn try_from(message: v1::File) -> Result<Self, Invalid> {
        let source = match present("a file's source", message.source)? {
            WireSource::Content(content) => Source::Content(content.into()),
            WireSource::AgentPath(path) => Source::AgentPath(path),
            WireSource::Url(url) => Source::Url(url),
            WireSource::Stored(id) => Source::Stored(id.try_into()?),
            WireSource::Post(v1::Post { url, json }) => Source::Post { url, json },
        };
        let mut file = Self::new(message.path, source);
        file.sha256 = Some(message.sha256).filter(|sum| !sum.is_empty());
        file.unpack = message.unpack;
        file.executable = message.executable;
        Ok(file)
    }
}

impl From<HealthCheck> for v1::HealthCheck {
    fn from(check: HealthCheck) -> Self {
        let probe = match check.probe {
            Probe::Command(argv) => WireProbe::Command(CommandProbe { argv }),
            Probe::Http { port_index, path, .. } => WireProbe::Http(HttpProbe { port_index, path }),
            Probe::Tcp { port_index, .. } => WireProbe::Tcp(TcpProbe { port_index }),
            other => unreachable!("{other:?} has no form on the wire"),
        };
        Self {
            probe: Some(probe),
            interval_millis: Some(millis(check.interval)),
            timeout_millis: Some(millis(check.timeout)),
            start_period_millis: Some(millis(check.start_period)),
            max_failures: Some(check.max_failures),
        }
    }
}

impl TryFrom<v1::HealthCheck> for HealthCheck {
    type Error = Invalid;

    fn try_from(message: v1::HealthCheck) -> Result<Self, Invalid> {
        let mut check = Self::new(match present("a health check's probe", message.probe)? {
            WireProbe::Command(CommandProbe { argv }) => Probe::Command(argv),
            WireProbe::Http(HttpProbe { port_index, path }) => Probe::http(port_index, path),
            WireProbe::Tcp(TcpProbe { port_index }) => Probe::tcp(port_index),
        });
        let span = |millis: Option<u64>, default| millis.map_or(default, Duration::from_millis);
        check.interval = span(message.interval_millis, check.interval);
        check.timeout = span(message.timeout_millis, check.timeout);
        check.start_period = span(message.start_period_millis, check.start_period);
        check.max_failures = message.max_failures.unwrap_or(check.max_failures);
        Ok(check)
    }
}

impl From<ExecutorMessage> for v1::ExecutorMessage {
    fn from(ExecutorMessage { executor, data }: ExecutorMessage) -> Self {
        Self { executor_id: executor.to_string(), data }
    }
}

impl TryFrom<v1::ExecutorMessage> for ExecutorMessage {
    type Error = Invalid;

    fn try_from(message: v1::ExecutorMessage) -> Result<Self, Invalid> {
        let what = "bytes in a message to or from an executor";
        Invalid::unless_within(what, message.data.len(), limits::EXECUTOR_MESSAGE_BYTES)?;
        Ok(Self { executor: message.executor_id.parse()?, data: message.data })
    }
}
