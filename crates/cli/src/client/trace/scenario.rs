//! scenario.toml: the master's settings, the roles' settings, and the names of the two tables.

use std::collections::BTreeMap;
use std::fmt::Write;

use allot_json::Timestamp;
use allot_model::RoleSettings;
use allot_sdk::api;

use super::{AGENTS, TRACE};
use crate::client::cells;

/// Quotes a string for TOML, which accepts every JSON escape.
fn quoted(text: impl ToString) -> serde_json::Value {
    text.to_string().into()
}

pub fn text(status: &api::ClusterStatus, roles: &[api::RoleView]) -> anyhow::Result<String> {
    let time = Timestamp::from_micros(status.time_unix_micros).to_the_second();
    let description = format!("The history of cluster {} up to {time}", status.cluster_id);
    let mut text = format!("description = {}\n\n[master]\n", quoted(description));
    for (key, value) in BTreeMap::from_iter(&status.settings) {
        match value.parse::<u64>() {
            Ok(count) => writeln!(text, "{key} = {count}"),
            Err(_) => writeln!(text, "{key} = {}", quoted(value)),
        }?;
    }
    for role in roles {
        let settings = RoleSettings::try_from(role.settings.clone().unwrap_or_default())?;
        if settings == RoleSettings::default() {
            continue;
        }
        writeln!(text, "\n[roles.{}]", quoted(cells::name(&role.name)))?;
        writeln!(text, "weight = {}", settings.weight)?;
        if !settings.guarantee.is_empty() {
            writeln!(text, "guarantee = {}", quoted(&settings.guarantee))?;
        }
        if !settings.limit.is_empty() {
            writeln!(text, "limit = {}", quoted(&settings.limit))?;
        }
        writeln!(text, "revocable = {}", settings.revocable)?;
    }
    writeln!(text, "\n[trace]\nfile = {}\nagents_file = {}", quoted(TRACE), quoted(AGENTS))?;
    Ok(text)
}
