//! Turns the master's assignment into a launch for the supervisor: the task's user, environment,
//! limits and containment on this machine.

pub(crate) mod containment;
mod environment;
mod files;
pub(crate) mod host_mounts;
mod image;
mod image_user;
pub(crate) mod secrets;
pub(crate) mod user_principals;
mod volumes;

use std::collections::BTreeMap;
use std::sync::Arc;

use allot_model::agent::{AgentInfo, Assignment};
use allot_model::{
    Enforcement, FrameworkName, Outcome, Probe, Quantities, Reason, Resources, TaskKind, TaskSpec,
    output_path,
};

use self::containment::ContainmentSettings;
use self::image::{ImageTask, InImage};
use crate::daemon::gateway::{Environment, Gateway, GatewayLaunch};
use crate::formats::{Containment, HealthRecord, Launch, Limits, RunOptions};
use crate::host::devices;
use crate::host::users::{User, Users};
use crate::image::LocalImage;
use crate::sandbox::data_dir::{DataDir, SECRETS, in_image};
use crate::sandbox::sandboxes;
use crate::sandbox::space::MIN_OUTPUT;
use crate::tasks::{LaunchPlan, Rejection, check_task};

pub(crate) const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The most `ALLOT_PORTn` variables. A task with a whole range would overflow its environment.
const PORT_VARIABLES: usize = allot_model::limits::PORTS_BY_COUNT as usize;

pub(crate) struct Launcher {
    pub dir: DataDir,
    pub users: Arc<Users>,
    pub enforces: Enforcement,
    pub max_processes: u64,
    /// The kinds of device that the agent has.
    pub device_kinds: Vec<allot_model::ResourceName>,
    pub max_output: u64,
    /// The agent's credentials. Tasks are told to trust the same master as the agent does.
    pub master: allot_proto::Credentials,
    pub master_addresses: secrets::MasterAddresses,
    /// The gateway, and what it is told about the agent.
    pub gateway: Option<(Arc<dyn Gateway>, AgentInfo)>,
    pub embedded: bool,
    /// `None` if tasks are not contained.
    pub containment_settings: Option<ContainmentSettings>,
}

impl Launcher {
    /// `image` is the task's image, if it has one.
    pub fn plan(
        &self,
        assignment: Assignment,
        image: Option<&LocalImage>,
    ) -> Result<LaunchPlan, Rejection> {
        let mut containment = self.containment_settings.as_ref().map(|it| it.plan(&assignment));
        volumes::add_binds(&assignment, containment.as_mut())?;
        let Assignment { task, framework, resources, overhead, secrets, origin, .. } = assignment;
        check_task(&task, self.enforces)?;
        if task.cpu_cap && !self.enforces.cpus {
            let why = "the task asks for a CPU cap, and this agent has no cgroups that limit cpus";
            return Err(Rejection::agent_fault(why));
        }
        let host_sandbox = self.dir.sandbox(task.id.as_str()).to_string_lossy().into_owned();
        let sandbox = if image.is_some() { in_image::SANDBOX.into() } else { host_sandbox.clone() };
        let executor_secret = (task.kind == TaskKind::Executor).then(crate::host::random_id);
        let api = self.api_environment(&task, &framework, &sandbox, executor_secret.as_deref())?;
        let user = self.user_for(&task)?;
        let image = self.plan_mounts(&task, &resources, user, image, containment.as_mut())?;

        // The environment has three layers: the agent's defaults, the task's own variables, and
        // those that the task may not change.
        let mut own = api.defaults;
        own.extend(image.iter().flat_map(|image| image.env.clone()));
        own.extend(task.command.env.clone());
        let mut env = self.default_environment(&sandbox, image.is_none().then_some(user));
        // An executor's allocation grows with its tasks, and its environment cannot follow.
        if task.kind != TaskKind::Executor {
            env.extend(environment::thread_counts(resources.amounts(), &own));
        }
        let has_private_temp =
            image.is_some() || containment.as_ref().is_some_and(|it| it.cell.has_private_temp);
        // A `TMPDIR` that the user cannot reach would be worse than none.
        let is_unreachable = |user| self.dir.obstacle_for(user).is_some();
        let has_temp_dir = !has_private_temp
            && !own.contains_key("TMPDIR")
            && !user.credentials.as_ref().is_some_and(is_unreachable);
        let temp_link = sandboxes::temp_link(&self.dir, task.id.as_str()).filter(|_| has_temp_dir);
        let temp_link = temp_link.map(|link| link.to_string_lossy().into_owned());
        if has_private_temp && image.is_none() {
            env.insert("TMPDIR".into(), "/tmp".into());
        } else if has_temp_dir {
            let path = format!("{sandbox}/{}", sandboxes::TEMP_DIR);
            env.insert("TMPDIR".into(), temp_link.clone().unwrap_or(path));
        }
        env.extend(own);
        // These come last, because the task's own variables may be a copy of another task's.
        env.insert("ALLOT_TASK_ID".into(), task.id.to_string());
        env.insert("ALLOT_SANDBOX".into(), sandbox);
        if let Some(image) = &image {
            env.insert("ALLOT_HOST_SANDBOX".into(), host_sandbox);
            image.add_drivers_to(&mut env);
        }
        if task.secrets.iter().any(|secret| secret.variable.is_none()) {
            let on_host = self.dir.root().join(SECRETS).to_string_lossy().into_owned();
            let dir = if image.is_some() { in_image::SECRETS.into() } else { on_host };
            env.insert("ALLOT_SECRETS".into(), dir);
        }
        env.extend(environment::allocation(resources.amounts()));
        env.extend(api.fixed);
        for (index, port) in resources.ports().iter().take(PORT_VARIABLES).enumerate() {
            env.insert(format!("ALLOT_PORT{index}"), port.to_string());
        }
        let nodes = self.containment_settings.as_ref().map(|it| &*it.nodes);
        env.extend(devices::variables(&self.device_kinds, &resources, nodes));

        // Overhead raises a limit, but does not create one where the task asks for none.
        let limit = |of: fn(&Quantities) -> u64| match of(resources.amounts()) {
            0 => 0,
            own => own.saturating_add(of(&overhead)),
        };
        let disk_bytes = limit(Quantities::disk_bytes);
        // Output counts toward the task's disk, and there are two streams.
        let output_bytes = match disk_bytes {
            0 => self.max_output,
            disk => self.max_output.min(MIN_OUTPUT.max(disk / 2)),
        };
        let mut launch = Launch {
            files: None,
            output_path: output_path::of_task(&task, &framework)
                .map_err(|why| Rejection::bad_command(why.to_string()))?,
            id: task.id.to_string(),
            argv: image.as_ref().map_or(&task.command.argv, |it| &it.argv).clone(),
            program: task.command.program.clone(),
            env: env.iter().map(|(name, value)| format!("{name}={value}")).collect(),
            cwd: image.as_ref().map_or(&task.command.cwd, |it| &it.cwd).clone(),
            user: image.as_ref().map_or(&user.credentials, |it| &it.user).clone(),
            user_name: user.name.clone(),
            executor_secret,
            secret_env: Vec::new(),
            has_input_pipe: task.stdin == allot_model::Stdin::Pipe,
            terminal: allot_proto::write_stdin(task.stdin).1,
            has_temp_dir,
            temp_link,
            keeps_attributes: self.embedded,
            limits: Limits {
                cpu_millis: resources.amounts().cpu_millis().saturating_add(overhead.cpu_millis()),
                cpu_cap: task.cpu_cap,
                mem_bytes: Some(limit(Quantities::mem_bytes)).filter(|&bytes| bytes > 0),
                processes: self.max_processes,
            },
            options: RunOptions {
                grace_millis: task.grace.as_millis() as u64,
                time_limit_millis: task.time_limit.map(|limit| limit.as_millis() as u64),
                output_bytes: Some(output_bytes),
                disk_bytes,
                backpressure: task.backpressure,
                cpu_cap: task.cpu_cap,
                contained: containment.is_some(),
                cannot_write_files: false,
                in_image: image.is_some(),
                stop_signal: image.and_then(|it| it.stop_signal),
            },
            containment,
        };
        secrets::add(&mut launch, &task.secrets, &secrets, &self.master_addresses)?;
        let owner = origin.as_ref().and_then(|it| it.principal.as_ref());
        launch.files = files::plan(&task, owner, &launch, resources.amounts().disk_bytes());
        let health = health_record(&task, &launch, &resources);
        Ok(LaunchPlan { launch, health })
    }

    /// Adds the task's image and its mounts of host paths to `containment`.
    fn plan_mounts(
        &self,
        task: &TaskSpec,
        resources: &Resources,
        user: &User,
        local: Option<&LocalImage>,
        containment: Option<&mut Containment>,
    ) -> Result<Option<InImage>, Rejection> {
        let Some((settings, containment)) = self.containment_settings.as_ref().zip(containment)
        else {
            if task.needs().images || task.needs().mounts {
                let why =
                    "the task needs an image or mounts, and this agent does not contain tasks";
                return Err(Rejection::agent_fault(why));
            }
            return Ok(None);
        };
        let user = user.credentials.as_ref();
        let is_for_root = user.is_none_or(|user| user.uid == 0);
        containment.binds.extend(settings.allowed_mounts.binds(&task.mounts, is_for_root)?);
        let Some(image) = &task.image else { return Ok(None) };
        let local = local.ok_or_else(|| Rejection::agent_fault("its image has not been pulled"))?;
        let task = ImageTask { task, image, local, resources, user, users: &self.users };
        InImage::plan(task, &self.dir, &settings.cdi_dirs, containment).map(Some)
    }

    pub fn user_for(&self, task: &TaskSpec) -> Result<&User, Rejection> {
        let is_ignored = task.policy().user_is_preference && self.users.is_fixed();
        let wanted = task.command.user.as_deref().filter(|_| !is_ignored);
        self.users.choose(wanted).map_err(|why| {
            // The master placed the task before it heard that the user was removed.
            if self.users.knows(wanted) {
                Rejection::agent_fault(why)
            } else {
                Rejection::bad_command(why)
            }
        })
    }

    /// `user` is `None` in an image, where the host's names for users mean nothing.
    fn default_environment(&self, sandbox: &str, user: Option<&User>) -> BTreeMap<String, String> {
        let mut env = BTreeMap::from([("PATH".into(), PATH.into())]);
        if let Some(User { name, .. }) = user {
            let defaults = [("HOME", sandbox), ("USER", name), ("LOGNAME", name)];
            env.extend(defaults.map(|(name, value)| (name.into(), value.into())));
        }
        let master_user = self.master.master_user_for_tasks();
        env.extend(master_user.map(|it| (allot_proto::MASTER_USER_VARIABLE.into(), it)));
        env
    }

    /// The variables that belong to the API through which the task was launched.
    fn api_environment(
        &self,
        task: &TaskSpec,
        framework: &FrameworkName,
        sandbox: &str,
        executor_secret: Option<&str>,
    ) -> Result<Environment, Rejection> {
        let Some(names) = &task.gateway else {
            let mut native = Environment::default();
            if let Some(secret) = executor_secret {
                let on_host = self.dir.executor_socket().to_string_lossy().into_owned();
                let socket =
                    if task.image.is_some() { in_image::EXECUTOR_SOCKET.into() } else { on_host };
                native.fixed.insert("ALLOT_EXECUTOR_SOCKET".into(), socket);
                native.fixed.insert("ALLOT_EXECUTOR_SECRET".into(), secret.into());
            }
            return Ok(native);
        };
        let Some((gateway, agent)) = &self.gateway else {
            return Err(Rejection::agent_fault("this agent runs only tasks of Allot's own API"));
        };
        let launch = GatewayLaunch { agent, task, names, framework, sandbox, executor_secret };
        gateway
            .environment(&launch)
            .map_err(|why| Rejection::new(Outcome::Failed, Reason::LaunchFailed, why))
    }
}

fn health_record(
    task: &TaskSpec,
    launch: &Launch,
    resources: &Resources,
) -> Option<Box<HealthRecord>> {
    let check = task.health.as_ref()?;
    let port = |index: u32| resources.ports().iter().nth(index as usize).map(u32::from);
    let mut health = Box::new(HealthRecord {
        interval_millis: check.interval.as_millis() as u64,
        timeout_millis: check.timeout.as_millis() as u64,
        start_period_millis: check.start_period.as_millis() as u64,
        max_failures: check.max_failures,
        ..HealthRecord::default()
    });
    match &check.probe {
        Probe::Command(argv) => {
            health.argv = argv.clone();
            health.env = launch.env.clone();
            health.has_secrets = !task.secrets.is_empty();
            let variables = task.secrets.iter().filter_map(|it| it.variable.clone());
            health.secret_variables = variables.collect();
        }
        Probe::Http { port_index, path, .. } => {
            health.port = port(*port_index)?;
            health.http_path = Some(path.clone());
        }
        Probe::Tcp { port_index, .. } => health.port = port(*port_index)?,
        _ => return None,
    }
    Some(health)
}

#[cfg(test)]
mod tests {
    use allot_model::Command;

    use super::*;

    fn plan(change: impl FnOnce(&mut TaskSpec)) -> Result<Launch, Rejection> {
        let resources: Resources = "cpus:1;ports:[80,443]".parse().unwrap();
        let mut task =
            TaskSpec::new("t".parse().unwrap(), resources.clone(), Command::new(["true"]));
        change(&mut task);
        let dir = DataDir::at("/data".into());
        let enforces = "cpus".parse().unwrap();
        let launcher = Launcher {
            dir,
            users: Users::own(false).into(),
            enforces,
            max_processes: 10,
            max_output: 10,
            device_kinds: Vec::new(),
            master: allot_proto::Credentials::none(),
            master_addresses: Default::default(),
            gateway: None,
            embedded: false,
            containment_settings: None,
        };
        launcher
            .plan(
                Assignment {
                    volumes: Vec::new(),
                    task,
                    framework: "f".parse().unwrap(),
                    resources,
                    overhead: Default::default(),
                    secrets: Default::default(),
                    origin: None,
                },
                None,
            )
            .map(|plan| plan.launch)
    }

    #[test]
    fn a_task_may_replace_the_defaults_but_not_what_names_it() {
        let own = [("PATH", "/opt"), ("ALLOT_SANDBOX", "/x")].map(|(k, v)| (k.into(), v.into()));
        let env = plan(|task| task.command.env = own.into()).unwrap().env;
        for variable in ["PATH=/opt", "ALLOT_SANDBOX=/data/sandboxes/t", "ALLOT_PORT1=443"] {
            assert!(env.iter().any(|found| found == variable), "{variable} in {env:?}");
        }
    }

    #[test]
    fn an_executor_gets_no_thread_counts() {
        let has_counts = |kind| {
            let env = plan(|task| task.kind = kind).unwrap().env;
            env.iter().any(|variable| variable.starts_with("OMP_NUM_THREADS="))
        };
        assert!(has_counts(TaskKind::default()) && !has_counts(TaskKind::Executor));
    }

    #[test]
    fn a_limit_that_is_not_enforced_and_a_user_who_is_not_permitted_are_refused() {
        let refusal = plan(|task| task.requires = "cpus,mem".parse().unwrap()).unwrap_err();
        assert_eq!(refusal.outcome, Outcome::Dropped);
        assert!(refusal.message.contains("limits on mem,"), "{refusal:?}");

        let refusal = plan(|task| task.command.user = Some("some-stranger".into())).unwrap_err();
        assert_eq!((refusal.reason, refusal.exit_code), (Reason::LaunchFailed, Some(126)));
    }
}
