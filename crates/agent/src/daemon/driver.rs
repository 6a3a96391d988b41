//! The agent's loop: feeds the ledger from the master, the store and the supervisor, and carries
//! out what it decides. Nothing in it blocks.

mod dismissal;
mod health;
mod requests;
mod shutdown;

use std::future::pending;
use std::io;
use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use allot_model::agent::{AgentInfo, Condition, Order, Register, Report};
use allot_model::{ClusterId, Epoch, InstanceId, TaskId};
use allot_proto::{Backoff, Dialer};
use allot_store::{Batch, Store};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::{debug, warn};

use crate::Error;
use crate::daemon::executors::{Hub, Input};
use crate::daemon::gateway::{Callers, Gateway};
use crate::daemon::health::Checks;
use crate::daemon::health::launches::Launches;
use crate::daemon::housekeeping::Housekeeper;
use crate::daemon::link::{Event, Session};
use crate::daemon::meter::Meter;
use crate::host::clock;
use crate::host::condition::Conditions;
use crate::runtime::supervisor::client::Client;
use crate::runtime::supervisor::wire::{self, Hello, Notice, Request};
use crate::sandbox::browse::Browser;
use crate::sandbox::reads::Reads;
use crate::tasks::launcher::Launcher;
use crate::tasks::ledger::{Effects, Ledger, receipt};
use crate::tasks::state::{self, Identity};
use crate::tasks::user_principals::UserPrincipals;

/// How long a change that no launch waits for is held back, to share a sync with others.
const UNHURRIED: Duration = Duration::from_millis(100);
/// Supervisors in a row that may fail to answer before the agent gives up.
const SUPERVISOR_TRIES: u32 = 6;
const SUPERVISOR_GREETING: Duration = Duration::from_secs(60);
/// A task that cannot be killed must not hold up the agent's exit.
const SUPERVISOR_EXIT: Duration = Duration::from_secs(10);
const EVENTS_PER_TURN: usize = 256;

/// What the driver is made from.
pub(crate) struct Parts {
    pub info: AgentInfo,
    pub instance: InstanceId,
    pub conditions: Conditions,
    pub executor_timeout: Duration,
    pub identity: Identity,
    pub user_principals: UserPrincipals,
    pub store: Arc<Store>,
    pub ledger: Ledger,
    pub launcher: Launcher,
    pub hello: Hello,
    pub housekeeper: Housekeeper,
    pub remover: std::sync::mpsc::Sender<TaskId>,
}

pub(crate) struct Driver {
    parts: Parts,
    reads: Reads,
    browser: Browser,
    checks: Checks,
    machine_check: JoinSet<()>,
    launches: Launches,
    meter: Meter,
    supervisor: Client,
    executors: Hub,
    /// Whether it has yet to tell all that it holds.
    greeting: bool,
    supervisor_tries: u32,
    backoff: Backoff,
    session: Option<Session>,
    registered: watch::Sender<bool>,
    /// As last sent in a `Register`.
    registered_condition: Condition,
    identity_changed: bool,
    commit: Option<JoinHandle<Result<(), allot_store::Error>>>,
    commit_due: Option<Instant>,
}

impl Driver {
    /// Returns once the supervisor has told what became of the tasks.
    pub async fn start(parts: Parts, registered: watch::Sender<bool>) -> Result<Self, Error> {
        let executors = Hub::start(&parts.launcher, parts.executor_timeout)?;
        let supervisor = Client::connect(&parts.launcher.dir, parts.hello.clone()).await;
        let mut driver = Self {
            reads: Reads::new(parts.launcher.dir.clone()),
            browser: Browser::new(parts.launcher.dir.clone(), &parts.launcher.users),
            checks: Checks::new(&parts.launcher, &parts.info),
            machine_check: JoinSet::new(),
            launches: Launches::new(parts.conditions.clone()),
            supervisor: supervisor.map_err(|cause| parts.supervisor_error(cause))?,
            parts,
            executors,
            meter: Meter::new(),
            greeting: true,
            supervisor_tries: 0,
            backoff: Backoff::new(),
            session: None,
            registered,
            registered_condition: Condition::default(),
            identity_changed: false,
            commit: None,
            commit_due: None,
        };
        while driver.greeting {
            let Ok(notices) = timeout(SUPERVISOR_GREETING, driver.supervisor.exchange()).await
            else {
                let cause = io::Error::other("it is running, but does not answer");
                return Err(driver.parts.supervisor_error(cause));
            };
            driver.on_notices(notices).await?;
        }
        Ok(driver)
    }

    /// Runs until `stop` is sent or dropped, or the agent cannot go on.
    pub async fn run(
        mut self,
        mut link: JoinHandle<Error>,
        mut events: mpsc::Receiver<Event>,
        mut stop: oneshot::Receiver<()>,
    ) -> Result<(), Error> {
        let mut batch = Vec::new();
        let mut condition = self.parts.conditions.changes();
        // Set once the machine is shutting down.
        let mut leave_at = None;
        let outcome = loop {
            if leave_at.is_some() && self.continue_shutdown() {
                break Ok(());
            }
            self.act();
            let due = self.commit_due.filter(|_| self.commit.is_none());
            let step = tokio::select! {
                _ = &mut stop, if leave_at.is_none() => {
                    leave_at = self.begin_shutdown().await;
                    if leave_at.is_none() {
                        break Ok(());
                    }
                    Ok(())
                }
                () = until(leave_at) => break Ok(()),
                error = &mut link => Err(error.unwrap_or_else(Error::from)),
                1.. = events.recv_many(&mut batch, EVENTS_PER_TURN) => {
                    batch.drain(..).for_each(|event| self.on_event(event));
                    Ok(())
                }
                notices = self.supervisor.exchange() => self.on_notices(notices).await,
                inputs = self.executors.inputs() => {
                    inputs.into_iter().for_each(|input| self.on_executor_input(input));
                    Ok(())
                }
                result = finish(&mut self.commit) => result.map(|()| self.parts.ledger.committed()),
                Some((task, finding)) = self.checks.findings.recv() => {
                    self.parts.ledger.found(clock::now(), task, finding);
                    Ok(())
                }
                () = until(self.launches.due()), if !self.greeting => {
                    self.probe_launches();
                    Ok(())
                }
                () = condition.next() => {
                    self.report_condition();
                    Ok(())
                }
                result = self.parts.housekeeper.round(&mut self.parts.ledger, &self.parts.conditions) => result,
                () = until(due) => Ok(()),
            };
            if step.is_err() {
                break step;
            }
        };
        link.abort();
        let save = match outcome {
            Err(Error::Gone(_)) if leave_at.is_none() => self.end_all_tasks(stop).await,
            _ => outcome.is_ok(),
        };
        self.close(save, matches!(outcome, Err(Error::Store(_)))).await;
        outcome
    }

    fn on_event(&mut self, event: Event) {
        let Parts { ledger, launcher, conditions, info, user_principals, .. } = &mut self.parts;
        match event {
            Event::Dialled(reply) => {
                if self.session.take().is_some() {
                    self.supervisor.send(Request::Reachable(false));
                }
                let register = self.parts.register();
                self.registered_condition = register.condition.clone();
                let _ = reply.send(register);
            }
            Event::Registered { cluster, epoch, session, reply } => {
                let _ = reply.send(self.join(cluster, epoch, session));
            }
            Event::Masters(masters) => {
                self.parts.identity.masters = masters;
                self.identity_changed = true;
            }
            Event::Order(Order::Launch(assignment)) if assignment.task.executor().is_some() => {
                let (id, receipt) = (assignment.task.id.clone(), receipt(&assignment));
                let mesos = launcher.mesos.record(&assignment);
                ledger.launch_guest(clock::now(), *assignment, launcher.enforces);
                ledger.keep_mesos(&id, mesos);
                ledger.keep_receipt(&id, receipt);
                // A read that came first must not wait for output that never comes.
                self.reads.wake(id.as_str(), Some(true));
            }
            Event::Order(Order::Message(message)) => self.executors.deliver(ledger, message),
            Event::Order(Order::Launch(assignment)) => {
                let (id, mut resources) =
                    (assignment.task.id.clone(), assignment.resources.clone());
                resources += &assignment.overhead.clone().into();
                let (receipt, mesos) = (receipt(&assignment), launcher.mesos.record(&assignment));
                let principal = assignment.origin.as_ref().and_then(|it| it.principal.clone());
                let mut plan = health::admit(conditions).and_then(|()| launcher.plan(*assignment));
                if let Some(principal) = principal {
                    let exclusive = info.containment.one_principal_per_user;
                    plan = plan.and_then(|it| {
                        user_principals.claim(&it.user_name, &principal, exclusive).map(|()| it)
                    });
                }
                ledger.launch(clock::now(), id.clone(), resources, plan);
                ledger.keep_mesos(&id, mesos);
                ledger.keep_receipt(&id, receipt);
                self.reads.wake(id.as_str(), ledger.has_ended(id.as_str()));
            }
            Event::Order(Order::Kill(id)) => ledger.kill(clock::now(), id),
            Event::Order(Order::KillWithin { task, grace }) => {
                ledger.kill_within(clock::now(), task, grace)
            }
            Event::Order(Order::Acknowledge { task, sequence }) => {
                ledger.acknowledge(task, sequence)
            }
            Event::Order(Order::Registered { .. } | Order::Heartbeat) => {}
            Event::Request(request) => self.on_request(request),
        }
    }

    fn on_executor_input(&mut self, input: Input) {
        self.executors.on_input(&mut self.parts.ledger, self.session.as_ref(), input);
    }

    pub fn gateway(&self, dialer: Arc<Dialer>, allowed: allot_proto::UserIds) -> Gateway {
        let callers = Callers::new(allowed, &self.parts.launcher.users);
        let (info, dir) = (self.parts.info.clone(), self.parts.launcher.dir.clone());
        Gateway::new(info, dir, self.executors.inlet(), self.browser.clone(), dialer, callers)
    }

    fn join(&mut self, cluster: ClusterId, epoch: Epoch, session: Session) -> Result<(), String> {
        self.identity_changed |= self.parts.identity.join(cluster, epoch)?;
        self.parts.ledger.effects.updates = self.parts.ledger.unacknowledged().cloned().collect();
        self.session = Some(session);
        self.supervisor.send(Request::Reachable(true));
        if self.parts.conditions.current() != self.registered_condition {
            self.report_condition();
        }
        self.registered.send_replace(true);
        Ok(())
    }

    fn report_condition(&self) {
        if let Some(session) = &self.session {
            let _ = session.reports.send(Report::Condition(self.parts.conditions.current()).into());
        }
    }

    async fn on_notices(&mut self, notices: io::Result<Vec<Notice>>) -> Result<(), Error> {
        let notices = match notices {
            Ok(notices) => notices,
            Err(cause) => return self.replace_supervisor(cause).await,
        };
        for notice in notices {
            if self.concerns_only_a_probe(&notice) {
                continue;
            }
            let ledger = &mut self.parts.ledger;
            match notice {
                Notice::Holding(holding) if holding.version != wire::VERSION => {
                    return Err(Error::SupervisorVersion {
                        found: holding.version,
                        supported: wire::VERSION,
                    });
                }
                Notice::Holding(holding) => {
                    self.parts.housekeeper.supervisor = holding.pid;
                    ledger.supervisor_arrived(holding.tasks);
                    self.await_upgrade(!holding.can_contain);
                    self.supervisor.send(Request::Reachable(self.session.is_some()));
                    (self.greeting, self.supervisor_tries) = (false, 0);
                    self.backoff.reset();
                }
                Notice::Upgraded(()) => self.await_upgrade(false),
                Notice::Started(started) => ledger.started(&started),
                Notice::Ended(end) => ledger.ended(&end),
                Notice::Returned(launch) => ledger.returned(clock::now(), launch),
                Notice::Leaving(()) => ledger.take_back_unread(clock::now()),
                Notice::Stuck(id) => self.parts.housekeeper.stuck(id, &self.parts.conditions),
                Notice::Wrote(id) => self.reads.wake(&id, ledger.has_ended(&id)),
            }
        }
        Ok(())
    }

    async fn replace_supervisor(&mut self, cause: io::Error) -> Result<(), Error> {
        self.parts.ledger.supervisor_left();
        // Otherwise it may just have been on its way out, having had neither agent nor tasks.
        if !std::mem::replace(&mut self.greeting, true) {
            warn!("lost the supervisor: {cause}; starting another");
        }
        self.supervisor_tries += 1;
        if self.supervisor_tries >= SUPERVISOR_TRIES {
            return Err(self.parts.supervisor_error(cause));
        }
        sleep(self.backoff.next_delay()).await;
        let supervisor = Client::connect(&self.parts.launcher.dir, self.parts.hello.clone()).await;
        self.supervisor = supervisor.map_err(|cause| self.parts.supervisor_error(cause))?;
        Ok(())
    }

    /// Carries out the ledger's effects, and starts a commit if one is due.
    fn act(&mut self) {
        self.executors.act(&mut self.parts.ledger);
        let Effects { updates, requests, discard } = take(&mut self.parts.ledger.effects);
        requests.into_iter().for_each(|request| self.supervisor.send(request));
        for status in updates {
            debug!(task = %status.task, state = %status.state, message = ?status.message);
            self.follow_with_checks(&status);
            if status.state.is_ended() {
                self.reads.wake(status.task.as_str(), Some(true));
            }
            if let Some(session) = &self.session {
                let _ = session.reports.send(Report::Update(status).into());
            }
        }
        for task in discard {
            let _ = self.parts.remover.send(task);
        }

        if self.identity_changed || self.parts.ledger.has_changes() {
            let now = Instant::now();
            let due = *self.commit_due.get_or_insert(now + UNHURRIED);
            let urgent = self.identity_changed || self.parts.ledger.launch_waits();
            if self.commit.is_none() && (urgent || due <= now) {
                self.begin_commit();
            }
        }
    }

    /// One at a time: what changes during a sync goes into the next.
    fn begin_commit(&mut self) {
        let mut batch = Batch::new();
        if take(&mut self.identity_changed) {
            state::put_identity(&mut batch, &self.parts.identity);
        }
        self.parts.user_principals.put_changes(&mut batch);
        for (id, record) in self.parts.ledger.take_changes() {
            state::put_task(&mut batch, &id, record);
        }
        let store = self.parts.store.clone();
        self.commit = Some(tokio::task::spawn_blocking(move || store.commit(batch)));
        self.commit_due = None;
    }

    async fn close(mut self, mut save: bool, store_has_failed: bool) {
        self.session = None;
        // Once for the commit under way, and once for what has changed since.
        for _ in 0..2 {
            if save && self.commit.is_none() && self.parts.ledger.has_changes() {
                self.begin_commit();
            }
            if self.commit.is_some() {
                match finish(&mut self.commit).await {
                    Ok(()) => self.parts.ledger.committed(),
                    Err(error) => {
                        warn!("{error}");
                        save = false;
                    }
                }
            }
        }
        for request in take(&mut self.parts.ledger.effects.requests) {
            self.supervisor.send(request);
        }
        let will_exit = self.parts.hello.embedded || !self.parts.ledger.has_live_tasks();
        let goodbye = async {
            self.supervisor.hang_up().await;
            if will_exit {
                self.supervisor.exited().await;
            }
        };
        if timeout(SUPERVISOR_EXIT, goodbye).await.is_err() {
            warn!("the supervisor is still busy, and is left to finish by itself");
        }
        if let Err(error) = crate::runtime::cgroups::leave_leaf() {
            warn!("{error}");
        }
        if store_has_failed || !state::can_sync(&self.parts.store) {
            // sled panics if its last sync fails, and that would hide the real cause.
            std::mem::forget(self.parts.store.clone());
        }
    }
}

impl Parts {
    fn register(&self) -> Register {
        let mut info = self.info.clone();
        if info.containment.one_principal_per_user {
            info.containment.user_principals = self.user_principals.known.clone();
        }
        Register {
            info,
            instance: self.instance.clone(),
            membership: self.identity.membership.clone(),
            tasks: self.ledger.held(),
            condition: self.conditions.current(),
        }
    }

    fn supervisor_error(&self, cause: io::Error) -> Error {
        Error::Supervisor { cause, log: self.launcher.dir.supervisor_log() }
    }
}

async fn finish(
    commit: &mut Option<JoinHandle<Result<(), allot_store::Error>>>,
) -> Result<(), Error> {
    let Some(running) = commit else { return pending().await };
    let result = running.await;
    *commit = None;
    Ok(result??)
}

async fn until(moment: Option<Instant>) {
    match moment {
        Some(moment) => sleep_until(moment).await,
        None => pending().await,
    }
}
