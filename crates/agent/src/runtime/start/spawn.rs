//! Forks and executes a process as part of a task, without waiting for the exec.
//!
//! The child makes only system calls, on data prepared beforehand.

use std::convert::Infallible;
use std::ffi::{CStr, CString, c_char};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, OFlag, fcntl};
use nix::poll::PollFlags;
use nix::sched::{CloneFlags, setns};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::SigSet;

use super::attributes::{self, OomScore};
use super::failure::{Failure, Step};
use super::fork::{Parent, fork_into};
use super::namespaces::{self, Namespaces, become_user, open_directory};
use super::program::Program;
use super::seccomp::Filter;
use super::user_namespace::become_user_with_capabilities;
use crate::formats::{Credentials, Launch};
use crate::host::process::{self, Exit};
use crate::runtime::cgroups::JoinFiles;

/// The child's descriptor for the status pipe, on which it reports a failure before the exec.
const STATUS_FD: RawFd = 3;
/// The fetcher's descriptor for its request.
pub(crate) const FETCH_REQUEST_FD: RawFd = 4;

/// What this process needs to know about itself in order to start tasks' processes.
pub(crate) struct Inherited {
    pub open_files: libc::rlimit,
    oom_score: OomScore,
    null: File,
    pid_namespace: Option<File>,
}

impl Inherited {
    pub fn read() -> io::Result<Self> {
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        Ok(Self {
            open_files: libc::rlimit { rlim_cur: soft, rlim_max: hard },
            oom_score: OomScore::read(),
            null: File::open("/dev/null")?,
            pid_namespace: namespaces::own_pid_namespace(),
        })
    }

    /// Raises the limit on open files. The supervisor holds two descriptors for each task.
    pub fn raise_own_limit(self) -> io::Result<Self> {
        setrlimit(Resource::RLIMIT_NOFILE, self.open_files.rlim_max, self.open_files.rlim_max)?;
        Ok(self)
    }
}

/// Returns the child's pid, and the status pipe for [`Failure::read`].
pub(crate) fn spawn(
    program: &Program,
    join_files: &JoinFiles,
    inherited: &Inherited,
) -> io::Result<(i32, OwnedFd)> {
    let argv = pointers(&program.argv);
    let env = pointers(&program.env);
    let (status_pipe, status_writer) = nix::unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
    let owns_cgroup = !join_files.lists.is_empty() && program.user.is_none_or(|user| user.uid == 0);
    let filter = program.namespaces.as_ref().map(|_| Filter::new(owns_cgroup));
    let namespaces = program.namespaces.as_ref();
    let mut kept = namespaces.map(Namespaces::descriptors).unwrap_or_default();
    kept.extend(program.passed.iter().chain(&program.gate).map(AsRawFd::as_raw_fd));
    kept.sort_unstable();
    let pass_descriptors = || {
        let pass = |fd| fcntl(fd, FcntlArg::F_SETFD(FdFlag::empty())).map(drop);
        program.passed.iter().try_for_each(pass).map_err(Step::Prepare.failed())
    };
    let fetcher = program.fetcher.as_ref().map(|it| (it, pointers(&it.argv), pointers(&it.env)));
    let start = |status_writer: &mut RawFd| {
        // This opens a file in /proc, so it comes before the task's mounts and limits.
        set_oom_score(program, inherited).map_err(Step::Prepare.failed())?;
        if let Some(namespaces) = namespaces {
            // Until its exec, the child has a copy of the supervisor's memory, with every tenant's
            // environment. Up to here, its capabilities have kept other tasks from reading it.
            nix::sys::prctl::set_dumpable(false).map_err(Step::Contain.failed())?;
            namespaces.join(&program.sandbox).map_err(Step::Contain.failed())?;
        }
        prepare(program, inherited, &kept, status_writer)?;
        program.gate.map_or(Ok(()), await_output_writer)?;
        namespaces.map_or(Ok(()), |it| it.mount_binds(&program.sandbox, program.user))?;
        if let Some((fetcher, argv, env)) = &fetcher {
            let become_fetcher =
                || pass_descriptors().and_then(|()| execute(&fetcher.program, false, argv, env));
            let Some(namespaces) = namespaces.filter(|it| it.image().is_some()) else {
                enter_task(program, filter.as_ref())?;
                return become_fetcher();
            };
            fetch_for_image(program, namespaces.member, filter.as_ref(), become_fetcher)?;
        } else {
            pass_descriptors()?;
        }
        enter_task(program, filter.as_ref())?;
        execute_command(program, &argv, &env)
    };
    let fork = |parent| {
        fork_into(join_files, parent, |joined| {
            let mut status_writer = status_writer.as_raw_fd();
            let joined = joined.map_err(Step::JoinCgroup.failed());
            let Err(failure) = joined.and_then(|()| start(&mut status_writer));
            failure.write(status_writer);
            127
        })
    };
    let pid = match &program.namespaces {
        Some(namespaces) => namespaces.fork(inherited.pid_namespace.as_ref(), fork)?,
        None => fork(Parent::Caller)?,
    };
    Ok((pid, status_pipe))
}

/// The fetcher's last step: executes the command, or reports a failure on the status pipe.
pub(crate) fn become_command(launch: &Launch) {
    let attempt = || {
        let stdout = io::stdout();
        let stderr = io::stderr();
        let program = Program::new(launch, ".".as_ref(), [stdout.as_fd(), stderr.as_fd()]);
        let program = program.map_err(|_| Failure { step: Step::Prepare, errno: Errno::EINVAL })?;
        // SAFETY: the call takes no pointer.
        check(Step::Prepare, unsafe { libc::fcntl(STATUS_FD, libc::F_SETFD, libc::FD_CLOEXEC) })?;
        if let Some(cwd) = &program.cwd {
            nix::unistd::chdir(cwd.as_c_str()).map_err(Step::ChangeDirectory.failed())?;
        }
        process::restore_default_action(libc::SIGPIPE);
        execute_command(&program, &pointers(&program.argv), &pointers(&program.env))
    };
    let Err(failure) = attempt();
    failure.write(STATUS_FD);
}

fn pointers(strings: &[CString]) -> Vec<*const c_char> {
    strings.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]).collect()
}

fn check(step: Step, result: i32) -> Result<(), Failure> {
    Errno::result(result).map(drop).map_err(step.failed())
}

fn set_oom_score(program: &Program, inherited: &Inherited) -> nix::Result<()> {
    if program.exec_mark.is_some() { OomScore::maximize() } else { inherited.oom_score.reset() }
}

/// Sets up the session, descriptors and attributes. `kept` are the other descriptors that stay open
/// until the exec, in rising order.
fn prepare(
    program: &Program,
    inherited: &Inherited,
    kept: &[RawFd],
    status_writer: &mut RawFd,
) -> Result<(), Failure> {
    let check = |result| check(Step::Prepare, result);
    // SAFETY: every pointer is to data that outlives its call. The descriptors that are replaced
    // or closed are this child's copies, and their owners are never dropped here.
    unsafe {
        check(libc::setsid())?;
        check(libc::dup2(program.stdin.unwrap_or(inherited.null.as_fd()).as_raw_fd(), 0))?;
        if program.has_terminal {
            check(libc::ioctl(0, libc::TIOCSCTTY, 0))?;
        }
        check(libc::dup2(program.stdout.as_raw_fd(), 1))?;
        check(libc::dup2(program.stderr.as_raw_fd(), 2))?;
        // Copy the request out of the way first, in case it has the status pipe's number.
        let copy =
            |it: BorrowedFd| libc::fcntl(it.as_raw_fd(), libc::F_DUPFD, FETCH_REQUEST_FD + 1);
        let fetch_request = program.fetcher.as_ref().map(|it| copy(it.request));
        let flags = if fetch_request.is_some() { 0 } else { libc::O_CLOEXEC };
        if *status_writer != STATUS_FD {
            check(libc::dup3(*status_writer, STATUS_FD, flags))?;
        }
        *status_writer = STATUS_FD;
        let mut last_kept = STATUS_FD;
        if let Some(request) = fetch_request {
            check(libc::dup2(request, FETCH_REQUEST_FD))?;
            libc::close(request);
            last_kept = FETCH_REQUEST_FD;
        }
        // Exec would close these too, but a child that hangs before it must not keep them open.
        for &next in kept.iter().chain(&[RawFd::MAX]) {
            if next > last_kept + 1 {
                libc::syscall(libc::SYS_close_range, last_kept + 1, next - 1, 0);
            }
            last_kept = last_kept.max(next);
        }
        if program.keeps_attributes {
            check(libc::setrlimit(libc::RLIMIT_NOFILE, &inherited.open_files))?;
        } else {
            attributes::reset(program.user.is_some());
        }
        libc::umask(0o022);
    }
    if let Some(mark) = program.exec_mark {
        mark.apply();
        // The agent may ignore signals, for example under `nohup`. The supervisor ignores none.
        (1..=64).for_each(process::restore_default_action);
    }
    Ok(())
}

/// The writer sends the `errno` of opening its file, or 0. That may hang, so a kill must get through.
fn await_output_writer(gate: BorrowedFd) -> Result<(), Failure> {
    restore_signals()?;
    let mut byte = [0];
    let errno = match nix::unistd::read(gate, &mut byte) {
        Ok(1) if byte == [0] => return Ok(()),
        Ok(1) => Errno::from_raw(byte[0].into()),
        _ => Errno::ECHILD,
    };
    Err(Failure { step: Step::OpenOutput, errno })
}

/// Runs the fetcher as a child, and waits for it. It needs the host's libraries and certificates,
/// so it runs in the cell's template, with the task's sandbox as its directory. If it fails, it has
/// left the reason for the supervisor, and this process exits.
fn fetch_for_image(
    program: &Program,
    cell: BorrowedFd,
    filter: Option<&Filter>,
    become_fetcher: impl FnOnce() -> Result<Infallible, Failure>,
) -> Result<(), Failure> {
    let sandbox = open_directory(&program.sandbox).map_err(Step::Prepare.failed())?;
    let fetcher = fork_into(&JoinFiles::default(), Parent::Caller, |_| {
        let Err(failure) = setns(cell, CloneFlags::CLONE_NEWNS)
            .and_then(|()| nix::unistd::fchdir(&sandbox))
            .map_err(Step::Contain.failed())
            .and_then(|()| drop_privileges(program.user, None, filter))
            .and_then(|()| restore_signals())
            .and_then(|()| become_fetcher());
        failure.write(STATUS_FD);
        127
    });
    let fetcher = fetcher.map_err(|_| Failure { step: Step::Prepare, errno: Errno::EAGAIN })?;
    // SAFETY: the calls take no pointer. This process is a forked child, which owns neither
    // descriptor, and must not run what belongs to its parent.
    unsafe {
        if process::wait(fetcher, 0).is_none_or(|(_, exit, _)| exit != Exit::Code(0)) {
            libc::_exit(127);
        }
        libc::close(FETCH_REQUEST_FD);
        check(Step::Prepare, libc::fcntl(STATUS_FD, libc::F_SETFD, libc::FD_CLOEXEC))
    }
}

/// `image` is the user namespace of the task's image. A contained process has a `filter`.
fn drop_privileges(
    user: Option<&Credentials>,
    image: Option<BorrowedFd>,
    filter: Option<&Filter>,
) -> Result<(), Failure> {
    let become_user = if image.is_some() { become_user_with_capabilities } else { become_user };
    user.map_or(Ok(()), become_user).map_err(Step::BecomeUser.failed())?;
    filter.map_or(Ok(()), |it| namespaces::confine(it, image)).map_err(Step::Contain.failed())
}

fn restore_signals() -> Result<(), Failure> {
    process::restore_default_action(libc::SIGPIPE);
    SigSet::empty().thread_set_mask().map_err(Step::Prepare.failed())
}

/// Becomes the task's user, in the task's directory.
fn enter_task(program: &Program, filter: Option<&Filter>) -> Result<(), Failure> {
    let enter = || {
        let entered = if program.namespaces.is_some() {
            open_directory(&program.sandbox).and_then(nix::unistd::fchdir)
        } else {
            nix::unistd::chdir(program.sandbox.as_c_str())
        };
        entered.map_err(Step::Prepare.failed())
    };
    let is_tasks_path = program.namespaces.as_ref().is_some_and(|it| it.are_made_by_task());
    if !is_tasks_path {
        // Do this before the change of user, who may not be allowed through the parent directories.
        enter()?;
    }
    drop_privileges(program.user, program.namespaces.as_ref().and_then(|it| it.image()), filter)?;
    if is_tasks_path {
        enter()?;
    }
    // SAFETY: every pointer is to data that outlives its call, and `prepare` opened `STATUS_FD`.
    unsafe {
        // This must follow the change of user, which clears the setting.
        if program.dies_with_parent {
            check(Step::Prepare, libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as usize))?;
            // If the parent has already died, the status pipe has no reader.
            if process::has_event(BorrowedFd::borrow_raw(STATUS_FD), PollFlags::empty()) {
                return Err(Failure { step: Step::Prepare, errno: Errno::ESRCH });
            }
        }
        if let Some(dir) = &program.temp_dir {
            check(Step::Prepare, libc::mkdir(dir.as_ptr(), 0o700))?;
        }
        if let Some(cwd) = &program.cwd {
            check(Step::ChangeDirectory, libc::chdir(cwd.as_ptr()))?;
        }
    }
    restore_signals()
}

fn execute_command(
    program: &Program,
    argv: &[*const c_char],
    env: &[*const c_char],
) -> Result<Infallible, Failure> {
    // This comes last, because the fetcher must still write the task's files.
    if program.cannot_write_files {
        attributes::forbid_writing_files().map_err(Step::Prepare.failed())?;
    }
    execute(&program.candidates, program.search.is_some(), argv, env)
}

fn execute(
    candidates: &[CString],
    is_search: bool,
    argv: &[*const c_char],
    env: &[*const c_char],
) -> Result<Infallible, Failure> {
    // SAFETY: the path ends in NUL.
    let exists = |path: &CStr| unsafe { libc::access(path.as_ptr(), libc::F_OK) } == 0;
    let mut errno = Errno::ENOENT;
    for path in candidates {
        // SAFETY: both arrays end in null, and point to strings that the caller owns.
        unsafe { libc::execve(path.as_ptr(), argv.as_ptr(), env.as_ptr()) };
        match Errno::last() {
            Errno::ENOENT | Errno::ENOTDIR => {}
            // A directory in PATH that the user may not enter does not hold the program.
            Errno::EACCES if is_search && !exists(path) => {}
            Errno::EACCES => errno = Errno::EACCES,
            errno => return Err(Failure { step: Step::Execute, errno }),
        }
    }
    Err(Failure { step: Step::Execute, errno })
}
