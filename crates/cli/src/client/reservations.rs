//! `allot reserve` and `allot unreserve`.

use allot_json::{Amounts, Reserved};
use allot_model::{Hostname, Resources, RoleName};
use allot_sdk::Operator;

use super::output::{self, Format};

const RESERVE_EXAMPLES: &str = "\
Examples:
  allot reserve node-7 --role db --resources 'cpus:8;mem:32GiB'
  allot reserve edge-1 --role eng/web --resources 'cpus:1;ports:[31080]'";

/// Reserve part of one agent for a role and its sub-roles; running tasks are not stopped
#[derive(clap::Args)]
#[command(after_help = RESERVE_EXAMPLES)]
pub struct Reserve {
    #[command(flatten)]
    target: Target,
    /// The role's whole reservation on that agent, apart from any in the agent's --resources
    #[arg(long)]
    resources: Resources,
}

/// Remove a reservation that `allot reserve` made
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  allot unreserve node-7 --role db")]
pub struct Unreserve {
    #[command(flatten)]
    target: Target,
}

#[derive(clap::Args)]
struct Target {
    /// The agent's exact hostname or id
    #[arg(value_name = "HOSTNAME")]
    agent: Hostname,
    /// The role that the reservation is for
    #[arg(long)]
    role: RoleName,
    #[command(flatten)]
    format: Format,
}

pub async fn reserve(operator: &Operator, args: Reserve) -> anyhow::Result<()> {
    let Reserve { target: Target { agent, role, format }, resources } = args;
    let agent_id = operator.reserve(agent.as_str(), &role, resources.clone()).await?.agent_id;
    if format.json {
        let resources = Some(resources.into()).into();
        return output::json(&Reserved { agent_id, role: role.to_string(), resources });
    }
    output::line(format_args!("reserved {resources} on {agent} for role {role}"))
}

pub async fn unreserve(operator: &Operator, args: Unreserve) -> anyhow::Result<()> {
    let Target { agent, role, format } = args.target;
    let agent_id = operator.unreserve(agent.as_str(), &role).await?.agent_id;
    if format.json {
        let resources = Amounts::default();
        return output::json(&Reserved { agent_id, role: role.to_string(), resources });
    }
    output::line(format_args!("role {role} now has no dynamic reservation on {agent}"))
}
