//! What an operator can set on an agent.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use allot_model::units::MIB;
use allot_model::{Attributes, Hostname, Invalid, Quantities};
use allot_proto::{Credentials, Masters};

use crate::ResourceOverrides;
use crate::daemon::gateway::Gateway;

/// How to run an [`Agent`](crate::Agent).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// Holds the agent's state, and its tasks' sandboxes and output. It is made if missing.
    pub data_dir: PathBuf,
    /// The masters to dial.
    pub masters: Masters,
    /// A join token, for masters that have credentials. The agent trades it for one of its own.
    pub credentials: Credentials,
    /// The default is the machine's.
    pub hostname: Option<Hostname>,
    /// What it leaves out is detected.
    pub resources: ResourceOverrides,
    /// Shown to frameworks with each offer.
    pub attributes: Attributes,
    /// Bytes of the detected memory to keep for the system. The default is 5%, at least 256 MiB.
    pub system_reserve: Option<u64>,
    /// What each task that the agent starts costs beyond itself: cpus, mem and disk.
    pub executor_overhead: Quantities,
    /// How long a custom executor may stay unsubscribed, or keep the memory of an ended task.
    pub executor_timeout: Duration,
    /// Lets the agent run tasks and executors of another scheduler's API.
    pub gateway: Option<Arc<dyn Gateway>>,
    /// Whether tasks get cgroups.
    pub isolation: IsolationMode,
    /// An existing cgroup to make the tasks' cgroups beneath, in place of the agent's own.
    pub cgroup_root: Option<PathBuf>,
    /// Whether tasks are kept apart by namespaces.
    pub containment: ContainmentMode,
    /// Whether an agent that does not contain tasks may run several principals' as one Unix user.
    pub mix_principals: bool,
    /// Files and directories that contained tasks do not see.
    pub hide: Vec<PathBuf>,
    /// Nodes, or directories of them, that every contained task has in its `/dev`.
    pub shared_devices: Vec<PathBuf>,
    /// The nodes of devices that are not found by their names: from `KIND:NAME` to `PATH,...`.
    pub device_nodes: BTreeMap<String, String>,
    /// The users that an agent run by root starts tasks as. The first is the default.
    pub task_users: Vec<String>,
    /// The processes and threads that one task may have.
    pub max_processes: u64,
    /// A shell command that the agent repeats as its own user. While it fails, the agent takes no
    /// new tasks, and its output is the reason.
    pub health_command: Option<String>,
    /// The time between two runs of it.
    pub health_interval: Duration,
    /// A run that takes longer has failed.
    pub health_timeout: Duration,
    /// The bytes kept of a task's stdout, and again of its stderr. Older output is dropped.
    pub max_output: u64,
    /// How long the sandbox and output of an ended task are kept.
    pub keep_sandboxes: Duration,
    /// The bytes to keep free on the data directory's file system.
    pub disk_reserve: u64,
    /// The agent is part of a program that a person runs. Tasks run as that person, missing cgroups
    /// are only a warning, and the tasks end when the agent does, however it ends.
    pub embedded: bool,
    /// Each counts an equal part of the process in its measured overhead.
    pub agents_in_process: NonZeroU16,
}

impl Config {
    /// The defaults.
    pub fn new(data_dir: impl Into<PathBuf>) -> Self {
        Self {
            data_dir: data_dir.into(),
            masters: Masters::default(),
            credentials: Credentials::none(),
            hostname: None,
            resources: ResourceOverrides::default(),
            attributes: Attributes::default(),
            system_reserve: None,
            executor_overhead: Quantities::default(),
            executor_timeout: Duration::from_secs(60),
            gateway: None,
            isolation: IsolationMode::Auto,
            cgroup_root: None,
            containment: ContainmentMode::Auto,
            mix_principals: false,
            hide: Vec::new(),
            shared_devices: ["/dev/fuse", "/dev/hugepages", "/dev/infiniband"]
                .map(Into::into)
                .into(),
            device_nodes: BTreeMap::new(),
            task_users: vec!["nobody".into()],
            max_processes: 4096,
            health_command: None,
            health_interval: Duration::from_secs(30),
            health_timeout: Duration::from_secs(10),
            max_output: 128 * MIB,
            keep_sandboxes: Duration::from_secs(7 * 24 * 3600),
            disk_reserve: 1024 * MIB,
            embedded: false,
            agents_in_process: NonZeroU16::MIN,
        }
    }
}

/// Whether an agent contains its tasks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ContainmentMode {
    /// If it can.
    #[default]
    Auto,
    /// Always, or it does not start.
    Required,
    /// Never.
    Off,
}

impl FromStr for ContainmentMode {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.trim().to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "required" => Ok(Self::Required),
            "off" | "none" => Ok(Self::Off),
            _ => Err(Invalid::value("containment", text, "use auto, required or off")),
        }
    }
}

/// Whether an agent puts its tasks in cgroups.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum IsolationMode {
    /// If it can. An agent that is run by root, and is not embedded, must be able to.
    #[default]
    Auto,
    /// Always, or it does not start.
    Cgroups,
    /// Never. Each task has a process group and no limits.
    None,
}

impl FromStr for IsolationMode {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.trim().to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "cgroups" => Ok(Self::Cgroups),
            "none" => Ok(Self::None),
            _ => Err(Invalid::value("isolation", text, "use auto, cgroups or none")),
        }
    }
}

impl fmt::Display for IsolationMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Cgroups => "cgroups",
            Self::None => "none",
        })
    }
}
