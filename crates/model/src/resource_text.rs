//! The text form of resources: `cpus:4;mem:8GiB;ports:[31000-32000];gpus:{0,1}`.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use crate::{Invalid, Ports, Quantities, ResourceName, Resources};

/// Splits `a:1;b:[2,3]` into names and values. A comma or a line end separates entries as a
/// semicolon does, and `=` stands for `:`.
pub(crate) fn entries<'a>(
    what: &'a str,
    example: &'a str,
    text: &'a str,
) -> impl Iterator<Item = Result<(&'a str, &'a str), Invalid>> {
    let mut in_brackets = false;
    text.split(move |c| {
        match c {
            '[' | '{' => in_brackets = true,
            ']' | '}' => in_brackets = false,
            _ => {}
        }
        c == ';' || (!in_brackets && matches!(c, ',' | '\n'))
    })
    .map(str::trim)
    .filter(|entry| !entry.is_empty())
    .map(move |entry| match entry.split_once([':', '=']) {
        Some((name, value)) => Ok((name.trim(), value.trim())),
        None => Err(Invalid::value(
            what,
            text,
            format!("each entry is NAME:VALUE, and ';' or ',' ends it, as in '{example}'"),
        )),
    })
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}

impl Resources {
    /// Reads the text form, and also lists the resources that it mentions, even as zero.
    #[doc(hidden)]
    pub fn parse_with_names(text: &str) -> Result<(Self, BTreeSet<ResourceName>), Invalid> {
        let mut resources = Self::default();
        let mut mentioned = BTreeSet::new();
        for entry in entries("resources", "cpus:0.5;mem:1GiB", text) {
            let (name, value) = entry?;
            let name: ResourceName = name.parse()?;
            if !mentioned.insert(name.clone()) {
                return Err(Invalid::value("resources", text, format!("{name} is given twice")));
            }
            resources = if name == ResourceName::Ports && value.contains(['[', '-']) {
                resources.with_ports(value.parse()?)
            } else if let Some(list) = value.strip_prefix('{').and_then(|v| v.strip_suffix('}')) {
                resources
                    .with_devices(&name, items(list).map(str::parse).collect::<Result<_, _>>()?)?
            } else {
                resources.with_amount(&name, name.parse_amount(value)?)
            };
            resources.check_limits()?;
        }
        Ok((resources, mentioned))
    }
}

impl FromStr for Resources {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        Ok(Self::parse_with_names(text)?.0)
    }
}

/// Ports and devices are counted, so `ports:[80-81]` reads as `ports:2`.
impl FromStr for Quantities {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        Ok(text.parse::<Resources>()?.amounts().clone())
    }
}

impl FromStr for Ports {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = text.trim();
        let list = text.strip_prefix('[').and_then(|t| t.strip_suffix(']')).unwrap_or(text);
        let port = |text: &str| text.trim().parse::<u16>().ok().filter(|&port| port != 0);
        items(list)
            .map(|item| {
                let (first, last) = item.split_once('-').unwrap_or((item, item));
                match (port(first), port(last)) {
                    (Some(first), Some(last)) if first <= last => Ok(first..=last),
                    _ => Err(Invalid::value(
                        "ports",
                        text,
                        "write rising ranges within 1-65535, as in [80,31000-32000]",
                    )),
                }
            })
            .collect()
    }
}

impl fmt::Display for Ports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ranges = self.ranges().map(|range| match range.into_inner() {
            (first, last) if first == last => first.to_string(),
            (first, last) => format!("{first}-{last}"),
        });
        write!(f, "[{}]", ranges.collect::<Vec<_>>().join(","))
    }
}

/// The alternate form, `{:#}`, rounds sizes for a reader.
impl fmt::Display for Resources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries = self.amounts().iter().map(|(name, amount)| {
            let value = match self.devices().get(name) {
                _ if self.named_amount(name) < amount && f.alternate() => {
                    name.format_rounded(amount)
                }
                _ if self.named_amount(name) < amount => name.format_amount(amount),
                Some(devices) => {
                    let names: Vec<_> = devices.iter().map(|device| device.as_str()).collect();
                    format!("{{{}}}", names.join(","))
                }
                None => self.ports().to_string(),
            };
            format!("{name}:{value}")
        });
        let text = entries.collect::<Vec<_>>().join(";");
        f.pad(if text.is_empty() { "cpus:0" } else { &text })
    }
}

/// The alternate form, `{:#}`, rounds sizes for a reader.
impl fmt::Display for Quantities {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&Resources::from(self.clone()), f)
    }
}

impl fmt::Debug for Resources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}")
    }
}

impl fmt::Debug for Quantities {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}")
    }
}
