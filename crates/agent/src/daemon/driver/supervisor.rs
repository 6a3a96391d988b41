//! The driver's inputs from the supervisor, and replacing a supervisor that has gone away.

use std::io;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tracing::warn;

use super::{Components, Driver};
use crate::Error;
use crate::daemon::health::launches::is_probe;
use crate::formats::{Cause, Notice, Request};
use crate::host::clock;
use crate::runtime::supervisor::client::Client;
use crate::runtime::supervisor::framing::VERSION;

/// The agent gives up when this many supervisors in a row have failed to answer.
const MAX_FAILURES: u32 = 6;
const HELLO_TIMEOUT: Duration = Duration::from_secs(60);

impl Driver {
    pub(super) async fn await_task_list(&mut self) -> Result<(), Error> {
        while self.awaits_task_list {
            let Ok(notices) = timeout(HELLO_TIMEOUT, self.supervisor.exchange()).await else {
                let cause = io::Error::other("it is running, but does not answer");
                return Err(self.components.supervisor_error(cause));
            };
            self.on_notices(notices).await?;
        }
        Ok(())
    }

    pub(super) async fn on_notices(
        &mut self,
        notices: io::Result<Vec<Notice>>,
    ) -> Result<(), Error> {
        match notices {
            Ok(notices) => notices.into_iter().try_for_each(|notice| self.on_notice(notice)),
            Err(cause) => self.replace_supervisor(cause).await,
        }
    }

    /// Does the daemon's own part, and passes the notice on to the table.
    fn on_notice(&mut self, notice: Notice) -> Result<(), Error> {
        let Components { table, housekeeper, conditions, images, .. } = &mut self.components;
        match &notice {
            Notice::TaskList(list) if list.version != VERSION => {
                return Err(Error::SupervisorVersion { found: list.version, supported: VERSION });
            }
            Notice::TaskList(list) => {
                housekeeper.supervisor = list.pid;
                self.launch_monitor.supervisor_connected();
                self.set_awaits_upgrade(!list.is_current);
                self.supervisor.send(Request::MasterConnected(self.session.is_some()));
                self.awaits_task_list = false;
                self.calls.are_answered = list.is_current;
                self.supervisor_failures = 0;
                self.supervisor_backoff.reset();
            }
            Notice::Upgraded(()) => {
                self.set_awaits_upgrade(false);
                self.calls.are_answered = true;
            }
            Notice::Answer(answer) => self.calls.on_answer(answer.clone()),
            // A probe is the agent's own task, and has no record in the table.
            Notice::Ended(end) if is_probe(&end.id) && table.has_ended(&end.id).is_none() => {
                self.launch_monitor.probe_ended(end);
                self.supervisor.send(Request::Forget(end.id.clone()));
                table.effects.discard.extend(end.id.parse());
                return Ok(());
            }
            Notice::Ended(end) => {
                self.launch_monitor.task_ended(end);
                if end.cause() == Cause::Fault {
                    images.content.distrust_entries_of(&end.id);
                }
            }
            Notice::Stuck(id) => housekeeper.stuck(id.clone(), conditions),
            Notice::Wrote(id) => self.reads.wake(id, table.has_ended(id)),
            Notice::Started(_) | Notice::Returned(_) | Notice::Exiting(()) => {}
        }
        self.components.table.on_notice(clock::now(), notice);
        Ok(())
    }

    /// A supervisor from an earlier release upgrades itself as soon as no task is starting. Until
    /// then it would ignore parts of a launch, so the agent must not send it any.
    fn set_awaits_upgrade(&mut self, is_outdated: bool) {
        let why = "the supervisor is from an earlier release, and has not upgraded yet";
        self.components.conditions.set_aside("supervisor", is_outdated.then(|| why.into()));
    }

    async fn replace_supervisor(&mut self, cause: io::Error) -> Result<(), Error> {
        self.components.table.supervisor_disconnected();
        self.calls.supervisor_disconnected();
        self.interactive.supervisor_disconnected();
        // One that never answered may simply have been exiting, with no agent and no tasks.
        if !std::mem::replace(&mut self.awaits_task_list, true) {
            warn!("lost the supervisor: {cause}; starting another");
        }
        self.supervisor_failures += 1;
        if self.supervisor_failures >= MAX_FAILURES {
            return Err(self.components.supervisor_error(cause));
        }
        sleep(self.supervisor_backoff.next_delay()).await;
        self.supervisor = self.components.connect_to_supervisor().await?;
        Ok(())
    }
}

impl Components {
    pub(super) async fn connect_to_supervisor(&self) -> Result<Client, Error> {
        let client = Client::connect(&self.launcher.dir, self.hello.clone()).await;
        client.map_err(|cause| self.supervisor_error(cause))
    }

    fn supervisor_error(&self, cause: io::Error) -> Error {
        Error::Supervisor { cause, log: self.launcher.dir.supervisor_log() }
    }
}
