//! Decides what becomes of a run's stdin, and passes it to each attempt of a single task.

use std::convert::Infallible;
use std::future::pending;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use allot_model::{Stdin, TaskId};
use allot_sdk::api::cause::Kind as Cause;
use allot_sdk::{Operator, api};
use anyhow::{Context, bail};
use tokio::sync::watch;
use tokio::time::timeout;

use super::console::Console;
use super::spec::RunSpec;
use crate::input::{self, Kind, Source, terminal};

/// If passing input fails because the task is lost, the run hears of that within this time.
const END_DELAY: Duration = Duration::from_secs(5);

/// What a client does with its stdin.
#[derive(Clone, Copy)]
pub enum Plan {
    /// Nothing, although a terminal's size is still passed on.
    Decline,
    Pass(Kind),
    /// The run has several tasks. Say so if there is input.
    TooManyTasks(Kind),
    /// No agent could take input. It is an error if some comes after all.
    NoAgent,
    /// The rest of the input went away with an earlier client.
    Abandon,
}

impl Plan {
    /// For a new run. It also sets the task's stdin.
    pub fn choose(spec: &mut RunSpec, has_terminal: bool, no_stdin: bool) -> anyhow::Result<Self> {
        if has_terminal {
            anyhow::ensure!(
                spec.size() == 1,
                "a terminal serves only one task; leave out -t or -n"
            );
            spec.task.stdin = Stdin::Terminal(terminal::size());
            spec.task.command.env.entry("TERM".into()).or_insert_with(terminal::term);
        }
        Ok(match Kind::of_stdin() {
            _ if no_stdin => Self::Decline,
            kind if has_terminal => Self::Pass(kind),
            Kind::Empty | Kind::Terminal => Self::Decline,
            kind if spec.size() > 1 => Self::TooManyTasks(kind),
            kind => {
                spec.task.stdin = Stdin::Pipe;
                Self::Pass(kind)
            }
        })
    }

    /// For `allot attach`. Only a person at a terminal can continue the input.
    pub fn resume(spec: &RunSpec) -> Self {
        match spec.task.stdin {
            Stdin::Pipe => Self::Abandon,
            Stdin::Terminal(_) if Kind::of_stdin() == Kind::Terminal => Self::Pass(Kind::Terminal),
            _ => Self::Decline,
        }
    }

    /// A pipe with nothing in it is often only inherited. It must not make the task wait for ever,
    /// if the master or the only agents for it are too old to take input.
    pub async fn adapt(self, spec: &mut RunSpec, operator: &Operator) -> Self {
        if !matches!((self, spec.task.stdin), (Self::Pass(Kind::SilentPipe), Stdin::Pipe)) {
            return self;
        }
        let features = operator.status().await.map(|it| it.features.unwrap_or_default());
        if features.is_ok_and(|it| !it.stdin) {
            spec.task.stdin = Stdin::Null;
            return Self::NoAgent;
        }
        let mut needs = allot_model::Features::default();
        needs.stdin = true;
        let request = api::CountRoomRequest {
            shape: Some(spec.task.resources.clone().into()),
            constraints: spec.constraints.iter().cloned().map(Into::into).collect(),
            user: spec.task.command.user.clone(),
            needs: allot_proto::write_features(needs),
            ..Default::default()
        };
        let Ok(room) = operator.count_room_for(request).await else { return self };
        let causes = || room.causes.iter().map(api::Cause::kind);
        let is_lasting = |it| {
            matches!(it, Cause::Unsupported | Cause::Constraint | Cause::TooSmall | Cause::User)
        };
        if room.tasks > 0
            || !causes().all(is_lasting)
            || causes().all(|it| it != Cause::Unsupported)
        {
            return self;
        }
        spec.task.stdin = Stdin::Null;
        Self::NoAgent
    }
}

/// Passes the input on for as long as it is polled. It resolves only with an error, which must stop
/// the run. Dropping it restores the terminal.
pub type Feeder = Pin<Box<dyn Future<Output = anyhow::Result<Infallible>>>>;

/// Tells the [`Feeder`] which task is running.
pub struct Feed {
    running: watch::Sender<Option<TaskId>>,
    can_rewind: Arc<AtomicBool>,
}

impl Feed {
    pub fn new(plan: Plan, stdin: Stdin, operator: Operator, console: Console) -> (Self, Feeder) {
        let source = if let Plan::Pass(kind) = plan { Some(Source::new(kind)) } else { None };
        let can_rewind = source.as_ref().map_or(Arc::new(true.into()), |it| it.can_rewind.clone());
        let (running, tasks) = watch::channel(None);
        let writer = Writer { plan, stdin, source, operator, console };
        (Self { running, can_rewind }, Box::pin(writer.run(tasks)))
    }

    pub fn set_running(&self, task: Option<TaskId>) {
        self.running.send_replace(task);
    }

    /// Whether another attempt would get the whole input.
    pub fn can_repeat(&self) -> bool {
        self.can_rewind.load(Ordering::Relaxed)
    }

    /// Follows the running task, for [`abandon`].
    pub fn running(&self) -> watch::Receiver<Option<TaskId>> {
        self.running.subscribe()
    }
}

/// For a client that leaves its run. The agent would otherwise wait ten minutes for more input.
pub async fn abandon(operator: &Operator, task: Option<TaskId>) {
    if let Some(task) = task {
        let _ = operator.input(&task).abandon().await;
    }
}

struct Writer {
    plan: Plan,
    stdin: Stdin,
    source: Option<Source>,
    operator: Operator,
    console: Console,
}

impl Writer {
    async fn run(
        mut self,
        mut tasks: watch::Receiver<Option<TaskId>>,
    ) -> anyhow::Result<Infallible> {
        match self.plan {
            Plan::TooManyTasks(kind) => {
                input::data_arrives(kind).await;
                self.console.warn(
                    "input is not passed on, because the run has several tasks; send it with \
                     --file, or say --no-stdin",
                );
            }
            Plan::NoAgent => {
                input::data_arrives(Kind::SilentPipe).await;
                bail!(
                    "input has arrived, but the task's agent is too old to take any; upgrade the \
                     agents, or say --no-stdin"
                );
            }
            Plan::Decline | Plan::Pass(_) | Plan::Abandon => {}
        }
        while self.stdin != Stdin::Null {
            let task = tasks.borrow_and_update().clone();
            let fed = tokio::select! {
                biased;
                Ok(()) = tasks.changed() => continue,
                fed = self.feed(task) => fed,
            };
            match fed {
                Ok(()) if tasks.changed().await.is_ok() => {}
                Ok(()) => break,
                Err(error) if error.is::<allot_sdk::Error>() => {
                    let ended = timeout(END_DELAY, tasks.changed()).await;
                    ended.map(drop).map_err(|_| error).context("cannot pass the input on")?;
                }
                Err(error) => return Err(error),
            }
        }
        pending().await
    }

    async fn feed(&mut self, task: Option<TaskId>) -> anyhow::Result<()> {
        let Some(task) = task else { return Ok(()) };
        // The run itself decides how long to wait for a master or an agent.
        let mut input = self.operator.input(&task).patience(Duration::MAX);
        self.source.iter_mut().for_each(Source::rewind);
        match (self.stdin, &mut self.source) {
            (Stdin::Terminal(_), source) => {
                let warn = |text: &str| self.console.warn(text);
                match terminal::pass_to_terminal(source.as_mut(), &mut input, warn).await? {}
            }
            (_, Some(source)) => input::pass_to_pipe(source, &mut input).await?,
            (_, None) if input.abandon().await? => self.console.note(
                "the run's stdin went away with its first client; the task fails if it needs more",
            ),
            (_, None) => {}
        }
        Ok(())
    }
}
