//! Headings, cards, tables and badges.

use std::fmt::Display;

use allot_model::{Outcome, TaskState};
use maud::{Markup, Render, html};

/// How a state is highlighted. Each tone has a shape as well as a colour.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tone {
    Good,
    Busy,
    Warn,
    Bad,
    Done,
    Idle,
}

impl Tone {
    fn class(self) -> &'static str {
        match self {
            Self::Good => "good",
            Self::Busy => "busy",
            Self::Warn => "warn",
            Self::Bad => "bad",
            Self::Done => "done",
            Self::Idle => "idle",
        }
    }

    pub fn badge(self, text: impl Display) -> Markup {
        html! { span class={ "badge " (self.class()) } { (text) } }
    }

    pub fn notice(self, text: impl Render) -> Markup {
        html! { p class={ "notice " (self.class()) } { (text) } }
    }
}

pub fn task_badge(state: TaskState, healthy: Option<bool>) -> Markup {
    let tone = match state {
        TaskState::Running if healthy == Some(false) => return Tone::Warn.badge("unhealthy"),
        TaskState::Running => Tone::Good,
        TaskState::Unreachable | TaskState::Ended(Outcome::Revoked) => Tone::Warn,
        TaskState::Ended(Outcome::Finished) => Tone::Done,
        TaskState::Ended(Outcome::Failed | Outcome::Lost) => Tone::Bad,
        TaskState::Ended(_) => Tone::Idle,
        _ => Tone::Busy,
    };
    tone.badge(state)
}

pub fn heading(title: &str, summary: impl Render) -> Markup {
    html! { header.heading { h1 { (title) } p.quiet { (summary) } } }
}

/// The heading of a detail page, with a link back to its section.
pub fn subject(section: &str, name: impl Display, badges: Markup) -> Markup {
    subject_within(section, &format!("/ui/{}", section.to_lowercase()), name, badges)
}

/// The heading of a page about a part of `parent`, which is at `address`.
pub fn subject_within(parent: &str, address: &str, name: impl Display, badges: Markup) -> Markup {
    html! {
        header.heading.subject {
            a.crumb href=(address) { (parent) }
            h1 { bdi { (name) } }
            (badges)
        }
    }
}

/// Commands to copy, each after what it is for.
pub fn commands<'a>(all: impl IntoIterator<Item = (&'a str, String)>) -> Markup {
    let mut all = all.into_iter().peekable();
    html! {
        @if all.peek().is_some() {
            ul.commands {
                @for (purpose, command) in all {
                    li data-key=(purpose) {
                        span.quiet { (purpose) }
                        code { (command) }
                        button.copy type="button" aria-label={ "Copy: " (purpose) } { "Copy" }
                    }
                }
            }
        }
    }
}

/// `id` is the card's anchor, and lets the script keep the card when others come and go.
pub fn card(id: &str, title: &str, aside: impl Render, body: Markup) -> Markup {
    html! {
        section.card id=(id) aria-label=(title) {
            header { h2 { (title) } span.aside { (aside) } }
            (body)
        }
    }
}

pub fn empty(text: impl Render) -> Markup {
    html! { p.empty { (text) } }
}

/// A column is written `Heading` or `Heading|classes`. The classes are `n` for numbers, `name`,
/// `text` for sentences, `tight`, `wide` (hidden on a narrow screen) and `lean` (shown there
/// without its bar). An empty text leaves the column out. A table without rows shows `or`.
pub fn table<const N: usize>(
    columns: [&str; N],
    rows: impl IntoIterator<Item = (impl Display, [Markup; N])>,
    or: impl Render,
) -> Markup {
    let columns = columns.map(|it| it.split_once('|').map_or((it, None), |it| (it.0, Some(it.1))));
    let is_for_numbers = |classes: &str| classes.split(' ').any(|it| it == "n");
    let mut rows = rows.into_iter().peekable();
    html! {
        @if rows.peek().is_none() { (empty(or)) } @else {
            .scroll { table {
                thead {
                    tr {
                        @for (name, class) in columns.into_iter().filter(|it| !it.0.is_empty()) {
                            th scope="col" class=[class] { (name) }
                        }
                    }
                }
                tbody {
                    @for (key, cells) in rows {
                        tr data-key=(key) {
                            @let cells = cells.into_iter().zip(columns);
                            @for (cell, (name, class)) in cells.filter(|(_, it)| !it.0.is_empty()) {
                                @let is_number = class.is_some_and(is_for_numbers);
                                td class=[class] data-label=[is_number.then_some(name)] { (cell) }
                            }
                        }
                    }
                }
            } }
        }
    }
}

/// One entry of a `dl.facts`.
pub fn fact(name: &str, value: impl Render) -> Markup {
    html! { div data-key=(name) { dt { (name) } dd { (value) } } }
}

pub fn pairs<'a>(all: impl Iterator<Item = (&'a str, &'a str)>) -> Markup {
    html! { @for (name, value) in all { code.pair { (name) "=" bdi { (value) } } " " } }
}

/// A cell of a table.
pub fn cell(content: impl Render) -> Markup {
    content.render()
}
