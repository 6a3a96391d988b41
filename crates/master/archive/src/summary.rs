//! How well tasks have used what they asked for, and what to ask for next time.

use allot_model::units::MIB;
use allot_proto::v1::{HistoryFilter, HistorySummary, Reason, TaskView};

use crate::task_row::state_word;
use crate::{Result, Snapshot};

const TASKS: u64 = 100_000;
/// Suggestions are multiples of this, and at least this.
const CPU_STEP_MILLIS: u64 = 100;
const MIN_MEM: u64 = 32 * MIB;
/// A task uses some CPU time before its start is reported, which would inflate a shorter one's rate.
const SHORTEST_MEASURED_MICROS: u64 = 100_000;

#[derive(Default)]
struct Sums {
    summary: HistorySummary,
    waits: Vec<u64>,
    runs: Vec<u64>,
    /// The cpus that each measured task used on average.
    rates: Vec<f64>,
    cpu_used: f64,
    cpu_held: f64,
    /// The most that a task asked for which then ran out of memory.
    too_little_mem: u64,
}

fn mean(values: &[u64]) -> Option<u64> {
    let sum: u128 = values.iter().copied().map(u128::from).sum();
    sum.checked_div(values.len() as u128).map(|mean| mean as u64)
}

/// Rounds up to a size that a person would type, by at most an eighth.
fn round_mem(bytes: u64) -> u64 {
    let bytes = bytes.clamp(MIN_MEM, 1 << 60);
    bytes.next_multiple_of((1 << bytes.ilog2()) / 8)
}

impl Sums {
    fn add(&mut self, task: TaskView) {
        let status = task.status.unwrap_or_default();
        let asked = task.resources.unwrap_or_default();
        let summary = &mut self.summary;
        if summary.tasks == 0 {
            summary.cpu_millis = asked.cpu_millis;
            summary.mem_bytes = asked.mem_bytes;
        }
        summary.tasks += 1;
        *summary.states.entry(state_word(&status)).or_default() += 1;
        if status.reason() == Reason::OutOfMemory {
            summary.out_of_memory += 1;
            self.too_little_mem = self.too_little_mem.max(asked.mem_bytes);
        }
        summary.mem_peak_bytes = summary.mem_peak_bytes.max(status.mem_peak_bytes);
        let Some(started) = task.started_unix_micros else { return };
        let ran = status.time_unix_micros.saturating_sub(started);
        self.runs.push(ran);
        self.waits.extend(task.waited_micros);
        if let Some(used) = status.cpu_micros.filter(|_| ran >= SHORTEST_MEASURED_MICROS) {
            self.rates.push(used as f64 / ran as f64);
            self.cpu_used += used as f64;
            self.cpu_held += asked.cpu_millis as f64 / 1000.0 * ran as f64;
        }
    }

    fn finish(mut self) -> HistorySummary {
        self.rates.sort_by(f64::total_cmp);
        let cpus_used = self.rates.get((self.rates.len() * 95).div_ceil(100).max(1) - 1).copied();
        let steps = |cpus: f64| (cpus * 1000.0 / CPU_STEP_MILLIS as f64).ceil().clamp(1.0, 1e9);
        let asked = self.summary.mem_bytes;
        let for_peak = self.summary.mem_peak_bytes.map(|peak| {
            let roomy = round_mem(peak.saturating_add(peak / 4));
            // The page cache can fill any limit, so what was enough is not raised.
            if peak <= asked { roomy.min(asked) } else { roomy }
        });
        // An earlier shortage no longer matters once a later task has had twice as much.
        let doubled = (self.too_little_mem != 0).then(|| self.too_little_mem.saturating_mul(2));
        HistorySummary {
            mean_wait_micros: mean(&self.waits),
            mean_run_micros: mean(&self.runs),
            longest_run_micros: self.runs.iter().copied().max(),
            cpu_efficiency: (self.cpu_held > 0.0).then(|| self.cpu_used / self.cpu_held),
            cpus_used,
            suggested_cpu_millis: cpus_used.map(|it| steps(it) as u64 * CPU_STEP_MILLIS),
            suggested_mem_bytes: for_peak.max(doubled.filter(|&it| it > asked).map(round_mem)),
            ..self.summary
        }
    }
}

impl Snapshot {
    /// Sums up the latest tasks that match.
    pub fn summary(&self, filter: &HistoryFilter) -> Result<HistorySummary> {
        let mut sums = Sums::default();
        self.each_latest(filter, |task| {
            sums.add(task);
            sums.summary.tasks < TASKS
        })?;
        Ok(sums.finish())
    }
}
