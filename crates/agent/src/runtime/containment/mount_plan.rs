//! Decides what a cell's template does with each of the host's mounts. It does no I/O.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use crate::host::mounts::Mount;

/// File systems whose directories can be looked at without asking a server, which may be down.
const LOCAL: [&str; 12] = [
    "btrfs", "devtmpfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "rootfs", "squashfs", "tmpfs",
    "xfs", "zfs",
];
/// Mounts in directories that the user cannot enter are dropped only if there are more than this,
/// because a directory's mode may change while the cell lives.
const FEW: usize = 32;

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Plan {
    /// Mounts that no task can reach, and that would slow the copy for each task. The flag says
    /// whether a mount is local. Dropping a mount also drops those beneath it.
    pub dropped: Vec<(PathBuf, bool)>,
    pub read_only: Vec<PathBuf>,
    /// The paths to hide. Parents sort before their children.
    pub covered: BTreeSet<PathBuf>,
}

pub(super) struct MountNeeds<'a> {
    /// The cell mounts its own file system here.
    pub data_dir: &'a Path,
    pub hidden: &'a [PathBuf],
    /// Directories that each task replaces with a private one.
    pub private: &'a [&'a str],
}

/// `is_closed` says whether the tasks' user lacks permission to enter a directory.
pub(super) fn plan(
    mounts: &[Mount],
    needs: &MountNeeds,
    is_closed: impl Fn(&Path) -> bool,
) -> Plan {
    // Of two mounts in one place, the later hides the earlier.
    let by_point: HashMap<&Path, &Mount> = mounts.iter().map(|it| (&*it.point, it)).collect();
    let is_replaced = |path: &Path| path.starts_with("/proc") || path.starts_with("/dev");
    let mut plan = Plan::default();

    plan.covered.extend(needs.hidden.iter().cloned());
    for path in needs.hidden.iter().map(PathBuf::as_path).chain([needs.data_dir]) {
        plan.covered.extend(other_paths_to(path, &by_point));
    }
    for mount in mounts.iter().filter(|mount| !is_replaced(&mount.point)) {
        match mount.kind.as_str() {
            "cgroup" | "cgroup2" => plan.read_only.push(mount.point.clone()),
            // Extra mounts, as in a chroot, would show the host's processes and message queues.
            "proc" | "mqueue" => drop(plan.covered.insert(mount.point.clone())),
            _ => {}
        }
    }

    let is_local = |mount: &Mount| LOCAL.contains(&mount.kind.as_str());
    let is_needed =
        |path: &Path| needs.data_dir.starts_with(path) || path.starts_with(needs.data_dir);
    let mut out_of_sight = BTreeSet::new();
    let mut closed = BTreeSet::new();
    for (&point, mount) in by_point.iter().filter(|(it, _)| !is_needed(it) && !is_replaced(it)) {
        let Some(parent) = point.parent() else { continue };
        if !parent.ancestors().filter_map(|dir| by_point.get(dir)).all(|it| is_local(it)) {
            continue;
        }
        let is_private = |dir: &Path| needs.private.iter().any(|it| dir == Path::new(it));
        if parent.ancestors().any(|dir| plan.covered.contains(dir) || is_private(dir)) {
            out_of_sight.insert((point, is_local(mount)));
        } else if mounts.len() > FEW && is_closed(parent) {
            closed.insert((point, is_local(mount)));
        }
    }
    if closed.len() > FEW {
        out_of_sight.append(&mut closed);
    }
    for (point, is_local) in out_of_sight {
        if plan.dropped.last().is_none_or(|(above, _)| !point.starts_with(above)) {
            plan.dropped.push((point.into(), is_local));
        }
    }
    plan
}

/// The other paths at which bind mounts show `path`, or a part of it.
fn other_paths_to(path: &Path, by_point: &HashMap<&Path, &Mount>) -> Vec<PathBuf> {
    let Some(home) = path.ancestors().find_map(|dir| by_point.get(dir)) else { return Vec::new() };
    let within = home.root.join(path.strip_prefix(&home.point).unwrap_or(path));
    let alias = |mount: &&Mount| {
        let alias = match within.strip_prefix(&mount.root) {
            Ok(rest) => mount.point.components().chain(rest.components()).collect(),
            Err(_) => mount.root.starts_with(&within).then(|| mount.point.clone())?,
        };
        let holder = alias.ancestors().find_map(|dir| by_point.get(dir))?;
        (holder.point == mount.point && !alias.starts_with(path)).then_some(alias)
    };
    by_point.values().filter(|mount| mount.device == home.device).filter_map(alias).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each mount is `DEVICE ROOT POINT KIND`. Directories beneath `/closed` are closed.
    fn plan_for(mounts: &[String], data_dir: &str) -> Plan {
        let mount = |line: &String| {
            let [device, root, point, kind] = Vec::from_iter(line.split(' '))[..] else { panic!() };
            let device = device.into();
            let kind = kind.into();
            Mount { device, root: root.into(), point: point.into(), kind, options: String::new() }
        };
        let hidden = ["/run/user".into()];
        let needs = MountNeeds { data_dir: data_dir.as_ref(), hidden: &hidden, private: &["/tmp"] };
        plan(&Vec::from_iter(mounts.iter().map(mount)), &needs, |dir| dir.starts_with("/closed"))
    }

    fn table(more: &[&str]) -> Vec<String> {
        ["a / / ext4", "p / /proc proc"].iter().chain(more).map(|it| it.to_string()).collect()
    }

    #[test]
    fn every_other_way_to_the_data_directory_and_to_the_hosts_processes_is_covered() {
        let mounts = table(&[
            "a /var /jail/var ext4",
            "a /var/allot/sandboxes /shortcut ext4",
            "a /home /jail/home ext4",
            "b /var /other ext4",
            "p / /jail/proc proc",
            "c / /sys/fs/cgroup cgroup2",
        ]);
        let plan = plan_for(&mounts, "/var/allot");
        let covered = ["/jail/proc", "/jail/var/allot", "/run/user", "/shortcut"];
        assert_eq!(plan.covered, covered.map(PathBuf::from).into());
        assert_eq!(plan.read_only, [Path::new("/sys/fs/cgroup")]);
    }

    #[test]
    fn only_mounts_that_no_task_can_reach_are_dropped() {
        let mut mounts = table(&[
            "t / /tmp/x tmpfs",
            "u / /tmp/x/y tmpfs",
            "d / /tmp/data xfs",
            "v / /run/user/1 fuse",
            "h / /home/ann nfs4",
            "n / /closed nfs4",
            "m / /closed/far/x tmpfs",
        ]);
        let dropped = |mounts: &[String]| plan_for(mounts, "/tmp/data/agent").dropped;
        assert_eq!(dropped(&mounts), [("/run/user/1".into(), false), ("/tmp/x".into(), true)]);

        mounts.extend((0..40).map(|number| format!("o{number} / /closed/{number} overlay")));
        assert_eq!(dropped(&mounts).len(), 2, "a server was asked about /closed");
        mounts.retain(|mount| !mount.starts_with("n "));
        assert_eq!(dropped(&mounts).len(), 43);
    }
}
