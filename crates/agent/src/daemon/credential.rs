//! The agent's own credential: exchanges the join token for it, stores it, and dials with it.
//!
//! The master always gives the same key the same credential, so an exchange that a crash
//! interrupted is simply repeated. An agent that has a credential never connects without TLS.

use std::sync::{Arc, Weak};
use std::time::Duration;

use allot_model::{ClusterId, Hostname, Invalid, JoinedAgent, Refusal, RefusalKind};
use allot_proto::v1::JoinAgentRequest;
use allot_proto::v1::access_client::AccessClient;
use allot_proto::{Credentials, Dialer, FindLeaderError, Leader, Token, refusal_of, root_cause};
use allot_store::Store;
use tokio::time::timeout;
use tracing::info;

use crate::Error;
use crate::daemon::state::{self, Identity};

/// A master that has just started may have many agents to admit.
const TIMEOUT: Duration = Duration::from_secs(30);

/// Why the agent did not reach a leader.
pub(crate) enum DialError {
    NoLeader(FindLeaderError),
    Fatal(Error),
}

impl From<FindLeaderError> for DialError {
    fn from(error: FindLeaderError) -> Self {
        match error {
            FindLeaderError::Refused(it) if it.kind == RefusalKind::Gone => {
                Self::Fatal(Error::Gone(it.message.escape_debug().to_string()))
            }
            error => Self::NoLeader(error),
        }
    }
}

pub(crate) struct Credential {
    /// What the operator configured: the join token, if there is one, and the CA.
    given: Credentials,
    own: Option<Token>,
    request: JoinAgentRequest,
    /// Weak, so that the store closes as soon as the driver has ended.
    store: Weak<Store>,
}

impl Credential {
    /// Fails if the token file or the CA file cannot be read.
    pub fn load(
        given: Credentials,
        identity: &Identity,
        hostname: &Hostname,
        store: &Arc<Store>,
    ) -> Result<Self, Error> {
        // A copied data directory has a new id, and must not use the original's credential.
        let own = state::credential(store)?
            .filter(|it| it.id() == JoinedAgent::credential_id(&identity.agent));
        let cluster = identity.membership.as_ref().map(|(cluster, _)| cluster.to_string());
        let request = JoinAgentRequest {
            key: identity.key.clone(),
            hostname: hostname.to_string(),
            cluster_id: cluster.unwrap_or_default(),
        };
        let credential = Self { given, own, request, store: Arc::downgrade(store) };
        // This only checks the files. They are read again for each connection.
        let _ = credential.shown().loaded()?;
        Ok(credential)
    }

    /// The agent's own credential if it has one, and otherwise the configured ones.
    pub fn shown(&self) -> Credentials {
        self.pinned().into_iter().fold(self.given.clone(), Credentials::with_token)
    }

    /// The agent's own credential. A CA that the operator has configured replaces the stored one.
    fn pinned(&self) -> Option<Token> {
        let own = self.own.clone()?;
        Some(self.given.pin(own.clone()).ok().filter(|it| it.pin().is_some()).unwrap_or(own))
    }

    pub fn key(&self) -> &[u8] {
        &self.request.key
    }

    pub fn set_cluster(&mut self, cluster: &ClusterId) {
        self.request.cluster_id = cluster.to_string();
    }

    /// Connects to the leader with the agent's own credential, first obtaining one if necessary.
    pub async fn dial(&mut self, dialer: &Dialer) -> Result<Leader, DialError> {
        let Some(own) = self.pinned() else { return self.join(dialer).await };
        match self.dial_with(own, dialer).await {
            Err(DialError::NoLeader(FindLeaderError::Refused(refusal)))
                if refusal.kind == RefusalKind::Unauthenticated && self.given.has_token() =>
            {
                self.join(dialer).await.map_err(|error| after(refusal, error))
            }
            outcome => outcome,
        }
    }

    async fn dial_with(&mut self, own: Token, dialer: &Dialer) -> Result<Leader, DialError> {
        dialer.set_credentials(self.given.clone().with_token(own.clone()));
        let leader = dialer.dial().await?;
        self.call(&leader, dialer).await?;
        self.keep(own).await.map_err(DialError::Fatal)?;
        Ok(leader)
    }

    async fn join(&mut self, dialer: &Dialer) -> Result<Leader, DialError> {
        let leader = dialer.dial_with(&self.given).await?;
        if !self.given.has_token() {
            return Ok(leader);
        }
        let text = self.call(&leader, dialer).await?;
        let untrusted = |why: Invalid| FindLeaderError::Untrusted { cause: why.to_string() };
        let own = text.parse().and_then(|it| self.given.pin(it)).map_err(untrusted)?;
        self.keep(own.clone()).await.map_err(DialError::Fatal)?;
        info!("this agent now has a credential of its own, and no longer needs the join token");
        self.dial_with(own, dialer).await
    }

    /// Asks the master for this agent's credential.
    async fn call(&self, leader: &Leader, dialer: &Dialer) -> Result<String, FindLeaderError> {
        let mut client = AccessClient::new(leader.channel());
        let error = match timeout(TIMEOUT, client.join_agent(self.request.clone())).await {
            Ok(Ok(answer)) => return Ok(answer.into_inner().credential),
            Ok(Err(status)) => {
                let cause = std::error::Error::source(&status).map(root_cause);
                let cause = cause.unwrap_or_else(|| status.message().into());
                let unreachable = FindLeaderError::Unreachable { cause };
                refusal_of(&status).map_or(unreachable, FindLeaderError::Refused)
            }
            Err(_) => FindLeaderError::Unreachable { cause: "it does not answer".into() },
        };
        dialer.pass_over(leader);
        Err(error)
    }

    /// Waits until the credential is on disk, so that a registered agent never needs its join
    /// token.
    async fn keep(&mut self, own: Token) -> Result<(), Error> {
        let is_stored = self.own.as_ref().is_some_and(|it| it.reveal() == own.reveal());
        if let Some(store) = self.store.upgrade().filter(|_| !is_stored) {
            let batch = state::put_credential(&own);
            tokio::task::spawn_blocking(move || store.commit(batch)).await??;
        }
        self.own = Some(own);
        Ok(())
    }
}

/// Combines two errors: why the credential was refused, and why joining again failed.
fn after(mut first: Refusal, second: DialError) -> DialError {
    match second {
        DialError::NoLeader(
            FindLeaderError::Refused(Refusal { message: cause, .. })
            | FindLeaderError::Untrusted { cause },
        ) => {
            first.message = format!("{} (joining again failed: {cause})", first.message);
            DialError::NoLeader(FindLeaderError::Refused(first))
        }
        other => other,
    }
}
