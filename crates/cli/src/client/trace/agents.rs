//! agents.csv: one row for each agent, with its resources as `allot-agent` takes them.

use std::collections::{BTreeMap, HashSet};

use allot_model::Resources;
use allot_model::agent::AgentInfo;
use allot_sdk::api;

use crate::client::cells;

pub fn table(agents: &[api::AgentView]) -> anyhow::Result<Vec<u8>> {
    let mut rows = Vec::new();
    for agent in agents {
        let info = AgentInfo::try_from(agent.info.clone().unwrap_or_default())?;
        let mut reserved = Vec::new();
        for it in &agent.reservations {
            let resources = Resources::try_from(it.resources.clone().unwrap_or_default())?;
            reserved.push((cells::name(&it.role), resources));
        }
        rows.push((info, reserved));
    }
    rows.sort_by(|(a, _), (b, _)| a.hostname.cmp(&b.hostname));

    let mut names = HashSet::new();
    let mut csv = csv::Writer::from_writer(Vec::new());
    csv.write_record(["name", "resources", "count", "attributes", "executor_overhead"])?;
    for (info, reserved) in rows {
        // Agents may share a hostname, but row names must be unique.
        let mut name = cells::name(info.hostname.as_str());
        let mut number = 1;
        while !names.insert(name.clone()) {
            number += 1;
            name = format!("{}_{number}", cells::name(info.hostname.as_str()));
        }
        let attributes = info.attributes.iter();
        let attributes = attributes.map(|(name, value)| format!("{}:{value}", cells::name(name)));
        csv.write_record([
            name,
            resources(info.resources, &reserved),
            "1".into(),
            attributes.collect::<Vec<_>>().join(";"),
            if info.overhead.is_empty() { String::new() } else { info.overhead.to_string() },
        ])?;
    }
    Ok(csv.into_inner()?)
}

/// Writes resources as `--resources` takes them. There, reservations are in addition to the
/// unreserved amounts, and must name each port and device.
fn resources(mut left: Resources, reserved: &[(String, Resources)]) -> String {
    let mut by_role = BTreeMap::<&str, Resources>::new();
    // Take named ports and devices first, or a count might pick one that another reservation names.
    let named = reserved.iter().map(|(role, all)| (role, all.named()));
    let counted = reserved.iter().map(|(role, all)| (role, all.lacking(&all.named())));
    for (role, part) in named.chain(counted) {
        let part = left.pick_up_to(&part);
        left -= &part;
        *by_role.entry(role).or_default() += &part;
    }
    let mut entries = vec![left.to_string()];
    for (role, part) in by_role.iter().filter(|(_, part)| !part.is_empty()) {
        let label = format!("({role}):");
        entries.extend(part.to_string().split(';').map(|entry| entry.replacen(':', &label, 1)));
    }
    entries.join(";")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reservations_come_out_of_the_total_with_their_ports_named() {
        let reserved = [("a", "cpus:1;ports:1"), ("b", "ports:[80];gpus:1"), ("a", "cpus:2")];
        let reserved = reserved.map(|(role, text)| (role.into(), text.parse().unwrap()));
        assert_eq!(
            resources("cpus:4;ports:[80-82];gpus:{0,1}".parse().unwrap(), &reserved),
            "cpus:1;ports:[82];gpus:{1};cpus(a):3;ports(a):[81];ports(b):[80];gpus(b):{0}"
        );
    }
}
