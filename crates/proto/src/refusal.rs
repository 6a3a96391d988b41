//! Refusals as gRPC statuses, and back.

use std::error::Error;

use allot_model::{Refusal, RefusalKind};
use tonic::{Code, Status};

const CODES: [(RefusalKind, Code); 6] = [
    (RefusalKind::Invalid, Code::InvalidArgument),
    (RefusalKind::NotFound, Code::NotFound),
    (RefusalKind::Taken, Code::AlreadyExists),
    (RefusalKind::Superseded, Code::Aborted),
    (RefusalKind::Conflict, Code::FailedPrecondition),
    (RefusalKind::Busy, Code::Unavailable),
];

/// The status with which the master sends a refusal.
pub fn status_of(refusal: Refusal) -> Status {
    let row = CODES.iter().find(|row| row.0 == refusal.kind);
    Status::new(row.map_or(Code::Unknown, |row| row.1), refusal.message)
}

/// The refusal that a status carries. A broken connection is none, even where tonic gives it the
/// code `UNAVAILABLE`: a status that was made on this side has a source.
pub fn refusal_of(status: &Status) -> Option<Refusal> {
    let row = CODES.iter().find(|row| row.1 == status.code())?;
    status.source().is_none().then(|| Refusal::new(row.0, status.message()))
}
