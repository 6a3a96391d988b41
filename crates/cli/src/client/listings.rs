//! `allot frameworks` and `allot offers`.

use allot_json::{Framework, Offer};
use allot_sdk::Operator;

use super::format::{brief_seconds, percent};
use super::output::{self, Column, Format};

const FRAMEWORK_COLUMNS: &[Column<Framework>] = &[
    ("NAME", |it| it.name.clone()),
    ("STATE", |it| it.state.clone()),
    ("ROLES", |it| it.roles.join(",")),
    ("SHARE", |it| percent(it.share)),
    ("CPUS", |it| it.used.text("cpus")),
    ("MEM", |it| it.used.text("mem")),
    ("TASKS", |it| it.live_tasks.to_string()),
    ("WAITING", |it| it.waiting_tasks.to_string()),
    ("OFFERS", |it| it.offers.to_string()),
    ("OVERHEAD", |it| it.overhead.brief()),
    ("OFFERED", |it| it.offered.brief()),
    ("EARMARKED", |it| it.earmarked.brief()),
    ("ID", |it| it.id.clone()),
];

const OFFER_COLUMNS: &[Column<Offer>] = &[
    ("ID", |it| it.id.clone()),
    ("FRAMEWORK", |it| it.framework.clone()),
    ("ROLE", |it| it.role.clone()),
    ("HOSTNAME", |it| it.hostname.clone()),
    ("KIND", |it| if it.open { "open" } else { "demand" }.into()),
    ("AGE", |it| brief_seconds(it.age_seconds)),
    ("HOLD", |it| {
        if it.held_for_seconds > 0.0 { brief_seconds(it.held_for_seconds) } else { String::new() }
    }),
    ("EXPIRES", |it| brief_seconds(it.expires_in_seconds)),
    ("RESOURCES", |it| it.resources.summary()),
];

pub async fn frameworks(operator: &Operator, format: Format) -> anyhow::Result<()> {
    let views = operator.frameworks().await?;
    let mut frameworks: Vec<Framework> = views.into_iter().map(Into::into).collect();
    frameworks.sort_by(|left, right| left.name.cmp(&right.name));
    output::listing(format, &frameworks, FRAMEWORK_COLUMNS)
}

pub async fn offers(operator: &Operator, format: Format) -> anyhow::Result<()> {
    let offers: Vec<Offer> = operator.offers().await?.into_iter().map(Into::into).collect();
    output::listing(format, &offers, OFFER_COLUMNS)
}
