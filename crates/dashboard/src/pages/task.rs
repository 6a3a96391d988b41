//! One task, live or archived: its history, its end, its usage against its limits, and its output.
//!
//! Its environment is never shown.

use std::time::Duration;

use allot_core::Core;
use allot_model::{
    AgentId, Grant, Outcome, OverheadPolicy, Reason, ResourceName, TaskId, TaskState, Time, units,
};
use allot_sdk::api::ClusterEvent;
use axum::http::StatusCode;
use maud::{Markup, html};

use super::{PageResult, output};
use crate::html::components::{
    Tone, card, cell, commands, empty, fact, pairs, subject, subject_within, table, task_badge,
};
use crate::html::format::{
    ago, amount, amounts, clock, dash, fraction, number, sentence, spaced, span,
};
use crate::html::layout::Page;
use crate::html::{charts, links};
use crate::request::{PageContext, PageError};
use crate::source::Source;
use crate::source::readings::Reading;
use crate::source::rights::{may_manage, runnable};
use crate::source::task::Task;

const EVENTS: usize = 50;
/// The most characters of a command line that are shown.
const COMMAND: usize = 4000;

/// The task with exactly this id or name. Once `web.1` is forgotten, its URL must not show `web.10`.
pub async fn find(source: &Source, name: &str) -> Result<Task, PageError> {
    let task = Task::try_from(source.leader.find_task(name.into()).await?)?;
    if task.view.id != name && task.view.name != name {
        let why = format!("no task has the id or name {name:?}");
        return Err(PageError::new(StatusCode::NOT_FOUND, why));
    }
    Ok(task)
}

/// The heading of a page about the task's output or files.
pub fn part_heading(task: &Task, part: &str) -> Markup {
    let badge = task_badge(task.status.state, task.status.healthy);
    subject_within(task.title(), &format!("/ui/tasks/{}", task.view.id), part, badge)
}

/// A link to the task's files after `lead`, unless it has none or the viewer may not read them.
pub fn files_link(task: &Task, grant: Option<&Grant>, lead: &str) -> Markup {
    html! {
        @if task.has_had_sandbox() && may_manage(grant, &task.view.principal) {
            (lead) a href={ "/ui/tasks/" (task.view.id) "/files" } { "Its files" }
        }
    }
}

pub async fn show(PageContext { source, name, grant, .. }: PageContext) -> PageResult {
    let task = find(&source, &name).await?;
    let Task { view, status, .. } = &task;
    let id: TaskId = view.id.parse()?;
    let agent: AgentId = view.agent_id.parse()?;
    let keys = (id.clone(), agent.clone());
    let look = move |core: &Core, now| {
        let policy = core.task_with_id(&keys.0).map(|it| it.record.overhead_policy);
        let is_unenforced =
            core.agent_with_id(now, &keys.1).is_some_and(|it| !it.info.enforces.mem);
        Ok((policy, is_unenforced, now))
    };
    let (policy, is_unenforced, now) = source.leader.read(look).await?;
    // The archive does not have the policy under which a task was launched.
    let policy = policy.unwrap_or(source.leader.config().settings.overhead_policy);
    let own = Some(id.clone());
    let events = source.events(EVENTS, move |_, it| it.task == own).await?;
    let is_measured = matches!(status.state, TaskState::Running | TaskState::Killing);
    let host = Some(&view.executor_id).filter(|it| !it.is_empty());
    let (readings, tails) = tokio::join!(
        async {
            if is_measured && host.is_none() { Some(source.readings(&agent).await) } else { None }
        },
        async {
            if status.state == TaskState::Staging {
                None
            } else {
                Some(source.tails(grant.clone(), &id).await)
            }
        },
    );
    let usage = match (&readings, host) {
        (_, Some(host)) => {
            empty(html! { "It is counted in its executor, " (links::task(host, host)) "." })
        }
        (Some(Err(problem)), _) => empty(sentence(&problem.message)),
        (readings, _) => usage(
            &task,
            readings.iter().flatten().find_map(|it| it.of(&id)),
            policy,
            is_unenforced,
            now,
        ),
    };
    let next = runnable(grant.as_deref(), &view.principal, next_commands(&task));
    let title = task.title();
    let is_archived = view.released_unix_micros.is_some();
    let body = html! {
        (subject("Tasks", title, task_badge(status.state, status.healthy)))
        #notices { (status_notice(&task)) }
        section.card #facts { (facts(&task)) (commands(next)) }
        .columns #glance {
            (card("usage", "Usage against its limits", "", usage))
            (card("history", "History", "", history(&task, &events, now)))
        }
        (card(
            "output",
            "Output",
            files_link(&task, grant.as_deref(), ""),
            match tails {
                Some(tails) => output::tails(&view.id, tails, status.state.is_ended()),
                None => empty("It has not started yet."),
            },
        ))
    };
    Ok(Page { is_live: !is_archived, ..Page::new(title, body) })
}

fn next_commands(task: &Task) -> Vec<(&'static str, String)> {
    let id = &task.view.id;
    if !task.status.state.is_ended() {
        vec![
            ("Follow output", format!("allot logs -f {id}")),
            ("Kill it", format!("allot kill {id}")),
        ]
    } else if task.has_had_sandbox() {
        vec![
            ("All output", format!("allot logs {id}")),
            ("Copy its files", format!("allot cp {id}: {id}")),
        ]
    } else {
        Vec::new()
    }
}

/// A notice that says why the task is in its state, unless it is running normally.
pub fn status_notice(Task { status, .. }: &Task) -> Markup {
    let tone = match status.state.outcome() {
        Some(Outcome::Finished) => Tone::Done,
        Some(Outcome::Failed | Outcome::Lost) => Tone::Bad,
        Some(Outcome::Killed) => Tone::Idle,
        None if status.state == TaskState::Running && status.healthy != Some(false) => {
            return html! {};
        }
        None if status.message.is_empty() => return html! {},
        _ => Tone::Warn,
    };
    tone.notice(html! {
        @let state = status.state.to_string();
        @if !status.message.starts_with(&state) { b { (sentence(&state)) } " " }
        bdi { (sentence(&status.message)) }
        // For these two reasons, the message already has the exit code or the signal.
        @if let Some(reason) = status.reason.filter(|it| !matches!(
            it, Reason::Exited | Reason::Signalled,
        )) {
            " " span.tag { "reason: " (spaced(reason)) }
            @if let Some(code) = status.exit_code { " " span.tag { "exit code " (code) } }
            @if let Some(signal) = status.signal { " " span.tag { "signal " (signal) } }
        }
    })
}

/// The command line, quoted for a shell and cut to `COMMAND` characters.
fn command_line(argv: &[String]) -> String {
    let line = allot_model::display::command_line(argv);
    line.char_indices()
        .nth(COMMAND)
        .map_or_else(|| line.clone(), |(at, _)| format!("{}…", &line[..at]))
}

fn facts(task: &Task) -> Markup {
    let Task { view, resources, overhead, .. } = task;
    let mut options = view.options.clone();
    let user = options.remove("user");
    html! {
        dl.facts {
            @if let Some(job) = task.job() { (fact("Job", links::job(job))) }
            @if let Some((address, it)) = task.run() {
                (fact("Part of", html! {
                    a href=(address) { "run " (it.run) } ", "
                    @if it.is_notification() { "as its notification " (it.step) }
                    @else {
                        a href=(address.indices(it.step, it.index..it.index.saturating_add(1))) {
                            @if !it.step.is_empty() { "step " (it.step) ", " }
                            "index " (it.index)
                        }
                    }
                }))
            }
            (fact("Framework", links::framework(&view.framework_name)))
            (fact("Role", links::role(&view.role)))
            (fact("Agent", links::agent(&view.agent_id, &view.hostname)))
            (fact("Resources", amounts(resources.amounts())))
            @if !resources.named().is_empty() {
                (fact("Ports and devices", html! { code { (resources.named()) } }))
            }
            @if !overhead.is_empty() { (fact("Overhead", amounts(overhead))) }
            @if view.priority != 0 { (fact("Priority", view.priority)) }
            @if let Some(user) = user { (fact("User", user)) }
            @if !options.is_empty() {
                (fact("Options", pairs(options.iter().map(|it| (it.0.as_str(), it.1.as_str())))))
            }
            @if !view.labels.is_empty() {
                (fact("Labels", pairs(view.labels.iter().map(|it| (it.0.as_str(), it.1.as_str())))))
            }
            (fact("Id", html! { code { (view.id) } }))
        }
        @if !view.argv.is_empty() {
            pre.command aria-label="Command" { (command_line(&view.argv)) }
        }
    }
}

fn usage(
    task: &Task,
    reading: Option<&Reading>,
    policy: OverheadPolicy,
    is_unenforced: bool,
    now: Time,
) -> Markup {
    let Task { view, status, .. } = task;
    let Some(started) = task.started_at() else { return empty("It has not run.") };
    let ran = if status.state.is_ended() { status.time } else { now }.since(started);
    let measured = reading.map(|it| &it.usage);
    let micros = |it: Option<u64>| it.map(Duration::from_micros);
    let cpu_time = measured.and_then(|it| micros(it.cpu_micros)).or(status.cpu_time);
    let throttled = measured.and_then(|it| micros(it.throttled_micros)).or(status.throttled_time);
    let mean = cpu_time.map(|it| (it.as_micros() * 1000 / ran.as_micros().max(1000)) as u64);
    let peak = measured.and_then(|it| it.mem_peak_bytes).or(status.mem_peak);
    let mut limits = task.resources.amounts().clone();
    limits += &policy.added(&task.overhead);
    if let Some(enforced) = status.mem_limit {
        limits.set(&ResourceName::Mem, enforced);
    }
    let figures = [
        ("cpus, now", ResourceName::Cpus, reading.and_then(|it| it.cpu_millis)),
        ("cpus, on average", ResourceName::Cpus, mean),
        ("mem, now", ResourceName::Mem, measured.and_then(|it| it.mem_bytes)),
        ("mem, at its peak", ResourceName::Mem, peak),
        ("disk", ResourceName::Disk, measured.and_then(|it| it.disk_bytes)),
    ];
    let shows_mem_limit = limits.get(&ResourceName::Mem) > 0
        && figures.iter().any(|it| it.1 == ResourceName::Mem && it.2.is_some());
    let against = |what, used: String, limit: Option<(String, f64)>| match limit {
        Some((limit, part)) => {
            (what, [cell(what), cell(used), cell(limit), charts::meter(part, None)])
        }
        None => (what, [cell(what), cell(used), dash(), html! {}]),
    };
    let rows = figures.into_iter().filter_map(|(what, name, used)| {
        let used = used?;
        let limit = Some(limits.get(&name)).filter(|&it| it > 0);
        Some(against(
            what,
            amount(&name, used),
            limit.map(|it| (amount(&name, it), fraction(used, it))),
        ))
    });
    let time_limit = view
        .options
        .get("time_limit")
        .and_then(|it| units::parse_duration(it).ok())
        .map(|it| (span(it), ran.as_secs_f64() / it.as_secs_f64().max(0.001)));
    let rows = rows.chain([against("time", span(ran), time_limit)]);
    html! {
        (table(["What", "Used|n", "Limit|n", "Of the limit"], rows, ""))
        p.footnote {
            @if cpu_time.is_none() && peak.is_none() { "Its agent has not measured its usage. " }
            @else if !view.options.contains_key("cpu_cap") {
                "Its cpus are a weight and not a cap, so it may use more. "
            }
            @if is_unenforced {
                "Its agent enforces no limit on memory. "
                @if shows_mem_limit { "The limit shown is what it asked for. " }
            }
            @if let Some(held) = throttled.filter(|it| !it.is_zero()) {
                "Its CPU cap has throttled it for " (span(held)) ". "
            }
            @if let Some(processes) = measured.and_then(|it| it.processes) {
                "Processes and threads: " (number(processes)) "."
            }
        }
    }
}

/// The task's timeline. The event log is bounded and lost on a restart, so the task's record fills
/// in the missing steps.
fn history(task: &Task, events: &[ClusterEvent], now: Time) -> Markup {
    let Task { view, status, .. } = task;
    let mut steps = Vec::new();
    if let Some(waited) = task.waited() {
        let declared = view.launched_unix_micros.saturating_sub(waited.as_micros() as u64);
        steps.push((
            Time::from_micros(declared),
            "declared".to_string(),
            format!("it waited for {}", span(waited)),
        ));
    }
    let launched = Time::from_micros(view.launched_unix_micros);
    steps.push((launched, "launched".into(), format!("on {}", view.hostname)));
    let is_told = |state: TaskState| {
        events.iter().any(|it| it.kind == "task" && it.what == state.to_string())
    };
    if let Some(started) = task.started_at().filter(|_| !is_told(TaskState::Running)) {
        steps.push((started, "running".into(), String::new()));
    }
    for event in events.iter().rev() {
        let detail = match &*event.kind {
            "task" => event.message.split_once(": ").map_or("", |it| it.1),
            _ => &event.message,
        };
        steps.push((Time::from_micros(event.time_unix_micros), spaced(&event.what), detail.into()));
    }
    if !matches!(status.state, TaskState::Staging | TaskState::Running) && !is_told(status.state) {
        steps.push((status.time, status.state.to_string(), status.message.clone()));
    }
    html! {
        ol.timeline {
            @for (time, what, detail) in steps {
                li {
                    (clock(time, now))
                    div { b { (what) } " " bdi.quiet { (detail) } }
                    span.quiet { (ago(time, now)) }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_line_keeps_its_words_apart_and_is_bounded() {
        let line =
            |argv: &[&str]| command_line(&argv.iter().map(|it| it.to_string()).collect::<Vec<_>>());
        assert_eq!(line(&["sh", "-c", "echo it's", ""]), r"sh -c 'echo it'\''s' ''");
        assert_eq!(line(&[&"é".repeat(2 * COMMAND)]).chars().count(), COMMAND + 1);
    }
}
