//! Usage in `allot top` and `allot tasks`.

use allot_tests::{Cluster, Process, Signal};

fn run(cluster: &Cluster, name: &str, flags: &str, script: &str) -> Process {
    let flags = format!("run --name {name} --grace 1s {flags} -- sh -c");
    cluster.spawn(flags.split_whitespace().chain([script]))
}

#[test]
fn an_agent_that_is_frozen_or_gone_is_named_and_its_tasks_still_listed() {
    let mut cluster = Cluster::with_master(&["--agent-timeout=10min"]);
    cluster.add_agent(&[]);
    let _run = run(&cluster, "idle", "", "sleep 600");
    cluster.wait_until("the task runs", || cluster.tasks_in("running").len() == 1);
    assert_eq!(cluster.allot(["tasks"]).success().stderr, "");

    cluster.agents[0].daemon.process().signal(Signal::SIGSTOP);
    let frozen = cluster.allot(["tasks", "--json"]);
    assert!(frozen.stderr.contains("no usage from agent-0: it did not answer"), "{frozen}");
    assert_eq!(frozen.json()[0]["state"], "running");

    cluster.kill_agent(0);
    let gone = cluster.allot(["top", "--json", "--interval=100ms"]);
    assert!(gone.stderr.contains("no usage from agent-0"), "{gone}");
    let row = &gone.json()[0];
    assert!(row["framework"] == "idle" && row["cpus_used"].is_null(), "{row}");
}

#[test]
#[ignore = "needs root and cgroups"]
fn top_and_tasks_show_what_tasks_use_and_what_they_used() {
    let cluster = Cluster::with_agent(&["--isolation", "cgroups"]);
    let _large =
        run(&cluster, "a-large", "", "x=$(head -c 20000000 /dev/zero | tr '\\0' x); sleep 600; :");
    let _busy = run(&cluster, "busy", "--cpus 0.1 --cpu-cap", "while :; do :; done");
    cluster.wait_until("each task leads its own order", || {
        let [cpus, mem] =
            ["cpus", "mem"].map(|by| cluster.json(["top", "--interval=500ms", "--sort", by]));
        cpus[0]["framework"] == "busy"
            && cpus[0]["cpus_used"].as_f64() > Some(0.02)
            && cpus[0]["throttled_seconds"].as_f64() > Some(0.0)
            && mem[0]["framework"] == "a-large"
            && mem[0]["mem_used"].as_u64() > Some(20_000_000)
    });
    let table = cluster.allot(["top", "--framework=busy", "--interval=100ms"]).success().stdout;
    assert!(table.lines().count() == 2 && !table.contains('\x1b'), "{table:?}");

    let live = cluster.json(["tasks", "busy"]);
    assert!(live["cpu_seconds"].as_f64() > Some(0.0) && live["mem_used"].is_u64(), "{live}");
    cluster.allot(["kill", live["id"].as_str().unwrap()]).success();
    let ended = cluster.wait_for("the task ends", || cluster.tasks_in("killed").pop());
    for field in ["cpu_seconds", "throttled_seconds", "mem_peak"] {
        assert!(ended[field].as_f64() >= Some(live[field].as_f64().unwrap()), "{field}: {ended}");
    }
    assert!(ended["mem_used"].is_null(), "{ended}");
}
