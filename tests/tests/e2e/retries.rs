//! Retries and restarts go elsewhere, and tasks go only where their user is permitted.

use allot_sdk::{Event, Outcome, Task};
use allot_tests::{Cluster, Finished, Signal, is_root};
use serde_json::Value;

use crate::schedulers::{plain, until};

/// Fails on `agent-0`, whose data directory has that name.
const FAILS_ON_THE_FIRST: &str = "case $ALLOT_SANDBOX in */agent-0/*) exit 1;; esac";

/// The first agent is the smaller, so tasks are packed onto it first.
fn two_agents() -> Cluster {
    let mut cluster = Cluster::with_master(&[]);
    for resources in ["cpus:4;mem:4GiB", "cpus:4;mem:64GiB"] {
        cluster.add_agent(&["--resources", resources]);
    }
    assert!(cluster.agents[0].daemon.data_dir().ends_with("agent-0"));
    cluster
}

fn run(cluster: &Cluster, flags: &[&str], script: &str) -> Finished {
    cluster.allot([&["run"], flags, &["--", "sh", "-c", script]].concat())
}

fn job_file(cluster: &Cluster, text: &str) -> String {
    let path = cluster.root().join("job.toml");
    std::fs::write(&path, text).unwrap();
    path.display().to_string()
}

fn hosts(tasks: &[Value]) -> Vec<&str> {
    tasks.iter().map(|task| task["hostname"].as_str().unwrap()).collect()
}

#[test]
fn every_index_of_a_run_succeeds_beside_a_broken_agent_and_few_fail_without_retries() {
    let cluster = two_agents();
    let script = format!("{FAILS_ON_THE_FIRST}; sleep 0.1; echo ok");
    let ran = run(&cluster, &["-n", "40", "--retries", "3"], &script);
    assert_eq!((ran.code(), ran.stdout.lines().count()), (Some(0), 40), "{ran}");
    assert!(ran.stderr.contains("retry 1 of 3") && !ran.stderr.contains("retry 2 of"), "{ran}");

    // Four start there at once, and two more before the third failure.
    let ran = run(&cluster, &["-n", "40"], &script);
    assert!((34..=37).contains(&ran.stdout.lines().count()), "{ran}");
}

#[test]
fn a_retry_waits_for_a_busy_agent_and_says_why() {
    let cluster = two_agents();
    let busy = ["--cpus", "4", "--constraint", "hostname=agent-1", "--", "sleep", "600"];
    let other = cluster.spawn([&["run"], &busy[..]].concat());
    cluster.wait_until("agent-1 is busy", || cluster.tasks_in("running").len() == 1);
    let retried = cluster.spawn(["run", "--retries", "1", "--", "sh", "-c", FAILS_ON_THE_FIRST]);
    retried.wait_for_output("its tasks have failed on agent-0");
    other.signal(Signal::SIGTERM);
    other.wait();
    retried.wait().success();
}

#[test]
fn a_command_that_fails_everywhere_spends_its_retries_on_each_agent_in_turn() {
    let mut cluster = Cluster::start();
    let script = "echo $ALLOT_SANDBOX; exit 3";
    let ran = run(&cluster, &["-n", "10", "--retries", "2"], script);
    assert_eq!(ran.stdout.lines().count(), 30, "{ran}");

    cluster.add_agent(&[]);
    let ran = run(&cluster, &["--retries", "3"], script);
    let on_first: Vec<_> = ran.stdout.lines().map(|line| line.contains("/agent-0/")).collect();
    assert_eq!((ran.code(), on_first.len()), (Some(3), 4), "{ran}");
    assert!(on_first.windows(2).all(|pair| pair[0] != pair[1]), "{ran}");
}

#[test]
fn a_retry_gets_another_port_and_another_gpu() {
    let cluster =
        Cluster::with_agent(&["--resources", "cpus:1;mem:1GiB;ports:[7001-7009];gpus:{0,1}"]);
    let script = "test $ALLOT_PORT0 != 7001 && test $CUDA_VISIBLE_DEVICES != 0";
    let flags = ["--ports", "1", "--gpus", "1"];
    assert_eq!(run(&cluster, &flags, script).code(), Some(1));
    run(&cluster, &[&flags[..], &["--retries", "1"]].concat(), script).success();
}

#[test]
fn a_batch_job_and_a_service_get_past_a_broken_agent() {
    let cluster = two_agents();
    let job = |name: &str, keys: &str, script: &str| {
        let common = "cpus = 1\nmem = 512\nbackoff = '10ms'";
        let text = format!("name = '{name}'\n{common}\n{keys}\ncommand = '{script}'");
        cluster.allot(["job", "run", "--wait", &job_file(&cluster, &text)]).success();
    };
    let script = format!("{FAILS_ON_THE_FIRST}; sleep 0.1");
    job("array", "kind = 'batch'\ncount = 40\nretries = 1", &script);
    assert_eq!(hosts(&cluster.tasks_in("finished")), ["agent-1"; 40]);

    // An instance that exits with 0 has failed too.
    let script = format!("{}; exec sleep 600", FAILS_ON_THE_FIRST.replace("exit 1", "exit 0"));
    job("web", "kind = 'service'\nmin_healthy = '1s'", &script);
    assert_eq!(hosts(&cluster.tasks_in("running")), ["agent-1"]);
    assert_eq!(cluster.tasks_in("finished").len(), 41);
}

#[tokio::test]
async fn a_program_retries_elsewhere_with_the_list_from_the_event() {
    let cluster = two_agents();
    let mut framework = plain(&cluster, "retrier").await;
    let task = Task::command(["sh", "-c", FAILS_ON_THE_FIRST]);
    let mut avoided = Vec::new();
    // In another group, so that only the list can lead it elsewhere.
    for (group, expected) in [("first", Outcome::Failed), ("second", Outcome::Finished)] {
        framework.submit(task.clone().group(group).avoid(avoided));
        let (outcome, avoid) = until(&mut framework, "the task ends", |event| match event {
            Event::TaskEnded { outcome, avoid, .. } => Some((outcome, avoid)),
            _ => None,
        })
        .await;
        assert_eq!(outcome, expected);
        avoided = avoid;
    }
    assert_eq!(avoided.len(), 2);
}

#[test]
fn a_user_that_no_agent_permits_is_named_by_run_explain_and_plan() {
    let cluster = Cluster::start();
    let waiting = cluster.spawn(["run", "--name", "odd", "--user", "stranger", "--", "true"]);
    let words = "fits no agent: user \"stranger\" is not permitted: agent-0 runs tasks as";
    waiting.wait_for_output(words);
    let why = cluster.allot(["explain", "odd"]);
    assert!(why.stdout.contains(words), "{why}");
    assert!(cluster.list(["tasks"]).is_empty());

    let file =
        job_file(&cluster, "name = 'j'\nkind = 'batch'\nuser = 'stranger'\ncommand = 'true'");
    let plan = cluster.allot(["job", "plan", &file]);
    assert!(plan.stdout.contains("no agent permits user \"stranger\""), "{plan}");
}

#[test]
#[ignore = "needs root, to run tasks as another user"]
fn tasks_go_only_to_the_agents_that_permit_their_user() {
    assert!(is_root());
    let mut cluster = Cluster::start();
    cluster.add_agent(&["--task-users", "nobody,daemon"]);
    let ran = run(&cluster, &["-n", "20", "--user", "daemon"], "test $(id -un) = daemon");
    ran.success();
    assert_eq!(hosts(&cluster.list(["tasks"])), ["agent-1"; 20]);
}
