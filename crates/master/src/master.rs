//! Starts a master, alone or in a group, and stops its parts in order.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use allot_proto::Credentials;
use allot_store::{Sink, Store};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tracing::{info, warn};

use crate::access::{Caller, TokenCache};
use crate::archive::Keeper;
use crate::content::ContentStore;
use crate::credential_files::CredentialFiles;
use crate::in_process::InProcessConnector;
use crate::leader_term::LeaderTerm;
use crate::replication::{self, Group, Network};
use crate::router::MasterRouter;
use crate::secrets::Delivery;
use crate::services::Records;
use crate::tls::Tls;
use crate::{Config, Error, FORMAT, leadership, server};

/// How long a shutdown waits for clients to read their last messages, and for the last sync.
const CONNECTION_DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
const DISK_TIMEOUT: Duration = Duration::from_secs(30);

/// A master that is serving. Dropping it stops it without waiting.
#[derive(Debug)]
pub struct Master {
    address: SocketAddr,
    in_process_credentials: Credentials,
    failures: mpsc::UnboundedReceiver<Error>,
    /// Dropping this sender stops the `lifecycle` task.
    running: oneshot::Sender<()>,
    lifecycle: JoinHandle<()>,
    server: JoinHandle<()>,
}

pub(crate) async fn blocking<T: Send + 'static>(
    call: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(call).await.map_err(|error| Error::Internal(error.to_string()))?
}

impl Master {
    /// Loads the cluster from the data directory, or creates a new one, and serves it. A member of
    /// a group returns as soon as it is listening, without waiting for a leader.
    pub async fn start(config: Config) -> Result<Self, Error> {
        Self::start_with_sink(config, |store| store).await
    }

    /// As [`Master::start`], but a single master writes through the sink that `wrap` returns. Tests
    /// use this to slow down or break the disk.
    pub async fn start_with_sink<S: Sink>(
        config: Config,
        wrap: impl FnOnce(Arc<Store>) -> S + Send + 'static,
    ) -> Result<Self, Error> {
        config.check()?;
        let users = config.users().look_up("--allow-users").map_err(Error::Users)?.and_own();
        let credentials = config.credentials.as_deref().map(CredentialFiles::load).transpose()?;
        let tls = config.credentials.as_deref().map(Tls::load).transpose()?;
        let dir = config.data_dir.clone();
        let keep_content = config.keep_content;
        let (store, entries, content) = blocking(move || {
            let store = Store::open(&dir, FORMAT)?;
            let entries = store.entries()?;
            Ok((Arc::new(store), entries, ContentStore::open(&dir, keep_content)?))
        })
        .await?;
        let delivery = Delivery::new(&config, credentials.as_ref(), tls.clone())?;
        let token_cache = Arc::new(TokenCache::new(credentials.as_ref()));
        token_cache.reset(&entries);
        // Bind after opening the store, whose lock waits for a previous master that is still
        // exiting.
        let bound = config.has_port.then(|| server::bind(config.listen)).transpose()?;
        let address = bound.as_ref().map_or(config.listen, |(_, address)| *address);
        let config = Arc::new(config);
        let (fail, failures) = mpsc::unbounded_channel();
        let (running, stop) = oneshot::channel();
        let (serving, stop_serving) = oneshot::channel::<()>();

        let is_alone = config.peers.is_empty() && !replication::is_member(&entries);
        let (settings, locked) = (config.clone(), store.clone());
        let start_keeper = move || Keeper::start(&settings, locked, is_alone);
        let keeper = if config.has_archive { Some(blocking(start_keeper).await?) } else { None };
        let archive = keeper.as_ref().map(|it| it.archive.clone());
        archive.iter().for_each(|archive| archive.observe_all(&entries));
        let stop_keeper = async move {
            if let Some(keeper) = keeper {
                keeper.stop().await;
            }
        };
        let (routes, lifecycle) = if is_alone {
            let router = MasterRouter::new(
                config.clone(),
                credentials.as_ref(),
                token_cache.clone(),
                delivery.clone(),
                archive.clone(),
                content,
                None,
            )
            .await?;
            let settings = config.clone();
            let metrics = router.metrics.clone();
            let sink = token_cache.wrap_sink(wrap(store.clone()));
            let sink = archive.clone().unwrap_or_default().wrap_sink(sink);
            let archive = archive.map(|it| (it, true));
            let entries = replication::without_raft_keys(entries);
            let (mut leader_term, engine) = blocking(move || {
                LeaderTerm::start(&settings, metrics, delivery, archive, entries, sink)
            })
            .await?;
            let leader = config.advertise.clone().unwrap_or_else(|| address.to_string());
            router.lead(engine, leader, Records::Local(Arc::downgrade(&store))).await;
            let fail = fail.clone();
            let lifecycle = async move {
                tokio::select! {
                    failure = leader_term.failed() => drop(fail.send(failure)),
                    _ = stop => {}
                }
                drop(serving);
                leader_term.stop().await;
                stop_keeper.await;
                drop(store);
            };
            (router.routes(), tokio::spawn(lifecycle))
        } else {
            let settings = config.clone();
            let failures = fail.clone();
            let tokens = token_cache.clone();
            let files = (archive.clone(), content.clone());
            let network = Network::new(tls.clone(), config.users(), delivery.keyring.clone());
            let (group, own) = blocking(move || {
                Group::open(&settings, network, store, &entries, tokens, files, failures)
            })
            .await?;
            let router = MasterRouter::new(
                config.clone(),
                credentials.as_ref(),
                token_cache,
                delivery,
                archive,
                content,
                Some(group.clone()),
            )
            .await?;
            let routes = router.routes();
            let fail = fail.clone();
            let lifecycle = async move {
                let outcome = tokio::select! {
                    failure = group.clone().run(own) => Err(failure),
                    outcome = leadership::run(&group, &router, stop) => outcome,
                };
                outcome.err().into_iter().for_each(|failure| drop(fail.send(failure)));
                router.follow().await;
                group.shutdown().await;
                stop_keeper.await;
                drop(serving);
            };
            (routes, tokio::spawn(lifecycle))
        };
        let in_process_credentials = Credentials::within_master(Arc::new(InProcessConnector {
            services: routes.clone(),
            caller: Caller::default(),
            runtime: Handle::current(),
        }));
        let server = tokio::spawn(async move {
            if let Some((listener, _)) = bound {
                let stop = async { drop(stop_serving.await) };
                server::Server::new(tls, users, routes).run(listener, stop).await;
            }
        });
        if config.is_exposed() {
            warn!("no authentication: whoever reaches this port can run commands on every agent");
        }
        if config.has_port {
            info!("listening on {address}");
        }
        Ok(Self { address, in_process_credentials, failures, running, lifecycle, server })
    }

    /// The address that is listened on, with its real port.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Credentials that connect an agent or the SDK to this master in-process, whatever address
    /// they are given. They work only if the master itself has no credentials.
    pub fn in_process_credentials(&self) -> Credentials {
        self.in_process_credentials.clone()
    }

    /// Resolves only if the master has stopped on an error. Safe to cancel.
    pub async fn failed(&mut self) -> Error {
        match self.failures.recv().await {
            Some(error) => error,
            None => Error::Internal("the master has already stopped".into()),
        }
    }

    /// Ends every stream, stores what is pending, and frees the port and the data directory.
    /// Tasks keep running.
    pub async fn shutdown(mut self) {
        drop(self.running);
        if timeout(DISK_TIMEOUT, &mut self.lifecycle).await.is_err() {
            warn!("the disk has not answered for {DISK_TIMEOUT:?}; stopping without it");
        }
        // A client that does not read, or that watches the health service, would never disconnect.
        if timeout(CONNECTION_DRAIN_TIMEOUT, &mut self.server).await.is_err() {
            self.server.abort();
            let _ = (&mut self.server).await;
        }
    }
}
