//! The tree of roles, and one role: share against fair share, guarantee and limit.

use allot_core::views::RoleView;
use allot_model::{ResourceName, RoleName};
use axum::http::StatusCode;
use maud::{Markup, html};

use super::{PageResult, frameworks, waiting};
use crate::html::components::{Tone, card, cell, fact, heading, subject, table};
use crate::html::format::{
    amount, amount_list, amounts, count, count_or_dash, dash, fraction, percent,
};
use crate::html::layout::Page;
use crate::html::{charts, links};
use crate::request::{PageContext, PageError};
use crate::source::{Depth, Role};

const ROWS: usize = 200;
/// A share within this of the fair share counts as equal to it, because tasks cannot be split.
const NEAR: f64 = 0.01;
const LEGEND: &str = "A share is the largest fraction of any one resource that a role's tasks \
                      hold, with their overhead. Offers never count, nor does what is unused on \
                      closed agents. The upright mark is the fair share.";

pub fn is_busy(role: &Role) -> bool {
    role.waiting > 0 || role.view.share > 0.0 || role.takes_open_offers
}

pub fn share_badge(role: &Role) -> Markup {
    let view = &role.view;
    let is_at_limit =
        view.settings.limit.iter().any(|(name, most)| most > 0 && view.charged.get(name) >= most);
    match view.share - view.fair_share {
        _ if !is_busy(role) => Tone::Idle.badge("idle"),
        _ if is_at_limit || role.is_limited => Tone::Idle.badge("at its limit"),
        _ if !view.owed.is_empty() => Tone::Warn.badge("below its guarantee"),
        gap if gap < -NEAR && role.waiting > 0 => Tone::Warn.badge("below, waiting"),
        gap if gap < -NEAR && role.takes_open_offers => Tone::Idle.badge("below, takes offers"),
        gap if gap > NEAR => Tone::Busy.badge("above"),
        _ if role.waiting > 0 => Tone::Good.badge("at its share"),
        _ => Tone::Good.badge("satisfied"),
    }
}

/// A further line for a table's cell, if the role's tasks have executor overhead.
pub fn overhead(view: &RoleView) -> Markup {
    html! {
        @if !view.overhead.is_empty() {
            br; span.quiet { "with overhead of " } (amounts(&view.overhead))
        }
    }
}

pub async fn list(PageContext { source, params, .. }: PageContext) -> PageResult {
    let search = params.search()?;
    let all = source.roles().await?;
    let found = all.iter().filter(|it| search.finds(|| [it.view.name.as_str()].into_iter()));
    let found: Vec<_> = found.collect();
    let window = params.window(found.len(), ROWS)?;
    let none = if search.is_empty() {
        "No role has settings, frameworks or tasks yet."
    } else {
        "No role matches."
    };
    let body = html! {
        (heading(
            "Roles", html! { (count(found.len(), "role")) ", each including its sub-roles" },
        ))
        (params.form("Search roles", &[], &[]))
        section.card #table {
            (tree(&found[window.rows.clone()], none))
            @if !found.is_empty() { p.footnote { (LEGEND) } }
        }
        (params.pager(&window))
    };
    Ok(Page::new("Roles", body))
}

/// A role is indented under its parent if that is listed. Otherwise its full name is shown.
fn tree(roles: &[&Role], none: &str) -> Markup {
    let mut above: Vec<&RoleName> = Vec::new();
    let rows = roles.iter().map(|role| {
        let view = &role.view;
        above.retain(|it| view.name.is_within(it));
        let whole = view.name.as_str();
        let own = above.last().map_or(whole, |parent| &whole[parent.as_str().len() + 1..]);
        let name = html! {
            a class={ "branch d" (above.len().min(6)) } href={ "/ui/roles/" (whole) }
                aria-label=(whole) {
                (links::role_name(own))
            }
            @if !view.settings.revocable { " " span.tag { "not revocable" } }
        };
        above.push(&view.name);
        let fair_share = Some(view.fair_share).filter(|_| is_busy(role));
        let cells = [
            name,
            charts::meter(view.share, fair_share),
            fair_share.map_or_else(dash, |it| cell(percent(it))),
            share_badge(role),
            count_or_dash(role.waiting),
            html! { (amounts(&view.used)) (overhead(view)) },
            amounts(&view.settings.guarantee),
            amount_list(view.settings.limit.iter()),
            cell(view.settings.weight.to_string()),
        ];
        (whole, cells)
    });
    let columns = [
        "Role|name",
        "Share",
        "Fair|n",
        "Status",
        "Waiting|n wide",
        "Used|wide",
        "Guarantee|wide",
        "Limit|wide",
        "Weight|n wide",
    ];
    table(columns, rows, none)
}

pub async fn show(PageContext { source, name, .. }: PageContext) -> PageResult {
    let name = name.parse::<RoleName>()?;
    let all = source.roles().await?;
    let role = all.iter().find(|it| it.view.name == name).ok_or_else(|| {
        PageError::new(
            StatusCode::NOT_FOUND,
            format!("role {name} has no settings, frameworks or tasks"),
        )
    })?;
    let view = &role.view;
    let now = source.now().await?;
    let own = name.clone();
    let (demands, waits) = source
        .waiting(move |_, it, _| it.is_within(&own), 0, waiting::DEMANDS, Depth::Causes)
        .await?;
    let frameworks = source.frameworks().await?;
    let members: Vec<_> =
        frameworks.iter().filter(|it| it.info.roles.contains(&name)).take(ROWS).collect();
    let below = all.iter().filter(|it| it.view.name.is_within(&name) && it.view.name != name);
    let below: Vec<_> = below.take(ROWS).collect();
    let points = source.history().of(&name);
    let shares = points.iter().map(|it| (it.time, it.share)).chain([(now, Some(view.share))]);
    let fair = points.iter().map(|it| (it.time, it.fair_share));
    let fair = fair.chain([(now, Some(view.fair_share).filter(|_| is_busy(role)))]);
    let chart = charts::lines(
        &[("share".into(), shares.collect()), ("fair share".into(), fair.collect())],
        now,
    );
    let filter = [("role", name.as_str())];
    let facts = html! {
        dl.facts {
            (fact("Share", charts::meter(view.share, Some(view.fair_share))))
            (fact(
                if is_busy(role) { "Fair share" } else { "Fair share, once busy" },
                percent(view.fair_share),
            ))
            (fact("Weight", view.settings.weight.to_string()))
            (fact("Revocable", if view.settings.revocable { "yes" } else { "no" }))
            @if let Some(parent) = name.parent() { (fact("Within", links::role(parent))) }
        }
        (quota(view))
    };
    let reservations = view.reservations.iter().map(|it| {
        let kind = if it.dynamic { "by an operator" } else { "in the agent's settings" };
        (
            format!("{} {kind}", it.agent),
            [links::agent(&it.agent, &it.hostname), amounts(it.resources.amounts()), cell(kind)],
        )
    });
    let body = html! {
        (subject("Roles", &name, share_badge(role)))
        .columns #glance {
            (card(
                "quota",
                "Usage and quota",
                html! { a href=(links::filtered("tasks", &filter)) { "Its tasks" } },
                facts,
            ))
            (card("history", "Share over time", "", chart))
        }
        @if demands > 0 {
            (card(
                "waiting",
                "What waits, and why",
                waiting::more(demands, &waits, &links::filtered("waiting", &filter)),
                waiting::brief(&waits),
            ))
        }
        @if !below.is_empty() { (card("below", "Sub-roles", "", tree(&below, ""))) }
        (card(
            "frameworks",
            "Frameworks",
            "with what they hold in all their roles",
            frameworks::rows(&members, "No framework uses this role directly."),
        ))
        @if !view.reservations.is_empty() {
            (card(
                "reservations",
                "Reservations",
                amounts(&view.reserved),
                table(["Agent|name", "Reserved", "Made"], reservations, ""),
            ))
        }
    };
    Ok(Page::new(&name, body))
}

fn quota(view: &RoleView) -> Markup {
    let guarantee = &view.settings.guarantee;
    let limit = &view.settings.limit;
    let held = [&view.charged, &view.overhead, &view.offered, guarantee]
        .into_iter()
        .flat_map(|it| it.iter());
    let names: std::collections::BTreeSet<_> = held.chain(limit.iter()).map(|it| it.0).collect();
    let row = |name: &ResourceName| {
        let some = |it: u64| if it == 0 { dash() } else { cell(amount(name, it)) };
        let against = |bound: Option<u64>| match bound {
            None => dash(),
            Some(0) => cell("0"),
            Some(bound) => {
                html! {
                    (amount(name, bound)) br; span.quiet {
                        (percent(fraction(view.charged.get(name), bound))) " taken"
                    }
                }
            }
        };
        let cells = [
            cell(name.as_str()),
            some(view.used.get(name)),
            some(view.overhead.get(name)),
            some(view.offered.get(name)),
            against(Some(guarantee.get(name)).filter(|&it| it > 0)),
            against(limit.iter().find(|it| it.0 == name).map(|it| it.1)),
        ];
        (name.clone(), cells)
    };
    let columns = ["Resource", "Used|n", "Overhead|n wide", "Offered|n", "Guarantee|n", "Limit|n"];
    table(columns, names.into_iter().map(row), "It holds nothing, and has no guarantee or limit.")
}
