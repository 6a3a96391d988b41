//! Readers and writers for the kinds of field that many messages share.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use allot_model::{Attributes, Invalid, limits};

/// Converts a field that protobuf lets a sender leave out, and the API does not.
pub(crate) fn required<M, T>(what: &str, field: Option<M>) -> Result<T, Invalid>
where
    T: TryFrom<M, Error = Invalid>,
{
    present(what, field)?.try_into()
}

pub(crate) fn present<M>(what: &str, field: Option<M>) -> Result<M, Invalid> {
    field.ok_or_else(|| Invalid::new(format!("{what} is missing, or is of an unknown kind")))
}

/// Reads a name for which the empty string stands for none.
pub(crate) fn optional<T: FromStr<Err = Invalid>>(text: &str) -> Result<Option<T>, Invalid> {
    (!text.is_empty()).then(|| text.parse()).transpose()
}

pub(crate) fn text_or_empty(name: Option<impl ToString>) -> String {
    name.map(|name| name.to_string()).unwrap_or_default()
}

pub(crate) fn read_all<M, T>(items: Vec<M>) -> Result<Vec<T>, Invalid>
where
    T: TryFrom<M, Error = Invalid>,
{
    items.into_iter().map(T::try_from).collect()
}

pub(crate) fn write_all<T, M: From<T>>(items: impl IntoIterator<Item = T>) -> Vec<M> {
    items.into_iter().map(M::from).collect()
}

/// A span as a field in milliseconds. One that is too long becomes the longest.
pub fn millis(span: Duration) -> u64 {
    u64::try_from(span.as_millis()).unwrap_or(u64::MAX)
}

pub(crate) fn micros(span: Duration) -> u64 {
    u64::try_from(span.as_micros()).unwrap_or(u64::MAX)
}

pub(crate) fn note(value: Vec<u8>) -> Result<Arc<[u8]>, Invalid> {
    Invalid::unless_within("bytes in a note", value.len(), limits::NOTE_BYTES)?;
    Ok(value.into())
}

pub(crate) fn timeout(what: &str, millis: u64) -> Result<Duration, Invalid> {
    let span = Duration::from_millis(millis);
    if span > limits::TIMEOUT {
        return Err(Invalid::new(format!("{what} is longer than the limit of a year")));
    }
    Ok(span)
}

/// Zero is refused, because the receiver would spin on it.
pub(crate) fn heartbeat_interval(millis: u64) -> Result<Duration, Invalid> {
    if millis == 0 {
        return Err(Invalid::new("the heartbeat interval is zero"));
    }
    timeout("the heartbeat interval", millis)
}

/// Truncates a human-readable message to its limit. Refusing it would lose the status or event that
/// carries it.
pub(crate) fn message(mut text: String) -> String {
    text.truncate(text.floor_char_boundary(limits::MESSAGE_BYTES));
    text.shrink_to_fit();
    text
}

pub(crate) fn read_attributes(map: &BTreeMap<String, String>) -> Result<Arc<Attributes>, Invalid> {
    let mut attributes = Attributes::default();
    for (name, value) in map {
        attributes.insert(name, value)?;
    }
    Ok(Arc::new(attributes))
}

pub(crate) fn write_attributes(attributes: &Attributes) -> BTreeMap<String, String> {
    attributes.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect()
}
