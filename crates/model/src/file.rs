//! Files that are put into a task's sandbox before it starts.

use std::sync::Arc;

use crate::{ContentId, Invalid};

/// A file for a task's sandbox. It is fetched and written with the rights of the task's user.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct File {
    /// Where it goes, relative to the sandbox. For an archive, the directory to unpack into, which
    /// may be `.`.
    pub path: String,
    /// Where it comes from.
    pub source: Source,
    /// The SHA-256 that it must have, as 64 hexadecimal digits.
    pub sha256: Option<String>,
    /// Whether it is an archive (tar, compressed tar or zip) to unpack.
    pub unpack: bool,
    /// Whether to make it executable.
    pub executable: bool,
}

/// Where a [`File`] comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// These bytes, which travel with the task.
    Content(Arc<[u8]>),
    /// An absolute path on the agent.
    AgentPath(String),
    /// An `http://` or `https://` address.
    Url(String),
    /// Content that the task's owner has uploaded to the masters.
    Stored(ContentId),
    /// A server's answer to a POST. It must have a status of 2xx.
    Post {
        /// An `http://` or `https://` address.
        url: String,
        /// The body to send.
        json: String,
    },
}

impl File {
    /// A plain file with no checksum.
    pub fn new(path: impl Into<String>, source: Source) -> Self {
        Self { path: path.into(), source, sha256: None, unpack: false, executable: false }
    }

    /// The bytes that travel with the task.
    #[doc(hidden)]
    pub fn content(&self) -> &[u8] {
        match &self.source {
            Source::Content(content) => content,
            Source::AgentPath(_) | Source::Url(_) | Source::Stored(_) => &[],
            Source::Post { json, .. } => json.as_bytes(),
        }
    }

    /// The stored content that it names, if it does.
    pub fn stored(&self) -> Option<ContentId> {
        if let Source::Stored(id) = self.source { Some(id) } else { None }
    }

    /// The key under which a job file lists it.
    pub(crate) fn key(&self) -> &'static str {
        if matches!(self.source, Source::Content(_) | Source::Stored(_)) {
            "files"
        } else {
            "fetch"
        }
    }

    pub(crate) fn texts(&self) -> impl Iterator<Item = &String> {
        let source = match &self.source {
            Source::Content(_) | Source::Stored(_) => None,
            Source::AgentPath(text) | Source::Url(text) | Source::Post { url: text, .. } => {
                Some(text)
            }
        };
        [&self.path].into_iter().chain(source).chain(&self.sha256)
    }

    pub(crate) fn validate(&self) -> Result<(), Invalid> {
        let mut parts = self.path.split('/');
        let names_a_file = parts.clone().next_back().is_some_and(|last| !matches!(last, "" | "."));
        if self.path.starts_with('/')
            || parts.any(|part| part == "..")
            || !(names_a_file || self.unpack)
        {
            let why = "name a path inside the sandbox, with no leading '/' and no '..'";
            return Err(Invalid::value("file path", &self.path, why));
        }
        if let Some(text) = self.texts().find(|text| text.contains(char::is_control)) {
            return Err(Invalid::value("file", text, "it contains a control character"));
        }
        let is_digest =
            |sum: &&String| sum.len() == 64 && sum.bytes().all(|it| it.is_ascii_hexdigit());
        if let Some(sum) = self.sha256.as_ref().filter(|sum| !is_digest(sum)) {
            return Err(Invalid::value("checksum", sum, "a SHA-256 has 64 hexadecimal digits"));
        }
        let is_http = |url: &str| {
            url.split_once("://")
                .is_some_and(|(it, _)| matches!(&*it.to_ascii_lowercase(), "http" | "https"))
        };
        match &self.source {
            Source::AgentPath(path) if !path.starts_with('/') => {
                Err(Invalid::value("file source", path, "a path on the agent starts with '/'"))
            }
            Source::Url(url) | Source::Post { url, .. } if !is_http(url) => Err(Invalid::value(
                "file source",
                url,
                "an address starts with http:// or https://",
            )),
            Source::Stored(id) => match &self.sha256 {
                Some(sum) if !sum.eq_ignore_ascii_case(&id.to_string()) => {
                    Err(Invalid::value("checksum", sum, "the stored content has another"))
                }
                _ => Ok(()),
            },
            Source::Content(_) | Source::AgentPath(_) | Source::Url(_) | Source::Post { .. } => {
                Ok(())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_goes_only_inside_the_sandbox() {
        let check = |path| File::new(path, Source::Content([].into())).validate();
        assert_eq!(check("./bin/a..b"), Ok(()));
        for path in ["", ".", "dir/", "/etc/x", "../x", "a/../../x", "a\n"] {
            assert!(check(path).is_err(), "{path:?}");
        }
    }
}
