//! `allot frameworks` and `allot offers`.

use allot_json::{Framework, Offer};
use allot_sdk::Operator;

use super::format::{brief_seconds, percent};
use super::output::{self, Format};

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
