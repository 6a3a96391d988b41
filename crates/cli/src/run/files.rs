//! `--file` and `--fetch`: what goes into each task's sandbox.

use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use allot_model::{File, Source, limits};
use anyhow::{Context, bail};

/// Reads `SOURCE[,OPTION]...`.
pub fn fetch(text: &str) -> Result<File, String> {
    let mut parts = text.split(',');
    let place = parts.next().unwrap_or_default();
    let (source, path) = match place.split_once("://") {
        _ if place.starts_with('/') => (Source::AgentPath(place.into()), place),
        Some((_, rest)) => {
            let rest = rest.split(['?', '#']).next().unwrap_or_default();
            (Source::Url(place.into()), rest.split_once('/').map_or("", |(_, path)| path))
        }
        None => {
            return Err("expected an http(s):// address, or a path on the agent that starts with \
                        '/'; --file sends a file from here"
                .into());
        }
    };
    let mut file = File::new("", source);
    let mut name = None;
    for option in parts {
        match (option, option.split_once('=')) {
            ("unpack", _) => file.unpack = true,
            ("executable", _) => file.executable = true,
            (_, Some(("sha256", sum))) => file.sha256 = Some(sum.to_ascii_lowercase()),
            (_, Some(("as", given))) => name = Some(given),
            _ => {
                return Err(format!(
                    "{option:?} is none of sha256=HEX, as=NAME, unpack and executable; in an \
                     address, write a comma as %2C"
                ));
            }
        }
    }
    let default = if file.unpack { Some(".") } else { path.rsplit('/').next() };
    let name = name.or(default).filter(|name| !name.is_empty());
    file.path = name.ok_or("it ends in no file name; give one with ,as=NAME")?.into();
    Ok(file)
}

/// The path in the sandbox that a relative one leads to, unless it leaves it.
fn inside(path: &str) -> Option<String> {
    let parts: Vec<_> = path.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    (!path.starts_with('/') && !parts.contains(&"..")).then(|| parts.join("/"))
}

/// The files of a task. What is sent comes last, so it wins over what an archive holds.
pub struct Sandbox {
    pub files: Vec<File>,
    sent: Vec<String>,
    /// Where the paths of the files to send begin.
    here: PathBuf,
}

impl Sandbox {
    pub fn new(fetched: Vec<File>, here: PathBuf) -> anyhow::Result<Self> {
        let mut sandbox = Self { files: Vec::new(), sent: Vec::new(), here };
        fetched.into_iter().try_for_each(|file| sandbox.add(file))?;
        Ok(sandbox)
    }

    fn has(&self, path: &str) -> bool {
        self.files.iter().any(|file| !file.unpack && inside(&file.path) == inside(path))
    }

    fn add(&mut self, file: File) -> anyhow::Result<()> {
        if !file.unpack && self.has(&file.path) {
            bail!("two files would be {} in the sandbox; rename one, or leave it out", file.path);
        }
        self.files.push(file);
        Ok(())
    }

    /// Whether the program with this relative path may be among the files.
    pub fn may_hold(&self, program: &str) -> bool {
        self.has(program) || self.files.iter().any(|file| file.unpack)
    }

    /// Sends a program that is named as `./PATH`, unless it comes some other way.
    pub fn send_program(&mut self, program: &str) -> anyhow::Result<()> {
        let is_ours = program.starts_with("./") && inside(program).is_some();
        let is_fetched = self.may_hold(program) && !self.here.join(program).exists();
        if !is_ours || self.has(program) || is_fetched {
            return Ok(());
        }
        self.send(program)
    }

    pub fn send(&mut self, path: &str) -> anyhow::Result<()> {
        let name = inside(path).unwrap_or_else(|| path.rsplit('/').next().unwrap_or(path).into());
        let identity = inside(path).unwrap_or_else(|| path.into());
        if self.sent.contains(&identity) {
            return Ok(());
        }
        let cannot_read = || format!("cannot read {path}, to send it along");
        // Before it is opened, since a pipe would block that.
        let metadata = std::fs::metadata(self.here.join(path)).with_context(cannot_read)?;
        if !metadata.is_file() {
            bail!("{path} is not a plain file; name each file, or --fetch an archive with ,unpack");
        }
        let used: usize = self.files.iter().map(|file| file.content().len()).sum();
        let room = limits::PAYLOAD_BYTES - used;
        let mut content = Vec::new();
        let opened = std::fs::File::open(self.here.join(path)).with_context(cannot_read)?;
        opened.take(room as u64 + 1).read_to_end(&mut content).with_context(cannot_read)?;
        if content.len() > room {
            bail!(
                "{path} ({} bytes) takes the files that are sent along past their limit of {} KiB \
                 in all; put it on a web server or on the agents, and use --fetch",
                metadata.len(),
                limits::PAYLOAD_BYTES / 1024
            );
        }
        let mut file = File::new(name, Source::Content(content.into()));
        file.executable = metadata.permissions().mode() & 0o111 != 0;
        self.sent.push(identity);
        self.add(file)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fetched_file_is_named_after_its_source_unless_told_otherwise() {
        for (text, name) in [
            ("https://host/a/b.bin?from=/c#d", Some("b.bin")),
            ("/data/set.csv", Some("set.csv")),
            ("/data/set.tar,unpack", Some(".")),
            ("http://host,as=bin/tool,executable", Some("bin/tool")),
            ("http://host", None),
            ("set.csv", None),
            ("/data/set.csv,sha=1", None),
        ] {
            assert_eq!(fetch(text).ok().map(|file| file.path).as_deref(), name, "{text}");
        }
    }
}
