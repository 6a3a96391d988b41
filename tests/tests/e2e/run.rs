//! `allot run`, on a cluster and with `--local`.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use allot_tests::{Cluster, Finished, Process, ReservedPort, Signal, Site};

/// Starts `allot run` with small tasks, which run `script` in the scratch directory.
pub fn start(cluster: &Cluster, flags: &[&str], script: &str) -> Process {
    let scratch = cluster.scratch();
    let common = ["run", "--cpus", "0.04", "--mem", "32MiB", "--cwd", scratch.to_str().unwrap()];
    cluster.spawn([&common[..], flags, &["--", "sh", "-c", script]].concat())
}

pub fn run(cluster: &Cluster, flags: &[&str], script: &str) -> Finished {
    start(cluster, flags, script).wait()
}

pub fn sorted(lines: impl Iterator<Item: Into<String>>) -> Vec<String> {
    let mut lines: Vec<_> = lines.map(Into::into).collect();
    lines.sort();
    lines
}

#[test]
fn output_is_labelled_by_task_and_keeps_its_stream() {
    let cluster = Cluster::start();
    let script = "echo out $ALLOT_TASK_INDEX; printf 'no newline' >&2";
    let ran = run(&cluster, &["-n", "20", "--quiet"], script).success();
    assert_eq!(sorted(ran.stdout.lines()), sorted((0..20).map(|i| format!("[{i}] out {i}"))));
    assert_eq!(sorted(ran.stderr.lines()), sorted((0..20).map(|i| format!("[{i}] no newline"))));
    assert!(cluster.list(["frameworks"]).is_empty());
}

#[test]
fn a_single_tasks_bytes_and_exit_code_pass_through() {
    let cluster = Cluster::start();
    let bytes: Vec<u8> = (0..1_000_000u32).map(|n| (n % 251) as u8).collect();
    let (sent, got) = (cluster.scratch().join("sent"), cluster.scratch().join("got"));
    fs::write(&sent, &bytes).unwrap();
    let mut allot = cluster.command("allot");
    allot.args(["run", "--", "cat"]).arg(sent).stdout(fs::File::create(&got).unwrap());
    let mut allot = allot.spawn().unwrap();
    assert!(cluster.wait_for("the run ends", || allot.try_wait().unwrap()).success());
    assert!(fs::read(got).unwrap() == bytes);

    let ran = run(&cluster, &["--quiet"], "printf oops >&2; exit 42");
    assert_eq!((ran.code(), ran.stderr.as_str()), (Some(42), "oops"));
    assert_eq!(run(&cluster, &[], "kill -USR1 $$").code(), Some(138));
}

#[test]
fn output_shows_while_tasks_run_even_past_the_number_that_are_followed() {
    let cluster = Cluster::start();
    let run = start(&cluster, &["-n", "80"], "echo up; exec sleep 600");
    cluster.wait_until("every task has spoken", || run.stdout().lines().count() == 80);
    run.signal(Signal::SIGTERM);
    assert_eq!(run.wait().code(), Some(143));
    assert_eq!(cluster.tasks_in("killed").len(), 80);
}

#[test]
fn failed_tasks_are_run_again_only_within_retries() {
    let cluster = Cluster::start();
    let script = "echo >> tries.$ALLOT_TASK_INDEX; [ $(wc -l < tries.$ALLOT_TASK_INDEX) -gt $ALLOT_TASK_INDEX ]";
    let ran = run(&cluster, &["-n", "4", "--retries", "2"], script);
    assert_eq!(ran.code(), Some(1));
    assert!(ran.stderr.ends_with("allot: 1 of 4 tasks did not succeed\n"), "{ran}");
    let tries = |index| fs::read(cluster.scratch().join(format!("tries.{index}"))).unwrap().len();
    assert_eq!([0, 1, 2, 3].map(tries), [1, 2, 3, 3]);
}

#[test]
fn flags_reach_the_task_and_the_listing() {
    let cluster = Cluster::start();
    let mut allot = cluster.command("allot");
    allot.env("PASSED", "on").env("KEPT", "back");
    allot.args(["run", "--name", "probe", "--role", "eng/web", "--ports", "1", "--disk", "1GiB"]);
    allot.args(["--env", "SET=a=b", "--env", "PASSED", "--priority", "-3", "--", "sh", "-c"]);
    allot.arg("echo $SET $PASSED ${KEPT-unset} $ALLOT_PORT0; [ $PWD = $ALLOT_SANDBOX ]");
    // The second run finds the name free again.
    for _ in 0..2 {
        assert_eq!(cluster.start(&mut allot).wait().success().stdout, "a=b on unset 31000\n");
    }
    run(&cluster, &[], "true").success();
    let tasks = cluster.list(["tasks"]);
    assert_eq!([&tasks[0]["name"], &tasks[0]["role"]], ["probe.0", "eng/web"]);
    assert!(tasks[2]["role"].as_str().unwrap().starts_with("users/"));
}

#[test]
fn a_task_that_fits_no_agent_says_so_and_runs_when_one_joins() {
    let mut cluster = Cluster::start();
    let run = cluster.spawn(["run", "--name", "big", "--cpus", "64", "--", "echo", "at last"]);
    run.wait_for_output("allot: waiting: ");
    assert!(run.stderr().contains("cpus"), "{}", run.stderr());
    let twin = cluster.allot(["run", "--name", "big", "--", "true"]);
    assert!(twin.code() == Some(125) && twin.stderr.contains("is in use"), "{twin}");

    cluster.add_agent(&["--resources", "cpus:64;mem:1GiB"]);
    assert_eq!(run.wait().success().stdout, "at last\n");
}

#[test]
fn ctrl_c_kills_the_tasks_shows_their_last_words_and_starts_no_more() {
    let cluster = Cluster::with_agent(&["--resources", "cpus:0.08;mem:1GiB"]);
    let script = "trap 'echo bye; exit' TERM; echo up; sleep 600 & wait";
    let run = start(&cluster, &["-n", "50"], script);
    cluster.wait_until("two tasks are up", || run.stdout().lines().count() == 2);
    run.signal(Signal::SIGINT);
    let ran = run.wait();
    assert_eq!(ran.code(), Some(130));
    assert_eq!(sorted(ran.stdout.lines()), ["[0] bye", "[0] up", "[1] bye", "[1] up"]);
    assert_eq!((cluster.list(["tasks"]).len(), cluster.task_processes().len()), (2, 0));
}

#[test]
fn a_second_ctrl_c_leaves_at_once() {
    let cluster = Cluster::start();
    let run = start(&cluster, &["--grace", "1h"], "trap '' TERM; echo up; sleep 600");
    run.wait_for_output("up");
    run.signal(Signal::SIGINT);
    cluster.wait_until("the kill is under way", || cluster.tasks_in("killing").len() == 1);
    run.signal(Signal::SIGINT);
    assert_eq!(run.wait().code(), Some(130));
    assert!(!cluster.task_processes().is_empty());
}

#[test]
fn a_closed_pipe_kills_the_tasks() {
    let cluster = Cluster::start();
    let mut allot = cluster.command("allot");
    allot.args(["run", "--", "sh", "-c", "while echo y; do sleep 0.02; done"]);
    let mut allot = allot.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let line = BufReader::new(allot.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    assert_eq!(line, "y");
    assert_eq!(cluster.wait_for("the run ends", || allot.try_wait().unwrap()).code(), Some(141));
    assert_eq!(cluster.tasks_in("killed").len(), 1);
}

#[test]
fn every_task_runs_and_is_shown_once_across_a_kill_of_the_master() {
    let mut cluster = Cluster::with_agent(&["--resources", "cpus:0.4;mem:1GiB"]);
    // The later tasks wait, so the run cannot be over before the kill.
    let script = "echo $ALLOT_TASK_INDEX | tee -a ran
        until [ $ALLOT_TASK_INDEX -lt 150 -o -e killed ]; do sleep 0.05; done";
    let run = start(&cluster, &["-n", "200"], script);
    cluster.wait_until("the run is under way", || run.stdout().lines().count() >= 20);
    cluster.kill_master();
    fs::write(cluster.scratch().join("killed"), "").unwrap();
    cluster.restart_master();
    let shown = run.wait().success().stdout;
    let ran = fs::read_to_string(cluster.scratch().join("ran")).unwrap();
    assert_eq!(sorted(ran.lines()), sorted((0..200).map(|i| i.to_string())));
    assert_eq!(sorted(shown.lines()), sorted((0..200).map(|i| format!("[{i}] {i}"))));
}

#[test]
fn local_runs_a_script_in_the_callers_directory_and_environment() {
    let site = Site::new();
    let script = site.scratch().join("script.sh");
    fs::write(&script, "#!/bin/sh\necho $GREETING from $(pwd)\n").unwrap();
    fs::set_permissions(&script, Permissions::from_mode(0o755)).unwrap();
    let mut allot = site.command("allot");
    allot.env("GREETING", "hello").args(["run", "--local", "--mem", "64", "--", "./script.sh"]);
    let ran = site.start(&mut allot).wait().success();
    assert_eq!(ran.stdout, format!("hello from {}\n", site.scratch().display()));
    assert_eq!(fs::read_dir(site.tmp()).unwrap().count(), 0);
}

#[test]
fn ctrl_c_of_a_local_run_leaves_nothing_behind() {
    let site = Site::new();
    let mut allot = site.command("allot");
    allot.args(["run", "--local", "--mem", "64", "--", "sh", "-c", "echo ready; sleep 600"]);
    let run = site.start(&mut allot);
    run.wait_for_output("ready");
    run.signal(Signal::SIGINT);
    assert_eq!(run.wait().code(), Some(130));
    allot_tests::wait_until("every process is gone", || site.processes().is_empty());
    assert_eq!(fs::read_dir(site.tmp()).unwrap().count(), 0);
}

#[test]
fn bad_input_gets_one_clear_message() {
    let cluster = Cluster::start();
    let dead = ReservedPort::reserve();
    let dead = dead.address().to_string();
    for (args, code, cause) in [
        (&["--cpus", "-1", "--", "true"][..], 125, "cannot be negative"),
        (&["--mem", "-1g", "--", "true"], 125, "cannot be negative"),
        (&["--cpus", "NaN", "--", "true"], 125, "expected a number"),
        (&["--cpus", "0", "--mem", "0", "--", "true"], 125, "must ask for some resource"),
        (&["-n", "0", "--", "true"], 125, "from 1"),
        (&["--name", "../x", "--", "true"], 125, "contains '/'"),
        (&["--env", "NOT_SET_ANYWHERE", "--", "true"], 125, "not set"),
        (&["--grace", "5", "--", "true"], 125, "needs a unit"),
        (&["--master", &dead, "--", "true"], 125, "cannot reach a master"),
        (&["-n", "50", "--", ""], 125, "the command is empty"),
        (
            &["--local", "--quiet", "--mem", "64", "--user", "stranger", "--", "true"],
            126,
            "never change the user",
        ),
        (&["--quiet", "--", "no-such-program"], 127, "no-such-program"),
    ] {
        let ran = cluster.allot([&["run"], args].concat());
        // `--local` says this first to a user who cannot make cgroups.
        let said = ran.stderr.lines().filter(|it| !it.contains("tasks run without limits"));
        assert_eq!((ran.code(), said.count()), (Some(code), 1), "{args:?}: {ran}");
        assert!(ran.stderr.contains(cause), "{args:?}: {ran}");
    }
}

#[test]
fn a_paused_reader_pauses_the_run_and_misses_nothing() {
    const COUNT: usize = 2400;
    let cluster = Cluster::start();
    let mut allot = cluster.command("allot");
    allot.args(["run", "--cpus", "0.04", "--mem", "32MiB", "-n", &COUNT.to_string()]);
    allot.args(["--", "printf", "%16000s\\n", "x"]).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut allot = allot.spawn().unwrap();
    let launched = cluster.wait_for("the run comes to rest", || {
        let status = cluster.json(["status"]);
        let is_idle = status["live_tasks"] == 0 && status["waiting_tasks"] == 0;
        is_idle.then(|| cluster.list(["tasks"]).len()).filter(|&launched| launched > 1000)
    });
    assert!(launched < COUNT, "{launched} tasks ran with nobody reading");
    let stdout = BufReader::new(allot.stdout.take().unwrap());
    let reader = std::thread::spawn(|| stdout.lines().map(Result::unwrap).count());
    assert!(cluster.wait_for("the run ends", || allot.try_wait().unwrap()).success());
    assert_eq!(reader.join().unwrap(), COUNT);
}
