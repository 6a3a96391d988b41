//! How a new process enters a task's namespaces, and then drops the privileges that this needed.
//!
//! All but [`Namespaces::fork`] make only system calls, so a forked child may call them.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use nix::errno::Errno;
use nix::sched::{CloneFlags, setns};
use nix::sys::prctl;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use rustix::mount::{MoveMountFlags, OpenTreeFlags, UnmountFlags, move_mount, open_tree, unmount};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};

use super::fork::Parent;
use super::helper::in_helper;
use super::seccomp::Filter;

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
}

/// The mounts of a task's running command, which may have moved into namespaces of its own making.
pub(crate) struct LiveMounts {
    pub namespace: File,
    /// The cell's user namespace, even if the command has left it. The task has no rights there.
    pub user_namespace: File,
    /// If the task made the mount namespace, paths in it must be resolved with the task's rights
    /// only.
    pub is_made_by_task: bool,
}

pub(crate) struct OwnMounts<'a> {
    pub namespace: BorrowedFd<'a>,
    /// The data directory among the cell's mounts, and the sandbox's path from there.
    pub data_dir: BorrowedFd<'a>,
    pub sandbox: CString,
    /// Whether an earlier task's sandbox is still mounted at this task's path.
    pub is_reused: bool,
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
                    Mounts::Own(_) => self.member,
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
        };
        setns(self.member, CloneFlags::CLONE_NEWNS)?;
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::AT_SYMLINK_NOFOLLOW;
        let sandbox = open_tree(own.data_dir, own.sandbox.as_c_str(), flags).map_err(errno)?;
        setns(own.namespace, CloneFlags::CLONE_NEWNS)?;
        // Follow no symlinks: the previous task may have planted one to get something else
        // unmounted.
        let open = || {
            let flags = OFlags::PATH | OFlags::DIRECTORY;
            openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS).map_err(errno)
        };
        if own.is_reused {
            nix::unistd::fchdir(open()?)?;
            unmount(c".", UnmountFlags::DETACH).map_err(errno)?;
        }
        let flags =
            MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
        move_mount(&sandbox, c"", open()?, c"", flags).map_err(errno)
    }

    pub(super) fn are_made_by_task(&self) -> bool {
        matches!(self.mounts, Mounts::Live(live) if live.is_made_by_task)
    }
}

/// Drops all privileges, and every way to regain them.
pub(super) fn confine(filter: &Filter) -> nix::Result<()> {
    // Set this again, because a change of user resets it to the sysctl `fs.suid_dumpable`.
    prctl::set_dumpable(false)?;
    prctl::set_no_new_privs()?;
    let none = CapabilitySet::empty();
    let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
    set_capabilities(None, sets).map_err(errno)?;
    filter.install()
}
