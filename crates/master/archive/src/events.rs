//! Reads events, which are the rows of `events` and of `tasks` merged by their numbers.
//!
//! An event's id is `eEPOCH-NUMBER`. A restored master uses the numbers after its backup again, and
//! the epoch tells the two apart.

use allot_model::Invalid;
use allot_model::display::describe_update;
use allot_proto::v1::{ClusterEvent, EventBatch, EventFilter, WatchEventsRequest};
use rusqlite::{OptionalExtension, Row};

use crate::parts::{self, Parts};
use crate::reader::Conditions;
use crate::retention::first_since;
use crate::schema::Counter;
use crate::task_row::{self, COLUMNS, TaskRow, state_word};
use crate::{Result, Snapshot, signed};

/// Even with the longest texts, this many stay below the size that clients accept.
const PAGE: usize = 250;
const EVENT_COLUMNS: &str = "seq, time, kind, host, framework, claimant, rest, subject, message";

fn read_event(row: &Row, parts: &mut Parts) -> Result<(i64, ClusterEvent)> {
    let mut event = ClusterEvent {
        time_unix_micros: row.get::<_, i64>(1)? as u64,
        kind: row.get::<_, Option<String>>(2)?.unwrap_or("task".into()),
        hostname: parts.text(row.get(3)?)?,
        framework_name: parts.text(row.get(4)?)?,
        claimant: parts.text(row.get(5)?)?,
        message: row.get(8)?,
        ..parts.message(row.get(6)?)?
    };
    *(if event.kind == "job" { &mut event.job } else { &mut event.task_id }) = row.get(7)?;
    if event.message.is_empty() {
        describe_update(&mut event.message, &event.task_id, &event.framework_name, &event.what, "");
    }
    Ok((row.get(0)?, event))
}

fn read_end(row: &Row, parts: &mut Parts) -> Result<(i64, ClusterEvent)> {
    let TaskRow { seq, task, recorded } = task_row::read(row, parts)?;
    let status = task.status.unwrap_or_default();
    let what = state_word(&status);
    let mut message = String::new();
    describe_update(&mut message, &task.id, &task.framework_name, &what, &status.message);
    let event = ClusterEvent {
        time_unix_micros: recorded as u64,
        kind: "task".into(),
        what,
        hostname: task.hostname,
        framework_name: task.framework_name,
        task_id: task.id,
        reason: status.reason,
        message,
        ..ClusterEvent::default()
    };
    Ok((seq, event))
}

/// The rows of both tables that match a filter.
struct Matching {
    events: Conditions,
    /// `None` if no task's end can match.
    ends: Option<Conditions>,
}

impl Snapshot {
    fn matching(&self, filter: &EventFilter) -> Result<Matching> {
        let EventFilter { kinds, framework_name, hostname, task_id, job } = filter;
        let mut events = Conditions::default();
        events.add_part(&self.db, "host", hostname)?;
        let mut ends = events.clone();
        let has_tasks = job.is_empty() && (kinds.is_empty() || kinds.iter().any(|it| it == "task"));
        if !kinds.is_empty() {
            let words = kinds.iter().filter(|it| it.bytes().all(|it| it.is_ascii_lowercase()));
            let list = Vec::from_iter(words.map(|it| format!("'{it}'"))).join(",");
            events.add(format!(
                "kind IN ({list}){}",
                if has_tasks { " OR kind IS NULL" } else { "" }
            ));
        }
        if !framework_name.is_empty() {
            let list = parts::list_of(&self.db, framework_name)?;
            events.add(format!("framework IN ({list}) OR claimant IN ({list})"));
            ends.add(format!("framework IN ({list})"));
        }
        if !task_id.is_empty() {
            events.add_text("subject = ? AND kind IS NOT 'job'", task_id);
            ends.add_text("id = ?", task_id);
        }
        if !job.is_empty() {
            events.add_text("subject = ? AND kind = 'job'", job);
        }
        Ok(Matching { events, ends: has_tasks.then_some(ends) })
    }

    fn number(&self, sql: &str, value: i64) -> Result<Option<i64>> {
        Ok(self.db.prepare_cached(sql)?.query_row([value], |row| row.get(0)).optional()?)
    }

    fn id_of(&self, seq: i64) -> Result<String> {
        let epoch =
            self.number("SELECT epoch FROM epochs WHERE seq <= ? ORDER BY seq DESC", seq)?;
        Ok(format!("e{}-{seq}", epoch.unwrap_or(0)))
    }

    /// The first entry after the event with this id, and whether events may be missing before it.
    fn after(&self, id: &str) -> Result<(i64, bool)> {
        let parse = || {
            let (epoch, seq) = id.strip_prefix('e')?.split_once('-')?;
            Some([epoch.parse().ok()?, seq.parse().ok()?].map(signed))
        };
        let [epoch, seq] = parse()
            .ok_or_else(|| Invalid::value("event id", id, "use the id that an event carried"))?;
        let position = signed(self.position());
        if seq < position && self.id_of(seq)? == id {
            return Ok((seq + 1, seq + 1 < Counter::Thinned.get(&self.db)?));
        }
        // Its leader had no archive, or a restore has gone back to before it.
        let next = self.number("SELECT seq FROM epochs WHERE epoch > ? ORDER BY seq", epoch)?;
        Ok((next.unwrap_or(position), true))
    }

    /// The first of the latest `count` entries that match.
    fn first_of_latest(&self, matching: &Matching, from: i64, count: u32) -> Result<i64> {
        let mut numbers = vec![signed(self.position())];
        for (table, all) in [("events", Some(&matching.events)), ("tasks", matching.ends.as_ref())]
        {
            let head = format!("seq FROM {table}");
            let tail = format!("AND seq >= {from} ORDER BY seq DESC LIMIT {count}");
            let Some(all) = all else { continue };
            all.select(&self.db, [&head, &tail], |row, _| {
                numbers.push(row.get(0)?);
                Ok(true)
            })?;
        }
        numbers.sort_unstable_by_key(|&seq| std::cmp::Reverse(seq));
        Ok(numbers[(count as usize).min(numbers.len() - 1)])
    }

    /// The next page of events.
    pub fn events(&self, request: &WatchEventsRequest) -> Result<EventBatch> {
        let matching = self.matching(&request.filter.clone().unwrap_or_default())?;
        let (mut from, missed) =
            if request.after.is_empty() { (0, false) } else { self.after(&request.after)? };
        let since = request.since_unix_micros.filter(|_| request.after.is_empty()).map(signed);
        if let Some(since) = since {
            // A mark is for a whole minute, so look for the event itself.
            let near = first_since(&self.db, since)?;
            let mut early = self.page(&self.matching(&EventFilter::default())?, near, "ASC")?;
            from = loop {
                match (early.iter().find(|it| signed(it.1.time_unix_micros) >= since), early.last())
                {
                    (Some(first), _) => break first.0,
                    (None, None) => break signed(self.position()),
                    (None, Some(last)) => {
                        early =
                            self.page(&self.matching(&EventFilter::default())?, last.0 + 1, "ASC")?
                    }
                }
            };
        }
        if let Some(count) = request.latest.filter(|_| request.after.is_empty()) {
            from = self.first_of_latest(&matching, from, count.min(1_000_000))?;
        }
        let page = self.page(&matching, from, "ASC")?;
        let caught_up = page.len() < PAGE;
        let last =
            page.last().filter(|_| !caught_up).map_or(signed(self.position()) - 1, |it| it.0);
        Ok(EventBatch {
            missed,
            events: self.with_ids(page)?,
            cursor: self.id_of(last)?,
            caught_up,
        })
    }

    /// The latest events that match, the latest first. With `before`, only those before that id.
    pub fn latest_events(&self, filter: &EventFilter, before: &str) -> Result<Vec<ClusterEvent>> {
        let end = if before.is_empty() { i64::MAX } else { self.after(before)?.0 - 2 };
        self.with_ids(self.page(&self.matching(filter)?, end, "DESC")?)
    }

    fn with_ids(&self, page: Vec<(i64, ClusterEvent)>) -> Result<Vec<ClusterEvent>> {
        let with_id = |(seq, event)| Ok(ClusterEvent { id: self.id_of(seq)?, ..event });
        page.into_iter().map(with_id).collect()
    }

    /// A page that begins at entry `from`, in either `order`.
    fn page(
        &self,
        matching: &Matching,
        from: i64,
        order: &str,
    ) -> Result<Vec<(i64, ClusterEvent)>> {
        let beyond = if order == "ASC" { ">=" } else { "<=" };
        let tail = format!("AND seq {beyond} {from} ORDER BY seq {order} LIMIT {PAGE}");
        let mut page = Vec::new();
        let head = format!("{EVENT_COLUMNS} FROM events");
        matching.events.select(&self.db, [&head, &tail], |row, parts| {
            page.push(read_event(row, parts)?);
            Ok(true)
        })?;
        if let Some(ends) = &matching.ends {
            ends.select(&self.db, [&format!("{COLUMNS} FROM tasks"), &tail], |row, parts| {
                page.push(read_end(row, parts)?);
                Ok(true)
            })?;
        }
        page.sort_by_key(|(seq, _)| (seq - from).abs());
        page.truncate(PAGE);
        Ok(page)
    }
}
