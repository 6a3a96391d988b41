//! How a new process enters a task's namespaces, and then drops the privileges that this needed.
//!
//! What a forked child calls here makes only system calls.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::sched::{CloneFlags, setns};
use nix::sys::prctl;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use rustix::mount::{MoveMountFlags, OpenTreeFlags, UnmountFlags, move_mount, open_tree, unmount};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};

use super::binds::Binds;
use super::failure::Failure;
use super::fork::Parent;
use super::helper::in_helper;
use super::seccomp::Filter;
use crate::formats::{Bind, Credentials};
use crate::host::process;

/// What an image's root may do, within its user namespace: Docker's default capabilities, less
/// those that have no effect there.
const OF_IMAGE_ROOT: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SETPCAP)
    .union(CapabilitySet::SYS_CHROOT);

pub(crate) struct Namespaces<'a> {
    /// A pidfd of a process in the namespaces: a cell's init, or a task's command.
    pub member: BorrowedFd<'a>,
    pub mounts: Mounts<'a>,
}

pub(crate) enum Mounts<'a> {
    /// For a task's first process, which enters the cell's mounts and then the task's own.
    Own(OwnMounts<'a>),
    /// For a later process, such as a health check.
    Live(&'a LiveMounts),
    /// For a task's output writer, which stays in the cell's template.
    Template,
}

/// The mounts of a task's running command, which may have moved into namespaces of its own making.
pub(crate) struct LiveMounts {
    pub namespace: File,
    /// The cell's user namespace, even if the command has left it. The task has no rights there.
    pub user_namespace: File,
    /// If the task made the mount namespace, paths in it must be resolved with the task's rights
    /// only.
    pub is_made_by_task: bool,
    /// The user namespace of the task's image, even if the command has left it.
    pub image: Option<File>,
}

pub(crate) struct OwnMounts<'a> {
    pub namespace: BorrowedFd<'a>,
    /// The data directory among the cell's mounts, and the sandbox's path from there.
    pub data_dir: BorrowedFd<'a>,
    pub sandbox: CString,
    /// Whether an earlier task's sandbox is still mounted at this task's path.
    pub is_reused: bool,
    /// The cell's tmpfs.
    pub tmpfs: BorrowedFd<'a>,
    /// The user namespace of the task's image.
    pub image: Option<BorrowedFd<'a>>,
    pub binds: Binds,
}

/// A user other than root can create and enter namespaces only within a user namespace.
pub(crate) fn user_namespace() -> CloneFlags {
    if nix::unistd::geteuid().is_root() { CloneFlags::empty() } else { CloneFlags::CLONE_NEWUSER }
}

/// This process's PID namespace, if it has the right to return to it.
pub(super) fn own_pid_namespace() -> Option<File> {
    let own = File::open("/proc/self/ns/pid").ok()?;
    setns(&own, CloneFlags::CLONE_NEWPID).is_ok().then_some(own)
}

pub(super) fn errno(error: rustix::io::Errno) -> Errno {
    Errno::from_raw(error.raw_os_error())
}

impl Namespaces<'_> {
    /// Calls `fork` so that its child is in the PID namespace, and is a child of this process.
    pub(super) fn fork(
        &self,
        own: Option<&File>,
        fork: impl FnOnce(Parent) -> io::Result<i32>,
    ) -> io::Result<i32> {
        let Some(own) = own else {
            return in_helper(|| {
                let user = match &self.mounts {
                    Mounts::Own(_) | Mounts::Template => self.member,
                    Mounts::Live(live) => live.user_namespace.as_fd(),
                };
                if !user_namespace().is_empty() {
                    setns(user, CloneFlags::CLONE_NEWUSER)?;
                }
                setns(self.member, CloneFlags::CLONE_NEWPID)?;
                fork(Parent::OfHelper)
            });
        };
        setns(self.member, CloneFlags::CLONE_NEWPID)?;
        let forked = fork(Parent::Caller);
        if setns(own, CloneFlags::CLONE_NEWPID).is_err() {
            // Otherwise all later children would start in this principal's PID namespace.
            std::process::abort();
        }
        forked
    }

    /// Mounts the sandbox at `path` too, if the process is its task's first.
    pub(super) fn join(&self, path: &CStr) -> nix::Result<()> {
        setns(self.member, CloneFlags::CLONE_NEWIPC)?;
        let own = match &self.mounts {
            Mounts::Own(own) => own,
            Mounts::Live(live) => return setns(&live.namespace, CloneFlags::CLONE_NEWNS),
            Mounts::Template => return setns(self.member, CloneFlags::CLONE_NEWNS),
        };
        setns(self.member, CloneFlags::CLONE_NEWNS)?;
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::AT_SYMLINK_NOFOLLOW;
        let sandbox = open_tree(own.data_dir, own.sandbox.as_c_str(), flags).map_err(errno)?;
        setns(own.namespace, CloneFlags::CLONE_NEWNS)?;
        let open = || open_directory(path);
        if own.is_reused {
            nix::unistd::fchdir(open()?)?;
            unmount(c".", UnmountFlags::DETACH).map_err(errno)?;
        }
        let flags =
            MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
        move_mount(&sandbox, c"", open()?, c"", flags).map_err(errno)
    }

    /// Mounts the volumes, secrets and host paths, if the process is its task's first.
    pub(super) fn mount_binds(
        &self,
        sandbox: &CStr,
        user: Option<&Credentials>,
    ) -> Result<(), Failure> {
        match &self.mounts {
            Mounts::Own(own) => own.binds.mount(self.member, own, sandbox, user),
            Mounts::Live(_) | Mounts::Template => Ok(()),
        }
    }

    /// The mounts that a [`Failure`] refers to by index.
    pub fn binds(&self) -> Vec<Bind> {
        match &self.mounts {
            Mounts::Own(own) => own.binds.names.clone(),
            Mounts::Live(_) | Mounts::Template => Vec::new(),
        }
    }

    /// The user namespace of the task's image.
    pub(super) fn image(&self) -> Option<BorrowedFd<'_>> {
        match &self.mounts {
            Mounts::Own(own) => own.image,
            Mounts::Live(live) => live.image.as_ref().map(File::as_fd),
            Mounts::Template => None,
        }
    }

    /// The descriptors that a process still needs after it has joined, in rising order.
    pub(super) fn descriptors(&self) -> Vec<RawFd> {
        let mut all = Vec::from_iter(self.image());
        if let Mounts::Own(own) = &self.mounts {
            all.extend([self.member, own.namespace, own.data_dir, own.tmpfs]);
        }
        BTreeSet::from_iter(all.iter().map(AsRawFd::as_raw_fd)).into_iter().collect()
    }

    pub(super) fn are_made_by_task(&self) -> bool {
        matches!(self.mounts, Mounts::Live(live) if live.is_made_by_task)
    }
}

/// Opens a directory without following any link, because a task may have planted one.
pub(super) fn open_directory(path: &CStr) -> nix::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS).map_err(errno)
}

/// Uses raw system calls, because libc would wait for threads that exist only in the parent.
pub(super) fn become_user(user: &Credentials) -> nix::Result<()> {
    use rustix::thread::{Gid, Uid, set_thread_gid, set_thread_uid};
    process::set_thread_groups(user)?;
    let changed = set_thread_gid(Gid::from_raw(user.gid))
        .and_then(|()| set_thread_uid(Uid::from_raw(user.uid)));
    changed.map_err(errno)
}

/// Drops all privileges on the host, and every way to regain them. `image` is the user namespace of
/// the task's image, which the process enters.
pub(super) fn confine(filter: &Filter, image: Option<BorrowedFd>) -> nix::Result<()> {
    let mut kept = CapabilitySet::empty();
    if let Some(namespace) = image {
        setns(namespace, CloneFlags::CLONE_NEWUSER)?;
        if nix::unistd::getuid().is_root() {
            kept = OF_IMAGE_ROOT;
        }
    }
    // Set this again, because a change of user resets it to the sysctl `fs.suid_dumpable`.
    prctl::set_dumpable(false)?;
    prctl::set_no_new_privs()?;
    let sets =
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    set_capabilities(None, sets).map_err(errno)?;
    filter.install()
}
