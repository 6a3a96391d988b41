//! Measures the CPU and memory that the agent and its supervisor use themselves.

use std::num::NonZeroU16;
use std::time::Instant;

use allot_model::units::MIB;
use allot_model::{Quantities, ResourceName};

use crate::host::procfs::{self, Stat};

/// Smaller changes are not reported. This is several times the resolution of a measurement.
const NOTICEABLE_CPU_MILLIS: u64 = 20;

#[derive(Default)]
pub(crate) struct OverheadMeter {
    last: Option<(Instant, u64)>,
    reported: Quantities,
}

impl OverheadMeter {
    /// Returns the overhead only if it has changed noticeably. `agents` share this process.
    pub fn measure(&mut self, supervisor: Option<i32>, agents: NonZeroU16) -> Option<Quantities> {
        let mut cpu_micros = 0;
        let mut mem_bytes = 0;
        let own = (std::process::id() as i32, u64::from(agents.get()));
        for (pid, parts) in supervisor.map(|pid| (pid, 1)).into_iter().chain([own]) {
            let stat = Stat::of(pid)?;
            cpu_micros += stat.cpu_micros / parts;
            mem_bytes += procfs::proportional_bytes(pid).unwrap_or(stat.resident_bytes) / parts;
        }
        let cpu_millis =
            self.last.replace((Instant::now(), cpu_micros)).map_or(0, |(then, before)| {
                cpu_micros.saturating_sub(before) / (then.elapsed().as_millis() as u64).max(1)
            });
        self.tell(cpu_millis, mem_bytes)
    }

    fn tell(&mut self, cpu_millis: u64, mem_bytes: u64) -> Option<Quantities> {
        let moved =
            |reported: u64, now: u64, min: u64| reported.abs_diff(now) >= min.max(reported / 10);
        if !moved(self.reported.cpu_millis(), cpu_millis, NOTICEABLE_CPU_MILLIS)
            && !moved(self.reported.mem_bytes(), mem_bytes, MIB)
        {
            return None;
        }
        self.reported.set(&ResourceName::Cpus, cpu_millis);
        self.reported.set(&ResourceName::Mem, mem_bytes.next_multiple_of(1024));
        Some(self.reported.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agents_in_one_process_each_count_a_part_of_it() {
        let bytes =
            |agents| OverheadMeter::default().measure(None, agents).map_or(0, |it| it.mem_bytes());
        assert!(bytes(NonZeroU16::MAX) < bytes(NonZeroU16::MIN) / 100);
    }

    #[test]
    fn only_a_noticeable_change_is_told() {
        let mut overhead_meter = OverheadMeter::default();
        let reported = [(5, 20), (15, 21), (5, 23), (30, 23)]
            .map(|(cpu_millis, mib)| overhead_meter.tell(cpu_millis, mib * MIB).is_some());
        assert_eq!(reported, [true, false, true, true]);
    }
}
