//! Stopping a task: kills, reaping its command, and reporting its end once no process is left.

use std::time::{Duration, Instant};

use super::{Key, Tasks, pipes::unwatch};
use crate::formats::{Cause, KillForDisk, KillWithin, Notice};
use crate::host::clock;
use crate::host::process::{self, Exit};
use crate::runtime::supervisor::output::CopyResult;
use crate::runtime::supervisor::task::Task;
use crate::runtime::supervisor::{leftovers, log};
use crate::sandbox::content::inputs;
use crate::sandbox::data_dir::Stream;
use crate::sandbox::sandboxes;
use crate::sandbox::space::Space;

/// Enough reads to empty the largest pipe. An escaped process could keep it full for ever.
const LAST_COPIES: usize = 32;

impl Tasks {
    pub fn kill(&mut self, id: &str) {
        if let Some(&key) = self.by_id.get(id) {
            self.terminate(key, Cause::Killed);
        }
    }

    pub fn kill_within(&mut self, KillWithin { id, grace_millis }: &KillWithin) {
        if let Some(task) = self.by_id.get(id).and_then(|key| self.live.get_mut(key)) {
            task.options.grace_millis = *grace_millis;
            let end = Instant::now() + Duration::from_millis(*grace_millis);
            task.kill_at = task.kill_at.map(|at| at.min(end));
        }
        self.kill(id);
    }

    pub fn kill_for_disk(&mut self, KillForDisk { id, why }: KillForDisk) {
        let Some(&key) = self.by_id.get(&id) else { return };
        self.terminate(key, Cause::DiskLimit);
        let Some(task) = self.live.get_mut(&key) else { return };
        if task.end.cause() == Cause::DiskLimit {
            task.end.message = why;
        }
        // No grace period, because the task would spend it filling the disk.
        task.cut_grace(Instant::now());
    }

    pub fn stop_all(&mut self, with_grace: bool) {
        self.blame_shutdown();
        for key in self.live.keys().copied().collect::<Vec<_>>() {
            self.terminate(key, Cause::Shutdown);
        }
        if !with_grace {
            self.live.values_mut().for_each(|task| task.cut_grace(Instant::now()));
        }
    }

    pub(super) fn terminate(&mut self, key: Key, cause: Cause) {
        if let Some(task) = self.live.get_mut(&key) {
            let now = Instant::now();
            task.terminate(cause, now);
            self.stopping.insert(key, now);
            self.forget_reader(key);
        }
    }

    pub fn reap(&mut self) {
        let now = Instant::now();
        let mut orphans = false;
        let mut exited = Vec::new();
        while let Some((pid, exit, used)) = process::reap() {
            let Some(key) = self.by_child_pid.remove(&pid) else {
                orphans = true;
                continue;
            };
            if let Some(task) = self.live.get_mut(&key)
                && let Some(writer) = task.writer.take_if(|writer| writer.pid == pid)
            {
                task.end.output_error = writer.explain_exit(exit);
                self.stopping.extend((!task.runs()).then_some((key, now)));
                continue;
            }
            self.read_exec_status(key);
            let Some(task) = self.live.get_mut(&key) else { continue };
            task.command_pid = None;
            task.end.cpu_micros = task.end.cpu_micros.max(Some(used.cpu_micros));
            task.largest_process = Some(used.resident_bytes);
            match exit {
                _ if task.end.started_unix_micros.is_none() => {}
                Exit::Code(code) => task.end.exit_code = Some(code),
                Exit::Signal(signal) => task.end.signal = Some(signal),
            }
            self.stopping.insert(key, now);
            exited.push(key);
        }
        self.delay_exits(&exited, now);
        if orphans {
            self.on_orphan_reaped();
        }
    }

    /// The orphan may have been the last process of a stopping task, so check them all now.
    pub fn on_orphan_reaped(&mut self) {
        let _ = nix::unistd::read(self.cells.reap_events(), &mut [0; 8]);
        let now = Instant::now();
        self.stopping.values_mut().for_each(|due| *due = now);
    }

    /// Fires timers, advances the stopping tasks and expires spares. Returns when to call again.
    pub fn advance_stop(&mut self, buffer: &mut [u8]) -> Option<Instant> {
        let now = Instant::now();
        self.fire_timers(now);
        let due: Vec<_> = self.stopping.extract_if(.., |_, due| *due <= now).collect();
        let lacks_cgroup =
            |(key, _): &(Key, _)| self.live.get(key).is_some_and(|it| it.group.is_none());
        let orphans = if due.iter().any(lacks_cgroup) {
            leftovers::orphans(|pid| self.by_child_pid.contains_key(pid))
        } else {
            Vec::new()
        };
        for (key, _) in due {
            if let Some(until) = self.unconfirmed_until(key, now) {
                self.stopping.insert(key, until);
                continue;
            }
            match self
                .live
                .get_mut(&key)
                .and_then(|task| task.advance_stop(now, &self.dir, &orphans, &mut self.spares))
            {
                Some(next) => {
                    self.stopping.insert(key, next);
                    self.report_if_stuck(key, now);
                }
                None => self.finish(key, buffer),
            }
        }
        let spares = [self.spares.expire(Some(now), log), self.cells.expire(now)];
        self.stopping
            .values()
            .chain(self.timers.first().map(|(at, _)| at))
            .chain(spares.iter().flatten())
            .min()
            .copied()
    }

    pub(super) fn finish(&mut self, key: Key, buffer: &mut [u8]) {
        for stream in Stream::BOTH {
            for _ in 0..LAST_COPIES {
                if let CopyResult::Empty | CopyResult::Closed = self.copy(key, stream, buffer) {
                    break;
                }
            }
        }
        self.end_waiting_write(key);
        let Some(Task { mut end, outputs, timer, .. }) = self.live.remove(&key) else {
            return;
        };
        // A process that died before its exec looks started, but has no exit code.
        self.cells.release(&end.id, end.started_unix_micros.and(end.exit_code).is_some());
        if let Some(at) = timer {
            self.timers.remove(&(at, key));
        }
        if Space::of(self.dir.root()).free < self.disk_reserve {
            sandboxes::mark_as_ended(&self.dir, &end.id);
        }
        if inputs::mark_as_ended(&self.dir, &end.id) {
            // On a thread of its own, so that one task's many files do not delay freeing others'.
            let dir = self.dir.clone();
            let id = end.id.clone();
            let remove = move || inputs::remove_unchanged(&dir, &id);
            std::thread::Builder::new().spawn(remove).map_or_else(log, drop);
        }
        self.by_id.remove(&end.id);
        self.wrote.remove(&key);
        end.unix_micros = clock::now().as_micros();
        for output in outputs {
            end.output_bytes += output.spool.position;
            end.lost_output_bytes += output.spool.lost;
            unwatch(&self.epoll, output.pipe);
        }
        match &mut self.notices {
            Some(notices) => notices.push(Notice::Ended(end.clone())),
            None => self.exit_log.append(&end),
        }
        self.ended.insert(end.id.clone(), end);
    }

    /// Kills what is left of a task whose command is not running, and then reports its end.
    pub(super) fn clean_up(&mut self, task: Task) {
        let key = self.insert(task);
        self.stopping.insert(key, Instant::now());
    }
}
