//! The stored totals. A bucket is an hour or, once it is old, a day in UTC.

use std::collections::BTreeMap;

use allot_proto::v1::Usage;
use allot_proto::v1::get_usage_request::By;
use foldhash::HashMap;
use prost::Message;
use rusqlite::{Connection, OptionalExtension};

use super::{Charge, Names, add};
use crate::Result;
use crate::schema::Counter;
use crate::task_row::SECOND;

const HOUR: i64 = 3600 * SECOND;
const DAY: i64 = 24 * HOUR;
const HOURS_KEPT_FOR: i64 = 90 * DAY;
const DAYS_KEPT_FOR: i64 = 3653 * DAY;
/// A merged day keeps this many jobs, those with the most cpus. Every `allot run` is a job.
const JOBS_PER_DAY: usize = 1000;
const OTHER_JOBS: &str = "(other) ";
const DIMENSIONS: [By; 4] = [By::Role, By::Principal, By::Job, By::Agent];
/// In place of a dimension: each role's usage of all time, in one bucket.
pub(super) const ALL_TIME: i32 = -1;

/// Where buckets begin and end.
#[derive(Clone, Copy)]
pub(super) struct Buckets {
    merged_until: i64,
}

impl Buckets {
    pub fn read(db: &Connection) -> Result<Self> {
        Ok(Self { merged_until: Counter::MergedUntil.get(db)? })
    }

    /// The start and the end of the bucket that holds `time`.
    pub fn around(self, time: i64) -> (i64, i64) {
        let width = if time < self.merged_until { DAY } else { HOUR };
        let start = time - time % width;
        (start, start + width)
    }
}

/// What the tasks of one transaction add to the totals.
pub(crate) struct Additions {
    buckets: Buckets,
    /// By dimension and name, and then by the bucket's start.
    sums: HashMap<(i32, String), BTreeMap<i64, Usage>>,
    latest_end: i64,
}

impl Additions {
    pub fn begin(db: &Connection) -> Result<Self> {
        Ok(Self { buckets: Buckets::read(db)?, sums: HashMap::default(), latest_end: 0 })
    }

    pub fn add(&mut self, names: Names, charge: &Charge) {
        self.latest_end = self.latest_end.max(charge.end);
        for by in DIMENSIONS {
            let sums = self.sums.entry((by as i32, names.key(by))).or_default();
            let mut time = charge.start.max(charge.end - DAYS_KEPT_FOR);
            while time <= charge.end {
                let (start, end) = self.buckets.around(time);
                charge.add_to(sums.entry(start).or_default(), start, end);
                time = end;
            }
        }
        let all_time = self.sums.entry((ALL_TIME, names.role.into())).or_default();
        add(all_time.entry(0).or_default(), &charge.usage, 1.0);
    }

    pub fn store(self, db: &Connection) -> Result<()> {
        let sql = "SELECT body FROM usage WHERE by = ? AND start = ? AND name = ?";
        let mut select = db.prepare_cached(sql)?;
        for ((by, name), sums) in self.sums {
            for (start, mut sum) in sums {
                let old = select.query_row((by, start, &name), |row| row.get::<_, Vec<u8>>(0));
                if let Some(old) = old.optional()? {
                    add(&mut sum, &Usage::decode(&*old)?, 1.0);
                }
                put(db, by, start, &name, &sum)?;
            }
        }
        Counter::LatestEnd.raise(db, self.latest_end)
    }
}

fn put(db: &Connection, by: i32, start: i64, name: &str, usage: &Usage) -> Result<()> {
    let mut insert = db.prepare_cached("INSERT OR REPLACE INTO usage VALUES (?, ?, ?, ?)")?;
    insert.execute((by, start, name, usage.encode_to_vec()))?;
    Ok(())
}

/// Adds each bucket that starts from `from` up to `to` to its name's sum.
pub(super) fn add_stored(
    db: &Connection,
    by: i32,
    [from, to]: [i64; 2],
    sums: &mut BTreeMap<String, Usage>,
) -> Result<()> {
    let sql = "SELECT name, body FROM usage WHERE by = ? AND start >= ? AND start < ?";
    let mut select = db.prepare_cached(sql)?;
    let mut rows = select.query((by, from, to))?;
    while let Some(row) = rows.next()? {
        let (name, body) = <(String, Vec<u8>)>::try_from(row)?;
        add(sums.entry(name).or_default(), &Usage::decode(&*body)?, 1.0);
    }
    Ok(())
}

/// Merges the hours of one old day, and drops the days that are too old. Returns whether there was
/// such a day.
pub(crate) fn merge_old(db: &Connection, now: i64) -> Result<bool> {
    let merged_until = Counter::MergedUntil.get(db)?;
    let sql = "SELECT min(start) FROM usage WHERE by = ? AND start >= ?";
    let first: Option<i64> =
        db.query_row(sql, (By::Role as i32, merged_until), |row| row.get(0))?;
    let Some(day) = first.map(|it| it - it % DAY).filter(|day| day + DAY < now - HOURS_KEPT_FOR)
    else {
        return Ok(false);
    };
    for by in DIMENSIONS {
        let mut sums = BTreeMap::new();
        add_stored(db, by as i32, [day, day + DAY], &mut sums)?;
        let mut sums = Vec::from_iter(sums);
        if by == By::Job && sums.len() > JOBS_PER_DAY {
            let cpus = |usage: &Usage| usage.allocated.as_ref().map_or(0.0, |it| it.cpus);
            sums.sort_by(|a, b| cpus(&b.1).total_cmp(&cpus(&a.1)));
            let mut other = Usage::default();
            sums.drain(JOBS_PER_DAY..).for_each(|(_, usage)| add(&mut other, &usage, 1.0));
            sums.push((OTHER_JOBS.into(), other));
        }
        let sql = "DELETE FROM usage WHERE by = ? AND start >= ? AND start < ?";
        db.execute(sql, (by as i32, day, day + DAY))?;
        // Counted from this day and not from now, so that a wrong clock cannot erase the totals.
        db.execute(sql, (by as i32, 0, day - DAYS_KEPT_FOR))?;
        sums.iter().try_for_each(|(name, usage)| put(db, by as i32, day, name, usage))?;
    }
    Counter::MergedUntil.raise(db, day + DAY)?;
    Ok(true)
}
