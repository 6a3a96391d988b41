//! The agent's volumes: gets them ready for each task, keeps to one writer, enforces their sizes,
//! and deletes those that are removed. `work` has the parts that run in the background.
//!
//! A volume that holds more than its size is *overfull*. Its writers are then killed, as for a
//! sandbox. The data stays, so a later task starts with a limit of zero on the size of the files
//! that it writes. It can then delete files, and a service that restarts cannot fill the disk.

mod work;

use std::collections::BTreeMap;
use std::sync::Arc;

use allot_model::agent::Assignment;
use allot_model::units::{MIB, format_size_rounded};
use allot_model::{HeldVolume, TaskId, Volume, VolumeId, VolumeReport};
use allot_proto::v1;
use prost::Message;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Duration, Instant};

use self::work::{Done, Files, Measurement, Prepare};
use crate::Error;
use crate::formats::{KillForDisk, Request};
use crate::host::clock;
use crate::sandbox::data_dir::DataDir;
use crate::sandbox::tree::MAX_DEPTH;
use crate::sandbox::volumes::{self, Ids, VolumeDir};
use crate::tasks::{Rejection, TaskTable, VolumeRequest};

/// The pause between measurements is ten times what the last one took, within these bounds.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const MEASUREMENTS_AT_ONCE: usize = 4;
/// How far a task that can only delete files may still make its volume grow, as directories do.
const SLACK: u64 = MIB;
/// A task that cannot write files counts as cleaning up for this long after its volume has shrunk.
const CLEAN_UP_PAUSE: Duration = Duration::from_secs(30);
/// A writer exceeds a size by what it writes between two measurements. So that many small volumes
/// cannot fill the disk, one principal's may together hold only this much more than their sizes.
const OWNER_EXCESS: u64 = 4096 * MIB;

struct User {
    writes: bool,
    /// The uid and gid of its user on the host.
    ids: (u32, u32),
    /// Background work for the task stops once this is dropped.
    _alive: Arc<()>,
    /// When its volumes were ready. `None` until then.
    since: Option<Instant>,
}

struct Entry {
    volume: Volume,
    files: Files,
    /// The live tasks that mount it.
    users: BTreeMap<TaskId, User>,
    measurement: Option<Measurement>,
    /// While it is overfull, the least that it has held.
    least_used: u64,
    /// When a measurement last found less than the one before.
    shrank_at: Option<Instant>,
    is_measuring: bool,
    /// Whether its reserved blocks have been freed since its last writer.
    is_trimmed: bool,
    /// When a writer last ended.
    written_at: Instant,
}

impl Entry {
    fn new(dir: &DataDir, volume: Volume) -> Self {
        Self {
            files: Files::new(VolumeDir::new(dir, &volume.id)),
            volume,
            users: BTreeMap::new(),
            measurement: None,
            least_used: u64::MAX,
            shrank_at: None,
            is_measuring: false,
            is_trimmed: false,
            written_at: Instant::now(),
        }
    }

    fn writers(&self) -> impl Iterator<Item = (&TaskId, &User)> {
        self.users.iter().filter(|(_, user)| user.writes)
    }

    /// A tree that is too deep to measure counts as just over the size.
    fn used(&self) -> Option<u64> {
        self.measurement.map(|it| it.bytes.unwrap_or(self.volume.size + 1))
    }

    fn is_overfull(&self) -> bool {
        self.used().is_some_and(|used| used > self.volume.size)
    }

    fn describe_overfull(&self) -> String {
        let name = &self.volume.name;
        let size = format_size_rounded(self.volume.size);
        match self.measurement.and_then(|it| it.bytes) {
            Some(used) => format!(
                "volume {name} holds {}, and its size is {size}; delete files from it, or use \
                 `allot volume resize`",
                format_size_rounded(used)
            ),
            None => {
                format!("volume {name} is over {MAX_DEPTH} directories deep, too deep to measure")
            }
        }
    }
}

pub(crate) struct Volumes {
    dir: DataDir,
    entries: BTreeMap<VolumeId, Entry>,
    by_task: BTreeMap<TaskId, Vec<VolumeId>>,
    work: JoinSet<Done>,
    measurements: Arc<Semaphore>,
    /// For the master. Drop them if there is no connection: a registration makes up for them.
    pub reports: Vec<VolumeReport>,
}

impl Volumes {
    /// Reads the volumes on disk, and finds out which of the table's live tasks use them.
    pub fn recover(dir: &DataDir, table: &TaskTable) -> Result<Self, Error> {
        let found = volumes::list(dir)?.into_iter();
        let mut this = Self {
            dir: dir.clone(),
            entries: found.map(|it| (it.id.clone(), Entry::new(dir, it))).collect(),
            by_task: BTreeMap::new(),
            work: JoinSet::new(),
            measurements: Arc::new(Semaphore::new(MEASUREMENTS_AT_ONCE)),
            reports: Vec::new(),
        };
        if this.entries.is_empty() {
            return Ok(this);
        }
        for task in table.tasks().filter(|it| !it.record.ended) {
            let assignment = v1::Assignment::decode(&*task.record.assignment).ok();
            let assignment = assignment.and_then(|it| Assignment::try_from(it).ok());
            for (volume, writes) in assignment.iter().flat_map(Assignment::volume_uses) {
                if let Some(entry) = this.entries.get_mut(&volume.id) {
                    let user = task.record.setting.as_ref().and_then(|it| it.user.as_ref());
                    let ids = Ids::of(user, None).own();
                    let since = Some(Instant::now());
                    let user = User { writes, ids, _alive: Arc::default(), since };
                    entry.users.insert(task.id.clone(), user);
                    this.by_task.entry(task.id.clone()).or_default().push(volume.id);
                }
            }
        }
        Ok(this)
    }

    /// Measures every volume. This needs the tokio runtime.
    pub fn start(&mut self) {
        for id in self.entries.keys().cloned().collect::<Vec<_>>() {
            self.measure_in(&id, Duration::ZERO);
        }
    }

    /// The volumes to list in a `Register`.
    pub fn held(&self) -> Vec<HeldVolume> {
        let held = self.entries.values().filter(|it| it.volume.is_made && !it.volume.is_removed);
        let describe = |entry: &Entry| HeldVolume {
            volume: entry.volume.clone(),
            writers: entry.writers().map(|(id, _)| id.clone()).collect(),
        };
        held.map(describe).collect()
    }

    /// A master has accepted the registration. Repeats the sizes, which may have changed meanwhile.
    pub fn registered(&mut self) {
        let size = |(id, entry): (&VolumeId, &Entry)| {
            Some(VolumeReport::Measured(id.clone(), entry.used()?))
        };
        self.reports.extend(self.entries.iter().filter_map(size));
    }

    /// Takes the master's record of a volume. A volume that was made or removed stays so.
    fn update(&mut self, mut volume: Volume) -> &mut Entry {
        let entry = self.entries.entry(volume.id.clone());
        let entry = entry.or_insert_with(|| Entry::new(&self.dir, volume.clone()));
        volume.is_made |= entry.volume.is_made;
        volume.is_removed |= entry.volume.is_removed;
        entry.volume = volume;
        entry
    }

    /// The volume has been resized, renamed or removed.
    pub fn on_order(&mut self, volume: Volume) {
        let id = volume.id.clone();
        let was_removed = self.entries.get(&id).is_some_and(|it| it.volume.is_removed);
        if !volume.is_removed && !self.entries.contains_key(&id) {
            return;
        }
        let entry = self.update(volume);
        let files = entry.files.clone();
        if !entry.volume.is_removed {
            let volume = entry.volume.clone();
            self.work.spawn(files.store_record(volume));
            self.measure_in(&id, Duration::ZERO);
        } else if !was_removed && entry.users.is_empty() {
            self.work.spawn(files.delete(id));
        }
    }

    /// Starts to get a task's volumes ready. The table holds its launch until then.
    pub fn prepare(&mut self, table: &mut TaskTable, request: VolumeRequest) {
        let VolumeRequest { task, user, root, binds, volumes } = request;
        let ids = Ids::of(user.as_ref(), root.as_ref());
        let mut conflicts = volumes.iter().filter(|(_, writes)| *writes);
        if let Some(why) = conflicts.find_map(|(volume, _)| self.conflict(table, volume, ids)) {
            return table.on_volumes_ready(clock::now(), &task, Err(Rejection::agent_fault(why)));
        }
        let mut steps = Vec::new();
        for (volume, writes) in volumes {
            self.by_task.entry(task.clone()).or_default().push(volume.id.clone());
            let source = volumes::data_path(&volume.id);
            let bind = binds.iter().find(|it| it.source == source && it.target.starts_with('/'));
            let seed = root.as_ref().zip(bind);
            let seed =
                seed.map(|(root, bind)| (self.dir.root().join(&root.tree), bind.target.clone()));
            let entry = self.update(volume);
            let alive = Arc::default();
            steps.push(Prepare {
                task: Arc::downgrade(&alive),
                seed,
                volume: entry.volume.clone(),
                files: entry.files.clone(),
                // The files of a shared volume are not given away while another task writes them.
                writer: (writes && entry.writers().next().is_none()).then_some(ids),
                // The last task may have cleaned it up.
                measures: writes && entry.is_overfull(),
            });
            entry
                .users
                .insert(task.clone(), User { writes, ids: ids.own(), _alive: alive, since: None });
        }
        self.work.spawn(work::prepare(task, steps));
    }

    /// Why a task with these ids may not write the volume now. The master keeps to one writer too,
    /// but it may be wrong about a task that it has not heard from.
    fn conflict(&self, table: &TaskTable, volume: &Volume, ids: Ids) -> Option<String> {
        let writers = self.entries.get(&volume.id)?.writers();
        let mut writers = writers.filter(|(id, _)| table.has_ended(id.as_str()) == Some(false));
        let name = &volume.name;
        if !volume.shared {
            let (other, _) = writers.next()?;
            return Some(format!("volume {name} is not shared, and task {other} still writes it"));
        }
        let (other, _) = writers.find(|(_, user)| user.ids != ids.own())?;
        Some(format!("task {other} writes volume {name} as another user; run both as one user"))
    }

    pub fn task_ended(&mut self, task: &TaskId) {
        for id in self.by_task.remove(task).into_iter().flatten() {
            let Some(entry) = self.entries.get_mut(&id) else { continue };
            if entry.users.remove(task).is_some_and(|user| user.writes) {
                entry.written_at = Instant::now();
                entry.is_trimmed = false;
            }
            if entry.volume.is_removed && entry.users.is_empty() {
                self.work.spawn(entry.files.clone().delete(id));
            }
        }
    }

    fn measure_in(&mut self, id: &VolumeId, pause: Duration) {
        let Some(entry) = self.entries.get_mut(id).filter(|it| !it.is_measuring) else { return };
        entry.is_measuring = true;
        let permits = self.measurements.clone();
        self.work.spawn(entry.files.clone().measure(id.clone(), pause, permits));
    }

    /// Waits for some background work to finish. Safe to cancel.
    pub async fn next(&mut self) -> Result<Done, Error> {
        match self.work.join_next().await {
            Some(done) => Ok(done?),
            None => std::future::pending().await,
        }
    }

    pub fn on_done(&mut self, table: &mut TaskTable, done: Done) {
        match done {
            Done::Prepared(task, Ok(ready)) => self.on_prepared(table, &task, ready),
            Done::Prepared(task, Err(why)) => table.on_volumes_ready(clock::now(), &task, Err(why)),
            Done::Measured(id, measurement) => self.on_measured(table, &id, measurement),
            Done::Deleted(id) => {
                self.entries.remove(&id);
                self.reports.push(VolumeReport::Deleted(id));
            }
            Done::Stored => {}
        }
    }

    fn on_prepared(
        &mut self,
        table: &mut TaskTable,
        task: &TaskId,
        ready: Vec<(VolumeId, Option<Measurement>)>,
    ) {
        let mut overfull = None;
        for (id, measurement) in ready {
            measurement.into_iter().for_each(|it| self.record(&id, it));
            let Some(entry) = self.entries.get_mut(&id) else { continue };
            entry.volume.is_made = true;
            let Some(user) = entry.users.get_mut(task) else { continue };
            user.since = Some(Instant::now());
            let writes = user.writes;
            let is_measured = entry.measurement.is_some();
            if writes {
                overfull = overfull.or(self.why_unwritable(&id));
            }
            if writes || !is_measured {
                self.measure_in(&id, SHORTEST_PAUSE);
            }
        }
        table.on_volumes_ready(clock::now(), task, Ok(overfull));
    }

    /// Why a task that starts to write the volume now may only delete files.
    fn why_unwritable(&self, id: &VolumeId) -> Option<String> {
        let entry = self.entries.get(id)?;
        if entry.is_overfull() {
            return Some(entry.describe_overfull());
        }
        let own = self.entries.values().filter(|it| it.volume.owner == entry.volume.owner);
        let used: u64 = own.clone().filter_map(Entry::used).sum();
        let sizes = own.clone().map(|it| it.volume.size).fold(OWNER_EXCESS, u64::saturating_add);
        let mut overfull = own.filter(|it| used > sizes && it.is_overfull());
        overfull.next().map(Entry::describe_overfull)
    }

    /// Keeps the measurement, unless a later one is known, and tells the master of a change.
    fn record(&mut self, id: &VolumeId, new: Measurement) {
        let Some(entry) = self.entries.get_mut(id) else { return };
        if entry.measurement.is_some_and(|old| old.began > new.began) {
            return;
        }
        let before = entry.used();
        entry.measurement = Some(new);
        let used = entry.used().unwrap_or_default();
        entry.least_used = if entry.is_overfull() { entry.least_used.min(used) } else { u64::MAX };
        if before > Some(used) {
            entry.shrank_at = Some(new.began);
        }
        if before != Some(used) {
            self.reports.push(VolumeReport::Measured(id.clone(), used));
        }
    }

    fn on_measured(&mut self, table: &mut TaskTable, id: &VolumeId, new: Option<Measurement>) {
        new.into_iter().for_each(|it| self.record(id, it));
        let Some(entry) = self.entries.get_mut(id) else { return };
        entry.is_measuring = false;
        let Some(Measurement { began, took, .. }) = new else { return };
        let used = entry.used().unwrap_or_default();
        if entry.is_overfull() {
            let has_grown = used > entry.least_used.saturating_add(SLACK);
            let measured = entry.writers().filter(|(_, it)| it.since.is_some_and(|at| at <= began));
            for (task, _) in measured {
                let record = table.task(task.as_str()).map(|it| it.record);
                if has_grown || record.is_some_and(|it| !it.options.cannot_write_files) {
                    let kill = KillForDisk { id: task.to_string(), why: entry.describe_overfull() };
                    table.request(Request::KillForDisk(kill));
                }
            }
            if has_grown {
                entry.least_used = used;
            }
        }
        let is_written = entry.writers().next().is_some() || entry.written_at > began;
        if is_written {
            self.measure_in(id, (took * 10).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
            self.end_needlessly_limited(table, id);
        } else if entry.is_overfull() && !std::mem::replace(&mut entry.is_trimmed, true) {
            entry.is_measuring = true;
            self.work.spawn(entry.files.clone().free_unwritten(id.clone()));
        }
    }

    /// Ends the writers that started unable to write files, once there is no reason for that any
    /// more. The limit cannot be lifted from a process, and a service then starts afresh.
    fn end_needlessly_limited(&self, table: &mut TaskTable, id: &VolumeId) {
        let Some(entry) = self.entries.get(id) else { return };
        let is_done = |id: &VolumeId| {
            let shrank_at = self.entries.get(id).and_then(|it| it.shrank_at);
            self.why_unwritable(id).is_none()
                && shrank_at.is_none_or(|at| at.elapsed() > CLEAN_UP_PAUSE)
        };
        for (task, _) in entry.writers() {
            if table.task(task.as_str()).is_some_and(|it| it.record.options.cannot_write_files)
                && self.by_task.get(task).into_iter().flatten().all(is_done)
            {
                let why = format!("volume {} has room again; run it again", entry.volume.name);
                table.request(Request::KillForDisk(KillForDisk { id: task.to_string(), why }));
            }
        }
    }
}
