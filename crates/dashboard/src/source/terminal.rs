//! Turns a task's output into the text that a terminal would show, without colours.

use std::str::Chars;

const ESCAPE: char = '\x1b';
const BELL: char = '\x07';
const BACKSPACE: char = '\x08';

/// Every line ends with a newline.
pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).lines().map(|it| line(it) + "\n").collect()
}

/// One line, without its newline. No escape sequence reaches past the end of its line.
pub fn line(raw: &str) -> String {
    let mut plain = String::new();
    let mut has_returned = false;
    let mut rest = raw.chars();
    while let Some(next) = rest.next() {
        match next {
            ESCAPE => skip_sequence(&mut rest),
            '\r' => has_returned = true,
            BACKSPACE => drop(plain.pop()),
            BELL => {}
            _ => {
                // A progress bar draws over itself.
                if std::mem::take(&mut has_returned) {
                    plain.clear();
                }
                let is_shown = next == '\t' || !next.is_control();
                plain.push(if is_shown { next } else { char::REPLACEMENT_CHARACTER });
            }
        }
    }
    plain
}

/// Skips what follows an escape character, by the rules of ECMA-48.
fn skip_sequence(rest: &mut Chars<'_>) {
    match rest.next() {
        Some('[') => drop(rest.find(|it| ('@'..='~').contains(it))),
        // A string, such as a window's title or a link's address. It ends with a bell or `ESC \`.
        Some(']' | 'P' | 'X' | '^' | '_') => {
            let text = rest.as_str();
            *rest = text[text.find([BELL, ESCAPE]).unwrap_or(text.len())..].chars();
        }
        Some(' '..='/') => drop(rest.find(|it| !(' '..='/').contains(it))),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_reads_as_on_a_terminal() {
        for (raw, shown) in [
            (&b"\x1b[1;31mred\x1b(B\x1b[m\r\n"[..], "red\n"),
            (b"10%\r20%\r\x1b[K\n", "20%\n"),
            (b"\tnul\0 \xff<b>", "\tnul\u{fffd} \u{fffd}<b>\n"),
            (b"\x1b]0;title\x07text", "text\n"),
            (b"\x1b]8;;https://a.example\x1b\\link\x1b]8;;\x1b\\.", "link.\n"),
            (b"\x1b]0;never ended\nnext", "\nnext\n"),
            (b"\x1b7ab\x08c\x1b8\x1b", "ac\n"),
        ] {
            assert_eq!(text(raw), shown);
        }
    }
}
