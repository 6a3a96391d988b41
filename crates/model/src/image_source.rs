//! Parses an image's reference: a name in a registry, as Docker reads it, or an archive.

use std::str::FromStr;

use crate::Invalid;

/// The registry of a name that has none.
pub const DOCKER_HUB: &str = "docker.io";
const NAME_BYTES: usize = 255;
const TAG_BYTES: usize = 128;

/// Where an image comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum ImageSource {
    /// `registry` is `HOST[:PORT]`. A digest takes precedence over the tag.
    Registry { registry: String, repository: String, tag: String, digest: Option<String> },
    /// A tar file on the agent. `name` chooses one of several images in it.
    Archive { format: ArchiveFormat, path: String, name: Option<String> },
}

/// The layout of an image's archive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ArchiveFormat {
    /// An OCI image layout.
    Oci,
    /// What `docker save` writes.
    Docker,
}

impl FromStr for ImageSource {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let parsed = match text.split_once(':') {
            Some(("oci-archive", rest)) => archive(ArchiveFormat::Oci, rest),
            Some(("docker-archive", rest)) => archive(ArchiveFormat::Docker, rest),
            _ => in_registry(text.strip_prefix("docker://").unwrap_or(text)),
        };
        parsed.map_err(|why| Invalid::value("image", text, why))
    }
}

/// Accepts `sha256:` and 64 hex digits.
pub fn check_digest(text: &str) -> Result<(), &'static str> {
    let is_hex = |byte: u8| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
    match text.strip_prefix("sha256:") {
        Some(hex) if hex.len() == 64 && hex.bytes().all(is_hex) => Ok(()),
        _ => Err("a digest is 'sha256:' and 64 hex digits in lower case"),
    }
}

/// Checks a registry's `HOST[:PORT]`, and returns the one spelling under which it is known.
pub fn registry_name(text: &str) -> Result<String, &'static str> {
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if !text.ends_with(']') => (host, Some(port)),
        _ => (text, None),
    };
    let is_label = |label: &str| {
        !label.is_empty() && label.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'-')
    };
    let is_host = match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(address) => address.parse::<std::net::Ipv6Addr>().is_ok(),
        None => host.split('.').all(is_label),
    };
    if !is_host || port.is_some_and(|port| port.parse::<u16>().is_err()) {
        return Err("a registry is HOST or HOST:PORT");
    }
    Ok(match text.to_ascii_lowercase().as_str() {
        "index.docker.io" | "registry-1.docker.io" => DOCKER_HUB.into(),
        name => name.into(),
    })
}

fn archive(format: ArchiveFormat, text: &str) -> Result<ImageSource, &'static str> {
    let (path, name) = text.split_once(':').unwrap_or((text, ""));
    if !path.starts_with('/') {
        return Err("the archive is read on the agent, so its path must start with '/'");
    }
    let name = Some(name.to_string()).filter(|name| !name.is_empty());
    Ok(ImageSource::Archive { format, path: path.into(), name })
}

fn in_registry(text: &str) -> Result<ImageSource, &'static str> {
    if text.contains("://") {
        return Err("leave out the scheme, as in registry.example.com/team/app:1.2");
    }
    if text.starts_with(['/', '.']) {
        return Err("for a file, write oci-archive:/PATH or docker-archive:/PATH");
    }
    let (rest, digest) = match text.split_once('@') {
        Some((rest, digest)) => check_digest(digest).map(|()| (rest, Some(digest.into())))?,
        None => (text, None),
    };
    let (name, tag) = match rest.rsplit_once(':') {
        Some((name, tag)) if !tag.contains('/') => (name, tag),
        _ => (rest, "latest"),
    };
    let (registry, path) = match name.split_once('/') {
        Some((first, path)) if first.contains(['.', ':']) || first == "localhost" => {
            (registry_name(first)?, path)
        }
        _ => (DOCKER_HUB.into(), name),
    };
    if name.len() > NAME_BYTES || !path.split('/').all(is_path_component) {
        return Err("a name has up to 255 lower-case letters, digits and separators ('.', '_', \
                    '-', '/'), as in registry.example.com/team/app:1.2");
    }
    let is_plain = tag.bytes().all(|it| it.is_ascii_alphanumeric() || b"._-".contains(&it));
    if !is_plain || !(1..=TAG_BYTES).contains(&tag.len()) || tag.starts_with(['.', '-']) {
        return Err("a tag has 1 to 128 letters, digits, '_', '.' and '-', and starts with \
                    neither '.' nor '-'");
    }
    let is_official = registry == DOCKER_HUB && !path.contains('/');
    let repository = if is_official { format!("library/{path}") } else { path.into() };
    Ok(ImageSource::Registry { registry, repository, tag: tag.into(), digest })
}

fn is_path_component(text: &str) -> bool {
    let is_word = |it: char| it.is_ascii_lowercase() || it.is_ascii_digit();
    let is_separator = |it: &str| matches!(it, "." | "_" | "__") || it.bytes().all(|it| it == b'-');
    text.starts_with(is_word) && text.ends_with(is_word) && text.split(is_word).all(is_separator)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_read_as_in_docker() {
        for (text, expected) in [
            ("redis", "docker.io library/redis latest"),
            ("redis:7.2", "docker.io library/redis 7.2"),
            ("index.docker.io/redis", "docker.io library/redis latest"),
            ("docker://bitnami/redis:7", "docker.io bitnami/redis 7"),
            ("localhost/a", "localhost a latest"),
            ("localhost:5000", "docker.io library/localhost 5000"),
            ("Reg.example:5000/a/b__c--d", "reg.example:5000 a/b__c--d latest"),
            ("[::1]:5000/a:V_1", "[::1]:5000 a V_1"),
        ] {
            let Ok(ImageSource::Registry { registry, repository, tag, .. }) = text.parse() else {
                panic!("{text} is refused")
            };
            assert_eq!(format!("{registry} {repository} {tag}"), expected);
        }
    }

    #[test]
    fn a_malformed_name_is_refused_with_its_cause() {
        for (text, cause) in [
            ("Redis", "lower-case"),
            ("a.b/../c", "lower-case"),
            ("a.b/c?d", "lower-case"),
            ("", "lower-case"),
            ("redis:", "a tag has"),
            ("redis@sha256:12", "64 hex digits"),
            ("a.b:port/c", "HOST:PORT"),
            ("https://a.b/c", "scheme"),
            ("./app.tar", "oci-archive:/PATH"),
            ("oci-archive:app.tar", "must start with '/'"),
        ] {
            let error = text.parse::<ImageSource>().unwrap_err().to_string();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
