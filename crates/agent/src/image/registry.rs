//! A client of one repository, by the OCI distribution protocol: mirrors, logins, and what each
//! answer means. It does not wait and retry; `pull` does.

use std::io::{self, ErrorKind, Read};
use std::time::Duration;

use allot_model::check_digest;
use base64::Engine;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rustls::pki_types::CertificateDer;
use serde_json::Value;

use super::challenge::Challenge;
use super::digest::{compare, digest_of};
use super::manifest::{Document, Layer, Manifest, read_document};
use super::settings::Server;
use super::{Failure, Fault, ImageSettings};
use crate::host::condition::one_line;
use crate::sandbox::fetch::http::{self, Request, Response};

/// Without these, a registry hides OCI manifests, and converts Docker's to schema 1.
const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json, */*;q=0.1";
const ERROR_BYTES: u64 = 16 << 10;

pub(super) struct Registry {
    /// Never empty.
    sessions: Vec<Session>,
    /// The servers before this one have failed, and are skipped until the last one fails too.
    first_working: usize,
    repository: String,
    /// The value of an `Authorization` header.
    login: Option<String>,
    authorities: Vec<CertificateDer<'static>>,
}

/// What has been learnt about one server.
struct Session {
    server: Server,
    /// `None` until the server has answered.
    scheme: Option<&'static str>,
    authorization: Option<String>,
}

/// One request about the repository.
#[derive(Clone, Copy)]
struct Query<'a> {
    document: Document,
    /// A tag or a digest.
    name: &'a str,
    is_head: bool,
    offset: u64,
}

impl<'a> Query<'a> {
    fn get(document: Document, name: &'a str) -> Self {
        Self { document, name, is_head: false, offset: 0 }
    }

    fn head(document: Document, name: &'a str) -> Self {
        Self { is_head: true, ..Self::get(document, name) }
    }
}

impl Registry {
    pub fn new(
        settings: &ImageSettings,
        registry: &str,
        repository: &str,
        login: Option<(&str, &str)>,
    ) -> Result<Self, Failure> {
        let session = |server| Session { server, scheme: None, authorization: None };
        let basic = |(user, password)| {
            format!(
                "Basic {}",
                base64::prelude::BASE64_STANDARD.encode(format!("{user}:{password}"))
            )
        };
        Ok(Self {
            sessions: settings.servers(registry).into_iter().map(session).collect(),
            first_working: 0,
            repository: repository.into(),
            login: login.map(basic),
            authorities: settings
                .authorities()
                .map_err(|why| Fault::Unsuitable.because(why.to_string()))?,
        })
    }

    /// What the tag stands for, if the registry says so without sending the manifest. Docker Hub
    /// does not count this as a pull.
    pub fn peek(&mut self, tag: &str) -> Result<Option<String>, Failure> {
        match self.ask(Query::head(Document::Manifest, tag)) {
            Ok(response) => {
                let digest = response.headers("docker-content-digest").next();
                Ok(digest.filter(|it| check_digest(it).is_ok()).map(Into::into))
            }
            // The answer to a GET explains more.
            Err(Failure { fault: Fault::Image, .. }) => Ok(None),
            Err(failure) => Err(failure),
        }
    }

    pub fn manifest(&mut self, tag: &str, digest: Option<&str>) -> Result<Manifest, Failure> {
        let mut fetch = |document, name: &str| {
            read_document(self.ask(Query::get(document, name))?, Fault::Unreachable)
        };
        let bytes = fetch(Document::Manifest, digest.unwrap_or(tag))?;
        digest.map_or(Ok(()), |wanted| compare(&digest_of(&bytes), wanted))?;
        Manifest::find(bytes, fetch)
    }

    /// Whether the registry says that it would send this layer.
    pub fn offers(&mut self, layer: &Layer) -> Result<bool, Failure> {
        match self.ask(Query::head(Document::Blob, &layer.digest)) {
            Err(Failure { fault: Fault::Image, .. }) => Ok(false),
            answer => answer.map(|_| true),
        }
    }

    pub fn open<'a>(&'a mut self, layer: &'a Layer) -> Result<Download<'a>, Failure> {
        let response = self.ask(Query::get(Document::Blob, &layer.digest))?;
        Ok(Download { registry: self, layer, response, offset: 0, resumed_at: 0 })
    }

    /// Tries each server in turn. If all fail, the one that was configured last gives the reason,
    /// because a mirror may simply lack the image.
    fn ask(&mut self, query: Query) -> Result<Response, Failure> {
        let last = self.sessions.len() - 1;
        for index in self.first_working..last {
            match self.ask_server(index, query) {
                Ok(response) => return Ok(response),
                // Do not wait for a dead mirror at every request.
                Err(failure) if failure.fault.is_transient() => self.first_working = index + 1,
                Err(_) => {}
            }
        }
        self.ask_server(last, query).inspect_err(|_| self.first_working = 0)
    }

    fn ask_server(&mut self, index: usize, query: Query) -> Result<Response, Failure> {
        let mut response = self.send(index, query)?;
        // This also replaces a token that has expired. A server to which the registry has
        // redirected must not get the login by asking for it.
        if response.status == 401 && !response.is_from_elsewhere {
            let challenge = response.headers("www-authenticate").find_map(Challenge::parse);
            let authorization = match challenge {
                Some(Challenge::Bearer { realm, service }) => {
                    Some(self.token(&self.sessions[index], &realm, service)?)
                }
                Some(Challenge::Basic) => self.login.clone(),
                None => None,
            };
            if authorization.is_some() {
                self.sessions[index].authorization = authorization;
                response = self.send(index, query)?;
            }
        }
        if matches!(response.status, 200 | 206) {
            return Ok(response);
        }
        let what = match (query.document, check_digest(query.name)) {
            (Document::Blob, _) => format!("blob {}", query.name),
            (Document::Manifest, Ok(())) => format!("digest {}", query.name),
            (Document::Manifest, Err(_)) => format!("tag {:?}", query.name),
        };
        Err(self.refusal(&self.sessions[index].server, &what, response))
    }

    fn send(&mut self, index: usize, query: Query) -> Result<Response, Failure> {
        let has_fallback = index + 1 < self.sessions.len();
        let Session { server, scheme, authorization } = &mut self.sessions[index];
        let (collection, accept) = match query.document {
            Document::Manifest => ("manifests", MANIFEST_TYPES),
            Document::Blob => ("blobs", "*/*"),
        };
        let Server { address, prefix, allows_http } = &*server;
        let path = format!("/v2/{prefix}{}/{collection}/{}", self.repository, query.name);
        let request = Request {
            is_head: query.is_head,
            accept,
            authorization: authorization.as_deref(),
            offset: query.offset,
            unless_etag: None,
            json: None,
            authorities: &self.authorities,
            is_for_agent: true,
            has_fallback,
        };
        let send = |scheme| {
            http::send(&format!("{scheme}://{address}{path}"), &request).map(|it| (scheme, it))
        };
        let sent = match send(scheme.unwrap_or("https")) {
            // Plain HTTP would fail to connect to the same port too.
            Err(error) if error.kind() == ErrorKind::NotConnected && address.contains(':') => {
                Err(error)
            }
            Err(error) if *allows_http && scheme.is_none() && !http::is_untrusted(&error) => {
                send("http")
            }
            sent => sent,
        };
        let (used, response) = sent.map_err(|error| unreachable(address, &error))?;
        *scheme = Some(used);
        Ok(response)
    }

    /// Gets a bearer token, and returns it as the value of an `Authorization` header.
    fn token(
        &self,
        session: &Session,
        realm: &str,
        service: Option<String>,
    ) -> Result<String, Failure> {
        let Server { address, prefix, .. } = &session.server;
        if session.scheme == Some("https") && !realm.starts_with("https://") {
            let why = format!("{address} asks to log in at an address without HTTPS");
            return Err(Fault::Image.because(why));
        }
        let encode = |text: &str| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string();
        let scope = encode(&format!("repository:{prefix}{}:pull", self.repository));
        let service = service.map(|it| format!("&service={}", encode(&it))).unwrap_or_default();
        let separator = if realm.contains('?') { '&' } else { '?' };
        let request = Request {
            authorization: self.login.as_deref(),
            authorities: &self.authorities,
            is_for_agent: true,
            ..Request::default()
        };
        let response =
            http::send(&format!("{realm}{separator}scope={scope}{service}"), &request)
                .map_err(|error| unreachable(&format!("the token server of {address}"), &error))?;
        if response.status != 200 {
            return Err(self.refusal(&session.server, "token", response));
        }
        let answer = read_document(response, Fault::Unreachable)?;
        let answer: Value = serde_json::from_slice(&answer).unwrap_or_default();
        let field = |name: &str| answer[name].as_str().filter(|token| !token.is_empty());
        let token = field("token").or(field("access_token")).map(|it| format!("Bearer {it}"));
        token.ok_or_else(|| Fault::Image.because(format!("{address} has sent no token")))
    }

    fn refusal(&self, server: &Server, what: &str, response: Response) -> Failure {
        let address = &server.address;
        let repository = &self.repository;
        let status = response.status;
        let pause = response.headers("retry-after").find_map(|it| it.trim().parse().ok());
        let (fault, why) = match status {
            401 | 403 if self.login.is_some() => (
                Fault::Image,
                format!("{address} refuses the login, or has no repository {repository} for it"),
            ),
            401 | 403 => (
                Fault::Image,
                format!(
                    "{address} needs a login, or has no repository {repository}; name a secret \
                     that holds USER:PASSWORD with --image-login"
                ),
            ),
            404 => (Fault::Image, format!("{address} has no {what} for {repository}")),
            429 => (
                Fault::Throttled(Duration::from_secs(pause.unwrap_or(0))),
                format!("{address} limits the rate of pulls"),
            ),
            408 | 500.. => (Fault::Unreachable, format!("{address} has failed")),
            _ => (Fault::Image, format!("{address} refuses the request for the {what}")),
        };
        let body: Value = serde_json::from_reader(response.take(ERROR_BYTES)).unwrap_or_default();
        let said = body["errors"][0]["message"].as_str().map(|it| format!(": {}", one_line(it)));
        fault.because(format!("{why} (status {status}{})", said.unwrap_or_default()))
    }
}

fn unreachable(server: &str, error: &io::Error) -> Failure {
    if http::is_untrusted(error) {
        let remedy = "if it has a private CA, give that to the agent with --registry-ca-file";
        return Fault::Unsuitable.because(format!("cannot trust {server}: {error}; {remedy}"));
    }
    if error.kind() == ErrorKind::Unsupported {
        let remedy = "if it uses plain HTTP, add it to the agent's --http-registries";
        return Fault::Unsuitable.because(format!("cannot use {server}: {error}; {remedy}"));
    }
    Fault::Unreachable.because(format!("cannot reach {server}: {error}"))
}

/// A layer's bytes. If the connection breaks, it asks for the rest.
pub(super) struct Download<'a> {
    registry: &'a mut Registry,
    layer: &'a Layer,
    response: Response,
    offset: u64,
    resumed_at: u64,
}

impl Download<'_> {
    fn resume(&mut self, error: &io::Error) -> Result<(), Failure> {
        let broken = Fault::Unreachable.because(format!("a download broke off: {error}"));
        if std::mem::replace(&mut self.resumed_at, self.offset) == self.offset {
            return Err(broken);
        }
        let query = Query { offset: self.offset, ..Query::get(Document::Blob, &self.layer.digest) };
        self.response = self.registry.ask(query)?;
        if self.response.status == 206 { Ok(()) } else { Err(broken) }
    }
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let left = self.layer.size - self.offset;
        let wanted = buffer.len().min(left.try_into().unwrap_or(usize::MAX));
        loop {
            match self.response.read(&mut buffer[..wanted]) {
                Ok(0) if wanted > 0 => self.resume(&ErrorKind::UnexpectedEof.into())?,
                Ok(count) => {
                    self.offset += count as u64;
                    return Ok(count);
                }
                Err(error) => self.resume(&error)?,
            }
        }
    }
}
