//! The `state` directory: its permissions, its lock, and the file that names its format.
//!
//! The format is a plain file beside the database, so that it can be judged without opening a
//! database that a later release may have laid out differently.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::Error;

/// A process that was just killed holds its locks until the kernel has torn it down.
const LOCK_TRIES: u32 = 100;
const LOCK_PAUSE: Duration = Duration::from_millis(20);

/// Whose state a store holds, and how its records are laid out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format {
    /// One word that names the daemon, such as `master`.
    pub kind: &'static str,
    /// Raised by any change that an older release would misread.
    pub version: u32,
}

/// A state directory that this process has to itself for as long as the value lives.
#[derive(Debug)]
pub(crate) struct Directory {
    pub(crate) state: PathBuf,
    _lock: File,
}

impl Directory {
    pub(crate) fn claim(dir: &Path, format: Format) -> Result<Self, Error> {
        let state = dir.join("state");
        create_durably(&state, 0o700)?;
        let marker = state.join("format");
        // Before the lock, so that a directory that is not ours is left as it was found.
        check_format(dir, &marker, format)?;

        let path = state.join("lock");
        let lock = File::create(&path).map_err(Error::io("create", &path))?;
        while_locked(dir, || match lock.try_lock() {
            Ok(()) => Ok(Some(())),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(cause)) => Err(Error::io("lock", &path)(cause)),
        })?;

        // The environments of tasks are in here.
        fs::set_permissions(&state, Permissions::from_mode(0o700))
            .map_err(Error::io("restrict", &state))?;
        if !check_format(dir, &marker, format)? {
            if state.join("sled").exists() {
                let detail = "the file that names its format is missing".into();
                return Err(Error::Damaged { path: state, detail });
            }
            replace(&marker, &format!("{} {}\n", format.kind, format.version))?;
        }
        Ok(Self { state, _lock: lock })
    }
}

/// Repeats `attempt` for two seconds while it finds a lock held, which it reports as `None`.
pub(crate) fn while_locked<T>(
    dir: &Path,
    mut attempt: impl FnMut() -> Result<Option<T>, Error>,
) -> Result<T, Error> {
    for _ in 0..LOCK_TRIES {
        if let Some(value) = attempt()? {
            return Ok(value);
        }
        std::thread::sleep(LOCK_PAUSE);
    }
    Err(Error::InUse { dir: dir.into() })
}

/// Syncs a file, or the names in a directory.
pub(crate) fn sync(path: &Path) -> Result<(), Error> {
    File::open(path).and_then(|file| file.sync_all()).map_err(Error::io("sync", path))
}

/// A new directory survives a power cut only once its parent is synced.
fn create_durably(path: &Path, mode: u32) -> Result<(), Error> {
    if path.is_dir() {
        return Ok(());
    }
    let parent = path.parent().filter(|parent| *parent != "").unwrap_or(Path::new("."));
    if parent != path {
        create_durably(parent, 0o755)?;
    }
    match DirBuilder::new().mode(mode).create(path) {
        Ok(()) => sync(parent),
        Err(_) if path.is_dir() => Ok(()),
        Err(cause) => Err(Error::io("create the directory", path)(cause)),
    }
}

/// Whether the marker exists. One that does not match `format` is an error.
fn check_format(dir: &Path, marker: &Path, format: Format) -> Result<bool, Error> {
    let bytes = match fs::read(marker) {
        Ok(bytes) => bytes,
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(false),
        Err(cause) => return Err(Error::io("read", marker)(cause)),
    };
    let text = String::from_utf8_lossy(&bytes);
    let mut words = text.split_whitespace();
    let (Some(kind), Some(Ok(found))) = (words.next(), words.next().map(str::parse::<u32>)) else {
        let detail = "it should hold a kind and a version".into();
        return Err(Error::Damaged { path: marker.into(), detail });
    };
    let (dir, supported) = (dir.into(), format.version);
    if kind != format.kind {
        Err(Error::OtherKind { dir, found: kind.escape_debug().to_string(), wanted: format.kind })
    } else if found > supported {
        Err(Error::NewerFormat { dir, found, supported })
    } else if found < supported {
        Err(Error::OlderFormat { dir, found, supported })
    } else {
        Ok(true)
    }
}

/// Writes a small file durably, whole or not at all.
pub(crate) fn replace(path: &Path, text: &str) -> Result<(), Error> {
    let draft = path.with_extension("new");
    let write = || {
        let mut file = File::create(&draft)?;
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        fs::rename(&draft, path)
    };
    write().map_err(Error::io("write", path))?;
    path.parent().map_or(Ok(()), sync)
}
