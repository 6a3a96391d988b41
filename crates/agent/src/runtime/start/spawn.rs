//! Starts a process inside its cgroup, from a clean slate, without waiting for it.
//!
//! This forks where `vfork` would be a little cheaper, because `vfork` stops the caller until the
//! exec: one program on a hung file system would stop the supervision of every task. The child
//! makes only system calls, on data prepared beforehand.

use std::convert::Infallible;
use std::ffi::{CStr, CString, c_char};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::SigSet;

use super::attributes::{self, OomScore};
use crate::host::process::{self, Exit};
use crate::host::users::Credentials;
use crate::runtime::cgroups::Entrance;
use crate::runtime::supervisor::wire::Launch;

const CLONE_INTO_CGROUP: u64 = 1 << 33;
/// Where the child keeps the pipe on which it reports a failure.
const REPORT_FD: RawFd = 3;

/// What to run, and how.
pub(crate) struct Program<'a> {
    /// The paths to try, in order.
    pub candidates: Vec<CString>,
    /// Whether they come from a search of `PATH`.
    pub searched: bool,
    pub argv: Vec<CString>,
    pub env: Vec<CString>,
    pub sandbox: CString,
    /// A directory to make in the sandbox, as the task's user.
    pub temp_dir: Option<CString>,
    pub cwd: Option<CString>,
    pub user: Option<&'a Credentials>,
    /// For the fetcher, which takes this as stdin and reports in the command's place.
    pub brief: Option<BorrowedFd<'a>>,
    pub stdout: BorrowedFd<'a>,
    pub stderr: BorrowedFd<'a>,
    /// For a process that no cgroup would lead anyone to, should its parent die.
    pub dies_with_parent: bool,
    /// Whether it keeps the limits and priorities that the supervisor was started with.
    pub keeps_attributes: bool,
}

/// The settings in which the supervisor differs from its tasks.
pub(crate) struct Inherited {
    pub open_files: libc::rlimit,
    oom_score: OomScore,
    null: File,
}

impl Inherited {
    /// Notes this process's limit on open files, then raises it: each task takes two.
    pub fn capture() -> io::Result<Self> {
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;
        Ok(Self {
            open_files: libc::rlimit { rlim_cur: soft, rlim_max: hard },
            oom_score: OomScore::read(),
            null: File::open("/dev/null")?,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    JoinCgroup,
    Prepare,
    BecomeUser,
    ChangeDirectory,
    Execute,
}

/// Why a child never reached its program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Failure {
    pub step: Step,
    pub errno: Errno,
}

impl Failure {
    /// Reads the pipe that [`spawn`] returned, once it is readable. It closes empty on exec.
    pub fn read(report: &OwnedFd) -> Option<Self> {
        use Step::{BecomeUser, ChangeDirectory, Execute, JoinCgroup, Prepare};
        let mut bytes = [0; 2];
        nix::unistd::read(report, &mut bytes).ok().filter(|&count| count == bytes.len())?;
        let steps = [JoinCgroup, Prepare, BecomeUser, ChangeDirectory, Execute];
        let step = steps.into_iter().find(|&step| step as u8 == bytes[0])?;
        Some(Self { step, errno: Errno::from_raw(bytes[1].into()) })
    }
}

/// Returns the child's id, and the pipe for [`Failure::read`].
pub(crate) fn spawn(
    program: &Program,
    entrance: &Entrance,
    inherited: &Inherited,
) -> io::Result<(i32, OwnedFd)> {
    let (argv, env) = (pointers(&program.argv), pointers(&program.env));
    let (report, reporter) = nix::unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
    let parent = nix::unistd::getpid().as_raw();
    let pid = fork_into(entrance, |joined| {
        let mut reporter = reporter.as_raw_fd();
        let Err(failure) = joined
            .and_then(|()| prepare(program, inherited, &mut reporter))
            .and_then(|()| settle(program, parent))
            .and_then(|()| execute(&program.candidates, program.searched, &argv, &env));
        let bytes = [failure.step as u8, failure.errno as u8];
        // SAFETY: the buffer has the length given.
        unsafe { libc::write(reporter, bytes.as_ptr().cast(), bytes.len()) };
        127
    })?;
    Ok((pid, report))
}

/// The fetcher's last step, which does and reports what the child of [`spawn`] would have.
pub(crate) fn become_command(launch: &Launch) {
    let attempt = || {
        let invalid = Failure { step: Step::Prepare, errno: Errno::EINVAL };
        let c_strings = |texts: &[String]| -> Result<Vec<_>, _> {
            texts.iter().map(|text| CString::new(text.as_str()).map_err(|_| invalid)).collect()
        };
        let (argv, env) = (c_strings(&launch.argv)?, c_strings(&launch.env)?);
        let (candidates, search) = launch.candidates().map_err(|_| invalid)?;
        // SAFETY: the call takes no pointer.
        check(Step::Prepare, unsafe { libc::fcntl(REPORT_FD, libc::F_SETFD, libc::FD_CLOEXEC) })?;
        if let Some(cwd) = &launch.cwd {
            let entered = nix::unistd::chdir(cwd.as_str());
            entered.map_err(|errno| Failure { step: Step::ChangeDirectory, errno })?;
        }
        process::restore_default_action(libc::SIGPIPE);
        execute(&candidates, search.is_some(), &pointers(&argv), &pointers(&env))
    };
    let Err(failure) = attempt();
    let bytes = [failure.step as u8, failure.errno as u8];
    // SAFETY: the buffer has the length given.
    unsafe { libc::write(REPORT_FD, bytes.as_ptr().cast(), bytes.len()) };
}

fn pointers(strings: &[CString]) -> Vec<*const c_char> {
    strings.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]).collect()
}

/// Starts a process that joins the cgroup and exits, and waits for it.
pub(crate) fn try_entering(entrance: &Entrance) -> io::Result<()> {
    let pid = fork_into(entrance, |joined| joined.map_or_else(|why| why.errno as i32, |()| 0))?;
    match process::wait(pid, 0) {
        // There is no status to collect in a process that was started with SIGCHLD ignored.
        Some((_, Exit::Code(0), _)) | None => Ok(()),
        Some((_, Exit::Code(errno), _)) => Err(io::Error::from_raw_os_error(errno)),
        Some((_, Exit::Signal(signal), _)) => Err(io::Error::other(format!("signal {signal}"))),
    }
}

/// Runs `child` in a new process, which exits with the code returned. It must not allocate or lock.
fn fork_into(
    entrance: &Entrance,
    child: impl FnOnce(Result<(), Failure>) -> i32,
) -> io::Result<i32> {
    let cloned = entrance.directory.as_ref().map(|cgroup| {
        // struct clone_args: flags come first, the exit signal fifth and the cgroup last.
        let mut args = [0u64; 11];
        (args[0], args[4], args[10]) =
            (CLONE_INTO_CGROUP, libc::SIGCHLD as u64, cgroup.as_raw_fd() as u64);
        // SAFETY: with no stack and no sharing asked for, this is a fork. The child makes only
        // system calls and never returns from this function.
        Errno::result(unsafe { libc::syscall(libc::SYS_clone3, args.as_ptr(), size_of_val(&args)) })
    });
    let (pid, lists) = match cloned {
        Some(Ok(pid)) => (pid as i32, &[][..]),
        // A kernel before 5.7, or a seccomp filter, refuses the call.
        None | Some(Err(Errno::ENOSYS | Errno::E2BIG | Errno::EINVAL | Errno::EPERM)) => {
            // SAFETY: the child makes only system calls and never returns from this function.
            (Errno::result(unsafe { libc::fork() })?, &entrance.lists[..])
        }
        Some(Err(errno)) => return Err(errno.into()),
    };
    if pid == 0 {
        let joined = lists.iter().try_for_each(|list| nix::unistd::write(list, b"0").map(drop));
        let code = child(joined.map_err(|errno| Failure { step: Step::JoinCgroup, errno }));
        // SAFETY: ends the child without running what belongs to the parent.
        unsafe { libc::_exit(code) }
    }
    Ok(pid)
}

fn check(step: Step, result: i32) -> Result<(), Failure> {
    Errno::result(result).map(drop).map_err(|errno| Failure { step, errno })
}

/// The steps that take the supervisor's rights.
fn prepare(program: &Program, inherited: &Inherited, reporter: &mut RawFd) -> Result<(), Failure> {
    let check = |result| check(Step::Prepare, result);
    // SAFETY: every pointer is to data that outlives its call. The descriptors that are replaced
    // or closed are this child's copies, and their owners are never dropped here.
    unsafe {
        check(libc::setsid())?;
        check(libc::dup2(program.brief.unwrap_or(inherited.null.as_fd()).as_raw_fd(), 0))?;
        check(libc::dup2(program.stdout.as_raw_fd(), 1))?;
        check(libc::dup2(program.stderr.as_raw_fd(), 2))?;
        let flags = if program.brief.is_some() { 0 } else { libc::O_CLOEXEC };
        check(libc::dup3(*reporter, REPORT_FD, flags))?;
        *reporter = REPORT_FD;
        // Exec closes them too, but a child that hangs before it must not hold the supervisor's.
        libc::syscall(libc::SYS_close_range, REPORT_FD + 1, u32::MAX, 0);
        // This opens a file, so it comes before the limit on open files is lowered.
        inherited.oom_score.reset().map_err(|errno| Failure { step: Step::Prepare, errno })?;
        if program.keeps_attributes {
            check(libc::setrlimit(libc::RLIMIT_NOFILE, &inherited.open_files))?;
        } else {
            attributes::reset(program.user.is_some());
        }
        libc::umask(0o022);
        // Before the change of user, who may have no way through the directories above.
        check(libc::chdir(program.sandbox.as_ptr()))
    }
}

/// Becomes the task's user, in the task's directory.
fn settle(program: &Program, parent: i32) -> Result<(), Failure> {
    // SAFETY: every pointer is to data that outlives its call, with the length given.
    unsafe {
        if let Some(user) = program.user {
            check(Step::BecomeUser, libc::setgroups(user.groups.len(), user.groups.as_ptr()))?;
            check(Step::BecomeUser, libc::setgid(user.gid))?;
            check(Step::BecomeUser, libc::setuid(user.uid))?;
        }
        // After the change of user, which clears it.
        if program.dies_with_parent {
            check(Step::Prepare, libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as usize))?;
            if libc::getppid() != parent {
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
    process::restore_default_action(libc::SIGPIPE);
    SigSet::empty().thread_set_mask().map_err(|errno| Failure { step: Step::Prepare, errno })
}

fn execute(
    candidates: &[CString],
    searched: bool,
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
            Errno::EACCES if searched && !exists(path) => {}
            Errno::EACCES => errno = Errno::EACCES,
            errno => return Err(Failure { step: Step::Execute, errno }),
        }
    }
    Err(Failure { step: Step::Execute, errno })
}
