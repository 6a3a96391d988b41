//! The program's handle on a framework. It only reads and changes the shared `state`, and `link`
//! talks to the master.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use allot_model::scheduler::{FrameworkInfo, NoteSwap};
use allot_model::{
    Demand, FrameworkId, FrameworkName, Invalid, NoteKey, Quantities, RevocationId, RoleName,
    TaskId, limits,
};

use crate::background::Background;
use crate::dial::Dialer;
use crate::shared::Shared;
use crate::state::{Delivery, Shutdown};
use crate::{AgentWatch, Error, Event, FrameworkBuilder, Offer, Task};

const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(30);

/// A scheduler's connection to the cluster.
///
/// The simplest way to run a task is [`submit`](Self::submit), which leaves offers to the SDK. To
/// place tasks yourself, [`declare`](Self::declare) demand or ask for [open
/// offers](FrameworkBuilder::open_offers), and answer each [`Event::Offer`]. One framework can do
/// all three.
///
/// A background thread keeps the connection alive, reconnects, resends unanswered calls and
/// launches submitted tasks, so the program can block for as long as it likes. Only the async
/// methods wait for the master. The others also work while it is unreachable.
///
/// Dropping a framework leaves its tasks running, as a crash would. See [`finish`](Self::finish)
/// and [`detach`](Self::detach).
pub struct Framework {
    pub(crate) shared: Arc<Shared>,
    pub(crate) dialer: Arc<Dialer>,
    pub(crate) thread: Background,
    pub(crate) id: FrameworkId,
    pub(crate) info: FrameworkInfo,
}

impl Framework {
    /// Starts building a framework. A restarted program that uses the same `name` gets its tasks
    /// back.
    pub fn builder(name: impl Into<String>) -> FrameworkBuilder {
        FrameworkBuilder::new(name.into())
    }

    /// The id that the master assigned.
    pub fn id(&self) -> &FrameworkId {
        &self.id
    }

    /// The framework's name.
    pub fn name(&self) -> &FrameworkName {
        &self.info.name
    }

    /// The roles that its tasks can run in. A task that names no role runs in the first one.
    pub fn roles(&self) -> &[RoleName] {
        &self.info.roles
    }

    /// Adds a role, unless the framework already has it. The SDK reconnects to do this, which
    /// rescinds all outstanding offers. If the token does not allow the role, the framework stops
    /// with an error.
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

    /// Queues a task to run on any agent that suits it, and returns the id that its events will
    /// carry. Submitting an id that is already in [`tasks`](Self::tasks) does nothing.
    ///
    /// Each submitted task gets exactly one [`Event::TaskEnded`]. An invalid task fails with
    /// [`Reason::InvalidTask`](crate::Reason::InvalidTask). A task that is
    /// [`Dropped`](crate::Outcome::Dropped), and so never started, is run again up to 5 times in a
    /// row before that is reported. A revoked task is [queued again](Task::requeue) any number of
    /// times.
    ///
    /// Tasks with the same resources, role, priority, user, required limits, constraints and
    /// [group](Task::group) are of one *kind*. They start in the order of submission, except that a
    /// task lets others go first on an agent that it [avoids](Task::avoid). A kind stays away from
    /// an agent on which its tasks keep failing.
    ///
    /// The queue is in this process's memory. With 1,000,000 unfinished tasks, further ones end as
    /// dropped at once. At most 500 kinds are declared to the master at a time. If there are more,
    /// the first 250 by priority and then age stay declared, and the others rotate every second.
    pub fn submit(&self, task: Task) -> TaskId {
        self.shared.change(|state| state.submit(task))
    }

    /// Kills a task. If it is still queued, it never starts. Its [`Event::TaskEnded`] follows, with
    /// the outcome killed unless the task ended first.
    ///
    /// Returns false, and does nothing, if the task is not in [`tasks`](Self::tasks).
    pub fn kill(&self, id: &TaskId) -> bool {
        self.shared.change(|state| state.kill(id))
    }

    /// Cancels a submitted task if it is still queued, and lets it run on if it has been launched.
    /// A cancelled task ends as killed. So does a launched one that would otherwise be queued
    /// again.
    ///
    /// Returns false, and does nothing, if the task is not in [`tasks`](Self::tasks).
    pub fn withdraw(&self, id: &TaskId) -> bool {
        self.shared.change(|state| state.withdraw(id))
    }

    /// Declares how many tasks of one shape the program wants to launch. The master answers with
    /// offers that fit them. This replaces the demand with the same key, and a count of zero
    /// withdraws it.
    ///
    /// Do not count tasks that you have already passed to [`Offer::launch`]. Each launch lowers the
    /// count by one, and each [`Event::LaunchDropped`] raises it again. A program can have 500
    /// demands. Keys that start with `submit.` are reserved for the SDK.
    pub fn declare(&self, demand: Demand) -> Result<(), Error> {
        Ok(self.shared.change(|state| state.declare(demand))?)
    }

    /// Asks for [open offers](FrameworkBuilder::open_offers) in every role, and clears the filters
    /// set by declining offers. Open offers stay on across reconnections.
    pub fn revive(&self) {
        self.revive_roles(self.roles()).expect("the roles are the framework's own");
    }

    /// Like [`revive`](Self::revive), for some roles only. Fails, and changes nothing, if the
    /// framework does not have one of them.
    pub fn revive_roles(&self, roles: &[RoleName]) -> Result<(), Error> {
        Ok(self.shared.change(|state| state.revive(roles.to_vec()))?)
    }

    /// Stops open offers in every role. Offers that the program already holds stay valid. Declared
    /// demand and submitted tasks are not affected.
    pub fn suppress(&self) {
        self.suppress_roles(self.roles()).expect("the roles are the framework's own");
    }

    /// Like [`suppress`](Self::suppress), for some roles only. Fails, and changes nothing, if the
    /// framework does not have one of them.
    pub fn suppress_roles(&self, roles: &[RoleName]) -> Result<(), Error> {
        Ok(self.shared.change(|state| state.suppress(roles.to_vec()))?)
    }

    /// Changes the smallest open offer that the framework wants. This also [revives](Self::revive)
    /// the roles that take open offers.
    pub fn set_minimum_offer(&self, minimum: Quantities) -> Result<(), Error> {
        Ok(self.shared.change(|state| state.set_minimum(minimum))?)
    }

    /// Stores a value at the master, for the next instance of the framework to read. An empty value
    /// removes the note. A framework can have 4,096 notes, of up to 512 KiB each and 12 MiB in
    /// total. They are deleted with the framework.
    ///
    /// The note is stored before the event that the program is handling is acknowledged, and before
    /// any task submitted later starts. So if you record an event in a note and then crash, your
    /// successor gets the note, or the event again, or both. A note that is lost with a connection
    /// is sent again.
    pub fn set_note(&self, key: NoteKey, value: impl Into<Arc<[u8]>>) -> Result<(), Error> {
        let value = value.into();
        Ok(self.shared.change(|state| state.set_note(key, value))?)
    }

    /// Compare-and-set for notes. If every note has its expected value, sets them all and returns
    /// true. Otherwise changes nothing and returns false.
    ///
    /// It returns once the change is stored, on a majority if there are several masters. It waits
    /// for as long as there is no leader. Dropping the future does not cancel the change. An
    /// instance that has been taken over gets an error, and changes nothing.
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

    /// The value of a note, as this instance last set it, or else as an earlier instance left it.
    pub fn note(&self, key: &NoteKey) -> Option<Arc<[u8]>> {
        self.shared.lock().note(key)
    }

    /// The keys of all the notes, in order.
    pub fn note_keys(&self) -> Vec<NoteKey> {
        self.shared.lock().note_keys()
    }

    /// Watches the agents and their free capacity. This needs no offers, and holds no resources.
    pub fn watch_agents(&self) -> AgentWatch {
        AgentWatch::new(self.dialer.clone())
    }

    /// Asks the master for the status of tasks, such as those in the program's own records. Each
    /// gets an [`Event::Reconciled`]. The SDK already reconciles the tasks in
    /// [`tasks`](Self::tasks) by itself.
    pub fn reconcile(&self, ids: impl IntoIterator<Item = TaskId>) {
        let ids = ids.into_iter().collect();
        self.shared.change(|state| state.reconcile(ids));
    }

    /// Offers up to 1,000 other tasks or executors to be revoked instead of those in an
    /// [`Event::Revocation`]. They must be on the same agent, and free enough resources for the
    /// work that is waiting. The master answers with another such event.
    ///
    /// While disconnected, this does nothing. The revocation is announced again after reconnecting.
    pub fn substitute(&self, revocation: &RevocationId, tasks: impl IntoIterator<Item = TaskId>) {
        let tasks = tasks.into_iter().collect();
        self.shared.change(|state| state.substitute(revocation.clone(), tasks));
    }

    /// The ids of all queued, launched and inherited tasks whose [`Event::TaskEnded`] has not been
    /// delivered yet, sorted.
    pub fn tasks(&self) -> Vec<TaskId> {
        self.shared.lock().task_ids()
    }

    /// Waits for the next event. Returns `None` when there is nothing left to wait for: no tasks,
    /// no demand, no unanswered [`reconcile`](Self::reconcile), and no role that takes open offers.
    ///
    /// Calling this acknowledges the previous event to the master. If the program dies before that,
    /// its successor gets the event again.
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

    /// Like [`next_event`](Self::next_event), but keeps waiting when there is no work. Use it in a
    /// `select!` when new work arrives from elsewhere.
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
            Delivery::Offer(first) => Event::Offer(Offer { shared: self.shared.clone(), first }),
        });
        Ok((event, idle))
    }

    /// Kills the remaining tasks and removes the framework, which frees its name. Returns once the
    /// master has stored that, or fails after 30 seconds.
    pub async fn finish(self) -> Result<(), Error> {
        self.leave(Shutdown::Finish).await
    }

    /// Disconnects and leaves the launched tasks running, for a successor to take over within the
    /// failover timeout. The last event is acknowledged. Tasks that are still queued never start.
    ///
    /// Fails if no master can be reached within 30 seconds. The tasks keep running either way.
    pub async fn detach(self) -> Result<(), Error> {
        self.leave(Shutdown::Detach).await
    }

    async fn leave(self, shutdown: Shutdown) -> Result<(), Error> {
        self.shared.change(|state| state.begin_shutdown(shutdown));
        let masters = self.dialer.given().clone();
        let ended = tokio::time::timeout(SHUTDOWN_TIMEOUT, self.thread.join()).await;
        ended.unwrap_or_else(|_| Err(Error::unreachable(&masters, "no answer in 30 s")))
    }
}

impl fmt::Debug for Framework {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Framework({} as {})", self.info.name, self.id)
    }
}
