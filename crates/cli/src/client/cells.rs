//! Escapes users' text for CSV cells, so that a spreadsheet does not run it as a formula.

use crate::failure::escaped;

/// Escapes a name so that it stays a valid name. `@` is the only formula prefix that a name can
/// have.
pub fn name(name: &str) -> String {
    if name.starts_with('@') { format!("_{name}") } else { name.into() }
}

/// Escapes any text. In many locales a spreadsheet also starts a new cell after each semicolon.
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
