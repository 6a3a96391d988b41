//! Detects a machine on which every launch fails, and sets the agent aside until launches work.
//!
//! Failed launches alone prove nothing, because one framework can cause any number of them. So
//! after a few in a row the agent launches a probe: a trivial task that any working machine can
//! run.

use std::time::Duration;

use allot_model::agent::Assignment;
use allot_model::{Command, Invalid, Resources, TaskId, TaskSpec};
use tokio::time::Instant;

use crate::daemon::launch::Launcher;
use crate::formats::{Cause, End, Request};
use crate::host::condition::Conditions;

const KEY: &str = "launches";
const PREFIX: &str = "allot-probe-";
const SUSPICIOUS_STREAK: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(30);
const TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct LaunchMonitor {
    conditions: Conditions,
    streak: u32,
    /// When to launch a probe, or to give up on the running one.
    due: Option<Instant>,
    probe: Option<String>,
    not_before: Instant,
    pause: Duration,
}

/// A framework could choose such an id too, so callers also check that the table does not have it.
pub(crate) fn is_probe(id: &str) -> bool {
    id.starts_with(PREFIX)
}

impl LaunchMonitor {
    pub fn new(conditions: Conditions) -> Self {
        let not_before = Instant::now();
        Self { conditions, streak: 0, due: None, probe: None, not_before, pause: FIRST_PAUSE }
    }

    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    pub fn task_ended(&mut self, end: &End) {
        match end.cause() {
            Cause::Fault | Cause::BadCommand | Cause::FetchFailed => {
                self.streak = self.streak.saturating_add(1);
            }
            _ if end.started_unix_micros.is_some() => self.streak = 0,
            _ => {}
        }
        if self.streak >= SUSPICIOUS_STREAK && self.due.is_none() {
            self.due = Some(self.not_before);
        }
    }

    /// Starts over, because a probe that was lost with its supervisor says nothing about the
    /// machine.
    pub fn supervisor_connected(&mut self) {
        if self.probe.take().is_some() {
            self.due = Some(Instant::now());
        }
    }

    pub fn on_due(&mut self, launcher: &Launcher) -> Option<Request> {
        if let Some(probe) = &self.probe {
            // No new probe starts until this one has ended, so that hung ones cannot pile up.
            self.set_aside(&format!("a probe did not end within {TIMEOUT:?}"));
            self.due = Some(Instant::now() + TIMEOUT);
            return Some(Request::Kill(probe.clone()));
        }
        self.due = None;
        let launch = launcher.plan(assignment().ok()?, None).ok()?.launch;
        self.probe = Some(launch.id.clone());
        self.due = Some(Instant::now() + TIMEOUT);
        Some(Request::Launch(Box::new(launch)))
    }

    pub fn probe_ended(&mut self, end: &End) {
        if self.probe.take_if(|probe| *probe == end.id).is_none() {
            return;
        }
        self.not_before = Instant::now() + self.pause;
        if end.cause() == Cause::Exited && end.exit_code == Some(0) {
            self.streak = 0;
            self.due = None;
            self.pause = FIRST_PAUSE;
            return self.conditions.set_aside(KEY, None);
        }
        self.due = Some(self.not_before);
        self.pause = MAX_PAUSE.min(self.pause * 2);
        match end.cause() {
            Cause::Killed | Cause::Shutdown => {}
            _ if end.message.is_empty() => self.set_aside("sh cannot write a file in a sandbox"),
            // Replace the id, so that the reason stays the same from one probe to the next.
            _ => self.set_aside(&end.message.replace(&end.id, "TASK")),
        }
    }

    fn set_aside(&self, why: &str) {
        self.conditions.set_aside(KEY, Some(format!("launches fail: {why}")));
    }
}

fn assignment() -> Result<Assignment, Invalid> {
    let id: TaskId = format!("{PREFIX}{}", crate::host::random_id()).parse()?;
    let resources: Resources = "cpus:1;mem:64MiB".parse()?;
    let task = TaskSpec::new(id, resources.clone(), Command::new(["sh", "-c", "echo > probe"]));
    Ok(Assignment {
        volumes: Vec::new(),
        task,
        framework: "agent".parse()?,
        resources,
        overhead: Default::default(),
        secrets: Default::default(),
        origin: None,
    })
}
