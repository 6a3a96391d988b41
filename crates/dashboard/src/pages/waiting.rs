//! The waiting demands, each with its age and the allocator's explanation.

use allot_core::views::{Explanation, WaitingDemand};
use allot_model::{DemandKey, FrameworkName, RoleName};
use maud::{Markup, html};

use super::PageResult;
use crate::html::components::{Tone, card, cell, commands, empty, fact, heading, table};
use crate::html::format::{
    amounts, count, count_or_dash, gpus_on_narrow, number, percent, sentence, span,
};
use crate::html::layout::Page;
use crate::html::links;
use crate::request::PageContext;
use crate::source::jobs::JobName;
use crate::source::{Depth, Wait};

/// The demands on one page. Explaining each one reads every agent.
pub const DEMANDS: usize = 10;
const NOTHING_WAITS: &str = "Nothing is waiting.";

pub async fn list(PageContext { source, params, grant, .. }: PageContext) -> PageResult {
    let search = params.search()?;
    let [framework, demand, job] = ["framework", "demand", "job"].map(|it| params.owned(it));
    let role = params.get("role").map(str::parse).transpose()?;
    let (owner, principal) = params.owner(grant.as_deref())?;
    let owned = match principal {
        Some(principal) => Some(source.frameworks_of(principal).await?),
        None => None,
    };
    let is_filtered = !search.is_empty()
        || owned.is_some()
        || role.is_some()
        || [&framework, &demand, &job].iter().any(|it| it.is_some());
    let keep = move |name: &FrameworkName, own: &RoleName, key: &DemandKey| {
        let own_job = JobName::of_demand(name, key);
        let is_owned = owned.as_ref().is_none_or(|it| it.contains(name));
        let name = name.as_str();
        let key = key.as_str();
        is_owned
            && framework.as_ref().is_none_or(|it| it == name)
            && demand.as_ref().is_none_or(|it| it == key)
            && job.as_deref().is_none_or(|it| own_job.is_some_and(|own| own.is_selected_by(it)))
            && role.as_ref().is_none_or(|it| own.is_within(it))
            && search.finds(|| [name, own.as_str(), key].into_iter())
    };
    let window =
        params.window(source.waiting(keep.clone(), 0, 0, Depth::Causes).await?.0, DEMANDS)?;
    let (all, waits) = source.waiting(keep, window.rows.start, DEMANDS, Depth::Revocation).await?;
    let body = html! {
        (heading("Waiting", html! { (count(all, "demand")) ", the oldest first" }))
        (params.form("Search frameworks and roles", &[&owner], &["framework", "demand", "job", "role"]))
        @if waits.is_empty() {
            section.card {
                (empty(if is_filtered {
                    "Nothing that matches is waiting."
                } else { NOTHING_WAITS }))
            }
        }
        @for wait in &waits { (explained(wait)) }
        (params.pager(&window))
    };
    Ok(Page::new("Waiting", body))
}

fn key(waiting: &WaitingDemand) -> String {
    format!("{}.{}", waiting.framework, waiting.demand.key)
}

/// A link to the demand's job, or else to its framework.
fn owner(waiting: &WaitingDemand) -> Markup {
    match JobName::of_demand(&waiting.framework_name, &waiting.demand.key) {
        Some(job) => html! { span.quiet { "job " } (links::job(job)) },
        None => links::framework(&waiting.framework_name),
    }
}

/// The summary is not capitalised, because it may begin with a hostname.
fn reason((_, explanation): &Wait) -> &str {
    explanation.as_ref().as_ref().map_or("it has just been served", |it| &it.summary)
}

fn is_blocked((_, explanation): &Wait) -> bool {
    explanation.as_ref().as_ref().is_some_and(|it| it.blocked)
}

/// The link from a short listing of some of `all` demands to the full listing.
pub fn more(all: usize, waits: &[Wait], address: &str) -> Markup {
    html! {
        @if all > waits.len() { a href=(address) { "All " (count(all, "demand")) } }
        @else if all > 0 { a href=(address) { "In detail" } }
    }
}

/// A table with one row for each demand.
pub fn brief(waits: &[Wait]) -> Markup {
    let rows = waits.iter().map(|wait| {
        let waiting = &wait.0;
        let why = html! {
            @if is_blocked(wait) { (Tone::Warn.badge("blocked")) " " }
            a.reason href=(links::demand(waiting)) { (reason(wait)) }
        };
        let shape = amounts(waiting.demand.shape.amounts());
        let tasks = number(waiting.demand.count);
        (
            key(waiting),
            [
                html! { (owner(waiting)) (gpus_on_narrow(waiting.demand.shape.amounts())) },
                links::role(&waiting.role),
                cell(tasks),
                shape,
                cell(span(waiting.waited)),
                why,
            ],
        )
    });
    table(
        ["Who|name", "Role|name wide", "Tasks|n", "Each needs|wide", "Waited|n", "Why|text"],
        rows,
        NOTHING_WAITS,
    )
}

/// A card with the full explanation of one demand.
pub fn explained(wait: &Wait) -> Markup {
    let waiting = &wait.0;
    let explanation = wait.1.as_ref().as_ref();
    let demand = &waiting.demand;
    let framework = waiting.framework_name.as_str();
    let demand_key = demand.key.as_str();
    let (who, way) = match JobName::of_demand(&waiting.framework_name, &demand.key) {
        Some(job) => (job.to_string(), html! { a href=(links::job_address(job)) { "The job" } }),
        None => (
            framework.into(),
            html! { a href={ "/ui/frameworks/" (framework) } { "The framework" } },
        ),
    };
    let title =
        format!("{who}: {} waiting for {}", count(demand.count, "task"), span(waiting.waited));
    let body = html! {
        (if is_blocked(wait) { Tone::Warn } else { Tone::Busy }.notice(reason(wait)))
        dl.facts {
            @if is_blocked(wait) { (fact("Blocked", "Waiting will not help. Something has to change.")) }
            // The keys that the SDK generates mean nothing to a reader.
            @if !demand_key.starts_with("submit.") { (fact("Demand", demand_key)) }
            (fact("Role", links::role(&waiting.role)))
            (fact("Each needs", amounts(demand.shape.amounts())))
            @if demand.priority != 0 { (fact("Priority", demand.priority)) }
            @if !demand.constraints.is_empty() {
                (fact(
                    "Constraints",
                    html! { @for it in &demand.constraints { code.pair { (it) } " " } },
                ))
            }
            @if let Some(explanation) = explanation { (queue_facts(explanation)) }
        }
        @if let Some(explanation) = explanation { (causes(&who, explanation)) }
    };
    card(&key(waiting), &title, way, body)
}

fn queue_facts(it: &Explanation) -> Markup {
    html! {
        @if it.place_in_line > 0 {
            (fact(
                "Place in line",
                format!("{} of {}", number(it.place_in_line), number(it.line_length)),
            ))
        }
        @if it.offered > 0 { (fact("On offer", count(it.offered, "task"))) }
        (fact(
            "Role's share",
            format!("{}, and {} is fair", percent(it.role_share), percent(it.role_fair_share)),
        ))
        (fact("Could run on", count(it.suitable_agents, "agent")))
    }
}

fn causes(who: &str, it: &Explanation) -> Markup {
    let rows = it.causes.iter().enumerate().map(|(index, cause)| {
        (index, [count_or_dash(cause.agents), cell(&cause.detail), cell(cause.remedy())])
    });
    html! {
        @if !it.causes.is_empty() {
            (table(["Agents|n tight", "What stops it|text", "What would help|text"], rows, ""))
        }
        @for earmark in &it.earmarks {
            p.footnote {
                (links::agent(&earmark.hostname, &earmark.hostname)) " has gathered "
                (amounts(earmark.gathered.amounts())) " for it in " (span(earmark.age)) "."
            }
        }
        @if !it.revocation.is_empty() { p.footnote { (sentence(&it.revocation)) } }
        @else if it.place_in_line > 0 {
            (commands([("Will revocation help?", format!("allot explain {who}"))]))
        }
    }
}
