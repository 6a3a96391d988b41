//! The encrypted secrets, and whether a task's discovery token is valid.

use std::sync::Arc;

use allot_model::{OfferId, Principal, SecretName, SecretRecord, TaskId};

use super::Cluster;
use super::listings::{after, page};
use crate::views::{Page, PageRequest};

impl Cluster {
    pub fn secret(
        &self,
        owner: Option<&Principal>,
        name: &SecretName,
    ) -> Option<Arc<SecretRecord>> {
        self.state.secrets().get(owner, name).cloned()
    }

    /// The secrets of the principal `only`, or else all.
    pub fn list_secrets(
        &self,
        only: Option<&Principal>,
        request: &PageRequest,
    ) -> Page<Arc<SecretRecord>> {
        let secrets = self.state.secrets();
        let view = |_: &&String, secret: &Arc<SecretRecord>| Some(secret.clone());
        match only {
            Some(_) => page(secrets.of(only, &request.token), request, view),
            None => page(after(&secrets.by_path, request), request, view),
        }
    }

    /// Whether the task that was launched on this offer is live, and its owner is not shut out.
    pub fn may_read_discovery(&self, id: &TaskId, offer: OfferId) -> bool {
        let Some(task) = self.state.tasks().get(id) else { return false };
        let owner = task.record.principal.as_ref();
        let is_shut_out = owner.is_some_and(|it| self.state.principals().shut_out.contains(it));
        task.record.offer == offer && !task.state().is_ended() && !is_shut_out
    }
}
