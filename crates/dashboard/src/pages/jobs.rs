//! The list of jobs.

use allot_model::Time;
use allot_sdk::api::{JobState, JobView};
use maud::{Markup, html};

use super::{PageResult, ROWS};
use crate::html::components::{Tone, cell, heading, table};
use crate::html::format::{ago, count, fraction, variant};
use crate::html::layout::Page;
use crate::html::{charts, links};
use crate::request::PageContext;

const KINDS: [(&str, &str); 4] =
    [("all", "all"), ("service", "service"), ("batch", "batch"), ("cron", "cron")];
const SHOW: [(&str, &str); 4] =
    [("all", "all"), ("active", "active"), ("troubled", "in trouble"), ("ended", "ended")];

fn tone(state: JobState) -> Tone {
    match state {
        JobState::Running => Tone::Good,
        JobState::Succeeded => Tone::Done,
        JobState::Failed => Tone::Bad,
        JobState::Blocked | JobState::Degraded | JobState::RollingBack => Tone::Warn,
        JobState::Scheduled | JobState::Stopped | JobState::Unspecified => Tone::Idle,
        _ => Tone::Busy,
    }
}

pub fn badge(state: JobState) -> Markup {
    tone(state).badge(variant(state))
}

pub async fn list(PageContext { source, params, .. }: PageContext) -> PageResult {
    let search = params.search()?;
    let show = params.choice("state", "Show", &SHOW)?;
    let kind = params.choice("kind", "Kind", &KINDS)?;
    let all = source.jobs().await?;
    let now = source.now().await?;
    let keep = |it: &&JobView| {
        let has_ended =
            matches!(it.state(), JobState::Succeeded | JobState::Failed | JobState::Stopped);
        let is_shown = match show.value {
            "active" => !has_ended,
            "ended" => has_ended,
            "troubled" => matches!(tone(it.state()), Tone::Warn | Tone::Bad),
            _ => true,
        };
        is_shown
            && (kind.value == "all" || kind.value == variant(it.kind()))
            && search.finds(|| [&*it.name, &it.role, &it.owner].into_iter())
    };
    let found: Vec<_> = all.iter().filter(keep).collect();
    let window = params.window(found.len(), ROWS)?;
    let rows = found[window.rows.clone()].iter().map(|it| {
        let cells = [
            links::job(&it.name),
            cell(variant(it.kind())),
            badge(it.state()),
            charts::meter(fraction(it.done, it.count), None),
            cell(&it.summary),
            links::role(&it.role),
            ago(Time::from_micros(it.changed_unix_micros), now),
        ];
        (&it.name, cells)
    });
    let none = html! {
        @if all.is_empty() {
            "There are no jobs. " code { "allot job run FILE" } " adds one."
        } @else {
            "No job matches."
        }
    };
    let columns = [
        "Job|name",
        "Kind|wide",
        "State",
        "Up or done|wide",
        "Summary|text",
        "Role|name wide",
        "Changed|n wide",
    ];
    let body = html! {
        (heading("Jobs", count(found.len(), "job")))
        (params.form("Search names, roles and owners", &[&kind, &show], &[]))
        section.card #table { (table(columns, rows, none)) }
        (params.pager(&window))
    };
    Ok(Page::new("Jobs", body))
}
