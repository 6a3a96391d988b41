//! The supervisor's table of tasks, from a launch until the agent says to forget the end.

mod adoption;
mod backpressure;
mod snapshot;
mod timers;
mod unconfirmed_exits;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};

use super::exit_log::ExitLog;
use super::framing;
use super::output::{CopyResult, OutputQuota};
use super::task::Task;
use super::{escaped, leftovers, log, start};
use crate::formats::{
    Cause, End, KillForDisk, KillWithin, Launch, Layout, Notice, Recover, Started, TaskList,
};
use crate::host::clock;
use crate::host::process::{self, Exit};
use crate::runtime::cgroups::{Group, Spares};
use crate::runtime::containment::{Cells, Contained, init};
use crate::runtime::start::Inherited;
use crate::sandbox::data_dir::{DataDir, Stream};
use crate::sandbox::sandboxes;
use crate::sandbox::space::Space;

/// An epoll token is a task's key times this, plus a stream's index or [`EXEC_STATUS`]. Keys start at 1,
/// which leaves the first tokens to the server.
pub(super) const TOKENS_PER_TASK: u64 = 4;
const EXEC_STATUS: u64 = 2;
/// The last of those first tokens.
pub(super) const ORPHAN_REAPED: u64 = TOKENS_PER_TASK - 1;
/// Enough reads to empty the largest pipe. A process that escaped could keep it full for ever.
const LAST_COPIES: usize = 32;

type Key = u64;

pub(super) struct Tasks {
    dir: DataDir,
    epoll: Rc<Epoll>,
    inherited: Inherited,
    /// For new tasks.
    layout: Option<Arc<Layout>>,
    /// Every layout that has been in use, to be removed at the end.
    layouts: Vec<Arc<Layout>>,
    spares: Spares,
    cells: Cells,
    last_key: Key,
    live: HashMap<Key, Task>,
    by_id: HashMap<String, Key>,
    by_leader: HashMap<i32, Key>,
    /// The tasks on their way out, and when to look at each again.
    stopping: BTreeMap<Key, Instant>,
    /// Those whose exit a shutdown may still explain, and until when.
    unconfirmed: HashMap<Key, Instant>,
    timers: BTreeSet<(Instant, Key)>,
    ended: BTreeMap<String, End>,
    exit_log: ExitLog,
    /// `None` while no agent listens.
    notices: Option<Vec<Notice>>,
    wrote: BTreeSet<Key>,
    escaped_killed: bool,
    /// The agent's `--disk-reserve`.
    pub disk_reserve: u64,
    /// Since when the agent has had a master, through which readers reach it.
    master_connected_since: Option<Instant>,
}

impl Tasks {
    pub fn new(dir: DataDir, epoll: Rc<Epoll>) -> io::Result<Self> {
        let (exit_log, ended) = ExitLog::open(dir.supervisor().join("ends"));
        let cells = Cells::new(dir.clone(), log)?;
        epoll.add(cells.reap_events(), EpollEvent::new(EpollFlags::EPOLLIN, ORPHAN_REAPED))?;
        Ok(Self {
            cells,
            dir,
            epoll,
            inherited: Inherited::read()?.raise_own_limit()?,
            layout: None,
            layouts: Vec::new(),
            spares: Spares::default(),
            last_key: 0,
            live: HashMap::new(),
            by_id: HashMap::new(),
            by_leader: HashMap::new(),
            stopping: BTreeMap::new(),
            unconfirmed: HashMap::new(),
            timers: BTreeSet::new(),
            ended: ended.into_iter().map(|end| (end.id.clone(), end)).collect(),
            exit_log,
            notices: None,
            wrote: BTreeSet::new(),
            escaped_killed: false,
            disk_reserve: 0,
            master_connected_since: None,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.live.is_empty()
    }

    /// Whether an end is known to this process alone.
    pub fn has_unsaved_ends(&self) -> bool {
        self.exit_log.is_behind && !self.ended.is_empty()
    }

    pub fn agent_connected(&mut self, layout: Option<Layout>) {
        self.layout = layout.map(|layout| self.remember(layout));
        if let Some(layout) = &self.layout {
            [layout.create(), layout.move_supervisor()]
                .into_iter()
                .filter_map(Result::err)
                .for_each(log);
        }
        self.drop_spares();
        self.layout.as_deref().into_iter().for_each(Spares::sweep);
        self.live.values_mut().for_each(|task| task.reported_stuck = false);
        let started = self.live.values().filter_map(|Task { end, process_group, .. }| {
            Some(Notice::Started(Started {
                id: end.id.clone(),
                unix_micros: end.started_unix_micros?,
                leader: *process_group,
            }))
        });
        let ended = self.ended.values().cloned().map(Notice::Ended);
        let tasks = self.by_id.keys().cloned().collect();
        let pid = Some(std::process::id() as i32);
        let task_list =
            Notice::TaskList(TaskList { version: framing::VERSION, tasks, pid, can_contain: true });
        self.notices = Some(started.chain(ended).chain([task_list]).collect());
    }

    pub fn agent_disconnected(&mut self) {
        self.notices = None;
        self.set_master_connected(false);
        self.exit_log.replace(self.ended.values());
    }

    /// News of output is held back while the agent is behind, so that it cannot pile up.
    pub fn take_notices(&mut self, with_output: bool) -> impl Iterator<Item = Notice> {
        let wrote = if with_output { std::mem::take(&mut self.wrote) } else { BTreeSet::new() };
        let notices = self.notices.as_mut().map(std::mem::take).unwrap_or_default();
        let wrote = wrote.into_iter().filter_map(|key| self.live.get(&key));
        notices.into_iter().chain(wrote.map(|task| Notice::Wrote(task.end.id.clone())))
    }

    pub fn launch(&mut self, launch: &Launch) {
        if self.knows(&launch.id) {
            return;
        }
        let group = self.layout.clone().map(|layout| Group::of(layout, &launch.id));
        group.iter().for_each(|group| self.spares.supply(group));
        let sandbox = self.dir.sandbox(&launch.id);
        let (cells, mut contained) = (&mut self.cells, None);
        let child = match start::start(
            launch,
            &sandbox,
            group.as_ref(),
            &self.inherited,
            cells,
            &mut contained,
        ) {
            Ok(child) => child,
            Err(why) => return self.refuse(&launch.id, why, group, contained),
        };
        let limited = group.as_ref().is_some_and(Group::limits_memory);
        let mut task = Task::new(launch.id.clone(), Cause::Exited, group);
        task.contained = contained;
        task.end.mem_limit = launch.limits.mem_bytes.filter(|_| limited);
        // The agent resizes an executor's cgroup.
        task.may_reuse_cgroup = !launch.options.cpu_cap && launch.executor_secret.is_none();
        (task.leader, task.process_group) = (Some(child.pid), Some(child.pid));
        (task.pending_exec, task.outputs) = (Some(Box::new(child.pending_exec)), child.outputs);
        task.set_options(launch.options);
        let key = self.insert(task);
        self.by_leader.insert(child.pid, key);
        if let Err(error) = self.watch(key) {
            log(format_args!(
                "stopping task {}, whose pipes cannot be watched: {error}",
                launch.id
            ));
            self.terminate(key, Cause::Shutdown);
        }
    }

    pub fn return_launch(&mut self, launch: Box<Launch>) {
        if !self.knows(&launch.id)
            && let Some(notices) = &mut self.notices
        {
            notices.push(Notice::Returned(launch));
        }
    }

    /// Ends a task that was never started.
    fn refuse(
        &mut self,
        id: &str,
        why: String,
        group: Option<Group>,
        contained: Option<Contained>,
    ) {
        let mut task = Task::new(id.into(), Cause::Fault, group);
        (task.end.message, task.contained) = (why, contained);
        let key = self.insert(task);
        self.stopping.insert(key, Instant::now());
    }

    pub fn recover(&mut self, Recover { id, cgroups, adoption }: Recover) {
        if self.knows(&id) {
            return;
        }
        let cause = match self.dir.sandbox(&id).try_exists() {
            Ok(false) => Cause::NoSandbox,
            Ok(true) | Err(_) => Cause::Vanished,
        };
        let group = cgroups.map(|layout| Group::of(self.remember(layout), &id));
        // One search finds the processes of all the tasks that the last supervisor left.
        if group.is_none() && !self.escaped_killed {
            self.escaped_killed = true;
            escaped::kill(&self.dir, |task| self.by_id.contains_key(task));
        }
        let task = Task::new(id, cause, group);
        let remains = match adoption {
            Some(adoption) => self.adopt(task, adoption),
            None => Some(task),
        };
        if let Some(task) = remains {
            let key = self.insert(task);
            self.stopping.insert(key, Instant::now());
        }
    }

    pub fn kill_for_disk(&mut self, KillForDisk { id, why }: KillForDisk) {
        let Some(&key) = self.by_id.get(&id) else { return };
        self.terminate(key, Cause::DiskLimit);
        let Some(task) = self.live.get_mut(&key) else { return };
        if task.end.cause() == Cause::DiskLimit {
            task.end.message = why;
        }
        // It would spend its grace period filling the disk.
        task.cut_grace(Instant::now());
    }

    pub fn kill(&mut self, id: &str) {
        if let Some(&key) = self.by_id.get(id) {
            self.terminate(key, Cause::Killed);
        }
    }

    pub fn kill_within(&mut self, KillWithin { id, grace_millis }: &KillWithin) {
        if let Some(task) = self.by_id.get(id).and_then(|key| self.live.get_mut(key)) {
            task.options.grace_millis = *grace_millis;
            let end = Instant::now() + Duration::from_millis(*grace_millis);
            task.kill_at = task.kill_at.map(|at| at.min(end));
        }
        self.kill(id);
    }

    pub fn stop_all(&mut self, with_grace: bool) {
        self.blame_shutdown();
        for key in self.live.keys().copied().collect::<Vec<_>>() {
            self.terminate(key, Cause::Shutdown);
        }
        if !with_grace {
            self.live.values_mut().for_each(|task| task.cut_grace(Instant::now()));
        }
    }

    pub fn forget(&mut self, id: &str) {
        self.ended.remove(id);
        if self.ended.is_empty() {
            self.exit_log.clear();
        }
    }

    /// One of a task's pipes is readable.
    pub fn on_ready(&mut self, token: u64, buffer: &mut [u8]) {
        let key = token / TOKENS_PER_TASK;
        match token % TOKENS_PER_TASK {
            EXEC_STATUS => self.read_exec_status(key),
            index => {
                let stream = Stream::BOTH[index as usize];
                if let CopyResult::Ahead(offset) = self.copy(key, stream, buffer) {
                    self.pause(key, stream, offset);
                }
            }
        }
    }

    pub fn reap(&mut self) {
        let now = Instant::now();
        let mut orphans = false;
        let mut exited = Vec::new();
        while let Some((pid, exit, used)) = process::reap() {
            let Some(key) = self.by_leader.remove(&pid) else {
                orphans = true;
                continue;
            };
            self.read_exec_status(key);
            let Some(task) = self.live.get_mut(&key) else { continue };
            task.leader = None;
            task.end.cpu_micros = task.end.cpu_micros.max(Some(used.cpu_micros));
            task.largest_process = Some(used.resident_bytes);
            match exit {
                _ if task.end.started_unix_micros.is_none() => {}
                Exit::Code(code) => task.end.exit_code = Some(code),
                Exit::Signal(signal) => task.end.signal = Some(signal),
            }
            self.stopping.insert(key, now);
            exited.push(key);
        }
        self.delay_exits(&exited, now);
        if orphans {
            self.on_orphan_reaped();
        }
    }

    /// Any of them may have been the last of its task.
    pub fn on_orphan_reaped(&mut self) {
        let _ = nix::unistd::read(self.cells.reap_events(), &mut [0; 8]);
        let now = Instant::now();
        self.stopping.values_mut().for_each(|due| *due = now);
    }

    /// Attends to the tasks on their way out, and returns when that is next needed.
    pub fn advance_stop(&mut self, buffer: &mut [u8]) -> Option<Instant> {
        let now = Instant::now();
        self.fire_timers(now);
        let due: Vec<_> = self.stopping.extract_if(.., |_, due| *due <= now).collect();
        let lacks_cgroup =
            |(key, _): &(Key, _)| self.live.get(key).is_some_and(|it| it.group.is_none());
        let orphans = match due.iter().any(lacks_cgroup) {
            true => leftovers::orphans(|pid| self.by_leader.contains_key(pid)),
            false => Vec::new(),
        };
        for (key, _) in due {
            if let Some(until) = self.unconfirmed_until(key, now) {
                self.stopping.insert(key, until);
                continue;
            }
            match self
                .live
                .get_mut(&key)
                .and_then(|task| task.advance_stop(now, &self.dir, &orphans, &mut self.spares))
            {
                Some(next) => {
                    self.stopping.insert(key, next);
                    self.report_if_stuck(key, now);
                }
                None => self.finish(key, buffer),
            }
        }
        let spares = [self.spares.expire(Some(now), log), self.cells.expire(now)];
        self.stopping
            .values()
            .chain(self.timers.first().map(|(at, _)| at))
            .chain(spares.iter().flatten())
            .min()
            .copied()
    }

    pub fn drop_spares(&mut self) {
        self.spares.expire(None, log);
        self.cells.drop_spares();
    }

    /// Leaves the machine as it was found. No task may be left.
    pub fn close(mut self, embedded: bool) {
        self.agent_disconnected();
        self.drop_spares();
        if embedded && self.layout.is_none() {
            escaped::kill(&self.dir, |_| false);
        }
        self.cells.wait_for_removals();
        let children = leftovers::children(std::process::id() as i32).into_iter();
        children.filter(|&pid| init::is_init(pid)).for_each(process::kill_and_reap);
        let removed = self.layouts.iter().map(|layout| layout.remove());
        removed.filter_map(Result::err).for_each(log);
        if let Err(error) = crate::runtime::cgroups::leave_leaf() {
            log(error);
        }
    }

    fn knows(&self, id: &str) -> bool {
        self.by_id.contains_key(id) || self.ended.contains_key(id)
    }

    fn remember(&mut self, layout: Layout) -> Arc<Layout> {
        let layout = Arc::new(layout);
        if !self.layouts.contains(&layout) {
            self.layouts.push(layout.clone());
        }
        layout
    }

    fn insert(&mut self, task: Task) -> Key {
        self.last_key += 1;
        self.by_id.insert(task.end.id.clone(), self.last_key);
        self.live.insert(self.last_key, task);
        self.last_key
    }

    fn watch(&self, key: Key) -> nix::Result<()> {
        let Some(Task { outputs: [stdout, stderr], pending_exec, .. }) = self.live.get(&key) else {
            return Ok(());
        };
        let status_pipe = pending_exec.as_ref().map(|pending_exec| &pending_exec.status_pipe);
        let pipes = [stdout.pipe.as_ref(), stderr.pipe.as_ref(), status_pipe];
        (key * TOKENS_PER_TASK..).zip(pipes).try_for_each(|(token, pipe)| {
            pipe.map_or(Ok(()), |it| {
                self.epoll.add(it, EpollEvent::new(EpollFlags::EPOLLIN, token))
            })
        })
    }

    fn terminate(&mut self, key: Key, cause: Cause) {
        if let Some(task) = self.live.get_mut(&key) {
            let now = Instant::now();
            task.terminate(cause, now);
            self.stopping.insert(key, now);
            self.forget_reader(key);
        }
    }

    fn read_exec_status(&mut self, key: Key) {
        let Some(task) = self.live.get_mut(&key) else { return };
        let Some(pending_exec) = task.pending_exec.take() else { return };
        if pending_exec.has_started(&mut task.end) {
            let started = Started {
                id: task.end.id.clone(),
                unix_micros: clock::now().as_micros(),
                leader: task.process_group,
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

    fn copy(&mut self, key: Key, stream: Stream, buffer: &mut [u8]) -> CopyResult {
        let Some(task) = self.live.get_mut(&key) else { return CopyResult::Closed };
        let output = &mut task.outputs[stream as usize];
        let target = || {
            let space = Space::of(self.dir.root());
            let max = task.options.output_bytes.unwrap_or(u64::MAX);
            let limit = space.output_limit(max, self.disk_reserve);
            let quota = OutputQuota { limit, is_exhausted: space.is_exhausted() };
            (self.dir.output(&task.end.id, stream), quota)
        };
        let result = output.copy(target, buffer);
        match result {
            CopyResult::Copied | CopyResult::Ahead(_) => drop(self.wrote.insert(key)),
            CopyResult::Closed => unwatch(&self.epoll, output.pipe.take()),
            CopyResult::Empty => {}
        }
        result
    }

    fn finish(&mut self, key: Key, buffer: &mut [u8]) {
        for stream in Stream::BOTH {
            for _ in 0..LAST_COPIES {
                if let CopyResult::Empty | CopyResult::Closed = self.copy(key, stream, buffer) {
                    break;
                }
            }
        }
        let Some(Task { mut end, outputs, timer, contained, .. }) = self.live.remove(&key) else {
            return;
        };
        match contained {
            // A process that died on its way to its program looks started, but has no exit code.
            Some(contained) => {
                self.cells.release(contained, end.started_unix_micros.and(end.exit_code).is_some())
            }
            None => self.cells.release_inherited(&end.id),
        }
        if let Some(at) = timer {
            self.timers.remove(&(at, key));
        }
        if Space::of(self.dir.root()).free < self.disk_reserve {
            sandboxes::mark_as_ended(&self.dir, &end.id);
        }
        self.by_id.remove(&end.id);
        self.wrote.remove(&key);
        end.unix_micros = clock::now().as_micros();
        for output in outputs {
            end.output_bytes += output.spool.position;
            end.lost_output_bytes += output.spool.lost;
            unwatch(&self.epoll, output.pipe);
        }
        match &mut self.notices {
            Some(notices) => notices.push(Notice::Ended(end.clone())),
            None => self.exit_log.append(&end),
        }
        self.ended.insert(end.id.clone(), end);
    }
}

/// Closing is not enough while a new child still has a copy of the descriptor.
fn unwatch(epoll: &Epoll, pipe: Option<OwnedFd>) {
    if let Some(pipe) = pipe {
        let _ = epoll.delete(pipe);
    }
}
