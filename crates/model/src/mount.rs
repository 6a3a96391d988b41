//! Volumes and directories of the host that are mounted in a task.

use std::fmt;

use crate::Invalid;
use crate::ids::check_name;

/// Bytes in a path, as in Linux.
const PATH_BYTES: usize = 4095;

/// A volume or a path of the host, and where the task sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mount {
    /// What is mounted.
    pub source: MountSource,
    /// Where it is mounted. A relative path is in the sandbox.
    pub path: String,
    /// Whether the task may only read it.
    pub read_only: bool,
}

/// What a [`Mount`] shows.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MountSource {
    /// The owner's volume with this name.
    Volume(String),
    /// A directory or file on the agent, beneath one of its `--allow-mount` directories.
    Host(String),
}

impl Mount {
    /// Mounts a volume at `path`.
    pub fn volume(name: impl Into<String>, path: impl Into<String>) -> Self {
        Self { source: MountSource::Volume(name.into()), path: path.into(), read_only: false }
    }

    /// Mounts a directory or file of the agent at `path`.
    pub fn host(host_path: impl Into<String>, path: impl Into<String>) -> Self {
        Self { source: MountSource::Host(host_path.into()), path: path.into(), read_only: false }
    }

    /// Lets the task only read it.
    #[must_use]
    pub fn read_only(self) -> Self {
        Self { read_only: true, ..self }
    }

    /// The key under which a job file lists it.
    pub(crate) fn key(&self) -> &'static str {
        match self.source {
            MountSource::Volume(_) => "volumes",
            MountSource::Host(_) => "mounts",
        }
    }

    pub(crate) fn texts(&self) -> [&String; 2] {
        let (MountSource::Volume(source) | MountSource::Host(source)) = &self.source;
        [source, &self.path]
    }

    /// `path` in its plain form: `./a//b/` is `a/b`.
    #[doc(hidden)]
    pub fn plain_path(&self) -> String {
        let parts: Vec<_> = self.path.split('/').filter(|it| !matches!(*it, "" | ".")).collect();
        let start = if self.path.starts_with('/') { "/" } else { "" };
        format!("{start}{}", parts.join("/"))
    }

    pub(crate) fn validate(&self) -> Result<(), Invalid> {
        for text in self.texts() {
            Invalid::unless_within("bytes in a path", text.len(), PATH_BYTES)?;
            if text.contains(char::is_control) {
                return Err(Invalid::value("mount", text, "it contains a control character"));
            }
        }
        let path = self.plain_path();
        let invalid_path = |why| Err(Invalid::value("mount point", &self.path, why));
        if matches!(&*path, "" | "/") || path.split('/').any(|part| part == "..") {
            return invalid_path("name a directory such as /data or data, with no '..'");
        }
        if path.starts_with('/') && matches!(path.split('/').nth(1), Some("proc" | "dev" | "allot"))
        {
            return invalid_path("Allot itself provides /proc, /dev and /allot");
        }
        match &self.source {
            MountSource::Volume(name) => {
                check_name(name).map_err(|why| Invalid::value("volume name", name, why))
            }
            MountSource::Host(source) if !source.starts_with('/') => {
                Err(Invalid::value("mount", source, "a path on the agent starts with '/'"))
            }
            MountSource::Host(_) => Ok(()),
        }
    }
}

/// As the flags `--volume` and `--mount` take it.
impl fmt::Display for Mount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [source, path] = self.texts();
        write!(f, "{source}:{path}{}", if self.read_only { ":ro" } else { "" })
    }
}
