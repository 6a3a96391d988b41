//! Turns what has happened into the archive's entries.

use allot_core::views::{ClusterEvent, TaskView};
use allot_model::display::describe_update;
use allot_model::{Principal, Time};
use allot_proto::store::archive_entry::Entry;
use allot_proto::store::{ArchiveEntry, EndedTask};
use allot_proto::v1;

use crate::services::views;

/// The archive keeps this much of a command line.
const COMMAND_BYTES: usize = 8 << 10;

/// A change to a note of one of the master's own frameworks. A missing note is empty.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct NoteChange<'a> {
    pub framework: &'a str,
    pub owner: Option<&'a Principal>,
    pub key: &'a str,
    pub old: &'a [u8],
    pub new: &'a [u8],
    pub time: Time,
}

/// When an ended task stopped holding its resources, by the master's clock.
///
/// The master may hear of the end much later, so `now` is only a bound. If the agent's clock is
/// behind, the task has still run for as long as that clock says.
pub(super) fn released(task: &TaskView, now: Time) -> Time {
    let launched = task.record.launched_at;
    let ran = task.status.time.since(task.started_at.unwrap_or(task.status.time));
    task.status.time.max(launched + ran).min(now).max(launched)
}

pub(super) fn ended(task: TaskView, released: Time, is_lost_work: bool) -> ArchiveEntry {
    let tenant = task.record.tenant();
    let mut task = v1::TaskView {
        released_unix_micros: Some(released.as_micros()),
        ..views::task_in_detail(task)
    };
    shorten(&mut task.argv);
    ArchiveEntry { tenant, entry: Some(Entry::Task(EndedTask { task: Some(task), is_lost_work })) }
}

fn shorten(argv: &mut Vec<String>) {
    let mut left = COMMAND_BYTES;
    for (at, word) in argv.iter_mut().enumerate() {
        if word.len() >= left {
            word.truncate(word.floor_char_boundary(left));
            word.push_str("...");
            return argv.truncate(at + 1);
        }
        left -= word.len() + 1;
    }
}

/// The event that a live task has entered a state.
pub(super) fn update(TaskView { record, status, .. }: &TaskView, now: Time) -> ArchiveEntry {
    let mut event = v1::ClusterEvent {
        time_unix_micros: now.as_micros(),
        kind: "task".into(),
        what: status.state.to_string(),
        hostname: record.hostname.to_string(),
        framework_name: record.framework_name.to_string(),
        task_id: record.spec.id.to_string(),
        reason: allot_proto::write_reason(status.reason),
        ..Default::default()
    };
    if !status.message.is_empty() {
        let v1::ClusterEvent { message, task_id, framework_name, what, .. } = &mut event;
        describe_update(message, task_id, framework_name, what, &status.message);
    }
    ArchiveEntry { tenant: record.tenant(), entry: Some(Entry::Event(event)) }
}

pub(super) fn event(tenant: String, event: ClusterEvent) -> ArchiveEntry {
    ArchiveEntry { tenant, entry: Some(Entry::Event(views::event(event))) }
}
