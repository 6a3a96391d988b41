//! Sums usage over a period.

use std::collections::BTreeMap;

use allot_proto::store::TaskDetails;
use allot_proto::v1::get_usage_request::By;
use allot_proto::v1::{TaskStatus, TaskView, Usage};
use prost::Message;

use super::buckets::{ALL_TIME, Buckets, add_stored};
use super::{Charge, Names, Totals, add};
use crate::parts::Parts;
use crate::schema::Counter;
use crate::task_row::SECOND;
use crate::{Result, Snapshot, signed};

/// No task lasts for 2^32 seconds.
const CLASSES: i64 = 33;

/// Whether two sums are equal, but for rounding.
fn is_same(a: &Usage, b: &Usage) -> bool {
    let amounts = |it: &Usage| it.allocated.as_ref().map_or([0.0; 2], |it| [it.cpus, it.mem]);
    let is_near = |(a, b): (f64, f64)| (a - b).abs() <= 1e-9 * a.max(b);
    amounts(a).into_iter().zip(amounts(b)).all(is_near) && a.tasks == b.tasks
}

impl Snapshot {
    /// What ended tasks have used from `from` up to `to`.
    pub fn usage(&self, by: By, from: u64, to: u64) -> Result<Totals> {
        let mut totals = Totals::new(by, signed(from), signed(to));
        let buckets = Buckets::read(&self.db)?;
        let latest_end = Counter::LatestEnd.get(&self.db)?;
        let from = totals.from;
        // Nothing comes after the latest end, so the bucket around a later time counts whole.
        let to = if totals.to > latest_end { buckets.around(latest_end).1 } else { totals.to };
        if from >= to {
            return Ok(totals);
        }
        let first = buckets.around(from);
        let last = buckets.around(to);
        let whole_from = if from == first.0 { from } else { first.1 };
        add_stored(&self.db, by as i32, [whole_from, last.0], &mut totals.sums)?;
        if from != first.0 {
            self.add_part_of(first, [from, to.min(first.1)], &mut totals)?;
        }
        if to != last.0 && last.0 >= whole_from {
            self.add_part_of(last, [last.0, to], &mut totals)?;
        }
        Ok(totals)
    }

    /// What ended tasks have used in each role, ever.
    pub fn usage_of_all_time(&self) -> Result<Totals> {
        let mut totals = Totals::new(By::Role, 0, i64::MAX);
        add_stored(&self.db, ALL_TIME, [0, 1], &mut totals.sums)?;
        Ok(totals)
    }

    /// Adds a part of one bucket. That is exact for the tasks that the archive still has. The usage
    /// of those that it has removed is spread evenly over the bucket.
    fn add_part_of(
        &self,
        bucket: (i64, i64),
        [from, to]: [i64; 2],
        totals: &mut Totals,
    ) -> Result<()> {
        let (start, end) = bucket;
        let mut stored = BTreeMap::new();
        add_stored(&self.db, totals.by as i32, [start, end], &mut stored)?;
        if stored.is_empty() {
            return Ok(());
        }
        let mut whole = Totals::new(totals.by, start, end);
        let mut part = Totals::new(totals.by, from, to);
        self.each_charge(start, end, |names, charge| {
            whole.add(names, charge);
            part.add(names, charge);
        })?;
        let fraction = (to - from) as f64 / (end - start) as f64;
        for (name, stored) in stored {
            if let Some(exact) = part.sums.get(&name) {
                add(totals.sums.entry(name.clone()).or_default(), exact, 1.0);
            }
            let kept = whole.sums.remove(&name).unwrap_or_default();
            if !is_same(&stored, &kept) {
                let sum = totals.sums.entry(name).or_default();
                add(sum, &stored, fraction);
                add(sum, &kept, -fraction);
            }
        }
        Ok(())
    }

    /// Calls `each` for the tasks that ran from `from` up to `to`. A short task that did so must
    /// have ended soon after, so each class of duration needs only a short range of the index.
    fn each_charge(&self, from: i64, to: i64, mut each: impl FnMut(Names, &Charge)) -> Result<()> {
        let sql = "SELECT role, job, host, tenants.name, state, ended, span, details \
                   FROM tasks INDEXED BY tasks_by_time JOIN tenants ON tenants.id = tenant \
                   WHERE class = ?1 AND ended >= ?2 AND ended < ?3 + ?4 AND ended - span < ?3";
        let mut select = self.db.prepare_cached(sql)?;
        let mut parts = Parts::new(&self.db);
        for class in 0..CLASSES {
            let mut rows = select.query((class, from, to, SECOND << class))?;
            while let Some(row) = rows.next()? {
                let (role, job, host, tenant, state, ended, span, details) =
                    <(i64, i64, i64, String, i32, i64, i64, Vec<u8>)>::try_from(row)?;
                let details = TaskDetails::decode(&*details)?;
                let task = TaskView {
                    status: Some(TaskStatus { state, ..details.status.unwrap_or_default() }),
                    launched_unix_micros: (ended - span) as u64,
                    released_unix_micros: Some(ended as u64),
                    ..parts.message(details.size)?
                };
                let names = Names {
                    role: &parts.text(role)?,
                    principal: if tenant.starts_with('/') { "" } else { &tenant },
                    job: &parts.text(job)?,
                    hostname: &parts.text(host)?,
                };
                each(names, &Charge::of_ended(&task, details.is_lost_work));
            }
        }
        Ok(())
    }
}
