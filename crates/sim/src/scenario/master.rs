//! `[master]` and `[protections]`: the core's settings, under the names that the daemon has.

use allot_core::Settings;
use allot_model::units::{parse_bool, parse_period, parse_size};

use super::document::Entry;
use super::fields::{count, span, table};
use super::{Result, refuse};

/// The keys of `[master]`.
pub const KEYS: [&str; 17] = [
    "offer_lease",
    "offer_hold",
    "earmark_after",
    "revocation",
    "revoke_after",
    "revoke_notice",
    "revoke_rate",
    "max_revoke_grace",
    "min_runtime",
    "max_lost_work",
    "default_mem",
    "placement",
    "overhead_policy",
    "agent_timeout",
    "lost_after",
    "task_history",
    "max_uncommitted",
];

pub const PROTECTIONS: [&str; 5] =
    ["holds", "progress_floor", "earmarks", "whole_offers", "visible_overhead"];

pub fn read(entries: &[Entry]) -> Result<Settings> {
    let (master, mut it) = (table(entries, "master", &KEYS)?, Settings::default());
    for (key, value) in [
        ("offer_lease", &mut it.offer_lease),
        ("offer_hold", &mut it.offer_hold),
        ("earmark_after", &mut it.earmark_after),
        ("revoke_after", &mut it.revoke_after),
        ("revoke_notice", &mut it.revoke_notice),
        ("max_revoke_grace", &mut it.max_revoke_grace),
        ("agent_timeout", &mut it.agent_timeout),
        ("lost_after", &mut it.lost_after),
    ] {
        *value = master.get(key, parse_period)?.unwrap_or(*value);
    }
    it.min_runtime = master.get("min_runtime", span)?.unwrap_or(it.min_runtime);
    it.max_lost_work = master.get("max_lost_work", span)?.unwrap_or(it.max_lost_work);
    it.default_mem = master.get("default_mem", parse_size)?.unwrap_or(it.default_mem);
    if !master.has("offer_hold") {
        it.offer_hold = it.offer_hold.min(it.offer_lease);
    }
    it.revocation = master.parsed("revocation")?.unwrap_or(it.revocation);
    it.placement = master.parsed("placement")?.unwrap_or(it.placement);
    it.overhead_policy = master.parsed("overhead_policy")?.unwrap_or(it.overhead_policy);
    let counted = |key| master.get(key, count(1, u32::MAX.into()));
    it.revoke_rate = counted("revoke_rate")?.map_or(it.revoke_rate, |rate| rate as u32);
    it.task_history = counted("task_history")?.map_or(it.task_history, |tasks| tasks as usize);
    it.max_uncommitted = counted("max_uncommitted")?.unwrap_or(it.max_uncommitted);
    it.check().or_else(|why| refuse(master.place, why))?;
    it.simulation.trust_connections = true;

    let (protections, on) =
        (table(entries, "protections", &PROTECTIONS)?, &mut it.simulation.protections);
    let switches = [
        &mut on.holds,
        &mut on.progress_floor,
        &mut on.earmarks,
        &mut on.whole_offers,
        &mut on.visible_overhead,
    ];
    for (key, switch) in PROTECTIONS.into_iter().zip(switches) {
        *switch = protections.get(key, parse_bool)?.unwrap_or(true);
    }
    Ok(it)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_setting_that_a_master_reports_can_be_set() {
        let mut lines = vec!["[master]".to_string()];
        let mut wanted = Vec::new();
        for ((key, default), number) in Settings::default().entries().into_iter().zip(0..) {
            let value = match key {
                "placement" => "spread".into(),
                "revocation" => "dry-run".into(),
                "overhead_policy" => "charged".into(),
                "offer_lease" => "50s".into(),
                "default_mem" => "3GiB".into(),
                _ if default.parse::<u64>().is_ok() => format!("{}", 100 + number),
                _ => format!("{}s", 31 + number),
            };
            lines.push(format!("{key} = {value:?}"));
            wanted.push((key, value));
        }
        let document = super::super::document::parse("", &lines.join("\n")).unwrap();
        assert_eq!(read(&document.entries).unwrap().entries(), wanted);
    }
}
