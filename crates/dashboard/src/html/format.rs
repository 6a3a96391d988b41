//! Formats numbers, durations and names for the pages.

use std::fmt::{Debug, Display};
use std::time::Duration;

use allot_json::Timestamp;
use allot_model::{Quantities, ResourceName, Time, display, units};
use maud::{Markup, html};

/// `12345.6` as `12,345.6`.
pub fn number(plain: impl Display) -> String {
    let mut text = plain.to_string();
    let mut at = text.find(|it: char| !it.is_ascii_digit()).unwrap_or(text.len());
    while at > 3 {
        at -= 3;
        text.insert(at, ',');
    }
    text
}

/// `1 task`, `2 tasks`.
pub fn count(how_many: impl Display, noun: &str) -> String {
    display::counted(number(how_many), noun)
}

/// A percentage. Only exactly 0 and 1 are shown as 0% and 100%.
pub fn percent(fraction: f64) -> String {
    match fraction * 100.0 {
        it if it > 0.0 && it < 0.1 => "<0.1%".into(),
        it if it > 0.0 && it < 0.95 => format!("{it:.1}%"),
        it if it > 99.0 && it < 100.0 => "99%".into(),
        it => format!("{it:.0}%"),
    }
}

pub fn fraction(part: u64, whole: u64) -> f64 {
    part as f64 / whole.max(1) as f64
}

/// An amount of CPU-hours or the like. The smaller it is, the more decimals it has.
pub fn hours(amount: f64) -> String {
    let decimals = match amount {
        ..=0.0 => return "0".into(),
        ..0.0001 => return "<0.0001".into(),
        ..0.1 => 4,
        ..10.0 => 2,
        ..1000.0 => 1,
        _ => 0,
    };
    number(format!("{amount:.decimals$}"))
}

pub fn size(bytes: u64) -> String {
    let text = units::format_size_rounded(bytes);
    let (digits, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    format!("{digits}\u{a0}{unit}")
}

pub fn amount(name: &ResourceName, amount: u64) -> String {
    match name {
        ResourceName::Mem | ResourceName::Disk if amount > 0 => size(amount),
        ResourceName::Mem | ResourceName::Disk => "0".into(),
        _ => number(name.format_rounded(amount)),
    }
}

/// `2 cpus · 4 GiB mem`, or a dash for nothing.
pub fn amounts(all: &Quantities) -> Markup {
    amount_list(all.iter())
}

pub fn amount_list<'a>(all: impl Iterator<Item = (&'a ResourceName, u64)>) -> Markup {
    let mut all = all.enumerate().peekable();
    html! {
        @if all.peek().is_none() { (dash()) }
        @for (index, (name, it)) in all {
            @if index > 0 { " " }
            span.amount { (amount(name, it)) " " span.quiet { (name) } }
        }
    }
}

/// Its GPUs as a further line of a cell, where a narrow screen hides the column of resources.
pub fn gpus_on_narrow(all: &Quantities) -> Markup {
    let gpus = all.iter().filter(|it| *it.0 == ResourceName::gpus());
    html! { @if all.get(&ResourceName::gpus()) > 0 { div.narrow { (amount_list(gpus)) } } }
}

pub fn dash() -> Markup {
    html! { span.dash { "–" } }
}

/// A count for a table, with a dash for zero.
pub fn count_or_dash(how_many: u64) -> Markup {
    if how_many == 0 {
        dash()
    } else {
        html! { (number(how_many)) }
    }
}

/// A duration in its two largest units.
pub fn span(span: Duration) -> String {
    let pair = |large, large_unit, small, small_unit| match small {
        0 => format!("{large}{large_unit}"),
        _ => format!("{large}{large_unit}\u{a0}{small}{small_unit}"),
    };
    match span.as_secs() {
        0 => "<1s".into(),
        it @ ..60 => format!("{it}s"),
        it @ ..3600 => pair(it / 60, "m", it % 60, "s"),
        it @ ..86_400 => pair(it / 3600, "h", it % 3600 / 60, "m"),
        it => pair(it / 86_400, "d", it % 86_400 / 3600, "h"),
    }
}

fn stamp(time: Time) -> String {
    Timestamp::from_micros(time.as_micros()).to_the_second()
}

/// `2026-03-01`, in UTC.
pub fn date(time: Time) -> String {
    stamp(time)[..10].into()
}

/// `3m ago` or `in 3m`.
pub fn ago(time: Time, now: Time) -> Markup {
    let stamp = stamp(time);
    html! {
        time datetime=(stamp) title=(stamp) {
            @if time.since(now).as_secs() > 0 { "in " (span(time.since(now))) }
            @else if now.since(time).as_secs() > 0 { (span(now.since(time))) " ago" }
            @else { "now" }
        }
    }
}

/// A time of day in UTC, with the date unless that is today. The script makes it local.
pub fn clock(time: Time, now: Time) -> Markup {
    let today = stamp(now);
    let stamp = stamp(time);
    let date = &stamp[..10];
    let clock = &stamp[11..19];
    html! {
        time.clock datetime=(stamp) title=(stamp) { @if !today.starts_with(date) { (date) " " } (clock) }
    }
}

/// `out_of_memory` as `out of memory`.
pub fn spaced(word: impl Display) -> String {
    word.to_string().replace('_', " ")
}

/// `RollingBack` as `rolling back`.
pub fn variant(variant: impl Debug) -> String {
    let name = format!("{variant:?}");
    let name: String = name
        .chars()
        .flat_map(|it| it.is_uppercase().then_some(' ').into_iter().chain([it]))
        .collect();
    name.trim_start().to_lowercase()
}

/// Gives one of the master's messages a capital letter and a full stop.
pub fn sentence(message: &str) -> String {
    let mut rest = message.trim_end_matches('.').chars();
    let first = rest.next();
    first.into_iter().flat_map(char::to_uppercase).chain(rest).chain(first.map(|_| '.')).collect()
}

/// Sorts `node-2` before `node-10`.
pub fn natural_key(name: &str) -> Vec<u8> {
    let mut key = Vec::with_capacity(name.len() + 4);
    for run in name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()) {
        if run[0].is_ascii_digit() {
            key.extend([b'0', run.len() as u8]);
        }
        key.extend(run);
    }
    key
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_little_is_never_shown_as_nothing_nor_nearly_all_as_all() {
        let shown = [0.0, 0.00001, 0.004, 0.126, 0.9999, 1.0, 1.5].map(percent);
        assert_eq!(shown, ["0%", "<0.1%", "0.4%", "13%", "99%", "100%", "150%"]);
    }

    #[test]
    fn numbers_spans_and_names_read_as_people_write_them() {
        assert_eq!(["999", "1000", "1234567.125"].map(number), ["999", "1,000", "1,234,567.125"]);
        let spans = [0, 59, 60, 3725, 90_000].map(|it| span(Duration::from_secs(it)));
        assert_eq!(spans, ["<1s", "59s", "1m", "1h\u{a0}2m", "1d\u{a0}1h"]);
        let amounts = [0.0, 1e-5, 0.00123, 2.5, 12_345.6].map(hours);
        assert_eq!(amounts, ["0", "<0.0001", "0.0012", "2.50", "12,346"]);
        let mut names = ["n10", "n2-b", "n2-a", "m100"];
        names.sort_by_key(|it| natural_key(it));
        assert_eq!(names, ["m100", "n2-a", "n2-b", "n10"]);
        assert_eq!(stamp(Time::from_micros(u64::MAX)), "9999-12-31T23:59:59Z");
    }
}
