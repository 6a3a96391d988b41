//! The description of a task, as a program builds it.

use std::sync::Arc;
use std::time::Duration;

use allot_model::{
    AgentId, Command, Constraint, DemandKey, Enforcement, File, HealthCheck, Resources, RoleName,
    TaskId, TaskSpec, TaskTemplate, limits,
};

use crate::executors::Runner;
use crate::requirements::Requirements;

/// A command to run, and what it needs.
///
/// Clones share what they have in common, so build one task and clone it to make many. Giving a
/// clone its own [`id`](Self::id), [`name`](Self::name) or [`env`](Self::env) copies nothing.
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
    /// Set while `common` was shared. These win over its variables.
    env: Vec<(String, String)>,
    pub(crate) avoid: Vec<AgentId>,
}

/// The first few, each once.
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
    /// Copies into `requirements` the parts of the template that decide where the task can run. Tasks
    /// that differ in those parts need separate demands.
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
        } = &self.template;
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

    /// Chooses the id, which must be unique in the cluster. Without this, the SDK makes one.
    ///
    /// An id starts at most once, so a restarted program may submit again what it is unsure of.
    /// Ids that end in `.rerun-` and a number are the SDK's own.
    pub fn id(mut self, id: TaskId) -> Self {
        self.id = Some(id);
        self
    }

    /// The id that events carry, given a task's id in the cluster. They differ once the SDK has
    /// run the task again.
    pub fn first_id(id: &TaskId) -> TaskId {
        crate::state::first_attempt_id(id)
    }

    /// Sets a name for listings. It need not be unique.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// Replaces all that the task needs, as in `"cpus:0.5;mem:1GiB;ports:2".parse()?`.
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

    /// Sets the working directory. The default is the sandbox, where a relative path also starts.
    pub fn cwd(self, directory: impl Into<String>) -> Self {
        self.edit(|template| template.command.cwd = Some(directory.into()))
    }

    /// Runs as this user. A submitted task waits for an agent that permits it. The default is the
    /// token's first task user, or else the agent's.
    pub fn user(self, user: impl Into<String>) -> Self {
        self.edit(|template| template.command.user = Some(user.into()))
    }

    /// Makes a submitted task prefer other agents than these, of which the first 16 count. For a
    /// retry, pass the `avoid` of [`Event::TaskEnded`](crate::Event::TaskEnded). Like
    /// [`id`](Self::id), this copies nothing.
    pub fn avoid(mut self, agents: impl IntoIterator<Item = AgentId>) -> Self {
        self.avoid = distinct_agents(agents);
        self
    }

    /// Whether a submitted task rather waits for a busy agent than goes where it, or its kind, has
    /// failed. By default it does. Turn this off for a service, which must be back at once. Tasks
    /// of one kind that wait together follow the first.
    pub fn wait_for_other_agents(self, waits: bool) -> Self {
        self.change(|common| common.requirements.never_waits = !waits)
    }

    /// Sets the time between SIGTERM and SIGKILL. The default is 30 seconds.
    pub fn grace(self, grace: Duration) -> Self {
        self.edit(|template| template.grace = grace)
    }

    /// Makes the task's cpus a hard cap. Without this they are a weight, and it may use what is
    /// idle. A capped task runs only on an agent that enforces `cpus`.
    pub fn cpu_cap(self, capped: bool) -> Self {
        self.edit(|template| template.cpu_cap = capped)
    }

    /// Kills the task once it has run this long. It then fails with
    /// [`Reason::TimeLimit`](crate::Reason::TimeLimit).
    pub fn time_limit(self, limit: Duration) -> Self {
        self.edit(|template| template.time_limit = Some(limit))
    }

    /// Declares that the task loses little if it is stopped and run again, because it saves its
    /// progress or has none to save. It may then be revoked for a fair share however long it has
    /// run. On an [executor](Self::executor), this covers its tasks.
    pub fn checkpoints(self, checkpoints: bool) -> Self {
        self.edit(|template| template.checkpoints = checkpoints)
    }

    /// Has the task wait for an [`OutputReader`](crate::OutputReader::backpressure), as it would on
    /// a pipe. Without this, a task that writes faster than it is read loses its oldest output.
    pub fn backpressure(self, backpressure: bool) -> Self {
        self.edit(|template| template.backpressure = backpressure)
    }

    /// Has the agent probe the task while it runs. Each new verdict is an
    /// [`Event::HealthChanged`](crate::Event::HealthChanged).
    pub fn health(self, check: HealthCheck) -> Self {
        self.edit(|template| template.health = Some(check.into()))
    }

    /// Puts a file into the sandbox before the task starts. A task may have 64, with 256 KiB of
    /// [content](crate::Source::Content) in all. Clones and queued tasks share that content.
    pub fn file(self, file: File) -> Self {
        self.edit(|template| template.files.push(file))
    }

    /// Runs only on an agent that enforces these limits.
    pub fn require(self, limits: Enforcement) -> Self {
        self.edit(|template| template.requires = limits)
    }

    /// Adds a condition on where the task runs, as in `"max 1 per hostname".parse()?`. A task may
    /// have 16.
    ///
    /// `max N per` and `spread over` count the framework's live tasks of the same kind: those
    /// submitted with the same resources, role, priority, required limits, constraints and
    /// [`group`](Self::group), by this instance or an earlier one.
    ///
    /// A task launched on an [`Offer`](crate::Offer) fails as invalid if the agent does not meet
    /// its constraints, or if its declared demand lacks one of them that counts tasks.
    pub fn constraint(self, constraint: Constraint) -> Self {
        self.change(|common| common.requirements.constrain(constraint))
    }

    /// Makes submitted tasks a kind of their own, so that the [constraints](Self::constraint) of
    /// two services with the same needs count apart. The name is written like an id, in at most
    /// 200 bytes.
    pub fn group(self, name: impl Into<String>) -> Self {
        self.change(|common| common.requirements.group = Some(name.into()))
    }

    /// Adds a label, which listings show.
    pub fn label(self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.edit(|template| drop(template.labels.insert(name.into(), value.into())))
    }

    /// Charges a submitted task to this one of the framework's roles, and not to its first. A task
    /// launched on an [`Offer`](crate::Offer) is charged to the offer's role.
    pub fn role(self, role: RoleName) -> Self {
        self.change(|common| common.requirements.role = Some(role))
    }

    /// Among a framework's submitted tasks in one role, a higher priority starts first. The
    /// default is 0.
    pub fn priority(self, priority: i32) -> Self {
        self.change(|common| common.requirements.priority = priority)
    }

    /// Names the declared demand that launching this task on an [`Offer`](crate::Offer) lowers.
    /// Without this, it is the demand of the task's shape among those that the offer is meant for.
    /// What an open offer holds beyond its slots is meant for none.
    pub fn demand(self, key: DemandKey) -> Self {
        self.change(|common| common.demand = Some(key))
    }

    /// Whether [`submit`](crate::Framework::submit) queues the task again when it is revoked, as
    /// it does by default. If not, the task ends as [`Revoked`](crate::Outcome::Revoked).
    pub fn requeue(self, requeue: bool) -> Self {
        self.change(|common| common.requeue = requeue)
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
