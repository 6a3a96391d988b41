//! How a new process gets into a task's namespaces, and gives up the rights that this took.
//!
//! All but [`Namespaces::fork`] make only system calls, so a forked child may call them.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;

use nix::errno::Errno;
use nix::sched::{CloneFlags, setns};
use nix::sys::prctl;
use rustix::fs::CWD;
use rustix::mount::{MoveMountFlags, OpenTreeFlags, UnmountFlags, move_mount, open_tree, unmount};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};

use super::fork::Parent;
use super::helper::in_helper;
use super::seccomp::Filter;

/// Those that a process can enter by itself. It is born into its PID namespace.
const JOINED: CloneFlags = CloneFlags::CLONE_NEWIPC.union(CloneFlags::CLONE_NEWNS);

pub(crate) struct Namespaces<'a> {
    /// A pidfd of a process that is in them: a cell's init, or a task's command.
    pub member: BorrowedFd<'a>,
    /// For a task's first process, which goes on from its cell's mounts to the task's own.
    pub own_mounts: Option<OwnMounts<'a>>,
}

pub(crate) struct OwnMounts<'a> {
    pub namespace: BorrowedFd<'a>,
    /// The data directory among the cell's mounts, and the sandbox's path from there.
    pub data_dir: BorrowedFd<'a>,
    pub sandbox: CString,
    /// Whether an earlier task's sandbox is still mounted where this one's belongs.
    pub is_reused: bool,
}

/// An ordinary user has the right to make and enter namespaces only within a user namespace.
pub(crate) fn user_namespace() -> CloneFlags {
    match nix::unistd::geteuid().is_root() {
        true => CloneFlags::empty(),
        false => CloneFlags::CLONE_NEWUSER,
    }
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
    /// Calls `fork` so that its child is in the PID namespace, and is a child of this process. The
    /// parent that `fork` is given also tells the child whether it has yet to [`join`](Self::join).
    pub(super) fn fork(
        &self,
        own: Option<&File>,
        fork: impl FnOnce(Parent) -> io::Result<i32>,
    ) -> io::Result<i32> {
        let Some(own) = own else {
            return in_helper(|| {
                setns(self.member, user_namespace() | CloneFlags::CLONE_NEWPID | JOINED)?;
                fork(Parent::OfHelper)
            });
        };
        setns(self.member, CloneFlags::CLONE_NEWPID)?;
        let forked = fork(Parent::Caller);
        if setns(own, CloneFlags::CLONE_NEWPID).is_err() {
            // Later children would be born among this principal's tasks.
            std::process::abort();
        }
        forked
    }

    /// Mounts the sandbox at `path` too, if the process is its task's first.
    pub(super) fn join(&self, parent: Parent, path: &CStr) -> nix::Result<()> {
        if parent == Parent::Caller {
            setns(self.member, JOINED)?;
        }
        let Some(own) = &self.own_mounts else { return Ok(()) };
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::AT_SYMLINK_NOFOLLOW;
        let sandbox = open_tree(own.data_dir, own.sandbox.as_c_str(), flags).map_err(errno)?;
        setns(own.namespace, CloneFlags::CLONE_NEWNS)?;
        if own.is_reused {
            unmount(path, UnmountFlags::DETACH).map_err(errno)?;
        }
        move_mount(&sandbox, c"", CWD, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH).map_err(errno)
    }
}

/// Leaves this process no privilege, and no way to gain one.
pub(super) fn confine(filter: &Filter) -> nix::Result<()> {
    // Again, since a change of user takes it from the sysctl `fs.suid_dumpable`.
    prctl::set_dumpable(false)?;
    prctl::set_no_new_privs()?;
    let none = CapabilitySet::empty();
    let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
    set_capabilities(None, sets).map_err(errno)?;
    filter.install()
}
