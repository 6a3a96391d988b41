//! The command line of `allot`, and the dispatch to each command.

mod agents;
mod backup;
mod capacity;
mod cells;
mod cp;
mod demo;
mod dev;
mod drain;
mod events;
mod exec;
mod explain;
mod format;
mod gpus;
mod help;
mod history;
mod init;
pub(crate) mod job;
mod listings;
mod login;
mod logs;
mod maintenance;
mod manuals;
mod masters;
pub(crate) mod output;
mod period;
mod person;
mod queue;
mod reservations;
mod roles;
mod samples;
mod secrets;
mod shut_out;
mod sim;
mod status;
pub(crate) mod synonyms;
mod table;
mod tasks;
mod tokens;
mod top;
mod trace;
mod usage;
mod volumes;

use std::process::ExitCode;

use allot_model::TaskId;
use clap::{CommandFactory, Parser, Subcommand};

use self::output::{Format, Listing};
use crate::target::TargetFlags;
use crate::{failure, logging, run, runtime};

/// The exit code of `allot run` when it fails itself, as opposed to a task failing.
const RUN_FAILED: u8 = 125;

const EXAMPLES: &str = "\
Examples:
  allot run --local -n 20 --cpus 0.1 -- sh -c 'echo hello from $ALLOT_TASK_INDEX'
  allot dev --agents 3                    a cluster to play with
  allot --master 10.0.0.1:5050 status
  allot queue --mine
  allot help run                          all about one command";

/// Runs tasks on an Allot cluster, and shows what the cluster is doing
#[derive(Parser)]
#[command(name = "allot", version, after_help = EXAMPLES)]
struct Cli {
    #[command(flatten)]
    target: TargetFlags,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(Box<run::Args>),
    Attach(run::AttachArgs),
    Exec(exec::Args),
    Dev(dev::Args),
    Init(init::Args),
    Login(login::Args),
    /// Add a person, and write the configuration to hand them
    #[command(subcommand, after_help = "Examples:\n  allot person add alice --task-user alice")]
    Person(person::Operation),
    Sim(Box<sim::Args>),
    /// Save the cluster's state to a file, or restore it from one
    #[command(subcommand, after_help = "Examples:\n  allot backup save monday.allot")]
    Backup(backup::Operation),
    #[command(flatten)]
    Operate(Operation),
    Completions(manuals::Completions),
    ManPages(manuals::ManPages),
}

/// The commands that need only an operator's connection.
#[derive(Subcommand)]
enum Operation {
    /// Show the cluster's capacity, and how much of it is in use
    #[command(after_help = "Examples:\n  allot status\n  allot status --json | jq .capacity.free")]
    Status(Format),
    Masters(masters::Args),
    Agents(agents::Args),
    /// List the frameworks, with each one's share of the cluster
    #[command(after_help = "Examples:\n  allot frameworks\n  allot frameworks --json")]
    Frameworks(Listing),
    /// List the offers that frameworks have not answered yet
    #[command(after_help = "Examples:\n  allot offers\n  allot offers --json")]
    Offers(Listing),
    /// List the roles, with each one's settings, its share and its fair share
    #[command(after_help = "Examples:\n  allot roles\n  allot roles --json | jq '.[].fair_share'")]
    Roles(Listing),
    Queue(queue::Args),
    Tasks(tasks::Args),
    History(history::Args),
    Usage(usage::Args),
    Events(events::Args),
    Top(top::Args),
    Explain(explain::Args),
    /// Run and manage services, batch arrays and cron jobs
    #[command(
        subcommand,
        after_help = "Examples:\n  allot job run web.toml --wait\n  allot job list"
    )]
    Job(job::Operation),
    /// Set, list and remove the secrets that your tasks can get
    #[command(
        subcommand,
        after_help = "Examples:\n  allot secret set db-password\n  allot secret list"
    )]
    Secret(secrets::Operation),
    /// Create, list and remove volumes: directories that outlive their tasks
    #[command(
        subcommand,
        after_help = "Examples:\n  allot volume create data --size 10GiB\n  allot volume list"
    )]
    Volume(volumes::Operation),
    Capacity(capacity::Args),
    Logs(logs::Args),
    Cp(cp::Args),
    /// Stop tasks: SIGTERM, then SIGKILL after each one's grace period
    #[command(after_help = "Examples:\n  allot kill web-1 web-2")]
    Kill {
        /// A task's exact id
        #[arg(value_name = "TASK", required = true)]
        tasks: Vec<TaskId>,
    },
    /// Act on one framework
    #[command(subcommand, after_help = "Examples:\n  allot framework teardown nightly-etl")]
    Framework(FrameworkOperation),
    /// Set a role's weight, guarantee and limit
    #[command(subcommand)]
    #[command(after_help = "Examples:\n  allot role set eng --weight 2\n  allot role remove eng")]
    Role(roles::Operation),
    /// Cordon, drain or activate agents, mark them as gone, or shut them out
    #[command(subcommand, after_help = "Examples:\n  allot agent drain n1")]
    Agent(maintenance::Operation),
    /// Show or set whether work is revoked for waiting demand
    #[command(after_help = "Examples:\n  allot revocation dry-run")]
    Revocation {
        /// on, dry-run or off
        mode: Option<allot_model::RevocationMode>,
    },
    /// Record the cluster's workload, for the simulator
    #[command(subcommand, after_help = "Examples:\n  allot trace export today")]
    Trace(trace::Operation),
    /// Create, list and revoke access tokens
    #[command(
        subcommand,
        after_help = "Examples:\n  allot token create alice --kind framework\n  allot token list"
    )]
    Token(tokens::Operation),
    /// Shut out a principal: revoke its tokens, and remove its jobs and frameworks
    #[command(subcommand, after_help = "Examples:\n  allot principal shut-out alice")]
    Principal(shut_out::PrincipalOperation),
    Reserve(Box<reservations::Reserve>),
    Unreserve(reservations::Unreserve),
}

#[derive(Subcommand)]
enum FrameworkOperation {
    /// Kill a framework's tasks, and remove it
    #[command(after_help = "Examples:\n  allot framework teardown nightly-etl")]
    Teardown {
        /// The framework's exact name or id
        #[arg(value_name = "NAME")]
        framework: allot_model::FrameworkName,
    },
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let report = if asks_for_json() { failure::report_json } else { failure::report };
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            let code = if asks_for_run() { RUN_FAILED } else { failure::USAGE };
            return report(&usage_error(error), code);
        }
    };
    // `allot dev` logs as a daemon does.
    if !matches!(cli.command, Command::Dev(_)) {
        logging::for_command();
    }
    let run_failed = |error| failure::report(&error, RUN_FAILED);
    let outcome = match cli.command {
        Command::Run(args) => {
            return runtime::block_on(run::run(*args, &cli.target)).unwrap_or_else(run_failed);
        }
        Command::Attach(args) => {
            return runtime::block_on(run::attach(args, &cli.target)).unwrap_or_else(run_failed);
        }
        Command::Exec(args) => {
            return runtime::block_on(exec::run(args, &cli.target)).unwrap_or_else(run_failed);
        }
        Command::Dev(args) => runtime::block_on(dev::run(args)),
        Command::Init(args) => Ok(init::run(&args)),
        Command::Login(args) => runtime::block_on(login::run(args, &cli.target)),
        Command::Person(operation) => runtime::block_on(person::operate(operation, &cli.target)),
        Command::Sim(args) => Ok(sim::run(&args)),
        Command::Completions(args) => Ok(manuals::completions(&args)),
        Command::ManPages(args) => Ok(manuals::man_pages(&args)),
        Command::Backup(operation) => runtime::block_on(backup::operate(operation, &cli.target)),
        Command::Operate(operation) => runtime::block_on(operate(operation, &cli.target)),
    };
    match outcome.flatten() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<output::Closed>() => ExitCode::SUCCESS,
        Err(error) => report(&error, 1),
    }
}

/// Why the command line did not parse. Help and the version are printed, and end the process.
fn usage_error(error: clap::Error) -> anyhow::Error {
    if let Some(hint) = synonyms::hint(&Cli::command(), std::env::args_os().skip(1), &error) {
        return hint.into();
    }
    // Laying out the groups takes time, so only a command line that may show them pays for it.
    failure::usage_error(help::grouped(Cli::command()).try_get_matches().err().unwrap_or(error))
}

/// Looks at the raw arguments, so that one that does not parse is reported in JSON too.
fn asks_for_json() -> bool {
    let mut flags = std::env::args_os().take_while(|word| word != "--");
    flags.any(|word| word == "--json") && !asks_for_run()
}

/// Whether the subcommand is `run`, `attach` or `exec`, even on a command line that did not parse.
fn asks_for_run() -> bool {
    let command = Cli::command();
    let mut words = std::env::args_os().skip(1);
    words
        .find(|word| command.find_subcommand(word).is_some())
        .is_some_and(|word| word == "run" || word == "attach" || word == "exec")
}

async fn operate(operation: Operation, target: &TargetFlags) -> anyhow::Result<()> {
    let target = match operation {
        Operation::Job(job::Operation::Endpoints(_)) => target.resolve_for_discovery()?,
        _ => target.resolve()?,
    };
    let operator = target.operator().await?;
    // Fail early without a leader. Commands that follow a stream retry only once they have begun.
    if !matches!(operation, Operation::Masters(_)) {
        operator.wait_for_leader().await?;
    }
    match operation {
        Operation::Masters(args) => masters::operate(&operator, args).await,
        Operation::Status(format) => status::show(&operator, format).await,
        Operation::Agents(args) => agents::show(&operator, args).await,
        Operation::Frameworks(listing) => listings::frameworks(&operator, listing).await,
        Operation::Offers(listing) => listings::offers(&operator, listing).await,
        Operation::Queue(args) => queue::show(&operator, args).await,
        Operation::Tasks(args) => tasks::show(&operator, args).await,
        Operation::Roles(listing) => roles::list(&operator, listing).await,
        Operation::Explain(args) => explain::show(&operator, args).await,
        Operation::Job(operation) => job::operate(&operator, operation).await,
        Operation::Secret(operation) => secrets::operate(&operator, operation).await,
        Operation::Volume(operation) => volumes::operate(&operator, operation).await,
        Operation::Role(operation) => roles::operate(&operator, operation).await,
        Operation::Reserve(args) => reservations::reserve(&operator, *args).await,
        Operation::Unreserve(args) => reservations::unreserve(&operator, args).await,
        Operation::Agent(operation) => maintenance::operate(&operator, operation).await,
        Operation::Revocation { mode } => maintenance::revocation(&operator, mode).await,
        Operation::Trace(operation) => trace::operate(&operator, operation).await,
        Operation::Token(operation) => tokens::operate(&operator, operation).await,
        Operation::Principal(operation) => shut_out::operate(&operator, operation).await,
        Operation::History(args) => history::show(&operator, args).await,
        Operation::Usage(args) => usage::show(&operator, args).await,
        Operation::Events(args) => events::show(&operator, args).await,
        Operation::Top(args) => top::show(&operator, args).await,
        Operation::Capacity(args) => capacity::show(&operator, args).await,
        Operation::Cp(args) => cp::copy(&operator, args).await,
        Operation::Logs(args) => logs::show(&operator, args).await,
        Operation::Kill { tasks } => tasks::kill(&operator, &tasks).await,
        Operation::Framework(FrameworkOperation::Teardown { framework }) => {
            operator.teardown_framework(framework.as_str()).await?;
            output::line(format_args!("tore down {framework}; its tasks are being killed"))
        }
    }
}
