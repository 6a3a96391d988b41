//! Tells which format a file is in, and hands it to that format's reader.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use allot_model::Invalid;

use super::error::Fault;
use super::table::Table;
use super::{AgentGroup, Trace, TraceError, alibaba, cook, json, plain, sacct, swf, text};

const NOT_TASKS: &str = "it lists agents, not tasks";
const NOT_AGENTS: &str = "it lists tasks, not agents";
const ACCEPTED: &str = "a trace is plain CSV, an Alibaba pod list, Cook's JSON, the Standard \
    Workload Format or the output of sacct --parsable2 with its header, and --trace-format names \
    one that is not detected";

/// The formats of a trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// A table with the columns `submit,duration,tenant,cpus,mem`.
    Csv,
    /// The pod list of Alibaba's GPU cluster trace of 2023.
    Alibaba,
    /// The JSON of the Cook scheduler's simulator.
    Cook,
    /// The Standard Workload Format.
    Swf,
    /// What Slurm's `sacct --parsable2` prints.
    Sacct,
}

impl FromStr for Format {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.trim().to_ascii_lowercase().as_str() {
            "csv" => Ok(Self::Csv),
            "alibaba" => Ok(Self::Alibaba),
            "cook" => Ok(Self::Cook),
            "swf" => Ok(Self::Swf),
            "sacct" => Ok(Self::Sacct),
            _ => Err(Invalid::value("trace format", text, "use csv, alibaba, cook, swf or sacct")),
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Csv => "csv",
            Self::Alibaba => "alibaba",
            Self::Cook => "cook",
            Self::Swf => "swf",
            Self::Sacct => "sacct",
        })
    }
}

/// Reads a trace. Without a `format`, the content tells which it is.
pub fn read_trace(path: &Path, format: Option<Format>) -> Result<Trace, TraceError> {
    text::read(path).and_then(|text| trace(&text, format)).map_err(|fault| fault.in_file(path))
}

/// Reads a list of agents: Allot's own table, Alibaba's node list or Cook's hosts file.
pub fn read_agents(path: &Path) -> Result<Vec<AgentGroup>, TraceError> {
    text::read(path).and_then(|text| agents(&text)).map_err(|fault| fault.in_file(path))
}

fn trace(text: &str, format: Option<Format>) -> Result<Trace, Fault> {
    match format {
        Some(Format::Csv) => plain::trace(&Table::find(text, &[&plain::TASKS])?),
        Some(Format::Alibaba) => alibaba::trace(&Table::find(text, &[&alibaba::PODS])?),
        Some(Format::Cook) => cook::trace(text),
        Some(Format::Swf) => swf::trace(text),
        Some(Format::Sacct) => sacct::trace(text),
        None if json::is_json(text) => cook::trace(text).map_err(|fault| {
            if cook::agents(text).is_ok() { Fault::new(NOT_TASKS) } else { fault }
        }),
        None => match Table::find(text, &[&plain::TASKS, &alibaba::PODS]) {
            Ok(table) if std::ptr::eq(table.schema, &plain::TASKS) => plain::trace(&table),
            Ok(table) => alibaba::trace(&table),
            Err(_) if swf::resembles(text) => swf::trace(text),
            Err(_) if sacct::resembles(text) => sacct::trace(text),
            Err(_) if agents(text).is_ok() => Err(Fault::new(NOT_TASKS)),
            Err(fault) => Err(fault.with_remedy(ACCEPTED)),
        },
    }
}

fn agents(text: &str) -> Result<Vec<AgentGroup>, Fault> {
    if json::is_json(text) {
        return cook::agents(text).map_err(|fault| {
            if cook::trace(text).is_ok() { Fault::new(NOT_AGENTS) } else { fault }
        });
    }
    // An exported trace has the columns `name` and `resources` too.
    if Table::find(text, &[&plain::TASKS, &alibaba::PODS]).is_ok() {
        return Err(Fault::new(NOT_AGENTS));
    }
    let table = Table::find(text, &[&plain::AGENTS, &alibaba::NODES])
        .map_err(|fault| if sacct::resembles(text) { Fault::new(NOT_AGENTS) } else { fault })?;
    if std::ptr::eq(table.schema, &plain::AGENTS) {
        plain::agents(&table)
    } else {
        alibaba::agents(&table)
    }
}
