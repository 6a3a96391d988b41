//! Tasks' processes: the supervisor, cgroups, containment, and the code that starts a process.

pub(crate) mod cgroups;
pub(crate) mod containment;
pub(crate) mod fetcher;
pub(crate) mod output_writer;
pub(crate) mod start;
pub(crate) mod stdin;
pub(crate) mod supervisor;
pub(crate) mod usage;
