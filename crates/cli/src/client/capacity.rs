//! `allot capacity`: how many more tasks of one shape fit, and what stops the next.

use allot_json::Room;
use allot_model::RoleName;
use allot_model::display::counted;
use allot_sdk::Operator;

use super::explain::cause_facts;
use super::output::{self, Format};
use crate::options::ResourceOptions;

const EXAMPLES: &str = "\
Examples:
  allot capacity --cpus 1 --mem 2GiB
  allot capacity --cpus 8 --mem 64GiB --gpus 1 --role ml
  allot capacity --cpus 1 --mem 2GiB --json | jq .tasks";

/// Show how many more tasks of one size would fit, and why no more would
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
pub struct Args {
    #[command(flatten)]
    shape: ResourceOptions,
    /// Apply this role's limit, guarantee and reservations
    #[arg(long)]
    role: Option<RoleName>,
    #[command(flatten)]
    format: Format,
}

fn lines(room: &Room) -> Vec<String> {
    let role = room.role.as_ref().map(|role| format!(", in role {role}")).unwrap_or_default();
    let tasks = counted(room.tasks, "more task");
    let shape = room.shape.brief();
    let mut lines = vec![format!("Room for {tasks} of {shape}{role}.")];
    if room.blocked {
        lines.push("Waiting will not help; something has to change.".into());
    }
    if room.tasks_without_overhead > room.tasks {
        let more = room.tasks_without_overhead;
        lines.push(format!("With no executor overhead for them, {more} would fit."));
    }
    if !room.causes.is_empty() {
        lines.extend([String::new(), "What stops the next:".into()]);
    }
    let facts = room.causes.iter().flat_map(cause_facts);
    lines.extend(facts.map(|(label, fact)| format!("  {label:12} {fact}")));
    lines
}

pub async fn show(operator: &Operator, args: Args) -> anyhow::Result<()> {
    let shape = args.shape.resources()?;
    let found = operator.count_room(shape.clone(), args.role.as_ref()).await?;
    let room = Room::new(shape, args.role.as_ref(), found);
    if args.format.json {
        return output::json(&room);
    }
    output::escaped_lines(lines(&room))
}
