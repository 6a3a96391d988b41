//! Turns a task's volumes into bind mounts. `daemon::volumes` gets their directories ready.

use allot_model::agent::Assignment;
use allot_model::{MountSource, Outcome, Reason};

use crate::formats::{Bind, Containment};
use crate::sandbox::volumes::data_path;
use crate::tasks::Rejection;

pub(super) fn add_binds(
    assignment: &Assignment,
    mut containment: Option<&mut Containment>,
) -> Result<(), Rejection> {
    for mount in &assignment.task.mounts {
        let MountSource::Volume(name) = &mount.source else { continue };
        let Some(volume) = assignment.volumes.iter().find(|it| it.name.as_str() == name) else {
            let why = format!("the master knows of no volume {name} on this agent");
            return Err(Rejection::new(Outcome::Failed, Reason::LaunchFailed, why));
        };
        let uncontained = || {
            Rejection::agent_fault("this agent does not contain tasks, so it cannot mount volumes")
        };
        containment.as_mut().ok_or_else(uncontained)?.binds.push(Bind {
            source: data_path(&volume.id),
            target: mount.plain_path(),
            read_only: mount.read_only,
            ..Bind::default()
        });
    }
    Ok(())
}
