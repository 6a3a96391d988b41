//! The input of `allot run`: it arrives whole, or the run does not succeed.

use std::fs::{self, File};
use std::io::Write;

use allot_tests::{Cluster, Process, Signal};

use crate::exec::shell;
use crate::executor_link::install;

fn stdout_of(cluster: &Cluster, script: &str) -> String {
    shell(cluster, script).wait().success().stdout.trim().into()
}

/// Starts `allot run --name NAME`, and returns the writing end of its stdin too.
fn run_with_pipe(cluster: &Cluster, name: &str, flags: &str, script: &str) -> (Process, File) {
    let path = cluster.scratch().join(name);
    nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU).unwrap();
    let run = format!("exec allot run --name {name} {flags} -- sh -c '{script}' < {name}");
    let run = shell(cluster, &run);
    (run, File::options().write(true).open(path).unwrap())
}

#[test]
fn a_single_task_gets_what_is_piped_or_redirected() {
    let cluster = Cluster::start();
    for (script, expected) in [
        ("printf 'a\\nb\\n' | allot run -- wc -l", "2"),
        ("echo a | allot run --local -- cat /dev/stdin", "a"),
        ("seq 700000 > in; cat in | allot run -- cat | cmp - in", ""),
        ("echo f > f; echo a | allot run --file f -- cat f -", "f\na"),
        ("yes | allot run -- head -1", "y"),
        ("yes | allot run -- sh -c 'exec <&-; sleep 0.2; echo on'", "on"),
        ("echo a | allot run --no-stdin -- readlink /proc/self/fd/0", "/dev/null"),
        ("allot run -- readlink /proc/self/fd/0 <&-", "/dev/null"),
        // A loop over the lines of a file keeps its place.
        ("seq 3 > in; while read n; do allot run -- wc -l; done < in", "2\n1\n0"),
    ] {
        assert_eq!(stdout_of(&cluster, script), expected, "{script}");
    }
    let several = shell(&cluster, "echo a > in; allot run -n 2 -- cat < in").wait().success();
    assert!(several.stdout.is_empty() && several.stderr.contains("not passed on"), "{several}");
}

#[test]
fn a_retry_gets_the_whole_input_or_does_not_happen() {
    let cluster = Cluster::start();
    let task = "sh -c 'wc -c; case $ALLOT_TASK_ID in *.retry-1) ;; *) exit 3; esac'";
    let run = format!("allot run --retries 1 -- {task}");
    assert_eq!(stdout_of(&cluster, &format!("echo ab | {run}")), "3\n3");
    let large = "head -c 17000000 /dev/zero";
    assert_eq!(stdout_of(&cluster, &format!("{large} > in; {run} < in")), "17000000\n17000000");
    let piped = shell(&cluster, &format!("{large} | {run}")).wait();
    assert_eq!((piped.code(), &*piped.stdout), (Some(3), "17000000\n"));
    assert!(piped.stderr.contains("it is not run again"), "{piped}");
}

#[test]
fn input_survives_restarts_of_the_agent_and_the_master_and_an_upgrade() {
    let mut cluster = Cluster::start();
    let (run, mut pipe) = run_with_pipe(&cluster, "sum", "", "head -c 1 && cksum");
    let data: Vec<_> = (0..3_000_000u32).flat_map(u32::to_le_bytes).collect();
    fs::write(cluster.scratch().join("data"), &data).unwrap();
    pipe.write_all(b"!").unwrap();
    run.wait_for_output("!");
    std::thread::scope(|scope| {
        let (half_done, half) = std::sync::mpsc::channel();
        scope.spawn(move || {
            for part in data.chunks(data.len() / 4) {
                pipe.write_all(part).unwrap();
                let _ = half_done.send(());
            }
        });
        half.recv().unwrap();
        // A copy is another file, so the supervisor upgrades to it.
        cluster.kill_agent(0);
        let mut upgraded = cluster.command_at(install(&cluster, "allot-agent").into());
        let agent = cluster.start(upgraded.args(cluster.agents[0].daemon.command().get_args()));
        half.recv().unwrap();
        cluster.restart_master();
        let expected = stdout_of(&cluster, "cksum < data");
        assert_eq!(run.wait().success().stdout, format!("!{expected}\n"));
        drop(agent);
    });
    let log = cluster.agents[0].daemon.data_dir().join("supervisor/log");
    assert!(fs::read_to_string(log).unwrap().contains("upgraded"));
}

#[test]
fn a_task_whose_input_is_cut_short_fails_and_never_sees_an_end() {
    let cluster = Cluster::start();
    for (name, input, signal) in [("some", "a\n", Signal::SIGKILL), ("none", "", Signal::SIGHUP)] {
        let script = "trap \"exit 0\" TERM; echo ready; cat && echo saw-the-end";
        let (run, mut pipe) = run_with_pipe(&cluster, name, "--retries 1", script);
        pipe.write_all(input.as_bytes()).unwrap();
        run.wait_for_output(&format!("ready\n{input}"));
        run.signal(signal);
        run.wait();
        drop(pipe);
        let attached = cluster.allot(["attach", name]).failure();
        assert!(attached.stderr.contains("its input was cut short"), "{attached}");
        assert!(!attached.stdout.contains("saw-the-end") && !attached.stderr.contains("retry 1"));
    }
    let reasons: Vec<_> = cluster.list(["tasks"]).iter().map(|it| it["reason"].clone()).collect();
    assert_eq!(reasons, ["input_lost"; 2]);
}

#[test]
fn a_task_that_ignores_an_inherited_pipe_survives_its_client_and_is_retried() {
    let cluster = Cluster::start();
    let gate = cluster.scratch().join("gate");
    let script = format!(
        "echo ready; until [ -e {} ]; do sleep 0.05; done; \
         case $ALLOT_TASK_ID in *.retry-1) sleep 1.2; echo done ;; *) exit 3; esac",
        gate.display()
    );
    let (run, _pipe) = run_with_pipe(&cluster, "idle", "--retries 1", &script);
    run.wait_for_output("ready");
    drop(run);
    let attached = cluster.spawn(["attach", "idle"]);
    attached.wait_for_output("stdin went away");
    fs::write(gate, "").unwrap();
    assert!(attached.wait().success().stdout.ends_with("done\n"));
}
