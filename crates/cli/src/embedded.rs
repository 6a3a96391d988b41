//! A master and its agents inside this process, for `allot run --local` and `allot dev`.

use std::fs::Permissions;
use std::future::poll_fn;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::task::Poll;

use allot_agent::{Agent, ResourceOverrides};
use allot_master::{Master, Settings};
use allot_proto::{LocalUsers, Masters};
use anyhow::{Context, anyhow};

use crate::target::Target;

/// The most agents that one process may embed. Each has a store and a supervisor of its own.
pub const MAX_AGENTS: u16 = 32;
const FIRST_PORT: u16 = 31000;
const PORTS: u16 = 1000;

/// What to embed. The default is one agent, and no port.
pub struct EmbeddedOptions {
    /// From 1 to [`MAX_AGENTS`].
    pub agents: u16,
    /// Where the master serves. With a port, the agents serve the Mesos API too.
    pub listen: Option<SocketAddr>,
    /// The local users who may connect there, besides this process's user and root.
    pub allow_users: LocalUsers,
    /// Each agent's resources. Any that are left out are detected.
    pub resources: Option<ResourceOverrides>,
    /// If not zero, the agents have an attribute `rack` with this many values.
    pub racks: u16,
    /// Whether to contain tasks even without a port, as images and mounts need.
    pub contains_tasks: bool,
    pub settings: Settings,
}

impl Default for EmbeddedOptions {
    fn default() -> Self {
        Self {
            agents: 1,
            listen: None,
            allow_users: LocalUsers::default(),
            resources: None,
            racks: 0,
            contains_tasks: false,
            settings: Settings::default(),
        }
    }
}

/// A cluster that keeps its state in a temporary directory, and ends with this process.
pub struct Embedded {
    agents: Vec<Agent>,
    master: Master,
    directory: Directory,
}

/// A directory that is removed when this is dropped, even if the shutdown is interrupted.
struct Directory(PathBuf);

impl Drop for Directory {
    fn drop(&mut self) {
        if let Err(error) = allot_agent::remove_tree(&self.0) {
            tracing::warn!("cannot remove {}: {error}", self.0.display());
        }
    }
}

impl Embedded {
    /// Returns once every agent is registered.
    pub async fn start(options: EmbeddedOptions) -> anyhow::Result<Self> {
        let directory = tempfile::Builder::new()
            .prefix("allot-")
            // The stores hold the tasks' environments.
            .permissions(Permissions::from_mode(0o700))
            .tempdir()
            .context("cannot make a temporary directory; set TMPDIR to one that is writable")?;
        let directory = Directory(directory.keep());
        let mut config = allot_master::Config::new(directory.0.join("master"));
        config.has_port = options.listen.is_some();
        config.has_archive = config.has_port;
        if let Some(listen) = options.listen {
            config.listen = listen;
            config.extensions = crate::extensions::all(true);
        }
        config.allow_users = options.allow_users.clone();
        config.settings = options.settings.clone();
        let master = Master::start(config).await?;
        let mut cluster = Self { agents: Vec::new(), master, directory };
        match cluster.start_agents(&options).await {
            Ok(()) => Ok(cluster),
            Err(error) => {
                cluster.shutdown().await;
                Err(error)
            }
        }
    }

    async fn start_agents(&mut self, options: &EmbeddedOptions) -> anyhow::Result<()> {
        for index in 0..options.agents {
            let name = format!("agent-{index}");
            let mut config = allot_agent::Config::new(self.directory.0.join(&name));
            config.masters = self.masters();
            config.credentials = self.master.in_process_credentials();
            config.embedded = true;
            // The machine is the user's own.
            config.allow_mount = vec!["/".into()];
            config.agents_in_process = options.agents.try_into()?;
            config.resources = options.resources.clone().unwrap_or_default();
            if options.agents > 1 {
                // The agents share one machine, so each needs its own name and its own ports.
                let share = PORTS / options.agents;
                let first = FIRST_PORT + index * share;
                config.hostname = Some(name.parse()?);
                config.attributes = "address:127.0.0.1".parse()?;
                let ports = format!("[{first}-{}]", first + share - 1).parse()?;
                config.resources = config.resources.or_ports(ports);
            }
            if options.listen.is_none() && !options.contains_tasks {
                // Tasks of `--local` get the same access as the user who runs them.
                config.containment = allot_agent::ContainmentMode::Off;
            }
            if let Some(rack) = index.checked_rem(options.racks) {
                config.attributes.insert("rack", &format!("r{rack}"))?;
            }
            // Mesos frameworks know an agent by an address, so each has its own.
            let address = Ipv4Addr::from_bits(Ipv4Addr::LOCALHOST.to_bits() + 1 + u32::from(index));
            let listen = options.listen.map(|_| (address, 0).into());
            let mesos =
                allot_mesos::AgentApi::new(listen, &options.allow_users, Default::default());
            config.gateway = Some(mesos?);
            self.agents.push(Agent::start(config).await?);
        }
        for agent in &mut self.agents {
            agent.registered().await;
        }
        Ok(())
    }

    /// The target for connecting to the master from within this process.
    pub fn target(&self) -> Target {
        Target {
            masters: self.masters().to_string(),
            credentials: self.master.in_process_credentials(),
        }
    }

    /// Where other processes find the master, if it has a port.
    pub fn masters(&self) -> Masters {
        self.master.address().into()
    }

    /// Resolves if the master or an agent must stop.
    pub async fn failed(&mut self) -> anyhow::Error {
        let mut agents: Vec<_> = self.agents.iter_mut().map(|a| Box::pin(a.failed())).collect();
        let any_agent = poll_fn(|context| {
            let mut polls = agents.iter_mut().map(|failed| failed.as_mut().poll(context));
            polls.find(Poll::is_ready).unwrap_or(Poll::Pending)
        });
        tokio::select! {
            error = self.master.failed() => anyhow!(error).context("the master stopped"),
            error = any_agent => anyhow!(error).context("an agent stopped"),
        }
    }

    /// Kills the tasks that are left, and removes the temporary directory.
    pub async fn shutdown(self) {
        for agent in self.agents {
            agent.shutdown().await;
        }
        self.master.shutdown().await;
    }
}
