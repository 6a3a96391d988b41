//! The list of tasks, live and ended, with its search and filters.

use std::cmp::Reverse;

use allot_core::Core;
use allot_core::views::TaskBrief;
use allot_model::{Outcome, Reason, ResourceName, RoleName, TaskState, Time};
use maud::{Markup, html};

use super::{PageResult, ROWS};
use crate::html::components::{Tone, cell, heading, table, task_badge};
use crate::html::format::{ago, amounts, count, dash, gpus_on_narrow, natural_key, spaced};
use crate::html::layout::Page;
use crate::html::links;
use crate::request::PageContext;
use crate::source::jobs::JobName;

const SHOW: [(&str, &str); 11] = [
    ("all", "all"),
    ("live", "live"),
    ("running", "running"),
    ("unhealthy", "unhealthy"),
    ("unreachable", "unreachable"),
    ("ended", "ended"),
    ("finished", "finished"),
    ("failed", "failed"),
    ("killed", "killed"),
    ("revoked", "revoked"),
    ("lost", "lost"),
];
const PINNED: [&str; 4] = ["framework", "role", "agent", "job"];
const ORDERS: [(&str, &str); 7] = [
    ("latest", "latest"),
    ("oldest", "oldest"),
    ("name", "name"),
    ("agent", "agent"),
    ("cpus", "most cpus"),
    ("mem", "most memory"),
    ("gpus", "most GPUs"),
];

fn test_of(state: &str) -> fn(&TaskBrief) -> bool {
    match state {
        "live" => |it| !it.state.is_ended(),
        "running" => |it| it.state == TaskState::Running,
        "unhealthy" => |it| it.state == TaskState::Running && it.healthy == Some(false),
        "unreachable" => |it| it.state == TaskState::Unreachable,
        "ended" => |it| it.state.is_ended(),
        "finished" => |it| it.state.outcome() == Some(Outcome::Finished),
        "failed" => |it| it.state.outcome() == Some(Outcome::Failed),
        "killed" => |it| it.state.outcome() == Some(Outcome::Killed),
        "revoked" => |it| it.state.outcome() == Some(Outcome::Revoked),
        "lost" => |it| it.state.outcome() == Some(Outcome::Lost),
        _ => |_| true,
    }
}

/// Tasks that are equal in the chosen order have the latest first.
fn sort(tasks: &mut [&TaskBrief], order: &str) {
    tasks.sort_by_key(|it| Reverse(it.launched_at));
    let most = |name| move |it: &&TaskBrief| Reverse(it.record.resources.amounts().get(&name));
    match order {
        "oldest" => tasks.reverse(),
        "name" => tasks.sort_by_cached_key(|it| natural_key(title(it))),
        "agent" => tasks.sort_by_cached_key(|it| natural_key(it.record.hostname.as_str())),
        "cpus" => tasks.sort_by_cached_key(most(ResourceName::Cpus)),
        "mem" => tasks.sort_by_cached_key(most(ResourceName::Mem)),
        "gpus" => tasks.sort_by_cached_key(most(ResourceName::gpus())),
        _ => {}
    }
}

fn title(task: &TaskBrief) -> &str {
    let spec = &task.record.spec;
    if spec.name.is_empty() { spec.id.as_str() } else { &spec.name }
}

pub async fn list(PageContext { source, params, grant, .. }: PageContext) -> PageResult {
    let search = params.search()?;
    let show = params.choice("state", "Show", &SHOW)?;
    let order = params.choice("sort", "Sort by", &ORDERS)?;
    let (owner, principal) = params.owner(grant.as_deref())?;
    let [framework, role, agent, job] = PINNED.map(|it| params.get(it));
    let role = role.map(str::parse::<RoleName>).transpose()?;
    let is_shown = test_of(show.value);
    let look = |core: &Core, now| Ok((core.status().waiting_tasks, now));
    let all = source.tasks().await?;
    let (waiting, now) = source.leader.read(look).await?;
    let keep = |task: &TaskBrief| {
        let it = &task.record;
        let spec = &task.record.spec;
        let texts = || {
            [
                spec.id.as_str(),
                &spec.name,
                it.framework_name.as_str(),
                it.role.as_str(),
                it.hostname.as_str(),
            ]
            .into_iter()
        };
        is_shown(task)
            && principal.is_none_or(|own| it.principal.as_ref() == Some(own))
            && framework.is_none_or(|name| {
                name == it.framework_name.as_str() || name == it.framework.as_str()
            })
            && role.as_ref().is_none_or(|role| it.role.is_within(role))
            && agent.is_none_or(|name| name == it.hostname.as_str() || name == it.agent.as_str())
            && job.is_none_or(|name| JobName::of_task(it).is_some_and(|it| it.is_selected_by(name)))
            && search
                .finds_with(texts, || spec.labels.iter().map(|it| (it.0.as_str(), it.1.as_str())))
    };
    let mut found: Vec<_> = all.iter().filter(|it| keep(it)).collect();
    sort(&mut found, order.value);
    let window = params.window(found.len(), ROWS)?;
    let shown = found[window.rows.clone()].iter().copied();
    let none = if all.is_empty() { "No task has been launched." } else { "No task matches." };
    let pinned = [("job", job.or(framework)), ("role", params.get("role")), ("agent", agent)];
    let pinned: Vec<_> = pinned.into_iter().filter_map(|it| Some((it.0, it.1?))).collect();
    let history = links::filtered("history", &pinned);
    let body = html! {
        (heading("Tasks", html! {
            (count(found.len(), "task"))
            @if source.has_archive() {
                ". Older ones are in " a href=(history) { "the archive" } "."
            }
        }))
        (params.form("Search ids, names, hosts and labels", &[&show, &owner, &order], &PINNED))
        #notices {
            @if waiting > 0 {
                (Tone::Busy.notice(html! {
                    "Not listed until launched: " a href="/ui/waiting" {
                        (count(waiting, "waiting task"))
                    } " in the cluster."
                }))
            }
        }
        section.card #table { (rows(shown, now, none)) }
        (params.pager(&window))
    };
    Ok(Page::new("Tasks", body))
}

/// Why the task ended, in a word or two, if the state does not say.
fn ending(state: TaskState, reason: Option<Reason>, exit_code: Option<i32>) -> Option<String> {
    match (reason, exit_code) {
        _ if state.outcome().is_none_or(|it| it == Outcome::Finished) => None,
        (Some(Reason::Exited), Some(code)) => Some(format!("exit code {code}")),
        (reason, _) => reason.map(spaced),
    }
}

/// The cells for a task's state and for why it ended. A narrow screen has both in the first.
pub fn state_cells(
    state: TaskState,
    healthy: Option<bool>,
    reason: Option<Reason>,
    exit_code: Option<i32>,
) -> [Markup; 2] {
    let ending = ending(state, reason, exit_code);
    let state = html! {
        (task_badge(state, healthy))
        @if let Some(ending) = &ending { div.narrow.quiet { (ending) } }
    };
    [state, ending.map_or_else(dash, cell)]
}

pub fn rows<'a>(tasks: impl Iterator<Item = &'a TaskBrief>, now: Time, none: &str) -> Markup {
    let rows = tasks.map(|task| {
        let it = &task.record;
        let spec = &task.record.spec;
        let name = html! {
            a href={ "/ui/tasks/" (spec.id) } title=(spec.id) { bdi { (title(task)) } }
            (gpus_on_narrow(it.resources.amounts()))
        };
        let owner = match JobName::of_task(it) {
            Some(job) => html! { span.quiet { "job " } (links::job(job)) },
            None => links::framework(&it.framework_name),
        };
        let [state, ending] = state_cells(task.state, task.healthy, task.reason, task.exit_code);
        let cells = [
            name,
            state,
            ago(task.since, now),
            ending,
            owner,
            links::agent(&it.agent, &it.hostname),
            amounts(it.resources.amounts()),
        ];
        (&spec.id, cells)
    });
    table(
        [
            "Task|name",
            "State",
            "Since|n",
            "Reason|wide",
            "Run by|name wide",
            "Agent|name wide",
            "Resources|wide",
        ],
        rows,
        none,
    )
}
