//! The driver's inputs from the master: registration, orders, and reads that the master relays.

use allot_model::agent::{Assignment, Order, Register, Report, TaskUsers};
use allot_model::{ClusterId, Epoch};
use allot_proto::v1::{self, relayed_request};
use tonic::Code;

use super::{Components, Driver};
use crate::daemon::images::Prepared;
use crate::daemon::launch::secrets::MasterAddresses;
use crate::daemon::link::{self, Event, Session};
use crate::formats::{ReaderPosition, Request};
use crate::host::clock;
use crate::sandbox::browse::Refused;
use crate::sandbox::reads;
use crate::tasks::Rejection;

impl Driver {
    pub(super) fn on_link_event(&mut self, event: Event) {
        match event {
            Event::Dialled(reply) => {
                if self.session.take().is_some() {
                    self.supervisor.send(Request::MasterConnected(false));
                }
                self.components.images.forget_launches();
                self.interactive.master_disconnected();
                let register = self.components.register();
                self.registered_condition = register.condition.clone();
                self.has_unreported_users = false;
                let _ = reply.send(register);
            }
            Event::Registered { cluster, epoch, addresses, session, reply } => {
                let members = self.components.identity.masters.clone();
                self.components.launcher.master_addresses =
                    MasterAddresses { dialled: addresses, members };
                let _ = reply.send(self.on_registered(cluster, epoch, session));
            }
            Event::Masters(masters) => {
                self.components.launcher.master_addresses.members.clone_from(&masters);
                self.components.identity.masters = masters;
                self.identity_changed = true;
            }
            Event::Order(Order::Message(message)) => {
                self.executors.deliver(&mut self.components.table, message);
            }
            Event::Order(Order::Volume(volume)) => {
                self.components.images.update_volume(&volume);
                self.components.volumes.on_order(*volume);
            }
            Event::Order(order) => self.on_order(order),
            Event::Request(v1::RelayedRequest { id, request }) => {
                if let Err((code, message)) = self.begin_read(id, request)
                    && let Some(session) = &self.session
                {
                    let _ =
                        session.reports.send(link::report_of(reads::refusal(id, code, message)));
                }
            }
        }
    }

    fn on_registered(
        &mut self,
        cluster: ClusterId,
        epoch: Epoch,
        session: Session,
    ) -> Result<(), String> {
        self.identity_changed |= self.components.identity.join(cluster, epoch)?;
        self.components.table.registered();
        self.components.images.registered();
        self.components.volumes.registered();
        self.session = Some(session);
        self.supervisor.send(Request::MasterConnected(true));
        if self.components.conditions.current() != self.registered_condition {
            self.report_condition();
        }
        self.report_users();
        self.registered.send_replace(true);
        Ok(())
    }

    pub(super) fn on_users_changed(&mut self) {
        let Components { current_users, launcher, info, .. } = &mut self.components;
        launcher.users = current_users.borrow_and_update().clone();
        info.task_users = launcher.users.reported();
        if !info.containment.contained {
            info.containment.default_user.clone_from(&launcher.users.default);
        }
        self.has_unreported_users = true;
        self.report_users();
    }

    fn report_users(&mut self) {
        if let Some(session) = &self.session
            && std::mem::take(&mut self.has_unreported_users)
        {
            let info = &self.components.info;
            let names = info.task_users.clone();
            let users = TaskUsers { names, default: info.containment.default_user.clone() };
            let _ = session.reports.send(Report::TaskUsers(users).into());
        }
    }

    pub(super) fn report_condition(&self) {
        if let Some(session) = &self.session {
            let _ = session
                .reports
                .send(Report::Condition(self.components.conditions.current()).into());
        }
    }

    pub(super) fn apply_order(&mut self, order: Order, image: Prepared) {
        let cached = image.as_ref().ok().cloned().flatten();
        let Components { table, launcher, conditions, info, user_principals, images, .. } =
            &mut self.components;
        let plan = |assignment: Assignment| {
            // The launch was already on its way when the agent was set aside.
            if let Some(why) = conditions.why_set_aside() {
                return Err(Rejection::agent_fault(format!("the agent is set aside: {why}")));
            }
            let principal = assignment.origin.as_ref().and_then(|it| it.principal.clone());
            let id = assignment.task.id.clone();
            let mut plan = launcher.plan(assignment, image?.as_ref().map(|it| &it.image))?;
            if let Some(principal) = principal {
                let exclusive = info.containment.one_principal_per_user;
                user_principals.claim(&plan.launch.user_name, &principal, exclusive)?;
            }
            if let Some(files) = &mut plan.launch.files {
                images.content.admit_downloads(files, &id);
            }
            Ok(plan)
        };
        let launched = match &order {
            Order::Launch(it) => Some((it.task.id.clone(), it.task.executor().is_some())),
            _ => None,
        };
        table.on_order(clock::now(), order, plan);
        // A read of the output may have arrived first. A task in an executor will never have any.
        if let Some((id, is_in_executor)) = launched {
            cached.inspect(|it| table.set_image_tree(&id, &it.tree));
            let has_ended = if is_in_executor { Some(true) } else { table.has_ended(id.as_str()) };
            self.reads.launched(id.as_str(), table.tenant_of_files(id.as_str()), has_ended);
        }
    }

    /// Starts to answer a read in the background. An error is the answer, to be sent at once.
    fn begin_read(
        &mut self,
        id: u64,
        request: Option<relayed_request::Request>,
    ) -> Result<(), Refused> {
        let Some(session) = &self.session else { return Ok(()) };
        let answers = session.answers.clone();
        match request {
            Some(relayed_request::Request::ReadUsage(_)) => {
                let Components { table, housekeeper, .. } = &self.components;
                self.usage_reads.begin(id, table, &housekeeper.sizes(), answers)
            }
            Some(relayed_request::Request::ReadOutput(read)) => {
                self.require_own_files(&read.task_id, &read.tenant)?;
                let is_waiting = self.components.images.is_waiting(&read.task_id);
                let has_ended = self.components.table.has_ended(&read.task_id);
                if read.backpressure && has_ended == Some(false) {
                    self.components.table.request(Request::ReaderPosition(ReaderPosition {
                        id: read.task_id.clone(),
                        stdout: read.stdout_offset,
                        stderr: read.stderr_offset,
                    }));
                }
                self.reads.begin(id, read, has_ended.or(is_waiting.then_some(false)), answers)
            }
            Some(relayed_request::Request::ReadFile(read)) => {
                self.require_own_files(&read.task_id, &read.tenant)?;
                self.browser.begin(id, read, answers)
            }
            Some(relayed_request::Request::ResolveImage(request)) => {
                let Components { images, launcher, .. } = &self.components;
                self.resolves.begin(id, request, &images.cache, launcher, answers)
            }
            Some(request) => {
                let Components { table, launcher, .. } = &self.components;
                self.interactive.begin(id, request, (table, launcher), answers)
            }
            None => {
                let why = "the agent is too old for this request; upgrade it";
                Err((Code::Unimplemented, why.into()))
            }
        }
    }

    fn require_own_files(&self, task: &str, tenant: &str) -> Result<(), Refused> {
        let table = &self.components.table;
        reads::check_tenant(task, tenant, table.tenant_of_files(task).map(|it| &**it))?;
        let Some(executor) = table.executor_of(task) else { return Ok(()) };
        let why = format!(
            "task {task} has no output or sandbox of its own; read those of its executor, {executor}"
        );
        Err((Code::InvalidArgument, why))
    }
}

impl Components {
    fn register(&self) -> Register {
        let mut info = self.info.clone();
        if info.containment.one_principal_per_user {
            info.containment.user_principals = self.user_principals.known.clone();
        }
        Register {
            info,
            instance: self.instance.clone(),
            membership: self.identity.membership.clone(),
            tasks: self.table.held_tasks(),
            volumes: self.volumes.held(),
            condition: self.conditions.current(),
        }
    }
}
