//! `allot-agent`: its flags, and its life from start to shutdown.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use allot_agent::{Agent, Config, ContainmentMode, IsolationMode, Mirrors, ResourceOverrides};
use allot_model::{Attributes, Hostname, Quantities, units};
use allot_proto::{Credentials, LocalUsers, Masters};
use anyhow::ensure;
use sd_notify::NotifyState;

use super::{CommonFlags, Daemon, LAYERS_HELP, notify, values};
use crate::signals::StopSignals;

const EXAMPLES: &str = "\
Examples:
  allot-agent --data-dir /var/lib/allot-agent --master 10.0.0.1:5050 --task-users nobody
  allot-agent --data-dir ./agent --resources 'cpus:4;mem:8GiB' --attributes 'rack:r1'
  allot-agent --data-dir ./agent --resources 'cpus:2;mem:1GiB;cpus(db):4;mem(db):8GiB'
  allot-agent --data-dir /var/lib/allot-agent --master m1,m2,m3 --token-file agent.token
  allot-agent --config /etc/allot/agent.toml";

/// An agent of an Allot cluster: it offers this machine's resources, and runs tasks on them
#[derive(Debug, clap::Parser)]
#[command(name = "allot-agent", version, after_help = format!("{LAYERS_HELP}\n\n{EXAMPLES}"))]
struct Flags {
    #[command(flatten)]
    common: CommonFlags,
    /// Where to find the master
    #[arg(long, value_name = "ADDR,...", default_value_t)]
    master: Masters,
    /// A file with a join token, which the agent trades for a credential of its own [default: the
    /// token in ALLOT_TOKEN]
    #[arg(long, value_name = "FILE", value_parser = values::directory)]
    token_file: Option<PathBuf>,
    /// The CAs to verify masters against, in PEM [default: the one that the token pins]
    #[arg(long, value_name = "FILE", value_parser = values::directory)]
    ca_file: Option<PathBuf>,
    /// Without a token, also trust a master on this machine that one of these users runs [default:
    /// only the agent's own user, root and allot]
    #[arg(long, value_name = "USER,...")]
    master_user: Option<LocalUsers>,
    /// The name under which this agent is listed [default: the machine's]
    #[arg(long, value_name = "NAME")]
    hostname: Option<Hostname>,
    /// The resources to offer, as in 'cpus:4;mem:8GiB;ports:[31000-32000]'; the rest are detected.
    /// An entry such as 'cpus(ROLE):2' is reserved for that role
    #[arg(long, value_name = "NAME:AMOUNT;...")]
    resources: Option<ResourceOverrides>,
    /// Attributes for constraints to test, as in 'rack:r1;zone:west'
    #[arg(long, value_name = "NAME:VALUE;...")]
    attributes: Option<Attributes>,
    /// Memory to leave for the system when mem is detected [default: 5%, at least 256MiB]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size, allow_hyphen_values = true)]
    system_reserve: Option<u64>,
    /// What running one task costs beyond the task itself, as in 'cpus:0.25;mem:128MiB'
    #[arg(long, value_name = "NAME:AMOUNT;...", default_value = "none")]
    #[arg(value_parser = allot_model::parse_overhead)]
    executor_overhead: Quantities,
    /// How long a custom executor may stay unsubscribed, or keep the memory of an ended task
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    #[arg(default_value_t = values::Span(Config::new(PathBuf::new()).executor_timeout))]
    executor_timeout: values::Span,
    /// Where to serve the Mesos executor API and agent endpoints; port 0 picks a free one
    /// [default: nowhere]
    #[arg(long, value_name = "ADDR", value_parser = values::listen_address)]
    mesos_listen: Option<SocketAddr>,
    /// The users who may read every sandbox there without a token, besides the agent's own and root
    #[arg(long, value_name = "USER,...")]
    allow_users: Option<LocalUsers>,
    /// Variables for tasks and executors of the Mesos API, as in 'PATH=/opt/bin:/bin;LANG=C'
    /// [default: the agent's own PATH]
    #[arg(long, value_name = "NAME=VALUE;...", value_parser = values::variables)]
    mesos_env: Option<BTreeMap<String, String>>,
    /// How to limit tasks: auto, cgroups or none
    #[arg(long, value_name = "MODE", default_value = "auto")]
    isolation: IsolationMode,
    /// The cgroup beneath which tasks run [default: the one the agent starts in]
    #[arg(long, value_name = "PATH", value_parser = values::directory)]
    cgroup_root: Option<PathBuf>,
    /// Whether to keep each principal's tasks from the others' processes, files and devices: auto,
    /// required or off
    #[arg(long, value_name = "MODE", default_value = "auto")]
    containment: ContainmentMode,
    /// Without containment, let one Unix user run the tasks of several principals, which can then
    /// read and kill each other
    #[arg(long, value_name = "BOOL", value_parser = units::parse_bool, action = clap::ArgAction::Set)]
    #[arg(num_args = 0..=1, default_missing_value = "true", default_value_t = false)]
    mix_principals: bool,
    /// Files and directories that contained tasks do not see
    #[arg(long, value_name = "PATH,...", value_parser = values::paths)]
    hide: Option<values::Paths>,
    /// The directories beneath which tasks may --mount paths, with the rights of their user
    /// [default: none]
    #[arg(long, value_name = "DIR,...", value_parser = values::paths)]
    allow_mount: Option<values::Paths>,
    /// Where CDI files name the drivers that a GPU needs in an image [default:
    /// /etc/cdi,/var/run/cdi]
    #[arg(long, value_name = "DIR,...", value_parser = values::paths)]
    cdi_dirs: Option<values::Paths>,
    /// The devices in /dev that every contained task can use, besides null, zero, random and
    /// terminals [default: /dev/fuse,/dev/hugepages,/dev/infiniband]
    #[arg(long, value_name = "PATH,...", value_parser = values::paths)]
    shared_devices: Option<values::Paths>,
    /// The device files of devices that are not detected by name, as in
    /// 'gpus:0=/dev/dri/renderD128,/dev/kfd;fpga:a=/dev/xdma0_user'
    #[arg(long, value_name = "KIND:NAME=PATH,...;...", value_parser = values::device_nodes)]
    device_nodes: Option<BTreeMap<String, String>>,
    /// The users as whom an agent run by root may start tasks; the first is the default, and @GROUP
    /// stands for a group's members. Changes to accounts, or to this key in the --config file, need
    /// no restart [default: nobody]
    #[arg(long, value_name = "USER,...")]
    task_users: Option<String>,
    /// The most processes and threads that one task may have
    #[arg(long, value_name = "COUNT", value_parser = values::count::<u64>)]
    #[arg(default_value_t = Config::new(PathBuf::new()).max_processes)]
    max_processes: u64,
    /// A shell command that tells whether this machine is fit for tasks; while it fails, the agent
    /// takes no new ones, and its output is the reason
    #[arg(long, value_name = "COMMAND")]
    health_command: Option<String>,
    /// The time between two runs of the health command
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    #[arg(default_value_t = values::Span(Config::new(PathBuf::new()).health_interval))]
    health_interval: values::Span,
    /// A run of the health command that takes longer has failed
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    #[arg(default_value_t = values::Span(Config::new(PathBuf::new()).health_timeout))]
    health_timeout: values::Span,
    /// How much to keep of a task's stdout, and again of its stderr [default: 128MiB]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size, allow_hyphen_values = true)]
    max_output: Option<u64>,
    /// How long to keep the sandbox and output of an ended task; past 7d, only while a quarter of
    /// the disk is free [default: 90d]
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    keep_sandboxes: Option<values::Span>,
    /// Space to keep free on the data directory's file system [default: 1GiB]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size, allow_hyphen_values = true)]
    disk_reserve: Option<u64>,
    /// Above this size, the cache drops sent and downloaded files that no task waits for; at most a
    /// quarter of the disk [default: 32GiB]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size, allow_hyphen_values = true)]
    content_cache_size: Option<u64>,
    /// The servers to ask for images in place of a registry, in order, as in
    /// 'docker.io=mirror.lan:5000,docker.io=docker.io'
    #[arg(long, value_name = "REGISTRY=SERVER,...")]
    registry_mirrors: Option<Mirrors>,
    /// CAs to trust for registries besides the machine's, in PEM
    #[arg(long, value_name = "FILE", value_parser = values::directory)]
    registry_ca_file: Option<PathBuf>,
    /// The registries that may use plain HTTP [default: only those on loopback]
    #[arg(long, value_name = "HOST:PORT,...")]
    http_registries: Option<String>,
    /// Above this size, the cache drops the images that no task uses [default: 64GiB]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size, allow_hyphen_values = true)]
    image_cache_size: Option<u64>,
    /// How long to keep an image after its last use [default: 7d]
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    keep_images: Option<values::Span>,
    /// The most that one image may unpack to [default: 32GiB]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size, allow_hyphen_values = true)]
    max_image_size: Option<u64>,
}

impl Flags {
    fn task_users(&self) -> anyhow::Result<Vec<String>> {
        let Some(list) = &self.task_users else { return Ok(Config::new("").task_users) };
        let names = Vec::from_iter(list.split([',', ' ']).filter(|name| !name.is_empty()));
        allot_agent::check_task_users(&names)?;
        Ok(names.into_iter().map(String::from).collect())
    }
}

impl Daemon for Flags {
    type Config = Config;

    /// One is enough, since slow work runs on other threads and processes. The cores are for tasks.
    const THREADS: Option<usize> = Some(1);

    fn common(&self) -> &CommonFlags {
        &self.common
    }

    fn config(&self) -> anyhow::Result<Config> {
        ensure!(
            !(self.cgroup_root.is_some() && matches!(self.isolation, IsolationMode::None)),
            "--isolation none makes no cgroups, so it has no use for --cgroup-root; drop one"
        );
        let mut config = Config::new(self.common.data_dir()?);
        config.masters = self.master.clone();
        config.credentials =
            Credentials::from_files_or_env(self.token_file.clone(), self.ca_file.clone())?
                .with_master_users(self.master_user.clone().unwrap_or_default());
        config.hostname = self.hostname.clone();
        config.resources = self.resources.clone().unwrap_or_default();
        config.attributes = self.attributes.clone().unwrap_or_default();
        config.system_reserve = self.system_reserve;
        config.executor_overhead = self.executor_overhead.clone();
        config.executor_timeout = self.executor_timeout.0;
        config.gateway = Some(allot_mesos::AgentApi::new(
            self.mesos_listen,
            &self.allow_users.clone().unwrap_or_default(),
            self.mesos_env.clone().unwrap_or_default(),
        )?);
        config.isolation = self.isolation;
        config.cgroup_root = self.cgroup_root.clone();
        config.containment = self.containment;
        config.mix_principals = self.mix_principals;
        config.hide = self.hide.clone().unwrap_or_default();
        config.allow_mount = self.allow_mount.clone().unwrap_or_default();
        config.cdi_dirs = self.cdi_dirs.clone().unwrap_or(config.cdi_dirs);
        config.shared_devices = self.shared_devices.clone().unwrap_or(config.shared_devices);
        config.device_nodes = self.device_nodes.clone().unwrap_or_default();
        config.max_processes = self.max_processes;
        config.health_command = self.health_command.clone();
        config.health_interval = self.health_interval.0;
        config.health_timeout = self.health_timeout.0;
        config.max_output = self.max_output.unwrap_or(config.max_output);
        config.keep_sandboxes = self.keep_sandboxes.map_or(config.keep_sandboxes, |span| span.0);
        config.disk_reserve = self.disk_reserve.unwrap_or(config.disk_reserve);
        config.content_cache_size = self.content_cache_size.unwrap_or(config.content_cache_size);
        let images = &mut config.images;
        images.mirrors = self.registry_mirrors.clone().unwrap_or_default();
        images.ca_file = self.registry_ca_file.clone();
        let registries = self.http_registries.iter().flat_map(|list| list.split([',', ' ']));
        images.http_registries = registries.filter(|it| !it.is_empty()).map(Into::into).collect();
        images.cache_size = self.image_cache_size.unwrap_or(images.cache_size);
        images.keep_for = self.keep_images.map_or(images.keep_for, |span| span.0);
        images.max_size = self.max_image_size.unwrap_or(images.max_size);
        images.check()?;
        config.task_users = self.task_users()?;
        Ok(config)
    }

    fn watch_file(config: &mut Config, path: PathBuf) {
        let read_task_users = || {
            let read = super::read_flags::<Self>().and_then(|flags| flags.task_users());
            read.map_err(|error| crate::failure::one_line(&error))
        };
        config.file = Some(allot_agent::ConfigFile { path, read_task_users });
    }

    async fn serve(config: Config) -> anyhow::Result<()> {
        let mut signals = StopSignals::catch()?;
        super::raise_open_files()?;
        super::data_dir::claim(&config.data_dir)?;
        let mut agent = Agent::start(config).await?;
        // Ready is sent before the agent has registered, so that a master that is down does not
        // fail this systemd unit.
        notify(NotifyState::Ready);
        let outcome = signals.or_failure(agent.failed()).await;
        notify(NotifyState::Stopping);
        signals.unless_repeated(agent.shutdown()).await?;
        Ok(outcome?)
    }
}

pub(crate) fn command() -> clap::Command {
    <Flags as clap::CommandFactory>::command()
}

/// Runs the agent until a signal or a failure stops it. Its tasks run on.
pub fn main() -> ExitCode {
    super::main::<Flags>()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::daemon::layers::read_all;

    fn config(file: &str) -> String {
        format!("{:?}", read_all::<Flags>(file, &[], &[]).unwrap().config().unwrap())
    }

    #[test]
    fn a_file_means_the_same_however_it_is_saved() {
        let plain = "data-dir = 'd'\nmaster = 'a:1,b:2'\ntask-users = 'x,y'\nmax-processes = '9'\n\
                     resources = 'cpus:0.5;mem:1GiB;ports:[80,90-99];gpus:{0,1}'\n\
                     attributes = 'rack:r1;version:1.10'\n";
        let typed = "data_dir = 'd'\nmaster = ['a:1', 'b:2']\nTASK_USERS = ['x', 'y']\n\
                     max_processes = 9\nattributes = { rack = 'r1', version = 1.10 }\n\
                     [resources]\ncpus = 0.5\nmem = 1_024\nports = [80, '90-99']\ngpus = [0, 1]\n";
        let windows = format!("\u{feff}{}", plain.replace('\n', "\r\n"));
        assert_eq!(
            config("data-dir = 'd'\nmesos-env = { PATH = '/a:/b', Options = '-Dx=1' }"),
            config("data-dir = 'd'\nmesos-env = 'PATH=/a:/b; Options=-Dx=1;'")
        );
        assert!(config(plain).contains("1.10"));
        assert_eq!(config(typed), config(plain));
        assert_eq!(config(&windows), config(plain));
        assert_eq!(
            config("data-dir = 'd'\nresources = { 'cpus(a)' = 1, 'ports(a)' = [80] }"),
            config("data-dir = 'd'\nresources = 'cpus(a):1;ports(a):[80]'")
        );
    }
}
