//! Gathers what the readers find into a [`Trace`], within the limits.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allot_model::{FrameworkName, Invalid, Resources, RoleName};

use super::error::Fault;
use super::{Submission, Tenant, Trace, limits};

/// How often a reader assumed something or left something out.
#[derive(Default)]
pub(super) struct Notes(Vec<(Cow<'static, str>, u64)>);

impl Notes {
    pub fn add(&mut self, what: &'static str) {
        self.add_many(what, 1);
    }

    /// Adds each note whose condition holds.
    pub fn add_each(&mut self, notes: impl IntoIterator<Item = (bool, &'static str)>) {
        notes.into_iter().for_each(|(applies, what)| self.add_many(what, applies.into()));
    }

    pub fn add_many(&mut self, what: impl Into<Cow<'static, str>>, count: u64) {
        let what = what.into();
        match self.0.iter_mut().find(|(known, _)| *known == what) {
            Some((_, sum)) => *sum += count,
            None if count > 0 => self.0.push((what, count)),
            None => {}
        }
    }

    fn into_lines(mut self) -> Vec<String> {
        self.0.sort();
        self.0.iter().map(|(what, count)| format!("{what}: {count}")).collect()
    }
}

/// One row of a trace.
pub(super) struct Job {
    pub tenant: FrameworkName,
    pub role: Option<RoleName>,
    pub name: String,
    /// Microseconds from the file's own origin, within [`limits::TIME`].
    pub submit: i64,
    pub duration: Duration,
    pub count: u64,
    pub shape: Resources,
    pub priority: i32,
}

#[derive(Default)]
pub(super) struct Jobs {
    /// Times count from the earliest that the limits allow, and are shifted once all are read.
    tenants: BTreeMap<FrameworkName, BTreeMap<RoleName, Vec<Submission>>>,
    frameworks: usize,
    tasks: u64,
    total_micros: u128,
}

impl Jobs {
    pub fn add(&mut self, job: Job, notes: &mut Notes) -> Result<(), Invalid> {
        let Job { tenant, role, mut name, submit, duration, count, shape, priority } = job;
        if count == 0 {
            notes.add("rows with a count of 0, left out");
            return Ok(());
        }
        if shape.is_empty() {
            notes.add_many("tasks that ask for no resource, left out", count);
            return Ok(());
        }
        shape.check_request()?;
        self.tasks += count;
        Invalid::unless_within("tasks", self.tasks as usize, limits::TASKS as usize)?;
        self.total_micros += duration.as_micros() * u128::from(count);
        if self.total_micros > limits::TOTAL_DURATION.as_micros() {
            let years = limits::TOTAL_DURATION.as_secs() / (365 * 24 * 3600);
            return Err(Invalid::new(format!(
                "the durations so far add up to more than the limit of {years} years; are they in \
                 a smaller unit?"
            )));
        }
        if duration.is_zero() {
            notes.add_many("tasks that run for no time, kept", count);
        }
        if name.contains(char::is_control) {
            name = name.replace(char::is_control, " ");
        }
        let at = Duration::from_micros((limits::TIME.as_micros() as i64 + submit).unsigned_abs());
        let submission = Submission { name, at, duration, count, shape, priority };

        let roles = self.tenants.entry(tenant.clone()).or_default();
        match roles.get_mut(role.as_ref().map_or(tenant.as_str(), RoleName::as_str)) {
            Some(submissions) => submissions.push(submission),
            None => {
                self.frameworks += 1;
                Invalid::unless_within("tenants", self.frameworks, limits::TENANTS)?;
                roles.insert(role.map_or_else(|| tenant.as_str().parse(), Ok)?, vec![submission]);
            }
        }
        Ok(())
    }

    pub fn finish(self, mut notes: Notes) -> Result<Trace, Fault> {
        let all = self.tenants.values().flat_map(BTreeMap::values).flatten();
        let Some(first) = all.map(|submission| submission.at).min() else {
            let notes: String = notes.into_lines().iter().map(|note| format!("; {note}")).collect();
            return Err(Fault::new(format!("it holds no task{notes}")));
        };
        let mut tenants = Vec::new();
        for (name, roles) in self.tenants {
            let is_split = roles.len() > 1;
            if is_split {
                notes.add("tenants with several roles, split into one TENANT@ROLE for each");
            }
            for (role, mut submissions) in roles {
                submissions.iter_mut().for_each(|submission| submission.at -= first);
                if !submissions.is_sorted_by_key(|submission| submission.at) {
                    submissions.sort_by_cached_key(|submission| submission.at);
                }
                let name = if is_split { split_name(&name, &role)? } else { name.clone() };
                tenants.push(Tenant { name, role, submissions });
            }
        }
        tenants.sort_by(|a, b| a.name.cmp(&b.name));
        if let Some(pair) = tenants.windows(2).find(|pair| pair[0].name == pair[1].name) {
            return Err(Fault::new(format!(
                "a tenant with several roles is split into one TENANT@ROLE for each, and two \
                 would be called {}; rename one",
                pair[0].name
            )));
        }
        let spellings =
            tenants.iter().map(|t| t.name.as_str().trim_end_matches('.').to_lowercase());
        notes.add_many(
            "tenants named like another but for case or a final '.', kept apart",
            (tenants.len() - spellings.collect::<BTreeSet<_>>().len()) as u64,
        );
        Ok(Trace { tenants, notes: notes.into_lines() })
    }
}

fn split_name(tenant: &FrameworkName, role: &RoleName) -> Result<FrameworkName, Fault> {
    format!("{tenant}@{}", role.as_str().replace('/', ".")).parse().map_err(|why| {
        Fault::new(format!("a tenant with several roles is split into TENANT@ROLE: {why}"))
    })
}
