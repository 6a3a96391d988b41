//! Hands a run over from one client to the next.

use std::collections::{BTreeMap, HashSet};

use allot_model::{Outcome, TaskStatus};
use allot_sdk::Framework;

use super::{Attempt, TaskEnd, Tasks, exit, progress};

impl Tasks {
    /// Call this before submitting any task, so that none starts before the run's spec is stored.
    pub fn make_resumable(&mut self, framework: &Framework) {
        self.is_resumable = true;
        let spec = self.spec.encode();
        self.save_notes(framework, |_, framework| framework.set_note(progress::spec_key(), spec));
    }

    /// Takes over an earlier client's tasks. `history` has the master's latest status of each.
    pub fn resume(&mut self, framework: &Framework, history: Vec<TaskStatus>) {
        self.is_resumable = true;
        self.has_plain_ids = false;
        // A task's end may be recorded in the notes but not yet acknowledged. That task is then
        // listed here again, perhaps beside its next attempt, and must not count twice.
        let mut latest = BTreeMap::new();
        let tasks = framework.tasks().into_iter();
        let tasks = tasks.filter_map(|id| Some((Attempt::of(id.as_str(), &self.id_prefix)?, id)));
        for (attempt, id) in tasks.collect::<BTreeMap<_, _>>() {
            let due = self.progress.due(attempt.index);
            if !self.progress.batch.ended.contains(attempt.index) && attempt >= due {
                latest.insert(attempt.index, (id, attempt));
            }
        }
        self.taken = self.progress.batch.ended.clone();
        for (_, attempt) in latest.values() {
            self.taken.insert(attempt.index);
            self.progress.batch.set_attempts(attempt.index, attempt.counts);
        }
        self.live = latest.into_values().collect();
        self.console.note(&format!(
            "attached to {}: {} of {} tasks are done, and {} are taken over",
            framework.name(),
            self.progress.batch.finished(),
            self.spec.size(),
            self.live.len()
        ));
        self.show_unshown(history);
    }

    /// Shows the remaining output of the tasks whose ends the earlier client had already recorded.
    fn show_unshown(&mut self, history: Vec<TaskStatus>) {
        let complete = self.progress.shown.complete();
        let live: HashSet<_> = self.live.values().copied().collect();
        let mut ended = BTreeMap::new();
        for status in history {
            if let Some(attempt) = Attempt::of(status.task.as_str(), &self.id_prefix)
                && let Some(outcome) =
                    status.state.outcome().filter(|&outcome| outcome != Outcome::Dropped)
                && !live.contains(&attempt)
            {
                ended.insert(attempt, (outcome, status));
            }
        }
        let mut found = 0;
        let mut ended = ended.into_iter().peekable();
        while let Some((attempt, (outcome, status))) = ended.next() {
            self.last_run = Some(status.task.clone());
            if complete.contains(attempt.index) {
                continue;
            }
            let is_last = self.progress.batch.ended.contains(attempt.index)
                && ended.peek().is_none_or(|(next, _)| next.index != attempt.index);
            found += u64::from(is_last);
            let bytes = status.output_bytes;
            let has_run = bytes.is_some() || outcome == Outcome::Finished;
            let is_readable = has_run && outcome != Outcome::Lost;
            let has_failed = is_last && outcome != Outcome::Finished;
            let is_notable = has_failed || status.leftover_processes > 0;
            let message = is_notable.then(|| exit::describe(outcome, &status));
            let end_sender = self.relays.start(status.task, attempt);
            end_sender.send_replace(Some(TaskEnd { bytes, is_readable, message, is_last }));
            self.unread_ends.push_back(Some(end_sender));
        }
        let missing = self.progress.batch.finished().saturating_sub(complete.count() + found);
        if missing > 0 {
            self.progress.shown.mark_incomplete();
            self.console.warn(&format!("the output of {missing} ended tasks is no longer kept"));
        }
    }
}
