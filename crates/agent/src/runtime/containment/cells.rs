//! The supervisor's cells, and the spare mount namespaces that are kept for their next tasks.
//!
//! A cell lives as long as any of its namespaces, and a little longer than its last task. None of
//! this state survives an upgrade or a crash: the old cells then take no new tasks, and each exits
//! by itself after its last one.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use nix::poll::PollFlags;
use rustix::event::{EventfdFlags, eventfd};

use super::cell::Cell;
use super::task_mounts::TaskMounts;
use crate::formats::{CellSpec, Containment, Credentials};
use crate::host::mounts;
use crate::host::process::has_event;
use crate::runtime::start::Namespaces;
use crate::sandbox::data_dir::{DataDir, SANDBOXES};
use crate::sandbox::sandboxes;

const SPARES_KEPT_FOR: Duration = Duration::from_secs(5);
const MAX_SPARES: usize = 64;
/// Only the latest tasks' namespaces are held open for reuse, because every fork copies
/// descriptors.
const MAX_HELD: usize = 256;

struct Spare {
    until: Instant,
    mounts: TaskMounts,
    namespace: File,
}

pub(crate) struct Cells {
    dir: DataDir,
    /// The cells that take new tasks.
    open: HashMap<(CellSpec, Option<Credentials>), Weak<Cell>>,
    /// The mounts of each live task, and its key in `held`.
    tasks: HashMap<String, (TaskMounts, u64)>,
    last_number: u64,
    held: BTreeMap<u64, File>,
    /// Oldest first.
    spares: VecDeque<Spare>,
    /// The cells whose tasks have recently ended, and until when each is kept. Oldest first.
    lingering: VecDeque<(Instant, Arc<Cell>)>,
    /// `mountinfo`, which polls as ready when the host's mounts change.
    host_mounts: File,
    reap_events: OwnedFd,
    removers: Vec<JoinHandle<()>>,
    report: fn(io::Error),
}

impl Cells {
    /// `report` is called for files that cannot be removed.
    pub fn new(dir: DataDir, report: fn(io::Error)) -> io::Result<Self> {
        Ok(Self {
            dir,
            open: HashMap::new(),
            tasks: HashMap::new(),
            last_number: 0,
            held: BTreeMap::new(),
            spares: VecDeque::new(),
            lingering: VecDeque::new(),
            host_mounts: File::open(mounts::TABLE)?,
            reap_events: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            removers: Vec::new(),
            report,
        })
    }

    /// An eventfd that becomes readable when a cell's init has reaped an orphan.
    pub fn reap_events(&self) -> BorrowedFd<'_> {
        self.reap_events.as_fd()
    }

    /// Gives the task a place in its cell until it is released, and returns the namespaces for its
    /// first process.
    pub fn admit(
        &mut self,
        task: &str,
        containment: &Containment,
        user: Option<&Credentials>,
    ) -> io::Result<Namespaces<'_>> {
        let cell = self.cell(&containment.cell, user)?;
        self.last_number += 1;
        let number = self.last_number;
        let spare = self.take_spare(&cell, task, containment);
        let is_reused = spare.is_some();
        let (mounts, namespace) = match spare {
            Some(spare) => spare,
            None => {
                let mut mounts = TaskMounts::new(cell, &self.dir, number, task);
                match mounts.make(containment) {
                    Ok(namespace) => (mounts, namespace),
                    Err(error) => {
                        self.discard(vec![(mounts, None)]);
                        return Err(error);
                    }
                }
            }
        };
        if self.held.len() == MAX_HELD {
            self.held.pop_first();
        }
        let namespace: &File = self.held.entry(number).or_insert(namespace);
        let (mounts, _) = self.tasks.entry(task.into()).or_insert((mounts, number));
        mounts.furnish(namespace, &format!("{SANDBOXES}/{task}"), is_reused, containment, user)
    }

    /// Call this for any task once none of its processes is left. Its mount namespace is reused
    /// only if it `has_started`, because only then has it mounted its sandbox.
    pub fn release(&mut self, task: &str, has_started: bool) {
        let Some((mounts, number)) = self.tasks.remove(task) else {
            // The task was not contained, or an earlier supervisor admitted it.
            if self.dir.scratch(task).exists() {
                let dir = self.dir.clone();
                let task = task.to_owned();
                self.in_background(move || sandboxes::remove_scratch(&dir, &task));
            }
            return;
        };
        let until = Instant::now() + SPARES_KEPT_FOR;
        self.lingering.retain(|(_, cell)| !Arc::ptr_eq(cell, &mounts.cell));
        self.lingering.push_back((until, mounts.cell.clone()));
        self.lingering.drain(..self.lingering.len().saturating_sub(MAX_SPARES));
        match self.held.remove(&number) {
            Some(namespace) if has_started && mounts.is_as_new() => {
                self.spares.push_back(Spare { until, mounts, namespace });
                self.discard_spares(self.spares.len().saturating_sub(MAX_SPARES));
            }
            namespace => self.discard(vec![(mounts, namespace)]),
        }
    }

    /// Drops the spares that have expired, and returns the next expiry.
    pub fn expire(&mut self, now: Instant) -> Option<Instant> {
        self.discard_spares(self.spares.partition_point(|spare| spare.until <= now));
        self.lingering.retain(|(until, _)| *until > now);
        let next = self.spares.front().map(|spare| spare.until);
        next.into_iter().chain(self.lingering.front().map(|it| it.0)).min()
    }

    pub fn drop_spares(&mut self) {
        self.lingering.clear();
        self.discard_spares(self.spares.len());
    }

    pub fn wait_for_removals(&mut self) {
        self.removers.drain(..).for_each(|remover| drop(remover.join()));
    }

    fn cell(&mut self, spec: &CellSpec, user: Option<&Credentials>) -> io::Result<Arc<Cell>> {
        // Start new cells when the host's mounts change: old ones may miss a mount, or fail to hide
        // it.
        if has_event(&self.host_mounts, PollFlags::POLLPRI) {
            self.open.clear();
            self.drop_spares();
        }
        let key = (spec.clone(), user.cloned());
        if let Some(cell) =
            self.open.get(&key).and_then(Weak::upgrade).filter(|it| it.takes_tasks())
        {
            return Ok(cell);
        }
        self.open.retain(|_, cell| cell.strong_count() > 0);
        let cell = Arc::new(Cell::start(spec, user, &self.dir, self.reap_events.as_fd())?);
        self.open.insert(key, Arc::downgrade(&cell));
        Ok(cell)
    }

    fn take_spare(
        &mut self,
        cell: &Arc<Cell>,
        task: &str,
        containment: &Containment,
    ) -> Option<(TaskMounts, File)> {
        let fits = |spare: &Spare| {
            spare.mounts.suits(containment) && Arc::ptr_eq(&spare.mounts.cell, cell)
        };
        let Spare { mut mounts, namespace, .. } =
            self.spares.remove(self.spares.iter().rposition(fits)?)?;
        if mounts.pass_to(task).is_err() {
            self.discard(vec![(mounts, Some(namespace))]);
            return None;
        }
        Some((mounts, namespace))
    }

    fn discard_spares(&mut self, oldest: usize) {
        if oldest > 0 {
            let spares =
                self.spares.drain(..oldest).map(|it| (it.mounts, Some(it.namespace))).collect();
            self.discard(spares);
        }
    }

    fn discard(&mut self, all: Vec<(TaskMounts, Option<File>)>) {
        self.in_background(move || {
            let remove = |(mounts, namespace): (TaskMounts, _)| {
                // Close the namespace first, or the kernel would detach its mounts one by one.
                drop(namespace);
                mounts.remove()
            };
            all.into_iter().map(remove).fold(Ok(()), Result::and)
        });
    }

    /// Each removal has its own thread, so that one task's many files do not delay freeing others'.
    fn in_background(&mut self, work: impl FnOnce() -> io::Result<()> + Send + 'static) {
        self.removers.retain(|remover| !remover.is_finished());
        let report = self.report;
        let remover = std::thread::Builder::new().spawn(move || work().unwrap_or_else(report));
        self.removers.extend(remover.map_err(report));
    }
}
