//! The database, and the syncs that sled leaves out.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};

use crate::directory::{self, Directory};
use crate::{Batch, Error, Format, pieces};

/// The daemons keep their state in memory and read the store once, so the cache only serves writes.
const CACHE_BYTES: u64 = 16 * 1024 * 1024;

/// A key and its value.
pub type Entry = (Vec<u8>, Vec<u8>);

/// One daemon's durable state. Every method blocks.
pub struct Store {
    db: sled::Db,
    /// sled's log, opened a second time in order to sync it.
    log: File,
    path: PathBuf,
    /// Set for good by a failed write: the kernel reports a failed sync once and may drop the
    /// pages, so a later sync that succeeds proves nothing. The lock also keeps a record's pieces
    /// from changing under a reader.
    broken: Mutex<bool>,
    /// Last, so that the lock outlives the database.
    _directory: Directory,
}

impl Store {
    /// Opens the store of the daemon whose data directory is `dir`, creating what is missing.
    ///
    /// The store lives in `dir/state`, which only this user can enter. The rest of `dir` is the
    /// caller's. A store that another process holds is waited for, for two seconds.
    pub fn open(dir: impl AsRef<Path>, format: Format) -> Result<Self, Error> {
        let dir = dir.as_ref();
        let directory = Directory::claim(dir, format)?;
        let path = directory.state.join("sled");
        let config = sled::Config::new()
            .path(&path)
            .segment_size(pieces::SEGMENT_BYTES)
            .cache_capacity(CACHE_BYTES);
        // sled's own lock outlasts a dropped database until its background threads let go.
        let db = directory::while_locked(dir, || match config.open() {
            Ok(db) => Ok(Some(db)),
            Err(sled::Error::Io(e)) if e.to_string().contains("could not acquire lock") => Ok(None),
            Err(error) => Err(Error::sled("open", &path)(error)),
        })?;
        db.flush().map_err(Error::sled("write", &path))?;

        // What a killed process left in the page cache has just been recovered, and is about to be
        // acted on. Opening also creates and renames files.
        let log_path = path.join("db");
        for unsynced in [&log_path, &path.join("conf"), &path, &directory.state] {
            directory::sync(unsynced)?;
        }
        let log = File::open(&log_path).map_err(Error::io("open", &log_path))?;
        Ok(Self { db, log, path, broken: Mutex::new(false), _directory: directory })
    }

    /// The database's own directory, for messages.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Every key with its value, in the order of the keys.
    pub fn entries(&self) -> Result<Vec<Entry>, Error> {
        let _turn = self.turn()?;
        pieces::join(&self.db, &self.path)
    }

    /// Stores the whole batch or none of it, and returns once it is durable.
    ///
    /// A batch with a key or value that is too large is refused and changes nothing. After any
    /// other error the store must be opened again.
    pub fn commit(&self, batch: Batch) -> Result<(), Error> {
        let mut broken = self.turn()?;
        if batch.is_empty() {
            return Ok(());
        }
        let writes = pieces::split(&self.db, &self.path, batch)?;
        *broken = true;
        self.db.apply_batch(writes).map_err(Error::sled("write", &self.path))?;
        // On Linux, `flush` ends in `sync_file_range`, which leaves the data in the drive's cache
        // and the file's size unwritten.
        self.db.flush().map_err(Error::sled("write", &self.path))?;
        self.log.sync_data().map_err(Error::io("sync", &self.path))?;
        *broken = false;
        Ok(())
    }

    fn turn(&self) -> Result<MutexGuard<'_, bool>, Error> {
        self.broken.lock().ok().filter(|broken| !**broken).ok_or_else(|| {
            Error::io("use", &self.path)(std::io::Error::other("an earlier write failed"))
        })
    }
}

impl std::fmt::Debug for Store {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Store").field("path", &self.path).finish_non_exhaustive()
    }
}
