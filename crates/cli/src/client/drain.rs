//! Describes an agent's maintenance, and follows the progress of a drain.

mod remaining;

use std::time::Duration;

use allot_json::Maintenance;
use allot_model::display::{brief, counted};
use allot_sdk::{Operator, api};
use anyhow::bail;
use tokio::time::{Instant, timeout_at};

use super::output;
use crate::failure::escaped;

/// How often to say what a drain is waiting for. Each time needs a listing of all live tasks.
const LISTING_INTERVAL: Duration = Duration::from_secs(5);

/// A sentence about the maintenance, with its window and reason. It is not escaped.
pub fn describe(maintenance: &Maintenance, hostname: &str) -> String {
    let deadline = match maintenance.deadline {
        Some(deadline) => format!("the deadline {}", deadline.to_the_second()),
        None => "no deadline".into(),
    };
    let what = match (maintenance.state, maintenance.start) {
        ("drain_planned", Some(start)) => {
            format!("to be drained from {}, with {deadline}", start.to_the_second())
        }
        ("draining", _) => format!("draining, with {deadline}"),
        (state, _) => state.into(),
    };
    let reason = maintenance.reason.as_ref().map(|it| format!(": {it}")).unwrap_or_default();
    format!("{hostname} is {what}{reason}")
}

fn among<'a>(
    agents: impl Iterator<Item = &'a api::AgentView>,
    ids: &[String],
) -> impl Iterator<Item = (&'a api::AgentInfo, &'a api::AgentView)> {
    let agents = agents.filter_map(|view| Some((view.info.as_ref()?, view)));
    agents.filter(|(info, _)| ids.contains(&info.id))
}

/// Prints the drain windows in force. They differ from the request if an earlier drain is sooner.
pub async fn show(operator: &Operator, ids: &[String]) -> anyhow::Result<()> {
    for (info, view) in among(operator.agents().await?.iter(), ids) {
        if let Some(maintenance) = Maintenance::of(view) {
            output::line(escaped(&describe(&maintenance, info.hostname.as_str())))?;
        }
    }
    output::escaped_lines(remaining::describe_volumes(operator, ids).await?)?;
    Ok(())
}

/// Waits until the agents have no tasks. Prints the count whenever it changes, and whose they are.
pub async fn wait(operator: &Operator, ids: &[String]) -> anyhow::Result<()> {
    let mut watch = operator.watch_agents();
    let mut shown = None;
    let mut shown_remaining = Vec::new();
    let mut next_listing = Instant::now();
    watch.next().await?;
    loop {
        let mut found = 0;
        let mut tasks = 0;
        let mut busy = 0;
        let mut away = 0;
        let mut deadlines = Vec::new();
        for (info, view) in among(watch.agents(), ids) {
            let Some(drain) = Maintenance::of(view).filter(|it| it.start.is_some()) else {
                bail!("another command has called off the drain of {}", info.hostname);
            };
            found += 1;
            if view.live_tasks != 0 {
                tasks += view.live_tasks;
                busy += 1;
                away += u64::from(view.state() != api::AgentState::Connected);
                deadlines.push(drain.deadline);
            }
        }
        if tasks == 0 {
            let lost = counted(ids.len() as u64 - found, "agent");
            anyhow::ensure!(
                found == ids.len() as u64,
                "the drain ended with {lost} lost or gone, where tasks may still run; see `allot \
                 events --kind agent`"
            );
            return output::line(format_args!("drained {}", counted(found, "agent")));
        }
        let deadline = deadlines.iter().flatten().max().filter(|_| !deadlines.contains(&None));
        let progress = (tasks, away, deadline.copied());
        if shown.replace(progress) != Some(progress) {
            let when = match deadline.map(|it| it.ahead()) {
                None => "there is no deadline, and --deadline sets one".into(),
                Some(Some(left)) => format!("the deadline is in {}", brief(left)),
                Some(None) => "the deadline has passed".into(),
            };
            let away = if away == 0 { String::new() } else { format!(" ({away} not connected)") };
            let tasks = counted(tasks, "task");
            let busy = counted(busy, "agent");
            output::line(format_args!("draining: {tasks} left on {busy}{away}; {when}"))?;
        }
        if Instant::now() >= next_listing {
            // Ignore a failure here: the watch below decides when to give up on the master.
            if let Ok(lines) = remaining::describe(operator, ids).await {
                for line in lines.iter().filter(|line| !shown_remaining.contains(*line)) {
                    output::line(format_args!("  {}", escaped(line)))?;
                }
                shown_remaining = lines;
            }
            next_listing = Instant::now() + LISTING_INTERVAL;
        }
        if let Ok(changes) = timeout_at(next_listing, watch.next()).await {
            changes?;
        }
    }
}
