//! The operator's calls that take resources back: the revocation mode, and maintenance.

use std::time::Duration;

use allot_model::RevocationMode;
use allot_proto::v1::set_maintenance_request::{Action, Activate, Drain, Gone};
use allot_proto::{millis, v1 as api};

use super::{Client, Operator, Repeat, WAIT_TIMEOUT};
use crate::Error;

impl Operator {
    /// Sets whether work is revoked for waiting demand.
    pub async fn set_revocation(&self, mode: RevocationMode) -> Result<(), Error> {
        let request = api::SetRevocationRequest { mode: api::RevocationMode::from(mode).into() };
        self.wait(rpc!(Client::set_revocation, request)).await.map(drop)
    }

    /// Stops placing new tasks on these agents, named by hostname or id. Returns their ids.
    pub async fn cordon(
        &self,
        agents: &[impl AsRef<str>],
        reason: &str,
    ) -> Result<Vec<String>, Error> {
        self.maintain(agents, Action::Cordon(api::maintenance::Cordon {}), reason).await
    }

    /// Cordons these agents after `start_in`, and revokes the tasks that are still running
    /// `deadline` after that. Without a deadline, frameworks are asked to move their tasks, and the
    /// drain waits for them.
    ///
    /// If an agent already has a drain that starts and ends no later, that drain stays, so
    /// repeating the call is harmless. To postpone a drain or remove its deadline, activate the
    /// agent first.
    pub async fn drain(
        &self,
        agents: &[impl AsRef<str>],
        start_in: Duration,
        deadline: Option<Duration>,
        reason: &str,
    ) -> Result<Vec<String>, Error> {
        let drain =
            Drain { start_in_millis: millis(start_in), deadline_millis: deadline.map(millis) };
        self.maintain(agents, Action::Drain(drain), reason).await
    }

    /// Ends a cordon or a drain.
    pub async fn activate(
        &self,
        agents: &[impl AsRef<str>],
        reason: &str,
    ) -> Result<Vec<String>, Error> {
        self.maintain(agents, Action::Activate(Activate {}), reason).await
    }

    /// Marks these agents as permanently gone, and their tasks as lost. A connected agent requires
    /// `force`. It may fail with [`Error::CutOff`].
    pub async fn mark_gone(
        &self,
        agents: &[impl AsRef<str>],
        force: bool,
        reason: &str,
    ) -> Result<Vec<String>, Error> {
        self.maintain(agents, Action::Gone(Gone { force }), reason).await
    }

    async fn maintain(
        &self,
        agents: &[impl AsRef<str>],
        action: Action,
        reason: &str,
    ) -> Result<Vec<String>, Error> {
        let repeat = if matches!(action, Action::Gone(_)) { Repeat::Never } else { Repeat::Safe };
        let request = api::SetMaintenanceRequest {
            agents: agents.iter().map(|it| it.as_ref().into()).collect(),
            action: Some(action),
            reason: reason.into(),
        };
        Ok(self
            .0
            .call(repeat, WAIT_TIMEOUT, rpc!(Client::set_maintenance, request))
            .await?
            .agent_ids)
    }
}
