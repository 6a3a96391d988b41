//! Tells a job's `on_failure` and `on_success` what has happened.
//!
//! A notification is stored together with its cause, and stays until its task has succeeded or has
//! used its retries. So it is delivered at least once, whatever happens to the masters. A job's
//! notifications go one at a time, so that a success never overtakes the failure before it.

use allot_proto::store::JobNotification;
use allot_sdk::batch::EndCause;
use allot_sdk::{Reason, TaskId, TaskStatus, Time};
use serde::Serialize;

use super::job::{Job, TaskName};
use super::run_views::describe_end;
use super::{Context, Effect};
use crate::directory::JobId;
use crate::spec::Trigger;

/// With more than this many waiting, the oldest that has no task is given up. Successes go first.
const PENDING: usize = 16;
const MESSAGE_BYTES: usize = 1000;

/// The delivery of a job's oldest notification.
#[derive(Clone, Default)]
pub struct Delivery {
    pub task: Option<TaskId>,
    is_killed: bool,
    is_withdrawn: bool,
    retry_at: Time,
}

/// What a webhook is sent. Chat services show `text`.
#[derive(Serialize)]
struct Report<'a> {
    text: &'a str,
    event: &'a str,
    job: &'a str,
    owner: Option<&'a str>,
    /// Counts the job's notifications, so that a receiver can tell a repetition.
    notification: u64,
    run: Option<u64>,
    failed_steps: &'a [String],
    last_failure: Option<&'a str>,
}

fn trigger_of(notification: &JobNotification) -> Trigger {
    if notification.is_success { Trigger::Success } else { Trigger::Failure }
}

/// The start of the tag of the task for a notification's next attempt. After a failover the end of
/// a task may be delivered again, and by then it no longer matches.
fn tag_prefix(notification: &JobNotification) -> String {
    format!("n{}-{}-", notification.number, notification.failures)
}

impl Job {
    pub fn notify_of_run(&mut self, trigger: Trigger, at: usize) {
        let run = &self.state.runs[at];
        let failed = run.steps.iter().filter(|it| run.is_pipeline() && it.totals().failed != 0);
        let failed_steps = failed.map(|it| it.name.clone()).collect();
        let about = JobNotification { run: run.number, failed_steps, ..Default::default() };
        self.add_notification(trigger, describe_end(&self.name, &run.view()), about);
    }

    pub fn notify(&mut self, trigger: Trigger, message: String) {
        self.add_notification(trigger, message, JobNotification::default());
    }

    fn add_notification(&mut self, trigger: Trigger, mut message: String, about: JobNotification) {
        if self.spec().hook(trigger).is_none() {
            return;
        }
        let all = &mut self.state.notifications;
        // A success that cannot be delivered must not hold back the news of a failure.
        if trigger == Trigger::Failure
            && all.pending.first().is_some_and(|it| it.is_success && it.failures != 0)
        {
            let before = all.pending.len();
            all.pending.retain(|it| !it.is_success);
            all.given_up += (before - all.pending.len()) as u64;
            self.delivery.retry_at = Time::default();
        }
        if all.pending.len() == PENDING {
            let success = all.pending.iter().skip(1).position(|it| it.is_success);
            all.pending.remove(1 + success.unwrap_or(0));
            all.given_up += 1;
            all.last_was_given_up = true;
            all.error = format!("more than {PENDING} notifications were waiting");
        }
        message.truncate(message.floor_char_boundary(MESSAGE_BYTES));
        all.made += 1;
        let is_success = trigger == Trigger::Success;
        let last_failure = if is_success { String::new() } else { self.state.last_failure.clone() };
        all.pending.push(JobNotification {
            number: all.made,
            is_success,
            message,
            last_failure,
            ..about
        });
    }

    pub fn on_notification_end(&mut self, now: Time, id: &TaskId, status: &TaskStatus) {
        if self.delivery.task.as_ref() == Some(id) {
            self.delivery = Delivery::default();
        }
        let spec = &self.revisions[&self.state.revision].spec;
        let all = &mut self.state.notifications;
        let is_its_task = |it: &&mut JobNotification| {
            TaskName::parse(id).is_some_and(|name| name.tag.starts_with(&tag_prefix(it)))
        };
        let has_failure = all.pending.iter().any(|it| !it.is_success);
        let Some(oldest) = all.pending.first_mut().filter(is_its_task) else { return };
        match EndCause::of(status) {
            None | Some(EndCause::Revoked) => return,
            Some(_) if status.reason == Some(Reason::KilledByFramework) => return,
            Some(EndCause::Succeeded) => {
                all.error.clear();
                all.last_was_given_up = false;
            }
            Some(_) => {
                oldest.failures += 1;
                all.error = super::job::describe_failure(status);
                let has_retry =
                    spec.hook(trigger_of(oldest)).is_some_and(|it| oldest.failures <= it.retries);
                if has_retry && !(oldest.is_success && has_failure) {
                    self.delivery.retry_at = now + spec.backoff(oldest.failures);
                    return;
                }
                all.given_up += 1;
                all.last_was_given_up = true;
            }
        }
        all.pending.remove(0);
    }

    pub fn evaluate_notifications(&mut self, context: &mut Context) {
        let spec = &self.revisions[&self.state.revision].spec;
        let is_removed = self.state.is_removed;
        let all = &mut self.state.notifications;
        all.pending.retain(|it| !is_removed && spec.hook(trigger_of(it)).is_some());
        if spec.hooks.is_empty() {
            all.error.clear();
            all.last_was_given_up = false;
        }
        if let Some(id) = &self.delivery.task {
            // One that is still queued may be so because of what an edit has since mended.
            let is_outdated =
                TaskName::parse(id).is_some_and(|it| it.revision != self.state.revision);
            if is_removed && !std::mem::replace(&mut self.delivery.is_killed, true) {
                context.effects.push(Effect::Kill(id.clone()));
            } else if is_outdated && !std::mem::replace(&mut self.delivery.is_withdrawn, true) {
                context.effects.push(Effect::Withdraw(id.clone()));
            }
            return;
        }
        let Some(oldest) = all.pending.first() else { return };
        let Some(hook) = spec.hook(trigger_of(oldest)) else { return };
        if context.now < self.delivery.retry_at {
            return self.wake_at(self.delivery.retry_at);
        }

        let text = match context.owner {
            Some(_) => format!("{} ({})", oldest.message, JobId::new(context.owner, &self.name)),
            None => oldest.message.clone(),
        };
        let report = Report {
            text: &text,
            event: if oldest.is_success { "success" } else { "failure" },
            job: &self.name,
            owner: context.owner.as_ref().map(|it| it.as_str()),
            notification: oldest.number,
            run: Some(oldest.run).filter(|&it| it != 0),
            failed_steps: &oldest.failed_steps,
            last_failure: Some(&*oldest.last_failure).filter(|it| !it.is_empty()),
        };
        let json = serde_json::to_string(&report).expect("text and numbers make JSON");
        let key = hook.trigger.key();
        let task = spec.hook_task(hook, &json).name(format!("{}.{key}", self.name));
        let task = task.env("ALLOT_JOB_EVENT", report.event).env("ALLOT_JOB_MESSAGE", &text);
        let task =
            report.run.iter().fold(task, |task, run| task.env("ALLOT_JOB_RUN", run.to_string()));
        let tag = tag_prefix(oldest) + &context.new_tag();
        let id = format!("{}.0.{}.{tag}.r{}.{key}", self.name, oldest.run, self.state.revision);
        let id: TaskId = id.parse().expect("a job's name and numbers make an id");
        context.effects.push(Effect::Submit(id.clone(), spec.role.clone(), task));
        self.delivery.task = Some(id);
    }
}
