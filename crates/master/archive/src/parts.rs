//! Values that many rows share, such as a role's name or an array's command. Each is stored once
//! for each tenant, and goes when that tenant's last row with it has gone.

use std::rc::Rc;

use foldhash::HashMap;
use ring::digest::{SHA256, digest};
use rusqlite::{Connection, OptionalExtension};

use crate::Result;

/// A part's last use is rounded up to this many entries, so that it is rarely written.
const USE_STEP: i64 = 1 << 16;
/// A large part has a smaller step, so that its space is freed with its last rows.
const LARGE_BYTES: usize = 512;
const LARGE_USE_STEP: i64 = 64;
/// Each cache is emptied at this size.
const CACHE_BYTES: usize = 4 << 20;
/// What a part counts for besides its body, on disk or in a cache.
pub const PART_BYTES: usize = 60;
/// In place of a tenant, for the names of agents. A copy for each tenant would outgrow the cache.
pub const EVERYONE: i64 = 0;

fn hash(body: &[u8]) -> i64 {
    let sum = digest(&SHA256, body);
    sum.as_ref().iter().take(5).fold(0, |hash, &byte| hash << 8 | i64::from(byte))
}

/// The parts with this text, of any tenant, as a list for `IN`.
pub fn list_of(db: &Connection, text: &str) -> Result<String> {
    let mut select = db.prepare_cached("SELECT id FROM parts WHERE hash = ? AND body = ?")?;
    let ids = select.query_map((hash(text.as_bytes()), text.as_bytes()), |row| row.get(0))?;
    let ids: Vec<i64> = ids.collect::<rusqlite::Result<_>>()?;
    Ok(Vec::from_iter(ids.iter().map(i64::to_string)).join(","))
}

/// Finds or adds parts, for the writer.
#[derive(Default)]
pub struct PartIds {
    /// By the body followed by the tenant: the part's id, and its stored `until`.
    known: HashMap<Vec<u8>, (i64, i64)>,
    bytes: usize,
    key: Vec<u8>,
    /// The size of the parts that were added since the caller last took this.
    pub added_bytes: usize,
}

impl PartIds {
    /// The part for a value of entry `seq`. An empty value has the id 0, and is not stored.
    pub fn get(&mut self, db: &Connection, tenant: i64, seq: i64, body: &[u8]) -> Result<i64> {
        if body.is_empty() {
            return Ok(0);
        }
        self.key.clear();
        self.key.extend_from_slice(body);
        self.key.extend_from_slice(&tenant.to_le_bytes());
        if let Some(&(id, _)) = self.known.get(&self.key).filter(|(_, until)| seq < *until) {
            return Ok(id);
        }
        let step = if body.len() > LARGE_BYTES { LARGE_USE_STEP } else { USE_STEP };
        let until = (seq / step + 1) * step;
        let values = (tenant, hash(body), until, body);
        let sql = "UPDATE parts INDEXED BY parts_by_hash SET until = ?3 \
                   WHERE hash = ?2 AND tenant = ?1 AND body = ?4 RETURNING id";
        let id = match db.prepare_cached(sql)?.query_row(values, |row| row.get(0)).optional()? {
            Some(id) => id,
            None => {
                self.added_bytes += if tenant == EVERYONE { 0 } else { PART_BYTES + body.len() };
                db.prepare_cached("INSERT INTO parts VALUES (NULL, ?, ?, ?, ?)")?.insert(values)?
            }
        };
        self.bytes += PART_BYTES + body.len();
        if self.bytes > CACHE_BYTES {
            self.known.clear();
            self.bytes = 0;
        }
        self.known.insert(self.key.clone(), (id, until));
        Ok(id)
    }
}

/// Reads parts, for one query.
pub struct Parts<'a> {
    db: &'a Connection,
    known: HashMap<i64, Rc<[u8]>>,
    bytes: usize,
}

impl<'a> Parts<'a> {
    pub fn new(db: &'a Connection) -> Self {
        Self { db, known: HashMap::default(), bytes: 0 }
    }

    pub fn get(&mut self, id: i64) -> Result<Rc<[u8]>> {
        if let Some(body) = self.known.get(&id) {
            return Ok(body.clone());
        }
        let mut select = self.db.prepare_cached("SELECT body FROM parts WHERE id = ?")?;
        let body = select.query_row([id], |row| row.get::<_, Vec<u8>>(0)).optional()?;
        let body: Rc<[u8]> = body.unwrap_or_default().into();
        self.bytes += PART_BYTES + body.len();
        if self.bytes > CACHE_BYTES {
            self.known.clear();
            self.bytes = 0;
        }
        self.known.insert(id, body.clone());
        Ok(body)
    }

    pub fn text(&mut self, id: i64) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.get(id)?).into_owned())
    }

    pub fn message<M: prost::Message + Default>(&mut self, id: i64) -> Result<M> {
        Ok(M::decode(&*self.get(id)?)?)
    }
}
