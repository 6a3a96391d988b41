//! Finds the mounted cgroup hierarchies, and this process's cgroup in each.

use std::fs;
use std::path::{Path, PathBuf};

use super::{Controller, v2};
use crate::host::mounts::{self, Mount};

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Hierarchy {
    pub mount_point: PathBuf,
    /// The directory of this process's cgroup.
    pub own: PathBuf,
    /// Empty on v2.
    controllers: Vec<String>,
}

#[derive(Debug)]
pub(crate) struct Mounts(Vec<Hierarchy>);

impl Mounts {
    pub fn read() -> Self {
        let read = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
        Self::parse(&read(mounts::TABLE), &read("/proc/self/cgroup"))
    }

    pub(super) fn parse(mountinfo: &str, membership: &str) -> Self {
        let mounts = mounts::parse(mountinfo.as_bytes());
        let hierarchy = |line: &str| {
            let (_, line) = line.split_once(':')?;
            let (names, cgroup) = line.split_once(':')?;
            let controllers: Vec<_> = names.split_terminator(',').map(String::from).collect();
            // Of two mounts in one place, the later hides the earlier.
            let (mount_point, own) =
                mounts.iter().rev().find_map(|mount| locate(mount, &controllers, cgroup))?;
            Some(Hierarchy { mount_point, own, controllers })
        };
        Self(membership.lines().filter_map(hierarchy).collect())
    }

    pub(super) fn v1(&self, controller: Controller) -> Option<&Hierarchy> {
        self.0.iter().find(|h| h.controllers.iter().any(|name| name == controller.name()))
    }

    pub(super) fn unified(&self) -> Option<&Hierarchy> {
        self.0.iter().find(|hierarchy| hierarchy.controllers.is_empty())
    }

    pub(super) fn hierarchy_of(&self, controller: Controller) -> Option<&Hierarchy> {
        self.v1(controller).or_else(|| self.unified())
    }

    /// The directory under which the agent creates its cgroups. `root` is `--cgroup-root`, which
    /// may be a cgroup's name, such as `/batch`, or its directory in any hierarchy.
    pub(super) fn base(&self, hierarchy: &Hierarchy, root: Option<&Path>) -> PathBuf {
        match (root, hierarchy.own.parent()) {
            (Some(root), _) => {
                let inside = self.0.iter().find_map(|h| root.strip_prefix(&h.mount_point).ok());
                hierarchy.mount_point.join(inside.or(root.strip_prefix("/").ok()).unwrap_or(root))
            }
            (None, Some(parent)) if hierarchy.own.ends_with(v2::LEAF) => parent.into(),
            (None, _) => hierarchy.own.clone(),
        }
    }
}

/// The mount point and the directory of `cgroup`, if this mount shows it.
fn locate(mount: &Mount, controllers: &[String], cgroup: &str) -> Option<(PathBuf, PathBuf)> {
    let matches = match controllers.first() {
        None => mount.kind == "cgroup2",
        Some(name) => mount.kind == "cgroup" && mount.options.split(',').any(|it| it == name),
    };
    // A container sees only its own part of the hierarchy.
    let inside = Path::new(cgroup).strip_prefix(&mount.root).ok();
    let inside = inside.filter(|path| matches && !path.starts_with(".."))?;
    Some((mount.point.clone(), mount.point.components().chain(inside.components()).collect()))
}
