//! `allot frameworks` and `allot offers`.

use allot_json::{Framework, Offer};
use allot_sdk::Operator;

use super::format::{brief_seconds, percent};
use super::gpus;
use super::output::Listing;
use super::table::Column;
use super::table::Keep::{Always, High, IfAny, Low, Text};

const FRAMEWORK_COLUMNS: &[Column<Framework>] = &[
    ("NAME", Always, |it| it.name.clone()),
    ("STATE", Always, |it| it.state.clone()),
    ("ROLES", Low, |it| it.roles.join(",")),
    ("SHARE", High, |it| percent(it.share)),
    ("CPUS", High, |it| it.used.text("cpus")),
    ("MEM", High, |it| it.used.text("mem")),
    ("GPUS", IfAny, |it| it.used.text("gpus")),
    ("TASKS", Always, |it| it.live_tasks.to_string()),
    ("WAITING", Always, |it| it.waiting_tasks.to_string()),
    ("OFFERS", Low, |it| it.offers.to_string()),
    ("OVERHEAD", Low, |it| it.overhead.brief()),
    ("OFFERED", Low, |it| it.offered.brief()),
    ("EARMARKED", Low, |it| it.earmarked.brief()),
    ("ID", Low, |it| it.id.clone()),
];

const OFFER_COLUMNS: &[Column<Offer>] = &[
    ("ID", Always, |it| it.id.clone()),
    ("FRAMEWORK", Always, |it| it.framework.clone()),
    ("ROLE", Low, |it| it.role.clone()),
    ("HOSTNAME", Always, |it| it.hostname.clone()),
    ("KIND", Low, |it| if it.open { "open" } else { "demand" }.into()),
    ("AGE", High, |it| brief_seconds(it.age_seconds)),
    ("HOLD", Low, |it| {
        if it.held_for_seconds > 0.0 { brief_seconds(it.held_for_seconds) } else { String::new() }
    }),
    ("EXPIRES", Low, |it| brief_seconds(it.expires_in_seconds)),
    ("GPUS", IfAny, |it| it.resources.text("gpus")),
    ("RESOURCES", Text, |it| it.resources.summary()),
];

pub async fn frameworks(operator: &Operator, listing: Listing) -> anyhow::Result<()> {
    let views = operator.frameworks().await?;
    let mut frameworks: Vec<Framework> = views.into_iter().map(Into::into).collect();
    frameworks.sort_by(|left, right| left.name.cmp(&right.name));
    gpus::listing(operator, listing, &frameworks, FRAMEWORK_COLUMNS).await
}

pub async fn offers(operator: &Operator, listing: Listing) -> anyhow::Result<()> {
    let offers: Vec<Offer> = operator.offers().await?.into_iter().map(Into::into).collect();
    gpus::listing(operator, listing, &offers, OFFER_COLUMNS).await
}
