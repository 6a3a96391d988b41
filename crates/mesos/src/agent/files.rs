//! The endpoints under `/files`: maps a Mesos path to a sandbox, and reads from it.

use std::collections::BTreeMap;
use std::io;

use allot_agent::gateway::AgentHandle;
use allot_proto::v1::file_info::Kind;
use axum::body::Body;
use axum::http::{StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::access::Reader;
use super::containers::{Sandbox, sandboxes};
use crate::http::{self, Failure};

/// Sixteen pages, as in Mesos.
const READ_BYTES: u64 = 64 * 1024;
const DOWNLOAD_CHUNK_BYTES: u64 = 256 * 1024;

#[derive(Clone, Copy)]
pub enum Endpoint {
    Debug,
    Browse,
    Read,
    Download,
}

#[derive(Deserialize)]
struct Query {
    path: String,
    offset: Option<i64>,
    length: Option<i64>,
}

#[derive(Serialize)]
struct Read {
    data: String,
    offset: u64,
}

#[derive(Serialize)]
struct Listed {
    path: String,
    size: u64,
    mode: &'static str,
}

/// A sandbox's four paths: Mesos's full path, its two `latest` aliases, and the real one.
fn paths(agent: &AgentHandle, sandbox: &Sandbox) -> [String; 4] {
    let Sandbox { id, framework, executor, .. } = sandbox;
    let root = format!("{}/slaves/{}", agent.data_dir().display(), agent.info().id);
    let runs = format!("/frameworks/{framework}/executors/{executor}/runs");
    let real = agent.sandbox_path(id).display().to_string();
    [format!("{root}{runs}/{id}"), format!("{root}{runs}/latest"), format!("{runs}/latest"), real]
}

pub async fn serve(
    agent: &AgentHandle,
    reader: &Reader,
    endpoint: Endpoint,
    uri: &Uri,
) -> Result<Response, Failure> {
    let sandboxes = sandboxes(agent).await?;
    if let Endpoint::Debug = endpoint {
        let all = sandboxes.iter().map(|it| paths(agent, it)).map(|[path, .., real]| (path, real));
        return Ok(http::answer(&all.collect::<BTreeMap<_, _>>()));
    }
    let query: Query = http::query(uri)?;
    let steps: Vec<_> = query.path.split('/').filter(|it| !matches!(*it, "" | ".")).collect();
    if steps.contains(&"..") {
        return Err(Failure::bad_request("a path may not contain '..'"));
    }
    let whole = format!("/{}/", steps.join("/"));
    let within = |sandbox: &Sandbox| {
        let rest = |path: &String| whole.strip_prefix(&**path)?.strip_prefix('/');
        paths(agent, sandbox).iter().find_map(rest).map(|rest| rest.trim_end_matches('/'))
    };
    // Search from the newest, so that `latest` finds the latest run.
    let found = sandboxes.iter().rev().find_map(|it| Some((it, within(it)?)));
    let (sandbox, path) = found.ok_or_else(|| {
        Failure(StatusCode::NOT_FOUND, "the path is in no sandbox; /files/debug lists them".into())
    })?;
    reader.require_access(sandbox, path)?;
    match endpoint {
        Endpoint::Read => read(agent, sandbox, path, &query).await,
        Endpoint::Download => download(agent.clone(), sandbox.clone(), path.into()).await,
        Endpoint::Browse | Endpoint::Debug => {
            let entries = agent.list(&sandbox.id, path).await?.into_iter().map(|it| Listed {
                path: format!("{whole}{}", it.name),
                size: it.size,
                mode: match (it.kind() == Kind::Directory, it.executable) {
                    (true, _) => "drwxr-xr-x",
                    (false, true) => "-rwxr-xr-x",
                    (false, false) => "-rw-r--r--",
                },
            });
            Ok(http::answer(&entries.collect::<Vec<_>>()))
        }
    }
}

async fn read(
    agent: &AgentHandle,
    sandbox: &Sandbox,
    path: &str,
    query: &Query,
) -> Result<Response, Failure> {
    let number = |name: &str, value: Option<i64>| match value {
        Some(..-1) => Err(Failure::bad_request(format!("the {name} is negative, and not -1"))),
        _ => Ok(value.and_then(|it| u64::try_from(it).ok())),
    };
    let offset = number("offset", query.offset)?;
    let length = number("length", query.length)?;
    let most = offset.map_or(0, |_| length.unwrap_or(READ_BYTES).min(READ_BYTES));
    let piece = agent.read(&sandbox.id, path, offset.unwrap_or(0), most).await?;
    let mut data = &piece.data[..];
    // Do not split a UTF-8 character. The next read starts with it.
    if let Err(error) = str::from_utf8(data)
        && error.error_len().is_none()
        && error.valid_up_to() > 0
    {
        data = &data[..error.valid_up_to()];
    }
    let offset = offset.map_or(piece.size, |_| piece.offset.min(piece.size));
    Ok(http::answer(&Read { data: String::from_utf8_lossy(data).into(), offset }))
}

/// Streams the file up to the size that it had when the request arrived.
async fn download(agent: AgentHandle, sandbox: Sandbox, path: String) -> Result<Response, Failure> {
    let mut piece = agent.read(&sandbox.id, &path, 0, DOWNLOAD_CHUNK_BYTES).await?;
    let size = piece.size;
    let (chunks, body) = mpsc::channel(1);
    tokio::spawn(async move {
        while !piece.data.is_empty() {
            let next = piece.offset + piece.data.len() as u64;
            if chunks.send(Ok(piece.data)).await.is_err() || next >= size {
                return;
            }
            let most = DOWNLOAD_CHUNK_BYTES.min(size - next);
            piece = match agent.read(&sandbox.id, &path, next, most).await {
                Ok(piece) => piece,
                // An error breaks the connection, so the client knows that the file is partial.
                Err(why) => {
                    return drop(chunks.send(Err(io::Error::other(Failure::from(why).1))).await);
                }
            };
        }
    });
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream"),
        (header::CONTENT_DISPOSITION, "attachment"),
    ];
    Ok((headers, Body::from_stream(ReceiverStream::new(body))).into_response())
}
