//! The bounds on traces and lists of agents.

use std::time::Duration;

const YEAR: u64 = 365 * 24 * 3600;

/// Tasks in one trace.
pub const TASKS: u64 = 20_000_000;
/// Tenants in one trace.
pub const TENANTS: usize = 10_000;
/// Agents in one list.
pub const AGENTS: u64 = 1_000_000;
/// Bytes in one file.
pub const FILE_BYTES: u64 = 2 << 30;
/// Bytes in one line of a table or of SWF.
pub const LINE_BYTES: usize = 1 << 20;
/// How far a time may lie from zero. Seconds since 1970 are within it, and milliseconds are not.
pub const TIME: Duration = Duration::from_secs(10_000_000_000);
/// How long one task may run.
pub const DURATION: Duration = Duration::from_secs(10 * YEAR);
/// How long all tasks may run together. One after another, they still fit the virtual clock.
pub const TOTAL_DURATION: Duration = Duration::from_secs(250_000 * YEAR);
