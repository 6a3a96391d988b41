//! Each principal's secrets. The core holds them encrypted, and has no key.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use allot_model::records::{Record, RecordKey};
use allot_model::{Invalid, Principal, Refusal, RefusalKind, SecretName, SecretRecord, limits};

use super::State;

#[derive(Default)]
pub(crate) struct Secrets {
    /// By [`SecretRecord::path`], so one owner's secrets are next to each other.
    pub by_path: BTreeMap<String, Arc<SecretRecord>>,
}

impl Secrets {
    pub fn get(&self, owner: Option<&Principal>, name: &SecretName) -> Option<&Arc<SecretRecord>> {
        self.by_path.get(&SecretRecord::path(owner, name))
    }

    pub fn put(&mut self, secret: Arc<SecretRecord>) {
        self.by_path.insert(SecretRecord::path(secret.owner.as_ref(), &secret.name), secret);
    }

    /// The owner's secrets whose paths come after `after`.
    pub fn of(
        &self,
        owner: Option<&Principal>,
        after: &str,
    ) -> impl Iterator<Item = (&String, &Arc<SecretRecord>)> {
        let prefix = format!("{}/", owner.map_or("", Principal::as_str));
        let later = self.by_path.range::<str, _>((Excluded(after.max(&prefix)), Unbounded));
        later.take_while(move |(path, _)| path.starts_with(&prefix))
    }
}

impl State {
    /// Adds or replaces a secret, within its owner's limits.
    pub fn set_secret(&mut self, secret: Arc<SecretRecord>) -> Result<(), Invalid> {
        let own = self.secrets.of(secret.owner.as_ref(), "").map(|(_, it)| it);
        let all = own.filter(|it| it.name != secret.name).chain([&secret]);
        let sizes: Vec<_> = all.map(|it| it.ciphertext.len()).collect();
        let what = "bytes in the secrets of one owner";
        Invalid::unless_within("secrets of one owner", sizes.len(), limits::SECRETS)
            .and(Invalid::unless_within(what, sizes.iter().sum(), limits::ALL_SECRETS_BYTES))
            .map_err(|why| Invalid::new(format!("{why}; remove those that are not used")))?;
        self.secrets.put(secret.clone());
        self.gate.put(Record::Secret(secret));
        Ok(())
    }

    pub fn remove_secret(
        &mut self,
        owner: Option<Principal>,
        name: SecretName,
    ) -> Result<Arc<SecretRecord>, Refusal> {
        let Some(removed) = self.secrets.by_path.remove(&SecretRecord::path(owner.as_ref(), &name))
        else {
            let message = format!("there is no secret named {name}; see `allot secret list`");
            return Err(Refusal::new(RefusalKind::NotFound, message));
        };
        self.gate.delete(RecordKey::Secret(owner, name));
        Ok(removed)
    }
}
