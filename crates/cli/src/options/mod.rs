//! The options of a task. Each is defined once, as a flag of `allot run` (clap) and as a key of a
//! job file (serde). A field's doc comment is the flag's help, and `#[arg(skip)]` marks a key that
//! has no flag.

mod content;
mod files;
mod hints;
mod output;
mod values;

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::Path;

use allot_model::{
    Command, Constraint, Enforcement, HealthCheck, Image, Invalid, Probe, ResourceName, Resources,
    Rule, Stdin, TaskTemplate, limits,
};
use serde::Deserialize;

pub use self::content::{check_upload, upload};
pub use self::files::program_is_missing;
pub use self::hints::Given;
use self::values::{
    CommandLine, Condition, Cpus, Disk, Fetch, Gpus, HostMount, Login, Mem, Ports, ResourceList,
    Secret, Text, Volume,
};
pub use self::values::{InstanceVolume, TimeSpan};
use crate::toml_file::{Document, OneOrList, keys_of};

#[derive(Clone, Default, clap::Args, Deserialize)]
#[serde(default)]
pub struct TaskOptions {
    // `from_file` reads these itself, since `serde(flatten)` would hide their keys and types.
    #[command(flatten)]
    #[serde(skip)]
    resources: ResourceOptions,
    /// Set a variable, or pass on your own; may be repeated
    #[arg(short, long, value_name = "K[=V]", value_parser = values::variable)]
    #[serde(deserialize_with = "values::pairs")]
    pub env: Vec<(String, String)>,
    #[arg(skip)]
    #[serde(deserialize_with = "values::pairs")]
    labels: Vec<(String, String)>,
    /// Where tasks start [default: the sandbox, or here with --local]
    #[arg(long, value_name = "DIR")]
    pub cwd: Option<String>,
    /// Run as this user, whom the agent must permit
    #[arg(long)]
    user: Option<String>,
    /// Copy a file or a directory into the sandbox, to the same relative path or else by its name;
    /// may be repeated, up to 1 GiB in all
    #[arg(long = "file", value_name = "PATH")]
    files: Vec<String>,
    /// Have the agent fetch an http(s):// address, or a path on its machine; may be repeated
    #[arg(long, value_name = "SOURCE[,OPTION]...")]
    fetch: Vec<Fetch>,
    /// Also append each task's output to this file on shared storage, as the task's user; {name},
    /// {index}, {task}, {run} and {step} are replaced
    #[arg(long, value_name = "PATH")]
    output: Option<String>,
    /// Run in a container image: a name in a registry, or oci-archive:PATH or docker-archive:PATH
    /// on the agent
    #[arg(long, value_name = "REF")]
    pub image: Option<String>,
    /// The secret that holds USER:PASSWORD for the image's registry
    #[arg(long, value_name = "SECRET", requires = "image")]
    image_login: Option<Login>,
    /// Be this user in the image, in place of the one that it names
    #[arg(long, value_name = "USER[:GROUP]", requires = "image")]
    image_user: Option<Text>,
    /// Run this in place of the image's entrypoint; '' removes it
    #[arg(long, value_name = "PROGRAM", requires = "image")]
    entrypoint: Option<String>,
    /// Mount one of your volumes; a relative PATH is in the sandbox; may be repeated
    #[arg(long = "volume", value_name = "NAME:PATH[:ro]")]
    volumes: Vec<Volume>,
    /// Mount a path of the agent's that its operator allows; may be repeated
    #[arg(long = "mount", value_name = "HOSTPATH:PATH[:ro]")]
    mounts: Vec<HostMount>,
    /// Give tasks one of your secrets, as the file $ALLOT_SECRETS/NAME or as a variable; may be
    /// repeated
    #[arg(long = "secret", value_name = "NAME[=VARIABLE]")]
    secrets: Vec<Secret>,
    /// Never use more than --cpus, even when the machine is idle; implies --require cpus
    #[arg(long)]
    cpu_cap: bool,
    /// Kill a task that has run this long; it has then failed
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    time_limit: Option<TimeSpan>,
    /// The tasks save their progress, so they may be revoked for a fair share at any age
    #[arg(long)]
    checkpoints: bool,
    /// Priority within the role; higher starts first
    #[arg(long, value_name = "N", default_value = "0")]
    pub priority: i32,
    /// Run only on agents that meet this; may be repeated
    #[arg(long = "constraint", value_name = "EXPR")]
    constraints: Vec<Condition>,
    #[arg(skip)]
    max_per: BTreeMap<String, u32>,
    #[arg(skip)]
    spread: Vec<String>,
    /// The time between SIGTERM and SIGKILL, at most 24h [default: 30s]
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    grace: Option<TimeSpan>,
    /// Run only where these limits are enforced: cpus, mem, processes
    #[arg(long, value_name = "LIMITS")]
    #[serde(deserialize_with = "values::limits")]
    require: Option<Enforcement>,
    /// The program and its arguments; no shell is involved. With an image, it replaces the image's
    /// command and may be left out
    #[arg(value_name = "COMMAND", required_unless_present = "image", trailing_var_arg = true)]
    #[serde(deserialize_with = "values::command")]
    command: Vec<String>,
    // Last, because its heading in the help covers all that follows.
    #[command(flatten)]
    health: Option<HealthOptions>,
}

impl TaskOptions {
    /// Their keys in a job file. A key in a section is written like `health.timeout`.
    pub fn keys() -> impl Iterator<Item = String> {
        let top = keys_of::<Self>().iter().chain(keys_of::<ResourceOptions>());
        let health = keys_of::<HealthOptions>().iter().map(|key| format!("health.{key}"));
        top.map(ToString::to_string).chain(health)
    }

    pub fn from_file(document: &Document) -> anyhow::Result<Self> {
        Ok(Self { resources: document.deserialize()?, ..document.deserialize()? })
    }

    /// Asks for as many ports as the health check needs, unless a number was given.
    pub fn add_ports_for_health_check(&mut self) {
        let needed = self.health.as_ref().map_or(0, HealthOptions::ports_needed);
        self.resources.ports.get_or_insert(OneOrList::One(needed));
    }

    /// The checked template. It hashes the files to send, and [`upload`] sends them. Relative paths
    /// start at `directory`.
    pub fn template(&self, directory: &Path) -> Result<TaskTemplate, Invalid> {
        self.template_among(1, directory)
    }

    /// Like `template`, for one of so many templates that are stored together. They share the room
    /// for files that travel with a task.
    pub fn template_among(
        &self,
        templates: usize,
        directory: &Path,
    ) -> Result<TaskTemplate, Invalid> {
        let inline_bytes = limits::PAYLOAD_BYTES / templates;
        let Self {
            resources,
            env,
            labels,
            cwd,
            user,
            files,
            fetch,
            output,
            image,
            image_login,
            image_user,
            entrypoint,
            volumes,
            mounts,
            secrets,
            cpu_cap,
            time_limit,
            checkpoints,
            priority: _,
            constraints: _,
            max_per: _,
            spread: _,
            grace,
            require,
            command: argv,
            health,
        } = self.clone();
        let mut command = Command::new(argv);
        command.env.extend(env);
        command.cwd = cwd;
        command.user = user;
        let image = match image {
            Some(reference) => {
                let mut image = Image::new(reference);
                image.login = image_login.map(|it| it.0);
                image.user = image_user.map(|it| it.0);
                image.entrypoint = entrypoint;
                Some(Box::new(image))
            }
            None => {
                let keys = [
                    ("image_login", image_login.is_some()),
                    ("image_user", image_user.is_some()),
                    ("entrypoint", entrypoint.is_some()),
                ];
                if let Some((key, _)) = keys.into_iter().find(|(_, is_given)| *is_given) {
                    return Err(Invalid::new("it needs an image").about(key));
                }
                None
            }
        };
        let fetched = fetch.into_iter().map(|it| it.0);
        let mounts = mounts.into_iter().map(|it| it.0);
        let output = output.map(|pattern| output::absolute(&pattern, directory));
        let template = TaskTemplate {
            resources: resources.resources()?,
            files: files::gather(
                fetched,
                &files,
                &mut command,
                image.is_some(),
                directory,
                inline_bytes,
            )?,
            image,
            mounts: volumes.into_iter().map(|it| it.0).chain(mounts).collect(),
            secrets: secrets.into_iter().map(|it| it.0).collect(),
            stdin: Stdin::Null,
            output: output.transpose().map_err(|why| why.about("output"))?,
            command,
            grace: grace.map_or(TaskTemplate::DEFAULT_GRACE, |span| span.0),
            requires: require.unwrap_or_default(),
            labels: labels.into_iter().collect(),
            cpu_cap,
            time_limit: time_limit.map(|span| span.0),
            checkpoints,
            // `allot run` turns it on when it launches, since it then reads the output.
            backpressure: false,
            health: health.map(|options| options.check().map(Box::new)).transpose()?,
        };
        content::check_disk(&template)?;
        template.validate()?;
        Ok(template)
    }

    /// The conditions on where the tasks run.
    pub fn constraints(&self) -> Result<Vec<Constraint>, Invalid> {
        let mut all: Vec<_> = self.constraints.iter().map(|it| it.0.clone()).collect();
        for (attribute, &most) in &self.max_per {
            let constraint = NonZeroU32::new(most)
                .ok_or_else(|| Invalid::new(format!("{attribute} must be at least 1")))
                .and_then(|most| Constraint::new(attribute, Rule::MaxPer(most)));
            all.push(constraint.map_err(|why| why.about("max_per"))?);
        }
        for attribute in &self.spread {
            all.push(Constraint::new(attribute, Rule::Spread).map_err(|why| why.about("spread"))?);
        }
        Invalid::unless_within("constraints", all.len(), limits::CONSTRAINTS)
            .map_err(|why| why.about("constraints"))?;
        Ok(all)
    }
}

// What each task needs. `allot capacity` has these flags too.
#[derive(Clone, Default, clap::Args, Deserialize)]
pub struct ResourceOptions {
    /// Cores for each task [default: 1]
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    cpus: Option<Cpus>,
    /// Memory for each task; a bare number is MiB [default: 512MiB]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    mem: Option<Mem>,
    /// Sandbox space for each task
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    disk: Option<Disk>,
    /// GPUs for each task
    #[arg(long, value_name = "N")]
    gpus: Option<Gpus>,
    /// How many ports each task gets
    #[arg(long, value_name = "N", value_parser = values::port_count)]
    ports: Option<Ports>,
    #[arg(skip)]
    resources: Option<ResourceList>,
}

impl ResourceOptions {
    pub fn resources(&self) -> Result<Resources, Invalid> {
        let Self { cpus, mem, disk, gpus, ports, resources } = self.clone();
        let defaults = TaskTemplate::default_resources();
        let mut all = resources.map(|list| list.0).unwrap_or_default();
        for (key, name, given) in [
            ("cpus", ResourceName::Cpus, cpus.map(|it| it.0)),
            ("mem", ResourceName::Mem, mem.map(|it| it.0)),
            ("disk", ResourceName::Disk, disk.map(|it| it.0)),
            ("gpus", ResourceName::gpus(), gpus.map(|it| it.0)),
        ] {
            if all.amounts().get(&name) == 0 {
                all = all.with_amount(&name, given.unwrap_or(defaults.amounts().get(&name)));
            } else if given.is_some() {
                return Err(Invalid::new("it is in resources too; keep one of the two").about(key));
            }
        }
        Ok(match ports {
            None => all,
            Some(OneOrList::One(count)) => all.with_amount(&ResourceName::Ports, count),
            Some(OneOrList::List(ports)) => {
                all.with_ports(ports.into_iter().map(|port| port..=port).collect())
            }
        })
    }
}

#[derive(Clone, clap::Args, Deserialize)]
#[command(next_help_heading = "Health check")]
struct HealthOptions {
    /// A shell command that must exit with 0; it runs with the task's user and limits
    #[arg(long, value_name = "SCRIPT", group = "probe")]
    #[serde(rename = "command")]
    health_cmd: Option<CommandLine>,
    /// A path that must answer a GET on the task's port with 200 to 399
    #[arg(long, value_name = "PATH", group = "probe")]
    #[serde(rename = "http")]
    health_http: Option<String>,
    /// The task's port must accept a connection
    #[arg(long, group = "probe")]
    #[serde(rename = "tcp", default)]
    health_tcp: bool,
    /// Probe ALLOT_PORTN; --ports then defaults to N+1 [default: 0]
    #[arg(long, value_name = "N", requires = "probe", conflicts_with = "health_cmd")]
    #[serde(rename = "port")]
    health_port: Option<u32>,
    /// The time between probes [default: 10s]
    #[arg(long, value_name = "DURATION", requires = "probe")]
    #[serde(rename = "interval")]
    health_interval: Option<TimeSpan>,
    /// A probe that takes longer has failed [default: 5s]
    #[arg(long, value_name = "DURATION", requires = "probe")]
    #[serde(rename = "timeout")]
    health_timeout: Option<TimeSpan>,
    /// Failures do not count for this long, unless a probe has succeeded [default: 30s]
    #[arg(long, value_name = "DURATION", requires = "probe")]
    #[serde(rename = "start_period")]
    health_start_period: Option<TimeSpan>,
    /// Kill the task after this many failures in a row; 0 never does [default: 3]
    #[arg(long, value_name = "N", requires = "probe")]
    #[serde(rename = "max_failures")]
    health_max_failures: Option<u32>,
}

impl HealthOptions {
    fn ports_needed(&self) -> u64 {
        let uses_port = self.health_http.is_some() || self.health_tcp;
        if uses_port { u64::from(self.health_port.unwrap_or(0)) + 1 } else { 0 }
    }

    fn check(self) -> Result<HealthCheck, Invalid> {
        let port_index = self.health_port.unwrap_or(0);
        let probe = match (self.health_cmd, self.health_http, self.health_tcp) {
            (Some(CommandLine(argv)), None, false) => Probe::Command(argv),
            (None, Some(path), false) => Probe::http(port_index, path),
            (None, None, true) => Probe::tcp(port_index),
            _ => {
                let why = "give exactly one of http = \"/path\", tcp = true and command";
                return Err(Invalid::new(why).about("health"));
            }
        };
        let mut check = HealthCheck::new(probe);
        check.interval = self.health_interval.map_or(check.interval, |span| span.0);
        check.timeout = self.health_timeout.map_or(check.timeout, |span| span.0);
        check.start_period = self.health_start_period.map_or(check.start_period, |span| span.0);
        check.max_failures = self.health_max_failures.unwrap_or(check.max_failures);
        Ok(check)
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::toml_file::TomlFile;

    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        options: TaskOptions,
    }

    fn meaning(options: TaskOptions) -> (TaskTemplate, Vec<Constraint>, i32) {
        let template = options.template(Path::new(env!("CARGO_MANIFEST_DIR"))).unwrap();
        (template, options.constraints().unwrap(), options.priority)
    }

    #[test]
    fn a_flag_and_its_key_mean_the_same() {
        let all_flags = "--cpus 0.5 --mem 1g --disk 2g --gpus 1 --ports 2 -e A=1.10 --cwd /srv \
            --user www --file Cargo.toml --fetch /data/a.tar,unpack --cpu-cap --time-limit 1h \
            --checkpoints --priority 3 --constraint rack=r1 --grace 5s --require cpus,mem \
            --image redis:7 --image-login hub --image-user 999 --entrypoint sh \
            --output logs/{task} --volume db:/data --mount /srv:in:ro --secret a --secret b=B \
            --health-http /up --health-port 1 --health-interval 1s --health-timeout 2s \
            --health-start-period 3s --health-max-failures 4 -- sleep 10";
        let all_keys = "cpus = 0.5\nmem = '1g'\ndisk = 2048\ngpus = 1\nports = 2\nenv.A = 1.10\n\
            cwd = '/srv'\nuser = 'www'\nfiles = 'Cargo.toml'\nfetch = ['/data/a.tar,unpack']\n\
            cpu_cap = true\ntime_limit = '1h'\ncheckpoints = true\npriority = 3\n\
            constraints = ['rack=r1']\ngrace = '5s'\nrequire = ['cpus', 'mem']\n\
            image = 'redis:7'\nimage_login = 'hub'\nimage_user = 999\nentrypoint = 'sh'\n\
            output = 'logs/{task}'\n\
            volumes = 'db:/data'\nmounts = ['/srv:in:ro']\nsecrets = ['a', 'b=B']\n\
            command = ['sleep', 10]\n[health]\nhttp = '/up'\nport = 1\ninterval = '1s'\n\
            timeout = '2s'\nstart_period = '3s'\nmax_failures = 4";
        for (flags, keys) in [
            ("true", "command = ['true']"),
            ("--health-cmd ls /bin/sh -c true", "command = 'true'\nhealth.command = 'ls'"),
            (all_flags, all_keys),
        ] {
            let flagged = Flags::parse_from(["run"].into_iter().chain(flags.split(' '))).options;
            let file = TomlFile { name: "j.toml".into(), text: keys.into() };
            let keyed = TaskOptions::from_file(&file.parse().unwrap()).unwrap();
            assert_eq!(meaning(flagged), meaning(keyed), "{flags}");
        }
    }
}
