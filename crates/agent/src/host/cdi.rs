//! Reads Container Device Interface (CDI) files, which say what a container needs to use a device:
//! its nodes, its driver's libraries, and variables.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use allot_model::ResourceName;
use yaml_rust2::{Yaml, YamlLoader};

use super::devices::Devices;

/// What must be added to a container for its devices.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Edits {
    /// As `NAME=VALUE`.
    pub env: Vec<String>,
    pub nodes: BTreeSet<String>,
    /// By path in the container: the path on the host, and whether it is read-only.
    pub mounts: BTreeMap<String, (String, bool)>,
    /// By path in the container: the link's target.
    pub links: BTreeMap<String, String>,
    pub groups: Vec<u32>,
}

/// The edits for the devices in `held`. `gpus:{0}` is the device `0` of a kind such as
/// `nvidia.com/gpu`. If several files list a device, the last of `dirs` wins.
pub(crate) fn edits(dirs: &[PathBuf], held: &Devices) -> Result<Edits, String> {
    let mut edits = Edits::default();
    if held.is_empty() {
        return Ok(edits);
    }
    let specs = read_all(dirs)?;
    let mut used = BTreeSet::new();
    for (kind, names) in held {
        for name in names {
            let mut of_kind = specs.iter().enumerate().filter(|(_, spec)| is_for(spec, kind));
            let found = of_kind.find_map(|(index, spec)| {
                let mut devices = list(&spec["devices"]);
                Some((index, devices.find(|it| text(&it["name"]) == name.as_str())?))
            });
            if let Some((index, device)) = found {
                if used.insert(index) {
                    edits.add(&specs[index]["containerEdits"]);
                }
                edits.add(&device["containerEdits"]);
            }
        }
    }
    Ok(edits)
}

/// Every file's content, those that win first. JSON is read as the YAML that it is.
fn read_all(dirs: &[PathBuf]) -> Result<Vec<Yaml>, String> {
    let is_spec = |path: &PathBuf| path.extension().is_some_and(|it| it == "json" || it == "yaml");
    let read = |path: &Path| {
        let text = fs::read_to_string(path).map_err(|error| error.to_string())?;
        YamlLoader::load_from_str(text.trim_start_matches('\u{feff}')).map_err(|it| it.to_string())
    };
    let mut specs = Vec::new();
    for dir in dirs.iter().rev() {
        let entries = fs::read_dir(dir).into_iter().flatten().flatten();
        for path in BTreeSet::from_iter(entries.map(|entry| entry.path()).filter(is_spec)) {
            let unreadable = |why| format!("cannot read the CDI file {}: {why}", path.display());
            specs.extend(read(&path).map_err(unreadable)?);
        }
    }
    Ok(specs)
}

fn is_for(spec: &Yaml, kind: &ResourceName) -> bool {
    let kind = kind.to_string();
    let is_class = |class: &str| class == kind || Some(class) == kind.strip_suffix('s');
    text(&spec["kind"]).split_once('/').is_some_and(|(_, class)| is_class(class))
}

fn list(value: &Yaml) -> impl Iterator<Item = &Yaml> {
    value.as_vec().into_iter().flatten()
}

/// A name such as `0` may be written without quotes.
fn text(value: &Yaml) -> String {
    value.as_i64().map_or_else(|| value.as_str().unwrap_or_default().into(), |it| it.to_string())
}

impl Edits {
    fn add(&mut self, edits: &Yaml) {
        self.env.extend(list(&edits["env"]).map(text));
        self.nodes.extend(list(&edits["deviceNodes"]).map(|node| text(&node["path"])));
        let groups = list(&edits["additionalGids"]).filter_map(|it| text(it).parse().ok());
        self.groups.extend(groups.filter(|&gid: &u32| gid != 0));
        let is_bind = |mount: &&Yaml| matches!(&*text(&mount["type"]), "" | "bind");
        for mount in list(&edits["mounts"]).filter(is_bind) {
            let read_only = list(&mount["options"]).any(|option| text(option) == "ro");
            self.mounts
                .insert(text(&mount["containerPath"]), (text(&mount["hostPath"]), read_only));
        }
        // Hooks are never run. NVIDIA's `create-symlinks` hook lists its links as `TARGET::PATH`.
        for hook in list(&edits["hooks"]) {
            let arguments = Vec::from_iter(list(&hook["args"]).map(text));
            if arguments.iter().any(|argument| argument == "create-symlinks") {
                let links = arguments.iter().map(|it| it.trim_start_matches("--link="));
                let links = links.filter_map(|link| link.split_once("::"));
                self.links.extend(links.map(|(target, path)| (path.into(), target.into())));
            }
        }
    }

    /// The names under which programs load the mounted libraries, each with the library's path in
    /// the container. These are the names that the host has for them, such as `libcuda.so.1` for
    /// `libcuda.so.550.54`.
    pub fn libraries(&self) -> BTreeMap<String, String> {
        let mut names = BTreeMap::new();
        for (path, (host_path, _)) in &self.mounts {
            let host_path = Path::new(host_path);
            let name = host_path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
            let Some(start) = name.find(".so").filter(|_| name.starts_with("lib")) else {
                continue;
            };
            let library = host_path.canonicalize().ok();
            let shorter = name.match_indices('.').filter(|(at, _)| *at > start);
            let shorter = shorter.map(|(at, _)| name[..at].to_owned());
            let numbered = (0..10).map(|version| format!("{}.so.{version}", &name[..start]));
            for alias in shorter.chain(numbered).chain([name.into()]) {
                if host_path.with_file_name(&alias).canonicalize().ok() == library {
                    names.entry(alias).or_insert_with(|| path.clone());
                }
            }
        }
        names
    }
}

#[cfg(test)]
mod tests {
    use allot_model::Resources;

    use super::*;

    const NVIDIA: &str = "---
cdiVersion: 0.5.0
kind: nvidia.com/gpu
containerEdits:
  env: [NVIDIA_VISIBLE_DEVICES=void]
  deviceNodes:
  - path: /dev/nvidiactl
  hooks:
  - hookName: createContainer
    args: [nvidia-cdi-hook, create-symlinks, --link, 'libcuda.so.1::/usr/lib/libcuda.so']
  mounts:
  - containerPath: /usr/lib/libcuda.so.550.54
    hostPath: DIR/libcuda.so.550.54
    options: [ro, nosuid, bind]
devices:
- name: 0
  containerEdits:
    deviceNodes:
    - path: /dev/nvidia0
- name: \"1\"
  containerEdits:
    deviceNodes:
    - path: /dev/nvidia1
";

    fn edits_in(dir: &Path, held: &str) -> Result<Edits, String> {
        edits(&[dir.into()], held.parse::<Resources>().unwrap().devices())
    }

    #[test]
    fn a_device_gets_its_own_edits_and_those_of_its_file_however_the_file_is_saved() {
        let dir = tempfile::tempdir().unwrap();
        let at = |name| dir.path().join(name);
        let text = NVIDIA.replace("DIR", dir.path().to_str().unwrap());
        fs::write(at("libcuda.so.550.54"), "").unwrap();
        fs::write(at("libcuda.so.2"), "another library").unwrap();
        std::os::unix::fs::symlink("libcuda.so.550.54", at("libcuda.so.1")).unwrap();
        let fpga =
            r#"{"kind":"x.org/fpga","devices":[{"name":"a","containerEdits":{"env":["A=1"]}}]}"#;
        fs::write(at("fpga.json"), fpga).unwrap();
        for text in [text.clone(), format!("\u{feff}{}", text.replace('\n', "\r\n"))] {
            fs::write(at("nvidia.yaml"), text).unwrap();
            let edits = edits_in(dir.path(), "gpus:{0};fpgas:{a}").unwrap();
            assert_eq!(edits.env, ["A=1", "NVIDIA_VISIBLE_DEVICES=void"]);
            assert_eq!(Vec::from_iter(&edits.nodes), ["/dev/nvidia0", "/dev/nvidiactl"]);
            assert_eq!(edits.links["/usr/lib/libcuda.so"], "libcuda.so.1");
            let names = Vec::from_iter(edits.libraries().into_keys());
            assert_eq!(names, ["libcuda.so.1", "libcuda.so.550.54"]);
        }
        assert_eq!(edits_in(dir.path(), "gpus:{7}"), Ok(Edits::default()));
        fs::write(at("broken.yaml"), "kind: [").unwrap();
        assert!(edits_in(dir.path(), "gpus:{0}").unwrap_err().contains("broken.yaml"));
    }
}
