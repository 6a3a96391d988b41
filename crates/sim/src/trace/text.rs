//! Turns a file into text with one kind of line end.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

use super::error::Fault;
use super::limits::{FILE_BYTES, LINE_BYTES};

/// Reads UTF-8, or UTF-16 with a byte-order mark. Every line of the result ends with `\n`.
pub(super) fn read(path: &Path) -> Result<String, Fault> {
    let unreadable = |error| Fault::new(format!("cannot read it: {error}"));
    let too_large = || Fault::new(format!("it is above the limit of {} GiB", FILE_BYTES >> 30));
    let file = File::open(path).map_err(unreadable)?;
    if file.metadata().map_err(unreadable)?.len() > FILE_BYTES {
        return Err(too_large());
    }
    let mut decoded = DecodeReaderBytesBuilder::new().strip_bom(true).build(file);
    let mut bytes = Vec::new();
    decoded.by_ref().take(4096).read_to_end(&mut bytes).map_err(unreadable)?;
    if bytes.contains(&0) {
        return Err(Fault::new(
            "it is not text in UTF-8, or in UTF-16 with a byte-order mark; unpack an archive, and \
             save a spreadsheet as CSV",
        ));
    }
    decoded.take(FILE_BYTES).read_to_end(&mut bytes).map_err(unreadable)?;
    if bytes.len() as u64 > FILE_BYTES {
        return Err(too_large());
    }
    // Only labels and unused columns may be other than ASCII, so a stray byte changes no result.
    let mut text = String::from_utf8(bytes)
        .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned());
    if text.contains('\r') {
        text = text.replace("\r\n", "\n").replace('\r', "\n");
    }
    // Files that were joined have their marks in the middle.
    if text.contains('\u{feff}') {
        text = text.replace('\u{feff}', "");
    }
    // DOS ends a file with Ctrl-Z.
    text.truncate(text.trim_end_matches(['\u{1a}', '\n']).len());
    if text.trim_start().is_empty() {
        return Err(Fault::new("it is empty"));
    }
    text.push('\n');
    Ok(text)
}

pub(super) fn lines(text: &str) -> impl Iterator<Item = (u64, &str)> {
    (1..).zip(text.split_terminator('\n'))
}

pub(super) fn check_line_lengths(text: &str) -> Result<(), Fault> {
    match lines(text).find(|(_, line)| line.len() > LINE_BYTES) {
        None => Ok(()),
        Some((number, line)) => {
            let why = format!("expected a line of at most {LINE_BYTES} bytes");
            Err(Fault::found(line, why).on_line(number))
        }
    }
}
