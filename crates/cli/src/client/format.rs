//! Numbers, spans, moments and states as the commands show them.

use std::fmt::Display;
use std::time::{Duration, SystemTime};

use allot_model::units::format_size_rounded;
use serde::Serialize;

/// `TASK_STATE_RUNNING` becomes `running`. A value newer than this program is `unknown`.
pub fn enum_word(name: &str, prefix: &str) -> String {
    match name.trim_start_matches(prefix) {
        "UNSPECIFIED" => "unknown".into(),
        word => word.to_ascii_lowercase(),
    }
}

/// A share from 0 to 1, as in `12.5%`.
pub fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}

/// The API leaves a text empty where JSON has `null`.
pub fn non_empty(text: String) -> Option<String> {
    Some(text).filter(|it| !it.is_empty())
}

pub fn size(bytes: Option<u64>) -> String {
    bytes.map(format_size_rounded).unwrap_or_default()
}

pub fn count(number: Option<impl Display>) -> String {
    number.map(|number| number.to_string()).unwrap_or_default()
}

/// `1 task`, `2 tasks`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// CPU time, which keeps its hundredths for the first minute.
pub fn time_used(seconds: Option<f64>) -> String {
    let text =
        |seconds| if seconds < 60.0 { format!("{seconds:.2}s") } else { brief_seconds(seconds) };
    seconds.map(text).unwrap_or_default()
}

pub fn seconds(millis: u64) -> f64 {
    millis as f64 / 1000.0
}

pub fn brief_seconds(seconds: f64) -> String {
    brief(Duration::from_secs_f64(seconds))
}

/// A duration in its two largest units, such as `3m12s`.
pub fn brief(span: Duration) -> String {
    match span.as_secs() {
        0 => format!("{}ms", span.as_millis()),
        s @ ..60 => format!("{s}s"),
        s @ ..3600 => format!("{}m{:02}s", s / 60, s % 60),
        s @ ..86400 => format!("{}h{:02}m", s / 3600, s % 3600 / 60),
        s => format!("{}d{:02}h", s / 86400, s % 86400 / 3600),
    }
}

/// A moment, which JSON shows in RFC 3339.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp(SystemTime);

impl Timestamp {
    pub fn from_micros(micros: u64) -> Self {
        // RFC 3339 ends with the year 9999, and an agent's clock may say anything.
        const LAST: u64 = 253_402_300_799_000_000;
        Self(SystemTime::UNIX_EPOCH + Duration::from_micros(micros.min(LAST)))
    }

    pub fn age(self) -> String {
        brief(self.0.elapsed().unwrap_or_default())
    }

    /// How far in the future it lies, if it does.
    pub fn ahead(self) -> Option<Duration> {
        self.0.duration_since(SystemTime::now()).ok()
    }

    pub fn to_the_second(self) -> String {
        humantime::format_rfc3339_seconds(self.0).to_string()
    }

    pub fn with_age(self) -> String {
        format!("{} ({} ago)", self.to_the_second(), self.age())
    }
}

impl Serialize for Timestamp {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&humantime::format_rfc3339_micros(self.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_keep_two_units() {
        let spans = [250, 59_999, 192_000, 3_660_000, 90_000_000].map(Duration::from_millis);
        assert_eq!(spans.map(brief), ["250ms", "59s", "3m12s", "1h01m", "1d01h"]);
    }

    #[test]
    fn any_moment_can_be_written() {
        let json = serde_json::to_string(&Timestamp::from_micros(u64::MAX)).unwrap();
        assert_eq!(json, "\"9999-12-31T23:59:59.000000Z\"");
    }
}
