//! Line plots in SVG. Lines differ in their dashes as well as their colours.

use maud::{Markup, html};

use super::tables::time;

const WIDTH: f64 = 520.0;
const HEIGHT: f64 = 220.0;
const LEFT: f64 = 52.0;
const RIGHT: f64 = 24.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = 24.0;

pub struct Line {
    pub name: String,
    pub points: Vec<(f64, f64)>,
}

#[derive(Clone, Copy)]
pub enum Axis {
    /// From zero to this many seconds.
    Time(f64),
    /// From a millisecond to this many seconds, by powers of ten.
    LogTime(f64),
    Fraction,
    Count(f64),
}

impl Axis {
    fn end(self) -> f64 {
        match self {
            Self::Time(end) => end.max(1e-3),
            Self::LogTime(end) => 10f64.powf(end.max(1.0).log10().ceil()),
            Self::Fraction => 1.0,
            Self::Count(most) => {
                let step = 10f64.powf((most / 4.0).max(1.0).log10().floor());
                4.0 * step * (most.max(1.0) / 4.0 / step).ceil()
            }
        }
    }

    /// From 0 to 1.
    fn position(self, value: f64) -> f64 {
        match self {
            Self::LogTime(_) => (value.max(1e-3) * 1e3).log10() / (self.end() * 1e3).log10(),
            _ => (value / self.end()).clamp(0.0, 1.0),
        }
    }

    fn ticks(self) -> Vec<(f64, String)> {
        let quarters = (0..=4).map(|quarter| self.end() * f64::from(quarter) / 4.0);
        let tick = |value: f64, label| (self.position(value), label);
        match self {
            Self::Time(_) => {
                quarters.map(|it| tick(it, if it == 0.0 { "0".into() } else { time(it) })).collect()
            }
            Self::LogTime(_) => [1e-3, 1e-2, 0.1, 1.0, 10.0, 120.0, 3600.0, 86400.0, 2_592_000.0]
                .into_iter()
                .filter(|&it| it <= self.end())
                .map(|it| tick(it, time(it)))
                .collect(),
            Self::Fraction => quarters.map(|it| tick(it, format!("{:.0}%", it * 100.0))).collect(),
            Self::Count(_) => quarters.map(|it| tick(it, format!("{it:.0}"))).collect(),
        }
    }
}

pub fn plot(title: &str, across: Axis, up: Axis, lines: &[Line]) -> Markup {
    let x = |position: f64| format!("{:.1}", LEFT + position * (WIDTH - LEFT - RIGHT));
    let y = |position: f64| format!("{:.1}", TOP + (1.0 - position) * (HEIGHT - TOP - BOTTOM));
    let points = |line: &Line| {
        let point = |&(a, b)| format!("{},{}", x(across.position(a)), y(up.position(b)));
        line.points.iter().map(point).collect::<Vec<_>>().join(" ")
    };
    html! {
        figure {
            figcaption { (title) }
            svg viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } role="img" aria-label=(title) {
                @for (at, label) in up.ticks() {
                    line.grid x1=(x(0.0)) x2=(x(1.0)) y1=(y(at)) y2=(y(at)) {}
                    text x=(LEFT - 6.0) y=(y(at)) dy="4" text-anchor="end" { (label) }
                }
                @for (at, label) in across.ticks() {
                    text x=(x(at)) y=(HEIGHT - 6.0) text-anchor="middle" { (label) }
                }
                @for (number, line) in lines.iter().enumerate() {
                    polyline class={ "line n" (number) } points=(points(line)) { title { (line.name) } }
                }
            }
            ul.legend {
                @for (number, line) in lines.iter().enumerate() {
                    li {
                        svg viewBox="0 0 24 8" { polyline class={ "line n" (number) } points="0,4 24,4" {} }
                        (line.name)
                    }
                }
            }
        }
    }
}
