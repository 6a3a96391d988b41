//! Starts and stops each owner's driver, on a thread of its own.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};

use allot_sdk::{Credentials, Error, Operator, Principal, api};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::sleep;
use tracing::warn;

use crate::directory::Directory;
use crate::driver::{Change, Driver, DriverConfig, RETRY, Read};
use crate::placements::Addresses;
use crate::scheduler::{FRAMEWORK, Owner, framework_of};

/// The length of an owner's queue of changes, and of its queue of reads.
const WAITING_REQUESTS: usize = 256;

/// How to connect to the masters.
#[derive(Clone)]
pub struct Cluster {
    masters: String,
    credentials: Arc<dyn Fn(Option<Principal>) -> Credentials + Send + Sync>,
}

impl Cluster {
    /// `credentials` returns admin credentials that act in the name of the given principal, or of
    /// nobody.
    pub fn new(
        masters: impl Into<String>,
        credentials: impl Fn(Option<Principal>) -> Credentials + Send + Sync + 'static,
    ) -> Self {
        Self { masters: masters.into(), credentials: Arc::new(credentials) }
    }

    /// The master queues and throttles this operator's calls as the owner's.
    pub(crate) async fn operator(&self, owner: Owner) -> Result<Operator, Error> {
        Operator::connect_with(&self.masters, (self.credentials)(owner)).await
    }
}

/// The queues of one owner's driver. The driver stops when this is dropped.
pub struct DriverHandle {
    pub changes: mpsc::Sender<Change>,
    pub reads: mpsc::Sender<Read>,
    _stop: oneshot::Sender<()>,
}

pub struct Owners {
    pub cluster: Cluster,
    pub directory: Arc<Directory>,
    addresses: Arc<Addresses>,
    drivers: Mutex<BTreeMap<Owner, Arc<DriverHandle>>>,
    /// Whether the directory has every stored job.
    is_complete: watch::Sender<bool>,
}

impl Owners {
    pub fn new(cluster: Cluster) -> Arc<Self> {
        Arc::new(Self {
            cluster,
            directory: Arc::default(),
            addresses: Arc::default(),
            drivers: Mutex::default(),
            is_complete: watch::Sender::new(false),
        })
    }

    /// Starts a driver for each owner that has stored jobs. They load their jobs in parallel.
    pub async fn take_over(self: Arc<Self>) {
        let (loading, mut all_loaded) = mpsc::channel(1);
        while let Err(why) = self.start_stored(&loading).await {
            if !why.is_transient() {
                warn!("cannot take over the stored jobs, and will try again: {why}");
            }
            sleep(RETRY).await;
        }
        drop(loading);
        all_loaded.recv().await;
        self.is_complete.send_replace(true);
    }

    async fn start_stored(self: &Arc<Self>, loading: &mpsc::Sender<()>) -> Result<(), Error> {
        let listed = self.cluster.operator(None).await?.frameworks().await?.into_iter();
        let live = listed.filter(|it| it.state() != api::FrameworkState::Removed);
        for info in live.filter_map(|it| it.info) {
            let owner =
                info.name.strip_prefix(FRAMEWORK).and_then(|it| it.strip_prefix('.')?.parse().ok());
            if info.name != framework_of(&owner) {
                continue;
            }
            // Connect with one role only. The others are added when tasks need them, which drops
            // unused roles.
            let roles = info.roles.into_iter().take(1).collect();
            self.driver_of(&owner, Some((roles, loading.clone())))?;
        }
        Ok(())
    }

    /// Waits until every stored job is in the directory. Before that, a name that looks free may be
    /// taken.
    pub async fn directory_is_complete(&self) {
        let _ = self.is_complete.subscribe().wait_for(|&it| it).await;
    }

    /// Returns the owner's driver, which is started if it is not running.
    pub fn driver_of(
        self: &Arc<Self>,
        owner: &Owner,
        stored: Option<(Vec<String>, mpsc::Sender<()>)>,
    ) -> Result<Arc<DriverHandle>, Error> {
        let mut drivers = self.drivers.lock();
        if let Some(running) = drivers.get(owner) {
            return Ok(running.clone());
        }
        let (changes, queued_changes) = mpsc::channel(WAITING_REQUESTS);
        let (reads, queued_reads) = mpsc::channel(WAITING_REQUESTS);
        let (_stop, stopped) = oneshot::channel();
        let config = DriverConfig {
            owner: owner.clone(),
            masters: self.cluster.masters.clone(),
            // Made here and not on the driver's thread: the master serves their calls on the
            // runtime on which they were made.
            credentials: (self.cluster.credentials)(owner.clone()),
            addresses: self.addresses.clone(),
        };
        let driver =
            Driver::new(config, self.directory.clone(), queued_changes, queued_reads, stored);
        let owners = Arc::downgrade(self);
        let name = owner.clone();
        let cannot_start = |why| Error::Internal(format!("cannot start a job scheduler: {why}"));
        let runtime = tokio::runtime::Builder::new_current_thread;
        let main = move || match runtime().enable_time().build() {
            Ok(runtime) => serve(&runtime, driver, stopped, || retire(&owners, &name)),
            Err(why) => warn!("{}", cannot_start(why)),
        };
        std::thread::Builder::new().name("allot-jobs".into()).spawn(main).map_err(cannot_start)?;
        let handle = Arc::new(DriverHandle { changes, reads, _stop });
        drivers.insert(owner.clone(), handle.clone());
        Ok(handle)
    }
}

/// Stops a driver that has no jobs, unless a request is on its way to it.
fn retire(owners: &Weak<Owners>, owner: &Owner) {
    let Some(owners) = owners.upgrade() else { return };
    let mut drivers = owners.drivers.lock();
    if drivers.get(owner).is_some_and(|it| Arc::strong_count(it) == 1) {
        drivers.remove(owner);
    }
}

/// Runs the driver until it is stopped. After a panic it reloads this owner's jobs, and other
/// owners are not affected.
fn serve(
    runtime: &tokio::runtime::Runtime,
    mut driver: Driver,
    mut stopped: oneshot::Receiver<()>,
    on_idle: impl Fn(),
) {
    let mut failure = None;
    loop {
        let run = async {
            tokio::select! {
                biased;
                _ = &mut stopped => {}
                never = driver.run(failure.take(), &on_idle) => match never {},
            }
        };
        if catch_unwind(AssertUnwindSafe(|| runtime.block_on(run))).is_ok() {
            return;
        }
        failure = Some(Error::Internal("the scheduler panicked; this is a bug in Allot".into()));
    }
}
