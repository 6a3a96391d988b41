//! The files for a task's sandbox: those that the client sends, and those that the agent fetches.

use std::fs::{self, Metadata};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use allot_model::{Command, File, Invalid, Source, limits};

use super::content;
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
pub(super) fn inside(path: &str) -> Option<String> {
    let parts: Vec<_> = path.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    (!path.starts_with('/') && !parts.contains(&"..")).then(|| parts.join("/"))
}

fn contains(files: &[File], path: &str) -> bool {
    files.iter().any(|file| !file.unpack && inside(&file.path) == inside(path))
}

/// Whether it is an archive or a directory, at or above this path.
fn is_above(file: &File, path: &str) -> bool {
    let paths = inside(&file.path).zip(inside(path));
    file.unpack && paths.is_some_and(|(above, path)| Path::new(&path).starts_with(above))
}

/// What an archive holds is unknown until the agent unpacks it.
pub(super) fn may_contain(files: &[File], path: &str) -> bool {
    contains(files, path) || files.iter().any(|file| is_above(file, path))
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
///
/// At most `inline_bytes` travel with the task.
pub fn gather(
    fetched: impl IntoIterator<Item = File>,
    sent: &[String],
    command: &mut Command,
    has_image: bool,
    directory: &Path,
    inline_bytes: usize,
) -> Result<Vec<File>, Invalid> {
    let mut sandbox = Sandbox { files: Vec::new(), sent: Vec::new(), directory };
    for file in fetched {
        sandbox.add(file).map_err(|why| why.about("fetch"))?;
    }
    for path in sent {
        sandbox.send(path).map_err(|why| why.about("files"))?;
    }
    let program = first_word(&command.argv);
    let is_sent = program.contains('/') && sandbox.has_in_directory(program);
    let is_here = (is_sent || program.starts_with("./")) && directory.join(program).is_file();
    if command.cwd.is_none() && (is_here || !has_image) {
        sandbox.send_programs(&command.argv).map_err(|why| why.about("command"))?;
        command.cwd = has_image.then(|| ".".into());
    }
    sandbox.read(inline_bytes as u64).map_err(|why| why.about("files"))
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
    sent: Vec<Sent>,
    directory: &'a Path,
}

/// A file or directory to send. Its place among the files holds nothing until it is read.
struct Sent {
    index: usize,
    /// In its plain form, so that naming a file twice is harmless.
    path: String,
    metadata: Metadata,
}

fn cannot_read(path: &str) -> impl Fn(std::io::Error) -> Invalid {
    move |why| Invalid::new(format!("cannot read {path}, to send it along: {why}"))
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

    /// Whether the path is in a directory that is sent, and so arrives as it is, even as a link.
    fn has_in_directory(&self, path: &str) -> bool {
        let mut in_place = self.sent.iter().filter(|sent| inside(&sent.path).is_some());
        in_place.any(|sent| is_above(&self.files[sent.index], path))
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
        let is_sent = contains(&self.files, program) || self.has_in_directory(program);
        if !is_local || is_sent || is_fetched {
            return Ok(());
        }
        self.send(program)
    }

    fn send(&mut self, given: &str) -> Result<(), Invalid> {
        if given.is_empty() {
            return Err(Invalid::new("the path of a file to send is empty; . is this directory"));
        }
        let kept = inside(given).map(|path| if path.is_empty() { ".".into() } else { path });
        let path = kept.clone().unwrap_or_else(|| given.into());
        if self.sent.iter().any(|sent| sent.path == path) {
            return Ok(());
        }
        let here = self.directory.join(given);
        // Checked before opening it, because opening a pipe would block.
        let metadata = fs::metadata(&here).map_err(cannot_read(given))?;
        if !metadata.is_file() && !metadata.is_dir() {
            return Err(Invalid::new(format!("{given} is neither a plain file nor a directory")));
        }
        let name_of = |path: &Path| Some(path.file_name()?.to_string_lossy().into_owned());
        let name = kept.or_else(|| name_of(&here)).or_else(|| name_of(&here.canonicalize().ok()?));
        let name =
            name.ok_or_else(|| Invalid::new(format!("{given} has no name to send it by")))?;
        let mut file = File::new(name, Source::Content([].into()));
        file.unpack = metadata.is_dir();
        file.executable = metadata.is_file() && metadata.permissions().mode() & 0o111 != 0;
        self.sent.push(Sent { index: self.files.len(), path, metadata });
        self.add(file)
    }

    /// Plain files that together fit travel with the task, which agents of any release can then run.
    /// Otherwise all but the smallest are hashed, to be stored by the masters.
    fn read(mut self, most: u64) -> Result<Vec<File>, Invalid> {
        Invalid::unless_within("files", self.sent.len(), limits::FILES)?;
        let size = |it: &Sent| if it.metadata.is_file() { it.metadata.len() } else { u64::MAX };
        let total = self.sent.iter().map(size).fold(0, u64::saturating_add);
        let small = most / limits::FILES as u64;
        for sent in &self.sent {
            let here = self.directory.join(&sent.path);
            self.files[sent.index].source = if total <= most || size(sent) <= small {
                let mut bytes = Vec::new();
                let read =
                    fs::File::open(here).and_then(|it| it.take(most + 1).read_to_end(&mut bytes));
                read.map_err(cannot_read(&sent.path))?;
                Source::Content(bytes.into())
            } else {
                Source::Stored(content::read(&here)?.id())
            };
        }
        Ok(self.files)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_local_program_is_sent_whether_the_command_is_a_list_or_a_line() {
        let sent = |argv: &[&str]| {
            let here = Path::new(env!("CARGO_MANIFEST_DIR"));
            let files = gather(
                [],
                &[],
                &mut Command::new(argv.iter().copied()),
                false,
                here,
                limits::PAYLOAD_BYTES,
            )
            .unwrap();
            files.into_iter().map(|file| file.path).collect::<Vec<_>>()
        };
        assert_eq!(sent(&["./Cargo.toml", "x"]), ["Cargo.toml"]);
        assert_eq!(sent(&[SHELL, "-c", "./Cargo.toml x | wc"]), ["Cargo.toml"]);
        assert_eq!(sent(&[SHELL, "-c", "./$PROGRAM"]), [""; 0]);
        assert_eq!(sent(&[SHELL, "-c", "Cargo.toml"]), [""; 0]);
    }

    #[test]
    fn small_files_travel_with_the_task_and_the_rest_by_hash() {
        let here = tempfile::tempdir().unwrap();
        fs::create_dir_all(here.path().join("env/bin")).unwrap();
        for (name, size) in [("tiny", 10), ("small", 200_000), ("more", 99_000), ("env/bin/py", 1)]
        {
            fs::write(here.path().join(name), vec![0; size]).unwrap();
        }
        let stored = |paths: &[&str], program: &str| {
            let paths = Vec::from_iter(paths.iter().map(ToString::to_string));
            let files = gather(
                [],
                &paths,
                &mut Command::new([program]),
                false,
                here.path(),
                limits::PAYLOAD_BYTES,
            );
            let files = files.unwrap().into_iter();
            Vec::from_iter(files.map(|it| format!("{} {}", it.path, it.stored().is_some())))
        };
        assert_eq!(stored(&["small"], "./tiny"), ["small false", "tiny false"]);
        assert_eq!(stored(&["small", "more"], "./tiny"), ["small true", "more true", "tiny false"]);
        assert_eq!(stored(&["env/", "./env"], "./env/bin/py"), ["env true"]);
        assert_eq!(stored(&["./"], "./tiny"), [". true"]);
        assert_eq!(stored(&["env/bin/.."], "true"), ["env true"]);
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
