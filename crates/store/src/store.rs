//! The database, and the syncs and checks that sled leaves out.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, RwLock};

use foldhash::HashSet;

use crate::directory::{self, Directory};
use crate::journal::Journal;
use crate::log::{self, Log};
use crate::pieces::{Edit, Seal};
use crate::tally::Tally;
use crate::{Batch, Error, Format, pieces};

/// The daemons keep their state in memory and read the store once, so the cache only serves writes.
const CACHE_BYTES: u64 = 4 * 1024 * 1024;

/// A key and its value.
pub type Entry = (Vec<u8>, Vec<u8>);

/// One daemon's durable state. Every method blocks.
pub struct Store {
    db: sled::Db,
    /// sled's file, opened a second time in order to sync it.
    file: File,
    path: PathBuf,
    /// Taken for good by a failed write: the kernel reports a failed sync once and may drop the
    /// pages, so a later sync that succeeds proves nothing.
    state: Mutex<Option<State>>,
    /// Shared by readers. No commit cleans meanwhile, so the blocks that they read stay.
    reading: RwLock<()>,
    tally: Tally,
    /// Last, so that the lock outlives the database.
    _directory: Directory,
}

struct State {
    seal: Seal,
    /// Known from the first time that sled is read or written.
    log: Option<Log>,
    journal: Journal,
}

impl State {
    fn commits(&self) -> u64 {
        self.seal.commits + self.journal.commits
    }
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
        let journal_path = directory.state.join("journal");
        let state = State { journal: Journal::open(&journal_path, seal.salt)?, seal, log: None };
        let commits = state.commits();
        if commits < acknowledged {
            let detail = format!(
                "{acknowledged} commits were acknowledged, and only the first {commits} can be read"
            );
            return Err(Error::Damaged { path: directory.state, detail });
        }
        db.flush().map_err(Error::sled("write", &path))?;

        // What a killed process left in the page cache has just been recovered, and is about to be
        // acted on. Opening also creates and renames files.
        let file_path = path.join("db");
        for unsynced in [&file_path, &path.join("conf"), &path, &journal_path, &directory.state] {
            directory::sync(unsynced)?;
        }
        let file = File::open(&file_path).map_err(Error::io("open", &file_path))?;
        tally.reset(commits)?;
        let (state, reading) = (Mutex::new(Some(state)), RwLock::default());
        Ok(Self { db, file, path, state, reading, tally, _directory: directory })
    }

    /// The database's own directory, for messages.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Every key with its value, in the order of the keys, checked against what was committed.
    /// Commits go on meanwhile, and are not seen.
    pub fn entries(&self) -> Result<Vec<Entry>, Error> {
        self.entries_where(|_| true)
    }

    /// As [`entries`](Self::entries), for the keys that are wanted.
    pub fn entries_where(&self, is_wanted: impl Fn(&[u8]) -> bool) -> Result<Vec<Entry>, Error> {
        let _reading = self.reading.read();
        let (pieces, recent) = match &*self.turn()? {
            Some(State { seal, journal, .. }) => (seal.pieces.clone(), journal.writes.clone()),
            None => return Err(self.spoiled()),
        };
        let (blocks, recent) = (self.blocks(pieces)?, recent.last_writes());
        let live = log::live_records(&blocks);
        if let Some(state) = &mut *self.turn()? {
            state.log.get_or_insert_with(|| Log::of(&blocks, &live));
        }
        let overwritten: HashSet<_> = recent.iter().map(|write| write.0).collect();
        let older = live.into_iter().map(|it| (it.key, it.value));
        let older = older.filter(|(key, _)| !overwritten.contains(key));
        let all = older.chain(recent.into_iter().filter_map(|(key, value)| Some((key, value?))));
        let mut entries: Vec<Entry> =
            all.filter(|it| is_wanted(it.0)).map(|(key, it)| (key.into(), it.into())).collect();
        entries.sort_unstable_by(|left, right| left.0.cmp(&right.0));
        Ok(entries)
    }

    /// Stores the whole batch or none of it, and returns once it is durable.
    ///
    /// A batch with a key or value that is too large is refused and changes nothing. After any
    /// other error the store must be opened again.
    pub fn commit(&self, batch: Batch) -> Result<(), Error> {
        batch.check_sizes()?;
        let mut turn = self.turn()?;
        let mut state = turn.take().ok_or_else(|| self.spoiled())?;
        if !batch.is_empty() {
            match state.journal.has_room_for(&batch) {
                true => state.journal.append(&batch)?,
                false => self.commit_to_sled(&mut state, &batch)?,
            }
            self.tally.set(state.commits())?;
        }
        *turn = Some(state);
        Ok(())
    }

    /// Stores what the journal holds, and `batch` on top of it.
    fn commit_to_sled(&self, state: &mut State, batch: &Batch) -> Result<(), Error> {
        // Random, so that no record's content can be made to pass for a frame of a later round.
        let (commits, salt) = (state.commits() + 1, RandomState::new().hash_one(()) as u32);
        let mut all = state.journal.turn_over(salt);
        all.append(batch);
        let log = match &mut state.log {
            Some(log) => log,
            none => {
                let blocks = self.blocks(state.seal.pieces.clone())?;
                none.insert(Log::of(&blocks, &log::live_records(&blocks)))
            }
        };
        // A reader that comes after this look waits for its turn, and starts from the new seal.
        let may_clean = self.reading.try_write().is_ok();
        let mut edit = Edit::after(state.seal.clone());
        log.add(&all, &mut edit, may_clean.then_some(|pieces| self.blocks(pieces)))?;
        let writes;
        (writes, state.seal) = edit.finish(commits, salt);
        self.db.apply_batch(writes).map_err(Error::sled("write", &self.path))?;
        // On Linux, `flush` ends in `sync_file_range`, which leaves the data in the drive's cache
        // and the file's size unwritten.
        self.db.flush().map_err(Error::sled("write", &self.path))?;
        self.file.sync_data().map_err(Error::io("sync", &self.path))
    }

    fn blocks(&self, pieces: Range<u64>) -> Result<Vec<Vec<u8>>, Error> {
        reading(&self.path, || pieces::read(&self.db, &self.path, pieces))
    }

    fn turn(&self) -> Result<MutexGuard<'_, Option<State>>, Error> {
        self.state.lock().map_err(|_| self.spoiled())
    }

    fn spoiled(&self) -> Error {
        Error::io("use", &self.path)(std::io::Error::other("an earlier write failed"))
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
