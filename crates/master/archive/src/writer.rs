//! Applies pages of entries. A page, its usage and the archive's position are stored in one
//! transaction, so a page that is offered again after a crash is recognised and skipped.

use std::mem::take;
use std::path::Path;

use allot_proto::store::archive_entry::Entry;
use allot_proto::store::{ArchiveEntry, ArchivePage, EndedTask, JobLeft, Tail};
use allot_proto::v1::{ClusterEvent, PastRun, TaskState};
use foldhash::HashMap;
use prost::Message;
use rusqlite::{Connection, OptionalExtension, params};

use crate::parts::{EVERYONE, PartIds};
use crate::schema::{self, Counter};
use crate::task_row::{self, SECOND};
use crate::usage::{self, Charge, Names};
use crate::{Result, signed};

const MARK_EVERY: i64 = 60 * SECOND;

/// The only connection that changes the archive.
pub struct Writer {
    pub(crate) db: Connection,
    pub(crate) parts: PartIds,
    position: u64,
}

impl Writer {
    /// Opens the file, or creates it.
    pub fn open(path: &Path) -> Result<Self> {
        let db = schema::open_to_write(path)?;
        let position = Counter::Position.get(&db)?.max(1) as u64;
        Ok(Self { db, parts: PartIds::default(), position })
    }

    /// The number of the first entry that the archive lacks. All before it are on the disk.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// Stores the pages that continue the archive, all or none. It ignores those that it has.
    pub fn apply(&mut self, pages: impl IntoIterator<Item = ArchivePage>) -> Result<()> {
        // After a rollback, the cache would name parts that do not exist.
        let parts = take(&mut self.parts);
        let transaction = self.db.transaction()?;
        let mut batch = Batch::begin(&transaction, parts)?;
        let mut position = self.position;
        for page in pages {
            if page.first == position {
                position += page.entries.len() as u64;
                batch.add_page(page)?;
            }
        }
        let parts = batch.finish()?;
        Counter::Position.raise(&transaction, signed(position))?;
        transaction.commit()?;
        self.parts = parts;
        self.position = position;
        Ok(())
    }

    /// Gives up on the entries before `position`, which no master has any more.
    pub fn skip_to(&mut self, position: u64) -> Result<()> {
        Counter::Thinned.raise(&self.db, signed(position))?;
        Counter::Position.raise(&self.db, signed(position))?;
        self.position = self.position.max(position);
        Ok(())
    }

    /// Moves all of the write-ahead log into the file. Returns false if a reader has prevented that.
    ///
    /// A [`Snapshot`](crate::Snapshot) that begins before the next write then keeps SQLite from
    /// changing the file, so that its bytes can be copied while the writer goes on.
    pub fn checkpoint(&self) -> Result<bool> {
        Ok(!self
            .db
            .query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get::<_, bool>(0))?)
    }
}

/// What one transaction has gathered.
struct Batch<'a> {
    db: &'a Connection,
    parts: PartIds,
    /// Each tenant's id, and the bytes that it has gained.
    tenants: HashMap<String, (i64, i64)>,
    usage: usage::Additions,
    epoch: Option<i64>,
    marked: i64,
}

impl<'a> Batch<'a> {
    fn begin(db: &'a Connection, parts: PartIds) -> Result<Self> {
        let last = |sql| db.prepare_cached(sql)?.query_row([], |row| row.get(0)).optional();
        Ok(Self {
            db,
            parts,
            tenants: HashMap::default(),
            usage: usage::Additions::begin(db)?,
            epoch: last("SELECT epoch FROM epochs ORDER BY seq DESC LIMIT 1")?,
            marked: last("SELECT time FROM marks ORDER BY time DESC LIMIT 1")?.unwrap_or(0),
        })
    }

    fn add_page(&mut self, page: ArchivePage) -> Result<()> {
        let [first, epoch, time] = [page.first, page.epoch, page.time_unix_micros].map(signed);
        if self.epoch.replace(epoch) != Some(epoch) {
            self.db.execute("INSERT OR REPLACE INTO epochs VALUES (?, ?)", (first, epoch))?;
        }
        if time >= self.marked {
            // The entries from here on were recorded in this minute, until the next mark.
            if self.marked > 0 {
                self.db.execute("UPDATE marks SET seq = ? WHERE time = ?", (first, self.marked))?;
            }
            self.marked = (time / MARK_EVERY + 1) * MARK_EVERY;
            self.db.execute("INSERT INTO marks VALUES (?, ?)", (self.marked, i64::MAX))?;
        }
        for (ArchiveEntry { tenant: name, entry }, seq) in page.entries.into_iter().zip(first..) {
            let tenant = self.tenant(&name)?;
            let bytes = match entry {
                Some(Entry::Task(task)) => {
                    // Epoch 0 has the tasks from before the archive, whose times are not the page's.
                    let released = task.task.as_ref().and_then(|it| it.released_unix_micros);
                    let recorded = released.filter(|_| epoch == 0).map_or(time, signed);
                    self.add_task([seq, tenant, recorded], task)?
                }
                Some(Entry::Event(event)) => self.add_event(seq, tenant, event)?,
                Some(Entry::Run(run)) => self.add_run(seq, tenant, run)?,
                Some(Entry::Tail(tail)) => self.add_tail(tail)?,
                Some(Entry::JobLeft(left)) => self.mark_job(tenant, left)?,
                // A later release's.
                None => 0,
            };
            let bytes = bytes + take(&mut self.parts.added_bytes) as i64;
            self.tenants.get_mut(&name).into_iter().for_each(|(_, gained)| *gained += bytes);
        }
        Ok(())
    }

    fn tenant(&mut self, name: &str) -> Result<i64> {
        if let Some(&(id, _)) = self.tenants.get(name) {
            return Ok(id);
        }
        let sql = "INSERT INTO tenants VALUES (NULL, ?, 0, 0) \
                   ON CONFLICT DO UPDATE SET bytes = bytes RETURNING id";
        let id = self.db.prepare_cached(sql)?.query_row([name], |row| row.get(0))?;
        self.tenants.insert(name.into(), (id, 0));
        Ok(id)
    }

    fn add_task(&mut self, keys: [i64; 3], ended: EndedTask) -> Result<i64> {
        let [seq, tenant, _] = keys;
        if let Some((task, status)) =
            ended.task.as_ref().and_then(|it| Some((it, it.status.as_ref()?)))
        {
            let names = Names {
                role: &task.role,
                principal: &task.principal,
                job: &task.job,
                hostname: &task.hostname,
            };
            self.usage.add(names, &Charge::of_ended(task, ended.is_lost_work));
            if status.state() == TaskState::Failed && status.output_bytes() > 0 {
                self.db
                    .prepare_cached("INSERT INTO tails VALUES (?, ?, NULL)")?
                    .execute((seq, tenant))?;
            }
        }
        Ok(task_row::insert(self.db, keys, ended, &mut self.parts)? as i64)
    }

    fn add_event(&mut self, seq: i64, tenant: i64, mut event: ClusterEvent) -> Result<i64> {
        let host = self.parts.get(self.db, EVERYONE, seq, take(&mut event.hostname).as_bytes())?;
        let mut part = |body: &[u8]| self.parts.get(self.db, tenant, seq, body);
        let time = signed(take(&mut event.time_unix_micros));
        let kind = Some(take(&mut event.kind)).filter(|it| it != "task");
        let framework = part(take(&mut event.framework_name).as_bytes())?;
        let claimant = part(take(&mut event.claimant).as_bytes())?;
        // An event has at most one of these.
        let subject = take(&mut event.task_id) + &take(&mut event.job);
        let message = take(&mut event.message);
        let rest = part(&event.encode_to_vec())?;
        let sql = "INSERT INTO events VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
        let row =
            params![seq, tenant, time, kind, host, framework, claimant, rest, subject, message];
        self.db.prepare_cached(sql)?.execute(row)?;
        Ok(30 + (subject.len() + message.len()) as i64)
    }

    /// A run that was resumed, and has ended again, replaces its earlier end.
    fn add_run(&mut self, seq: i64, tenant: i64, run: PastRun) -> Result<i64> {
        let started = signed(run.run.as_ref().map_or(0, |it| it.started_unix_micros));
        let sql = "DELETE FROM runs WHERE job = ? AND started = ? AND tenant = ? \
                   RETURNING 80 + length(body)";
        let replaced = self.db.query_row(sql, (&run.job, started, tenant), |row| row.get(0));
        let replaced: i64 = replaced.optional()?.unwrap_or(0);
        let body = run.encode_to_vec();
        let row = (seq, tenant, &run.job, started, &body);
        self.db.execute("INSERT INTO runs VALUES (?, ?, ?, ?, 0, ?)", row)?;
        Ok(80 + body.len() as i64 - replaced)
    }

    fn mark_job(&mut self, tenant: i64, JobLeft { job, is_archived }: JobLeft) -> Result<i64> {
        let sql = "UPDATE runs SET is_job_archived = ?3 WHERE seq = (SELECT seq FROM runs \
                   WHERE job = ?1 AND tenant = ?2 ORDER BY started DESC LIMIT 1)";
        self.db.execute(sql, (job, tenant, is_archived))?;
        Ok(0)
    }

    fn add_tail(&mut self, Tail { task, output }: Tail) -> Result<i64> {
        let Some(body) = output.map(|it| it.encode_to_vec()) else {
            self.db.execute("DELETE FROM tails WHERE seq = ? AND body IS NULL", [signed(task)])?;
            return Ok(0);
        };
        let sql = "UPDATE tails SET body = ? WHERE seq = ? AND body IS NULL";
        Ok((self.db.prepare_cached(sql)?.execute((&body, signed(task)))? * body.len()) as i64)
    }

    fn finish(self) -> Result<PartIds> {
        let mut update =
            self.db.prepare_cached("UPDATE tenants SET bytes = bytes + ? WHERE id = ?")?;
        for &(id, gained) in self.tenants.values() {
            update.execute((gained, id))?;
        }
        self.usage.store(self.db)?;
        Ok(self.parts)
    }
}
