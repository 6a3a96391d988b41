//! Ids, times, labels, resources and attributes.

use std::time::Duration;

use allot_model::Time;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// Written in base64.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Bytes(pub Vec<u8>);

impl Serialize for Bytes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut text = String::deserialize(deserializer)?;
        // Python's encodebytes breaks its lines.
        text.retain(|it| !it.is_ascii_whitespace());
        let bytes = BASE64_STANDARD.decode(text);
        bytes.map(Self).map_err(|why| de::Error::custom(format!("it is not base64: {why}")))
    }
}

names! {
    pub enum ValueType { #[default] Scalar, Ranges, Set, Text }

    pub enum ReservationType { Static, Dynamic, #[default] #[serde(other)] Unknown }
}

messages! {
    /// A message whose content is ignored, because only its presence matters.
    pub struct Present {}

    pub struct Id { pub value: String }

    /// A time since 1970, or a duration.
    #[derive(Copy)]
    pub struct Nanoseconds { pub nanoseconds: i64 }

    pub struct Labels { #[serde(default)] pub labels: Vec<Label> }

    pub struct Label { pub key: String, pub value: Option<String> }

    #[derive(Copy)]
    pub struct Scalar { pub value: f64 }

    pub struct Ranges { #[serde(default)] pub range: Vec<Range> }

    #[derive(Copy)]
    pub struct Range { pub begin: u64, pub end: u64 }

    pub struct Set { #[serde(default)] pub item: Vec<String> }

    pub struct Text { pub value: String }

    pub struct Resource {
        pub name: String,
        pub r#type: ValueType,
        pub scalar: Option<Scalar>,
        pub ranges: Option<Ranges>,
        pub set: Option<Set>,
        /// With `reservation`, the older spelling of `reservations`.
        pub role: Option<String>,
        pub reservation: Option<Reservation>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub reservations: Vec<Reservation>,
        pub allocation_info: Option<AllocationInfo>,
        pub revocable: Option<Present>,
        pub shared: Option<Present>,
        pub disk: Option<Disk>,
    }

    pub struct Reservation {
        pub r#type: Option<ReservationType>,
        pub role: Option<String>,
        pub principal: Option<String>,
        pub labels: Option<Labels>,
    }

    pub struct AllocationInfo { pub role: Option<String> }

    pub struct Disk { pub persistence: Option<Present>, pub volume: Option<Present>, pub source: Option<Present> }

    pub struct Attribute {
        pub name: String,
        pub r#type: ValueType,
        pub scalar: Option<Scalar>,
        pub ranges: Option<Ranges>,
        pub text: Option<Text>,
    }
}

impl Id {
    pub fn of(value: impl ToString) -> Self {
        Self { value: value.to_string() }
    }
}

impl Nanoseconds {
    /// A negative duration counts as zero.
    pub fn span(self) -> Duration {
        Duration::from_nanos(self.nanoseconds.try_into().unwrap_or(0))
    }
}

impl From<Duration> for Nanoseconds {
    fn from(span: Duration) -> Self {
        Self { nanoseconds: span.as_nanos().try_into().unwrap_or(i64::MAX) }
    }
}

impl From<Time> for Nanoseconds {
    fn from(time: Time) -> Self {
        time.since(Time::default()).into()
    }
}

/// Seconds since 1970, as in a status's `timestamp`.
pub fn seconds(time: impl Into<Time>) -> f64 {
    time.into().since(Time::default()).as_secs_f64()
}

/// Converts seconds to a duration of at most a year. A negative number counts as zero.
pub fn at_most_a_year(seconds: f64) -> Duration {
    let year = allot_model::limits::TIMEOUT;
    Duration::try_from_secs_f64(seconds.max(0.0)).map_or(year, |span| span.min(year))
}
