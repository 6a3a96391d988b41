//! The table of tasks as it crosses an upgrade: packed before the exec, and unpacked after.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};

use super::{Tasks, Ward};
use crate::host::process;
use crate::runtime::cgroups::{Group, Layout};
use crate::runtime::supervisor::leftovers::Wait;
use crate::runtime::supervisor::output::Output;
use crate::runtime::supervisor::spool::Spool;
use crate::runtime::supervisor::task::Task;
use crate::runtime::supervisor::wire::{Cause, End, Notice, Terms};

/// One release writes this and another reads it, so fields are only ever added.
#[derive(prost::Message)]
pub(in crate::runtime::supervisor) struct Table {
    #[prost(message, repeated, tag = "1")]
    live: Vec<Packed>,
    #[prost(message, repeated, tag = "2")]
    ended: Vec<End>,
    #[prost(message, repeated, tag = "3")]
    layouts: Vec<Layout>,
    /// The soft limit on open files that tasks get.
    #[prost(uint64, tag = "4")]
    open_files: u64,
}

#[derive(prost::Message)]
struct Packed {
    #[prost(message, required, tag = "1")]
    end: End,
    #[prost(message, required, tag = "2")]
    terms: Terms,
    #[prost(message, optional, tag = "3")]
    cgroups: Option<Layout>,
    #[prost(int32, optional, tag = "4")]
    leader: Option<i32>,
    #[prost(int32, optional, tag = "5")]
    process_group: Option<i32>,
    #[prost(message, optional, tag = "6")]
    ward: Option<Ward>,
    #[prost(message, repeated, tag = "7")]
    outputs: Vec<PackedOutput>,
    /// Both from now.
    #[prost(uint64, optional, tag = "8")]
    deadline_millis: Option<u64>,
    #[prost(uint64, optional, tag = "9")]
    kill_millis: Option<u64>,
    /// What is left of the wait for the processes that its command left.
    #[prost(uint64, optional, tag = "10")]
    wait_millis: Option<u64>,
}

#[derive(prost::Message)]
struct PackedOutput {
    #[prost(int32, optional, tag = "1")]
    pipe: Option<i32>,
    #[prost(message, required, tag = "2")]
    spool: Spool,
    #[prost(uint64, optional, tag = "3")]
    read: Option<u64>,
}

impl Tasks {
    /// Also gives the descriptors that must stay open. `None` while a task is still starting.
    pub fn pack(&self) -> Option<(Table, Vec<BorrowedFd<'_>>)> {
        if self.live.values().any(|task| task.attempt.is_some()) {
            return None;
        }
        let now = Instant::now();
        let from_now = |at: Instant| at.saturating_duration_since(now).as_millis() as u64;
        let output = |Output { pipe, spool, read, paused_until: _ }: &Output| PackedOutput {
            pipe: pipe.as_ref().map(AsRawFd::as_raw_fd),
            spool: spool.clone(),
            read: *read,
        };
        let live = self.live.values().map(|task| Packed {
            end: task.end.clone(),
            terms: task.terms,
            cgroups: task.group.as_ref().map(|group| group.layout().clone()),
            leader: task.leader,
            process_group: task.process_group,
            ward: task.ward,
            outputs: task.outputs.iter().map(output).collect(),
            deadline_millis: task.deadline.map(from_now),
            kill_millis: task.kill_at.map(from_now),
            wait_millis: task.wait.map(|wait| wait.left.as_millis() as u64),
        });
        let table = Table {
            live: live.collect(),
            ended: self.ended.values().cloned().collect(),
            layouts: self.layouts.iter().map(|layout| Layout::clone(layout)).collect(),
            open_files: self.inherited.open_files.rlim_cur,
        };
        let outputs = self.live.values().flat_map(|task| &task.outputs);
        Some((table, outputs.filter_map(|output| Some(output.pipe.as_ref()?.as_fd())).collect()))
    }

    pub fn unpack(&mut self, table: Table) -> io::Result<()> {
        let now = Instant::now();
        let at = |millis| now + Duration::from_millis(millis);
        self.inherited.open_files.rlim_cur = table.open_files;
        self.ended = table.ended.into_iter().map(|end| (end.id.clone(), end)).collect();
        table.layouts.into_iter().for_each(|layout| drop(self.remember(layout)));
        for packed in table.live {
            let group = packed.cgroups.map(|it| Group::of(self.remember(it), &packed.end.id));
            let mut task = Task::new(String::new(), Cause::Exited, group);
            for (output, PackedOutput { pipe, spool, read }) in
                task.outputs.iter_mut().zip(packed.outputs)
            {
                let pipe = pipe.map(process::inherit).transpose()?;
                *output = Output { pipe, spool, read, paused_until: None };
            }
            (task.end, task.terms, task.ward) = (packed.end, packed.terms, packed.ward);
            (task.leader, task.process_group) = (packed.leader, packed.process_group);
            task.deadline = packed.deadline_millis.map(at);
            task.kill_at = packed.kill_millis.map(at);
            task.wait = packed.wait_millis.map(|left| Wait::new(Duration::from_millis(left), now));
            let is_leaving = task.kill_at.is_some() || !task.runs();
            let key = self.insert(task);
            self.by_leader.extend(packed.leader.map(|pid| (pid, key)));
            self.leaving.extend(is_leaving.then_some((key, now)));
            self.wrote.insert(key);
            self.set_alarm(key, now);
            self.watch(key)?;
        }
        Ok(())
    }

    /// Goes on with an agent that the last program had already greeted.
    pub fn agent_stayed(&mut self, layout: Option<Layout>) {
        self.layout = layout.map(|layout| self.remember(layout));
        self.notices = Some(vec![Notice::Upgraded(())]);
        self.set_reachable(true);
    }
}
