//! The temporary directory of one test, and every process that is started in it.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

use crate::process::read_lossy;
use crate::wait::poll;
use crate::{Finished, Process, binary};

const LOG_LINES_SHOWN: usize = 60;
const SUPERVISOR_EXIT: Duration = Duration::from_secs(10);

/// Whether the tests run as root.
pub fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

/// Whether a process with this id exists and is more than a zombie.
pub fn is_alive(pid: u32) -> bool {
    let stat = read_lossy(Path::new(&format!("/proc/{pid}/stat")));
    stat.rsplit_once(") ").is_some_and(|(_, rest)| !rest.starts_with(['Z', 'X']))
}

/// A place to run programs with no cluster around them. Dropping it ends all that they started.
pub struct Site {
    root: TempDir,
    started: AtomicU64,
}

impl Default for Site {
    fn default() -> Self {
        Self::new()
    }
}

impl Site {
    /// An empty site.
    pub fn new() -> Self {
        let temporary = std::env::temp_dir().canonicalize().expect("a temporary directory");
        let root = tempfile::Builder::new().prefix("e2e-").tempdir_in(temporary);
        let site = Self { root: root.expect("a temporary directory"), started: AtomicU64::new(0) };
        // Under root, tasks run as another user, who must reach sandboxes and write to scratch.
        for (name, mode) in [("", 0o755), ("logs", 0o755), ("scratch", 0o777), ("tmp", 0o1777)] {
            let path = site.root().join(name);
            fs::create_dir_all(&path).expect("a directory");
            fs::set_permissions(&path, Permissions::from_mode(mode)).expect("our own directory");
        }
        site
    }

    /// The directory that holds everything.
    pub fn root(&self) -> &Path {
        self.root.path()
    }

    /// A directory that tasks may write to. Programs start in it.
    pub fn scratch(&self) -> PathBuf {
        self.root().join("scratch")
    }

    /// The `TMPDIR` of the programs started here.
    pub fn tmp(&self) -> PathBuf {
        self.root().join("tmp")
    }

    /// A binary or an example, with none of the ambient `ALLOT_*` variables.
    pub fn command(&self, program: &str) -> Command {
        self.command_at(binary(program))
    }

    /// As [`command`](Self::command), but run as this user and group, which needs root.
    pub fn command_as(&self, uid: u32, program: &str) -> Command {
        let mut command = self.command_at(self.public_copy(program));
        command.uid(uid).gid(uid);
        command
    }

    /// A binary where every user can run it. The build directory may be out of their reach.
    pub fn public_copy(&self, program: &str) -> PathBuf {
        let copy = self.root().join(program);
        if !copy.exists() && fs::hard_link(binary(program), &copy).is_err() {
            // In another process: a thread that forks while the copy is open would keep it busy.
            self.start(Command::new("install").arg(binary(program)).arg(&copy)).wait().success();
        }
        copy
    }

    /// As [`command`](Self::command), for any program.
    pub fn command_at(&self, program: PathBuf) -> Command {
        let mut command = Command::new(program);
        for (name, _) in std::env::vars_os() {
            if name.as_bytes().starts_with(b"ALLOT_") {
                command.env_remove(name);
            }
        }
        command.env_remove("COLUMNS").env("XDG_CONFIG_HOME", self.root().join("config"));
        command.env("TMPDIR", self.tmp()).current_dir(self.scratch());
        command
    }

    /// Starts a command in the background.
    pub fn start(&self, command: &mut Command) -> Process {
        let number = self.started.fetch_add(1, Ordering::Relaxed);
        let program = Path::new(command.get_program()).file_name().unwrap_or_default();
        let name = format!("{number:05}-{}", program.display());
        let log = |stream| self.root().join("logs").join(format!("{name}.{stream}"));
        Process::start(command, log("out"), log("err"))
    }

    /// Runs a binary or an example to its end.
    #[track_caller]
    pub fn run(&self, program: &str, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Finished {
        self.start(self.command(program).args(args)).wait()
    }

    /// Every live process that was started here, supervisors and tasks included. Each is known by
    /// this site's random path in its environment, its arguments or its working directory.
    pub fn processes(&self) -> Vec<u32> {
        let root = self.root().to_string_lossy();
        let is_ours = |pid: &u32| {
            proc_file(*pid, "environ").contains(&*root)
                || proc_file(*pid, "cmdline").contains(&*root)
                || fs::read_link(format!("/proc/{pid}/cwd")).is_ok_and(|d| d.starts_with(&*root))
        };
        (fs::read_dir("/proc").expect("/proc").flatten())
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .filter(|&pid| pid != std::process::id())
            .filter(is_ours)
            .collect()
    }

    /// Those of [`processes`](Self::processes) that belong to tasks.
    pub fn task_processes(&self) -> Vec<u32> {
        let mut pids = self.processes();
        pids.retain(|&pid| proc_file(pid, "environ").contains("ALLOT_TASK_ID="));
        pids
    }

    /// The host's id of the live process that knows itself by this id, as from `echo $$`.
    pub fn find_pid(&self, own_id: &str) -> Option<u32> {
        let has_id = |pid: &u32| {
            let status = proc_file(*pid, "status");
            let ids = status.lines().find(|line| line.starts_with("NSpid:"));
            ids.and_then(|ids| ids.split_whitespace().last()) == Some(own_id.trim())
        };
        // The other processes come second, since a contained task may have the id of one of them.
        self.task_processes().into_iter().chain(self.processes()).find(has_id)
    }

    /// As [`find_pid`](Self::find_pid), and panics if there is none.
    #[track_caller]
    pub fn host_pid(&self, own_id: &str) -> u32 {
        // A process shows no environment in the middle of an exec.
        crate::wait_for("the process is found", || self.find_pid(own_id))
    }

    /// The name and text of each program's stderr, in the order of their starts.
    fn logs(&self) -> Vec<(String, String)> {
        let entries = fs::read_dir(self.root().join("logs")).into_iter().flatten().flatten();
        let mut logs: Vec<_> = entries
            .map(|entry| (entry.file_name().display().to_string(), entry.path()))
            .filter(|(name, _)| name.ends_with(".err"))
            .map(|(name, path)| (name, read_lossy(&path)))
            .filter(|(_, text)| !text.is_empty())
            .collect();
        logs.sort();
        logs.dedup_by(|(_, later), (_, earlier)| later == earlier);
        logs
    }
}

fn proc_file(pid: u32, name: &str) -> String {
    read_lossy(Path::new(&format!("/proc/{pid}/{name}")))
}

/// Kills these processes. Gives `Some` once there are none, as [`poll`] wants.
pub(crate) fn kill_all(pids: Vec<u32>) -> Option<()> {
    for &pid in &pids {
        let _ = kill(Pid::from_raw(pid as i32), Signal::SIGKILL);
    }
    pids.is_empty().then_some(())
}

impl Drop for Site {
    fn drop(&mut self) {
        // A supervisor with neither agent nor tasks removes its cgroups and exits by itself.
        poll(SUPERVISOR_EXIT, || {
            kill_all(self.task_processes());
            self.processes().is_empty().then_some(())
        });
        // A server that has overwritten its environment is known only by its parent.
        let children = |pid: u32| proc_file(pid, &format!("task/{pid}/children"));
        let children = Vec::from_iter(self.processes().into_iter().map(children)).join(" ");
        kill_all(children.split_whitespace().filter_map(|pid| pid.parse().ok()).collect());
        poll(SUPERVISOR_EXIT, || kill_all(self.processes()));

        let logs = self.logs();
        let panicked = logs.iter().find(|(_, text)| text.contains("panicked at"));
        if std::thread::panicking() || panicked.is_some() {
            for (name, text) in &logs {
                let lines: Vec<_> = text.lines().collect();
                let tail = &lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..];
                eprintln!("---- {name} ----\n{}", tail.join("\n"));
            }
        }
        if let Some((name, _)) = panicked.filter(|_| !std::thread::panicking()) {
            panic!("a program panicked; see {name} above");
        }
    }
}
