//! Amounts as people write them: `0.25` cpus and `512MiB`.

use std::time::Duration;

use crate::limits;

/// Bytes in a mebibyte.
pub const MIB: u64 = 1 << 20;

const SIZE_UNITS: [(&str, u32); 6] =
    [("EiB", 60), ("PiB", 50), ("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)];

/// Multiplies a decimal number by `scale` and rounds to the nearest, with no floating point.
fn scale_decimal(text: &str, scale: u64) -> Result<u64, String> {
    if text.starts_with('-') {
        return Err("an amount cannot be negative".into());
    }
    if text.contains(',') {
        return Err("a comma could mark decimals or thousands; write 1.5 or 1500".into());
    }
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let digits = || whole.bytes().chain(fraction.bytes());
    if digits().next().is_none() || !digits().all(|byte| byte.is_ascii_digit()) {
        return Err("expected a number, such as 2 or 0.5".into());
    }
    let fraction = &fraction[..fraction.len().min(15)];
    let divisor = 10u128.pow(fraction.len() as u32);
    let too_large = || "the amount is too large".to_string();
    let scaled = (whole.bytes().chain(fraction.bytes()))
        .try_fold(0u128, |sum, digit| sum.checked_mul(10)?.checked_add((digit - b'0').into()))
        .and_then(|number| number.checked_mul(scale.into())?.checked_add(divisor / 2))
        .ok_or_else(too_large)?;
    match u64::try_from(scaled / divisor) {
        Ok(0) if digits().any(|byte| byte != b'0') => Err("the amount rounds to zero".into()),
        Ok(amount) if amount <= limits::AMOUNT => Ok(amount),
        _ => Err(too_large()),
    }
}

/// Reads a decimal number as thousandths, rounded to the nearest. The error is the cause alone.
pub fn parse_thousandths(text: &str) -> Result<u64, String> {
    scale_decimal(text.trim(), 1000)
}

/// Reads a size as bytes. Every unit is a power of two, and a bare number is MiB. The error is
/// the cause alone.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let text = text.trim();
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit = text[number.len()..].to_ascii_lowercase();
    let number = number.trim_end();
    if number.is_empty() {
        return Err("expected a size, such as 512MiB or 2GiB".into());
    }
    let shift = match unit.as_str() {
        "" => {
            let is_huge = number.parse::<f64>().is_ok_and(|mebibytes| mebibytes > 16_777_216.0);
            if is_huge && number.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') {
                return Err(format!(
                    "a bare number is MiB, and this one is probably bytes; write {number}B or \
                     {number}MiB"
                ));
            }
            20
        }
        "b" => 0,
        _ => SIZE_UNITS
            .iter()
            .find(|(name, _)| {
                unit.strip_prefix(&name[..1].to_ascii_lowercase())
                    .is_some_and(|rest| matches!(rest, "" | "b" | "i" | "ib"))
            })
            .map(|&(_, shift)| shift)
            .ok_or("unknown unit; use B, KiB, MiB, GiB or TiB")?,
    };
    scale_decimal(number, 1 << shift)
}

/// Writes thousandths as a decimal number with no trailing zeros.
pub fn format_thousandths(amount: u64) -> String {
    let text = format!("{}.{:03}", amount / 1000, amount % 1000);
    text.trim_end_matches('0').trim_end_matches('.').to_string()
}

/// Writes bytes exactly, in the largest unit that divides them.
pub fn format_size(bytes: u64) -> String {
    let divides = |&&(_, shift): &&(&str, u32)| bytes != 0 && bytes.trailing_zeros() >= shift;
    match SIZE_UNITS.iter().find(divides) {
        Some((name, shift)) => format!("{}{name}", bytes >> shift),
        None => format!("{bytes}B"),
    }
}

/// Writes bytes for a reader, to one decimal at most.
pub fn format_size_rounded(bytes: u64) -> String {
    match SIZE_UNITS.iter().find(|(_, shift)| bytes >> shift != 0) {
        Some((name, shift)) => {
            let number = format!("{:.1}", bytes as f64 / (1u64 << shift) as f64);
            format!("{}{name}", number.trim_end_matches(".0"))
        }
        None => format!("{bytes}B"),
    }
}

/// Reads one of Slurm's forms of a duration: `HH:MM:SS`, `D-HH`, `D-HH:MM` or `D-HH:MM:SS`. `None`
/// if the text has no such form. `MM:SS` is refused, because people also read it as `HH:MM`.
pub fn parse_clock(text: &str) -> Option<Result<Duration, String>> {
    let number = |part: &str| {
        let is_digits = !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
        is_digits.then(|| part.parse().unwrap_or(u64::MAX))
    };
    let (days, time) = match text.split_once('-') {
        Some((days, time)) => (Some(number(days)?), time),
        None => (None, text),
    };
    let parts = time.split(':').map(number).collect::<Option<Vec<u64>>>()?;
    match (days, &parts[..]) {
        (None, [first, second]) => Some(Err(format!(
            "{text} could be minutes and seconds, or hours and minutes; write {first}m{second}s or \
             {first}h{second}m"
        ))),
        (None, [_, _, _]) | (Some(_), [_] | [_, _] | [_, _, _]) => {
            let counts = [days.unwrap_or(0)].into_iter().chain(parts.iter().copied());
            let seconds =
                counts.zip([86_400, 3600, 60, 1]).map(|(count, unit)| count.saturating_mul(unit));
            Some(Ok(Duration::from_secs(seconds.fold(0, u64::saturating_add))))
        }
        _ => None,
    }
}

/// Reads a duration of up to a year, written like `0s`, `500ms`, `5min`, `01:30:00` or `1-12:00:00`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    // In lower case, because humantime reads `5M` as five months.
    let text = text.trim().to_ascii_lowercase();
    if text.starts_with('-') {
        return Err("a duration cannot be negative".into());
    }
    if text.parse::<f64>().is_ok_and(f64::is_normal) {
        return Err(format!("a duration needs a unit; write {text}s, {text}min or {text}ms"));
    }
    match parse_clock(&text).transpose()?.or_else(|| humantime::parse_duration(&text).ok()) {
        Some(span) if span > limits::TIMEOUT => Err("it must be at most 365 days".into()),
        Some(span) => Ok(span),
        None => Err("expected a duration, such as 500ms, 30s, 5min or 01:30:00".into()),
    }
}

/// Like [`parse_duration`], for what must last a millisecond at least.
pub fn parse_period(text: &str) -> Result<Duration, String> {
    let span = parse_duration(text)?;
    if span < Duration::from_millis(1) { Err("it must be at least 1ms".into()) } else { Ok(span) }
}

/// Reads `true`, `yes`, `on` or `1`, and their opposites.
pub fn parse_bool(text: &str) -> Result<bool, &'static str> {
    match text.trim().to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err("expected true or false"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_powers_of_two_however_they_are_spelt() {
        for text in ["512", "512M", "512m", "512 MB", "512Mi", "0.5GiB", ".5g", " 524288k "] {
            assert_eq!(parse_size(text), Ok(512 * MIB), "{text:?}");
        }
        assert_eq!(parse_size("16777216"), Ok(1 << 44));
    }

    #[test]
    fn bad_sizes_name_their_cause() {
        for (text, cause) in [
            ("16777217", "probably bytes"),
            ("-1g", "negative"),
            ("NaN", "expected a size"),
            ("1,5g", "comma"),
            ("3 parsecs", "unknown unit"),
            ("9999999999999999999999999999999999999999g", "too large"),
        ] {
            let error = parse_size(text).unwrap_err();
            assert!(error.contains(cause), "{text:?}: {error}");
        }
    }

    #[test]
    fn durations_may_be_written_as_in_slurm() {
        for (text, same) in [
            ("01:30:00", "90min"),
            (" 100:00:5 ", "100h 5s"),
            ("1-12", "36h"),
            ("1-12:30", "36h 30m"),
            ("1-12:00:00", "36h"),
        ] {
            assert_eq!(parse_duration(text).unwrap(), parse_duration(same).unwrap(), "{text}");
        }
        for (text, cause) in [
            ("1:30", "write 1m30s or 1h30m"),
            ("366-00:00:00", "at most 365 days"),
            ("99999999999999999999999:00:00", "at most 365 days"),
            ("-01:30:00", "negative"),
            ("1:2:3:4", "expected a duration"),
            ("1::3", "expected a duration"),
            ("1-2-3", "expected a duration"),
        ] {
            let error = parse_duration(text).unwrap_err();
            assert!(error.contains(cause), "{text:?}: {error}");
        }
    }

    #[test]
    fn scalars_round_to_the_nearest_thousandth() {
        assert_eq!(parse_thousandths("1.5123"), Ok(1512));
        assert_eq!(parse_thousandths("0.0005"), Ok(1));
        assert_eq!(parse_thousandths("0"), Ok(0));
        for text in ["0.0004", "NaN", "inf", "-1", "", ".", "1.2.3", "1e3"] {
            assert!(parse_thousandths(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn amounts_are_written_briefly() {
        assert_eq!([0, 100, 10_000].map(format_thousandths), ["0", "0.1", "10"]);
        assert_eq!([0, 1536 * MIB, 1 << 30].map(format_size), ["0B", "1536MiB", "1GiB"]);
        assert_eq!([1536 * MIB, 10 << 30].map(format_size_rounded), ["1.5GiB", "10GiB"]);
    }
}
