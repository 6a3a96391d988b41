//! Acts with a task's rights from outside the supervisor: in a thread, or in a child process.

use std::ffi::CString;
use std::fs::File;
use std::os::unix::process::CommandExt;

use nix::errno::Errno;

use super::attributes::{self, OomScore};
use crate::host::users::Credentials;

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
