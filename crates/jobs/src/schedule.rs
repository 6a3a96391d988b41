//! When a cron job is due.

use allot_sdk::{Invalid, Time, suggestion};
use croner::Cron;
use croner::parser::{CronParser, FixedTimeRule, Year};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime};

use crate::spec::flaw;

const SCHEDULE_BYTES: usize = 200;

#[derive(Clone, Debug)]
pub struct Schedule {
    cron: Cron,
    zone: TimeZone,
}

impl Schedule {
    pub fn read(schedule: &str, zone: &str) -> Result<Self, Invalid> {
        let zone = if zone.is_empty() { "UTC" } else { zone };
        let zone = TimeZone::get(zone).map_err(|_| {
            let names: Vec<_> = jiff::tz::db().available().map(|it| it.to_string()).collect();
            let hint = suggestion(zone, names.iter().map(String::as_str));
            flaw(
                "time_zone",
                format!(
                    "{:?} is no IANA zone; {}",
                    cut(zone),
                    hint.unwrap_or("write one like \"Europe/Berlin\"".into())
                ),
            )
        })?;
        let refuse = |why: &str| {
            let form =
                "write minute, hour, day, month and weekday, as in \"30 2 * * mon-fri\", or @daily";
            flaw("schedule", format!("{:?} {why}; {form}", cut(schedule)))
        };
        if schedule.len() > SCHEDULE_BYTES {
            return Err(refuse("is too long"));
        }
        let parser = CronParser::builder()
            .year(Year::Disallowed)
            .fixed_time_rule(FixedTimeRule::NoWildcard)
            .build();
        let cron = parser.parse(schedule).map_err(|why| {
            refuse(&format!("is no schedule ({})", why.to_string().trim_end_matches('.')))
        })?;
        let schedule = Self { cron, zone };
        schedule.next_after(Time::default()).map(|_| schedule).ok_or_else(|| refuse("never comes"))
    }

    pub fn next_after(&self, time: Time) -> Option<Time> {
        unzoned(&self.cron.find_next_occurrence(&self.zoned(time)?, false).ok()?)
    }

    /// Schedules know no fractions of a second.
    fn zoned(&self, time: Time) -> Option<ZonedDateTime> {
        let seconds = (time.as_micros() / 1_000_000).try_into().ok()?;
        Some(Timestamp::from_second(seconds).ok()?.to_zoned_datetime(self.zone.clone()))
    }
}

fn cut(text: &str) -> &str {
    &text[..text.floor_char_boundary(80)]
}

fn unzoned(time: &ZonedDateTime) -> Option<Time> {
    Some(Time::from_micros(u64::try_from(time.timestamp().as_second()).ok()? * 1_000_000))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The next three times, in UTC without the year.
    fn next(schedule: &str, from: &str) -> String {
        let schedule = Schedule::read(schedule, "europe/berlin").unwrap();
        let from =
            Time::from_micros(from.parse::<Timestamp>().unwrap().as_second() as u64 * 1_000_000);
        let times =
            std::iter::successors(Some(from), |&time| schedule.next_after(time)).skip(1).take(3);
        let text = |time: Time| {
            Timestamp::from_second(time.as_micros() as i64 / 1_000_000).unwrap().to_string()
        };
        times.map(|time| text(time)[5..16].to_string()).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_fixed_time_runs_once_on_the_days_when_clocks_change() {
        assert_eq!(
            next("30 2 * * *", "2027-03-27T00:00:00Z"),
            "03-27T01:30 03-28T01:00 03-29T00:30"
        );
        assert_eq!(
            next("30 2 * * *", "2027-10-30T00:00:00Z"),
            "10-30T00:30 10-31T00:30 11-01T01:30"
        );
    }

    #[test]
    fn an_interval_keeps_its_pace_through_both_changes() {
        assert_eq!(
            next("30 * * * *", "2027-03-28T00:00:00Z"),
            "03-28T00:30 03-28T01:30 03-28T02:30"
        );
        assert_eq!(
            next("30 * * * *", "2027-10-31T00:00:00Z"),
            "10-31T00:30 10-31T01:30 10-31T02:30"
        );
    }

    #[test]
    fn a_bad_schedule_or_zone_is_named_with_its_remedy() {
        let error = |schedule, zone| Schedule::read(schedule, zone).unwrap_err().to_string();
        assert!(error("61 * * * *", "").starts_with("schedule: \"61 * * * *\" is no schedule"));
        assert!(error("0 0 30 2 *", "").starts_with("schedule: \"0 0 30 2 *\""));
        assert!(error("@daily", "Europe/Berlim").ends_with("did you mean \"Europe/Berlin\"?"));
    }
}
