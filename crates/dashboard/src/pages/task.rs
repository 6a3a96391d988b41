//! One task: its history, its end, its usage against its limits, and its output.
//!
//! Its environment and its files are never shown.

use std::time::Duration;

use allot_core::Core;
use allot_core::views::{ClusterEvent, TaskView};
use allot_model::{Outcome, Reason, ResourceName, TaskKind, TaskState, Time};
use axum::http::StatusCode;
use maud::{Markup, html};

use super::PageResult;
use crate::html::components::{Tone, card, cell, empty, fact, pairs, subject, table, task_badge};
use crate::html::format::{
    ago, amount, amounts, clock, dash, fraction, number, sentence, size, spaced, span,
};
use crate::html::layout::Page;
use crate::html::{charts, links};
use crate::request::{PageContext, PageError};
use crate::source::sandbox::{Reading, Tail};

const EVENTS: usize = 50;
/// The most characters of a command line that are shown.
const COMMAND: usize = 4000;

pub async fn show(PageContext { source, name, grant, .. }: PageContext) -> PageResult {
    let text = name.clone();
    let (task, now) =
        source.leader.read(move |core: &Core, now| Ok((core.find_task(&text)?, now))).await?;
    let spec = &task.record.spec;
    let status = &task.status;
    // Refuse a match by prefix: once `web.1` is forgotten, its URL must not show `web.10`.
    if spec.id.as_str() != name && spec.name != name {
        return Err(PageError::new(
            StatusCode::NOT_FOUND,
            format!("no task has the id or name {name:?}"),
        ));
    }
    let agent = task.record.agent.clone();
    let agent = source.leader.read(move |core, now| Ok(core.agent_with_id(now, &agent))).await?;
    let is_unenforced = agent.is_some_and(|it| !it.info.enforces.mem);
    let own = Some(spec.id.clone());
    let events = source.events(EVENTS, move |_, it| it.task == own).await?;
    let is_measured = matches!(status.state, TaskState::Running | TaskState::Killing);
    let host = match &spec.kind {
        TaskKind::InExecutor { executor, .. } => Some(executor),
        _ => None,
    };
    let (readings, output) = tokio::join!(
        async {
            if is_measured && host.is_none() {
                Some(source.usage(&task.record.agent).await)
            } else {
                None
            }
        },
        async {
            if status.state == TaskState::Staging {
                None
            } else {
                Some(source.output(grant, &spec.id).await)
            }
        },
    );
    let usage = match (&readings, host) {
        (_, Some(host)) => {
            empty(html! { "It is counted in its executor, " (links::task(host, host)) "." })
        }
        (Some(Err(problem)), _) => empty(sentence(&problem.message)),
        (readings, _) => {
            usage(&task, readings.iter().flatten().find_map(|it| it.of(&spec.id)), now)
        }
    };
    let usage = html! {
        (usage)
        @if is_unenforced {
            p.footnote { "Its agent enforces no limit on memory. The figure is what it asked for." }
        }
    };
    let title = if spec.name.is_empty() { spec.id.as_str() } else { &spec.name };
    let body = html! {
        (subject("Tasks", title, task_badge(status.state, status.healthy)))
        #notices { (status_notice(&task)) }
        section.card #facts { (facts(&task)) }
        .columns #glance {
            (card("usage", "Usage against its limits", "", usage))
            (card("history", "History", "UTC", history(&task, &events, now)))
        }
        (card(
            "output",
            "Output",
            html! { "all of it: " code { "allot logs " (spec.id) } },
            streams(output, status.state),
        ))
    };
    Ok(Page::new(title, body))
}

/// A notice that says why the task is in its state, unless it is running normally.
fn status_notice(TaskView { status, .. }: &TaskView) -> Markup {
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

fn facts(TaskView { record, .. }: &TaskView) -> Markup {
    let spec = &record.spec;
    let mut options = spec.options();
    let user = options.remove("user");
    html! {
        dl.facts {
            @if let Some(job) = links::job_of_task(record) { (fact("Job", links::job(job))) }
            (fact("Framework", links::framework(&record.framework, &record.framework_name)))
            (fact("Role", links::role(&record.role)))
            (fact("Agent", links::agent(&record.agent, &record.hostname)))
            (fact("Resources", amounts(record.resources.amounts())))
            @if !record.resources.named().is_empty() {
                (fact("Ports and devices", html! { code { (record.resources.named()) } }))
            }
            @if !record.overhead.is_empty() { (fact("Overhead", amounts(&record.overhead))) }
            @if record.priority != 0 { (fact("Priority", record.priority)) }
            @if let Some(user) = user { (fact("User", user)) }
            @if !options.is_empty() {
                (fact("Options", pairs(options.iter().map(|it| (it.0.as_str(), it.1.as_str())))))
            }
            @if !spec.labels.is_empty() {
                (fact("Labels", pairs(spec.labels.iter().map(|it| (it.0.as_str(), it.1.as_str())))))
            }
            (fact("Id", html! { code { (spec.id) } }))
        }
        @if !spec.command.argv.is_empty() {
            pre.command aria-label="Command" { (command_line(&spec.command.argv)) }
        }
    }
}

fn usage(task: &TaskView, reading: Option<&Reading>, now: Time) -> Markup {
    let status = &task.status;
    let record = &task.record;
    let Some(started) = task.started_at else { return empty("It has not run.") };
    let ran = if status.state.is_ended() { status.time } else { now }.since(started);
    let measured = reading.map(|it| &it.usage);
    let micros = |it: Option<u64>| it.map(Duration::from_micros);
    let cpu_time = measured.and_then(|it| micros(it.cpu_micros)).or(status.cpu_time);
    let throttled = measured.and_then(|it| micros(it.throttled_micros)).or(status.throttled_time);
    let mean = cpu_time.map(|it| (it.as_micros() * 1000 / ran.as_micros().max(1000)) as u64);
    let peak = measured.and_then(|it| it.mem_peak_bytes).or(status.mem_peak);
    let mut limits = record.resources.amounts().clone();
    limits += &record.overhead_policy.added(&record.overhead);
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
    let time_limit = record
        .spec
        .time_limit
        .map(|it| (span(it), ran.as_secs_f64() / it.as_secs_f64().max(0.001)));
    let rows = rows.chain([against("time", span(ran), time_limit)]);
    html! {
        (table(["What", "Used|n", "Limit|n", "Of the limit"], rows, ""))
        p.footnote {
            @if cpu_time.is_none() && peak.is_none() { "Its agent has not measured its usage. " }
            @else if !record.spec.cpu_cap {
                "Its cpus are a weight and not a cap, so it may use more. "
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
fn history(task: &TaskView, events: &[(u64, ClusterEvent)], now: Time) -> Markup {
    let record = &task.record;
    let status = &task.status;
    let mut steps = Vec::new();
    if let Some(waited) = record.waited {
        let declared = record.launched_at.as_micros().saturating_sub(waited.as_micros() as u64);
        steps.push((
            Time::from_micros(declared),
            "declared".to_string(),
            format!("it waited for {}", span(waited)),
        ));
    }
    steps.push((record.launched_at, "launched".into(), format!("on {}", record.hostname)));
    let is_told = |state: TaskState| {
        events.iter().any(|(_, it)| it.subject == "task" && it.what == state.to_string())
    };
    if let Some(started) = task.started_at.filter(|_| !is_told(TaskState::Running)) {
        steps.push((started, "running".into(), String::new()));
    }
    for (_, event) in events.iter().rev() {
        let detail = match event.subject {
            "task" => event.message.split_once(": ").map_or("", |it| it.1),
            _ => &event.message,
        };
        steps.push((event.time, spaced(&event.what), detail.into()));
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

fn streams(output: Option<Result<[Tail; 2], PageError>>, state: TaskState) -> Markup {
    let tails = match output {
        None => return empty("It has not started yet."),
        Some(Err(problem)) => return empty(sentence(&problem.message)),
        Some(Ok(tails)) => tails,
    };
    html! {
        @for (name, tail) in ["stdout", "stderr"].into_iter().zip(&tails) {
            @let text = tail.text();
            .stream data-key=(name) {
                h3 {
                    (name) " "
                    span.quiet {
                        @if tail.skipped > 0 { "after the first " (size(tail.skipped)) }
                        @else if text.is_empty() && state.is_ended() { "is empty" }
                        @else if text.is_empty() { "is empty so far" }
                    }
                }
                @if !text.is_empty() {
                    pre.log id=(name) tabindex="0" role="region" aria-label=(name) {
                        code { (text) }
                    }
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
