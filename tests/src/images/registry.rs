//! A registry in the test's own process, on loopback. It logs requests, and can misbehave.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};

use base64::Engine;
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::json;

use super::{Image, MANIFEST, describe, digest_of};

/// Who may pull from a repository. A login is `USER:PASSWORD`.
#[derive(Clone, Copy, Default)]
pub enum Access {
    #[default]
    Anyone,
    Basic(&'static str),
    /// With a token, which needs the login if there is one.
    Bearer(Option<&'static str>),
}

#[derive(Clone, PartialEq)]
pub enum Trouble {
    /// Answers this many requests with this status.
    Status(u16, usize),
    /// Sends half of the blob with this digest, and the rest once the trouble is over.
    Stall(String),
    /// Sends half of the blob with this digest, and closes the connection. It happens once.
    Break(String),
    /// Changes the last byte of the blob with this digest.
    Corrupt(String),
}

#[derive(Default)]
struct Repository {
    access: Access,
    /// By digest, and manifests also by tag.
    blobs: BTreeMap<String, Arc<[u8]>>,
}

#[derive(Default)]
struct State {
    repositories: BTreeMap<String, Repository>,
    trouble: Option<Trouble>,
    blob_server: Option<SocketAddr>,
    log: Vec<String>,
    is_stopped: bool,
}

struct Shared {
    address: SocketAddr,
    tls: Option<Arc<ServerConfig>>,
    state: Mutex<State>,
    changed: Condvar,
}

/// Dropping it closes its port.
pub struct Registry(Arc<Shared>);

impl Registry {
    /// On plain HTTP.
    pub fn start() -> Self {
        Self::with_tls(None)
    }

    pub fn with_tls(tls: Option<Arc<ServerConfig>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").expect("a free port");
        let address = listener.local_addr().expect("a bound socket");
        let shared =
            Arc::new(Shared { address, tls, state: Mutex::default(), changed: Condvar::new() });
        let registry = Self(shared.clone());
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten().take_while(|_| !shared.state().is_stopped) {
                let shared = shared.clone();
                std::thread::spawn(move || shared.connection(socket));
            }
        });
        registry
    }

    pub fn address(&self) -> SocketAddr {
        self.0.address
    }

    /// `name` is `REPOSITORY:TAG`. Returns the image's whole reference.
    pub fn push(&self, name: &str, image: &Image) -> String {
        self.put(name, image.manifest(), &[image])
    }

    /// Pushes an index with each image under the platform that its configuration names.
    pub fn push_index(&self, name: &str, images: &[&Image]) -> String {
        let entry = |image: &&Image| {
            let mut entry = describe(MANIFEST, &image.manifest());
            let config = &image.config;
            entry["platform"] = json!({"os": config["os"], "architecture": config["architecture"]});
            entry
        };
        let index =
            json!({"schemaVersion": 2, "manifests": Vec::from_iter(images.iter().map(entry))});
        self.put(name, index.to_string().into(), images)
    }

    fn put(&self, name: &str, document: Vec<u8>, images: &[&Image]) -> String {
        let (repository, tag) = name.split_once(':').expect("REPOSITORY:TAG");
        let mut state = self.0.state();
        let blobs = &mut state.repositories.entry(repository.into()).or_default().blobs;
        blobs.extend(images.iter().flat_map(|image| image.all_blobs()));
        blobs.insert(digest_of(&document), document.clone().into());
        blobs.insert(tag.into(), document.into());
        format!("{}/{name}", self.address())
    }

    /// Makes a repository lack a blob that its manifest names.
    pub fn remove_blob(&self, repository: &str, digest: &str) {
        self.0.state().repositories.entry(repository.into()).or_default().blobs.remove(digest);
    }

    pub fn set_access(&self, repository: &str, access: Access) {
        self.0.state().repositories.entry(repository.into()).or_default().access = access;
    }

    /// Redirects requests for blobs to the same path on another registry.
    pub fn redirect_blobs(&self, to: &Self) {
        self.0.state().blob_server = Some(to.address());
    }

    pub fn set_trouble(&self, trouble: Option<Trouble>) {
        self.0.state().trouble = trouble;
        self.0.changed.notify_all();
    }

    /// Each request as `METHOD PATH`, followed by its `Range` and `Authorization` if it has them.
    pub fn log(&self) -> Vec<String> {
        self.0.state().log.clone()
    }

    /// How many times a download of this blob has begun.
    pub fn downloads_of(&self, digest: &str) -> usize {
        self.log().iter().filter(|it| it.starts_with("GET") && it.contains(digest)).count()
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.0.state().is_stopped = true;
        self.set_trouble(None);
        // Wakes the thread that accepts.
        let _ = TcpStream::connect(self.address());
    }
}

struct Request {
    method: String,
    path: String,
    range: String,
    authorization: String,
}

/// A status, further headers, and a body.
type Reply = (u16, String, Arc<[u8]>);

fn error(status: u16, headers: String, message: &str) -> Reply {
    (status, headers, json!({"errors": [{"message": message}]}).to_string().into_bytes().into())
}

fn basic(login: &str) -> String {
    format!("Basic {}", base64::prelude::BASE64_STANDARD.encode(login))
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no thread has panicked")
    }

    fn connection(&self, mut socket: TcpStream) -> io::Result<()> {
        if let Some(tls) = &self.tls {
            let connection = ServerConnection::new(tls.clone()).map_err(io::Error::other)?;
            return self.serve(&mut StreamOwned::new(connection, socket));
        }
        let mut first = [0];
        socket.peek(&mut first)?;
        // A client tries TLS first.
        if !first[0].is_ascii_uppercase() {
            return socket.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n");
        }
        self.serve(&mut socket)
    }

    fn serve(&self, stream: &mut (impl Read + Write)) -> io::Result<()> {
        let lines = BufReader::new(&mut *stream).lines().map_while(Result::ok);
        let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
        let header = |name: &str| {
            let mut fields = head.iter().filter_map(|line| line.split_once(": "));
            fields.find(|it| it.0.eq_ignore_ascii_case(name)).map_or("", |it| it.1).to_string()
        };
        let mut words = head.first().ok_or(io::ErrorKind::UnexpectedEof)?.split(' ');
        let request = Request {
            method: words.next().unwrap_or_default().into(),
            path: words.next().unwrap_or_default().into(),
            range: header("range"),
            authorization: header("authorization"),
        };
        let (status, headers, body) = self.reply(&request);
        let length = body.len();
        write!(stream, "HTTP/1.1 {status} X\r\nContent-Length: {length}\r\n{headers}\r\n")?;
        if request.method == "HEAD" {
            return stream.flush();
        }
        let (first, second) = body.split_at(length / 2);
        stream.write_all(first)?;
        stream.flush()?;
        let name = request.path.rsplit('/').next().unwrap_or_default().to_string();
        let stall = Some(Trouble::Stall(name.clone()));
        let state = self.changed.wait_while(self.state(), |state| state.trouble == stall);
        let mut state = state.expect("no thread has panicked");
        if state.trouble.take_if(|it| *it == Trouble::Break(name)).is_some() {
            return Ok(());
        }
        drop(state);
        stream.write_all(second)?;
        stream.flush()
    }

    fn reply(&self, request: &Request) -> Reply {
        let Request { method, path, range, authorization } = request;
        let mut state = self.state();
        state.log.push(format!("{method} {path} {range} {authorization}").trim_end().into());
        if let Some(Trouble::Status(status, left @ 1..)) = &mut state.trouble {
            *left -= 1;
            return error(*status, "Retry-After: 1\r\n".into(), "not now");
        }
        if let Some(rest) = path.strip_prefix("/token/") {
            let name = rest.split('?').next().unwrap_or_default();
            return match state.repositories[name].access {
                Access::Bearer(Some(login)) if *authorization != basic(login) => {
                    error(401, String::new(), "wrong login")
                }
                _ => (200, String::new(), json!({"token": name}).to_string().into_bytes().into()),
            };
        }
        let parts = Vec::from_iter(path.trim_start_matches("/v2/").rsplitn(3, '/'));
        let [name, collection, repository_name] = parts[..] else {
            return error(404, String::new(), "no such path");
        };
        let Some(repository) = state.repositories.get(repository_name) else {
            return error(404, String::new(), "repository name not known to registry");
        };
        let challenge = match repository.access {
            Access::Basic(login) if *authorization != basic(login) => {
                Some("Basic realm=\"x\"".into())
            }
            Access::Bearer(_) if *authorization != format!("Bearer {repository_name}") => {
                let scheme = if self.tls.is_some() { "https" } else { "http" };
                let realm = format!("{scheme}://{}/token/{repository_name}", self.address);
                Some(format!("Bearer realm=\"{realm}\",service=\"test\""))
            }
            _ => None::<String>,
        };
        if let Some(challenge) = challenge {
            return error(
                401,
                format!("WWW-Authenticate: {challenge}\r\n"),
                "authentication required",
            );
        }
        if let Some(server) = state.blob_server.filter(|_| collection == "blobs") {
            return error(307, format!("Location: http://{server}{path}\r\n"), "");
        }
        let Some(mut blob) = repository.blobs.get(name).cloned() else {
            return error(404, String::new(), "unknown");
        };
        if state.trouble == Some(Trouble::Corrupt(name.into())) {
            blob = [&blob[..blob.len() - 1], b"!"].concat().into();
        }
        match range.strip_prefix("bytes=").and_then(|it| it.trim_end_matches('-').parse().ok()) {
            Some(offset @ 0usize..) => (206, String::new(), blob[offset..].into()),
            None if collection == "blobs" => (200, String::new(), blob),
            None => (200, format!("Docker-Content-Digest: {}\r\n", digest_of(&blob)), blob),
        }
    }
}
