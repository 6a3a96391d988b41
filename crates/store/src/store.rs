//! The database, and the syncs and checks that sled leaves out.

use std::fs::{self, File};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};

use crate::directory::{self, Directory};
use crate::pieces::Seal;
use crate::tally::Tally;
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
    /// Taken for good by a failed write: the kernel reports a failed sync once and may drop the
    /// pages, so a later sync that succeeds proves nothing. The lock also keeps a record's pieces
    /// from changing under a reader.
    seal: Mutex<Option<Seal>>,
    tally: Tally,
    /// Last, so that the lock outlives the database.
    _directory: Directory,
}

impl Store {
    /// Opens the store of the daemon whose data directory is `dir`, creating what is missing.
    ///
    /// The store lives in `dir/state`, which only this user can enter. The rest of `dir` is the
    /// caller's. A store that another process holds is waited for, for two seconds.
    ///
    /// A store that has lost acknowledged commits is refused. Damage to single records shows in
    /// [`entries`](Self::entries), so read them before acting on the store.
    pub fn open(dir: impl AsRef<Path>, format: Format) -> Result<Self, Error> {
        let dir = dir.as_ref();
        let directory = Directory::claim(dir, format)?;
        let path = directory.state.join("sled");
        let (tally, acknowledged) = Tally::open(&directory.state, &path)?;
        remove_unfinished_snapshots(&path)?;
        let config = sled::Config::new()
            .path(&path)
            .segment_size(pieces::SEGMENT_BYTES)
            .cache_capacity(CACHE_BYTES);
        // sled's own lock outlasts a dropped database until its background threads let go.
        let open = || match config.open() {
            Ok(db) => Ok(Some(db)),
            Err(sled::Error::Io(e)) if e.to_string().contains("could not acquire lock") => Ok(None),
            Err(error) => Err(Error::sled("open", &path)(error)),
        };
        let db = reading(&path, || directory::while_locked(dir, open))?;
        let seal = reading(&path, || Seal::read(&db, &path))?;
        if seal.commits < acknowledged {
            let detail = format!(
                "{acknowledged} commits were acknowledged, and only the first {} can be read",
                seal.commits
            );
            return Err(Error::Damaged { path, detail });
        }
        db.flush().map_err(Error::sled("write", &path))?;

        // What a killed process left in the page cache has just been recovered, and is about to be
        // acted on. Opening also creates and renames files.
        let log_path = path.join("db");
        for unsynced in [&log_path, &path.join("conf"), &path, &directory.state] {
            directory::sync(unsynced)?;
        }
        let log = File::open(&log_path).map_err(Error::io("open", &log_path))?;
        tally.reset(seal.commits)?;
        Ok(Self { db, log, path, seal: Mutex::new(Some(seal)), tally, _directory: directory })
    }

    /// The database's own directory, for messages.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Every key with its value, in the order of the keys, checked against what was committed.
    pub fn entries(&self) -> Result<Vec<Entry>, Error> {
        let (_turn, seal) = self.turn()?;
        reading(&self.path, || pieces::join(&self.db, &self.path, seal))
    }

    /// The wanted entries, without holding up commits. The caller sees to it that no commit
    /// meanwhile changes one of them.
    pub fn entries_where(&self, is_wanted: impl Fn(&[u8]) -> bool) -> Result<Vec<Entry>, Error> {
        reading(&self.path, || pieces::join_some(&self.db, &self.path, is_wanted).map(|it| it.0))
    }

    /// Stores the whole batch or none of it, and returns once it is durable.
    ///
    /// A batch with a key or value that is too large is refused and changes nothing. After any
    /// other error the store must be opened again.
    pub fn commit(&self, batch: Batch) -> Result<(), Error> {
        let (mut turn, seal) = self.turn()?;
        if batch.is_empty() {
            return Ok(());
        }
        let (writes, seal) = pieces::split(&self.db, &self.path, seal, batch)?;
        *turn = None;
        self.db.apply_batch(writes).map_err(Error::sled("write", &self.path))?;
        // On Linux, `flush` ends in `sync_file_range`, which leaves the data in the drive's cache
        // and the file's size unwritten.
        self.db.flush().map_err(Error::sled("write", &self.path))?;
        self.log.sync_data().map_err(Error::io("sync", &self.path))?;
        self.tally.set(seal.commits)?;
        *turn = Some(seal);
        Ok(())
    }

    fn turn(&self) -> Result<(MutexGuard<'_, Option<Seal>>, Seal), Error> {
        let turn = self.seal.lock().ok().and_then(|turn| turn.map(|seal| (turn, seal)));
        turn.ok_or_else(|| {
            Error::io("use", &self.path)(std::io::Error::other("an earlier write failed"))
        })
    }
}

/// sled meets some kinds of damage with a failed assertion.
fn reading<T>(path: &Path, read: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    catch_unwind(AssertUnwindSafe(read)).unwrap_or_else(|_| {
        Err(Error::Damaged { path: path.into(), detail: "its pages do not fit together".into() })
    })
}

/// While it opens, sled writes an index of its log under a temporary name. If a full disk or a kill
/// cuts that short, it would take the stump for its newest index, and never open again.
fn remove_unfinished_snapshots(path: &Path) -> Result<(), Error> {
    if !path.exists() {
        return Ok(());
    }
    for file in fs::read_dir(path).map_err(Error::io("list", path))? {
        let file = file.map_err(Error::io("list", path))?.path();
        if file.extension().is_some_and(|it| it == "generating") {
            fs::remove_file(&file).map_err(Error::io("remove", &file))?;
        }
    }
    Ok(())
}

impl std::fmt::Debug for Store {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Store").field("path", &self.path).finish_non_exhaustive()
    }
}
