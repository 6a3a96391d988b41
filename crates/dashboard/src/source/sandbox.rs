//! Reads a task's usage and output from its agent.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use allot_model::{AgentId, Grant, TaskId, TokenKind};
use allot_sdk::{Stream, api};
use axum::http::StatusCode;

use super::Source;
use crate::request::PageError;

/// How much of the end of each output stream is shown.
pub const TAIL_BYTES: usize = 32 * 1024;
/// Short, because the rest of the page is useful without the agent's answer.
const AGENT_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a reading is cached. A CPU rate over a shorter time would be too noisy.
const READING_LIFETIME: Duration = Duration::from_secs(1);

/// What an agent's tasks used at one moment.
pub struct Readings {
    micros: u64,
    tasks: HashMap<String, Reading>,
}

pub struct Reading {
    pub usage: api::TaskUsage,
    /// The task's CPU use since the previous reading, in thousandths of a core.
    pub cpu_millis: Option<u64>,
}

impl Readings {
    fn new(answer: api::ReadUsageResponse, earlier: Option<&Self>) -> Self {
        let micros = answer.time_unix_micros;
        let rate = |usage: &api::TaskUsage| {
            let before = earlier?.tasks.get(&usage.task_id)?.usage.cpu_micros?;
            let used = usage.cpu_micros?.checked_sub(before)?;
            used.saturating_mul(1000).checked_div(micros.checked_sub(earlier?.micros)?)
        };
        let reading = |usage: api::TaskUsage| {
            (usage.task_id.clone(), Reading { cpu_millis: rate(&usage), usage })
        };
        Self { micros, tasks: answer.tasks.into_iter().map(reading).collect() }
    }

    pub fn of(&self, task: &TaskId) -> Option<&Reading> {
        self.tasks.get(task.as_str())
    }
}

/// The end of one stream.
#[derive(Default)]
pub struct Tail {
    bytes: Vec<u8>,
    /// How many bytes came before.
    pub skipped: u64,
}

impl Tail {
    fn add(&mut self, skipped: u64, bytes: &[u8]) {
        if skipped > 0 {
            self.skipped =
                self.skipped.saturating_add(skipped).saturating_add(self.bytes.len() as u64);
            self.bytes.clear();
        }
        self.bytes.extend(bytes);
        let extra = self.bytes.drain(..self.bytes.len().saturating_sub(TAIL_BYTES)).count();
        self.skipped = self.skipped.saturating_add(extra as u64);
    }

    /// The text as a terminal would show it, from the first complete line and without colours.
    pub fn text(&self) -> String {
        let text = String::from_utf8_lossy(&self.bytes);
        let whole = text.split_once('\n').filter(|(_, rest)| self.skipped > 0 && !rest.is_empty());
        let mut plain = String::new();
        for line in whole.map_or(&*text, |(_, rest)| rest).lines() {
            let mut rest = line.rsplit('\r').find(|it| !it.is_empty()).unwrap_or_default().chars();
            while let Some(next) = rest.next() {
                match next {
                    '\x1b' if rest.as_str().starts_with('[') => {
                        rest.by_ref().skip(1).find(|it| ('@'..='~').contains(it));
                    }
                    _ if next.is_control() && next != '\t' => {
                        plain.push(char::REPLACEMENT_CHARACTER)
                    }
                    _ => plain.push(next),
                }
            }
            plain.push('\n');
        }
        plain
    }
}

pub struct Output {
    /// Standard output, then standard error.
    pub tails: [Tail; 2],
    /// Set if this is only the end that the archive has kept: why the rest cannot be had.
    pub why_partial: Option<String>,
}

async fn in_time<T>(asking: impl Future<Output = Result<T, PageError>>) -> Result<T, PageError> {
    let late =
        |_| PageError::new(StatusCode::SERVICE_UNAVAILABLE, "the agent did not answer in time");
    tokio::time::timeout(AGENT_TIMEOUT, asking).await.map_err(late)?
}

impl Source {
    pub async fn usage(&self, agent: &AgentId) -> Result<Arc<Readings>, PageError> {
        let make = |earlier: Option<Arc<Readings>>| async move {
            let answer = self.operator().await?.usage(agent).await?;
            Ok((Readings::new(answer, earlier.as_deref()), READING_LIFETIME))
        };
        in_time(self.caches.usage.get(agent.clone(), make)).await
    }

    /// A framework's token sees only its own tasks' output, also once they are archived.
    pub async fn output(
        &self,
        grant: Option<Arc<Grant>>,
        task: &TaskId,
    ) -> Result<Output, PageError> {
        if let Some(grant) = grant.filter(|it| it.kind == TokenKind::Framework) {
            self.leader.check_sandbox(&grant, task).await?;
        }
        in_time(async {
            let reader = self.operator().await?.output(task, false);
            let mut reader = reader.tail(TAIL_BYTES as u64).patience(Duration::ZERO);
            let mut tails = <[Tail; 2]>::default();
            while let Some(piece) = reader.next().await? {
                tails[usize::from(piece.stream == Stream::Stderr)].add(piece.skipped, &piece.data);
            }
            Ok(Output { tails, why_partial: reader.why_partial().map(Into::into) })
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_reads_as_on_a_terminal() {
        let mut tail = Tail::default();
        tail.add(0, b"\x1b[1;31mred\x1b[0m\r\n10%\r20%\r\n\tnul\0 \xff<b>");
        assert_eq!(tail.text(), "red\n20%\n\tnul\u{fffd} \u{fffd}<b>\n");
    }

    #[test]
    fn a_tail_is_bounded_and_starts_at_a_whole_line() {
        let mut tail = Tail::default();
        tail.add(7, &[b'a'; TAIL_BYTES]);
        assert_eq!(tail.text().len(), TAIL_BYTES + 1);
        tail.add(0, b"\nlast\n");
        assert_eq!((tail.skipped, &*tail.text()), (13, "last\n"));
    }
}
