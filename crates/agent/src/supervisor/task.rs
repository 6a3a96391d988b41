//! The processes of one task: signalling them, and telling when the last has gone.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use nix::sys::signal::{self, Signal};
use nix::unistd::Pid;

use super::log;
use super::output::Output;
use super::start::Attempt;
use super::tasks::Ward;
use super::wire::{Cause, End, Terms};
use crate::cgroups::{Group, Spares};
use crate::procfs::Stat;

/// The death of a process is heard of at once. These pauses are for one that the supervisor is not
/// the parent of, or that does not die.
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// Long enough for the kernel to free the memory of a large process.
const STUCK_AFTER: Duration = Duration::from_secs(10);

pub(super) struct Task {
    /// Filled in as things happen.
    pub end: End,
    /// The command's own process, until it is reaped.
    pub leader: Option<i32>,
    /// Until the program is reached, or is not.
    pub attempt: Option<Box<Attempt>>,
    pub outputs: [Output; 2],
    pub group: Option<Group>,
    /// Whether nobody else touches its cgroup, which may then serve another task.
    pub leaves_spares: bool,
    /// Stands in for the cgroup where there is none.
    pub process_group: Option<i32>,
    /// Takes the place of the leader in an adopted task.
    pub ward: Option<Ward>,
    pub terms: Terms,
    /// When the time limit runs out.
    pub deadline: Option<Instant>,
    /// Its entry among the alarms.
    pub alarm: Option<Instant>,
    /// Whether the present agent has been told that it does not die.
    pub told_stuck: bool,
    /// When SIGKILL is due, once the task is on its way out.
    pub kill_at: Option<Instant>,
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
            leaves_spares: false,
            process_group: None,
            ward: None,
            terms: Terms::default(),
            deadline: None,
            alarm: None,
            told_stuck: false,
            kill_at: None,
            pause: FIRST_PAUSE,
        }
    }

    /// Whether its command has yet to end.
    pub fn runs(&self) -> bool {
        self.leader.is_some() || self.ward.is_some()
    }

    pub fn is_stuck(&self, now: Instant) -> bool {
        self.kill_at.is_some_and(|kill_at| now >= kill_at + STUCK_AFTER)
    }

    /// Sends SIGTERM to every process, and starts the grace period. A task whose command has
    /// already ended keeps that outcome.
    pub fn terminate(&mut self, cause: Cause, now: Instant) {
        if self.kill_at.is_some() || !self.runs() {
            return;
        }
        if self.end.cause() == Cause::Exited {
            self.end.set_cause(cause);
        }
        if let Some(group) = self.group.as_ref().filter(|group| group.cpu().is_none()) {
            // A command that is killed waits for no child, so its own count would lack theirs.
            let members = group.processes().into_iter().filter_map(Stat::of);
            self.end.cpu_micros =
                Some(members.map(|it| it.cpu_micros + it.children_cpu_micros).sum());
        }
        self.kill_at = Some(now + Duration::from_millis(self.terms.grace_millis));
        self.signal(Signal::SIGTERM);
    }

    pub fn cut_grace(&mut self, now: Instant) {
        self.kill_at = Some(now);
    }

    /// Moves a task that is on its way out along. Returns when to call again, or `None` once no
    /// process and no cgroup is left.
    pub fn wind_down(&mut self, now: Instant, spares: &mut Spares) -> Option<Instant> {
        self.ward.take_if(|ward| !ward.is_alive());
        if !self.runs() && self.clear_away(now, spares) {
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
    fn clear_away(&mut self, now: Instant, spares: &mut Spares) -> bool {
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
        self.end.cpu_micros = self.end.cpu_micros.max(group.cpu());
        if self.terms.cpu_cap {
            self.end.throttled_micros = self.end.throttled_micros.max(group.throttled());
        }
        match if self.leaves_spares { spares.take_back(group, now) } else { group.remove() } {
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
