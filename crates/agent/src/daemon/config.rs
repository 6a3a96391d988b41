//! What an operator can set on an agent.

use std::collections::BTreeMap;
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
    /// Holds the agent's state, and its tasks' sandboxes and output. It is created if missing.
    pub data_dir: PathBuf,
    /// The masters to dial.
    pub masters: Masters,
    /// A join token, if the masters require one. The agent exchanges it for a credential of its
    /// own.
    pub credentials: Credentials,
    /// Defaults to the machine's hostname.
    pub hostname: Option<Hostname>,
    /// Replaces detected resources. Anything not given here is detected.
    pub resources: ResourceOverrides,
    /// Shown to frameworks with each offer.
    pub attributes: Attributes,
    /// Bytes of the detected memory to keep for the system. The default is 5%, at least 256 MiB.
    pub system_reserve: Option<u64>,
    /// The cpus, mem and disk that each task costs on top of its own resources.
    pub executor_overhead: Quantities,
    /// How long a custom executor may stay unsubscribed, or keep the memory of an ended task.
    pub executor_timeout: Duration,
    /// Lets the agent run tasks and executors of another scheduler's API.
    pub gateway: Option<Arc<dyn Gateway>>,
    /// Whether tasks get cgroups.
    pub isolation: IsolationMode,
    /// An existing cgroup under which to create the tasks' cgroups. Defaults to the agent's own.
    pub cgroup_root: Option<PathBuf>,
    /// Whether tasks are kept apart by namespaces.
    pub containment: ContainmentMode,
    /// Whether an agent without containment may run different principals' tasks as one Unix user.
    pub mix_principals: bool,
    /// Files and directories that contained tasks do not see.
    pub hide: Vec<PathBuf>,
    /// The directories beneath which tasks may mount paths of the host.
    pub allow_mount: Vec<PathBuf>,
    /// The directories with CDI files, which name the drivers that a device needs in an image.
    pub cdi_dirs: Vec<PathBuf>,
    /// Device nodes, or directories of them, that every contained task gets in its `/dev`.
    pub shared_devices: Vec<PathBuf>,
    /// The nodes of devices that cannot be found by name. Maps `KIND:NAME` to `PATH,...`.
    pub device_nodes: BTreeMap<String, String>,
    /// The users that an agent run by root starts tasks as. The first is the default, and `@NAME`
    /// stands for the members of a group.
    pub task_users: Vec<String>,
    /// The file that this configuration came from. When it changes, `task_users` is read again.
    pub file: Option<ConfigFile>,
    /// The limit on processes and threads for one task.
    pub max_processes: u64,
    /// A shell command that checks the machine, run repeatedly as the agent's own user. While it
    /// fails, the agent takes no new tasks, and reports the command's output as the reason.
    pub health_command: Option<String>,
    /// The time between two runs of the health command.
    pub health_interval: Duration,
    /// A run of the health command that takes longer than this has failed.
    pub health_timeout: Duration,
    /// The bytes kept of a task's stdout, and again of its stderr. Older output is dropped.
    pub max_output: u64,
    /// How long the sandbox and output of an ended task are kept.
    pub keep_sandboxes: Duration,
    /// The bytes to keep free on the data directory's file system.
    pub disk_reserve: u64,
    /// Above this size, the cache drops the sent and downloaded files that no task waits for.
    pub content_cache_size: u64,
    /// How to get container images, and how many to keep.
    pub images: crate::ImageSettings,
    /// Set when the agent runs inside `allot dev` or `allot run --local`. Tasks then run as the
    /// current user and end with the agent, and missing cgroups are only a warning.
    pub embedded: bool,
    /// How many agents share this process. Each reports an equal part of it as its overhead.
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
            allow_mount: Vec::new(),
            cdi_dirs: vec!["/etc/cdi".into(), "/var/run/cdi".into()],
            shared_devices: ["/dev/fuse", "/dev/hugepages", "/dev/infiniband"]
                .map(Into::into)
                .into(),
            device_nodes: BTreeMap::new(),
            task_users: vec!["nobody".into()],
            file: None,
            max_processes: 4096,
            health_command: None,
            health_interval: Duration::from_secs(30),
            health_timeout: Duration::from_secs(10),
            max_output: 128 * MIB,
            keep_sandboxes: Duration::from_secs(90 * 24 * 3600),
            disk_reserve: 1024 * MIB,
            content_cache_size: 32 << 30,
            images: crate::ImageSettings::default(),
            embedded: false,
            agents_in_process: NonZeroU16::MIN,
        }
    }
}

/// An agent's configuration file.
#[derive(Clone, Debug)]
pub struct ConfigFile {
    /// The file to watch.
    pub path: PathBuf,
    /// Returns [`Config::task_users`] as it would be if the agent started now. It may block.
    pub read_task_users: fn() -> Result<Vec<String>, String>,
}

/// Whether an agent contains its tasks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ContainmentMode {
    /// Contain tasks if the machine allows it.
    #[default]
    Auto,
    /// Refuse to start if tasks cannot be contained.
    Required,
    /// Never contain tasks.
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
    /// Use cgroups if possible. They are required for an agent that is root and not embedded.
    #[default]
    Auto,
    /// Refuse to start without cgroups.
    Cgroups,
    /// Never use cgroups. Each task has a process group and no limits.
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
