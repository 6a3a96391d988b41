//! A task's output: the end of it for other pages, and all of it to page through and search.

use allot_model::TaskId;
use allot_sdk::Stream;
use maud::{Markup, html};

use super::{PageResult, task};
use crate::html::components::{Tone, card, empty, table};
use crate::html::format::{count, sentence, size};
use crate::html::layout::Page;
use crate::html::links;
use crate::html::listing::{Choice, Params};
use crate::request::{PageContext, PageError};
use crate::source::output::{Log, Matches, PAGE_BYTES, Piece, Tails};
use crate::source::terminal;

const STREAMS: [(&str, &str); 2] = [("stdout", "stdout"), ("stderr", "stderr")];
/// A match leads to a page that begins up to this many bytes before it.
const CONTEXT_BYTES: u64 = 2048;

/// The parameter `stream`.
pub fn stream(params: &Params) -> Result<(Choice<'static>, Stream), PageError> {
    let choice = params.choice("stream", "Stream", &STREAMS)?;
    let stream = if choice.value == "stderr" { Stream::Stderr } else { Stream::Stdout };
    Ok((choice, stream))
}

pub async fn show(PageContext { source, name, params, grant }: PageContext) -> PageResult {
    let (choice, stream) = stream(&params)?;
    let search = params.search()?;
    let line = params.number("line")?;
    let task = task::find(&source, &name).await?;
    let id: TaskId = task.view.id.parse()?;
    // `from` is where an earlier page has ended. `near` may be in the middle of a line.
    let near = line.map(|line| line.saturating_sub(CONTEXT_BYTES)).or(params.number("near")?);
    let from = near.or(params.number("from")?).unwrap_or(0);
    let mut log = Log::open(source.sandbox(grant, id.clone()), stream, from).await?;
    let own = [("stream", choice.value)];
    let address = |name, offset: u64| {
        links::filtered(&format!("tasks/{id}/output"), &[own[0], (name, &offset.to_string())])
    };
    let content = if search.is_empty() {
        let mut page = log.page().await?;
        let missing = page.offset.saturating_sub(from);
        let has_earlier = page.offset > 0 && missing == 0;
        if has_earlier && near.is_some() {
            page.start_at_a_line();
        }
        let to = |offset| address("from", offset);
        let before = |offset: u64| address("near", offset.saturating_sub(PAGE_BYTES));
        let has_later = page.end() < log.size;
        html! {
            @if missing > 0 {
                (Tone::Idle.notice(format!("{} before this is not kept.", size(missing))))
            }
            (text(&page, line))
            @if has_earlier || has_later {
                nav.pager #pager aria-label="Pages" {
                    span.quiet { (size(page.offset)) " to " (size(page.end())) }
                    a href=[has_earlier.then(|| to(0))] { "Start" }
                    a href=[has_earlier.then(|| before(page.offset))]
                        rel="prev" { "Earlier" }
                    a href=[has_later.then(|| to(page.end()))] rel="next" { "Later" }
                    a href=[has_later.then(|| before(log.size))] { "End" }
                }
            }
        }
    } else {
        matches(&log.search(&search).await?, &params, |offset| address("line", offset) + "#match")
    };
    let download = links::filtered(&format!("tasks/{id}/output/download"), &own);
    let aside = html! { (size(log.size)) " · " a href=(download) { "Download" } };
    let body = html! {
        (task::part_heading(&task, "Output"))
        (params.fields_form(&[["q", "Search for words", ""]], &[&choice], html! {}))
        #notices { (partial_notice(log.why_partial.as_deref())) }
        (card("output", choice.value, aside, content))
    };
    Ok(Page::fixed(format!("Output of {}", task.title()), body))
}

/// The page's text, with a mark on the line that begins at the offset `marked`.
fn text(page: &Piece, marked: Option<u64>) -> Markup {
    if page.bytes.is_empty() {
        return empty("There is no output here.");
    }
    let start = marked.and_then(|it| usize::try_from(it.checked_sub(page.offset)?).ok());
    let (before, rest) = page.bytes.split_at(start.unwrap_or(usize::MAX).min(page.bytes.len()));
    let line = rest.split_inclusive(|&it| it == b'\n').next().unwrap_or_default();
    html! {
        pre #text { code {
            (terminal::text(before))
            @if !line.is_empty() { mark #match { (terminal::text(line)) } }
            (terminal::text(&rest[line.len()..]))
        } }
    }
}

fn matches(found: &Matches, params: &Params, address: impl Fn(u64) -> String) -> Markup {
    let rows = found.lines.iter().map(|(offset, line)| {
        let place = html! { a href=(address(*offset)) { (size(*offset)) } };
        (offset, [place, html! { code { bdi { (line) } } }])
    });
    html! {
        (table(["At|n tight", "Line|text"], rows, "No line matches."))
        @if let Some(offset) = found.stopped_at {
            p.footnote {
                (count(found.lines.len(), "line")) " up to " (size(offset)) ". "
                a href=(params.with("from", &offset.to_string())) { "Search further" }
            }
        }
    }
}

fn partial_notice(why: Option<&str>) -> Markup {
    html! {
        @if let Some(why) = why {
            (Tone::Warn.notice(html! {
                bdi { (sentence(why)) } " The archive has kept up to the last 16 KiB of its output."
            }))
        }
    }
}

/// The end of each stream, with links to the whole of it.
pub fn tails(task: &str, tails: Result<Tails, PageError>, has_ended: bool) -> Markup {
    let Tails { tails, why_partial } = match tails {
        Err(problem) => return empty(sentence(&problem.message)),
        Ok(tails) => tails,
    };
    html! {
        (partial_notice(why_partial.as_deref()))
        @for (name, tail) in ["stdout", "stderr"].into_iter().zip(&tails) {
            @let text = tail.text();
            @let to = |page| links::filtered(&format!("tasks/{task}/{page}"), &[("stream", name)]);
            .stream data-key=(name) {
                h3 {
                    (name) " "
                    span.quiet {
                        @if tail.skipped > 0 { "after the first " (size(tail.skipped)) }
                        @else if text.is_empty() && has_ended { "is empty" }
                        @else if text.is_empty() { "is empty so far" }
                    }
                }
                @if !text.is_empty() {
                    span.aside {
                        a href=(to("output")) { "Read and search all" } " · "
                        a href=(to("output/download")) { "Download" }
                    }
                    pre.log id=(name) tabindex="0" role="region" aria-label=(name) {
                        code { (text) }
                    }
                }
            }
        }
    }
}
