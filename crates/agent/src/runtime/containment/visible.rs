//! Opens a file of the host for a task, without showing it what containment hides.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};

use super::template;
use crate::formats::{CellSpec, Credentials};
use crate::host::process::with_file_rights;
use crate::host::procfs::fd_path;
use crate::sandbox::data_dir::DataDir;

/// Opens a regular file for reading, with the user's rights. `None` is the agent's own user.
pub(crate) fn open_as_task(
    path: &Path,
    spec: &CellSpec,
    user: Option<&Credentials>,
    dir: &DataDir,
) -> io::Result<File> {
    let mut hidden = template::plan(spec, user, dir)?.covered;
    hidden.extend([dir.root(), "/proc".as_ref(), "/dev".as_ref()].map(PathBuf::from));
    let check = |path: &Path| {
        if path.ancestors().any(|above| hidden.contains(above)) {
            return Err(io::Error::new(ErrorKind::PermissionDenied, "it is hidden from tasks"));
        }
        Ok(())
    };
    let open = || {
        check(path)?;
        // `O_PATH` does not really open the file, so a FIFO or a device is not affected.
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let found =
            File::from(openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_MAGICLINKS)?);
        // Links may have led anywhere, so check where the file really is.
        check(&fs::read_link(fd_path(&found))?)?;
        if !found.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        File::open(fd_path(&found))
    };
    user.map_or_else(open, |user| with_file_rights(user, open)?)
}
