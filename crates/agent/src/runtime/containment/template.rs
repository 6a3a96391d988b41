//! Builds a cell's template: a copy of the host's mounts, with some hidden, dropped or read-only.
//! Each task gets a copy of the template, and only a fetcher or an output writer runs in the template
//! itself.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_move, unmount};

use super::Context;
use super::dev::Dev;
use super::mount::{self, Bind, Change};
use super::mount_plan::{self, MountNeeds, Plan};
use crate::formats::{CellSpec, Credentials};
use crate::host::procfs::fd_path;
use crate::host::{mounts, process};
use crate::sandbox::data_dir::DataDir;

/// The directories of a template that its tasks' mounts are made from.
pub(super) struct Sources {
    pub data_dir: OwnedFd,
    /// Holds `/dev/shm`, secrets, and the directories that serve as mount points.
    pub tmpfs: OwnedFd,
}

/// Examines the host's mounts. It starts a thread, so it cannot run in the helper process.
pub(super) fn plan(spec: &CellSpec, user: Option<&Credentials>, dir: &DataDir) -> io::Result<Plan> {
    let mounts = mounts::read()?;
    let hidden: Vec<PathBuf> = spec.hidden.iter().map(PathBuf::from).collect();
    let private: &[&str] = if spec.has_private_temp { &["/tmp", "/var/tmp"] } else { &[] };
    let needs = MountNeeds { data_dir: dir.root(), hidden: &hidden, private };
    // Root can enter every directory, so no mount is dropped on that account for root's tasks.
    let is_closed = |dir: &Path| is_refused(&fs::metadata(dir.join(".")));
    let plan = || mount_plan::plan(&mounts, &needs, is_closed);
    user.map_or_else(|| Ok(plan()), |user| process::with_file_rights(user, plan))
}

fn is_refused<T>(result: &io::Result<T>) -> bool {
    result.as_ref().is_err_and(|error| error.kind() == ErrorKind::PermissionDenied)
}

/// Runs in a helper process that is in a new mount namespace.
pub(super) fn build(spec: &CellSpec, plan: &Plan, dir: &DataDir) -> io::Result<Sources> {
    mount::change("/", Change::FollowHost)?;
    let open = || rustix::fs::open(dir.root(), OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
    let data_dir = open()?;
    // This must come before `NoDevices`, while the host's nodes can still be opened.
    let dev = Dev::of_host(spec)?;
    mount::change("/", Change::NoDevices)?;
    let flags = MountFlags::NOSUID | MountFlags::NODEV;
    mount("tmpfs", dir.root(), "tmpfs", flags, c"mode=700").cannot("mount a tmpfs")?;
    let tmpfs = open()?;

    for point in &plan.read_only {
        match mount::change(point, Change::ReadOnly) {
            // The mount is hidden by another, or is in a directory that tasks cannot enter either.
            Err(error) if is_out_of_reach(&error) => {}
            result => result?,
        }
    }
    // In a user namespace, inherited mounts cannot be unmounted.
    if nix::unistd::geteuid().is_root() && !plan.dropped.is_empty() {
        drop_mounts(&plan.dropped, &fd_path(&tmpfs))?;
    }
    for (number, path) in plan.covered.iter().enumerate() {
        cover(path, &tmpfs, &format!("cover-{number}"), dir)?;
    }
    fs::create_dir(fd_path(&tmpfs).join("dev"))?;
    dev.mount(Bind::of(&tmpfs, "dev")?)?;
    // A task may mount a parent of the data directory from here, and must not reach the tmpfs.
    cover(dir.root(), &tmpfs, "cover-data", dir)?;
    Ok(Sources { data_dir, tmpfs })
}

fn is_out_of_reach(error: &io::Error) -> bool {
    use ErrorKind::{InvalidInput, NotADirectory, NotFound, PermissionDenied};
    matches!(error.kind(), NotFound | NotADirectory | InvalidInput | PermissionDenied)
}

/// Each unmount waits for every CPU, so the mounts are moved beneath one and unmounted together.
/// Failing to drop one is harmless, and only slows launches.
fn drop_mounts(points: &[(PathBuf, bool)], tmpfs: &Path) -> io::Result<()> {
    let heap = tmpfs.join("dropped");
    fs::create_dir(&heap)?;
    mount("tmpfs", &heap, "tmpfs", MountFlags::empty(), None).cannot("mount a tmpfs")?;
    for (number, (point, is_local)) in points.iter().enumerate() {
        let place = heap.join(number.to_string());
        // Moving a remote mount would contact its server, which may be down.
        if !(*is_local && fs::create_dir(&place).is_ok() && mount_move(point, &place).is_ok()) {
            let _ = unmount(point, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
        }
    }
    unmount(&heap, UnmountFlags::DETACH).cannot("drop the mounts that tasks cannot reach")
}

/// Puts an empty directory, or a file that cannot be read, in the place of `path`.
fn cover(path: &Path, tmpfs: &OwnedFd, name: &str, dir: &DataDir) -> io::Result<()> {
    let blank = fd_path(tmpfs).join(name);
    match fs::metadata(path) {
        Err(error) if is_out_of_reach(&error) => return Ok(()),
        Err(error) => return Err(error).cannot(format_args!("hide {}", path.display())),
        // If the data directory is inside, keep the path to it.
        Ok(found) if found.is_dir() => {
            fs::create_dir_all(blank.join(dir.root().strip_prefix(path).unwrap_or("".as_ref())))?;
        }
        Ok(_) => drop(File::options().write(true).create_new(true).mode(0o000).open(blank)?),
    }
    Bind::of(tmpfs, name)?.with(Change::ReadOnly)?.attach(path)
}
