//! `allot dev`: a cluster in the foreground.

use std::net::SocketAddr;

use allot_agent::ResourceOverrides;
use allot_model::display::counted;
use allot_proto::{LocalUsers, Masters};

use super::{demo, output};
use crate::daemon::values;
use crate::embedded::{Embedded, EmbeddedOptions, MAX_AGENTS};
use crate::logging::{self, LogLevel};
use crate::signals::StopSignals;

const EXAMPLES: &str = "\
Examples:
  allot dev                               then, elsewhere: allot run -- hostname
  allot dev --demo                        with work to look at in the dashboard
  allot dev --agents 3 --resources 'cpus:2;mem:1GiB'";

/// Run a cluster in the foreground, to try things out; it keeps nothing when it stops
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// How many agents to run [default: 1, or 8 for the demo]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=i64::from(MAX_AGENTS)))]
    agents: Option<u16>,
    /// Fill the cluster with roles, frameworks and jobs whose tasks only sleep
    #[arg(long)]
    demo: bool,
    /// Each agent's resources [default: the whole machine, or made-up ones for the demo]
    #[arg(long, value_name = "NAME:AMOUNT;...")]
    resources: Option<ResourceOverrides>,
    /// The loopback address to serve on; port 0 picks a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:5050", value_parser = loopback)]
    #[arg(env = "ALLOT_LISTEN")]
    listen: SocketAddr,
    /// The users to serve besides you and root; they can run commands as you
    #[arg(long, value_name = "USER,...", env = "ALLOT_ALLOW_USERS")]
    allow_users: Option<LocalUsers>,
    /// How much to log to stderr; with --demo only errors, because its agents warn that their
    /// resources are made up
    #[arg(long, value_name = "LEVEL", default_value = "warn", ignore_case = true)]
    #[arg(default_value_if("demo", "true", "error"))]
    log_level: LogLevel,
}

fn loopback(text: &str) -> Result<SocketAddr, &'static str> {
    let address = Some(values::listen_address(text)?).filter(|address| address.ip().is_loopback());
    address.ok_or("dev serves only on loopback; for other machines, run allot-master")
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    logging::for_daemon(args.log_level, logging::LogFormat::Text);
    let mut signals = StopSignals::catch()?.and_hangup()?;
    let Args { agents, demo, listen, resources, .. } = args;
    let agents = agents.unwrap_or(if demo { demo::AGENTS } else { 1 });
    let allow_users = args.allow_users.unwrap_or_default();
    let mut options = EmbeddedOptions {
        agents,
        listen: Some(listen),
        allow_users,
        resources,
        ..Default::default()
    };
    if demo {
        options.resources.get_or_insert(demo::RESOURCES.parse()?);
        options.settings = demo::settings();
        options.racks = demo::RACKS;
    }
    let mut cluster = Embedded::start(options).await?;

    let masters = cluster.masters();
    let dashboard = allot_dashboard::PATH;
    let agents = counted(agents, "agent");
    let export = if masters == Masters::default() {
        String::new()
    } else {
        format!("  export ALLOT_MASTER={masters}\n")
    };
    // Keep running even if stdout is closed.
    let _ = output::line(format_args!(
        "A master with {agents} is listening on {masters}\n\
         Its dashboard is at http://{masters}{dashboard}\n\
         In another terminal, try:\n\n{export}  allot run -n 3 --cpus 0.1 -- echo hello\n  \
         allot status\n\nCtrl-C stops the cluster and its tasks."
    ));

    let failure = async {
        let address = masters.to_string();
        tokio::select! {
            error = cluster.failed() => error,
            Err(error) = demo::run(&address), if demo => error.context("the demo stopped"),
        }
    };
    let outcome = signals.or_failure(failure).await;
    signals.unless_repeated(cluster.shutdown()).await?;
    outcome
}
