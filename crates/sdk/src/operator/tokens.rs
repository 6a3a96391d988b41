//! The operator's calls about tokens.

use std::time::Duration;

use allot_model::{Grant, Invalid, Principal, limits};
use allot_proto::v1::access_client::AccessClient;
use allot_proto::{Channel, millis, v1 as api};

use super::{Operator, READ_TIMEOUT, Repeat, WAIT_TIMEOUT};
use crate::{Error, Token};

fn client(channel: Channel) -> AccessClient<Channel> {
    AccessClient::new(channel).max_decoding_message_size(limits::WIRE_BYTES)
}

fn malformed(why: Invalid) -> Error {
    Error::Internal(format!("the master sent a malformed answer: {why}"))
}

impl Operator {
    /// What this operator's token allows. `None` if the master has no credentials.
    pub async fn identity(&self) -> Result<Option<Grant>, Error> {
        let send = |channel| async move {
            AccessClient::new(channel).get_identity(api::GetIdentityRequest {}).await
        };
        let identity = self.0.call(Repeat::Safe, READ_TIMEOUT, send).await?;
        identity.grant.map(Grant::try_from).transpose().map_err(malformed)
    }

    /// Creates a token that pins the CA which this operator trusts. Its secret cannot be retrieved
    /// later. It may fail with [`Error::CutOff`].
    pub async fn create_token(
        &self,
        grant: Grant,
        expires_in: Option<Duration>,
    ) -> Result<Token, Error> {
        let request = &api::CreateTokenRequest {
            grant: Some(grant.checked()?.into()),
            expires_in_millis: expires_in.map(millis),
        };
        let send =
            |channel| async move { AccessClient::new(channel).create_token(request.clone()).await };
        let made = self.0.call(Repeat::Never, WAIT_TIMEOUT, send).await?;
        Ok(self.0.dialer.credentials().pin(made.token.parse().map_err(malformed)?)?)
    }

    /// Every token, without its secret. The agents' own credentials are left out.
    pub async fn tokens(&self) -> Result<Vec<api::TokenView>, Error> {
        let send = |channel| async move {
            AccessClient::new(channel).list_tokens(api::ListTokensRequest {}).await
        };
        Ok(self.0.call(Repeat::Safe, READ_TIMEOUT, send).await?.tokens)
    }

    /// The credential of every agent that has joined, without its secret.
    pub async fn agent_credentials(&self) -> Result<Vec<api::TokenView>, Error> {
        let (mut all, mut request) = (Vec::new(), api::ListAgentCredentialsRequest::default());
        loop {
            let asked = &request;
            let send = |channel| async move {
                AccessClient::new(channel).list_agent_credentials(asked.clone()).await
            };
            let page = self.0.call(Repeat::Safe, READ_TIMEOUT, send).await?;
            all.extend(page.credentials);
            if page.next_page_token.is_empty() {
                return Ok(all);
            }
            request.page = Some(api::Page { size: 0, token: page.next_page_token });
        }
    }

    /// Revokes the principal's tokens, and removes its frameworks, tasks and jobs. Returns once
    /// that is stored. Each task's grace period is capped at `grace`.
    pub async fn shut_out_principal(
        &self,
        principal: &Principal,
        grace: Duration,
    ) -> Result<api::ShutOutPrincipalResponse, Error> {
        let request = &api::ShutOutPrincipalRequest {
            principal: principal.to_string(),
            grace_millis: Some(millis(grace)),
        };
        let send =
            |channel| async move { client(channel).shut_out_principal(request.clone()).await };
        self.0.call(Repeat::Safe, WAIT_TIMEOUT, send).await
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
        let request = &api::ShutOutAgentsRequest {
            agents: agents.into(),
            reason: reason.into(),
            keep_join_tokens,
        };
        let send = |channel| async move { client(channel).shut_out_agents(request.clone()).await };
        self.0.call(Repeat::Safe, WAIT_TIMEOUT, send).await
    }

    /// Revokes the token with this id now, and closes the streams that use it.
    pub async fn revoke_token(&self, id: &str) -> Result<api::TokenView, Error> {
        self.end_token(id, None).await
    }

    /// Makes the token with this id expire after `span`, unless it already expires sooner.
    pub async fn expire_token(&self, id: &str, span: Duration) -> Result<api::TokenView, Error> {
        self.end_token(id, Some(millis(span))).await
    }

    async fn end_token(
        &self,
        id: &str,
        expires_in_millis: Option<u64>,
    ) -> Result<api::TokenView, Error> {
        let send = |channel| async move {
            AccessClient::new(channel)
                .end_token(api::EndTokenRequest { id: id.into(), expires_in_millis })
                .await
        };
        self.0.call(Repeat::Safe, WAIT_TIMEOUT, send).await
    }
}
