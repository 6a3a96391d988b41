//! A serde deserializer for TOML that a person wrote.
//!
//! The `toml` crate's own is too strict for that, and forgets how a number was written. This one
//! ignores the case of keys and of enum variants, takes one value for a list of one, and says in
//! its errors what to write instead.

use allot_model::suggestion;
use serde::de::value::{Error, MapAccessDeserializer, MapDeserializer, SeqDeserializer};
use serde::de::{Deserializer, Error as _, IntoDeserializer, Visitor};
use serde::{Deserialize, forward_to_deserialize_any};
use toml::de::{DeTable, DeValue};

use super::{normalised, scalar};

/// Any single value, as it was written: `1.10` stays `1.10`. A `String` must be in quotes.
#[derive(Deserialize)]
pub struct Scalar(pub String);

/// A value that means one thing alone and another as a list.
#[derive(Clone, Deserialize)]
pub enum OneOrList<One, Item> {
    One(One),
    List(Vec<Item>),
}

/// The keys that a struct is deserialised from.
pub fn keys_of<'de, T: Deserialize<'de>>() -> &'static [&'static str] {
    struct Probe<'a>(&'a mut &'static [&'static str]);

    impl<'de> Deserializer<'de> for Probe<'_> {
        type Error = Error;

        fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
            Err(Error::custom("only the keys are wanted"))
        }

        fn deserialize_struct<V: Visitor<'de>>(
            self,
            _: &'static str,
            keys: &'static [&'static str],
            visitor: V,
        ) -> Result<V::Value, Error> {
            *self.0 = keys;
            self.deserialize_any(visitor)
        }

        forward_to_deserialize_any! {
            bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
            unit_struct newtype_struct seq tuple tuple_struct map enum identifier ignored_any
        }
    }

    let mut keys: &[&str] = &[];
    let _ = T::deserialize(Probe(&mut keys));
    keys
}

#[derive(Clone, Copy)]
pub struct Value<'a>(pub &'a DeValue<'a>);

impl<'a> Value<'a> {
    pub fn expected(self, what: &str) -> String {
        let found = match self.0 {
            DeValue::String(text) => {
                format!("the text {:?}", &text[..text.floor_char_boundary(40)])
            }
            DeValue::Array(_) => "a list".into(),
            DeValue::Table(_) => "a table".into(),
            other => scalar(other).unwrap_or_default(),
        };
        format!("expected {what}, and found {found}")
    }

    fn mismatch(self, what: &str) -> Error {
        Error::custom(self.expected(what))
    }

    /// Lines end in `\n`, wherever the file was saved.
    fn spelling(self) -> Result<String, Error> {
        Ok(scalar(self.0).map_err(Error::custom)?.replace("\r\n", "\n"))
    }

    fn text(self) -> Result<String, Error> {
        if self.0.is_str() { self.spelling() } else { Err(self.mismatch("text in quotes")) }
    }

    fn table(self) -> Result<&'a DeTable<'a>, Error> {
        self.0.as_table().ok_or_else(|| self.mismatch("a table, such as { name = 1 }"))
    }

    fn integer<T: TryFrom<i64>>(self) -> Result<T, Error> {
        match self.0 {
            DeValue::Integer(written) => i64::from_str_radix(written.as_str(), written.radix())
                .ok()
                .and_then(|number| number.try_into().ok())
                .ok_or_else(|| Error::custom(format!("{written} is negative or too large"))),
            DeValue::String(text) if text.trim().parse::<i64>().is_ok() => {
                let expected = self.expected("a whole number");
                Err(Error::custom(format!("{expected}; write {} without quotes", text.trim())))
            }
            _ => Err(self.mismatch("a whole number, such as 3")),
        }
    }
}

impl<'de> IntoDeserializer<'de> for Value<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

macro_rules! integers {
    ($($method:ident => $visit:ident),*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            visitor.$visit(self.integer()?)
        }
    )*};
}

impl<'de> Deserializer<'de> for Value<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_string(self.text()?)
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self)
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let truth = self.0.as_bool();
        visitor.visit_bool(truth.ok_or_else(|| self.mismatch("true or false, without quotes"))?)
    }

    integers!(
        deserialize_u16 => visit_u16, deserialize_u32 => visit_u32, deserialize_u64 => visit_u64,
        deserialize_i32 => visit_i32, deserialize_i64 => visit_i64
    );

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        if name == "Scalar" {
            return visitor.visit_newtype_struct(self.spelling()?.into_deserializer());
        }
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let items = match self.0 {
            DeValue::Array(items) => items.iter().map(|item| Value(item.get_ref())).collect(),
            _ => vec![self],
        };
        visitor.visit_seq(SeqDeserializer::new(items.into_iter()))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let entries = self.table()?.iter();
        let entries =
            entries.map(|(key, value)| (key.get_ref().to_string(), Value(value.get_ref())));
        visitor.visit_map(MapDeserializer::new(entries))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let entries = self.table()?.iter();
        let entries =
            entries.map(|(key, value)| (normalised(key.get_ref()), Value(value.get_ref())));
        visitor.visit_map(MapDeserializer::new(entries))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        words: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        if name == "OneOrList" {
            let variant = if self.0.is_array() { "List" } else { "One" };
            let entry = MapDeserializer::new([(variant, self)].into_iter());
            return visitor.visit_enum(MapAccessDeserializer::new(entry));
        }
        let given = self.text()?;
        if let Some(&word) = words.iter().find(|word| word.eq_ignore_ascii_case(given.trim())) {
            return visitor.visit_enum(word.into_deserializer());
        }
        let expected = self.expected(&format!("one of {words:?}"));
        let hint = suggestion(&given, words.iter().copied()).map(|hint| format!("; {hint}"));
        Err(Error::custom(expected + &hint.unwrap_or_default()))
    }

    forward_to_deserialize_any! {
        i8 i16 u8 f32 f64 char str string bytes byte_buf unit unit_struct tuple tuple_struct
        identifier
    }
}
