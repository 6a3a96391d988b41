//! `allot events` and the SDK's event stream, against a real master.

use allot_sdk::{Framework, Operator};
use allot_tests::{Cluster, Process, Signal, within_deadline};
use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::schedulers::*;

fn events(cluster: &Cluster, flags: &str) -> Vec<Value> {
    cluster.list(["events"].into_iter().chain(flags.split_whitespace()))
}

fn whats(events: &[Value]) -> Vec<&str> {
    events.iter().map(|event| event["what"].as_str().unwrap_or("missed")).collect()
}

/// What a follower has printed, once that includes the whole line of an event with this text.
fn followed(cluster: &Cluster, follower: &Process, text: &str) -> Vec<Value> {
    let printed = || Some(follower.stdout()).filter(|it| it.contains(text) && it.ends_with('\n'));
    let lines = cluster.wait_for(text, printed);
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[tokio::test]
async fn every_kind_is_logged_filtered_and_printed_as_text() {
    let cluster = sixteen(&[]);
    cluster.allot(["run", "--name", "once", "--", "true"]).success();
    let mut hoarder = open(&cluster, "hoarder").await;
    let _offer = next_offer(&mut hoarder).await;
    cluster.allot(["agent", "cordon", "agent-0", "--reason", "a\x1b[2J\nb"]).success();
    cluster.allot(["revocation", "dry-run"]).success();
    assert_eq!(cluster.json(["status"])["revocation"], "dry-run");
    assert!(cluster.allot(["status"]).stdout.contains("dry-run, 0 in progress"));

    let tasks = events(&cluster, "--kind task");
    assert!(whats(&tasks).ends_with(&["running", "finished"]), "{tasks:?}");
    assert_eq!([&tasks[0]["framework"], &tasks[0]["hostname"]], ["once", "agent-0"]);
    assert_eq!(
        events(&cluster, &format!("--task {}", tasks[0]["task_id"].as_str().unwrap())),
        tasks
    );
    assert_eq!(whats(&events(&cluster, "--framework hoarder")), ["connected", "rescinded"]);
    let others = events(&cluster, "--kind agent,revocation");
    assert_eq!(whats(&others), ["connected", "cordoned", "mode"]);
    assert_eq!(others[1]["message"], "agent agent-0 is cordoned: a\x1b[2J\nb");
    assert_eq!(events(&cluster, "--kind agent,revocation --agent agent-0"), others[..2]);

    let all = events(&cluster, "");
    assert_eq!(events(&cluster, &format!("--after {}", all[1]["id"].as_str().unwrap())), all[2..]);
    let text = cluster.allot(["events"]).success().stdout;
    assert_eq!(text.lines().count(), all.len());
    assert!(text.contains("is cordoned: a\\u{1b}[2J\\nb\n"), "{text}");

    assert_eq!(cluster.allot(["events", "--kind", "tsak"]).code(), Some(2));
    for args in [&["events", "--after", "7"][..], &["events", "-f", "--after", "7"]] {
        assert!(cluster.allot(args).failure().stderr.contains("invalid event id"));
    }
}

#[tokio::test]
async fn a_revocation_is_explained_and_says_who_lost_what_to_whom_and_why() {
    let cluster = sixteen(&["--revocation=dry-run", "--revoke-after=200ms", "--min-runtime=1ms"]);
    let mut low = join(&cluster, Framework::builder("low").role("eng")).await;
    low.submit(sleep("600", size(16, 1)));
    next_running(&mut low).await;
    let victim = cluster.tasks_in("running")[0]["id"].clone();
    let mut high = join(&cluster, Framework::builder("high").role("eng")).await;
    high.submit(sleep("600", size(16, 1)).priority(5));
    cluster.wait_until("a dry run", || !events(&cluster, "--kind revocation").is_empty());
    let why = cluster.json(["explain", "high"])["demands"][0]["revocation"].clone();
    assert!(why.as_str().unwrap().contains("dry run"), "{why}");
    let text = cluster.allot(["explain", "high"]).success().stdout;
    assert!(text.contains("\n  Revocation   as things stand"), "{text}");

    cluster.allot(["revocation", "on"]).success();
    next_running(&mut high).await;
    let mut story = events(&cluster, "--kind revocation --framework high");
    story.dedup_by_key(|event| event["what"].clone());
    assert_eq!(whats(&story), ["would_revoke", "noticed", "signalled", "completed"]);
    for event in &story[..3] {
        let facts = ["framework", "task_id", "hostname", "claimant", "reason"].map(|it| &event[it]);
        assert_eq!(json!(facts), json!(["low", victim, "agent-0", "high", "priority"]));
        let message = event["message"].as_str().unwrap();
        assert!(message.starts_with("low ") && message.contains("(cpus:16;"), "{message}");
        assert!(message.ends_with("for high's higher priority in role eng"), "{message}");
    }
}

#[test]
fn a_follower_resumes_after_a_restart_and_misses_nothing() {
    let mut cluster = Cluster::with_master(&[]);
    let follower = cluster.spawn(["events", "-f", "--json", "--kind", "revocation"]);
    cluster.allot(["revocation", "off"]).success();
    let first = followed(&cluster, &follower, "now off").remove(0);

    cluster.master.stop(Signal::SIGTERM).success();
    cluster.restart_master();
    cluster.allot(["revocation", "dry-run"]).success();
    let seen = followed(&cluster, &follower, "now dry-run");
    assert_eq!(whats(&seen), ["mode", "mode"]);
    assert_eq!(
        events(&cluster, &format!("--kind revocation --after {}", first["id"].as_str().unwrap())),
        seen[1..]
    );
}

#[tokio::test]
async fn without_an_archive_a_watch_that_has_seen_no_event_still_learns_of_a_restart() {
    let mut cluster = Cluster::with_master(&["--without-archive"]);
    let mut watch = Operator::connect(&cluster.address()).await.unwrap().watch_events(None);
    let first = within_deadline("the first batch", watch.next()).await.unwrap();
    assert_eq!((first.missed, first.caught_up, first.events.len()), (false, true, 0));
    cluster.restart_master();
    assert!(within_deadline("the next batch", watch.next()).await.unwrap().missed);
}

#[tokio::test]
async fn a_watch_whose_connection_breaks_loses_and_repeats_nothing() {
    let cluster = Cluster::start();
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (front, back) = (listener.local_addr().unwrap().to_string(), cluster.address());
    let (opened, mut connections) = tokio::sync::mpsc::unbounded_channel();
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let mut master = tokio::net::TcpStream::connect(&back).await.unwrap();
            let copy = async move { tokio::io::copy_bidirectional(&mut client, &mut master).await };
            opened.send(tokio::spawn(copy)).unwrap();
        }
    });
    let mut watch = Operator::connect(&front).await.unwrap().watch_events(None);
    let mut seen = within_deadline("the first batch", watch.next()).await.unwrap().events;
    while let Ok(connection) = connections.try_recv() {
        connection.abort();
    }
    let operator = Operator::connect(&cluster.address()).await.unwrap();
    operator.cordon(&["agent-0"], "").await.unwrap();
    let batch = within_deadline("the next batch", watch.next()).await.unwrap();
    assert!(!batch.missed && connections.try_recv().is_ok());
    seen.extend(batch.events);
    assert_eq!(seen, operator.events(None).await.unwrap().events);
}

/// Logs an event for each of four agents, `count` times.
async fn churn(operator: &Operator, count: usize, reason_bytes: usize) {
    let mut calls = JoinSet::new();
    for caller in 0..50 {
        let operator = operator.clone();
        calls.spawn(async move {
            let agents = [0, 1, 2, 3].map(|index| format!("agent-{index}"));
            for call in (caller..count).step_by(50) {
                operator.cordon(&agents, &format!("{call:reason_bytes$}")).await.unwrap();
            }
        });
    }
    within_deadline("the calls", calls.join_all()).await;
}

#[tokio::test]
async fn a_reader_that_never_reads_holds_nobody_up_and_misses_nothing() {
    let mut cluster = Cluster::with_master(&[]);
    (0..4).for_each(|_| _ = cluster.add_agent(&[]));
    let operator = Operator::connect(&cluster.address()).await.unwrap();
    let mut stuck = operator.watch_events(None);
    let mut seen = within_deadline("the first batch", stuck.next()).await.unwrap().events;

    // 8 MB are more than the buffers on the way hold, and the rest is more than the master keeps
    // in memory.
    churn(&operator, 1000, 2000).await;
    churn(&operator, 2500, 1).await;
    let kept = events(&cluster, "");
    assert_eq!(kept.len(), 10_000);
    let page = operator.events(None).await.unwrap();
    assert_eq!((page.events.len(), page.caught_up), (250, false));

    within_deadline("the reader catches up", async {
        while seen.last().is_none_or(|it| kept[9999]["id"] != it.id) {
            let batch = stuck.next().await.unwrap();
            assert!(!batch.missed);
            seen.extend(batch.events);
        }
    })
    .await;
    assert!(seen.len() > 14_000);
    assert!(
        seen[seen.len() - 10_000..].iter().map(|it| &it.id).eq(kept.iter().map(|it| &it["id"]))
    );
    assert_eq!(events(&cluster, "--since 1h").len(), seen.len());
}

#[tokio::test]
async fn the_sixty_fifth_reader_is_refused_until_one_leaves() {
    let cluster = Cluster::with_master(&[]);
    let operator = Operator::connect(&cluster.address()).await.unwrap();
    let mut readers = Vec::from_iter((0..64).map(|_| operator.watch_events(None)));
    for reader in &mut readers {
        within_deadline("the first batch", reader.next()).await.unwrap();
    }
    let error = operator.events(None).await.unwrap_err();
    assert!(error.is_transient() && error.to_string().contains("64 clients"), "{error}");
    readers.pop();
    eventually("there is room", async || operator.events(None).await.is_ok()).await;
}
