//! Finds the mounted hierarchies, and this process's cgroup in each.

use std::fs;
use std::path::{Path, PathBuf};

use super::{Controller, v2};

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
        Self::parse(&read("/proc/self/mountinfo"), &read("/proc/self/cgroup"))
    }

    pub(super) fn parse(mountinfo: &str, membership: &str) -> Self {
        let hierarchy = |line: &str| {
            let (_, line) = line.split_once(':')?;
            let (names, cgroup) = line.split_once(':')?;
            let controllers: Vec<_> = names.split_terminator(',').map(String::from).collect();
            // Of two mounts in one place, the later hides the earlier.
            let (mount_point, own) =
                mountinfo.lines().rev().find_map(|mount| locate(mount, &controllers, cgroup))?;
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

    pub(super) fn holding(&self, controller: Controller) -> Option<&Hierarchy> {
        self.v1(controller).or_else(|| self.unified())
    }

    /// The directory beneath which the agent makes its cgroups. The operator's `root` may be
    /// written as a cgroup, `/batch`, or as its directory in any hierarchy.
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

/// The mount point and the directory of `cgroup`, if this line of mountinfo shows it.
fn locate(mount: &str, controllers: &[String], cgroup: &str) -> Option<(PathBuf, PathBuf)> {
    let (place, filesystem) = mount.split_once(" - ")?;
    let mut filesystem = filesystem.split(' ');
    let (kind, options) = (filesystem.next()?, filesystem.nth(1)?);
    let matches = match controllers.first() {
        None => kind == "cgroup2",
        Some(name) => kind == "cgroup" && options.split(',').any(|option| option == name),
    };
    let mut place = place.split(' ').skip(3).map(unescape).filter(|_| matches);
    let (root, mount_point) = (place.next()?, place.next()?);
    // A container sees only its own part of the hierarchy.
    let inside =
        Path::new(cgroup).strip_prefix(root).ok().filter(|path| !path.starts_with(".."))?;
    let own = mount_point.components().chain(inside.components()).collect();
    Some((mount_point, own))
}

fn unescape(field: &str) -> PathBuf {
    field.replace("\\040", " ").replace("\\011", "\t").replace("\\134", "\\").into()
}
