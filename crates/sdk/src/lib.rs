//! Write schedulers and operator tools for an Allot cluster.

#![warn(missing_docs)]

mod dial;
mod error;
mod operator;
mod output;

pub use allot_model::{Invalid, Refusal, RefusalKind, TaskId};
/// The messages of the gRPC API, in which [`Operator`] answers.
pub use allot_proto::v1 as api;
pub use error::Error;
pub use operator::{Operator, TaskQuery};
pub use output::{Output, OutputReader, Stream};
