//! The jobs file and the hosts file of the Cook scheduler's simulator.

use std::sync::Arc;

use allot_model::units::{parse_size, parse_thousandths};
use allot_model::{Attributes, Invalid, Quantities, ResourceName, RoleName};

use super::agents::{self, Agents};
use super::collect::{Job, Jobs, Notes};
use super::error::Fault;
use super::json::{self, Node};
use super::number::{self, MILLISECONDS};
use super::{AgentGroup, Trace, parse_agent_resources};

pub(super) fn trace(text: &str) -> Result<Trace, Fault> {
    let (mut jobs, mut notes) = (Jobs::default(), Notes::default());
    for (number, node) in (1..).zip(json::records(text)?) {
        let job = job(number, node, &mut notes)?;
        jobs.add(job, &mut notes).map_err(|why| node.place(Fault::new(why)))?;
    }
    jobs.finish(notes)
}

fn job(number: u64, node: Node, notes: &mut Notes) -> Result<Job, Fault> {
    let job = node.object()?;
    let submit = job.get("submit-time-ms")?.number(|text| MILLISECONDS.time(text))?;
    let mut duration = job.get("run-time-ms")?.number(|text| MILLISECONDS.duration(text))?;
    if let Some(limit) = job.optional("job/max-runtime") {
        // No bound on this one: the largest 64-bit number stands for no limit.
        let millis = limit.number(|text| number::count(text, u64::MAX))?;
        if u128::from(millis) < duration.as_millis() {
            notes.add("jobs that would outrun their job/max-runtime, ended there");
            duration = std::time::Duration::from_millis(millis);
        }
    }
    if job.optional("job/group").is_some() {
        notes.add("jobs in a group, placed each on its own");
    }
    let name = job.optional("job/uuid").map(|uuid| uuid.text(str::parse)).transpose()?;
    let priority = job.optional("job/priority").map(|value| value.number(number::priority));
    Ok(Job {
        tenant: job.get("job/user")?.text(str::parse)?,
        role: None,
        name: name.unwrap_or_else(|| format!("job {number}")),
        submit,
        duration,
        count: 1,
        shape: request(job.get("job/resource")?)?.into(),
        priority: priority.transpose()?.unwrap_or(0),
    })
}

fn request(list: Node) -> Result<Quantities, Fault> {
    let mut amounts = Quantities::default();
    for entry in list.list()? {
        let entry = entry.object()?;
        let kind = entry.get("resource/type")?;
        let name: ResourceName =
            kind.text(|text| text.strip_prefix("resource.type/").unwrap_or(text).parse())?;
        if amounts.get(&name) != 0 {
            return Err(kind.refuse("the job asks for this resource twice"));
        }
        amounts.set(&name, entry.get("resource/amount")?.number(|text| amount(&name, text))?);
    }
    Ok(amounts)
}

/// Cook's megabytes are Mesos's, which are MiB.
fn amount(name: &ResourceName, text: &str) -> Result<u64, String> {
    match name {
        ResourceName::Mem | ResourceName::Disk => parse_size(&format!("{text}MiB"))
            .map_err(|_| "expected a number of megabytes, such as 512".into()),
        ResourceName::Ports => number::count(text, u16::MAX.into()),
        _ => parse_thousandths(text),
    }
}

pub(super) fn agents(text: &str) -> Result<Vec<AgentGroup>, Fault> {
    let mut agents = Agents::default();
    for node in json::records(text)? {
        let host = node.object()?;
        let (name, resources) = (host.get("hostname")?, host.get("resources")?);
        let total = parse_agent_resources(&resource_text(resources)?);
        let total = total.map_err(|why| resources.place(Fault::new(why)))?;
        let mut group = agents::one(&name.text(str::parse)?, total);
        if let Some(given) = host.optional("attributes") {
            let mut attributes = Attributes::default();
            for (name, value) in given.object()?.fields {
                value.text(|value| attributes.insert(&name, value))?;
            }
            group.attributes = Arc::new(attributes);
        }
        agents.add(group).map_err(|why| name.refuse(why))?;
    }
    agents.finish()
}

/// Rewrites `{"cpus": {"*": 4, "eng": 2}}` as `cpus(*):4;cpus(eng):2;`.
fn resource_text(resources: Node) -> Result<String, Fault> {
    let mut text = String::new();
    for (name, by_role) in resources.object()?.fields {
        let refuse = |why: Invalid| by_role.place(Fault::new(why));
        let name: ResourceName = name.parse().map_err(refuse)?;
        for (role, value) in by_role.object()?.fields {
            if role != "*" {
                role.parse::<RoleName>().map_err(refuse)?;
            }
            let value = if name == ResourceName::Ports {
                format!("[{}]", port_ranges(value)?.join(","))
            } else {
                name.format_amount(value.number(|text| amount(&name, text))?)
            };
            text += &format!("{name}({role}):{value};");
        }
    }
    Ok(text)
}

fn port_ranges(list: Node) -> Result<Vec<String>, Fault> {
    let range = |range: Node| {
        let range = range.object()?;
        let port = |key, least| range.get(key)?.number(|text| number::whole(text, least, 65535));
        let first = port("begin", 1)?;
        Ok(format!("{first}-{}", port("end", first)?))
    };
    list.list()?.into_iter().map(range).collect()
}
