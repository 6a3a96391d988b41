//! One leadership term: a core with a new epoch, the thread that runs it, and its storage writer.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use allot_core::Core;
use allot_model::records::{Change, Record, RecordKey};
use allot_store::{Entry, Sink, Writer};
use tokio::sync::{mpsc, oneshot};
use tracing::{info, warn};

use crate::archive::{self, Archive, Flush, Recorder};
use crate::engine::{Clock, Engine};
use crate::engine_handle::{EngineHandle, Signals};
use crate::metrics::Metrics;
use crate::secrets::Delivery;
use crate::storage::{self, Recovered};
use crate::{Config, Error};

/// Dropping it stops the core and ends every stream.
#[derive(Debug)]
pub(crate) struct LeaderTerm {
    signals: Arc<Signals>,
    /// Receives the error that stopped the core: a failed write, or a panic.
    failures: mpsc::UnboundedReceiver<Error>,
    sink_dropped: oneshot::Receiver<()>,
}

impl LeaderTerm {
    /// Rebuilds the core from `entries`, and stores the new epoch before it returns. Blocks.
    ///
    /// `archive` comes with whether a cluster that has none may begin one.
    pub(crate) fn start(
        config: &Config,
        metrics: Arc<Metrics>,
        delivery: Arc<Delivery>,
        archive: Option<(Arc<Archive>, bool)>,
        entries: Vec<Entry>,
        mut sink: impl Sink,
    ) -> Result<(Self, EngineHandle), Error> {
        let dir = &config.data_dir;
        let clock = Clock::start();
        let damaged = |detail| Error::Damaged { dir: dir.clone(), detail };
        let outbox = match archive {
            Some((it, may_begin)) => Recorder::find(it, &entries, may_begin).map_err(damaged)?,
            None if archive::first_in(&entries).is_none() => None,
            None => {
                let why = "the cluster has one, so this master must keep it too".into();
                return Err(Error::Archive { path: archive::path_in(dir), why });
            }
        };
        let Recovered { cluster, epoch, records } = storage::recover(entries, dir)?;
        warn_of_missing_keys(&delivery, &records);
        if config.has_port {
            delivery.keyring.create_if_empty()?;
        }
        let mut identity = storage::identity(&cluster, epoch);
        let extensions = config.extensions.clone();
        let mut recorder =
            outbox.map(|it| it.start(&records, epoch, clock, extensions, &mut identity));
        let mut settings = config.settings.clone();
        settings.has_archive = recorder.is_some();
        let core = Core::recover(settings, cluster, epoch, clock.now(), records)
            .map_err(|why| damaged(why.to_string()))?;
        sink.commit(identity)?;
        let status = core.status();

        let signals = Arc::new(Signals::of(&core));
        let (engine, queues) = EngineHandle::new(signals.clone());
        let (fail, failures) = mpsc::unbounded_channel();
        let engine = engine.with_archive(recorder.as_ref().map(|it| it.term.clone()));
        // The writer counts flushes, and the core counts changes.
        let encoded = Arc::new(AtomicU64::new(0));
        let counted = encoded.clone();
        let encode = move |mut flush: Flush, batch: &mut _| {
            counted.fetch_add(flush.count, Ordering::Relaxed);
            for change in std::mem::take(&mut flush.changes) {
                log_departure(&change);
                storage::encode(change, batch);
            }
            if let Some(recorder) = &mut recorder {
                recorder.record(flush, batch);
            }
        };
        let writer = Writer::start(metrics.timed(sink), encode, {
            let signals = signals.clone();
            let fail = fail.clone();
            move |progress| match progress {
                Ok(_) => signals.set_durable(encoded.load(Ordering::Relaxed)),
                Err(error) => {
                    let _ = fail.send(Error::WriteFailed(error));
                    signals.stop();
                }
            }
        })?;
        let (has_sink, sink_dropped) = oneshot::channel();
        let thread = std::thread::Builder::new().name("master-core".into()).spawn(move || {
            queues.signals.attach(std::thread::current());
            // The changes of a turn that panicked never reach the writer.
            let run = || Engine::new(core, clock, metrics, delivery).run(queues, &writer);
            if let Err(panic) = catch_unwind(AssertUnwindSafe(run)) {
                let _ = fail.send(Error::Internal(describe(&*panic)));
            }
            drop(writer);
            drop(has_sink);
        });
        let thread = thread.map_err(|e| Error::Internal(format!("cannot start a thread: {e}")))?;
        signals.attach(thread.thread().clone());
        info!(
            cluster = %status.cluster,
            epoch = %status.epoch,
            agents = status.agents,
            frameworks = status.frameworks,
            live_tasks = status.live_tasks,
            "state loaded from {}",
            dir.display(),
        );
        Ok((Self { signals, failures, sink_dropped }, engine))
    }

    /// Resolves if the core stops on an error. Safe to cancel.
    pub(crate) async fn failed(&mut self) -> Error {
        self.failures.recv().await.unwrap_or_else(|| Error::Internal("the core has stopped".into()))
    }

    /// Stops the core, and returns once its pending writes are stored or have failed.
    pub(crate) async fn stop(mut self) {
        self.signals.stop();
        let _ = (&mut self.sink_dropped).await;
    }
}

impl Drop for LeaderTerm {
    fn drop(&mut self) {
        self.signals.stop();
    }
}

fn warn_of_missing_keys(delivery: &Delivery, records: &[Record]) {
    let mut unreadable = records.iter().filter_map(|record| match record {
        Record::Secret(secret) if !delivery.keyring.has_key_of(secret) => Some(secret),
        _ => None,
    });
    if let Some(why) = unreadable.next().and_then(|first| delivery.keyring.decrypt(first).err()) {
        warn!(
            "tasks cannot get {} of the stored secrets; for example, {why}",
            1 + unreadable.count()
        );
    }
}

/// Logs the removal of an agent or a framework. It has often had no stream for a long time by then,
/// so the deletion of its record is the only sign.
fn log_departure(change: &Change) {
    match change {
        Change::Delete(RecordKey::Agent(id)) => info!("agent {id} is lost, and forgotten"),
        Change::Delete(RecordKey::Framework(id)) => info!("framework {id} is removed"),
        Change::Delete(_) | Change::Put(_) => {}
    }
}

fn describe(panic: &(dyn Any + Send)) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or_else(|| panic.downcast_ref::<&str>().copied());
    format!("the core panicked ({})", text.unwrap_or("without a message"))
}
