//! `allot agents`, `allot frameworks` and `allot offers`.

use std::collections::BTreeMap;
use std::time::Duration;

use allot_sdk::{Operator, api};
use serde::Serialize;

use super::amounts::{Amounts, Capacity, Named};
use super::output::{self, Format, brief, enum_word};

fn seconds(millis: u64) -> f64 {
    millis as f64 / 1000.0
}

fn brief_seconds(seconds: f64) -> String {
    brief(Duration::from_secs_f64(seconds))
}

#[derive(Serialize)]
struct Agent {
    id: String,
    hostname: String,
    state: String,
    version: String,
    isolation: String,
    enforces: Vec<&'static str>,
    attributes: BTreeMap<String, String>,
    resources: Amounts,
    #[serde(flatten)]
    named: Named,
    capacity: Capacity,
    live_tasks: u64,
    silent_seconds: f64,
}

impl From<api::AgentView> for Agent {
    fn from(view: api::AgentView) -> Self {
        let state = enum_word(view.state().as_str_name(), "AGENT_STATE_");
        let info = view.info.unwrap_or_default();
        let isolation = enum_word(info.isolation().as_str_name(), "ISOLATION_").replace('_', "-");
        let api::Enforcement { cpus, mem, processes } = info.enforces.unwrap_or_default();
        let limits = [("cpus", cpus), ("mem", mem), ("processes", processes)];
        let resources = Amounts::from(info.resources);
        Self {
            id: info.id,
            hostname: info.hostname,
            state,
            version: info.version,
            isolation,
            enforces: limits.into_iter().filter_map(|(name, on)| on.then_some(name)).collect(),
            attributes: info.attributes,
            named: resources.named(),
            resources,
            capacity: view.capacity.into(),
            live_tasks: view.live_tasks,
            silent_seconds: seconds(view.silent_for_millis),
        }
    }
}

pub async fn agents(operator: &Operator, format: Format) -> anyhow::Result<()> {
    let mut agents: Vec<Agent> = operator.agents().await?.into_iter().map(Into::into).collect();
    agents.sort_by(|left, right| left.hostname.cmp(&right.hostname));
    let header = ["HOSTNAME", "STATE", "TASKS", "CPUS", "MEM", "ENFORCES", "ATTRIBUTES", "ID"];
    output::listing(format, &agents, header, |agent| {
        let attributes = agent.attributes.iter().map(|(name, value)| format!("{name}:{value}"));
        [
            agent.hostname.clone(),
            agent.state.clone(),
            agent.live_tasks.to_string(),
            agent.capacity.usage("cpus"),
            agent.capacity.usage("mem"),
            if agent.enforces.is_empty() { "none".into() } else { agent.enforces.join(",") },
            attributes.collect::<Vec<_>>().join(";"),
            agent.id.clone(),
        ]
    })
}

#[derive(Serialize)]
struct Framework {
    id: String,
    name: String,
    state: String,
    roles: Vec<String>,
    share: f64,
    used: Amounts,
    offered: Amounts,
    live_tasks: u64,
    waiting_tasks: u64,
    offers: u64,
}

impl From<api::FrameworkView> for Framework {
    fn from(view: api::FrameworkView) -> Self {
        let state = enum_word(view.state().as_str_name(), "FRAMEWORK_STATE_");
        let info = view.info.unwrap_or_default();
        Self {
            id: view.id,
            name: info.name,
            state,
            roles: info.roles,
            share: view.share,
            used: view.used.into(),
            offered: view.offered.into(),
            live_tasks: view.live_tasks,
            waiting_tasks: view.waiting_tasks,
            offers: view.offers,
        }
    }
}

pub async fn frameworks(operator: &Operator, format: Format) -> anyhow::Result<()> {
    let views = operator.frameworks().await?;
    let mut frameworks: Vec<Framework> = views.into_iter().map(Into::into).collect();
    frameworks.sort_by(|left, right| left.name.cmp(&right.name));
    let header =
        ["NAME", "STATE", "ROLES", "SHARE", "CPUS", "MEM", "TASKS", "WAITING", "OFFERS", "ID"];
    output::listing(format, &frameworks, header, |framework| {
        [
            framework.name.clone(),
            framework.state.clone(),
            framework.roles.join(","),
            format!("{:.1}%", framework.share * 100.0),
            framework.used.text("cpus"),
            framework.used.text("mem"),
            framework.live_tasks.to_string(),
            framework.waiting_tasks.to_string(),
            framework.offers.to_string(),
            framework.id.clone(),
        ]
    })
}

#[derive(Serialize)]
struct Offer {
    id: String,
    framework: String,
    framework_id: String,
    role: String,
    hostname: String,
    agent_id: String,
    resources: Amounts,
    #[serde(flatten)]
    named: Named,
    age_seconds: f64,
    expires_in_seconds: f64,
}

impl From<api::OfferView> for Offer {
    fn from(view: api::OfferView) -> Self {
        let offer = view.offer.unwrap_or_default();
        let resources = Amounts::from(offer.resources);
        Self {
            id: offer.id,
            framework: view.framework_name,
            framework_id: view.framework_id,
            role: offer.role,
            hostname: offer.hostname,
            agent_id: offer.agent_id,
            named: resources.named(),
            resources,
            age_seconds: seconds(view.age_millis),
            expires_in_seconds: seconds(offer.expires_in_millis),
        }
    }
}

pub async fn offers(operator: &Operator, format: Format) -> anyhow::Result<()> {
    let offers: Vec<Offer> = operator.offers().await?.into_iter().map(Into::into).collect();
    let header = ["ID", "FRAMEWORK", "ROLE", "HOSTNAME", "AGE", "EXPIRES", "RESOURCES"];
    output::listing(format, &offers, header, |offer| {
        [
            offer.id.clone(),
            offer.framework.clone(),
            offer.role.clone(),
            offer.hostname.clone(),
            brief_seconds(offer.age_seconds),
            brief_seconds(offer.expires_in_seconds),
            offer.resources.summary(),
        ]
    })
}
