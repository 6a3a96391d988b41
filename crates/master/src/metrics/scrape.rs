//! Answers scrapes. Only one collection runs at a time, and each is followed by a pause in
//! proportion to the time that it took from the core.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allot_core::figures::Figures;
use allot_core::views::{ClusterStatus, PageRequest};
use allot_model::Hostname;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, prometheus_text};
use prometheus_client::registry::Registry;
use tokio::sync::Mutex;
use tonic::Status;

use super::counters::{Counters, Present};
use super::usage::UsageCounters;
use super::writer::MetricWriter;
use super::{MetricFamily, Metrics, agents, cluster, extensions};
use crate::archive::{Archive, History};
use crate::engine_handle::{EngineHandle, ReadContext};

/// Half of the time that Prometheus gives a scrape by default.
pub(crate) const CORE_TIMEOUT: Duration = Duration::from_secs(5);
/// However many scrapes come, the core spends at most a twentieth of its time on them.
const PAUSE_PER_COST: u32 = 19;

struct Scraper {
    metrics: Arc<Metrics>,
    engine: EngineHandle,
    time_limit: Duration,
    /// The latest page, and when its collection began.
    latest: Option<(Instant, Bytes)>,
    /// The core's time that the latest collection took, and when that collection ended.
    cost: Duration,
    ended: Instant,
    usage: UsageCounters,
}

pub(crate) fn route(
    metrics: Arc<Metrics>,
    engine: EngineHandle,
    time_limit: Duration,
) -> MethodRouter {
    let scraper = Scraper {
        metrics,
        engine,
        time_limit,
        latest: None,
        cost: Duration::ZERO,
        ended: Instant::now(),
        usage: UsageCounters::default(),
    };
    get(answer).with_state(Arc::new(Mutex::new(scraper)))
}

async fn answer(State(scraper): State<Arc<Mutex<Scraper>>>) -> Response {
    let asked = Instant::now();
    let mut scraper = scraper.lock_owned().await;
    // Spawned, so that a caller cannot skip the pause by disconnecting.
    match tokio::spawn(async move { scraper.page(asked).await }).await {
        Ok(Some(page)) => {
            ([(header::CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], page).into_response()
        }
        _ => (StatusCode::INTERNAL_SERVER_ERROR, "cannot write the metrics\n").into_response(),
    }
}

impl Scraper {
    /// A page collected after `asked`. Scrapes that arrive during a collection share the next one.
    async fn page(&mut self, asked: Instant) -> Option<Bytes> {
        if let Some((_, page)) = self.latest.as_ref().filter(|(began, _)| *began > asked) {
            return Some(page.clone());
        }
        let pause = std::mem::take(&mut self.cost) * PAUSE_PER_COST;
        tokio::time::sleep_until((self.ended + pause).into()).await;

        let began = Instant::now();
        let queues = self.engine.queue_lengths();
        let core = match tokio::time::timeout(self.time_limit, self.ask_core()).await {
            Ok(Ok(snapshot)) => Core::Answered(Box::new(snapshot)),
            Ok(Err(_)) => Core::Absent,
            Err(_) => Core::Stuck,
        };
        self.ended = Instant::now();
        let metrics = self.metrics.clone();
        let page = tokio::task::spawn_blocking(move || render(&metrics, began, queues, core));
        let page = Bytes::from(page.await.ok()?.ok()?);
        self.latest = Some((began, page.clone()));
        Some(page)
    }

    /// Reads the agents a page at a time, so that the core can do other work in between.
    async fn ask_core(&mut self) -> Result<Snapshot, Status> {
        let look =
            |at: ReadContext<'_>| (at.core.figures(at.now), at.core.status(), at.sessions.queued());
        let (figures, status, outgoing) = self.read(look).await?;
        let mut agents = Vec::new();
        let mut next = Some(String::new());
        while let Some(token) = next {
            let request = PageRequest { size: 0, token };
            let page = self.read(move |at| at.core.list_agents(at.now, &request)).await?;
            agents.extend(page.items.into_iter().map(agents::row));
            next = page.next;
        }
        if let Ok(history) = History::of(&self.engine) {
            let began = Instant::now();
            // A slow archive leaves the counters as they were, and does not fail the scrape.
            let totals = tokio::time::timeout(self.time_limit / 5, history.usage_of_all_time());
            totals.await.into_iter().flatten().for_each(|totals| self.usage.update(&totals));
            self.cost += began.elapsed() / PAUSE_PER_COST;
        }
        Ok(Snapshot { figures, status, outgoing, agents, usage: self.usage.clone() })
    }

    async fn read<T: Send + 'static>(
        &mut self,
        look: impl FnOnce(ReadContext<'_>) -> T + Send + 'static,
    ) -> Result<T, Status> {
        let timed = move |at: ReadContext<'_>| {
            let began = Instant::now();
            Ok((look(at), began.elapsed()))
        };
        let (seen, cost) = self.engine.read(timed).await?;
        self.cost += cost;
        Ok(seen)
    }
}

/// Lengths by the name of their queue.
pub(super) type Queues = [(&'static str, usize); 2];

#[derive(Debug)]
pub(super) enum Core {
    Answered(Box<Snapshot>),
    Stuck,
    Absent,
}

#[derive(Debug)]
pub(super) struct Snapshot {
    pub(super) figures: Figures,
    pub(super) status: ClusterStatus,
    pub(super) outgoing: Queues,
    pub(super) agents: Vec<(Hostname, agents::Row)>,
    pub(super) usage: UsageCounters,
}

pub(super) fn render(
    metrics: &Metrics,
    now: Instant,
    incoming: Queues,
    core: Core,
) -> Result<String, fmt::Error> {
    let present = match &core {
        Core::Answered(snapshot) => Some(Present::from(&snapshot.figures)),
        Core::Absent => Some(Present::default()),
        Core::Stuck => None,
    };
    let counters = metrics.counters.lock().copy_and_sweep(now, present.as_ref());
    let mut registry = Registry::default();
    registry.register_collector(Box::new(Scrape {
        counters,
        incoming,
        core,
        archive: metrics.archive.clone(),
        content_bytes: metrics.content.iter().flat_map(|it| it.list()).map(|it| it.0.id.size).sum(),
        of_extensions: metrics.extensions.iter().flat_map(|it| it.metrics()).collect(),
    }));
    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry).map(|()| text)
}

#[derive(Debug)]
struct Scrape {
    counters: Counters,
    incoming: Queues,
    core: Core,
    archive: Option<Arc<Archive>>,
    content_bytes: u64,
    of_extensions: Vec<MetricFamily>,
}

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let page = &mut MetricWriter(encoder);
        let version = [([("version", env!("CARGO_PKG_VERSION"))], 1.0)];
        page.gauges("allot_build_info", "The release that this master runs.", version)?;
        let leading = !matches!(self.core, Core::Absent);
        page.gauge("allot_leading", "1 if this master is the leader.", leading.into())?;
        let stuck = matches!(self.core, Core::Stuck);
        page.gauge("allot_core_stuck", "1 if the core did not answer in time.", stuck.into())?;
        self.counters.write(page)?;

        let archive = self.archive.as_deref();
        let progress = archive.map(|it| *it.progress().borrow()).unwrap_or_default();
        let pending = archive.map_or(0, Archive::pending_bytes) as f64;
        page.gauge("allot_archive_bytes", "The size of the archive.", progress.bytes as f64)?;
        page.gauge("allot_archive_pending_bytes", "Entries that the archive lacks.", pending)?;
        let skipped = [([], progress.skipped as f64)];
        page.counters("allot_archive_skipped", "Entries that no master had any more.", skipped)?;
        let content = self.content_bytes as f64;
        page.gauge("allot_content_bytes", "The files that are stored for tasks.", content)?;
        extensions::write(&self.of_extensions, page)?;
        let mut queues = Vec::from(self.incoming);
        if let Core::Answered(snapshot) = &self.core {
            cluster::write_shares(&snapshot.figures, page)?;
            cluster::write_capacity(&snapshot.figures, page)?;
            cluster::write_counts(&snapshot.status, page)?;
            agents::write(&snapshot.agents, page)?;
            snapshot.usage.write(page)?;
            queues.extend(snapshot.outgoing);
            queues.push(("uncommitted", snapshot.status.uncommitted_changes as usize));
        }
        let queues = queues.into_iter().map(|(name, length)| ([("queue", name)], length as f64));
        page.gauges("allot_queue_length", "Items waiting in each of the master's queues.", queues)
    }
}
