//! Looks up the user of an image in the image's own `/etc/passwd` and `/etc/group`, as Docker does.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

/// How much of each file is read.
const MAX_BYTES: u64 = 1 << 20;

/// A user, with the ids that the image gives it.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct ImageUser {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: String,
}

impl ImageUser {
    /// `wanted` is `USER[:GROUP]`, each a name or a number. Empty means root.
    pub fn look_up(tree: &Path, wanted: &str) -> Result<Self, String> {
        let read = |path| read_in(tree, path).unwrap_or_default();
        Self::find(&read("etc/passwd"), &read("etc/group"), wanted)
    }

    fn find(passwd: &str, groups: &str, wanted: &str) -> Result<Self, String> {
        let (user, group) = wanted.split_once(':').unwrap_or((wanted, ""));
        let user = if user.is_empty() { "0" } else { user };
        let is_named = |row: &Row, name: &str| row.name == name || Some(row.id) == number(name);
        let account = rows(passwd).find(|row| is_named(row, user));
        let uid = (account.as_ref().map(|row| row.id).or(number(user)))
            .ok_or_else(|| format!("the image's /etc/passwd has no user {user:?}"))?;
        let field = |index| account.as_ref().and_then(|row| row.rest.get(index).copied());
        let home = field(2).filter(|home| !home.is_empty()).unwrap_or("/").into();
        if !group.is_empty() {
            let gid = (rows(groups).find(|row| is_named(row, group)).map(|row| row.id))
                .or(number(group))
                .ok_or_else(|| format!("the image's /etc/group has no group {group:?}"))?;
            return Ok(Self { uid, gid, groups: Vec::new(), home });
        }
        let has_user = |row: &Row| {
            let mut members = row.rest.first().into_iter().flat_map(|list| list.split(','));
            account.as_ref().is_some_and(|account| members.any(|member| member == account.name))
        };
        let groups = rows(groups).filter(has_user).map(|row| row.id).collect();
        Ok(Self { uid, gid: field(0).and_then(number).unwrap_or(0), groups, home })
    }
}

/// A line of either file: `NAME:PASSWORD:ID:REST...`.
struct Row<'a> {
    name: &'a str,
    id: u32,
    rest: Vec<&'a str>,
}

fn rows(text: &str) -> impl Iterator<Item = Row<'_>> {
    text.lines().filter_map(|line| {
        let mut fields = line.trim().split(':');
        Some(Row { name: fields.next()?, id: number(fields.nth(1)?)?, rest: fields.collect() })
    })
}

/// The highest number means "no id" to the kernel.
fn number(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id != u32::MAX)
}

/// Links are followed within the image only, and a FIFO does not block.
fn read_in(tree: &Path, path: &str) -> std::io::Result<String> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = openat2(File::open(tree)?, path, flags, Mode::empty(), ResolveFlags::IN_ROOT)?;
    let mut bytes = Vec::new();
    File::from(file).take(MAX_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_is_a_name_or_a_number_with_an_optional_group() {
        let passwd = "root:x:0:0::/root:/bin/sh\r\n\n# a note\nredis:x:999:998::/data:/bin/false\n";
        let groups = "root:x:0:\nssl:x:101:www,redis\nredis:x:998:\n";
        let find = |wanted| {
            ImageUser::find(passwd, groups, wanted)
                .map(|it| format!("{}:{} {:?} {}", it.uid, it.gid, it.groups, it.home))
        };
        assert_eq!(find("").unwrap(), "0:0 [] /root");
        assert_eq!(find("redis").unwrap(), "999:998 [101] /data");
        assert_eq!(find("999").unwrap(), "999:998 [101] /data");
        assert_eq!(find("redis:ssl").unwrap(), "999:101 [] /data");
        assert_eq!(find("1234").unwrap(), "1234:0 [] /");
        assert_eq!(find("1234:5").unwrap(), "1234:5 [] /");
        assert!(find("nobody").unwrap_err().contains("no user \"nobody\""));
        assert!(find("redis:staff").unwrap_err().contains("no group \"staff\""));
        assert!(find("4294967295").is_err());
    }

    #[test]
    fn a_link_does_not_lead_to_the_hosts_file() {
        let tree = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink("/etc", tree.path().join("etc")).unwrap();
        assert!(ImageUser::look_up(tree.path(), "root").is_err());
    }
}
