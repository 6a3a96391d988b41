//! The pod list and the node list of Alibaba's GPU cluster trace of 2023.

use std::sync::Arc;
use std::time::Duration;

use allot_model::units::MIB;
use allot_model::{Attributes, Quantities, Reservations, ResourceName, Resources};

use super::agents::{self, Agents};
use super::collect::{Job, Jobs, Notes};
use super::error::Fault;
use super::number::{self, SECONDS};
use super::table::{Row, Schema, Table};
use super::{AgentGroup, Trace, limits};

pub(super) static PODS: Schema = Schema {
    what: "an Alibaba pod list",
    required: &[
        "cpu_milli",
        "memory_mib",
        "num_gpu",
        "gpu_milli",
        "qos",
        "creation_time",
        "deletion_time",
        "scheduled_time",
    ],
    optional: &["name", "gpu_spec", "pod_phase"],
    textual: &["qos", "name", "gpu_spec", "pod_phase"],
};

pub(super) static NODES: Schema = Schema {
    what: "an Alibaba node list",
    required: &["sn", "cpu_milli", "memory_mib", "gpu"],
    optional: &["model"],
    textual: &["sn", "model"],
};

/// Far above any machine, and small enough to multiply by a unit.
fn amount(text: &str) -> Result<u64, String> {
    number::count(text, 1_000_000_000)
}

fn resources(row: &Row, gpu_millis: u64) -> Result<Resources, Fault> {
    let amounts = [
        (ResourceName::Cpus, row.get("cpu_milli", amount)?),
        (ResourceName::Mem, row.get("memory_mib", amount)? * MIB),
        (ResourceName::gpus(), gpu_millis),
    ];
    Ok(Quantities::from_iter(amounts).into())
}

pub(super) fn trace(table: &Table) -> Result<Trace, Fault> {
    let (mut jobs, mut notes) = (Jobs::default(), Notes::default());
    table.rows(&mut notes, |row, notes| {
        let time = |text: &str| SECONDS.time(text);
        let submit = row.get("creation_time", time)?;
        let start = row.optional("scheduled_time", time)?;
        let Some(end) = row.optional("deletion_time", time)? else {
            notes.add("tasks with no deletion_time, left out");
            return Ok(());
        };
        let duration = u64::try_from(end - start.unwrap_or(submit)).map(Duration::from_micros);
        let duration = duration.ok().filter(|&span| span <= limits::DURATION).ok_or_else(|| {
            let start = if start.is_some() { "scheduled_time" } else { "creation_time" };
            let most = limits::DURATION.as_secs();
            row.refuse("deletion_time", format!("expected 0 to {most} seconds after {start}"))
        })?;
        let gpus = row.get("num_gpu", amount)?;
        let share = row.get("gpu_milli", |text| number::count(text, 1000))?;
        if gpus > 0 && share == 0 {
            return Err(row.refuse("gpu_milli", "expected 1 to 1000, since num_gpu is not 0"));
        }

        notes.add("tasks whose tenant is their qos class, since the file names no user");
        if start.is_none() {
            notes.add("tasks never scheduled, taken to run from creation to deletion");
        }
        if gpus > 0 && share < 1000 {
            notes.add("tasks that share a GPU, whose fractions add up over a machine's GPUs");
        }
        if !row.text("gpu_spec").is_empty() {
            notes.add("tasks with a gpu_spec, allowed on any type of GPU");
        }
        let job = Job {
            tenant: row.get("qos", str::parse)?,
            role: None,
            name: row.label(),
            submit,
            duration,
            count: 1,
            shape: resources(row, gpus * share)?,
            priority: 0,
        };
        jobs.add(job, notes).map_err(|why| Fault::new(why).on_line(row.line))
    })?;
    jobs.finish(notes)
}

pub(super) fn agents(table: &Table) -> Result<Vec<AgentGroup>, Fault> {
    let mut agents = Agents::default();
    table.rows(&mut Notes::default(), |row, _| {
        let total = resources(row, row.get("gpu", amount)? * 1000)?;
        let mut group = agents::one(&row.get("sn", str::parse)?, (total, Reservations::new()));
        let mut attributes = Attributes::default();
        row.optional("model", |model| attributes.insert("gpu_model", model))?;
        group.attributes = Arc::new(attributes);
        agents.add(group).map_err(|why| row.refuse("sn", why))
    })?;
    agents.finish()
}
