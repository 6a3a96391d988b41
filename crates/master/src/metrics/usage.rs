//! The counters of usage. They are the archive's totals, so they go on after a change of leader.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use allot_proto::v1::{ResourceTime, Usage};

use super::cardinality::{OTHER, RESOURCES, ROLES};
use super::writer::MetricWriter;

type Part = fn(&Usage) -> &Option<ResourceTime>;

const FAMILIES: [(&str, &str, Part); 4] = [
    ("allot_usage_allocated_seconds", "Resources held by tasks, times seconds.", |it| {
        &it.allocated
    }),
    ("allot_usage_overhead_seconds", "Executor overhead, times seconds.", |it| &it.overhead),
    ("allot_usage_lost_seconds", "Resources whose work was revoked, times seconds.", |it| &it.lost),
    ("allot_usage_measured_seconds", "Resources that ended tasks used, times seconds.", |it| {
        &it.measured
    }),
];

/// For each family, the values by role and resource.
type Values = [BTreeMap<(String, String), f64>; FAMILIES.len()];

#[derive(Clone, Debug, Default)]
pub(super) struct UsageCounters {
    /// A name keeps its series once it has one, so that no counter falls.
    roles: BTreeSet<String>,
    resources: BTreeSet<String>,
    values: Values,
}

fn label(names: &mut BTreeSet<String>, limit: usize, name: &str) -> String {
    if names.len() < limit {
        names.insert(name.into());
    }
    if names.contains(name) { name } else { OTHER }.into()
}

impl UsageCounters {
    pub(super) fn update(&mut self, totals: &[(String, Usage)]) {
        let mut sums = Values::default();
        for (role, usage) in totals {
            let role = label(&mut self.roles, ROLES, role);
            for ((_, _, part), sums) in FAMILIES.iter().zip(&mut sums) {
                let Some(ResourceTime { cpus, mem, disk, custom }) = part(usage) else { continue };
                let custom = custom.iter().map(|(name, amount)| (name.as_str(), amount));
                let all = [("cpus", cpus), ("mem", mem), ("disk", disk)].into_iter().chain(custom);
                for (name, amount) in all.filter(|it| *it.1 > 0.0) {
                    let resource = label(&mut self.resources, RESOURCES, name);
                    *sums.entry((role.clone(), resource)).or_default() += amount;
                }
            }
        }
        // A task counts until the master hears of its end, and that end may be a little earlier.
        for (values, sums) in self.values.iter_mut().zip(sums) {
            for (labels, sum) in sums {
                let value = values.entry(labels).or_default();
                *value = value.max(sum);
            }
        }
    }

    pub(super) fn write(&self, page: &mut MetricWriter<'_>) -> fmt::Result {
        FAMILIES.iter().zip(&self.values).try_for_each(|((name, help, _), values)| {
            let rows = values.iter().map(|((role, resource), value)| {
                ([("role", role.as_str()), ("resource", resource.as_str())], *value)
            });
            page.counters(name, help, rows)
        })
    }
}
