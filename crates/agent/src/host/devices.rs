//! Devices: finding the machine's GPUs, and telling a task which devices are its own.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use allot_model::{DeviceName, ResourceName, Resources};
use nix::unistd::{AccessFlags, access};

/// The GPUs that `nvidia-smi` lists. It numbers those that it can open from 0, in the order of
/// their PCI addresses, whatever the numbers of their nodes in `/dev`.
pub(crate) fn detect_gpus() -> BTreeSet<DeviceName> {
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap_or_default();
    let driver = Path::new("/proc/driver/nvidia/gpus");
    let count = count_gpus(driver, Path::new("/dev"), has_the_machines_dev(&mounts));
    (0..count).filter_map(|number| number.to_string().parse().ok()).collect()
}

/// A container has a `/dev` of its own, which holds only the devices that it was given.
fn has_the_machines_dev(mounts: &str) -> bool {
    let mut kinds = mounts.lines().filter_map(|line| line.split_once(" /dev "));
    kinds.next_back().is_none_or(|(_, rest)| rest.starts_with("devtmpfs "))
}

/// The driver lists every GPU of the machine, also to a container. It makes no nodes: the first
/// program that uses a GPU does that, if `nodes_may_appear`.
fn count_gpus(driver: &Path, dev: &Path, nodes_may_appear: bool) -> usize {
    let may_open = |node: &Path| access(node, AccessFlags::R_OK | AccessFlags::W_OK).is_ok();
    let entries = |dir| fs::read_dir(dir).into_iter().flatten().flatten();
    let listed: Vec<String> = entries(driver)
        .filter_map(|gpu| fs::read_to_string(gpu.path().join("information")).ok())
        .collect();
    if listed.is_empty() {
        let is_gpu =
            |name: &str| name.strip_prefix("nvidia").is_some_and(|n| n.parse::<u8>().is_ok());
        let nodes = entries(dev).filter(|node| node.file_name().to_str().is_some_and(is_gpu));
        return nodes.filter(|node| may_open(&node.path())).count();
    }
    let is_usable = |information: &&String| {
        let field = |name| information.lines().find_map(|it| Some(it.strip_prefix(name)?.trim()));
        if field("GPU Excluded:").or(field("Blacklisted:")) == Some("Yes") {
            return false;
        }
        match field("Device Minor:").map(|minor| dev.join(format!("nvidia{minor}"))) {
            Some(node) if node.exists() => may_open(&node),
            _ => nodes_may_appear,
        }
    };
    listed.iter().filter(is_usable).count()
}

/// One variable for each kind that the agent has, empty if the task holds none of it.
pub(crate) fn variables(kinds: &[ResourceName], held: &Resources) -> Vec<(String, String)> {
    let mut variables = Vec::new();
    for kind in kinds.iter().chain(held.devices().keys()).collect::<BTreeSet<_>>() {
        let mut names: Vec<&str> =
            held.devices().get(kind).into_iter().flatten().map(DeviceName::as_str).collect();
        // So that 2 comes before 10.
        names.sort_by_key(|name| (name.len(), *name));
        if *kind == ResourceName::gpus() {
            variables.push(("CUDA_VISIBLE_DEVICES".into(), names.join(",")));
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
        count_gpus(&driver, root.path(), nodes_may_appear)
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
