//! Prints what running a job file would change.

use allot_json::job::Plan;
use allot_json::non_empty;
use allot_model::display::counted;
use allot_sdk::{Operator, api};

use crate::client::output::{self, Format};

pub fn show(spec: &api::JobSpec, plan: &api::JobPlan, format: Format) -> anyhow::Result<()> {
    let name = &spec.name;
    let is_cron = matches!(spec.kind, Some(api::job_spec::Kind::Cron(_)));
    if !plan.warning.is_empty() {
        output::note(crate::failure::escaped(&format!("allot: {}", plan.warning)))?;
    }
    if format.json {
        return output::json(&Plan::new(name.clone(), plan.clone()));
    }
    let counts = [(plan.starts, "start"), (plan.replaces, "replace"), (plan.stops, "stop")]
        .into_iter()
        .filter(|it| it.0 != 0);
    let effects: Vec<_> = counts
        .map(|(count, verb)| {
            format!(
                "{} to {verb}{}",
                counted(count, "task"),
                if is_cron { " in each run" } else { "" }
            )
        })
        .collect();
    let what = match (plan.is_new, plan.differences.is_empty()) {
        (true, _) => "is new".into(),
        (false, true) => "is unchanged".into(),
        (false, false) => format!("changes, to revision {}", plan.revision),
    };
    let mut lines = vec![format!(
        "{name} {what}: {}",
        non_empty(effects.join(", ")).unwrap_or("no task to start or stop".into())
    )];
    lines.extend(plan.differences.iter().map(|it| {
        if it.before.is_empty() && it.after.is_empty() {
            format!("  {}: changed", it.key)
        } else {
            format!("  {}: {} -> {}", it.key, it.before, it.after)
        }
    }));
    lines.extend(plan.room.filter(|_| plan.needed != 0).map(|room| {
        if room >= plan.needed {
            format!("It fits: there is room for {room}, and it needs {}.", plan.needed)
        } else if plan.blocked {
            format!("It cannot start until something is changed. Cause: {}", plan.obstacle)
        } else {
            format!(
                "It does not fit at once: there is room for {room} of {}. Cause: {}",
                plan.needed, plan.obstacle
            )
        }
    }));
    output::escaped_lines(lines)
}

/// Warns if the job, or one of its steps, could not start. A job that asks for its resources only
/// later would otherwise look well until then.
pub async fn warn_if_blocked(operator: &Operator, request: &api::RunJobRequest) {
    if let Some(plan) = operator.plan_job(request).await.ok().filter(|it| it.blocked) {
        let cause = crate::failure::escaped(&plan.obstacle);
        tracing::warn!("tasks of this job cannot start until something is changed: {cause}");
    }
}
