//! `allot explain`: why a framework's demand is not running.

use allot_model::Constraint;
use allot_sdk::{Operator, api};
use serde::Serialize;
use serde_json::{Value, json};

use super::amounts::{Amounts, Named};
use super::format::{brief_seconds, counted, enum_word, non_empty, percent, seconds};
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
    /// A framework's id or name, a job's name, or a unique prefix of one
    #[arg(value_name = "FRAMEWORK|JOB")]
    framework: String,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Report {
    framework: String,
    framework_id: String,
    demands: Vec<Demand>,
    omitted: u64,
}

#[derive(Serialize)]
struct Demand {
    key: String,
    role: String,
    open: bool,
    shape: Amounts,
    #[serde(flatten)]
    named: Named,
    count: u64,
    offered: u64,
    priority: i32,
    constraints: Vec<String>,
    waited_seconds: f64,
    summary: String,
    revocation: Option<String>,
    suitable_agents: u64,
    place_in_line: u64,
    line_length: u64,
    framework_share: f64,
    role_share: f64,
    role_fair_share: f64,
    earmarks: Vec<Earmark>,
    causes: Vec<Cause>,
}

#[derive(Serialize)]
struct Earmark {
    hostname: String,
    gathered: Amounts,
    age_seconds: f64,
}

#[derive(Serialize)]
pub struct Cause {
    kind: String,
    agents: u64,
    resource: Option<String>,
    shortfall: Option<Value>,
    detail: String,
    remedy: String,
}

impl From<api::Cause> for Cause {
    fn from(cause: api::Cause) -> Self {
        let shortfall = match cause.resource.as_str() {
            "" => None,
            "mem" | "disk" | "ports" => Some(json!(cause.shortfall)),
            _ => Some(json!(cause.shortfall as f64 / 1000.0)),
        };
        Self {
            kind: enum_word(cause.kind().as_str_name(), "KIND_"),
            agents: cause.agents,
            resource: shortfall.is_some().then_some(cause.resource),
            shortfall,
            detail: cause.detail,
            remedy: cause.remedy,
        }
    }
}

impl Cause {
    /// The cause and its remedy, each with its label.
    pub fn facts(&self) -> [(String, String); 2] {
        // A quota may be next in the way while something else comes first on every agent.
        let label = if self.agents == 0 { "Also".into() } else { counted(self.agents, "agent") };
        [(label, self.detail.clone()), (String::new(), format!("-> {}", self.remedy))]
    }
}

impl From<api::Explanation> for Demand {
    fn from(view: api::Explanation) -> Self {
        let demand = view.demand.unwrap_or_default();
        let shape = Amounts::from(demand.shape);
        let constraint = |it: api::Constraint| match Constraint::try_from(it.clone()) {
            Ok(constraint) => constraint.to_string(),
            Err(_) => format!("an unknown rule on {}", it.attribute),
        };
        let earmark = |it: api::Earmark| Earmark {
            hostname: it.hostname,
            gathered: it.gathered.into(),
            age_seconds: seconds(it.age_millis),
        };
        Self {
            key: demand.key,
            role: demand.role,
            open: view.open,
            named: shape.named(),
            shape,
            count: demand.count,
            offered: view.offered,
            priority: demand.priority,
            constraints: demand.constraints.into_iter().map(constraint).collect(),
            waited_seconds: seconds(view.waited_millis),
            summary: view.summary,
            revocation: non_empty(view.revocation),
            suitable_agents: view.suitable_agents,
            place_in_line: view.place_in_line,
            line_length: view.line_length,
            framework_share: view.framework_share,
            role_share: view.role_share,
            role_fair_share: view.role_fair_share,
            earmarks: view.earmarks.into_iter().map(earmark).collect(),
            causes: view.causes.into_iter().map(Into::into).collect(),
        }
    }
}

impl Demand {
    fn heading(&self) -> String {
        let (Self { key, role, .. }, shape) = (self, self.shape.brief());
        if self.open {
            return format!("Open offers of at least {shape}, in role {role}");
        }
        let (tasks, waited) = (counted(self.count, "task"), brief_seconds(self.waited_seconds));
        format!("{tasks} of {shape}, in role {role}, waiting for {waited} (demand {key})")
    }

    /// Each with its label.
    fn facts(&self) -> Vec<(String, String)> {
        let mut facts = Vec::new();
        let mut add = |label: &str, fact: String| {
            if !fact.is_empty() {
                facts.push((label.to_string(), fact));
            }
        };
        add("Why", self.summary.clone());
        add("Revocation", self.revocation.clone().unwrap_or_default());
        add("Names", self.named.summary());
        add("Constraints", self.constraints.join("; "));
        if self.offered != 0 && !self.open {
            add("On offer", format!("room for {}", counted(self.offered, "task")));
        }
        if self.place_in_line != 0 {
            add("In line", format!("{} of {}", self.place_in_line, self.line_length));
        }
        let [own, role, fair] =
            [self.framework_share, self.role_share, self.role_fair_share].map(percent);
        add("Shares", format!("framework {own}, role {role}, the role's fair share {fair}"));
        for Earmark { hostname, gathered, age_seconds } in &self.earmarks {
            let (gathered, age) = (gathered.summary(), brief_seconds(*age_seconds));
            add("Earmark", format!("{hostname} has gathered {gathered} in {age}"));
        }
        facts.extend(self.causes.iter().flat_map(Cause::facts));
        facts
    }
}

impl Report {
    fn lines(&self) -> Vec<String> {
        let mut lines = vec![format!("Framework {} ({})", self.framework, self.framework_id)];
        if self.demands.is_empty() {
            lines.push("It waits for nothing: it has no demand, and takes no open offers.".into());
        }
        for demand in &self.demands {
            lines.extend([String::new(), demand.heading()]);
            lines.extend(demand.facts().iter().map(|(label, fact)| format!("  {label:12} {fact}")));
        }
        if self.omitted != 0 {
            let omitted = counted(self.omitted, "newer demand");
            lines.extend([String::new(), format!("Not shown: {omitted}")]);
        }
        lines
    }
}

pub async fn show(operator: &Operator, args: Args) -> anyhow::Result<()> {
    // A whole name comes before a prefix, and then a framework before a job.
    let (text, job) = (&args.framework, operator.job(&args.framework).await.ok());
    let found = match (operator.explain(text).await, job) {
        (Ok(it), Some(job))
            if job.name != *text || [&it.framework_name, &it.framework_id].contains(&text) =>
        {
            it
        }
        (_, Some(job)) => {
            if !args.format.json {
                output::line(escaped(&super::job::headline(&job)))?;
            }
            super::job::explanation(operator, &job).await?
        }
        (found, None) => found?,
    };
    let report = Report {
        framework: found.framework_name,
        framework_id: found.framework_id,
        demands: found.demands.into_iter().map(Into::into).collect(),
        omitted: found.omitted,
    };
    if args.format.json {
        return output::json(&report);
    }
    output::line(report.lines().iter().map(|line| escaped(line)).collect::<Vec<_>>().join("\n"))
}
