//! The archive: ended tasks, job runs, events and totals of usage, in one SQLite file.
//!
//! One [`Writer`] applies numbered pages of entries, each exactly once. Any number of [`Reader`]s
//! answer queries beside it. This crate has no threads and no clock, and every call blocks.
//!
//! | Module | Job |
//! |---|---|
//! | `schema` | The tables, and opening the file |
//! | `parts` | Values that many rows share, stored once |
//! | `task_row` | A task as a row, and back |
//! | `writer`, `retention` | Adding entries, and removing them by age and size |
//! | `history`, `summary`, `events` | Queries |
//! | `usage` | Totals for each hour, and exact sums over any period |

#![warn(missing_docs)]

mod events;
mod history;
mod parts;
mod reader;
mod retention;
mod schema;
mod summary;
mod task_row;
mod usage;
mod writer;

pub use self::history::{Found, Lookup, matches_live};
pub use self::reader::{Reader, Snapshot};
pub use self::retention::Retention;
pub use self::usage::{Charge, Names, Totals};
pub use self::writer::Writer;

/// Why the archive cannot be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    #[error(transparent)]
    Sqlite(#[from] rusqlite::Error),
    #[error("a row is damaged: {0}")]
    Row(#[from] prost::DecodeError),
    #[error("it has format {0}, which a later release has written; run that release")]
    Format(i64),
    /// The caller's mistake.
    #[error(transparent)]
    Invalid(#[from] allot_model::Invalid),
}

impl Error {
    /// Whether the file is damaged, so that trying again cannot help.
    pub fn is_damage(&self) -> bool {
        use rusqlite::ErrorCode::{DatabaseCorrupt, NotADatabase};
        match self {
            Self::Sqlite(error) => {
                matches!(error.sqlite_error_code(), Some(DatabaseCorrupt | NotADatabase))
            }
            Self::Row(_) => true,
            Self::Format(_) | Self::Invalid(_) => false,
        }
    }
}

type Result<T> = std::result::Result<T, Error>;

/// SQLite's integers are signed. No time or number of ours comes near the limit, but a caller's may.
fn signed(number: u64) -> i64 {
    number.min(i64::MAX as u64 / 2) as i64
}
