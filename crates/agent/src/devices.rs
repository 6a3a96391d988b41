//! Devices: finding the machine's GPUs, and telling a task which devices are its own.

use std::collections::BTreeSet;
use std::path::Path;

use allot_model::{DeviceName, ResourceName, Resources};

/// One for each `nvidiaN` in `dev`, numbered from 0 as CUDA numbers those that it can open.
pub(crate) fn detect_gpus(dev: &Path) -> BTreeSet<DeviceName> {
    let is_gpu = |name: &str| name.strip_prefix("nvidia").is_some_and(|n| n.parse::<u8>().is_ok());
    let entries = std::fs::read_dir(dev).into_iter().flatten().flatten();
    let count = entries.filter(|entry| entry.file_name().to_str().is_some_and(is_gpu)).count();
    (0..count).filter_map(|number| number.to_string().parse().ok()).collect()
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

    #[test]
    fn only_numbered_nodes_are_gpus_and_they_count_from_zero() {
        let dev = tempfile::tempdir().unwrap();
        for name in ["nvidia3", "nvidia12", "nvidiactl", "nvidia-uvm", "null"] {
            std::fs::write(dev.path().join(name), "").unwrap();
        }
        assert_eq!(detect_gpus(dev.path()), ["0", "1"].map(|it| it.parse().unwrap()).into());
    }
}
