//! The command of a contained task, whose namespaces a health check enters.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use nix::poll::PollFlags;

use super::mount::owner_of;
use crate::host::process::{has_event, open_pidfd};
use crate::runtime::cgroups::Group;
use crate::runtime::start::{LiveMounts, Mounts, Namespaces};

pub(crate) struct TaskProcess {
    pid: i32,
    /// Used instead of the pid, which may be reused.
    pidfd: OwnedFd,
}

impl TaskProcess {
    /// The error's kind is `NotFound` if it is gone.
    pub fn open(pid: i32, group: Option<&Group>) -> io::Result<Self> {
        let pidfd = open_pidfd(pid)?;
        let is_tasks = group.is_none_or(|group| group.processes().contains(&pid));
        is_tasks.then_some(Self { pid, pidfd }).ok_or(ErrorKind::NotFound.into())
    }

    /// Whether it has begun to exit. It loses its mounts before its pidfd becomes readable.
    pub fn has_ended(&self) -> bool {
        let is_gone = |error: io::Error| {
            error.kind() == ErrorKind::NotFound || error.raw_os_error() == Some(libc::ESRCH)
        };
        self.namespace("mnt").is_err_and(is_gone) || has_event(&self.pidfd, PollFlags::POLLIN)
    }

    pub fn mounts(&self, in_image: bool) -> io::Result<LiveMounts> {
        // A process cannot leave its PID namespace, so that namespace is always the cell's.
        let user_namespace = owner_of(&self.namespace("pid")?)?;
        let namespace = self.namespace("mnt")?;
        let is_made_by_task =
            owner_of(&namespace)?.metadata()?.ino() != user_namespace.metadata()?.ino();
        let image = in_image.then(|| self.user_namespace_below(&user_namespace)).transpose()?;
        Ok(LiveMounts { namespace, user_namespace, is_made_by_task, image })
    }

    /// The child of the user namespace `outer` that the process is in, directly or not.
    fn user_namespace_below(&self, outer: &File) -> io::Result<File> {
        let mut namespace = self.namespace("user")?;
        loop {
            let parent = owner_of(&namespace)?;
            if parent.metadata()?.ino() == outer.metadata()?.ino() {
                return Ok(namespace);
            }
            namespace = parent;
        }
    }

    pub fn namespaces<'a>(&'a self, mounts: &'a LiveMounts) -> Namespaces<'a> {
        Namespaces { member: self.pidfd.as_fd(), mounts: Mounts::Live(mounts) }
    }

    fn namespace(&self, kind: &str) -> io::Result<File> {
        File::open(format!("/proc/{}/ns/{kind}", self.pid))
    }
}
