//! Tasks' processes: the supervisor, and the one path that starts or enters a task.

pub(crate) mod cgroups;
pub(crate) mod containment;
pub(crate) mod fetcher;
pub(crate) mod start;
pub(crate) mod supervisor;
pub(crate) mod usage;
