//! Who has used how much, over days or weeks.

use allot_sdk::api::UsageBy;
use maud::{Markup, html};

use super::{PageResult, ROWS};
use crate::html::components::{card, cell, heading, table};
use crate::html::format::{count_or_dash, dash, date, hours, percent};
use crate::html::layout::Page;
use crate::html::{charts, links};
use crate::request::PageContext;
use crate::source::accounts::{Account, Accounts, CPUS, GPUS, Hours, MEM, Per};

/// The values are also the names of the history page's filters.
const BY: [(&str, &str); 4] =
    [("role", "role"), ("principal", "principal"), ("job", "job"), ("agent", "agent")];
const PER: [(&str, &str); 2] = [("day", "day"), ("week", "week")];
/// Each kind of hours, with its card's id and its unit.
const UNITS: [(usize, &str, &str); 3] =
    [(CPUS, "cpus", "CPU-hours"), (MEM, "mem", "GiB-hours"), (GPUS, "gpus", "GPU-hours")];

pub async fn show(PageContext { source, params, .. }: PageContext) -> PageResult {
    let search = params.search()?;
    let by = params.choice("by", "By", &BY)?;
    let per = params.choice("per", "Per", &PER)?;
    let grouping = match by.value {
        "principal" => UsageBy::Principal,
        "job" => UsageBy::Job,
        "agent" => UsageBy::Agent,
        _ => UsageBy::Role,
    };
    let period = if per.value == "week" { Per::Week } else { Per::Day };
    let all = source.accounts(grouping, period).await?;
    let found = all.accounts.iter();
    let found: Vec<_> =
        found.filter(|it| search.finds(|| [&*it.name, &it.principal].into_iter())).collect();
    let window = params.window(found.len(), ROWS)?;
    let since = date(all.starts.first().copied().unwrap_or_default());
    let none = if all.accounts.is_empty() { "Nothing has run." } else { "No name matches." };
    let body = html! {
        (heading("Usage", html! {
            "What was allocated in the last " (all.starts.len()) " " (per.value) "s, in UTC"
            @if period == Per::Week { ". Weeks begin on Monday." }
        }))
        (params.form("Search the table", &[&by, &per], &[]))
        .columns #plots { (plots(&all, per.value)) }
        (card("table", "Totals", format!("since {since}"), html! {
            (rows(&found[window.rows.clone()], by.value, &since, none))
            p.footnote {
                "Running tasks count up to now. Used is what ended tasks were measured to use, \
                 with memory at its peak, and that as a share of what they held. Lost work was \
                 thrown away by a revocation or a drain."
                @if grouping == UsageBy::Role { " A role's figures leave out its sub-roles." }
            }
        }))
        (params.pager(&window))
    };
    Ok(Page::new("Usage", body))
}

fn label(account: &Account) -> String {
    match (&*account.name, &*account.principal) {
        ("", _) => "(none)".into(),
        (name, owner) if owner.is_empty() || owner == name => name.into(),
        (name, owner) => format!("{name} ({owner})"),
    }
}

fn plots(all: &Accounts, per: &str) -> Markup {
    let periods: Vec<_> = all.starts.iter().copied().map(date).collect();
    let name = |at: Option<usize>| at.map_or_else(|| "other".into(), |at| label(&all.accounts[at]));
    html! {
        @for (kind, id, unit) in UNITS {
            @let parts = all.plots[kind].iter().map(|(at, values)| (name(*at), &values[..]));
            @let parts = Vec::from_iter(parts);
            @let title = if kind == MEM { "Memory GiB-hours" } else { unit };
            @if !parts.is_empty() {
                (card(id, title, format!("per {per}"), charts::bars(&periods, &parts, unit)))
            }
        }
    }
}

fn hours_or_dash(amount: f64) -> Markup {
    if amount > 0.0 { cell(hours(amount)) } else { dash() }
}

fn used(account: &Account, kind: usize) -> Markup {
    let Some(share) = account.efficiency(kind) else { return dash() };
    html! { (hours(account.measured[kind])) " " span.quiet { "(" (percent(share)) ")" } }
}

fn with_units(all: &Hours) -> Markup {
    html! {
        @if all.iter().all(|&it| it <= 0.0) { (dash()) }
        @for (kind, _, unit) in UNITS {
            @if all[kind] > 0.0 { div.amount { (hours(all[kind])) " " span.quiet { (unit) } } }
        }
    }
}

fn rows(accounts: &[&Account], by: &str, since: &str, none: &str) -> Markup {
    let rows = accounts.iter().map(|it| {
        let mut filters = vec![(by, it.name.as_str()), ("since", since)];
        if by == "job" && !it.principal.is_empty() {
            filters.push(("principal", &it.principal));
        }
        let history = (!it.name.is_empty()).then(|| links::filtered("history", &filters));
        let cells = [
            history.map_or_else(|| cell(label(it)), |to| html! { a href=(to) { (label(it)) } }),
            count_or_dash(it.tasks.round() as u64),
            hours_or_dash(it.allocated[CPUS]),
            used(it, CPUS),
            hours_or_dash(it.allocated[MEM]),
            used(it, MEM),
            hours_or_dash(it.allocated[GPUS]),
            with_units(&it.overhead),
            with_units(&it.lost),
        ];
        (label(it), cells)
    });
    let columns = [
        "Name|name",
        "Ended tasks|n wide",
        "CPU-hours|n",
        "CPU used|n wide",
        "GiB-hours|n",
        "Memory used|n wide",
        "GPU-hours|n",
        "Overhead|n wide",
        "Lost work|n wide",
    ];
    table(columns, rows, none)
}
