//! One child process: its output so far, its signals and its end.

use std::fmt;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::wait::{DEADLINE, poll};

/// A program in the background. Dropping it is `kill -9`.
pub struct Process {
    child: Child,
    stdout: PathBuf,
    stderr: PathBuf,
}

pub(crate) fn read_lossy(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

impl Process {
    /// Output goes to files, so a child never blocks on a full pipe.
    pub(crate) fn start(command: &mut Command, stdout: PathBuf, stderr: PathBuf) -> Self {
        let create = |path: &Path| File::create(path).expect("a file for output");
        let child = (command.stdin(Stdio::null()).stdout(create(&stdout)).stderr(create(&stderr)))
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
        Self { child, stdout, stderr }
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Sends a signal to this process alone.
    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).expect("a process to signal");
    }

    /// Whether it has yet to exit.
    pub fn is_running(&self) -> bool {
        crate::is_alive(self.pid())
    }

    /// What it has written to stdout so far.
    pub fn stdout(&self) -> String {
        read_lossy(&self.stdout)
    }

    /// What it has written to stderr so far.
    pub fn stderr(&self) -> String {
        read_lossy(&self.stderr)
    }

    /// Waits until stdout or stderr holds `text`. Panics at once if the process ends without it.
    #[track_caller]
    pub fn wait_for_output(&self, text: &str) {
        let has_text = || self.stdout().contains(text) || self.stderr().contains(text);
        poll(DEADLINE, || (!self.is_running() || has_text()).then_some(()));
        assert!(has_text(), "no {text:?} in:\n{}\n{}", self.stdout(), self.stderr());
    }

    /// Waits for it to exit, and panics at the [`DEADLINE`].
    #[track_caller]
    pub fn wait(mut self) -> Finished {
        let status = poll(DEADLINE, || self.child.try_wait().expect("a child to wait for"));
        let (stdout, stderr) = (self.stdout(), self.stderr());
        let Some(status) = status else {
            panic!("still running after {DEADLINE:?}\nstdout:\n{stdout}\nstderr:\n{stderr}");
        };
        Finished { status, stdout, stderr }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// How a program ended, and all that it wrote.
#[derive(Clone, Debug)]
pub struct Finished {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    /// The exit code; `None` if a signal ended it.
    pub fn code(&self) -> Option<i32> {
        self.status.code()
    }

    /// Asserts that it exited with 0.
    #[track_caller]
    pub fn success(self) -> Self {
        assert!(self.status.success(), "expected success, got {self}");
        self
    }

    /// Asserts that it failed, and not by panicking.
    #[track_caller]
    pub fn failure(self) -> Self {
        assert!(!self.status.success(), "expected failure, got {self}");
        assert!(!self.stderr.contains("panicked"), "expected no panic, got {self}");
        self
    }

    /// Asserts success, and parses stdout.
    #[track_caller]
    pub fn json(self) -> serde_json::Value {
        let this = self.success();
        serde_json::from_str(&this.stdout).unwrap_or_else(|error| panic!("{error}, from {this}"))
    }
}

impl fmt::Display for Finished {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\nstdout:\n{}\nstderr:\n{}", self.status, self.stdout, self.stderr)
    }
}
