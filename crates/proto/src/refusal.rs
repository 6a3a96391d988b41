//! Refusals as gRPC statuses, and back.

use std::error::Error;

use allot_model::{Refusal, RefusalKind};
use tonic::metadata::MetadataValue;
use tonic::{Code, Status};

/// Sets [`RefusalKind::Gone`] apart. An agent kills its tasks on that refusal, and a proxy or a
/// wrong address can produce the bare code.
const GONE: &str = "allot-agent-gone";
/// Carries [`Refusal::field`].
const FIELD: &str = "allot-field";

const CODES: [(RefusalKind, Code); 9] = [
    (RefusalKind::Invalid, Code::InvalidArgument),
    (RefusalKind::NotFound, Code::NotFound),
    (RefusalKind::Taken, Code::AlreadyExists),
    (RefusalKind::Superseded, Code::Aborted),
    (RefusalKind::Conflict, Code::FailedPrecondition),
    (RefusalKind::Busy, Code::Unavailable),
    (RefusalKind::Gone, Code::NotFound),
    (RefusalKind::Unauthenticated, Code::Unauthenticated),
    (RefusalKind::Denied, Code::PermissionDenied),
];

/// The status with which the master sends a refusal.
pub fn status_of(refusal: Refusal) -> Status {
    let row = CODES.iter().find(|row| row.0 == refusal.kind);
    let mut status = Status::new(row.map_or(Code::Unknown, |row| row.1), refusal.message);
    if refusal.kind == RefusalKind::Gone {
        status.metadata_mut().insert(GONE, MetadataValue::from_static("true"));
    }
    if let Some(field) = refusal.field.and_then(|field| field.parse().ok()) {
        status.metadata_mut().insert(FIELD, field);
    }
    status
}

/// The refusal that a status carries. A broken connection is none, even where tonic gives it the
/// code `UNAVAILABLE`: a status that was made on this side has a source.
pub fn refusal_of(status: &Status) -> Option<Refusal> {
    let is_gone = status.metadata().get(GONE).is_some_and(|value| value == "true");
    let mut rows = CODES.iter().filter(|row| (row.0 == RefusalKind::Gone) == is_gone);
    let row = rows.find(|row| row.1 == status.code())?;
    let field = status.metadata().get(FIELD).and_then(|field| field.to_str().ok());
    status.source().is_none().then(|| Refusal::new(row.0, status.message()).about(field))
}
