//! The root file system of a task in an image.
//!
//! It is an overlay of three layers. From the bottom: the image, a small layer of mount points and
//! host files in the cell's tmpfs, and a directory on disk for what the task writes.

use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use rustix::mount::{MountFlags, mount};

use super::Context;
use super::mount::{Bind, Change};
use crate::formats::Root;
use crate::host::procfs::fd_path;
use crate::sandbox::data_dir::in_image;
use crate::sandbox::tree::unless_absent;

/// The host's directories that every image gets. The cell has its own `/proc` and `/dev`.
const FROM_CELL: [&str; 3] = ["proc", "sys", "dev"];
/// Tasks share the host's network, so they resolve names as it does.
const FROM_ETC: [&str; 2] = ["hosts", "resolv.conf"];
/// In the task's scratch directory: what the task has written.
const UPPER: &str = "upper";

/// Creates the overlay's directories. `home` is the task's directory in the cell's tmpfs, and
/// `tree` is the image.
pub(super) fn prepare(root: &Root, tree: &Path, home: &Path, scratch: &Path) -> io::Result<()> {
    let layer = home.join("layer");
    let points = FROM_CELL.into_iter().chain([&in_image::ALLOT[1..]]).map(|name| layer.join(name));
    let others = ["image", "scratch", "root"].map(|name| home.join(name));
    points.chain(others).chain([scratch.join("work")]).try_for_each(fs::create_dir_all)?;

    let tree = File::open(tree)?;
    // A directory of an overlay has the owner and mode of the highest layer that holds it.
    let make_like = |path: &Path, original: Option<Metadata>| {
        let (uid, gid, mode) = original.map_or((0, 0, 0o755), |it| (it.uid(), it.gid(), it.mode()));
        let (uid, gid) = root.host_ids(uid, gid);
        fs::create_dir(path)?;
        std::os::unix::fs::chown(path, Some(uid), Some(gid))?;
        fs::set_permissions(path, Permissions::from_mode(mode))
    };
    // Some tools build images whose root directory only its owner can enter.
    make_like(&scratch.join(UPPER), None)?;
    let mut etc = PathBuf::new();
    for name in &find_etc(&tree)? {
        etc.push(name);
        make_like(&layer.join(&etc), unless_absent(fs::metadata(fd_path(&tree).join(&etc)))?)?;
    }
    let hostname = format!("{}\n", nix::unistd::gethostname()?.display()).into_bytes();
    let copies = FROM_ETC.map(|name| (name, fs::read(Path::new("/etc").join(name))));
    let (uid, gid) = root.host_ids(0, 0);
    for (name, content) in copies.into_iter().chain([("hostname", Ok(hostname))]) {
        if let Some(content) = unless_absent(content)? {
            let path = layer.join(&etc).join(name);
            fs::write(&path, content)?;
            std::os::unix::fs::chown(path, Some(uid), Some(gid))?;
        }
    }
    Ok(())
}

/// Where the image's `/etc` is once its links are followed, relative to the image.
fn find_etc(tree: &File) -> io::Result<PathBuf> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let Ok(etc) = openat2(tree, "etc", flags, Mode::empty(), ResolveFlags::IN_ROOT) else {
        return Ok("etc".into());
    };
    let path = fs::read_link(fd_path(&etc))?;
    let inner = path.strip_prefix(fs::read_link(fd_path(tree))?).map_err(io::Error::other)?;
    Ok(inner.into())
}

/// Whether the task has changed nothing in its image.
pub(super) fn is_unchanged(root: &Root, scratch: &Path) -> bool {
    let upper = scratch.join(UPPER);
    let is_as_made =
        |it: Metadata| (it.uid(), it.gid()) == root.host_ids(0, 0) && it.mode() & 0o7777 == 0o755;
    fs::metadata(&upper).is_ok_and(is_as_made)
        && fs::read_dir(upper).is_ok_and(|mut entries| entries.next().is_none())
}

/// The parts of the overlay, opened in the cell's template.
pub(super) struct Layers<'a> {
    pub home: Bind,
    pub image: Bind,
    pub scratch: Bind,
    pub user_namespace: &'a File,
}

impl Layers<'_> {
    /// Makes the image the root of the caller's mount namespace, and the caller's working
    /// directory. `place` is any directory that may be covered.
    pub fn mount_as_root(self, place: &Path) -> io::Result<()> {
        let is_root = nix::unistd::geteuid().is_root();
        // Root has unpacked the image with its real owners. Any other agent owns all its files.
        let image = if is_root {
            self.image.with(Change::MapIds(self.user_namespace.as_fd()))?
        } else {
            self.image
        };
        self.home.attach(place)?;
        rustix::process::chdir(place)?;
        image.attach("image")?;
        self.scratch.attach("scratch")?;
        // Without `volatile`, unmounting would sync the whole file system of the data directory.
        let options = if is_root {
            c"lowerdir=layer:image,upperdir=scratch/upper,workdir=scratch/work,volatile"
        } else {
            c"lowerdir=layer:image,upperdir=scratch/upper,workdir=scratch/work,volatile,userxattr"
        };
        mount("overlay", "root", "overlay", MountFlags::NOSUID | MountFlags::NODEV, options)
            .cannot("mount an overlay file system")?;
        rustix::process::chdir("root")?;
        for name in FROM_CELL {
            let bind = Bind::of_tree(&Path::new("/").join(name))?;
            if name == "sys" { bind.with(Change::AllReadOnly)? } else { bind }.attach(name)?;
        }
        // Whoever enters the namespace gets the topmost mount on `/` as its root, and no path leads
        // beneath that. Unlike `pivot_root`, this also works on a machine that runs from its
        // initramfs.
        rustix::mount::mount_move(".", "/").cannot("make the image the root directory")?;
        Ok(())
    }
}
