//! Which limits an agent enforces, or a task requires.

use std::fmt;
use std::str::FromStr;

use crate::Invalid;

/// A set of the limits that cgroups put on a task. Written like `cpus,mem,processes`, or `none`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct Enforcement {
    /// CPU time is shared by weight.
    pub cpus: bool,
    /// A task that exceeds its memory is killed.
    pub mem: bool,
    /// A task's number of processes is limited.
    pub processes: bool,
}

impl Enforcement {
    /// Those of these limits that `enforced` lacks.
    #[inline]
    pub fn missing_from(self, enforced: Self) -> Self {
        Self {
            cpus: self.cpus && !enforced.cpus,
            mem: self.mem && !enforced.mem,
            processes: self.processes && !enforced.processes,
        }
    }

    /// Whether the set holds no limit.
    #[inline]
    pub fn is_empty(self) -> bool {
        self == Self::default()
    }

    /// The name of each limit in the set.
    pub fn names(self) -> impl Iterator<Item = &'static str> {
        [("cpus", self.cpus), ("mem", self.mem), ("processes", self.processes)]
            .into_iter()
            .filter_map(|(name, on)| on.then_some(name))
    }
}

impl FromStr for Enforcement {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let mut set = Self::default();
        for name in text.to_ascii_lowercase().split([',', ';']) {
            match name.trim() {
                "cpus" => set.cpus = true,
                "mem" => set.mem = true,
                "processes" => set.processes = true,
                "none" | "" => {}
                _ => return Err(Invalid::value("limits", text, "use cpus, mem and processes")),
            }
        }
        Ok(set)
    }
}

impl fmt::Display for Enforcement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.names().collect::<Vec<_>>().join(",");
        f.pad(if names.is_empty() { "none" } else { &names })
    }
}
