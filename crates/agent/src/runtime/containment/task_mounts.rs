//! One task's mount namespace, and its private directories.
//!
//! On a host with many mounts, copying the template costs more than a short task does. So a
//! namespace that its task has left unchanged is reused for the cell's next task.

use std::collections::BTreeSet;
use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use nix::sched::{CloneFlags, setns, unshare};
use rustix::fs::{Mode, OFlags};

use super::Context;
use super::cell::Cell;
use super::dev::{self, Dev};
use super::mount::{Bind, Change};
use super::root::{self, Layers};
use crate::formats::{Containment, Credentials, Root};
use crate::host::procfs::fd_path;
use crate::runtime::start::{Binds, Mounts, Namespaces, OwnMounts, in_helper, user_namespace};
use crate::sandbox::data_dir::{
    DataDir, EXECUTORS, SANDBOXES, SCRATCH, SECRETS, TEMP_LINKS, in_image,
};
use crate::sandbox::tree::{remove_tree, unless_absent};

/// The directories in a task's scratch directory, and where each is mounted.
const ON_DISK: [(&str, &str); 2] = [("tmp", "/tmp"), ("var-tmp", "/var/tmp")];
const LIKE_TMP: u32 = 0o1777;
/// An image's namespace is reused for this long at most, since it has a copy of `/etc/resolv.conf`.
const IMAGE_REUSED_FOR: Duration = Duration::from_secs(30);

pub(super) struct TaskMounts {
    pub cell: Arc<Cell>,
    dir: DataDir,
    /// The name of its directory in the cell's tmpfs.
    name: String,
    task: String,
    has_own_dev: bool,
    /// The task's image, and its user namespace.
    image: Option<(Root, Arc<File>)>,
    /// Whether it holds mounts or secrets that are only for this task.
    is_personal: bool,
    /// The modification time given to its private directories. If it differs, the task has used
    /// them.
    stamp: SystemTime,
}

impl TaskMounts {
    /// Creates nothing yet. `number` must be unique within the cell.
    pub fn new(cell: Arc<Cell>, dir: &DataDir, number: u64, task: &str) -> Self {
        // Two seconds ago, so that any change is newer even with the coarsest file timestamps.
        let seconds =
            SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().saturating_sub(2);
        let stamp = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
        Self {
            cell,
            dir: dir.clone(),
            name: number.to_string(),
            task: task.into(),
            has_own_dev: false,
            image: None,
            is_personal: false,
            stamp,
        }
    }

    /// Creates the namespace, with everything mounted except the sandbox.
    pub fn make(&mut self, containment: &Containment) -> io::Result<File> {
        self.has_own_dev = containment.has_own_dev;
        let home = self.home();
        if let Some(root) = &containment.root {
            self.image = Some((root.clone(), self.cell.user_namespace(root)?));
            let tree = self.dir.root().join(&root.tree);
            root::prepare(root, &tree, &home, &self.dir.scratch(&self.task))
                .cannot("prepare the image's overlay")?;
        }
        let is_private = self.cell.spec.has_private_temp || self.image.is_some();
        // The parts of the data directory that tasks see. They hold no other principal's data.
        let common: &[&str] = if is_private { &[EXECUTORS] } else { &[EXECUTORS, TEMP_LINKS] };
        fs::create_dir_all(self.mount_point(&self.task))?;
        common.iter().try_for_each(|name| fs::create_dir(home.join("data").join(name)))?;
        if self.has_own_dev {
            fs::create_dir(home.join("dev"))?;
        }
        for path in self.private_directories() {
            fs::create_dir_all(&path).cannot(format_args!("make {}", path.display()))?;
            fs::set_permissions(path, Permissions::from_mode(LIKE_TMP))?;
        }

        let host_proc = File::open("/proc")?;
        let namespace = in_helper(|| {
            self.mount(common)?;
            let flags = OFlags::RDONLY | OFlags::CLOEXEC;
            Ok(File::from(rustix::fs::openat(&host_proc, "self/ns/mnt", flags, Mode::empty())?))
        })?;
        for path in self.private_directories() {
            File::open(path)?.set_modified(self.stamp)?;
        }
        if !containment.device_nodes.is_empty() {
            let held = containment.device_nodes.iter().map(PathBuf::from).collect();
            dev::set_devices(&namespace, &held, &BTreeSet::new())?;
        }
        Ok(namespace)
    }

    /// Runs in a helper process. It opens every source in the template, and then copies the
    /// template.
    fn mount(&self, common: &[&str]) -> io::Result<()> {
        let Cell { spec, init, sources, .. } = &*self.cell;
        setns(init, user_namespace() | CloneFlags::CLONE_NEWNS).cannot("enter the task's cell")?;
        let own = |name| Bind::of(&sources.tmpfs, Path::new(&self.name).join(name));
        let dev = self
            .has_own_dev
            .then(|| io::Result::Ok((Dev::of_cell(spec)?, own("dev")?)))
            .transpose()?;
        let scratch = Path::new(SCRATCH).join(&self.task);
        let mut private = Vec::new();
        if spec.has_private_temp && self.image.is_none() {
            for (name, target) in ON_DISK {
                private.push((Bind::of(&sources.data_dir, scratch.join(name))?, target));
            }
        }
        if spec.has_private_temp || self.image.is_some() {
            private.push((own("shm")?, "/dev/shm"));
        }
        let mut data = vec![(own("data")?, "")];
        for name in common {
            data.push((Bind::of(&sources.data_dir, name)?, name));
        }
        let layers = self.image.as_ref().map(|(root, user_namespace)| {
            io::Result::Ok(Layers {
                home: Bind::of(&sources.tmpfs, &self.name)?,
                image: Bind::of(&sources.data_dir, &root.tree)?,
                scratch: Bind::of(&sources.data_dir, &scratch)?,
                user_namespace,
            })
        });
        let layers = layers.transpose()?;

        unshare(CloneFlags::CLONE_NEWNS).cannot("make a mount namespace")?;
        dev.map_or(Ok(()), |(dev, empty)| dev.mount(empty))?;
        for (bind, target) in private {
            unless_absent(bind.attach(target))?;
        }
        let mut place = self.dir.root();
        if let Some(layers) = layers {
            layers.mount_as_root(place)?;
            // The image is this process's working directory, and not its root.
            place = in_image::ALLOT[1..].as_ref();
        }
        // The data directory may be inside one of the private directories.
        fs::create_dir_all(place)?;
        let attach =
            |(bind, name): (Bind, _)| bind.with(Change::ReadOnly)?.attach(place.join(name));
        data.into_iter().try_for_each(attach)
    }

    /// Writes the task's secrets, and returns what its first process needs in order to enter
    /// `namespace` and mount the rest. `sandbox` is relative to the data directory.
    pub fn furnish<'a>(
        &'a mut self,
        namespace: &'a File,
        sandbox: &str,
        is_reused: bool,
        containment: &Containment,
        user: Option<&Credentials>,
    ) -> io::Result<Namespaces<'a>> {
        self.is_personal = !containment.binds.is_empty() || !containment.secret_files.is_empty();
        let secrets = Path::new(&self.name).join("data").join(SECRETS);
        if !containment.secret_files.is_empty() {
            let dir = fd_path(&self.cell.sources.tmpfs).join(&secrets);
            write_secrets(&dir, containment, user).cannot("write the task's secrets")?;
        }
        let in_task = if self.image.is_some() {
            in_image::SANDBOX.into()
        } else {
            self.dir.root().join(sandbox)
        };
        let own = OwnMounts {
            namespace: namespace.as_fd(),
            data_dir: self.cell.sources.data_dir.as_fd(),
            sandbox: CString::new(sandbox)?,
            is_reused,
            tmpfs: self.cell.sources.tmpfs.as_fd(),
            image: self.image.as_ref().map(|(_, namespace)| namespace.as_fd()),
            binds: Binds::new(containment, &in_task, &secrets)?,
        };
        Ok(Namespaces { member: self.cell.init.as_fd(), mounts: Mounts::Own(own) })
    }

    /// Whether a task that is contained like this can use the namespace.
    pub fn suits(&self, containment: &Containment) -> bool {
        !containment.has_own_dev && self.image.as_ref().map(|it| &it.0) == containment.root.as_ref()
    }

    /// Whether the ended task has left the namespace unchanged, so that it can be reused.
    pub fn is_as_new(&self) -> bool {
        let is_untouched = |path: PathBuf| {
            fs::metadata(path).is_ok_and(|it| {
                it.modified().ok() == Some(self.stamp) && it.mode() & 0o7777 == LIKE_TMP
            })
        };
        let is_image_as_new = |(root, _): &(Root, _)| {
            self.stamp.elapsed().is_ok_and(|age| age < IMAGE_REUSED_FOR)
                && root::is_unchanged(root, &self.dir.scratch(&self.task))
        };
        !self.has_own_dev
            && !self.is_personal
            && self.private_directories().into_iter().all(is_untouched)
            && self.image.as_ref().is_none_or(is_image_as_new)
    }

    /// Renames the directories for the next task, which then replaces the mounted sandbox.
    pub fn pass_to(&mut self, task: &str) -> io::Result<()> {
        fs::rename(self.mount_point(&self.task), self.mount_point(task))?;
        if self.cell.spec.has_private_temp || self.image.is_some() {
            fs::rename(self.dir.scratch(&self.task), self.dir.scratch(task))?;
        }
        self.task = task.into();
        Ok(())
    }

    /// Removes the private directories, which is slow if the task has left many files.
    pub fn remove(self) -> io::Result<()> {
        // The tmpfs comes first, because it holds memory.
        let removed = [self.home(), self.dir.scratch(&self.task)]
            .map(|path| unless_absent(remove_tree(&path)));
        let removed = removed.into_iter().try_for_each(|result| result.map(drop));
        removed.cannot(format_args!("remove the temporary files of task {}", self.task))
    }

    fn home(&self) -> PathBuf {
        fd_path(&self.cell.sources.tmpfs).join(&self.name)
    }

    fn mount_point(&self, task: &str) -> PathBuf {
        let data = self.home().join("data");
        if self.image.is_some() { data.join("sandbox") } else { data.join(SANDBOXES).join(task) }
    }

    fn private_directories(&self) -> Vec<PathBuf> {
        if self.image.is_some() {
            return vec![self.home().join("shm")];
        }
        if !self.cell.spec.has_private_temp {
            return Vec::new();
        }
        let on_disk = ON_DISK.map(|(name, _)| self.dir.scratch(&self.task).join(name));
        on_disk.into_iter().chain([self.home().join("shm")]).collect()
    }
}

fn write_secrets(
    dir: &Path,
    containment: &Containment,
    user: Option<&Credentials>,
) -> io::Result<()> {
    let may_change_user = containment.root.as_ref().is_some_and(Root::may_change_user);
    let mode = if may_change_user { 0o444 } else { 0o400 };
    fs::create_dir(dir)?;
    for secret in &containment.secret_files {
        let path = dir.join(&secret.name);
        fs::write(&path, &secret.value)?;
        std::os::unix::fs::chown(&path, user.map(|it| it.uid), user.map(|it| it.gid))?;
        fs::set_permissions(path, Permissions::from_mode(mode))?;
    }
    Ok(())
}
