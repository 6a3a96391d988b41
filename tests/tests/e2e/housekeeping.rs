//! How an agent bounds output and sandboxes, and what it measures.

use std::fs::{self, File};
use std::time::{Duration, SystemTime};

use allot_model::{Outcome, Reason};
use allot_proto::v1::{self, relayed_request, relayed_response};
use allot_tests::{Cluster, wait_until};

use crate::rig::{Rig, script, task};

const MIB: u64 = 1 << 20;

fn rig_with(flags: &[&str]) -> Rig {
    let mut rig = Rig::new(&[&["--isolation", "none"], flags].concat());
    rig.restart_agent();
    rig
}

pub fn reports_usage(isolation: &str) {
    let mut rig = Rig::start(isolation);
    let text = "sleep 600 & head -c 1048576 /dev/urandom > f; echo up; while :; do :; done";
    let mut busy = script("t", text);
    busy.resources = "cpus:1;mem:64MiB;disk:10MiB".parse().unwrap();
    rig.run_until_output(busy);
    wait_until("it has used CPU and disk", || {
        let usage = rig.usage("t");
        usage.cpu_micros > Some(200_000) && usage.disk_bytes >= Some(MIB)
    });
    let usage = rig.usage("t");
    assert!(usage.processes == Some(2) && usage.mem_bytes > Some(0), "{usage:?}");
    rig.kill("t");
    let end = rig.end_of("t");
    assert!(end.cpu_time > Some(Duration::from_millis(200)), "{end:?}");
    assert_eq!(rig.usage("t").task_id, "");
    rig.wait_for_condition(|it| it.measured_overhead.mem_bytes() > MIB);
}

#[test]
fn usage_is_read_from_proc_without_cgroups() {
    reports_usage("none");
}

#[test]
fn a_cap_that_cannot_be_enforced_is_refused() {
    let mut capped = task("t", &["true"]);
    capped.cpu_cap = true;
    let (end, _) = Rig::start("none").run(capped);
    assert_eq!(end.state.outcome(), Some(Outcome::Dropped));
    assert!(end.message.contains("CPU cap"), "{end:?}");
}

#[test]
fn a_run_shows_all_output_and_logs_count_what_was_rotated_away() {
    let cluster = Cluster::with_agent(&["--max-output", "64KiB"]);
    let whole: String = (1..=300_000).map(|number| format!("{number}\n")).collect();
    let skipped = |stderr: &str| -> usize {
        let counts = stderr.lines().filter_map(|line| line.split_once(" bytes "));
        counts.map(|(start, _)| start.rsplit(' ').next().unwrap().parse::<usize>().unwrap()).sum()
    };
    let run = cluster.allot(["run", "--", "seq", "300000"]).success();
    assert!(run.stdout == whole, "{}", run.stderr);

    let id = cluster.tasks_in("finished")[0]["id"].as_str().unwrap().to_owned();
    let logs = cluster.allot(["logs", "-f", &id]).success();
    // What the run had yet to read at the last rotation is kept too: at most two reads of a pipe.
    assert!((32 << 10..=256 << 10).contains(&logs.stdout.len()), "{}", logs.stdout.len());
    assert_eq!(logs.stdout, whole[skipped(&logs.stderr)..]);
}

#[test]
fn output_that_nobody_waits_for_stays_within_its_limit() {
    let mut rig = rig_with(&["--max-output", "64KiB"]);
    rig.launch(task("t", &["head", "-c", "1M", "/dev/zero"]));
    assert_eq!(rig.end_of("t").output_bytes, Some(MIB));
    let segments = fs::read_dir(rig.data_dir.join("stdout/t+")).unwrap();
    let sizes: Vec<_> = segments.map(|it| it.unwrap().metadata().unwrap().len()).collect();
    assert_eq!(sizes, [32 << 10; 2]);
}

#[test]
fn a_sandbox_over_its_disk_ends_the_task() {
    let mut rig = Rig::start("none");
    for (id, disk) in [("within", "disk:8MiB"), ("over", "disk:1MiB")] {
        let mut writer = script(id, &format!("head -c 2097152 /dev/urandom > f; {}", rig.gate()));
        writer.resources = disk.parse().unwrap();
        rig.launch(writer);
    }
    let end = rig.end_of("over");
    assert_eq!((end.state.outcome(), end.reason), (Some(Outcome::Failed), Some(Reason::DiskLimit)));
    assert!(end.message.contains("its disk limit is 1MiB"), "{end:?}");
    rig.open_gate();
    assert_eq!(rig.end_of("within").state.outcome(), Some(Outcome::Finished));
}

#[test]
fn an_old_sandbox_goes_with_its_output_and_a_live_one_stays() {
    let mut rig = rig_with(&["--keep-sandboxes", "1s"]);
    rig.run_until_output(script("live", "echo up; exec sleep 600"));
    rig.launch(script("old", "echo out"));
    rig.end_of("old");
    let read = v1::ReadOutputRequest { task_id: "old".into(), ..Default::default() };
    wait_until("its output is refused", || {
        let answer = rig.ask(relayed_request::Request::ReadOutput(read.clone()));
        matches!(answer, relayed_response::Response::Error(_))
    });
    let exists = |path| rig.data_dir.join(path).exists();
    wait_until("its output is gone", || !exists("stdout/old"));
    assert_eq!(["sandboxes/old", "sandboxes/live"].map(exists), [false, true]);
}

#[test]
fn a_disk_short_of_room_loses_old_sandboxes_and_no_task_that_writes_little() {
    let mut rig = rig_with(&[]);
    rig.run(script("old", "head -c 1M /dev/urandom > f"));
    rig.run(task("fresh", &["true"]));
    let slow = rig.gate().replace("do sleep", "do head -c 4096 /dev/urandom >> f; sleep");
    rig.run_until_output(script("slow", &format!("echo up; {slow}")));
    rig.stop_agent();
    let [old, fresh] = ["old", "fresh"].map(|id| rig.data_dir.join("sandboxes").join(id));
    let hour = Duration::from_secs(3600);
    File::open(&old).unwrap().set_modified(SystemTime::now() - hour).unwrap();
    File::open(&fresh).unwrap().set_modified(SystemTime::now() + hour).unwrap();

    rig.flags.extend(["--disk-reserve".into(), "900TiB".into()]);
    rig.restart_agent();
    let first = allot_tests::wait_for("it is measured", || rig.usage("slow").disk_bytes);
    wait_until("it is seen to grow", || rig.usage("slow").disk_bytes > Some(first));
    assert!(!old.exists() && fresh.exists());
    rig.wait_for_condition(|it| it.warnings.iter().any(|it| it.contains("--disk-reserve")));
    rig.open_gate();
    assert_eq!(rig.end_of("slow").state.outcome(), Some(Outcome::Finished));
}
