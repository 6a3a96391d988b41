//! The program's handle on a framework. It only reads and changes the shared state; the talking is
//! done by `link`.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use allot_model::scheduler::{FrameworkInfo, NoteSwap};
use allot_model::{
    Demand, FrameworkId, FrameworkName, Invalid, NoteKey, Quantities, RevocationId, RoleName,
    TaskId, limits,
};

use crate::link::Link;
use crate::shared::Shared;
use crate::state::{Delivery, Shutdown};
use crate::{AgentWatch, Error, Event, FrameworkBuilder, Offer, Task};

const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(30);

/// A scheduler's place in the cluster.
///
/// [`submit`](Self::submit) gets a task run. To place tasks yourself, [`declare`](Self::declare)
/// demand, or take [open offers](FrameworkBuilder::open_offers), and answer each [`Event::Offer`].
/// One framework may do all three.
///
/// A thread of the SDK's own watches the connection, dials again, repeats what went unanswered and
/// launches submitted tasks, so the program may block for as long as it likes. No method but the
/// async ones waits for the master, and all work while it is away.
///
/// Dropping a framework leaves its tasks running, as a crash would.
pub struct Framework {
    pub(crate) shared: Arc<Shared>,
    link: Link,
    id: FrameworkId,
    info: FrameworkInfo,
}

impl Framework {
    /// Starts to describe a framework. A restarted program finds its tasks again by `name`.
    pub fn builder(name: impl Into<String>) -> FrameworkBuilder {
        FrameworkBuilder::new(name.into())
    }

    pub(crate) fn new(
        shared: Arc<Shared>,
        link: Link,
        id: FrameworkId,
        info: FrameworkInfo,
    ) -> Self {
        Self { shared, link, id, info }
    }

    /// The id that the master gave.
    pub fn id(&self) -> &FrameworkId {
        &self.id
    }

    /// The framework's name.
    pub fn name(&self) -> &FrameworkName {
        &self.info.name
    }

    /// The roles that its tasks may be charged to. The first is for those that name none.
    pub fn roles(&self) -> &[RoleName] {
        &self.info.roles
    }

    /// Adds a role, unless the framework has it. This makes a new connection, which ends the offers
    /// that are out. A role that the token does not allow stops the framework.
    pub fn add_role(&mut self, role: RoleName) -> Result<(), Error> {
        if !self.info.roles.contains(&role) {
            Invalid::unless_within(
                "roles",
                self.info.roles.len() + 1,
                limits::ROLES_PER_FRAMEWORK,
            )?;
            self.info.roles.push(role.clone());
            self.shared.change(|state| state.add_role(role));
        }
        Ok(())
    }

    /// Queues a task to run wherever there is room, and returns the id that its events will carry.
    ///
    /// The task leads to exactly one [`Event::TaskEnded`]. If it is wrong as written, it fails
    /// with [`Reason::InvalidTask`](crate::Reason::InvalidTask). If it ends as
    /// [`Dropped`](crate::Outcome::Dropped), and so never started, the SDK runs it again up to 5
    /// times before saying so. If it is revoked, it is [queued again](Task::requeue), any number
    /// of times. Submitting an id that is among [`tasks`](Self::tasks) does nothing.
    ///
    /// Tasks with the same needs stay away from an agent on which they keep failing. They start in
    /// the order submitted, but for those that [avoid](Task::avoid) the agent. The queue is in this
    /// process's memory; past 1,000,000 unfinished tasks, new ones end as dropped at once. The master is
    /// shown 500 kinds of task at a time: the 250 with the highest priority, then age, and the
    /// others in turns of a second.
    pub fn submit(&self, task: Task) -> TaskId {
        self.shared.change(|state| state.submit(task))
    }

    /// Stops a task at whatever stage it has reached. One that is still queued never starts. Its
    /// [`Event::TaskEnded`] follows, as killed unless it ended first.
    ///
    /// Returns false, and does nothing, if the task is not among [`tasks`](Self::tasks).
    pub fn kill(&self, id: &TaskId) -> bool {
        self.shared.change(|state| state.kill(id))
    }

    /// Takes a submitted task back if it has not been launched, and leaves it alone if it has. One
    /// that is taken back ends as killed. So does one that would be queued again later.
    ///
    /// Returns false, and does nothing, if the task is not among [`tasks`](Self::tasks).
    pub fn withdraw(&self, id: &TaskId) -> bool {
        self.shared.change(|state| state.withdraw(id))
    }

    /// Says how many tasks of one shape the program still wants to launch, replacing the demand
    /// with the same key. A count of zero withdraws it.
    ///
    /// Leave out of the count the tasks already given to [`Offer::launch`]: each launch lowers it,
    /// and each [`Event::LaunchDropped`] raises it again. A program may have 500 demands. Keys
    /// that start with `submit.` are the SDK's own.
    pub fn declare(&self, demand: Demand) -> Result<(), Error> {
        Ok(self.shared.change(|state| state.declare(demand))?)
    }

    /// Takes [open offers](FrameworkBuilder::open_offers) in every role, and ends the refusals made
    /// by declining. They stay on across broken connections.
    pub fn revive(&self) {
        self.revive_roles(self.roles()).expect("the roles are the framework's own");
    }

    /// As [`revive`](Self::revive), for some roles. Fails, and changes nothing, if one of them is
    /// not the framework's.
    pub fn revive_roles(&self, roles: &[RoleName]) -> Result<(), Error> {
        Ok(self.shared.change(|state| state.revive(roles.to_vec()))?)
    }

    /// Stops open offers in every role. Those in the program's hands stay valid, and demand and
    /// submitted tasks are served as before.
    pub fn suppress(&self) {
        self.suppress_roles(self.roles()).expect("the roles are the framework's own");
    }

    /// As [`suppress`](Self::suppress), for some roles. Fails, and changes nothing, if one of them
    /// is not the framework's.
    pub fn suppress_roles(&self, roles: &[RoleName]) -> Result<(), Error> {
        Ok(self.shared.change(|state| state.suppress(roles.to_vec()))?)
    }

    /// Changes the least that is worth an open offer. This revives the roles that take them.
    pub fn set_minimum_offer(&self, minimum: Quantities) -> Result<(), Error> {
        Ok(self.shared.change(|state| state.set_minimum(minimum))?)
    }

    /// Keeps a value at the master for whichever instance of the framework connects next. An empty
    /// one removes the note. A framework may have 4,096 notes of 512 KiB each and 12 MiB in all,
    /// and they end with it.
    ///
    /// The note is stored before the event in hand is acknowledged, and before any task that is
    /// submitted later starts. So a successor gets a note that covers an event, or the event again,
    /// or both. A note that a broken connection lost is sent again.
    pub fn set_note(&self, key: NoteKey, value: impl Into<Arc<[u8]>>) -> Result<(), Error> {
        let value = value.into();
        Ok(self.shared.change(|state| state.set_note(key, value))?)
    }

    /// Compare-and-set: gives each note its new value if all have the expected one, and says whether
    /// they had. It returns once the change is stored, on a majority where there are several
    /// masters, and waits for as long as none leads. Cancelling it does not call the change off.
    ///
    /// An instance that has been taken over gets an error, and changes nothing.
    pub async fn swap_notes(
        &mut self,
        swaps: impl IntoIterator<Item = NoteSwap>,
    ) -> Result<bool, Error> {
        let swaps = swaps.into_iter().collect();
        let Some(answer) = self.shared.change(|state| state.swap_notes(swaps))? else {
            return Ok(false);
        };
        answer
            .await
            .map_err(|_| self.shared.lock().stop_error().unwrap_or_else(Error::thread_stopped))
    }

    /// A note, as this instance last set it, or else as an earlier one left it.
    pub fn note(&self, key: &NoteKey) -> Option<Arc<[u8]>> {
        self.shared.lock().note(key)
    }

    /// The keys of all the notes, in order.
    pub fn note_keys(&self) -> Vec<NoteKey> {
        self.shared.lock().note_keys()
    }

    /// Follows the agents and their free capacity, which needs no offers and holds nothing.
    pub fn watch_agents(&self) -> AgentWatch {
        AgentWatch::new(self.link.dialer.clone())
    }

    /// Asks the master about tasks, such as those in the program's own records. Each gets an
    /// [`Event::Reconciled`]. The SDK does this by itself for the tasks that it knows.
    pub fn reconcile(&self, ids: impl IntoIterator<Item = TaskId>) {
        let ids = ids.into_iter().collect();
        self.shared.change(|state| state.reconcile(ids));
    }

    /// Gives up at most 1,000 other tasks or executors in place of those in an
    /// [`Event::Revocation`]. They must be on the same agent, and leave the claimant room enough.
    /// The answer is another such event. While disconnected this does nothing; the notice comes
    /// again after the reconnect.
    pub fn substitute(&self, revocation: &RevocationId, tasks: impl IntoIterator<Item = TaskId>) {
        let tasks = tasks.into_iter().collect();
        self.shared.change(|state| state.substitute(revocation.clone(), tasks));
    }

    /// Every task, queued, launched or taken over, whose end the program has yet to be given, in
    /// the order of their ids.
    pub fn tasks(&self) -> Vec<TaskId> {
        self.shared.lock().task_ids()
    }

    /// The next event, or `None` if there are no tasks, no demand, no unanswered questions and no
    /// role that takes open offers.
    ///
    /// Calling this says that the event before is dealt with, and only then is the master told. If
    /// the program dies first, its successor gets that event again.
    ///
    /// This is cancel safe. An error is final: a newer instance has taken over, or the framework
    /// was removed.
    pub async fn next_event(&mut self) -> Result<Option<Event>, Error> {
        loop {
            let (event, idle) = self.poll()?;
            if event.is_some() || idle {
                return Ok(event);
            }
            self.shared.wake_program.notified().await;
        }
    }

    /// As [`next_event`](Self::next_event), but goes on waiting when there is no work. For a
    /// scheduler that takes work from elsewhere in a `select!`.
    pub async fn wait_for_event(&mut self) -> Result<Event, Error> {
        loop {
            if let (Some(event), _) = self.poll()? {
                return Ok(event);
            }
            self.shared.wake_program.notified().await;
        }
    }

    fn poll(&self) -> Result<(Option<Event>, bool), Error> {
        let (delivery, idle) = self.shared.change(|state| (state.next_event(), state.is_idle()));
        let event = delivery?.map(|delivery| match delivery {
            Delivery::Event(event) => event,
            Delivery::Offer(offer) => Event::Offer(Offer::new(self.shared.clone(), offer)),
        });
        Ok((event, idle))
    }

    /// Kills the tasks that are left and removes the framework, which frees its name. Returns once
    /// the master has stored that, or fails after 30 seconds.
    pub async fn finish(self) -> Result<(), Error> {
        self.leave(Shutdown::Finish).await
    }

    /// Leaves with the launched tasks running, for a successor to take over within the failover
    /// timeout. The last event counts as dealt with. Tasks that are still queued never start.
    ///
    /// Fails if no master can be told within 30 seconds; the tasks run on all the same.
    pub async fn detach(self) -> Result<(), Error> {
        self.leave(Shutdown::Detach).await
    }

    async fn leave(self, shutdown: Shutdown) -> Result<(), Error> {
        self.shared.change(|state| state.begin_shutdown(shutdown));
        let masters = self.link.dialer.given().clone();
        let ended = tokio::time::timeout(SHUTDOWN_TIMEOUT, self.link.thread.join()).await;
        ended.unwrap_or_else(|_| Err(Error::unreachable(&masters, "no answer in 30 s")))
    }
}

impl fmt::Debug for Framework {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Framework({} as {})", self.info.name, self.id)
    }
}
