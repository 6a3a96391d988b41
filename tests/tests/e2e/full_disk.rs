//! Daemons on a disk that fills up: they stop and say why, and start whole once there is room.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::process::Command;

use allot_tests::{Cluster, Daemon, Finished};
use nix::sched::{CloneFlags, unshare};

use crate::fixtures::lead;
use crate::run::start;

const BYTES: u64 = 16 << 20;

/// A tmpfs that only this thread and its children see.
struct SmallDisk(PathBuf);

impl SmallDisk {
    fn mount(path: &Path) -> Self {
        let mount = |command: &mut Command| assert!(command.status().unwrap().success());
        fs::create_dir_all(path).unwrap();
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        mount(Command::new("mount").args(["--make-rprivate", "/"]));
        let options = format!("size={BYTES},mode=755");
        mount(Command::new("mount").args(["-t", "tmpfs", "-o", &options, "tmpfs"]).arg(path));
        Self(path.into())
    }

    fn fill(&self) {
        let ballast = File::options().create(true).append(true).open(self.0.join("ballast"));
        let outcome = io::copy(&mut io::repeat(0).take(2 * BYTES), &mut ballast.unwrap());
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::StorageFull);
    }

    fn make_room(&self) {
        fs::remove_file(self.0.join("ballast")).unwrap();
    }

    #[track_caller]
    fn is_blamed(&self, end: Finished) {
        let end = end.failure();
        let last = end.stderr.lines().last().unwrap_or_default();
        assert!(last.contains("No space left on device"), "{end}");
        assert!(last.contains(self.0.to_str().unwrap()), "{end}");
    }

    /// As often as a service manager might try.
    #[track_caller]
    fn keeps_from_starting(&self, daemon: &mut Daemon) {
        for _ in 0..3 {
            self.fill();
            daemon.spawn();
            self.is_blamed(daemon.wait());
        }
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}

/// A task that runs until the file `gate` exists, and notes each of its starts in `starts`.
fn gated(gate: &str) -> String {
    format!("echo $ALLOT_TASK_ID >> starts; until [ -e {gate} ]; do sleep 0.2; done")
}

fn starts(cluster: &Cluster) -> usize {
    fs::read_to_string(cluster.scratch().join("starts")).unwrap_or_default().lines().count()
}

fn a_master_stops_and_loses_nothing(in_a_group: bool) {
    let mut cluster = Cluster::with_master(&[]);
    cluster.kill_master();
    if in_a_group {
        let address = cluster.address();
        cluster.master.flags.extend(["--peers".into(), address.into()]);
    }
    let disk = SmallDisk::mount(cluster.master.data_dir());
    disk.keeps_from_starting(&mut cluster.master);
    disk.make_room();
    lead(&mut cluster);
    cluster.add_agent(&[]);
    let run = start(&cluster, &[], &gated("gate"));
    cluster.wait_until("the task runs", || starts(&cluster) == 1);
    let set = |role: &str| cluster.spawn(["role", "set", role, "--weight", "2"]);
    set("before").wait().success();

    disk.fill();
    let mut acknowledged = vec!["before".to_string()];
    for role in (0..500).map(|number| format!("role-{number}")) {
        let command = set(&role);
        let master = cluster.master.process();
        cluster.wait_until("an answer", || !command.is_running() || !master.is_running());
        if command.is_running() || !command.wait().status.success() {
            break;
        }
        acknowledged.push(role);
    }
    disk.is_blamed(cluster.master.wait());
    disk.keeps_from_starting(&mut cluster.master);

    disk.make_room();
    lead(&mut cluster);
    let roles = cluster.list(["roles"]);
    for role in acknowledged {
        assert!(roles.iter().any(|it| it["name"] == *role && it["weight"] == 2.0), "{role}");
    }
    fs::write(cluster.scratch().join("gate"), "").unwrap();
    run.wait().success();
    assert_eq!(starts(&cluster), 1);
}

#[test]
#[ignore = "needs root, to mount a small disk"]
fn a_single_master_stops_and_loses_nothing() {
    a_master_stops_and_loses_nothing(false);
}

#[test]
#[ignore = "needs root, to mount a small disk"]
fn a_member_of_a_group_stops_and_loses_nothing() {
    a_master_stops_and_loses_nothing(true);
}

#[test]
#[ignore = "needs root, to mount a small disk"]
fn an_agent_stops_and_still_reports_the_tasks_that_ended_meanwhile() {
    let mut cluster = Cluster::with_master(&[]);
    cluster.define_agent(&["--disk-reserve", "1MiB"]);
    let disk = SmallDisk::mount(cluster.agents[0].daemon.data_dir());
    disk.keeps_from_starting(&mut cluster.agents[0].daemon);
    disk.make_room();
    cluster.restart_agent(0);
    let id = cluster.list(["agents"])[0]["id"].clone();
    // Enough, and with ids so long, that forgetting them needs a new block.
    let short = start(&cluster, &["-n", "39", "--name", &"n".repeat(100)], &gated("first"));
    let long = start(&cluster, &[], &gated("second"));
    cluster.wait_until("all run", || cluster.tasks_in("running").len() == 40);

    disk.fill();
    fs::write(cluster.scratch().join("first"), "").unwrap();
    disk.is_blamed(cluster.agents[0].daemon.wait());
    disk.keeps_from_starting(&mut cluster.agents[0].daemon);

    disk.make_room();
    cluster.restart_agent(0);
    assert_eq!(cluster.list(["agents"])[0]["id"], id);
    short.wait().success();
    fs::write(cluster.scratch().join("second"), "").unwrap();
    long.wait().success();
    assert_eq!((starts(&cluster), cluster.tasks_in("finished").len()), (40, 40));
}
