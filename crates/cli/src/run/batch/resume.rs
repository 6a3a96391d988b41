//! Handing a batch from one client to the next.

use std::collections::{BTreeMap, HashSet};

use allot_model::{Outcome, TaskStatus};
use allot_sdk::Framework;

use super::{Attempt, Batch, Ending, progress, verdict};

impl Batch {
    /// To be called before any task is submitted, so that none starts without the note.
    pub fn make_resumable(&mut self, framework: &Framework) {
        self.is_resumable = true;
        let spec = self.spec.encode();
        self.keep(framework, |_, framework| framework.set_note(progress::spec_key(), spec));
    }

    /// Takes on what an earlier client left. `history` is the master's latest word on each task.
    pub fn resume(&mut self, framework: &Framework, history: Vec<TaskStatus>) {
        (self.is_resumable, self.has_plain_ids) = (true, false);
        // An end may be in the notes and not yet acknowledged. It is then here again, perhaps
        // beside the try that followed it, and must not count twice.
        let mut latest = BTreeMap::new();
        let tasks = framework.tasks().into_iter();
        let tasks = tasks.filter_map(|id| Some((Attempt::of(id.as_str(), &self.stem)?, id)));
        for (attempt, id) in tasks.collect::<BTreeMap<_, _>>() {
            let due = self.progress.due(attempt.index);
            if !self.progress.done.contains(attempt.index) && attempt >= due {
                latest.insert(attempt.index, (id, attempt));
            }
        }
        self.taken_over = latest.keys().copied().collect();
        self.live = latest.into_values().collect();
        self.console.note(&format!(
            "attached to {}: {} of {} tasks are done, and {} are taken over",
            framework.name(),
            self.progress.done.count(),
            self.spec.count,
            self.live.len()
        ));
        self.show_unshown(history);
    }

    /// Shows the output of the tasks whose ends the earlier client had dealt with.
    fn show_unshown(&mut self, history: Vec<TaskStatus>) {
        let (whole, live): (_, HashSet<_>) =
            (self.progress.shown.whole(), self.live.values().copied().collect());
        let mut ended = BTreeMap::new();
        for status in history {
            if let Some(attempt) = Attempt::of(status.task.as_str(), &self.stem)
                && let Some(how) = status.state.outcome().filter(|&how| how != Outcome::Dropped)
                && !live.contains(&attempt)
            {
                ended.insert(attempt, (how, status));
            }
        }
        let mut found = 0;
        let mut ended = ended.into_iter().peekable();
        while let Some((attempt, (how, status))) = ended.next() {
            self.last_run = Some(status.task.clone());
            if whole.contains(attempt.index) {
                continue;
            }
            let is_last = self.progress.done.contains(attempt.index)
                && ended.peek().is_none_or(|(next, _)| next.index != attempt.index);
            found += u64::from(is_last);
            let bytes = status.output_bytes;
            let has_run = bytes.is_some() || how == Outcome::Finished;
            let is_readable = has_run && how != Outcome::Lost;
            let has_failed = is_last && how != Outcome::Finished;
            let is_notable = has_failed || status.leftover_processes > 0;
            let remark = is_notable.then(|| verdict::describe(how, &status));
            let watcher = self.relays.start(status.task, attempt);
            watcher.send_replace(Some(Ending { bytes, is_readable, remark, is_last }));
            self.behind.push_back(Some(watcher));
        }
        let missing = self.progress.done.count().saturating_sub(whole.count() + found);
        if missing > 0 {
            self.progress.shown.lose();
            self.console.warn(&format!("the output of {missing} ended tasks is no longer kept"));
        }
    }
}
