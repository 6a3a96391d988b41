//! Secrets, without their values.

use allot_proto::v1 as api;
use serde::Serialize;

use crate::{Timestamp, non_empty};

/// One row of `allot secret list`.
#[derive(Clone, Debug, Serialize)]
pub struct Secret {
    pub name: String,
    pub owner: Option<String>,
    pub state: &'static str,
    pub key_id: String,
    pub set_at: Timestamp,
}

impl From<api::SecretView> for Secret {
    fn from(view: api::SecretView) -> Self {
        Self {
            name: view.name,
            owner: non_empty(view.owner),
            state: if view.has_key { "ready" } else { "key_missing" },
            key_id: view.key_id,
            set_at: Timestamp::from_micros(view.set_unix_micros),
        }
    }
}
