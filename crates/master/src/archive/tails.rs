//! Fetches the end of each failed task's output from its agent, for the archive.
//!
//! The archive lists the tails that it lacks, so a new leader goes on where the last one stopped.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use allot_archive::Found;
use allot_proto::store::archive_entry::Entry;
use allot_proto::store::{ArchiveEntry, Tail};
use allot_proto::v1;
use prost::Message;
use tokio::task::JoinSet;
use tonic::{Code, Status};

use super::History;
use crate::engine_handle::{EngineHandle, EngineMessage};
use crate::services::Sandbox;

/// Of each stream.
const TAIL_BYTES: u64 = 16 << 10;
/// With `PAUSE`, this bounds what one tenant's failures add to the cluster's writes.
const OF_ONE_TENANT: u32 = 16;
const PAUSE: Duration = Duration::from_millis(100);
/// A tail whose agent did not answer is asked for again after this long.
const RETRY: Duration = Duration::from_secs(10);
/// Short, because the other tails of the round wait for it. An agent takes three seconds to say
/// that it does not know a task.
const AGENT_TIMEOUT: Duration = Duration::from_secs(4);

/// Runs until the engine stops.
pub(crate) async fn fetch_tails(engine: EngineHandle, history: History) {
    // For each tenant, the first entry that has not been tried, and when the first one was.
    let mut tried = HashMap::<String, (u64, Instant)>::new();
    while !engine.is_stopping() {
        let from = tried.clone();
        let found = history.read_as_it_is(move |archive| {
            let from = |tenant: &str| from.get(tenant).map_or(0, |it| it.0);
            Ok((archive.position(), archive.wanted_tails(OF_ONE_TENANT, from)?))
        });
        let (position, wanted) = found.await.unwrap_or((u64::MAX, Vec::new()));
        // A tenant starts again from its oldest once all of its tails have been tried.
        let is_behind = |tenant: &str| {
            wanted.iter().filter(|it| it.0 == tenant).count() == OF_ONE_TENANT as usize
        };
        let is_due = |tenant: &String, it: &mut (u64, Instant)| {
            it.1.elapsed() >= RETRY && !is_behind(tenant)
        };
        if tried.extract_if(is_due).count() != 0 {
            continue;
        } else if wanted.is_empty() {
            let _ = tokio::time::timeout(RETRY, history.has_entry(position)).await;
            continue;
        }
        let mut fetches = JoinSet::new();
        for (tenant, task) in wanted {
            tried.entry(tenant.clone()).or_insert((0, Instant::now())).0 = task.number + 1;
            fetches.spawn(fetch(engine.clone(), tenant, task));
        }
        let entries: Vec<_> = fetches.join_all().await.into_iter().flatten().collect();
        let bytes = entries.iter().map(Message::encoded_len).sum();
        let _ = engine.send(EngineMessage::Archive(entries), bytes).await;
        tokio::time::sleep(PAUSE).await;
    }
}

/// `None` if the agent may answer later.
async fn fetch(engine: EngineHandle, tenant: String, found: Found) -> Option<ArchiveEntry> {
    let request = v1::ReadOutputRequest {
        task_id: found.task.id.clone(),
        tail_bytes: Some(TAIL_BYTES),
        ..Default::default()
    };
    let read = async { Sandbox::of(&engine, &found.task).await?.read_output(request).await };
    let read: Result<_, Status> = tokio::time::timeout(AGENT_TIMEOUT, read).await.ok()?;
    let output = match read {
        // Only the agent has said that this is a tail.
        Ok(output) => Some(output).filter(|it| it.encoded_len() as u64 <= 3 * TAIL_BYTES),
        Err(why) if why.code() == Code::Unavailable => return None,
        Err(_) => None,
    };
    Some(ArchiveEntry { tenant, entry: Some(Entry::Tail(Tail { task: found.number, output })) })
}
