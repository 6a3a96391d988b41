//! A service's `instance_volumes`: each instance has its own volume, named `JOB.NAME.INDEX`.

use allot_sdk::{Invalid, Mount, Volume, VolumeName, api, limits};

use super::Spec;

const KEY: &str = "instance_volumes";

impl Spec {
    fn group_of(&self, volume: &api::InstanceVolume) -> String {
        format!("{}.{}", self.message.name, volume.name)
    }

    /// The mounts that one instance has beyond those of the job's task.
    pub fn instance_mounts(&self, index: u64) -> impl Iterator<Item = Mount> {
        let volumes = self.message.instance_volumes.iter();
        volumes.map(move |it| Mount::volume(format!("{}.{index}", self.group_of(it)), &it.path))
    }

    /// The volumes that `count` instances need.
    pub fn instance_volumes(&self, count: u64) -> Vec<api::CreateVolumeRequest> {
        let of_each = self.message.instance_volumes.iter().flat_map(|volume| {
            let group = self.group_of(volume);
            (0..count).map(move |index| api::CreateVolumeRequest {
                name: format!("{group}.{index}"),
                size_bytes: volume.size_bytes,
                shared: false,
                group: group.clone(),
            })
        });
        of_each.collect()
    }

    /// Whether its tasks mount a volume, and so cannot move to another agent.
    pub fn is_pinned(&self) -> bool {
        !self.message.instance_volumes.is_empty() || !self.steps[0].task.volumes().is_empty()
    }

    pub(super) fn check_instance_volumes(&self, count: u64) -> Result<(), Invalid> {
        let volumes = &self.message.instance_volumes;
        if volumes.is_empty() {
            return Ok(());
        }
        let in_key = |why| Invalid::in_field(KEY, why);
        if self.service().is_none() {
            return Err(Invalid::in_field(KEY, "only a service has instances"));
        }
        let all = volumes.len().saturating_mul(count as usize);
        Invalid::unless_within("volumes", all, limits::VOLUMES_PER_OWNER).map_err(in_key)?;
        let mut task = self.steps[0].task.clone();
        task.mounts.extend(self.instance_mounts(count));
        task.validate().map_err(in_key)?;
        for (at, volume) in volumes.iter().enumerate() {
            volume.name.parse::<VolumeName>().map_err(in_key)?;
            Volume::check_size(volume.size_bytes).map_err(in_key)?;
            if volumes[..at].iter().any(|other| other.name == volume.name) {
                return Err(Invalid::in_field(KEY, format!("{} is given twice", volume.name)));
            }
        }
        Ok(())
    }
}

/// `NAME:PATH:SIZE`, as a job file has it.
pub fn describe_volume(volume: &api::InstanceVolume) -> String {
    format!("{}:{}:{}", volume.name, volume.path, allot_sdk::format_size(volume.size_bytes))
}
