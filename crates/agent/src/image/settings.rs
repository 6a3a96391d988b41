//! What an operator can set about images.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use allot_model::units::MIB;
use allot_model::{DOCKER_HUB, Invalid, registry_name};
use rustls::pki_types::CertificateDer;

/// How an agent gets images, and how many it keeps.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ImageSettings {
    /// The servers to ask in place of a registry.
    pub mirrors: Mirrors,
    /// A PEM file of CAs to trust for registries, besides the machine's.
    pub ca_file: Option<PathBuf>,
    /// The registries, as `HOST[:PORT]`, that may use plain HTTP. Those on loopback always may.
    pub http_registries: Vec<String>,
    /// Unused images are removed while the cache is larger than this many bytes.
    pub cache_size: u64,
    /// An image is removed when it has not been used for this long.
    pub keep_for: Duration,
    /// The most bytes that the layers of one image may unpack to.
    pub max_size: u64,
}

impl Default for ImageSettings {
    fn default() -> Self {
        Self {
            mirrors: Mirrors::default(),
            ca_file: None,
            http_registries: Vec::new(),
            cache_size: 64 * 1024 * MIB,
            keep_for: Duration::from_secs(7 * 24 * 3600),
            max_size: 32 * 1024 * MIB,
        }
    }
}

/// The servers to ask in place of a registry, in order: `REGISTRY=SERVER,...`. A server is
/// `HOST[:PORT][/PREFIX]`. A registry with mirrors is asked only if it is listed as its own mirror.
#[derive(Clone, Debug, Default)]
pub struct Mirrors(BTreeMap<String, Vec<Server>>);

impl FromStr for Mirrors {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let mut mirrors = Self::default();
        for entry in text.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
            let invalid = |why: &str| Invalid::value("mirror", entry, why);
            let (registry, server) = entry
                .split_once('=')
                .ok_or_else(|| invalid("write REGISTRY=SERVER, as in docker.io=mirror.lan:5000"))?;
            let servers = mirrors.0.entry(registry_name(registry).map_err(invalid)?).or_default();
            servers.push(Server::parse(server).map_err(invalid)?);
        }
        Ok(mirrors)
    }
}

/// A registry, or a mirror of one.
#[derive(Clone, Debug)]
pub(super) struct Server {
    /// `HOST[:PORT]`.
    pub address: String,
    /// Put before each repository's name. It is empty, or ends in `/`.
    pub prefix: String,
    /// Whether plain HTTP is tried if the server does not speak TLS.
    pub allows_http: bool,
}

impl Server {
    fn parse(text: &str) -> Result<Self, &'static str> {
        let plain = text.strip_prefix("http://");
        let rest = plain.or(text.strip_prefix("https://")).unwrap_or(text).trim_end_matches('/');
        let (name, prefix) = match rest.split_once('/') {
            Some((name, prefix)) => (name, format!("{prefix}/")),
            None => (rest, String::new()),
        };
        let server = Self::of(&registry_name(name)?);
        Ok(Self { prefix, allows_http: server.allows_http || plain.is_some(), ..server })
    }

    fn of(registry: &str) -> Self {
        let address = if registry == DOCKER_HUB { "registry-1.docker.io" } else { registry };
        let host = match address.strip_prefix('[') {
            Some(rest) => rest.split(']').next(),
            None => address.split(':').next(),
        };
        let is_loopback = |host: &str| {
            host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
        };
        let allows_http = host.is_some_and(is_loopback);
        Self { address: address.into(), prefix: String::new(), allows_http }
    }
}

impl ImageSettings {
    /// The servers to ask for an image of this registry, in order. There is at least one.
    pub(super) fn servers(&self, registry: &str) -> Vec<Server> {
        let mirrors = self.mirrors.0.get(registry).cloned();
        let mut servers = mirrors.unwrap_or_else(|| vec![Server::of(registry)]);
        for server in &mut servers {
            let is_listed = |listed: &String| listed.eq_ignore_ascii_case(&server.address);
            server.allows_http |= self.http_registries.iter().any(is_listed);
        }
        servers
    }

    /// The certificates in `ca_file`. It is read for each pull, so that it can be replaced.
    pub(super) fn authorities(&self) -> Result<Vec<CertificateDer<'static>>, Invalid> {
        let Some(path) = &self.ca_file else { return Ok(Vec::new()) };
        let found = rustls_native_certs::load_certs_from_paths(Some(path), None);
        if found.certs.is_empty() {
            let why = found.errors.first().map(ToString::to_string);
            let why = why.unwrap_or("it holds no certificate in PEM".into());
            return Err(Invalid::value("--registry-ca-file", &path.to_string_lossy(), why));
        }
        Ok(found.certs)
    }

    /// Finds the mistakes that would otherwise show only at the first pull.
    pub fn check(&self) -> Result<(), Invalid> {
        for name in &self.http_registries {
            registry_name(name).map_err(|why| Invalid::value("--http-registries", name, why))?;
        }
        self.authorities().map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mirrors_replace_a_registry_and_only_loopback_or_listed_servers_may_use_http() {
        let settings = ImageSettings {
            mirrors: "docker.io=http://a.lan/hub/, docker.io=b.lan:5000, docker.io=docker.io"
                .parse()
                .unwrap(),
            http_registries: vec!["c.lan:80".into()],
            ..ImageSettings::default()
        };
        let servers = |registry| {
            let show = |it: &Server| format!("{}/{} {}", it.address, it.prefix, it.allows_http);
            Vec::from_iter(settings.servers(registry).iter().map(show))
        };
        let hub = ["a.lan/hub/ true", "b.lan:5000/ false", "registry-1.docker.io/ false"];
        assert_eq!(servers("docker.io"), hub);
        for name in ["c.lan:80", "localhost:1", "127.0.0.2", "[::1]:1"] {
            assert_eq!(servers(name), [format!("{name}/ true")]);
        }
        assert_eq!(servers("c.lan"), ["c.lan/ false"]);
        assert!("a.lan".parse::<Mirrors>().is_err());
    }
}
