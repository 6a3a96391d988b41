//! The records of pax headers, which replace fields of the tar header that follows.

use std::io;

use nix::sys::time::TimeSpec;

use super::damaged;

const XATTR: &str = "SCHILY.xattr.";

/// The records in order. A key may repeat.
#[derive(Clone, Default)]
pub(super) struct Records(Vec<(String, Vec<u8>)>);

impl Records {
    /// Adds the records that matter here. Each is `LENGTH KEY=VALUE\n`, and a value may hold any
    /// byte.
    pub fn extend(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while bytes.first().is_some_and(|&byte| byte != 0) {
            let (key, value, rest) =
                split(bytes).ok_or_else(|| damaged("a pax record is malformed"))?;
            if matches!(key, b"path" | b"linkpath" | b"size" | b"mtime" | b"uid" | b"gid")
                || key.starts_with(b"GNU.")
                || key.starts_with(XATTR.as_bytes())
            {
                self.0.push((String::from_utf8_lossy(key).into(), value.into()));
            }
            bytes = rest;
        }
        Ok(())
    }

    pub fn all(&self, key: &str) -> impl DoubleEndedIterator<Item = &[u8]> {
        self.0.iter().filter(move |(name, _)| name == key).map(|(_, value)| &value[..])
    }

    /// The names and values of the extended attributes.
    pub fn xattrs(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.0.iter().filter_map(|(key, value)| Some((key.strip_prefix(XATTR)?, &value[..])))
    }

    /// The last value of the key. An empty value counts as absent.
    pub fn get(&self, key: &str) -> Option<&[u8]> {
        self.all(key).next_back().filter(|value| !value.is_empty())
    }

    pub fn number(&self, key: &str) -> io::Result<Option<u64>> {
        self.get(key).map(decimal).transpose()
    }

    /// `mtime` is in seconds, with an optional sign and fraction.
    pub fn modified(&self) -> Option<TimeSpec> {
        let text = str::from_utf8(self.get("mtime")?).ok()?;
        let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
        let seconds: i64 = seconds.parse().ok()?;
        let nanos: u32 = format!("{fraction:0<9.9}").parse().ok()?;
        if text.starts_with('-') && nanos > 0 {
            return Some(TimeSpec::new(seconds.checked_sub(1)?, (1_000_000_000 - nanos).into()));
        }
        Some(TimeSpec::new(seconds, nanos.into()))
    }
}

fn split(bytes: &[u8]) -> Option<(&[u8], &[u8], &[u8])> {
    let space = bytes.iter().position(|&byte| byte == b' ')?;
    let (record, rest) = bytes.split_at_checked(decimal(&bytes[..space]).ok()?.try_into().ok()?)?;
    let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
    let equals = pair.iter().position(|&byte| byte == b'=')?;
    Some((&pair[..equals], &pair[equals + 1..], rest))
}

pub(super) fn decimal(digits: &[u8]) -> io::Result<u64> {
    let number = str::from_utf8(digits).ok().and_then(|text| text.parse().ok());
    number.ok_or_else(|| damaged("a number in a pax header is malformed"))
}
