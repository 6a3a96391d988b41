//! `allot capacity`: how many more tasks of one shape fit, and what stops the next.

use allot_model::RoleName;
use allot_sdk::Operator;
use serde::Serialize;

use super::amounts::Amounts;
use super::explain::Cause;
use super::format::counted;
use super::output::{self, Format};
use crate::failure::escaped;
use crate::shape::ShapeArgs;

const EXAMPLES: &str = "\
Examples:
  allot capacity --cpus 1 --mem 2GiB
  allot capacity --cpus 8 --mem 64GiB --gpus 1 --role ml
  allot capacity --cpus 1 --mem 2GiB --json | jq .tasks";

/// Say how many more tasks of one size would fit, and what stops the next
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
pub struct Args {
    #[command(flatten)]
    shape: ShapeArgs,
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
    let shape = args.shape.resources(0);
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
