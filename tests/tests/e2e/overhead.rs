//! Executor overhead under each policy, and `allot capacity`.

use allot_tests::{Cluster, Process};
use serde_json::{Value, json};

const MIB: u64 = 1 << 20;

/// One agent of 4 cpus, with an overhead of 0.25.
fn four_cpus(policy: &str) -> Cluster {
    let mut cluster = Cluster::with_master(&[
        "--overhead-policy",
        policy,
        "--offer-lease=10min",
        "--offer-hold=10min",
        "--earmark-after=1h",
    ]);
    cluster.add_agent(&["--executor-overhead", "cpus:0.25"]);
    cluster
}

/// Endless tasks in the role `r`.
fn run(cluster: &Cluster, name: &str, flags: &str) -> Process {
    cluster.spawn(format!("run --name {name} --role r --mem 16 {flags} -- sleep 600").split(' '))
}

#[track_caller]
fn running(cluster: &Cluster, count: usize) {
    cluster
        .wait_until(&format!("{count} tasks run"), || cluster.tasks_in("running").len() == count);
}

/// In cpus: used, overhead and free, and the quota charged to `r`.
#[track_caller]
fn books(cluster: &Cluster) -> [f64; 4] {
    let capacity = &cluster.json(["status"])["capacity"];
    assert_eq!(&cluster.json(["agents"])[0]["capacity"], capacity);
    let role = cluster.list(["roles"]).into_iter().find(|role| role["name"] == "r");
    let charged = role.map_or(json!({"cpus": 0}), |role| role["charged"].clone());
    [&capacity["used"], &capacity["overhead"], &capacity["free"], &charged]
        .map(|amounts| amounts["cpus"].as_f64().unwrap())
}

#[track_caller]
fn words(cluster: &Cluster, command: &str) -> String {
    let stdout = cluster.allot(command.split(' ')).success().stdout;
    stdout.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn capacity(cluster: &Cluster, flags: &str) -> Value {
    let room = cluster.json(format!("capacity {flags}").split(' '));
    json!([room["tasks"], room["tasks_without_overhead"], room["causes"][0]["kind"]])
}

fn tear_down(cluster: &Cluster, name: &str, left: u64) {
    cluster.allot(["framework", "teardown", name]).success();
    cluster.wait_until("its tasks end", || cluster.json(["status"])["live_tasks"] == left);
}

#[test]
fn three_of_four_tasks_run_and_the_fourth_is_told_of_the_overhead() {
    for (policy, charged) in [("uncharged", 3.0), ("charged", 3.75)] {
        let cluster = four_cpus(policy);
        let _run = run(&cluster, "four", "-n 4");
        running(&cluster, 3);
        assert_eq!(books(&cluster), [3.0, 0.75, 0.25, charged], "{policy}");
        let demand = &cluster.json(["explain", "four"])["demands"][0];
        assert_eq!(
            (&demand["count"], &demand["causes"][0]["kind"]),
            (&json!(1), &json!("overhead"))
        );
        assert!(demand["summary"].as_str().unwrap().contains("overhead"), "{demand}");

        assert_eq!(cluster.json(["status"])["overhead_policy"], policy);
        assert_eq!(cluster.json(["agents"])[0]["executor_overhead"]["cpus"], 0.25);
        for (listing, cpus) in [("frameworks", 0.75), ("roles", 0.75), ("tasks", 0.25)] {
            assert_eq!(cluster.json([listing])[0]["overhead"]["cpus"], cpus, "{listing}");
        }
        let status = words(&cluster, "status");
        assert!(status.contains(" cpus 4 3 0.75 0 0 0.25 "), "{status}");
        let agents = words(&cluster, "agents");
        assert!(agents.contains(" 3/4 48MiB/4GiB cpus:0.75 - - cpus:0.25;mem:"), "{agents}");
    }
}

#[test]
fn under_minimum_all_four_run_and_a_smaller_task_is_refused() {
    let cluster = four_cpus("minimum");
    let small = run(&cluster, "small", "--cpus 0.1").wait().failure();
    assert!(small.stderr.contains("overhead"), "{small}");
    let _run = run(&cluster, "four", "-n 4");
    running(&cluster, 4);
    assert_eq!(books(&cluster), [3.0, 1.0, 0.0, 4.0], "the overhead shows, within the tasks");
}

#[test]
fn fault_13_new_settings_leave_the_books_of_running_tasks_alone() {
    let mut cluster = four_cpus("charged");
    let _old = run(&cluster, "old", "-n 2");
    running(&cluster, 2);
    assert_eq!(books(&cluster), [2.0, 0.5, 1.5, 2.5]);

    let mut change = |policy: &str, overhead: &str| {
        cluster.master.flags.push(format!("--overhead-policy={policy}").into());
        cluster.agents[0].daemon.flags.push(format!("--executor-overhead={overhead}").into());
        cluster.restart_master();
        cluster.restart_agent(0);
        assert_eq!(books(&cluster), [2.0, 0.5, 1.5, 2.5], "{policy} {overhead}");
    };
    change("minimum", "cpus:2");
    change("charged", "none");
    change("uncharged", "cpus:0.5");

    let _new = run(&cluster, "new", "-n 1");
    running(&cluster, 3);
    assert_eq!(books(&cluster), [3.0, 1.0, 0.0, 3.5]);
    tear_down(&cluster, "old", 1);
    assert_eq!(books(&cluster), [1.0, 0.5, 2.5, 1.0]);
    tear_down(&cluster, "new", 0);
    assert_eq!(books(&cluster), [0.0, 0.0, 4.0, 0.0]);
}

#[test]
fn capacity_says_how_many_fit_and_what_stops_the_next() {
    let cluster = four_cpus("uncharged");
    assert_eq!(capacity(&cluster, "--cpus 1 --mem 16"), json!([3, 4, "overhead"]));
    assert_eq!(capacity(&cluster, "--gpus 1"), json!([0, 0, "too_small"]));
    let room = cluster.json(["capacity", "--cpus=0.1", "--mem=1.5GiB"]);
    assert_eq!((&room["tasks"], &room["causes"][0]["resource"]), (&json!(2), &json!("mem")));
    assert_eq!(room["shape"], json!({"cpus": 0.1, "mem": 1536 * MIB}));
    let text = words(&cluster, "capacity --mem 16");
    assert!(
        text.starts_with("Room for 3 more tasks of cpus:1;mem:16MiB. With no executor"),
        "{text}"
    );

    let _run = run(&cluster, "one", "-n 1");
    running(&cluster, 1);
    assert_eq!(capacity(&cluster, "--cpus 1 --mem 16")[0], 2);
    cluster.allot(["role", "set", "r", "--limit", "cpus:2"]).success();
    assert_eq!(capacity(&cluster, "--cpus 1 --mem 16 --role r"), json!([1, 1, "limit"]));
    cluster.allot(["capacity", "--cpus=0", "--mem=0"]).failure();
}

#[test]
fn a_bad_overhead_or_policy_stops_the_daemon_and_says_why() {
    let mut cluster = Cluster::with_master(&[]);
    for (overhead, cause) in [("cpus:5", "has only cpus:4"), ("gpus:1", "only cpus, mem and disk")]
    {
        let index = cluster.define_agent(&["--executor-overhead", overhead]);
        let agent = cluster.start(&mut cluster.agents[index].daemon.command()).wait().failure();
        assert!(agent.stderr.contains(cause), "{agent}");
    }
    let master = cluster.run("allot-master", ["--check", "--overhead-policy=free"]).failure();
    assert!(master.stderr.contains("use uncharged, charged or minimum"), "{master}");
}
