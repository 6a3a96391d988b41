//! The user namespace of a task in an image, which maps the image's users to the host's.
//!
//! The image's user becomes the task's user. An agent that is root also maps the image's other
//! users, to a range of ids that no account has. So an entrypoint can start as the image's root,
//! change owners and become another user, and is never root on the host.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::prctl;
use nix::unistd::{getegid, geteuid};
use rustix::thread::{capabilities, set_capabilities};

use super::fork::{Parent, fork_into};
use super::helper::in_helper;
use super::namespaces::{become_user, errno};
use crate::formats::{Credentials, IdMap, Root};
use crate::host::process;
use crate::runtime::cgroups::JoinFiles;

impl IdMap {
    /// How many of an image's ids are mapped, from 0.
    pub(crate) const RANGE: u32 = 65536;

    /// The host's id for one of the image's. An id that is not mapped acts as the task's own.
    pub(crate) fn host_id(&self, id: u32) -> u32 {
        match self.range_start {
            Some(start) if id != self.in_image && id < Self::RANGE => start + id,
            _ => self.on_host,
        }
    }

    /// As `/proc/PID/uid_map` takes it.
    fn text(&self) -> String {
        let after = self.in_image.saturating_add(1);
        let others = [0..self.in_image.min(Self::RANGE), after..Self::RANGE];
        let others = others.into_iter().filter(|ids| !ids.is_empty() && self.range_start.is_some());
        let line = |first, count| format!("{first} {} {count}\n", self.host_id(first));
        others.map(|ids| line(ids.start, ids.len())).chain([line(self.in_image, 1)]).collect()
    }
}

impl Root {
    /// Whether the task starts as the image's root, and so may become another of its users.
    pub(crate) fn may_change_user(&self) -> bool {
        self.uids.in_image == 0 && self.uids.range_start.is_some()
    }

    pub(crate) fn host_ids(&self, uid: u32, gid: u32) -> (u32, u32) {
        (self.uids.host_id(uid), self.gids.host_id(gid))
    }
}

/// `cell` is a pidfd of the cell's init.
pub(crate) fn make_user_namespace(uids: IdMap, gids: IdMap, cell: BorrowedFd) -> io::Result<File> {
    let write_maps = |process: &str| {
        fs::write(format!("/proc/{process}/uid_map"), uids.text())?;
        fs::write(format!("/proc/{process}/gid_map"), gids.text())?;
        File::open(format!("/proc/{process}/ns/user"))
    };
    if !geteuid().is_root() {
        return in_helper(|| {
            setns(cell, CloneFlags::CLONE_NEWUSER)?;
            unshare(CloneFlags::CLONE_NEWUSER)?;
            write_maps("self")
        });
    }
    // The task's user creates the namespace, so that the kernel's limits for each user, such as on
    // inotify instances, are charged to that user and not to root.
    let owner = Credentials { uid: uids.on_host, gid: gids.on_host, groups: Vec::new() };
    let (mut socket, far_end) = UnixStream::pair()?;
    let pid = fork_into(&JoinFiles::default(), Parent::Caller, |_| {
        let made =
            become_user_with_capabilities(&owner).and_then(|()| unshare(CloneFlags::CLONE_NEWUSER));
        let _ = nix::unistd::write(&far_end, &[made.err().map_or(0, |errno| errno as u8)]);
        // SAFETY: this is the child's copy, whose owner is never dropped here.
        unsafe { libc::close(socket.as_raw_fd()) };
        // The maps can be written only from outside, and while this process lives.
        nix::unistd::read(&far_end, &mut [0]).is_err().into()
    })?;
    drop(far_end);
    let mut answer = [0];
    let namespace = socket.read_exact(&mut answer).and_then(|()| match answer {
        [0] => write_maps(&pid.to_string()),
        [errno] => Err(io::Error::from_raw_os_error(errno.into())),
    });
    process::kill_and_reap(pid);
    namespace
}

/// The process may then create or enter a user namespace, whatever the machine allows its users.
/// It makes only system calls, so a forked child may call it.
pub(super) fn become_user_with_capabilities(user: &Credentials) -> nix::Result<()> {
    let all = capabilities(None).map_err(errno)?;
    prctl::set_keepcaps(true)?;
    become_user(user)?;
    // The change of user has reset this to the sysctl `fs.suid_dumpable`.
    prctl::set_dumpable(false)?;
    set_capabilities(None, all).map_err(errno)
}

/// The maps of an agent that is not root, which can map only its own ids.
pub(crate) fn own_id_maps(uid: u32, gid: u32) -> (IdMap, IdMap) {
    let map = |in_image, on_host| IdMap { in_image, on_host, range_start: None };
    (map(uid, geteuid().as_raw()), map(gid, getegid().as_raw()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_images_user_is_the_tasks_and_the_others_follow_in_order() {
        let text = |in_image, range_start| IdMap { in_image, on_host: 7, range_start }.text();
        assert_eq!(text(0, Some(100_000)), "1 100001 65535\n0 7 1\n");
        assert_eq!(text(999, Some(100_000)), "0 100000 999\n1000 101000 64536\n999 7 1\n");
        assert_eq!(text(70_000, Some(100_000)), "0 100000 65536\n70000 7 1\n");
        assert_eq!(text(999, None), "999 7 1\n");
    }
}
