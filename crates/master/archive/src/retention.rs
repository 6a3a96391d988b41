//! Removes entries by age, and by size from the tenant that has most. Totals of usage stay.

use std::time::Duration;

use allot_model::Time;
use rusqlite::{Connection, OptionalExtension, Params};

use crate::parts::{EVERYONE, PART_BYTES, PartIds};
use crate::schema::{Counter, SIZED};
use crate::{Result, Writer, signed, usage};

/// One step looks at this many entries.
const STEP: i64 = 4096;
/// Free pages beyond this many are returned to the file system.
const KEPT_FREE_PAGES: i64 = 4096;

/// What the archive may hold.
#[derive(Clone, Copy, Debug)]
pub struct Retention {
    /// How long an entry is kept.
    pub age: Duration,
    /// The most bytes that the file may have in use.
    pub bytes: u64,
}

fn pragma(db: &Connection, name: &str) -> Result<i64> {
    Ok(db.query_row(&format!("PRAGMA {name}"), [], |row| row.get(0))?)
}

/// The number of the first entry that may have been recorded at `time` or later.
pub(crate) fn first_since(db: &Connection, time: i64) -> Result<i64> {
    let sql = "SELECT seq FROM marks WHERE time <= ? ORDER BY time DESC LIMIT 1";
    let seq: Option<i64> =
        db.prepare_cached(sql)?.query_row([time], |row| row.get(0)).optional()?;
    Ok(seq.unwrap_or(0).min(Counter::Position.get(db)?))
}

impl Writer {
    /// The bytes of the file that are in use.
    pub fn bytes(&self) -> Result<u64> {
        let pages = pragma(&self.db, "page_count")? - pragma(&self.db, "freelist_count")?;
        Ok((pages * pragma(&self.db, "page_size")?) as u64)
    }

    /// Takes one short step toward the limits. Returns whether there may be more to do.
    pub fn trim(&mut self, now: Time, retention: Retention) -> Result<bool> {
        let is_too_large = self.bytes()? > retention.bytes;
        let now = signed(now.as_micros());
        let oldest = now.saturating_sub(retention.age.as_micros().try_into().unwrap_or(i64::MAX));
        let db = self.db.transaction()?;
        let has_removed = trim_old(&db, oldest)? || (is_too_large && trim_largest(&db)?);
        let has_worked = has_removed || usage::merge_old(&db, now)?;
        db.commit()?;
        if has_removed {
            self.parts = PartIds::default();
        }
        if !has_worked && pragma(&self.db, "freelist_count")? > KEPT_FREE_PAGES {
            let mut vacuum = self.db.prepare("PRAGMA incremental_vacuum(1024)")?;
            let mut steps = vacuum.query([])?;
            while steps.next()?.is_some() {}
            return Ok(true);
        }
        Ok(has_worked)
    }
}

fn trim_old(db: &Connection, oldest: i64) -> Result<bool> {
    let from = Counter::Trimmed.get(db)?;
    let to = first_since(db, oldest)?.min(from + STEP);
    if to <= from.max(1) {
        return Ok(false);
    }
    remove(db, None, from, to)?;
    db.execute("DELETE FROM parts WHERE tenant = ? AND until <= ?", (EVERYONE, to))?;
    Counter::Trimmed.raise(db, to)?;
    // The last mark is where the next page goes on.
    db.execute("DELETE FROM marks WHERE seq < ?", [to])?;
    Ok(true)
}

fn trim_largest(db: &Connection) -> Result<bool> {
    let position = Counter::Position.get(db)?;
    let sql = "SELECT id, trimmed, bytes FROM tenants WHERE bytes > 0 AND trimmed < ? \
               ORDER BY bytes DESC LIMIT 1";
    let largest = db.query_row(sql, [position], |row| <(i64, i64, i64)>::try_from(row));
    let Some((tenant, trimmed, bytes)) = largest.optional()? else { return Ok(false) };
    let from = trimmed.max(Counter::Trimmed.get(db)?);
    // Take little at a time from a tenant that has little.
    let to = position.min(from + (bytes / 4096).clamp(16, STEP));
    remove(db, Some(tenant), from, to)?;
    db.execute("UPDATE tenants SET trimmed = ? WHERE id = ?", (to, tenant))?;
    Ok(true)
}

/// Removes the entries from `from` up to `to`, of one tenant or of all.
fn remove(db: &Connection, tenant: Option<i64>, from: i64, to: i64) -> Result<()> {
    let mut freed = foldhash::HashMap::<i64, i64>::default();
    for (table, size) in SIZED {
        let sql = format!(
            "DELETE FROM {table} NOT INDEXED WHERE seq >= ?1 AND seq < ?2 AND tenant = ifnull(?3, tenant) \
             RETURNING tenant, {size}"
        );
        sizes(db, &sql, (from, to, tenant))?.into_iter().for_each(|(id, bytes)| {
            *freed.entry(id).or_default() += bytes;
        });
    }
    if !freed.is_empty() {
        Counter::Thinned.raise(db, to)?;
    }
    for (tenant, bytes) in freed {
        // A part's `until` is rounded up, so a tenant's last parts go with its last rows.
        let sql = "SELECT bytes - ?2 <= (SELECT ifnull(sum(length(body) + ?3), 0) FROM parts \
                   WHERE tenant = ?1) FROM tenants WHERE id = ?1 \
                   AND NOT EXISTS (SELECT 1 FROM tasks WHERE tenant = ?1)";
        let row = (tenant, bytes, PART_BYTES as i64);
        let is_empty = db.query_row(sql, row, |row| row.get(0)).optional()? == Some(true);
        let sql =
            "DELETE FROM parts WHERE tenant = ? AND until <= ? RETURNING tenant, length(body)";
        let parts = sizes(db, sql, (tenant, if is_empty { i64::MAX } else { to }))?;
        let parts: i64 = parts.iter().map(|(_, bytes)| bytes + PART_BYTES as i64).sum();
        db.execute("UPDATE tenants SET bytes = bytes - ? WHERE id = ?", (bytes + parts, tenant))?;
    }
    Ok(())
}

fn sizes(db: &Connection, sql: &str, values: impl Params) -> Result<Vec<(i64, i64)>> {
    let mut delete = db.prepare_cached(sql)?;
    let rows = delete.query_map(values, |row| row.try_into())?;
    Ok(rows.collect::<rusqlite::Result<_>>()?)
}
