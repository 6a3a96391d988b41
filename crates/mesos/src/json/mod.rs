//! Reads JSON as leniently as Mesos does, and writes it so that fragile clients can parse it.

mod lenient;

use std::io::{self, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// An error names the field at fault. Nesting deeper than 128 levels is an error.
pub fn read<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    let value =
        serde_json::from_slice(bytes).map_err(|why| format!("the body is not JSON: {why}"))?;
    serde_path_to_error::deserialize(lenient::Lenient(value)).map_err(|why| {
        // Truncate the message, which may quote a value of any size.
        why.to_string().chars().take(500).collect()
    })
}

/// One line of ASCII.
pub fn write(value: &impl Serialize) -> Vec<u8> {
    let mut serializer = serde_json::Serializer::with_formatter(Vec::new(), Ascii);
    value.serialize(&mut serializer).expect("every map in a message has strings for keys");
    serializer.into_inner()
}

/// Escapes non-ASCII characters, because some clients take a record's byte length for characters.
struct Ascii;

impl serde_json::ser::Formatter for Ascii {
    fn write_string_fragment<W: ?Sized + Write>(
        &mut self,
        out: &mut W,
        text: &str,
    ) -> io::Result<()> {
        if text.is_ascii() {
            return out.write_all(text.as_bytes());
        }
        text.encode_utf16().try_for_each(|unit| match u8::try_from(unit) {
            Ok(byte) if byte.is_ascii() => out.write_all(&[byte]),
            _ => write!(out, "\\u{unit:04x}"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::{CommandInfo, FrameworkInfo, Resource};

    #[test]
    fn what_is_written_is_ascii_and_reads_back_the_same() {
        let text = "caf\u{e9} \u{1f600}\n\"";
        assert_eq!(write(&text), br#""caf\u00e9 \ud83d\ude00\n\"""#);
        assert_eq!(read::<String>(&write(&text)).unwrap(), text);
    }

    #[test]
    fn single_values_quoted_values_nulls_and_unknown_names_are_accepted() {
        let info = br#"{"user":"","name":"n","roles":"a","failover_timeout":"Infinity","id":null,
            "checkpoint":"true","capabilities":{"type":"FROM_THE_FUTURE"},"labels":null,"x":[1]}"#;
        let info: FrameworkInfo = read(info).unwrap();
        assert_eq!((info.roles, info.checkpoint), (vec!["a".to_string()], Some(true)));
        assert_eq!((info.failover_timeout, info.capabilities.len()), (Some(f64::INFINITY), 1));
        let ports =
            br#"{"name":"ports","type":"RANGES","ranges":{"range":{"begin":"1","end":2.0}}}"#;
        let range = read::<Resource>(ports).unwrap().ranges.unwrap().range[0];
        assert_eq!((range.begin, range.end), (1, 2));
        assert!(read::<CommandInfo>(br#"{"arguments":null}"#).unwrap().arguments.is_empty());
    }

    #[test]
    fn an_error_names_its_field_or_its_place() {
        let error = |text: &str| read::<CommandInfo>(text.as_bytes()).unwrap_err();
        assert_eq!(error(r#"{"uris":[{"cache":true}]}"#), "uris[0]: missing field `value`");
        assert!(error(r#"{"shell":"perhaps"}"#).starts_with("shell: invalid type: string"));
        assert!(error("[]").contains("invalid type: sequence"));
        assert!(error(&"[".repeat(100_000)).contains("recursion limit"));
    }
}
