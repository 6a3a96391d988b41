//! What a process has used, for benchmarks.

use anyhow::{Context, Result};

/// User and system time of all its threads, to a hundredth of a second.
pub fn cpu_seconds(pid: u32) -> Result<f64> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let fields = stat.rsplit_once(") ").context("an unreadable stat file")?.1.split(' ');
    let ticks: Result<f64, _> = fields.skip(11).take(2).map(str::parse::<f64>).sum();
    Ok(ticks? / 100.0)
}

/// A measure of a process's memory.
#[derive(Clone, Copy, Debug)]
pub enum Memory {
    Resident,
    /// The most that was ever resident.
    Peak,
    /// Resident, with each shared page divided among those who share it.
    Proportional,
}

impl Memory {
    pub fn mib(self, pid: u32) -> Result<f64> {
        let (file, key) = match self {
            Self::Resident => ("status", "VmRSS:"),
            Self::Peak => ("status", "VmHWM:"),
            Self::Proportional => ("smaps_rollup", "Pss:"),
        };
        let text = std::fs::read_to_string(format!("/proc/{pid}/{file}"))?;
        let line = text.lines().find_map(|line| line.strip_prefix(key)).context(key)?;
        Ok(line.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
    }
}
