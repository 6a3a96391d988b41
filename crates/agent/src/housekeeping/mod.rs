//! The agent's rounds: every few seconds, off its loop, it looks at the disk and at itself.

mod disk;
mod footprint;

use std::collections::{BTreeSet, HashMap};
use std::num::NonZeroU16;
use std::pin::Pin;
use std::time::Duration;

use allot_model::TaskId;
use allot_model::units::format_size_rounded;
use tokio::task::JoinHandle;
use tokio::time::{Instant, Sleep, sleep};

use crate::Error;
use crate::condition::Conditions;
use crate::ledger::Ledger;
use crate::supervisor::wire::{Overflow, Request};
pub(crate) use disk::Disk;
use footprint::Footprint;

const PAUSE: Duration = Duration::from_secs(2);
/// Sandboxes with very many files make the rounds rarer, down to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const REMOVALS_PER_ROUND: usize = 1000;

pub(crate) struct Housekeeper {
    disk: Disk,
    agents_in_process: NonZeroU16,
    /// The round under way has it meanwhile.
    footprint: Footprint,
    /// Of the sandboxes that the last round measured.
    pub sizes: HashMap<TaskId, u64>,
    pub supervisor: Option<i32>,
    stuck: BTreeSet<String>,
    due: Pin<Box<Sleep>>,
    round: Option<JoinHandle<Round>>,
}

struct Round {
    footprint: Footprint,
    sizes: HashMap<TaskId, u64>,
    removed: Vec<TaskId>,
    verdicts: Vec<(TaskId, String)>,
}

impl Housekeeper {
    pub fn new(agents_in_process: NonZeroU16, disk: Disk) -> Self {
        let (footprint, sizes, due) =
            (Footprint::default(), HashMap::new(), Box::pin(sleep(PAUSE)));
        Self {
            disk,
            agents_in_process,
            footprint,
            sizes,
            supervisor: None,
            stuck: BTreeSet::new(),
            due,
            round: None,
        }
    }

    /// Waits for the next round and its end, and tells the ledger. Cancelling it loses nothing.
    pub async fn round(
        &mut self,
        ledger: &mut Ledger,
        conditions: &Conditions,
    ) -> Result<(), Error> {
        let running = match &mut self.round {
            Some(running) => running,
            None => {
                // Kept, so that the agent's busy loop does not set a timer on each turn.
                self.due.as_mut().await;
                let running = self.begin(ledger, conditions.clone());
                self.round.insert(running)
            }
        };
        let round = running.await;
        self.round = None;
        let Round { footprint, sizes, removed, verdicts } = round?;
        (self.footprint, self.sizes) = (footprint, sizes);
        let pause = (self.due.deadline().elapsed() * 10).clamp(PAUSE, LONGEST_PAUSE);
        self.due.as_mut().reset(Instant::now() + pause);
        ledger.collected(&removed);
        for (id, why) in verdicts {
            ledger.request(Request::Overflow(Overflow { id: id.to_string(), why }));
        }
        self.stuck.retain(|id| ledger.has_ended(id) == Some(false));
        self.warn_of_stuck(conditions);
        Ok(())
    }

    /// Warns of a task until it has ended.
    pub fn stuck(&mut self, task: String, conditions: &Conditions) {
        self.stuck.insert(task);
        self.warn_of_stuck(conditions);
    }

    fn warn_of_stuck(&self, conditions: &Conditions) {
        let warning = (!self.stuck.is_empty()).then(|| {
            format!(
                "a process outlasts SIGKILL, as on a hung mount or device, so these tasks keep \
                 their resources: {}",
                Vec::from_iter(self.stuck.iter().map(String::as_str)).join(", ")
            )
        });
        conditions.warn("stuck", warning);
    }

    fn begin(&mut self, ledger: &mut Ledger, conditions: Conditions) -> JoinHandle<Round> {
        let (live, oldest) = (ledger.disk_limits(), ledger.oldest_retired(REMOVALS_PER_ROUND));
        let newly_retired = ledger.take_newly_retired();
        let (disk, supervisor, agents) =
            (self.disk.clone(), self.supervisor, self.agents_in_process);
        let (mut footprint, mut sizes) = (std::mem::take(&mut self.footprint), self.sizes.clone());
        tokio::task::spawn_blocking(move || {
            newly_retired.iter().for_each(|task| disk.stamp(task));
            let (removed, verdicts) = (disk.collect(oldest), disk.police(live, &mut sizes));
            let disk_warning = disk.shortage().map(|_| {
                let reserve = format_size_rounded(disk.reserve);
                format!("the data directory has less than its --disk-reserve of {reserve} free")
            });
            conditions.warn("disk", disk_warning);
            if let Some(overhead) = footprint.measure(supervisor, agents) {
                conditions.measured_overhead(overhead);
            }
            Round { footprint, sizes, removed, verdicts }
        })
    }
}
