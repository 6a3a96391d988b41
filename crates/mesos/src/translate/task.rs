//! Converts Mesos tasks and executors to Allot's task specifications.

use std::time::Duration;

use allot_model::{
    Command, File, GatewayTask, HealthCheck, Invalid, Probe, ResourceName, Resources, Source,
    TaskId, TaskKind, TaskPolicy, TaskSpec, limits,
};

use super::{resources, unsupported};
use crate::json;
use crate::wire::{
    self, CheckType, CommandInfo, ContainerInfo, ContainerType, Description, ExecutorInfo,
    FrameworkInfo, Labels, TaskInfo,
};

const KILL_GRACE: Duration = Duration::from_secs(3);
const SHUTDOWN_GRACE: Duration = Duration::from_secs(5);
const ID_CHARACTERS: usize = 255;
const UNPACKED: [&str; 8] =
    [".tar", ".tgz", ".tar.gz", ".tbz2", ".tar.bz2", ".txz", ".tar.xz", ".zip"];
/// Mesos unpacks these too, and Allot cannot.
const NOT_UNPACKED: [&str; 1] = [".gz"];

/// Converts the tasks and executors of one framework.
pub struct Launcher<'a> {
    pub framework: &'a FrameworkInfo,
    /// The user for a command that names none.
    pub user: Option<&'a str>,
}

/// Reduces any text to characters that may start an Allot id or name.
pub fn slug(text: &str) -> String {
    let words = text.split(|it: char| !it.is_ascii_alphanumeric() && it != '_');
    let mut slug = words.filter(|it| !it.is_empty()).collect::<Vec<_>>().join("-");
    slug.truncate(40);
    if slug.is_empty() { "mesos".into() } else { slug }
}

pub fn checked_id<'a>(what: &str, id: &'a str) -> Result<&'a str, Invalid> {
    let is_odd = |it: char| it.is_control() || matches!(it, '/' | '\\');
    if matches!(id, "" | "." | "..") || id.chars().count() > ID_CHARACTERS || id.contains(is_odd) {
        let why = "use 1 to 255 characters, with no slash, backslash or control character";
        return Err(Invalid::value(what, id, why));
    }
    Ok(id)
}

/// Makes an Allot task id. Those must be unique, and Mesos ids need not be, so it appends 16 random
/// hexadecimal digits.
fn fresh_id(what: &str, id: &str) -> Result<TaskId, Invalid> {
    let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
    format!("{}-{:016x}", slug(checked_id(what, id)?), high ^ low).parse()
}

impl Launcher<'_> {
    pub fn command(&self, task: &TaskInfo, resources: Resources) -> Result<TaskSpec, Invalid> {
        let command =
            task.command.as_ref().ok_or_else(|| Invalid::new("the task has no command"))?;
        let description =
            Description { framework: Some(self.framework.clone()), ..Description::default() };
        let mut spec = common(task, resources, &task.task_id.value, &description)?;
        if task.check.is_some() {
            return Err(unsupported("general checks; use health_check"));
        }
        self.set_command(&mut spec, command)?;
        if let Some(check) = &task.health_check {
            spec.health = Some(Box::new(health(check, &spec.resources)?));
        }
        spec.cpu_cap = task.limits.get("cpus").is_some_and(|it| it.value.is_finite());
        spec.validate().map(|()| spec)
    }

    pub fn executor(&self, info: &ExecutorInfo, resources: Resources) -> Result<TaskSpec, Invalid> {
        let id = &info.executor_id.value;
        let command =
            info.command.as_ref().ok_or_else(|| Invalid::new("the executor has no command"))?;
        check_container(info.container.as_ref())?;
        let mut spec = TaskSpec::new(fresh_id("executor id", id)?, resources, Command::default());
        let description = Description {
            framework: Some(self.framework.clone()),
            executor: Some(info.clone()),
            ..Description::default()
        };
        let name = info.name.as_ref().unwrap_or(id);
        describe(&mut spec, name, info.labels.as_ref(), ("", id), &description);
        spec.kind = TaskKind::Executor;
        spec.grace =
            info.shutdown_grace_period.map_or(SHUTDOWN_GRACE, |it| it.span().min(limits::GRACE));
        self.set_command(&mut spec, command)?;
        spec.validate().map(|()| spec)
    }

    fn set_command(&self, spec: &mut TaskSpec, info: &CommandInfo) -> Result<(), Invalid> {
        spec.command = Command::new(argv(info)?);
        if info.shell == Some(false) && !info.arguments.is_empty() {
            spec.command.argv.clone_from(&info.arguments);
            spec.command.program.clone_from(&info.value);
        }
        spec.command.user =
            info.user.as_deref().or(self.user).filter(|it| !it.is_empty()).map(Into::into);
        spec.command.env = variables(info)?.into_iter().collect();
        spec.files = info.uris.iter().map(file).collect::<Result<_, _>>()?;
        Ok(())
    }
}

/// A task for the custom executor that the API calls `executor_id`.
pub fn in_executor(
    task: &TaskInfo,
    resources: Resources,
    (executor, executor_id): (TaskId, &str),
    group_size: Option<u32>,
) -> Result<TaskSpec, Invalid> {
    let bare = TaskInfo { executor: None, ..task.clone() };
    let description = Description { task: Some(bare), group_size, ..Description::default() };
    let mut spec = common(task, resources, executor_id, &description)?;
    spec.kind = TaskKind::InExecutor { executor, data: Default::default() };
    spec.validate().map(|()| spec)
}

fn common(
    task: &TaskInfo,
    resources: Resources,
    executor_id: &str,
    description: &Description,
) -> Result<TaskSpec, Invalid> {
    check_container(task.container.as_ref())?;
    for (name, limit) in &task.limits {
        let name: ResourceName = name.parse()?;
        let is_uncapped = name == ResourceName::Cpus && limit.value == f64::INFINITY;
        if !is_uncapped
            && resources::amount(&name, limit.value) != Ok(resources.amounts().get(&name))
        {
            return Err(unsupported(&format!("limit on {name} other than what the task asks for")));
        }
    }
    let id = &task.task_id.value;
    let mut spec = TaskSpec::new(fresh_id("task id", id)?, resources, Command::default());
    describe(&mut spec, &task.name, task.labels.as_ref(), (id, executor_id), description);
    let grace = task.kill_policy.as_ref().and_then(|it| it.grace_period);
    spec.grace = grace.map_or(KILL_GRACE, |it| it.span());
    spec.time_limit = task.max_completion_time.map(|it| it.span());
    Ok(spec)
}

fn describe(
    spec: &mut TaskSpec,
    name: &str,
    labels: Option<&Labels>,
    (task_id, executor_id): (&str, &str),
    description: &Description,
) {
    spec.name = name.replace(char::is_control, " ");
    spec.name.truncate(spec.name.floor_char_boundary(limits::NAME_BYTES));
    let labels = labels.into_iter().flat_map(|it| &it.labels);
    spec.labels = labels.map(|it| (it.key.clone(), it.value.clone().unwrap_or_default())).collect();
    let policy = TaskPolicy {
        // Mesos frameworks fill their offers completely, and leave nothing for overhead.
        overcommits_overhead: true,
        // A Mesos framework must name a user, and most name root.
        user_is_preference: true,
        allows_empty_executor: true,
    };
    spec.gateway = Some(Box::new(GatewayTask {
        task_id: task_id.into(),
        executor_id: executor_id.into(),
        group: String::new(),
        annotation: json::write(description).into(),
        policy,
    }));
}

/// How the framework described an executor. Empty for a native one.
pub fn executor_info(spec: &TaskSpec) -> ExecutorInfo {
    let description = spec.gateway.as_ref().and_then(|it| json::read(&it.annotation).ok());
    description.and_then(|it: Description| it.executor).unwrap_or_default()
}

pub fn check_container(container: Option<&ContainerInfo>) -> Result<(), Invalid> {
    let Some(it) = container else { return Ok(()) };
    let asked = [
        (
            it.r#type == ContainerType::Docker || it.docker.is_some(),
            "container images, and no Docker",
        ),
        (it.mesos.as_ref().is_some_and(|it| it.image.is_some()), "container images"),
        (!it.volumes.is_empty(), "container volumes"),
        (it.network_infos.iter().any(|it| it.name.is_some()), "named container networks"),
        (it.hostname.is_some(), "hostname for a container"),
        (it.linux_info.is_some(), "linux_info for a container"),
        (it.rlimit_info.is_some(), "rlimit_info for a container"),
        (it.tty_info.is_some(), "terminal for a container"),
    ];
    asked
        .into_iter()
        .find(|(is_asked, _)| *is_asked)
        .map_or(Ok(()), |(_, what)| Err(unsupported(what)))
}

/// The command line, starting with the program.
fn argv(info: &CommandInfo) -> Result<Vec<String>, Invalid> {
    let value = info.value.clone().filter(|it| !it.is_empty());
    let value = value.ok_or_else(|| Invalid::new("the command has no value"))?;
    Ok(match info.shell {
        Some(false) => [value].into_iter().chain(info.arguments.iter().skip(1).cloned()).collect(),
        _ => vec!["/bin/sh".into(), "-c".into(), value],
    })
}

fn variables(info: &CommandInfo) -> Result<Vec<(String, String)>, Invalid> {
    let read = |it: &wire::Variable| match it.secret {
        Some(_) => Err(unsupported("secrets; give the variable a value")),
        None => Ok((it.name.clone(), it.value.clone().unwrap_or_default())),
    };
    info.environment.iter().flat_map(|it| &it.variables).map(read).collect()
}

fn file(uri: &wire::Uri) -> Result<File, Invalid> {
    let value = uri.value.strip_prefix("file://").unwrap_or(&uri.value);
    let (source, path) = match value.split_once("://") {
        None => (Source::AgentPath(value.into()), value),
        Some(("http" | "https", rest)) => {
            (Source::Url(value.into()), rest.split(['?', '#']).next().unwrap_or(rest))
        }
        Some((scheme, _)) => {
            return Err(unsupported(&format!("way to fetch {scheme:.20}:// addresses")));
        }
    };
    let name = uri.output_file.as_deref().or(path.rsplit('/').next()).unwrap_or_default();
    let executable = uri.executable == Some(true);
    let ends_in = |endings: &[&'static str]| {
        let is_extracted = !executable && uri.extract != Some(false);
        endings.iter().copied().find(|it| is_extracted && name.ends_with(it))
    };
    let unpack = ends_in(&UNPACKED).is_some();
    if let Some(ending) = ends_in(&NOT_UNPACKED).filter(|_| !unpack) {
        return Err(unsupported(&format!("way to unpack {ending} files; set extract to false")));
    }
    let mut file = File::new(if unpack { "." } else { name }, source);
    file.unpack = unpack;
    file.executable = executable;
    Ok(file)
}

fn health(check: &wire::HealthCheck, resources: &Resources) -> Result<HealthCheck, Invalid> {
    let port_index = |port: u32| {
        let index = resources.ports().iter().position(|it| u32::from(it) == port);
        let why = || {
            unsupported(&format!(
                "health check of a port that is not among the task's resources, as {port} is not"
            ))
        };
        index.map(|it| it as u32).ok_or_else(why)
    };
    let is = |kind| check.r#type.is_none_or(|it| it == kind);
    let probe = match check {
        wire::HealthCheck { command: Some(command), .. } if is(CheckType::Command) => {
            if command.user.is_some() || !command.uris.is_empty() {
                return Err(unsupported(
                    "user or uris for a health check, which runs as its task does",
                ));
            }
            let set =
                variables(command)?.into_iter().map(|(name, value)| format!("{name}={value}"));
            let env = ["/usr/bin/env".to_string(), "--".into()].into_iter().chain(set);
            Probe::Command(env.chain(argv(command)?).collect())
        }
        wire::HealthCheck { http: Some(http), .. } if is(CheckType::Http) => {
            if http.scheme.as_ref().is_some_and(|it| it != "http") {
                return Err(unsupported("health checks over HTTPS"));
            }
            let path =
                format!("/{}", http.path.as_deref().unwrap_or_default().trim_start_matches('/'));
            Probe::http(port_index(http.port)?, path)
        }
        wire::HealthCheck { tcp: Some(tcp), .. } if is(CheckType::Tcp) => {
            Probe::tcp(port_index(tcp.port)?)
        }
        _ => {
            return Err(Invalid::new(
                "the health check lacks the command, http or tcp that its type requires",
            ));
        }
    };
    let span = |seconds: Option<f64>, usual| wire::at_most_a_year(seconds.unwrap_or(usual));
    let period =
        |seconds, usual| span(seconds, usual).clamp(Duration::from_millis(100), limits::GRACE);
    let mut health = HealthCheck::new(probe);
    health.interval = period(check.interval_seconds, 10.0);
    // In Mesos, a timeout of zero means no timeout.
    health.timeout =
        period(check.timeout_seconds.map(|it| if it == 0.0 { f64::INFINITY } else { it }), 20.0);
    // Mesos counts both the delay and the grace period from the launch.
    let start_period = span(check.delay_seconds, 15.0).max(span(check.grace_period_seconds, 10.0));
    health.start_period = start_period.min(limits::GRACE);
    health.max_failures = check.consecutive_failures.unwrap_or(3);
    Ok(health)
}
