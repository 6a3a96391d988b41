//! What all endpoints share: routing, reading a call, and answering with JSON or an error.

use std::time::Duration;

use allot_model::{Invalid, Refusal, RefusalKind, limits};
use axum::body::Body;
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;

use crate::json;

pub const JSON: &str = "application/json";
const PROTOBUF: &str = "application/x-protobuf";
const NO_PROTOBUF: &str = "Allot does not speak binary protobuf; use application/json";
const BODY_BYTES: usize = limits::WIRE_BYTES;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);
/// Larger bodies are parsed one at a time on another thread, because parsing can take many times
/// their size in memory.
const SMALL_BODY_BYTES: usize = 64 * 1024;
static LARGE_BODY: Semaphore = Semaphore::const_new(1);

/// An HTTP error status, and its cause as plain text.
#[derive(Debug)]
pub struct Failure(pub StatusCode, pub String);

impl Failure {
    pub fn bad_request(why: impl Into<String>) -> Self {
        Self(StatusCode::BAD_REQUEST, why.into())
    }
}

impl From<Invalid> for Failure {
    fn from(invalid: Invalid) -> Self {
        Self::bad_request(invalid.to_string())
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        let status = match refusal.kind {
            RefusalKind::Conflict | RefusalKind::Taken => StatusCode::CONFLICT,
            RefusalKind::Busy => StatusCode::SERVICE_UNAVAILABLE,
            RefusalKind::Unauthenticated => StatusCode::UNAUTHORIZED,
            RefusalKind::Denied => StatusCode::FORBIDDEN,
            _ => StatusCode::BAD_REQUEST,
        };
        Self(status, refusal.message)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let headers = [(header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
        (self.0, headers, self.1).into_response()
    }
}

/// The endpoint with the longest prefix of `path`. The path may start with the `process` name, such
/// as `/master`.
pub fn endpoint<T: Copy>(path: &str, process: &str, all: &[(&str, T)]) -> Option<T> {
    let within = |rest: &&str| rest.is_empty() || rest.starts_with('/');
    let path = path.strip_prefix(process).filter(within).unwrap_or(path);
    let matches =
        all.iter().filter(|(name, _)| path.strip_prefix(name).as_ref().is_some_and(within));
    matches.max_by_key(|(name, _)| name.len()).map(|&(_, endpoint)| endpoint)
}

fn media_type(text: &str) -> String {
    text.split(';').next().unwrap_or_default().trim().to_ascii_lowercase()
}

pub fn require_method(head: &Parts, method: Method) -> Result<(), Failure> {
    if head.method == method || (head.method == Method::HEAD && method == Method::GET) {
        return Ok(());
    }
    Err(Failure(StatusCode::METHOD_NOT_ALLOWED, format!("this endpoint takes only {method}")))
}

/// Parses the body of a POST. Also returns its size.
pub async fn read_call<T: DeserializeOwned + Send + 'static>(
    head: &Parts,
    body: Body,
) -> Result<(T, usize), Failure> {
    require_method(head, Method::POST)?;
    let content_type = head.headers.get(header::CONTENT_TYPE);
    let content_type =
        content_type.ok_or_else(|| Failure::bad_request("the header Content-Type is missing"))?;
    let unsupported = |why: &str| Err(Failure(StatusCode::UNSUPPORTED_MEDIA_TYPE, why.into()));
    match &*media_type(content_type.to_str().unwrap_or_default()) {
        JSON => {}
        PROTOBUF => return unsupported(NO_PROTOBUF),
        _ => return unsupported("the Content-Type must be application/json"),
    }
    let read = tokio::time::timeout(BODY_TIMEOUT, Limited::new(body, BODY_BYTES).collect()).await;
    let bytes = match read {
        Ok(Ok(body)) => body.to_bytes(),
        Ok(Err(why)) if why.is::<LengthLimitError>() => {
            let why = format!("the body is above the limit of {} MiB", BODY_BYTES >> 20);
            return Err(Failure(StatusCode::PAYLOAD_TOO_LARGE, why));
        }
        Ok(Err(why)) => return Err(Failure::bad_request(format!("cannot read the body: {why}"))),
        Err(_) => {
            let why = format!("the body did not arrive within {BODY_TIMEOUT:?}");
            return Err(Failure(StatusCode::REQUEST_TIMEOUT, why));
        }
    };
    let size = bytes.len();
    let call = if size <= SMALL_BODY_BYTES {
        json::read(&bytes)
    } else {
        let turn = LARGE_BODY.acquire().await;
        let parse = move || (json::read(&bytes), turn).0;
        tokio::task::spawn_blocking(parse).await.unwrap_or_else(|why| Err(why.to_string()))
    };
    Ok((call.map_err(Failure::bad_request)?, size))
}

/// Fails with 400 if a required field is missing.
pub fn required<T>(field: &str, payload: Option<T>) -> Result<T, Failure> {
    payload.ok_or_else(|| Failure::bad_request(format!("the field '{field}' is missing")))
}

/// `field!(call.kill)` is `required("kill", call.kill)`.
macro_rules! field {
    ($call:ident . $name:ident) => {
        $crate::http::required(stringify!($name), $call.$name)
    };
}
pub(crate) use field;

pub fn require_accepts_json(headers: &HeaderMap) -> Result<(), Failure> {
    let lists = headers.get_all(header::ACCEPT).iter().filter_map(|it| it.to_str().ok());
    let types: Vec<_> = lists.flat_map(|list| list.split(',')).map(media_type).collect();
    if types.is_empty() || types.iter().any(|it| matches!(&**it, JSON | "application/*" | "*/*")) {
        return Ok(());
    }
    let why = if types.iter().any(|it| it == PROTOBUF) {
        NO_PROTOBUF
    } else {
        "the header Accept must allow application/json"
    };
    Err(Failure(StatusCode::NOT_ACCEPTABLE, why.into()))
}

pub fn query<T: DeserializeOwned>(uri: &Uri) -> Result<T, Failure> {
    serde_urlencoded::from_str(uri.query().unwrap_or_default())
        .map_err(|why| Failure::bad_request(format!("invalid query: {why}")))
}

pub fn answer(value: &impl Serialize) -> Response {
    ([(header::CONTENT_TYPE, JSON)], json::write(value)).into_response()
}
