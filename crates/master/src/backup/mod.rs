//! Saves and restores backups: the cluster's records, its archive and its content in one file,
//! independent of the store's layout.
//!
//! Every function here blocks.

mod content;
mod format;

use std::fs::{self, File};
use std::io::{self, BufReader, ErrorKind, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use allot_core::{Core, Settings};
use allot_model::records::Record;
use allot_model::{ClusterId, Epoch, Time};
use allot_store::{Batch, Entry, Store};

pub use self::format::FormatError;
use crate::access::wall_clock;
use crate::content::ContentStore;
use crate::storage::{self, Recovered};
use crate::{FORMAT, archive, replication};

/// A restore commits about this much at a time.
const BATCH_BYTES: usize = 4 * 1024 * 1024;

/// Why a backup was not saved or restored. Each message is complete.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    #[error("{0} exists; choose another name, or pass --force to replace it")]
    Exists(PathBuf),
    #[error("{0} is not a regular file; give the name of the file to write")]
    NotAFile(PathBuf),
    #[error("cannot {action} {path}: {cause}")]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("{path} {flaw}")]
    Unusable { path: PathBuf, flaw: FormatError },
    #[error("{path} was not written, because the backup {flaw}")]
    Unverified { path: PathBuf, flaw: FormatError },
    #[error("{0} holds no master's state; give the --data-dir that the master ran with")]
    NoState(PathBuf),
    #[error("a master is running on {0}; leave out --data-dir to back up a live cluster")]
    Running(PathBuf),
    #[error("{dir} is not empty: it holds {entry:?}; restore into a new or empty directory")]
    NotEmpty { dir: PathBuf, entry: String },
    #[error(
        "this machine's clock is behind the backup's epoch, and the new epoch is taken from it; \
         set the clock"
    )]
    ClockBehind,
    #[error(transparent)]
    State(#[from] crate::Error),
}

impl Error {
    fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action, path: path.into(), cause }
    }
}

impl From<allot_store::Error> for Error {
    fn from(error: allot_store::Error) -> Self {
        Self::State(error.into())
    }
}

/// What a backup holds.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Summary {
    pub cluster: ClusterId,
    pub saved_at: Time,
    pub agents: u64,
    pub frameworks: u64,
    pub live_tasks: u64,
    /// These are encrypted, and their key is not in the backup.
    pub secrets: usize,
}

/// A backup of `entries`, which must be sorted by key, of an archive with its length, and of the
/// content that the entries need.
pub(crate) fn parts(
    entries: Vec<Entry>,
    archive: Option<(u64, impl Iterator<Item = io::Result<Vec<u8>>>)>,
    content: Arc<ContentStore>,
) -> impl Iterator<Item = io::Result<Vec<u8>>> {
    let content = content::encode(content, &entries);
    format::encode(entries, archive, content, wall_clock())
}

/// Writes a backup from the data directory of a stopped master, single or in a group.
pub fn of_directory(dir: &Path, to: &Destination) -> Result<(), Error> {
    // Opening a store would create one.
    match fs::metadata(dir.join("state")) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => {
            return Err(Error::NoState(dir.into()));
        }
        found => found.map_err(Error::io("read", dir))?,
    };
    let store = match Store::open(dir, FORMAT) {
        Err(allot_store::Error::InUse { .. }) => return Err(Error::Running(dir.into())),
        opened => opened?,
    };
    let entries = replication::records_of(&store)?;
    if entries.is_empty() {
        return Err(Error::NoState(dir.into()));
    }
    let path = archive::path_in(dir);
    let archive = archive::first_in(&entries).map(|first| open_archive(&path, first));
    for part in parts(entries, archive.transpose()?, ContentStore::open(dir, Duration::ZERO)?) {
        let part = part.map_err(Error::io("read", dir))?;
        to.file().write_all(&part).map_err(Error::io("write", &to.path))?;
    }
    Ok(())
}

/// The length and the bytes of a stopped master's archive, whose records have the entries from
/// `first` on.
fn open_archive(
    path: &Path,
    first: u64,
) -> Result<(u64, impl Iterator<Item = io::Result<Vec<u8>>> + use<>), Error> {
    let unusable = |why: String| crate::Error::Archive { path: path.into(), why };
    let writer = allot_archive::Writer::open(path).map_err(|why| unusable(why.to_string()))?;
    writer.checkpoint().map_err(|why| unusable(why.to_string()))?;
    if writer.position() < first {
        let why = "it lacks entries; start this master once, or back up another";
        return Err(unusable(why.into()).into());
    }
    drop(writer);
    let file = File::open(path).map_err(Error::io("read", path))?;
    let length = file.metadata().map_err(Error::io("read", path))?.len();
    Ok((length, format::parts_of(file, length)))
}

/// A backup file being written. It appears complete or not at all, and only its owner can read it.
#[derive(Debug)]
pub struct Destination {
    path: PathBuf,
    folder: PathBuf,
    draft: tempfile::NamedTempFile,
    replaces: bool,
}

impl Destination {
    /// Fails if the file cannot be written, or exists and is not to be replaced.
    pub fn new(path: &Path, replaces: bool) -> Result<Self, Error> {
        match fs::symlink_metadata(path) {
            Ok(found) if !found.is_file() => return Err(Error::NotAFile(path.into())),
            Ok(_) if !replaces => return Err(Error::Exists(path.into())),
            _ => {}
        }
        let folder = path.parent().filter(|it| *it != "").unwrap_or(Path::new("."));
        let draft = tempfile::Builder::new().prefix(".allot-backup-").tempfile_in(folder);
        let draft = draft.map_err(Error::io("write", path))?;
        Ok(Self { path: path.into(), folder: folder.into(), draft, replaces })
    }

    /// Where the backup's bytes go.
    pub fn file(&self) -> &File {
        self.draft.as_file()
    }

    /// Syncs what was written, and reads it back. The file gets its final name only if a master
    /// could start from it.
    pub fn finish(self) -> Result<Summary, Error> {
        let Self { path, folder, draft, replaces } = self;
        draft.as_file().sync_all().map_err(Error::io("write", &path))?;
        let summary = match open(draft.path()) {
            Err(Error::Unusable { flaw, .. }) => return Err(Error::Unverified { path, flaw }),
            opened => opened?.summary,
        };
        match if replaces { draft.persist(&path) } else { draft.persist_noclobber(&path) } {
            Err(failure) if failure.error.kind() == ErrorKind::AlreadyExists => {
                return Err(Error::Exists(path));
            }
            named => named.map_err(|failure| Error::io("write", &path)(failure.error))?,
        };
        File::open(&folder).and_then(|it| it.sync_all()).map_err(Error::io("sync", &folder))?;
        Ok(summary)
    }
}

struct Backup {
    summary: Summary,
    entries: Vec<Entry>,
    recovered: Recovered,
    /// Where the archive is in the file. Empty if there is none.
    archive: Range<u64>,
    content: Range<u64>,
}

/// Reads a backup, with every check that a master makes when it starts.
fn open(path: &Path) -> Result<Backup, Error> {
    let unusable = |flaw| Error::Unusable { path: path.into(), flaw };
    let damaged = |detail| unusable(FormatError::Damaged(detail));
    let contents = File::open(path).and_then(format::decode).map_err(Error::io("read", path))?;
    let format::Contents { entries, saved_at, archive, content } = contents.map_err(unusable)?;
    if entries.is_empty() {
        return Err(damaged("it holds no cluster".into()));
    }
    let recovered = match storage::recover(entries.clone(), path) {
        Err(crate::Error::Damaged { detail, .. }) => return Err(damaged(detail)),
        recovered => recovered?,
    };
    let cluster = recovered.cluster.clone();
    let records = recovered.records.clone();
    let core = Core::recover(Settings::default(), cluster, recovered.epoch, saved_at, records);
    let status = core.map_err(|why| damaged(why.to_string()))?.status();
    let cluster = status.cluster;
    let agents = status.agents;
    let frameworks = status.frameworks;
    let live_tasks = status.live_tasks;
    let secrets = recovered.records.iter().filter(|it| matches!(it, Record::Secret(_))).count();
    let summary = Summary { cluster, saved_at, agents, frameworks, live_tasks, secrets };
    Ok(Backup { summary, entries, recovered, archive, content })
}

/// Makes `dir`, which is new or empty, the data directory of a single master.
pub fn restore(file: &Path, dir: &Path) -> Result<Summary, Error> {
    check_empty(dir)?;
    let Backup { summary, entries, recovered, archive, content } = open(file)?;
    // The epoch rises by one per start or election, far slower than once a millisecond. So the time
    // in milliseconds is above every earlier epoch, also those of other restores of this backup.
    let epoch = Epoch(wall_clock().as_micros() / 1000);
    if epoch < recovered.epoch {
        return Err(Error::ClockBehind);
    }
    let mut last = storage::identity(&summary.cluster, epoch);
    archive::note_restore(summary.saved_at, &mut last);
    for change in allot_core::restoration(&recovered.records, epoch) {
        storage::encode(change, &mut last);
    }

    let store = Store::open(dir, FORMAT)?;
    if !store.entries()?.is_empty() {
        return Err(Error::NotEmpty { dir: dir.into(), entry: "state".into() });
    }
    if !archive.is_empty() {
        let path = archive::path_in(dir);
        copy_part(file, archive, &path).map_err(Error::io("write", &path))?;
    }
    let files = ContentStore::open(dir, Duration::ZERO)?;
    let restored =
        part_of(file, content).and_then(|it| content::restore(BufReader::new(it), &files));
    restored.map_err(Error::io("write the tasks' files to", dir))?;
    // Write the cluster's id last. A master refuses records without one, and so refuses the result
    // of an interrupted restore.
    let mut batch = Batch::new();
    for (key, value) in entries.into_iter().filter(|(key, _)| key != storage::CLUSTER_KEY) {
        batch.put(key, value);
        if batch.bytes() >= BATCH_BYTES {
            store.commit(std::mem::take(&mut batch))?;
        }
    }
    store.commit(batch)?;
    store.commit(last)?;
    Ok(summary)
}

fn part_of(path: &Path, part: Range<u64>) -> io::Result<io::Take<File>> {
    let mut file = File::open(path)?;
    file.seek(SeekFrom::Start(part.start))?;
    Ok(file.take(part.end - part.start))
}

fn copy_part(from: &Path, part: Range<u64>, to: &Path) -> io::Result<()> {
    let mut copy = File::create_new(to)?;
    io::copy(&mut part_of(from, part)?, &mut copy)?;
    copy.sync_all()?;
    to.parent().into_iter().try_for_each(|dir| File::open(dir)?.sync_all())
}

fn check_empty(dir: &Path) -> Result<(), Error> {
    let names = match fs::read_dir(dir) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(()),
        listing => listing.map_err(Error::io("read", dir))?,
    };
    for name in names {
        let name = name.map_err(Error::io("read", dir))?.file_name();
        // The root of a new file system has this directory.
        if name != "lost+found" {
            return Err(Error::NotEmpty { dir: dir.into(), entry: name.to_string_lossy().into() });
        }
    }
    Ok(())
}
