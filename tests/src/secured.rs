//! Masters with credentials from `allot init`, their agents, and `allot` with a token.

use std::fs::{self, Permissions};
use std::ops::Deref;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::{Arc, MutexGuard, PoisonError};

use crate::cluster::end_all;
use crate::group::ONE_AT_A_TIME;
use crate::{Agent, Daemon, Finished, Process, ReservedPort, Site};

/// A cluster on loopback that takes only TLS and tokens. Dropping it ends all that it started.
///
/// It is also a [`Site`]. Commands are given as one string, split at spaces.
pub struct Secured {
    pub masters: Vec<Daemon>,
    pub agents: Vec<Agent>,
    /// Each master's `host:port`.
    pub addresses: Vec<String>,
    site: Arc<Site>,
    _ports: Vec<ReservedPort>,
    _turn: Option<MutexGuard<'static, ()>>,
}

impl Deref for Secured {
    type Target = Site;

    fn deref(&self) -> &Site {
        &self.site
    }
}

impl Secured {
    /// So many masters, which listen, and no agent yet.
    pub fn start(masters: usize) -> Self {
        let mut cluster = Self::define(masters);
        cluster.init(&format!("--masters {}", cluster.addresses.join(","))).success();
        (0..masters).for_each(|index| cluster.restart_master(index));
        cluster
    }

    /// As [`start`](Self::start), but before `allot init`.
    pub fn define(masters: usize) -> Self {
        let _turn =
            (masters > 1).then(|| ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner));
        let site = Arc::new(Site::new());
        let _ports: Vec<_> = (0..masters).map(|_| ReservedPort::reserve()).collect();
        let addresses: Vec<_> = _ports.iter().map(|it| it.address().to_string()).collect();
        let (peers, own) =
            (addresses.join(","), site.root().join("init/127.0.0.1").display().to_string());
        let define = |(index, address): (usize, &String)| {
            let mut flags =
                vec![("--listen", &**address), ("--credentials", &own), ("--log-level", "debug")];
            flags.extend((masters > 1).then_some(("--peers", &*peers)));
            Daemon::new(&site, "allot-master", &format!("master-{index}"), &flags, &[])
        };
        let masters = addresses.iter().enumerate().map(define).collect();
        Self { masters, agents: Vec::new(), addresses, site, _ports, _turn }
    }

    /// Runs `allot init` on this cluster's directory.
    #[track_caller]
    pub fn init(&self, flags: &str) -> Finished {
        self.run("allot", ["init", &self.file("")].into_iter().chain(flags.split(' ')))
    }

    /// The path of something in that directory. All masters share `127.0.0.1/`.
    pub fn file(&self, name: &str) -> String {
        self.root().join("init").join(name).display().to_string()
    }

    /// Replaces, in one step, a file that only its owner can read.
    pub fn put(&self, path: &str, text: &str) {
        let draft = PathBuf::from(format!("{path}.new"));
        fs::write(&draft, text).expect("our own directory");
        fs::set_permissions(&draft, Permissions::from_mode(0o600)).expect("our own file");
        fs::rename(draft, path).expect("our own directory");
    }

    /// Starts a master, after a `kill -9` if it is running, and waits until it listens.
    #[track_caller]
    pub fn restart_master(&mut self, index: usize) {
        self.masters[index].spawn();
        self.masters[index].process().wait_for_output("listening on");
    }

    /// Starts an agent with this `ALLOT_TOKEN`, and waits until it has registered.
    #[track_caller]
    pub fn add_agent(&mut self, token: &str, flags: &[&str]) {
        let mut agent = Agent::new(&self.site, self.agents.len(), &self.addresses.join(","), flags);
        agent.daemon.variables =
            vec![("ALLOT_TOKEN", token.into()), ("ALLOT_LOG_LEVEL", "trace".into())];
        agent.daemon.spawn();
        agent.daemon.process().wait_for_output("registered with the master");
        self.agents.push(agent);
    }

    /// The token in `admin.toml`.
    pub fn admin_token(&self) -> String {
        let config = fs::read_to_string(self.file("admin.toml")).expect("allot init has run");
        config.split('"').find(|it| it.starts_with("allot.")).expect("a token").into()
    }

    /// Runs `allot` with `admin.toml` as its configuration.
    #[track_caller]
    pub fn admin(&self, command: &str) -> Finished {
        self.run(
            "allot",
            ["--config", &self.file("admin.toml")].into_iter().chain(command.split(' ')),
        )
    }

    /// What `allot token create` prints with these arguments.
    #[track_caller]
    pub fn token(&self, arguments: &str) -> String {
        self.admin(&format!("token create {arguments}")).success().stdout.trim_end().into()
    }

    /// Starts `allot` with this `ALLOT_TOKEN`, and with all masters.
    pub fn spawn(&self, token: &str, command: &str) -> Process {
        let mut allot = self.command("allot");
        allot.env("ALLOT_MASTER", self.addresses.join(",")).env("ALLOT_TOKEN", token);
        self.site.start(allot.args(command.split(' ')))
    }

    /// As [`spawn`](Self::spawn), to its end.
    #[track_caller]
    pub fn allot(&self, token: &str, command: &str) -> Finished {
        self.spawn(token, command).wait()
    }
}

impl Drop for Secured {
    fn drop(&mut self) {
        end_all(&self.site, &mut self.masters, &self.agents);
    }
}
