//! A framework's settings, and its first connection.

use std::sync::Arc;
use std::time::Duration;

use allot_model::scheduler::{DEFAULT_FAILOVER_TIMEOUT, FrameworkInfo, SubscribeMode};
use allot_model::{NoteKey, Quantities};
use allot_proto::{millis, v1};

use crate::shared::{self, Shared};
use crate::state::State;
use crate::{Credentials, Error, Framework, Operator, dial, link};

/// The settings of a framework that has not connected yet. Created by [`Framework::builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct FrameworkBuilder {
    name: String,
    roles: Vec<String>,
    failover_timeout: Duration,
    connect_timeout: Duration,
    claim: SubscribeMode,
    open_offers: bool,
    minimum_offer: Option<Quantities>,
    credentials: Option<Credentials>,
}

impl FrameworkBuilder {
    pub(crate) fn new(name: String) -> Self {
        Self {
            name,
            roles: Vec::new(),
            failover_timeout: DEFAULT_FAILOVER_TIMEOUT,
            connect_timeout: Duration::from_secs(1),
            claim: SubscribeMode::TakeOver,
            open_offers: false,
            minimum_offer: None,
            credentials: None,
        }
    }

    /// Adds a role that tasks can run in. A task that names no role runs in the first one.
    ///
    /// If no role is added, the framework gets the first role of its token, or else the role
    /// `default`.
    pub fn role(mut self, role: impl Into<String>) -> Self {
        self.roles.push(role.into());
        self
    }

    /// Sets how long the framework's tasks keep running while it is disconnected. After that, the
    /// master kills them and removes the framework. The default is a week, and the maximum is a
    /// year.
    pub fn failover_timeout(mut self, timeout: Duration) -> Self {
        self.failover_timeout = timeout;
        self
    }

    /// Sets how long [`connect`](Self::connect) keeps trying while no master answers. The default
    /// is one second. If masters answer but have no leader, it waits at least 15 seconds for an
    /// election.
    ///
    /// This applies only to the first connection. Afterwards the SDK reconnects for as long as it
    /// takes.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = timeout;
        self
    }

    /// Makes [`connect`](Self::connect) fail with [`Taken`](crate::RefusalKind::Taken) if a
    /// framework with this name exists. By default it takes that framework over.
    pub fn exclusive(mut self) -> Self {
        self.claim = SubscribeMode::Exclusive;
        self
    }

    /// Makes [`connect`](Self::connect) succeed only if a framework with this name exists and has
    /// this [note](Framework::set_note). Otherwise it fails with
    /// [`NotFound`](crate::RefusalKind::NotFound), and changes nothing at the master. This
    /// overrides [`exclusive`](Self::exclusive).
    pub fn successor(mut self, note: NoteKey) -> Self {
        self.claim = SubscribeMode::Successor(note);
        self
    }

    /// Asks for open offers in every role. As in Mesos, an open offer contains everything that is
    /// free on an agent, whether or not the framework has declared demand. [`Framework::suppress`]
    /// stops them.
    ///
    /// Prefer [declared demand](Framework::declare) where you can. The master sets resources aside
    /// (an earmark) only for declared demand that has waited long. And a framework that leaves an
    /// offer unused is served last on that agent for a while.
    pub fn open_offers(mut self) -> Self {
        self.open_offers = true;
        self
    }

    /// Sets the smallest open offer that the framework wants. The default is 0.01 cpus and 32 MiB.
    pub fn minimum_offer(mut self, minimum: Quantities) -> Self {
        self.minimum_offer = Some(minimum);
        self
    }

    /// Sets the token, and the CA with which masters are verified. The default is
    /// [`Credentials::from_env`].
    pub fn credentials(mut self, credentials: Credentials) -> Self {
        self.credentials = Some(credentials);
        self
    }

    /// Connects to `masters`, written as `host:port,host:port`.
    ///
    /// If a framework with this name exists, this instance takes it over, and the older instance is
    /// fenced: it gets a [`Superseded`](crate::RefusalKind::Superseded) error and can change
    /// nothing more. [`Framework::tasks`] then lists the inherited tasks, and the state of each
    /// arrives as an event.
    pub async fn connect(mut self, masters: &str) -> Result<Framework, Error> {
        let credentials = self.credentials.take().map_or_else(Credentials::from_env, Ok)?;
        if self.roles.is_empty() && credentials.has_token() {
            let identity = || async {
                Operator::connect_with(masters, credentials.clone()).await?.identity().await
            };
            let grant = dial::retry(self.connect_timeout, identity).await?;
            self.roles.extend(grant.and_then(|it| it.roles.first().map(ToString::to_string)));
        }
        let dialer = dial::dialer(masters, credentials)?;
        // Converting from the message applies the same validation as the master does.
        let info = FrameworkInfo::try_from(v1::FrameworkInfo {
            name: self.name,
            roles: self.roles,
            failover_timeout_millis: Some(millis(self.failover_timeout)),
        })?;
        let instance = uuid::Uuid::new_v4().simple().to_string().parse()?;
        let mut state = State::new(info.clone(), instance, self.claim, shared::now());
        if let Some(minimum) = self.minimum_offer {
            state.set_minimum(minimum)?;
        }
        if self.open_offers {
            state.revive(info.roles.clone())?;
        }
        let shared = Arc::new(Shared::new(state));
        let (thread, ready) = link::start(shared.clone(), dialer.clone(), self.connect_timeout)?;
        match ready.await {
            Ok(id) => Ok(Framework { shared, dialer, thread, id, info }),
            Err(_) => Err(thread.join().await.err().unwrap_or_else(Error::thread_stopped)),
        }
    }
}
