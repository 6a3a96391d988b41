//! Refuses a data directory that another user created first, as anyone can in `/tmp`.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;

use anyhow::{Context, ensure};

/// Sticky, and writable by everyone.
const SHARED: u32 = 0o1002;

/// If the parent of `dir` is world-writable, creates `dir`, and fails if another user owns it.
pub fn claim(dir: &Path) -> anyhow::Result<()> {
    // With no slash at its end, so that a link is not followed.
    let dir = std::path::absolute(dir)?.components().collect::<std::path::PathBuf>();
    let Some(parent) = dir.parent() else { return Ok(()) };
    let Some(shared) = fs::metadata(parent).ok().filter(|it| it.mode() & SHARED == SHARED) else {
        return Ok(());
    };
    let shown = dir.display();
    let made = DirBuilder::new().mode(0o755).create(&dir);
    let Ok(found) = fs::symlink_metadata(&dir) else {
        return made.with_context(|| format!("cannot create the directory {shown}"));
    };
    let owner = found.uid();
    ensure!(
        [0, shared.uid(), nix::unistd::geteuid().as_raw()].contains(&owner),
        "{shown} belongs to uid {owner}, who could take this daemon over through it; choose another \
         --data-dir, or take it with chown if you know what it holds"
    );
    if made.is_ok() {
        File::open(parent)?.sync_all()?;
    }
    Ok(())
}
