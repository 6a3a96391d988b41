//! Guesses why a file is not valid TOML. The parser says only what it expected.

use std::ops::Range;
use std::path::Path;

use allot_model::units::parse_duration;
use toml::de::DeTable;

use super::TomlFile;

const SPACES: &[char] = &['\u{a0}', '\u{2007}', '\u{202f}'];
const OTHER_SPACES: &[char] = &['\u{2002}', '\u{2003}', '\u{2009}', '\u{200b}', '\u{3000}'];
const QUOTES: &[char] = &['“', '”', '„', '«', '»', '‘', '’', '‚'];

/// The likely cause of an error at this byte, and its remedy.
pub fn likely_mistake(file: &TomlFile, offset: usize) -> Option<String> {
    let text = &file.text;
    let offset = text.floor_char_boundary(offset);
    let start = text[..offset].rfind('\n').map_or(0, |at| at + 1);
    let end = text[offset..].find('\n').map_or(text.len(), |at| offset + at);
    let line = text[start..end].trim_start_matches('\u{feff}').trim();
    other_language(file, line).or_else(|| lookalike(text, start..end)).or_else(|| unquoted(line))
}

fn other_language(file: &TomlFile, line: &str) -> Option<String> {
    let text = file.text.trim_start_matches('\u{feff}').trim_start();
    let extension = Path::new(&file.name).extension().unwrap_or_default().to_ascii_lowercase();
    if text.starts_with("#!") || text.starts_with("#SBATCH") {
        let remedy = "to submit a script, use `allot run --detach -- ./SCRIPT`";
        return Some(format!("this is a script, and the file must be TOML; {remedy}"));
    }
    let is_key = |it: &str| it.chars().all(|c| c.is_alphanumeric() || c == '_' || c == '-');
    let has_colon = line.split_once(':').is_some_and(|(key, _)| is_key(key));
    let language = if text.starts_with('{') {
        "JSON"
    } else if text.lines().any(|it| it.starts_with("job \"")) {
        "Nomad's HCL"
    } else if has_colon || line == "---" || extension == "yaml" || extension == "yml" {
        "YAML"
    } else {
        return None;
    };
    Some(format!(
        "this looks like {language}, and the file must be TOML; write each line like key = \"value\""
    ))
}

/// A character from a web page or a word processor. Inside a string it may be meant, so it is blamed
/// only if the line is valid once it is replaced.
fn lookalike(text: &str, line: Range<usize>) -> Option<String> {
    let spaces = [SPACES, OTHER_SPACES].concat();
    let both = [&spaces[..], QUOTES].concat();
    let mends = |suspects: &[char]| {
        let plain = |c: char| match c {
            _ if !suspects.contains(&c) => c,
            '‘' | '’' | '‚' => '\'',
            _ if QUOTES.contains(&c) => '"',
            _ => ' ',
        };
        let mended: String = text[line.clone()].chars().map(plain).collect();
        let whole = [&text[..line.start], &mended, &text[line.end..]].concat();
        let fault = DeTable::parse(&whole).err().and_then(|it| it.span());
        fault.is_none_or(|it| !(line.start..=line.start + mended.len()).contains(&it.start))
    };
    let (column, found) = [&spaces[..], QUOTES, &both[..]].into_iter().find_map(|suspects| {
        let found = text[line.clone()].chars().enumerate().find(|(_, c)| suspects.contains(c));
        found.filter(|_| mends(suspects))
    })?;
    let code = format!("U+{:04X}", u32::from(found));
    let what = if QUOTES.contains(&found) {
        format!("the typographic quote {found}; replace it with a straight one, \" or '")
    } else if SPACES.contains(&found) {
        format!("a no-break space ({code}); replace it with an ordinary space")
    } else {
        format!("a special space ({code}); replace it with an ordinary space")
    };
    Some(format!("column {} has {what}", column + 1))
}

fn unquoted(line: &str) -> Option<String> {
    let (key, value) = line.split('#').next()?.split_once('=')?;
    // `01:30:00` is a time of day to TOML, and so is valid without quotes.
    let is_faulty = DeTable::parse(line).is_err() && parse_duration(value).is_ok();
    is_faulty.then(|| format!("the value needs quotes; write {} = {:?}", key.trim(), value.trim()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error(text: &str) -> String {
        let file = TomlFile { name: "j".into(), text: text.into() };
        file.parse().err().expect(text).to_string()
    }

    #[test]
    fn a_file_that_is_not_toml_is_told_why() {
        for (text, cause) in [
            ("# a job\nname: web\ncommand:\n  - ls\n", "j, line 2: this looks like YAML"),
            ("---\nname: web\n", "this looks like YAML"),
            ("{\n  \"name\": \"web\"\n}\n", "this looks like JSON"),
            ("job \"web\" {\n  type = \"service\"\n}\n", "Nomad's HCL"),
            ("#!/bin/sh\n#SBATCH -c 4\npython3 train.py\n", "allot run --detach"),
            ("a = 1\nname\u{a0}= 'it’s'\n", "line 2: column 5 has a no-break space (U+00A0)"),
            ("count =\u{a0}3\r\n", "column 8 has a no-break space"),
            ("name = “web”\nkind = “batch”\n", "column 8 has the typographic quote “"),
            ("name = \"web”\n", "column 12 has the typographic quote ”"),
            ("time_limit = 1-12:00:00\n", "write time_limit = \"1-12:00:00\""),
            ("name = 'it’s\u{a0}so' x\n", "a line of TOML reads"),
        ] {
            assert!(error(text).contains(cause), "{text:?}: {}", error(text));
        }
    }
}
