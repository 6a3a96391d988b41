//! `allot volume`.

use allot_json::Volume;
use allot_model::VolumeName;
use allot_model::units::{format_size_rounded, parse_size};
use allot_sdk::{Operator, api};

use super::output::{self, Format, Listing};
use super::table::Column;
use super::table::Keep::{Always, High, Low};

const CREATE_EXAMPLES: &str = "\
Examples:
  allot volume create cache --size 10GiB
  allot run --volume cache:cache -- sh -c 'date >>cache/log; cat cache/log'";

#[derive(clap::Subcommand)]
pub enum Operation {
    /// Create a volume; it is placed on the agent of its first task
    #[command(after_help = CREATE_EXAMPLES)]
    Create {
        /// A name that none of your volumes has
        name: VolumeName,
        /// How much it may hold, such as 10GiB; this is booked as disk
        #[arg(long, value_parser = parse_size)]
        size: u64,
        /// Let several tasks write it at once
        #[arg(long)]
        shared: bool,
        #[command(flatten)]
        format: Format,
    },
    /// List your volumes, or everybody's with an admin's token
    #[command(after_help = "Examples:\n  allot volume list\n  allot volume list --json")]
    List(Listing),
    /// Change a volume's size, even while it is in use
    #[command(after_help = "Examples:\n  allot volume resize cache --size 20GiB")]
    Resize {
        #[command(flatten)]
        target: Target,
        /// The new size
        #[arg(long, value_parser = parse_size)]
        size: u64,
    },
    /// Remove a volume, and delete its data
    #[command(after_help = "Examples:\n  allot volume remove cache")]
    Remove(Target),
}

#[derive(clap::Args)]
pub struct Target {
    /// The volume's exact name
    name: VolumeName,
    /// For an admin: whose volume it is; '' is for one from before the cluster had credentials
    #[arg(long, value_name = "PRINCIPAL")]
    owner: Option<String>,
    #[command(flatten)]
    format: Format,
}

const COLUMNS: [Column<Volume>; 8] = [
    ("NAME", Always, |it| it.name.clone()),
    ("OWNER", High, |it| it.owner.clone().unwrap_or_default()),
    ("STATE", Always, |it| it.state.clone()),
    ("SIZE", Always, |it| format_size_rounded(it.size)),
    ("USED", High, |it| it.used.map(format_size_rounded).unwrap_or_default()),
    ("SHARED", Low, |it| if it.shared { "yes" } else { "no" }.into()),
    ("AGENT", High, |it| it.hostname.clone().unwrap_or_default()),
    ("TASKS", Low, |it| it.tasks.join(",")),
];

pub async fn operate(operator: &Operator, operation: Operation) -> anyhow::Result<()> {
    match operation {
        Operation::Create { name, size, shared, format } => {
            let request = api::CreateVolumeRequest {
                name: name.to_string(),
                size_bytes: size,
                shared,
                group: String::new(),
            };
            show(operator.create_volume(request).await?.into(), format, describe)
        }
        Operation::List(listing) => {
            let volumes: Vec<_> = operator.volumes().await?.into_iter().map(Volume::from).collect();
            output::listing(listing, &volumes, &COLUMNS)
        }
        Operation::Resize { target: Target { name, owner, format }, size } => {
            let view = operator.resize_volume(name.as_str(), owner.as_deref(), size).await?;
            show(view.into(), format, describe)
        }
        Operation::Remove(Target { name, owner, format }) => {
            let view = operator.remove_volume(name.as_str(), owner.as_deref()).await?;
            show(view.into(), format, describe_removal)
        }
    }
}

fn show(volume: Volume, format: Format, describe: fn(&Volume) -> String) -> anyhow::Result<()> {
    if format.json { output::json(&volume) } else { output::escaped_lines([describe(&volume)]) }
}

fn describe(Volume { name, size, hostname, .. }: &Volume) -> String {
    let size = format_size_rounded(*size);
    match hostname {
        Some(hostname) => format!("volume {name} has {size} on {hostname}"),
        None => format!("volume {name} has {size}, and will be placed with its first task"),
    }
}

fn describe_removal(Volume { name, state, hostname, .. }: &Volume) -> String {
    let host = hostname.as_deref().unwrap_or_default();
    match state.as_str() {
        "agent_away" => format!("removed volume {name}; {host} deletes its data when it is back"),
        "agent_gone" => format!("removed volume {name}; {host} is gone, and still has its data"),
        _ => format!("removed volume {name}"),
    }
}
