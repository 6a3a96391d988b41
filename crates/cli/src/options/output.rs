//! Makes the path of `--output` absolute, since a task starts somewhere else.

use std::path::Path;

use allot_model::{Invalid, output_path};

/// Slurm's placeholders. Taken literally, one would send every task's output to the same file.
const OF_SLURM: [(&str, &str); 4] =
    [("%j", "{task}"), ("%a", "{index}"), ("%A", "{name}"), ("%x", "{name}")];

/// A relative `pattern` starts at `directory`, or with `~/` at the home directory.
pub(super) fn absolute(pattern: &str, directory: &Path) -> Result<String, Invalid> {
    let refuse = |why: String| Invalid::value("output path", pattern, why);
    if let Some((theirs, ours)) = OF_SLURM.iter().find(|(theirs, _)| pattern.contains(theirs)) {
        return Err(refuse(format!("{theirs} is not replaced; write {ours}")));
    }
    let (start, rest) = match pattern.strip_prefix("~/") {
        _ if pattern.starts_with('/') => return Ok(pattern.into()),
        Some(rest) => (std::env::home_dir().ok_or_else(|| refuse("HOME is not set".into()))?, rest),
        None => (directory.join("."), pattern),
    };
    let start = std::path::absolute(start).map_err(|why| refuse(why.to_string()))?;
    let start = start.to_str().ok_or_else(|| refuse(format!("{start:?} is not UTF-8")))?;
    Ok(format!("{}/{rest}", output_path::escape(start.trim_end_matches('/'))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn braces_in_the_directory_are_no_placeholders_and_slurms_get_a_hint() {
        let path = |pattern| absolute(pattern, "/srv/{x}".as_ref()).map_err(|why| why.to_string());
        assert_eq!(path("logs/{name}.out").unwrap(), "/srv/{{x}}/logs/{name}.out");
        assert_eq!(path("/logs/a").unwrap(), "/logs/a");
        assert!(path("slurm-%j.out").unwrap_err().ends_with("write {task}"));
    }
}
