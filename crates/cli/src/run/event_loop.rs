//! The run's event loop: handles the framework's events, signals and output until the run is over.

use std::io;
use std::time::Duration;

use allot_model::Reason;
use allot_sdk::{Event, Framework, RefusalKind};
use anyhow::{anyhow, bail};
use nix::sys::signal::Signal::{self, SIGPIPE};
use tokio::sync::mpsc;
use tokio::time::{Instant, MissedTickBehavior, interval, interval_at, sleep_until};

use super::FAILOVER_TIMEOUT;
use super::console::Console;
use super::exit::{OWN_FAILURE, signal_code};
use super::progress::Progress;
use super::stdin::Feeder;
use super::tasks::Tasks;
use crate::signals::StopSignals;

/// The master forgets a task, and with it the way to its output, some time after its end is
/// acknowledged. So the run takes no more events while this many ended tasks have unread output.
const MAX_UNREAD: usize = 1000;
/// How often the offsets of the shown output are stored. `allot attach` may repeat this much
/// output.
const SAVE_INTERVAL: Duration = Duration::from_millis(500);
/// A task stops waiting for a reader that has been silent for 30 seconds.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(8);
/// How long a run that is being stopped waits for a master.
const STOP_TIMEOUT: Duration = Duration::from_secs(20);
/// A shorter run is over before anyone could want to attach to it.
const ATTACH_HINT_AFTER: Duration = Duration::from_secs(2);

/// How a run ended, with the exit code.
pub enum End {
    /// Every task has ended, and all output is shown.
    Complete(u8),
    /// A second signal told the run not to wait for its tasks.
    Abandoned(u8),
    /// This client cannot continue, and leaves the run for `allot attach`.
    Detached(u8),
}

pub struct EventLoop<'a> {
    pub framework: &'a mut Framework,
    pub tasks: Tasks,
    pub console: Console,
    pub stdout_failure: mpsc::Receiver<io::Error>,
    /// `None` once the run is being stopped.
    pub feeder: Option<Feeder>,
    pub signals: &'a mut StopSignals,
    /// Whether the tasks' sandboxes go away with this process.
    pub is_local: bool,
    /// Whether the hint about `allot attach` is still to be printed.
    pub show_attach_hint: bool,
}

pub fn code_for(signal_name: &str) -> u8 {
    signal_name.parse().map_or(OWN_FAILURE, |signal: Signal| signal_code(signal as i32))
}

impl EventLoop<'_> {
    pub async fn run(mut self) -> anyhow::Result<End> {
        // The run's result, set once its tasks have been told to stop.
        let mut stopped: Option<anyhow::Result<u8>> = self.tasks.progress.stopped.map(Ok);
        if let Some(code) = self.tasks.progress.stopped {
            self.console.note("the run was being stopped; killing its tasks");
            self.tasks.stop(self.framework, code);
        }
        let began = Instant::now();
        let mut ticks = interval(SAVE_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut signalled = false;
        let mut keepalives = interval_at(began + KEEPALIVE_INTERVAL, KEEPALIVE_INTERVAL);
        keepalives.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut disconnected_at = None;
        self.tasks.fill(self.framework);
        loop {
            let is_over = !self.tasks.has_live_tasks() && self.tasks.relays.count() == 0;
            let wants_events = self.tasks.has_live_tasks() && self.tasks.unread() < MAX_UNREAD;
            // A user who has asked the run to stop should not have to wait a week for a master.
            let patience = if stopped.is_some() { STOP_TIMEOUT } else { FAILOVER_TIMEOUT };
            let give_up_at = disconnected_at.map(|at| at + patience);
            let stop = tokio::select! {
                biased;
                name = self.signals.next() => {
                    if name == "SIGHUP" && self.tasks.is_resumable {
                        return Ok(End::Detached(code_for(name)));
                    }
                    if std::mem::replace(&mut signalled, true) || is_over {
                        return Ok(End::Abandoned(code_for(name)));
                    }
                    self.console.note("killing the tasks; interrupt again to exit without waiting");
                    Ok(code_for(name))
                }
                Some(error) = self.stdout_failure.recv() => {
                    if self.tasks.is_resumable && is_hangup(&error) {
                        self.console.warn("the terminal is gone; the tasks keep running");
                        return Ok(End::Detached(OWN_FAILURE));
                    }
                    stdout_failed(error)
                }
                Some(Err(error)) = async { Some(self.feeder.as_mut()?.await) } => Err(error),
                () = self.console.close(), if is_over => break,
                _ = ticks.tick(), if self.tasks.is_resumable && !is_over => {
                    self.tasks.save_notes(self.framework, Progress::save_with_offsets);
                    if self.show_attach_hint && began.elapsed() >= ATTACH_HINT_AFTER {
                        self.show_attach_hint = false;
                        let name = self.framework.name();
                        let hint = format!("if this command is disconnected, resume with `allot attach {name}`");
                        self.console.note(&hint);
                    }
                    continue;
                }
                _ = keepalives.tick() => {
                    self.tasks.send_keepalives(wants_events);
                    continue;
                }
                Some(()) = self.tasks.relays.next_done() => {
                    self.tasks.fill(self.framework);
                    continue;
                }
                event = self.framework.wait_for_event(), if wants_events => {
                    let event = event.map_err(|error| self.cut_off(error))?;
                    match self.handle(event, &mut disconnected_at) {
                        Ok(()) => continue,
                        Err(error) => Err(error),
                    }
                }
                () = sleep_until(give_up_at.unwrap_or_else(Instant::now)),
                    if give_up_at.is_some() && wants_events =>
                {
                    let time = humantime::format_duration(patience);
                    self.console.warn(&format!(
                        "no master has answered for {time}; the tasks may still be running"
                    ));
                    return Ok(End::Detached(OWN_FAILURE));
                }
            };
            // The signal that stops the run may have killed the writer of its stdin too, and the
            // task must not take that for the end of its input.
            self.feeder = None;
            if stopped.is_none() {
                self.tasks.stop(self.framework, *stop.as_ref().unwrap_or(&OWN_FAILURE));
                stopped = Some(stop);
            }
        }
        let stopped = stopped.or_else(|| self.stdout_failure.try_recv().ok().map(stdout_failed));
        // Print nothing more if the reader has closed the pipe.
        let is_pipe_closed =
            matches!(stopped, Some(Ok(code)) if code == signal_code(SIGPIPE as i32));
        if let Some(output_hint) = self.tasks.output_hint(self.framework.name().as_str())
            && !(self.is_local || is_pipe_closed)
        {
            self.console.note(&output_hint);
        }
        Ok(End::Complete(match stopped {
            Some(stop) => stop?,
            None => self.conclude().await,
        }))
    }

    fn cut_off(&self, error: allot_sdk::Error) -> anyhow::Error {
        if error.refusal_kind() != Some(RefusalKind::Superseded) {
            return error.into();
        }
        anyhow!("another client has attached to {}; the run continues there", self.framework.name())
    }

    fn handle(
        &mut self,
        event: Event,
        disconnected_at: &mut Option<Instant>,
    ) -> anyhow::Result<()> {
        match event {
            Event::TaskUpdated { id, status, .. } => self.tasks.updated(id, &status),
            Event::HealthChanged { id, healthy, status, .. } => {
                self.tasks.health_changed(id, healthy, &status);
            }
            // All tasks are alike, so if one is invalid, all are.
            Event::TaskEnded { id, status, .. } if status.reason == Some(Reason::InvalidTask) => {
                self.tasks.forget(&id);
                bail!("{}", status.message);
            }
            Event::TaskEnded { id, outcome, status, avoid, .. } => {
                self.tasks.ended(self.framework, &id, outcome, &status, avoid);
            }
            Event::Disconnected { message, .. } => {
                *disconnected_at = Some(Instant::now());
                self.console.note(&format!("lost the master ({message}); the tasks keep running"));
            }
            Event::Reconnected { .. } => {
                *disconnected_at = None;
                self.console.note("the master is back");
            }
            _ => {}
        }
        self.tasks.fill(self.framework);
        Ok(())
    }

    async fn conclude(&self) -> u8 {
        let progress = &self.tasks.progress;
        let failed = progress.failed();
        let total = progress.batch.finished();
        let is_incomplete = progress.shown.has_gaps() || self.console.stderr_failed();
        if failed > 0 && total > 1 {
            // After an attach, the earlier failures are only counted.
            let indices = &progress.batch.failed;
            if indices.count() == failed && failed < total && progress.stopped.is_none() {
                self.console
                    .note(&format!("to repeat only the failed tasks, add --indices {indices}"));
            }
            self.console.warn(&format!("{failed} of {total} tasks did not succeed"));
        }
        if is_incomplete {
            self.console.warn("the output is incomplete: some of it was lost");
        }
        self.console.close().await;
        match (failed, total) {
            // Incomplete output is a failure even if every task succeeded.
            _ if is_incomplete => OWN_FAILURE,
            (0, _) => 0,
            (_, 1) => progress.exit_code,
            _ => 1,
        }
    }
}

/// A client that ignores SIGHUP gets EIO when it writes to a closed terminal.
fn is_hangup(error: &io::Error) -> bool {
    error.raw_os_error() == Some(nix::errno::Errno::EIO as i32)
}

/// A closed pipe ends the run as it would end any command in a pipeline.
fn stdout_failed(error: io::Error) -> anyhow::Result<u8> {
    match error.kind() {
        io::ErrorKind::BrokenPipe => Ok(signal_code(SIGPIPE as i32)),
        _ => Err(anyhow!(error).context("cannot write the output")),
    }
}
