//! *Inputs* are the files that a sandbox has got from the cache. When the task has ended, those that
//! it has not changed are removed, so that ended sandboxes do not each keep a copy.
//!
//! The fetcher lists them in a file outside the sandbox. The supervisor renames that list before it
//! reports the task's end. Whoever finds a renamed list carries it out, under its lock, so a reader
//! of the sandbox never sees the removal half done.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, Instant};

use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;
use prost::Message;

use super::checksum;
use crate::formats::{Credentials, Input};
use crate::host::process;
use crate::host::procfs::fd_path;
use crate::sandbox::data_dir::DataDir;

/// A write within this many seconds of a file's time might not change that time.
pub(crate) const COARSEST_CLOCK_SECS: i64 = 2;
/// The kernel's clock for files advances at least this often.
const TICK: Duration = Duration::from_millis(10);
/// ext4, XFS and Btrfs. On others, such as tmpfs, a write through `mmap` may change no time.
const WITH_RELIABLE_TIMES: [u32; 3] = [0xEF53, 0x5846_5342, 0x9123_683E];
/// Directories beyond this many bytes of paths stay, even if they are empty.
const DIRECTORY_BYTES: usize = 16 << 20;
const BYTECODE: &str = "__pycache__";

fn describe(path: &Path, found: &Metadata) -> Input {
    let nanos = |secs: i64, nanos: i64| secs.wrapping_mul(1_000_000_000).wrapping_add(nanos);
    Input {
        path: path.as_os_str().as_bytes().into(),
        inode: found.ino(),
        size: found.len(),
        mode: found.mode(),
        modified_nanos: nanos(found.mtime(), found.mtime_nsec()),
        changed_nanos: nanos(found.ctime(), found.ctime_nsec()),
        sha256: String::new(),
    }
}

/// Describes a plain file by what it holds, in place of the time of its last change.
fn with_checksum(input: Input, path: &Path) -> io::Result<Input> {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let file = File::options().read(true).custom_flags(flags).open(path)?;
    Ok(Input { changed_nanos: 0, sha256: checksum(&file)?, ..input })
}

/// The fetcher's end of the list. Paths are relative to its directory, which is the sandbox.
pub(crate) struct InputList {
    file: BufWriter<File>,
    has_reliable_times: bool,
    /// When a file was last listed by the time of its change.
    last_timed: Option<Instant>,
}

impl Drop for InputList {
    /// Waits until any change to a listed file would give it a later time.
    fn drop(&mut self) {
        self.last_timed.inspect(|at| std::thread::sleep(TICK.saturating_sub(at.elapsed())));
    }
}

impl InputList {
    pub fn new(file: File) -> Self {
        let kind = rustix::fs::statfs(".").map(|it| it.f_type as u32);
        let has_reliable_times = kind.is_ok_and(|it| WITH_RELIABLE_TIMES.contains(&it));
        Self { file: BufWriter::new(file), has_reliable_times, last_timed: None }
    }

    /// A file that cannot be listed just stays in the sandbox.
    pub fn add(&mut self, path: &Path) {
        let _ = self.try_add(path);
    }

    fn try_add(&mut self, path: &Path) -> io::Result<()> {
        let found = fs::symlink_metadata(path)?;
        let mut input = describe(path, &found);
        let is_recent = found.mtime().abs_diff(found.ctime()) <= COARSEST_CLOCK_SECS as u64;
        // Removing one name of a file changes the time of its others.
        if found.is_file() && (is_recent || found.nlink() > 1 || !self.has_reliable_times) {
            input = with_checksum(input, path)?;
        } else {
            self.last_timed = Some(Instant::now());
        }
        let length = u16::try_from(input.encoded_len()).map_err(io::Error::other)?;
        self.file.write_all(&[&length.to_le_bytes()[..], &input.encode_to_vec()].concat())
    }
}

fn read_input(list: &mut impl Read) -> Option<Input> {
    let mut length = [0; 2];
    list.read_exact(&mut length).ok()?;
    let mut bytes = vec![0; u16::from_le_bytes(length).into()];
    list.read_exact(&mut bytes).ok()?;
    Input::decode(&bytes[..]).ok()
}

fn list_of_ended(dir: &DataDir, task: &str) -> PathBuf {
    dir.input_list(&format!("{task}+"))
}

/// Call this once no process of the task is left. Returns whether it has inputs to remove.
pub(crate) fn mark_as_ended(dir: &DataDir, task: &str) -> bool {
    fs::rename(dir.input_list(task), list_of_ended(dir, task)).is_ok()
}

/// Runs `work` unless somebody else has, and removes the list. It waits for whoever is at it.
fn finish_list(dir: &DataDir, task: &str, work: impl FnOnce(&File)) {
    let path = list_of_ended(dir, task);
    let Ok(list) = File::open(&path) else { return };
    if list.lock().is_ok() && path.exists() {
        work(&list);
        let _ = fs::remove_file(path);
    }
    // A process that was forked meanwhile shares the lock, so closing the file is not enough.
    let _ = list.unlock();
}

/// Does nothing unless the task has ended. It has only the rights of the task's user, and blocks.
pub(crate) fn remove_unchanged(dir: &DataDir, task: &str) {
    finish_list(dir, task, |list| {
        let Ok(sandbox) = File::open(dir.sandbox(task)) else { return };
        let Ok(found) = sandbox.metadata() else { return };
        let remove = || Remover::new(&sandbox).run(BufReader::new(list));
        if nix::unistd::geteuid().is_root() && found.uid() != 0 {
            let user = Credentials { uid: found.uid(), gid: found.gid(), groups: Vec::new() };
            let _ = process::with_file_rights(&user, remove);
        } else {
            remove();
        }
    });
}

/// Completes the removals that a supervisor has not lived to finish.
pub(crate) fn resume_removals(dir: &DataDir) {
    for list in fs::read_dir(dir.input_lists()).into_iter().flatten().flatten() {
        if let Some(task) = list.file_name().to_str().and_then(|it| it.strip_suffix('+')) {
            remove_unchanged(dir, task);
        }
    }
}

/// Call this before the sandbox is removed.
pub(crate) fn discard_list(dir: &DataDir, task: &str) {
    mark_as_ended(dir, task);
    finish_list(dir, task, |_| {});
}

/// Follows no link, so nothing outside the sandbox can be reached.
struct Remover<'a> {
    sandbox: &'a File,
    /// The directory that was last used.
    open: Option<(PathBuf, File)>,
    /// Those that are to go if they end up empty.
    directories: BTreeSet<PathBuf>,
    directory_bytes: usize,
}

fn enter(directory: &File, name: &OsStr) -> Option<File> {
    let flags = OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
    openat(directory, name, flags, Mode::empty()).ok().map(File::from)
}

impl<'a> Remover<'a> {
    fn new(sandbox: &'a File) -> Self {
        Self { sandbox, open: None, directories: BTreeSet::new(), directory_bytes: 0 }
    }

    fn run(mut self, mut list: impl Read) {
        while let Some(input) = read_input(&mut list) {
            self.remove_if_unchanged(input);
        }
        // Each directory comes after all that is beneath it.
        while let Some(path) = self.directories.pop_last() {
            self.directory(&path).and_then(remove_bytecode);
            if let Some(place) = self.place(&path)
                && fs::remove_dir(place).is_ok()
            {
                self.directories.extend(path.parent().map(PathBuf::from));
            }
        }
    }

    fn directory(&mut self, path: &Path) -> Option<&File> {
        if self.open.as_ref().is_none_or(|(open, _)| open != path) {
            let start = self.sandbox.try_clone().ok()?;
            let opened = path.components().try_fold(start, |directory, part| match part {
                Component::Normal(name) => enter(&directory, name),
                _ => None,
            });
            self.open = Some((path.into(), opened?));
        }
        self.open.as_ref().map(|(_, directory)| directory)
    }

    /// A short path to the file, which is valid until the next call.
    fn place(&mut self, path: &Path) -> Option<PathBuf> {
        let name = path.file_name()?;
        Some(fd_path(self.directory(path.parent()?)?).join(name))
    }

    fn remove_if_unchanged(&mut self, input: Input) -> Option<()> {
        let listed = Path::new(OsStr::from_bytes(&input.path));
        let path = PathBuf::from_iter(listed.components().filter(|it| *it != Component::CurDir));
        let place = self.place(&path)?;
        let found = fs::symlink_metadata(&place).ok()?;
        if input.mode & libc::S_IFMT == libc::S_IFDIR {
            return self.consider(&path);
        }
        let mut now = describe(listed, &found);
        if !input.sha256.is_empty() && found.is_file() && found.len() == input.size {
            now = with_checksum(now, &place).ok()?;
        }
        (now == input).then(|| fs::remove_file(&place))?.ok()?;
        self.consider(path.parent()?)
    }

    fn consider(&mut self, directory: &Path) -> Option<()> {
        if self.directory_bytes < DIRECTORY_BYTES && self.directories.insert(directory.into()) {
            self.directory_bytes += directory.as_os_str().len() + size_of::<PathBuf>();
        }
        Some(())
    }
}

/// Removes what Python has compiled from sources that are gone. Python itself ignores such files,
/// and for a virtual environment they are a large part of its size.
fn remove_bytecode(directory: &File) -> Option<()> {
    let cache = enter(directory, BYTECODE.as_ref())?;
    for file in fs::read_dir(fd_path(&cache)).ok()?.flatten() {
        let name = file.file_name();
        let module = name.to_str().and_then(|it| it.strip_suffix(".pyc")?.split_once('.'));
        let Some((module, _)) = module else { continue };
        if fs::symlink_metadata(fd_path(directory).join(format!("{module}.py"))).is_err() {
            let _ = fs::remove_file(file.path());
        }
    }
    fs::remove_dir(fd_path(directory).join(BYTECODE)).ok()
}
