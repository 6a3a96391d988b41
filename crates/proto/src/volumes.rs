//! Conversions for volumes, which appear in demands, on an agent's link and in the stored records.

use allot_model::{
    HeldVolume, Invalid, Time, Volume, VolumeId, VolumePlacement, VolumeReport, VolumeUse,
};

use crate::fields::{optional, present, required, text_or_empty};
use crate::v1;
use crate::v1::volume_report::News;

impl From<VolumeUse> for v1::VolumeUse {
    fn from(volume: VolumeUse) -> Self {
        Self { name: volume.name.to_string(), read_only: volume.read_only }
    }
}

impl TryFrom<v1::VolumeUse> for VolumeUse {
    type Error = Invalid;

    fn try_from(message: v1::VolumeUse) -> Result<Self, Invalid> {
        Ok(Self::new(message.name.parse()?, message.read_only))
    }
}

impl From<Volume> for v1::Volume {
    fn from(volume: Volume) -> Self {
        let Volume {
            id,
            name,
            owner,
            size,
            shared,
            group,
            created_at,
            placement,
            is_made,
            is_removed,
        } = volume;
        Self {
            id: id.to_string(),
            name: name.to_string(),
            owner: text_or_empty(owner),
            size_bytes: size,
            shared,
            group: text_or_empty(group),
            created_unix_micros: created_at.as_micros(),
            agent_id: text_or_empty(placement.as_ref().map(|it| &it.agent)),
            hostname: text_or_empty(placement.as_ref().map(|it| &it.hostname)),
            role: text_or_empty(placement.as_ref().map(|it| &it.role)),
            is_made,
            is_removed,
        }
    }
}

impl TryFrom<v1::Volume> for Volume {
    type Error = Invalid;

    fn try_from(message: v1::Volume) -> Result<Self, Invalid> {
        Self::check_size(message.size_bytes)?;
        let place = |agent| {
            let hostname = message.hostname.parse()?;
            Ok::<_, Invalid>(VolumePlacement { agent, hostname, role: message.role.parse()? })
        };
        Ok(Self {
            id: read_id(&message.id)?,
            name: message.name.parse()?,
            owner: optional(&message.owner)?,
            size: message.size_bytes,
            shared: message.shared,
            group: optional(&message.group)?,
            created_at: Time::from_micros(message.created_unix_micros),
            placement: optional(&message.agent_id)?.map(place).transpose()?,
            is_made: message.is_made,
            is_removed: message.is_removed,
        })
    }
}

fn read_id(text: &str) -> Result<VolumeId, Invalid> {
    let id = Some(text.parse::<VolumeId>()?).filter(|id| id.epoch().is_some());
    id.ok_or_else(|| Invalid::value("volume id", text, "no master has given it"))
}

impl From<HeldVolume> for v1::HeldVolume {
    fn from(HeldVolume { volume, writers }: HeldVolume) -> Self {
        let writers = writers.iter().map(ToString::to_string).collect();
        Self { volume: Some(volume.into()), writers }
    }
}

impl TryFrom<v1::HeldVolume> for HeldVolume {
    type Error = Invalid;

    fn try_from(message: v1::HeldVolume) -> Result<Self, Invalid> {
        Ok(Self {
            volume: required("a held volume", message.volume)?,
            writers: message.writers.iter().map(|id| id.parse()).collect::<Result<_, _>>()?,
        })
    }
}

impl From<VolumeReport> for v1::VolumeReport {
    fn from(report: VolumeReport) -> Self {
        let (id, news) = match report {
            VolumeReport::Measured(id, bytes) => (id, News::UsedBytes(bytes)),
            VolumeReport::Deleted(id) => (id, News::Deleted(v1::volume_report::Deleted {})),
        };
        Self { id: id.to_string(), news: Some(news) }
    }
}

impl TryFrom<v1::VolumeReport> for VolumeReport {
    type Error = Invalid;

    fn try_from(message: v1::VolumeReport) -> Result<Self, Invalid> {
        let id = read_id(&message.id)?;
        Ok(match present("the news of a volume", message.news)? {
            News::UsedBytes(bytes) => Self::Measured(id, bytes),
            News::Deleted(_) => Self::Deleted(id),
        })
    }
}
