//! Looks up and creates a job's volumes before the job is stored, so that a mistake is refused at
//! once. This needs the master, which the pure scheduler cannot ask.

use std::collections::BTreeMap;

use allot_sdk::api::job_spec::Kind;
use allot_sdk::{Error, Invalid, Operator, Refusal, TaskTemplate, Volume, VolumeUse, api, limits};

use crate::spec::templates_of;

/// An owner's volumes, by name.
pub struct OwnVolumes {
    operator: Operator,
    existing: BTreeMap<String, api::Volume>,
}

fn refuse(field: &'static str, why: String) -> Error {
    Refusal::from(Invalid::in_field(field, why)).into()
}

/// Whether the job mounts any volume. A malformed job has none, and is refused later.
pub fn has_volumes(spec: &api::JobSpec) -> bool {
    !spec.instance_volumes.is_empty() || !named_volumes(spec).is_empty()
}

fn named_volumes(spec: &api::JobSpec) -> Vec<VolumeUse> {
    templates_of(spec).iter().flat_map(TaskTemplate::volumes).collect()
}

impl OwnVolumes {
    pub async fn list(operator: Operator) -> Result<Self, Error> {
        let volumes = operator.own_volumes().await?.into_iter().filter_map(|it| it.volume);
        let existing =
            volumes.filter(|it| !it.is_removed).map(|it| (it.name.clone(), it)).collect();
        Ok(Self { operator, existing })
    }

    /// Refuses a job that names an unknown volume. A service that writes a volume which is not
    /// shared is made to stop first.
    pub fn check(&self, spec: &mut api::JobSpec) -> Result<(), Error> {
        let own = spec.task.clone().and_then(|it| TaskTemplate::try_from(it).ok());
        let of_instances = own.map(|it| it.volumes()).unwrap_or_default();
        for used in named_volumes(spec) {
            let name = &used.name;
            let Some(volume) = self.existing.get(name.as_str()) else {
                return Err(refuse("volumes", Volume::describe_absence(name)));
            };
            if let Some(Kind::Service(service)) = &mut spec.kind
                && of_instances.contains(&used)
                && !volume.shared
                && !used.read_only
            {
                if spec.count > 1 {
                    let why = format!(
                        "volume {name} is not shared, so only one of the {} instances could run; \
                         give each its own with instance_volumes, or use a volume that is --shared",
                        spec.count
                    );
                    return Err(refuse("volumes", why));
                }
                service.stop_first = true;
            }
        }
        Ok(())
    }

    /// Creates those of these volumes that do not exist, and grows those that are smaller.
    pub async fn provide(&self, wanted: Vec<api::CreateVolumeRequest>) -> Result<(), Error> {
        let new = wanted.iter().filter(|it| !self.existing.contains_key(&it.name)).count();
        let count = self.existing.len() + new;
        Invalid::unless_within("volumes of one principal", count, limits::VOLUMES_PER_OWNER)
            .map_err(|why| refuse("instance_volumes", why.to_string()))?;
        for request in wanted {
            match self.existing.get(&request.name) {
                None => drop(self.operator.create_volume(request).await?),
                Some(old) if old.size_bytes < request.size_bytes => {
                    self.operator.resize_volume(&request.name, None, request.size_bytes).await?;
                }
                Some(_) => {}
            }
        }
        Ok(())
    }
}
