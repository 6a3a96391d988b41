//! The supervisor's table of tasks, from a launch until the agent says to forget the end.
//!
//! This file has the state and the agent's comings and goings. A task's life runs through `launch`,
//! `pipes` and `stop`.

mod adoption;
mod backpressure;
mod calls;
mod launch;
mod pipes;
mod snapshot;
mod stop;
mod timers;
mod unconfirmed_exits;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};

use super::exit_log::ExitLog;
use super::framing;
use super::task::Task;
use super::{escaped, leftovers, log};
use crate::formats::{End, Layout, Notice, Started, TaskList};
use crate::host::process;
use crate::runtime::cgroups::Spares;
use crate::runtime::containment::{Cells, init};
use crate::runtime::start::Inherited;
use crate::sandbox::data_dir::DataDir;

/// A task's epoll tokens are its key times this, plus a stream's index, [`EXEC_STATUS`] or
/// [`INPUT`]. Keys start at 1, so the tokens below this are free for other uses.
pub(super) const TOKENS_PER_TASK: u64 = 4;
const EXEC_STATUS: u64 = 2;
const INPUT: u64 = 3;
/// The epoll token that fires when a cell's init has reaped an orphan.
pub(super) const ORPHAN_REAPED: u64 = TOKENS_PER_TASK - 1;
type Key = u64;

pub(super) struct Tasks {
    dir: DataDir,
    epoll: Rc<Epoll>,
    inherited: Inherited,
    /// Where to create the cgroups of new tasks.
    layout: Option<Arc<Layout>>,
    /// Every layout that has been in use, to be removed at the end.
    layouts: Vec<Arc<Layout>>,
    spares: Spares,
    cells: Cells,
    last_key: Key,
    live: HashMap<Key, Task>,
    by_id: HashMap<String, Key>,
    /// By the pid of a task's command, and of its output writer.
    by_child_pid: HashMap<i32, Key>,
    /// The tasks that are stopping, and when to check each again.
    stopping: BTreeMap<Key, Instant>,
    /// The tasks whose exit is not reported yet, in case a shutdown caused it, and until when.
    unconfirmed: HashMap<Key, Instant>,
    timers: BTreeSet<(Instant, Key)>,
    ended: BTreeMap<String, End>,
    exit_log: ExitLog,
    /// The notices to send, or `None` while no agent is connected.
    notices: Option<Vec<Notice>>,
    wrote: BTreeSet<Key>,
    /// Whether `recover` has killed the processes that earlier supervisors left outside cgroups.
    has_killed_earlier_tasks: bool,
    /// The agent's `--disk-reserve`.
    pub disk_reserve: u64,
    /// Since when the agent has been connected to a master.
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
            by_child_pid: HashMap::new(),
            stopping: BTreeMap::new(),
            unconfirmed: HashMap::new(),
            timers: BTreeSet::new(),
            ended: ended.into_iter().map(|end| (end.id.clone(), end)).collect(),
            exit_log,
            notices: None,
            wrote: BTreeSet::new(),
            has_killed_earlier_tasks: false,
            disk_reserve: 0,
            master_connected_since: None,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.live.is_empty()
    }

    /// Whether an end is neither stored by the agent nor in the exit log.
    pub fn has_unsaved_ends(&self) -> bool {
        self.exit_log.is_behind && !self.ended.is_empty()
    }

    pub fn agent_connected(&mut self, layout: Option<Layout>) {
        self.layout = layout.map(|layout| self.register_for_removal(layout));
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
                command_pid: *process_group,
            }))
        });
        let ended = self.ended.values().cloned().map(Notice::Ended);
        let tasks = self.by_id.keys().cloned().collect();
        let pid = Some(std::process::id() as i32);
        let task_list =
            Notice::TaskList(TaskList { version: framing::VERSION, tasks, pid, is_current: true });
        self.notices = Some(started.chain(ended).chain([task_list]).collect());
    }

    pub fn agent_disconnected(&mut self) {
        self.notices = None;
        self.end_calls();
        self.set_master_connected(false);
        self.exit_log.replace(self.ended.values());
    }

    /// `Wrote` notices are taken only `with_output`, so that they cannot pile up behind a slow
    /// agent.
    pub fn take_notices(&mut self, with_output: bool) -> impl Iterator<Item = Notice> {
        let wrote = if with_output { std::mem::take(&mut self.wrote) } else { BTreeSet::new() };
        let notices = self.notices.as_mut().map(std::mem::take).unwrap_or_default();
        let wrote = wrote.into_iter().filter_map(|key| self.live.get(&key));
        notices.into_iter().chain(wrote.map(|task| Notice::Wrote(task.end.id.clone())))
    }

    pub fn forget(&mut self, id: &str) {
        self.ended.remove(id);
        if self.ended.is_empty() {
            self.exit_log.clear();
        }
    }

    pub fn drop_spares(&mut self) {
        self.spares.expire(None, log);
        self.cells.drop_spares();
    }

    /// Writes the exit log, and removes the cgroups and cells. No task may be left.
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

    /// Notes the cgroup directories of `layout`, so that the supervisor removes them when it exits.
    fn register_for_removal(&mut self, layout: Layout) -> Arc<Layout> {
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
}
