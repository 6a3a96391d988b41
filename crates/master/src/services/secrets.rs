//! The `Secrets` service. No call returns a value.

use std::sync::Arc;

use allot_core::Command;
use allot_core::views::PageRequest;
use allot_model::{
    AssignedSecrets, Invalid, Principal, Refusal, SecretName, SecretRecord, SecretRef, SecretValue,
    TokenKind, limits, unknown_secret,
};
use allot_proto::v1::{self, secrets_server::Secrets};
use tonic::{Request, Response, Status};

use super::{Answer, invalid, owner_in};
use crate::access::{Caller, wall_clock};
use crate::engine_handle::EngineHandle;
use crate::secrets::Delivery;

#[derive(Clone)]
pub(crate) struct SecretsService {
    engine: EngineHandle,
    delivery: Arc<Delivery>,
}

fn principal_of(caller: &Caller) -> Option<Principal> {
    caller.grant().map(|it| it.principal.clone())
}

impl SecretsService {
    /// The size limit of a request. A value that is a little too large gets a clearer error.
    pub(crate) const REQUEST_BYTES: usize = 2 * limits::SECRET_BYTES;

    pub(crate) fn new(engine: EngineHandle, delivery: Arc<Delivery>) -> Self {
        Self { engine, delivery }
    }

    /// The owner's secret that holds `USER:PASSWORD` for a registry.
    pub(crate) async fn login(
        &self,
        owner: Option<Principal>,
        name: SecretName,
    ) -> Result<SecretValue, Status> {
        let opened = self.open(owner, false, Vec::new(), Some(name)).await?;
        opened.login.ok_or_else(|| Status::internal("the login was not decrypted"))
    }

    /// What a task of `owner` would get now. `is_for_other` says that an admin acts for the owner.
    async fn open(
        &self,
        owner: Option<Principal>,
        is_for_other: bool,
        secrets: Vec<SecretRef>,
        login: Option<SecretName>,
    ) -> Result<AssignedSecrets, Status> {
        let names = secrets.iter().map(|it| (it.name.clone(), "secrets"));
        let names: Vec<_> = names.chain(login.clone().map(|it| (it, "image_login"))).collect();
        let records = self.engine.read(move |at| {
            let find = |(name, field): &(SecretName, &'static str)| {
                let unknown = || unknown_secret(owner.as_ref(), name, is_for_other).about(field);
                at.core.secret(owner.as_ref(), name).ok_or_else(|| Refusal::from(unknown()))
            };
            names.iter().map(find).collect::<Result<Vec<_>, _>>()
        });
        self.delivery.open(&records.await?, &secrets, login.as_ref()).map_err(invalid)
    }

    fn view(&self, secret: &SecretRecord) -> v1::SecretView {
        v1::SecretView {
            name: secret.name.to_string(),
            owner: secret.owner.as_ref().map(ToString::to_string).unwrap_or_default(),
            set_unix_micros: secret.set_at.as_micros(),
            key_id: secret.key_id.clone(),
            has_key: self.delivery.keyring.has_key_of(secret),
        }
    }
}

#[tonic::async_trait]
impl Secrets for SecretsService {
    async fn set_secret(&self, request: Request<v1::SetSecretRequest>) -> Answer<v1::SecretView> {
        let caller = Caller::of(&request)?;
        let v1::SetSecretRequest { name, owner, value } = request.into_inner();
        let name = name.parse().map_err(invalid)?;
        let owner = owner_in(&caller, &owner, "secrets")?;
        let value = SecretValue::new(value);
        value.validate().map_err(invalid)?;
        let secret = self.delivery.keyring.encrypt(owner, name, &value, wall_clock());
        let secret = secret.ok_or_else(|| {
            Status::failed_precondition("this master has no port, and so keeps no secrets")
        })?;
        let view = self.view(&secret);
        let bytes = secret.ciphertext.len();
        // Every launch waits for earlier writes, so secrets share their principal's budget for notes.
        self.engine.pace_notes(1, bytes).await;
        self.engine.command(caller.on_behalf(Command::SetSecret(Arc::new(secret))), bytes).await?;
        Ok(Response::new(view))
    }

    async fn list_secrets(
        &self,
        request: Request<v1::ListSecretsRequest>,
    ) -> Answer<v1::ListSecretsResponse> {
        let caller = Caller::of(&request)?;
        let only = caller.grant().filter(|it| it.kind != TokenKind::Admin);
        let only = only.map(|it| it.principal.clone());
        let v1::Page { size, token } = request.into_inner().page.unwrap_or_default();
        let page = PageRequest { size: size as usize, token };
        let page =
            self.engine.read(move |at| Ok(at.core.list_secrets(only.as_ref(), &page))).await?;
        Ok(Response::new(v1::ListSecretsResponse {
            secrets: page.items.iter().map(|it| self.view(it)).collect(),
            next_page_token: page.next.unwrap_or_default(),
        }))
    }

    async fn remove_secret(
        &self,
        request: Request<v1::RemoveSecretRequest>,
    ) -> Answer<v1::SecretView> {
        let caller = Caller::of(&request)?;
        let v1::RemoveSecretRequest { name, owner } = request.into_inner();
        let name = name.parse().map_err(invalid)?;
        let owner = owner_in(&caller, &owner, "secrets")?;
        match self
            .engine
            .command(caller.on_behalf(Command::RemoveSecret { owner, name }), 0)
            .await?
        {
            allot_core::Done::Secret(removed) => Ok(Response::new(self.view(&removed))),
            other => Err(super::unexpected_answer(&other)),
        }
    }

    async fn check_secrets(
        &self,
        request: Request<v1::CheckSecretsRequest>,
    ) -> Answer<v1::CheckSecretsResponse> {
        let caller = Caller::of(&request)?;
        let v1::CheckSecretsRequest { owner, secrets, login } = request.into_inner();
        let owner = owner_in(&caller, &owner, "secrets")?;
        Invalid::unless_within("secrets", secrets.len(), limits::TASK_SECRETS).map_err(invalid)?;
        let secrets = secrets.into_iter().map(TryInto::try_into).collect::<Result<_, _>>();
        let login = login.map(|it| it.parse()).transpose().map_err(invalid)?;
        let is_for_other = owner != principal_of(&caller);
        self.open(owner, is_for_other, secrets.map_err(invalid)?, login).await?;
        Ok(Response::new(v1::CheckSecretsResponse {}))
    }
}
