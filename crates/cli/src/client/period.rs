//! The flags `--since` and `--until`.

use allot_json::Timestamp;
use anyhow::ensure;
use jiff::ZonedDateTime;

/// Microseconds since 1970, from a time as people type it, in the local zone.
pub fn time(text: &str) -> Result<u64, String> {
    allot_json::parse_time(text, ZonedDateTime::now())
}

#[derive(Clone, Copy, clap::Args)]
pub struct Period {
    /// From this time on: 7d, 36h, yesterday, 2026-03-01 or 2026-03-01T14:30, in local time
    #[arg(long, value_name = "TIME", value_parser = time, allow_hyphen_values = true)]
    pub since: Option<u64>,
    /// Up to this time. A day stands for its start
    #[arg(long, value_name = "TIME", value_parser = time, allow_hyphen_values = true)]
    pub until: Option<u64>,
}

impl Period {
    pub fn check(self) -> anyhow::Result<Self> {
        if let Some((since, until)) = self.since.zip(self.until) {
            let [first, last] = [since, until].map(|it| Timestamp::from_micros(it).to_the_second());
            ensure!(since < until, "--since ({first}) must be before --until ({last})");
        }
        Ok(self)
    }
}
