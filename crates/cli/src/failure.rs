//! How a program fails: one line on stderr, and an exit code.

use std::io::{self, Write};
use std::process::ExitCode;

use allot_json::Failure;
use allot_model::{ErrorCode, Invalid};
use clap::error::{ContextKind, ErrorKind};

/// The exit code for a bad flag, variable or configuration file, and for an agent that is gone.
pub const USAGE: u8 = 2;

/// Escapes control characters, so that untrusted text is safe on one line of a terminal.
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

/// Prints the error, and returns `code` as the exit code.
pub fn report(error: &anyhow::Error, code: u8) -> ExitCode {
    crate::logging::end_with(|| drop(writeln!(io::stderr(), "error: {}", one_line(error))));
    ExitCode::from(code)
}

/// As [`report`], for a command with `--json`: the line is a JSON object with the error's code.
pub fn report_json(error: &anyhow::Error, code: u8) -> ExitCode {
    let line = serde_json::to_string(&as_json(error)).expect("strings can be serialised");
    crate::logging::end_with(|| drop(writeln!(io::stderr(), "{line}")));
    ExitCode::from(code)
}

/// Takes the code and the field from the first cause that has them.
fn as_json(error: &anyhow::Error) -> Failure {
    let coded = error.chain().find_map(|cause| match cause.downcast_ref::<allot_sdk::Error>() {
        Some(error) => Some((error.code(), error.field())),
        None => cause.downcast_ref::<Invalid>().map(|it| (ErrorCode::Invalid, it.field())),
    });
    let (code, field) = coded.unzip();
    Failure::new(code, field.flatten(), one_line(error))
}

/// The error and its causes on one line, leaving out a cause that is already quoted.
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
    let cause = std::error::Error::source(&error).and_then(|it| it.downcast_ref::<Invalid>());
    // clap would quote the value a second time.
    if let Some(cause) = cause.filter(|it| it.quotes_value())
        && let Some(flag) = error.get(ContextKind::InvalidArg).map(ToString::to_string)
    {
        let flag = flag.split(' ').next().unwrap_or_default();
        return anyhow::Error::new(cause.clone()).context(flag.to_owned());
    }
    let text = error.render().to_string();
    let paragraphs = (text.trim_start_matches("error: ").split("\n\n"))
        .take_while(|text| !text.starts_with("Usage:") && !text.starts_with("For more"))
        .map(|text| text.split_whitespace().collect::<Vec<_>>().join(" "));
    let line = paragraphs.collect::<Vec<_>>().join("; ").replace("; tip: ", "; ");
    let hint = if error.kind() == ErrorKind::ValueValidation { "" } else { " (see --help)" };
    Invalid::new(line + hint).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_shown_and_other_text_is_kept() {
        assert_eq!(escaped("é\x1b[2J\n\u{202e}'"), "é\\u{1b}[2J\\n\\u{202e}'");
    }

    #[test]
    fn json_has_the_code_and_the_field_of_the_cause() {
        let json = |error| serde_json::to_string(&as_json(&error)).unwrap();
        let refused = allot_sdk::Error::Refused(Invalid::in_field("count", "too many").into());
        assert_eq!(
            json(anyhow::Error::new(refused).context("web.toml")),
            r#"{"error":{"code":"invalid","field":"count","message":"web.toml: count: too many"}}"#
        );
        assert_eq!(
            json(anyhow::anyhow!("disk full")),
            r#"{"error":{"code":"failed","field":null,"message":"disk full"}}"#
        );
    }

    #[test]
    fn a_cause_is_said_once() {
        let error = anyhow::anyhow!("disk full").context("write: disk full").context("start");
        assert_eq!(one_line(&error), "start: write: disk full");
    }
}
