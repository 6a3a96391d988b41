//! Links to the page of each object. Names and ids need no escaping in a path.

use std::fmt::Display;

use allot_core::views::WaitingDemand;
use allot_model::records::TaskRecord;
use allot_sdk::api::JobRun;
use maud::{Markup, html};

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

pub fn framework(id_or_name: impl Display, name: impl Display) -> Markup {
    link("frameworks", id_or_name, name)
}

pub fn agent(id_or_hostname: impl Display, hostname: impl Display) -> Markup {
    link("agents", id_or_hostname, hostname)
}

pub fn task(id: impl Display, text: impl Display) -> Markup {
    link("tasks", id, text)
}

pub fn job(name: impl Display) -> Markup {
    link("jobs", &name, &name)
}

/// The URL of the history of a job or framework. An empty `principal` stands for any.
pub fn history_of(name: &str, principal: &str) -> String {
    match principal {
        "" => format!("/ui/history/{name}"),
        _ => filtered(&format!("history/{name}"), &[("principal", principal)]),
    }
}

/// The start time tells it from a run of another job that has had the same name.
pub fn run(job: &str, run: &JobRun) -> Markup {
    let key = format!("{job}?run={}&started={}", run.number, run.started_unix_micros);
    link("history", key, run.number)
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

/// Only the master's job scheduler has such a name. Other frameworks' job labels are not trusted.
fn is_built_in(framework: &str) -> bool {
    framework.starts_with("allot.")
}

pub fn job_of_task(task: &TaskRecord) -> Option<&str> {
    let labels = is_built_in(task.framework_name.as_str()).then_some(&task.spec.labels)?;
    labels.get(allot_jobs::JOB_LABEL).map(String::as_str)
}

pub fn job_of_demand<'a>(framework: &str, key: &'a str) -> Option<&'a str> {
    is_built_in(framework).then_some(key)?.strip_prefix("submit.")?.split('.').next()
}
