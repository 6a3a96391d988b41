//! A task as a row of `tasks`, and back.

use std::mem::take;

use allot_proto::store::{EndedTask, TaskDetails};
use allot_proto::v1::{TaskState, TaskStatus, TaskView};
use prost::Message;
use rusqlite::{Connection, Row, params};

use crate::parts::{EVERYONE, PartIds, Parts};
use crate::{Result, signed};

pub const SECOND: i64 = 1_000_000;

/// What [`read`] needs, in its order.
pub const COLUMNS: &str = "seq, job, role, host, framework, state, reason, exit_code, ended, span, \
                           id, name, details";

/// Adds the row, and returns its size for the tenant.
pub fn insert(
    db: &Connection,
    [seq, tenant, recorded]: [i64; 3],
    ended_task: EndedTask,
    parts: &mut PartIds,
) -> Result<usize> {
    let mut task = ended_task.task.unwrap_or_default();
    let mut status = task.status.take().unwrap_or_default();
    let launched = signed(take(&mut task.launched_unix_micros));
    let ended = task.released_unix_micros.take().map_or(launched, signed).max(launched);
    let span = ended - launched;
    let class = i64::BITS - (span / SECOND).leading_zeros();
    let id = take(&mut task.id);
    let name = take(&mut task.name);
    let own_name = Some(&name).filter(|name| !id.starts_with(*name));
    let host = parts.get(db, EVERYONE, seq, take(&mut task.hostname).as_bytes())?;
    let agent = parts.get(db, EVERYONE, seq, take(&mut task.agent_id).as_bytes())?;
    let mut part = |body: &[u8]| parts.get(db, tenant, seq, body);
    // A failure's message tends to be its own.
    let is_finished = status.state() == TaskState::Finished;
    task.status = Some(TaskStatus {
        message: if is_finished { take(&mut status.message) } else { String::new() },
        mem_limit_bytes: status.mem_limit_bytes.take(),
        ..TaskStatus::default()
    });
    let job = part(take(&mut task.job).as_bytes())?;
    let role = part(take(&mut task.role).as_bytes())?;
    let framework = part(take(&mut task.framework_name).as_bytes())?;
    let state = take(&mut status.state);
    let reason = take(&mut status.reason);
    let exit_code = status.exit_code.take();
    status.task_id.clear();
    let resources = task.resources.take();
    let size = TaskView { resources, overhead: task.overhead.take(), ..TaskView::default() };
    let details = TaskDetails {
        size: part(&size.encode_to_vec())?,
        agent,
        status_after_end: signed(take(&mut status.time_unix_micros)) - ended,
        status: Some(status),
        recorded_after_end: recorded - ended,
        started_after_launch: task.started_unix_micros.take().map(|it| signed(it) - launched),
        waited: task.waited_micros.take(),
        name_bytes: name.len() as u32,
        is_lost_work: ended_task.is_lost_work,
        // All that is left, such as the command, is the same for the tasks of an array.
        description: part(&task.encode_to_vec())?,
    }
    .encode_to_vec();
    let sql = "INSERT INTO tasks VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
    db.prepare_cached(sql)?.execute(params![
        seq, tenant, job, role, host, framework, state, reason, exit_code, ended, span, class, id,
        own_name, details
    ])?;
    Ok(100 + 2 * id.len() + 2 * own_name.map_or(0, String::len) + details.len())
}

pub struct TaskRow {
    pub seq: i64,
    pub task: TaskView,
    /// When the master learnt of its end.
    pub recorded: i64,
}

/// Reads a row that was selected with [`COLUMNS`].
pub fn read(row: &Row, parts: &mut Parts) -> Result<TaskRow> {
    let details = TaskDetails::decode(&*row.get::<_, Vec<u8>>(12)?)?;
    let id: String = row.get(10)?;
    let name: Option<String> = row.get(11)?;
    let ended: i64 = row.get(8)?;
    let launched = ended - row.get::<_, i64>(9)?;
    let size: TaskView = parts.message(details.size)?;
    let mut description: TaskView = parts.message(details.description)?;
    let shared = description.status.take().unwrap_or_default();
    let mut own = details.status.unwrap_or_default();
    let status = TaskStatus {
        task_id: id.clone(),
        message: shared.message + &take(&mut own.message),
        mem_limit_bytes: shared.mem_limit_bytes,
        state: row.get(5)?,
        reason: row.get(6)?,
        exit_code: row.get(7)?,
        time_unix_micros: (ended + details.status_after_end) as u64,
        ..own
    };
    let task = TaskView {
        name: name.unwrap_or_else(|| id.get(..details.name_bytes as usize).unwrap_or("").into()),
        id,
        job: parts.text(row.get(1)?)?,
        role: parts.text(row.get(2)?)?,
        hostname: parts.text(row.get(3)?)?,
        framework_name: parts.text(row.get(4)?)?,
        agent_id: parts.text(details.agent)?,
        resources: size.resources,
        overhead: size.overhead,
        status: Some(status),
        launched_unix_micros: launched as u64,
        started_unix_micros: details.started_after_launch.map(|it| (launched + it) as u64),
        released_unix_micros: Some(ended as u64),
        waited_micros: details.waited,
        ..description
    };
    Ok(TaskRow { seq: row.get(0)?, task, recorded: ended + details.recorded_after_end })
}

/// `running` for `TASK_STATE_RUNNING`.
pub fn state_word(status: &TaskStatus) -> String {
    status.state().as_str_name().trim_start_matches("TASK_STATE_").to_ascii_lowercase()
}
