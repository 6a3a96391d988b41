//! The driver's side of custom executors: their streams, their messages, their timers, and the
//! resizing of their cgroups. What becomes of their tasks is the ledger's to decide.

mod connection;
pub(crate) mod socket;

use std::collections::HashMap;
use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use allot_model::scheduler::ExecutorMessage;
use allot_model::{Outcome, TaskId, TaskState, Time, limits};
use allot_proto::v1;
use allot_proto::v1::executor_call::{Call, Subscribe, Update};
use allot_proto::v1::executor_event::{Event, Subscribed};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tonic::Status;
use tracing::debug;

use crate::Error;
use crate::daemon::gateway;
use crate::daemon::link::Session;
use crate::host::clock;
use crate::host::device_nodes::DeviceNodes;
use crate::runtime::cgroups::{self, Resized};
use crate::runtime::containment::set_devices_of;
use crate::tasks::executor_events::{MOST_EXECUTORS, Word};
use crate::tasks::launcher::Launcher;
use crate::tasks::ledger::{Errand, Ledger, Resize};

/// Bytes of messages that wait for one executor.
const MAILBOX_BYTES: usize = 4 * 1024 * 1024;
/// What a message counts for beyond its data, so that empty ones cannot pile up.
const MESSAGE_COST: usize = 256;
/// A launch, a kill and an acknowledgement for each task, and a full mailbox.
pub(crate) const QUEUED_EVENTS: usize = 3 * limits::TASKS_PER_AGENT + MAILBOX_BYTES / MESSAGE_COST;
const QUEUED_INPUTS: usize = 64;

/// An event, and the room that it takes in a mailbox.
type Letter = (Word, Option<OwnedSemaphorePermit>);
pub(crate) type Queued = Result<Letter, Status>;

pub(crate) enum Input {
    Subscribe { session: u64, subscribe: Subscribe, events: mpsc::Sender<Queued> },
    Call { session: u64, call: Call },
    Left { session: u64, error: Option<Status> },
    Resized { executor: TaskId, result: Result<Resized, String> },
    Visit(gateway::Visit),
}

/// The way to one executor.
struct Line {
    stream: Option<(u64, mpsc::Sender<Queued>)>,
    /// Messages that came while there was no stream.
    waiting: Vec<Letter>,
    room: Arc<Semaphore>,
}

pub(crate) struct Hub {
    lines: HashMap<TaskId, Line>,
    sessions: HashMap<u64, TaskId>,
    inputs: mpsc::Receiver<Input>,
    inlet: mpsc::Sender<Input>,
    patience: Duration,
    nodes: Arc<DeviceNodes>,
    due: Option<Time>,
    _server: JoinSet<()>,
}

/// The bytes that a message of this length counts for in a queue.
pub(crate) fn message_cost(bytes: usize) -> u32 {
    u32::try_from(bytes + MESSAGE_COST).unwrap_or(u32::MAX)
}

impl Hub {
    pub fn start(launcher: &Launcher, patience: Duration) -> Result<Self, Error> {
        let users = launcher.users.iter().filter_map(|user| Some(user.credentials.as_ref()?.uid));
        let uids = users.chain([nix::unistd::geteuid().as_raw()]).collect();
        let (inlet, inputs) = mpsc::channel(QUEUED_INPUTS);
        let mut server = JoinSet::new();
        socket::serve(&launcher.dir, uids, inlet.clone(), &mut server)?;
        let (lines, sessions) = Default::default();
        let nodes = launcher.containing.as_ref().map(|it| it.nodes.clone()).unwrap_or_default();
        Ok(Self { lines, sessions, inputs, inlet, patience, nodes, due: None, _server: server })
    }

    /// Empty when a timer is due. Cancelling it loses nothing.
    pub async fn inputs(&mut self) -> Vec<Input> {
        let mut inputs = Vec::new();
        let receive = self.inputs.recv_many(&mut inputs, QUEUED_INPUTS);
        match self.due {
            Some(due) => drop(timeout(due.since(clock::now()), receive).await),
            None => drop(receive.await),
        }
        inputs
    }

    pub fn inlet(&self) -> mpsc::Sender<Input> {
        self.inlet.clone()
    }

    pub fn on_input(&mut self, ledger: &mut Ledger, master: Option<&Session>, input: Input) {
        match input {
            Input::Subscribe { session, subscribe, events } => {
                self.subscribe(ledger, session, subscribe, events);
            }
            Input::Call { session, call } => {
                let Some(executor) = self.sessions.get(&session).cloned() else { return };
                match obey(ledger, executor, call) {
                    Ok(message) => {
                        message.zip(master).into_iter().for_each(|(it, to)| to.pass_on(it))
                    }
                    Err(status) => self.hang_up(ledger, session, Some(status)),
                }
            }
            Input::Left { session, error } => self.hang_up(ledger, session, error),
            Input::Resized { executor, result } => ledger.resized(clock::now(), &executor, result),
            Input::Visit(visit) => visit(gateway::Desk { hub: self, ledger, master }),
        }
    }

    /// Passes on the framework's message, unless the executor is gone or far behind.
    pub fn deliver(&mut self, ledger: &mut Ledger, message: ExecutorMessage) {
        let ExecutorMessage { executor, data } = message;
        if !ledger.has_executor(&executor) {
            return debug!(%executor, "dropped a message for an executor that is gone");
        }
        let line = self.line(&executor);
        let Ok(room) = line.room.clone().try_acquire_many_owned(message_cost(data.len())) else {
            return debug!(%executor, "dropped a message for an executor that is far behind");
        };
        let letter = (Word::Native(Event::Message(data)), Some(room));
        if line.stream.is_some() {
            self.send(ledger, &executor, letter);
        } else {
            line.waiting.push(letter);
        }
    }

    /// Lets the ledger move its executors along, and runs its errands.
    pub fn act(&mut self, ledger: &mut Ledger) {
        loop {
            self.due = ledger.tend_executors(clock::now(), self.patience);
            // A stream that is hung up on gives the ledger a timer to set.
            let streams = self.sessions.len();
            self.run_errands(ledger);
            if self.sessions.len() == streams {
                return;
            }
        }
    }

    fn run_errands(&mut self, ledger: &mut Ledger) {
        for errand in take(&mut ledger.executors.errands) {
            match errand {
                Errand::Tell(executor, event) => self.send(ledger, &executor, (event, None)),
                Errand::Resize(executor, wanted) => {
                    let (inlet, nodes) = (self.inlet.clone(), self.nodes.clone());
                    tokio::task::spawn_blocking(move || {
                        let result = resize(&executor, *wanted, &nodes);
                        let _ = inlet.blocking_send(Input::Resized { executor, result });
                    });
                }
                Errand::Forget(executor) => {
                    if let Some((session, _)) = self.lines.remove(&executor).and_then(|l| l.stream)
                    {
                        self.sessions.remove(&session);
                    }
                }
            }
        }
    }

    fn line(&mut self, executor: &TaskId) -> &mut Line {
        self.lines.entry(executor.clone()).or_insert_with(|| Line {
            stream: None,
            waiting: Vec::new(),
            room: Semaphore::new(MAILBOX_BYTES).into(),
        })
    }

    fn subscribe(
        &mut self,
        ledger: &mut Ledger,
        session: u64,
        Subscribe { executor_id, secret, task_ids }: Subscribe,
        events: mpsc::Sender<Queued>,
    ) {
        let Some(executor) = ledger.authenticate(&executor_id, &secret) else {
            let why = "no live executor has this id and secret; use ALLOT_TASK_ID and \
                       ALLOT_EXECUTOR_SECRET as the agent set them";
            return drop(events.try_send(Err(Status::unauthenticated(why))));
        };
        self.attach(ledger, session, executor, &task_ids, events);
    }

    /// Makes this the executor's stream. `held` are the tasks that it has.
    pub fn attach(
        &mut self,
        ledger: &mut Ledger,
        session: u64,
        executor: TaskId,
        held: &[String],
        events: mpsc::Sender<Queued>,
    ) {
        if let Some(&(older, _)) = self.line(&executor).stream.as_ref() {
            let why = "the executor has subscribed again on another stream";
            self.hang_up(ledger, older, Some(Status::aborted(why)));
        }
        self.sessions.insert(session, executor.clone());
        ledger.subscribed(clock::now(), &executor, held);
        let line = self.line(&executor);
        line.stream = Some((session, events));
        let greeting = (Word::Native(Event::Subscribed(Subscribed {})), None);
        for letter in [greeting].into_iter().chain(take(&mut line.waiting)) {
            self.send(ledger, &executor, letter);
        }
    }

    /// What does not arrive is made up for by the next subscription.
    fn send(&mut self, ledger: &mut Ledger, executor: &TaskId, letter: Letter) {
        if let Some((session, events)) = self.lines.get(executor).and_then(|l| l.stream.as_ref())
            && events.try_send(Ok(letter)).is_err()
        {
            self.hang_up(ledger, *session, None);
        }
    }

    fn hang_up(&mut self, ledger: &mut Ledger, session: u64, why: Option<Status>) {
        let Some(executor) = self.sessions.remove(&session) else { return };
        ledger.unsubscribed(&executor);
        if let Some(((_, events), why)) = self.line(&executor).stream.take().zip(why) {
            debug!(%executor, "ending an executor's stream: {:?}", why.message());
            let _ = events.try_send(Err(why));
        }
    }
}

/// Blocks.
fn resize(
    executor: &TaskId,
    Resize { limits, cgroups, devices }: Resize,
    nodes: &DeviceNodes,
) -> Result<Resized, String> {
    let resize = |layout| cgroups::resize(layout, executor.as_str(), &limits);
    let resized = cgroups.map_or(Ok(Resized::Fully), resize).map_err(|error| error.to_string())?;
    // An agent that no longer contains tasks knows no nodes.
    if let Some((leader, devices)) = devices.filter(|_| !nodes.is_empty()) {
        set_devices_of(leader, &nodes.of(&devices), &nodes.all())
            .map_err(|error| format!("cannot change its devices: {error}"))?;
    }
    Ok(resized)
}

fn obey(
    ledger: &mut Ledger,
    executor: TaskId,
    call: Call,
) -> Result<Option<ExecutorMessage>, Status> {
    match call {
        Call::Subscribe(_) => Err(Status::invalid_argument("subscribe only once on a stream")),
        Call::Message(data) if data.len() > limits::EXECUTOR_MESSAGE_BYTES => {
            Err(Status::invalid_argument("a message may have 64 KiB; send it in parts"))
        }
        Call::Message(data) => Ok(Some(ExecutorMessage { executor, data })),
        Call::Update(Update { task_id, state, message }) => {
            let task = task_id.parse::<TaskId>();
            let task = task.map_err(|why| Status::invalid_argument(why.to_string()))?;
            let state = match v1::TaskState::try_from(state) {
                Ok(v1::TaskState::Running) => TaskState::Running,
                Ok(v1::TaskState::Finished) => TaskState::Ended(Outcome::Finished),
                Ok(v1::TaskState::Failed) => TaskState::Ended(Outcome::Failed),
                Ok(v1::TaskState::Killed) => TaskState::Ended(Outcome::Killed),
                _ => {
                    let why = "report a task as RUNNING, FINISHED, FAILED or KILLED";
                    return Err(Status::invalid_argument(why));
                }
            };
            let heard = ledger.executor_reports(clock::now(), &executor, task, state, message);
            heard.map(|()| None).map_err(Status::permission_denied)
        }
    }
}
