//! The *driver*: the agent's main loop. It feeds the task table with inputs from the master, the
//! supervisor, executors, health checks and the store, and carries out the table's effects. Nothing
//! in it may block.
//!
//! `master` and `supervisor` handle the inputs from those two, and `exit` has the ways to stop.

mod exit;
mod images;
mod master;
mod supervisor;

use std::future::pending;
use std::mem::take;
use std::sync::Arc;

use allot_model::InstanceId;
use allot_model::agent::{AgentInfo, Condition, Report};
use allot_proto::{Backoff, Dialer};
use allot_store::Batch;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{Instant, sleep_until};
use tracing::debug;

use crate::Error;
use crate::daemon::calls::Calls;
use crate::daemon::committer::Committer;
use crate::daemon::executors::{ExecutorStreams, Input};
use crate::daemon::gateway::AgentHandle;
use crate::daemon::health::Checks;
use crate::daemon::health::host::HostCheck;
use crate::daemon::health::launches::LaunchMonitor;
use crate::daemon::housekeeping::Housekeeper;
use crate::daemon::images::Images;
use crate::daemon::images::resolves::Resolves;
use crate::daemon::interactive::Interactive;
use crate::daemon::launch::Launcher;
use crate::daemon::launch::user_principals::UserPrincipals;
use crate::daemon::link::{Event, Session};
use crate::daemon::state::{self, Identity};
use crate::daemon::usage_reads::UsageReads;
use crate::daemon::volumes::Volumes;
use crate::formats::Hello;
use crate::host::clock;
use crate::host::condition::Conditions;
use crate::host::users::CurrentUsers;
use crate::runtime::supervisor::client::Client;
use crate::sandbox::browse::Browser;
use crate::sandbox::reads::Reads;
use crate::sandbox::worker::{Job, Worker};
use crate::tasks::TaskTable;

const EVENTS_PER_TURN: usize = 256;

/// The driver's components that are built from the configuration and the store, before it starts.
pub(crate) struct Components {
    pub info: AgentInfo,
    pub instance: InstanceId,
    pub conditions: Conditions,
    pub current_users: CurrentUsers,
    pub identity: Identity,
    pub user_principals: UserPrincipals,
    pub committer: Committer,
    pub table: TaskTable,
    pub volumes: Volumes,
    pub launcher: Launcher,
    pub images: Images,
    pub hello: Hello,
    pub housekeeper: Housekeeper,
    pub sandbox_worker: Worker,
}

pub(crate) struct Driver {
    components: Components,
    reads: Reads,
    browser: Browser,
    usage_reads: UsageReads,
    resolves: Resolves,
    calls: Calls,
    interactive: Interactive,
    checks: Checks,
    host_check: JoinSet<()>,
    launch_monitor: LaunchMonitor,
    executors: ExecutorStreams,

    supervisor: Client,
    /// Whether the supervisor has yet to finish its answer to `Hello`.
    awaits_task_list: bool,
    /// How many supervisors in a row have failed to answer.
    supervisor_failures: u32,
    supervisor_backoff: Backoff,

    /// Set while the agent is registered with a master.
    session: Option<Session>,
    registered: watch::Sender<bool>,
    /// The condition that the last `Register` contained.
    registered_condition: Condition,
    /// Whether the task users have changed since the last `Register` or report of them.
    has_unreported_users: bool,
    identity_changed: bool,
}

impl Driver {
    /// Returns once the table has been reconciled with the supervisor's tasks.
    pub async fn start(
        components: Components,
        registered: watch::Sender<bool>,
    ) -> Result<Self, Error> {
        let calls = Calls::new();
        let mut driver = Self {
            executors: ExecutorStreams::start(
                &components.launcher,
                components.current_users.clone(),
            )?,
            supervisor: components.connect_to_supervisor().await?,
            reads: Reads::new(components.launcher.dir.clone()),
            browser: Browser::new(
                components.launcher.dir.clone(),
                components.current_users.clone(),
            ),
            usage_reads: UsageReads::new(),
            resolves: Resolves::default(),
            interactive: Interactive::new(calls.caller.clone()),
            checks: Checks::new(calls.caller.clone(), &components.info),
            calls,
            host_check: JoinSet::new(),
            launch_monitor: LaunchMonitor::new(components.conditions.clone()),
            components,
            awaits_task_list: true,
            supervisor_failures: 0,
            supervisor_backoff: Backoff::new(),
            session: None,
            registered,
            registered_condition: Condition::default(),
            has_unreported_users: false,
            identity_changed: false,
        };
        driver.await_task_list().await?;
        driver.components.volumes.start();
        Ok(driver)
    }

    /// Resumes the health checks of recovered tasks, and starts the host's.
    pub async fn start_health_checks(&mut self, host: Option<HostCheck>) {
        for task in self.components.table.tasks() {
            self.checks.update(&self.components.launcher, task.id, Some(task.record));
        }
        if let Some(check) = host {
            check.start(self.components.conditions.clone(), &mut self.host_check).await;
        }
    }

    pub fn handle(&self, dialer: Arc<Dialer>) -> AgentHandle {
        let Components { info, launcher, .. } = &self.components;
        AgentHandle::new(
            info.clone(),
            launcher,
            self.executors.sender(),
            self.browser.clone(),
            dialer,
        )
    }

    /// Runs until `stop` is sent or dropped, or the agent cannot go on.
    pub async fn run(
        mut self,
        mut link: JoinHandle<Error>,
        mut events: mpsc::Receiver<Event>,
        mut stop: oneshot::Receiver<()>,
    ) -> Result<(), Error> {
        let mut batch = Vec::new();
        let mut condition = self.components.conditions.changes();
        // Set once the host is shutting down.
        let mut exit_at = None;
        let outcome = loop {
            if exit_at.is_some() && self.continue_host_shutdown() {
                break Ok(());
            }
            self.apply_effects();
            let commit_at = self.components.committer.deadline();
            let step = tokio::select! {
                _ = &mut stop, if exit_at.is_none() => {
                    exit_at = self.begin_host_shutdown().await;
                    if exit_at.is_none() {
                        break Ok(());
                    }
                    Ok(())
                }
                () = until(exit_at) => break Ok(()),
                error = &mut link => Err(error.unwrap_or_else(Error::from)),
                1.. = events.recv_many(&mut batch, EVENTS_PER_TURN) => {
                    batch.drain(..).for_each(|event| self.on_link_event(event));
                    Ok(())
                }
                notices = self.supervisor.exchange() => self.on_notices(notices).await,
                Some(call) = self.calls.next(), if self.calls.are_answered => {
                    self.supervisor.send(call);
                    Ok(())
                }
                inputs = self.executors.inputs() => {
                    self.on_executor_inputs(inputs);
                    Ok(())
                }
                result = self.components.committer.finished() => result.map(|()| self.components.table.committed()),
                Some((task, result)) = self.checks.results.recv() => {
                    self.components.table.on_health_result(clock::now(), task, result);
                    Ok(())
                }
                () = until(self.launch_monitor.due()), if !self.awaits_task_list => {
                    if let Some(request) = self.launch_monitor.on_due(&self.components.launcher) {
                        self.supervisor.send(request);
                    }
                    Ok(())
                }
                () = self.components.images.changed() => {
                    self.on_images_changed();
                    Ok(())
                }
                Ok(()) = self.components.current_users.changed() => {
                    self.on_users_changed();
                    Ok(())
                }
                Ok(()) = condition.changed() => {
                    self.report_condition();
                    Ok(())
                }
                result = self.components.housekeeper.round(&mut self.components.table, &self.components.conditions) => {
                    self.components.images.release_content(&self.components.table);
                    result
                }
                done = self.components.volumes.next() => done.map(|it| self.components.volumes.on_done(&mut self.components.table, it)),
                () = until(commit_at) => Ok(()),
            };
            if step.is_err() {
                break step;
            }
        };
        link.abort();
        let save = match outcome {
            Err(Error::Gone(_)) if exit_at.is_none() => self.kill_all_tasks(stop).await,
            _ => outcome.is_ok(),
        };
        self.close(save, matches!(outcome, Err(Error::Store(_)))).await;
        outcome
    }

    fn on_executor_inputs(&mut self, inputs: Vec<Input>) {
        for input in inputs {
            self.executors.on_input(&mut self.components.table, self.session.as_ref(), input);
        }
    }

    /// Carries out the table's effects, and starts a commit if one is due.
    fn apply_effects(&mut self) {
        let Components { table, committer, sandbox_worker, housekeeper, launcher, volumes, .. } =
            &mut self.components;
        for request in take(&mut table.effects.volume_requests) {
            volumes.prepare(table, request);
        }
        for report in take(&mut volumes.reports) {
            if let Some(session) = &self.session {
                let _ = session.reports.send(Report::Volume(report).into());
            }
        }
        self.executors.act(table);
        for request in take(&mut table.effects.requests) {
            self.supervisor.send(request);
        }
        for status in take(&mut table.effects.updates) {
            debug!(task = %status.task, state = %status.state, message = ?status.message);
            let record = table.task(status.task.as_str()).map(|it| it.record);
            self.checks.update(launcher, &status.task, record);
            if status.state.is_ended() {
                self.reads.wake(status.task.as_str(), Some(true));
                volumes.task_ended(&status.task);
                self.interactive.task_ended(status.task.as_str());
            }
            if let Some(session) = &self.session {
                let _ = session.reports.send(Report::Update(status).into());
            }
        }
        for task in take(&mut table.effects.discard) {
            sandbox_worker.send(Job::Remove(task));
        }
        for (task, tenant) in table.retired.take_new() {
            sandbox_worker.send(Job::Stamp(task.clone(), tenant.clone()));
            housekeeper.keep(task, tenant, clock::now());
        }
        if (self.identity_changed || table.has_changes())
            && committer.is_due(self.identity_changed || table.launch_waits())
        {
            self.begin_commit();
        }
    }

    fn begin_commit(&mut self) {
        let mut batch = Batch::new();
        if take(&mut self.identity_changed) {
            state::put_identity(&mut batch, &self.components.identity);
        }
        self.components.user_principals.put_changes(&mut batch);
        for (id, record) in self.components.table.begin_commit() {
            state::put_task(&mut batch, &id, record);
        }
        self.components.committer.begin(batch);
    }
}

async fn until(moment: Option<Instant>) {
    match moment {
        Some(moment) => sleep_until(moment).await,
        None => pending().await,
    }
}
