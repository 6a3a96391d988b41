//! `allot events`: what has happened in the cluster, once or as it happens.

use allot_json::{Event, Timestamp};
use allot_sdk::{Operator, api};

use super::output::{self, Format, JsonArray};
use crate::failure::escaped;

const EXAMPLES: &str = "\
Examples:
  allot events --kind revocation
  allot events -f --agent n1
  allot events -f --json --after e3-1200 | jq -r .message

Without --since or --after, this starts with the latest 10,000 events that match. An entry of the
kind `missed` marks where some may have been lost, and is shown whatever the filters.";
const KINDS: [&str; 8] =
    ["task", "agent", "framework", "rescind", "revocation", "job", "master", "admin"];
const LATEST: u32 = 10_000;

/// Show the event log: changes to tasks, jobs, agents and frameworks, rescinds and revocations
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Keep printing events as they happen; with --json, one object per line
    #[arg(short, long)]
    follow: bool,
    /// Start after the event with this id
    #[arg(long, value_name = "CURSOR")]
    after: Option<String>,
    /// Start at this time: 7d, 36h, yesterday, 2026-03-01 or 2026-03-01T14:30, in local time
    #[arg(long, value_name = "TIME", value_parser = super::period::time, conflicts_with = "after")]
    since: Option<u64>,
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
    /// Only the runs and updates of the job with this exact name
    #[arg(long, value_name = "NAME")]
    job: Option<String>,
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
    fn request(&self) -> api::WatchEventsRequest {
        let filter = api::EventFilter {
            kinds: self.kind.clone(),
            framework_name: self.framework.clone().unwrap_or_default(),
            hostname: self.agent.clone().unwrap_or_default(),
            task_id: self.task.clone().unwrap_or_default(),
            job: self.job.clone().unwrap_or_default(),
        };
        api::WatchEventsRequest {
            after: self.after.clone().unwrap_or_default(),
            since_unix_micros: self.since,
            latest: self.since.is_none().then_some(LATEST),
            filter: Some(filter),
            follow: self.follow,
        }
    }

    /// A master that has no archive does not filter.
    fn wants(&self, event: &api::ClusterEvent) -> bool {
        let is = |wanted: &Option<String>, found| wanted.as_ref().is_none_or(|it| it == found);
        (self.kind.is_empty() || self.kind.contains(&event.kind))
            && (is(&self.framework, &event.framework_name) || is(&self.framework, &event.claimant))
            && is(&self.agent, &event.hostname)
            && is(&self.task, &event.task_id)
            && is(&self.job, &event.job)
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
    let mut array = JsonArray::default();
    let mut request = args.request();
    loop {
        let page = operator.events_for(&request).await?;
        let caught_up = page.caught_up;
        request.after.clone_from(&page.cursor);
        let events = Vec::from_iter(args.select(page));
        if args.format.json {
            array.print(&events)?;
        } else {
            events.iter().try_for_each(|event| output::line(line(event)))?;
        }
        if caught_up {
            return if args.format.json { array.end() } else { Ok(()) };
        }
    }
}

async fn follow(operator: &Operator, args: &Args) -> anyhow::Result<()> {
    let mut watch = operator.watch_events_for(args.request());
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
