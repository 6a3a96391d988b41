//! Turns the master's assignment into what the supervisor needs, or refuses it.

use std::collections::BTreeMap;

use allot_model::agent::Assignment;
use allot_model::{Enforcement, Outcome, Quantities, Reason, TaskKind, TaskSpec};

use crate::host::devices;
use crate::host::users::Users;
use crate::runtime::cgroups::Limits;
use crate::runtime::health::Health;
use crate::runtime::supervisor::wire::{Launch, Terms};
use crate::sandbox::data_dir::DataDir;
use crate::sandbox::fetch::Files;
use crate::sandbox::sandboxes;
use crate::sandbox::space::LEAST_OUTPUT;
use crate::tasks::containing::Containing;
use crate::tasks::environment;

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// A task that holds a whole range of ports would otherwise overflow its environment.
const PORT_VARIABLES: usize = allot_model::limits::PORTS_BY_COUNT as usize;

pub(crate) struct Launcher {
    pub dir: DataDir,
    pub users: Users,
    pub enforces: Enforcement,
    pub max_processes: u64,
    /// The kinds of device that the agent has.
    pub device_kinds: Vec<allot_model::ResourceName>,
    pub max_output: u64,
    /// Tasks trust the master that the agent has trusted with these.
    pub master: allot_proto::Credentials,
    pub mesos: super::mesos_setting::Setting,
    pub embedded: bool,
    /// `None` if tasks are not contained.
    pub containing: Option<Containing>,
}

/// The end of a task that is never started.
#[derive(Debug)]
pub(crate) struct Rejection {
    pub outcome: Outcome,
    pub reason: Reason,
    pub message: String,
    pub exit_code: Option<i32>,
}

impl Rejection {
    pub fn new(outcome: Outcome, reason: Reason, message: impl Into<String>) -> Self {
        Self { outcome, reason, message: message.into(), exit_code: None }
    }
}

/// What holds for every task, whoever runs it.
pub(crate) fn check(task: &TaskSpec, enforces: Enforcement) -> Result<(), Rejection> {
    task.validate()
        .map_err(|why| Rejection::new(Outcome::Failed, Reason::InvalidTask, why.to_string()))?;
    let missing = task.requires.missing_from(enforces);
    if !missing.is_empty() {
        let why =
            format!("the task requires limits on {missing}, which this agent does not enforce");
        return Err(Rejection::new(Outcome::Dropped, Reason::AgentFault, why));
    }
    Ok(())
}

impl Launcher {
    pub fn plan(&self, assignment: Assignment) -> Result<Launch, Rejection> {
        let containment = self.containing.as_ref().map(|it| it.plan(&assignment));
        let Assignment { task, framework, resources, overhead, .. } = assignment;
        check(&task, self.enforces)?;
        if task.cpu_cap && !self.enforces.cpus {
            let why = "the task asks for a CPU cap, and this agent has no cgroups that limit cpus";
            return Err(Rejection::new(Outcome::Dropped, Reason::AgentFault, why));
        }
        self.mesos.check(&task)?;
        let is_heeded = !task.policy().user_is_preference || !self.users.is_fixed();
        let wanted = task.command.user.as_deref().filter(|_| is_heeded);
        let user = self.users.choose(wanted).map_err(|why| Rejection {
            exit_code: Some(126),
            ..Rejection::new(Outcome::Failed, Reason::LaunchFailed, why)
        })?;

        let sandbox = self.dir.sandbox(task.id.as_str()).to_string_lossy().into_owned();
        let defaults =
            [("PATH", PATH), ("HOME", &sandbox), ("USER", &user.name), ("LOGNAME", &user.name)];
        let mut env: BTreeMap<String, String> =
            defaults.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        let master_user = self.master.master_user_for_tasks();
        env.extend(master_user.map(|it| (allot_proto::MASTER_USER_VARIABLE.into(), it)));
        let executor_secret = (task.kind == TaskKind::Executor).then(crate::host::random_id);
        let mesos = self.mesos.variables(&task, &framework, &sandbox, executor_secret.as_deref());
        let mut own =
            task.gateway.as_ref().map(|_| self.mesos.defaults.clone()).unwrap_or_default();
        let TaskSpec { id, kind, gateway, template: task, .. } = task;
        own.extend(task.command.env);
        // An executor's allocation grows with its tasks, and its environment cannot.
        if kind != TaskKind::Executor {
            env.extend(environment::thread_counts(resources.amounts(), &own));
        }
        // A `TMPDIR` that the user cannot reach would be worse than none.
        let is_barred = |user| self.dir.obstacle_for(user).is_some();
        let has_private_temp = containment.as_ref().is_some_and(|it| it.cell.has_private_temp);
        env.extend(has_private_temp.then(|| ("TMPDIR".into(), "/tmp".into())));
        let has_temp_dir = !has_private_temp
            && !own.contains_key("TMPDIR")
            && !user.credentials.as_ref().is_some_and(is_barred);
        let temp_link = sandboxes::temp_link(&self.dir, id.as_str()).filter(|_| has_temp_dir);
        let temp_link = temp_link.map(|link| link.to_string_lossy().into_owned());
        if has_temp_dir {
            let path = format!("{sandbox}/{}", sandboxes::TEMP_DIR);
            env.insert("TMPDIR".into(), temp_link.clone().unwrap_or(path));
        }
        env.extend(own);
        // After the task's own, which may be a copy of another task's.
        env.insert("ALLOT_TASK_ID".into(), id.to_string());
        env.insert("ALLOT_SANDBOX".into(), sandbox);
        env.extend(environment::allocation(resources.amounts()));
        env.extend(mesos.into_iter().map(|(name, value)| (name.into(), value)));
        if let Some(secret) = executor_secret.as_ref().filter(|_| gateway.is_none()) {
            let socket = self.dir.executor_socket();
            env.insert("ALLOT_EXECUTOR_SOCKET".into(), socket.to_string_lossy().into_owned());
            env.insert("ALLOT_EXECUTOR_SECRET".into(), secret.clone());
        }
        for (index, port) in resources.ports().iter().take(PORT_VARIABLES).enumerate() {
            env.insert(format!("ALLOT_PORT{index}"), port.to_string());
        }
        let nodes = self.containing.as_ref().map(|it| &*it.nodes);
        env.extend(devices::variables(&self.device_kinds, &resources, nodes));

        // Overhead widens a limit. It makes none where the task asks for none.
        let limit = |of: fn(&Quantities) -> u64| match of(resources.amounts()) {
            0 => 0,
            own => own.saturating_add(of(&overhead)),
        };
        let disk_bytes = limit(Quantities::disk_bytes);
        // Output counts toward the task's disk, and there are two streams.
        let output_bytes = match disk_bytes {
            0 => self.max_output,
            disk => self.max_output.min(LEAST_OUTPUT.max(disk / 2)),
        };
        let mut launch = Launch {
            files: Files::plan(&task.files, resources.amounts().disk_bytes()),
            health: None,
            id: id.to_string(),
            argv: task.command.argv,
            program: task.command.program,
            env: env.iter().map(|(name, value)| format!("{name}={value}")).collect(),
            cwd: task.command.cwd,
            user: user.credentials.clone(),
            user_name: user.name.clone(),
            executor_secret,
            has_temp_dir,
            temp_link,
            keeps_attributes: self.embedded,
            limits: Limits {
                cpu_millis: resources.amounts().cpu_millis().saturating_add(overhead.cpu_millis()),
                cpu_cap: task.cpu_cap,
                mem_bytes: Some(limit(Quantities::mem_bytes)).filter(|&bytes| bytes > 0),
                processes: self.max_processes,
            },
            terms: Terms {
                grace_millis: task.grace.as_millis() as u64,
                time_limit_millis: task.time_limit.map(|limit| limit.as_millis() as u64),
                output_bytes: Some(output_bytes),
                disk_bytes,
                backpressure: task.backpressure,
                cpu_cap: task.cpu_cap,
                contained: containment.is_some(),
            },
            containment,
        };
        let health = task.health.and_then(|check| Health::plan(&check, &launch, &resources));
        launch.health = health.map(Box::new);
        Ok(launch)
    }
}

#[cfg(test)]
mod tests {
    use allot_model::{Command, Resources};

    use super::*;

    fn plan(change: impl FnOnce(&mut TaskSpec)) -> Result<Launch, Rejection> {
        let resources: Resources = "cpus:1;ports:[80,443]".parse().unwrap();
        let mut task =
            TaskSpec::new("t".parse().unwrap(), resources.clone(), Command::new(["true"]));
        change(&mut task);
        let (dir, enforces) = (DataDir::at("/data".into()), "cpus".parse().unwrap());
        let launcher = Launcher {
            dir,
            users: Users::own(false),
            enforces,
            max_processes: 10,
            max_output: 10,
            device_kinds: Vec::new(),
            master: allot_proto::Credentials::none(),
            mesos: Default::default(),
            embedded: false,
            containing: None,
        };
        launcher.plan(Assignment {
            task,
            framework: "f".parse().unwrap(),
            resources,
            overhead: Default::default(),
            origin: None,
        })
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
