//! Downloads from a mock sandbox that gives answers which a correct agent would not.

use std::fs;
use std::path::Path;

use allot_sdk::api::file_info::Kind;
use allot_sdk::api::{FileInfo, ReadFileResponse as Part};
use allot_sdk::{Refusal, RefusalKind};

use super::download::Download;

fn info(name: &str, kind: Kind, size: u64) -> FileInfo {
    FileInfo { name: name.into(), kind: kind.into(), size, executable: false }
}

/// One byte of a file.
fn byte(size: u64, last: bool) -> Part {
    Part { info: Some(info("", Kind::File, size)), data: b"x".into(), last, entries: Vec::new() }
}

/// One entry to a page.
fn listing(names: &[&str], offset: u64) -> Part {
    let entries = vec![info(names[offset as usize], Kind::File, 1)];
    let last = offset as usize + 1 == names.len();
    Part { info: Some(info("", Kind::Directory, 0)), entries, last, data: Vec::new() }
}

fn names(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).unwrap();
    let mut names: Vec<_> =
        entries.map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[tokio::test]
async fn no_name_and_no_link_leads_out_of_the_destination() {
    let root = tempfile::tempdir().unwrap();
    let (inside, outside) = (root.path().join("inside"), root.path().join("outside"));
    [&inside, &outside].map(fs::create_dir).into_iter().for_each(Result::unwrap);
    std::os::unix::fs::symlink(&outside, inside.join("dir")).unwrap();
    std::os::unix::fs::symlink(outside.join("file"), inside.join("file")).unwrap();
    let absolute = outside.join("absolute");
    let listed =
        ["", ".", "..", "../up", absolute.to_str().unwrap(), "dir", "file", "gone", "good"];
    let download = Download(async |path: &str, offset| match path {
        "" => Ok(listing(&listed, offset)),
        "dir" => Ok(listing(&["through"], offset)),
        "gone" => Err(Refusal::new(RefusalKind::NotFound, "gone").into()),
        _ => Ok(byte(1, true)),
    });
    assert_eq!(download.copy("", &inside).await.unwrap(), 8);
    assert_eq!(names(root.path()), ["inside", "outside"]);
    assert_eq!(names(&outside), [""; 0]);
    assert_eq!(names(&inside), ["dir", "file", "good"]);
}

#[tokio::test]
async fn a_copy_that_breaks_off_leaves_the_old_file_and_nothing_else() {
    let root = tempfile::tempdir().unwrap();
    fs::write(root.path().join("a"), "old").unwrap();
    let download = Download(async |path: &str, offset| match (path, offset) {
        ("", _) => Ok(listing(&["a", "b"], offset)),
        ("a", 0) => Ok(byte(2, false)),
        ("a", _) => Err(Refusal::new(RefusalKind::Busy, "the agent is away").into()),
        _ => Ok(byte(1, true)),
    });
    let error = download.copy("", root.path()).await.unwrap_err();
    assert_eq!(format!("{error:#}"), "stopped at \"a\": the agent is away");
    assert_eq!(names(root.path()), ["a"]);
    assert_eq!(fs::read(root.path().join("a")).unwrap(), b"old");
}

#[tokio::test]
async fn a_growing_file_ends_at_its_first_size_and_a_shrunken_one_is_refused() {
    let root = tempfile::tempdir().unwrap();
    let growing = Download(async |_: &str, offset| Ok(byte(offset + 3, offset > 9)));
    growing.copy("log", root.path()).await.unwrap();
    let shrunken = Download(async |_: &str, offset| Ok(byte(5, offset > 0)));
    assert!(
        format!("{:#}", shrunken.copy("log", root.path()).await.unwrap_err()).contains("shrank")
    );
    assert_eq!(fs::read(root.path().join("log")).unwrap(), b"xxx");
}
