//! Acts with a task's rights from outside the supervisor: in a thread, or in a child process.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::unix::process::CommandExt;

use nix::errno::Errno;
use nix::unistd::{Gid, Uid, setfsgid, setfsuid};

use super::attributes::{self, OomScore};
use crate::supervisor::wire::Credentials;

/// Runs `work` on a thread of its own, whose every access to files the kernel checks as `user`'s.
pub(crate) fn with_file_rights<T: Send>(
    user: &Credentials,
    work: impl FnOnce() -> T + Send,
) -> io::Result<T> {
    let run = || {
        // SAFETY: the pointer is to as many groups as stated. The C library's wrapper would change
        // every thread.
        Errno::result(unsafe {
            libc::syscall(libc::SYS_setgroups, user.groups.len(), user.groups.as_ptr())
        })?;
        let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
        // These report no failure, only the value before the call.
        let _ = (setfsgid(gid), setfsuid(uid));
        if (setfsgid(gid), setfsuid(uid)) != (gid, uid) {
            return Err(Errno::EPERM.into());
        }
        Ok(work())
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, run)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Makes the command join a task's cgroup through `lists`, take a task's attributes, become its
/// user, and enter `cwd`.
pub(crate) fn join_task(
    command: &mut std::process::Command,
    lists: Vec<File>,
    user: Option<Credentials>,
    cwd: Option<CString>,
    keeps_attributes: bool,
) {
    let oom_score = OomScore::read();
    let enter = move || {
        lists.iter().try_for_each(|list| nix::unistd::write(list, b"0").map(drop))?;
        oom_score.reset()?;
        if !keeps_attributes {
            attributes::reset(user.is_some());
        }
        // SAFETY: every pointer is to data that outlives its call, with the length given.
        unsafe {
            libc::umask(0o022);
            if let Some(user) = &user {
                Errno::result(libc::setgroups(user.groups.len(), user.groups.as_ptr()))?;
                Errno::result(libc::setgid(user.gid))?;
                Errno::result(libc::setuid(user.uid))?;
            }
            if let Some(cwd) = &cwd {
                Errno::result(libc::chdir(cwd.as_ptr()))?;
            }
        }
        Ok(())
    };
    // SAFETY: the closure makes only system calls, on data prepared beforehand.
    unsafe { command.pre_exec(enter) };
}
