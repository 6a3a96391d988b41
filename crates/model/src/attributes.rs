//! An agent's attributes, such as `rack:r1`, which constraints can test.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use crate::ids::check_name;
use crate::resource_text::entries;
use crate::{Invalid, limits};

/// Names and values that describe an agent. Written like `rack:r1;zone:west`.
///
/// Names ignore case, and values keep theirs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Attributes(BTreeMap<String, String>);

pub(crate) fn attribute_name(text: &str) -> Result<String, Invalid> {
    check_name(text).map_err(|why| Invalid::value("attribute name", text, why))?;
    Ok(text.to_ascii_lowercase())
}

pub(crate) fn attribute_value(text: &str) -> Result<String, Invalid> {
    let refuse = |why: &str| Err(Invalid::value("attribute value", text, why));
    if text.is_empty() || text.len() > limits::NAME_BYTES {
        return refuse(&format!("it must have 1 to {} bytes", limits::NAME_BYTES));
    }
    if text.chars().any(|c| c.is_control() || matches!(c, ';' | ',')) || text.trim() != text {
        return refuse(
            "it must contain no ';', ',' or control character, and no space at either end",
        );
    }
    Ok(text.to_string())
}

impl Attributes {
    /// Adds an attribute that is not yet there.
    pub fn insert(&mut self, name: &str, value: &str) -> Result<(), Invalid> {
        let name = attribute_name(name)?;
        if name == "hostname" {
            return Err(Invalid::new("every agent has the attribute hostname; set --hostname"));
        }
        if self.0.contains_key(&name) {
            return Err(Invalid::new(format!("the attribute {name} is given twice")));
        }
        Invalid::unless_within("attributes", self.0.len() + 1, limits::ATTRIBUTES)?;
        self.0.insert(name, attribute_value(value)?);
        Ok(())
    }

    /// The value of the attribute with this lower-case name.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// Each name and value, by name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }
}

impl FromStr for Attributes {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let mut attributes = Self::default();
        for entry in entries("attributes", "rack:r1;zone:west", text) {
            let (name, value) = entry?;
            attributes.insert(name, value)?;
        }
        Ok(attributes)
    }
}

impl fmt::Display for Attributes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries: Vec<_> = self.iter().map(|(name, value)| format!("{name}:{value}")).collect();
        f.pad(&entries.join(";"))
    }
}
