//! The streams of custom executors, native or through a gateway, and the resizing of their cgroups.
//! The task table makes the decisions, and this module carries them out.

mod socket;

use std::collections::HashMap;
use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use allot_model::scheduler::ExecutorMessage;
use allot_model::{Outcome, TaskId, TaskState, Time, limits};
use allot_proto::v1;
use allot_proto::v1::executor_call::{Call, Subscribe, Update};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tonic::Status;
use tracing::debug;

use crate::Error;
use crate::daemon::gateway;
use crate::daemon::launch::Launcher;
use crate::daemon::link::Session;
use crate::host::clock;
use crate::host::device_nodes::DeviceNodes;
use crate::host::users::CurrentUsers;
use crate::runtime::cgroups;
use crate::runtime::containment::set_devices_of;
use crate::tasks::{ExecutorCommand, ExecutorEvent, Resize, ResizeResult, TaskTable};

/// The most bytes of messages that may wait for one executor.
const MAILBOX_BYTES: usize = 4 * 1024 * 1024;
/// Added to each message's size, so that empty messages cannot pile up without limit.
const MESSAGE_COST: usize = 256;
/// Enough for a launch, a kill and an acknowledgement for each task, and a full mailbox.
pub(crate) const QUEUED_EVENTS: usize = 3 * limits::TASKS_PER_AGENT + MAILBOX_BYTES / MESSAGE_COST;
const QUEUED_INPUTS: usize = 64;

/// An event and, for a message, its share of [`MAILBOX_BYTES`].
type Delivery = (ExecutorEvent, Option<OwnedSemaphorePermit>);
pub(crate) type Queued = Result<Delivery, Status>;

pub(crate) enum Input {
    Subscribe { session: u64, subscribe: Subscribe, events: mpsc::Sender<Queued> },
    Call { session: u64, call: Call },
    Left { session: u64, error: Option<Status> },
    Resized { executor: TaskId, result: ResizeResult },
    Gateway(gateway::Job),
}

/// What is needed to send events to one executor.
struct Mailbox {
    stream: Option<(u64, mpsc::Sender<Queued>)>,
    /// Messages that arrived while the executor was not subscribed.
    waiting: Vec<Delivery>,
    space: Arc<Semaphore>,
}

pub(crate) struct ExecutorStreams {
    mailboxes: HashMap<TaskId, Mailbox>,
    sessions: HashMap<u64, TaskId>,
    inputs: mpsc::Receiver<Input>,
    sender: mpsc::Sender<Input>,
    nodes: Arc<DeviceNodes>,
    due: Option<Time>,
    _server: JoinSet<()>,
}

/// A number for a new stream, on the native socket or through a gateway.
pub(crate) fn next_session() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// The bytes that a message of this length counts for in a queue.
pub(crate) fn message_cost(bytes: usize) -> u32 {
    u32::try_from(bytes + MESSAGE_COST).unwrap_or(u32::MAX)
}

impl ExecutorStreams {
    pub fn start(launcher: &Launcher, users: CurrentUsers) -> Result<Self, Error> {
        let (sender, inputs) = mpsc::channel(QUEUED_INPUTS);
        let listener = socket::listen(&launcher.dir)
            .map_err(Error::io("listen for executors at", &launcher.dir.executor_socket()))?;
        let server = JoinSet::from_iter([socket::serve(listener, users, sender.clone())]);
        let (mailboxes, sessions) = Default::default();
        let nodes =
            launcher.containment_settings.as_ref().map(|it| it.nodes.clone()).unwrap_or_default();
        Ok(Self { mailboxes, sessions, inputs, sender, nodes, due: None, _server: server })
    }

    /// Waits for inputs. Returns none when the table's next tick is due. Safe to cancel.
    pub async fn inputs(&mut self) -> Vec<Input> {
        let mut inputs = Vec::new();
        let receive = self.inputs.recv_many(&mut inputs, QUEUED_INPUTS);
        match self.due {
            Some(due) => drop(timeout(due.since(clock::now()), receive).await),
            None => drop(receive.await),
        }
        inputs
    }

    pub fn sender(&self) -> mpsc::Sender<Input> {
        self.sender.clone()
    }

    pub fn on_input(&mut self, table: &mut TaskTable, master: Option<&Session>, input: Input) {
        match input {
            Input::Subscribe { session, subscribe, events } => {
                self.subscribe(table, session, subscribe, events);
            }
            Input::Call { session, call } => {
                let Some(executor) = self.sessions.get(&session).cloned() else { return };
                match on_call(table, executor, call) {
                    Ok(message) => {
                        message.zip(master).into_iter().for_each(|(it, to)| to.pass_on(it))
                    }
                    Err(status) => self.close_stream(table, session, Some(status)),
                }
            }
            Input::Left { session, error } => self.close_stream(table, session, error),
            Input::Resized { executor, result } => table.resized(clock::now(), &executor, result),
            Input::Gateway(job) => job(gateway::AgentState { streams: self, table, master }),
        }
    }

    /// Sends the framework's message to its executor. Drops it if that is gone or far behind.
    pub fn deliver(&mut self, table: &mut TaskTable, message: ExecutorMessage) {
        let ExecutorMessage { executor, data } = message;
        if table.task(executor.as_str()).is_none_or(|task| task.executor.is_none()) {
            return debug!(%executor, "dropped a message for an executor that is gone");
        }
        let mailbox = self.mailbox(&executor);
        let Ok(space) = mailbox.space.clone().try_acquire_many_owned(message_cost(data.len()))
        else {
            return debug!(%executor, "dropped a message for an executor that is far behind");
        };
        let delivery = (ExecutorEvent::Message(data), Some(space));
        if mailbox.stream.is_some() {
            self.send(table, &executor, delivery);
        } else {
            mailbox.waiting.push(delivery);
        }
    }

    /// Ticks the table, and carries out its commands for executors.
    pub fn act(&mut self, table: &mut TaskTable) {
        loop {
            self.due = table.tick(clock::now());
            // If a command closes a stream, the table must tick again to start its timeout.
            let streams = self.sessions.len();
            self.run_commands(table);
            if self.sessions.len() == streams {
                return;
            }
        }
    }

    fn run_commands(&mut self, table: &mut TaskTable) {
        for command in take(&mut table.effects.executor_commands) {
            match command {
                ExecutorCommand::Send(executor, event) => {
                    self.send(table, &executor, (event, None))
                }
                ExecutorCommand::Resize(executor, wanted) => {
                    let sender = self.sender.clone();
                    let nodes = self.nodes.clone();
                    tokio::task::spawn_blocking(move || {
                        let result =
                            resize(&executor, *wanted, &nodes).unwrap_or_else(ResizeResult::Failed);
                        let _ = sender.blocking_send(Input::Resized { executor, result });
                    });
                }
                ExecutorCommand::Close(executor) => {
                    if let Some((session, _)) =
                        self.mailboxes.remove(&executor).and_then(|l| l.stream)
                    {
                        self.sessions.remove(&session);
                    }
                }
            }
        }
    }

    fn mailbox(&mut self, executor: &TaskId) -> &mut Mailbox {
        self.mailboxes.entry(executor.clone()).or_insert_with(|| Mailbox {
            stream: None,
            waiting: Vec::new(),
            space: Semaphore::new(MAILBOX_BYTES).into(),
        })
    }

    fn subscribe(
        &mut self,
        table: &mut TaskTable,
        session: u64,
        Subscribe { executor_id, secret, task_ids }: Subscribe,
        events: mpsc::Sender<Queued>,
    ) {
        let executor = table.task(&executor_id).filter(|task| {
            task.executor.is_some()
                && task.record.gateway.is_none()
                && task.record.has_secret(&secret)
        });
        let Some(executor) = executor.map(|task| task.id.clone()) else {
            let why = "no live executor has this id and secret; use ALLOT_TASK_ID and \
                       ALLOT_EXECUTOR_SECRET as the agent set them";
            return drop(events.try_send(Err(Status::unauthenticated(why))));
        };
        self.attach(table, session, executor, &task_ids, events);
    }

    /// Makes `events` the executor's stream. `held` are the tasks that the executor has.
    pub fn attach(
        &mut self,
        table: &mut TaskTable,
        session: u64,
        executor: TaskId,
        held: &[String],
        events: mpsc::Sender<Queued>,
    ) {
        if let Some(&(older, _)) = self.mailbox(&executor).stream.as_ref() {
            let why = "the executor has subscribed again on another stream";
            self.close_stream(table, older, Some(Status::aborted(why)));
        }
        self.sessions.insert(session, executor.clone());
        table.executor_subscribed(clock::now(), &executor, held);
        let mailbox = self.mailbox(&executor);
        mailbox.stream = Some((session, events));
        let greeting = (ExecutorEvent::Subscribed, None);
        for delivery in [greeting].into_iter().chain(take(&mut mailbox.waiting)) {
            self.send(table, &executor, delivery);
        }
    }

    /// An event that cannot be queued closes the stream. The next subscription catches up.
    fn send(&mut self, table: &mut TaskTable, executor: &TaskId, delivery: Delivery) {
        if let Some((session, events)) =
            self.mailboxes.get(executor).and_then(|l| l.stream.as_ref())
            && events.try_send(Ok(delivery)).is_err()
        {
            self.close_stream(table, *session, None);
        }
    }

    fn close_stream(&mut self, table: &mut TaskTable, session: u64, why: Option<Status>) {
        let Some(executor) = self.sessions.remove(&session) else { return };
        table.executor_unsubscribed(&executor);
        if let Some(((_, events), why)) = self.mailbox(&executor).stream.take().zip(why) {
            debug!(%executor, "ending an executor's stream: {:?}", why.message());
            let _ = events.try_send(Err(why));
        }
    }
}

/// Changes the executor's cgroup limits and device nodes. It blocks.
fn resize(
    executor: &TaskId,
    Resize { limits, cgroups, devices }: Resize,
    nodes: &DeviceNodes,
) -> Result<ResizeResult, String> {
    let resize = |layout| cgroups::resize(layout, executor.as_str(), &limits);
    let in_use = cgroups.map_or(Ok(None), resize).map_err(|error| error.to_string())?;
    // `nodes` is empty if the agent has been restarted without containment.
    if let Some((command_pid, devices)) = devices.filter(|_| !nodes.is_empty()) {
        set_devices_of(command_pid, &nodes.of(&devices), &nodes.all())
            .map_err(|error| format!("cannot change its devices: {error}"))?;
    }
    Ok(in_use.map_or(ResizeResult::Done, ResizeResult::MemoryInUse))
}

fn on_call(
    table: &mut TaskTable,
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
            let result = table.on_executor_update(clock::now(), &executor, task, state, message);
            result.map(|()| None).map_err(Status::permission_denied)
        }
    }
}
