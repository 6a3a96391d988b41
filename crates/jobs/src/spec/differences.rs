//! How two versions of a job differ, by the keys of a job file.
//!
//! An edit with no differences is not stored, so every field must be among the settings. The
//! messages are destructured without `..` to make sure of that.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allot_sdk::api::job_plan::Difference;
use allot_sdk::batch::Policy;
use allot_sdk::{Constraint, Setting, api};

use super::{Cron, Hook, Kind, Service, Spec, Step, describe_volume};

impl Spec {
    /// Everything but the count that differs from `old`, which is of the same kind. The values of
    /// private settings are left out.
    pub fn differences(&self, old: &Self) -> Vec<Difference> {
        let mut before = BTreeMap::from_iter(old.settings());
        // A step or a notification that comes or goes is one difference, and not one for each key.
        let lone: Vec<_> = BTreeSet::from_iter(self.sections())
            .symmetric_difference(&BTreeSet::from_iter(old.sections()))
            .cloned()
            .collect();
        let mut differences = Vec::new();
        let mut private = BTreeSet::new();
        for (key, after) in self.settings() {
            match (before.remove(&key), after) {
                (Some(before), after) if before == after => {}
                (Some(Setting::Public(before)), Setting::Public(after)) => {
                    differences.push(Difference { key, before, after });
                }
                _ => _ = private.insert(key),
            }
        }
        private.extend(before.into_keys());
        differences.extend(private.into_iter().map(|key| Difference { key, ..Default::default() }));
        differences.retain(|it| !lone.iter().any(|prefix| it.key.starts_with(prefix)));
        differences
    }

    fn sections(&self) -> impl Iterator<Item = String> {
        let steps = self.message.steps.iter().map(|it| format!("steps.{}.", it.name));
        steps.chain(self.hooks.iter().map(|it| format!("{}.", it.trigger.key())))
    }

    /// The job in serialised form, with its defaults filled in.
    fn settings(&self) -> Vec<(String, Setting<'_>)> {
        let Self { message, role, steps, indices, hooks, kind, backoff } = self;
        // The fields that are skipped here have a checked form above, or are compared elsewhere.
        let api::JobSpec {
            after,
            instance_volumes,
            name: _,
            count: _,
            role: _,
            priority: _,
            task: _,
            constraints: _,
            kind: _,
            backoff_millis: _,
            max_backoff_millis: _,
            steps: _,
            indices: _,
            on_failure: _,
            on_success: _,
        } = message;
        let instance_volumes: Vec<_> = instance_volumes.iter().map(describe_volume).collect();
        let names: Vec<_> = message.steps.iter().map(|it| &it.name).collect();
        let mut rest = vec![
            ("steps", format!("{names:?}")),
            ("indices", indices.as_ref().map_or("all".into(), ToString::to_string)),
            ("after", format!("{after:?}")),
            ("instance_volumes", format!("{instance_volumes:?}")),
            ("backoff", time(backoff.0)),
            ("max_backoff", time(backoff.1)),
        ];
        for trigger in super::Trigger::ALL {
            let kind = |it: &Hook| if it.webhook.is_some() { "a webhook" } else { "a command" };
            rest.push((trigger.key(), self.hook(trigger).map_or("none", kind).into()));
        }
        match kind {
            Kind::Service(service) => rest.extend(service.settings()),
            Kind::Batch => {}
            Kind::Cron(cron) => {
                let Cron { schedule: _, overlap, skip_missed } = &**cron;
                rest.extend([
                    ("schedule", self.schedule_text()),
                    ("overlap", format!("{overlap:?}").to_lowercase()),
                    ("missed", if *skip_missed { "skip" } else { "run" }.into()),
                ]);
            }
        }
        let mut all = vec![public(("role", role.to_string()))];
        all.extend(steps.iter().flat_map(|step| step.settings(steps)));
        all.extend(rest.into_iter().map(public));
        all.extend(hooks.iter().flat_map(Hook::settings));
        all
    }
}

fn public<'a>((key, text): (&str, String)) -> (String, Setting<'a>) {
    (key.into(), Setting::Public(text))
}

fn constraints<'a>(all: &[Constraint]) -> (String, Setting<'a>) {
    public(("constraints", format!("{:?}", Vec::from_iter(all.iter().map(ToString::to_string)))))
}

fn below<'a>(section: &str, mut all: Vec<(String, Setting<'a>)>) -> Vec<(String, Setting<'a>)> {
    all.iter_mut().for_each(|(key, _)| *key = format!("{section}.{key}"));
    all
}

impl Step {
    fn settings(&self, steps: &[Self]) -> Vec<(String, Setting<'_>)> {
        let Self { name, after, count, priority, task, constraints: conditions, policy } = self;
        let mut all = vec![public(("priority", priority.to_string()))];
        all.extend(task.settings());
        all.push(constraints(conditions));
        all.extend(run_settings(*policy).map(public));
        let Some(count) = count else { return all };
        let after: Vec<_> = after.iter().map(|&at| &steps[at].name).collect();
        all.extend([("count", count.to_string()), ("after", format!("{after:?}"))].map(public));
        below(&format!("steps.{name}"), all)
    }
}

impl Hook {
    fn settings(&self) -> Vec<(String, Setting<'_>)> {
        let Self { trigger, webhook, retries, task, constraints: conditions } = self;
        let mut all = task.settings();
        all.push(("webhook".into(), Setting::Private(webhook)));
        all.extend([public(("retries", retries.to_string())), constraints(conditions)]);
        below(trigger.key(), all)
    }
}

fn time(span: Duration) -> String {
    if span.is_zero() { "0s".into() } else { format!("{span:?}") }
}

impl Service {
    fn settings(self) -> [(&'static str, String); 7] {
        let Self {
            max_down,
            stop_first,
            batch,
            min_healthy,
            deadline,
            max_failures,
            shutdown_delay,
        } = self;
        [
            ("max_down", max_down.to_string()),
            ("stop_first", stop_first.to_string()),
            ("min_healthy", time(min_healthy)),
            ("shutdown_delay", time(shutdown_delay)),
            ("update.batch", batch.to_string()),
            ("update.deadline", time(deadline)),
            ("update.max_failures", max_failures.to_string()),
        ]
    }
}

fn run_settings(policy: Policy) -> [(&'static str, String); 3] {
    let Policy { retry, parallelism, max_queued: _, max_failed } = policy;
    let is_capped = parallelism != u64::MAX;
    [
        ("parallelism", if is_capped { parallelism.to_string() } else { "none".into() }),
        ("retries", retry.retries.to_string()),
        ("max_failed", max_failed.to_string()),
    ]
}

#[cfg(test)]
mod tests {
    use allot_sdk::{Command, TaskTemplate};

    use super::*;

    fn job(change: impl FnOnce(&mut TaskTemplate)) -> Spec {
        let mut task = TaskTemplate::new(TaskTemplate::default_resources(), Command::new(["true"]));
        task.command.env.extend(["KEPT", "CHANGED", "GONE"].map(|name| (name.into(), "1".into())));
        change(&mut task);
        let kind = Some(api::job_spec::Kind::Batch(Default::default()));
        let task = Some(task.into());
        let message = api::JobSpec {
            name: "j".into(),
            role: "r".into(),
            count: 1,
            task,
            kind,
            ..Default::default()
        };
        Spec::read(message).unwrap()
    }

    #[test]
    fn each_change_is_named_and_no_variable_is_shown() {
        let edited = job(|task| {
            task.grace = Duration::from_secs(1);
            task.backpressure = true;
            task.command.env.remove("GONE");
            task.command.env.extend(["CHANGED", "NEW"].map(|name| (name.into(), "secret".into())));
        });
        let differences = edited.differences(&job(|_| ()));
        let shown: Vec<_> =
            differences.iter().map(|it| format!("{} {}>{}", it.key, it.before, it.after)).collect();
        let expected =
            ["grace 30s>1s", "backpressure false>true", "env.CHANGED >", "env.GONE >", "env.NEW >"];
        assert_eq!(shown, expected);
    }
}
