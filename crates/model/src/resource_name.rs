//! The kinds of resource, and the unit in which each is counted.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use crate::{Invalid, units};

/// A kind of resource.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum ResourceName {
    /// Thousandths of a core.
    Cpus,
    /// Bytes of memory.
    Mem,
    /// Bytes of sandbox space.
    Disk,
    /// Whole ports.
    Ports,
    /// Thousandths of anything else. One device, such as a GPU, counts as a thousand.
    #[non_exhaustive]
    Custom(Arc<str>),
}

impl ResourceName {
    /// The resource named `gpus`.
    pub fn gpus() -> Self {
        Self::Custom("gpus".into())
    }

    /// The name as it is written.
    pub fn as_str(&self) -> &str {
        match self {
            Self::Cpus => "cpus",
            Self::Mem => "mem",
            Self::Disk => "disk",
            Self::Ports => "ports",
            Self::Custom(name) => name,
        }
    }

    /// Whether this is none of cpus, mem, disk and ports.
    pub fn is_custom(&self) -> bool {
        matches!(self, Self::Custom(_))
    }

    /// Reads an amount of this resource, such as `0.5` or `2GiB`, into its unit.
    pub fn parse_amount(&self, text: &str) -> Result<u64, Invalid> {
        let whole = |amount: u64| match amount % 1000 {
            0 => Ok(amount),
            _ => Err(format!("{self} come only in whole numbers")),
        };
        match self {
            Self::Mem | Self::Disk => units::parse_size(text),
            Self::Ports => units::parse_thousandths(text).and_then(whole).map(|n| n / 1000),
            Self::Custom(name) if &**name == "gpus" => {
                units::parse_thousandths(text).and_then(whole)
            }
            Self::Cpus | Self::Custom(_) => units::parse_thousandths(text),
        }
        .map_err(|why| Invalid::value(&format!("amount of {self}"), text, why))
    }

    /// Writes an amount so that [`parse_amount`](Self::parse_amount) reads it back exactly.
    pub fn format_amount(&self, amount: u64) -> String {
        match self {
            Self::Mem | Self::Disk => units::format_size(amount),
            Self::Ports => amount.to_string(),
            Self::Cpus | Self::Custom(_) => units::format_thousandths(amount),
        }
    }

    /// Writes an amount for a reader. Sizes are rounded.
    pub fn format_rounded(&self, amount: u64) -> String {
        match self {
            Self::Mem | Self::Disk => units::format_size_rounded(amount),
            _ => self.format_amount(amount),
        }
    }
}

impl FromStr for ResourceName {
    type Err = Invalid;

    /// Case is ignored. Near misses of the built-in names are refused, because as custom
    /// resources they would fit no agent and say nothing of why.
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let refuse = |why: &str| Err(Invalid::value("resource name", text, why));
        let allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '_' | '-' | '.' | '/');
        match text.to_ascii_lowercase().as_str() {
            "cpus" => Ok(Self::Cpus),
            "mem" => Ok(Self::Mem),
            "disk" => Ok(Self::Disk),
            "ports" => Ok(Self::Ports),
            "cpu" | "cores" => refuse("write cpus"),
            "memory" | "ram" => refuse("write mem"),
            "port" => refuse("write ports"),
            "gpu" => refuse("write gpus"),
            name if name.len() > 64 => refuse("it is longer than 64 bytes"),
            name if name.starts_with(char::is_alphabetic) && name.chars().all(allowed) => {
                Ok(Self::Custom(name.into()))
            }
            _ => refuse("start with a letter, then use letters, digits, '_', '-', '.' and '/'"),
        }
    }
}

impl fmt::Display for ResourceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}
