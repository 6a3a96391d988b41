//! Durable storage for a daemon's state: atomic batches, a format version, and group commit.
//!
//! [`Store::commit`] returns once a batch would survive a power cut. A [`Writer`] does the same on
//! a thread of its own, and joins whatever queues up during one sync into the next. Keys and
//! values are plain bytes: what they mean is the daemon's business.

#![warn(missing_docs)]

mod batch;
mod block;
mod directory;
mod error;
mod journal;
mod log;
mod pieces;
mod store;
mod tally;
mod writer;

pub use batch::{Batch, KEY_BYTES, VALUE_BYTES, Write};
pub use directory::Format;
pub use error::Error;
pub use store::{Entry, Store};
pub use writer::{Sink, Writer};
