//! Reads what running tasks use: from their cgroups, and from `/proc` for what those do not count.

use std::collections::HashMap;

use allot_model::TaskId;
use allot_proto::v1::{ReadUsageResponse, TaskUsage};

use crate::host::clock;
use crate::host::procfs::{self, Stat};
use crate::runtime::cgroups::{Group, Layout};

pub(crate) struct Subject {
    pub id: TaskId,
    pub cgroups: Option<Layout>,
    pub leader: Option<i32>,
    pub disk_bytes: Option<u64>,
}

pub(crate) fn read(subjects: Vec<Subject>) -> ReadUsageResponse {
    let mut process_groups = HashMap::<i32, Vec<Stat>>::new();
    if subjects.iter().any(|subject| subject.cgroups.is_none()) {
        procfs::all().for_each(|stat| process_groups.entry(stat.group).or_default().push(stat));
    }
    let time_unix_micros = clock::now().as_micros();
    let tasks = subjects.into_iter().map(|Subject { id, cgroups, leader, disk_bytes }| {
        let mut usage = TaskUsage { task_id: id.to_string(), disk_bytes, ..TaskUsage::default() };
        let members = match cgroups.map(|layout| Group::of(layout.into(), id.as_str())) {
            Some(group) => {
                (usage.cpu_micros, usage.throttled_micros) = (group.cpu(), group.throttled());
                usage.mem_bytes = group.mem();
                let largest = || {
                    let peaks =
                        group.processes().into_iter().filter_map(procfs::peak_resident_bytes);
                    peaks.max().unwrap_or(0)
                };
                usage.mem_peak_bytes = group.usage().mem_peak.map(|it| group.mem_peak(it, largest));
                usage.processes = group.threads();
                let is_whole = usage.cpu_micros.and(usage.mem_bytes).and(usage.processes).is_some();
                let pids = if is_whole { Vec::new() } else { group.processes() };
                pids.into_iter().filter_map(Stat::of).collect()
            }
            None => leader.and_then(|pid| process_groups.remove(&pid)).unwrap_or_default(),
        };
        let sum = |of: fn(&Stat) -> u64| members.iter().map(of).reduce(u64::saturating_add);
        usage.cpu_micros = usage.cpu_micros.or(sum(|it| it.cpu_micros + it.children_cpu_micros));
        usage.mem_bytes = usage.mem_bytes.or(sum(|it| it.resident_bytes));
        usage.processes = usage.processes.or(sum(|it| it.threads));
        usage
    });
    ReadUsageResponse { time_unix_micros, tasks: tasks.collect() }
}
