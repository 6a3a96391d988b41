//! The supervisor's notices, and reconciling the table with a supervisor that has just connected.

use std::collections::BTreeSet;

use allot_model::{TaskId, TaskState, TaskStatus, Time};

use super::final_status::{self, Context};
use super::{SupervisorState, Task, TaskRecord, TaskTable};
use crate::formats::{Adoption, End, Launch, Notice, Recover, Request, Started};

impl TaskTable {
    /// A supervisor counts as connected from its [`Notice::TaskList`] on.
    pub fn on_notice(&mut self, now: Time, notice: Notice) {
        match notice {
            Notice::TaskList(list) => self.reconcile(list.tasks),
            Notice::Started(started) => self.started(&started),
            Notice::Ended(end) => self.ended(&end),
            Notice::Returned(launch) => self.take_back(now, launch),
            Notice::Exiting(()) => {
                // Before it exits, the supervisor reports on every launch that it has read. So a
                // launch with no report never started, and can safely go to the next supervisor.
                self.supervisor = SupervisorState::Stopping;
                let unread = self.tasks.values_mut().filter_map(|task| task.sent_launch.take());
                for launch in unread.collect::<Vec<_>>() {
                    self.take_back(now, launch);
                }
            }
            // The daemon handles these: new output, a process that survives SIGKILL (`Stuck`), an
            // upgrade of the supervisor, and answers to calls.
            Notice::Wrote(_) | Notice::Stuck(_) | Notice::Upgraded(()) | Notice::Answer(_) => {}
        }
    }

    pub fn supervisor_disconnected(&mut self) {
        self.supervisor = SupervisorState::Disconnected;
        // The supervisor may have started any launch that it did not give back, so none is sent
        // again.
        self.tasks.values_mut().for_each(|task| task.sent_launch = None);
    }

    pub(super) fn started(&mut self, Started { id, unix_micros, command_pid }: &Started) {
        let Ok(id) = id.parse::<TaskId>() else { return };
        let Some(Task { record, .. }) = self.tasks.get_mut(&id) else { return };
        record.command_pid = command_pid.or(record.command_pid);
        if !record.started && !record.ended {
            let time = Time::from_micros(*unix_micros);
            self.report(TaskStatus::new(id, 1, TaskState::Running, time));
        }
    }

    pub(super) fn ended(&mut self, end: &End) {
        if let Some(unix_micros) = end.started_unix_micros {
            self.started(&Started { id: end.id.clone(), unix_micros, command_pid: None });
        }
        match self.tasks.get_key_value(end.id.as_str()) {
            Some((id, Task { record, .. })) if !record.ended => {
                let rebooted = record.boot_id != self.config.boot_id;
                let context = Context { started: record.started, rebooted };
                self.report(final_status::status(id.clone(), end, context));
            }
            // A repeat. Marking the task as changed makes the next commit send `Forget` again.
            _ => self.commits.changed.extend(end.id.parse::<TaskId>()),
        }
    }

    /// The supervisor is stopping, so this launch and all later ones wait for the next supervisor.
    fn take_back(&mut self, now: Time, launch: Box<Launch>) {
        self.supervisor = SupervisorState::Stopping;
        let Ok(id) = launch.id.parse::<TaskId>() else { return };
        let Some(task) = self.tasks.get_mut(&id).filter(|task| !task.record.ended) else { return };
        task.pending_launch = Some(launch);
        task.sent_launch = None;
        if task.kill_requested {
            self.kill(now, id);
        }
    }

    /// Compares the records with the tasks that a supervisor runs. The supervisor has already
    /// reported every start and end that it knows.
    pub(super) fn reconcile(&mut self, running: Vec<String>) {
        self.supervisor = SupervisorState::Connected;
        let requests = &mut self.effects.requests;
        let mut unrecorded: BTreeSet<String> = running.into_iter().collect();
        for (id, task) in &mut self.tasks {
            if task.record.ended || task.record.in_executor.is_some() {
                continue;
            }
            if unrecorded.remove(id.as_str()) {
                // Both sides know the task.
            } else if task.pending_launch.is_some() {
                if task.is_stored {
                    requests.extend(task.launch_request());
                }
                continue;
            } else {
                // An earlier supervisor may have started it. It is never launched a second time.
                // `Recover` asks this supervisor to adopt the task if it still runs, and otherwise
                // to kill what is left of it and report its end.
                let TaskRecord { options, command_pid, ref cgroups, ref boot_id, .. } = task.record;
                requests.push(Request::Recover(Recover {
                    id: id.to_string(),
                    cgroups: cgroups.clone(),
                    adoption: (*boot_id == self.config.boot_id)
                        .then_some(Adoption { options, command_pid }),
                }));
            }
            if task.kill_requested {
                requests.push(task.kill_request(id));
            }
        }
        // These have no record, so nobody accounts for the resources that they use.
        requests.extend(unrecorded.into_iter().map(Request::Kill));
    }
}
