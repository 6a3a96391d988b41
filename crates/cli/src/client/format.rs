//! Formats numbers and durations for tables.

use std::fmt::Display;
use std::time::Duration;

use allot_model::display::brief;
use allot_model::units::format_size_rounded;

/// A share from 0 to 1, as in `12.5%`.
pub fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}

pub fn size(bytes: Option<u64>) -> String {
    bytes.map(format_size_rounded).unwrap_or_default()
}

pub fn or_blank(number: Option<impl Display>) -> String {
    number.map(|number| number.to_string()).unwrap_or_default()
}

/// CPU time, which keeps its hundredths for the first minute.
pub fn time_used(seconds: Option<f64>) -> String {
    let text =
        |seconds| if seconds < 60.0 { format!("{seconds:.2}s") } else { brief_seconds(seconds) };
    seconds.map(text).unwrap_or_default()
}

pub fn brief_seconds(seconds: f64) -> String {
    brief(Duration::from_secs_f64(seconds))
}
