//! Decides how each task is contained: which cell it joins, and which device nodes it gets.

use std::path::PathBuf;
use std::sync::Arc;

use allot_model::TaskKind;
use allot_model::agent::Assignment;

use super::host_mounts::AllowedMounts;
use crate::formats::{CellSpec, Containment};
use crate::host::device_nodes::DeviceNodes;

/// The settings of an agent that contains tasks.
pub(crate) struct ContainmentSettings {
    /// The spec for every cell. The owner is filled in for each task.
    pub cell: CellSpec,
    pub nodes: Arc<DeviceNodes>,
    pub allowed_mounts: AllowedMounts,
    pub cdi_dirs: Vec<PathBuf>,
}

impl ContainmentSettings {
    pub fn plan(
        &self,
        Assignment { task, framework, resources, origin, .. }: &Assignment,
    ) -> Containment {
        let principal = origin.as_ref().and_then(|origin| origin.principal.as_ref());
        let owner = match (principal, origin) {
            (Some(principal), _) => format!("principal {principal}"),
            (None, Some(origin)) => format!("framework {}", origin.framework),
            (None, None) => format!("name {framework}"),
        };
        let nodes = self.nodes.of(resources.devices());
        // An executor's later tasks may add devices.
        let may_get_more = task.kind == TaskKind::Executor && !self.nodes.is_empty();
        Containment {
            cell: CellSpec { owner, has_private_temp: principal.is_some(), ..self.cell.clone() },
            has_own_dev: may_get_more || !nodes.is_empty(),
            device_nodes: nodes.iter().map(|node| node.to_string_lossy().into_owned()).collect(),
            ..Containment::default()
        }
    }
}
