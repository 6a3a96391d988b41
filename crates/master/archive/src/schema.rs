//! The tables, and opening the file.
//!
//! `seq` is an entry's number. Times are in microseconds. `tenant` is a row of `tenants`, and the
//! other integer columns that stand for text are rows of `parts`.

use std::path::Path;
use std::time::Duration;

use rusqlite::{Connection, OpenFlags, OptionalExtension};

use crate::{Error, Result};

const FORMAT: i64 = 1;

const TABLES: &str = "
-- Counters, by the names in `Counter`.
CREATE TABLE counters (name TEXT PRIMARY KEY, value INTEGER NOT NULL) WITHOUT ROWID;
-- `bytes` estimates the tenant's rows. Its entries before `trimmed` are removed.
CREATE TABLE tenants (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, bytes INTEGER NOT NULL,
    trimmed INTEGER NOT NULL);
-- The first entry of each leader.
CREATE TABLE epochs (seq INTEGER PRIMARY KEY, epoch INTEGER NOT NULL);
-- Every entry before `seq` was recorded before `time`. There is at most one row for each minute.
CREATE TABLE marks (time INTEGER PRIMARY KEY, seq INTEGER NOT NULL);
-- No entry from `until` on uses the part.
CREATE TABLE parts (id INTEGER PRIMARY KEY, tenant INTEGER NOT NULL, hash INTEGER NOT NULL,
    until INTEGER NOT NULL, body BLOB NOT NULL);
CREATE INDEX parts_by_hash ON parts (hash);
CREATE INDEX parts_by_use ON parts (tenant, until);
-- A task held its resources for `span` up to `ended`. That is under 2^`class` seconds.
CREATE TABLE tasks (seq INTEGER PRIMARY KEY, tenant INTEGER, job INTEGER, role INTEGER, host INTEGER,
    framework INTEGER, state INTEGER, reason INTEGER, exit_code INTEGER, ended INTEGER, span INTEGER,
    class INTEGER, id TEXT, name TEXT, details BLOB);
CREATE INDEX tasks_by_id ON tasks (id);
CREATE INDEX tasks_by_name ON tasks (name) WHERE name IS NOT NULL;
CREATE INDEX tasks_by_job ON tasks (job);
CREATE INDEX tasks_by_tenant ON tasks (tenant);
CREATE INDEX tasks_by_time ON tasks (class, ended);
-- The end of a task is not here, but in `tasks`. `kind` is NULL for a task's other events, and
-- `subject` is the task or the job.
CREATE TABLE events (seq INTEGER PRIMARY KEY, tenant INTEGER, time INTEGER, kind TEXT, host INTEGER,
    framework INTEGER, claimant INTEGER, rest INTEGER, subject TEXT, message TEXT);
CREATE INDEX events_by_kind ON events (kind) WHERE kind IS NOT NULL;
CREATE TABLE runs (seq INTEGER PRIMARY KEY, tenant INTEGER, job TEXT, started INTEGER,
    is_job_archived INTEGER, body BLOB);
CREATE INDEX runs_by_job ON runs (job, started);
-- By the entry of their task. `body` is NULL until the output has been fetched.
CREATE TABLE tails (seq INTEGER PRIMARY KEY, tenant INTEGER, body BLOB);
CREATE INDEX tails_wanted ON tails (tenant) WHERE body IS NULL;
-- What ended tasks have used in the hour, or the day, that begins at `start`.
CREATE TABLE usage (by INTEGER, start INTEGER, name TEXT, body BLOB, PRIMARY KEY (by, start, name))
    WITHOUT ROWID;
";

/// Each table of entries, with the estimate of a row's size that counts for its tenant.
pub const SIZED: [(&str, &str); 4] = [
    ("tasks", "100 + 2 * octet_length(id) + 2 * ifnull(octet_length(name), 0) + length(details)"),
    ("events", "30 + ifnull(octet_length(subject), 0) + ifnull(octet_length(message), 0)"),
    ("runs", "80 + length(body)"),
    ("tails", "ifnull(length(body), 0)"),
];

#[derive(Clone, Copy)]
pub enum Counter {
    /// The number of the first entry that the archive lacks.
    Position,
    /// Every tenant's entries before this one are removed.
    Trimmed,
    /// Some entries before this one are removed.
    Thinned,
    /// Before this time, usage is kept by the day.
    MergedUntil,
    /// No task ends later.
    LatestEnd,
}

impl Counter {
    fn name(self) -> &'static str {
        match self {
            Self::Position => "position",
            Self::Trimmed => "trimmed",
            Self::Thinned => "thinned",
            Self::MergedUntil => "merged_until",
            Self::LatestEnd => "latest_end",
        }
    }

    pub fn get(self, db: &Connection) -> Result<i64> {
        let mut select = db.prepare_cached("SELECT value FROM counters WHERE name = ?")?;
        Ok(select.query_row([self.name()], |row| row.get(0)).optional()?.unwrap_or(0))
    }

    /// A counter never falls.
    pub fn raise(self, db: &Connection, value: i64) -> Result<()> {
        let sql = "INSERT INTO counters VALUES (?1, ?2) \
                   ON CONFLICT DO UPDATE SET value = ?2 WHERE value < ?2";
        db.prepare_cached(sql)?.execute((self.name(), value))?;
        Ok(())
    }
}

fn connect(path: &Path, flags: OpenFlags) -> Result<Connection> {
    let db = Connection::open_with_flags(path, flags | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
    db.busy_timeout(Duration::from_secs(10))?;
    db.set_prepared_statement_cache_capacity(40);
    Ok(db)
}

pub fn open_to_read(path: &Path) -> Result<Connection> {
    connect(path, OpenFlags::SQLITE_OPEN_READ_ONLY)
}

/// Creates the file if there is none.
pub fn open_to_write(path: &Path) -> Result<Connection> {
    let db = connect(path, OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_CREATE)?;
    let format: i64 = db.query_row("PRAGMA user_version", [], |row| row.get(0))?;
    if format > FORMAT {
        return Err(Error::Format(format));
    }
    if format == 0 {
        // Only a new file can be given this. It lets retention return space to the file system.
        db.execute_batch("PRAGMA auto_vacuum = INCREMENTAL")?;
    }
    // Every commit is synced, because the leader then deletes its own copy of the entries.
    db.execute_batch(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA cache_size = -8192;
         PRAGMA wal_autocheckpoint = 4096; PRAGMA journal_size_limit = 33554432",
    )?;
    if format == 0 {
        db.execute_batch(&format!("BEGIN; {TABLES} PRAGMA user_version = {FORMAT}; COMMIT"))?;
    }
    Ok(db)
}
