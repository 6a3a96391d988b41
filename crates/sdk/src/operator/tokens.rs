//! The operator's calls about tokens.

use std::time::Duration;

use allot_model::{Grant, Invalid};
use allot_proto::v1::access_client::AccessClient;
use allot_proto::{millis, v1 as api};

use super::{Operator, READ_TIMEOUT, Repeat, WAIT_TIMEOUT};
use crate::{Error, Token};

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

    /// Makes a token that pins the CA which this operator trusts. Its secret cannot be had again.
    /// It may fail with [`Error::CutOff`].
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

    /// Every token, without its secret.
    pub async fn tokens(&self) -> Result<Vec<api::TokenView>, Error> {
        let send = |channel| async move {
            AccessClient::new(channel).list_tokens(api::ListTokensRequest {}).await
        };
        Ok(self.0.call(Repeat::Safe, READ_TIMEOUT, send).await?.tokens)
    }

    /// Ends the token with this id now, and with it its streams.
    pub async fn revoke_token(&self, id: &str) -> Result<api::TokenView, Error> {
        self.end_token(id, None).await
    }

    /// Has the token with this id end after `span`, unless it ends sooner anyway.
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
