//! Numbers as spreadsheets write them, and times within the limits.
//!
//! Errors give only the cause. The caller adds the file, line and column.

use std::borrow::Cow;
use std::time::Duration;

use super::limits;

/// The mark before the decimals. The other of the two may group thousands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mark {
    Point,
    Comma,
}

/// A cell's sign, its digits with their marks, and its exponent or unit.
fn parts(text: &str) -> (&str, &str, &str) {
    let (sign, rest) = text.split_at(usize::from(text.starts_with(['-', '+'])));
    let end = rest.bytes().position(|byte| !matches!(byte, b'0'..=b'9' | b'.' | b','));
    let (digits, tail) = rest.split_at(end.unwrap_or(rest.len()));
    (sign, digits, tail)
}

/// A spreadsheet keeps `1.5GiB` as text, so its decimal mark may differ from the other cells'.
fn is_unit(tail: &str) -> bool {
    tail.ends_with(char::is_alphabetic)
}

impl Mark {
    /// The digits with a decimal point and no groups, if they are a number under this mark.
    fn read(self, digits: &str) -> Option<String> {
        let (decimal, group) = if self == Self::Point { ('.', ',') } else { (',', '.') };
        let (whole, fraction) = digits.split_once(decimal).unwrap_or((digits, ""));
        let well_grouped = whole.split_once(group).is_none_or(|(first, others)| {
            (1..=3).contains(&first.len())
                && !first.starts_with('0')
                && others.split(group).all(|three| three.len() == 3)
        });
        let point = if fraction.is_empty() { "" } else { "." };
        (well_grouped && !fraction.contains(['.', ',']))
            .then(|| format!("{}{point}{fraction}", whole.replace(group, "")))
    }

    /// The only mark under which this cell is a number: `0,5` shows one, and `1,500` does not.
    pub fn shown_by(text: &str) -> Option<Self> {
        let (_, digits, tail) = parts(text);
        if !digits.contains(['.', ',']) || is_unit(tail) {
            return None;
        }
        match (Self::Point.read(digits), Self::Comma.read(digits)) {
            (Some(_), None) => Some(Self::Point),
            (None, Some(_)) => Some(Self::Comma),
            _ => None,
        }
    }
}

/// How to read an ambiguous number such as `1,500`, judging by the file's other numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Convention {
    Shown(Mark),
    /// Nothing suggests decimal commas: `1.500` is one and a half, but `1,500` is in doubt.
    Plain,
    Unknown,
}

/// Rewrites a number with a decimal point, and without groups, plus sign or exponent. A unit after
/// it stays, and so does text that is no number.
pub(super) fn normalise(text: &str, convention: Convention) -> Result<Cow<'_, str>, String> {
    if text.bytes().all(|byte| byte.is_ascii_digit()) {
        return Ok(text.into());
    }
    if let Some(joined) = without_spaced_groups(text) {
        // With the thousands set apart, a mark can only stand for decimals.
        return Ok(joined.replace(',', ".").into());
    }
    let (sign, digits, tail) = parts(text);
    let digits = match (Mark::Point.read(digits), Mark::Comma.read(digits)) {
        (Some(point), Some(comma)) if point != comma => match convention {
            Convention::Shown(Mark::Point) => point,
            Convention::Shown(Mark::Comma) if digits.contains(',') || !is_unit(tail) => comma,
            Convention::Plain if !digits.contains(',') => point,
            _ => {
                let (decimal, whole) =
                    if digits.contains(',') { (comma, point) } else { (point, comma) };
                return Err(format!(
                    "the mark could stand for decimals or thousands, and the other numbers do not \
                     tell which; write {decimal}0 or {whole}"
                ));
            }
        },
        (Some(only), _) | (None, Some(only)) => only,
        (None, None) => return Err("expected a number, such as 2 or 0.5".into()),
    };
    let text = format!("{}{digits}{tail}", sign.trim_start_matches('+'));
    Ok(match text.parse::<f64>() {
        Ok(number) if !tail.is_empty() && number.is_finite() => number.to_string().into(),
        _ => text.into(),
    })
}

/// Reads `12 500,5` and `12'500.5` as one number.
fn without_spaced_groups(text: &str) -> Option<String> {
    const GAPS: [char; 6] = [' ', '\u{a0}', '\u{2009}', '\u{202f}', '\'', '\u{2019}'];
    let (first, others) = text.split(['.', ',']).next()?.split_once(GAPS)?;
    let is_digits = |group: &str| group.bytes().all(|byte| byte.is_ascii_digit());
    let first = first.strip_prefix('-').unwrap_or(first);
    let is_grouped = (1..=3).contains(&first.len())
        && is_digits(first)
        && others.split(GAPS).all(|three| three.len() == 3 && is_digits(three));
    is_grouped.then(|| text.replace(GAPS, ""))
}

/// The unit in which a file counts time.
#[derive(Clone, Copy)]
pub(super) struct Unit {
    name: &'static str,
    micros: f64,
}

pub(super) const SECONDS: Unit = Unit { name: "seconds", micros: 1e6 };
pub(super) const MILLISECONDS: Unit = Unit { name: "milliseconds", micros: 1e3 };

impl Unit {
    fn read(self, text: &str, limit: Duration) -> Result<i64, String> {
        let Self { name, micros } = self;
        let number = text.parse::<f64>().ok().filter(|number| !number.is_nan());
        let number = number.ok_or_else(|| format!("expected a number of {name}"))?;
        let limit = limit.as_micros() as f64 / micros;
        if number.abs() > limit {
            return Err(format!("expected at most {limit} {name}; is it in a smaller unit?"));
        }
        Ok((number * micros).round() as i64)
    }

    /// Microseconds from the file's own origin, which may be later.
    pub fn time(self, text: &str) -> Result<i64, String> {
        self.read(text, limits::TIME)
    }

    pub fn duration(self, text: &str) -> Result<Duration, String> {
        let micros = u64::try_from(self.read(text, limits::DURATION)?);
        micros.map(Duration::from_micros).map_err(|_| "a duration cannot be negative".into())
    }
}

/// Reads a whole number from `least` to `most`. `3.0` is one.
pub(super) fn whole(text: &str, least: i64, most: i64) -> Result<i64, String> {
    let digits = match text.split_once('.') {
        Some((digits, zeros)) if zeros.bytes().all(|byte| byte == b'0') => digits,
        _ => text,
    };
    (digits.parse().ok().filter(|number| (least..=most).contains(number)))
        .ok_or_else(|| format!("expected a whole number from {least} to {most}"))
}

pub(super) fn count(text: &str, most: u64) -> Result<u64, String> {
    whole(text, 0, i64::try_from(most).unwrap_or(i64::MAX)).map(i64::unsigned_abs)
}

pub(super) fn priority(text: &str) -> Result<i32, String> {
    whole(text, i32::MIN.into(), i32::MAX.into()).map(|priority| priority as i32)
}
