//! The processes of one task: signalling them, and detecting when the last one has gone.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use nix::sys::signal::{self, Signal};
use nix::unistd::Pid;

use super::input::Input;
use super::leftovers::{self, LeftoverWait};
use super::output::Output;
use super::start::PendingExec;
use super::{escaped, log};
use crate::formats::{AdoptedProcess, Cause, End, Execs, OutputWriter, RunOptions};
use crate::host::process::Handle;
use crate::host::procfs::{self, Stat};
use crate::runtime::cgroups::{Group, Spares};
use crate::runtime::output_writer;
use crate::runtime::start::ExecMark;
use crate::sandbox::data_dir::DataDir;

/// A child's death is signalled at once. Other processes are polled, at growing intervals.
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const MAX_PAUSE: Duration = Duration::from_secs(1);
/// How long after SIGKILL a task counts as stuck. Freeing a large process's memory takes a while.
const STUCK_AFTER: Duration = Duration::from_secs(10);
/// How long after the SIGKILL of a task's other processes its output writer may still write.
const WRITER_GRACE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Task {
    /// The end to report, filled in as things happen.
    pub end: End,
    /// The command's pid, until it is reaped.
    pub command_pid: Option<i32>,
    /// The peak resident set size among the command and its children, once it is reaped.
    pub largest_process: Option<u64>,
    /// Set until the exec has succeeded or failed.
    pub pending_exec: Option<Box<PendingExec>>,
    pub outputs: [Output; 2],
    /// Its output writer, until that is reaped. The task has not ended before then.
    pub writer: Option<OutputWriter>,
    /// Set if its stdin is a pipe or a terminal.
    pub input: Option<Box<Input>>,
    /// An encoded `Environment`, for later processes. Empty if another supervisor started the task.
    pub environment: Vec<u8>,
    pub execs: Execs,
    pub group: Option<Group>,
    /// Whether its cgroup may be kept for another task.
    pub may_reuse_cgroup: bool,
    /// Used to find the task's processes if it has no cgroup.
    pub process_group: Option<i32>,
    /// The command of an adopted task, which is not a child of this supervisor.
    pub adopted: Option<AdoptedProcess>,
    pub options: RunOptions,
    /// When the time limit runs out.
    pub deadline: Option<Instant>,
    /// The time of its entry in the table's timers.
    pub timer: Option<Instant>,
    /// Whether the current agent has been told that the task is stuck.
    pub reported_stuck: bool,
    /// When SIGKILL is due. Set once SIGTERM has been sent.
    pub kill_at: Option<Instant>,
    /// Set if its command has exited and left other processes running.
    pub wait: Option<LeftoverWait>,
    /// When the reader of its output was last heard from, or was first waited for.
    pub reader_heard: Option<Instant>,
    /// Whether the processes that left its process group have been sent SIGTERM.
    signalled_escaped: bool,
    /// Whether its output writer has been found to be its last process.
    is_writer_alone: bool,
    pause: Duration,
}

impl RunOptions {
    pub(super) fn time_limit(&self) -> Option<Duration> {
        self.time_limit_millis.map(Duration::from_millis)
    }
}

impl Task {
    pub fn new(id: String, cause: Cause, group: Option<Group>) -> Self {
        Self { end: End { id, cause: cause.into(), ..End::default() }, group, ..Self::default() }
    }

    /// Call this after setting the pipes. Backpressure applies from the task's first byte.
    pub fn set_options(&mut self, options: RunOptions) {
        self.options = options;
        self.outputs.iter_mut().for_each(|output| output.read = options.backpressure.then_some(0));
    }

    /// Backpressure ends at SIGTERM, so that a task does not spend its grace period blocked.
    pub fn has_backpressure(&self) -> bool {
        self.options.backpressure && self.kill_at.is_none()
    }

    pub fn waits_for_reader(&self) -> bool {
        self.outputs.iter().any(|output| output.paused_until.is_some())
    }

    /// Whether its command is still running.
    pub fn runs(&self) -> bool {
        self.command_pid.is_some() || self.adopted.is_some()
    }

    pub fn has_terminal(&self) -> bool {
        self.input.as_ref().is_some_and(|input| input.writer.is_terminal)
    }

    /// Without its output writer.
    pub fn processes(&self) -> Vec<i32> {
        let mut pids = match &self.group {
            Some(group) => group.processes(),
            None => self.process_group.map(leftovers::members_of).unwrap_or_default(),
        };
        pids.retain(|&pid| self.writer.as_ref().is_none_or(|writer| writer.pid != pid));
        pids
    }

    pub fn is_stuck(&self, now: Instant) -> bool {
        self.kill_at.is_some_and(|kill_at| now >= kill_at + STUCK_AFTER)
    }

    /// Sends SIGTERM to every process, and starts the grace period. If the command has already
    /// exited, its outcome stands, and this only ends the wait for its leftovers.
    pub fn terminate(&mut self, cause: Cause, now: Instant) {
        if self.kill_at.is_some() {
            return;
        }
        if !self.runs() {
            self.wait = Some(LeftoverWait::new(Duration::ZERO, now));
            return;
        }
        if self.end.cause() == Cause::Exited {
            self.end.set_cause(cause);
        }
        if let Some(group) = self.group.as_ref().filter(|group| group.cpu().is_none()) {
            // A killed command does not wait for its children, so add up their CPU time now.
            let members = group.processes().into_iter().filter_map(Stat::of);
            self.end.cpu_micros =
                Some(members.map(|it| it.cpu_micros + it.children_cpu_micros).sum());
        }
        self.send_sigterm(now);
    }

    pub fn cut_grace(&mut self, now: Instant) {
        self.options.grace_millis = 0;
        self.kill_at = self.kill_at.map(|_| now);
    }

    fn grace(&self) -> Duration {
        Duration::from_millis(self.options.grace_millis)
    }

    fn send_sigterm(&mut self, now: Instant) {
        self.kill_at = Some(now + self.grace());
        let own_signal = self.options.stop_signal.and_then(|it| Signal::try_from(it).ok());
        match own_signal.zip(self.command_pid.or(self.adopted.map(|it| it.pid))) {
            // As in Docker, only the command gets the image's signal. To the command's children it
            // may mean something else.
            Some((own, pid)) => _ = signal::kill(Pid::from_raw(pid), own),
            None => self.signal(Signal::SIGTERM),
        }
        if self.has_terminal() {
            // An interactive shell ignores SIGTERM.
            self.signal(Signal::SIGHUP);
        }
        // A stopped process handles no signal until it is continued.
        self.signal(Signal::SIGCONT);
    }

    /// Takes the next step in stopping the task. Returns when to call again, or `None` once no
    /// process and no cgroup is left.
    pub fn advance_stop(
        &mut self,
        now: Instant,
        dir: &DataDir,
        orphans: &[i32],
        spares: &mut Spares,
    ) -> Option<Instant> {
        self.adopted.take_if(|adopted| !adopted.is_alive());
        if !self.runs() {
            self.execs.kill(self.group.as_ref());
        }
        let mut escaped = Vec::new();
        let is_empty = !self.runs()
            && if self.writer.is_some() {
                self.has_only_writer()
            } else {
                self.remove_cgroup(now, spares)
            };
        if is_empty {
            // The process group is empty, so its id may be reused from now on.
            self.process_group.take_if(|_| self.group.is_none());
            if !self.is_writer_alone {
                escaped = self.escaped(dir, orphans);
            }
            if escaped.is_empty() {
                return self.await_writer(now);
            }
        }
        self.pause = self.pause.max(FIRST_PAUSE);
        let next = now + self.pause;
        self.pause = MAX_PAUSE.min(self.pause * 2);
        if self.kill_at.is_none()
            && let Some(until) = self.wait_for_leftovers(now, dir, orphans)
        {
            return Some(next.min(until));
        }
        let kill_at = *self.kill_at.get_or_insert(now);
        if now >= kill_at {
            self.signal(Signal::SIGKILL);
            escaped.iter().for_each(|process| process.signal(Signal::SIGKILL));
            return Some(next);
        }
        if !escaped.is_empty() && !std::mem::replace(&mut self.signalled_escaped, true) {
            for signal in [Signal::SIGTERM, Signal::SIGCONT] {
                escaped.iter().for_each(|process| process.signal(signal));
            }
        }
        if self.command_pid.is_some() {
            self.pause = FIRST_PAUSE;
            return Some(kill_at);
        }
        Some(next.min(kill_at))
    }

    fn has_only_writer(&self) -> bool {
        if self.group.is_some() {
            self.processes().is_empty()
        } else {
            self.is_process_group_empty()
        }
    }

    fn is_process_group_empty(&self) -> bool {
        self.process_group.is_none_or(|id| signal::killpg(Pid::from_raw(id), None).is_err())
    }

    /// Has the output writer finish, if there is one, and returns when to look again. It may take as
    /// long as its file system needs, unless the task is killed.
    fn await_writer(&mut self, now: Instant) -> Option<Instant> {
        let writer = self.writer.as_ref()?;
        self.is_writer_alone = true;
        if self.wait.is_some_and(|wait| wait.left.is_zero()) {
            self.kill_at = self.kill_at.or(Some(now + self.grace()));
        }
        writer.signal(if self.spares_writer() { output_writer::FINISH } else { Signal::SIGKILL });
        // The task may have stopped it.
        writer.signal(Signal::SIGCONT);
        Some(now + MAX_PAUSE)
    }

    fn spares_writer(&self) -> bool {
        self.kill_at.is_none_or(|at| Instant::now() < at + WRITER_GRACE)
    }

    /// Returns when the leftovers' time ends. Once it has, this records them and sends SIGTERM.
    fn wait_for_leftovers(
        &mut self,
        now: Instant,
        dir: &DataDir,
        orphans: &[i32],
    ) -> Option<Instant> {
        // Only a command that exited by itself may have leftovers that are doing useful work.
        if self.end.cause() != Cause::Exited {
            return None;
        }
        let grace = self.grace();
        let is_held_up = self.waits_for_reader();
        let wait = self.wait.get_or_insert(LeftoverWait::new(grace, now));
        wait.count(now, is_held_up);
        if !wait.left.is_zero() {
            return Some(now + wait.left);
        }
        let mut pids = self.processes();
        pids.extend(self.escaped(dir, orphans).iter().map(Handle::pid));
        // An exec's processes have been killed, and may not be gone yet.
        pids.retain(|&pid| ExecMark::of(pid).is_none_or(|it| !self.execs.marks.contains(&it.0)));
        pids.sort_unstable();
        pids.dedup();
        leftovers::record(&mut self.end, pids);
        self.send_sigterm(now);
        None
    }

    /// Without a cgroup, a process can leave the task's process group. The search for such
    /// processes is slow, so it is made only if the task's output is still held open, or one of the
    /// supervisor's `orphans` is the task's.
    fn escaped(&self, dir: &DataDir, orphans: &[i32]) -> Vec<Handle> {
        let among = |pids: &[i32]| escaped::of_task(dir, pids, &self.end.id, self.options);
        let has_orphan = || !orphans.is_empty() && !among(orphans).is_empty();
        if self.group.is_some() || !(self.outputs.iter().any(Output::has_writers) || has_orphan()) {
            return Vec::new();
        }
        among(&Vec::from_iter(procfs::pids()))
    }

    fn signal(&self, signal: Signal) {
        // Signal the process group first, atomically. Signalled one by one, a shell could see its
        // child die and exit before its own trap runs. With a cgroup, the group's id is used only
        // while the unreaped command keeps that id from being reused.
        let id = if self.group.is_some() { self.command_pid } else { self.process_group };
        let id = id.map(Pid::from_raw);
        if id.is_some_and(|id| signal::killpg(id, signal).is_err())
            && let Some(command_pid) = self.command_pid
        {
            // The command has not created its process group yet.
            let _ = signal::kill(Pid::from_raw(command_pid), signal);
        }
        let spared = self.writer.as_ref().filter(|_| self.spares_writer());
        match &self.group {
            Some(group) if signal == Signal::SIGKILL => match spared {
                // The writer is alone in its process group.
                Some(writer) => group.signal(signal, Some(Pid::from_raw(writer.pid))),
                None => group.kill(),
            },
            Some(group) => group.signal(signal, id),
            None => {}
        }
    }

    /// If the task has no process left, reads its final usage, removes its cgroup and returns true.
    fn remove_cgroup(&mut self, now: Instant, spares: &mut Spares) -> bool {
        let Some(group) = &self.group else { return self.is_process_group_empty() };
        if !group.processes().is_empty() {
            return false;
        }
        let usage = group.usage();
        self.end.oom_kills =
            self.end.oom_kills.max(usage.oom_kills.saturating_sub(self.execs.oom_kills));
        // Before an OOM kill the kernel drops the caches, so the peak needs no correction then.
        let peak = match self.largest_process.filter(|_| self.end.oom_kills == 0) {
            Some(largest) => usage.mem_peak.map(|peak| group.mem_peak(peak, || largest)),
            None => usage.mem_peak,
        };
        self.end.mem_peak = self.end.mem_peak.max(peak);
        self.end.cpu_micros = self.end.cpu_micros.max(group.cpu());
        if self.options.cpu_cap {
            self.end.throttled_micros = self.end.throttled_micros.max(group.throttled());
        }
        match if self.may_reuse_cgroup { spares.take_back(group, now) } else { group.remove() } {
            Ok(()) => true,
            // A process that is still exiting is not listed, but keeps the cgroup busy.
            Err(error) if error.kind() == ErrorKind::ResourceBusy => false,
            Err(error) => {
                log(error);
                true
            }
        }
    }
}
