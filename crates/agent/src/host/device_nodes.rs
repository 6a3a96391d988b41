//! Maps each device that the agent offers to its nodes in `/dev`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};
use std::process::{Command, Stdio};

use allot_model::{DeviceName, Invalid, ResourceName};

use super::devices::{self, Devices, Gpu};

/// NVIDIA's libraries need these nodes in addition to a GPU's own.
const NVIDIA_COMMON: [&str; 4] = ["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-modeset"];

#[derive(Debug, Default)]
pub(crate) struct DeviceNodes(BTreeMap<(ResourceName, DeviceName), Vec<PathBuf>>);

impl DeviceNodes {
    /// `named` is `--device-nodes`, which maps `KIND:NAME` to comma-separated paths.
    pub fn find(offered: &Devices, named: &BTreeMap<String, String>) -> Result<Self, Invalid> {
        let mut gpus = Vec::new();
        if offered.contains_key(&ResourceName::gpus()) {
            gpus = devices::list_gpus();
            make_nvidia_nodes(&gpus);
        }
        Self::find_in(Path::new("/dev"), &gpus, offered, named)
    }

    fn find_in(
        dev: &Path,
        gpus: &[Gpu],
        offered: &Devices,
        named: &BTreeMap<String, String>,
    ) -> Result<Self, Invalid> {
        let mut unused = named.clone();
        let mut found = BTreeMap::new();
        for (kind, name) in each(offered) {
            let nodes = match unused.remove(&format!("{kind}:{name}")) {
                Some(list) => {
                    list.split(',').map(|it| named_node(dev, it)).collect::<Result<_, _>>()?
                }
                None => usual_nodes(dev, gpus, kind, name.as_str()),
            };
            found.extend((!nodes.is_empty()).then(|| ((kind.clone(), name.clone()), nodes)));
        }
        match unused.keys().next() {
            Some(unknown_device) => {
                let why = "the agent offers no such device; write KIND:NAME, as in --resources";
                Err(Invalid::value("--device-nodes", unknown_device, why))
            }
            None => Ok(Self(found)),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn knows(&self, kind: &ResourceName, name: &DeviceName) -> bool {
        self.0.contains_key(&(kind.clone(), name.clone()))
    }

    /// The offered devices for which no node was found, each as `KIND:NAME`.
    pub fn unknown(&self, offered: &Devices) -> Vec<String> {
        let unknown = each(offered).filter(|(kind, name)| !self.knows(kind, name));
        unknown.map(|(kind, name)| format!("{kind}:{name}")).collect()
    }

    pub fn of(&self, held: &Devices) -> BTreeSet<PathBuf> {
        let nodes = each(held).filter_map(|(kind, name)| self.0.get(&(kind.clone(), name.clone())));
        nodes.flatten().cloned().collect()
    }

    pub fn all(&self) -> BTreeSet<PathBuf> {
        self.0.values().flatten().cloned().collect()
    }
}

fn each(devices: &Devices) -> impl Iterator<Item = (&ResourceName, &DeviceName)> {
    devices.iter().flat_map(|(kind, names)| names.iter().map(move |name| (kind, name)))
}

/// Whether the path names something beneath `dev`, with no `..` in it.
pub(crate) fn is_beneath(dev: &Path, path: &Path) -> bool {
    let is_plain = |rest: &Path| rest.components().all(|it| matches!(it, Component::Normal(_)));
    path != dev && path.strip_prefix(dev).is_ok_and(is_plain)
}

fn is_node(path: &Path) -> bool {
    path.metadata().is_ok_and(|it| !it.is_dir())
}

fn named_node(dev: &Path, text: &str) -> Result<PathBuf, Invalid> {
    let path = Path::new(text.trim());
    if !is_beneath(dev, path) || !is_node(path) {
        return Err(Invalid::value("device node", text, "there is no such node in /dev"));
    }
    Ok(path.into())
}

fn usual_nodes(dev: &Path, gpus: &[Gpu], kind: &ResourceName, name: &str) -> Vec<PathBuf> {
    if *kind == ResourceName::gpus() {
        let gpu = match name.parse::<usize>() {
            Ok(index) => gpus.get(index),
            // CUDA accepts the first characters of a UUID.
            Err(_) => gpus.iter().find(|gpu| gpu.uuid.starts_with(name)),
        };
        if let Some(node) = gpu.map(|gpu| gpu.node(dev)).filter(|node| is_node(node)) {
            return [node].into_iter().chain(NVIDIA_COMMON.map(|it| dev.join(it))).collect();
        }
    }
    let kind = kind.to_string();
    let names =
        [format!("{kind}{name}"), format!("{}{name}", kind.trim_end_matches('s')), name.into()];
    names.iter().map(|it| dev.join(it)).find(|node| is_node(node)).into_iter().collect()
}

/// Creates missing nodes with `nvidia-modprobe`. It is setuid, so a contained task could not.
fn make_nvidia_nodes(gpus: &[Gpu]) {
    let dev = Path::new("/dev");
    let missing = gpus.iter().filter(|gpu| !gpu.node(dev).exists());
    let mut calls: Vec<_> = missing.map(|gpu| vec![format!("-c={}", gpu.minor)]).collect();
    if !gpus.is_empty() && !dev.join("nvidia-uvm").exists() {
        calls.push(vec!["-u".into(), "-c=0".into()]);
    }
    for arguments in calls {
        // Errors are ignored here. The agent later warns about each GPU that has no node.
        let _ = Command::new("nvidia-modprobe").args(arguments).stdin(Stdio::null()).output();
    }
}

#[cfg(test)]
mod tests {
    use allot_model::Resources;

    use super::*;

    /// The names of the nodes of `held`, on a machine with two GPUs and two other devices.
    fn nodes(held: &str, named: &[(&str, &str)]) -> Result<String, Invalid> {
        let dev = tempfile::tempdir().unwrap();
        for name in ["nvidia0", "nvidia3", "fpga1", "tape"] {
            std::fs::write(dev.path().join(name), "").unwrap();
        }
        let gpus = [(3, "GPU-aa-1"), (0, "GPU-bb-2")]
            .map(|(minor, uuid)| Gpu { minor, uuid: uuid.into() });
        let root = dev.path().to_str().unwrap();
        let named = named.iter().map(|(key, list)| (key.to_string(), list.replace("DEV", root)));
        let held: Resources = held.parse().unwrap();
        let found = DeviceNodes::find_in(dev.path(), &gpus, held.devices(), &named.collect())?;
        let found = found.of(held.devices()).into_iter().filter(|node| node.exists());
        Ok(Vec::from_iter(found.map(|it| it.file_name().unwrap().display().to_string())).join(" "))
    }

    #[test]
    fn a_gpu_is_found_by_its_index_or_uuid_and_another_device_by_its_name() {
        assert_eq!(nodes("gpus:{0}", &[]).unwrap(), "nvidia3");
        assert_eq!(nodes("gpus:{GPU-bb}", &[]).unwrap(), "nvidia0");
        assert_eq!(nodes("fpgas:{1};drives:{tape};licences:{a}", &[]).unwrap(), "fpga1 tape");
    }

    #[test]
    fn the_operator_names_other_nodes_and_is_told_of_a_mistake() {
        let named = |key, list| nodes("gpus:{0}", &[(key, list)]).map_err(|why| why.to_string());
        assert_eq!(named("gpus:0", "DEV/tape, DEV/fpga1").unwrap(), "fpga1 tape");
        assert!(named("gpus:1", "DEV/tape").unwrap_err().contains("offers no such device"));
        for list in ["DEV/absent", "/etc/passwd", "DEV/../../etc/passwd", "DEV"] {
            assert!(named("gpus:0", list).unwrap_err().contains("no such node"), "{list}");
        }
    }
}
