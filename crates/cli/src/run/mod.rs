//! `allot run` and `allot attach`: a framework that runs one command some number of times, and
//! shows the output.
//!
//! This file owns the run's beginning and end: the embedded cluster, the connections, the teardown.

mod args;
mod attach;
mod attempt;
mod batch;
mod console;
pub mod files;
pub mod gaps;
mod health;
mod lines;
mod progress;
mod relay;
mod spec;
mod verdict;
mod waiting;
mod watch;

use std::process::ExitCode;
use std::time::Duration;

use allot_model::TaskStatus;
use allot_sdk::{Framework, Operator, RefusalKind};
use anyhow::{Context, anyhow};
use tokio::time::timeout;

pub use self::args::{Args, login_role};
pub use self::attach::AttachArgs;
use self::batch::Batch;
use self::console::Console;
use self::progress::Progress;
use self::spec::RunSpec;
use self::watch::{End, Watch};
use crate::embedded::{Embedded, EmbeddedOptions};
use crate::failure;
use crate::signals::StopSignals;
use crate::target::{Target, TargetFlags};

/// How long the tasks outlive a client that has vanished.
const FAILOVER_TIMEOUT: Duration = Duration::from_secs(600);
/// How long each step of tidying up may take, when the run must not wait.
const HASTE: Duration = Duration::from_secs(1);

/// The exit code of a command that cannot be run, as in a shell.
const CANNOT_EXECUTE: u8 = 126;

/// A run that has its connections, whether it is new or taken over.
struct Start {
    operator: Operator,
    framework: Framework,
    spec: RunSpec,
    progress: Progress,
    stem: String,
    /// What the master remembers of the tasks of earlier clients, if there were any.
    history: Option<Vec<TaskStatus>>,
    is_local: bool,
}

pub async fn run(args: Args, target: &TargetFlags) -> ExitCode {
    exit_code(run_somewhere(&args, target).await)
}

pub async fn attach(args: AttachArgs, target: &TargetFlags) -> ExitCode {
    let start = attach::take_over(target, &args);
    exit_code(async { see_through(start, args.quiet, &mut StopSignals::catch()?).await }.await)
}

fn exit_code(end: anyhow::Result<End>) -> ExitCode {
    match end {
        Ok(End::Complete(code) | End::Abandoned(code)) => ExitCode::from(code),
        Err(error) => failure::report(&error, verdict::OWN_FAILURE),
    }
}

async fn run_somewhere(args: &Args, target: &TargetFlags) -> anyhow::Result<End> {
    let spec = args.spec()?;
    let mut signals = StopSignals::catch()?;
    if !args.local {
        return see_through(connect(&target.resolve()?, args, spec), args.quiet, &mut signals)
            .await;
    }
    if let Err(error) = check_own_user(spec.task.command.user.as_deref()) {
        let _ = failure::report(&error, CANNOT_EXECUTE);
        return Ok(End::Complete(CANNOT_EXECUTE));
    }
    let mut signals = signals.and_hangup()?;
    let mut cluster = Embedded::start(EmbeddedOptions::default()).await?;
    let target = Target::open(&cluster.masters());
    let end = tokio::select! {
        end = see_through(connect(&target, args, spec), args.quiet, &mut signals) => end,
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

/// A task of another user would wait for an agent that permits it, and none can join `--local`.
fn check_own_user(user: Option<&str>) -> anyhow::Result<()> {
    let Some(user) = user else { return Ok(()) };
    let uid = nix::unistd::geteuid();
    let own = nix::unistd::User::from_uid(uid).ok().flatten().map_or(uid.to_string(), |it| it.name);
    anyhow::ensure!(
        user == own,
        "user {user:?} is not permitted: tasks run as {own}, since --local and dev never change \
         the user; leave out --user, or use a cluster"
    );
    Ok(())
}

async fn see_through(
    start: impl Future<Output = anyhow::Result<Start>>,
    quiet: bool,
    signals: &mut StopSignals,
) -> anyhow::Result<End> {
    let Start { operator, mut framework, spec, progress, stem, history, is_local } = tokio::select! {
        start = start => start?,
        name = signals.next() => return Ok(End::Abandoned(watch::code_for(name))),
    };
    let (console, stdout_failure) =
        Console::start(spec.count, quiet).context("cannot start a thread")?;

    let why = waiting::explain(operator.clone(), framework.id().clone(), console.clone());
    let explainer = tokio::spawn(why);
    let mut batch = Batch::new(spec, progress, stem, operator, console.clone());
    let says_name = history.is_none();
    match history {
        Some(history) => batch.resume(&framework, history),
        None if is_local => {}
        None => batch.make_resumable(&framework),
    }
    let watch = Watch {
        framework: &mut framework,
        batch,
        console: console.clone(),
        stdout_failure,
        signals,
        is_local,
        says_name,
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

async fn connect(target: &Target, args: &Args, spec: RunSpec) -> anyhow::Result<Start> {
    let grant = match args.role.is_none() && target.credentials.has_token() {
        true => target.operator().await?.identity().await?,
        false => None,
    };
    let stem = attempt::new_stem(spec.name());
    let name = spec.name().unwrap_or(&stem);
    let builder = target.framework(name).role(args.role(grant).as_str()).exclusive();
    let framework = match builder.failover_timeout(FAILOVER_TIMEOUT).connect(&target.masters).await
    {
        Err(error) if error.refusal_kind() == Some(RefusalKind::Taken) => {
            return Err(anyhow!(
                "the name {name} is in use; choose another, resume that run with `allot attach \
                 {name}`, or end it with `allot framework teardown {name}`"
            ));
        }
        framework => framework?,
    };
    let (operator, progress) = (target.operator().await?, Progress::default());
    Ok(Start { operator, framework, spec, progress, stem, history: None, is_local: args.local })
}
