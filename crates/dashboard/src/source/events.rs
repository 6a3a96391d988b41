//! Reads events, from the archive or from the core's log of the latest ones.

use std::sync::Arc;
use std::time::Instant;

use allot_core::views::ClusterEvent as RecentEvent;
use allot_model::Refusal;
use allot_proto::v1::{ClusterEvent, EventFilter};

use super::Source;
use super::archive::lifetime_since;
use crate::request::PageError;

/// One page looks at about this many archived events, however few of them it keeps.
pub const SEARCHED_EVENTS: usize = 10_000;

/// One page of events, the latest first.
#[derive(Default)]
pub struct Events {
    pub events: Vec<ClusterEvent>,
    /// The `before` of the next page.
    pub older: Option<String>,
}

/// Has the fields that the pages show. Its id is its number in the core's log.
fn shown((number, event): (u64, RecentEvent)) -> ClusterEvent {
    ClusterEvent {
        id: number.to_string(),
        time_unix_micros: event.time.as_micros(),
        kind: event.subject.into(),
        what: event.what,
        task_id: event.task.map(|it| it.to_string()).unwrap_or_default(),
        reason: allot_proto::write_reason(event.reason),
        claimant: event.claimant.map(|it| it.to_string()).unwrap_or_default(),
        principal: event.principal.map(|it| it.to_string()).unwrap_or_default(),
        message: event.message,
        ..Default::default()
    }
}

impl Source {
    /// The newest events in the core's log that `keep` selects. It is also given their numbers.
    pub async fn events(
        &self,
        most: usize,
        keep: impl Fn(u64, &RecentEvent) -> bool + Send + 'static,
    ) -> Result<Vec<ClusterEvent>, Refusal> {
        let events = self.leader.read(move |core, _| Ok(core.latest_events(most, keep))).await?;
        Ok(events.into_iter().map(shown).collect())
    }

    /// The newest archived events before the id `before` that match `filter` and that `keep`
    /// selects. The answer is cached under `key`, which must stand for all the other arguments.
    pub async fn archived_events(
        &self,
        key: String,
        filter: EventFilter,
        mut before: String,
        most: usize,
        keep: impl Fn(&ClusterEvent) -> bool + Send + 'static,
    ) -> Result<Arc<Events>, PageError> {
        let make = |_| async move {
            let began = Instant::now();
            let archive = self.archive()?;
            let events = archive.read(move |archive| {
                let mut events = Vec::new();
                let mut searched = 0;
                while searched < SEARCHED_EVENTS {
                    let page = archive.latest_events(&filter, &before)?;
                    if page.is_empty() {
                        return Ok(Events { events, older: None });
                    }
                    searched += page.len();
                    for event in page {
                        let is_kept = keep(&event);
                        if is_kept && events.len() == most {
                            return Ok(Events { events, older: Some(before) });
                        }
                        before.clone_from(&event.id);
                        events.extend(is_kept.then_some(event));
                    }
                }
                Ok(Events { events, older: Some(before) })
            });
            Ok((events.await?, lifetime_since(began)))
        };
        self.caches.events.get(key, make).await
    }
}
