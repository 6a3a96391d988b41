//! `allot agent` and `allot revocation`.

use std::time::Duration;

use allot_model::RevocationMode;
use allot_model::display::counted;
use allot_sdk::Operator;

use super::{drain, output, shut_out};
use crate::daemon::values::{Span, span_or_zero};

const DRAIN_EXAMPLES: &str = "\
Examples:
  allot agent drain n1
  allot agent drain n1 n2 --deadline 10min --reason 'new kernel'
  allot agent drain n1 --in 2h --deadline 30min

Services move to other agents. With no --deadline the drain waits for all other work to end.

A drain goes on if this command is interrupted. Repeat it with --deadline to stop waiting. A repeat
never postpones the window or removes a deadline; to do that, cordon or activate the agent first.";

#[derive(clap::Args)]
pub struct Agents {
    /// An agent's exact hostname or id
    #[arg(value_name = "HOSTNAME", required = true)]
    names: Vec<String>,
    /// A reason, which `allot agents` shows
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    reason: String,
}

#[derive(clap::Subcommand)]
pub enum Operation {
    /// Stop giving agents new tasks; running tasks continue
    #[command(after_help = "Examples:\n  allot agent cordon n1 n2 --reason 'bad disk'")]
    Cordon(Agents),
    /// Stop giving agents new tasks, move their services, and wait for their other tasks to end
    #[command(after_help = DRAIN_EXAMPLES)]
    Drain {
        #[command(flatten)]
        agents: Agents,
        /// Start after this long, and announce the window in offers until then
        #[arg(long = "in", value_name = "DURATION")]
        start_in: Option<Span>,
        /// Revoke the tasks that remain this long after the start [default: wait for them]
        #[arg(long, value_name = "DURATION", value_parser = span_or_zero)]
        deadline: Option<Span>,
        /// Return at once, as with --in, and do not wait for the tasks to end
        #[arg(long)]
        no_wait: bool,
    },
    /// End a cordon or a drain
    #[command(after_help = "Examples:\n  allot agent activate n1")]
    Activate(Agents),
    /// Mark agents as gone for good: their tasks are lost
    #[command(after_help = "Examples:\n  allot agent gone n1")]
    Gone {
        #[command(flatten)]
        agents: Agents,
        /// Do it even if an agent is connected
        #[arg(long)]
        force: bool,
    },
    /// Stop trusting machines: mark them as gone, and revoke their credentials and join tokens
    #[command(after_help = "Examples:\n  allot agent shut-out n1 --reason stolen")]
    ShutOut {
        #[command(flatten)]
        agents: Agents,
        /// Leave the join tokens valid, if these machines no longer have one
        #[arg(long)]
        keep_join_tokens: bool,
    },
}

pub async fn operate(operator: &Operator, operation: Operation) -> anyhow::Result<()> {
    let (ids, done) = match operation {
        Operation::Cordon(it) => (operator.cordon(&it.names, &it.reason).await?, "cordoned"),
        Operation::Activate(it) => (operator.activate(&it.names, &it.reason).await?, "activated"),
        Operation::Gone { agents, force } => {
            (operator.mark_gone(&agents.names, force, &agents.reason).await?, "marked as gone:")
        }
        Operation::ShutOut { agents, keep_join_tokens } => {
            return shut_out::agents(operator, &agents.names, keep_join_tokens, &agents.reason)
                .await;
        }
        Operation::Drain { agents, start_in, deadline, no_wait } => {
            let start_in = start_in.map_or(Duration::ZERO, |it| it.0);
            let ids = operator
                .drain(&agents.names, start_in, deadline.map(|it| it.0), &agents.reason)
                .await?;
            return if no_wait || !start_in.is_zero() {
                drain::show(operator, &ids).await
            } else {
                drain::wait(operator, &ids).await
            };
        }
    };
    output::line(format_args!("{done} {}", counted(ids.len(), "agent")))
}

pub async fn revocation(operator: &Operator, mode: Option<RevocationMode>) -> anyhow::Result<()> {
    if let Some(mode) = mode {
        operator.set_revocation(mode).await?;
    }
    output::line(RevocationMode::try_from(operator.status().await?.revocation())?)
}
