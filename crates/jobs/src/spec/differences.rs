//! How two descriptions of a job differ, by the keys of a job file.

use std::collections::BTreeSet;
use std::time::Duration;

use allot_sdk::api::job_plan::Difference;

use super::{Kind, Spec};

impl Spec {
    /// Everything but the count that differs from `old`, which is of the same kind.
    pub fn differences(&self, old: &Self) -> Vec<Difference> {
        let shown = old.settings().into_iter().zip(self.settings()).filter(|(old, new)| old != new);
        let mut all: Vec<_> = shown
            .map(|((key, before), (_, after))| Difference { key: key.into(), before, after })
            .collect();
        let (was, is) = (&old.task, &self.task);
        let variables =
            was.command.env.keys().chain(is.command.env.keys()).collect::<BTreeSet<_>>();
        let variables =
            variables.into_iter().filter(|it| was.command.env.get(*it) != is.command.env.get(*it));
        let others = [
            ("files", was.files != is.files),
            ("health", was.health != is.health),
            ("command", was.command.program != is.command.program),
        ];
        let others =
            others.into_iter().filter(|(_, differs)| *differs).map(|(key, _)| key.to_string());
        all.extend(
            variables
                .map(|name| format!("env.{name}"))
                .chain(others)
                .map(|key| Difference { key, ..Difference::default() }),
        );
        all
    }

    fn settings(&self) -> Vec<(&'static str, String)> {
        let (task, time) = (&self.task, |span: Duration| format!("{span:?}"));
        let optional = |text: Option<String>| text.unwrap_or("none".into());
        let constraints: Vec<_> = self.constraints.iter().map(ToString::to_string).collect();
        let mut all = vec![
            ("role", self.role.to_string()),
            ("priority", self.message.priority.to_string()),
            ("command", format!("{:?}", task.command.argv)),
            ("resources", task.resources.to_string()),
            ("cwd", optional(task.command.cwd.clone())),
            ("user", optional(task.command.user.clone())),
            ("grace", time(task.grace)),
            ("time_limit", optional(task.time_limit.map(time))),
            ("checkpoints", task.checkpoints.to_string()),
            ("cpu_cap", task.cpu_cap.to_string()),
            ("require", task.requires.to_string()),
            ("labels", format!("{:?}", task.labels)),
            ("constraints", format!("{constraints:?}")),
            ("after", format!("{:?}", self.message.after)),
            ("backoff", time(self.backoff.0)),
            ("max_backoff", time(self.backoff.1)),
        ];
        if let Some(it) = self.service() {
            all.extend([
                ("max_down", it.max_down.to_string()),
                ("min_healthy", time(it.min_healthy)),
                ("update.batch", it.batch.to_string()),
                ("update.deadline", time(it.deadline)),
                ("update.max_failures", it.max_failures.to_string()),
            ]);
        }
        if let Some(it) = self.batch() {
            let parallelism =
                optional((it.parallelism != u64::MAX).then(|| it.parallelism.to_string()));
            all.extend([
                ("parallelism", parallelism),
                ("retries", it.retries.to_string()),
                ("max_failed", it.max_failed.to_string()),
            ]);
        }
        if let Kind::Cron(it) = &self.kind {
            let missed = if it.skip_missed { "skip" } else { "run" };
            all.extend([
                ("schedule", self.schedule_text()),
                ("overlap", format!("{:?}", it.overlap).to_lowercase()),
                ("missed", missed.into()),
            ]);
        }
        all
    }
}
