//! The run's tasks: submits those that the batch engine selects, starts a relay for each one's
//! output, and reports how each ends.

mod resume;

use std::collections::{HashMap, HashSet, VecDeque};

use allot_model::{AgentId, Indices, Outcome, Reason, TaskId, TaskState, TaskStatus};
use allot_sdk::batch::{Decision, EndCause, Load, Policy, RetryPolicy};
use allot_sdk::{Error, Framework, Operator, Task};

use super::addresses::Addresses;
use super::attempt::Attempt;
use super::console::Console;
use super::exit;
use super::progress::{self, Progress};
use super::relay::{EndSender, Relays, TaskEnd};
use super::spec::RunSpec;
use super::stdin::Feed;
use crate::input::REPLAY_BYTES;

pub fn policy(retry: RetryPolicy) -> Policy {
    // A master without an archive keeps only the last 10,000 ended tasks, and a queued task runs
    // whether or not output is being read. So `max_queued` covers the queued tasks and
    // `unread_ends` together.
    Policy { retry, parallelism: 100_000, max_queued: 2000, max_failed: u64::MAX }
}

pub struct Tasks {
    spec: RunSpec,
    template: Task,
    /// The start of the id of each task that this client submits.
    id_prefix: String,
    console: Console,
    /// Set if the tasks have ports.
    addresses: Option<Addresses>,
    feed: Feed,
    pub relays: Relays,
    pub progress: Progress,
    /// Whether the run's progress is stored in notes, so that it can be attached to.
    pub is_resumable: bool,
    /// The indices that have been submitted or taken over, or had ended before this client
    /// attached.
    taken: Indices,
    live: HashMap<TaskId, Attempt>,
    /// The running tasks, each with its id in the cluster and its relay.
    started: HashMap<TaskId, (TaskId, EndSender)>,
    /// The oldest ended task whose output is unread, and every task that ended after it, with their
    /// relays. Tasks that wrote nothing count too, because they also push it out of the master's
    /// history.
    unread_ends: VecDeque<Option<EndSender>>,
    /// The launch failures that have been reported. Each is reported once.
    launch_failures: HashSet<String>,
    unhealthy: HashSet<TaskId>,
    /// The last task that ended after running.
    last_run: Option<TaskId>,
    /// Whether every task's id is just the prefix and an index.
    has_plain_ids: bool,
}

impl Tasks {
    pub fn new(
        spec: RunSpec,
        progress: Progress,
        id_prefix: String,
        operator: Operator,
        console: Console,
        feed: Feed,
    ) -> Self {
        let has_ports = spec.task.resources.amounts().port_count() != 0;
        Self {
            addresses: has_ports.then(|| Addresses::start(operator.clone(), console.clone())),
            template: spec.template().backpressure(true),
            relays: Relays::new(operator, console.clone(), progress.shown.clone(), spec.size() > 1),
            spec,
            id_prefix,
            console,
            feed,
            progress,
            is_resumable: false,
            taken: Indices::default(),
            live: HashMap::new(),
            started: HashMap::new(),
            unread_ends: VecDeque::new(),
            launch_failures: HashSet::new(),
            unhealthy: HashSet::new(),
            last_run: None,
            has_plain_ids: true,
        }
    }

    pub fn has_live_tasks(&self) -> bool {
        !self.live.is_empty()
    }

    /// How many ended tasks have output that is not shown yet.
    pub fn unread(&self) -> usize {
        self.relays.count().saturating_sub(self.started.len())
    }

    /// Tells the running tasks that their output is still being read. While the run takes no
    /// events, a task that looks queued may be running too, so those are included.
    pub fn send_keepalives(&mut self, takes_events: bool) {
        let started = self.started.values().map(|(id, _)| id);
        let queued = self.live.keys().filter(|id| !takes_events && !self.started.contains_key(*id));
        self.relays.send_keepalives(started.chain(queued).cloned().collect());
    }

    /// Submits as many new tasks as the limits allow, and updates the progress bar.
    pub fn fill(&mut self, framework: &Framework) {
        let is_read = |relay: &Option<EndSender>| relay.as_ref().is_none_or(EndSender::is_closed);
        while self.unread_ends.front().is_some_and(is_read) {
            self.unread_ends.pop_front();
        }
        if self.progress.stopped.is_none() {
            let queued =
                self.live.len().saturating_sub(self.started.len()) + self.unread_ends.len();
            let load =
                Load { taken: &self.taken, live: self.live.len() as u64, queued: queued as u64 };
            for index in self.progress.batch.next_indices(&self.policy(), load, |_| true) {
                self.taken.insert(index);
                self.submit(framework, self.progress.due(index), Vec::new());
            }
        }
        let ended = self.progress.batch.finished();
        self.console.progress(ended, self.started.len(), self.progress.failed());
    }

    fn policy(&self) -> Policy {
        let is_stopping = self.progress.stopped.is_some();
        policy(if is_stopping { RetryPolicy::NEVER } else { RetryPolicy::run(self.spec.retries) })
    }

    fn submit(&mut self, framework: &Framework, attempt: Attempt, avoid: Vec<AgentId>) {
        let id = attempt.id(&self.id_prefix);
        let index = attempt.index;
        let mut task = self.template.clone().id(id).env("ALLOT_TASK_INDEX", index.to_string());
        if let Some(name) = self.spec.name() {
            task = task.name(format!("{name}.{index}"));
        }
        self.live.insert(framework.submit(task.avoid(avoid)), attempt);
    }

    /// Kills every task. Queued ones go first, from the last to the first, so that none starts on
    /// the resources that another frees.
    pub fn stop(&mut self, framework: &Framework, exit_code: u8) {
        self.progress.stopped = Some(exit_code);
        self.save_notes(framework, Progress::save);
        let mut live: Vec<_> = self.live.iter().collect();
        live.sort_unstable_by_key(|(id, attempt)| (self.started.contains_key(*id), !attempt.index));
        for (id, _) in live {
            framework.kill(id);
        }
    }

    /// Forgets a task that never started, without counting it as ended.
    pub fn forget(&mut self, id: &TaskId) {
        self.live.remove(id);
    }

    pub fn updated(&mut self, id: TaskId, status: &TaskStatus) {
        let Some(&attempt) = self.live.get(&id) else { return };
        match status.state {
            TaskState::Running | TaskState::Killing if !self.started.contains_key(&id) => {
                self.addresses.iter().for_each(|it| it.print(status.task.clone()));
                let end_sender = self.relays.start(status.task.clone(), attempt);
                self.started.insert(id, (status.task.clone(), end_sender));
                if self.spec.size() == 1 {
                    self.feed.set_running(Some(status.task.clone()));
                }
            }
            TaskState::Unreachable => {
                self.console
                    .warn(&format!("task {} is unreachable: {}", status.task, status.message));
            }
            _ => {}
        }
    }

    pub fn health_changed(&mut self, id: TaskId, healthy: bool, status: &TaskStatus) {
        if !healthy {
            let why = if status.message.is_empty() { "" } else { ": " };
            self.console.warn(&format!("task {} is unhealthy{why}{}", status.task, status.message));
            self.unhealthy.insert(id);
        } else if self.unhealthy.remove(&id) {
            self.console.warn(&format!("task {} is healthy again", status.task));
        } else if self.spec.size() == 1 {
            self.console.note(&format!("task {} is healthy", status.task));
        }
    }

    pub fn ended(
        &mut self,
        framework: &Framework,
        id: &TaskId,
        outcome: Outcome,
        status: &TaskStatus,
        avoid: Vec<AgentId>,
    ) {
        let Some(attempt) = self.live.remove(id) else { return };
        self.unhealthy.remove(id);
        let cause = EndCause::of(status).unwrap_or(EndCause::Failed);
        if self.spec.size() == 1 {
            self.feed.set_running(None);
        }
        let mut policy = self.policy();
        let would_run_again = policy.retry.decide(attempt.counts, cause).next_attempt().is_some();
        // Another attempt would get only a part of the input.
        if !self.feed.can_repeat() || status.reason == Some(Reason::InputLost) {
            policy.retry = RetryPolicy::NEVER;
        }
        let decision = self.progress.record_end(&policy, attempt.index, cause);
        let next = decision.next_attempt().map(|counts| Attempt { counts, ..attempt });
        let message = if would_run_again && !self.feed.can_repeat() {
            Some(format!(
                "{}; it is not run again, because only {} MiB of a pipe's input can be repeated; \
                 redirect stdin from a file instead",
                exit::describe(outcome, status),
                REPLAY_BYTES >> 20
            ))
        } else {
            self.message(outcome, status, decision)
        };

        let end_sender = self.started.remove(id).map(|(_, end_sender)| end_sender);
        let has_run =
            end_sender.is_some() || status.output_bytes.is_some() || outcome == Outcome::Finished;
        if has_run {
            self.has_plain_ids &= status.task == *id;
            self.last_run = Some(status.task.clone());
        }
        let is_readable = has_run && outcome != Outcome::Lost && status.output_bytes != Some(0);
        if end_sender.is_some() || is_readable {
            let end_sender =
                end_sender.unwrap_or_else(|| self.relays.start(status.task.clone(), attempt));
            let bytes = status.output_bytes;
            let is_last = next.is_none();
            end_sender.send_replace(Some(TaskEnd { bytes, is_readable, message, is_last }));
            self.unread_ends.push_back(Some(end_sender));
        } else {
            self.unread_ends.push_back(None);
            if let Some(message) = message {
                self.console.warn(&message);
            }
            if next.is_none() {
                self.progress.shown.finish(attempt.index);
            }
        }

        self.progress.exit_code = exit::exit_code(outcome, status);
        self.has_plain_ids &= next.is_none();
        // This must come before the next event is requested, which acknowledges this one.
        self.save_notes(framework, Progress::save);
        if let Some(next) = next {
            self.submit(framework, next, avoid);
        }
    }

    fn message(
        &mut self,
        outcome: Outcome,
        status: &TaskStatus,
        decision: Decision,
    ) -> Option<String> {
        let next = decision.next_attempt();
        let mut message = exit::describe(outcome, status);
        match (outcome, status.reason) {
            (Outcome::Finished | Outcome::Failed, _) if status.leftover_processes > 0 => {}
            (Outcome::Finished, _) => return None,
            (Outcome::Killed, _) if self.progress.stopped.is_some() => return None,
            (Outcome::Dropped, _) if next.is_some() => return None,
            _ if matches!(decision, Decision::Requeue(_)) => {
                return Some(message + "; it is queued again");
            }
            // The run's own exit code already reports this.
            (Outcome::Failed, Some(Reason::Exited)) if self.spec.size() == 1 && next.is_none() => {
                return None;
            }
            (
                _,
                Some(reason @ (Reason::LaunchFailed | Reason::FetchFailed | Reason::PullFailed)),
            ) => {
                if !self.launch_failures.insert(status.message.clone()) {
                    return None;
                }
                if reason == Reason::LaunchFailed && self.spec.program_is_missing {
                    message += "; a task starts in its sandbox, so send the program with --file, \
                               or give an absolute path or --cwd";
                }
            }
            _ => {}
        }
        if let Some(next) = next {
            message += &format!("; retry {} of {}", next.failures, self.spec.retries);
        }
        Some(message)
    }

    /// Tells the user how to find the output and the sandboxes, if any task has run.
    pub fn output_hint(&self, run: &str) -> Option<String> {
        let id = self.last_run.as_ref()?;
        if self.spec.size() == 1 {
            return Some(format!(
                "for its output and files, use `allot logs {id}` and `allot cp {id}:PATH .`"
            ));
        }
        let ids = if self.has_plain_ids && self.spec.indices.is_none() {
            format!("the task ids are {0}.0 to {0}.{1}", self.id_prefix, self.spec.count - 1)
        } else {
            format!("`allot tasks --framework {run}` lists the task ids")
        };
        Some(format!(
            "{ids}; pass one to `allot logs`, or collect files with `allot cp {run}:PATH DIR`"
        ))
    }

    /// Saves notes. If that fails, the run is marked as not attachable, because outdated notes
    /// would make a successor run tasks twice.
    pub fn save_notes(
        &mut self,
        framework: &Framework,
        save: impl FnOnce(&mut Progress, &Framework) -> Result<(), Error>,
    ) {
        if self.is_resumable
            && let Err(error) = save(&mut self.progress, framework)
        {
            self.is_resumable = false;
            let _ = framework.set_note(progress::spec_key(), []);
            self.console.warn(&format!("this run cannot be attached to: {error}"));
        }
    }
}
