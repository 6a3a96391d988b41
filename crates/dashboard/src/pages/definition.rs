//! A job's definition as a job file, and its revisions.

use allot_model::Time;
use allot_sdk::api::JobView;
use maud::{Markup, html};

use super::PageResult;
use crate::html::components::{card, cell, commands, empty, subject_within, table};
use crate::html::format::{ago, sentence};
use crate::html::layout::Page;
use crate::html::links;
use crate::request::PageContext;
use crate::source::jobs::JobName;

/// How much of the definition the job's own page shows.
const SHOWN_BYTES: usize = 4096;

fn address(job: &JobView, revision: u64) -> String {
    format!("{}?revision={revision}", links::job_address(JobName::of(job)))
}

/// The whole definition of one revision.
pub async fn show(context: &PageContext, job: &JobView, revision: u64) -> PageResult {
    let name = JobName::of(job);
    let definition = context.source.definition(&context.grant, name, Some(revision)).await?;
    let title = format!("Revision {revision}");
    let current = html! { @if revision == job.revision { span.tag { "current" } } };
    let body = html! {
        (subject_within(&name.to_string(), &links::job_address(name), &title, current))
        (card("definition", "Definition", "as a job file", html! {
            pre { code { (definition.toml) } }
            (commands([("Print it", format!("allot job show {name} --revision {revision}"))]))
        }))
    };
    Ok(Page::fixed(format!("{title} of {name}"), body))
}

/// The cards for the job's own page.
pub async fn cards(context: &PageContext, job: &JobView, now: Time) -> Markup {
    // A job that has moved to the archive has neither.
    if job.revision == 0 {
        return html! {};
    }
    let whole = address(job, job.revision);
    let text = match context.source.definition(&context.grant, JobName::of(job), None).await {
        Err(problem) => empty(sentence(&problem.message)),
        Ok(definition) => {
            let shown = &definition.toml[..definition.toml.floor_char_boundary(SHOWN_BYTES)];
            html! {
                pre { code { (shown) } }
                @if shown.len() < definition.toml.len() { p { a href=(whole) { "See all of it" } } }
            }
        }
    };
    html! {
        .columns #description {
            (card("definition", "Definition", format!("revision {}", job.revision), text))
            (card("revisions", "Revisions", "the latest first", revisions(job, now)))
        }
    }
}

fn revisions(job: &JobView, now: Time) -> Markup {
    let rows = job.revisions.iter().map(|it| {
        let number = html! {
            @if it.is_kept { a href=(address(job, it.number)) { (it.number) } }
            @else { (it.number) }
        };
        let change = html! {
            (it.summary)
            @if it.number == job.revision { " " span.tag { "current" } }
        };
        let made = ago(Time::from_micros(it.made_unix_micros), now);
        (it.number, [number, made, cell(&it.author), change])
    });
    let has_authors = job.revisions.iter().any(|it| !it.author.is_empty());
    let columns =
        ["Revision|n tight", "Made|tight", if has_authors { "By" } else { "" }, "Change|text"];
    table(columns, rows, "No change is on record.")
}
