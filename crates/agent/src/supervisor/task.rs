//! The processes of one task: signalling them, and telling when the last has gone.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use nix::sys::signal::{self, Signal};
use nix::unistd::Pid;

use super::log;
use super::output::Output;
use super::start::Attempt;
use super::wire::{Cause, End};
use crate::cgroups::Group;

/// The death of a process is heard of at once. These pauses are for one that the supervisor is not
/// the parent of, or that does not die.
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Task {
    /// Filled in as things happen.
    pub end: End,
    /// The command's own process, until it is reaped.
    pub leader: Option<i32>,
    /// Until the program is reached, or is not.
    pub attempt: Option<Box<Attempt>>,
    pub outputs: [Output; 2],
    pub group: Option<Group>,
    /// Stands in for the cgroup where there is none.
    pub process_group: Option<i32>,
    pub grace: Duration,
    /// When SIGKILL is due, once the task is on its way out.
    kill_at: Option<Instant>,
    pause: Duration,
}

impl Task {
    pub fn new(id: String, cause: Cause, group: Option<Group>) -> Self {
        Self {
            end: End { id, cause: cause.into(), ..End::default() },
            leader: None,
            attempt: None,
            outputs: Default::default(),
            group,
            process_group: None,
            grace: Duration::ZERO,
            kill_at: None,
            pause: FIRST_PAUSE,
        }
    }

    /// Sends SIGTERM to every process, and starts the grace period. A task whose command has
    /// already ended keeps that outcome.
    pub fn terminate(&mut self, cause: Cause, now: Instant) {
        if self.kill_at.is_some() || self.leader.is_none() {
            return;
        }
        if self.end.cause() == Cause::Exited {
            self.end.set_cause(cause);
        }
        self.kill_at = Some(now + self.grace);
        self.signal(Signal::SIGTERM);
    }

    pub fn cut_grace(&mut self, now: Instant) {
        self.kill_at = Some(now);
    }

    /// Moves a task that is on its way out along. Returns when to call again, or `None` once no
    /// process and no cgroup is left.
    pub fn wind_down(&mut self, now: Instant) -> Option<Instant> {
        if self.leader.is_none() && self.clear_away() {
            return None;
        }
        // What a command leaves behind when it ends by itself gets no grace.
        let kill_at = *self.kill_at.get_or_insert(now);
        if now < kill_at && self.leader.is_some() {
            return Some(kill_at);
        }
        if now >= kill_at {
            self.signal(Signal::SIGKILL);
        }
        let next = now + self.pause;
        self.pause = LONGEST_PAUSE.min(self.pause * 2);
        Some(if now < kill_at { next.min(kill_at) } else { next })
    }

    fn signal(&self, signal: Signal) {
        // The process group goes first and in one step, which no fork outruns. One by one, a shell
        // could see its child die, and exit, before its own trap is due. With a cgroup to go by,
        // the group's number is used only while the unreaped leader keeps it from changing hands.
        let id = if self.group.is_some() { self.leader } else { self.process_group };
        let id = id.map(Pid::from_raw);
        if id.is_some_and(|id| signal::killpg(id, signal).is_err())
            && let Some(leader) = self.leader
        {
            // It has yet to make its process group.
            let _ = signal::kill(Pid::from_raw(leader), signal);
        }
        match &self.group {
            Some(group) if signal == Signal::SIGKILL => group.kill(),
            Some(group) => group.signal(signal, id),
            None => {}
        }
    }

    /// Takes the last readings and removes the cgroup, if it is empty.
    fn clear_away(&mut self) -> bool {
        let Some(group) = &self.group else {
            let is_empty = |id| signal::killpg(Pid::from_raw(id), None).is_err();
            return self.process_group.is_none_or(is_empty);
        };
        if !group.processes().is_empty() {
            return false;
        }
        let usage = group.usage();
        self.end.oom_kills = self.end.oom_kills.max(usage.oom_kills);
        self.end.mem_peak = self.end.mem_peak.max(usage.mem_peak);
        match group.remove() {
            Ok(()) => true,
            // A process that is still exiting is no longer listed.
            Err(error) if error.kind() == ErrorKind::ResourceBusy => false,
            Err(error) => {
                log(error);
                true
            }
        }
    }
}
