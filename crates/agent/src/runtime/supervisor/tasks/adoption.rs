//! Recovers a task whose supervisor has died.
//!
//! If the command still runs in the task's cgroup, this supervisor adopts it: it reopens the pipes
//! and polls the process, but cannot learn its exit status. Otherwise it kills what is left.

use std::time::Instant;

use super::Tasks;
use crate::formats::{AdoptedProcess, Adoption, Cause, Notice, Recover, Started};
use crate::host::procfs::Stat;
use crate::runtime::cgroups::Group;
use crate::runtime::start::ExecMark;
use crate::runtime::supervisor::escaped;
use crate::runtime::supervisor::output::Output;
use crate::runtime::supervisor::task::Task;
use crate::sandbox::data_dir::Stream;

impl AdoptedProcess {
    pub(crate) fn is_alive(&self) -> bool {
        Stat::of(self.pid).is_some_and(|it| it.start_ticks == self.start_ticks && !it.is_zombie)
    }
}

impl Tasks {
    pub fn recover(&mut self, Recover { id, cgroups, adoption }: Recover) {
        if self.knows(&id) {
            return;
        }
        let cause = match self.dir.sandbox(&id).try_exists() {
            Ok(false) => Cause::NoSandbox,
            Ok(true) | Err(_) => Cause::Vanished,
        };
        // `register_for_removal` removes nothing now. It notes the directories above the task's
        // cgroup, so that this supervisor removes them when it exits.
        let group = cgroups.map(|layout| Group::of(self.register_for_removal(layout), &id));
        // Without cgroups, a task cannot be adopted, so its processes are killed. `escaped::kill`
        // finds them by their environment. It kills the processes of every task that this
        // supervisor does not run, so one call is enough for all tasks of earlier supervisors.
        if group.is_none() && !self.has_killed_earlier_tasks {
            self.has_killed_earlier_tasks = true;
            escaped::kill(&self.dir, |task| self.by_id.contains_key(task));
        }
        let task = Task::new(id, cause, group);
        let remains = match adoption {
            Some(adoption) => self.adopt(task, adoption),
            None => Some(task),
        };
        if let Some(task) = remains {
            self.clean_up(task);
        }
    }

    /// Returns the task if it cannot be adopted, because its command no longer runs.
    fn adopt(&mut self, mut task: Task, adoption: Adoption) -> Option<Task> {
        let Some(group) = &task.group else { return Some(task) };
        let mut members: Vec<_> =
            group.processes().into_iter().filter_map(|pid| Some((Stat::of(pid)?, pid))).collect();
        members.sort_by_key(|(stat, pid)| (stat.start_ticks, *pid));
        // The agent may have died before it stored the command's pid. Then take the oldest process.
        let is_command = |(_, pid): &&(Stat, i32)| adoption.command_pid.is_none_or(|it| it == *pid);
        let command = members.iter().find(is_command).copied();
        let pids: Vec<_> = members.iter().map(|(_, pid)| *pid).collect();
        let mem_limit = group.mem_limit();
        let id = task.end.id.clone();
        task.outputs = Stream::BOTH.map(|it| Output::find(&pids, it, &self.dir.output(&id, it)));
        task.set_options(adoption.options);
        let Some((stat, pid)) = command else { return Some(task) };

        // The agent may have died together with the supervisor, and left its execs' processes.
        let own_mark = ExecMark::of(pid);
        ExecMark::kill(task.group.as_ref(), |mark| Some(mark) != own_mark);
        let now = Instant::now();
        let age = stat.age();
        let unix_micros =
            crate::host::clock::now().as_micros().saturating_sub(age.as_micros() as u64);
        task.adopted = Some(AdoptedProcess { pid, start_ticks: stat.start_ticks });
        task.process_group = Some(pid);
        task.end.set_cause(Cause::Exited);
        task.end.adopted = true;
        task.end.started_unix_micros = Some(unix_micros);
        task.end.mem_limit = mem_limit;
        task.deadline = adoption.options.time_limit().map(|limit| now + limit.saturating_sub(age));
        let key = self.insert(task);
        self.set_timer(key, now);
        // Watch the task's output pipes. If that fails, stop the task, because it would block on
        // pipes that nobody reads.
        self.watch_or_stop(key);
        if let Some(notices) = &mut self.notices {
            notices.push(Notice::Started(Started { id, unix_micros, command_pid: Some(pid) }));
        }
        None
    }
}
