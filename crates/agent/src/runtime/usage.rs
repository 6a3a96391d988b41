//! Reads what running tasks use, from their cgroups and otherwise from `/proc`.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::Path;

use allot_model::TaskId;
use allot_proto::v1::{ReadUsageResponse, TaskUsage};

use crate::formats::Layout;
use crate::host::clock;
use crate::host::procfs::{self, Stat};
use crate::runtime::cgroups::Group;

/// The search for a socket gives up after this many open files.
const MAX_FILES: usize = 16_384;

/// Where to find the processes of one task.
pub(crate) struct TaskProcesses {
    pub id: TaskId,
    pub cgroups: Option<Layout>,
    pub command_pid: Option<i32>,
    pub disk_bytes: Option<u64>,
}

pub(crate) fn read(tasks: Vec<TaskProcesses>) -> ReadUsageResponse {
    let mut process_groups = HashMap::<i32, Vec<Stat>>::new();
    if tasks.iter().any(|subject| subject.cgroups.is_none()) {
        procfs::all().for_each(|stat| process_groups.entry(stat.group).or_default().push(stat));
    }
    let time_unix_micros = clock::now().as_micros();
    let tasks = tasks.into_iter().map(|TaskProcesses { id, cgroups, command_pid, disk_bytes }| {
        let mut usage = TaskUsage { task_id: id.to_string(), disk_bytes, ..TaskUsage::default() };
        let members = match cgroups.map(|layout| Group::of(layout.into(), id.as_str())) {
            Some(group) => {
                usage.cpu_micros = group.cpu();
                usage.throttled_micros = group.throttled();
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
            None => command_pid.and_then(|pid| process_groups.remove(&pid)).unwrap_or_default(),
        };
        let sum = |of: fn(&Stat) -> u64| members.iter().map(of).reduce(u64::saturating_add);
        usage.cpu_micros = usage.cpu_micros.or(sum(|it| it.cpu_micros + it.children_cpu_micros));
        usage.mem_bytes = usage.mem_bytes.or(sum(|it| it.resident_bytes));
        usage.processes = usage.processes.or(sum(|it| it.threads));
        usage
    });
    ReadUsageResponse { time_unix_micros, tasks: tasks.collect() }
}

impl TaskProcesses {
    /// Whether one of the processes has the socket with this inode open. It blocks.
    pub fn have_socket(&self, inode: u64) -> bool {
        let link = format!("socket:[{inode}]");
        let Some(command_pid) = self.command_pid else { return false };
        any_has_open([command_pid], &link)
            || match &self.cgroups {
                Some(layout) => {
                    let group = Group::of(layout.clone().into(), self.id.as_str());
                    any_has_open(group.processes(), &link)
                }
                None => any_has_open(group_and_descendants(command_pid), &link),
            }
    }
}

fn any_has_open(pids: impl IntoIterator<Item = i32>, link: &str) -> bool {
    let mut files = pids.into_iter().flat_map(procfs::open_files).take(MAX_FILES);
    files.any(|file| fs::read_link(file).is_ok_and(|it| it == Path::new(link)))
}

fn group_and_descendants(command_pid: i32) -> BTreeSet<i32> {
    let mut children = HashMap::<i32, Vec<i32>>::new();
    let mut next = vec![command_pid];
    for Stat { pid, parent, group, .. } in procfs::all() {
        children.entry(parent).or_default().push(pid);
        next.extend((group == command_pid).then_some(pid));
    }
    let mut found = BTreeSet::new();
    while let Some(pid) = next.pop() {
        found.insert(pid);
        next.extend(children.remove(&pid).unwrap_or_default());
    }
    found
}
