//! How a program fails: one line on stderr, and an exit code.

use std::io::{self, Write};
use std::process::ExitCode;

use clap::error::{ContextKind, ErrorKind};

/// The exit code for a bad flag, variable or configuration file, and for an agent that is gone.
pub const USAGE: u8 = 2;

/// Makes anyone's text safe for one line of a terminal.
pub fn escaped(text: &str) -> String {
    let is_bidi = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || is_bidi(c) {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}

/// Prints the error and gives `code`.
pub fn report(error: &anyhow::Error, code: u8) -> ExitCode {
    crate::logging::end_with(|| drop(writeln!(io::stderr(), "error: {}", one_line(error))));
    ExitCode::from(code)
}

/// Leaves out a cause that its error has already quoted.
pub fn one_line(error: &anyhow::Error) -> String {
    let mut line = error.to_string();
    for cause in error.chain().skip(1).map(ToString::to_string) {
        if !line.contains(&cause) {
            line = format!("{line}: {cause}");
        }
    }
    escaped(&line)
}

/// Turns clap's paragraphs into one line. Help and the version are printed, and end the process.
pub fn usage_error(error: clap::Error) -> anyhow::Error {
    use ErrorKind::{DisplayHelp, DisplayHelpOnMissingArgumentOrSubcommand, DisplayVersion};
    if let DisplayHelp | DisplayHelpOnMissingArgumentOrSubcommand | DisplayVersion = error.kind() {
        error.exit();
    }
    let cause = std::error::Error::source(&error).map(ToString::to_string);
    if let (Some(flag), Some(cause)) = (error.get(ContextKind::InvalidArg), cause) {
        // The model's messages quote the value themselves.
        if cause.starts_with("invalid ") && cause.contains('"') {
            let flag = flag.to_string();
            return anyhow::anyhow!("{}: {cause}", flag.split(' ').next().unwrap_or_default());
        }
    }
    let text = error.render().to_string();
    let paragraphs = (text.trim_start_matches("error: ").split("\n\n"))
        .take_while(|text| !text.starts_with("Usage:") && !text.starts_with("For more"))
        .map(|text| text.split_whitespace().collect::<Vec<_>>().join(" "));
    let line = paragraphs.collect::<Vec<_>>().join("; ").replace("; tip: ", "; ");
    match error.kind() {
        ErrorKind::ValueValidation => anyhow::anyhow!(line),
        _ => anyhow::anyhow!("{line} (see --help)"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_shown_and_other_text_is_kept() {
        assert_eq!(escaped("é\x1b[2J\n\u{202e}'"), "é\\u{1b}[2J\\n\\u{202e}'");
    }

    #[test]
    fn a_cause_is_said_once() {
        let error = anyhow::anyhow!("disk full").context("write: disk full").context("start");
        assert_eq!(one_line(&error), "start: write: disk full");
    }
}
