//! Serves `/metrics`: counters that are updated as things happen, and gauges read from the core.
//!
//! [`Metrics`] belongs to the process and not to the engine. So counters survive a change of
//! leader, and a follower has a metrics page too.

mod agents;
mod cardinality;
mod cluster;
mod counters;
mod extensions;
mod scrape;
#[cfg(test)]
mod tests;
mod usage;
mod writer;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allot_core::figures::Observation;
use allot_model::Outcome;
use allot_store::{Batch, Sink};
use parking_lot::Mutex;
use prometheus_client::metrics::histogram::Histogram;

use self::counters::Counters;
pub use self::extensions::MetricFamily;
pub(crate) use self::scrape::{CORE_TIMEOUT, route};
use crate::archive::Archive;
use crate::content::ContentStore;
use crate::extension::Extension;

/// A scrape holds the lock only to copy the counters, whose size is bounded.
#[derive(Default)]
pub(crate) struct Metrics {
    counters: Mutex<Counters>,
    archive: Option<Arc<Archive>>,
    content: Option<Arc<ContentStore>>,
    extensions: Vec<Arc<dyn Extension>>,
}

/// The counters that extensions can read.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Counts {
    /// The time since the process started.
    pub uptime: Duration,
    /// Tasks that have ended, including custom executors.
    pub ended: HashMap<Outcome, u64>,
    /// Passes of the allocator.
    pub allocations: u64,
}

impl Metrics {
    pub(crate) fn new(
        archive: Option<Arc<Archive>>,
        content: Arc<ContentStore>,
        extensions: Vec<Arc<dyn Extension>>,
    ) -> Self {
        Self { counters: Mutex::default(), archive, content: Some(content), extensions }
    }

    pub(crate) fn counts(&self) -> Counts {
        self.counters.lock().counts()
    }

    /// Counts one turn of the engine, and empties `observations`.
    pub(crate) fn record_turn(&self, observations: &mut Vec<Observation>, allocation: Duration) {
        let mut counters = self.counters.lock();
        counters.passes += 1;
        counters.allocations.observe(allocation.as_secs_f64());
        observations.drain(..).for_each(|observation| counters.observe(observation));
    }

    /// Times each commit of `sink`.
    pub(crate) fn timed<S: Sink>(&self, sink: S) -> Timed<S> {
        Timed { sink, commits: self.counters.lock().commits.clone() }
    }
}

pub(crate) struct Timed<S> {
    sink: S,
    commits: Histogram,
}

impl<S: Sink> Sink for Timed<S> {
    fn commit(&mut self, batch: Batch) -> Result<(), allot_store::Error> {
        let began = Instant::now();
        self.sink.commit(batch)?;
        self.commits.observe(began.elapsed().as_secs_f64());
        Ok(())
    }
}
