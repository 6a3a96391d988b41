//! The operator's calls about secrets.

use allot_model::{Principal, SecretName, TaskTemplate};
use allot_proto::v1::{self as api, secrets_client::SecretsClient};

use super::{Operator, all_pages};
use crate::Error;

/// Whose secret a call is about.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum SecretOwner {
    /// The principal of this operator's token.
    #[default]
    Own,
    /// Another principal. Only an admin may name one.
    Principal(Principal),
    /// Nobody, as for a secret that was set before the cluster had credentials.
    Nobody,
}

impl SecretOwner {
    pub(super) fn text(&self) -> String {
        match self {
            Self::Own => String::new(),
            Self::Principal(principal) => principal.to_string(),
            Self::Nobody => "-".into(),
        }
    }
}

impl Operator {
    /// Adds a secret or replaces its value, which nobody can read back. Tasks that are launched
    /// later get the new value.
    pub async fn set_secret(
        &self,
        owner: &SecretOwner,
        name: &SecretName,
        value: impl AsRef<[u8]>,
    ) -> Result<api::SecretView, Error> {
        allot_model::SecretValue::new(&value).validate()?;
        let value = value.as_ref().to_vec();
        let request = api::SetSecretRequest { name: name.to_string(), owner: owner.text(), value };
        self.wait(rpc!(SecretsClient::set_secret, request)).await
    }

    /// This operator's own secrets, or all of them for an admin, without their values.
    pub async fn secrets(&self) -> Result<Vec<api::SecretView>, Error> {
        let fetch =
            |page| self.read(rpc!(SecretsClient::list_secrets, api::ListSecretsRequest { page }));
        all_pages(fetch, |it| (it.secrets, it.next_page_token)).await
    }

    /// Removes a secret. Tasks that are running keep its value. It may fail with [`Error::CutOff`].
    pub async fn remove_secret(
        &self,
        owner: &SecretOwner,
        name: &SecretName,
    ) -> Result<api::SecretView, Error> {
        let request = api::RemoveSecretRequest { name: name.to_string(), owner: owner.text() };
        self.once(rpc!(SecretsClient::remove_secret, request)).await
    }

    /// Fails if the owner's task could not get its secrets now. A task without any needs no call.
    #[doc(hidden)]
    pub async fn check_secrets(
        &self,
        owner: &SecretOwner,
        task: &TaskTemplate,
    ) -> Result<(), Error> {
        if task.secret_names().next().is_none() {
            return Ok(());
        }
        let request = api::CheckSecretsRequest {
            owner: owner.text(),
            secrets: task.secrets.iter().cloned().map(Into::into).collect(),
            login: task.image.as_ref().and_then(|image| Some(image.login.as_ref()?.to_string())),
        };
        self.read(rpc!(SecretsClient::check_secrets, request)).await.map(drop)
    }
}
