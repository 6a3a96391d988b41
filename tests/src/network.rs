//! Machines on a switch, as network namespaces, and the packets that are dropped between them.
//!
//! The namespaces have no names and no link to the host's. Each ends with its last process.

use std::fs;
use std::process::Command;
use std::sync::Arc;

use crate::{Process, Site, wait_until};

/// A network namespace.
pub(crate) struct Machine {
    holder: Process,
}

impl Machine {
    fn new(site: &Site) -> Self {
        let holder = site.start(Command::new("unshare").args(["--net", "sleep", "3600"]));
        let host = fs::read_link("/proc/self/ns/net").expect("a network namespace");
        // Until then, entering it would be entering the host's.
        wait_until("the namespace is made", || {
            assert!(holder.is_running(), "unshare failed: {}", holder.stderr());
            fs::read_link(format!("/proc/{}/ns/net", holder.pid())).is_ok_and(|it| it != host)
        });
        Self { holder }
    }

    /// The same command, to run on this machine.
    pub fn enter(&self, command: &Command) -> Command {
        let mut entered = Command::new("nsenter");
        entered.arg(format!("--net=/proc/{}/ns/net", self.holder.pid()));
        entered.arg(command.get_program()).args(command.get_args());
        for (name, value) in command.get_envs() {
            match value {
                Some(value) => entered.env(name, value),
                None => entered.env_remove(name),
            };
        }
        if let Some(dir) = command.get_current_dir() {
            entered.current_dir(dir);
        }
        entered
    }

    fn sh(&self, site: &Site, script: &str) {
        site.start(&mut self.enter(Command::new("sh").args(["-ec", script]))).wait().success();
    }
}

/// Numbered machines on one switch. Needs root, iproute2 and nftables.
pub struct Network {
    /// Clients run here.
    pub(crate) switch: Arc<Machine>,
    pub(crate) machines: Vec<Arc<Machine>>,
    site: Arc<Site>,
}

impl Network {
    pub(crate) fn new(site: &Arc<Site>, count: usize) -> Self {
        let switch = Machine::new(site);
        let bridge = "ip link add name switch type bridge; ip link set dev switch up
            ip address add 10.0.0.254/24 dev switch";
        switch.sh(site, bridge);
        let machine = |index| {
            let machine = Machine::new(site);
            let (pid, ip) = (machine.holder.pid(), Self::ip(index));
            let cable = format!(
                "ip link add name port{index} type veth peer name eth0 netns {pid}
                ip link set dev port{index} master switch up"
            );
            switch.sh(site, &cable);
            let setup = format!(
                "ip link set dev lo up; ip address add {ip}/24 dev eth0; ip link set dev eth0 up
                nft 'add table ip faults
                    add chain ip faults input {{ type filter hook input priority 0; }}'"
            );
            machine.sh(site, &setup);
            Arc::new(machine)
        };
        let machines = (0..count).map(machine).collect();
        Self { switch: Arc::new(switch), machines, site: site.clone() }
    }

    pub(crate) fn ip(machine: usize) -> String {
        format!("10.0.0.{}", machine + 1)
    }

    /// Drops what `from` sends to `to`, without a word to either.
    pub fn lose(&self, from: usize, to: usize) {
        let rule = format!("nft add rule ip faults input ip saddr {} drop", Self::ip(from));
        self.machines[to].sh(&self.site, &rule);
    }

    /// Drops all packets between `machine` and each of `others`, both ways.
    pub fn cut(&self, machine: usize, others: impl IntoIterator<Item = usize>) {
        for other in others {
            self.lose(machine, other);
            self.lose(other, machine);
        }
    }

    /// Lets all packets through again.
    pub fn heal(&self) {
        self.machines.iter().for_each(|it| it.sh(&self.site, "nft flush chain ip faults input"));
    }
}
