//! The mounts that this process sees, as proc_pid_mountinfo(5) lists them.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::{fs, io};

pub(crate) const TABLE: &str = "/proc/self/mountinfo";

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Mount {
    /// The file system's device, as `MAJOR:MINOR`.
    pub device: String,
    /// The directory of the file system that is visible at the mount point.
    pub root: PathBuf,
    pub point: PathBuf,
    pub kind: String,
    /// The file system's options, separated by commas.
    pub options: String,
}

pub(crate) fn read() -> io::Result<Vec<Mount>> {
    Ok(parse(&fs::read(TABLE)?))
}

pub(crate) fn parse(table: &[u8]) -> Vec<Mount> {
    let mount = |line: &[u8]| {
        let mut fields = line.split(|&byte| byte == b' ');
        let text = |field| String::from_utf8_lossy(field).into_owned();
        let device = text(fields.nth(2)?);
        let root = unescape(fields.next()?);
        let point = unescape(fields.next()?);
        let mut rest = fields.skip_while(|field| *field != b"-").skip(1);
        Some(Mount { device, root, point, kind: text(rest.next()?), options: text(rest.nth(1)?) })
    };
    table.split(|&byte| byte == b'\n').filter_map(mount).collect()
}

/// The kernel writes a space, a tab, a line feed and a backslash as `\` and three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|&byte| byte == b'\\');
    let mut bytes = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        bytes.push(digits.iter().fold(0, |sum, digit| sum << 3 | digit & 7));
        bytes.extend(rest);
    }
    OsString::from_vec(bytes).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_and_optional_fields_are_read() {
        let table =
            br"7 1 8:1 /a\134040 /my\040disk\012 rw shared:1 master:2 - ext4 /dev/x rw,sync";
        let [mount] = &parse(table)[..] else { panic!("one mount") };
        assert_eq!((&mount.root, &mount.point), (&r"/a\040".into(), &"/my disk\n".into()));
        assert_eq!([&mount.device, &mount.kind, &mount.options], ["8:1", "ext4", "rw,sync"]);
    }
}
