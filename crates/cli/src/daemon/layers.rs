//! Merges a daemon's flags, environment variables and configuration file. A flag wins over a
//! variable, and a variable over the file.
//!
//! A daemon defines each setting once, as a flag. The variable and the file's key are named after
//! the flag. Their value becomes the flag's default, so all three go through the same parser.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, anyhow, bail};
use clap::parser::ValueSource;
use clap::{Arg, Command, Parser};

use super::file;
use crate::failure::usage_error;

/// Names the configuration file, if `--config` does not.
pub const FILE_VARIABLE: &str = "ALLOT_CONFIG";

/// Flags that say what to do with the settings, and are none themselves.
const NOT_SETTINGS: [&str; 2] = ["config", "check"];

/// Reads a daemon's flags. An empty variable counts as unset.
pub fn read<Flags: Parser>(
    arguments: &[OsString],
    variable: impl Fn(&str) -> Option<OsString>,
) -> anyhow::Result<Flags> {
    let variable = |name: &str| variable(name).filter(|value| !value.is_empty());
    let defined = Flags::command().args_override_self(true).mut_args(|flag| {
        if flag.get_action().takes_values() { flag.allow_negative_numbers(true) } else { flag }
    });
    let given = defined.clone().try_get_matches_from(arguments).map_err(usage_error)?;
    let is_setting = |flag: &&Arg| !NOT_SETTINGS.contains(&flag.get_id().as_str());
    let flags: Vec<_> = defined.get_arguments().filter(is_setting).collect();

    let path = given.get_one::<PathBuf>("config").cloned();
    let mut entries = match path.or_else(|| variable(FILE_VARIABLE).map(PathBuf::from)) {
        Some(path) => file::read(&path, &flags)?,
        None => Vec::new(),
    };
    for flag in flags {
        let id = flag.get_id().as_str();
        let origin = format!("ALLOT_{}", id.to_ascii_uppercase());
        let is_given = given.value_source(id) == Some(ValueSource::CommandLine);
        if let Some(text) = variable(&origin).filter(|_| !is_given) {
            let text = text.into_string().map_err(|_| anyhow!("{origin} is not UTF-8"))?;
            entries.push(file::Entry { flag, text, origin });
        }
    }

    // Every value in the file is checked, even one that a flag overrides. Otherwise a mistake would
    // surface only when the flag is removed.
    let mut layered = defined.clone();
    for file::Entry { flag, text, origin } in entries {
        check(flag, &text).context(origin)?;
        layered = layered.mut_arg(flag.get_id(), |flag| flag.default_value(text));
    }
    let matches = layered.try_get_matches_from(arguments).map_err(usage_error)?;
    Flags::from_arg_matches(&matches).map_err(usage_error)
}

fn check(flag: &Arg, text: &str) -> anyhow::Result<()> {
    let argument = format!("--{}={text}", flag.get_long().unwrap_or_default());
    let alone = Command::new("").no_binary_name(true).arg(flag.clone());
    let Err(error) = alone.try_get_matches_from([argument]) else { return Ok(()) };
    match std::error::Error::source(&error) {
        Some(cause) if cause.downcast_ref().is_some_and(allot_model::Invalid::quotes_value) => {
            bail!("{cause}")
        }
        Some(cause) => bail!("invalid value {text:?}: {cause}"),
        None => {
            let choices = flag.get_possible_values();
            let names: Vec<_> = choices.iter().map(|choice| choice.get_name()).collect();
            bail!("invalid value {text:?}: use one of {}", names.join(", "))
        }
    }
}

/// Reads `flags` with this file and these variables.
#[cfg(test)]
pub fn read_all<Flags: Parser>(
    file: &str,
    variables: &[(&str, &str)],
    flags: &[&str],
) -> Result<Flags, String> {
    let saved = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&saved, file).unwrap();
    let path = saved.path().to_str().unwrap();
    let arguments = [&["daemon", "--config", path], flags].concat();
    let arguments: Vec<_> = arguments.into_iter().map(OsString::from).collect();
    let variable = |name: &str| variables.iter().find(|(n, _)| *n == name).map(|(_, v)| v.into());
    read(&arguments, variable).map_err(|error| format!("{error:#}").replace(path, "FILE"))
}
