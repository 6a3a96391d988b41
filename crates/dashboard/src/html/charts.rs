//! Bars and lines, as SVG with attributes: the content security policy allows no inline style.

use std::fmt::Write;
use std::time::Duration;

use allot_core::views::Capacity;
use allot_model::{Quantities, ResourceName, Time};
use maud::{Markup, html};

use super::components::empty;
use super::format::{amount, fraction, hours, percent, span};

/// The time spans of a line chart, in minutes. A chart uses the shortest that holds its samples.
const SPANS: [u64; 5] = [2, 4, 10, 30, 60];
/// The tops of a line chart's y axis. A chart uses the lowest that holds its values.
const TOPS: [f64; 6] = [0.02, 0.1, 0.2, 0.4, 0.6, 1.0];

fn along(fraction: f64) -> String {
    format!("{:.2}%", fraction.clamp(0.0, 1.0) * 100.0)
}

/// The fill patterns that tell the parts of a bar apart without colour. Include them once per page.
fn patterns() -> Markup {
    html! {
        svg.defs aria-hidden="true" { defs {
            pattern #stripes width="6" height="6" patternUnits="userSpaceOnUse"
                patternTransform="rotate(45)" {
                rect.ground width="6" height="6" {} rect.ink width="3" height="6" {}
            }
            pattern #bars width="4" height="4" patternUnits="userSpaceOnUse" {
                rect.ground width="4" height="4" {} rect.ink width="1" height="4" {}
            }
            pattern #dots width="5" height="5" patternUnits="userSpaceOnUse" {
                rect.ground width="5" height="5" {} circle.ink cx="2.5" cy="2.5" r="1.5" {}
            }
        } }
    }
}

/// Each resource as one bar, with the figures of its parts under it.
pub fn capacity(capacity: &Capacity, stranded: &Quantities) -> Markup {
    let Capacity { total, used, overhead, offered, earmarked, free, closed, overcommitted } =
        capacity;
    let parts = [
        ("used", used),
        ("overhead", overhead),
        ("offered", offered),
        ("earmarked", earmarked),
        ("free", free),
        ("closed", closed),
    ];
    let is_listed = |part: &(&str, &Quantities)| part.0 != "closed" || !closed.is_empty();
    let fill = |class: &str| (class == "closed").then_some("url(#bars)");
    // Every full agent has spare disk and ports, so those do not count as stranded. `stranded` was
    // read at another moment than `free`, so it is capped by that.
    let is_scarce = |name: &ResourceName| !matches!(name, ResourceName::Disk | ResourceName::Ports);
    let stranded =
        stranded.least(free).map(|name, amount| if is_scarce(name) { amount } else { 0 });
    let resource = |name: &ResourceName, all: u64| {
        let mut left = 0.0;
        let pieces = parts.map(|(class, part)| {
            let width = fraction(part.get(name), all);
            left += width;
            (class, left - width, width)
        });
        let stranded = stranded.get(name);
        let lost = fraction(stranded, all);
        let free_end = 1.0 - fraction(closed.get(name), all);
        html! {
            .resource data-key=(name) {
                h3 { (name) }
                p.headline {
                    b {
                        (percent(fraction(used.get(name) + overhead.get(name), all)))
                    } span.quiet {
                        " used of " (amount(name, all))
                        @if overhead.get(name) > 0 { ", with overhead" }
                    }
                }
                svg.stack aria-hidden="true" {
                    @for (class, left, width) in pieces {
                        rect class=(class) fill=[fill(class)] x=(along(left)) width=(along(width))
                            height="100%" {}
                    }
                    rect.stranded x=(along(free_end - lost)) width=(along(lost)) y="80%" height="20%" {}
                }
                ul.legend {
                    @for (class, part) in parts.into_iter().filter(is_listed) {
                        li.zero[part.get(name) == 0] {
                            svg.swatch aria-hidden="true" {
                                rect class=(class) fill=[fill(class)] width="100%" height="100%" {}
                            }
                            b { (amount(name, part.get(name))) } " " (class)
                        }
                    }
                    @if stranded > 0 {
                        li.caveat {
                            svg.swatch aria-hidden="true" {
                                rect.free width="100%" height="100%" {}
                                rect.stranded y="70%" width="100%" height="30%" {}
                            }
                            b { (amount(name, stranded)) } " of that stranded"
                        }
                    }
                    @if overcommitted.get(name) > 0 {
                        li.caveat title="The overhead of Mesos tasks, which is outside the bar" {
                            "+ " b { (amount(name, overcommitted.get(name))) } " overcommitted"
                        }
                    }
                }
            }
        }
    };
    html! {
        (patterns())
        .resources { @for (name, all) in total.iter() { (resource(name, all)) } }
        @if !stranded.is_empty() {
            p.footnote {
                "Stranded: free, but reserved for one role, or on an agent that has no cpus or \
                 memory left."
            }
        }
        @if !closed.is_empty() {
            p.footnote {
                "Closed: unused, on an agent that is cordoned, drained, set aside or not \
                 connected. Shares leave it out."
            }
        }
    }
}

/// A fraction as a bar and a percentage. `mark` draws a second fraction to compare it with.
pub fn meter(value: f64, mark: Option<f64>) -> Markup {
    html! {
        span.meter {
            svg aria-hidden="true" {
                rect.free y="25%" width="100%" height="50%" rx="2" {}
                rect.used y="25%" width=(along(value)) height="50%" rx="2" {}
                @if let Some(mark) = mark {
                    line.mark x1=(along(mark)) x2=(along(mark)) y2="100%" {}
                }
            }
            span { (percent(value)) }
        }
    }
}

/// The legend's sample of line number `index`.
pub fn line_sample(index: usize) -> Markup {
    html! {
        svg.sample aria-hidden="true" {
            line class={ "line s" (index) } x2="100%" y1="50%" y2="50%" {}
        }
    }
}

/// A line's name and its points, oldest first. The line has a gap where a value is `None`.
pub type Line = (String, Vec<(Time, Option<f64>)>);

pub fn lines(lines: &[Line], now: Time) -> Markup {
    let points = || lines.iter().flat_map(|(_, points)| points);
    let Some(first) = points().map(|it| it.0).min() else {
        return empty("No role has tasks or demand.");
    };
    let mut spans = SPANS.into_iter().map(|minutes| Duration::from_secs(minutes * 60));
    let width = spans.find(|&it| now.since(first) <= it).unwrap_or(Duration::from_secs(3600));
    let highest = points().filter_map(|it| it.1).fold(0.0, f64::max);
    let top = TOPS.into_iter().find(|&it| highest <= it).unwrap_or(1.0);
    let path = |points: &[(Time, Option<f64>)]| {
        let mut path = String::new();
        let mut pen = 'M';
        for &(time, value) in points.iter().filter(|it| now.since(it.0) <= width) {
            let Some(value) = value else {
                pen = 'M';
                continue;
            };
            let x = 1000.0 * (1.0 - now.since(time).div_duration_f64(width));
            let _ = write!(path, "{pen}{x:.0} {:.0}", 1000.0 * (1.0 - (value / top).min(1.0)));
            pen = 'L';
        }
        path
    };
    let names: Vec<_> = lines.iter().map(|it| it.0.as_str()).collect();
    html! {
        figure.chart {
            .y aria-hidden="true" {
                @for part in [1.0, 0.5, 0.0] { span { (percent(top * part)) } }
            }
            svg viewBox="0 0 1000 1000" preserveAspectRatio="none" role="img"
                aria-label={ (names.join(", ")) " over the last " (span(width)) } {
                path.rule d="M0 0H1000M0 500H1000M0 1000H1000" {}
                @for (index, (_, points)) in lines.iter().enumerate().rev() {
                    path class={ "line s" (index) } d=(path(points)) {}
                }
            }
            .x aria-hidden="true" {
                span { (span(width)) " ago" } span { (span(width / 2)) " ago" } span { "now" }
            }
            figcaption {
                ul.legend {
                    @for (index, name) in names.iter().enumerate() {
                        li { (line_sample(index)) (name) }
                    }
                }
            }
        }
    }
}

/// The top of a bar chart's y axis: the lowest of 1, 2, 4, 6 and 10 times a power of ten that fits.
fn round_up(highest: f64) -> f64 {
    let power = 10f64.powf(highest.max(0.001).log10().floor());
    let mut tops = [1.0, 2.0, 4.0, 6.0].into_iter().map(|it| it * power);
    tops.find(|&it| highest <= it).unwrap_or(10.0 * power)
}

/// A stacked bar for each period. Each of up to six parts has a name and its hours in each period.
/// The first part is at the bottom.
pub fn bars(periods: &[String], parts: &[(String, &[f64])], unit: &str) -> Markup {
    let sum = |parts: &[(String, &[f64])], period: usize| -> f64 {
        parts.iter().filter_map(|it| it.1.get(period)).sum()
    };
    let top = round_up((0..periods.len()).map(|period| sum(parts, period)).fold(0.0, f64::max));
    let width = 1.0 / periods.len() as f64;
    let piece = |index: usize, period: usize, amount: f64| {
        let name = &parts[index].0;
        html! {
            rect class={ "piece p" (index) } width=(along(0.8 * width)) height=(along(amount / top))
                x=(along((period as f64 + 0.1) * width))
                y=(along(1.0 - sum(&parts[..=index], period) / top)) {
                title { (periods[period]) ", " (name) ": " (hours(amount)) " " (unit) }
            }
        }
    };
    let marks = [periods.first(), periods.get(periods.len() / 2), periods.last()];
    html! {
        figure.chart.bars {
            .y aria-hidden="true" { @for part in [1.0, 0.5, 0.0] { span { (hours(top * part)) } } }
            svg role="img" aria-label={ (unit) " in each period; the legend has the totals" } {
                @for y in ["0", "50%", "100%"] { line.rule x2="100%" y1=(y) y2=(y) {} }
                @for (index, (_, amounts)) in parts.iter().enumerate() {
                    @for (period, &amount) in amounts.iter().enumerate().take(periods.len()) {
                        @if amount > 0.0 { (piece(index, period, amount)) }
                    }
                }
            }
            .x aria-hidden="true" { @for mark in marks.into_iter().flatten() { span { (mark) } } }
            figcaption {
                ul.legend {
                    @for (index, (name, amounts)) in parts.iter().enumerate() {
                        li {
                            svg.swatch aria-hidden="true" {
                                rect class={ "p" (index) } width="100%" height="100%" {}
                            }
                            (name) " " b { (hours(amounts.iter().sum())) }
                        }
                    }
                }
            }
        }
    }
}
