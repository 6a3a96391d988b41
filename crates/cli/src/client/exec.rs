//! `allot exec`: runs a command inside a task, connected to this process's streams and signals.

use std::convert::Infallible;
use std::future::{pending, poll_fn};
use std::io::{self, Write};
use std::process::ExitCode;
use std::task::Poll;

use allot_sdk::{Control, Exec, ExecCommand, ExecEvent, Operator, Stdin, Stream, TaskId, api};
use anyhow::{Context, anyhow};
use nix::sys::signal::Signal::{self, SIGHUP, SIGINT, SIGPIPE, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use tokio::signal::unix::{self, SignalKind};

use crate::failure::{self, escaped};
use crate::input::{self, Kind, Source, terminal};
use crate::run::exit::{OWN_FAILURE, signal_code};
use crate::signals::is_ignored;
use crate::target::TargetFlags;

const AFTER_HELP: &str = "\
Examples:
  allot exec -t web -- sh                       a shell in a task of the job web
  allot exec web 2 -- ps ax                     in its instance 2
  allot exec db.0 -- psql < schema.sql

The command runs in the task's namespaces and cgroup, with its user, directory and environment. It
gets this command's stdin. When it or the task ends, or this command is lost, all that it has started
is killed. Only the task's owner and admins may run it, and `allot events` shows it.

Without -t, the signals HUP, INT, QUIT, TERM, USR1 and USR2 are passed on.

Exit code: the command's own, or
  125    allot itself failed, or the task ended first
  126    the program could not be run
  127    the program was not found
  128+N  signal N ended the command";

const PASSED_SIGNALS: [Signal; 6] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2];

/// Run a command inside a running task
#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    /// Give the command a terminal
    #[arg(short, long)]
    tty: bool,
    /// Pass no input on
    #[arg(long)]
    no_stdin: bool,
    /// Does nothing, because input is always passed on. It is for those who type `-it`.
    #[arg(short, hide = true)]
    interactive: bool,
    /// A task's id or name, a job's name, or a unique prefix
    task: String,
    /// Which of the job's instances or indices [default: the first that is running]
    index: Option<u64>,
    /// The program, and its arguments
    #[arg(last = true, required = true)]
    command: Vec<String>,
}

pub async fn run(args: Args, target: &TargetFlags) -> ExitCode {
    match exec(args, target).await {
        Ok(code) => code.into(),
        Err(error) => failure::report(&error, OWN_FAILURE),
    }
}

async fn exec(args: Args, target: &TargetFlags) -> anyhow::Result<u8> {
    let operator = target.resolve()?.operator().await?;
    let task = find_task(&operator, &args.task, args.index).await?;
    let source = (!args.no_stdin).then(|| Source::new(Kind::of_stdin()));
    let mut command = ExecCommand::new(args.command);
    if args.tty {
        command = command.stdin(Stdin::Terminal(terminal::size())).env("TERM", terminal::term());
    } else if source.as_ref().is_some_and(|it| it.kind != Kind::Empty) {
        command = command.stdin(Stdin::Pipe);
    }
    let mut signals = Signals::catch()?;
    let mut exec = tokio::select! {
        exec = operator.exec(&task, command) => exec?,
        signal = signals.next() => return Ok(signal_code(signal as i32)),
    };
    let input = exec.input();
    let control = exec.control();
    let exit = tokio::select! {
        biased;
        signal = signals.pass_on(control, args.tty) => return Ok(signal_code(signal as i32)),
        exit = show_output(&mut exec) => exit,
        Err(error) = pass_input(source, input, args.tty) => Err(error),
    };
    match exit {
        Ok(exit) => Ok(conclude(&exit)),
        // A closed pipe ends this command as it would end any in a pipeline.
        Err(error) if is_broken_pipe(&error) => Ok(signal_code(SIGPIPE as i32)),
        Err(error) => Err(error),
    }
}

/// A task's whole id or name comes first, then a job's name, and then a prefix of a task's.
async fn find_task(operator: &Operator, name: &str, index: Option<u64>) -> anyhow::Result<TaskId> {
    if index.is_some() {
        return task_of(&operator.job(name).await?, index);
    }
    let task = operator.task(name).await;
    if !task.as_ref().is_ok_and(|it| it.id == name || it.name == name)
        && let Some(job) = operator.job(name).await.ok().filter(|job| job.name == name)
    {
        return task_of(&job, None);
    }
    Ok(task?.id.parse()?)
}

fn task_of(job: &api::JobView, index: Option<u64>) -> anyhow::Result<TaskId> {
    use api::job_instance::State::{Running, Starting, Stopping, Unhealthy};
    let candidates = job.instances.iter().filter(|it| {
        index.is_none_or(|index| it.index == index)
            && matches!(it.state(), Starting | Running | Unhealthy | Stopping)
    });
    // During an update, an index may have an old task and a new one.
    let found = candidates.min_by_key(|it| (it.state() == Stopping, it.index, it.outdated));
    let found = found.with_context(|| {
        let name = &job.name;
        let which = index.map(|index| format!(" with the index {index}")).unwrap_or_default();
        format!("no task of {name}{which} is running; see `allot job status {name}`")
    })?;
    if index.is_none() && job.count > 1 {
        tracing::warn!("entering {}.{}; give an index for another", job.name, found.index);
    }
    Ok(found.task_id.parse()?)
}

async fn pass_input(
    mut source: Option<Source>,
    mut input: allot_sdk::Input,
    has_terminal: bool,
) -> anyhow::Result<Infallible> {
    if has_terminal {
        return terminal::pass_to_terminal(source.as_mut(), &mut input, warn).await;
    }
    if let Some(source) = source.as_mut().filter(|it| it.kind != Kind::Empty) {
        input::pass_to_pipe(source, &mut input).await?;
    }
    pending().await
}

async fn show_output(exec: &mut Exec) -> anyhow::Result<api::ExecExit> {
    loop {
        let output = match exec.next().await? {
            ExecEvent::Output(output) => output,
            ExecEvent::Exited(exit) => return Ok(exit),
            _ => continue,
        };
        // On another thread, so that a slow reader does not hold up signals or input.
        let write = move || match output.stream {
            Stream::Stdout => {
                io::stdout().write_all(&output.data).and_then(|()| io::stdout().flush())
            }
            Stream::Stderr => io::stderr().write_all(&output.data),
        };
        let written = tokio::task::spawn_blocking(write).await?;
        written.map_err(|error| anyhow!(error).context("cannot write the output"))?;
    }
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == io::ErrorKind::BrokenPipe)
}

fn conclude(exit: &api::ExecExit) -> u8 {
    if !exit.message.is_empty() {
        warn(&exit.message);
    }
    match exit.leftover_processes {
        0 => {}
        1 => warn("1 process that the command left behind was killed"),
        count => warn(&format!("{count} processes that the command left behind were killed")),
    }
    let own = exit.exit_code.and_then(|code| u8::try_from(code).ok());
    own.or(exit.signal.map(signal_code)).unwrap_or(OWN_FAILURE)
}

fn warn(text: &str) {
    let _ = write!(io::stderr(), "allot: {}{}", escaped(text), terminal::line_end());
}

/// Those of [`PASSED_SIGNALS`] that this process was not told to ignore.
struct Signals(Vec<(Signal, unix::Signal)>);

impl Signals {
    fn catch() -> anyhow::Result<Self> {
        let kind = |signal| SignalKind::from_raw(signal as i32);
        let caught = PASSED_SIGNALS.into_iter().filter(|&it| !is_ignored(kind(it)));
        let caught = caught.map(|it| unix::signal(kind(it)).map(|stream| (it, stream)));
        Ok(Self(caught.collect::<Result<_, _>>().context("cannot catch signals")?))
    }

    async fn next(&mut self) -> Signal {
        poll_fn(|context| {
            let ready = |(signal, stream): &mut (Signal, unix::Signal)| {
                stream.poll_recv(context).is_ready().then_some(*signal)
            };
            self.0.iter_mut().find_map(ready).map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// Returns the first signal that is not passed on, which then ends this command. With a
    /// terminal that is any signal, because Ctrl-C and the like travel as keys.
    async fn pass_on(&mut self, control: Control, has_terminal: bool) -> Signal {
        loop {
            let signal = self.next().await;
            if has_terminal || control.signal(signal as i32).await.is_err() {
                return signal;
            }
        }
    }
}
