//! A master and its agents as real processes, and `allot` pointed at them.

use std::ffi::{OsStr, OsString};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::network::Machine;
use crate::site::kill_all;
use crate::wait::poll;
use crate::{Finished, Process, ReservedPort, Site, is_root};

/// What an agent has unless a test says otherwise, whatever the machine has.
pub const DEFAULT_RESOURCES: &str = "cpus:4;mem:4GiB;disk:10GiB;ports:[31000-32000]";

const CLEAN_EXIT: Duration = Duration::from_secs(10);

/// A daemon that can be stopped, and started again with the same flags and data directory.
pub struct Daemon {
    site: Arc<Site>,
    program: &'static str,
    data_dir: PathBuf,
    /// The flags of its next start.
    pub flags: Vec<OsString>,
    /// The variables of its next start.
    pub variables: Vec<(&'static str, String)>,
    /// Where it runs, if not on the host's network.
    pub(crate) machine: Option<Arc<Machine>>,
    process: Option<Process>,
    earlier_logs: String,
}

impl Daemon {
    /// Each of `defaults` applies unless `flags` names it.
    pub(crate) fn new(
        site: &Arc<Site>,
        program: &'static str,
        name: &str,
        defaults: &[(&str, &str)],
        flags: &[&str],
    ) -> Self {
        let is_given = |name| flags.iter().any(|flag| flag.split('=').next() == Some(name));
        let defaults = defaults.iter().filter(|(name, _)| !is_given(*name));
        let flags = defaults.flat_map(|&(name, value)| [name, value]).chain(flags.iter().copied());
        Self {
            site: site.clone(),
            program,
            data_dir: site.root().join(name),
            flags: flags.map(OsString::from).collect(),
            variables: Vec::new(),
            machine: None,
            process: None,
            earlier_logs: String::new(),
        }
    }

    /// Its `--data-dir`.
    pub fn data_dir(&self) -> &Path {
        &self.data_dir
    }

    /// The command that starts it.
    pub fn command(&self) -> Command {
        let mut command = self.site.command(self.program);
        command
            .arg("--data-dir")
            .arg(&self.data_dir)
            .args(&self.flags)
            .envs(self.variables.clone());
        self.machine.as_ref().map(|machine| machine.enter(&command)).unwrap_or(command)
    }

    /// Starts it, and does not wait for it to be ready. An earlier process is killed first.
    pub fn spawn(&mut self) {
        self.kill();
        self.process = Some(self.site.start(&mut self.command()));
    }

    /// Its process. Panics if it has been stopped.
    #[track_caller]
    pub fn process(&self) -> &Process {
        self.process.as_ref().expect("a running daemon")
    }

    /// Its process id. Panics if it has been stopped.
    #[track_caller]
    pub fn pid(&self) -> u32 {
        self.process().pid()
    }

    /// `kill -9`, and waits for its end. An agent's supervisor and tasks are not touched.
    pub fn kill(&mut self) {
        if let Some(process) = self.process.take() {
            self.earlier_logs += &process.stderr();
        }
    }

    /// Sends a signal, and waits for its end.
    #[track_caller]
    pub fn stop(&mut self, signal: Signal) -> Finished {
        self.process().signal(signal);
        self.wait()
    }

    /// Waits for it to exit by itself.
    #[track_caller]
    pub fn wait(&mut self) -> Finished {
        let finished = self.process.take().expect("a running daemon").wait();
        self.earlier_logs += &finished.stderr;
        finished
    }

    /// All that it has logged, over all its starts.
    pub fn log(&self) -> String {
        self.earlier_logs.clone() + &self.process.as_ref().map(Process::stderr).unwrap_or_default()
    }
}

/// An agent's daemon, and the name under which it is listed.
pub struct Agent {
    pub hostname: String,
    pub daemon: Daemon,
}

impl Agent {
    pub(crate) fn new(site: &Arc<Site>, index: usize, masters: &str, flags: &[&str]) -> Self {
        let name = format!("agent-{index}");
        let mut defaults = vec![
            ("--master", masters),
            ("--hostname", &name),
            ("--isolation", "none"),
            ("--resources", DEFAULT_RESOURCES),
        ];
        defaults.extend(is_root().then_some(("--task-users", "nobody")));
        let daemon = Daemon::new(site, "allot-agent", &name, &defaults, flags);
        let given = flags.windows(2).find(|pair| pair[0] == "--hostname").map(|pair| pair[1]);
        Self { hostname: given.unwrap_or(&name).to_string(), daemon }
    }
}

/// One master and any number of agents. Dropping it ends them, their supervisors and their tasks.
///
/// It is also a [`Site`]: see there for `scratch`, `processes` and `start`.
pub struct Cluster {
    pub master: Daemon,
    pub agents: Vec<Agent>,
    port: ReservedPort,
    site: Arc<Site>,
}

impl Deref for Cluster {
    type Target = Site;

    fn deref(&self) -> &Site {
        &self.site
    }
}

impl Cluster {
    /// A master and one connected agent, with [`DEFAULT_RESOURCES`].
    pub fn start() -> Self {
        Self::with_agent(&[])
    }

    /// A master and one connected agent, which gets these flags as in [`add_agent`](Self::add_agent).
    pub fn with_agent(flags: &[&str]) -> Self {
        let mut cluster = Self::with_master(&[]);
        cluster.add_agent(flags);
        cluster
    }

    /// A serving master with these flags, and no agent yet.
    pub fn with_master(flags: &[&str]) -> Self {
        let (site, port) = (Arc::new(Site::new()), ReservedPort::reserve());
        let address = port.address().to_string();
        let master = Daemon::new(&site, "allot-master", "master", &[("--listen", &address)], flags);
        let mut cluster = Self { master, agents: Vec::new(), port, site };
        cluster.restart_master();
        cluster
    }

    /// The master's `host:port`, the same across restarts.
    pub fn address(&self) -> String {
        self.port.address().to_string()
    }

    /// Starts an agent, waits until it is connected, and gives its index in `agents`.
    ///
    /// Unless `flags` name them, it gets `--hostname agent-INDEX`, `--isolation none`,
    /// [`DEFAULT_RESOURCES`] and, under root, `--task-users nobody`.
    pub fn add_agent(&mut self, flags: &[&str]) -> usize {
        let index = self.define_agent(flags);
        self.restart_agent(index);
        index
    }

    /// As [`add_agent`](Self::add_agent), but does not start it.
    pub fn define_agent(&mut self, flags: &[&str]) -> usize {
        self.agents.push(Agent::new(&self.site, self.agents.len(), &self.address(), flags));
        self.agents.len() - 1
    }

    /// `kill -9` of the master.
    pub fn kill_master(&mut self) {
        self.master.kill();
    }

    /// Starts the master on its port and directory, after a `kill -9` if it is running, and waits
    /// until it serves.
    #[track_caller]
    pub fn restart_master(&mut self) {
        self.master.spawn();
        self.master.process().wait_for_output("listening on");
    }

    /// `kill -9` of an agent. Its supervisor and tasks live on.
    pub fn kill_agent(&mut self, index: usize) {
        self.agents[index].daemon.kill();
    }

    /// Starts an agent on its directory, after a `kill -9` if it is running, and waits until the
    /// master lists it as connected.
    #[track_caller]
    pub fn restart_agent(&mut self, index: usize) {
        self.kill_agent(index);
        // Otherwise the old connection could pass for the new one.
        self.wait_until("the master misses the agent", || !self.is_connected(index));
        self.agents[index].daemon.spawn();
        let daemon = &self.agents[index].daemon;
        self.wait_until("the agent is connected", || {
            assert!(daemon.process().is_running(), "the agent exited:\n{}", daemon.log());
            self.is_connected(index)
        });
    }

    fn is_connected(&self, index: usize) -> bool {
        let hostname = self.agents[index].hostname.as_str();
        let agents = self.list(["agents"]);
        agents.iter().any(|agent| agent["hostname"] == hostname && agent["state"] == "connected")
    }

    /// A binary or an example, with `ALLOT_MASTER` set. Pass it to [`Site::start`].
    pub fn command(&self, program: &str) -> Command {
        let mut command = self.site.command(program);
        command.env("ALLOT_MASTER", self.address());
        command
    }

    /// Starts `allot` in the background.
    pub fn spawn(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Process {
        self.site.start(self.command("allot").args(args))
    }

    /// Runs `allot` to its end.
    #[track_caller]
    pub fn allot(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Finished {
        self.spawn(args).wait()
    }

    /// Runs `allot ARGS --json`, asserts success, and parses the output.
    #[track_caller]
    pub fn json(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Value {
        self.site.start(self.command("allot").args(args).arg("--json")).wait().json()
    }

    /// As [`json`](Self::json), for a listing.
    #[track_caller]
    pub fn list(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Vec<Value> {
        match self.json(args) {
            Value::Array(items) => items,
            other => panic!("expected an array, got {other}"),
        }
    }

    /// The tasks in this state, such as `running` or `finished`.
    #[track_caller]
    pub fn tasks_in(&self, state: &str) -> Vec<Value> {
        self.list(["tasks"]).into_iter().filter(|task| task["state"] == state).collect()
    }

    /// [`wait_for`](crate::wait_for).
    #[track_caller]
    pub fn wait_for<T>(&self, what: &str, probe: impl FnMut() -> Option<T>) -> T {
        crate::wait_for(what, probe)
    }

    /// [`wait_until`](crate::wait_until).
    #[track_caller]
    pub fn wait_until(&self, what: &str, holds: impl FnMut() -> bool) {
        crate::wait_until(what, holds);
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        end_all(&self.site, [&mut self.master], &self.agents);
    }
}

/// Masters go first, so that nothing new is launched. Agents go last and by SIGTERM, so that they
/// can remove their cgroups.
pub(crate) fn end_all<'a>(
    site: &Site,
    masters: impl IntoIterator<Item = &'a mut Daemon>,
    agents: &[Agent],
) {
    masters.into_iter().for_each(Daemon::kill);
    poll(CLEAN_EXIT, || kill_all(site.task_processes()));
    for process in agents.iter().filter_map(|agent| agent.daemon.process.as_ref()) {
        process.signal(Signal::SIGTERM);
        process.signal(Signal::SIGCONT);
        poll(CLEAN_EXIT, || (!process.is_running()).then_some(()));
    }
}
