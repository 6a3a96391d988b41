//! Finds the machine's GPUs, and builds the variables that tell a task which devices it has.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use allot_model::{DeviceName, ResourceName, Resources};
use nix::unistd::{AccessFlags, access};

use super::device_nodes::DeviceNodes;

pub(crate) type Devices = BTreeMap<ResourceName, BTreeSet<DeviceName>>;

pub(super) struct Gpu {
    pub minor: u32,
    /// Empty if the driver does not report it.
    pub uuid: String,
}

impl Gpu {
    pub fn node(&self, dev: &Path) -> PathBuf {
        dev.join(format!("nvidia{}", self.minor))
    }
}

pub(crate) fn detect_gpus() -> BTreeSet<DeviceName> {
    (0..list_gpus().len()).filter_map(|number| number.to_string().parse().ok()).collect()
}

/// The GPUs in the order of `nvidia-smi`, which numbers the usable ones from 0 by PCI address.
/// Those numbers can differ from the ones in the names of their nodes in `/dev`.
pub(super) fn list_gpus() -> Vec<Gpu> {
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap_or_default();
    let driver = Path::new("/proc/driver/nvidia/gpus");
    find_gpus(driver, Path::new("/dev"), has_the_machines_dev(&mounts))
}

/// False in a container, whose `/dev` holds only the devices that it was given.
fn has_the_machines_dev(mounts: &str) -> bool {
    let mut kinds = mounts.lines().filter_map(|line| line.split_once(" /dev "));
    kinds.next_back().is_none_or(|(_, rest)| rest.starts_with("devtmpfs "))
}

/// The driver lists all the machine's GPUs, even in a container. A GPU without a node counts only
/// if `nodes_may_appear`: on a host, the first program to use a GPU creates its node.
fn find_gpus(driver: &Path, dev: &Path, nodes_may_appear: bool) -> Vec<Gpu> {
    let may_open = |node: &Path| access(node, AccessFlags::R_OK | AccessFlags::W_OK).is_ok();
    let entries = |dir| fs::read_dir(dir).into_iter().flatten().flatten();
    let by_address: BTreeMap<_, String> = entries(driver)
        .filter_map(|gpu| {
            Some((gpu.file_name(), fs::read_to_string(gpu.path().join("information")).ok()?))
        })
        .collect();
    if by_address.is_empty() {
        let nodes = entries(dev).filter(|node| may_open(&node.path()));
        let minor = |name: &str| name.strip_prefix("nvidia")?.parse::<u8>().ok();
        let minors: BTreeSet<_> = nodes.filter_map(|it| minor(it.file_name().to_str()?)).collect();
        return minors
            .into_iter()
            .map(|it| Gpu { minor: it.into(), uuid: String::new() })
            .collect();
    }
    let usable = |information: &String| {
        let field = |name| information.lines().find_map(|it| Some(it.strip_prefix(name)?.trim()));
        if field("GPU Excluded:").or(field("Blacklisted:")) == Some("Yes") {
            return None;
        }
        let uuid = field("GPU UUID:").unwrap_or_default().into();
        let gpu = Gpu { minor: field("Device Minor:")?.parse().ok()?, uuid };
        let node = gpu.node(dev);
        if node.exists() { may_open(&node) } else { nodes_may_appear }.then_some(gpu)
    };
    by_address.values().filter_map(usable).collect()
}

/// One variable for each kind of device that the agent has, empty if the task has none of that
/// kind. `nodes` is set for a contained task.
pub(crate) fn variables(
    kinds: &[ResourceName],
    held: &Resources,
    nodes: Option<&DeviceNodes>,
) -> Vec<(String, String)> {
    let mut variables = Vec::new();
    for kind in kinds.iter().chain(held.devices().keys()).collect::<BTreeSet<_>>() {
        let mut names: Vec<&str> =
            held.devices().get(kind).into_iter().flatten().map(DeviceName::as_str).collect();
        // So that 2 comes before 10.
        names.sort_by_key(|name| (name.len(), *name));
        if *kind == ResourceName::gpus() {
            // CUDA numbers only the GPUs that a process can open, so a contained task's start at 0.
            let is_index_with_node = |name: &&str| {
                let is_known = |it| nodes.is_some_and(|nodes| nodes.knows(kind, &it));
                name.parse::<u32>().is_ok() && name.parse().is_ok_and(is_known)
            };
            let visible = if names.iter().all(is_index_with_node) {
                Vec::from_iter((0..names.len()).map(|it| it.to_string())).join(",")
            } else {
                names.join(",")
            };
            variables.push(("CUDA_VISIBLE_DEVICES".into(), visible));
            // CUDA would otherwise put the fastest GPU first.
            variables.push(("CUDA_DEVICE_ORDER".into(), "PCI_BUS_ID".into()));
        }
        let kind = kind.to_string().to_ascii_uppercase();
        let kind = kind.replace(|it: char| !it.is_ascii_alphanumeric(), "_");
        variables.push((format!("ALLOT_DEVICES_{kind}"), names.join(",")));
    }
    variables
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `listed` gives each GPU's minor number, and whether it is excluded.
    fn count(listed: &[(u8, &str)], nodes: &[&str], nodes_may_appear: bool) -> usize {
        let root = tempfile::tempdir().unwrap();
        let driver = root.path().join("gpus");
        for (bus, (minor, excluded)) in listed.iter().enumerate() {
            let gpu = driver.join(format!("0000:{bus:02x}:00.0"));
            fs::create_dir_all(&gpu).unwrap();
            let text = format!(
                "Model: \t\t NVIDIA H100\nDevice Minor: \t {minor}\nGPU Excluded:\t {excluded}\n"
            );
            fs::write(gpu.join("information"), text).unwrap();
        }
        nodes.iter().for_each(|name| fs::write(root.path().join(name), "").unwrap());
        find_gpus(&driver, root.path(), nodes_may_appear).len()
    }

    #[test]
    fn gpus_count_before_their_nodes_exist_unless_they_are_excluded() {
        let listed = [(2, "No"), (0, "Yes"), (1, "No")];
        assert_eq!(count(&listed, &[], true), 2);
        assert_eq!(count(&listed, &["nvidia0", "nvidia1"], true), 2);
    }

    #[test]
    fn a_container_has_only_the_gpus_whose_nodes_it_was_given() {
        let listed = [(0, "No"), (1, "No"), (2, "No")];
        assert_eq!(count(&listed, &["nvidia2", "nvidiactl"], false), 1);
        assert_eq!(count(&listed, &[], false), 0);
        let machine = "udev /dev devtmpfs rw 0 0\ntmpfs /dev/shm tmpfs rw 0 0\n";
        assert!(has_the_machines_dev(machine));
        assert!(!has_the_machines_dev(&format!("{machine}tmpfs /dev tmpfs rw 0 0\n")));
    }

    #[test]
    fn without_the_drivers_list_the_numbered_nodes_count() {
        assert_eq!(count(&[], &["nvidia3", "nvidia12", "nvidiactl", "nvidia-uvm"], false), 2);
    }
}
