//! Ids, times and amounts as sacct writes them. `None` stands for a value that Slurm did not know.
//!
//! Errors give only the cause. The caller adds the file, line and column.

use std::time::{Duration, UNIX_EPOCH};

use allot_model::units::parse_size;

use crate::trace::limits;
use crate::trace::number::{self, SECONDS};

pub(super) fn job_id(text: &str) -> Result<String, &'static str> {
    if text.starts_with(|c: char| c.is_ascii_digit()) {
        Ok(text.into())
    } else {
        Err("expected a job id, such as 123, 123_4 or 123.batch")
    }
}

/// Microseconds since 1970. A date names no time zone, so it is read as UTC.
pub(super) fn time(text: &str) -> Result<Option<i64>, String> {
    if text.eq_ignore_ascii_case("Unknown") || text.eq_ignore_ascii_case("None") {
        return Ok(None);
    }
    if text.bytes().all(|byte| byte.is_ascii_digit()) {
        return SECONDS.time(text).map(Some);
    }
    let date = humantime::parse_rfc3339_weak(text).ok();
    let since_1970 = date.and_then(|date| date.duration_since(UNIX_EPOCH).ok());
    match since_1970.filter(|&span| span <= limits::TIME) {
        Some(span) => Ok(Some(span.as_micros() as i64)),
        None => Err("expected a time such as 2024-03-01T09:30:00, or seconds since 1970; run \
                     sacct with SLURM_TIME_FORMAT=%s"
            .into()),
    }
}

/// Reads `[DAYS-][HOURS:]MINUTES:SECONDS`.
pub(super) fn elapsed(text: &str) -> Result<Option<Duration>, String> {
    if text == "INVALID" {
        return Ok(None);
    }
    let malformed = || "expected a duration such as 00:05:30 or 1-00:00:00".to_string();
    let (days, clock) = text.split_once('-').unwrap_or(("0", text));
    let parts = match clock.split(':').collect::<Vec<_>>()[..] {
        [hours, minutes, seconds] => [days, hours, minutes, seconds],
        [minutes, seconds] if clock == text => [days, "0", minutes, seconds],
        _ => return Err(malformed()),
    };
    let mut total = Duration::ZERO;
    for (part, seconds) in parts.into_iter().zip([24 * 3600, 3600, 60, 1]) {
        total += SECONDS.duration(part).map_err(|_| malformed())? * seconds;
    }
    if total > limits::DURATION {
        return Err(format!("expected at most {} seconds", limits::DURATION.as_secs()));
    }
    Ok(Some(total))
}

/// Reads a number of CPUs, nodes or GPUs, where `1.50K` is 1536. Zero is treated as unknown.
pub(super) fn count(text: &str) -> Result<Option<u64>, String> {
    let count = if text.ends_with(['K', 'M']) {
        number::count(&parse_size(text)?.to_string(), limits::TASKS)?
    } else {
        number::count(text, limits::TASKS)?
    };
    Ok(Some(count).filter(|&count| count > 0))
}

/// Reads a size. Slurm writes `0` for all of a node's memory, and the unit `?` for a value that
/// was not set.
pub(super) fn bytes(text: &str) -> Result<Option<u64>, String> {
    if text.ends_with('?') {
        return Ok(None);
    }
    Ok(Some(parse_size(text)?).filter(|&bytes| bytes > 0))
}
