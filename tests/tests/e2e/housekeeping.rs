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
fn every_byte_of_rotated_output_is_shown_or_counted() {
    let cluster = Cluster::with_agent(&["--max-output", "64KiB"]);
    let whole: String = (1..=300_000).map(|number| format!("{number}\n")).collect();
    let skipped = |stderr: &str| -> usize {
        let counts = stderr.lines().filter_map(|line| line.split_once(" bytes "));
        counts.map(|(start, _)| start.rsplit(' ').next().unwrap().parse::<usize>().unwrap()).sum()
    };
    let run = cluster.allot(["run", "--", "seq", "300000"]).success();
    assert_eq!(run.stdout.len() + skipped(&run.stderr), whole.len(), "{}", run.stderr);

    let id = cluster.tasks_in("finished")[0]["id"].as_str().unwrap().to_owned();
    let logs = cluster.allot(["logs", "-f", &id]).success();
    assert!((32 << 10..=64 << 10).contains(&logs.stdout.len()), "{}", logs.stdout.len());
    assert_eq!(logs.stdout, whole[skipped(&logs.stderr)..]);
    let segments = cluster.agents[0].daemon.data_dir().join(format!("stdout/{id}+"));
    assert_eq!(fs::read_dir(segments).unwrap().count(), 2);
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
    assert!(end.message.contains("its disk is 1MiB"), "{end:?}");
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
    let exists =
        ["sandboxes/old", "stdout/old", "sandboxes/live"].map(|it| rig.data_dir.join(it).exists());
    assert_eq!(exists, [false, false, true]);
}

#[test]
fn a_disk_short_of_room_loses_old_sandboxes_and_the_task_that_fills_it() {
    let mut rig = rig_with(&[]);
    rig.run(task("old", &["true"]));
    rig.run(task("fresh", &["true"]));
    rig.run_until_output(script("quiet", &format!("echo up; {}", rig.gate())));
    rig.stop_agent();
    let [old, fresh] = ["old", "fresh"].map(|id| rig.data_dir.join("sandboxes").join(id));
    let hour = Duration::from_secs(3600);
    File::open(&old).unwrap().set_modified(SystemTime::now() - hour).unwrap();
    File::open(&fresh).unwrap().set_modified(SystemTime::now() + hour).unwrap();

    rig.flags.extend(["--disk-reserve".into(), "900TiB".into()]);
    rig.restart_agent();
    let filling = "for i in $(seq 1200); do head -c 8192 /dev/urandom >> f; sleep 0.1; done";
    assert_eq!(rig.run(script("filling", filling)).0.reason, Some(Reason::DiskLimit));
    assert!(!old.exists() && fresh.exists());
    rig.wait_for_condition(|it| it.warnings.iter().any(|it| it.contains("--disk-reserve")));
    rig.open_gate();
    assert_eq!(rig.end_of("quiet").state.outcome(), Some(Outcome::Finished));
}
