//! What is left out of a directory that is sent: a few names, and the patterns in `.allotignore`.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

pub(super) const FILE: &str = ".allotignore";
/// These change without any change to the work.
const ALWAYS: [&str; 2] = [".git", "__pycache__"];
const MAX_BYTES: u64 = 64 * 1024;

/// The patterns are those of `.gitignore`, without `!`, `[]` and any `**` but a leading one.
pub(super) struct Ignore(Vec<Pattern>);

struct Pattern {
    /// One for each of the last names of a path.
    names: Vec<String>,
    /// Whether those must be all its names.
    is_anchored: bool,
    is_for_directories: bool,
}

impl Ignore {
    pub fn of(directory: &Path) -> io::Result<Self> {
        let path = directory.join(FILE);
        let text = match fs::metadata(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(String::new()),
            Ok(found) if !found.is_file() || found.len() > MAX_BYTES => {
                Err(io::Error::other("it must be a plain file of at most 64 KiB"))
            }
            _ => fs::read_to_string(&path),
        };
        let read = text.and_then(|text| Self::parse(&text));
        read.map_err(|why| io::Error::other(format!("{FILE}: {why}")))
    }

    fn parse(text: &str) -> io::Result<Self> {
        let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
        let lines = lines.filter(|line| !line.is_empty() && !line.starts_with('#'));
        ALWAYS.into_iter().chain(lines).map(Pattern::parse).collect::<Result<_, _>>().map(Self)
    }

    /// `path` is relative to the directory.
    pub fn matches(&self, path: &Path, is_directory: bool) -> bool {
        let count = path.iter().count();
        self.0.iter().any(|pattern| {
            let mut pairs = pattern.names.iter().rev().zip(path.iter().rev());
            (is_directory || !pattern.is_for_directories)
                && (count == pattern.names.len()
                    || (count > pattern.names.len() && !pattern.is_anchored))
                && pairs.all(|(wanted, name)| is_match(wanted.as_bytes(), name.as_bytes()))
        })
    }
}

impl Pattern {
    fn parse(line: &str) -> io::Result<Self> {
        let anywhere = line.strip_prefix("**/");
        let rest = anywhere.unwrap_or(line);
        let names = rest.split('/').filter(|name| !matches!(*name, "" | "."));
        let names = Vec::from_iter(names.map(String::from));
        if names.is_empty() || rest.starts_with('!') || rest.contains("**") || rest.contains('[') {
            let why = "a pattern is a name or a path, in which only * and ? are wildcards";
            return Err(io::Error::other(format!("cannot use {line:?}: {why}")));
        }
        let is_anchored = anywhere.is_none() && rest.trim_end_matches('/').contains('/');
        Ok(Self { names, is_anchored, is_for_directories: rest.ends_with('/') })
    }
}

/// On a mismatch only the latest `*` takes one more byte, so the time is at worst quadratic.
fn is_match(mut pattern: &[u8], mut name: &[u8]) -> bool {
    let mut after_star: Option<(&[u8], &[u8])> = None;
    loop {
        (pattern, name) = match (pattern, name, after_star) {
            ([], [], _) => return true,
            ([b'*', rest @ ..], _, _) => *after_star.insert((rest, name)),
            ([wanted, rest @ ..], [found, more @ ..], _) if wanted == found || *wanted == b'?' => {
                (rest, more)
            }
            (_, _, Some((rest, [_, more @ ..]))) => *after_star.insert((rest, more)),
            _ => return false,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_mean_what_they_do_for_git() {
        let ignore = Ignore::parse("# note\r\n*.o?t\r\nlogs/\n/top\nsrc/*.o\n**/a/b\n").unwrap();
        for (path, is_directory, expected) in [
            ("x/.git", false, true),
            ("x/y.z.out", false, true),
            ("y.outs", false, false),
            ("x/logs", true, true),
            ("x/logs", false, false),
            ("top", false, true),
            ("x/top", false, false),
            ("src/m.o", false, true),
            ("src/x/m.o", false, false),
            ("x/a/b", false, true),
            ("b", false, false),
        ] {
            assert_eq!(ignore.matches(path.as_ref(), is_directory), expected, "{path}");
        }
        for bad in ["!keep", "a/**/b", "*.[oa]", "/"] {
            assert!(Ignore::parse(bad).is_err(), "{bad}");
        }
    }
}
