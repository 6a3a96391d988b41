//! Refusals as gRPC statuses, and back.

use std::error::Error;

use allot_model::{ErrorCode, Refusal, RefusalKind};
use tonic::codegen::http::{HeaderMap, HeaderValue};
use tonic::metadata::MetadataValue;
use tonic::{Code, Status};

/// Sets [`RefusalKind::Gone`] apart. An agent kills its tasks on that refusal, and a proxy or a
/// wrong address can produce the bare code.
const GONE: &str = "allot-agent-gone";
/// Carries the [`ErrorCode`].
const CODE: &str = "allot-error-code";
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
    status.metadata_mut().insert(CODE, MetadataValue::from_static(refusal.code.as_str()));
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
    let refusal = Refusal::new(row.0, status.message()).with_code(error_code(status));
    status.source().is_none().then(|| refusal.about(field))
}

/// The code of a status: the one in its metadata, or else the one that its gRPC code implies.
pub fn error_code(status: &Status) -> ErrorCode {
    let sent = status.metadata().get(CODE).and_then(|it| ErrorCode::from_name(it.to_str().ok()?));
    sent.unwrap_or_else(|| match status.code() {
        Code::NotFound if status.metadata().contains_key(GONE) => ErrorCode::Gone,
        Code::Unavailable if crate::is_redirection(status) => ErrorCode::NoLeader,
        Code::Unavailable if crate::is_cut_short(status) => ErrorCode::CutOff,
        Code::ResourceExhausted => ErrorCode::LimitExceeded,
        Code::DeadlineExceeded => ErrorCode::TimedOut,
        Code::OutOfRange => ErrorCode::Invalid,
        Code::Unimplemented => ErrorCode::Unsupported,
        code => {
            CODES.iter().find(|row| row.1 == code).map_or(ErrorCode::Internal, |row| row.0.into())
        }
    })
}

/// Adds the [`error_code`] to a gRPC response's headers or trailers, if they hold an error.
pub fn add_error_code(headers: &mut HeaderMap) {
    if headers.get(Status::GRPC_STATUS).is_some_and(|code| code != "0")
        && let Some(status) = Status::from_header_map(headers)
    {
        headers.insert(CODE, HeaderValue::from_static(error_code(&status).as_str()));
    }
}
