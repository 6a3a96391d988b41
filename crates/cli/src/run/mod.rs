//! `allot run`: a framework that runs one command some number of times, and shows the output.
//!
//! This file owns the run's beginning and end: the embedded cluster, the connections, the teardown.

mod args;
mod batch;
mod console;
mod lines;
mod relay;
mod verdict;
mod waiting;
mod watch;

use std::process::ExitCode;
use std::time::Duration;

use allot_proto::Masters;
use allot_sdk::{Framework, Operator, RefusalKind, Task};
use anyhow::{Context, anyhow};
use tokio::time::timeout;

pub use self::args::Args;
use self::batch::Batch;
use self::console::Console;
use self::relay::Relays;
use self::watch::{End, Watch};
use crate::embedded::{Embedded, EmbeddedOptions};
use crate::failure;
use crate::signals::StopSignals;

/// How long the tasks outlive a client that has vanished.
const FAILOVER_TIMEOUT: Duration = Duration::from_secs(600);
/// How long each step of tidying up may take, when the run must not wait.
const HASTE: Duration = Duration::from_secs(1);

pub async fn run(args: Args, masters: &Masters) -> ExitCode {
    match run_somewhere(&args, masters).await {
        Ok(End::Complete(code) | End::Abandoned(code)) => ExitCode::from(code),
        Err(error) => failure::report(&error, verdict::OWN_FAILURE),
    }
}

async fn run_somewhere(args: &Args, masters: &Masters) -> anyhow::Result<End> {
    let template = args.template()?;
    let mut signals = StopSignals::catch()?;
    if !args.local {
        return run_on(masters, args, template, &mut signals).await;
    }
    let mut signals = signals.and_hangup()?;
    let mut cluster = Embedded::start(EmbeddedOptions::default()).await?;
    let masters = cluster.masters();
    let end = tokio::select! {
        end = run_on(&masters, args, template, &mut signals) => end,
        error = cluster.failed() => Err(error),
    };
    // Cut short or not, the tasks and the directory go away with the embedded cluster.
    if let Ok(End::Abandoned(_)) = end {
        let _ = timeout(HASTE, cluster.shutdown()).await;
    } else {
        let _ = signals.unless_repeated(cluster.shutdown()).await;
    }
    end
}

async fn run_on(
    masters: &Masters,
    args: &Args,
    template: Task,
    signals: &mut StopSignals,
) -> anyhow::Result<End> {
    // A name may be used again by a later run, and a task's id may not.
    let unique = uuid::Uuid::new_v4().simple().to_string();
    let stem = format!("{}-{}", args.name.as_ref().map_or("run", |n| n.as_str()), &unique[..12]);
    let (operator, mut framework) = tokio::select! {
        connections = connect(masters, args, &stem) => connections?,
        name = signals.next() => return Ok(End::Abandoned(watch::code_for(name))),
    };
    let (console, stdout_failure) =
        Console::start(args.count, args.quiet).context("cannot start a thread")?;

    let why = waiting::explain(operator.clone(), framework.id().clone(), console.clone());
    let explainer = tokio::spawn(why);
    let relays = Relays::new(operator, console.clone());
    let batch = Batch::new(args, template, stem, console.clone(), relays);
    let watch = Watch {
        framework: &mut framework,
        batch,
        console: console.clone(),
        stdout_failure,
        signals,
    };
    let end = watch.run().await;
    explainer.abort();

    if let Ok(End::Complete(_)) = end {
        // The tasks' results stand, whatever becomes of the teardown.
        let finished = tokio::select! {
            finished = framework.finish() => finished,
            _ = signals.next() => Ok(()),
        };
        if let Err(error) = finished {
            console.warn(&format!("the run stays listed for a while: {error}"));
        }
    } else {
        let _ = timeout(HASTE, framework.finish()).await;
    }
    let _ = timeout(HASTE, console.close()).await;
    end
}

async fn connect(
    masters: &Masters,
    args: &Args,
    stem: &str,
) -> anyhow::Result<(Operator, Framework)> {
    let masters = masters.to_string();
    let name = args.name.as_ref().map_or(stem, |name| name.as_str());
    let builder = Framework::builder(name).role(args.role().as_str()).exclusive();
    let framework = match builder.failover_timeout(FAILOVER_TIMEOUT).connect(&masters).await {
        Err(error) if error.refusal_kind() == Some(RefusalKind::Taken) => {
            return Err(anyhow!(
                "the name {name} is in use; choose another, or end its owner with `allot \
                 framework teardown {name}`"
            ));
        }
        framework => framework?,
    };
    Ok((Operator::connect(&masters).await?, framework))
}
