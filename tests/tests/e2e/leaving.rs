//! What `allot run` and `allot dev` leave behind when they end.

use std::fs;
use std::process::Command;

use allot_tests::{Cluster, Signal, Site, binary, is_root};
use tokio::signal::unix::{SignalKind, signal};

const POLITE: &str = "trap 'echo bye; exit' TERM; echo up; while :; do sleep 1; done";

/// Children inherit an ignored signal, but get the default in place of a caught one.
fn undo_nohup() {
    drop(signal(SignalKind::hangup()).unwrap());
}

#[tokio::test]
async fn a_hangup_stops_an_embedded_cluster_with_grace() {
    undo_nohup();
    let site = Site::new();
    let args = ["run", "--local", "--mem", "64", "--", "sh", "-c", POLITE];
    let run = site.start(site.command("allot").args(args));
    run.wait_for_output("up\n");
    run.signal(Signal::SIGHUP);
    let ran = run.wait();
    assert_eq!((ran.code(), ran.stdout.as_str()), (Some(129), "up\nbye\n"));

    let dev = site.start(site.command("allot").args(["dev", "--listen", "127.0.0.1:0"]));
    dev.wait_for_output("listening on");
    dev.signal(Signal::SIGHUP);
    dev.wait().success();
    assert_eq!(fs::read_dir(site.tmp()).unwrap().count(), 0);
}

#[test]
fn an_ignored_hangup_stays_ignored() {
    let site = Site::new();
    let script = "echo up; until [ -e go ]; do sleep 0.05; done";
    let mut nohup = Command::new("nohup");
    nohup.env("TMPDIR", site.tmp()).current_dir(site.scratch()).arg(binary("allot"));
    let run = site.start(nohup.args(["run", "--local", "--mem", "64", "--", "sh", "-c", script]));
    run.wait_for_output("up\n");
    run.signal(Signal::SIGHUP);
    fs::write(site.scratch().join("go"), "").unwrap();
    run.wait().success();
}

#[tokio::test]
async fn a_hangup_leaves_tasks_on_a_cluster_running() {
    undo_nohup();
    let cluster = Cluster::start();
    let run = cluster.spawn(["run", "--", "sh", "-c", POLITE]);
    run.wait_for_output("up\n");
    run.signal(Signal::SIGHUP);
    assert_eq!(run.wait().code(), Some(129));
    assert_eq!(cluster.tasks_in("running").len(), 1);
}

#[test]
fn an_ordinary_users_local_run_removes_read_only_directories() {
    let site = Site::new();
    let mut allot = site.command("allot");
    if is_root() {
        allot = site.command_as(65534, "allot");
    }
    let script = "cd $ALLOT_SANDBOX && mkdir -p cache/inner && chmod 500 cache";
    allot.args(["run", "--local", "--mem", "64", "--", "sh", "-c", script]);
    site.start(&mut allot).wait().success();
    assert_eq!(fs::read_dir(site.tmp()).unwrap().count(), 0);
}
