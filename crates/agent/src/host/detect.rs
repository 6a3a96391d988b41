//! Detects the machine's cpus, memory, disk and GPUs, and decides how much the agent offers.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use allot_model::units::{MIB, format_size_rounded};
use allot_model::{DeviceName, Hostname, Invalid, ResourceName, Resources, check_reservations};
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use tracing::warn;

use super::overrides::ResourceOverrides;

/// The tightest limits among the agent's cgroup and its ancestors.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct CgroupCeiling {
    pub cpu_millis: Option<u64>,
    pub mem_bytes: Option<u64>,
}

/// Below the range from which Linux picks the ports of outgoing connections.
const DEFAULT_PORTS: std::ops::RangeInclusive<u16> = 31000..=32000;
const GIB: u64 = 1024 * MIB;

pub(crate) struct Hardware {
    cpu_millis: u64,
    mem_bytes: u64,
    disk_bytes: u64,
    gpus: BTreeSet<DeviceName>,
}

impl Hardware {
    pub fn detect(data_dir: &Path, ceiling: CgroupCeiling) -> Self {
        let cpus = match sched_getaffinity(Pid::from_raw(0)) {
            Ok(set) => (0..CpuSet::count()).filter(|&cpu| set.is_set(cpu) == Ok(true)).count(),
            // The machine has more cpus than a `CpuSet` holds.
            Err(_) => std::thread::available_parallelism().map_or(1, usize::from),
        };
        let meminfo = fs::read_to_string("/proc/meminfo").unwrap_or_default();
        let kib = meminfo.lines().find_map(|line| {
            line.strip_prefix("MemTotal:")?.split_whitespace().next()?.parse::<u64>().ok()
        });
        // Use the disk's size, because its free space would differ after every restart.
        let disk = nix::sys::statvfs::statvfs(data_dir)
            .map_or(0, |disk| u128::from(disk.blocks()) * u128::from(disk.fragment_size()));
        Self {
            cpu_millis: (cpus as u64 * 1000).min(ceiling.cpu_millis.unwrap_or(u64::MAX)),
            mem_bytes: (kib.unwrap_or(0) * 1024).min(ceiling.mem_bytes.unwrap_or(u64::MAX)),
            disk_bytes: disk.min(allot_model::limits::AMOUNT.into()) as u64,
            gpus: crate::host::devices::detect_gpus(),
        }
    }

    pub fn offer(
        &self,
        overrides: &ResourceOverrides,
        reserve: Option<u64>,
    ) -> Result<Resources, Invalid> {
        let reserve = reserve.unwrap_or((self.mem_bytes / 20).max(256 * MIB));
        let mem = self.mem_bytes.saturating_sub(reserve) / MIB * MIB;
        if mem == 0 && !overrides.names.contains(&ResourceName::Mem) {
            return Err(Invalid::new(format!(
                "the system reserve of {} leaves none of the {} of memory for tasks; lower \
                 --system-reserve, or give mem in --resources",
                format_size_rounded(reserve),
                format_size_rounded(self.mem_bytes),
            )));
        }
        let disk = (self.disk_bytes - (self.disk_bytes / 2).min(5 * GIB)) / MIB * MIB;

        let mut resources = overrides.given.clone();
        for (name, present, offered) in [
            (ResourceName::Cpus, self.cpu_millis, self.cpu_millis),
            (ResourceName::Mem, self.mem_bytes, mem),
            (ResourceName::Disk, self.disk_bytes, disk),
        ] {
            let given = resources.amounts().get(&name);
            if !overrides.names.contains(&name) {
                resources = resources.with_amount(&name, offered);
            } else if given > present {
                let given = name.format_rounded(given);
                let present = name.format_rounded(present);
                warn!(
                    "offering {name}:{given}, which is more than the {present} that this machine has"
                );
            }
        }
        let gpus = ResourceName::gpus();
        if !overrides.names.contains(&gpus) && !self.gpus.is_empty() {
            // If a role reserves a GPU by UUID, it may be one of the detected ones, so add none.
            let named = resources.devices().get(&gpus).cloned().unwrap_or_default();
            let numbered = named.iter().all(|name| name.as_str().parse::<u8>().is_ok());
            if numbered {
                resources = resources.with_devices(&gpus, &named | &self.gpus)?;
            }
        }
        if !overrides.names.contains(&ResourceName::Ports) {
            resources = resources.with_ports([DEFAULT_PORTS].into_iter().collect());
        }
        // Ports that a role names are offered even if they lie outside the default range.
        let ports = overrides.reservations.values().map(Resources::ports);
        let ports = ports.fold(resources.ports().clone(), |all, named| all.union(named));
        resources = resources.with_ports(ports);
        check_reservations(&resources, &overrides.reservations)
            .map_err(|why| Invalid::new(format!("{why}; correct --resources")))?;
        Ok(resources)
    }
}

pub(crate) fn hostname() -> Result<Hostname, Invalid> {
    let name = nix::unistd::gethostname().unwrap_or_default();
    name.to_string_lossy()
        .parse()
        .map_err(|error| Invalid::new(format!("{error}; choose another with --hostname")))
}

/// Changes when the machine reboots. Empty if the kernel does not provide one.
pub(crate) fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offer(mem_bytes: u64, overrides: &str, reserve: Option<u64>) -> Result<String, Invalid> {
        let machine =
            Hardware { cpu_millis: 2000, mem_bytes, disk_bytes: 100 * GIB, gpus: [].into() };
        machine.offer(&overrides.parse()?, reserve).map(|resources| resources.to_string())
    }

    #[test]
    fn the_system_keeps_a_twentieth_of_the_memory_and_at_least_256_mib() {
        let all = "cpus:2;mem:19GiB;disk:95GiB;ports:[31000-32000]";
        assert_eq!(offer(20 * GIB, "", None).unwrap(), all);
        assert!(offer(GIB, "", None).unwrap().contains("mem:768MiB"));
        assert!(offer(GIB, "", Some(0)).unwrap().contains("mem:1GiB"));
        assert!(offer(GIB, "", Some(GIB)).unwrap_err().to_string().contains("--system-reserve"));
    }

    #[test]
    fn an_override_may_exceed_the_machine_or_switch_a_resource_off() {
        let offered = offer(128 * MIB, "cpus:64;mem:1GiB;disk:0;ports:[]", None);
        assert_eq!(offered.unwrap(), "cpus:64;mem:1GiB");
        assert!(offer(GIB, "ports:5", None).is_err());
    }

    #[test]
    fn a_reservation_adds_to_what_is_given_and_comes_out_of_what_is_detected() {
        let offered = |text: &str| offer(20 * GIB, &format!("disk:0;{text}"), None);
        for (text, total) in [
            ("cpus:2;mem:1024;cpus(a):4;mem(a):2048", "cpus:6;mem:3GiB;ports:[31000-32000]"),
            ("cpus(a):1;mem(b):1g;ports(a):5", "cpus:2;mem:19GiB;ports:[31000-32000]"),
            ("cpus:0;cpus(a):8;ports(a):[80]", "cpus:8;mem:19GiB;ports:[80,31000-32000]"),
            ("ports:[90];ports(a):[80];seats(a):2", "cpus:2;mem:19GiB;ports:[80,90];seats:2"),
            ("ports:[];gpus:2", "cpus:2;mem:19GiB;gpus:{0,1}"),
            ("ports:[];gpus:1;gpus(a):{0};gpus(b):1", "cpus:2;mem:19GiB;gpus:{0,1,2}"),
        ] {
            assert_eq!(offered(text).unwrap(), total, "{text}");
        }
        for (text, cause) in [
            ("cpus(a):3", "role a cannot have cpus:3 reserved"),
            ("ports:[80-90];ports(a):[80]", "given twice"),
            ("gpus(a):{0};gpus(b):{0}", "given twice"),
            ("ports:[80-90];ports(a):2", "must name"),
            ("gpus:1000000000", "too many devices"),
            ("cpus(a):0", "reserves nothing"),
            ("cpus(a//b):1", "invalid role"),
        ] {
            let error = offered(text).unwrap_err().to_string();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }

    #[test]
    fn detected_gpus_are_offered_unless_the_operator_gives_others() {
        let gpus = ["0", "1"].map(|name| name.parse().unwrap()).into();
        let machine = Hardware { cpu_millis: 1000, mem_bytes: GIB, disk_bytes: 0, gpus };
        for (text, count) in
            [("", 2), ("gpus:0", 0), ("gpus:{x}", 1), ("gpus(a):1", 2), ("gpus(a):{x}", 1)]
        {
            let offered = machine.offer(&text.parse().unwrap(), None).unwrap();
            assert_eq!(offered.named_amount(&ResourceName::gpus()), count * 1000, "{text}");
        }
    }

    #[test]
    fn the_limits_of_the_agents_cgroup_count() {
        let ceiling = CgroupCeiling { cpu_millis: Some(500), mem_bytes: Some(MIB) };
        let machine = Hardware::detect(Path::new("/"), ceiling);
        assert_eq!((machine.cpu_millis, machine.mem_bytes), (500, MIB));
    }
}
