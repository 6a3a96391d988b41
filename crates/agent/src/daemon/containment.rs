//! Decides, from the configuration and a probe, whether and how the agent contains tasks.

use std::path::{Path, PathBuf};

use allot_model::agent::Containment;
use allot_model::{Invalid, Resources};
use tracing::warn;

use crate::daemon::launch::containment::ContainmentSettings;
use crate::daemon::launch::host_mounts::AllowedMounts;
use crate::formats::CellSpec;
use crate::host::condition::one_line;
use crate::host::device_nodes::{DeviceNodes, is_beneath};
use crate::host::users::Users;
use crate::runtime::containment::{probe, probe_images};
use crate::sandbox::data_dir::DataDir;
use crate::{Config, ContainmentMode, Error};

/// Hidden from tasks, because it holds users' key agents and D-Bus sessions, which start programs.
const SESSIONS: &str = "/run/user";
/// These cannot be shared devices, because containment sets them up itself.
const RESERVED: [&str; 8] = [
    "/dev/fd",
    "/dev/stdin",
    "/dev/stdout",
    "/dev/stderr",
    "/dev/ptmx",
    "/dev/pts",
    "/dev/mqueue",
    "/dev/shm",
];

/// Returns the settings, or `None` if tasks are not contained, and what to tell the master.
pub(crate) fn choose(
    config: &Config,
    dir: &DataDir,
    users: &Users,
    offered: &Resources,
) -> Result<(Option<ContainmentSettings>, Containment), Error> {
    let why_not = match config.containment {
        ContainmentMode::Off => "containment is switched off".into(),
        ContainmentMode::Auto | ContainmentMode::Required => {
            let nodes = DeviceNodes::find(offered.devices(), &config.device_nodes)?;
            let cell = cell_spec(config, &nodes)?;
            let allowed_mounts = AllowedMounts::new(&config.allow_mount)?;
            match probe(&cell, dir) {
                Ok(()) => {
                    warn_of_unknown(&nodes.unknown(offered.devices()));
                    let why_no_images = probe_images(&cell, dir).err().map(|why| one_line(&why));
                    if let Some(why) = why_no_images.as_ref().filter(|_| !config.embedded) {
                        warn!("tasks cannot run in images: {why}");
                    }
                    let why_no_images = why_no_images.unwrap_or_default();
                    let reported =
                        Containment { contained: true, why_no_images, ..Containment::default() };
                    let cdi_dirs = config.cdi_dirs.clone();
                    let settings =
                        ContainmentSettings { cell, nodes: nodes.into(), allowed_mounts, cdi_dirs };
                    return Ok((Some(settings), reported));
                }
                Err(cause) if config.containment == ContainmentMode::Required => {
                    return Err(Error::Containment { cause });
                }
                Err(cause) => one_line(&cause),
            }
        }
    };
    if !config.embedded {
        let effect = if config.mix_principals {
            "tasks of one user can read and signal each other, whoever started them"
        } else {
            "each task user serves only the first principal to use it, unless --mix-principals is given"
        };
        warn!("tasks are not contained: {why_not}; {effect}");
    }
    let reported = Containment {
        why_not,
        one_principal_per_user: !config.mix_principals,
        default_user: users.default.clone(),
        ..Containment::default()
    };
    Ok((None, reported))
}

fn warn_of_unknown(devices: &[String]) {
    if !devices.is_empty() {
        warn!(
            "tasks get no node in /dev for {}; if these have nodes, name them with --device-nodes",
            one_line(&devices.join(", "))
        );
    }
}

fn cell_spec(config: &Config, nodes: &DeviceNodes) -> Result<CellSpec, Invalid> {
    let mut hidden = Vec::new();
    for path in &config.hide {
        let invalid = |why: String| Invalid::value("--hide", &path.to_string_lossy(), why);
        let found = path.canonicalize().map_err(|error| invalid(error.to_string()))?;
        if found.parent().is_none() || found.starts_with("/dev") || found.starts_with("/proc") {
            return Err(invalid("tasks have their own /dev and /proc, and need /".into()));
        }
        hidden.push(found);
    }
    hidden.extend(config.credentials.token_file().and_then(|path| path.canonicalize().ok()));
    hidden.push(SESSIONS.into());

    let assigned = nodes.all();
    let mut shared = Vec::new();
    for path in &config.shared_devices {
        if !is_beneath("/dev".as_ref(), path) || RESERVED.iter().any(|it| path.starts_with(it)) {
            let why = "name a node or a directory of nodes in /dev, such as /dev/kvm";
            return Err(Invalid::value("--shared-devices", &path.to_string_lossy(), why));
        }
        // A device that is allocated to single tasks must not also be shared with all of them.
        shared
            .extend((!assigned.iter().any(|node| node.starts_with(path))).then_some(path.clone()));
    }
    Ok(CellSpec { hidden: texts(&hidden)?, shared_devices: texts(&shared)?, ..CellSpec::default() })
}

fn texts(paths: &[PathBuf]) -> Result<Vec<String>, Invalid> {
    let invalid = |path: &Path| Invalid::value("path", &path.to_string_lossy(), "it must be UTF-8");
    paths.iter().map(|path| path.to_str().map(Into::into).ok_or_else(|| invalid(path))).collect()
}
