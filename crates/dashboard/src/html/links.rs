//! Links to the page of each object. Names and ids need no escaping in a path.

use std::fmt::{self, Display};
use std::ops::Range;

use allot_core::views::WaitingDemand;
use maud::{Markup, html};

use crate::source::jobs::JobName;

fn link(section: &str, key: impl Display, text: impl Display) -> Markup {
    html! { a href={ "/ui/" (section) "/" (key) } { (text) } }
}

pub fn role(name: impl Display) -> Markup {
    let name = name.to_string();
    html! { a href={ "/ui/roles/" (name) } { (role_name(&name)) } }
}

/// A role's name, with a possible line break after each level.
pub fn role_name(name: &str) -> Markup {
    html! { @for level in name.split_inclusive('/') { (level) wbr; } }
}

/// By its name, which leads to its history once it has ended.
pub fn framework(name: impl Display) -> Markup {
    link("frameworks", &name, &name)
}

pub fn agent(id_or_hostname: impl Display, hostname: impl Display) -> Markup {
    link("agents", id_or_hostname, hostname)
}

pub fn task(id: impl Display, text: impl Display) -> Markup {
    link("tasks", id, text)
}

pub fn job_address(job: JobName<'_>) -> String {
    format!("/ui/jobs/{job}")
}

pub fn job(job: JobName<'_>) -> Markup {
    html! { a href=(job_address(job)) { (job) } }
}

/// The URL of the history of a job or framework. An empty `principal` stands for any.
pub fn history_of(name: &str, principal: &str) -> String {
    match principal {
        "" => format!("/ui/history/{name}"),
        _ => filtered(&format!("history/{name}"), &[("principal", principal)]),
    }
}

/// The URL of a run's page, and of its parts.
pub struct RunAddress(String);

impl RunAddress {
    /// `started` is a time at or after the run's start. It tells the run from one of a later job
    /// with the same name.
    pub fn new(job: JobName<'_>, number: u64, started: u64) -> Self {
        let history = history_of(job.name, job.owner);
        let separator = if job.owner.is_empty() { '?' } else { '&' };
        Self(format!("{history}{separator}run={number}&started={started}"))
    }

    /// `step` is empty unless the job is a pipeline.
    pub fn step(&self, step: &str) -> String {
        if step.is_empty() { self.0.clone() } else { format!("{self}&step={step}") }
    }

    /// The page of a single index, or else the grid of these.
    pub fn indices(&self, step: &str, Range { start, end }: Range<u64>) -> String {
        match end - start {
            1 => format!("{}&index={start}", self.step(step)),
            _ => format!("{}&from={start}&to={}#indices", self.step(step), end - 1),
        }
    }
}

impl Display for RunAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The URL of a listing with these filters.
pub fn filtered(section: &str, filters: &[(&str, &str)]) -> String {
    format!("/ui/{section}?{}", serde_urlencoded::to_string(filters).unwrap_or_default())
}

pub fn demand(waiting: &WaitingDemand) -> String {
    let framework = waiting.framework_name.as_str();
    let key = waiting.demand.key.as_str();
    filtered("waiting", &[("framework", framework), ("demand", key)])
}
