//! The stream behind `WatchAgents`.

use allot_core::views::{AgentChanges, WatchCursor};
use allot_proto::v1;
use prost::Message;
use tonic::Status;

use super::streams::{POLL_INTERVAL, Sender};
use super::{PAGE_BYTES, views};
use crate::engine_handle::EngineHandle;

/// The most concurrent watchers: half of the read quota, which leaves room for listings and health
/// checks.
pub(super) const WATCHERS: usize = crate::engine_handle::READS / 2;

/// Returns when the master stops or the watcher leaves.
pub(super) async fn feed(
    engine: EngineHandle,
    stream: Sender<v1::AgentChanges>,
) -> Result<(), Status> {
    let left = |_| Status::cancelled("the watcher has left");
    let mut cursor = WatchCursor::default();
    let mut is_current = false;
    loop {
        drop(stream.reserve().await.map_err(left)?);
        let changes = engine.read(move |at| Ok(at.core.watch_agents(at.now, cursor))).await?;
        let is_news = changes.reset || !changes.removed.is_empty() || !changes.agents.is_empty();
        let must_tell = is_news || !is_current;
        cursor = changes.cursor;
        is_current = changes.caught_up;
        if must_tell {
            for message in split(message(changes), PAGE_BYTES) {
                stream.reserve().await.map_err(left)?.send(Ok(message));
            }
        }
        if is_current {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

fn message(changes: AgentChanges) -> v1::AgentChanges {
    v1::AgentChanges {
        reset: changes.reset,
        removed_ids: changes.removed.iter().map(ToString::to_string).collect(),
        agents: changes.agents.into_iter().map(views::agent).collect(),
        caught_up: changes.caught_up,
    }
}

/// Splits a message into parts of at most `most` bytes. A single agent may exceed that.
fn split(mut whole: v1::AgentChanges, most: usize) -> Vec<v1::AgentChanges> {
    let agents = std::mem::take(&mut whole.agents);
    let caught_up = std::mem::take(&mut whole.caught_up);
    let mut parts = Vec::new();
    let mut bytes = whole.encoded_len();
    let mut part = whole;
    for agent in agents {
        let size = agent.encoded_len();
        let size = 1 + prost::length_delimiter_len(size) + size;
        if bytes + size > most {
            parts.push(std::mem::take(&mut part));
            bytes = 0;
        }
        bytes += size;
        part.agents.push(agent);
    }
    parts.push(v1::AgentChanges { caught_up, ..part });
    parts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_page_resets_in_its_first_message_and_is_caught_up_in_its_last() {
        let agent = |n| v1::AgentView { earmarked_for: format!("{n:40}"), ..Default::default() };
        let agents: Vec<_> = (0..5).map(agent).collect();
        let removed_ids = vec!["gone".into()];
        let whole =
            v1::AgentChanges { reset: true, removed_ids, agents: agents.clone(), caught_up: true };
        assert_eq!(split(whole.clone(), 1000), std::slice::from_ref(&whole));

        let parts = split(whole, 100);
        let flags = parts.iter().map(|part| (part.reset, part.removed_ids.len(), part.caught_up));
        assert_eq!(Vec::from_iter(flags), [(true, 1, false), (false, 0, false), (false, 0, true)]);
        assert!(parts.iter().all(|part| part.encoded_len() <= 100));
        assert_eq!(Vec::from_iter(parts.into_iter().flat_map(|part| part.agents)), agents);
    }
}
