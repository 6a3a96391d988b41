//! `allot run` and `allot attach`: a framework that runs one command a number of times, and shows
//! the output.
//!
//! This file starts and ends a run: the embedded cluster for `--local`, the connections, and the
//! teardown. In between, `event_loop` drives `tasks`, which uses the SDK's batch engine. `relay`
//! copies output to the `console`, `stdin` passes input on, and `progress` stores what `allot attach` needs.

mod addresses;
mod args;
mod attach;
mod attempt;
mod console;
mod detach;
mod event_loop;
pub mod exit;
pub mod gaps;
mod image;
mod lines;
mod progress;
mod relay;
mod spec;
mod stdin;
mod tasks;
mod waiting;

use std::process::ExitCode;
use std::time::Duration;

use allot_model::scheduler::{DEFAULT_FAILOVER_TIMEOUT, KEEP_TASKS_NOTE};
use allot_model::{Stdin, TaskStatus};
use allot_sdk::{Framework, Operator, RefusalKind};
use anyhow::{Context, anyhow};
use tokio::time::timeout;

pub use self::args::{Args, login_role};
pub use self::attach::AttachArgs;
use self::console::Console;
use self::event_loop::{End, EventLoop};
pub use self::image::describe_pulls;
use self::progress::Progress;
use self::spec::RunSpec;
pub use self::spec::SIZE_LABEL;
use self::stdin::{Feed, Plan};
use self::tasks::Tasks;
use crate::embedded::{Embedded, EmbeddedOptions};
use crate::failure;
use crate::signals::StopSignals;
use crate::target::{Target, TargetFlags};

/// How long the master keeps a run that has neither a client nor a live task.
const FAILOVER_TIMEOUT: Duration = DEFAULT_FAILOVER_TIMEOUT;
/// If a run is interrupted while it connects, how long it waits to release its name.
const NAME_RELEASE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long each step of cleaning up may take, when the user does not want to wait.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(1);

/// The exit code of a command that cannot be run, as in a shell.
const CANNOT_EXECUTE: u8 = 126;

/// A run that is connected, whether it is new or taken over.
struct Start {
    operator: Operator,
    framework: Framework,
    spec: RunSpec,
    progress: Progress,
    id_prefix: String,
    /// For a run that is taken over, the latest status of each task that the master remembers.
    history: Option<Vec<TaskStatus>>,
    is_local: bool,
    stdin: Plan,
}

pub async fn run(args: Args, target: &TargetFlags) -> ExitCode {
    exit_code(run_somewhere(&args, target).await)
}

pub async fn attach(args: AttachArgs, target: &TargetFlags) -> ExitCode {
    let attach = async {
        let mut signals = StopSignals::catch()?;
        let start = tokio::select! {
            start = attach::take_over(target, &args) => start?,
            name = signals.next() => return Ok(End::Abandoned(event_loop::code_for(name))),
        };
        supervise(start, args.quiet, &mut signals).await
    };
    exit_code(attach.await)
}

fn exit_code(end: anyhow::Result<End>) -> ExitCode {
    match end {
        Ok(End::Complete(code) | End::Abandoned(code) | End::Detached(code)) => {
            ExitCode::from(code)
        }
        Err(error) => failure::report(&error, exit::OWN_FAILURE),
    }
}

async fn run_somewhere(args: &Args, target: &TargetFlags) -> anyhow::Result<End> {
    let mut spec = args.spec()?;
    if args.detach {
        return detach::submit(&target.resolve()?, args, spec).await.map(|()| End::Complete(0));
    }
    let stdin = Plan::choose(&mut spec, args.tty, args.no_stdin)?;
    let mut signals = StopSignals::catch()?.and_hangup()?;
    if !args.local {
        return run_on(&target.resolve()?, args, spec, stdin, &mut signals).await;
    }
    if let Err(error) = check_own_user(spec.task.command.user.as_deref()) {
        let _ = failure::report(&error, CANNOT_EXECUTE);
        return Ok(End::Complete(CANNOT_EXECUTE));
    }
    let contains_tasks = spec.task.needs().images || spec.task.needs().mounts;
    let options = EmbeddedOptions { contains_tasks, ..EmbeddedOptions::default() };
    let mut cluster = Embedded::start(options).await?;
    let target = cluster.target();
    let end = tokio::select! {
        end = run_on(&target, args, spec, stdin, &mut signals) => end,
        error = cluster.failed() => Err(error),
    };
    // However the run ended, its tasks and its directory are removed with the embedded cluster.
    if let Ok(End::Abandoned(_)) = end {
        let _ = timeout(CLEANUP_TIMEOUT, cluster.shutdown()).await;
    } else {
        let _ = signals.unless_repeated(cluster.shutdown()).await;
    }
    end
}

/// With `--local`, a task for another user would wait for ever, since no other agent can join.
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

/// Pins the image and sends the files. The run's notes then keep those.
async fn prepare(target: &Target, spec: &mut RunSpec, quiet: bool) -> anyhow::Result<()> {
    image::pin(target, spec).await?;
    if !spec.task.needs().content {
        return Ok(());
    }
    let operator = target.operator().await?;
    crate::options::upload(&operator, &Default::default(), [&spec.task.template], quiet).await
}

async fn run_on(
    target: &Target,
    args: &Args,
    mut spec: RunSpec,
    stdin: Plan,
    signals: &mut StopSignals,
) -> anyhow::Result<End> {
    tokio::select! {
        prepared = prepare(target, &mut spec, args.quiet) => prepared?,
        name = signals.next() => return Ok(End::Abandoned(event_loop::code_for(name))),
    }
    let mut start = std::pin::pin!(connect(target, args, spec, stdin));
    let signal = tokio::select! {
        start = &mut start => return supervise(start?, args.quiet, signals).await,
        name = signals.next() => name,
    };
    // The master may have added the framework already, and would keep its name for a week.
    let tear_down = async { anyhow::Ok(start.await?.framework.finish().await?) };
    let _ = signals.unless_repeated(timeout(NAME_RELEASE_TIMEOUT, tear_down)).await;
    Ok(End::Abandoned(event_loop::code_for(signal)))
}

async fn supervise(start: Start, quiet: bool, signals: &mut StopSignals) -> anyhow::Result<End> {
    let Start { operator, mut framework, spec, progress, id_prefix, history, is_local, stdin } =
        start;
    framework.set_note(KEEP_TASKS_NOTE.parse()?, *b"yes")?;
    let (console, stdout_failure) =
        Console::start(&spec, quiet).context("cannot start a thread")?;

    let why = waiting::explain(operator.clone(), framework.id().clone(), console.clone());
    let explainer = tokio::spawn(why);
    let pulls = (spec.task.image.is_some() || spec.task.needs().content).then(|| {
        tokio::spawn(image::show_pulls(operator.clone(), framework.id().clone(), console.clone()))
    });
    let has_pipe = spec.task.stdin == Stdin::Pipe;
    let (feed, feeder) = Feed::new(stdin, spec.task.stdin, operator.clone(), console.clone());
    let running = feed.running();
    // The hint would disturb what a terminal shows.
    let show_attach_hint = history.is_none() && !spec.has_terminal();
    let mut tasks = Tasks::new(spec, progress, id_prefix, operator.clone(), console.clone(), feed);
    match history {
        Some(history) => tasks.resume(&framework, history),
        None if is_local => {}
        None => tasks.make_resumable(&framework),
    }
    let event_loop = EventLoop {
        framework: &mut framework,
        tasks,
        console: console.clone(),
        stdout_failure,
        feeder: Some(feeder),
        signals,
        is_local,
        show_attach_hint,
    };
    let end = event_loop.run().await;
    explainer.abort();
    pulls.inspect(|pulls| pulls.abort());

    let name = framework.name().clone();
    let remedy = format!(
        "`allot attach {name}` resumes the run, and `allot framework teardown {name}` ends it"
    );
    match end {
        Ok(End::Complete(_)) => {
            // The run's exit code does not depend on whether the teardown succeeds.
            let finished = tokio::select! {
                finished = framework.finish() => finished,
                _ = signals.next() => Ok(()),
            };
            if let Err(error) = finished {
                console.warn(&format!(
                    "the run stays listed for a week, or until `allot framework teardown {name}`: \
                     {error}"
                ));
            }
        }
        Ok(End::Detached(_)) => {
            // The notes that `attach` needs may still be on their way.
            let _ = timeout(CLEANUP_TIMEOUT, framework.detach()).await;
            let task = running.borrow().clone().filter(|_| has_pipe);
            let _ = timeout(CLEANUP_TIMEOUT, stdin::abandon(&operator, task)).await;
            console.warn(&remedy);
        }
        Ok(End::Abandoned(_)) | Err(_) => {
            if !tear_down_quickly(framework).await && !is_local {
                console.warn(&format!("the tasks may still be running; {remedy}"));
            }
        }
    }
    let _ = timeout(CLEANUP_TIMEOUT, console.close()).await;
    end
}

/// Returns true if the run is known to have been removed, or taken over by another client.
async fn tear_down_quickly(framework: Framework) -> bool {
    match timeout(CLEANUP_TIMEOUT, framework.finish()).await {
        Ok(Ok(())) => true,
        Ok(Err(error)) => {
            matches!(error.refusal_kind(), Some(RefusalKind::NotFound | RefusalKind::Superseded))
        }
        Err(_) => false,
    }
}

async fn connect(
    target: &Target,
    args: &Args,
    mut spec: RunSpec,
    stdin: Plan,
) -> anyhow::Result<Start> {
    let needs_grant = args.role.is_none() && target.credentials.has_token();
    let grant = if needs_grant { target.operator().await?.identity().await? } else { None };
    if spec.task.needs().secrets {
        anyhow::ensure!(
            !args.local,
            "--local has no secrets; use --env, or a cluster such as `allot dev`"
        );
        target.operator().await?.check_secrets(&Default::default(), &spec.task).await?;
    }
    let id_prefix = attempt::new_id_prefix(spec.name());
    let name = spec.name().unwrap_or(&id_prefix);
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
    let operator = match target.operator().await {
        Ok(operator) => operator,
        Err(error) => {
            tear_down_quickly(framework).await;
            return Err(error.into());
        }
    };
    let stdin = stdin.adapt(&mut spec, &operator).await;
    let progress = Progress::new(spec.new_batch());
    Ok(Start {
        operator,
        framework,
        spec,
        progress,
        id_prefix,
        history: None,
        is_local: args.local,
        stdin,
    })
}
