//! The archive through kills, restores, damage, new members and an upgrade.

use std::collections::BTreeSet;
use std::fs;

use allot_tests::{Cluster, Group, Signal, wait_for, wait_until};
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use serde_json::Value;

use crate::history::{assert_near, cpu_seconds};
use crate::run::run;

const ALL: [usize; 3] = [0, 1, 2];

fn ids(rows: &[Value]) -> Vec<&str> {
    rows.iter().map(|it| it["id"].as_str().unwrap()).collect()
}

/// The archive has each of the tasks that the core lists once, and their sum.
#[track_caller]
fn assert_accounts(list: impl Fn(&str) -> Vec<Value>, count: usize) {
    let (tasks, history, usage) = (list("tasks"), list("history"), list("usage --by role"));
    assert_eq!((tasks.len(), history.len()), (count, count));
    assert_eq!(BTreeSet::from_iter(ids(&tasks)), BTreeSet::from_iter(ids(&history)));
    assert_eq!((usage.len(), &usage[0]["tasks"]), (1, &Value::from(count)));
    assert_near(&usage[0]["allocated_cpu_seconds"], cpu_seconds(&tasks, "launched_at"), 1e-3);
}

fn kill_leader(group: &mut Group, members: &[usize]) {
    let leader = group.wait_for_members(members);
    group.masters[leader].daemon.kill();
    group.leader_among(&Vec::from_iter(members.iter().copied().filter(|&it| it != leader)));
    group.restart_master(leader);
}

#[test]
fn nothing_is_lost_or_doubled_through_leader_kills_a_lost_agent_and_a_restore() {
    let mut group = Group::start(&[]);
    (0..2).for_each(|_| _ = group.add_agent(&["--resources", "cpus:1;mem:1GiB"]));
    let follower = group.spawn(["events", "-f", "--json"]);
    let sweep = group.spawn("run -n 300 --cpus 0.25 --mem 32MiB -- sleep 0.1".split(' '));
    for done in [20, 100, 180] {
        wait_until("more tasks", || group.list("tasks").len() >= done);
        kill_leader(&mut group, &ALL);
    }
    sweep.wait().success();
    let doomed = group.spawn("run -n 2 --cpus 1 --retries 0 -- sleep 600".split(' '));
    let running = || group.list("history --state running").len();
    wait_until("both run", || running() == 2);
    group.allot(["agent", "gone", "agent-1", "--force"]).success();
    wait_until("one is lost", || running() == 1);
    doomed.signal(Signal::SIGINT);
    doomed.wait();
    wait_until("none is live", || group.list("tasks --live").is_empty());
    assert_eq!(group.list("history --state lost").len(), 1);
    let count = group.list("tasks").len();
    assert!(count >= 302);
    assert_accounts(|it| group.list(it), count);

    let events = group.list("events --since 1h");
    let last = format!("\"{}\"", ids(&events).pop().unwrap());
    let printed = || Some(follower.stdout()).filter(|it| it.contains(&last) && it.ends_with('\n'));
    let lines = wait_for("the follower has all", printed);
    let followed = lines.lines().map(|it| serde_json::from_str::<Value>(it).unwrap());
    assert!(followed.take(events.len()).eq(events.iter().cloned()));
    for at in [0, 249, 250, events.len() - 2] {
        let after = group.list(&format!("events --after {}", ids(&events)[at]));
        assert_eq!(after[..events.len() - at - 1], events[at + 1..]);
    }

    let file = group.scratch().join("backup").display().to_string();
    group.allot(["backup", "save", &file]).success();
    let history = group.list("history");
    let mut restored = Cluster::with_master(&[]);
    restored.kill_master();
    let dir = restored.master.data_dir().display().to_string();
    fs::remove_dir_all(&dir).unwrap();
    restored.allot(["backup", "restore", &file, "--data-dir", &dir]).success();
    restored.restart_master();
    assert_eq!(restored.list(["history"]), history);
    assert_accounts(|it| restored.list(it.split(' ')), count);
}

#[test]
fn a_new_member_and_one_whose_archive_is_damaged_copy_it_from_the_others() {
    let mut group = Group::start(&[]);
    group.add_agent(&[]);
    let sweep = |group: &Group| group.allot("run -n 5 --cpus 0.1 -- true".split(' ')).success();
    sweep(&group);
    let first = group.list("history");
    // Pages are deleted with later commits, once all members have them.
    let backup = group.scratch().join("backup").display().to_string();
    wait_until("the records have lost the first page", || {
        group.allot(["backup", "save", &backup, "--force"]).success();
        let first_page = format!("archive/{:020}", 1);
        !String::from_utf8_lossy(&fs::read(&backup).unwrap()).contains(&first_page)
    });
    let victim = (group.wait_for_members(&ALL) + 1) % 3;
    group.masters[victim].daemon.stop(Signal::SIGTERM).success();
    let file = group.masters[victim].daemon.data_dir().join("state/archive.sqlite");
    fs::write(file, "no database ".repeat(1000)).unwrap();
    group.restart_master(victim);
    group.masters[victim].daemon.process().wait_for_output("the archive is damaged");
    let newcomer = group.start_newcomer(&[]);
    group.allot(["masters", "add", &group.masters[newcomer].address]).success();
    sweep(&group);

    // A follower answers no query, so each is asked through a backup of its directory.
    let members = [0, 1, 2, newcomer];
    for index in [victim, newcomer] {
        let dir = group.masters[index].daemon.data_dir().display().to_string();
        wait_until("it has caught up", || {
            group.wait_for_members(&members);
            group.masters[index].daemon.stop(Signal::SIGTERM).success();
            let file = format!("{dir}.backup");
            let saved = group.allot(["backup", "save", &file, "--force", "--data-dir", &dir]);
            group.restart_master(index);
            saved.status.success()
        });
        let mut alone = Cluster::with_master(&[]);
        alone.kill_master();
        let own = alone.master.data_dir().display().to_string();
        fs::remove_dir_all(&own).unwrap();
        alone.allot(["backup", "restore", &format!("{dir}.backup"), "--data-dir", &own]).success();
        alone.restart_master();
        assert_eq!(alone.list(["history"])[..5], first);
        assert_accounts(|it| alone.list(it.split(' ')), 10);
    }
}

#[test]
fn masters_upgrade_one_at_a_time_and_the_archive_begins_with_the_last() {
    let mut group = Group::start(&["--without-archive"]);
    group.add_agent(&[]);
    let service = group.spawn("run --cpus 0.1 -- sleep 600".split(' '));
    for index in ALL {
        group.allot("run -n 3 --cpus 0.1 -- true".split(' ')).success();
        assert!(group.allot(["history"]).failure().stderr.contains("all of its masters"));
        group.masters[index].daemon.flags.retain(|it| it != "--without-archive");
        group.restart_master(index);
        group.wait_for_members(&ALL);
    }
    wait_until("it has an archive", || group.allot(["history"]).status.success());
    assert_eq!(group.list("history --state running").len(), 1);
    service.signal(Signal::SIGINT);
    service.wait();
    kill_leader(&mut group, &ALL);
    assert_accounts(|it| group.list(it), 10);
}

#[test]
fn a_full_archive_takes_from_the_tenant_that_has_most_and_keeps_its_usage() {
    let mut cluster = Cluster::with_master(&["--history-size=1MiB"]);
    cluster.add_agent(&[]);
    run(&cluster, &["--role=quiet"], "true").success();
    for round in 0..4 {
        // Each of these has a long command of its own.
        let words = (0..40).map(|at| format!("#{round}-{at} {}", "x".repeat(8000)));
        let runs = words.map(|it| crate::run::start(&cluster, &["--role=loud"], &it));
        Vec::from_iter(runs).into_iter().for_each(|it| drop(it.wait().success()));
    }
    let count = |role: &str| cluster.list(["history", "--role", role]).len();
    cluster.wait_until("the loud tenant has lost some", || count("loud") < 160);
    assert!(count("quiet") == 1 && count("loud") > 40);
    assert_eq!(cluster.list(["usage"])[0]["tasks"], 160);
}

#[test]
fn a_task_that_ended_after_the_backup_is_charged_only_up_to_it() {
    let mut cluster = Cluster::with_master(&["--agent-timeout=2s", "--lost-after=3s"]);
    (0..2).for_each(|_| _ = cluster.add_agent(&["--resources", "cpus:1;mem:1GiB"]));
    let pair = cluster.spawn("run -n 2 --cpus 1 -- sleep 600".split(' '));
    cluster.wait_until("both run", || cluster.tasks_in("running").len() == 2);
    let file = cluster.scratch().join("backup").display().to_string();
    cluster.allot(["backup", "save", &file]).success();
    let charged = |cluster: &Cluster| cluster.list(["usage"])[0]["allocated_cpu_seconds"].as_f64();
    let at_backup = charged(&cluster);
    pair.signal(Signal::SIGINT);
    pair.wait();

    // One agent says that it no longer has its task, and the other never returns.
    cluster.kill_agent(1);
    cluster.kill_master();
    let dir = cluster.master.data_dir().display().to_string();
    fs::remove_dir_all(&dir).unwrap();
    cluster.allot(["backup", "restore", &file, "--data-dir", &dir]).success();
    cluster.restart_master();
    cluster.wait_until("both have ended", || cluster.list(["tasks", "--live"]).is_empty());
    cluster.wait_until("it is stored", || cluster.list(["usage"])[0]["tasks"] == 2);
    assert!(Some(0.0) < charged(&cluster) && charged(&cluster) <= at_backup);
}

#[test]
fn tasks_run_while_the_archive_and_its_queries_are_stuck() {
    let cluster = Cluster::start();
    run(&cluster, &[], "true").success();
    assert_eq!(cluster.list(["history"]).len(), 1);
    // These bytes are the locks of SQLite's writer and readers.
    let index = cluster.master.data_dir().join("state/archive.sqlite-shm");
    let index = fs::File::options().read(true).write(true).open(index).unwrap();
    let locks = libc::flock {
        l_type: libc::F_WRLCK as _,
        l_whence: libc::SEEK_SET as _,
        l_start: 120,
        l_len: 8,
        l_pid: 0,
    };
    cluster.wait_until("it is locked", || fcntl(&index, FcntlArg::F_OFD_SETLK(&locks)).is_ok());
    let query = cluster.spawn(["usage", "--json"]);
    run(&cluster, &["-n", "3"], "true").success();
    assert!(query.is_running());
    drop(index);
    assert_accounts(|it| cluster.list(it.split(' ')), 4);
}
