//! `allot capacity`: how many more tasks of one shape fit, and what stops the next.

use allot_model::{ResourceName, Resources, RoleName};
use allot_sdk::Operator;
use serde::Serialize;

use super::amounts::Amounts;
use super::explain::{Cause, counted};
use super::output::{self, Format};
use crate::failure::escaped;

const EXAMPLES: &str = "\
Examples:
  allot capacity --cpus 1 --mem 2GiB
  allot capacity --cpus 8 --mem 64GiB --gpus 1 --role ml
  allot capacity --cpus 1 --mem 2GiB --json | jq .tasks";

/// Say how many more tasks of one size would fit, and what stops the next
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
pub struct Args {
    /// Cores for each task
    #[arg(long, value_name = "N", default_value = "1", allow_hyphen_values = true)]
    #[arg(value_parser = |text: &str| ResourceName::Cpus.parse_amount(text))]
    cpus: u64,
    /// Memory for each task; a bare number is MiB
    #[arg(long, value_name = "SIZE", default_value = "512MiB", allow_hyphen_values = true)]
    #[arg(value_parser = |text: &str| ResourceName::Mem.parse_amount(text))]
    mem: u64,
    /// Sandbox space for each task
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    #[arg(value_parser = |text: &str| ResourceName::Disk.parse_amount(text))]
    disk: Option<u64>,
    /// GPUs for each task
    #[arg(long, value_name = "N")]
    #[arg(value_parser = |text: &str| ResourceName::gpus().parse_amount(text))]
    gpus: Option<u64>,
    /// How many ports each task gets
    #[arg(long, value_name = "N")]
    #[arg(value_parser = |text: &str| ResourceName::Ports.parse_amount(text))]
    ports: Option<u64>,
    /// Count with this role's limit, guarantee and reservations
    #[arg(long)]
    role: Option<RoleName>,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Room {
    shape: Amounts,
    role: Option<String>,
    tasks: u64,
    tasks_without_overhead: u64,
    causes: Vec<Cause>,
}

impl Room {
    fn lines(&self) -> Vec<String> {
        let role = self.role.as_ref().map(|role| format!(", in role {role}")).unwrap_or_default();
        let (tasks, shape) = (counted(self.tasks, "more task"), self.shape.brief());
        let mut lines = vec![format!("Room for {tasks} of {shape}{role}.")];
        if self.tasks_without_overhead > self.tasks {
            let more = self.tasks_without_overhead;
            lines.push(format!("With no executor overhead for them, {more} would fit."));
        }
        if !self.causes.is_empty() {
            lines.extend([String::new(), "What stops the next:".into()]);
        }
        let facts = self.causes.iter().flat_map(Cause::facts);
        lines.extend(facts.map(|(label, fact)| format!("  {label:12} {fact}")));
        lines
    }
}

pub async fn show(operator: &Operator, args: Args) -> anyhow::Result<()> {
    let shape = Resources::default()
        .with_amount(&ResourceName::Cpus, args.cpus)
        .with_amount(&ResourceName::Mem, args.mem)
        .with_amount(&ResourceName::Disk, args.disk.unwrap_or(0))
        .with_amount(&ResourceName::gpus(), args.gpus.unwrap_or(0))
        .with_amount(&ResourceName::Ports, args.ports.unwrap_or(0));
    let found = operator.count_room(shape.clone(), args.role.as_ref()).await?;
    let room = Room {
        shape: Some(shape.into()).into(),
        role: args.role.map(|role| role.to_string()),
        tasks: found.tasks,
        tasks_without_overhead: found.tasks_without_overhead,
        causes: found.causes.into_iter().map(Into::into).collect(),
    };
    if args.format.json {
        return output::json(&room);
    }
    output::line(room.lines().iter().map(|line| escaped(line)).collect::<Vec<_>>().join("\n"))
}
