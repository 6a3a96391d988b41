//! Starts an agent. `prepare` reads the store and examines the machine, and the driver then runs.

use std::future::pending;
use std::sync::Arc;

use allot_model::agent::{AgentInfo, Isolation};
use allot_model::{Features, Invalid};
use allot_proto::Dialer;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinHandle;
use tracing::{info, warn};

use crate::daemon::committer::Committer;
use crate::daemon::credential::Credential;
use crate::daemon::driver::{Components, Driver};
use crate::daemon::gateway;
use crate::daemon::health::host::HostCheck;
use crate::daemon::housekeeping::Housekeeper;
use crate::daemon::images::Images;
use crate::daemon::launch::Launcher;
use crate::daemon::link;
use crate::daemon::state::State;
use crate::daemon::volumes::Volumes;
use crate::daemon::{containment, dir_location, isolation, task_users};
use crate::formats::{Hello, Layout};
use crate::host;
use crate::host::condition::Conditions;
use crate::host::detect::{self, CgroupCeiling, Hardware};
use crate::image::Cache;
use crate::runtime::cgroups::Mounts;
use crate::sandbox::cleanup::disk::Disk;
use crate::sandbox::cleanup::reserve_file::free_space_for_state;
use crate::sandbox::content::ContentCache;
use crate::sandbox::data_dir::DataDir;
use crate::sandbox::sandboxes;
use crate::sandbox::space::MIN_OUTPUT;
use crate::sandbox::worker::Worker;
use crate::tasks::{ExecutorPolicy, TableConfig, TaskTable};
use crate::{Config, Error};

/// The most that Linux accepts in `pids.max`.
const MAX_PROCESSES: u64 = 4 * 1024 * 1024;
const QUEUED_ORDERS: usize = 1024;

/// A running agent. Dropping it stops the agent without waiting.
pub struct Agent {
    driver: Option<JoinHandle<Result<(), Error>>>,
    stop: oneshot::Sender<()>,
    registered: watch::Receiver<bool>,
}

impl Agent {
    /// Recovers the tasks of an earlier run, and starts to connect to the master.
    ///
    /// The program must call [`supervisor_main_if_requested`](crate::supervisor_main_if_requested).
    pub async fn start(config: Config) -> Result<Self, Error> {
        let masters = config.masters.clone();
        let gateway = config.gateway.clone();
        let host_check = HostCheck::of(&config);
        let (mut components, credential, listener) =
            tokio::task::spawn_blocking(move || prepare(config)).await??;
        // `shown` gives the credentials that the agent presents to a master.
        let dialer =
            Arc::new(Dialer::new(masters, credential.shown(), &components.identity.masters));
        components.images.dialer = Some(dialer.clone());
        let (has_registered, registered) = watch::channel(false);
        let mut driver = Driver::start(components, has_registered).await?;
        driver.start_health_checks(host_check).await;
        if let Some((gateway, listener)) = gateway.zip(listener) {
            gateway.serve(listener, driver.handle(dialer.clone()));
        }
        let (events, events_in) = mpsc::channel(QUEUED_ORDERS);
        let link = tokio::spawn(link::run(dialer, credential, events));
        let (stop, stopped) = oneshot::channel();
        let driver = Some(tokio::spawn(driver.run(link, events_in, stopped)));
        Ok(Self { driver, stop, registered })
    }

    /// Resolves once a master has accepted the agent, and never if the agent fails first.
    pub async fn registered(&self) {
        if self.registered.clone().wait_for(|&registered| registered).await.is_err() {
            pending().await
        }
    }

    /// Resolves, once, if the agent cannot go on. Losing the master is not a failure.
    pub async fn failed(&mut self) -> Error {
        let Some(driver) = &mut self.driver else { return pending().await };
        let outcome = driver.await;
        self.driver = None;
        match outcome {
            Ok(Ok(())) => pending().await,
            Ok(Err(error)) => error,
            Err(panic) => panic.into(),
        }
    }

    /// Stops the agent. Tasks keep running, unless the machine is shutting down or the agent is
    /// *embedded*, which means that it runs inside `allot dev` or `allot run --local`.
    pub async fn shutdown(self) {
        drop(self.stop);
        if let Some(driver) = self.driver
            && let Ok(Err(error)) = driver.await
        {
            warn!("{error}");
        }
    }
}

fn prepare(config: Config) -> Result<(Components, Credential, Option<TcpListener>), Error> {
    if !(1..=MAX_PROCESSES).contains(&config.max_processes) {
        let why = format!("use a number from 1 to {MAX_PROCESSES}");
        return Err(
            Invalid::value("--max-processes", &config.max_processes.to_string(), why).into()
        );
    }
    if config.max_output < MIN_OUTPUT {
        let given = allot_model::units::format_size(config.max_output);
        return Err(Invalid::value("--max-output", &given, "use at least 64KiB").into());
    }
    let hostname = match config.hostname.clone().map_or_else(detect::hostname, Ok) {
        // An embedded agent is alone with its master, so any hostname will do.
        Err(_) if config.embedded => "localhost".parse()?,
        hostname => hostname?,
    };
    let look_up = task_users::look_up(&config)?;

    free_space_for_state(&DataDir::at(config.data_dir.clone()));
    let mut state = State::open(&config.data_dir)?;
    let dir = DataDir::prepare(&config.data_dir, look_up.is_some())?;
    dir_location::check(&mut state, &dir)?;
    let State { store, identity, tasks, user_principals, .. } = state;
    let store = Arc::new(store);
    let credential = Credential::load(config.credentials.clone(), &identity, &hostname, &store)?;
    let conditions = Conditions::default();
    let current_users = task_users::follow(look_up, &config, &dir, &conditions)?;
    let users = current_users.borrow().clone();
    let ceiling = CgroupCeiling::read(&Mounts::read(), config.cgroup_root.as_deref());
    let resources =
        Hardware::detect(dir.root(), ceiling).offer(&config.resources, config.system_reserve)?;
    allot_model::check_overhead(&config.executor_overhead, resources.amounts())?;
    let address = config.gateway.as_ref().and_then(|gateway| gateway.listen_address());
    let listening = address.map(|address| gateway::listen(address, &tasks));
    let (listener, gateway_address) = listening.transpose()?.unzip();
    let cgroups = isolation::choose(&config, &identity.agent)?;
    let (containment_settings, containment) =
        containment::choose(&config, &dir, &users, &resources)?;
    let has_uncontained =
        tasks.iter().any(|(_, it)| !it.ended && it.in_executor.is_none() && !it.options.contained);
    dir.open_sandboxes(containment_settings.is_none() || has_uncontained)?;
    let mut features = Features::ALL;
    features.mounts = containment.contained;
    features.images = containment.contained && containment.why_no_images.is_empty();
    let info = AgentInfo {
        features,
        overhead: config.executor_overhead.clone(),
        id: identity.agent.clone(),
        hostname,
        resources,
        reservations: config.resources.reservations.clone(),
        attributes: Arc::new(config.attributes),
        isolation: cgroups.as_ref().map_or(Isolation::None, Layout::isolation),
        enforces: cgroups.as_ref().map(Layout::enforces).unwrap_or_default(),
        version: env!("CARGO_PKG_VERSION").into(),
        mesos_address: gateway_address,
        task_users: users.reported(),
        containment,
    };
    info!(
        "agent {} on {} offers {:#}; isolation: {}; limits enforced: {}; tasks are {}contained",
        info.id,
        info.hostname,
        info.resources,
        info.isolation,
        info.enforces,
        if containment_settings.is_some() { "" } else { "not " }
    );
    if !info.overhead.is_empty() {
        info!("executor overhead is {} for each task", info.overhead);
    }
    for (role, reserved) in &info.reservations {
        info!("of that, {reserved:#} is reserved for role {role}");
    }

    let table_config = TableConfig {
        boot_id: detect::boot_id(),
        cgroups: cgroups.clone(),
        enforces: info.enforces,
        executor_timeout: config.executor_timeout,
        own_uid: nix::unistd::geteuid().as_raw(),
        gateway_port: gateway_address.map_or(0, |address| address.port()),
        gateway_executors: config
            .gateway
            .as_ref()
            .map_or(ExecutorPolicy::NATIVE, |it| it.executor_policy()),
    };
    let table = TaskTable::recover(table_config, tasks, Vec::new());
    config.images.check()?;
    let cache = Cache::open(&dir.images(), config.images, config.disk_reserve, detect::boot_id())
        .map_err(Error::io("open", &dir.images()))?;
    let content = ContentCache::open(dir.content(), config.content_cache_size, config.disk_reserve)
        .map_err(Error::io("open", &dir.content()))?;
    let mut components = Components {
        images: Images::new(cache.clone(), content.clone()),
        volumes: Volumes::recover(&dir, &table)?,
        instance: host::random_id().parse()?,
        conditions,
        current_users,
        identity,
        user_principals,
        committer: Committer::new(store),
        table,
        hello: Hello {
            cgroups,
            embedded: config.embedded,
            pid: Some(std::process::id() as i32),
            disk_reserve: config.disk_reserve,
        },
        housekeeper: Housekeeper::new(
            config.agents_in_process,
            cache,
            content,
            Disk {
                dir: dir.clone(),
                keep_for: config.keep_sandboxes,
                reserve: config.disk_reserve,
                has_reserve_file: !config.embedded,
            },
        ),
        sandbox_worker: Worker::start(dir.clone())?,
        launcher: Launcher {
            dir,
            users,
            enforces: info.enforces,
            max_processes: config.max_processes,
            device_kinds: info.resources.devices().keys().cloned().collect(),
            max_output: config.max_output,
            master: config.credentials,
            master_addresses: Default::default(),
            gateway: config.gateway.map(|gateway| (gateway, info.clone())),
            embedded: config.embedded,
            containment_settings,
        },
        info,
    };
    recover_retired(&components.launcher.dir, &mut components.table, &mut components.housekeeper)?;
    Ok((components, credential, listener))
}

/// Finds the tasks that were retired before the agent started, by their sandboxes.
fn recover_retired(
    dir: &DataDir,
    table: &mut TaskTable,
    housekeeper: &mut Housekeeper,
) -> Result<(), Error> {
    for sandboxes::Found { task, modified, tenant } in sandboxes::recover(dir)? {
        // A stored tenant shows that the sandbox was retired even if there is a record, which may
        // be that of a later launch that was refused for its id.
        if table.has_ended(task.as_str()).is_none_or(|has_ended| has_ended && tenant.is_some()) {
            table.retired.insert(task.clone(), tenant.clone());
            housekeeper.keep(task, tenant, modified);
        }
    }
    Ok(())
}
