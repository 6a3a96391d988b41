//! Reads the sections `[agents]`, `[roles]` and `[failures]`.

use std::sync::Arc;

use allot_model::units::parse_bool;
use allot_model::{Hostname, RoleName, RoleUpdate, check_overhead, parse_overhead};

use super::document::Entry;
use super::fields::{Fields, count, remedy_for, span, tables, word};
use super::{Failure, FailureKind, Result, refuse};
use crate::trace::{AgentGroup, parse_agent_resources};

const AGENTS: u64 = 1_000_000;

/// `listed` are the agents of a file, which come first.
pub fn agents(entries: &[Entry], listed: Vec<AgentGroup>) -> Result<Vec<AgentGroup>> {
    let keys = ["count", "resources", "attributes", "executor_overhead", "joins_at"];
    let mut groups = listed;
    for fields in tables(entries, "agents", &keys)? {
        // Leaves room for an agent's number.
        let longest = format!("{}-{AGENTS}", fields.name).parse::<Hostname>();
        (fields.name.parse::<Hostname>().and(longest)).or_else(|why| refuse(fields.place, why))?;
        let Some((resources, reservations)) = fields.get("resources", parse_agent_resources)?
        else {
            return fields.missing("resources", "\"cpus:16;mem:64GiB\"");
        };
        let overhead = fields.get("executor_overhead", parse_overhead)?.unwrap_or_default();
        check_overhead(&overhead, resources.amounts())
            .or_else(|why| refuse(fields.origin("executor_overhead"), why))?;
        groups.push(AgentGroup {
            name: fields.name.into(),
            count: fields.get("count", count(0, AGENTS))?.unwrap_or(1),
            resources,
            reservations,
            attributes: Arc::new(fields.parsed("attributes")?.unwrap_or_default()),
            overhead,
            joins_at: fields.get("joins_at", span)?.unwrap_or_default(),
        });
    }
    match groups.iter().map(|group| group.count).sum() {
        0 => refuse(
            "there are no agents",
            "add [agents.NAME] with count and resources, or give --agents and --agent-resources, \
             or --agents-file",
        ),
        1..=AGENTS => Ok(groups),
        all => refuse(&format!("there are {all} agents"), format!("the limit is {AGENTS}")),
    }
}

/// Parents come before their sub-roles, whose guarantees are checked against theirs.
pub fn roles(entries: &[Entry]) -> Result<Vec<(RoleName, RoleUpdate)>> {
    let mut roles = Vec::new();
    for fields in tables(entries, "roles", &["weight", "guarantee", "limit", "revocable"])? {
        let mut update = RoleUpdate::default();
        update.weight = fields.parsed("weight")?;
        update.guarantee = fields.get("guarantee", |text| match text.trim() {
            "" | "none" => Ok(Default::default()),
            _ => text.parse(),
        })?;
        update.limit = fields.parsed("limit")?;
        update.revocable = fields.get("revocable", parse_bool)?;
        // A guarantee may exceed the capacity until all agents have joined.
        update.force = true;
        let name: RoleName = fields.name.parse().or_else(|why| refuse(fields.place, why))?;
        roles.push((name, update));
    }
    roles.sort_by(|left, right| left.0.cmp(&right.0));
    Ok(roles)
}

pub fn failures(entries: &[Entry], groups: &[AgentGroup], seed: u64) -> Result<Vec<Failure>> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut failures = Vec::new();
    let keys = ["kind", "at", "lasts", "agents", "count", "deadline"];
    for fields in tables(entries, "failures", &keys)? {
        let kind = match fields.get("kind", word(&["crash", "partition", "drain", "master"]))? {
            Some("crash") => FailureKind::Crash,
            Some("partition") => FailureKind::Partition,
            Some("drain") => FailureKind::Drain { deadline: fields.get("deadline", span)? },
            Some(_) => FailureKind::Master,
            None => return fields.missing("kind", "\"crash\""),
        };
        if fields.has("deadline") && !matches!(kind, FailureKind::Drain { .. }) {
            return refuse(fields.origin("deadline"), "this needs kind = \"drain\"");
        }
        let Some(at) = fields.get("at", span)? else { return fields.missing("at", "\"10min\"") };
        let lasts = fields.get("lasts", span)?;
        let agents = match kind {
            FailureKind::Master if lasts.is_none() => return fields.missing("lasts", "\"30s\""),
            FailureKind::Master if fields.has("agents") || fields.has("count") => {
                return refuse(fields.place, "a failure of the master takes no agents or count");
            }
            FailureKind::Master => Vec::new(),
            _ => victims(&fields, groups, &mut random)?,
        };
        failures.push(Failure { kind, at, lasts, agents });
    }
    Ok(failures)
}

fn victims(
    fields: &Fields,
    groups: &[AgentGroup],
    random: &mut fastrand::Rng,
) -> Result<Vec<usize>> {
    let names = groups.iter().map(|group| &*group.name);
    let chosen = fields.list("agents", |text| {
        let name = names.clone().find(|&name| name == text);
        name.ok_or_else(|| format!("no group has that name; {}", remedy_for(text, names.clone())))
    })?;
    let all = groups.iter().flat_map(|group| (0..group.count).map(|_| &*group.name));
    let among = all.enumerate().filter(|(_, name)| chosen.is_empty() || chosen.contains(name));
    let among: Vec<_> = among.map(|(place, _)| place).collect();
    let usual = if chosen.is_empty() { 1 } else { among.len() };
    let wanted = fields.get("count", count(0, among.len() as u64))?.map_or(usual, |n| n as usize);
    Ok(random.choose_multiple(among, wanted))
}
