//! The files for a task's sandbox: those that the client sends, and those that the agent fetches.

use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use allot_model::{Command, File, Invalid, Source, limits};

use super::values::SHELL;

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

/// A relative path in its plain form: `./a//b` is `a/b`. `None` if it could leave the sandbox.
fn inside(path: &str) -> Option<String> {
    let parts: Vec<_> = path.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    (!path.starts_with('/') && !parts.contains(&"..")).then(|| parts.join("/"))
}

fn contains(files: &[File], path: &str) -> bool {
    files.iter().any(|file| !file.unpack && inside(&file.path) == inside(path))
}

/// What an archive holds is unknown until the agent unpacks it.
fn may_contain(files: &[File], path: &str) -> bool {
    contains(files, path) || files.iter().any(|file| file.unpack)
}

/// Whether the program has a relative path, such as `bin/tool`, and no file could provide it.
pub fn program_is_missing(command: &Command, files: &[File]) -> bool {
    let is_relative = |program: &&String| program.contains('/') && !program.starts_with('/');
    let program = command.argv.first().filter(is_relative);
    command.cwd.is_none() && program.is_some_and(|program| !may_contain(files, program))
}

/// The files of a task. Those that are sent come last, so they replace what an archive holds. Their
/// paths start at `directory`.
///
/// With an image, a program such as `./run.sh` is taken to be the image's unless it exists here. If
/// it does, it is sent, and the command starts in the sandbox.
pub fn gather(
    fetched: impl IntoIterator<Item = File>,
    sent: &[String],
    command: &mut Command,
    has_image: bool,
    directory: &Path,
) -> Result<Vec<File>, Invalid> {
    let mut sandbox = Sandbox { files: Vec::new(), sent: Vec::new(), directory };
    for file in fetched {
        sandbox.add(file).map_err(|why| why.about("fetch"))?;
    }
    for path in sent {
        sandbox.send(path).map_err(|why| why.about("files"))?;
    }
    let program = first_word(&command.argv);
    let is_here = program.starts_with("./") && directory.join(program).is_file();
    if command.cwd.is_none() && (is_here || !has_image) {
        sandbox.send_programs(&command.argv).map_err(|why| why.about("command"))?;
        command.cwd = has_image.then(|| ".".into());
    }
    Ok(sandbox.files)
}

/// The command's program. For a line for the shell, that is the line's first word.
fn first_word(argv: &[String]) -> &str {
    match argv {
        [shell, flag, line] if shell == SHELL && flag == "-c" => {
            line.split_whitespace().next().unwrap_or_default()
        }
        [program, ..] => program,
        [] => "",
    }
}

struct Sandbox<'a> {
    files: Vec<File>,
    /// The paths that have been read, so that naming a file twice is harmless.
    sent: Vec<String>,
    directory: &'a Path,
}

impl Sandbox<'_> {
    fn add(&mut self, file: File) -> Result<(), Invalid> {
        if !file.unpack && contains(&self.files, &file.path) {
            return Err(Invalid::new(format!(
                "two files would be {} in the sandbox; rename one, or leave it out",
                file.path
            )));
        }
        self.files.push(file);
        Ok(())
    }

    fn send_programs(&mut self, argv: &[String]) -> Result<(), Invalid> {
        let word = first_word(argv);
        // A line for the shell is not parsed, so a word that names no file here is left to it.
        let is_in_line = argv.first().is_some_and(|program| program != word);
        if is_in_line && (!self.directory.join(word).is_file() || may_contain(&self.files, word)) {
            return Ok(());
        }
        self.send_program(word)
    }

    /// Sends a program that is named as `./PATH`, unless another file provides it.
    fn send_program(&mut self, program: &str) -> Result<(), Invalid> {
        let is_local = program.starts_with("./") && inside(program).is_some();
        let is_fetched =
            may_contain(&self.files, program) && !self.directory.join(program).exists();
        if !is_local || contains(&self.files, program) || is_fetched {
            return Ok(());
        }
        self.send(program)
    }

    fn send(&mut self, path: &str) -> Result<(), Invalid> {
        let name = inside(path).unwrap_or_else(|| path.rsplit('/').next().unwrap_or(path).into());
        let identity = inside(path).unwrap_or_else(|| path.into());
        if self.sent.contains(&identity) {
            return Ok(());
        }
        let cannot_read =
            |why| Invalid::new(format!("cannot read {path}, to send it along: {why}"));
        // Checked before opening it, because opening a pipe would block.
        let metadata = std::fs::metadata(self.directory.join(path)).map_err(cannot_read)?;
        if !metadata.is_file() {
            return Err(Invalid::new(format!(
                "{path} is not a plain file; name each file, or --fetch an archive with ,unpack"
            )));
        }
        let used: usize = self.files.iter().map(|file| file.content().len()).sum();
        let bytes_left = limits::PAYLOAD_BYTES - used;
        let mut content = Vec::new();
        let opened = std::fs::File::open(self.directory.join(path)).map_err(cannot_read)?;
        opened.take(bytes_left as u64 + 1).read_to_end(&mut content).map_err(cannot_read)?;
        if content.len() > bytes_left {
            return Err(Invalid::new(format!(
                "{path} ({} bytes) takes the files that are sent along past their limit of {} KiB \
                 in all; put it on a web server or on the agents, and use --fetch",
                metadata.len(),
                limits::PAYLOAD_BYTES / 1024
            )));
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
    fn a_local_program_is_sent_whether_the_command_is_a_list_or_a_line() {
        let sent = |argv: &[&str]| {
            let here = Path::new(env!("CARGO_MANIFEST_DIR"));
            let files =
                gather([], &[], &mut Command::new(argv.iter().copied()), false, here).unwrap();
            files.into_iter().map(|file| file.path).collect::<Vec<_>>()
        };
        assert_eq!(sent(&["./Cargo.toml", "x"]), ["Cargo.toml"]);
        assert_eq!(sent(&[SHELL, "-c", "./Cargo.toml x | wc"]), ["Cargo.toml"]);
        assert_eq!(sent(&[SHELL, "-c", "./$PROGRAM"]), [""; 0]);
        assert_eq!(sent(&[SHELL, "-c", "Cargo.toml"]), [""; 0]);
    }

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
