//! `allot explain`: why a framework's demand is not running.

use std::collections::BTreeSet;

use allot_json::{Cause, Demand, Earmark, Explanation, Timestamp};
use allot_model::display::counted;
use allot_sdk::api::JobState;
use allot_sdk::{ErrorCode, Operator, api};

use super::format::{brief_seconds, percent};
use super::output::{self, Format};
use crate::failure::escaped;

const EXAMPLES: &str = "\
Examples:
  allot explain nightly-etl
  allot explain nightly-etl --json | jq '.demands[].causes[] | [.kind, .agents]'";

/// Say why a framework's or a job's tasks are waiting, and what would start them
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A framework's id or name, a job's name or OWNER/NAME, or a unique prefix of one
    #[arg(value_name = "FRAMEWORK|JOB", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    framework: String,
    #[command(flatten)]
    format: Format,
}

/// Two labelled lines: the cause, and its remedy.
pub fn cause_facts(cause: &Cause) -> [(String, String); 2] {
    // No agents means that the cause, such as a quota, would apply once the others were gone.
    let label = if cause.agents == 0 { "Also".into() } else { counted(cause.agents, "agent") };
    [(label, cause.detail.clone()), (String::new(), format!("-> {}", cause.remedy))]
}

fn heading(demand: &Demand) -> String {
    let Demand { key, role, .. } = demand;
    let shape = demand.shape.brief();
    if demand.open {
        return format!("Open offers of at least {shape}, in role {role}");
    }
    let tasks = counted(demand.count, "task");
    let waited = brief_seconds(demand.waited_seconds);
    let name =
        demand.job.as_ref().map_or_else(|| format!("demand {key}"), |it| format!("job {it}"));
    format!("{tasks} of {shape}, in role {role}, waiting for {waited} ({name})")
}

/// The labelled lines about one demand.
fn demand_facts(demand: &Demand) -> Vec<(String, String)> {
    let mut facts = Vec::new();
    let mut add = |label: &str, fact: String| {
        if !fact.is_empty() {
            facts.push((label.to_string(), fact));
        }
    };
    add("Why", demand.summary.clone());
    if demand.blocked {
        add("Blocked", "waiting will not help; something has to change".into());
    }
    add("Revocation", demand.revocation.clone().unwrap_or_default());
    add("Names", demand.named.summary());
    add("Constraints", demand.constraints.join("; "));
    if demand.offered != 0 && !demand.open {
        add("On offer", format!("room for {}", counted(demand.offered, "task")));
    }
    if demand.place_in_line != 0 {
        add("In line", format!("{} of {}", demand.place_in_line, demand.line_length));
    }
    let [own, role, fair] =
        [demand.framework_share, demand.role_share, demand.role_fair_share].map(percent);
    add("Shares", format!("framework {own}, role {role}, the role's fair share {fair}"));
    for Earmark { hostname, gathered, age_seconds } in &demand.earmarks {
        let gathered = gathered.summary();
        let age = brief_seconds(*age_seconds);
        add("Earmark", format!("{hostname} has gathered {gathered} in {age}"));
    }
    facts.extend(demand.causes.iter().flat_map(cause_facts));
    facts
}

fn lines(report: &Explanation) -> Vec<String> {
    let mut lines = vec![format!("Framework {} ({})", report.framework, report.framework_id)];
    if report.demands.is_empty() {
        lines.push("It waits for nothing: it has no demand, and takes no open offers.".into());
    }
    for demand in &report.demands {
        lines.extend([String::new(), heading(demand)]);
        lines.extend(
            demand_facts(demand).iter().map(|(label, fact)| format!("  {label:12} {fact}")),
        );
    }
    if report.omitted != 0 {
        let omitted = counted(report.omitted, "newer demand");
        lines.extend([String::new(), format!("Not shown: {omitted}")]);
    }
    lines
}

/// The jobs that `job` waits for in `after`, directly or not, and that have not succeeded.
async fn awaited_jobs(operator: &Operator, job: &api::JobView) -> anyhow::Result<Vec<String>> {
    const MOST: usize = 20;
    let mut lines = Vec::new();
    let mut seen = BTreeSet::new();
    let mut waiting = vec![job.clone()];
    while let Some(waiter) = waiting.pop() {
        for name in &waiter.after {
            // In `after`, a plain name is the owner's own job if there is one.
            let mut found = None;
            if !waiter.owner.is_empty() && !name.contains('/') {
                found = operator.job_named(&format!("{}/{name}", waiter.owner)).await?;
            }
            let found = match found {
                Some(found) => Some(found),
                None => operator.job_named(name).await.ok().flatten(),
            };
            let Some(other) = found else { continue };
            let id = match &*other.owner {
                "" => other.name.clone(),
                owner => format!("{owner}/{}", other.name),
            };
            if other.state() == JobState::Succeeded
                || seen.len() >= MOST
                || !seen.insert(id.clone())
            {
                continue;
            }
            lines.push(format!("  {}", super::job::headline(&other)));
            match other.state() {
                JobState::Waiting | JobState::Blocked => waiting.push(other),
                _ if other.waiting != 0 => {
                    lines.push(format!("    -> `allot explain {id}` says what would start it"));
                }
                _ => {}
            }
        }
    }
    Ok(lines)
}

/// What to say about a job that has no demand.
async fn without_demand(operator: &Operator, job: &api::JobView) -> anyhow::Result<Vec<String>> {
    Ok(match (job.state(), job.next_run_unix_micros) {
        (JobState::Waiting | JobState::Blocked, _) if !job.after.is_empty() => {
            let first = "It asks for no resources until the jobs in `after` are ready.".to_string();
            [first].into_iter().chain(awaited_jobs(operator, job).await?).collect()
        }
        (JobState::Scheduled | JobState::Failing, Some(next)) => {
            let next = Timestamp::from_micros(next).to_the_second();
            vec![format!(
                "It waits for its next run, at {next}, and asks for no resources until then."
            )]
        }
        _ => vec!["None of its tasks is waiting for resources.".into()],
    })
}

/// Whether the job is the caller's own, and the framework is not.
async fn prefers_job(
    operator: &Operator,
    job: &api::JobView,
    framework_id: &str,
) -> anyhow::Result<bool> {
    if operator.identity().await?.is_none_or(|it| it.principal.as_str() != job.owner) {
        return Ok(false);
    }
    let frameworks = operator.frameworks().await?;
    Ok(!frameworks.iter().any(|it| it.id == framework_id && it.principal == job.owner))
}

pub async fn show(operator: &Operator, args: Args) -> anyhow::Result<()> {
    // An exact name wins over a prefix, and then the caller's own. Otherwise a framework wins.
    let text = &args.framework;
    let job = operator.job(text).await;
    let framework = operator.explain(text).await;
    let exact =
        framework.as_ref().ok().filter(|it| [&it.framework_name, &it.framework_id].contains(&text));
    let job = match (job, exact) {
        (Ok(job), Some(exact)) => (job.name == *text
            && prefers_job(operator, &job, &exact.framework_id).await?)
            .then_some(job),
        (Ok(job), None) => (job.name == *text || framework.is_err()).then_some(job),
        (Err(error), None) if error.code() == ErrorCode::AmbiguousName || text.contains('/') => {
            return Err(error.into());
        }
        (Err(_), _) => None,
    };
    let found = match job {
        Some(job) => {
            if !args.format.json {
                output::line(escaped(&super::job::headline(&job)))?;
            }
            let found = super::job::explanation(operator, &job).await?;
            if found.demands.is_empty() && job.waiting == 0 && !args.format.json {
                return output::escaped_lines(without_demand(operator, &job).await?);
            }
            found
        }
        None => framework?,
    };
    let report = Explanation::from(found);
    if args.format.json {
        return output::json(&report);
    }
    output::escaped_lines(lines(&report))
}
