//! `allot masters`: the members of the group, and adding and removing them.

use allot_json::Master;
use allot_model::Invalid;
use allot_proto::Masters;
use allot_sdk::Operator;

use super::format::or_blank;
use super::output::{self, Listing};
use super::table::Column;
use super::table::Keep::{Always, High};
use crate::failure::escaped;

const EXAMPLES: &str = "\
Examples:
  allot masters
  allot masters --json | jq '.[] | select(.state == \"leader\")'
  allot masters add 10.0.0.4:5050";

/// List the masters, with the leader and each one's lag; or add or remove one
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    listing: Listing,
    #[command(subcommand)]
    change: Option<Change>,
}

#[derive(clap::Subcommand)]
enum Change {
    /// Add a master that runs with --peers on an empty data directory, and wait until it can vote
    #[command(after_help = "Examples:\n  allot masters add 10.0.0.4:5050")]
    Add(Member),
    /// Remove a master from the group, provided that a majority of the rest is working
    #[command(after_help = "Examples:\n  allot masters remove 10.0.0.1:5050")]
    Remove(Member),
}

#[derive(clap::Args)]
struct Member {
    /// Its HOST[:PORT], as the other masters, agents and clients reach it
    #[arg(value_name = "ADDR", value_parser = one_address)]
    address: String,
}

fn one_address(text: &str) -> Result<String, Invalid> {
    let masters: Masters = text.parse()?;
    if masters.addresses().len() != 1 {
        return Err(Invalid::new("name one master at a time"));
    }
    Ok(masters.to_string())
}

pub async fn operate(operator: &Operator, Args { listing, change }: Args) -> anyhow::Result<()> {
    let done = match change {
        None => return list(operator, listing).await,
        Some(Change::Add(Member { address })) => {
            let _ = output::note(format_args!("adding {address}; catching up may take minutes"));
            operator.add_master(&address).await?;
            format!("added {address}; it has caught up, and votes")
        }
        Some(Change::Remove(Member { address })) => {
            operator.remove_master(&address).await?;
            format!("removed {address}; it can be added again only on an empty data directory")
        }
    };
    if listing.json { list(operator, listing).await } else { output::line(done) }
}

async fn list(operator: &Operator, listing: Listing) -> anyhow::Result<()> {
    let masters: Vec<Master> = operator.masters().await?.into_iter().map(Into::into).collect();
    let columns: &[Column<Master>] = &[
        ("ADDRESS", Always, |it| it.address.clone()),
        ("STATE", Always, |it| it.state.clone()),
        ("LAG", High, |it| or_blank(it.lag)),
        ("VERSION", High, |it| or_blank(it.version.as_ref())),
    ];
    output::listing(listing, &masters, columns)?;
    let problem = |it: &Master| Some(escaped(&format!("{}: {}", it.address, it.problem.as_ref()?)));
    let mut notes: Vec<_> = masters.iter().filter_map(problem).collect();
    if masters.iter().all(|it| it.state != "leader") {
        notes.push("There is no leader. Tasks run on, and nothing new starts.".into());
    }
    if listing.json || notes.is_empty() {
        return Ok(());
    }
    output::line(format_args!("\n{}", notes.join("\n")))
}
