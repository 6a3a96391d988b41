//! Daemons on a disk that fills up: they stop and say why, and start whole once there is room. Tasks
//! that fill an agent's disk harm neither the agent nor other tasks.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use allot_tests::{Cluster, Daemon, Finished, Process};
use nix::sched::{CloneFlags, unshare};

use crate::fixtures::lead;
use crate::run::start;

const BYTES: u64 = 16 << 20;

/// A file system that only this thread and its children see.
struct SmallDisk(PathBuf);

impl SmallDisk {
    fn mount(path: &Path) -> Self {
        Self::of_size(path, BYTES)
    }

    fn of_size(path: &Path, bytes: u64) -> Self {
        Self::mount_with(path, &["-t", "tmpfs", "-o", &format!("size={bytes},mode=755"), "tmpfs"])
    }

    fn mount_with(path: &Path, args: &[&str]) -> Self {
        let mount = |command: &mut Command| assert!(command.status().unwrap().success());
        fs::create_dir_all(path).unwrap();
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        mount(Command::new("mount").args(["--make-rprivate", "/"]));
        mount(Command::new("mount").args(args).arg(path));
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
    // With this it would start.
    let _ = fs::remove_file(disk.0.join("supervisor/ballast"));
    disk.keeps_from_starting(&mut cluster.agents[0].daemon);

    disk.make_room();
    cluster.restart_agent(0);
    assert_eq!(cluster.list(["agents"])[0]["id"], id);
    short.wait().success();
    fs::write(cluster.scratch().join("second"), "").unwrap();
    long.wait().success();
    assert_eq!((starts(&cluster), cluster.tasks_in("finished").len()), (40, 40));
}

/// An agent with default settings on a disk of its own.
fn agent_on_a_disk_of(bytes: u64) -> (Cluster, SmallDisk) {
    let mut cluster = Cluster::with_master(&[]);
    cluster.define_agent(&[]);
    let disk = SmallDisk::of_size(cluster.agents[0].daemon.data_dir(), bytes);
    cluster.restart_agent(0);
    (cluster, disk)
}

/// A task whose sandbox grows a little, until the file `gate` exists.
fn innocent(cluster: &Cluster) -> Process {
    let gate = cluster.scratch().join("gate");
    let script = format!("until [ -e {gate:?} ]; do seq 999 >> log; sleep 0.2; done; echo result");
    let run = cluster.spawn(["run", "--cpus", "0.1", "--mem", "32MiB", "--", "sh", "-c", &script]);
    cluster.wait_until("it runs", || cluster.tasks_in("running").len() == 1);
    run
}

#[track_caller]
fn is_unharmed(cluster: &Cluster, innocent: Process) {
    fs::write(cluster.scratch().join("gate"), "").unwrap();
    assert_eq!(innocent.wait().success().stdout, "result\n");
    assert!(cluster.agents[0].daemon.process().is_running());
}

#[test]
#[ignore = "needs root, to mount a small disk"]
fn tasks_that_only_print_fill_no_disk() {
    let (cluster, _disk) = agent_on_a_disk_of(200 << 20);
    let bystander = innocent(&cluster);
    let file = cluster.scratch().join("loud.toml");
    let job = "name = 'loud'\nkind = 'batch'\ncount = 40\ncpus = 0.3\nmem = '32MiB'\n\
               command = 'head -c 60M /dev/zero'";
    fs::write(&file, job).unwrap();
    cluster.allot(["job", "run", "--wait", file.to_str().unwrap()]).success();
    is_unharmed(&cluster, bystander);
}

#[test]
#[ignore = "needs root, to mount a small disk"]
fn the_task_whose_sandbox_fills_the_disk_is_ended_and_no_other() {
    let (cluster, _disk) = agent_on_a_disk_of(400 << 20);
    let bystander = innocent(&cluster);
    let script = "for i in $(seq 1000); do head -c 1M /dev/zero >> f; sleep 0.05; done";
    let filler = cluster.allot(["run", "--", "sh", "-c", script]).failure();
    assert!(filler.stderr.contains("went over its disk limit"), "{filler}");
    is_unharmed(&cluster, bystander);
}

#[test]
#[ignore = "needs root, to mount a small disk"]
fn output_that_a_full_disk_refuses_is_no_success() {
    let mut cluster = Cluster::with_master(&[]);
    cluster.define_agent(&[]);
    // Only the output's disk, so that the agent's own writes cannot fail first.
    let stdout = SmallDisk::mount(&cluster.agents[0].daemon.data_dir().join("stdout"));
    stdout.fill();
    cluster.restart_agent(0);
    let ran = cluster.allot(["run", "--", "echo", "result"]);
    assert_eq!((ran.code(), &*ran.stdout), (Some(125), ""), "{ran}");
    assert!(ran.stderr.contains("7 bytes") && ran.stderr.contains("lost"), "{ran}");

    let id = cluster.tasks_in("finished")[0]["id"].as_str().unwrap().to_owned();
    let logs = || cluster.allot(["logs", &id]).success().stderr;
    assert!(logs().contains("7 bytes of stdout, which are lost"), "{}", logs());
    // As on a disk that has no room even for the mark of a gap.
    fs::remove_dir_all(stdout.0.join(format!("{id}+"))).unwrap();
    assert!(logs().contains("the last 7 bytes of output are lost"), "{}", logs());
}

#[test]
#[ignore = "needs root, to mount a small disk"]
fn an_agent_makes_room_before_it_opens_its_state() {
    let (mut cluster, disk) = agent_on_a_disk_of(BYTES);
    let id = cluster.list(["agents"])[0]["id"].clone();
    cluster.allot(["run", "--", "echo", "kept"]).success();
    let ballast = disk.0.join("supervisor/ballast");
    cluster.wait_until("it has put room aside", || ballast.exists());
    cluster.kill_agent(0);
    disk.fill();
    cluster.restart_agent(0);

    // One long file of output and no room put aside, as release 0.1 leaves a disk.
    cluster.kill_agent(0);
    assert!(!ballast.exists());
    disk.fill();
    fs::rename(disk.0.join("ballast"), disk.0.join("stdout/loud")).unwrap();
    cluster.restart_agent(0);
    assert_eq!(cluster.list(["agents"])[0]["id"], id);
    let task = cluster.tasks_in("finished")[0]["id"].as_str().unwrap().to_owned();
    assert_eq!(cluster.allot(["logs", &task]).success().stdout, "kept\n");
}

#[test]
#[ignore = "needs root and mkfs.ext4, to mount a disk that fails"]
fn a_disk_that_turns_read_only_is_named_as_the_cause() {
    let mut cluster = Cluster::with_master(&[]);
    cluster.define_agent(&[]);
    let image = cluster.scratch().join("image");
    File::create(&image).unwrap().set_len(4 * BYTES).unwrap();
    assert!(Command::new("mkfs.ext4").arg("-q").arg(&image).status().unwrap().success());
    let args = ["-o", "loop", image.to_str().unwrap()];
    let disk = SmallDisk::mount_with(cluster.agents[0].daemon.data_dir(), &args);
    cluster.restart_agent(0);

    let abort = Command::new("mount").args(["-o", "remount,abort"]).arg(&disk.0).status();
    assert!(abort.unwrap().success());
    let _run = start(&cluster, &[], "true");
    let end = cluster.agents[0].daemon.wait().failure();
    let last = end.stderr.lines().last().unwrap_or_default();
    assert!(last.contains(disk.0.to_str().unwrap()) && !last.contains("bug"), "{end}");
}

#[test]
#[ignore = "needs root, to mount a small disk"]
fn an_end_that_a_full_disk_refuses_waits_for_the_next_agent() {
    let (mut cluster, disk) = agent_on_a_disk_of(BYTES);
    let run = start(&cluster, &[], &gated("gate"));
    cluster.wait_until("the task runs", || cluster.tasks_in("running").len() == 1);
    cluster.agents[0].daemon.stop(allot_tests::Signal::SIGTERM).success();
    // So that the supervisor's log has room for its complaint.
    let log = disk.0.join("supervisor/log");
    fs::write(&log, "\n").unwrap();
    disk.fill();
    fs::write(cluster.scratch().join("gate"), "").unwrap();
    let has_failed = || fs::read_to_string(&log).unwrap().contains("No space left");
    cluster.wait_until("the supervisor fails to record the end", has_failed);

    disk.make_room();
    cluster.restart_agent(0);
    run.wait().success();
}

#[test]
#[ignore = "needs root, to mount a small disk"]
fn a_sandbox_that_filled_the_disk_goes_whether_or_not_the_agent_is_running() {
    let (mut cluster, disk) = agent_on_a_disk_of(4 * BYTES);
    let has_room = || nix::sys::statvfs::statvfs(&disk.0).unwrap().blocks_available() > 4096;
    let filling = "head -c 100M /dev/zero > $ALLOT_SANDBOX/big";
    start(&cluster, &[], "echo kept > $ALLOT_SANDBOX/result").wait().success();
    let first = cluster.tasks_in("finished")[0]["id"].as_str().unwrap().to_owned();

    let run = start(&cluster, &[], &format!("{}; {filling}", gated("gate")));
    cluster.wait_until("the task runs", || cluster.tasks_in("running").len() == 1);
    cluster.agents[0].daemon.stop(allot_tests::Signal::SIGTERM).success();
    let _ = fs::remove_file(disk.0.join("supervisor/ballast"));
    fs::write(cluster.scratch().join("gate"), "").unwrap();
    cluster.wait_until("the task has ended", || {
        let sandboxes = fs::read_dir(disk.0.join("sandboxes")).unwrap().flatten();
        sandboxes.filter(|it| it.metadata().unwrap().permissions().mode() & 0o1000 != 0).count()
            == 2
    });
    cluster.restart_agent(0);
    drop(run);
    assert!(has_room());

    // It leaves a little, so that the agent's own writes cannot fail first.
    let all_but_2m = "head -c $(($(stat -fc '%a*%S' $ALLOT_SANDBOX) - 2097152)) /dev/zero";
    cluster.wait_until("it has put room aside", || disk.0.join("supervisor/ballast").exists());
    start(&cluster, &[], &format!("{all_but_2m} > $ALLOT_SANDBOX/big; false")).wait().failure();
    cluster.wait_until("there is room", has_room);
    assert!(disk.0.join("sandboxes").join(first).join("result").exists());
}
