//! Reads usage over days or weeks from the archive, and sums it up for the usage page.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allot_model::Time;
use allot_proto::v1::get_usage_request::By;
use allot_proto::v1::{self, ResourceTime};
use axum::http::StatusCode;

use super::Source;
use super::archive::lifetime_since;
use crate::request::PageError;

const DAY_MICROS: u64 = 86_400_000_000;
const MIN_TTL: Duration = Duration::from_secs(10);
const NAMES: usize = 50_000;
/// A plot has this many names, and sums up the others.
const PLOTTED: usize = 5;

/// CPU-hours, GiB-hours of memory and GPU-hours, at the positions `CPUS`, `MEM` and `GPUS`.
pub type Hours = [f64; 3];
pub const CPUS: usize = 0;
pub const MEM: usize = 1;
pub const GPUS: usize = 2;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Per {
    Day,
    Week,
}

impl Per {
    /// The start of each period, and the end of the last, which holds `now`. Days are in UTC, and
    /// weeks begin on Monday.
    fn boundaries(self, now: Time) -> Vec<u64> {
        let today = now.as_micros() / DAY_MICROS;
        let (latest, days, periods) = match self {
            Self::Day => (today, 1, 30),
            // 1970 began on a Thursday.
            Self::Week => (today.saturating_sub((today + 3) % 7), 7, 26),
        };
        let first = latest.saturating_sub((periods - 1) * days);
        (0..=periods).map(|period| (first + period * days) * DAY_MICROS).collect()
    }
}

/// What one role, principal, job or agent has used in all the periods.
#[derive(Default)]
pub struct Account {
    pub name: String,
    /// For a job, its owner.
    pub principal: String,
    pub tasks: f64,
    pub allocated: Hours,
    pub overhead: Hours,
    pub lost: Hours,
    pub measured: Hours,
    allocated_to_measured: Hours,
}

/// A part of each bar of a plot: an account's position in `accounts`, or `None` for all the others,
/// and its hours in each period.
pub type Series = (Option<usize>, Vec<f64>);

pub struct Accounts {
    /// The start of each period.
    pub starts: Vec<Time>,
    /// Most CPU-hours first.
    pub accounts: Vec<Account>,
    /// One for each kind of [`Hours`]. It is empty if there are no such hours.
    pub plots: [Vec<Series>; 3],
}

fn hours(time: Option<ResourceTime>) -> Hours {
    let time = time.unwrap_or_default();
    let gpus = time.custom.get("gpus").copied().unwrap_or_default();
    // The archive's sums have rounding errors, far below a microsecond.
    [time.cpus, time.mem / (1u64 << 30) as f64, gpus]
        .map(|seconds| if seconds > 1e-6 { seconds / 3600.0 } else { 0.0 })
}

fn add(sum: &mut Hours, more: Hours) {
    sum.iter_mut().zip(more).for_each(|(sum, more)| *sum += more);
}

impl Account {
    /// Returns the allocated hours that it has added.
    fn add(&mut self, usage: v1::Usage) -> Hours {
        let allocated = hours(usage.allocated);
        self.tasks += usage.tasks;
        add(&mut self.allocated, allocated);
        add(&mut self.overhead, hours(usage.overhead));
        add(&mut self.lost, hours(usage.lost));
        add(&mut self.measured, hours(usage.measured));
        add(&mut self.allocated_to_measured, hours(usage.allocated_to_measured));
        allocated
    }

    /// What its measured tasks used, as a fraction of what they held.
    pub fn efficiency(&self, kind: usize) -> Option<f64> {
        let held = self.allocated_to_measured[kind];
        (held > 0.0).then(|| self.measured[kind] / held)
    }
}

/// An account, and its allocated hours in the periods that have any, by the period's number.
type Ledger = (Account, Vec<(usize, Hours)>);

fn plot(ledgers: &[Ledger], kind: usize, periods: usize) -> Vec<Series> {
    let total = |at: usize| ledgers[at].0.allocated[kind];
    let mut ranked: Vec<_> = (0..ledgers.len()).filter(|&at| total(at) > 0.0).collect();
    ranked.sort_by(|&a, &b| total(b).total_cmp(&total(a)));
    let mut plot = Vec::new();
    for (rank, at) in ranked.into_iter().enumerate() {
        if rank <= PLOTTED {
            plot.push(((rank < PLOTTED).then_some(at), vec![0.0; periods]));
        }
        for (period, hours) in &ledgers[at].1 {
            plot[rank.min(PLOTTED)].1[*period] += hours[kind];
        }
    }
    plot
}

impl Source {
    pub async fn accounts(&self, by: By, per: Per) -> Result<Arc<Accounts>, PageError> {
        let make = |_| async {
            let began = Instant::now();
            let boundaries = per.boundaries(self.now().await?);
            let mut ledgers = self.ledgers(by, &boundaries).await?;
            ledgers.sort_by(|a, b| b.0.allocated[CPUS].total_cmp(&a.0.allocated[CPUS]));
            let periods = boundaries.len() - 1;
            let accounts = Accounts {
                starts: boundaries.into_iter().take(periods).map(Time::from_micros).collect(),
                plots: [CPUS, MEM, GPUS].map(|kind| plot(&ledgers, kind, periods)),
                accounts: ledgers.into_iter().map(|it| it.0).collect(),
            };
            Ok((accounts, lifetime_since(began).max(MIN_TTL)))
        };
        self.caches.accounts.get((by, per), make).await
    }

    async fn ledgers(&self, by: By, boundaries: &[u64]) -> Result<Vec<Ledger>, PageError> {
        let archive = self.archive()?;
        let mut ledgers = BTreeMap::<_, Ledger>::new();
        let mut next = Some(String::new());
        while let Some(page_token) = next {
            let boundaries_unix_micros = boundaries.into();
            let request = v1::GetUsageRequest { by: by.into(), boundaries_unix_micros, page_token };
            let page = archive.usage(request).await?;
            for row in page.rows {
                let starts = &boundaries[..boundaries.len() - 1];
                let Ok(period) = starts.binary_search(&row.since_unix_micros) else { continue };
                let (account, periods) = ledgers.entry((row.name, row.principal)).or_default();
                periods.push((period, account.add(row.usage.unwrap_or_default())));
            }
            if ledgers.len() > NAMES {
                let why = format!("this page sums up at most {NAMES} names; use 'allot usage'");
                return Err(PageError::new(StatusCode::UNPROCESSABLE_ENTITY, why));
            }
            next = allot_json::non_empty(page.next_page_token);
        }
        let named = ledgers.into_iter().map(|((name, principal), (account, periods))| {
            (Account { name, principal, ..account }, periods)
        });
        Ok(named.collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::html::format::date;

    #[test]
    fn the_last_period_holds_now_and_weeks_begin_on_monday() {
        // Sunday, 2026-03-01, at 23:00.
        let now = Time::from_micros(1_772_406_000_000_000);
        let ends = |per: Per| {
            let all = per.boundaries(now);
            [all[0], all[all.len() - 1]].map(|it| date(Time::from_micros(it)))
        };
        assert_eq!(ends(Per::Day), ["2026-01-31", "2026-03-02"]);
        assert_eq!(ends(Per::Week), ["2025-09-01", "2026-03-02"]);
    }

    #[test]
    fn a_plot_names_the_largest_and_sums_up_the_others() {
        let ledger = |cpus: u8| {
            let allocated = [cpus.into(), 0.0, 0.0];
            (Account { allocated, ..Account::default() }, vec![(1, allocated)])
        };
        let ledgers = [1, 2, 3, 4, 5, 6, 7].map(ledger);
        let cpus = plot(&ledgers, CPUS, 2);
        assert_eq!(cpus[0], (Some(6), vec![0.0, 7.0]));
        assert_eq!(cpus[5..], [(None, vec![0.0, 3.0])]);
        assert!(plot(&ledgers, GPUS, 2).is_empty());
    }
}
