//! Usage: what tasks held and used, summed by role, principal, job and agent.
//!
//! When a task ends, it is split over the hours in which it ran, and added to their totals
//! (`buckets`). A query adds up whole hours, and reads tasks only for the hours at the two ends of
//! a period (`query`). So its cost does not depend on the number of tasks in between.

mod buckets;
mod query;

use std::collections::BTreeMap;

use allot_proto::v1::get_usage_request::By;
use allot_proto::v1::{ResourceTime, Resources, TaskState, TaskView, Usage};

pub(crate) use self::buckets::{Additions, merge_old};
use crate::signed;
use crate::task_row::SECOND;

/// What a task's usage is summed under.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Names<'a> {
    pub role: &'a str,
    pub principal: &'a str,
    pub job: &'a str,
    pub hostname: &'a str,
}

impl Names<'_> {
    /// A job's name is followed by a space and its owner, since owners may use the same name.
    fn key(&self, by: By) -> String {
        match by {
            By::Role | By::Unspecified => self.role.into(),
            By::Principal => self.principal.into(),
            By::Job => [self.job, " ", self.principal].concat(),
            By::Agent => self.hostname.into(),
        }
    }
}

/// One task's whole usage, which is spread evenly over its time.
pub struct Charge {
    start: i64,
    end: i64,
    usage: Usage,
}

fn held(resources: Option<&Resources>, micros: i64) -> Option<ResourceTime> {
    let resources = resources?;
    let seconds = micros as f64 / SECOND as f64;
    let units = |millis: u64| millis as f64 / 1000.0 * seconds;
    Some(ResourceTime {
        cpus: units(resources.cpu_millis),
        mem: resources.mem_bytes as f64 * seconds,
        disk: resources.disk_bytes as f64 * seconds,
        custom: resources
            .custom_millis
            .iter()
            .map(|(name, &it)| (name.clone(), units(it)))
            .collect(),
    })
}

impl Charge {
    /// A task that has held these resources from `launched` until `now`.
    pub fn of_live(launched: u64, now: u64, resources: &Resources, overhead: &Resources) -> Self {
        let start = signed(launched);
        let end = signed(now).max(start);
        let allocated = held(Some(resources), end - start);
        let overhead = held(Some(overhead), end - start);
        Self { start, end, usage: Usage { allocated, overhead, ..Usage::default() } }
    }

    pub(crate) fn of_ended(task: &TaskView, is_lost_work: bool) -> Self {
        let start = signed(task.launched_unix_micros);
        let end = task.released_unix_micros.map_or(start, signed).max(start);
        let allocated = held(task.resources.as_ref(), end - start);
        let status = task.status.as_ref();
        let cpu_micros = status.and_then(|it| it.cpu_micros);
        let mem_peak = status.and_then(|it| it.mem_peak_bytes);
        let usage = Usage {
            overhead: held(task.overhead.as_ref(), end - start),
            lost: allocated.as_ref().filter(|_| is_lost_work).cloned(),
            measured: Some(ResourceTime {
                cpus: cpu_micros.unwrap_or(0) as f64 / SECOND as f64,
                mem: mem_peak.unwrap_or(0) as f64 * (end - start) as f64 / SECOND as f64,
                ..ResourceTime::default()
            }),
            allocated_to_measured: allocated.as_ref().map(|it| ResourceTime {
                cpus: cpu_micros.map_or(0.0, |_| it.cpus),
                mem: mem_peak.map_or(0.0, |_| it.mem),
                ..ResourceTime::default()
            }),
            allocated,
            tasks: 1.0,
            failed: status.is_some_and(|it| it.state() == TaskState::Failed).into(),
        };
        Self { start, end, usage }
    }

    /// Whether any of it falls from `from` up to `to`.
    fn touches(&self, from: i64, to: i64) -> bool {
        self.start < to && (from < self.end || (from == self.end && self.usage.tasks > 0.0))
    }

    /// Adds the part that falls from `from` up to `to`. The task itself counts where it ends.
    fn add_to(&self, sum: &mut Usage, from: i64, to: i64) {
        let ends_here = f64::from((from..to).contains(&self.end));
        let overlap = (self.end.min(to) - self.start.max(from)).max(0);
        let span = self.end - self.start;
        let part = if span == 0 { ends_here } else { overlap as f64 / span as f64 };
        add_times(sum, &self.usage, part);
        sum.tasks += self.usage.tasks * ends_here;
        sum.failed += self.usage.failed * ends_here;
    }
}

fn add_times(sum: &mut Usage, more: &Usage, factor: f64) {
    let Usage { allocated, overhead, lost, measured, allocated_to_measured, tasks: _, failed: _ } =
        more;
    for (sum, more) in [
        (&mut sum.allocated, allocated),
        (&mut sum.overhead, overhead),
        (&mut sum.lost, lost),
        (&mut sum.measured, measured),
        (&mut sum.allocated_to_measured, allocated_to_measured),
    ] {
        let Some(ResourceTime { cpus, mem, disk, custom }) = more else { continue };
        let sum = sum.get_or_insert_default();
        sum.cpus += cpus * factor;
        sum.mem += mem * factor;
        sum.disk += disk * factor;
        for (name, amount) in custom {
            *sum.custom.entry(name.clone()).or_default() += amount * factor;
        }
    }
}

fn add(sum: &mut Usage, more: &Usage, factor: f64) {
    add_times(sum, more, factor);
    sum.tasks += more.tasks * factor;
    sum.failed += more.failed * factor;
}

/// The usage of each name in one period.
pub struct Totals {
    by: By,
    from: i64,
    to: i64,
    sums: BTreeMap<String, Usage>,
}

impl Totals {
    fn new(by: By, from: i64, to: i64) -> Self {
        Self { by, from, to, sums: BTreeMap::new() }
    }

    /// Adds the part of a task that falls in the period.
    pub fn add(&mut self, names: Names, charge: &Charge) {
        if charge.touches(self.from, self.to) {
            charge.add_to(self.sums.entry(names.key(self.by)).or_default(), self.from, self.to);
        }
    }

    /// Each name, a job's owner, and their usage, in order.
    pub fn into_rows(self) -> impl Iterator<Item = (String, String, Usage)> {
        self.sums.into_iter().map(move |(key, usage)| match key.split_once(' ') {
            Some((job, owner)) if self.by == By::Job => (job.into(), owner.into(), usage),
            _ => (key, String::new(), usage),
        })
    }
}
