//! What the supervisor does about `allot exec`, whose processes the agent starts.
//!
//! It kills them when the task's command exits or the agent goes away, and keeps their OOM kills
//! from failing the task.

use crate::formats::Execs;
use crate::runtime::cgroups::Group;
use crate::runtime::start::ExecMark;

impl Execs {
    pub(super) fn add(&mut self, mark: u64, group: Option<&Group>) {
        self.count_oom_kills(group, false);
        self.marks.push(mark);
    }

    /// `has_survived` says that its command did not die of an OOM kill.
    pub(super) fn remove(&mut self, mark: u64, has_survived: bool, group: Option<&Group>) {
        if self.marks.contains(&mark) {
            self.count_oom_kills(group, has_survived);
            self.marks.retain(|&it| it != mark);
        }
    }

    pub(super) fn kill(&mut self, group: Option<&Group>) {
        if !self.marks.is_empty() {
            self.count_oom_kills(group, false);
            ExecMark::kill(group, |mark| self.marks.contains(&mark.0));
        }
    }

    /// Decides how many of the OOM kills since the last call hit an exec's process.
    ///
    /// The kernel does not say, but it kills those processes first. So if one of them has survived,
    /// the task has lost none of its own. Otherwise only one kill for each exec is certain.
    fn count_oom_kills(&mut self, group: Option<&Group>, has_survivor: bool) {
        let Some(group) = group else { return };
        let total = group.usage().oom_kills;
        let new = total.saturating_sub(std::mem::replace(&mut self.counted_oom_kills, total));
        let is_marked = |pid| ExecMark::of(pid).is_some_and(|it| self.marks.contains(&it.0));
        if has_survivor || new > 0 && group.processes().into_iter().any(is_marked) {
            self.oom_kills += new;
        } else {
            self.oom_kills += new.min(self.marks.len() as u64);
        }
    }
}
