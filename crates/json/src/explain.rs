//! Why demand is waiting, and how many more tasks would fit.

use allot_model::{Constraint, Resources, RoleName};
use allot_proto::v1 as api;
use serde::Serialize;
use serde_json::Number;

use crate::amounts::number;
use crate::{Amounts, Named, enum_word, non_empty, seconds};

/// The answer of `allot explain`.
#[derive(Clone, Debug, Serialize)]
pub struct Explanation {
    pub framework: String,
    pub framework_id: String,
    pub demands: Vec<Demand>,
    pub omitted: u64,
}

impl From<api::ExplainResponse> for Explanation {
    fn from(response: api::ExplainResponse) -> Self {
        Self {
            framework: response.framework_name,
            framework_id: response.framework_id,
            demands: response.demands.into_iter().map(Into::into).collect(),
            omitted: response.omitted,
        }
    }
}

/// One waiting demand, and why it is not running.
#[derive(Clone, Debug, Serialize)]
pub struct Demand {
    pub key: String,
    pub job: Option<String>,
    pub role: String,
    pub open: bool,
    pub shape: Amounts,
    #[serde(flatten)]
    pub named: Named,
    pub count: u64,
    pub offered: u64,
    pub priority: i32,
    pub constraints: Vec<String>,
    pub waited_seconds: f64,
    pub blocked: bool,
    pub summary: String,
    pub revocation: Option<String>,
    pub suitable_agents: u64,
    pub place_in_line: u64,
    pub line_length: u64,
    pub framework_share: f64,
    pub role_share: f64,
    pub role_fair_share: f64,
    pub earmarks: Vec<Earmark>,
    pub causes: Vec<Cause>,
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
            job: non_empty(view.job),
            role: demand.role,
            open: view.open,
            named: shape.named(),
            shape,
            count: demand.count,
            offered: view.offered,
            priority: demand.priority,
            constraints: demand.constraints.into_iter().map(constraint).collect(),
            waited_seconds: seconds(view.waited_millis),
            blocked: view.blocked,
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

/// Free resources on one agent that are being saved up for a demand.
#[derive(Clone, Debug, Serialize)]
pub struct Earmark {
    pub hostname: String,
    pub gathered: Amounts,
    pub age_seconds: f64,
}

/// One reason why tasks cannot start, and on how many agents it applies.
#[derive(Clone, Debug, Serialize)]
pub struct Cause {
    pub kind: String,
    pub agents: u64,
    pub resource: Option<String>,
    pub shortfall: Option<Number>,
    pub detail: String,
    pub remedy: String,
}

impl From<api::Cause> for Cause {
    fn from(cause: api::Cause) -> Self {
        let shortfall =
            (!cause.resource.is_empty()).then(|| number(&cause.resource, cause.shortfall));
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

/// The answer of `allot capacity`.
#[derive(Clone, Debug, Serialize)]
pub struct Room {
    pub shape: Amounts,
    pub role: Option<String>,
    pub tasks: u64,
    pub tasks_without_overhead: u64,
    pub blocked: bool,
    pub causes: Vec<Cause>,
}

impl Room {
    /// The master's answer to a question about tasks of `shape` in `role`.
    pub fn new(shape: Resources, role: Option<&RoleName>, answer: api::CountRoomResponse) -> Self {
        Self {
            shape: Some(shape.into()).into(),
            role: role.map(ToString::to_string),
            tasks: answer.tasks,
            blocked: answer.blocked,
            tasks_without_overhead: answer.tasks_without_overhead,
            causes: answer.causes.into_iter().map(Into::into).collect(),
        }
    }
}
