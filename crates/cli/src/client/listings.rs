//! `allot frameworks` and `allot offers`.

use allot_sdk::{Operator, api};
use serde::Serialize;

use super::amounts::{Amounts, Named};
use super::format::{brief_seconds, enum_word, percent, seconds};
use super::output::{self, Format};

#[derive(Serialize)]
struct Framework {
    id: String,
    name: String,
    state: String,
    roles: Vec<String>,
    share: f64,
    used: Amounts,
    overhead: Amounts,
    offered: Amounts,
    earmarked: Amounts,
    open_roles: Vec<String>,
    hold_seconds: f64,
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
            overhead: view.overhead.into(),
            offered: view.offered.into(),
            earmarked: view.earmarked.into(),
            open_roles: view.open_roles,
            hold_seconds: seconds(view.hold_millis),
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
    let header = [
        "NAME",
        "STATE",
        "ROLES",
        "SHARE",
        "CPUS",
        "MEM",
        "TASKS",
        "WAITING",
        "OFFERS",
        "OVERHEAD",
        "OFFERED",
        "EARMARKED",
        "ID",
    ];
    output::listing(format, &frameworks, header, |framework| {
        [
            framework.name.clone(),
            framework.state.clone(),
            framework.roles.join(","),
            percent(framework.share),
            framework.used.text("cpus"),
            framework.used.text("mem"),
            framework.live_tasks.to_string(),
            framework.waiting_tasks.to_string(),
            framework.offers.to_string(),
            framework.overhead.brief(),
            framework.offered.brief(),
            framework.earmarked.brief(),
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
    open: bool,
    age_seconds: f64,
    held_for_seconds: f64,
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
            open: offer.open,
            age_seconds: seconds(view.age_millis),
            held_for_seconds: seconds(offer.held_for_millis),
            expires_in_seconds: seconds(offer.expires_in_millis),
        }
    }
}

pub async fn offers(operator: &Operator, format: Format) -> anyhow::Result<()> {
    let offers: Vec<Offer> = operator.offers().await?.into_iter().map(Into::into).collect();
    let header =
        ["ID", "FRAMEWORK", "ROLE", "HOSTNAME", "KIND", "AGE", "HOLD", "EXPIRES", "RESOURCES"];
    output::listing(format, &offers, header, |offer| {
        [
            offer.id.clone(),
            offer.framework.clone(),
            offer.role.clone(),
            offer.hostname.clone(),
            if offer.open { "open" } else { "demand" }.into(),
            brief_seconds(offer.age_seconds),
            if offer.held_for_seconds > 0.0 {
                brief_seconds(offer.held_for_seconds)
            } else {
                String::new()
            },
            brief_seconds(offer.expires_in_seconds),
            offer.resources.summary(),
        ]
    })
}
