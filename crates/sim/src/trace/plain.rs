//! Allot's own tables: the plain trace and the list of agents.

use std::sync::Arc;

use allot_model::units::{parse_size, parse_thousandths};
use allot_model::{Invalid, Quantities, ResourceName, Resources, check_overhead, parse_overhead};

use super::agents::{self, Agents};
use super::collect::{Job, Jobs, Notes};
use super::error::Fault;
use super::number::{self, SECONDS};
use super::table::{Row, Schema, Table};
use super::{AgentGroup, Trace, limits, parse_agent_resources};

pub(super) static TASKS: Schema = Schema {
    what: "a plain trace",
    required: &["submit", "duration", "tenant", "cpus", "mem"],
    optional: &["count", "name", "role", "priority", "gpus", "disk", "ports", "resources"],
    textual: &["tenant", "name", "role", "resources"],
};

pub(super) static AGENTS: Schema = Schema {
    what: "a list of agents",
    required: &["name", "resources"],
    optional: &["count", "attributes", "executor_overhead"],
    textual: &["name", "resources", "attributes", "executor_overhead"],
};

pub(super) fn trace(table: &Table) -> Result<Trace, Fault> {
    let (mut jobs, mut notes) = (Jobs::default(), Notes::default());
    table.rows(&mut notes, |row, notes| {
        let job = Job {
            submit: row.get("submit", |text| SECONDS.time(text))?,
            duration: row.get("duration", |text| SECONDS.duration(text))?,
            tenant: row.get("tenant", |text| {
                text.parse()
                    .map_err(|why: Invalid| why.to_string().replacen("framework", "tenant", 1))
            })?,
            role: row.optional("role", str::parse)?,
            name: row.label(),
            count: row.optional("count", |text| number::count(text, limits::TASKS))?.unwrap_or(1),
            shape: shape(row)?,
            priority: row.optional("priority", number::priority)?.unwrap_or(0),
        };
        jobs.add(job, notes).map_err(|why| Fault::new(why).on_line(row.line))
    })?;
    jobs.finish(notes)
}

fn shape(row: &Row) -> Result<Resources, Fault> {
    let ports = |text: &str| number::count(text, allot_model::limits::PORTS_BY_COUNT);
    let mut amounts = Quantities::default();
    amounts.set(&ResourceName::Cpus, row.get("cpus", parse_thousandths)?);
    amounts.set(&ResourceName::Mem, row.get("mem", parse_size)?);
    amounts.set(&ResourceName::Disk, row.optional("disk", parse_size)?.unwrap_or(0));
    amounts.set(&ResourceName::Ports, row.optional("ports", ports)?.unwrap_or(0));
    if let Some(gpus) = row.optional("gpus", parse_thousandths)? {
        amounts.set(&ResourceName::gpus(), gpus);
    }
    let mut shape = Resources::from(amounts);
    if let Some(more) = row.optional("resources", str::parse::<Resources>)? {
        let twice = more.amounts().iter().find(|(name, _)| shape.amounts().get(name) != 0);
        if let Some((name, _)) = twice {
            let why = format!("{name} is given in its own column too; keep one of them");
            return Err(row.refuse("resources", why));
        }
        shape += &more;
        shape.check_request().map_err(|why| row.refuse("resources", why))?;
    }
    Ok(shape)
}

pub(super) fn agents(table: &Table) -> Result<Vec<AgentGroup>, Fault> {
    check_unused(table)?;
    let mut agents = Agents::default();
    table.rows(&mut Notes::default(), |row, _| {
        let name = row.get("name", str::parse)?;
        let mut group = agents::one(&name, row.get("resources", parse_agent_resources)?);
        let count = row.optional("count", |text| number::count(text, limits::AGENTS))?;
        group.count = count.unwrap_or(1);
        group.attributes = Arc::new(row.optional("attributes", str::parse)?.unwrap_or_default());
        group.overhead = row.optional("executor_overhead", parse_overhead)?.unwrap_or_default();
        check_overhead(&group.overhead, group.resources.amounts())
            .map_err(|why| row.refuse("executor_overhead", why))?;
        agents.add(group).map_err(|why| row.refuse("name", why))
    })?;
    agents.finish()
}

/// Rejects an unknown column that looks like a resource. A list of agents has no notes in which the
/// report could mention it.
fn check_unused(table: &Table) -> Result<(), Fault> {
    for (at, heading) in table.unused() {
        let heading = heading.to_ascii_lowercase();
        let is_near = |name: &&&str| {
            name.ends_with(&format!("_{heading}")) || strsim::osa_distance(name, &heading) <= 1
        };
        if let Some(name) = AGENTS.optional.iter().find(is_near) {
            return Err(table.refuse_heading(at, format!("write {name}, or remove the column")));
        }
    }
    Ok(())
}
