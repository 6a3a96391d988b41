//! The operator's calls about tokens.

use std::time::Duration;

use allot_model::{Grant, Invalid, Principal};
use allot_proto::v1::access_client::AccessClient;
use allot_proto::{millis, v1 as api};

use super::{Operator, all_pages};
use crate::{Error, Token};

fn malformed(why: Invalid) -> Error {
    Error::Internal(format!("the master sent a malformed answer: {why}"))
}

impl Operator {
    /// What this operator's token allows. `None` if the master has no credentials.
    pub async fn identity(&self) -> Result<Option<Grant>, Error> {
        let identity =
            self.read(rpc!(AccessClient::get_identity, api::GetIdentityRequest {})).await?;
        identity.grant.map(Grant::try_from).transpose().map_err(malformed)
    }

    /// Creates a token that pins the CA which this operator trusts. Its secret cannot be retrieved
    /// later. It may fail with [`Error::CutOff`].
    pub async fn create_token(
        &self,
        grant: Grant,
        expires_in: Option<Duration>,
    ) -> Result<Token, Error> {
        let grant = Some(grant.checked()?.into());
        let request = api::CreateTokenRequest { grant, expires_in_millis: expires_in.map(millis) };
        let made = self.once(rpc!(AccessClient::create_token, request)).await?;
        Ok(self.0.dialer.credentials().pin(made.token.parse().map_err(malformed)?)?)
    }

    /// Every token, without its secret. The agents' own credentials are left out.
    pub async fn tokens(&self) -> Result<Vec<api::TokenView>, Error> {
        Ok(self.read(rpc!(AccessClient::list_tokens, api::ListTokensRequest {})).await?.tokens)
    }

    /// The credential of every agent that has joined, without its secret.
    pub async fn agent_credentials(&self) -> Result<Vec<api::TokenView>, Error> {
        let request = |page| api::ListAgentCredentialsRequest { page };
        let fetch = |page| self.read(rpc!(AccessClient::list_agent_credentials, request(page)));
        all_pages(fetch, |it| (it.credentials, it.next_page_token)).await
    }

    /// Revokes the principal's tokens, and removes its frameworks, tasks and jobs. Returns once
    /// that is stored. Each task's grace period is capped at `grace`.
    pub async fn shut_out_principal(
        &self,
        principal: &Principal,
        grace: Duration,
    ) -> Result<api::ShutOutPrincipalResponse, Error> {
        let principal = principal.to_string();
        let request = api::ShutOutPrincipalRequest { principal, grace_millis: Some(millis(grace)) };
        self.wait(rpc!(AccessClient::shut_out_principal, request)).await
    }

    /// Marks the agents with these full ids or hostnames as gone, and revokes their credentials.
    /// Unless `keep_join_tokens` is set, it also revokes the join tokens with which they could
    /// rejoin.
    pub async fn shut_out_agents(
        &self,
        agents: &[String],
        keep_join_tokens: bool,
        reason: &str,
    ) -> Result<api::ShutOutAgentsResponse, Error> {
        let reason = reason.into();
        let request = api::ShutOutAgentsRequest { agents: agents.into(), reason, keep_join_tokens };
        self.wait(rpc!(AccessClient::shut_out_agents, request)).await
    }

    /// Revokes the token with this id now, and closes the streams that use it.
    pub async fn revoke_token(&self, id: &str) -> Result<api::TokenView, Error> {
        let request = api::EndTokenRequest { id: id.into(), expires_in_millis: None };
        self.wait(rpc!(AccessClient::end_token, request)).await
    }

    /// Makes the token with this id expire after `span`, unless it already expires sooner.
    pub async fn expire_token(&self, id: &str, span: Duration) -> Result<api::TokenView, Error> {
        let request = api::EndTokenRequest { id: id.into(), expires_in_millis: Some(millis(span)) };
        self.wait(rpc!(AccessClient::end_token, request)).await
    }
}
