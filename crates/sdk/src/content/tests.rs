//! What is sent of a directory, and what changes its hash.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::time::SystemTime;

use super::*;

fn bytes_of(content: &Content) -> Vec<u8> {
    let mut bytes = Vec::new();
    content.packer().read_to_end(&mut bytes).unwrap();
    bytes
}

fn tree(names: &[&str]) -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    for name in names {
        let path = dir.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, name).unwrap();
    }
    dir
}

#[test]
fn only_names_contents_and_executable_bits_decide_the_hash() {
    let id = |dir: &tempfile::TempDir| Content::read(dir).unwrap().id();
    let first = tree(&["a", "src/b", "src/c"]);
    let second = tree(&["src/c", "src/__pycache__/c.pyc", ".git/HEAD", "src/b", "a"]);
    let _socket = UnixListener::bind(second.path().join("socket")).unwrap();
    let file = fs::File::open(second.path().join("a")).unwrap();
    file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    file.set_permissions(Permissions::from_mode(0o600)).unwrap();
    assert_eq!(id(&first), id(&second));
    file.set_permissions(Permissions::from_mode(0o700)).unwrap();
    assert_ne!(id(&first), id(&second));
}

/// Another hash for the same tree would make every batch job that sends a directory run again.
#[test]
fn the_hash_of_a_tree_is_the_same_in_every_release() {
    let id = Content::read(tree(&["d/f"])).unwrap().id();
    assert_eq!(
        (id.to_string().as_str(), id.size),
        ("a0ca4b5bd4f11bd0ffd21138b6f98c38de4bb68085e1bd3aee17715d895e15ba", 2560)
    );
}

#[test]
fn long_names_and_links_of_any_kind_arrive_as_they_are() {
    let long = format!("{}/{}", "d".repeat(90), "f".repeat(90));
    let target = format!("/no//such/./{}/", "t".repeat(120));
    let dir = tree(&[&long, "skipped.log"]);
    symlink(&target, dir.path().join("link")).unwrap();
    fs::write(dir.path().join(".allotignore"), "*.log\n.allotignore").unwrap();
    let content = Content::read(&dir).unwrap();
    let bytes = bytes_of(&content);
    assert_eq!(bytes.len() as u64, content.id().size);

    let mut found = Vec::new();
    for entry in tar::Archive::new(&bytes[..]).entries().unwrap() {
        let mut entry = entry.unwrap();
        let mut text = entry.link_name_bytes().unwrap_or_default().to_vec();
        entry.read_to_end(&mut text).unwrap();
        found.push([entry.path_bytes().to_vec(), text].map(|it| String::from_utf8(it).unwrap()));
    }
    assert_eq!(found, [[&long[..90], ""], [&long, &long], ["link", &target]]);
    let mut packer = content.packer();
    for offset in [700, 3, 1500] {
        assert_eq!(packer.read_at(offset as u64, 600).unwrap(), bytes[offset..offset + 600]);
    }
}

#[test]
fn a_file_may_grow_after_it_was_hashed_but_not_shrink() {
    let dir = tree(&["run.log"]);
    let content = Content::read(&dir).unwrap();
    let before = bytes_of(&content);
    let mut log = fs::File::options().append(true).open(dir.path().join("run.log")).unwrap();
    log.write_all(b"more").unwrap();
    fs::write(dir.path().join("new"), "").unwrap();
    assert_eq!(bytes_of(&content), before);
    log.set_len(1).unwrap();
    let why = content.packer().read_at(0, 4096).unwrap_err().to_string();
    assert!(why.starts_with("\"run.log\": it changed"), "{why}");
}

#[test]
fn too_much_is_refused_before_it_is_read_and_its_largest_part_is_named() {
    let dir = tree(&["code/a", "data/b"]);
    let large = fs::File::options().write(true).open(dir.path().join("data/b")).unwrap();
    large.set_len(2 * limits::CONTENT_BYTES).unwrap();
    let why = Content::read(&dir).unwrap_err().to_string();
    assert!(why.contains("the limit is 1GiB") && why.contains("\"data\" has 2GiB"), "{why}");
}
