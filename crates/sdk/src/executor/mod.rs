//! The program's handle when it is a custom executor. `link` talks to the agent.

mod link;
mod mailbox;
mod task;

use std::fmt;
use std::sync::Arc;

use allot_model::{Invalid, TaskId};

use self::link::Address;
use self::mailbox::{Mailbox, PendingEvent};
pub use self::task::ExecutorTask;
use crate::Error;
use crate::background::Background;

/// A framework's own long-lived process on an agent, launched as a
/// [`Task::executor`](crate::Task::executor).
///
/// A background thread keeps the connection. While the agent restarts, tasks keep running, and
/// their ends are reported once it is back.
///
/// ```no_run
/// use allot_sdk::{Executor, ExecutorEvent};
///
/// # async fn serve() -> Result<(), allot_sdk::Error> {
/// let mut executor = Executor::connect().await?;
/// loop {
///     if let ExecutorEvent::Task(task) = executor.next_event().await? {
///         let length = task.data().len();
///         task.finish(format!("{length} bytes"));
///     }
/// }
/// # }
/// ```
pub struct Executor {
    id: TaskId,
    mailbox: Arc<Mailbox>,
    thread: Background,
}

/// An event for an executor. Ignore the kinds that you do not need.
#[derive(Debug)]
#[non_exhaustive]
pub enum ExecutorEvent {
    /// A task to run. It counts as running from now on.
    Task(ExecutorTask),
    /// The program must stop this task, as [`ExecutorTask::is_killed`] also reports. If the task
    /// does not end within its grace period, the agent kills the whole executor.
    #[non_exhaustive]
    Kill {
        /// The task.
        id: TaskId,
    },
    /// From [`Framework::send_message`](crate::Framework::send_message).
    #[non_exhaustive]
    Message {
        /// What the framework sent.
        data: Vec<u8>,
    },
}

impl Executor {
    /// Whether an agent started this process as an executor. Use it in a program that is both the
    /// scheduler and the executor.
    pub fn is_requested() -> bool {
        std::env::var_os(link::SECRET).is_some()
    }

    /// Connects to the agent, using the environment variables that it set. Waits for as long as the
    /// agent is unreachable. Call it early: by default, the agent kills an executor that has not
    /// connected within a minute.
    pub async fn connect() -> Result<Self, Error> {
        let address = Address::from_environment()?;
        let id = address.executor.clone();
        let mailbox = Arc::new(Mailbox::default());
        let thread = link::start(address, mailbox.clone())?;
        mailbox.wait(|state| state.has_subscribed.then_some(())).await?;
        Ok(Self { id, mailbox, thread })
    }

    /// The executor's own id in the cluster.
    pub fn id(&self) -> &TaskId {
        &self.id
    }

    /// Waits for the next event. This is cancel safe. An error is final: the agent no longer knows
    /// this executor, or another process has subscribed in its place.
    ///
    /// A task that is killed before the program has asked for it never appears.
    pub async fn next_event(&mut self) -> Result<ExecutorEvent, Error> {
        Ok(match self.mailbox.wait(|state| state.next_event()).await? {
            PendingEvent::Task(info) => {
                ExecutorEvent::Task(ExecutorTask { mailbox: self.mailbox.clone(), info })
            }
            PendingEvent::Kill(id) => ExecutorEvent::Kill { id },
            PendingEvent::Message(data) => ExecutorEvent::Message { data },
        })
    }

    /// Sends up to 64 KiB to the framework, which receives it as an
    /// [`Event::Message`](crate::Event::Message) at most once. The message is lost if the framework
    /// or the master is disconnected when the agent gets it.
    ///
    /// Fails with a [transient](Error::is_transient) error while 1,024 messages are waiting to be
    /// sent.
    pub fn send_message(&self, data: impl Into<Vec<u8>>) -> Result<(), Error> {
        self.mailbox.send_message(data.into())
    }

    /// Waits until the agent has received every message and stored every task end. Call it before
    /// exiting: a task whose end has not reached the agent fails when the executor exits.
    pub async fn finish(self) -> Result<(), Error> {
        self.mailbox.change(|state| state.is_finishing = true);
        self.thread.join().await
    }
}

impl fmt::Debug for Executor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Executor({})", self.id)
    }
}

/// Messages that may wait to be sent, on either side.
const QUEUED_MESSAGES: usize = 1024;

/// Checks a message's size, and that there is space for it behind `queued` others.
pub(crate) fn check_message(data: &[u8], queued: usize) -> Result<(), Error> {
    use allot_model::{Refusal, RefusalKind, limits};
    Invalid::unless_within("bytes in a message", data.len(), limits::EXECUTOR_MESSAGE_BYTES)?;
    if queued >= QUEUED_MESSAGES {
        let why = format!("{QUEUED_MESSAGES} messages are waiting to be sent; try again later");
        return Err(Refusal::new(RefusalKind::Busy, why).into());
    }
    Ok(())
}

/// Messages that may wait for the program, on either side. Later ones are dropped.
pub(crate) const UNREAD_MESSAGES: usize = 4096;
