//! The flags of `allot run`, and the task that they describe.

use std::path::Path;
use std::time::Duration;

use allot_model::units::parse_duration;
use allot_model::{
    Command, Constraint, Enforcement, File, FrameworkName, Grant, Invalid, RoleName, TaskSpec,
    limits,
};
use allot_proto::{TOKEN_FILE_VARIABLE, TOKEN_VARIABLE};
use anyhow::{Context, bail};
use nix::unistd::{User, getuid};

use super::files::{self, Sandbox};
use super::health::HealthArgs;
use super::spec::RunSpec;
use crate::shape::ShapeArgs;

/// Leaves room in a task's id for what follows the run's name.
pub(super) const NAME_BYTES: usize = 170;

const AFTER_HELP: &str = "\
Examples:
  allot run --local -n 20 --cpus 0.1 --mem 64MiB -- sh -c 'echo hello from $ALLOT_TASK_INDEX'
  allot run --local -- ./script.sh
  allot run --cpus 4 --mem 8GiB --gpus 1 --env WANDB_API_KEY --cwd /data -- python3 train.py
  allot run -n 1000 --retries 2 --name thumbnails -- /opt/bin/thumbnail
  allot run -n 3 --constraint rack=r1 --constraint 'max 1 per hostname' -- /opt/bin/probe
  allot run --file params.json --time-limit 2h --cpus 2 --cpu-cap -- ./train.sh
  allot run --fetch https://example.com/data.tar.gz,sha256=HEX,unpack,as=data -- ./train.sh
  allot run --health-http /ready --health-interval 2s --retries 5 -- ./serve.sh

Files go into the task's sandbox, where it starts. A COMMAND that begins with ./ is sent along like
a --file, unless there is a --cwd. What is sent may be 256 KiB in all; --fetch anything larger.
With --local the task starts here and COMMAND is not sent; files still go to $ALLOT_SANDBOX.

Options of --fetch, after commas:
  sha256=HEX   fail unless it has this checksum      as=NAME      its path in the sandbox
  unpack       unpack a tar or zip archive there     executable   let it be run

Constraints, on an agent's attributes or its hostname:
  rack=r1   rack!=r1   'rack in (r1,r2)'   'rack exists'
  'max 2 per rack'     at most 2 of the run's tasks at a time share a rack
  'spread over rack'   prefer the rack with the fewest of them

Each task gets ALLOT_TASK_ID, ALLOT_TASK_INDEX (from 0), ALLOT_SANDBOX and ALLOT_PORT0...
With several tasks, each line of output starts with its task's index.

Ctrl-C or SIGTERM kills the tasks and waits for them. A second one leaves at once. If the client is
lost in any other way, the tasks run to their end, and `allot attach NAME` resumes the run.

Exit code:
  0      every task succeeded
  1      some of several tasks did not; a single task gives its own code
  125    allot itself failed
  128+N  signal N stopped the run, or its single task";

/// Run a command as one task or many, and show the output
#[derive(clap::Args)]
#[command(after_help = AFTER_HELP, allow_negative_numbers = true)]
pub struct Args {
    /// Run on this machine with no cluster, in this directory and environment
    #[arg(long)]
    pub(super) local: bool,
    /// A name for listings, which no other live run may have
    #[arg(long, value_parser = name)]
    name: Option<FrameworkName>,
    /// The role to charge [default: the token's first, or users/PRINCIPAL, or with no token
    /// users/LOGIN]
    #[arg(long)]
    pub(super) role: Option<RoleName>,
    /// How many tasks to run
    #[arg(short = 'n', long, default_value = "1", value_parser = count)]
    count: u64,
    #[command(flatten)]
    shape: ShapeArgs,
    /// Set a variable, or pass on your own; may be repeated
    #[arg(short, long, value_name = "K[=V]", value_parser = variable)]
    env: Vec<(String, String)>,
    /// Where tasks start [default: the sandbox, or here with --local]
    #[arg(long, value_name = "DIR")]
    cwd: Option<String>,
    /// Run as this user, whom the agent must permit
    #[arg(long)]
    user: Option<String>,
    /// Send a file along, to the same relative path or else by its name; may be repeated, up to
    /// 256 KiB in all
    #[arg(long, value_name = "PATH")]
    file: Vec<String>,
    /// Have the agent fetch an http(s):// address, or a path of its own; may be repeated
    #[arg(long, value_name = "SOURCE[,OPTION]...", value_parser = files::fetch)]
    fetch: Vec<File>,
    /// Never use more than --cpus, even when the machine is idle; implies --require cpus
    #[arg(long)]
    cpu_cap: bool,
    /// Kill a task that has run this long; it has then failed
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true, value_parser = parse_duration)]
    time_limit: Option<Duration>,
    /// The tasks save their progress, so they may be revoked for a fair share at any age
    #[arg(long)]
    checkpoints: bool,
    /// Rank within the role; higher is first
    #[arg(long, value_name = "N", default_value = "0")]
    priority: i32,
    /// Run only on agents that meet this; may be repeated
    #[arg(long, value_name = "EXPR")]
    constraint: Vec<Constraint>,
    /// The time between SIGTERM and SIGKILL
    #[arg(long, value_name = "DURATION", default_value = "30s", allow_hyphen_values = true)]
    #[arg(value_parser = grace)]
    grace: Duration,
    /// How often to run a failed or lost task again
    #[arg(long, value_name = "N", default_value = "0", value_parser = retries)]
    retries: u32,
    /// Run only where these limits are enforced: cpus, mem, processes
    #[arg(long, value_name = "LIMITS")]
    require: Option<Enforcement>,
    /// Show only the tasks' output, and what goes wrong
    #[arg(short, long)]
    pub(super) quiet: bool,
    /// The program and its arguments; no shell is involved
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    command: Vec<String>,
    #[command(flatten)]
    health: HealthArgs,
}

pub(super) fn name(text: &str) -> Result<FrameworkName, Invalid> {
    Invalid::unless_within("bytes in the name", text.len(), NAME_BYTES)?;
    text.parse()
}

fn count(text: &str) -> Result<u64, String> {
    let count = text.parse().ok().filter(|count| (1..=limits::DEMAND_COUNT).contains(count));
    count.ok_or(format!("expected a whole number from 1 to {}", limits::DEMAND_COUNT))
}

fn retries(text: &str) -> Result<u32, &'static str> {
    text.parse().map_err(|_| "expected a whole number, 0 or more")
}

fn variable(text: &str) -> Result<(String, String), &'static str> {
    match text.split_once('=') {
        Some(("", _)) => Err("the variable has no name"),
        Some((name, value)) => Ok((name.into(), value.into())),
        None if text == TOKEN_VARIABLE => Err(
            "your own token is not passed on; make the task one of its own with `allot token create`",
        ),
        None => match std::env::var(text) {
            Ok(value) => Ok((text.into(), value)),
            Err(std::env::VarError::NotPresent) => Err("it is not set here; write NAME=VALUE"),
            Err(std::env::VarError::NotUnicode(_)) => Err("its value is not UTF-8"),
        },
    }
}

fn grace(text: &str) -> Result<Duration, &'static str> {
    match parse_duration(text) {
        Ok(grace) if grace <= limits::GRACE => Ok(grace),
        _ => Err("expected a duration with its unit, from 0s to 24h, such as 500ms or 5min"),
    }
}

impl Args {
    pub(super) fn role(&self, grant: Option<Grant>) -> RoleName {
        let granted = || grant?.default_role().ok();
        self.role.clone().or_else(granted).unwrap_or_else(login_role)
    }

    pub(super) fn spec(&self) -> anyhow::Result<RunSpec> {
        let resources = self.shape.resources(self.health.ports_needed());
        Invalid::unless_within("constraints", self.constraint.len(), limits::CONSTRAINTS)?;

        let mut command = Command::new(&self.command);
        command.user.clone_from(&self.user);
        command.cwd.clone_from(&self.cwd);
        if self.local {
            command.cwd = Some(local_directory(self.cwd.as_deref())?);
            command.env.extend(local_environment());
        }
        command.env.extend(self.env.iter().cloned());

        let mut sandbox = Sandbox::new(self.fetch.clone(), Default::default())?;
        self.file.iter().try_for_each(|path| sandbox.send(path))?;
        let is_in_sandbox = |program: &&String| {
            command.cwd.is_none() && program.contains('/') && !program.starts_with('/')
        };
        let program = self.command.first().filter(is_in_sandbox);
        program.iter().try_for_each(|program| sandbox.send_program(program))?;
        let program_is_missing = program.is_some_and(|program| !sandbox.may_hold(program));

        let mut task = TaskSpec::new("template".parse()?, resources, command);
        task.name = self.name.as_ref().map(ToString::to_string).unwrap_or_default();
        task.grace = self.grace;
        task.requires = self.require.unwrap_or_default();
        task.cpu_cap = self.cpu_cap;
        task.time_limit = self.time_limit;
        task.checkpoints = self.checkpoints;
        task.health = self.health.check().map(Box::new);
        task.files = sandbox.files;
        task.validate()?;
        let Self { priority, count, retries, .. } = *self;
        let constraints = self.constraint.clone();
        Ok(RunSpec { task, priority, constraints, count, retries, program_is_missing })
    }
}

pub fn login_role() -> RoleName {
    let login = User::from_uid(getuid()).ok().flatten().map(|user| user.name);
    let role = login.and_then(|login| format!("users/{login}").parse().ok());
    role.unwrap_or_else(|| format!("users/{}", getuid()).parse().expect("a number is a valid name"))
}

fn local_directory(cwd: Option<&str>) -> anyhow::Result<String> {
    let directory = std::path::absolute(Path::new(cwd.unwrap_or(".")))
        .context("cannot tell the working directory; give a whole path with --cwd")?;
    match directory.into_os_string().into_string() {
        Ok(directory) => Ok(directory),
        Err(directory) => {
            bail!("the directory {directory:?} is not UTF-8; give another with --cwd")
        }
    }
}

/// A run that is itself a task must not hand its own identity and ports down, and no run its token.
fn local_environment() -> Vec<(String, String)> {
    let is_a_tasks = |name: &str| {
        name == "ALLOT_SANDBOX" || name.starts_with("ALLOT_TASK_") || name.starts_with("ALLOT_PORT")
    };
    let variables = std::env::vars_os().filter_map(|(name, value)| {
        let text = name.to_str().zip(value.to_str()).filter(|(name, _)| !name.contains('='));
        if text.is_none() {
            tracing::warn!("tasks do not get the variable {name:?}, which is not plain UTF-8");
        }
        text.map(|(name, value)| (name.to_string(), value.to_string()))
    });
    variables
        .filter(|(name, _)| {
            !is_a_tasks(name) && name != TOKEN_VARIABLE && name != TOKEN_FILE_VARIABLE
        })
        .collect()
}
