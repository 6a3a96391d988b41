//! Resets the rlimits, priorities and other attributes that a task would inherit from the agent.
//!
//! CPU affinity and the NUMA policy are kept, because they limit what the agent offers. Seccomp
//! filters, namespaces and `no_new_privs` cannot be undone.

use libc::{RLIM_INFINITY, c_ulong, rlim_t};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// The soft and hard limits that systemd gives a service. `select` cannot wait for a descriptor
/// above 1,023, so a program that can cope with more raises the soft limit itself.
const STANDARD_LIMITS: [(Resource, rlim_t, rlim_t); 10] = [
    (Resource::RLIMIT_NOFILE, 1024, 524_288),
    (Resource::RLIMIT_STACK, 8 << 20, RLIM_INFINITY),
    (Resource::RLIMIT_CORE, 0, RLIM_INFINITY),
    (Resource::RLIMIT_AS, RLIM_INFINITY, RLIM_INFINITY),
    (Resource::RLIMIT_CPU, RLIM_INFINITY, RLIM_INFINITY),
    (Resource::RLIMIT_DATA, RLIM_INFINITY, RLIM_INFINITY),
    (Resource::RLIMIT_FSIZE, RLIM_INFINITY, RLIM_INFINITY),
    (Resource::RLIMIT_LOCKS, RLIM_INFINITY, RLIM_INFINITY),
    (Resource::RLIMIT_RSS, RLIM_INFINITY, RLIM_INFINITY),
    (Resource::RLIMIT_RTTIME, RLIM_INFINITY, RLIM_INFINITY),
];
/// The right values depend on the machine (RDMA needs much locked memory), so a task gets the
/// agent's hard limit.
const MACHINE_LIMITS: [Resource; 4] = [
    Resource::RLIMIT_MEMLOCK,
    Resource::RLIMIT_MSGQUEUE,
    Resource::RLIMIT_NPROC,
    Resource::RLIMIT_SIGPENDING,
];
/// Zero for every task, so that none can raise its priority.
const PRIORITY_LIMITS: [Resource; 2] = [Resource::RLIMIT_NICE, Resource::RLIMIT_RTPRIO];

const TIMER_SLACK_NANOS: c_ulong = 50_000;
const IOPRIO_WHO_PROCESS: i32 = 1;
/// The part of a personality that names the architecture. The rest are flags such as "no ASLR".
const PER_MASK: i32 = 0xff;
const KEYCTL_JOIN_SESSION_KEYRING: i32 = 1;

/// Gives this process the standard attributes, as far as its rights allow: only root can undo a
/// lowered priority or hard limit. It makes only system calls, so a forked child may call it.
pub(super) fn reset(changes_user: bool) {
    let none: c_ulong = 0;
    // SAFETY: the only pointers are to `param`, which holds integers and outlives its call, and a
    // null name, which asks for an anonymous keyring.
    unsafe {
        let param = std::mem::zeroed::<libc::sched_param>();
        libc::syscall(libc::SYS_sched_setscheduler, 0, libc::SCHED_OTHER, &raw const param);
        libc::setpriority(libc::PRIO_PROCESS, 0, 0);
        libc::syscall(libc::SYS_ioprio_set, IOPRIO_WHO_PROCESS, 0, 0);
        // After the policy, since a real-time process has no slack to set.
        libc::prctl(libc::PR_SET_TIMERSLACK, TIMER_SLACK_NANOS, none, none, none);
        libc::prctl(libc::PR_SET_THP_DISABLE, none, none, none, none);
        let clear = libc::PR_CAP_AMBIENT_CLEAR_ALL as c_ulong;
        libc::prctl(libc::PR_CAP_AMBIENT, clear, none, none, none);
        let personality = libc::personality(0xffff_ffff);
        if personality > PER_MASK {
            libc::personality((personality & PER_MASK) as c_ulong);
        }
        // Whoever inherits a session keyring may read its keys, whichever user it runs as.
        if changes_user {
            libc::syscall(libc::SYS_keyctl, KEYCTL_JOIN_SESSION_KEYRING, std::ptr::null::<u8>());
        }
    }
    for (resource, soft, hard) in STANDARD_LIMITS {
        let Ok((_, ceiling)) = getrlimit(resource) else { continue };
        if setrlimit(resource, soft, hard.max(ceiling)).is_err() {
            let _ = setrlimit(resource, soft.min(ceiling), ceiling);
        }
    }
    for resource in MACHINE_LIMITS {
        let _ = getrlimit(resource).and_then(|(_, hard)| setrlimit(resource, hard, hard));
    }
    for resource in PRIORITY_LIMITS {
        let _ = setrlimit(resource, 0, 0);
    }
}

/// Makes every write to a regular file fail with `EFBIG`. Files can still be removed and truncated.
pub(super) fn forbid_writing_files() -> nix::Result<()> {
    // SAFETY: ignoring a signal installs no handler.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    setrlimit(Resource::RLIMIT_FSIZE, 0, 0)
}

/// This process's `oom_score_adj`. It is read before a fork, so that a child can skip the usual 0.
#[derive(Clone, Copy)]
pub(super) struct OomScore(i32);

impl OomScore {
    pub fn read() -> Self {
        let text = std::fs::read_to_string("/proc/self/oom_score_adj").unwrap_or_default();
        Self(text.trim().parse().unwrap_or(0))
    }

    /// Sets it to 0 in a forked child. Only failing to raise a negative score is an error, because
    /// lowering a positive one may need rights that the agent lacks.
    pub fn reset(self) -> nix::Result<()> {
        if self.0 == 0 {
            return Ok(());
        }
        let written = Self::write(b"0");
        if self.0 < 0 { written } else { Ok(()) }
    }

    /// Makes a forked child the first to be killed when its cgroup runs out of memory.
    pub fn maximize() -> nix::Result<()> {
        Self::write(b"1000")
    }

    fn write(score: &[u8]) -> nix::Result<()> {
        use nix::fcntl::{OFlag, open};
        let flags = OFlag::O_WRONLY | OFlag::O_CLOEXEC;
        let file = open(c"/proc/self/oom_score_adj", flags, nix::sys::stat::Mode::empty())?;
        nix::unistd::write(file, score).map(drop)
    }
}
