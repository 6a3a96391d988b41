//! Streams a task's output or one of its files to the browser, one piece at a time.
//!
//! A task chooses these bytes, so the headers keep a browser from ever showing or running them.

use std::io;

use allot_sdk::api::file_info::Kind;
use axum::body::Body;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, Stream, TryStreamExt};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use crate::pages::{output, task};
use crate::request::{PageContext, PageError};
use crate::source::output::Log;
use crate::source::permits::Permit;

pub async fn output(context: PageContext) -> Result<Response, PageError> {
    let PageContext { source, name, params, grant } = context;
    let permit = source.download_permits.acquire(grant.as_deref())?;
    let (choice, stream) = output::stream(&params)?;
    let id = task::find(&source, &name).await?.view.id;
    let log = Log::open(source.sandbox(grant, id.parse()?), stream, 0).await?;
    let pieces = stream::try_unfold((log, 0), |(mut log, position)| async move {
        let Some(mut piece) = log.next().await? else { return Ok(None) };
        let end = piece.end();
        if piece.offset > position {
            let lead = if position == 0 { "" } else { "\n" };
            let note = format!("{lead}[{} bytes are not kept]\n", piece.offset - position);
            piece.bytes.splice(..0, note.into_bytes());
        }
        Ok(Some((piece.bytes, (log, end))))
    });
    Ok(attachment(&format!("{id}.{}.log", choice.value), pieces, permit))
}

pub async fn file(context: PageContext) -> Result<Response, PageError> {
    let PageContext { source, name, params, grant } = context;
    let permit = source.download_permits.acquire(grant.as_deref())?;
    let path = params.verbatim("path").to_string();
    let sandbox = source.sandbox(grant, task::find(&source, &name).await?.view.id.parse()?);
    let first = sandbox.read_file(&path, 0).await?;
    let Some(size) = first.info.filter(|it| it.kind() == Kind::File).map(|it| it.size) else {
        return Err(PageError::bad_url(format!("{path:?} is not a file")));
    };
    let name = path.rsplit('/').next().unwrap_or_default().to_string();
    // A file that grows is sent up to the size that it had at the start.
    let start = (sandbox, path, Some(first.data), 0);
    let pieces = stream::try_unfold(start, move |(sandbox, path, first, offset)| async move {
        if offset == size {
            return Ok(None);
        }
        let mut bytes = match first {
            Some(bytes) => bytes,
            None => sandbox.read_file(&path, offset).await?.data,
        };
        if bytes.is_empty() {
            return Err(PageError::new(StatusCode::CONFLICT, "the file has shrunk"));
        }
        bytes.truncate(usize::try_from(size - offset).unwrap_or(usize::MAX));
        let next = offset + bytes.len() as u64;
        Ok(Some((bytes, (sandbox, path, None, next))))
    });
    let mut response = attachment(&name, pieces, permit);
    response.headers_mut().insert(header::CONTENT_LENGTH, size.into());
    Ok(response)
}

/// An error breaks the response off, so that the browser reports a failed download.
fn attachment(
    name: &str,
    pieces: impl Stream<Item = Result<Vec<u8>, PageError>> + Send + 'static,
    permit: Permit,
) -> Response {
    let pieces = pieces.map_err(move |problem| {
        let _held_by_the_body = &permit;
        io::Error::other(problem.message)
    });
    let name = utf8_percent_encode(name, NON_ALPHANUMERIC);
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".into()),
        (header::CONTENT_DISPOSITION, format!("attachment; filename*=UTF-8''{name}")),
        (header::CONTENT_SECURITY_POLICY, "default-src 'none'; sandbox".into()),
    ];
    (headers, Body::from_stream(pieces)).into_response()
}
