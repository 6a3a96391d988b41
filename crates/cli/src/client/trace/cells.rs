//! Users' text as cells that a spreadsheet does not take for formulas.

use crate::failure::escaped;

/// A name that must still be valid when it is read back. Of the characters that start a formula,
/// only `@` can start one.
pub fn name(name: &str) -> String {
    if name.starts_with('@') { format!("_{name}") } else { name.into() }
}

/// Any text. In many locales a spreadsheet starts a new cell after each semicolon too.
pub fn text(text: &str) -> String {
    let guard = |part: &str| {
        let is_formula = part.trim_start_matches([' ', '"']).starts_with(['=', '+', '-', '@']);
        if is_formula { format!("'{part}") } else { part.into() }
    };
    escaped(text).split(';').map(guard).collect::<Vec<_>>().join(";")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn formulas_become_text_and_the_rest_is_kept() {
        for (given, written) in [
            ("=1+1", "'=1+1"),
            (" +1", "' +1"),
            ("-x", "'-x"),
            ("@SUM(A1)", "'@SUM(A1)"),
            ("\t=1\r\n", "\\t=1\\r\\n"),
            ("a;=1;b", "a;'=1;b"),
            ("a-b=c, é", "a-b=c, é"),
        ] {
            assert_eq!(text(given), written);
        }
    }
}
