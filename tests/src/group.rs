//! A group of masters and its agents as real processes, on loopback or on a [`Network`].

use std::ffi::OsStr;
use std::ops::Deref;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde_json::Value;

use crate::cluster::end_all;
use crate::network::Machine;
use crate::{Agent, Daemon, Finished, Network, Process, ReservedPort, Site, wait_for, wait_until};

/// Several groups on few cores starve each other until none can keep a leader.
pub(crate) static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

/// A master's daemon, and its `host:port`.
pub struct Member {
    pub address: String,
    pub daemon: Daemon,
    _port: Option<ReservedPort>,
}

/// Runs `allot` with a list of masters, from any thread.
#[derive(Clone)]
pub struct Client {
    /// Its `ALLOT_MASTER`.
    pub masters: String,
    machine: Option<Arc<Machine>>,
    site: Arc<Site>,
}

impl Deref for Client {
    type Target = Site;

    fn deref(&self) -> &Site {
        &self.site
    }
}

impl Client {
    /// Starts `allot` in the background.
    pub fn spawn(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Process {
        let mut command = self.site.command("allot");
        command.env("ALLOT_MASTER", &self.masters).args(args);
        let entered = self.machine.as_ref().map(|machine| machine.enter(&command));
        self.site.start(&mut entered.unwrap_or(command))
    }

    /// Runs `allot` to its end.
    #[track_caller]
    pub fn allot(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Finished {
        self.spawn(args).wait()
    }

    /// Runs `allot COMMAND --json`, asserts success, and parses the output.
    #[track_caller]
    pub fn json(&self, command: &str) -> Value {
        self.allot(command.split(' ').chain(["--json"])).json()
    }

    /// As [`json`](Self::json), for a listing.
    #[track_caller]
    pub fn list(&self, command: &str) -> Vec<Value> {
        self.json(command).as_array().expect("an array").clone()
    }
}

/// Masters and agents. Dropping it ends them, their supervisors and their tasks.
///
/// It is also a [`Client`] that is given the first three masters. A second group waits until the
/// first is dropped.
pub struct Group {
    pub masters: Vec<Member>,
    pub agents: Vec<Agent>,
    network: Option<Network>,
    client: Client,
    _turn: MutexGuard<'static, ()>,
}

impl Deref for Group {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Group {
    /// Three masters with these flags that have formed a group, and no agent yet.
    pub fn start(flags: &[&str]) -> Self {
        Self::define(flags).form()
    }

    /// As [`start`](Self::start), but none of them runs yet.
    pub fn define(flags: &[&str]) -> Self {
        Self::define_on(None, flags)
    }

    /// As [`start`](Self::start), with a machine for each master and for so many agents. The
    /// masters have machines 0 to 2, and the agents those that follow.
    pub fn start_on_network(agents: usize, flags: &[&str]) -> Self {
        Self::define_on(Some(3 + agents), &[flags, &["--insecure"]].concat()).form()
    }

    fn define_on(machines: Option<usize>, flags: &[&str]) -> Self {
        let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
        let site = Arc::new(Site::new());
        let network = machines.map(|count| Network::new(&site, count));
        let machine = network.as_ref().map(|it| it.switch.clone());
        let client = Client { masters: String::new(), machine, site };
        let mut group = Self { masters: Vec::new(), agents: Vec::new(), network, client, _turn };
        (0..3).for_each(|_| _ = group.define_master(flags));
        let all: Vec<_> = group.masters.iter().map(|it| it.address.as_str()).collect();
        group.client.masters = all.join(",");
        for member in &mut group.masters {
            member.daemon.flags.extend(["--peers".into(), (&group.client.masters).into()]);
        }
        group
    }

    fn form(mut self) -> Self {
        (0..3).for_each(|index| self.restart_master(index));
        self.wait_for_members(&[0, 1, 2]);
        self
    }

    fn define_master(&mut self, flags: &[&str]) -> usize {
        let index = self.masters.len();
        let port = self.network.is_none().then(ReservedPort::reserve);
        let address = match &port {
            Some(port) => port.address().to_string(),
            None => format!("{}:5050", Network::ip(index)),
        };
        let (name, defaults) = (format!("master-{index}"), [("--listen", address.as_str())]);
        let mut daemon = Daemon::new(&self.client.site, "allot-master", &name, &defaults, flags);
        daemon.machine = self.network.as_ref().map(|it| it.machines[index].clone());
        self.masters.push(Member { address, daemon, _port: port });
        index
    }

    /// Starts one more master on loopback, which waits to be added, and gives its index.
    pub fn start_newcomer(&mut self, flags: &[&str]) -> usize {
        let index = self.define_master(flags);
        let all: Vec<_> = self.masters.iter().map(|it| it.address.as_str()).collect();
        let peers = all.join(",");
        self.masters[index].daemon.flags.extend(["--peers".into(), peers.into()]);
        self.restart_master(index);
        index
    }

    /// Starts a master on its port and directory, after a `kill -9` if it is running, and waits
    /// until it listens.
    #[track_caller]
    pub fn restart_master(&mut self, index: usize) {
        let daemon = &mut self.masters[index].daemon;
        daemon.spawn();
        daemon.process().wait_for_output("listening on");
    }

    /// Starts an agent, waits until it has registered, and gives its index. Its flags are as in
    /// [`Cluster::add_agent`](crate::Cluster::add_agent).
    #[track_caller]
    pub fn add_agent(&mut self, flags: &[&str]) -> usize {
        let index = self.agents.len();
        let mut agent = Agent::new(&self.client.site, index, &self.client.masters, flags);
        agent.daemon.machine = self.network.as_ref().map(|it| it.machines[3 + index].clone());
        self.agents.push(agent);
        self.restart_agent(index);
        index
    }

    /// Starts an agent on its directory, after a `kill -9` if it is running, and waits until it
    /// has registered.
    #[track_caller]
    pub fn restart_agent(&mut self, index: usize) {
        let daemon = &mut self.agents[index].daemon;
        daemon.spawn();
        daemon.process().wait_for_output("registered with the master");
    }

    /// A client that is given only these masters.
    pub fn client(&self, masters: &[usize]) -> Client {
        let addresses: Vec<_> = masters.iter().map(|&it| &*self.masters[it].address).collect();
        Client { masters: addresses.join(","), ..self.client.clone() }
    }

    /// Panics if the group is on loopback.
    pub fn network(&self) -> &Network {
        self.network.as_ref().expect("a group on a network")
    }

    fn index_of(&self, view: &Value) -> usize {
        let index = self.masters.iter().position(|it| view["address"] == it.address);
        index.unwrap_or_else(|| panic!("a master that was not started here: {view}"))
    }

    /// Waits until one of these masters leads, and gives its index.
    #[track_caller]
    pub fn leader_among(&self, masters: &[usize]) -> usize {
        wait_for("a leader", || {
            let views = self.client(masters).list("masters");
            let leaders = views.iter().filter(|it| it["state"] == "leader");
            leaders.map(|it| self.index_of(it)).find(|it| masters.contains(it))
        })
    }

    /// Waits until the members are just these, and one leads the rest. Gives its index.
    #[track_caller]
    pub fn wait_for_members(&self, members: &[usize]) -> usize {
        wait_for("all members follow one leader", || {
            let views = self.client(members).list("masters");
            let is_sound = |it: &Value| {
                members.contains(&self.index_of(it))
                    && it["problem"].is_null()
                    && it["lag"].is_u64()
            };
            let mut leaders = views.iter().filter(|it| it["state"] == "leader");
            let leader = leaders.next().filter(|_| leaders.next().is_none())?;
            (views.len() == members.len() && views.iter().all(is_sound))
                .then(|| self.index_of(leader))
        })
    }

    /// Waits until every agent is connected to the leader.
    #[track_caller]
    pub fn wait_for_agents(&self, client: &Client) {
        wait_until("all agents are connected", || {
            client.json("status")["connected_agents"] == self.agents.len()
        });
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        end_all(&self.client.site, self.masters.iter_mut().map(|it| &mut it.daemon), &self.agents);
    }
}
