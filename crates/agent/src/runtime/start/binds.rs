//! Mounts a task's volumes, secrets and host paths, in the task's first process.
//!
//! The supervisor does not do this itself, because a path may be on a file server that hangs. So
//! everything here but [`Binds::new`] makes only system calls, and a forked child may call it.

use std::ffi::{CStr, CString};
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use nix::sched::{CloneFlags, setns};
use nix::unistd::{setfsgid, setfsuid};
use rustix::fs::{self, AtFlags, CWD, FileType, Gid, Mode, OFlags, RawDir, ResolveFlags, Uid};
use rustix::io::{Errno, Result};
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags};
use rustix::mount::{OpenTreeFlags, open_tree};

use super::failure::{Failure, Step};
use super::mount_attributes::{Change, change_mount};
use super::namespaces::{OwnMounts, errno, open_directory};
use crate::formats::{Bind, Containment, Credentials};
use crate::host::process;
use crate::sandbox::data_dir::in_image;

/// The most entries of a directory that [`cover_with_copy`] copies.
const MAX_COPIED: usize = 2000;
const DIRECTORY: Mode = Mode::from_raw_mode(0o755);

/// What is to be mounted or created in one task's namespace.
#[derive(Default)]
pub(crate) struct Binds {
    /// Parents come before their children.
    mounts: Vec<(Source, Target, bool)>,
    /// Each mount as the task wrote it, for error messages.
    pub names: Vec<Bind>,
    working_dir: Option<Target>,
    links: Vec<(Target, CString)>,
    /// In an image: the host's user and group for its root, who owns what is created there.
    image_root: Option<(Uid, Gid)>,
}

enum Source {
    /// A path relative to the data directory, or an absolute one that the operator chose.
    Trusted(CString),
    /// A path in the cell's tmpfs.
    InMemory(CString),
    /// A path that the task chose, which must be beneath `allowed`.
    Chosen { path: CString, allowed: PathBuf, as_root: bool },
}

struct Target {
    /// For `/a/b`: `("/a", "a")`, and then `("/a/b", "b")`.
    steps: Vec<(CString, CString)>,
    is_in_sandbox: bool,
}

#[derive(Clone, Copy)]
enum Kind<'a> {
    Directory,
    File,
    LinkTo(&'a CStr),
}

pub(super) fn c_path(path: impl AsRef<Path>) -> io::Result<CString> {
    Ok(CString::new(path.as_ref().as_os_str().as_encoded_bytes())?)
}

impl Target {
    fn new(path: &Path) -> io::Result<Self> {
        let named = path.ancestors().filter_map(|path| Some((path, path.file_name()?)));
        let steps = named.map(|(path, name)| Ok((c_path(path)?, c_path(name)?)));
        let mut steps = steps.collect::<io::Result<Vec<_>>>()?;
        steps.reverse();
        Ok(Self { steps, is_in_sandbox: path.is_relative() })
    }
}

impl Binds {
    /// `secrets` is the directory of the task's secrets in the cell's tmpfs.
    pub fn new(containment: &Containment, sandbox: &Path, secrets: &Path) -> io::Result<Self> {
        let mut binds = Self { names: containment.binds.clone(), ..Self::default() };
        if let Some(root) = &containment.root {
            if !containment.secret_files.is_empty() {
                let target = in_image::SECRETS.into();
                binds.names.push(Bind { target, read_only: true, ..Bind::default() });
            }
            binds.working_dir =
                root.working_dir.as_deref().map(|it| Target::new(it.as_ref())).transpose()?;
            for link in &root.links {
                binds.links.push((Target::new(link.path.as_ref())?, c_path(&link.target)?));
            }
            let (uid, gid) = root.host_ids(0, 0);
            binds.image_root = Some((Uid::from_raw(uid), Gid::from_raw(gid)));
        }
        binds.names.sort_by_key(|bind| sandbox.join(&bind.target));
        for Bind { source, allowed, as_root, target, read_only } in &binds.names {
            let source = match allowed {
                _ if source.is_empty() => Source::InMemory(c_path(secrets)?),
                Some(allowed) => {
                    let allowed = allowed.into();
                    Source::Chosen { path: c_path(source)?, allowed, as_root: *as_root }
                }
                None => Source::Trusted(c_path(source)?),
            };
            binds.mounts.push((source, Target::new(target.as_ref())?, *read_only));
        }
        Ok(binds)
    }

    /// The process is in the task's mount namespace before and after. `cell` is a pidfd of the
    /// cell's init.
    pub(super) fn mount(
        &self,
        cell: BorrowedFd,
        own: &OwnMounts,
        sandbox: &CStr,
        user: Option<&Credentials>,
    ) -> std::result::Result<(), Failure> {
        let failed = |step| move |error| Failure { step, errno: errno(error) };
        let place = Place { namespace: own.namespace, sandbox, user, image_root: self.image_root };
        for (index, (source, target, read_only)) in (0..).zip(&self.mounts) {
            enter(cell).map_err(failed(Step::Contain))?;
            let tree = source.open(own, user, *read_only).map_err(failed(Step::Open(index)))?;
            enter(own.namespace).map_err(failed(Step::Contain))?;
            place.attach(&tree, target).map_err(failed(Step::Mount(index)))?;
        }
        for (path, target) in &self.links {
            place.create(path, Kind::LinkTo(target)).map_err(failed(Step::Contain))?;
        }
        if let Some(path) = &self.working_dir {
            place.create(path, Kind::Directory).map_err(failed(Step::ChangeDirectory))?;
        }
        Ok(())
    }
}

/// Also makes the namespace's topmost mount on `/` the process's root.
fn enter(namespace: BorrowedFd) -> Result<()> {
    setns(namespace, CloneFlags::CLONE_NEWNS).map_err(from_nix)
}

fn from_nix(error: nix::Error) -> Errno {
    Errno::from_raw_os_error(error as i32)
}

/// Has the kernel check file accesses as if `user` made them. The right to mount stays.
fn with_file_rights<T>(user: Option<&Credentials>, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let Some(user) = user else { return work() };
    process::set_thread_groups(user).map_err(from_nix)?;
    let gid = setfsgid(user.gid.into());
    let uid = setfsuid(user.uid.into());
    let result = work();
    setfsuid(uid);
    setfsgid(gid);
    result
}

fn open_path(start: impl AsFd, path: &CStr, more: OFlags) -> Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::CLOEXEC | more;
    fs::openat2(start, path, flags, Mode::empty(), ResolveFlags::NO_MAGICLINKS)
}

fn copy_tree(dir: impl AsFd, path: &CStr, more: OpenTreeFlags) -> Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE
        | OpenTreeFlags::AT_EMPTY_PATH;
    open_tree(dir, path, flags | more)
}

fn move_onto(tree: &OwnedFd, dir: &OwnedFd, name: &CStr) -> Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    mount::move_mount(tree, c"", dir, name, flags)
}

impl Source {
    /// Runs in the cell's template, where whatever is hidden from tasks is covered.
    fn open(
        &self,
        own: &OwnMounts,
        user: Option<&Credentials>,
        read_only: bool,
    ) -> Result<OwnedFd> {
        let tree = match self {
            Self::Trusted(path) => copy_tree(own.data_dir, path, OpenTreeFlags::empty())?,
            Self::InMemory(path) => copy_tree(own.tmpfs, path, OpenTreeFlags::empty())?,
            Self::Chosen { path, allowed, as_root } => {
                // Asking for a directory first makes an automounter mount it.
                let open = || {
                    open_path(CWD, path, OFlags::DIRECTORY)
                        .or_else(|_| open_path(CWD, path, OFlags::empty()))
                };
                let found = with_file_rights(user.filter(|_| !as_root), open)?;
                check_beneath(&found, allowed)?;
                copy_tree(&found, c"", OpenTreeFlags::empty())?
            }
        };
        if read_only {
            change_mount(tree.as_fd(), c"", Change::AllReadOnly).map_err(from_nix)?;
        }
        Ok(tree)
    }
}

/// Asks the kernel where the descriptor leads, so no swap of a link can fool the check. Fails with
/// `EXDEV` if that is outside `allowed`.
fn check_beneath(file: &OwnedFd, allowed: &Path) -> Result<()> {
    use std::os::unix::ffi::OsStrExt;
    let mut link = [0; 32];
    write!(&mut link[..], "/proc/self/fd/{}", file.as_raw_fd()).map_err(|_| Errno::INVAL)?;
    let link = CStr::from_bytes_until_nul(&link).map_err(|_| Errno::INVAL)?;
    let mut path = [0; libc::PATH_MAX as usize];
    let length = fs::readlinkat_raw(CWD, link, &mut path[..])?;
    let path = Path::new(std::ffi::OsStr::from_bytes(&path[..length]));
    if path.starts_with(allowed) { Ok(()) } else { Err(Errno::XDEV) }
}

/// The task's mount namespace, as a place to create mount points in.
struct Place<'a> {
    namespace: BorrowedFd<'a>,
    sandbox: &'a CStr,
    user: Option<&'a Credentials>,
    image_root: Option<(Uid, Gid)>,
}

impl Place<'_> {
    fn attach(&self, tree: &OwnedFd, target: &Target) -> Result<()> {
        let is_directory = FileType::from_raw_mode(fs::fstat(tree)?.st_mode).is_dir();
        let point = self.create(target, if is_directory { Kind::Directory } else { Kind::File })?;
        match FileType::from_raw_mode(fs::fstat(&point)?.st_mode).is_dir() {
            true if !is_directory => Err(Errno::ISDIR),
            false if is_directory => Err(Errno::NOTDIR),
            _ => move_onto(tree, &point, c""),
        }
    }

    /// Opens the path, after creating whatever part of it is missing.
    fn create(&self, target: &Target, kind: Kind) -> Result<OwnedFd> {
        // The user may not be allowed through the sandbox's parents, so start inside it.
        let start = if target.is_in_sandbox { self.sandbox } else { c"/" };
        let start = open_directory(start).map_err(from_nix)?;
        let open_path = |path, flags| open_path(&start, path, flags);
        let mut dir = open_path(c".", OFlags::empty())?;
        let root_device = fs::stat(c"/")?.st_dev;
        let mut copy = None;
        for (index, (path, name)) in target.steps.iter().enumerate() {
            let kind = if index + 1 == target.steps.len() { kind } else { Kind::Directory };
            let flags = match kind {
                Kind::LinkTo(_) => OFlags::NOFOLLOW,
                Kind::Directory | Kind::File => OFlags::empty(),
            };
            // Only the image's own files may be changed with the agent's rights.
            let is_in_image = self.image_root.is_some() && fs::fstat(&dir)?.st_dev == root_device;
            let owner = self.image_root.filter(|_| is_in_image);
            let user = self.user.filter(|_| !is_in_image);
            dir = with_file_rights(user, || {
                match open_path(path, flags) {
                    Err(Errno::NOENT) => {}
                    found => return found,
                }
                // Nothing is added to the host's root directory, even by root.
                let is_hosts_root = index == 0 && !is_in_image && !target.is_in_sandbox;
                match if is_hosts_root { Err(Errno::ROFS) } else { make(&dir, name, kind) } {
                    Err(Errno::ACCESS | Errno::ROFS) if !is_in_image => {
                        make(copy.insert(cover_with_copy(&dir)?), name, kind)?;
                        enter(self.namespace)?;
                    }
                    // Another task has just made it, or it is a link that leads nowhere.
                    Err(Errno::EXIST) => return open_path(path, flags),
                    made => made?,
                }
                if let Some((uid, gid)) = owner {
                    fs::chownat(&dir, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
                }
                open_path(path, flags)
            })?;
        }
        // Files that the task wrote to the copy would be lost.
        if let Some(copy) = copy {
            change_mount(copy.as_fd(), c"", Change::ReadOnly).map_err(from_nix)?;
        }
        Ok(dir)
    }
}

fn make(dir: &OwnedFd, name: &CStr, kind: Kind) -> Result<()> {
    match kind {
        Kind::Directory => fs::mkdirat(dir, name, DIRECTORY),
        Kind::File => fs::mknodat(dir, name, FileType::RegularFile, Mode::from_raw_mode(0o644), 0),
        Kind::LinkTo(target) => fs::symlinkat(target, dir, name),
    }
}

/// Mounts a tmpfs on `dir` that shows the same entries, and returns it. This lets a task without an
/// image have a mount point such as `/data`, in a directory that its user may not write to.
fn cover_with_copy(dir: &OwnedFd) -> Result<OwnedFd> {
    let original = fs::openat(dir, c".", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
    let tmpfs = mount::fsopen(c"tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    mount::fsconfig_set_string(&tmpfs, c"mode", c"755")?;
    mount::fsconfig_create(&tmpfs)?;
    let copy = mount::fsmount(&tmpfs, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
    move_onto(&copy, dir, c"")?;

    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut entries = RawDir::new(&original, &mut buffer);
    for _ in 0..MAX_COPIED {
        let Some(entry) = entries.next().transpose()? else { return Ok(copy) };
        let name = entry.file_name();
        if name != c"." && name != c".." {
            match copy_entry(&original, name, entry.file_type(), &copy) {
                // It has been removed since it was listed.
                Err(Errno::NOENT) => {}
                result => result?,
            }
        }
    }
    Err(Errno::TOOBIG)
}

fn copy_entry(from: &OwnedFd, name: &CStr, mut kind: FileType, to: &OwnedFd) -> Result<()> {
    if kind == FileType::Unknown {
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT;
        kind = FileType::from_raw_mode(fs::statat(from, name, flags)?.st_mode);
    }
    if kind.is_symlink() {
        let mut target = [0; libc::PATH_MAX as usize + 1];
        fs::readlinkat_raw(from, name, &mut target[..libc::PATH_MAX as usize])?;
        let target = CStr::from_bytes_until_nul(&target).map_err(|_| Errno::INVAL)?;
        return make(to, name, Kind::LinkTo(target));
    }
    let as_it_is = OpenTreeFlags::AT_SYMLINK_NOFOLLOW | OpenTreeFlags::AT_NO_AUTOMOUNT;
    let tree = copy_tree(from, name, as_it_is)?;
    make(to, name, if kind.is_dir() { Kind::Directory } else { Kind::File })?;
    move_onto(&tree, to, name)
}
