//! Formatting that the command line, the dashboard and the master's messages share.

use std::fmt::Display;
use std::time::Duration;

/// A count with its noun: `1 task`, `2 tasks`.
pub fn counted(count: impl Display, noun: &str) -> String {
    let count = count.to_string();
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}

/// An inclusive range: `3-7`, or `3` if it has one member.
pub fn range<T: Display + PartialEq>(first: T, last: T) -> String {
    if first == last { first.to_string() } else { format!("{first}-{last}") }
}

/// A duration in its two largest units, such as `3m12s`.
pub fn brief(span: Duration) -> String {
    match span.as_secs() {
        0 => format!("{}ms", span.as_millis()),
        s @ ..60 => format!("{s}s"),
        s @ ..3600 => format!("{}m{:02}s", s / 60, s % 60),
        s @ ..86400 => format!("{}h{:02}m", s / 3600, s % 3600 / 60),
        s => format!("{}d{:02}h", s / 86400, s % 86400 / 3600),
    }
}

/// A command's arguments on one line, quoted so that a shell would read them back unchanged.
pub fn command_line(argv: &[String]) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || "-_./:=@,+%".contains(c);
    let quoted = |word: &String| {
        if !word.is_empty() && word.chars().all(is_plain) {
            word.clone()
        } else {
            format!("'{}'", word.replace('\'', r"'\''"))
        }
    };
    argv.iter().map(quoted).collect::<Vec<_>>().join(" ")
}

/// Appends the sentence of the event that a task has entered a state. `message` is its status's.
pub fn describe_update(to: &mut String, task: &str, framework: &str, state: &str, message: &str) {
    let detail = match message.strip_prefix(state) {
        _ if message.is_empty() => ["", ""],
        // The message of a revoked task may repeat its state, as in "revoked for ...".
        Some(rest) if state == "revoked" => ["", rest],
        _ => [": ", message],
    };
    to.extend(["task ", task, " of ", framework, " is ", state, detail[0], detail[1]]);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_keep_two_units() {
        let spans = [250, 59_999, 192_000, 3_660_000, 90_000_000].map(Duration::from_millis);
        assert_eq!(spans.map(brief), ["250ms", "59s", "3m12s", "1h01m", "1d01h"]);
    }
}
