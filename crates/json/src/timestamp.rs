//! Points in time, for JSON and for tables.

use std::time::{Duration, SystemTime};

use allot_model::display::brief;
use serde::Serialize;

/// A point in time. JSON has it in RFC 3339, in UTC and with microseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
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

    /// The time until then, or `None` if it has passed.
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

impl std::fmt::Display for Timestamp {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        humantime::format_rfc3339_micros(self.0).fmt(f)
    }
}

impl Serialize for Timestamp {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_time_can_be_written() {
        let json = serde_json::to_string(&Timestamp::from_micros(u64::MAX)).unwrap();
        assert_eq!(json, "\"9999-12-31T23:59:59.000000Z\"");
    }
}
