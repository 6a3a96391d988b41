//! A task's surroundings match its allocation, and not the state of the agent.

use std::fs;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;

use allot_model::units::MIB;
use allot_model::{File, HealthCheck, Probe, Source};
use allot_tests::{Site, binary, wait_for};

use crate::rig::{Rig, script};

/// Prints the nice value, the scheduling policy, the OOM score, and some soft limits.
const ATTRIBUTES: &str = "echo $(cut -d' ' -f19,41 /proc/self/stat; cat /proc/self/oom_score_adj; \
                          ulimit -Sn; ulimit -Ss; ulimit -Sc; ulimit -St; ulimit -Sv)";
const SOIL: &str = "ulimit -Sn 777; ulimit -Ss 4000; ulimit -St 9000; ulimit -Sc $(ulimit -Hc); \
                    echo 900 > /proc/self/oom_score_adj";

/// `command`, started by a shell that first runs `setup` and then executes it under `wrappers`.
fn soiled(command: &Command, setup: &str, wrappers: &str) -> Command {
    let mut soiled = Command::new("sh");
    soiled.args(["-ec", &format!("{setup}; exec {wrappers} \"$@\""), "sh"]);
    soiled.arg(command.get_program()).args(command.get_args());
    soiled
}

#[test]
fn temporary_files_go_to_the_sandbox_unless_the_task_says_otherwise() {
    let mut rig = Rig::start("none");
    for id in ["short".to_string(), "long".repeat(40)] {
        let output = rig.run(script(&id, "test -O $TMPDIR && echo $TMPDIR && mktemp")).1;
        let (dir, file) = output.trim().split_once('\n').unwrap();
        let sandbox = rig.data_dir.join("sandboxes").join(&id);
        assert_eq!(fs::canonicalize(file).unwrap().parent(), Some(&*sandbox.join(".tmp")));
        // As long as the name that Python's multiprocessing gives its socket.
        UnixListener::bind(Path::new(dir).join("s".repeat(31))).unwrap();
    }
    let mut own = script("own", "echo $TMPDIR; ls -A");
    own.command.env.insert("TMPDIR".into(), "/var/tmp".into());
    assert_eq!(rig.run(own).1, "/var/tmp\n");
}

#[test]
fn a_task_is_told_its_allocation_and_may_replace_the_thread_counts() {
    let mut rig = Rig::start("none");
    let text = "echo $ALLOT_CPUS $ALLOT_MEM $OMP_NUM_THREADS ${MKL_NUM_THREADS-unset} $GOMAXPROCS";
    for (id, resources, own, expected) in [
        ("small", "cpus:0.1;mem:64MiB", None, "0.1 64 1 1 1\n"),
        ("large", "cpus:2.5;mem:2GiB", None, "2.5 2048 3 3 3\n"),
        ("openmp", "cpus:2", Some("OMP_NUM_THREADS"), "2 0 7 unset 2\n"),
        ("mkl", "cpus:2", Some("MKL_NUM_THREADS"), "2 0 2 7 2\n"),
        ("fixed", "cpus:2", Some("ALLOT_CPUS"), "2 0 2 2 2\n"),
    ] {
        let mut task = script(id, text);
        task.resources = resources.parse().unwrap();
        task.command.env.extend(own.map(|name| (name.into(), "7".into())));
        assert_eq!(rig.run(task).1, expected, "{id}");
    }
}

/// Runs `text` as a task, as a task with files, and as a health check. All must print the same.
fn printed_by_every_kind_of_process(rig: &mut Rig, text: &str) -> String {
    let plain = rig.run(script("plain", text)).1;
    let mut fetched = script("fetched", text);
    fetched.files.push(File::new("f", Source::Content([].into())));
    assert_eq!(rig.run(fetched).1, plain);
    let mut checked = script("checked", "until [ -e seen ]; do sleep 0.05; done; cat seen");
    let probe = ["sh".into(), "-c".into(), format!("({text}) > new; mv new seen")];
    checked.health = Some(HealthCheck::new(Probe::Command(probe.into())).into());
    assert_eq!(rig.run_until_output(checked), plain);
    plain
}

#[test]
fn a_task_has_standard_limits_whatever_the_agent_has() {
    let mut rig = Rig::new(&["--isolation", "none"]);
    rig.start_with(soiled(&rig.command(), SOIL, ""));
    let printed = printed_by_every_kind_of_process(&mut rig, ATTRIBUTES);
    assert!(printed.ends_with(" 1024 8192 0 unlimited unlimited\n"), "{printed}");
}

#[test]
#[ignore = "needs root, and util-linux"]
fn a_task_has_standard_priorities_whatever_the_agent_has() {
    let mut rig = Rig::new(&["--isolation", "none"]);
    let setup = format!("{SOIL}; echo 777 > /proc/self/timerslack_ns");
    rig.start_with(soiled(&rig.command(), &setup, "nice -n 7 chrt -b 0 ionice -c 3 setarch -R"));
    let text = format!(
        "echo $({ATTRIBUTES}; ionice; cat /proc/self/personality /proc/self/timerslack_ns)"
    );
    assert_eq!(
        printed_by_every_kind_of_process(&mut rig, &text),
        "0 0 0 1024 8192 0 unlimited unlimited none: prio 0 00000000 50000\n"
    );
}

#[test]
fn a_local_run_keeps_the_limits_of_its_user() {
    let site = Site::new();
    let mut run = Command::new(binary("allot"));
    run.args(["run", "--local", "--", "sh", "-c", "echo $(ulimit -Sn; ulimit -Ss) $TMPDIR"]);
    let mut run = soiled(&run, SOIL, "");
    run.env("TMPDIR", site.tmp()).env("XDG_CONFIG_HOME", site.root()).current_dir(site.scratch());
    let printed = site.start(&mut run).wait().success().stdout;
    assert_eq!(printed, format!("777 4000 {}\n", site.tmp().display()));
}

#[test]
#[ignore = "needs root, cgroups, and a TMPDIR on a disk"]
fn memory_in_use_leaves_out_the_page_cache() {
    let mut rig = Rig::start("cgroups");
    let text = format!(
        "dd if=/dev/zero of=$(mktemp) bs=20M count=8 conv=fsync 2>/dev/null; echo up; {}",
        rig.gate()
    );
    let mut task = script("t", &text);
    task.resources = "cpus:1;mem:128MiB".parse().unwrap();
    rig.run_until_output(task);
    let usage = wait_for("the task is measured", || {
        Some(rig.usage("t")).filter(|usage| usage.mem_bytes.is_some())
    });
    assert!(usage.mem_bytes.unwrap() < 10 * MIB, "{usage:?}");
    assert!(usage.mem_peak_bytes.unwrap() < 40 * MIB, "{usage:?}");
    rig.open_gate();
    let end = rig.end_of("t");
    // The buffer of `dd`.
    assert!((20 * MIB..40 * MIB).contains(&end.mem_peak.unwrap()), "{end:?}");
}
