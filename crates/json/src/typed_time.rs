//! Reads a point in time as people type it.

use allot_model::units::{parse_clock, parse_duration};
use jiff::ZonedDateTime;
use jiff::civil::{Date, DateTime};

const FORMS: &str = "use a time ago such as 7d or 36h, today, yesterday, or a date such as \
                     2026-03-01 or 2026-03-01T14:30";

/// Returns microseconds since 1970. A day stands for its start, and a time without a zone is in the
/// zone of `now`.
pub fn parse_time(text: &str, now: ZonedDateTime) -> Result<u64, String> {
    let text = text.trim().to_ascii_lowercase();
    let local =
        |time: DateTime| Some(time.to_zoned_datetime(now.time_zone().clone()).ok()?.timestamp());
    let start_of = |day: Date| local(day.into());
    let is_date = text.split_once('-').is_some_and(|(year, _)| year.len() == 4);
    let time = match &*text {
        "now" => Some(now.timestamp()),
        "today" => start_of(now.date()),
        "yesterday" => now.date().yesterday().ok().and_then(start_of),
        _ if is_date => (text.parse().ok())
            .or_else(|| local(text.parse().ok()?))
            .or_else(|| start_of(format!("{text}-01").parse().ok()?)),
        // A bare number could be a year, days or seconds.
        _ if text.parse::<f64>().is_ok() => None,
        // `14:30:00` could be a time of day, and `03-01` a date. With `ago` they are durations.
        _ if parse_clock(&text).is_some() && !(text.contains('-') && text.contains(':')) => {
            return Err(format!(
                "{text} could be a duration, a time of day or a date; write a duration as in \
                 '01:30:00 ago', or a whole date as in 2026-03-01T14:30"
            ));
        }
        _ => {
            let ago = parse_duration(text.trim_end_matches("ago").trim_start_matches('-').trim());
            ago.ok().map(|ago| now.timestamp().checked_sub(ago).unwrap_or_default())
        }
    };
    time.map(|it| it.as_microsecond().max(0) as u64).ok_or_else(|| FORMS.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<String, String> {
        // The clocks there went forward on the day before.
        let now = "2026-03-30T10:00[Europe/Berlin]".parse().unwrap();
        parse_time(text, now).map(|it| crate::Timestamp::from_micros(it).to_the_second())
    }

    #[test]
    fn days_are_local_and_spans_count_back_from_now() {
        for (text, time) in [
            ("7d", "2026-03-23T08:00:00Z"),
            (" 90m ago", "2026-03-30T06:30:00Z"),
            ("01:30:00 ago", "2026-03-30T06:30:00Z"),
            ("1-12:00:00", "2026-03-28T20:00:00Z"),
            ("Today", "2026-03-29T22:00:00Z"),
            ("yesterday", "2026-03-28T23:00:00Z"),
            ("2026-03-01", "2026-02-28T23:00:00Z"),
            ("2026-03", "2026-02-28T23:00:00Z"),
            ("2026-03-01 14:30", "2026-03-01T13:30:00Z"),
            ("2026-03-01T14:30:00Z", "2026-03-01T14:30:00Z"),
            ("2026-03-01T14:30:00-05:00", "2026-03-01T19:30:00Z"),
            ("1960-01-01", "1970-01-01T00:00:00Z"),
        ] {
            assert_eq!(read(text).as_deref(), Ok(time), "{text}");
        }
    }

    #[test]
    fn what_could_mean_several_times_is_refused() {
        for text in ["", "7", "2026", "01/03/2026", "2026-02-30", "monday"] {
            assert_eq!(read(text), Err(FORMS.into()), "{text}");
        }
        for text in ["14:30", "14:30:00", "03-01"] {
            assert!(read(text).unwrap_err().contains("a time of day or a date"), "{text}");
        }
    }
}
