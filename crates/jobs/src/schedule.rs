//! Parses a cron job's schedule, and computes when it is next due.

use allot_sdk::{Invalid, Time, suggestion};
use croner::errors::CronError;
use croner::parser::{CronParser, FixedTimeRule, Year};
use croner::{Cron, JobType};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime};

const SCHEDULE_BYTES: usize = 200;

#[derive(Clone, Debug)]
pub struct Schedule {
    text: String,
    cron: Cron,
    zone: TimeZone,
}

impl Schedule {
    pub fn read(schedule: &str, zone: &str) -> Result<Self, Invalid> {
        let zone = if zone.is_empty() { "UTC" } else { zone };
        let zone = TimeZone::get(zone).map_err(|_| {
            let names: Vec<_> = jiff::tz::db().available().map(|it| it.to_string()).collect();
            let hint = suggestion(zone, names.iter().map(String::as_str));
            Invalid::in_field(
                "time_zone",
                format!(
                    "{:?} is not an IANA time zone; {}",
                    cut(zone),
                    hint.unwrap_or("write one like \"Europe/Berlin\"".into())
                ),
            )
        })?;
        if schedule.len() > SCHEDULE_BYTES {
            return Err(refuse(schedule, "is too long"));
        }
        // Vixie cron looks only at a field's first character, so `*/2` counts as `*` in both of
        // these rules: whether day and weekday must both match, and whether the job runs at fixed
        // times.
        let fields: Vec<_> = schedule.split_whitespace().collect();
        let has_star = |fields: &[&str]| fields.iter().any(|it| it.starts_with(['*', '?']));
        let (needs_both_days, fixed_time_rule) = match fields[..] {
            [ref time @ .., day, _, weekday] if !has_star(time) => {
                (has_star(&[day, weekday]), FixedTimeRule::All)
            }
            [.., day, _, weekday] => (has_star(&[day, weekday]), FixedTimeRule::NoWildcard),
            _ => (false, FixedTimeRule::NoWildcard),
        };
        let parser = CronParser::builder()
            .year(Year::Disallowed)
            .dom_and_dow(needs_both_days)
            .fixed_time_rule(fixed_time_rule)
            .build();
        let cron = parser.parse(schedule).map_err(|why| {
            let why = match why {
                CronError::ComponentError(why)
                | CronError::InvalidPattern(why)
                | CronError::IllegalCharacters(why) => why,
                _ => "it is empty".into(),
            };
            refuse(schedule, &format!("is not a valid schedule ({})", why.trim_end_matches('.')))
        })?;
        Ok(Self { text: schedule.into(), cron, zone })
    }

    pub fn check_that_it_comes(&self) -> Result<(), Invalid> {
        self.next_after(Time::default())
            .map(drop)
            .ok_or_else(|| refuse(&self.text, "never matches a date"))
    }

    /// Whether none of its time fields begins with `*`.
    pub fn is_at_fixed_times(&self) -> bool {
        self.cron.determine_job_type() == JobType::FixedTime
    }

    pub fn next_after(&self, time: Time) -> Option<Time> {
        unzoned(&self.cron.find_next_occurrence(&self.zoned(time)?, false).ok()?)
    }

    /// Rounds down to a whole second.
    fn zoned(&self, time: Time) -> Option<ZonedDateTime> {
        let seconds = (time.as_micros() / 1_000_000).try_into().ok()?;
        Some(Timestamp::from_second(seconds).ok()?.to_zoned_datetime(self.zone.clone()))
    }
}

fn refuse(schedule: &str, why: &str) -> Invalid {
    let form = "write minute (0-59), hour (0-23), day, month and weekday, as in \"30 2 * * mon-fri\", or @daily";
    Invalid::in_field("schedule", format!("{:?} {why}; {form}", cut(schedule)))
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
    fn a_stepped_range_is_a_fixed_time() {
        assert_eq!(
            next("30 0-4/2 * * *", "2027-10-31T00:00:00Z"),
            "10-31T00:30 10-31T03:30 10-31T23:30"
        );
    }

    #[test]
    fn a_day_field_that_begins_with_a_star_narrows_the_other() {
        let from = "2027-01-01T12:00:00Z";
        for schedule in ["0 3 */2 * fri", "0 0 3 */2 * FRI"] {
            assert_eq!(next(schedule, from), "01-15T02:00 01-29T02:00 02-05T02:00");
        }
        assert_eq!(next("0 3 1-31/2 * fri", from), "01-03T02:00 01-05T02:00 01-07T02:00");
        assert_eq!(next("0 3 13 * */5", from), "06-13T01:00 08-13T01:00 02-13T02:00");
    }

    /// Against the test that Vixie cron makes each minute, with each field's values written out.
    #[test]
    fn every_pair_of_day_fields_picks_the_days_that_cron_does() {
        let every = |step| Vec::from_iter((1..=31).step_by(step));
        let days = [
            ("*", every(1)),
            ("*/1", every(1)),
            ("*/2", every(2)),
            ("*/10,15", vec![1, 11, 15, 21, 31]),
            ("15,*/10", vec![1, 11, 15, 21, 31]),
            ("1-31", every(1)),
            ("1-7", Vec::from_iter(1..=7)),
            ("05,31", vec![5, 31]),
        ];
        let weekdays = [
            ("*", Vec::from_iter(0..7)),
            ("*/2", vec![0, 2, 4, 6]),
            ("*/7", vec![0]),
            ("0-7", Vec::from_iter(0..7)),
            ("1-7/2", vec![0, 1, 3, 5]),
            ("5-7", vec![0, 5, 6]),
            ("7", vec![0]),
            ("Mon-wed,SAT", vec![1, 2, 3, 6]),
        ];
        let first: Timestamp = "2027-01-01T03:00:00Z".parse().unwrap();
        let year = (0..365).map(|day| first.as_second() + day * 86_400);
        let time = |seconds: i64| Time::from_micros(seconds as u64 * 1_000_000);
        for (day, day_values) in &days {
            for (weekday, weekday_values) in &weekdays {
                let is_picked = |&seconds: &i64| {
                    let at = Timestamp::from_second(seconds).unwrap();
                    let date = TimeZone::UTC.to_datetime(at).date();
                    let by_day = day_values.contains(&date.day());
                    let by_weekday =
                        weekday_values.contains(&date.weekday().to_sunday_zero_offset());
                    let has_star = day.starts_with('*') || weekday.starts_with('*');
                    let by_both =
                        if has_star { by_day && by_weekday } else { by_day || by_weekday };
                    by_both && date.month() % 2 == 1
                };
                let text = format!("0 3 {day} */2 {weekday}");
                let schedule = Schedule::read(&text, "").unwrap();
                let start = schedule.next_after(time(first.as_second() - 1));
                let found = std::iter::successors(start, |&at| schedule.next_after(at))
                    .take_while(|&at| at < time(first.as_second() + 365 * 86_400));
                let expected = year.clone().filter(is_picked).map(time);
                assert_eq!(Vec::from_iter(found), Vec::from_iter(expected), "{text}");
            }
        }
    }

    #[test]
    fn a_bad_schedule_or_zone_is_named_with_its_remedy() {
        let error = |schedule, zone| {
            let read = Schedule::read(schedule, zone).and_then(|it| it.check_that_it_comes());
            read.unwrap_err().to_string()
        };
        assert!(
            error("61 * * * *", "").starts_with("schedule: \"61 * * * *\" is not a valid schedule")
        );
        assert!(error("0 0 30 2 *", "").starts_with("schedule: \"0 0 30 2 *\""));
        assert!(error("@daily", "Europe/Berlim").ends_with("did you mean \"Europe/Berlin\"?"));
    }
}
