//! Saves the table of tasks before the exec of an upgrade, and restores it afterwards.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};

use super::Tasks;
use crate::formats::{
    Cause, InputSnapshot, Layout, Notice, OutputSnapshot, Snapshot, TaskSnapshot,
};
use crate::host::process;
use crate::runtime::cgroups::Group;
use crate::runtime::stdin::StdinWriter;
use crate::runtime::supervisor::input::Input;
use crate::runtime::supervisor::leftovers::LeftoverWait;
use crate::runtime::supervisor::output::Output;
use crate::runtime::supervisor::task::Task;

impl Tasks {
    /// Also returns the descriptors that must stay open. `None` while any task is still starting.
    pub fn to_snapshot(&self) -> Option<(Snapshot, Vec<BorrowedFd<'_>>)> {
        if self.live.values().any(|task| task.pending_exec.is_some()) {
            return None;
        }
        let now = Instant::now();
        let from_now = |at: Instant| at.saturating_duration_since(now).as_millis() as u64;
        let output = |Output { pipe, spool, read, paused_until: _ }: &Output| OutputSnapshot {
            pipe: pipe.as_ref().map(AsRawFd::as_raw_fd),
            spool: *spool,
            read: *read,
        };
        let live = self.live.values().map(|task| TaskSnapshot {
            end: task.end.clone(),
            options: task.options,
            cgroups: task.group.as_ref().map(|group| group.layout().clone()),
            command_pid: task.command_pid,
            process_group: task.process_group,
            adopted: task.adopted,
            outputs: task.outputs.iter().map(output).collect(),
            deadline_millis: task.deadline.map(from_now),
            kill_millis: task.kill_at.map(from_now),
            wait_millis: task.wait.map(|wait| wait.left.as_millis() as u64),
            environment: task.environment.clone(),
            input: task.input.as_ref().map(|input| InputSnapshot {
                fd: input.writer.fd.as_ref().map(AsRawFd::as_raw_fd),
                is_terminal: input.writer.is_terminal,
                offset: input.writer.offset,
                is_abandoned: input.is_abandoned,
            }),
            execs: task.execs.clone(),
            writer: task.writer.clone(),
        });
        let snapshot = Snapshot {
            live: live.collect(),
            ended: self.ended.values().cloned().collect(),
            layouts: self.layouts.iter().map(|layout| Layout::clone(layout)).collect(),
            open_files: self.inherited.open_files.rlim_cur,
        };
        let outputs = self.live.values().flat_map(|task| &task.outputs);
        let inputs = self.live.values().filter_map(|task| task.input.as_ref()?.writer.fd.as_ref());
        let kept = outputs.filter_map(|output| output.pipe.as_ref()).chain(inputs);
        Some((snapshot, kept.map(AsFd::as_fd).collect()))
    }

    pub fn restore(&mut self, snapshot: Snapshot) -> io::Result<()> {
        let now = Instant::now();
        let at = |millis| now + Duration::from_millis(millis);
        self.inherited.open_files.rlim_cur = snapshot.open_files;
        self.ended = snapshot.ended.into_iter().map(|end| (end.id.clone(), end)).collect();
        snapshot.layouts.into_iter().for_each(|layout| drop(self.register_for_removal(layout)));
        for saved in snapshot.live {
            let group =
                saved.cgroups.map(|it| Group::of(self.register_for_removal(it), &saved.end.id));
            let mut task = Task::new(String::new(), Cause::Exited, group);
            for (output, OutputSnapshot { pipe, spool, read }) in
                task.outputs.iter_mut().zip(saved.outputs)
            {
                let pipe = pipe.map(process::inherit).transpose()?;
                *output = Output { pipe, spool, read, paused_until: None };
            }
            if let Some(InputSnapshot { fd, is_terminal, offset, is_abandoned }) = saved.input {
                let fd = fd.map(process::inherit).transpose()?;
                let input = task.input.insert(Input::new(StdinWriter { fd, is_terminal, offset }));
                input.is_abandoned = is_abandoned;
            }
            task.environment = saved.environment;
            task.execs = saved.execs;
            let children =
                saved.writer.as_ref().map(|it| it.pid).into_iter().chain(saved.command_pid);
            task.writer = saved.writer;
            task.end = saved.end;
            task.options = saved.options;
            task.adopted = saved.adopted;
            task.command_pid = saved.command_pid;
            task.process_group = saved.process_group;
            task.deadline = saved.deadline_millis.map(at);
            task.kill_at = saved.kill_millis.map(at);
            task.wait =
                saved.wait_millis.map(|left| LeftoverWait::new(Duration::from_millis(left), now));
            let is_leaving = task.kill_at.is_some() || !task.runs();
            let key = self.insert(task);
            self.by_child_pid.extend(children.map(|pid| (pid, key)));
            self.stopping.extend(is_leaving.then_some((key, now)));
            self.wrote.insert(key);
            self.set_timer(key, now);
            self.watch(key)?;
        }
        Ok(())
    }

    /// Continues with an agent whose `Hello` was answered before the upgrade.
    pub fn resume_with_agent(&mut self, layout: Option<Layout>) {
        self.layout = layout.map(|layout| self.register_for_removal(layout));
        self.notices = Some(vec![Notice::Upgraded(())]);
        self.set_master_connected(true);
    }
}
