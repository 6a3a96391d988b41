//! Health checks of tasks, and agents that set themselves aside.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::time::Duration;

use allot_model::agent::Order;
use allot_model::{HealthCheck, Outcome, Probe, Reason, TaskSpec, TaskState, TaskStatus};
use allot_tests::{Cluster, DEADLINE, ReservedPort, wait_for, wait_until};

use crate::rig::{Rig, task};

fn checked(id: &str, probe: Probe, change: impl FnOnce(&mut HealthCheck)) -> TaskSpec {
    let (mut task, mut check) = (task(id, &["sleep", "600"]), HealthCheck::new(probe));
    (check.interval, check.timeout) = (Duration::from_millis(100), DEADLINE);
    check.start_period = Duration::ZERO;
    change(&mut check);
    task.health = Some(check.into());
    task
}

fn shell(text: &str) -> Probe {
    Probe::Command(["sh", "-c", text].map(String::from).into())
}

/// Skips what was sent before the update with this number.
fn update(rig: &mut Rig, id: &str, sequence: u64) -> TaskStatus {
    let status = (0..20).map(|_| rig.next_update(id)).find(|it| it.sequence >= sequence).unwrap();
    assert_eq!(status.sequence, sequence, "{status:?}");
    rig.send(Order::Acknowledge { task: status.task.clone(), sequence });
    status
}

#[test]
fn a_check_waits_out_the_start_and_kills_even_after_a_restart_of_the_agent() {
    let mut rig = Rig::start("none");
    let probe = shell("echo >> tries; test -O tries && cat $ALLOT_TASK_ID-well");
    rig.launch(checked("t", probe, |check| check.start_period = Duration::from_secs(3600)));
    assert_eq!(update(&mut rig, "t", 1).healthy, None);
    let sandbox = rig.data_dir.join("sandboxes/t");
    wait_until("five tries fail", || fs::read(sandbox.join("tries")).is_ok_and(|it| it.len() > 5));
    fs::write(sandbox.join("t-well"), "").unwrap();
    assert_eq!(update(&mut rig, "t", 2).healthy, Some(true));

    rig.restart_agent();
    fs::remove_file(sandbox.join("t-well")).unwrap();
    let sick = update(&mut rig, "t", 3);
    assert_eq!((sick.state, sick.healthy), (TaskState::Running, Some(false)));
    let end = update(&mut rig, "t", 4);
    assert_eq!((end.state.outcome(), end.reason), (Some(Outcome::Failed), Some(Reason::Unhealthy)));
    assert!(end.message.contains("(3 in a row): cat: "), "{end:?}");
}

#[test]
fn http_and_tcp_checks_follow_the_tasks_port() {
    let mut rig = Rig::start("none");
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let port = listener.local_addr().unwrap().port();
    let on_port = |id, probe| {
        let mut task = checked(id, probe, |check| check.max_failures = 0);
        task.resources = format!("cpus:1;ports:[{port}]").parse().unwrap();
        task
    };
    rig.launch(on_port("http", Probe::http(0, "/well")));
    for (sequence, status, healthy) in [(2, 204, true), (3, 503, false), (4, 302, true)] {
        let (mut stream, _) = wait_for("the agent asks", || listener.accept().ok());
        let lines = BufReader::new(&stream).lines().map(Result::unwrap);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        assert_eq!(head[0], "GET /well HTTP/1.1");
        stream.write_all(format!("HTTP/1.1 {status} Words\r\n\r\n").as_bytes()).unwrap();
        assert_eq!(update(&mut rig, "http", sequence).healthy, Some(healthy));
    }
    rig.kill("http");
    assert_eq!(update(&mut rig, "http", 5).state.outcome(), Some(Outcome::Killed));

    rig.launch(on_port("tcp", Probe::tcp(0)));
    assert_eq!(update(&mut rig, "tcp", 2).healthy, Some(true));
    drop(listener);
    assert_eq!(update(&mut rig, "tcp", 3).healthy, Some(false));
}

#[test]
fn a_server_that_binds_only_the_published_address_is_found() {
    for flags in [["--attributes", "address:127.0.0.7"], ["--hostname", "127.0.0.7"]] {
        let mut rig = Rig::new(&["--isolation", "none"]);
        rig.flags.retain(|flag| flag != "--hostname" && flag != "rig");
        rig.flags.extend(flags.map(Into::into));
        rig.restart_agent();
        let closed = ReservedPort::reserve();
        let listener = TcpListener::bind(("127.0.0.7", closed.address().port())).unwrap();
        listener.set_nonblocking(true).unwrap();
        let address = listener.local_addr().unwrap();
        let mut task = checked("t", Probe::http(0, "/"), |check| check.max_failures = 0);
        task.resources = format!("cpus:1;ports:[{}]", address.port()).parse().unwrap();
        rig.launch(task);
        let (mut stream, _) = wait_for("the agent asks", || listener.accept().ok());
        let lines = BufReader::new(&stream).lines().map(Result::unwrap);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        assert_eq!(head[1], format!("Host: {address}"));
        stream.write_all(b"HTTP/1.1 103 Hints\r\nLink: a\r\n\r\nHTTP/1.1 200 OK\r\n\r\n").unwrap();
        assert_eq!(update(&mut rig, "t", 2).healthy, Some(true));
    }
}

#[test]
fn a_check_that_hangs_has_failed_and_leaves_no_process() {
    let mut rig = Rig::start("none");
    let hasty = |check: &mut HealthCheck| check.timeout = Duration::from_millis(100);
    rig.launch(checked("t", shell("sleep 600 & wait"), hasty));
    let end = update(&mut rig, "t", 3);
    assert!(end.message.ends_with("no answer within 100ms"), "{end:?}");
    wait_until("no process of the task is left", || rig.site.task_processes().is_empty());
}

#[test]
#[ignore = "needs root and cgroups"]
fn a_check_runs_as_the_tasks_user_in_its_cgroup() {
    let mut rig = Rig::start("cgroups");
    let probe = shell("id -un; grep -o -m1 /t-t /proc/self/cgroup; false");
    rig.launch(checked("t", probe, |_| ()));
    let end = update(&mut rig, "t", 3);
    assert!(end.message.ends_with(": nobody /t-t"), "{end:?}");
}

#[test]
fn a_machine_that_fails_every_launch_steps_aside_until_a_probe_works() {
    let mut rig = Rig::start("none");
    for index in 0..10 {
        let (end, _) = rig.run(task(&format!("typo{index}"), &["no-such-program"]));
        assert_eq!((end.reason, &rig.condition.set_aside), (Some(Reason::LaunchFailed), &None));
    }
    let (sandboxes, moved) = (rig.data_dir.join("sandboxes"), rig.data_dir.join("moved"));
    fs::rename(&sandboxes, &moved).unwrap();
    // Twice the streak, which a probe that is still under way may end.
    for index in 0..6 {
        let (end, _) = rig.run(task(&format!("t{index}"), &["true"]));
        assert_eq!(end.state.outcome(), Some(Outcome::Dropped));
    }
    rig.wait_for_condition(|it| it.set_aside.is_some());
    let why = rig.register("cluster", 5).condition.set_aside.unwrap();
    assert!(why.starts_with("launches fail: cannot make the sandbox"), "{why}");

    fs::rename(moved, sandboxes).unwrap();
    rig.wait_for_condition(|it| it.set_aside.is_none());
    assert_eq!(rig.run(task("again", &["true"])).0.exit_code, Some(0));
}

#[test]
fn the_operators_command_sets_the_agent_aside_with_its_output() {
    let mut rig = Rig::new(&["--isolation", "none", "--health-interval", "50ms"]);
    let gate = rig.site.scratch().join("gate");
    let command = format!("echo no; echo scratch >&2; test -e {}", gate.display());
    rig.flags.extend(["--health-command".into(), command.into()]);
    let why = rig.restart_agent().condition.set_aside;
    assert_eq!(why.unwrap(), "health command: no scratch");
    assert_eq!(rig.run(task("early", &["true"])).0.state.outcome(), Some(Outcome::Dropped));

    rig.open_gate();
    rig.wait_for_condition(|it| it.set_aside.is_none());
    assert_eq!(rig.run(task("late", &["true"])).0.exit_code, Some(0));
    fs::remove_file(gate).unwrap();
    rig.wait_for_condition(|it| it.set_aside.is_some());
}

#[test]
fn a_broken_machine_does_not_swallow_the_queue() {
    let mut cluster = Cluster::with_agent(&["--isolation", "none"]);
    let sandboxes = cluster.agents[0].daemon.data_dir().join("sandboxes");
    fs::remove_dir(sandboxes).unwrap();
    let run = cluster.spawn(["run", "-n", "20", "--", "true"]);
    cluster.wait_until("the agent is listed as set aside", || {
        cluster.list(["agents"])[0].to_string().contains("launches fail")
    });
    cluster.add_agent(&["--isolation", "none"]);
    run.wait().success();
}
