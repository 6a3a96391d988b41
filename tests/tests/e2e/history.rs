//! `allot history` and `allot usage`, and finding tasks that the master's memory has lost.

use std::fs;

use allot_tests::{Cluster, Secured, mesos, wait_for};
use serde_json::{Value, json};

use crate::run::{run, start};

/// The seconds since midnight of a time in JSON.
fn seconds(time: &Value) -> f64 {
    let clock = &time.as_str().unwrap()[11..26];
    clock.split(':').fold(0.0, |sum, part| sum * 60.0 + part.parse::<f64>().unwrap())
}

/// The cpus of these tasks, times how long each took from `from` to its end.
pub fn cpu_seconds<'a>(tasks: impl IntoIterator<Item = &'a Value>, from: &str) -> f64 {
    let of = |task: &Value| {
        let span = (seconds(&task["ended_at"]) - seconds(&task[from])).rem_euclid(86_400.0);
        span * task["resources"]["cpus"].as_f64().unwrap()
    };
    tasks.into_iter().map(of).sum()
}

#[track_caller]
pub fn assert_near(found: &Value, wanted: f64, margin: f64) {
    assert!((found.as_f64().unwrap() - wanted).abs() <= margin, "{found} is not {wanted}");
}

fn list(cluster: &Cluster, line: &str) -> Vec<Value> {
    cluster.list(line.split(' '))
}

#[test]
fn usage_is_the_sum_over_the_tasks_and_the_simulators() {
    let cluster = Cluster::with_agent(&["--resources", "cpus:4;mem:4GiB;gpus:2"]);
    let allot = |line: &str| cluster.allot(line.split(' ')).success().stdout;
    allot("run -n 6 --name a --role eng/web --cpus 1.5 -- sleep 0.3");
    let failing = "run -n 2 --name @b --role ops --cpus 0.5 --gpus 1 -- false";
    cluster.allot(failing.split(' ')).failure();
    let tasks = list(&cluster, "tasks");
    let usage = list(&cluster, "usage --by role");
    for (row, role, count, failed) in [(&usage[0], "eng/web", 6, 0), (&usage[1], "ops", 2, 2)] {
        assert_eq!(
            json!([row["name"], row["tasks"], row["failed_tasks"]]),
            json!([role, count, failed])
        );
        let own = tasks.iter().filter(|it| it["role"] == role);
        assert_near(&row["allocated_cpu_seconds"], cpu_seconds(own, "launched_at"), 1e-4);
    }
    let gpus = 2.0 * usage[1]["allocated_cpu_seconds"].as_f64().unwrap();
    assert_near(&usage[1]["allocated_gpu_seconds"], gpus, 1e-4);
    let total = cpu_seconds(&tasks, "launched_at");
    assert_near(&list(&cluster, "usage --by agent")[0]["allocated_cpu_seconds"], total, 1e-4);

    // A boundary in the middle of a task splits it.
    let middle = tasks[0]["started_at"].as_str().unwrap();
    let sum = |line: String| -> f64 {
        let rows = list(&cluster, &format!("usage --by agent {line}"));
        rows.iter().map(|it| it["allocated_cpu_seconds"].as_f64().unwrap()).sum()
    };
    let [before, after] = ["until", "since"].map(|side| sum(format!("--{side} {middle}")));
    assert!(before > 0.0 && before < after && (before + after - total).abs() < 1e-4);
    assert!((sum("--per day".into()) - total).abs() < 1e-4);

    // A simulated task starts the moment that it is launched.
    let dir = cluster.scratch().join("export").display().to_string();
    allot(&format!("trace export {dir} --since 1h"));
    let replay = cluster.json(["sim", &format!("{dir}/scenario.toml")]);
    let mean = replay["capacity"]["used"]["cpus"].as_f64().unwrap();
    let simulated = mean * replay["simulated_seconds"].as_f64().unwrap();
    assert_near(&json!(simulated), cpu_seconds(&tasks, "started_at"), 0.03);

    let csv = allot("usage --by job --csv");
    assert!(csv.starts_with("name,owner,since,") && csv.contains("\n'@b,,"), "{csv}");
    assert!(allot("usage --per week").starts_with("FROM        ROLE     TASKS"));
    let metrics = mesos::get(&format!("{}/metrics", cluster.address()));
    metrics.is(200, "allot_usage_allocated_seconds_total{role=\"ops\",resource=\"gpus\"}");
}

#[test]
fn history_is_filtered_and_a_live_task_counts_up_to_now() {
    let cluster = Cluster::start();
    run(&cluster, &["-n2", "--name=sweep", "--role=eng/web"], "exit $ALLOT_TASK_INDEX").failure();
    let _service = start(&cluster, &["--name=service", "--role=engine"], "sleep 600");
    cluster.wait_until("it runs", || cluster.tasks_in("running").len() == 1);
    for (filter, wanted) in [
        ("--since 1h", "service.0 sweep.0 sweep.1"),
        ("--role eng", "sweep.0 sweep.1"),
        ("--job sweep --state FAILED", "sweep.1"),
        ("--state running,finished --agent agent-0", "service.0 sweep.0"),
        ("--since now", "service.0"),
        ("--until yesterday", ""),
        ("--principal alice", ""),
    ] {
        let tasks = list(&cluster, &format!("history {filter}"));
        let names = crate::run::sorted(tasks.iter().map(|it| it["name"].as_str().unwrap()));
        assert_eq!(names.join(" "), wanted, "{filter}");
    }
    let so_far = || list(&cluster, "usage")[1]["allocated_cpu_seconds"].as_f64().unwrap();
    assert!(so_far() < so_far());

    let text = cluster.allot(["history", "--job", "sweep"]).success().stdout;
    assert!(text.starts_with("ID ") && text.contains("2 tasks: 1 failed, 1 finished"), "{text}");
    assert_eq!(cluster.json(["history", "--job=sweep", "--summary"])["states"]["failed"], 1);
    assert_eq!(cluster.allot(["history", "--csv"]).success().stdout.lines().count(), 4);
    for (flags, cause) in [
        ("--since 7", "such as 7d"),
        ("--state done", "finished"),
        ("--since today --until yesterday", "must be before"),
    ] {
        let refused = cluster.allot(format!("history {flags}").split(' ')).failure();
        assert!(refused.stderr.contains(cause), "{refused}");
    }
}

#[test]
fn a_forgotten_task_is_found_by_its_owner_and_its_last_words_outlive_its_agent() {
    let mut cluster = Secured::define(1);
    cluster.init(&format!("--masters {}", cluster.addresses[0])).success();
    cluster.masters[0].flags.push("--task-history=1".into());
    cluster.restart_master(0);
    cluster.add_agent(&cluster.token("agents --kind agent"), &[]);
    let [alice, bob] = ["alice", "bob"].map(|it| cluster.token(&format!("{it} --kind framework")));
    let job = cluster.scratch().join("job.toml");
    let text = "name = 'nightly'\nkind = 'batch'\nretries = 0\nenv = { KEY = 'hush-hush' }\n\
                command = ['sh', '-c', 'seq 10000; echo sorry >&2; echo 42 > result; exit 3']\n";
    fs::write(&job, text).unwrap();
    cluster.allot(&alice, &format!("job run {} --wait", job.display())).failure();
    cluster.allot(&alice, "job remove nightly --wait").success();
    cluster.allot(&bob, "run -n 3 --cpus 0.1 -- true").success();
    assert_eq!(cluster.allot(&bob, "tasks --json").json().as_array().unwrap().len(), 1);

    let task = cluster.allot(&bob, "tasks nightly.0 --json").json();
    assert_eq!(
        json!([task["principal"], task["job"], task["exit_code"]]),
        json!(["alice", "nightly", 3])
    );
    let id = task["id"].as_str().unwrap();
    let whole = cluster.allot(&alice, "job logs nightly").success();
    assert_eq!((whole.stdout.lines().count(), &*whole.stderr), (10_000, "sorry\n"));
    let copy = format!("cp {id}:result {}", cluster.scratch().display());
    cluster.allot(&alice, &copy).success();
    assert_eq!(fs::read_to_string(cluster.scratch().join("result")).unwrap(), "42\n");
    let events = cluster.allot(&bob, "events --job nightly --json").json();
    assert_eq!(json!([events[0]["what"], events[1]["what"]]), json!(["run_started", "run_failed"]));

    let archive = || {
        let read = |name| fs::read(cluster.masters[0].data_dir().join("state").join(name));
        let bytes = ["archive.sqlite", "archive.sqlite-wal"].map(|it| read(it).unwrap()).concat();
        String::from_utf8_lossy(&bytes).into_owned()
    };
    let stored = wait_for("the tail", || Some(archive()).filter(|it| it.contains("9999\n10000\n")));
    assert!(!stored.contains("hush-hush"));
    cluster.admin("agent gone agent-0 --force --reason smoke").success();
    let tail = cluster.allot(&alice, &format!("logs {id}")).success();
    assert!(tail.stdout.len() == 16 << 10 && whole.stdout.ends_with(&tail.stdout), "{tail}");
    assert!(tail.stderr.starts_with("sorry\n") && tail.stderr.contains("is gone: smoke"), "{tail}");
    assert!(cluster.allot(&alice, &copy).failure().stderr.contains(" went at 20"));
    for line in [format!("logs {id}"), copy] {
        assert!(cluster.allot(&bob, &line).failure().stderr.contains("does not belong to bob"));
    }
}
