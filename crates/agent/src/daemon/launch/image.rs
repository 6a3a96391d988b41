//! Applies an image's configuration to a task, as Docker does: its entrypoint, command,
//! environment, directory, user and stop signal. Also adds the drivers of the task's devices.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use allot_model::{Image, Resources, TaskTemplate};
use nix::sys::signal::Signal;

use super::image_user::ImageUser;
use crate::formats::{Bind, Containment, Credentials, IdMap, Link, Root};
use crate::host::cdi;
use crate::host::users::Users;
use crate::image::{ImageConfig, LocalImage};
use crate::runtime::start::own_id_maps;
use crate::sandbox::data_dir::DataDir;
use crate::tasks::Rejection;

/// Each task user has a range of host ids for the other users of its images. The ranges lie above
/// those that `useradd`, SSSD and systemd give out, and are the same on every agent, so that files
/// on shared storage keep their owners.
const FIRST_RANGE: u32 = 0x7740_0000;
const RANGES: u32 = 2048;
/// Holds a link to each library of the task's device drivers.
const DRIVERS: &str = "/usr/lib/allot-drivers";

/// What running in an image changes about a launch.
pub(super) struct InImage {
    pub argv: Vec<String>,
    /// The image's variables. The task's own replace them.
    pub env: BTreeMap<String, String>,
    /// `None` is the sandbox.
    pub cwd: Option<String>,
    /// Who the task is on the host.
    pub user: Option<Credentials>,
    pub stop_signal: Option<i32>,
    has_drivers: bool,
}

/// Everything about one task that [`InImage::plan`] needs.
pub(super) struct ImageTask<'a> {
    pub task: &'a TaskTemplate,
    pub image: &'a Image,
    pub local: &'a LocalImage,
    pub resources: &'a Resources,
    /// The task's user, or `None` for the agent's own.
    pub user: Option<&'a Credentials>,
    pub users: &'a Users,
}

impl InImage {
    /// Also adds the image and the drivers to `containment`.
    pub fn plan(
        ImageTask { task, image, local, resources, user, users }: ImageTask,
        dir: &DataDir,
        cdi_dirs: &[PathBuf],
        containment: &mut Containment,
    ) -> Result<Self, Rejection> {
        let config = &local.config;
        let argv = command_line(&task.command.argv, image.entrypoint.as_deref(), config);
        if argv.is_empty() {
            let why = format!("image {} has no command of its own; give one", image.reference);
            return Err(Rejection::bad_command(why));
        }
        let inner = ImageUser::look_up(&local.root, image.user.as_ref().unwrap_or(&config.user))
            .map_err(Rejection::bad_command)?;
        let drivers = cdi::edits(cdi_dirs, resources.devices()).map_err(Rejection::agent_fault)?;
        let range = range_of(user.map_or(0, |user| user.uid), users.uids()).ok_or_else(|| {
            Rejection::agent_fault(format!("only the first {RANGES} --task-users can run images"))
        })?;
        let (uids, gids, mut user) = map_user(&inner, user, range);
        user.iter_mut().for_each(|user| user.groups.extend(&drivers.groups));

        let hostname = nix::unistd::gethostname().unwrap_or_default().display().to_string();
        let mut env = BTreeMap::from([("HOME".into(), inner.home), ("HOSTNAME".into(), hostname)]);
        let variables = config.env.iter().chain(&drivers.env).filter_map(|it| it.split_once('='));
        env.extend(variables.map(|(name, value)| (name.into(), value.into())));

        let cwd = task.command.cwd.clone().or_else(|| default_directory(task, config));
        let libraries = drivers.libraries();
        let has_drivers = !libraries.is_empty();
        let libraries = libraries.into_iter().map(|(name, it)| (format!("{DRIVERS}/{name}"), it));
        let links = drivers.links.into_iter().chain(libraries);
        let is_tasks_own = |name: &String| {
            task.command.env.contains_key(name)
                || task.secrets.iter().any(|it| it.variable.as_ref() == Some(name))
        };
        let tree = local.root.strip_prefix(dir.root()).unwrap_or(&local.root);
        containment.root = Some(Root {
            tree: tree.to_string_lossy().into_owned(),
            uids,
            gids,
            working_dir: cwd.clone().filter(|cwd| cwd.starts_with('/')),
            links: links.map(|(path, target)| Link { path, target }).collect(),
            variables: env.keys().filter(|name| !is_tasks_own(name)).cloned().collect(),
        });
        containment.has_own_dev |= !drivers.nodes.is_empty();
        containment.device_nodes.extend(drivers.nodes);
        containment.binds.extend(drivers.mounts.into_iter().map(
            |(target, (source, read_only))| Bind { source, target, read_only, ..Bind::default() },
        ));
        let stop_signal = signal_number(&config.stop_signal).filter(|&it| it != libc::SIGTERM);
        Ok(Self { argv, env, cwd, user, stop_signal, has_drivers })
    }

    /// Call this after the task's own variables have been added.
    pub fn add_drivers_to(&self, env: &mut BTreeMap<String, String>) {
        if self.has_drivers {
            let path = env.entry("LD_LIBRARY_PATH".into()).or_default();
            *path = if path.is_empty() { DRIVERS.into() } else { format!("{path}:{DRIVERS}") };
        }
    }
}

fn command_line(argv: &[String], entrypoint: Option<&str>, config: &ImageConfig) -> Vec<String> {
    match entrypoint {
        Some("") => argv.to_vec(),
        Some(program) => [&[program.into()], argv].concat(),
        None if argv.is_empty() => [&config.entrypoint[..], &config.cmd].concat(),
        None => [&config.entrypoint, argv].concat(),
    }
}

/// If the image names no directory, a task that has put something into its sandbox starts there.
fn default_directory(task: &TaskTemplate, config: &ImageConfig) -> Option<String> {
    let uses_sandbox =
        !task.files.is_empty() || task.mounts.iter().any(|mount| !mount.path.starts_with('/'));
    let directory = Path::new("/").join(&config.working_dir).to_string_lossy().into_owned();
    Some(directory).filter(|directory| directory != "/" || !uses_sandbox)
}

/// The number of a task user's range: its uid modulo the number of ranges, or the next free one if
/// a user who was permitted earlier has that.
fn range_of(uid: u32, all: impl Iterator<Item = u32>) -> Option<u32> {
    let mut taken = BTreeSet::new();
    let mut take = |uid: u32| {
        (0..RANGES).map(|step| (uid % RANGES + step) % RANGES).find(|&it| taken.insert(it))
    };
    all.take_while(|&it| it != uid).for_each(|earlier| _ = take(earlier));
    take(uid)
}

/// The maps of user ids and group ids, and who the task is on the host.
fn map_user(
    inner: &ImageUser,
    user: Option<&Credentials>,
    range: u32,
) -> (IdMap, IdMap, Option<Credentials>) {
    if !nix::unistd::geteuid().is_root() {
        let (uids, gids) = own_id_maps(inner.uid, inner.gid);
        return (uids, gids, None);
    }
    let start = FIRST_RANGE + range * IdMap::RANGE;
    // A task of root's runs as an id from its range, since an image never gets the host's root.
    let stand_in = |id| if id < IdMap::RANGE { start + id } else { FIRST_RANGE - 1 };
    let mut user = user.filter(|user| user.uid != 0).cloned().unwrap_or_else(|| Credentials {
        uid: stand_in(inner.uid),
        gid: stand_in(inner.gid),
        groups: Vec::new(),
    });
    let uids = IdMap { in_image: inner.uid, on_host: user.uid, range_start: Some(start) };
    let gids = IdMap { in_image: inner.gid, on_host: user.gid, range_start: Some(start) };
    user.groups.extend(inner.groups.iter().map(|&gid| gids.host_id(gid)));
    (uids, gids, Some(user))
}

/// Reads `SIGINT`, `INT` or `2`.
fn signal_number(text: &str) -> Option<i32> {
    let name = format!("SIG{}", text.to_ascii_uppercase().trim_start_matches("SIG"));
    let numbered = || Signal::try_from(text.parse::<i32>().ok()?).ok();
    name.parse::<Signal>().ok().or_else(numbered).map(|signal| signal as i32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_command_follows_the_entrypoint_as_in_docker() {
        let words = |text: &str| Vec::from_iter(text.split_whitespace().map(String::from));
        let config = ImageConfig {
            entrypoint: words("start.sh -v"),
            cmd: words("serve"),
            ..ImageConfig::default()
        };
        let line = |argv, entrypoint| command_line(&words(argv), entrypoint, &config).join(" ");
        assert_eq!(line("", None), "start.sh -v serve");
        assert_eq!(line("check", None), "start.sh -v check");
        assert_eq!(line("", Some("sh")), "sh");
        assert_eq!(line("-c ls", Some("sh")), "sh -c ls");
        assert_eq!(line("ls", Some("")), "ls");
    }

    #[test]
    fn no_two_task_users_share_a_range() {
        let users = [1000, 3048, 1001, 2047, 4095];
        let ranges = users.map(|uid| range_of(uid, users.into_iter()).unwrap());
        assert_eq!(ranges, [1000, 1001, 1002, 2047, 0]);
        assert_eq!(range_of(RANGES, 0..=RANGES), None);
    }

    #[test]
    fn a_stop_signal_is_a_name_or_a_number() {
        for text in ["SIGINT", "int", "2"] {
            assert_eq!(signal_number(text), Some(libc::SIGINT));
        }
        assert_eq!([signal_number(""), signal_number("0")], [None, None]);
    }
}
