//! The layout of the data directory, and the permissions of its parts.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use allot_model::Invalid;

use crate::Error;
use crate::formats::Credentials;

pub(crate) const SANDBOXES: &str = "sandboxes";
/// Holds only the socket to which custom executors connect.
pub(crate) const EXECUTORS: &str = "executors";
/// Holds the private `/tmp` and `/var/tmp` of each live task that has them, and what tasks have
/// written in their images.
pub(crate) const SCRATCH: &str = "scratch";
/// Holds short links to the temporary directories in sandboxes.
pub(crate) const TEMP_LINKS: &str = "tmp";
/// Holds the tenant of each ended task that has a sandbox.
const TENANTS: &str = "tenants";
/// The cache of tasks' files.
const CONTENT: &str = "content";
/// Holds, for each task, the list of the files that it has got from that cache.
const INPUT_LISTS: &str = "inputs";
/// Holds a task's secrets. It exists only in that task's view of the data directory, in memory.
pub(crate) const SECRETS: &str = "secrets";

/// Where a task in an image sees its files.
pub(crate) mod in_image {
    /// The task's view of the data directory.
    pub const ALLOT: &str = "/allot";
    pub const SANDBOX: &str = "/allot/sandbox";
    pub const EXECUTOR_SOCKET: &str = "/allot/executors/socket";
    pub const SECRETS: &str = "/run/secrets";
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stream {
    Stdout,
    Stderr,
}

impl Stream {
    pub const BOTH: [Self; 2] = [Self::Stdout, Self::Stderr];

    fn name(self) -> &'static str {
        match self {
            Self::Stdout => "stdout",
            Self::Stderr => "stderr",
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct DataDir(Arc<Path>);

impl DataDir {
    pub fn at(root: PathBuf) -> Self {
        Self(root.into())
    }

    /// Creates the missing subdirectories. The store must already be open.
    pub fn prepare(root: &Path, for_other_users: bool) -> Result<Self, Error> {
        let dir = Self::at(root.canonicalize().map_err(Error::io("resolve", root))?);
        if dir.root().to_str().is_none() {
            let shown = dir.root().to_string_lossy();
            return Err(Invalid::value("data directory", &shown, "its path must be UTF-8").into());
        }
        // Let other users pass through only if the directory is new, and so holds only the store.
        if for_other_users && fs::read_dir(root).is_ok_and(|entries| entries.count() == 1) {
            let mode = fs::metadata(root).map_err(Error::io("read", root))?.mode();
            set_mode(root, mode | 0o011)?;
        }
        let outputs = Stream::BOTH.map(|stream| (dir.outputs(stream), 0o700));
        let others = [
            (EXECUTORS, 0o755),
            (SCRATCH, 0o700),
            (TEMP_LINKS, 0o755),
            (TENANTS, 0o700),
            (CONTENT, 0o700),
            (INPUT_LISTS, 0o700),
        ];
        let others = others.map(|(name, mode)| (dir.0.join(name), mode));
        fs::create_dir_all(dir.sandboxes()).map_err(Error::io("create", &dir.sandboxes()))?;
        for (path, mode) in [(dir.supervisor(), 0o700)].iter().chain(&outputs).chain(&others) {
            fs::create_dir_all(path).map_err(Error::io("create", path))?;
            set_mode(path, *mode)?;
        }
        Ok(dir)
    }

    pub fn root(&self) -> &Path {
        &self.0
    }

    pub fn supervisor(&self) -> PathBuf {
        self.0.join("supervisor")
    }

    pub fn supervisor_log(&self) -> PathBuf {
        self.supervisor().join("log")
    }

    pub fn executors(&self) -> PathBuf {
        self.0.join(EXECUTORS)
    }

    pub fn executor_socket(&self) -> PathBuf {
        self.executors().join("socket")
    }

    pub fn images(&self) -> PathBuf {
        self.0.join("images")
    }

    pub fn content(&self) -> PathBuf {
        self.0.join(CONTENT)
    }

    pub fn input_lists(&self) -> PathBuf {
        self.0.join(INPUT_LISTS)
    }

    pub fn input_list(&self, task: &str) -> PathBuf {
        self.input_lists().join(task)
    }

    pub fn sandboxes(&self) -> PathBuf {
        self.0.join(SANDBOXES)
    }

    pub fn sandbox(&self, task: &str) -> PathBuf {
        self.sandboxes().join(task)
    }

    pub fn tenants(&self) -> PathBuf {
        self.0.join(TENANTS)
    }

    /// The newer file first.
    pub fn removal_logs(&self) -> [PathBuf; 2] {
        ["removed.log", "removed.log.1"].map(|name| self.0.join(name))
    }

    pub fn scratch(&self, task: &str) -> PathBuf {
        self.0.join(SCRATCH).join(task)
    }

    /// Sets whether other users may pass through `sandboxes/`. Contained tasks do not need to, and
    /// closing it keeps out other processes of their user, such as another agent's tasks.
    pub fn open_sandboxes(&self, is_open: bool) -> Result<(), Error> {
        set_mode(&self.sandboxes(), if is_open { 0o711 } else { 0o700 })
    }

    /// Output is outside the sandbox, so that the task cannot replace it with a link or a FIFO.
    pub fn output(&self, task: &str, stream: Stream) -> PathBuf {
        self.outputs(stream).join(task)
    }

    pub fn outputs(&self, stream: Stream) -> PathBuf {
        self.0.join(stream.name())
    }

    /// The ancestor of the data directory, if any, whose mode keeps `user` from passing through.
    pub fn obstacle_for(&self, user: &Credentials) -> Option<&Path> {
        let bars = |dir: &&Path| {
            fs::metadata(dir).is_ok_and(|dir| {
                let search = match () {
                    () if dir.uid() == user.uid => 0o100,
                    () if user.groups.contains(&dir.gid()) => 0o010,
                    () => 0o001,
                };
                dir.mode() & search == 0
            })
        };
        self.0.ancestors().find(bars).filter(|_| user.uid != 0)
    }
}

fn set_mode(path: &Path, mode: u32) -> Result<(), Error> {
    fs::set_permissions(path, Permissions::from_mode(mode))
        .map_err(Error::io("set the mode of", path))
}
