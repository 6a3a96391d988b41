//! Decompresses a tar archive. gzip is built in. For other formats it runs the machine's programs,
//! as GNU tar does.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::process::{Child, ChildStdout, Command, Stdio};

use flate2::bufread::GzDecoder;

const PROGRAMS: [(&[u8], &str); 5] = [
    (b"BZh", "bzip2"),
    (b"\xfd7zXZ\0", "xz"),
    (b"\x28\xb5\x2f\xfd", "zstd"),
    // A skippable frame, with which pzstd starts.
    (b"\x50\x2a\x4d\x18", "zstd"),
    (b"LZIP", "lzip"),
];

/// `None` if `start` is not the magic number of a known compression. If the data is damaged, the
/// reader fails, at the latest at its end.
pub(super) fn open(archive: &File, start: &[u8]) -> io::Result<Option<Box<dyn Read>>> {
    if start.starts_with(b"\x1f\x8b") {
        let decoder = Gzip::new(BufReader::new(archive.try_clone()?));
        return Ok(Some(Box::new(BufReader::new(decoder))));
    }
    let Some(&(_, program)) = PROGRAMS.iter().find(|(mark, _)| start.starts_with(mark)) else {
        return Ok(None);
    };
    let mut command = Command::new(program);
    command.arg("-dc").stdin(archive.try_clone()?).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().map_err(|error| {
        let why = format!("it is compressed with {program}, which the agent cannot run: {error}");
        io::Error::other(why)
    })?;
    let output = child.stdout.take().expect("it was piped");
    Ok(Some(Box::new(BufReader::new(Filter { program, child, output }))))
}

/// Reads every member, and like gzip ignores zeros after the last. `None` at the end.
pub(crate) struct Gzip<R>(Option<GzDecoder<R>>);

impl<R: BufRead> Gzip<R> {
    pub fn new(input: R) -> Self {
        Self(Some(GzDecoder::new(input)))
    }
}

impl<R: BufRead> Read for Gzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = self.0.as_mut().filter(|_| !buffer.is_empty()) {
            let count = member.read(buffer).map_err(|error| match error.kind() {
                ErrorKind::UnexpectedEof => super::truncated(),
                ErrorKind::InvalidInput => super::damaged(&error.to_string()),
                _ => error,
            })?;
            if count > 0 {
                return Ok(count);
            }
            let Some(mut rest) = self.0.take().map(GzDecoder::into_inner) else { break };
            while rest.fill_buf()?.first() == Some(&0) {
                rest.consume(1);
            }
            if !rest.fill_buf()?.is_empty() {
                self.0 = Some(GzDecoder::new(rest));
            }
        }
        Ok(0)
    }
}

struct Filter {
    program: &'static str,
    child: Child,
    output: ChildStdout,
}

impl Read for Filter {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.output.read(buffer)?;
        if count > 0 || buffer.is_empty() {
            return Ok(count);
        }
        let mut text = Vec::new();
        if let Some(mut errors) = self.child.stderr.take() {
            errors.read_to_end(&mut text)?;
        }
        let status = self.child.wait()?;
        if status.success() {
            return Ok(0);
        }
        let text = String::from_utf8_lossy(&text);
        Err(io::Error::other(format!("{} failed ({status}): {text}", self.program)))
    }
}

impl Drop for Filter {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
