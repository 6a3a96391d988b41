//! `allot events`: what has happened in the cluster, once or as it happens.

use allot_json::{Event, Timestamp};
use allot_sdk::{Operator, api};

use super::output::{self, Format};
use crate::failure::escaped;

const EXAMPLES: &str = "\
Examples:
  allot events --kind revocation
  allot events -f --agent n1
  allot events -f --json --after e3-1200 | jq -r .message

The master keeps the last 10,000 events since its start. An entry of the kind `missed` marks
where some may have been lost, and is shown whatever the filters.";

const KINDS: [&str; 7] = ["task", "agent", "framework", "rescind", "revocation", "master", "admin"];

/// Show the event log: changes to tasks, agents and frameworks, rescinds and revocations
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Keep printing events as they happen; with --json, one object per line
    #[arg(short, long)]
    follow: bool,
    /// Start after the event with this id
    #[arg(long, value_name = "CURSOR")]
    after: Option<String>,
    /// Only these kinds
    #[arg(long, value_name = "KIND,...", value_delimiter = ',', value_parser = KINDS)]
    kind: Vec<String>,
    /// Only events of the framework with this exact name, including revocations made for it
    #[arg(long, value_name = "NAME")]
    framework: Option<String>,
    /// Only events on the agent with this exact hostname
    #[arg(long, value_name = "HOSTNAME")]
    agent: Option<String>,
    /// Only events of the task with this exact id
    #[arg(long, value_name = "TASK")]
    task: Option<String>,
    #[command(flatten)]
    format: Format,
}

/// The columns have fixed widths, because --follow cannot know the later rows.
fn line(event: &Event) -> String {
    let time = event.time.map_or("-".into(), Timestamp::to_the_second);
    let id = event.id.as_deref().unwrap_or("-");
    escaped(&format!("{time:20}  {id:9}  {:10}  {}", event.kind, event.message))
}

impl Args {
    fn wants(&self, event: &api::ClusterEvent) -> bool {
        let is = |wanted: &Option<String>, found| wanted.as_ref().is_none_or(|it| it == found);
        (self.kind.is_empty() || self.kind.contains(&event.kind))
            && (is(&self.framework, &event.framework_name) || is(&self.framework, &event.claimant))
            && is(&self.agent, &event.hostname)
            && is(&self.task, &event.task_id)
    }

    fn select(&self, batch: api::EventBatch) -> impl Iterator<Item = Event> {
        let events = batch.events.into_iter().filter(|event| self.wants(event));
        batch.missed.then(Event::missed).into_iter().chain(events.map(Into::into))
    }
}

pub async fn show(operator: &Operator, args: Args) -> anyhow::Result<()> {
    if args.follow {
        return follow(operator, &args).await;
    }
    let mut events = Vec::new();
    let mut after = args.after.clone();
    loop {
        let page = operator.events(after.as_deref()).await?;
        let caught_up = page.caught_up;
        after = Some(page.cursor.clone());
        events.extend(args.select(page));
        if caught_up {
            break;
        }
    }
    if args.format.json {
        output::json(&events)
    } else {
        events.iter().try_for_each(|event| output::line(line(event)))
    }
}

async fn follow(operator: &Operator, args: &Args) -> anyhow::Result<()> {
    let mut watch = operator.watch_events(args.after.as_deref());
    loop {
        for event in args.select(watch.next().await?) {
            if args.format.json {
                output::line(serde_json::to_string(&event)?)?
            } else {
                output::line(line(&event))?
            }
        }
    }
}
