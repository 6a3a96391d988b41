//! Adds a task's secrets and its discovery token to its launch.
//!
//! The engine's thread only looks the encrypted records up. They are decrypted when the agent's
//! connection takes the launch, so that large secrets cannot slow the core, and no value waits in
//! a queue.

use std::sync::Arc;

use allot_core::Cluster;
use allot_model::agent::{Assignment, Order};
use allot_model::{
    AssignedSecrets, DiscoveryAccess, Invalid, SecretName, SecretRecord, SecretRef, SecretValue,
    limits,
};

use super::Keyring;
use crate::access::task_token;
use crate::credential_files::CredentialFiles;
use crate::tls::Tls;
use crate::{Config, Error};

pub(crate) struct Delivery {
    pub keyring: Arc<Keyring>,
    tls: Option<Arc<Tls>>,
    /// Tasks cannot reach a master without a port, so they get no token for it.
    has_port: bool,
}

/// A launch in an agent's send queue.
pub(crate) struct PendingLaunch {
    pub assignment: Box<Assignment>,
    records: Vec<Arc<SecretRecord>>,
    delivery: Arc<Delivery>,
}

impl PendingLaunch {
    pub(crate) fn new(
        assignment: Box<Assignment>,
        cluster: &Cluster,
        delivery: Arc<Delivery>,
    ) -> Self {
        let owner = assignment.origin.as_ref().and_then(|it| it.principal.as_ref());
        let names = assignment.task.secret_names();
        let records = names.filter_map(|name| cluster.secret(owner, name)).collect();
        Self { assignment, records, delivery }
    }

    /// If a secret cannot be delivered, the order says why, and the agent fails the task.
    pub(crate) fn into_order(self) -> Order {
        let Self { mut assignment, records, delivery } = self;
        let task = &assignment.task;
        let login = task.image.as_ref().and_then(|image| image.login.as_ref());
        let mut secrets = delivery.open(&records, &task.secrets, login).unwrap_or_else(|why| {
            AssignedSecrets { failure: Some(why.to_string()), ..AssignedSecrets::default() }
        });
        secrets.discovery = delivery.discovery_access(&assignment);
        assignment.secrets = secrets;
        Order::Launch(assignment)
    }
}

impl Delivery {
    pub(crate) fn new(
        config: &Config,
        files: Option<&CredentialFiles>,
        tls: Option<Arc<Tls>>,
    ) -> Result<Arc<Self>, Error> {
        let keyring = Arc::new(Keyring::load(config, files)?);
        Ok(Arc::new(Self { keyring, tls, has_port: config.has_port }))
    }

    /// Decrypts the secrets of one task, and checks that each suits its use. `records` are those of
    /// the task's owner.
    pub(crate) fn open(
        &self,
        records: &[Arc<SecretRecord>],
        secrets: &[SecretRef],
        login: Option<&SecretName>,
    ) -> Result<AssignedSecrets, Invalid> {
        let decrypt = |name: &SecretName| {
            let record = records.iter().find(|it| it.name == *name);
            let removed = || Invalid::new(format!("secret {name} has just been removed"));
            self.keyring.decrypt(record.ok_or_else(removed)?)
        };
        let mut opened = AssignedSecrets::default();
        let mut bytes = 0;
        for secret in secrets {
            let value = decrypt(&secret.name).map_err(|why| why.about("secrets"))?;
            bytes += value.bytes().len();
            let what = "bytes in the secrets of one task";
            Invalid::unless_within(what, bytes, limits::TASK_SECRET_BYTES)
                .map_err(|why| why.about("secrets"))?;
            if secret.variable.is_some() {
                value.as_variable(&secret.name)?;
            }
            opened.values.insert(secret.name.clone(), value);
        }
        if let Some(name) = login {
            let value = decrypt(name).map_err(|why| why.about("image_login"))?;
            if value.as_login().is_none() {
                let why = format!("secret {name} is not a login; set it to USER:PASSWORD");
                return Err(Invalid::new(why).about("image_login"));
            }
            opened.login = Some(value);
        }
        Ok(opened)
    }

    fn discovery_access(&self, assignment: &Assignment) -> Option<DiscoveryAccess> {
        // A task in an executor has no environment of its own.
        if !self.has_port || assignment.task.executor().is_some() {
            return None;
        }
        let origin = assignment.origin.as_ref()?;
        let token = task_token::issue(&self.keyring, &assignment.task.id, origin)?;
        Some(DiscoveryAccess {
            token: SecretValue::new(token),
            ca: self.tls.as_ref().map(|tls| tls.encoded_authorities()).unwrap_or_default(),
        })
    }
}
