//! Writes the files of an export. They are renamed into place only once all are complete.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, bail};
use tempfile::NamedTempFile;

pub fn write(dir: &Path, files: &[(&str, Vec<u8>)], force: bool) -> anyhow::Result<()> {
    fs::create_dir_all(dir)
        .with_context(|| format!("cannot make the directory {}", dir.display()))?;
    let cannot_write = |path: &Path| format!("cannot write {}", path.display());
    let mut drafts = Vec::new();
    for (name, bytes) in files {
        let path = dir.join(name);
        match path.symlink_metadata() {
            Ok(found) if found.is_dir() => bail!("{}: it is a directory", cannot_write(&path)),
            Ok(_) if !force => {
                bail!("{} exists; name another directory, or add --force", path.display())
            }
            _ => drafts.push((draft(dir, bytes).with_context(|| cannot_write(&path))?, path)),
        }
    }
    for (draft, path) in drafts {
        let named = if force { draft.persist(&path) } else { draft.persist_noclobber(&path) };
        named.map_err(|failure| failure.error).with_context(|| cannot_write(&path))?;
    }
    Ok(())
}

fn draft(dir: &Path, bytes: &[u8]) -> io::Result<NamedTempFile> {
    // The umask still applies, as for any new file.
    let usual = Permissions::from_mode(0o666);
    let mut file = tempfile::Builder::new().permissions(usual).tempfile_in(dir)?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    Ok(file)
}
