//! The kinds of value that the daemons' flags take.

use std::collections::BTreeMap;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use allot_model::units;

/// A duration from a millisecond to a year, written like `500ms`, `30s` or `5min`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
#[display("{}", humantime::format_duration(self.0))]
pub struct Span(pub Duration);

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        units::parse_period(text).map(Self)
    }
}

/// Like [`Span`]'s own parser, for a flag that may be zero.
pub fn span_or_zero(text: &str) -> Result<Span, String> {
    units::parse_duration(text).map(Span)
}

/// A whole number above zero.
pub fn count<N: FromStr + Default + PartialEq>(text: &str) -> Result<N, &'static str> {
    let number = text.trim().parse().ok().filter(|number| *number != N::default());
    number.ok_or("expected a whole number above zero")
}

pub fn directory(text: &str) -> Result<PathBuf, &'static str> {
    match text.chars().next() {
        None => Err("the path is empty"),
        Some('~') => Err("only a shell expands '~'; write the whole path"),
        Some(_) => Ok(text.into()),
    }
}

/// `IP:PORT` or `HOST:PORT`. A name stands for its IPv4 address if it has one.
pub fn listen_address(text: &str) -> Result<SocketAddr, &'static str> {
    let addresses = text.trim().to_socket_addrs().into_iter().flatten();
    (addresses.min_by_key(SocketAddr::is_ipv6))
        .ok_or("expected an address of this machine and a port, such as 127.0.0.1:5050")
}

/// `NAME=VALUE;...`. A table in a file is written with `:` for `=`.
pub fn variables(text: &str) -> Result<BTreeMap<String, String>, String> {
    let is_name = |name: &str| {
        !name.is_empty() && name.chars().all(|it| it.is_ascii_alphanumeric() || it == '_')
    };
    let read = |(index, entry): (usize, &str)| match entry.split_once(['=', ':']) {
        Some((name, value)) if is_name(name.trim()) && !value.contains('\0') => {
            Ok((name.trim().into(), value.into()))
        }
        _ => Err(format!("entry {} is not NAME=VALUE; a value cannot hold ';'", index + 1)),
    };
    text.split(';').filter(|entry| !entry.trim().is_empty()).enumerate().map(read).collect()
}

/// An alias, because clap takes a plain `Vec` for a flag that may be repeated.
pub type Paths = Vec<std::path::PathBuf>;

/// `PATH,...`, or `none`.
pub fn paths(text: &str) -> Result<Paths, String> {
    let paths = text.split(',').map(str::trim).filter(|it| !it.is_empty() && *it != "none");
    Ok(paths.map(Into::into).collect())
}

/// `KIND:NAME=PATH,...;...`. A table in a file arrives with `:` in place of the `=`.
pub fn device_nodes(text: &str) -> Result<BTreeMap<String, String>, String> {
    let read = |entry: &str| {
        let (device, paths) = entry.split_at(entry.find('/')?);
        let device = device.trim_end_matches(['=', ':', '[', '{', ' ']).trim();
        device
            .contains(':')
            .then(|| (device.into(), paths.trim_end_matches([']', '}', ' ']).into()))
    };
    let entries = text.split(';').filter(|entry| !entry.trim().is_empty());
    entries
        .map(|entry| read(entry).ok_or_else(|| format!("{entry:?} is not KIND:NAME=PATH,...")))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_read_as_people_write_them() {
        for (text, millis) in [
            ("500ms", 500),
            ("1secs", 1000),
            ("1.5s", 1500),
            (" 30 S", 30_000),
            ("5min", 300_000),
            ("5M", 300_000),
            ("1h 30m", 5_400_000),
        ] {
            assert_eq!(text.parse(), Ok(Span(Duration::from_millis(millis))), "{text:?}");
        }
    }

    #[test]
    fn bad_durations_name_their_cause() {
        for (text, cause) in [
            ("30", "write 30s"),
            ("0", "at least 1ms"),
            ("0s", "at least 1ms"),
            ("-1s", "negative"),
            ("2years", "at most"),
            ("NaN", "expected a duration"),
            ("", "expected a duration"),
        ] {
            let error = text.parse::<Span>().unwrap_err();
            assert!(error.contains(cause), "{text:?}: {error}");
        }
    }
}
