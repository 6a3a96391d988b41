//! The list of frameworks, with what each uses and what it is offered.

use std::cmp::Reverse;

use allot_core::views::{FrameworkState, FrameworkView};
use maud::{Markup, html};

use super::{PageResult, ROWS};
use crate::html::components::{Tone, heading, table};
use crate::html::format::{amounts, count, dash, gpus_on_narrow, natural_key, number};
use crate::html::layout::Page;
use crate::html::{charts, links};
use crate::request::PageContext;

const SHOW: [(&str, &str); 4] = [
    ("all", "all"),
    ("waiting", "with tasks waiting"),
    ("offered", "holding offers"),
    ("disconnected", "disconnected"),
];
const ORDERS: [(&str, &str); 4] =
    [("share", "share"), ("name", "name"), ("tasks", "most tasks"), ("waiting", "most waiting")];
const ROLES: usize = 3;

pub async fn list(PageContext { source, params, grant, .. }: PageContext) -> PageResult {
    let search = params.search()?;
    let show = params.choice("state", "Show", &SHOW)?;
    let order = params.choice("sort", "Sort by", &ORDERS)?;
    let (owner, principal) = params.owner(grant.as_deref())?;
    let owned = match principal {
        Some(principal) => Some(source.frameworks_of(principal).await?),
        None => None,
    };
    let all = source.frameworks().await?;
    let keep = |it: &&FrameworkView| {
        let roles = || it.info.roles.iter().map(|role| role.as_str());
        let is_shown = match show.value {
            "waiting" => it.waiting_tasks > 0,
            "offered" => it.offers > 0,
            "disconnected" => it.state == FrameworkState::Disconnected,
            _ => true,
        };
        is_shown
            && owned.as_ref().is_none_or(|owned| owned.contains(&it.info.name))
            && search.finds(|| [it.info.name.as_str(), it.id.as_str()].into_iter().chain(roles()))
    };
    let mut found: Vec<_> = all.iter().filter(keep).collect();
    match order.value {
        "name" => found.sort_by_cached_key(|it| natural_key(it.info.name.as_str())),
        "tasks" => found.sort_by_key(|it| Reverse(it.live_tasks)),
        "waiting" => found.sort_by_key(|it| Reverse(it.waiting_tasks)),
        _ => {}
    }
    let window = params.window(found.len(), ROWS)?;
    let none = if all.is_empty() { "No framework has connected." } else { "No framework matches." };
    let body = html! {
        (heading("Frameworks", count(found.len(), "framework")))
        (params.form("Search names and roles", &[&show, &owner, &order], &[]))
        section.card #table { (rows(&found[window.rows.clone()], none)) }
        (params.pager(&window))
    };
    Ok(Page::new("Frameworks", body))
}

pub fn badge(view: &FrameworkView) -> Markup {
    match view.state {
        FrameworkState::Connected => Tone::Good.badge("connected"),
        FrameworkState::Disconnected => Tone::Warn.badge("disconnected"),
        FrameworkState::Removed => Tone::Idle.badge("removed"),
    }
}

pub fn rows(frameworks: &[&FrameworkView], none: &str) -> Markup {
    let counted = |section, filters: &[_], how_many: u64| match how_many {
        0 => dash(),
        _ => html! { a href=(links::filtered(section, filters)) { (number(how_many)) } },
    };
    let rows = frameworks.iter().map(|it| {
        let name = it.info.name.as_str();
        let roles = &it.info.roles;
        let roles = html! {
            @for (index, role) in roles.iter().take(ROLES).enumerate() {
                @if index > 0 { ", " } (links::role(role))
            }
            @if roles.len() > ROLES { span.quiet { " and " (roles.len() - ROLES) " more" } }
        };
        let cells = [
            html! {
                (links::framework(name))
                @if it.info.gateway.is_some() { " " span.tag { "Mesos" } }
                (gpus_on_narrow(&it.used))
            },
            badge(it),
            roles,
            charts::meter(it.share, None),
            amounts(&it.used),
            amounts(&it.offered),
            counted("tasks", &[("framework", name), ("state", "live")], it.live_tasks),
            counted("waiting", &[("framework", name)], it.waiting_tasks),
        ];
        (&it.id, cells)
    });
    table(
        [
            "Framework|name",
            "State",
            "Roles|wide",
            "Share|wide",
            "Used|wide",
            "Offered|wide",
            "Tasks|n",
            "Waiting|n",
        ],
        rows,
        none,
    )
}
