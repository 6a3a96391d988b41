//! An agent's maintenance as the commands show it, and the progress of a drain.

use allot_sdk::api::maintenance::Kind;
use allot_sdk::{Operator, api};
use anyhow::bail;
use serde::Serialize;

use super::output;
use super::words::{Moment, brief, counted, filled};
use crate::failure::escaped;

#[derive(Serialize)]
pub struct Maintenance {
    pub state: &'static str,
    reason: Option<String>,
    start: Option<Moment>,
    deadline: Option<Moment>,
}

impl Maintenance {
    pub fn of(agent: &api::AgentView) -> Option<Self> {
        let api::Maintenance { kind, reason } = agent.maintenance.clone()?;
        let (mut start, mut deadline) = (None, None);
        let state = match kind {
            Some(Kind::Cordon(_)) => "cordoned",
            Some(Kind::Drain(window)) => {
                start = Some(Moment::from_micros(window.start_unix_micros));
                deadline = Some(Moment::from_micros(window.deadline_unix_micros));
                match (start.and_then(Moment::ahead), agent.live_tasks) {
                    (Some(_), _) => "drain_planned",
                    (None, 0) => "drained",
                    (None, _) => "draining",
                }
            }
            Some(Kind::Gone(_)) => "gone",
            None => "unknown",
        };
        Some(Self { state, reason: filled(reason), start, deadline })
    }

    /// A sentence, with the window and the reason. It is not escaped.
    pub fn describe(&self, hostname: &str) -> String {
        let what = match (self.state, self.start, self.deadline) {
            ("drain_planned", Some(start), Some(deadline)) => format!(
                "to be drained from {}, with the deadline {}",
                start.to_the_second(),
                deadline.to_the_second()
            ),
            ("draining", _, Some(deadline)) => {
                format!("draining, with the deadline {}", deadline.to_the_second())
            }
            (state, ..) => state.into(),
        };
        let reason = self.reason.as_ref().map(|it| format!(": {it}")).unwrap_or_default();
        format!("{hostname} is {what}{reason}")
    }
}

fn among<'a>(
    agents: impl Iterator<Item = &'a api::AgentView>,
    ids: &[String],
) -> impl Iterator<Item = (&'a api::AgentInfo, &'a api::AgentView)> {
    let agents = agents.filter_map(|view| Some((view.info.as_ref()?, view)));
    agents.filter(|(info, _)| ids.contains(&info.id))
}

/// Prints the windows that hold, which are not those asked for if an earlier drain is sooner.
pub async fn show(operator: &Operator, ids: &[String]) -> anyhow::Result<()> {
    for (info, view) in among(operator.agents().await?.iter(), ids) {
        if let Some(maintenance) = Maintenance::of(view) {
            output::line(escaped(&maintenance.describe(info.hostname.as_str())))?;
        }
    }
    Ok(())
}

/// Prints a line whenever the number of tasks changes, until there are none.
pub async fn wait(operator: &Operator, ids: &[String]) -> anyhow::Result<()> {
    let mut watch = operator.watch_agents();
    let mut shown = None;
    loop {
        watch.next().await?;
        let (mut found, mut tasks, mut busy, mut away, mut deadline) = (0, 0, 0, 0, None);
        for (info, view) in among(watch.agents(), ids) {
            let Some(due) = Maintenance::of(view).and_then(|it| it.deadline) else {
                bail!("another command has called off the drain of {}", info.hostname);
            };
            found += 1;
            if view.live_tasks != 0 {
                (tasks, busy) = (tasks + view.live_tasks, busy + 1);
                away += u64::from(view.state() != api::AgentState::Connected);
                deadline = deadline.max(Some(due));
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
        if shown.replace((tasks, away)) != Some((tasks, away)) {
            let when = match deadline.and_then(Moment::ahead) {
                Some(left) => format!("the deadline is in {}", brief(left)),
                None => "the deadline has passed".into(),
            };
            let away = if away == 0 { String::new() } else { format!(" ({away} not connected)") };
            let (tasks, busy) = (counted(tasks, "task"), counted(busy, "agent"));
            output::line(format_args!("draining: {tasks} left on {busy}{away}; {when}"))?;
        }
    }
}
