//! Periodic work on another thread: measures sandboxes, frees disk space, trims the caches, removes
//! the files of old tasks, and measures the agent's own overhead. One pass over all this is a round.

use std::collections::{BTreeSet, HashMap};
use std::num::NonZeroU16;
use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use allot_model::units::format_size_rounded;
use allot_model::{TaskId, Time};
use tokio::task::JoinHandle;
use tokio::time::{Instant, Sleep, sleep};

use crate::Error;
use crate::formats::{KillForDisk, Request};
use crate::host::clock;
use crate::host::condition::Conditions;
use crate::host::overhead::OverheadMeter;
use crate::image::Cache;
use crate::sandbox::cleanup::disk::{Disk, DiskUsage};
use crate::sandbox::cleanup::reserve_file;
use crate::sandbox::cleanup::retention::{MAX_KEPT, Retention};
use crate::sandbox::content::ContentCache;
use crate::tasks::TaskTable;

const PAUSE: Duration = Duration::from_secs(2);
/// The pause while the disk is full, or filling fast.
const SHORT_PAUSE: Duration = Duration::from_millis(100);
/// The pause is ten times what the last round took, up to this.
const MAX_PAUSE: Duration = Duration::from_secs(60);

pub(crate) struct Housekeeper {
    disk: Disk,
    images: Arc<Cache>,
    content: Arc<ContentCache>,
    agents_in_process: NonZeroU16,
    /// Lent to the running round.
    carried: Carried,
    /// For the next round: each task with its tenant and its end.
    newly_retired: Vec<(TaskId, Option<Arc<str>>, Time)>,
    usage: DiskUsage,
    is_filling: bool,
    pub supervisor: Option<i32>,
    stuck: BTreeSet<String>,
    due: Pin<Box<Sleep>>,
    round: Option<JoinHandle<Round>>,
}

/// What one round leaves for the next.
#[derive(Default)]
struct Carried {
    retention: Retention,
    overhead_meter: OverheadMeter,
}

struct Round {
    carried: Carried,
    usage: DiskUsage,
    removed: Vec<TaskId>,
    /// The time taken to make way for new sandboxes. It does not lengthen the next pause.
    making_way: Duration,
    to_kill: Vec<(TaskId, String)>,
}

impl Housekeeper {
    pub fn new(
        agents_in_process: NonZeroU16,
        images: Arc<Cache>,
        content: Arc<ContentCache>,
        disk: Disk,
    ) -> Self {
        Self {
            usage: disk.empty_usage(),
            is_filling: false,
            carried: Carried::default(),
            newly_retired: Vec::new(),
            // If the disk is already short of space, the first round starts at once.
            due: Box::pin(sleep(if disk.shortage().is_some() { Duration::ZERO } else { PAUSE })),
            disk,
            images,
            content,
            agents_in_process,
            supervisor: None,
            stuck: BTreeSet::new(),
            round: None,
        }
    }

    /// Takes charge of a retired task's files.
    pub fn keep(&mut self, task: TaskId, tenant: Option<Arc<str>>, ended: Time) {
        self.newly_retired.push((task, tenant, ended));
    }

    /// The bytes of sandbox and output of each task that the last round measured.
    pub fn sizes(&self) -> HashMap<TaskId, u64> {
        let tasks = self.usage.tasks.iter();
        tasks.map(|(task, held)| (task.clone(), held.sandbox + held.output)).collect()
    }

    /// Waits for the next round to finish, and applies its results to the table. Safe to cancel.
    pub async fn round(
        &mut self,
        table: &mut TaskTable,
        conditions: &Conditions,
    ) -> Result<(), Error> {
        let running = match &mut self.round {
            Some(running) => running,
            None => {
                // The timer is a field, so that it is not set anew on every turn of the agent's
                // loop.
                self.due.as_mut().await;
                let running = self.begin(table, conditions.clone());
                self.round.insert(running)
            }
        };
        let round = running.await;
        self.round = None;
        let Round { carried, usage, removed, making_way, to_kill } = round?;
        self.is_filling = self.disk.is_filling(&self.usage, &usage, PAUSE);
        self.carried = carried;
        self.usage = usage;
        // On a full disk, the space of a task that has ended is needed at once.
        let is_urgent = self.is_filling || self.usage.space.is_exhausted();
        let min = if is_urgent { SHORT_PAUSE } else { PAUSE };
        let took = self.due.deadline().elapsed().saturating_sub(making_way);
        let pause = (took * 10).clamp(min, MAX_PAUSE);
        self.due.as_mut().reset(Instant::now() + pause);
        table.retired.remove(&removed);
        for (id, why) in to_kill {
            let why = format!("{why}; ask for more disk");
            table.request(Request::KillForDisk(KillForDisk { id: id.to_string(), why }));
        }
        self.stuck.retain(|id| table.has_ended(id) == Some(false));
        self.warn_of_stuck(conditions);
        Ok(())
    }

    /// Warns about a task that survives SIGKILL, until it has ended.
    pub fn stuck(&mut self, task: String, conditions: &Conditions) {
        self.stuck.insert(task);
        self.warn_of_stuck(conditions);
    }

    fn warn_of_stuck(&self, conditions: &Conditions) {
        let warning = (!self.stuck.is_empty()).then(|| {
            format!(
                "a process survives SIGKILL, as can happen on a hung mount or device, so these tasks keep \
                 their resources: {}",
                Vec::from_iter(self.stuck.iter().map(String::as_str)).join(", ")
            )
        });
        conditions.warn("stuck", warning);
    }

    fn begin(&mut self, table: &TaskTable, conditions: Conditions) -> JoinHandle<Round> {
        let live = table.disk_limits();
        let newly_retired = std::mem::take(&mut self.newly_retired);
        let mut carried = std::mem::take(&mut self.carried);
        let disk = self.disk.clone();
        let supervisor = self.supervisor;
        let agents = self.agents_in_process;
        let before = self.usage.clone();
        let is_filling = self.is_filling;
        let images = self.images.clone();
        images.set_in_use(table.image_trees());
        let content = self.content.clone();
        tokio::task::spawn_blocking(move || {
            // The caches go before tasks' files, because they can be filled again.
            content.sweep(SystemTime::now());
            images.sweep(SystemTime::now());
            for (task, tenant, ended) in newly_retired {
                carried.retention.keep(task, tenant, ended);
            }
            disk.trim_output();
            let mut removed = carried.retention.collect(&disk, clock::now());
            let begun = Instant::now();
            removed.extend(carried.retention.limit_count(&disk.dir, MAX_KEPT));
            let making_way = begun.elapsed();
            if disk.has_reserve_file {
                reserve_file::keep(&disk.dir, disk.space());
            }
            let (usage, to_kill) = disk.usage(live, &before, is_filling);
            let disk_warning = disk.shortage().map(|_| {
                let reserve = format_size_rounded(disk.reserve);
                format!("the data directory has less than its --disk-reserve of {reserve} free")
            });
            conditions.warn("disk", disk_warning);
            if let Some(overhead) = carried.overhead_meter.measure(supervisor, agents) {
                conditions.measured_overhead(overhead);
            }
            Round { carried, usage, removed, making_way, to_kill }
        })
    }
}
