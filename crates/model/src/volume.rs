//! Volumes: directories on an agent that outlive the tasks which mount them.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use crate::ids::{check_name, text_id};
use crate::text::{SHORT, Text};
use crate::units::{MIB, format_size};
use crate::{
    AgentId, Epoch, Hostname, Invalid, MountSource, Principal, RoleName, TaskId, TaskTemplate,
    Time, limits,
};

text_id!(
    /// A volume's name, which is unique among its owner's volumes.
    VolumeName, "volume name"
);
text_id!(
    /// Given to a volume by the master, and never given again. It names the directory on the agent.
    VolumeId, "volume id"
);

impl VolumeId {
    /// The `number`th id to be given during `epoch`.
    #[doc(hidden)]
    pub fn numbered(epoch: Epoch, number: u64) -> Self {
        Self(Text::new(&format!("v{epoch}-{number}")))
    }

    /// The epoch in which a master gave this id, if one did.
    #[doc(hidden)]
    pub fn epoch(&self) -> Option<Epoch> {
        let (epoch, number) = self.as_str().strip_prefix('v')?.split_once('-')?;
        number.parse::<u64>().ok().and(epoch.parse().ok()).map(Epoch)
    }
}

/// A volume that a task mounts.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct VolumeUse {
    /// One of the volumes of the framework's principal.
    pub name: VolumeName,
    /// Whether the task only reads it.
    pub read_only: bool,
}

impl VolumeUse {
    /// A use of the volume with this name.
    pub fn new(name: VolumeName, read_only: bool) -> Self {
        Self { name, read_only }
    }

    /// Sorts by name, and lists each volume once. It is read-only if all its uses are.
    #[doc(hidden)]
    pub fn distinct(uses: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut by_name = BTreeMap::new();
        for Self { name, read_only } in uses {
            *by_name.entry(name).or_insert(true) &= read_only;
        }
        by_name.into_iter().map(|(name, read_only)| Self { name, read_only }).collect()
    }
}

impl TaskTemplate {
    /// The volumes that it mounts, each once. [`Demand::volumes`](crate::Demand::volumes) takes
    /// these.
    pub fn volumes(&self) -> Vec<VolumeUse> {
        if self.mounts.is_empty() {
            return Vec::new();
        }
        VolumeUse::distinct(self.mounts.iter().filter_map(|mount| match &mount.source {
            MountSource::Volume(name) => Some(VolumeUse::new(name.parse().ok()?, mount.read_only)),
            MountSource::Host(_) => None,
        }))
    }
}

/// A volume as the master stores it. Its agent keeps a copy beside the data.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Volume {
    /// It changes once, when the volume is placed. So a restored master that places a volume again
    /// does not confuse the two directories.
    pub id: VolumeId,
    /// Its name.
    pub name: VolumeName,
    /// `None` on a cluster without credentials.
    pub owner: Option<Principal>,
    /// The bytes that it may hold, which are booked as disk.
    pub size: u64,
    /// Whether several tasks may write it at once.
    pub shared: bool,
    /// `max N per` and `spread over` count the owner's other placed volumes of this group as tasks.
    pub group: Option<VolumeName>,
    /// By the wall clock.
    pub created_at: Time,
    /// `None` until its first task is launched.
    pub placement: Option<VolumePlacement>,
    /// Whether its directory is known to have existed. If so, it is never made again.
    pub is_made: bool,
    /// Removed, and kept only until its agent has deleted the data. Its name is free.
    pub is_removed: bool,
}

/// Where a volume is, and who is charged for it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VolumePlacement {
    /// The agent that has the data.
    pub agent: AgentId,
    /// Repeated here because a volume's record outlives an agent that is gone.
    pub hostname: Hostname,
    /// The role of its first task.
    pub role: RoleName,
}

impl Volume {
    /// Refuses a size that no volume may have.
    pub fn check_size(size: u64) -> Result<(), Invalid> {
        if (MIB..=limits::AMOUNT).contains(&size) {
            return Ok(());
        }
        let why = format!("use a size from 1MiB to {}", format_size(limits::AMOUNT));
        Err(Invalid::value("volume size", &format_size(size), why))
    }

    /// What to tell someone who names a volume that they do not have.
    pub fn describe_absence(name: &VolumeName) -> String {
        format!(
            "there is no volume {name}; create it with `allot volume create {name} --size SIZE`"
        )
    }
}

/// A volume that an agent has, as it tells a master when it registers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HeldVolume {
    /// The agent's copy of the record.
    pub volume: Volume,
    /// The live tasks that may write it.
    pub writers: Vec<TaskId>,
}

/// News of one of an agent's volumes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum VolumeReport {
    /// It holds this many bytes.
    Measured(VolumeId, u64),
    /// Its data has been deleted.
    Deleted(VolumeId),
}
