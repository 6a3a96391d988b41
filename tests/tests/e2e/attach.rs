//! `allot attach`, and the notes that it rests on.

use std::fs;
use std::process::Command;
use std::time::Duration;

use allot_sdk::{Event, Framework, NoteKey, Operator, RefusalKind, Task};
use allot_tests::{Cluster, Process, Signal, Site, binary, within_deadline};
use nix::fcntl::OFlag;

use crate::rig::proc_file;
use crate::run::{sorted, start};

const GATE: &str = "until [ -e gate ]; do sleep 0.05; done";

fn touch(cluster: &Cluster, name: &str) {
    fs::write(cluster.scratch().join(name), "").unwrap();
}

fn lines_of(cluster: &Cluster, name: &str) -> Vec<String> {
    sorted(fs::read_to_string(cluster.scratch().join(name)).unwrap_or_default().lines())
}

/// Kills a client, and gives what it had shown.
fn cut_off(client: Process) -> String {
    client.signal(Signal::SIGKILL);
    client.wait().stdout
}

#[test]
fn every_index_runs_once_across_killed_clients_and_a_killed_master() {
    let mut cluster = Cluster::with_agent(&["--resources", "cpus:0.2;mem:1GiB"]);
    let script =
        format!("echo $ALLOT_TASK_INDEX | tee -a ran; [ $ALLOT_TASK_INDEX -lt 140 ] || {GATE}");
    let mut client = start(&cluster, &["-n", "150", "--name", "many"], &script);
    let mut shown = String::new();
    for goal in [20, 60, 100] {
        cluster.wait_until("more have run", || lines_of(&cluster, "ran").len() >= goal);
        shown += &cut_off(client);
        if goal == 60 {
            cluster.kill_master();
            cluster.restart_master();
        }
        if goal == 100 {
            touch(&cluster, "gate");
        }
        client = cluster.spawn(["attach", "many"]);
        client.wait_for_output("attached to many");
    }
    shown += &client.wait().success().stdout;
    assert_eq!(lines_of(&cluster, "ran"), sorted((0..150).map(|i| i.to_string())));
    let mut shown = sorted(shown.lines());
    shown.dedup();
    assert_eq!(shown, sorted((0..150).map(|i| format!("[{i}] {i}"))));
    assert!(cluster.list(["frameworks"]).is_empty());
}

#[test]
fn retries_and_failures_carry_over() {
    let cluster = Cluster::start();
    let script = format!(
        "echo $ALLOT_TASK_INDEX >> tries; [ $ALLOT_TASK_INDEX = 0 ] && exit 1
        [ $(grep -c 1 tries) = 2 ] && {GATE}; exit 1"
    );
    let client = start(&cluster, &["-n", "2", "--retries", "2", "--name", "bad"], &script);
    cluster.wait_until("five tries have begun", || lines_of(&cluster, "tries").len() == 5);
    cut_off(client);
    touch(&cluster, "gate");
    let ran = cluster.allot(["attach", "bad"]);
    assert!(ran.code() == Some(1) && ran.stderr.contains("2 of 2 tasks did not succeed"), "{ran}");
    assert_eq!(lines_of(&cluster, "tries"), ["0", "0", "0", "1", "1", "1"]);
}

#[test]
fn the_named_run_goes_on_from_what_was_shown_and_exits_as_it_would_have() {
    let cluster = Cluster::start();
    let script =
        format!("until [ -e go ]; do sleep 0.05; done; echo early; {GATE}; echo late; exit 7");
    let client = start(&cluster, &["--env", "TOKEN=hunter2"], &script);
    cluster.wait_until("it runs", || cluster.tasks_in("running").len() == 1);
    client.wait_for_output("`allot attach ");
    let said = client.stderr();
    let name = said.split("`allot attach ").nth(1).unwrap().split('`').next().unwrap();
    // A note of the output is the only change that is now to come.
    let changes = || cluster.json(["status"])["changes"].clone();
    let before = changes();
    touch(&cluster, "go");
    client.wait_for_output("early");
    cluster.wait_until("the output is noted", || changes() != before);
    assert_eq!(cut_off(client), "early\n");

    for listing in [&["frameworks"][..], &["tasks"], &["status"], &["explain", name]] {
        assert!(!cluster.json(listing).to_string().contains("hunter2"), "{listing:?}");
    }
    touch(&cluster, "gate");
    cluster.wait_until("it ends unwatched", || cluster.tasks_in("failed").len() == 1);
    let ran = cluster.allot(["attach", name]);
    assert_eq!((ran.code(), ran.stdout.as_str()), (Some(7), "late\n"), "{ran}");
    let gone = cluster.allot(["attach", name]);
    assert!(gone.code() == Some(125) && gone.stderr.contains("there is no run named"), "{gone}");
    assert!(cluster.list(["frameworks"]).is_empty());
}

#[test]
fn a_client_that_is_still_there_is_fenced_and_kills_nothing() {
    let cluster = Cluster::start();
    let first = start(&cluster, &["--name", "one", "--role", "eng"], &format!("echo up; {GATE}"));
    first.wait_for_output("up\n");
    let second = cluster.spawn(["attach", "one"]);
    let fenced = first.wait();
    assert_eq!(fenced.code(), Some(125));
    assert!(fenced.stderr.contains("another client has attached to one"), "{fenced}");
    assert_eq!(cluster.list(["frameworks"])[0]["roles"][0], "eng");
    touch(&cluster, "gate");
    second.wait().success();
}

#[test]
fn a_run_that_was_being_stopped_starts_nothing_more() {
    let cluster = Cluster::with_agent(&["--resources", "cpus:0.04;mem:1GiB"]);
    let script = format!("trap '' TERM; echo up; {GATE}");
    let client = start(&cluster, &["-n", "5", "--name", "halt", "--grace", "1h"], &script);
    client.wait_for_output("up\n");
    client.signal(Signal::SIGINT);
    cluster.wait_until("the kill is under way", || cluster.tasks_in("killing").len() == 1);
    cut_off(client);
    touch(&cluster, "gate");
    assert_eq!(cluster.allot(["attach", "halt"]).code(), Some(130));
    assert_eq!(cluster.list(["tasks"]).len(), 1);
}

#[test]
fn a_client_that_wakes_up_carries_on_and_its_run_is_kept_for_a_week() {
    let mut cluster = Cluster::with_master(&[]);
    cluster.add_agent(&["--resources", "cpus:0.04;mem:1GiB"]);
    let script = format!("echo up; {GATE}; echo end");
    let client = start(&cluster, &["-n", "2", "--name", "nap"], &script);
    client.wait_for_output("up\n");
    client.signal(Signal::SIGSTOP);
    // This breaks its connection, as a sleep does.
    cluster.kill_master();
    cluster.restart_master();
    let runs = tokio::runtime::Runtime::new().unwrap().block_on(async {
        Operator::connect(&cluster.address()).await.unwrap().frameworks().await.unwrap()
    });
    assert_eq!(runs[0].info.as_ref().unwrap().failover_timeout_millis, Some(7 * 24 * 3_600_000));
    touch(&cluster, "gate");
    cluster.wait_until("one ends unwatched", || cluster.tasks_in("finished").len() == 1);

    // The name still leads to the results, so it is not given away.
    let refused = start(&cluster, &["--name", "nap"], "true").wait();
    assert!(refused.code() == Some(125) && refused.stderr.contains("attach nap"), "{refused}");
    client.signal(Signal::SIGCONT);
    let shown = sorted(client.wait().success().stdout.lines());
    assert_eq!(shown, ["[0] end", "[0] up", "[1] end", "[1] up"]);
}

#[tokio::test]
async fn a_run_asks_the_master_to_keep_its_tasks_beyond_that_week() {
    let cluster = Cluster::start();
    let client = start(&cluster, &["--name", "long"], &format!("echo up; {GATE}"));
    client.wait_for_output("up\n");
    cut_off(client);
    let brief = Framework::builder("long").failover_timeout(Duration::ZERO);
    brief.connect(&cluster.address()).await.unwrap().detach().await.unwrap();
    // The master has dealt with the timeout before it has run another task.
    cluster.allot(["run", "--cpus", "0.04", "--mem", "32", "--", "true"]).success();
    assert_eq!(cluster.tasks_in("running").len(), 1);
}

#[test]
fn a_client_that_outlives_its_terminal_leaves_the_run_and_its_output_for_the_next() {
    let cluster = Cluster::start();
    let terminal =
        nix::pty::posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC).unwrap();
    nix::pty::unlockpt(&terminal).unwrap();
    let screen = nix::pty::ptsname_r(&terminal).unwrap();
    let script = format!("{GATE}; echo unseen; until [ -e go ]; do sleep 0.05; done");
    let mut shell = Command::new("/bin/sh");
    let allot = cluster.command("allot");
    shell.env_clear().envs(allot.get_envs().filter_map(|(name, value)| Some((name, value?))));
    shell.current_dir(cluster.scratch());
    shell.args(["-c", r#"exec "$0" run --name tty --mem 32 --cwd "$PWD" -- sh -c "$1" >"$2""#]);
    let client = Site::start(&cluster, shell.arg(binary("allot")).args([script, screen]));
    cluster.wait_until("it runs", || cluster.tasks_in("running").len() == 1);
    drop(terminal);
    touch(&cluster, "gate");
    let left = client.wait();
    assert!(left.code() == Some(125) && left.stderr.contains("the terminal is gone"), "{left}");
    touch(&cluster, "go");
    assert_eq!(cluster.allot(["attach", "tty"]).success().stdout, "unseen\n");
}

#[test]
fn an_interrupt_at_any_moment_of_the_start_frees_the_name() {
    let cluster = Cluster::with_master(&[]);
    let catches_interrupt = |pid| {
        let status = proc_file(pid, "status");
        let caught = status.lines().find_map(|line| line.strip_prefix("SigCgt:"));
        caught.is_some_and(|mask| u64::from_str_radix(mask.trim(), 16).unwrap() & 0b10 != 0)
    };
    for millis in 0..40 {
        let client = start(&cluster, &["--name", "hasty"], "true");
        while client.is_running() && !catches_interrupt(client.pid()) {
            std::thread::yield_now();
        }
        std::thread::sleep(Duration::from_millis(millis));
        client.signal(Signal::SIGINT);
        let ran = client.wait();
        assert_eq!(ran.code(), Some(130), "{ran}");
        assert!(cluster.list(["frameworks"]).is_empty(), "stranded after {millis} ms");
    }
}

#[test]
fn a_client_that_leaves_without_reaching_the_master_says_that_its_tasks_run_on() {
    let mut cluster = Cluster::start();
    let client = start(&cluster, &["--name", "left"], &format!("echo up; {GATE}"));
    client.wait_for_output("up\n");
    cluster.kill_master();
    client.wait_for_output("lost the master");
    client.signal(Signal::SIGINT);
    client.wait_for_output("interrupt again");
    client.signal(Signal::SIGINT);
    let left = client.wait();
    assert!(left.stderr.contains("`allot framework teardown left`"), "{left}");
    cluster.restart_master();
    touch(&cluster, "gate");
    cluster.allot(["attach", "left"]).success();
}

#[tokio::test]
async fn a_framework_that_is_no_run_is_left_alone_and_its_notes_reach_its_successor() {
    let cluster = Cluster::start();
    let key = |name: &str| name.parse::<NoteKey>().unwrap();
    let mut first = Framework::builder("service").connect(&cluster.address()).await.unwrap();
    let refused = cluster.allot(["attach", "service"]);
    assert!(refused.code() == Some(125) && refused.stderr.contains("is not a run"), "{refused}");

    first.set_note(key("cursor"), *b"41").unwrap();
    first.submit(Task::command(["true"]));
    within_deadline("the task ends", async {
        while let Some(event) = first.next_event().await.unwrap() {
            assert!(!matches!(event, Event::Disconnected { .. }), "{event:?}");
        }
    })
    .await;
    first.set_note(key("cursor"), *b"42").unwrap();
    first.detach().await.unwrap();

    let address = cluster.address();
    let follow = |name| Framework::builder(name).successor(key("cursor")).connect(&address);
    assert_eq!(follow("nobody").await.unwrap_err().refusal_kind(), Some(RefusalKind::NotFound));
    let second = follow("service").await.unwrap();
    assert_eq!(second.note_keys(), [key("cursor")]);
    assert_eq!(second.note(&key("cursor")).as_deref(), Some(&b"42"[..]));
}
