//! A running master: starting its threads and its server, and stopping them.

use std::any::Any;
use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use allot_core::Core;
use allot_model::records::{Change, RecordKey};
use allot_store::{Sink, Store, Writer};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tracing::{info, warn};

use crate::engine::{Clock, Engine};
use crate::inbox::{Inbox, Signals};
use crate::metrics::Metrics;
use crate::storage::{self, Recovered};
use crate::{Config, Error, server};

/// How long a shutdown waits for peers to take their last messages, and for the last sync.
const PEER_PATIENCE: Duration = Duration::from_secs(1);
const DISK_PATIENCE: Duration = Duration::from_secs(30);

/// A master that is serving. Dropping it stops it without waiting.
#[derive(Debug)]
pub struct Master {
    address: SocketAddr,
    signals: Arc<Signals>,
    failures: mpsc::UnboundedReceiver<Error>,
    server: JoinHandle<()>,
    store_closed: oneshot::Receiver<()>,
}

impl Master {
    /// Recovers the cluster from the data directory, or founds one, and serves it.
    pub async fn start(config: Config) -> Result<Self, Error> {
        Self::start_with_sink(config, |store| store).await
    }

    /// As [`Master::start`], with every write going through what `wrap` puts in front of the store.
    pub async fn start_with_sink<S: Sink>(
        config: Config,
        wrap: impl FnOnce(Store) -> S + Send + 'static,
    ) -> Result<Self, Error> {
        config.check()?;
        let clock = Clock::start();
        let recovery = tokio::task::spawn_blocking({
            let config = config.clone();
            move || recover(&config, clock, wrap)
        });
        let (core, sink) = recovery.await.map_err(|error| Error::Internal(error.to_string()))??;
        let status = core.status();

        // After the store, whose lock waits for a master that is still on its way out.
        let (listener, address) = server::bind(config.listen)?;
        let signals = Arc::new(Signals::default());
        let (inbox, queues) = Inbox::new(signals.clone());
        let leader = config.advertise.clone().unwrap_or_else(|| address.to_string());
        let metrics = Arc::new(Metrics::default());
        let routes = server::routes(inbox, metrics.clone(), leader, &config.settings).await?;

        let (fail, failures) = mpsc::unbounded_channel();
        let encode = |change, batch: &mut _| {
            log_departure(&change);
            storage::encode(change, batch);
        };
        let writer = Writer::start(metrics.timed(sink), encode, {
            let (signals, fail) = (signals.clone(), fail.clone());
            move |progress| match progress {
                Ok(changes) => signals.set_durable(changes),
                Err(error) => {
                    let _ = fail.send(Error::WriteFailed(error));
                    signals.stop();
                }
            }
        })?;

        let (engine_running, engine_stopped) = oneshot::channel::<()>();
        let (store_open, store_closed) = oneshot::channel();
        let engine = std::thread::Builder::new().name("master-core".into()).spawn({
            let fail = fail.clone();
            move || {
                queues.signals.attach(std::thread::current());
                // The changes of a turn that panicked never reach the writer.
                let run = || Engine::new(core, clock, metrics).run(queues, &writer);
                if let Err(panic) = catch_unwind(AssertUnwindSafe(run)) {
                    let _ = fail.send(Error::Internal(describe(&*panic)));
                }
                drop(engine_running);
                drop(writer);
                drop(store_open);
            }
        });
        let engine = engine.map_err(|e| Error::Internal(format!("cannot start a thread: {e}")))?;
        signals.attach(engine.thread().clone());

        let server = tokio::spawn(async move {
            let stop = async { drop(engine_stopped.await) };
            if let Err(error) = server::serve(listener, routes, stop).await {
                let _ = fail.send(error);
            }
        });

        info!(
            cluster = %status.cluster,
            epoch = %status.epoch,
            agents = status.agents,
            frameworks = status.frameworks,
            live_tasks = status.live_tasks,
            "state loaded from {}",
            config.data_dir.display(),
        );
        if config.is_exposed() {
            warn!("no authentication: whoever reaches this port can run commands on every agent");
        }
        info!("listening on {address}");
        Ok(Self { address, signals, failures, server, store_closed })
    }

    /// The address that is listened on, with its real port.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Resolves if the master has had to stop, and never else. Safe to cancel.
    pub async fn failed(&mut self) -> Error {
        match self.failures.recv().await {
            Some(error) => error,
            None => Error::Internal("the master has already stopped".into()),
        }
    }

    /// Ends every stream, stores what is pending, and frees the port and the data directory.
    /// Tasks keep running.
    pub async fn shutdown(mut self) {
        self.signals.stop();
        if timeout(DISK_PATIENCE, &mut self.store_closed).await.is_err() {
            warn!("the disk has not answered for {DISK_PATIENCE:?}; stopping without it");
        }
        // A peer that does not read, or that watches our health, would keep its connection forever.
        if timeout(PEER_PATIENCE, &mut self.server).await.is_err() {
            self.server.abort();
            let _ = (&mut self.server).await;
        }
    }
}

impl Drop for Master {
    fn drop(&mut self) {
        self.signals.stop();
    }
}

/// Rebuilds the core under a new epoch, which is durable on return.
fn recover<S: Sink>(
    config: &Config,
    clock: Clock,
    wrap: impl FnOnce(Store) -> S,
) -> Result<(Core, S), Error> {
    let dir = &config.data_dir;
    let store = Store::open(dir, storage::FORMAT)?;
    let Recovered { cluster, epoch, records } = storage::recover(&store, dir)?;
    let identity = storage::identity(&cluster, epoch);
    let core = Core::recover(config.settings.clone(), cluster, epoch, clock.now(), records)
        .map_err(|why| Error::Damaged { dir: dir.clone(), detail: why.to_string() })?;
    let mut sink = wrap(store);
    sink.commit(identity)?;
    Ok((core, sink))
}

/// A peer that leaves for good has often had no stream for long, so only its record shows it.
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
