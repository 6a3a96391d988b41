//! Works out what a Slurm job held, and divides it into one task for each node.

use allot_model::{Quantities, ResourceName, Resources};

use super::value;
use crate::trace::collect::Notes;
use crate::trace::error::Fault;
use crate::trace::table::Row;

/// Slurm's "trackable resources": the totals of a job, over all of its nodes.
#[derive(Default)]
struct Tres {
    cpus: Option<u64>,
    nodes: Option<u64>,
    bytes: Option<u64>,
    gpus: Option<u64>,
}

impl Tres {
    /// Reads a list such as `cpu=8,gres/gpu:a100=2,gres/gpu=2,mem=32G,node=1`.
    fn parse(text: &str) -> Result<Self, String> {
        let mut tres = Self::default();
        let mut typed_gpus = 0;
        for entry in text.split_terminator(',') {
            let (name, amount) =
                entry.split_once('=').ok_or("expected a list such as cpu=8,mem=32G,node=1")?;
            match name.trim() {
                "cpu" => tres.cpus = value::count(amount)?,
                "node" => tres.nodes = value::count(amount)?,
                "mem" => tres.bytes = value::bytes(amount)?,
                "gres/gpu" => tres.gpus = value::count(amount)?,
                name if name.starts_with("gres/gpu:") => {
                    typed_gpus += value::count(amount)?.unwrap_or(0);
                }
                _ => {}
            }
        }
        // `gres/gpu` includes the GPUs that are also listed by type.
        tres.gpus = tres.gpus.or((typed_gpus > 0).then_some(typed_gpus));
        Ok(tres)
    }
}

/// The job's total from `ReqMem`. Older versions add `c` for each CPU or `n` for each node, and
/// newer ones print the total.
fn requested_bytes(text: &str, cpus: u64, nodes: u64) -> Result<Option<u64>, String> {
    let (size, times) = match (text.strip_suffix('c'), text.strip_suffix('n')) {
        (Some(size), _) => (size, cpus),
        (_, Some(size)) => (size, nodes),
        _ => (text, 1),
    };
    let total = |bytes: u64| bytes.checked_mul(times).ok_or("the amount is too large".into());
    value::bytes(size)?.map(total).transpose()
}

/// How many tasks the job becomes, and what each asks for. `None`, with a note, if its CPUs are
/// unknown.
pub(super) fn tasks(row: &Row, notes: &mut Notes) -> Result<Option<(u64, Resources)>, Fault> {
    let count = |name| row.optional(name, value::count).map(Option::flatten);
    let allocated = row.optional("AllocTRES", Tres::parse)?;
    let requested = row.optional("ReqTRES", Tres::parse)?.unwrap_or_default();
    let gpus = allocated.as_ref().unwrap_or(&requested).gpus.unwrap_or(0);
    let allocated = allocated.unwrap_or_default();

    let allocated_cpus = allocated.cpus.or(count("AllocCPUS")?).or(count("NCPUS")?);
    let Some(cpus) = allocated_cpus.or(requested.cpus).or(count("ReqCPUS")?) else {
        notes.add("jobs with an unknown number of processors, left out");
        return Ok(None);
    };
    let known_nodes =
        allocated.nodes.or(count("AllocNodes")?).or(count("NNodes")?).or(requested.nodes);
    let nodes = known_nodes.unwrap_or(1);
    let asked = row.optional("ReqMem", |text| requested_bytes(text, cpus, nodes))?.flatten();
    let bytes = allocated.bytes.or(asked).or(requested.bytes);
    notes.add_each([
        (nodes > 1, "jobs on several nodes, split into tasks that start independently"),
        (known_nodes.is_none(), "jobs with an unknown number of nodes, run as one task"),
        (allocated_cpus.is_none(), "jobs with no allocated processors, given those they requested"),
        (bytes.is_none(), "jobs whose memory is unknown, given none"),
    ]);
    let shape = [
        (ResourceName::Cpus, cpus * 1000 / nodes),
        (ResourceName::Mem, bytes.unwrap_or(0) / nodes),
        (ResourceName::gpus(), gpus * 1000 / nodes),
    ];
    Ok(Some((nodes, Quantities::from_iter(shape).into())))
}
