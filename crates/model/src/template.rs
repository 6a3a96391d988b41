//! The one description of a task, which the SDK, `allot run`, jobs and the master all hold whole.
//!
//! Whatever must consider every field destructures the template without `..`, here and in other
//! crates. So after a field is added, the compiler lists each place that has to decide about it.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::time::Duration;

use crate::units::{MIB, format_size, format_size_rounded};
use crate::{
    Command, ContentId, Enforcement, Features, File, HealthCheck, Image, Invalid, Mount,
    ResourceName, Resources, SecretRef, Stdin, limits, output_path,
};

/// What a task runs, what it needs and how it is supervised. Many tasks can share one template. A
/// [`TaskSpec`](crate::TaskSpec) adds what identifies one of them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TaskTemplate {
    /// What the task needs. Ports and devices given by count are picked from the offer.
    pub resources: Resources,
    /// What to run.
    pub command: Command,
    /// The time between SIGTERM and SIGKILL.
    pub grace: Duration,
    /// The task is refused on an agent that does not enforce these limits.
    pub requires: Enforcement,
    /// Names and values of the framework's choosing, shown in listings.
    pub labels: BTreeMap<String, String>,
    /// Whether its cpus are a hard cap, and not only a weight.
    pub cpu_cap: bool,
    /// After running this long it is killed, and has failed.
    pub time_limit: Option<Duration>,
    /// Whether it loses little if it is stopped and run again. It may then be revoked for a fair
    /// share however long it has run. On an executor, this covers its tasks.
    pub checkpoints: bool,
    /// Whether it waits for the reader of its output, as it would on a pipe.
    pub backpressure: bool,
    /// How the agent tells whether it is healthy.
    pub health: Option<Box<HealthCheck>>,
    /// Put into its sandbox before it starts, in order.
    pub files: Vec<File>,
    /// The container image that it runs in. Without one, it sees the host's files.
    pub image: Option<Box<Image>>,
    /// Its volumes, and the paths of the host that it mounts.
    pub mounts: Vec<Mount>,
    /// The secrets that it gets. Their values are never part of a template.
    pub secrets: Vec<SecretRef>,
    /// Where its standard input comes from.
    pub stdin: Stdin,
    /// An absolute path on the agent, to which its stdout and stderr are also appended. It may have
    /// placeholders, such as `{index}`.
    pub output: Option<String>,
}

/// The value of one of a template's [settings](TaskTemplate::settings).
pub enum Setting<'a> {
    /// Text that anyone who may list the task may see.
    Public(String),
    /// It may be secret or large, so it is compared and never shown.
    Private(&'a dyn Debug),
}

impl PartialEq for Setting<'_> {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Public(own), Self::Public(other)) => own == other,
            (Self::Private(own), Self::Private(other)) => {
                format!("{own:?}") == format!("{other:?}")
            }
            _ => false,
        }
    }
}

impl TaskTemplate {
    /// The grace period of a task that states none.
    pub const DEFAULT_GRACE: Duration = Duration::from_secs(30);

    /// What a task from the SDK, `allot run` or a job file gets if it states no resources: 1 cpu
    /// and 512 MiB.
    pub fn default_resources() -> Resources {
        Resources::default()
            .with_amount(&ResourceName::Cpus, 1000)
            .with_amount(&ResourceName::Mem, 512 * MIB)
    }

    /// A template with every option at its default.
    pub fn new(resources: Resources, command: Command) -> Self {
        Self {
            resources,
            command,
            grace: Self::DEFAULT_GRACE,
            requires: Enforcement::default(),
            labels: BTreeMap::new(),
            cpu_cap: false,
            time_limit: None,
            checkpoints: false,
            backpressure: false,
            health: None,
            files: Vec::new(),
            image: None,
            mounts: Vec::new(),
            secrets: Vec::new(),
            stdin: Stdin::Null,
            output: None,
        }
    }

    /// The template in serialised form: every field, under its key in a job file. A job's plan
    /// compares these, and the views of a task show the public ones.
    pub fn settings(&self) -> Vec<(String, Setting<'_>)> {
        use Setting::{Private, Public};
        let Self {
            resources,
            command,
            grace,
            requires,
            labels,
            cpu_cap,
            time_limit,
            checkpoints,
            backpressure,
            health,
            files,
            image,
            mounts,
            secrets,
            stdin,
            output,
        } = self;
        let Command { argv, env, cwd, user, program } = command;
        let optional = |text: Option<String>| Public(text.unwrap_or("none".into()));
        let of_image =
            |part: fn(&Image) -> Option<String>| optional(image.as_deref().and_then(part));
        let list = |items: Vec<String>| optional((!items.is_empty()).then(|| items.join(", ")));
        let mounts = |key| {
            list(mounts.iter().filter(|it| it.key() == key).map(ToString::to_string).collect())
        };
        let fixed = [
            ("command", Public(format!("{argv:?}"))),
            ("resources", Public(resources.to_string())),
            ("cwd", optional(cwd.clone())),
            ("user", optional(user.clone())),
            ("grace", Public(format!("{grace:?}"))),
            ("time_limit", optional(time_limit.map(|limit| format!("{limit:?}")))),
            ("checkpoints", Public(checkpoints.to_string())),
            ("cpu_cap", Public(cpu_cap.to_string())),
            ("require", Public(requires.to_string())),
            ("labels", Public(format!("{labels:?}"))),
            ("backpressure", Public(backpressure.to_string())),
            ("image", of_image(|it| Some(it.reference.clone()))),
            ("image_digest", of_image(|it| it.digest.clone())),
            ("image_login", of_image(|it| it.login.as_ref().map(ToString::to_string))),
            ("image_user", of_image(|it| it.user.clone())),
            ("entrypoint", of_image(|it| it.entrypoint.as_ref().map(|it| format!("{it:?}")))),
            ("volumes", mounts("volumes")),
            ("mounts", mounts("mounts")),
            ("secrets", list(secrets.iter().map(ToString::to_string).collect())),
            ("stdin", Public(stdin.to_string())),
            ("output", optional(output.clone())),
            ("files", Private(files)),
            ("health", Private(health)),
            ("program", Private(program)),
        ];
        let variables = env.iter().map(|(name, value)| (format!("env.{name}"), Private(value)));
        fixed.into_iter().map(|(key, value)| (key.into(), value)).chain(variables).collect()
    }

    /// The public settings that differ from their defaults, for the views of one task. The command,
    /// resources and labels are left out, since views show them in their own way, and so are the
    /// working directory and the output's path, which other users have no need to see.
    pub fn options(&self) -> BTreeMap<String, String> {
        let mut plain = Self::new(self.resources.clone(), Command::new(&self.command.argv));
        plain.labels.clone_from(&self.labels);
        plain.command.cwd.clone_from(&self.command.cwd);
        plain.output.clone_from(&self.output);
        let defaults = plain.settings();
        let shown = self.settings().into_iter().filter_map(|setting| match &setting {
            (key, Setting::Public(text)) if !defaults.contains(&setting) => {
                Some((key.clone(), text.clone()))
            }
            _ => None,
        });
        shown.collect()
    }

    /// Whether tasks of both templates compute the same result. If an edit of a batch job changes
    /// this, the indices that had succeeded run again. More memory does not; another command does.
    pub fn has_same_work(&self, other: &Self) -> bool {
        let Self {
            resources: _,
            command,
            grace: _,
            requires: _,
            labels: _,
            cpu_cap: _,
            time_limit: _,
            checkpoints: _,
            backpressure: _,
            health: _,
            files,
            image,
            mounts,
            secrets,
            stdin: _,
            output: _,
        } = self;
        let Command { argv, env, cwd, user: _, program } = command;
        let theirs = &other.command;
        (argv, env, cwd, program) == (&theirs.argv, &theirs.env, &theirs.cwd, &theirs.program)
            && (files, image, mounts, secrets)
                == (&other.files, &other.image, &other.mounts, &other.secrets)
    }

    /// The features that an agent must have to run the task.
    pub fn needs(&self) -> Features {
        let has_secret_file = self.secrets.iter().any(|secret| secret.variable.is_none());
        let has_login = self.image.as_ref().is_some_and(|image| image.login.is_some());
        Features {
            images: self.image.is_some(),
            mounts: !self.mounts.is_empty() || has_secret_file,
            secrets: !self.secrets.is_empty() || has_login,
            stdin: self.stdin != Stdin::Null,
            content: self.content().next().is_some(),
            output: self.output.is_some(),
            post: self.files.iter().any(|file| matches!(file.source, crate::Source::Post { .. })),
        }
    }

    /// The stored content among its files.
    pub fn content(&self) -> impl Iterator<Item = ContentId> {
        self.files.iter().filter_map(File::stored)
    }

    /// The bytes of text under each key of a job file. Each string counts eight more, for its
    /// framing in a message.
    fn text_bytes_by_key(&self) -> impl Iterator<Item = (&'static str, usize)> {
        fn bytes<'a>(texts: impl IntoIterator<Item = &'a String>) -> usize {
            texts.into_iter().map(|text| text.len() + 8).sum()
        }
        let Self {
            resources: _,
            command,
            grace: _,
            requires: _,
            labels,
            cpu_cap: _,
            time_limit: _,
            checkpoints: _,
            backpressure: _,
            health,
            files,
            image,
            mounts,
            secrets,
            stdin: _,
            output,
        } = self;
        [
            ("command", bytes(command.texts())),
            ("env", bytes(command.env.keys().chain(command.env.values()))),
            ("labels", bytes(labels.keys().chain(labels.values()))),
            ("health", bytes(health.iter().flat_map(|check| check.texts()))),
            ("fetch", bytes(files.iter().flat_map(File::texts))),
            ("output", bytes(output)),
            ("image", bytes(image.iter().flat_map(|image| image.texts()))),
            ("mounts", bytes(mounts.iter().flat_map(Mount::texts))),
            ("secrets", bytes(secrets.iter().flat_map(|secret| &secret.variable))),
        ]
        .into_iter()
    }

    /// The bytes that count towards [`limits::TASK_BYTES`].
    pub(crate) fn text_bytes(&self) -> usize {
        self.text_bytes_by_key().map(|(_, bytes)| bytes).sum()
    }

    /// The bytes that count towards [`limits::PAYLOAD_BYTES`].
    pub(crate) fn payload_bytes(&self) -> usize {
        self.files.iter().map(|file| file.content().len()).sum()
    }

    /// Whether [`drop_inputs`](Self::drop_inputs) would drop anything.
    pub(crate) fn has_inputs(&self) -> bool {
        let Self {
            resources: _,
            command,
            grace: _,
            requires: _,
            labels: _,
            cpu_cap: _,
            time_limit: _,
            checkpoints: _,
            backpressure: _,
            health: _,
            files,
            image: _,
            mounts: _,
            secrets: _,
            stdin: _,
            output: _,
        } = self;
        !command.env.is_empty() || !files.is_empty()
    }

    /// Drops what is needed only to start the task. Those fields are large, and may hold secrets.
    pub(crate) fn drop_inputs(&mut self) {
        let Self {
            resources: _,
            command,
            grace: _,
            requires: _,
            labels: _,
            cpu_cap: _,
            time_limit: _,
            checkpoints: _,
            backpressure: _,
            health: _,
            files,
            image: _,
            mounts: _,
            secrets: _,
            stdin: _,
            output: _,
        } = self;
        command.env.clear();
        files.clear();
    }

    /// Checks that a task with a process of its own could be started from this template.
    pub fn validate(&self) -> Result<(), Invalid> {
        self.resources.check_request()?;
        self.validate_options(true)?;
        // A task's name counts too, even when it is empty.
        self.check_size(self.text_bytes() + 8, self.payload_bytes())
    }

    /// Checks each field but the resources. A task in an executor has no process of its own.
    pub(crate) fn validate_options(&self, has_own_process: bool) -> Result<(), Invalid> {
        let Self {
            resources,
            command,
            grace,
            requires: _,
            labels: _,
            cpu_cap,
            time_limit,
            checkpoints: _,
            backpressure: _,
            health,
            files,
            image,
            mounts,
            secrets,
            stdin,
            output,
        } = self;
        if has_own_process {
            command.validate(image.is_some())?;
        } else if image.is_some()
            || !mounts.is_empty()
            || !secrets.is_empty()
            || *stdin != Stdin::Null
        {
            return Err(Invalid::new(
                "a task in an executor has no image, mounts, secrets or input; give them to the \
                 executor",
            ));
        } else if *command != Command::default()
            || !files.is_empty()
            || health.is_some()
            || *cpu_cap
            || output.is_some()
        {
            return Err(Invalid::new(
                "a task in an executor has no command, files, output, health check or CPU cap; \
                 give them to the executor",
            ));
        }
        if *cpu_cap && resources.amounts().cpu_millis() < 10 {
            return Err(Invalid::new("a CPU cap needs at least 0.01 cpus").about("cpu_cap"));
        }
        if time_limit.is_some_and(|limit| limit.as_millis() == 0 || limit > limits::TIMEOUT) {
            return Err(Invalid::new("a time limit is from 1ms to a year").about("time_limit"));
        }
        if *grace > limits::GRACE {
            let why = "the grace period is longer than the limit of 24 hours";
            return Err(Invalid::new(why).about("grace"));
        }
        if let Some(check) = health {
            check.validate(resources).map_err(|why| why.about("health"))?;
        }
        if let Some(image) = image {
            image.validate().map_err(|why| why.about("image"))?;
        }
        if let Some(pattern) = output {
            output_path::validate(pattern).map_err(|why| why.about("output"))?;
            if matches!(stdin, Stdin::Terminal(_)) {
                let why = "the output of a task with a terminal cannot also go to a file";
                return Err(Invalid::new(why).about("output"));
            }
        }
        validate_content(files, resources.amounts().disk_bytes())?;
        validate_mounts(mounts)?;
        Invalid::unless_within("secrets", secrets.len(), limits::TASK_SECRETS)
            .and_then(|()| secrets.iter().try_for_each(SecretRef::validate))
            .map_err(|why| why.about("secrets"))?;
        Invalid::unless_within("files", files.len(), limits::FILES)
            .map_err(|why| why.about(files[limits::FILES].key()))?;
        files.iter().try_for_each(|file| file.validate().map_err(|why| why.about(file.key())))
    }

    /// Checks the totals of a task made from this template. Too much text is blamed on the field
    /// that has the most.
    pub(crate) fn check_size(&self, text: usize, payload: usize) -> Result<(), Invalid> {
        Invalid::unless_within("bytes sent along with the task", payload, limits::PAYLOAD_BYTES)
            .map_err(|why| why.about("files"))?;
        let what = "bytes in the task's command, environment and labels";
        Invalid::unless_within(what, text, limits::TASK_BYTES).map_err(|why| {
            let largest = self.text_bytes_by_key().max_by_key(|(_, bytes)| *bytes);
            why.about(largest.map_or("command", |(key, _)| key))
        })
    }
}

/// What an archive unpacks to is unknown here, so only plain files are held against `disk`.
fn validate_content(files: &[File], disk: u64) -> Result<(), Invalid> {
    let bytes = |with_archives: bool| {
        let counted = files.iter().filter(|file| with_archives || !file.unpack);
        counted.filter_map(File::stored).map(|id| id.size).fold(0, u64::saturating_add)
    };
    if bytes(true) > limits::CONTENT_BYTES {
        let why = format!(
            "the files that are sent have {} in all, and the limit is {}; put large data on shared \
             storage or a web server",
            format_size_rounded(bytes(true)),
            format_size(limits::CONTENT_BYTES)
        );
        return Err(Invalid::new(why).about("files"));
    }
    if disk != 0 && bytes(false) > disk {
        let [bytes, disk] = [bytes(false), disk].map(format_size_rounded);
        let why = format!("the files that are sent have {bytes}, above {disk}; ask for more disk");
        return Err(Invalid::new(why).about("disk"));
    }
    Ok(())
}

fn validate_mounts(mounts: &[Mount]) -> Result<(), Invalid> {
    Invalid::unless_within("volumes and mounts", mounts.len(), limits::MOUNTS)
        .map_err(|why| why.about(mounts[limits::MOUNTS].key()))?;
    let mut paths = std::collections::BTreeSet::new();
    for mount in mounts {
        mount.validate().map_err(|why| why.about(mount.key()))?;
        if !paths.insert(mount.plain_path()) {
            let why = "two things are mounted there; choose another path for one";
            return Err(Invalid::value("mount point", &mount.path, why).about(mount.key()));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn views_show_the_options_that_were_set_and_nothing_private() {
        let mut task = TaskTemplate::new(TaskTemplate::default_resources(), Command::new(["true"]));
        task.command.env.insert("TOKEN".into(), "secret".into());
        task.command.cwd = Some("/home/me".into());
        task.files.push(File::new("f", crate::Source::Url("https://me:secret@host/f".into())));
        task.time_limit = Some(Duration::from_secs(60));
        assert_eq!(task.options(), [("time_limit".into(), "60s".into())].into());
    }
}
