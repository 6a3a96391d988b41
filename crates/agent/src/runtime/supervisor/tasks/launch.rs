//! Starting a task, and learning whether its command was executed.

use std::time::Instant;

use prost::Message;

use super::{Key, Tasks, pipes::unwatch};
use crate::formats::{Cause, Environment, Launch, Notice, Started};
use crate::host::clock;
use crate::runtime::cgroups::Group;
use crate::runtime::supervisor::input::Input;
use crate::runtime::supervisor::start;
use crate::runtime::supervisor::task::Task;

impl Tasks {
    pub fn launch(&mut self, launch: &Launch) {
        if self.knows(&launch.id) {
            return;
        }
        let group = self.layout.clone().map(|layout| Group::of(layout, &launch.id));
        group.iter().for_each(|group| self.spares.supply(group));
        let started =
            start::start(launch, &self.dir, group.as_ref(), &self.inherited, &mut self.cells);
        let child = match started {
            Ok(child) => child,
            Err(why) => {
                let mut task = Task::new(launch.id.clone(), Cause::Fault, group);
                task.end.message = why;
                return self.clean_up(task);
            }
        };
        let limited = group.as_ref().is_some_and(Group::limits_memory);
        let mut task = Task::new(launch.id.clone(), Cause::Exited, group);
        task.end.mem_limit = launch.limits.mem_bytes.filter(|_| limited);
        // An executor's cgroup is not reused, because the agent changes its limits.
        task.may_reuse_cgroup = !launch.options.cpu_cap && launch.executor_secret.is_none();
        task.command_pid = Some(child.pid);
        task.process_group = Some(child.pid);
        task.pending_exec = Some(Box::new(child.pending_exec));
        task.outputs = child.outputs;
        let writer_pid = child.writer.as_ref().map(|writer| writer.pid);
        task.writer = child.writer;
        task.input = child.stdin.map(Input::new);
        let variables = launch.env.iter().chain(&launch.secret_env).cloned().collect();
        task.environment = Environment { variables }.encode_to_vec();
        task.set_options(launch.options);
        let key = self.insert(task);
        self.by_child_pid.extend(writer_pid.into_iter().chain([child.pid]).map(|pid| (pid, key)));
        self.watch_or_stop(key);
    }

    pub fn return_launch(&mut self, launch: Box<Launch>) {
        if !self.knows(&launch.id)
            && let Some(notices) = &mut self.notices
        {
            notices.push(Notice::Returned(launch));
        }
    }

    pub(super) fn read_exec_status(&mut self, key: Key) {
        let Some(task) = self.live.get_mut(&key) else { return };
        let Some(pending_exec) = task.pending_exec.take() else { return };
        if pending_exec.has_started(&mut task.end) {
            let started = Started {
                id: task.end.id.clone(),
                unix_micros: clock::now().as_micros(),
                command_pid: task.process_group,
            };
            task.deadline = task.options.time_limit().map(|limit| Instant::now() + limit);
            task.end.started_unix_micros = Some(started.unix_micros);
            if let Some(notices) = &mut self.notices {
                notices.push(Notice::Started(started));
            }
        }
        unwatch(&self.epoll, Some(pending_exec.status_pipe));
        self.set_timer(key, Instant::now());
    }
}
