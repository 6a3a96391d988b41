//! Agents and their maintenance.

use std::collections::BTreeMap;

use allot_model::agent::Containment;
use allot_proto::v1 as api;
use allot_proto::v1::maintenance::Kind;
use serde::Serialize;

use crate::{Amounts, Capacity, Named, Reservation, Timestamp, enum_word, non_empty, seconds};

/// One row of `allot agents`.
#[derive(Clone, Debug, Serialize)]
pub struct Agent {
    pub id: String,
    pub hostname: String,
    pub state: String,
    pub version: String,
    pub isolation: String,
    pub enforces: Vec<&'static str>,
    pub features: Vec<&'static str>,
    pub contained: bool,
    pub uncontained: Option<String>,
    pub one_principal_per_user: bool,
    pub user_principals: BTreeMap<String, String>,
    pub attributes: BTreeMap<String, String>,
    pub resources: Amounts,
    #[serde(flatten)]
    pub named: Named,
    pub capacity: Capacity,
    pub executor_overhead: Amounts,
    pub measured_overhead: Amounts,
    pub set_aside: Option<String>,
    pub maintenance: Option<Maintenance>,
    pub warnings: Vec<String>,
    pub reservations: Vec<Reservation>,
    pub earmarked_for: Option<String>,
    pub live_tasks: u64,
    pub silent_seconds: f64,
}

impl From<api::AgentView> for Agent {
    fn from(view: api::AgentView) -> Self {
        let state = enum_word(view.state().as_str_name(), "AGENT_STATE_");
        let maintenance = Maintenance::of(&view);
        let info = view.info.unwrap_or_default();
        let isolation = enum_word(info.isolation().as_str_name(), "ISOLATION_").replace('_', "-");
        let api::Enforcement { cpus, mem, processes } = info.enforces.unwrap_or_default();
        let limits = [("cpus", cpus), ("mem", mem), ("processes", processes)];
        let condition = view.condition.unwrap_or_default();
        let containment = info.containment.unwrap_or_default();
        let why_not =
            non_empty(containment.why_not).unwrap_or_else(|| Containment::NO_REASON.into());
        let resources = Amounts::from(info.resources);
        Self {
            id: info.id,
            hostname: info.hostname,
            state,
            version: info.version,
            isolation,
            features: allot_model::Features::from(info.features.unwrap_or_default())
                .names()
                .collect(),
            enforces: limits.into_iter().filter_map(|(name, on)| on.then_some(name)).collect(),
            contained: containment.contained,
            uncontained: (!containment.contained).then_some(why_not),
            one_principal_per_user: containment.one_principal_per_user,
            user_principals: containment.user_principals.into_iter().collect(),
            attributes: info.attributes,
            named: resources.named(),
            resources,
            capacity: view.capacity.into(),
            executor_overhead: info.overhead.into(),
            measured_overhead: condition.measured_overhead.into(),
            set_aside: non_empty(condition.set_aside),
            maintenance,
            warnings: condition.warnings,
            reservations: view.reservations.into_iter().map(Into::into).collect(),
            earmarked_for: non_empty(view.earmarked_for),
            live_tasks: view.live_tasks,
            silent_seconds: seconds(view.silent_for_millis),
        }
    }
}

/// One line of `allot agents --watch`.
#[derive(Clone, Debug, Serialize)]
pub struct AgentChanges {
    pub reset: bool,
    pub removed_ids: Vec<String>,
    pub agents: Vec<Agent>,
}

/// An agent's cordon or drain, or its being marked as gone.
#[derive(Clone, Debug, Serialize)]
pub struct Maintenance {
    pub state: &'static str,
    pub reason: Option<String>,
    pub start: Option<Timestamp>,
    pub deadline: Option<Timestamp>,
}

impl Maintenance {
    /// `None` if the agent is not in maintenance.
    pub fn of(agent: &api::AgentView) -> Option<Self> {
        let api::Maintenance { kind, reason } = agent.maintenance.clone()?;
        let mut start = None;
        let mut deadline = None;
        let state = match kind {
            Some(Kind::Cordon(_)) => "cordoned",
            Some(Kind::Drain(window)) => {
                start = Some(Timestamp::from_micros(window.start_unix_micros));
                deadline = (!window.no_deadline)
                    .then(|| Timestamp::from_micros(window.deadline_unix_micros));
                match (start.and_then(Timestamp::ahead), agent.live_tasks) {
                    (Some(_), _) => "drain_planned",
                    (None, 0) => "drained",
                    (None, _) => "draining",
                }
            }
            Some(Kind::Gone(_)) => "gone",
            None => "unknown",
        };
        Some(Self { state, reason: non_empty(reason), start, deadline })
    }
}
