//! A directory of a task's sandbox, or the start of one of its files.

use allot_model::TaskId;
use allot_model::display::command_line;
use allot_sdk::api::FileInfo;
use allot_sdk::api::file_info::Kind;
use maud::{Markup, html};

use super::{PageResult, task};
use crate::html::components::{cell, commands, empty, table};
use crate::html::format::{dash, size};
use crate::html::layout::Page;
use crate::html::links;
use crate::request::PageContext;
use crate::source::terminal;

/// How much of a file is shown.
const PREVIEW_BYTES: usize = 64 * 1024;

pub async fn show(PageContext { source, name, params, grant }: PageContext) -> PageResult {
    let task = task::find(&source, &name).await?;
    let id: TaskId = task.view.id.parse()?;
    let path = params.verbatim("path");
    let from = params.number("from")?.unwrap_or(0);
    let found = source.sandbox(grant, id.clone()).read_file(path, from).await?;
    let info = found.info.unwrap_or_default();
    let content = if info.kind() == Kind::File {
        preview(&found.data, info.size)
    } else {
        let next = from.saturating_add(found.entries.len() as u64);
        html! {
            (entries(&id, path, &found.entries))
            @if from > 0 || !found.last {
                nav.pager #pager aria-label="Pages" {
                    a href=[(from > 0).then(|| address(&id, "files", path))] { "First" }
                    a href=[(!found.last).then(|| format!("{}&from={next}", address(&id, "files", path)))]
                        rel="next" { "Next" }
                }
            }
        }
    };
    let target = if path.is_empty() { id.as_str() } else { "." };
    let copy = ["allot", "cp", &format!("{id}:{path}"), target].map(String::from);
    let body = html! {
        (task::part_heading(&task, "Files"))
        section.card #files aria-label="Files" {
            header {
                h2.path { (breadcrumbs(&id, path)) }
                @if info.kind() == Kind::File {
                    span.aside {
                        (size(info.size)) " · "
                        a href=(address(&id, "files/download", path)) { "Download" }
                    }
                }
            }
            (content)
            (commands([("Copy this", command_line(&copy))]))
        }
    };
    Ok(Page::fixed(format!("Files of {}", task.title()), body))
}

fn address(task: &TaskId, page: &str, path: &str) -> String {
    links::filtered(&format!("tasks/{task}/{page}"), &[("path", path)])
}

fn breadcrumbs(task: &TaskId, path: &str) -> Markup {
    let ends = path.match_indices('/').map(|it| it.0).chain([path.len()]);
    html! {
        a href=(address(task, "files", "")) { "sandbox" }
        @for (name, end) in path.split('/').zip(ends).filter(|it| !it.0.is_empty()) {
            " / " a href=(address(task, "files", &path[..end])) { bdi { (name) } }
        }
    }
}

fn entries(task: &TaskId, directory: &str, entries: &[FileInfo]) -> Markup {
    let rows = entries.iter().map(|it| {
        let name = &it.name;
        let path = if directory.is_empty() { name.clone() } else { format!("{directory}/{name}") };
        let to = |page| address(task, page, &path);
        let cells = match it.kind() {
            Kind::File => [
                html! { a href=(to("files")) { bdi { (name) } } },
                cell(size(it.size)),
                html! { a href=(to("files/download")) { "Download" } },
            ],
            Kind::Directory => {
                [html! { a href=(to("files")) { bdi { (name) } "/" } }, dash(), html! {}]
            }
            _ => {
                [html! { bdi { (name) } " " span.tag { "link or special file" } }, dash(), html! {}]
            }
        };
        (name, cells)
    });
    table(["Name|name", "Size|n", "Save|n tight"], rows, "The directory is empty.")
}

fn preview(bytes: &[u8], whole: u64) -> Markup {
    let shown = &bytes[..bytes.len().min(PREVIEW_BYTES)];
    html! {
        @if whole == 0 { (empty("The file is empty.")) }
        @else if shown.contains(&0) { (empty("The file is not text.")) }
        @else {
            pre #text { code { (terminal::text(shown)) } }
            @if whole > shown.len() as u64 {
                p.footnote { "This is the first " (size(shown.len() as u64)) "." }
            }
        }
    }
}
