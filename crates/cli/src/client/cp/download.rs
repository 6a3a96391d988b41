//! Copies files from a sandbox to this machine. File names come from the task, and are not trusted.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use allot_sdk::Error;
use allot_sdk::api::ReadFileResponse as Part;
use allot_sdk::api::file_info::Kind;
use anyhow::{Context, bail, ensure};

use crate::failure::escaped;

const ENTRIES_IN_A_DIRECTORY: usize = 1_000_000;
const UNREADABLE: &str = "it is a link or a special file, or its name is not UTF-8";

/// Holds the function that reads one path of the sandbox from an offset.
pub struct Download<Read>(pub Read);

/// A path in the sandbox, and its local destination.
type Move = (String, PathBuf);

fn kind(part: &Part) -> Kind {
    part.info.as_ref().map_or(Kind::Unspecified, |info| info.kind())
}

impl<Read: AsyncFn(&str, u64) -> Result<Part, Error>> Download<Read> {
    /// Copies `path`, and names the copy as `cp -r` would. Returns how many files were skipped.
    pub async fn copy(&self, path: &str, destination: &Path) -> anyhow::Result<u64> {
        let parts: Vec<_> = path.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
        let names_the_contents = path.trim_end_matches('/').ends_with("/.");
        let path = parts.join("/");
        let first = self.0(&path, 0).await?;
        let target = match parts.last() {
            Some(name) if destination.is_dir() && !names_the_contents => destination.join(name),
            // The user gave this exact path, so a link here is followed.
            _ => destination.canonicalize().unwrap_or_else(|_| destination.into()),
        };
        ensure!(
            kind(&first) != Kind::File || !target.as_os_str().as_encoded_bytes().ends_with(b"/"),
            "{} is not a directory; make it first, or drop the '/'",
            target.display()
        );

        let mut pending = Vec::new();
        let mut skipped = 0;
        let mut skip = |path: &str, why: &str| {
            tracing::warn!("{}", escaped(&format!("skipped {path}: {why}")));
            skipped += 1;
        };
        let copied = self.one(&path, first, &target, &mut pending, &mut skip).await;
        copied.with_context(|| format!("cannot copy {path:?}"))?;
        while let Some((path, target)) = pending.pop() {
            let copied = match self.0(&path, 0).await {
                Ok(first) => self.one(&path, first, &target, &mut pending, &mut skip).await,
                Err(error) => Err(error.into()),
            };
            match copied {
                Ok(()) => {}
                Err(error) if stops_everything(&error) => {
                    return Err(error.context(format!("stopped at {path:?}")));
                }
                Err(error) => skip(&path, &format!("{error:#}")),
            }
        }
        Ok(skipped)
    }

    /// Copies a file, or makes a directory and adds its entries to `pending`.
    async fn one(
        &self,
        path: &str,
        first: Part,
        target: &Path,
        pending: &mut Vec<Move>,
        skip: &mut impl FnMut(&str, &str),
    ) -> anyhow::Result<()> {
        match kind(&first) {
            Kind::File => return self.file(path, first, target).await,
            Kind::Directory => make_directory(target)?,
            Kind::Other | Kind::Unspecified => bail!(UNREADABLE),
        }
        for (name, kind) in self.entries(path, first).await?.into_iter().rev() {
            let inner = if path.is_empty() { name.clone() } else { format!("{path}/{name}") };
            if inner == allot_agent::TEMP_DIR && kind == Kind::Directory {
                // Scratch files and sockets are no part of a task's results.
                continue;
            }
            if matches!(&*name, "" | "." | "..") || name.contains(['/', '\0']) {
                skip(&inner, "no file can have that name");
            } else if matches!(kind, Kind::File | Kind::Directory) {
                pending.push((inner, target.join(name)));
            } else {
                skip(&inner, UNREADABLE);
            }
        }
        Ok(())
    }

    /// A directory's entries. A map, because one that changes between pages may list an entry
    /// twice.
    async fn entries(&self, path: &str, mut part: Part) -> anyhow::Result<BTreeMap<String, Kind>> {
        let mut entries = BTreeMap::new();
        let mut offset = 0;
        loop {
            ensure!(
                part.last || !part.entries.is_empty(),
                "the agent sent an empty page of the directory"
            );
            offset += part.entries.len();
            ensure!(
                offset <= ENTRIES_IN_A_DIRECTORY,
                "it has over {ENTRIES_IN_A_DIRECTORY} entries"
            );
            entries.extend(part.entries.iter().map(|entry| (entry.name.clone(), entry.kind())));
            if part.last {
                return Ok(entries);
            }
            part = self.0(path, offset as u64).await?;
        }
    }

    /// Writes to a temporary file, which is renamed once it is complete.
    async fn file(&self, path: &str, mut part: Part, target: &Path) -> anyhow::Result<()> {
        // The rename would replace /dev/null or a link with a plain file.
        if target.symlink_metadata().is_ok_and(|found| !found.is_file()) {
            bail!("{} is in the way, and is not a plain file", target.display());
        }
        let info = part.info.take().unwrap_or_default();
        let cannot_write = || format!("cannot write {}", target.display());
        let mut copy = tempfile::Builder::new()
            .prefix(".allot-cp-")
            .permissions(Permissions::from_mode(mode(target, info.executable)))
            .tempfile_in(target.parent().unwrap_or(Path::new(".")))
            .with_context(cannot_write)?;
        let mut offset = 0;
        loop {
            copy.write_all(&part.data).with_context(cannot_write)?;
            offset += part.data.len() as u64;
            // Stop at the first size seen, or a growing file would never be done.
            if offset >= info.size {
                break;
            }
            ensure!(!part.last && !part.data.is_empty(), "it shrank while it was read; try again");
            part = self.0(path, offset).await?;
        }
        copy.persist(target).map_err(io::Error::from).with_context(cannot_write)?;
        Ok(())
    }
}

/// The copy's mode before the umask. A private file that is replaced stays private.
fn mode(target: &Path, executable: bool) -> u32 {
    let plain = target.metadata().map_or(0o666, |found| found.permissions().mode() & 0o666);
    if executable { plain | (plain & 0o444) >> 2 } else { plain }
}

/// An existing link is refused, since it may lead out of the destination.
fn make_directory(target: &Path) -> anyhow::Result<()> {
    match target.symlink_metadata() {
        Ok(found) if found.is_dir() => Ok(()),
        Ok(_) => bail!("{} is in the way, and is not a directory", target.display()),
        Err(_) => {
            fs::create_dir(target).with_context(|| format!("cannot make {}", target.display()))
        }
    }
}

/// Whether the next file would fail in the same way.
fn stops_everything(error: &anyhow::Error) -> bool {
    use io::ErrorKind::{QuotaExceeded, ReadOnlyFilesystem, StorageFull};
    error.downcast_ref().is_some_and(Error::is_transient)
        || (error.downcast_ref::<io::Error>())
            .is_some_and(|it| matches!(it.kind(), StorageFull | QuotaExceeded | ReadOnlyFilesystem))
}
