//! A master in this process, on a disk that a test can watch, stall and break.

use std::path::Path;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use allot_master::{Config, Master};
use allot_proto::v1::{self, operator_client::OperatorClient};
use allot_store::{Batch, Error, Sink, Store};
use tempfile::TempDir;
use tonic::transport::{Channel, Endpoint};

const PATIENCE: Duration = Duration::from_secs(60);

pub async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.expect("it should have happened by now")
}

pub async fn until(mut holds: impl AsyncFnMut() -> bool) {
    soon(async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    })
    .await;
}

#[derive(Default)]
pub struct DiskState {
    pub stalled: bool,
    pub full: bool,
    /// Batches that have reached the store, stalled ones included.
    pub batches: u64,
}

#[derive(Default)]
pub struct Disk(Mutex<DiskState>, Condvar);

impl Disk {
    pub fn set(&self, change: impl FnOnce(&mut DiskState)) {
        change(&mut self.0.lock().unwrap());
        self.1.notify_all();
    }

    pub fn batches(&self) -> u64 {
        self.0.lock().unwrap().batches
    }
}

struct Watched(Arc<Disk>, Arc<Store>);

impl Sink for Watched {
    fn commit(&mut self, batch: Batch) -> Result<(), Error> {
        let Disk(state, changed) = &*self.0;
        let mut state = state.lock().unwrap();
        state.batches += 1;
        if changed.wait_while(state, |state| state.stalled).unwrap().full {
            let cause = std::io::ErrorKind::StorageFull.into();
            return Err(Error::Io { action: "write", path: "state".into(), cause });
        }
        Store::commit(&self.1, batch)
    }
}

pub fn config(dir: &Path) -> Config {
    let mut config = Config::new(dir);
    config.listen.set_port(0);
    config
}

pub struct Fixture {
    pub master: Master,
    pub disk: Arc<Disk>,
    pub channel: Channel,
    pub stopped: Stopped,
}

/// What is left of a master: enough to start it again on the same port.
pub struct Stopped {
    pub config: Config,
    _dir: TempDir,
}

impl Stopped {
    pub async fn start(mut self) -> Fixture {
        let disk = Arc::new(Disk::default());
        let watched = disk.clone();
        let start = Master::start_with_sink(self.config.clone(), |store| Watched(watched, store));
        let master = start.await.unwrap();
        self.config.listen = master.address();
        let channel = self.endpoint().connect().await.unwrap();
        Fixture { master, disk, channel, stopped: self }
    }

    pub fn endpoint(&self) -> Endpoint {
        format!("http://{}", self.config.listen).parse().unwrap()
    }

    pub fn store(&self) -> Store {
        Store::open(&self.config.data_dir, allot_master::FORMAT).unwrap()
    }
}

impl Fixture {
    /// Mock agents send no heartbeats of their own accord, so the timeouts are long.
    pub async fn start() -> Self {
        Self::with(|config| config.settings.agent_timeout = Duration::from_secs(300)).await
    }

    pub async fn with(change: impl FnOnce(&mut Config)) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let mut config = config(dir.path());
        change(&mut config);
        Stopped { config, _dir: dir }.start().await
    }

    pub async fn stop(self) -> Stopped {
        soon(self.master.shutdown()).await;
        self.stopped
    }

    pub fn operator(&self) -> OperatorClient<Channel> {
        OperatorClient::new(self.channel.clone())
    }

    pub async fn status(&self) -> v1::ClusterStatus {
        soon(self.operator().get_status(v1::GetStatusRequest {})).await.unwrap().into_inner()
    }

    /// Waits until every change so far is durable.
    pub async fn settle(&self) {
        until(async || self.status().await.uncommitted_changes == 0).await;
    }
}
