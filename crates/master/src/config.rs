//! A master's configuration.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use allot_core::Settings;
use allot_proto::LocalUsers;

use crate::Error;
use crate::extension::Extension;
use crate::replication::MEMBERS;

/// A master's configuration.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// Where the cluster's state is kept. It is created if it is missing.
    pub data_dir: PathBuf,
    /// The one port for gRPC and HTTP. Port 0 picks a free one.
    pub listen: SocketAddr,
    /// If false, the master is reachable only through
    /// [`Master::in_process_credentials`](crate::Master::in_process_credentials).
    pub has_port: bool,
    /// The address by which others reach this master, if it is not the one listened on.
    pub advertise: Option<String>,
    /// The `host:port` of every master in the group to create or join, including this one. Once it
    /// is a member, a master uses the list in its data directory.
    pub peers: Vec<String>,
    /// In a group, a leader that is silent for this long is replaced.
    pub election_timeout: Duration,
    /// In a group, the log is compacted after this many entries, and half as many are kept.
    pub checkpoint_entries: u64,
    /// A directory that `allot init` has made. With it, every call needs TLS and a token.
    pub credentials: Option<PathBuf>,
    /// Messages a second from one principal. A call counts as ten, and each KiB as one more.
    pub max_call_rate: u32,
    /// Calls and streams that one principal may have open.
    pub max_streams: u32,
    /// Connections that one principal may have, if it is neither an admin nor an agent.
    pub max_connections: u32,
    /// Without credentials, the users who are served besides the master's own and root.
    pub allow_users: LocalUsers,
    /// Without credentials, serve anyone who reaches the port, and allow addresses other than
    /// loopback.
    pub insecure: bool,
    /// How long the archive keeps a task, a run or an event.
    pub keep_history: Duration,
    /// The size at which the archive removes entries of the tenant that has most.
    pub history_bytes: u64,
    /// If false, this master keeps no archive, and cannot lead a cluster that has one.
    pub has_archive: bool,
    /// How many bytes of content one principal may have stored, and at most half of the disk.
    pub content_quota: u64,
    /// How long content is kept after its last use, once no task or job needs it.
    pub keep_content: Duration,
    /// The settings of the core.
    pub settings: Settings,
    /// Other crates' routes to serve on the port.
    pub extensions: Vec<Arc<dyn Extension>>,
}

impl Config {
    /// The defaults: `127.0.0.1:5050`, and the core's default settings.
    pub fn new(data_dir: impl Into<PathBuf>) -> Self {
        Self {
            data_dir: data_dir.into(),
            listen: (Ipv4Addr::LOCALHOST, 5050).into(),
            has_port: true,
            advertise: None,
            peers: Vec::new(),
            election_timeout: Duration::from_secs(1),
            checkpoint_entries: 1000,
            credentials: None,
            max_call_rate: 100_000,
            max_streams: 4000,
            max_connections: 4000,
            allow_users: LocalUsers::default(),
            insecure: false,
            keep_history: Duration::from_secs(90 * 24 * 3600),
            history_bytes: 8 << 30,
            has_archive: true,
            content_quota: 10 << 30,
            keep_content: Duration::from_secs(7 * 24 * 3600),
            settings: Settings::default(),
            extensions: Vec::new(),
        }
    }

    pub(crate) fn is_exposed(&self) -> bool {
        self.credentials.is_none() && !self.listen.ip().to_canonical().is_loopback()
    }

    /// The local users who may call this master or run another member of its group.
    pub(crate) fn users(&self) -> LocalUsers {
        if self.insecure || self.credentials.is_some() {
            return LocalUsers::everyone();
        }
        self.allow_users.clone()
    }

    /// Checks the settings, without reading any file.
    pub fn check(&self) -> Result<(), Error> {
        if self.is_exposed() && !self.insecure {
            return Err(Error::NotLoopback(self.listen));
        }
        if self.insecure && self.credentials.is_none() && !self.allow_users.is_empty() {
            return Err(Error::InsecureWithUsers);
        }
        if !(100..=60_000).contains(&self.election_timeout.as_millis()) {
            return Err(Error::ElectionTimeout);
        }
        if self.peers.len() > MEMBERS {
            return Err(Error::Peers(format!("a group has at most {MEMBERS} members")));
        }
        let Settings { offer_lease, agent_timeout, lost_after, .. } = self.settings;
        let spans = [
            ("offer-lease", offer_lease),
            ("agent-timeout", agent_timeout),
            ("lost-after", lost_after),
            ("keep-history", self.keep_history),
            ("keep-content", self.keep_content),
        ];
        match spans.into_iter().find(|(_, span)| span.is_zero()) {
            Some((name, _)) => Err(Error::ZeroDuration(name)),
            None => Ok(()),
        }
    }
}
