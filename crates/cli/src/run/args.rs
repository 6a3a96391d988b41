//! The flags of `allot run`, and the task that they describe.

use std::path::Path;

use allot_model::{FrameworkName, Grant, Indices, Invalid, RoleName, TaskSpec, limits};
use allot_proto::{TOKEN_FILE_VARIABLE, TOKEN_VARIABLE};
use anyhow::{Context, bail};
use nix::unistd::{User, getuid};

use super::spec::RunSpec;
use crate::options::{self, TaskOptions};

/// A task's id begins with the run's name, and must have space left for the index and attempt.
pub(super) const NAME_BYTES: usize = 170;

const AFTER_HELP: &str = "\
Examples:
  allot run --local -n 20 --cpus 0.1 --mem 64MiB -- sh -c 'echo hello from $ALLOT_TASK_INDEX'
  allot run --local -- ./script.sh
  allot run -t --cpus 2 --mem 4GiB -- bash
  gunzip < log.gz | allot run -- wc -l
  allot run --cpus 4 --mem 8GiB --gpus 1 --env WANDB_API_KEY --cwd /data -- python3 train.py
  allot run --detach --name sweep -n 300 --file venv --file train.py -- venv/bin/python train.py
  allot run -n 1000 --retries 2 --name thumbnails -- /opt/bin/thumbnail
  allot run -n 3 --constraint rack=r1 --constraint 'max 1 per hostname' -- /opt/bin/probe
  allot run --file params.json --time-limit 2h --cpus 2 --cpu-cap -- ./train.sh
  allot run --fetch https://example.com/data.tar.gz,sha256=HEX,unpack,as=data -- ./train.sh
  allot run --health-http /ready --health-interval 2s --retries 5 -- ./serve.sh

Files go into the task's sandbox, where it starts. A COMMAND that begins with ./ is sent along like
a --file, unless there is a --cwd. What is sent may be 1 GiB in all, and is sent only once.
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
    /// Submit it as a batch job, print the job's name and return
    #[arg(short, long, conflicts_with_all = ["local", "tty"])]
    pub(super) detach: bool,
    /// A name for listings, which no other live run may have
    #[arg(long, value_parser = name)]
    name: Option<FrameworkName>,
    /// The role to charge [default: the token's first, or users/PRINCIPAL, or with no token
    /// users/LOGIN]
    #[arg(long)]
    pub(super) role: Option<RoleName>,
    /// How many tasks to run [default: 1]
    #[arg(short = 'n', long, value_parser = count)]
    pub(super) count: Option<u64>,
    /// Run only these indices, such as 2,4-5
    #[arg(long, value_name = "LIST")]
    indices: Option<Indices>,
    /// How often to run a failed or lost task again
    #[arg(long, value_name = "N", default_value = "0", value_parser = retries)]
    retries: u32,
    /// Give the task a terminal, and connect this one to it
    #[arg(short, long)]
    pub(super) tty: bool,
    /// Pass no input on [default: a single task gets what is piped to this command]
    #[arg(long)]
    pub(super) no_stdin: bool,
    /// Does nothing, because input is passed on by default. It is for those who type `-it`.
    #[arg(short, hide = true)]
    interactive: bool,
    /// Show only the tasks' output, and what goes wrong
    #[arg(short, long)]
    pub(super) quiet: bool,
    #[command(flatten)]
    options: TaskOptions,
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

impl Args {
    pub(super) fn role(&self, grant: Option<Grant>) -> RoleName {
        let granted = || grant?.default_role().ok();
        self.role.clone().or_else(granted).unwrap_or_else(login_role)
    }

    pub(super) fn spec(&self) -> anyhow::Result<RunSpec> {
        let mut options = self.options.clone();
        options.add_ports_for_health_check();
        if self.local && options.image.is_none() {
            options.cwd = Some(local_directory(options.cwd.as_deref())?);
            // First, so that `--env` wins.
            options.env.splice(..0, local_environment());
        }
        let constraints = options.constraints()?;
        let mut task =
            TaskSpec::from_template("template".parse()?, options.template(Path::new(""))?);
        task.name = self.name.as_ref().map(ToString::to_string).unwrap_or_default();
        // Each task also gets its index, in a variable and in its name.
        let mut largest = task.clone();
        largest.command.env.insert("ALLOT_TASK_INDEX".into(), u128::MAX.to_string());
        largest.labels.insert(allot_jobs::PARTIAL_RUN_LABEL.into(), "true".into());
        largest.labels.insert(super::SIZE_LABEL.into(), u64::MAX.to_string());
        largest.validate()?;
        options.warn_of_mistakes(&task, Path::new(""), options::Given::AsFlags);
        let program_is_missing =
            task.image.is_none() && options::program_is_missing(&task.command, &task.files);
        let priority = options.priority;
        let indices = self.indices.clone();
        let needed = indices.as_ref().map_or(1, Indices::end);
        let count = self.count.unwrap_or(needed);
        if count < needed {
            bail!("--indices has {}, and with -n {count} the last is {}", needed - 1, count - 1);
        }
        let retries = self.retries;
        Ok(RunSpec { task, priority, constraints, count, indices, retries, program_is_missing })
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

/// This process's variables, less its token. If it is itself a task, also less its id, its ports
/// and its discovery token.
fn local_environment() -> Vec<(String, String)> {
    let describes_a_task = |name: &str| {
        name == "ALLOT_SANDBOX"
            || name.starts_with("ALLOT_TASK_")
            || name.starts_with("ALLOT_PORT")
            || name.starts_with(allot_proto::discovery::PREFIX)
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
            !describes_a_task(name) && name != TOKEN_VARIABLE && name != TOKEN_FILE_VARIABLE
        })
        .collect()
}
