//! The flags of `allot run` for files, limits and health checks.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

use allot_tests::{Cluster, Finished, Site};

use crate::run::{run, start};

/// Of "abc".
const SHA256: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

/// Runs `allot run` from the scratch directory, with tasks that start in their sandboxes.
fn run_in_sandbox(cluster: &Cluster, args: &[&str]) -> Finished {
    cluster.allot([&["run", "--cpus", "0.1", "--mem", "32MiB"], args].concat())
}

#[track_caller]
fn assert_says(ran: Finished, words: &str) {
    let ran = ran.failure();
    assert!(ran.stderr.contains(words), "no {words:?} in {ran}");
}

#[test]
fn a_script_and_its_files_are_sent_along_and_the_task_is_named_at_the_end() {
    let cluster = Cluster::start();
    let here = cluster.scratch();
    fs::create_dir(here.join("conf")).unwrap();
    fs::write(here.join("conf/a"), "one\n").unwrap();
    fs::write(here.join("b"), "two\n").unwrap();
    fs::write(here.join("go.sh"), "#!/bin/sh\ncat conf/a b; [ $PWD = $ALLOT_SANDBOX ]").unwrap();
    fs::set_permissions(here.join("go.sh"), Permissions::from_mode(0o755)).unwrap();
    let whole = here.join("b");
    let args = ["--file", "conf/a", "--file", whole.to_str().unwrap(), "--", "./go.sh"];
    let ran = run_in_sandbox(&cluster, &args).success();
    assert_eq!(ran.stdout, "one\ntwo\n");
    let id = ran.stderr.split_once("`allot logs ").unwrap().1.split('`').next().unwrap();
    assert_eq!(cluster.allot(["logs", id]).success().stdout, ran.stdout);

    let ran = run_in_sandbox(&cluster, &[&["-n", "3"], &args[..]].concat()).success();
    let last = ran.stderr.rsplit_once(".0 to ").unwrap().1.split(';').next().unwrap();
    assert!(last.ends_with(".2"), "{ran}");
    assert_eq!(cluster.allot(["logs", last]).success().stdout, "one\ntwo\n");
}

#[test]
fn a_local_run_puts_files_in_the_sandbox_and_not_in_the_callers_directory() {
    let site = Site::new();
    fs::write(site.scratch().join("a"), "abc").unwrap();
    let fetch = format!("{}/a,as=b", site.scratch().display());
    let flags = ["run", "--local", "--mem", "64", "--file", "a", "--fetch", &fetch, "--"];
    let command = ["sh", "-c", "cat $ALLOT_SANDBOX/a $ALLOT_SANDBOX/b; ls"];
    let ran = site.run("allot", [&flags[..], &command].concat()).success();
    assert_eq!(ran.stdout, "abcabca\n");
    assert!(!ran.stderr.contains("allot cp"), "{ran}");
}

#[test]
fn fetch_takes_an_address_or_a_path_and_says_when_it_fails() {
    let cluster = Cluster::start();
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/x/data.txt?v=1,sha256={SHA256}", server.local_addr().unwrap());
    std::thread::spawn(move || {
        let (mut peer, _) = server.accept().unwrap();
        BufReader::new(&peer).lines().take(100).find(|line| line.as_ref().unwrap().is_empty());
        peer.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nabc").unwrap();
    });
    fs::write(cluster.scratch().join("inner"), "def").unwrap();
    let mut tar = std::process::Command::new("tar");
    tar.args(["cf", "set.tar", "inner"]).current_dir(cluster.scratch());
    assert!(tar.status().unwrap().success());
    let archive = format!("{}/set.tar,unpack,as=set", cluster.scratch().display());
    let args = ["--fetch", &url, "--fetch", &archive, "--", "cat", "data.txt", "set/inner"];
    assert_eq!(run_in_sandbox(&cluster, &args).success().stdout, "abcdef");

    let wrong = format!("{}/inner,sha256={SHA256}", cluster.scratch().display());
    assert_says(run_in_sandbox(&cluster, &["--fetch", &wrong, "--", "true"]), "could not fetch");
}

#[test]
fn a_task_that_is_ended_by_a_limit_says_which() {
    let cluster = Cluster::start();
    let timed = run(&cluster, &["--time-limit", "200ms"], "exec sleep 600");
    assert_says(timed, "was stopped: it ran past its time limit");
    let script = "head -c 4000000 /dev/urandom > $ALLOT_SANDBOX/big; exec sleep 600";
    assert_says(run(&cluster, &["--disk", "1MiB"], script), "went over its disk limit");
}

#[test]
fn a_capped_task_waits_for_an_agent_that_can_cap_it() {
    let cluster = Cluster::with_agent(&["--isolation", "none"]);
    start(&cluster, &["--cpu-cap"], "true").wait_for_output("waiting: fits no agent");
    assert!(cluster.list(["tasks"]).is_empty());
}

#[test]
fn health_is_reported_as_it_changes_and_ends_a_task_that_stays_unwell() {
    let cluster = Cluster::start();
    let quick = ["--health-interval", "100ms", "--health-start-period", "0s"];
    let well = cluster.scratch().join("well");
    let probe = format!("test -e {}", well.display());
    let flags = [&quick[..], &["--health-cmd", &probe, "--health-max-failures", "0"]].concat();
    fs::write(&well, "").unwrap();
    let client = start(&cluster, &flags, "until [ -e gate ]; do sleep 0.05; done");
    client.wait_for_output("is healthy");
    fs::remove_file(&well).unwrap();
    client.wait_for_output("is unhealthy");
    fs::write(&well, "").unwrap();
    client.wait_for_output("is healthy again");
    fs::write(cluster.scratch().join("gate"), "").unwrap();
    client.wait().success();

    // A port of this test's own, on which nothing listens.
    let port = allot_tests::ReservedPort::reserve();
    let resources = format!("cpus:1;mem:1GiB;ports:[{}]", port.address().port());
    let cluster = Cluster::with_agent(&["--resources", &resources]);
    for probe in [&["--health-tcp"][..], &["--health-http", "/ready"]] {
        let ran = run(&cluster, &[&quick[..], probe].concat(), "exec sleep 600");
        assert_says(ran, "was stopped: its health check failed");
    }
}

#[test]
fn a_task_below_the_minimum_overhead_is_refused_and_does_not_wait() {
    let mut cluster = Cluster::with_master(&["--overhead-policy", "minimum"]);
    cluster.add_agent(&["--resources", "cpus:4;mem:1GiB", "--executor-overhead", "cpus:0.25"]);
    assert_says(run_in_sandbox(&cluster, &["--", "true"]), "overhead");
}

#[test]
fn bad_feature_flags_get_one_clear_message() {
    let cluster = Cluster::start();
    for (name, size) in [("half", 2 << 20), ("huge", 2 << 30)] {
        fs::File::create(cluster.scratch().join(name)).unwrap().set_len(size).unwrap();
    }
    for (args, cause) in [
        (&["--file", "huge", "true"][..], "the limit is 1GiB; put large data on"),
        (&["--file", ".", "true"], ".allotignore (\"huge\" has 2GiB)"),
        (&["--file", "half", "--disk", "1MiB", "true"], "ask for more disk"),
        (&["--file", "/dev/null", "true"], "neither a plain file nor a directory"),
        (&["--output", "{id}.out", "true"], "use {name}"),
        (&["--file", "half", "--fetch", "/x,as=./half", "true"], "two files would be"),
        (&["./absent.sh"], "cannot read ./absent.sh"),
        (&["--fetch", "half", "true"], "--file sends"),
        (&["--fetch", "/x,sha256=12", "true"], "64 hexadecimal digits"),
        (&["--fetch", "/x,as=../y", "true"], "inside the sandbox"),
        (&["--time-limit", "0s", "true"], "from 1ms"),
        (&["--health-interval", "1s", "true"], "--health-cmd"),
        (&["--health-tcp", "--health-cmd", "true", "true"], "cannot be used with"),
        (&["--health-tcp", "--ports", "0", "true"], "needs ALLOT_PORT0"),
    ] {
        let ran = run_in_sandbox(&cluster, args);
        assert_eq!((ran.code(), ran.stderr.lines().count()), (Some(125), 1), "{args:?}: {ran}");
        assert_says(ran, cause);
    }
    assert!(cluster.list(["tasks"]).is_empty());
}
