//! `allot cp`, from the sandbox of a real task.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use allot_tests::Cluster;

/// A cluster in which the task `t` has run this script.
fn after(script: &str) -> Cluster {
    let cluster = Cluster::start();
    cluster.allot(["run", "--name", "t", "--", "sh", "-ec", script]).success();
    cluster
}

#[test]
fn copies_are_named_as_cp_names_them() {
    let cluster =
        after("mkdir -p out/deep out/empty; echo hi > out/deep/a:b; : > out/run; chmod +x out/run");
    let here = cluster.scratch();
    for (source, destination, expected) in [
        ("t:out/deep/a:b", ".", "a:b"),
        ("t:./out/deep/a:b", "renamed", "renamed"),
        ("t:out", "new", "new/deep/a:b"),
        ("t:out/", "new", "new/out/deep/a:b"),
        ("t:out/deep/.", "new", "new/a:b"),
        ("t:", "all/", "all/out/deep/a:b"),
    ] {
        cluster.allot(["cp", source, destination]).success();
        assert_eq!(fs::read_to_string(here.join(expected)).unwrap(), "hi\n", "{source}");
    }
    let is_executable =
        |path| fs::metadata(here.join(path)).unwrap().permissions().mode() & 0o100 != 0;
    assert!(is_executable("new/run") && !is_executable("renamed"));
    assert!(here.join("new/empty").is_dir());

    for (source, destination, cause) in [
        ("t:missing", "x", "missing"),
        ("t:../x", "x", "inside the sandbox"),
        ("out", "x", "NAME:PATH"),
        ("t:out/run", "x/", "not a directory"),
        ("t:out", "renamed", "not a directory"),
    ] {
        let refused = cluster.allot(["cp", source, destination]).failure();
        assert!(refused.stderr.contains(cause), "{refused}");
    }
    assert!(!here.join("x").exists());
}

#[test]
fn temporary_files_are_copied_only_when_they_are_named() {
    let cluster = after("echo a > result; echo b > $TMPDIR/scratch; mkfifo $TMPDIR/pipe");
    cluster.allot(["cp", "t:", "all"]).success();
    assert_eq!(fs::read_dir(cluster.scratch().join("all")).unwrap().count(), 1);
    cluster.allot(["cp", "t:.tmp/scratch", "."]).success();
    assert_eq!(fs::read_to_string(cluster.scratch().join("scratch")).unwrap(), "b\n");
}

#[test]
fn large_files_and_directories_come_whole_and_links_are_named() {
    let cluster =
        after("mkdir d; cd d; seq 400000 > big; touch $(seq 1100); ln -s big link; mkfifo pipe");
    let copied = cluster.allot(["cp", "t:d", "."]).failure();
    for text in ["skipped d/link", "skipped d/pipe", "skipped 2 files"] {
        assert!(copied.stderr.contains(text), "{copied}");
    }
    let copy = cluster.scratch().join("d");
    assert_eq!(fs::read_dir(&copy).unwrap().count(), 1101);
    let expected: String = (1..=400_000).map(|number| format!("{number}\n")).collect();
    assert!(fs::read_to_string(copy.join("big")).unwrap() == expected);
}
