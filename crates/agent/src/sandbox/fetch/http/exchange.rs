//! One request and its response. `ureq-proto` implements HTTP/1.1, and this module does the I/O.
//!
//! The `ureq` client is not used because it tunnels plain HTTP through a proxy, which most proxies
//! forbid, and mistakes a connection reset for the end of a body.

use std::io::{self, ErrorKind, Read};

use ureq_proto::BodyMode;
use ureq_proto::client::state::{RecvBody, RecvResponse};
use ureq_proto::client::{Call, RecvResponseResult, SendRequestResult};
use ureq_proto::http::{Method, Response as Head, Version, header};

use super::Request;
use super::connect::{self, HEAD_BYTES, Stream, USER_AGENT};
use super::proxy::Proxy;
use super::url::{Endpoint, Login, Url};

/// A response. Reading gives its body, and fails if the connection ends before the body does.
pub(crate) struct Response {
    pub status: u16,
    /// Whether a redirect has led to another scheme, host or port.
    pub is_from_elsewhere: bool,
    /// The address that answered, without its login and query.
    pub place: String,
    /// The proxy that forwarded the request, and so may have answered it.
    pub(super) forwarder: Option<Endpoint>,
    head: Head<()>,
    /// `None` for an empty body.
    call: Option<Call<RecvBody>>,
    input: Input,
}

impl Response {
    pub fn headers(&self, name: &str) -> impl Iterator<Item = &str> {
        self.head.headers().get_all(name).into_iter().filter_map(|value| value.to_str().ok())
    }

    /// Where it redirects to, if it does.
    pub(super) fn location(&self) -> Option<&[u8]> {
        let location = self.head.headers().get(header::LOCATION);
        location.filter(|_| self.head.status().is_redirection()).map(|it| it.as_bytes())
    }
}

pub(super) fn send(url: &Url, proxy: Option<&Proxy>, request: &Request) -> io::Result<Response> {
    let mut stream = connect::open(url, proxy, request.authorities, request.has_fallback)?;
    let forwarder = proxy.filter(|proxy| connect::is_forwarded(url, proxy));
    let mut call = send_request(&mut *stream, url, forwarder, request)?;
    let mut input = Input { stream, bytes: Vec::new(), taken: 0 };
    let head = receive_head(&mut call, &mut input)?;
    if head.status().is_success() {
        check_transfer_coding(&head)?;
    }
    let call = match call.proceed() {
        Some(RecvResponseResult::RecvBody(call)) => Some(call),
        _ => None,
    };
    let forwarder = forwarder.map(|proxy| proxy.endpoint.clone());
    let status = head.status().as_u16();
    let place = url.without_login().split('?').next().unwrap_or_default().into();
    Ok(Response { status, is_from_elsewhere: false, place, forwarder, head, call, input })
}

fn send_request(
    stream: &mut dyn Stream,
    url: &Url,
    forwarder: Option<&Proxy>,
    wanted: &Request,
) -> io::Result<Call<RecvResponse>> {
    let mut request = ureq_proto::http::Request::get(url.without_login())
        .method(if wanted.is_head { Method::HEAD } else { Method::GET })
        .header(header::USER_AGENT, USER_AGENT)
        .header(header::ACCEPT, wanted.accept);
    if let Some(json) = wanted.json {
        request = request.method(Method::POST).header(header::CONTENT_TYPE, "application/json");
        request = request.header(header::CONTENT_LENGTH, json.len());
    }
    let of_url = url.login.as_ref().map(Login::basic);
    if let Some(authorization) = wanted.authorization.or(of_url.as_deref()) {
        request = request.header(header::AUTHORIZATION, authorization);
    }
    if wanted.offset > 0 {
        request = request.header(header::RANGE, format!("bytes={}-", wanted.offset));
    }
    if let Some(etag) = wanted.unless_etag {
        request = request.header(header::IF_NONE_MATCH, etag);
    }
    if let Some(login) = forwarder.and_then(|proxy| proxy.login.as_ref()) {
        request = request.header(header::PROXY_AUTHORIZATION, login.basic());
    }
    let malformed = |error| io::Error::other(format!("its address is malformed: {error}"));
    let mut call = Call::new(request.body(()).map_err(malformed)?).map_err(io::Error::other)?;
    call.absolute_form(forwarder.is_some());
    let mut call = call.proceed();
    let mut buffer = vec![0; HEAD_BYTES];
    while !call.can_proceed() {
        let count = call.write(&mut buffer).map_err(io::Error::other)?;
        stream.write_all(&buffer[..count])?;
    }
    let call = match call.proceed().map_err(io::Error::other)? {
        Some(SendRequestResult::RecvResponse(call)) => Some(call),
        Some(SendRequestResult::SendBody(mut call)) => {
            let body = wanted.json.unwrap_or_default();
            stream.write_all(body.as_bytes())?;
            call.consume_direct_write(body.len()).map_err(io::Error::other)?;
            call.proceed()
        }
        _ => None,
    };
    stream.flush()?;
    call.ok_or_else(|| io::Error::other("the request could not be completed"))
}

/// Skips interim responses, such as 103.
fn receive_head(call: &mut Call<RecvResponse>, input: &mut Input) -> io::Result<Head<()>> {
    let mut skipped = 0;
    loop {
        let (count, response) = call.try_response(input.pending(), false).map_err(not_http)?;
        input.taken += count;
        skipped += count;
        if let Some(response) = response {
            return Ok(response);
        }
        if skipped + input.pending().len() > HEAD_BYTES {
            return Err(io::Error::other("the headers of the response exceed 300 KiB"));
        }
        if count == 0 && !input.fill()? {
            return Err(io::Error::other("the server closed the connection without an answer"));
        }
    }
}

/// Refuses a transfer coding that cannot be decoded, which would corrupt the file. A
/// `Content-Encoding` is part of the file, and is kept.
fn check_transfer_coding(response: &Head<()>) -> io::Result<()> {
    let values = response.headers().get_all(header::TRANSFER_ENCODING).iter();
    for coding in values.flat_map(|value| value.as_bytes().split(|&byte| byte == b',')) {
        let coding = String::from_utf8_lossy(coding).trim().to_ascii_lowercase();
        let is_undone = coding == "chunked" && response.version() != Version::HTTP_10;
        if !is_undone && coding != "identity" {
            let version = response.version();
            let why = format!("cannot decode the Transfer-Encoding {coding:?} of {version:?}");
            return Err(io::Error::other(why));
        }
    }
    Ok(())
}

fn not_http(error: ureq_proto::Error) -> io::Error {
    io::Error::other(format!("the response is not valid HTTP: {error}"))
}

fn cut_short() -> io::Error {
    io::Error::other("the connection ended before the whole response had arrived")
}

struct Input {
    stream: Box<dyn Stream>,
    bytes: Vec<u8>,
    taken: usize,
}

impl Input {
    fn pending(&self) -> &[u8] {
        &self.bytes[self.taken..]
    }

    /// Returns false at an orderly end of the stream.
    fn fill(&mut self) -> io::Result<bool> {
        self.bytes.drain(..std::mem::take(&mut self.taken));
        if self.bytes.len() > HEAD_BYTES {
            return Err(io::Error::other("a line of the response exceeds 300 KiB"));
        }
        let mut buffer = [0; 64 * 1024];
        let count = self.stream.read(&mut buffer).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => cut_short(),
            _ => error,
        })?;
        self.bytes.extend_from_slice(&buffer[..count]);
        Ok(count > 0)
    }
}

impl Read for Response {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(call) = self.call.as_mut().filter(|_| !buffer.is_empty()) else { return Ok(0) };
        let ends_at_close = call.body_mode() == BodyMode::CloseDelimited;
        while ends_at_close || !call.can_proceed() {
            let (used, made) = call.read(self.input.pending(), buffer).map_err(not_http)?;
            self.input.taken += used;
            if made > 0 {
                return Ok(made);
            }
            if used == 0 && !self.input.fill()? {
                return if ends_at_close { Ok(0) } else { Err(cut_short()) };
            }
        }
        Ok(0)
    }
}
