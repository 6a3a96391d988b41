//! The description of a task, as a program builds it.

use std::sync::Arc;
use std::time::Duration;

use allot_model::{
    AgentId, Command, Constraint, DemandKey, Enforcement, File, HealthCheck, Image, Mount,
    Resources, RoleName, SecretRef, Stdin, TaskId, TaskSpec, TaskTemplate, limits,
};

use crate::executors::Runner;
use crate::requirements::Requirements;

/// A command to run, with its resources and settings.
///
/// Clones share their data, so to make many tasks, build one and clone it. Giving a clone its own
/// [`id`](Self::id), [`name`](Self::name) or [`env`](Self::env) does not copy the shared data.
///
/// ```
/// # fn main() -> Result<(), allot_sdk::Invalid> {
/// let render = allot_sdk::Task::command(["render", "--fast"]).resources("cpus:2;mem:1GiB".parse()?);
/// let frames = (0..100).map(|frame| render.clone().env("FRAME", frame.to_string()));
/// # assert_eq!(frames.count(), 100);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Task {
    pub(crate) common: Arc<Common>,
    pub(crate) id: Option<TaskId>,
    pub(crate) name: String,
    /// Variables that were set while `common` was shared. They override those in `common`.
    env: Vec<(String, String)>,
    pub(crate) avoid: Vec<AgentId>,
}

/// Removes duplicates, and keeps as many agents as a demand can avoid.
pub(crate) fn distinct_agents(agents: impl IntoIterator<Item = AgentId>) -> Vec<AgentId> {
    let mut distinct = Vec::new();
    for agent in agents {
        if distinct.len() < limits::AVOIDED_AGENTS && !distinct.contains(&agent) {
            distinct.push(agent);
        }
    }
    distinct
}

#[derive(Clone, Debug)]
pub(crate) struct Common {
    pub(crate) requirements: Requirements,
    pub(crate) runner: Runner,
    pub(crate) demand: Option<DemandKey>,
    pub(crate) requeue: bool,
    template: TaskTemplate,
}

impl Common {
    /// Copies into `requirements` the parts of the template that decide where the task can run.
    /// Tasks that differ in those parts need separate demands.
    fn update_requirements(&mut self) {
        let TaskTemplate {
            resources,
            command,
            grace: _,
            requires,
            labels: _,
            cpu_cap,
            time_limit: _,
            checkpoints: _,
            backpressure: _,
            health: _,
            files: _,
            image,
            mounts: _,
            secrets: _,
            stdin: _,
            output: _,
        } = &self.template;
        self.requirements.needs = self.template.needs();
        self.requirements.image = image.as_ref().map(|image| image.cache_name().into());
        self.requirements.volumes = self.template.volumes();
        self.requirements.resources.clone_from(resources);
        self.requirements.user = command.user.as_deref().map(Into::into);
        self.requirements.requires = *requires;
        self.requirements.requires.cpus |= cpu_cap;
    }
}

impl Task {
    /// A task that runs a program with its arguments, on 1 cpu and 512 MiB. No shell is involved,
    /// and a program without a `/` is looked up in the task's `PATH`.
    pub fn command(argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::from_template(TaskTemplate::new(
            TaskTemplate::default_resources(),
            Command::new(argv),
        ))
    }

    /// A task that the agent runs as `template` describes.
    #[doc(hidden)]
    pub fn from_template(template: TaskTemplate) -> Self {
        let mut common = Common {
            requirements: Requirements::default(),
            runner: Runner::default(),
            demand: None,
            requeue: true,
            template,
        };
        common.update_requirements();
        Self {
            common: Arc::new(common),
            id: None,
            name: String::new(),
            env: Vec::new(),
            avoid: Vec::new(),
        }
    }

    /// Sets the id, which must be unique in the cluster. By default the SDK generates one.
    ///
    /// An id starts at most once, so a restarted program can safely submit a task again if it is
    /// unsure whether it did. Ids that end in `.rerun-` and a number are reserved for the SDK.
    pub fn id(mut self, id: TaskId) -> Self {
        self.id = Some(id);
        self
    }

    /// Converts a task's id in the cluster to the id that its events carry. The two differ once the
    /// SDK has run the task again.
    pub fn first_id(id: &TaskId) -> TaskId {
        crate::state::split_attempt(id).0
    }

    /// Sets a name for listings. It need not be unique.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// Replaces all of the task's resources, as in `"cpus:0.5;mem:1GiB;ports:2".parse()?`.
    pub fn resources(self, resources: Resources) -> Self {
        self.edit(|template| template.resources = resources)
    }

    /// Sets one environment variable.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        match Arc::get_mut(&mut self.common) {
            Some(common) if self.env.is_empty() => {
                common.template.command.env.insert(name.into(), value.into());
            }
            _ => self.env.push((name.into(), value.into())),
        }
        self
    }

    /// Sets the working directory. The default is the task's sandbox, and a relative path starts
    /// there.
    pub fn cwd(self, directory: impl Into<String>) -> Self {
        self.edit(|template| template.command.cwd = Some(directory.into()))
    }

    /// Runs the task as this Unix user. A submitted task waits for an agent that permits the user.
    /// The default is the token's first task user, or else the agent's default user.
    pub fn user(self, user: impl Into<String>) -> Self {
        self.edit(|template| template.command.user = Some(user.into()))
    }

    /// Makes a submitted task prefer agents other than these. Only the first 16 count. For a retry,
    /// pass the `avoid` of [`Event::TaskEnded`](crate::Event::TaskEnded). Like [`id`](Self::id),
    /// this does not copy the shared data.
    pub fn avoid(mut self, agents: impl IntoIterator<Item = AgentId>) -> Self {
        self.avoid = distinct_agents(agents);
        self
    }

    /// Sets what a submitted task does when the only free agents are those where it, or tasks of
    /// its kind, have failed. By default it waits for another agent. Pass false for a service that
    /// must be back at once. Among queued tasks of one kind, the setting of the first applies to
    /// all.
    pub fn wait_for_other_agents(self, waits: bool) -> Self {
        self.change(|common| common.requirements.never_waits = !waits)
    }

    /// Sets the time between SIGTERM and SIGKILL. The default is 30 seconds.
    pub fn grace(self, grace: Duration) -> Self {
        self.edit(|template| template.grace = grace)
    }

    /// Makes the task's cpus a hard limit. By default they are a weight, and the task can also use
    /// idle CPU time. A capped task runs only on an agent that enforces `cpus`.
    pub fn cpu_cap(self, capped: bool) -> Self {
        self.edit(|template| template.cpu_cap = capped)
    }

    /// Kills the task once it has run this long. It then fails with
    /// [`Reason::TimeLimit`](crate::Reason::TimeLimit).
    pub fn time_limit(self, limit: Duration) -> Self {
        self.edit(|template| template.time_limit = Some(limit))
    }

    /// Declares that the task loses little if it is stopped and run again, because it saves its
    /// progress or has none to save. The master may then revoke it for another role's fair share,
    /// however long it has run. On an [executor](Self::executor), this applies to all its tasks.
    pub fn checkpoints(self, checkpoints: bool) -> Self {
        self.edit(|template| template.checkpoints = checkpoints)
    }

    /// Makes the task's writes wait for a slow [`OutputReader`](crate::OutputReader::backpressure),
    /// as they would on a pipe. By default, a task that writes faster than it is read loses its
    /// oldest output.
    pub fn backpressure(self, backpressure: bool) -> Self {
        self.edit(|template| template.backpressure = backpressure)
    }

    /// Sets a health check, which the agent runs while the task does. Each change of its result is
    /// an [`Event::HealthChanged`](crate::Event::HealthChanged).
    pub fn health(self, check: HealthCheck) -> Self {
        self.edit(|template| template.health = Some(check.into()))
    }

    /// Puts a file into the sandbox before the task starts. A task may have 64, with 256 KiB of
    /// [content](crate::Source::Content) in all. Clones and queued tasks share that content.
    /// For a directory or a larger file, see [`Content`](crate::Content).
    pub fn file(self, file: File) -> Self {
        self.edit(|template| template.files.push(file))
    }

    /// Also appends the task's stdout and stderr to a file, as the task's user. The path is absolute,
    /// and on the agent, so it should be on shared storage. `{task}` in it stands for the task's id,
    /// `{name}` for the framework's name, and `{index}` for the variable `ALLOT_TASK_INDEX`.
    ///
    /// If a write fails, the task fails with [`Reason::OutputFailed`](crate::Reason::OutputFailed)
    /// once its command has ended.
    pub fn output(self, path: impl Into<String>) -> Self {
        self.edit(|template| template.output = Some(path.into()))
    }

    /// Runs the task in a container image, as in `.image("redis:7")`. The task's command replaces
    /// the image's, and follows its entrypoint. With an empty command, the image's own runs.
    ///
    /// Each agent resolves a tag by itself. To give many tasks the same bytes, pass the task to
    /// [`Operator::pin_image`](crate::Operator::pin_image) before you clone it.
    pub fn image(self, image: impl Into<Image>) -> Self {
        self.edit(|template| template.image = Some(Box::new(image.into())))
    }

    /// Mounts a volume or a path of the host, as in `.mount(Mount::volume("db", "/data"))`.
    pub fn mount(self, mount: Mount) -> Self {
        self.edit(|template| template.mounts.push(mount))
    }

    /// Gives the task one of its owner's secrets, as a file or as a variable.
    pub fn secret(self, secret: SecretRef) -> Self {
        self.edit(|template| template.secrets.push(secret))
    }

    /// Sets where the task's standard input comes from. The default is `/dev/null`. Write to a pipe
    /// or a terminal with [`Operator::input`](crate::Operator::input).
    pub fn stdin(self, stdin: Stdin) -> Self {
        self.edit(|template| template.stdin = stdin)
    }

    /// Runs the task only on an agent that enforces these limits.
    pub fn require(self, limits: Enforcement) -> Self {
        self.edit(|template| template.requires = limits)
    }

    /// Adds a constraint on where the task runs, as in `"max 1 per hostname".parse()?`. A task can
    /// have 16.
    ///
    /// `max N per` and `spread over` count the framework's live tasks of the same kind, including
    /// those submitted by an earlier instance. Tasks are of the same kind if they have the same
    /// resources, role, priority, required limits, constraints and [`group`](Self::group).
    ///
    /// A task launched on an [`Offer`](crate::Offer) fails as invalid if the agent does not meet
    /// its constraints. It also fails if it has a `max N per` or `spread over` constraint that its
    /// declared demand lacks.
    pub fn constraint(self, constraint: Constraint) -> Self {
        self.change(|common| common.requirements.constrain(constraint))
    }

    /// Puts a submitted task in a named group. [Constraints](Self::constraint) count each group
    /// separately, so two services with the same resources can each have `max 1 per hostname`. The
    /// name follows the rules for ids, and has at most 200 bytes.
    pub fn group(self, name: impl Into<String>) -> Self {
        self.change(|common| common.requirements.group = Some(name.into()))
    }

    /// Adds a label, which listings show.
    pub fn label(self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.edit(|template| drop(template.labels.insert(name.into(), value.into())))
    }

    /// Runs a submitted task in this role of the framework, instead of its first role. A task
    /// launched on an [`Offer`](crate::Offer) always runs in the offer's role.
    pub fn role(self, role: RoleName) -> Self {
        self.change(|common| common.requirements.role = Some(role))
    }

    /// Among a framework's submitted tasks in one role, a higher priority starts first. The
    /// default is 0.
    pub fn priority(self, priority: i32) -> Self {
        self.change(|common| common.requirements.priority = priority)
    }

    /// Names the declared demand whose count is lowered when this task is launched on an
    /// [`Offer`](crate::Offer). By default the SDK picks the demand that matches the task's
    /// resources, among those for which the offer has slots. A task that uses an open offer beyond
    /// its slots lowers no demand.
    pub fn demand(self, key: DemandKey) -> Self {
        self.change(|common| common.demand = Some(key))
    }

    /// Sets whether a [submitted](crate::Framework::submit) task is queued again when it is
    /// revoked. The default is true. If false, the task ends as
    /// [`Revoked`](crate::Outcome::Revoked).
    pub fn requeue(self, requeue: bool) -> Self {
        self.change(|common| common.requeue = requeue)
    }

    /// The question whose answer pins the task's image, if it has one.
    #[doc(hidden)]
    pub fn resolve_request(&self) -> Option<crate::api::ResolveImageRequest> {
        let Common { template, requirements, .. } = &*self.common;
        Some(crate::api::ResolveImageRequest {
            image: Some(template.image.as_deref()?.clone().into()),
            user: template.command.user.clone(),
            constraints: requirements.constraints.iter().cloned().map(Into::into).collect(),
        })
    }

    pub(crate) fn with_image_digest(self, digest: String) -> Self {
        self.edit(|template| {
            if let Some(image) = &mut template.image {
                image.digest = Some(digest);
            }
        })
    }

    pub(crate) fn change(mut self, change: impl FnOnce(&mut Common)) -> Self {
        change(Arc::make_mut(&mut self.common));
        self
    }

    fn edit(self, edit: impl FnOnce(&mut TaskTemplate)) -> Self {
        self.change(|common| {
            edit(&mut common.template);
            common.update_requirements();
        })
    }

    pub(crate) fn spec(&self, id: TaskId) -> TaskSpec {
        let mut spec = TaskSpec::from_template(id, self.common.template.clone());
        spec.name.clone_from(&self.name);
        spec.kind = self.common.runner.kind(&spec.id);
        spec.command.env.extend(self.env.iter().cloned());
        spec.requires = self.common.requirements.requires;
        spec
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cpu_cap_needs_an_agent_that_enforces_cpus() {
        let capped = Task::command(["true"]).cpu_cap(true).require("mem".parse().unwrap());
        assert_eq!(capped.common.requirements.requires, "cpus,mem".parse().unwrap());
        assert_eq!(capped.cpu_cap(false).common.requirements.requires, "mem".parse().unwrap());
    }

    #[test]
    fn a_clones_variables_are_its_own_and_the_last_one_set_wins() {
        let value = |task: &Task| task.spec("t".parse().unwrap()).command.env["A"].clone();
        let original = Task::command(["true"]).env("A", "1");
        let clone = original.clone().env("A", "2");
        assert!(Arc::ptr_eq(&original.common, &clone.common));
        assert_eq!([value(&original), value(&clone)], ["1", "2"]);
        drop(original);
        assert_eq!(value(&clone.env("A", "3")), "3");
    }
}
