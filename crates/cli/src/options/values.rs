//! The types of the options' values. Each is parsed by the same function from a flag and from a
//! job file.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::str::FromStr;
use std::time::Duration;

use allot_model::{
    Constraint, Enforcement, File, Invalid, Mount, ResourceName, Resources, SecretName, SecretRef,
    units,
};
use allot_proto::TOKEN_VARIABLE;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use crate::toml_file::{OneOrList, Scalar};

/// Defines `$name`, which wraps what `$parse` makes of a flag's text or of one value in a file.
macro_rules! parsed_value {
    ($name:ident($inner:ty), $parse:expr) => {
        #[derive(Clone)]
        pub struct $name(pub $inner);

        impl FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                $parse(text).map(Self).map_err(|why| why.to_string())
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
                Scalar::deserialize(value)?.0.parse().map_err(D::Error::custom)
            }
        }
    };
}

parsed_value!(InstanceVolume(allot_sdk::api::InstanceVolume), instance_volume);
parsed_value!(Cpus(u64), |text| ResourceName::Cpus.parse_amount(text));
parsed_value!(Mem(u64), |text| ResourceName::Mem.parse_amount(text));
parsed_value!(Disk(u64), |text| ResourceName::Disk.parse_amount(text));
parsed_value!(Gpus(u64), |text| ResourceName::gpus().parse_amount(text));
parsed_value!(ResourceList(Resources), Resources::from_str);
parsed_value!(TimeSpan(Duration), units::parse_duration);
parsed_value!(Condition(Constraint), Constraint::from_str);
parsed_value!(Fetch(File), super::files::fetch);
parsed_value!(Text(String), String::from_str);
parsed_value!(Login(SecretName), SecretName::from_str);
parsed_value!(Volume(Mount), volume);
parsed_value!(HostMount(Mount), host_mount);
parsed_value!(Secret(SecretRef), secret);

/// Reads `SOURCE:PATH[:ro]`.
fn mount(text: &str, new: fn(String, String) -> Mount) -> Option<Mount> {
    match Vec::from_iter(text.split(':'))[..] {
        [source, path] | [source, path, "rw"] => Some(new(source.into(), path.into())),
        [source, path, "ro"] => Some(new(source.into(), path.into()).read_only()),
        _ => None,
    }
}

fn volume(text: &str) -> Result<Mount, &'static str> {
    if text.starts_with(['/', '.', '~']) {
        return Err("a volume has a name, not a path; for a path on the agent use --mount, or \
                    `mounts` in a job file");
    }
    mount(text, Mount::volume).ok_or("expected NAME:PATH or NAME:PATH:ro")
}

fn instance_volume(text: &str) -> Result<allot_sdk::api::InstanceVolume, String> {
    let [name, path, size] = Vec::from_iter(text.split(':'))[..] else {
        return Err("expected NAME:PATH:SIZE, such as \"data:/data:10GiB\"".into());
    };
    let size_bytes = units::parse_size(size)?;
    Ok(allot_sdk::api::InstanceVolume { name: name.into(), path: path.into(), size_bytes })
}

fn host_mount(text: &str) -> Result<Mount, &'static str> {
    mount(text, Mount::host).ok_or("expected HOSTPATH:PATH or HOSTPATH:PATH:ro")
}

/// Reads `NAME[=VARIABLE]`.
fn secret(text: &str) -> Result<SecretRef, Invalid> {
    match text.split_once('=') {
        Some((name, variable)) => Ok(SecretRef::variable(name.parse()?, variable)),
        None => Ok(SecretRef::file(text.parse()?)),
    }
}

/// A number of ports, or in a job file the ports themselves.
pub type Ports = OneOrList<u64, u16>;

pub fn port_count(text: &str) -> anyhow::Result<Ports> {
    Ok(OneOrList::One(ResourceName::Ports.parse_amount(text).map_err(anyhow::Error::msg)?))
}

pub const SHELL: &str = "/bin/sh";

/// A program and its arguments. A single text is a script for the shell.
#[derive(Clone)]
pub struct CommandLine(pub Vec<String>);

impl FromStr for CommandLine {
    type Err = Infallible;

    fn from_str(script: &str) -> Result<Self, Infallible> {
        Ok(Self([SHELL, "-c", script].map(Into::into).into()))
    }
}

impl<'de> Deserialize<'de> for CommandLine {
    fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
        match OneOrList::<String, Scalar>::deserialize(value) {
            Ok(OneOrList::One(script)) if !script.trim().is_empty() => {
                script.parse().map_err(D::Error::custom)
            }
            Ok(OneOrList::List(words)) if !words.is_empty() => {
                Ok(Self(words.into_iter().map(|word| word.0).collect()))
            }
            _ => Err(D::Error::custom(
                "expected a list such as [\"echo\", \"hello\"], or a line for the shell",
            )),
        }
    }
}

pub fn command<'de, D: Deserializer<'de>>(value: D) -> Result<Vec<String>, D::Error> {
    Ok(CommandLine::deserialize(value)?.0)
}

/// Reads a table such as `{ name = "value" }`.
pub fn pairs<'de, D: Deserializer<'de>>(value: D) -> Result<Vec<(String, String)>, D::Error> {
    let table = BTreeMap::<String, Scalar>::deserialize(value)?;
    Ok(table.into_iter().map(|(name, value)| (name, value.0)).collect())
}

/// Reads `"cpus,mem"` or `["cpus", "mem"]`.
pub fn limits<'de, D: Deserializer<'de>>(value: D) -> Result<Option<Enforcement>, D::Error> {
    Vec::<String>::deserialize(value)?.join(",").parse().map(Some).map_err(D::Error::custom)
}

/// Reads the flag `NAME=VALUE`, or `NAME` for the value that the variable has here.
pub fn variable(text: &str) -> Result<(String, String), &'static str> {
    match text.split_once('=') {
        Some(("", _)) => Err("the variable has no name"),
        Some((name, value)) => Ok((name.into(), value.into())),
        None if text == TOKEN_VARIABLE => Err(
            "your own token is not passed on; create one for the task with `allot token create`",
        ),
        None => match std::env::var(text) {
            Ok(value) => Ok((text.into(), value)),
            Err(std::env::VarError::NotPresent) => Err("it is not set here; write NAME=VALUE"),
            Err(std::env::VarError::NotUnicode(_)) => Err("its value is not UTF-8"),
        },
    }
}
