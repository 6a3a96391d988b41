//! Builds a task's `/dev`: the standard devices, the shared ones, and those allocated to the task.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::sched::{CloneFlags, setns, unshare};
use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use super::Context;
use super::mount::{self, Bind, Change};
use crate::formats::CellSpec;
use crate::runtime::start::{in_helper, user_namespace};
use crate::sandbox::tree::unless_absent;

const STANDARD_DEVICES: [&str; 7] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty", "/dev/log"];
const LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
];
const TERMINALS: &str = "/dev/pts";
const QUEUES: &str = "/dev/mqueue";

enum Entry {
    Link(PathBuf),
    Bind(Bind),
}

/// The entries of a `/dev` that is yet to be mounted.
pub(super) struct Dev {
    entries: Vec<(PathBuf, Entry)>,
    /// Whether it gets new instances of `/dev/pts` and `/dev/mqueue`.
    is_new: bool,
}

impl Dev {
    /// The `/dev` of a cell's template, made from the host's.
    pub fn of_host(spec: &CellSpec) -> io::Result<Self> {
        Ok(Self { entries: entries(spec, &[])?, is_new: true })
    }

    /// The `/dev` of a task that has devices, made from within its cell's template.
    pub fn of_cell(spec: &CellSpec) -> io::Result<Self> {
        Ok(Self { entries: entries(spec, &[TERMINALS, QUEUES])?, is_new: false })
    }

    /// Mounts an empty directory on `/dev`, and fills it.
    pub fn mount(self, empty: Bind) -> io::Result<()> {
        empty.attach("/dev")?;
        LINKS.iter().try_for_each(|(path, target)| std::os::unix::fs::symlink(target, path))?;
        for (path, entry) in self.entries {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            match entry {
                Entry::Link(target) => std::os::unix::fs::symlink(target, path)?,
                Entry::Bind(bind) if bind.is_dir()? => {
                    fs::create_dir(&path).and_then(|()| bind.attach(path))?
                }
                Entry::Bind(bind) => File::create(&path).and_then(|_| bind.attach(path))?,
            }
        }
        if fs::symlink_metadata("/dev/shm").is_err() {
            fs::create_dir("/dev/shm")?;
        }
        if self.is_new {
            [TERMINALS, QUEUES].iter().try_for_each(fs::create_dir)?;
            let flags = MountFlags::NOSUID | MountFlags::NOEXEC;
            mount("devpts", TERMINALS, "devpts", flags, c"ptmxmode=666,mode=600")
                .cannot("mount /dev/pts")?;
            match mount("mqueue", QUEUES, "mqueue", flags | MountFlags::NODEV, None) {
                // The kernel has no message queues.
                Err(rustix::io::Errno::NODEV) => {}
                result => result.cannot("mount /dev/mqueue")?,
            }
        }
        mount::change("/dev", Change::ReadOnly)
    }
}

/// The entries of the current `/dev` that the cell needs, and those in `more`.
fn entries(spec: &CellSpec, more: &[&str]) -> io::Result<Vec<(PathBuf, Entry)>> {
    let shared = spec.shared_devices.iter().map(String::as_str);
    let paths = STANDARD_DEVICES.into_iter().chain(shared).chain(more.iter().copied());
    let paths = paths.chain((!spec.has_private_temp).then_some("/dev/shm"));
    let mut entries: Vec<(PathBuf, Entry)> = Vec::new();
    for path in BTreeSet::from_iter(paths.map(Path::new)) {
        if entries.last().is_some_and(|(above, _)| path.starts_with(above)) {
            continue;
        }
        let entry = match unless_absent(path.canonicalize())? {
            None => continue,
            // Link to a target outside `/dev`, such as syslog's socket, which may be recreated.
            Some(target) if !target.starts_with("/dev") => Entry::Link(target),
            Some(_) => Entry::Bind(Bind::of_tree(path)?),
        };
        entries.push((path.into(), entry));
    }
    Ok(entries)
}

/// As [`set_devices`], for the task whose command is `command_pid`.
pub(crate) fn set_devices_of(
    command_pid: i32,
    held: &BTreeSet<PathBuf>,
    all: &BTreeSet<PathBuf>,
) -> io::Result<()> {
    set_devices(&File::open(format!("/proc/{command_pid}/ns/mnt"))?, held, all)
}

/// In a namespace with its own `/dev`, adds the nodes in `held` and removes the rest of `all`. A
/// node that a process has open stays usable.
pub(super) fn set_devices(
    namespace: &File,
    held: &BTreeSet<PathBuf>,
    all: &BTreeSet<PathBuf>,
) -> io::Result<()> {
    let owner = mount::owner_of(namespace)?;
    let is_root = user_namespace().is_empty();
    // In a namespace that the task has made itself, `/dev` could be any directory.
    if is_root && owner.metadata()?.ino() != fs::metadata("/proc/self/ns/user")?.ino() {
        return Err(io::Error::other("its command has moved into a user namespace of its own"));
    }
    in_helper(|| {
        if !is_root {
            // An agent that is not root may create bind mounts only in a namespace that it owns.
            setns(&owner, CloneFlags::CLONE_NEWUSER)?;
            unshare(CloneFlags::CLONE_NEWNS)?;
        }
        let mut binds = Vec::new();
        for node in held {
            binds.extend(unless_absent(Bind::of(CWD, node))?.map(|bind| (node, bind)));
        }
        setns(namespace, CloneFlags::CLONE_NEWNS)?;
        let dev = Bind::of(CWD, "/dev")?.with(Change::Writable)?;
        let name = |node: &Path| PathBuf::from_iter(node.components().skip(2));
        for node in all.difference(held).filter(|node| node.exists()) {
            unmount(node, UnmountFlags::DETACH)?;
            rustix::fs::unlinkat(&dev, name(node), AtFlags::empty())?;
        }
        for (node, bind) in binds.into_iter().filter(|(node, _)| !node.exists()) {
            let mut dir = PathBuf::new();
            for part in name(node).parent().into_iter().flatten() {
                dir.push(part);
                // The directory may already exist for another node.
                let _ = rustix::fs::mkdirat(&dev, &dir, Mode::from_raw_mode(0o755));
                rustix::fs::chmodat(&dev, &dir, Mode::from_raw_mode(0o755), AtFlags::empty())?;
            }
            rustix::fs::openat(&dev, name(node), OFlags::CREATE | OFlags::CLOEXEC, Mode::empty())?;
            bind.attach(node)?;
        }
        Ok(())
    })
}
