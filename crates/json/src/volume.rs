//! Volumes.

use allot_proto::v1 as api;
use serde::Serialize;

use crate::{Timestamp, enum_word, non_empty};

/// One row of `allot volume list`.
#[derive(Clone, Debug, Serialize)]
pub struct Volume {
    pub name: String,
    pub id: String,
    pub owner: Option<String>,
    pub state: String,
    pub size: u64,
    pub used: Option<u64>,
    pub shared: bool,
    pub agent_id: Option<String>,
    pub hostname: Option<String>,
    pub role: Option<String>,
    pub tasks: Vec<String>,
    pub created_at: Timestamp,
}

impl From<api::VolumeView> for Volume {
    fn from(view: api::VolumeView) -> Self {
        let state = enum_word(view.state().as_str_name(), "VOLUME_STATE_");
        let volume = view.volume.unwrap_or_default();
        Self {
            name: volume.name,
            id: volume.id,
            owner: non_empty(volume.owner),
            state,
            size: volume.size_bytes,
            used: view.used_bytes,
            shared: volume.shared,
            agent_id: non_empty(volume.agent_id),
            hostname: non_empty(volume.hostname),
            role: non_empty(volume.role),
            tasks: view.task_ids,
            created_at: Timestamp::from_micros(volume.created_unix_micros),
        }
    }
}
