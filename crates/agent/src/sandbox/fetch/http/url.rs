//! Parses URLs as curl does: by RFC 3986, and not by the rules of browsers.

use std::net::{IpAddr, Ipv6Addr};

use base64::Engine;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};

/// The characters that must be percent-encoded in a request line, besides non-ASCII bytes.
const UNSAFE: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scheme {
    Http,
    Https,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Login {
    pub user: Vec<u8>,
    pub password: Vec<u8>,
}

impl Login {
    /// The value of an `Authorization` header.
    pub fn basic(&self) -> String {
        let pair = [&self.user[..], b":", &self.password].concat();
        format!("Basic {}", base64::prelude::BASE64_STANDARD.encode(pair))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Endpoint {
    /// An IPv6 address has no brackets here.
    pub host: String,
    pub port: u16,
}

impl Endpoint {
    /// Reads `[USER[:PASSWORD]@]HOST[:PORT]`.
    pub fn parse(
        authority: &str,
        default_port: u16,
    ) -> Result<(Self, Option<Login>), &'static str> {
        let (login, place) = match authority.rsplit_once('@') {
            Some((login, place)) => (Some(login), place),
            None => (None, authority),
        };
        let login = login.map(|login| {
            let (user, password) = login.split_once(':').unwrap_or((login, ""));
            let decode = |text| percent_decode_str(text).collect();
            Login { user: decode(user), password: decode(password) }
        });
        let (host, port) = if let Some(rest) = place.strip_prefix('[') {
            let (host, rest) = rest.split_once(']').ok_or("its IPv6 address lacks a ']'")?;
            host.parse::<Ipv6Addr>().map_err(|_| "the text in brackets is not an IPv6 address")?;
            let port = rest.strip_prefix(':').or(rest.is_empty().then_some(""));
            (host.to_string(), port.ok_or("only a port may follow an IPv6 address")?)
        } else {
            let (host, port) = place.split_once(':').unwrap_or((place, ""));
            (host_name(host)?, port)
        };
        let bad_port = "its port is not a number up to 65535; in a password, write '/' as %2F";
        let port =
            if port.is_empty() { default_port } else { port.parse().map_err(|_| bad_port)? };
        Ok((Self { host, port }, login))
    }

    pub fn is_loopback(&self) -> bool {
        self.host.eq_ignore_ascii_case("localhost") || self.ip().is_some_and(|ip| ip.is_loopback())
    }

    pub fn ip(&self) -> Option<IpAddr> {
        self.host.parse().ok()
    }
}

impl std::fmt::Display for Endpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

fn host_name(text: &str) -> Result<String, &'static str> {
    let host = percent_decode_str(text).decode_utf8_lossy();
    if host.is_empty() {
        Err("it names no host")
    } else if !host.is_ascii() {
        Err("its host is not ASCII; write it in Punycode (xn--...)")
    } else if !host.bytes().all(|it| it.is_ascii_alphanumeric() || b"-._~".contains(&it)) {
        Err("its host has a character that is not allowed")
    } else {
        Ok(host.into_owned())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Url {
    pub scheme: Scheme,
    pub login: Option<Login>,
    pub endpoint: Endpoint,
    path: String,
    /// Empty, or with its `?`.
    query: String,
}

impl Url {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        if text.contains(' ') {
            return Err("it contains a space; write that as %20");
        }
        let (scheme, rest) =
            text.split_once("://").ok_or("it does not start with http:// or https://")?;
        let (scheme, default_port) = match &*scheme.to_ascii_lowercase() {
            "http" => (Scheme::Http, 80),
            "https" => (Scheme::Https, 443),
            _ => return Err("it does not start with http:// or https://"),
        };
        let (authority, rest) = split_before(rest, &['/', '?', '#']);
        let (endpoint, login) = Endpoint::parse(authority, default_port)?;
        let rest = percent_encode(split_before(rest, &['#']).0.as_bytes(), UNSAFE).to_string();
        let (path, query) = split_before(&rest, &['?']);
        Ok(Self { scheme, login, endpoint, path: without_dots(path), query: query.into() })
    }

    /// Resolves a `Location` header. The login is kept only if the header names no host.
    pub fn join(&self, location: &[u8]) -> Result<Self, &'static str> {
        // Servers send spaces and raw bytes, which curl encodes.
        let location = percent_encode(location.trim_ascii(), UNSAFE).to_string();
        let location = split_before(&location, &['#']).0;
        let (start, rest) = split_before(location, &[':', '/', '?']);
        if rest.starts_with(":/") && !start.is_empty() {
            return Self::parse(location);
        }
        if location.starts_with("//") {
            return Self::parse(&format!("{}:{location}", self.scheme_name()));
        }
        let (path, query) = split_before(location, &['?']);
        let path = if path.is_empty() {
            self.path.clone()
        } else if path.starts_with('/') {
            without_dots(path)
        } else {
            let directory = self.path.rsplit_once('/').map_or("", |(directory, _)| directory);
            without_dots(&format!("{directory}/{path}"))
        };
        let query = if location.is_empty() { &self.query } else { query };
        Ok(Self { path, query: query.into(), ..self.clone() })
    }

    /// What must be the same for a password to be sent again.
    pub fn origin(&self) -> (Scheme, String, u16) {
        (self.scheme, self.endpoint.host.to_ascii_lowercase(), self.endpoint.port)
    }

    /// The whole URL without its user and password.
    pub fn without_login(&self) -> String {
        format!("{}://{}{}{}", self.scheme_name(), self.endpoint, self.path, self.query)
    }

    fn scheme_name(&self) -> &'static str {
        match self.scheme {
            Scheme::Http => "http",
            Scheme::Https => "https",
        }
    }
}

pub(super) fn split_before<'a>(text: &'a str, marks: &[char]) -> (&'a str, &'a str) {
    text.split_at(text.find(marks).unwrap_or(text.len()))
}

/// Resolves `.` and `..` in a path that is empty or starts with `/`.
fn without_dots(path: &str) -> String {
    let mut kept = Vec::new();
    let mut segments = path.split('/').skip(1).peekable();
    while let Some(segment) = segments.next() {
        if segment == ".." {
            kept.pop();
        }
        if !matches!(segment, "." | "..") {
            kept.push(segment);
        } else if segments.peek().is_none() {
            kept.push("");
        }
    }
    format!("/{}", kept.join("/"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locations_resolve_as_in_rfc_3986() {
        let base = Url::parse("http://a/b/c/d;p?q").unwrap();
        for (location, expected) in [
            ("g", "a:80/b/c/g"),
            ("g/", "a:80/b/c/g/"),
            ("//g", "g:80/"),
            ("?y", "a:80/b/c/d;p?y"),
            ("#s", "a:80/b/c/d;p?q"),
            ("..", "a:80/b/"),
            ("../../../g", "a:80/g"),
            ("g?y/../x", "a:80/b/c/g?y/../x"),
            ("/x?to=http://e/", "a:80/x?to=http://e/"),
            ("HTTP://[::1]:8/a b#c", "[::1]:8/a%20b"),
        ] {
            let joined = base.join(location.as_bytes()).unwrap();
            assert_eq!(joined.without_login(), format!("http://{expected}"), "{location}");
        }
        assert!(base.join(b"file:///etc/passwd").is_err());
    }

    #[test]
    fn a_login_is_decoded() {
        let login = Url::parse("http://me:p%40ss:%2f+@host").unwrap().login.unwrap();
        assert_eq!((&login.user[..], &login.password[..]), (&b"me"[..], &b"p@ss:/+"[..]));
    }
}
