//! A run shows every byte that its tasks write, or says that it could not.

use std::fs::{self, File};
use std::io::{self, Read};
use std::process::{Child, Stdio};

use allot_tests::{Cluster, Signal};
use nix::sys::signal::kill;
use nix::unistd::Pid;

const MIB: u64 = 1 << 20;

/// A run whose stdout is a pipe that the test reads when it chooses to.
struct Piped(Child);

impl Piped {
    fn start(cluster: &Cluster, args: &[&str]) -> Self {
        let stderr = File::create(cluster.scratch().join("stderr")).unwrap();
        let mut command = cluster.command("allot");
        Self(command.args(args).stdout(Stdio::piped()).stderr(stderr).spawn().unwrap())
    }

    fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.0.id() as i32), signal).unwrap();
    }

    /// The bytes of stdout, the exit code, and stderr.
    fn finish(mut self, cluster: &Cluster) -> (u64, Option<i32>, String) {
        let bytes = io::copy(&mut self.0.stdout.take().unwrap(), &mut io::sink()).unwrap();
        let code = self.0.wait().unwrap().code();
        (bytes, code, fs::read_to_string(cluster.scratch().join("stderr")).unwrap())
    }
}

impl Drop for Piped {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Waits until the one task has written at least this much. It then blocks, if it heeds its reader.
fn wait_for_written(cluster: &Cluster, bytes: u64) {
    let stdout = cluster.agents[0].daemon.data_dir().join("stdout");
    cluster.wait_until("the task has written much", || {
        let later = fs::read_dir(&stdout).unwrap().flatten().flat_map(|it| fs::read_dir(it.path()));
        let mut starts = later.flatten().flatten().map(|it| it.file_name().into_string().unwrap());
        starts.any(|start| start.parse::<u64>().unwrap() >= bytes)
    });
}

/// A task gives up on a silent reader after 30 seconds. The second run, which is stopped later than
/// the first is blocked, shows when that time has passed for both.
#[test]
fn a_task_waits_for_a_blocked_reader_and_not_for_a_vanished_one() {
    let args = ["run", "--", "head", "-c", "300M", "/dev/zero"];
    let (attached, vanished) = (Cluster::start(), Cluster::start());
    let blocked = Piped::start(&attached, &args);
    wait_for_written(&attached, 16 * MIB);
    let stopped = Piped::start(&vanished, &args);
    wait_for_written(&vanished, 16 * MIB);
    stopped.signal(Signal::SIGSTOP);

    vanished.wait_until("the task runs to its end", || vanished.tasks_in("finished").len() == 1);
    assert_eq!(attached.tasks_in("running").len(), 1);
    let (bytes, code, stderr) = blocked.finish(&attached);
    assert_eq!((bytes, code), (300 * MIB, Some(0)), "{stderr}");

    stopped.signal(Signal::SIGCONT);
    let (bytes, code, stderr) = stopped.finish(&vanished);
    assert_eq!(code, Some(125), "{stderr}");
    assert!(stderr.contains(&format!("skipped {} bytes of stdout", 300 * MIB - bytes)), "{stderr}");
}

#[test]
fn every_byte_arrives_through_restarts_of_the_agent_and_the_master() {
    let mut cluster = Cluster::start();
    let run = Piped::start(&cluster, &["run", "--", "head", "-c", "200M", "/dev/zero"]);
    wait_for_written(&cluster, 16 * MIB);
    cluster.restart_agent(0);
    cluster.restart_master();
    let (bytes, code, stderr) = run.finish(&cluster);
    assert_eq!((bytes, code), (200 * MIB, Some(0)), "{stderr}");
}

#[test]
fn many_tasks_lose_nothing_to_a_small_limit() {
    let cluster = Cluster::with_agent(&["--max-output", "64KiB"]);
    let script = "seq 30000; seq 30000 >&2";
    let ran = crate::run::run(&cluster, &["-n", "70", "--quiet"], script).success();
    assert_eq!([ran.stdout, ran.stderr].map(|text| text.lines().count()), [70 * 30_000; 2]);
}

#[test]
fn output_counts_toward_a_tasks_disk_and_gives_way() {
    let cluster = Cluster::start();
    let args = ["run", "--disk", "2MiB", "--", "head", "-c", "20M", "/dev/zero"];
    let (bytes, code, stderr) = Piped::start(&cluster, &args).finish(&cluster);
    assert_eq!((bytes, code), (20 * MIB, Some(0)), "{stderr}");
    let id = cluster.tasks_in("finished")[0]["id"].as_str().unwrap().to_owned();
    assert_eq!(cluster.allot(["logs", &id]).success().stdout.len() as u64, MIB);
}

#[test]
fn a_task_that_waits_for_its_reader_can_be_killed() {
    let cluster = Cluster::start();
    let mut run = Piped::start(&cluster, &["run", "--", "yes"]);
    wait_for_written(&cluster, 16 * MIB);
    let mut stdout = run.0.stdout.take().unwrap();
    stdout.read_exact(&mut [0; 2]).unwrap();
    drop(stdout);
    assert_eq!(run.0.wait().unwrap().code(), Some(141));
    assert_eq!(cluster.tasks_in("killed").len(), 1);
}

#[test]
fn stderr_that_cannot_be_written_is_no_success() {
    let cluster = Cluster::start();
    for (script, code) in [("echo result >&2", 125), ("true", 0)] {
        let mut command = cluster.command("allot");
        command.args(["run", "--", "sh", "-c", script]).stderr(File::create("/dev/full").unwrap());
        assert_eq!(command.status().unwrap().code(), Some(code), "{script}");
    }
}
