//! A connection for queries, and the unchanging view of the archive that each query gets.

use std::path::Path;

use rusqlite::types::Value;
use rusqlite::{Connection, InterruptHandle, Row, params_from_iter};

use crate::Result;
use crate::parts::{self, Parts};
use crate::schema::{self, Counter};

/// A connection that only reads. It holds up neither the writer nor other readers.
pub struct Reader(Connection);

/// The archive at one moment.
pub struct Snapshot {
    pub(crate) db: Connection,
    position: u64,
}

impl Reader {
    /// A [`Writer`](crate::Writer) must have the file open.
    pub fn open(path: &Path) -> Result<Self> {
        schema::open_to_read(path).map(Self)
    }

    /// Lets another thread make this reader's query fail at once.
    pub fn interrupter(&self) -> impl Fn() + Send + use<> {
        let handle: InterruptHandle = self.0.get_interrupt_handle();
        move || handle.interrupt()
    }

    /// Later writes do not show in the snapshot.
    pub fn begin(self) -> Result<Snapshot> {
        self.0.execute_batch("BEGIN")?;
        let position = Counter::Position.get(&self.0)?.max(1) as u64;
        Ok(Snapshot { db: self.0, position })
    }
}

impl Snapshot {
    /// The number of the first entry that it lacks.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// Returns the connection for another query.
    pub fn end(self) -> Result<Reader> {
        self.db.execute_batch("COMMIT")?;
        Ok(Reader(self.db))
    }
}

/// A `WHERE` clause. Only numbers are written into its text.
#[derive(Clone, Default)]
pub(crate) struct Conditions {
    sql: String,
    values: Vec<Value>,
}

impl Conditions {
    pub fn add(&mut self, condition: impl AsRef<str>) {
        self.sql.extend([" AND (", condition.as_ref(), ")"]);
    }

    /// `condition` has one `?`.
    pub fn add_text(&mut self, condition: &str, text: &str) {
        self.add(condition);
        self.values.push(Value::Text(text.into()));
    }

    /// The column must be a part with this text, unless the text is empty.
    pub fn add_part(&mut self, db: &Connection, column: &str, text: &str) -> Result<()> {
        if !text.is_empty() {
            self.add(format!("{column} IN ({})", parts::list_of(db, text)?));
        }
        Ok(())
    }

    /// Runs `SELECT {head} WHERE ... {tail}`, and calls `each` until that returns false.
    pub fn select(
        &self,
        db: &Connection,
        [head, tail]: [&str; 2],
        mut each: impl FnMut(&Row, &mut Parts) -> Result<bool>,
    ) -> Result<()> {
        let mut select = db.prepare(&format!("SELECT {head} WHERE 1{} {tail}", self.sql))?;
        let mut rows = select.query(params_from_iter(&self.values))?;
        let mut parts = Parts::new(db);
        while let Some(row) = rows.next()?
            && each(row, &mut parts)?
        {}
        Ok(())
    }
}
