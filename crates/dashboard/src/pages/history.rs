//! The archive's ended tasks, with filters. The page does not refresh itself.

use allot_model::{Hostname, Principal, RoleName, Time};
use allot_sdk::api::{HistoryFilter, Reason, TaskState};
use jiff::tz::TimeZone;
use maud::{Markup, html};

use super::{PageResult, ROWS, tasks};
use crate::html::components::{cell, heading, table};
use crate::html::format::{amounts, clock, dash, gpus_on_narrow, size, span, variant};
use crate::html::layout::Page;
use crate::html::links;
use crate::html::listing::{Choice, Params};
use crate::request::{PageContext, PageError};
use crate::source::jobs::JobName;
use crate::source::task::Task;

/// Each text field's parameter, label and example.
const FIELDS: [[&str; 3]; 7] = [
    ["since", "Since", "7d, yesterday"],
    ["until", "Until", "2026-03-01T14:30"],
    ["role", "Role", ""],
    ["principal", "Principal", ""],
    ["job", "Job", ""],
    ["agent", "Agent", ""],
    ["exit_code", "Exit code", ""],
];
const STATES: [(&str, &str); 7] = [
    ("all", "all"),
    ("finished", "finished"),
    ("failed", "failed"),
    ("killed", "killed"),
    ("revoked", "revoked"),
    ("lost", "lost"),
    ("dropped", "dropped"),
];

/// The parameter `state`, and the filter's states for it.
pub fn states(params: &Params) -> Result<(Choice<'static>, Vec<i32>), PageError> {
    let choice = params.choice("state", "State", &STATES)?;
    let state = TaskState::from_str_name(&format!("TASK_STATE_{}", choice.value.to_uppercase()));
    Ok((choice, state.into_iter().map(i32::from).collect()))
}

/// The value and label of each reason, after those of "any".
fn reasons() -> Vec<[String; 2]> {
    let known = (1..256).filter_map(|number| Reason::try_from(number).ok());
    let mut labels: Vec<_> = known.map(variant).collect();
    labels.sort();
    labels.insert(0, "any".into());
    labels.into_iter().map(|label| [label.replace(' ', "_"), label]).collect()
}

fn time(params: &Params, name: &str, now: Time) -> Result<Option<u64>, PageError> {
    let now = jiff::Timestamp::from_microsecond(now.as_micros() as i64).unwrap_or_default();
    let zone = params.get("zone").map_or(Ok(TimeZone::UTC), |zone| {
        let why = format!("zone is {zone:?}; use a name such as Europe/Berlin");
        TimeZone::get(zone).map_err(|_| PageError::bad_url(why))
    })?;
    let parse = |text: &str| {
        allot_json::parse_time(text, now.to_zoned_datetime(zone.clone()))
            .map_err(|why| PageError::bad_url(format!("{name} is {text:?}; {why}")))
    };
    params.get(name).map(parse).transpose()
}

/// The filter for the text fields.
fn filter(params: &Params, now: Time) -> Result<HistoryFilter, PageError> {
    let since = time(params, "since", now)?;
    let until = time(params, "until", now)?;
    if since.zip(until).is_some_and(|(since, until)| since >= until) {
        return Err(PageError::bad_url("since must be earlier than until"));
    }
    let exit_code = params.get("exit_code").map(|text| {
        let why = format!("exit_code is {text:?}; use a whole number");
        text.parse::<i32>().map_err(|_| PageError::bad_url(why))
    });
    let job = JobName::parse(params.get("job").unwrap_or_default());
    let principal = params.checked::<Principal>("principal")?;
    if !job.owner.is_empty() && !principal.is_empty() && job.owner != principal {
        return Err(PageError::bad_url(format!("job {job} does not belong to {principal}")));
    }
    Ok(HistoryFilter {
        since_unix_micros: since,
        until_unix_micros: until,
        role: params.checked::<RoleName>("role")?,
        principal: if job.owner.is_empty() { principal } else { job.owner.into() },
        job: job.name.into(),
        hostname: params.checked::<Hostname>("agent")?,
        exit_code: exit_code.transpose()?,
        ..Default::default()
    })
}

pub async fn list(PageContext { source, params, grant, .. }: PageContext) -> PageResult {
    let now = source.now().await?;
    let (state, states) = states(&params)?;
    let reasons = reasons();
    let reasons: Vec<_> = reasons.iter().map(|[value, label]| (&**value, &**label)).collect();
    let reason = params.choice("reason", "Reason", &reasons)?;
    let wanted = Reason::from_str_name(&format!("REASON_{}", reason.value.to_uppercase()));
    let (owner, own) = params.owner(grant.as_deref())?;
    let mut filter =
        HistoryFilter { states, reason: wanted.map_or(0, i32::from), ..filter(&params, now)? };
    if let Some(own) = own {
        if !filter.principal.is_empty() && filter.principal != own.as_str() {
            let why = format!("it asks for only your tasks, and for those of {}", filter.principal);
            return Err(PageError::bad_url(why));
        }
        filter.principal = own.to_string();
    }
    let found = source.ended_tasks(filter, ROWS, params.get("before").unwrap_or_default()).await?;
    // The script sets it to the zone in which it shows times.
    let zone = html! { input type="hidden" name="zone" value=[params.get("zone")]; };
    let body = html! {
        (heading("History", html! {
            "Ended tasks, the latest first. See also the "
            a href=(links::filtered("tasks", &[("state", "live")])) { "live ones" } "."
        }))
        (params.fields_form(&FIELDS, &[&state, &reason, &owner], zone))
        section.card #table { (rows(&found.tasks, now)) }
        (params.cursor_pager("before", found.older.as_deref()))
    };
    Ok(Page::fixed("History", body))
}

fn used(task: &Task) -> Markup {
    let status = &task.status;
    // The average over a shorter time is mostly the error of measuring it.
    let ran = task.started_at().map(|it| status.time.since(it)).filter(|it| it.as_secs() > 0);
    let cpus = status.cpu_time.zip(ran).map(|(used, ran)| used.div_duration_f64(ran));
    html! {
        @if cpus.is_none() && status.mem_peak.is_none() { (dash()) }
        @if let Some(cpus) = cpus {
            span.amount { (format!("{cpus:.2}")) " " span.quiet { "cpus" } } " "
        }
        @if let Some(peak) = status.mem_peak {
            span.amount { (size(peak)) " " span.quiet { "mem" } }
        }
    }
}

pub fn rows(tasks: &[Task], now: Time) -> Markup {
    let rows = tasks.iter().map(|task| {
        let Task { view, status, .. } = task;
        let [state, ending] =
            tasks::state_cells(status.state, status.healthy, status.reason, status.exit_code);
        let ended = Some(status.time).filter(|_| status.state.is_ended());
        let owner = task.job().map_or(view.job.clone(), |job| job.to_string());
        let job = html! {
            a href=(links::history_of(&view.job, &view.principal)) { (owner) }
            @if let Some((address, it)) = task.run() { " · " a href=(address) { "run " (it.run) } }
        };
        let name = html! {
            a href={ "/ui/tasks/" (view.id) } title=(view.id) { bdi { (task.title()) } }
            div.narrow { (job) }
            (gpus_on_narrow(task.resources.amounts()))
        };
        let cells = [
            name,
            state,
            ending,
            ended.map_or_else(dash, |it| clock(it, now)),
            task.waited().map_or_else(dash, |it| cell(span(it))),
            task.started_at().map_or_else(dash, |it| cell(span(ended.unwrap_or(now).since(it)))),
            job,
            cell(&view.hostname),
            amounts(task.resources.amounts()),
            used(task),
        ];
        (&view.id, cells)
    });
    let columns = [
        "Task|name",
        "State",
        "Reason|wide",
        "Ended|n when",
        "Waited|n wide",
        "Ran|n wide",
        "Job|name wide",
        "Agent|name wide",
        "Asked for|wide",
        "Used|wide",
    ];
    table(columns, rows, "No ended task matches.")
}
