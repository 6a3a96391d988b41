//! The run's tasks: submitting them, running failed ones again, and counting how they end.

use std::collections::{HashMap, HashSet, VecDeque};

use allot_model::{Outcome, Reason, TaskId, TaskState, TaskStatus};
use allot_sdk::{Framework, Task};

use super::console::Console;
use super::relay::{Ending, Relays, Watcher};
use super::{Args, verdict};

/// No more than this many tasks are submitted and unfinished, however many the run has.
const WINDOW: usize = 100_000;
/// The master and the agents keep only the last 10,000 ended tasks, and a queued task runs whether
/// or not output is being read. So this bounds the queued tasks and `behind` together.
const BACKLOG: usize = 2000;

pub struct Batch<'a> {
    args: &'a Args,
    template: Task,
    /// Starts each task's id, and is never used by another run.
    stem: String,
    console: Console,
    pub relays: Relays,
    submitted: u64,
    live: HashMap<TaskId, Attempt>,
    /// The relays of the tasks that have started and not ended.
    started: HashMap<TaskId, Watcher>,
    /// The oldest ended task that is unread, and all that ended after it, with their relays. Those
    /// that wrote nothing count too, since they push it out of the history all the same.
    behind: VecDeque<Option<Watcher>>,
    /// Why tasks could not be started. Each cause is said once.
    launch_failures: HashSet<String>,
    stopping: bool,
    pub succeeded: u64,
    pub failed: u64,
    /// That of the task that ended last.
    pub exit_code: u8,
}

#[derive(Clone, Copy)]
struct Attempt {
    index: u64,
    retry: u32,
}

impl<'a> Batch<'a> {
    pub fn new(
        args: &'a Args,
        template: Task,
        stem: String,
        console: Console,
        relays: Relays,
    ) -> Self {
        Self {
            args,
            template,
            stem,
            console,
            relays,
            submitted: 0,
            live: HashMap::new(),
            started: HashMap::new(),
            behind: VecDeque::new(),
            launch_failures: HashSet::new(),
            stopping: false,
            succeeded: 0,
            failed: 0,
            exit_code: 0,
        }
    }

    pub fn has_live_tasks(&self) -> bool {
        !self.live.is_empty()
    }

    /// How many ended tasks have output still to be shown.
    pub fn unread(&self) -> usize {
        self.relays.count().saturating_sub(self.started.len())
    }

    pub fn fill(&mut self, framework: &Framework) {
        let is_read = |relay: &Option<Watcher>| relay.as_ref().is_none_or(Watcher::is_closed);
        while self.behind.front().is_some_and(is_read) {
            self.behind.pop_front();
        }
        while !self.stopping && self.submitted < self.args.count && self.has_room() {
            self.submit(framework, Attempt { index: self.submitted, retry: 0 });
            self.submitted += 1;
        }
        self.console.progress(self.succeeded + self.failed, self.started.len(), self.failed);
    }

    fn has_room(&self) -> bool {
        let queued = self.live.len().saturating_sub(self.started.len());
        self.live.len() < WINDOW && queued + self.behind.len() < BACKLOG
    }

    fn submit(&mut self, framework: &Framework, attempt: Attempt) {
        let Attempt { index, retry } = attempt;
        let id = match retry {
            0 => format!("{}.{index}", self.stem),
            _ => format!("{}.{index}.retry-{retry}", self.stem),
        };
        let id = id.parse().expect("the run's name leaves room for the numbers");
        let mut task = self.template.clone().id(id).env("ALLOT_TASK_INDEX", index.to_string());
        if let Some(name) = &self.args.name {
            task = task.name(format!("{name}.{index}"));
        }
        self.live.insert(framework.submit(task), attempt);
    }

    /// Kills every task, the last first, so that none starts in the room that another leaves.
    pub fn stop(&mut self, framework: &Framework) {
        self.stopping = true;
        let mut live: Vec<_> = self.live.iter().collect();
        live.sort_unstable_by_key(|(id, attempt)| (self.started.contains_key(*id), !attempt.index));
        for (id, _) in live {
            framework.kill(id);
        }
    }

    /// Leaves a task that never started out of the counts.
    pub fn forget(&mut self, id: &TaskId) {
        self.live.remove(id);
    }

    pub fn updated(&mut self, id: TaskId, status: &TaskStatus) {
        let Some(&attempt) = self.live.get(&id) else { return };
        match status.state {
            TaskState::Running | TaskState::Killing if !self.started.contains_key(&id) => {
                let watcher = self.relays.start(status.task.clone(), self.label(attempt));
                self.started.insert(id, watcher);
            }
            TaskState::Unreachable => {
                self.console
                    .warn(&format!("task {} is unreachable: {}", status.task, status.message));
            }
            _ => {}
        }
    }

    pub fn ended(&mut self, framework: &Framework, id: &TaskId, how: Outcome, status: &TaskStatus) {
        let Some(attempt) = self.live.remove(id) else { return };
        let will_retry = attempt.retry < self.args.retries
            && !self.stopping
            && !matches!(how, Outcome::Finished | Outcome::Killed);
        let remark = self.remark(how, status, will_retry.then_some(attempt.retry + 1));

        let watcher = self.started.remove(id);
        let has_run =
            watcher.is_some() || status.output_bytes.is_some() || how == Outcome::Finished;
        let is_readable = has_run && how != Outcome::Lost && status.output_bytes != Some(0);
        if watcher.is_some() || is_readable {
            let label = self.label(attempt);
            let watcher = watcher.unwrap_or_else(|| self.relays.start(status.task.clone(), label));
            watcher.send_replace(Some(Ending { bytes: status.output_bytes, is_readable, remark }));
            self.behind.push_back(Some(watcher));
        } else {
            self.behind.push_back(None);
            if let Some(remark) = remark {
                self.console.warn(&remark);
            }
        }

        self.exit_code = verdict::exit_code(how, status);
        if will_retry {
            self.submit(framework, Attempt { retry: attempt.retry + 1, ..attempt });
        } else if how == Outcome::Finished {
            self.succeeded += 1;
        } else {
            self.failed += 1;
        }
    }

    fn remark(&mut self, how: Outcome, status: &TaskStatus, retry: Option<u32>) -> Option<String> {
        let mut remark = verdict::describe(how, status);
        match (how, status.reason) {
            (Outcome::Finished, _) => return None,
            (Outcome::Killed, _) if self.stopping => return None,
            // The run's own exit code says it.
            (Outcome::Failed, Some(Reason::Exited)) if self.args.count == 1 && retry.is_none() => {
                return None;
            }
            (_, Some(Reason::LaunchFailed)) => {
                if !self.launch_failures.insert(status.message.clone()) {
                    return None;
                }
                if self.args.expects_local_file() {
                    remark += "; a task starts in its sandbox, so give a whole path or --cwd";
                }
            }
            _ => {}
        }
        if let Some(retry) = retry {
            remark += &format!("; retry {retry} of {}", self.args.retries);
        }
        Some(remark)
    }

    fn label(&self, attempt: Attempt) -> Option<String> {
        (self.args.count > 1).then(|| format!("[{}] ", attempt.index))
    }
}
