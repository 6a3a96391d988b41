//! `allot dev`: a cluster in the foreground.

use std::net::SocketAddr;

use allot_agent::ResourceOverrides;
use allot_proto::Masters;

use super::output;
use crate::daemon::values;
use crate::embedded::{Embedded, EmbeddedOptions, MAX_AGENTS};
use crate::logging::{self, LogLevel};
use crate::signals::StopSignals;

const EXAMPLES: &str = "\
Examples:
  allot dev                               then, elsewhere: allot run -- hostname
  allot dev --agents 3 --resources 'cpus:2;mem:1GiB'";

/// Run a cluster in the foreground, to play with; it keeps nothing when it stops
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// How many agents to run
    #[arg(long, value_name = "N", default_value_t = 1, allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=i64::from(MAX_AGENTS)))]
    agents: u16,
    /// What each agent claims to have [default: the whole machine]
    #[arg(long, value_name = "NAME:AMOUNT;...")]
    resources: Option<ResourceOverrides>,
    /// The loopback address to serve on; port 0 picks a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:5050", value_parser = loopback)]
    #[arg(env = "ALLOT_LISTEN")]
    listen: SocketAddr,
    /// How much to log to stderr
    #[arg(long, value_name = "LEVEL", default_value = "warn", ignore_case = true)]
    log_level: LogLevel,
}

fn loopback(text: &str) -> Result<SocketAddr, &'static str> {
    let address = Some(values::listen_address(text)?).filter(|address| address.ip().is_loopback());
    address.ok_or("dev serves only on loopback; for other machines, run allot-master")
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    logging::for_daemon(args.log_level, logging::LogFormat::Text);
    let mut signals = StopSignals::catch()?.and_hangup()?;
    let Args { agents, listen, resources, .. } = args;
    let options = EmbeddedOptions { agents, listen, resources, serves_mesos: true };
    let mut cluster = Embedded::start(options).await?;

    let masters = cluster.masters();
    let plural = if agents == 1 { "" } else { "s" };
    let export = match masters == Masters::default() {
        true => String::new(),
        false => format!("  export ALLOT_MASTER={masters}\n"),
    };
    // The cluster is of use even if nobody reads this.
    let _ = output::line(format_args!(
        "A master with {agents} agent{plural} is listening on {masters}\n\
         In another terminal, try:\n\n{export}  allot run -n 3 --cpus 0.1 -- echo hello\n  \
         allot status\n\nCtrl-C stops the cluster and its tasks."
    ));

    let outcome = signals.or_failure(cluster.failed()).await;
    signals.unless_repeated(cluster.shutdown()).await?;
    outcome
}
