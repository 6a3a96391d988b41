//! The Mesos scheduler API: subscriptions, tasks and their updates, and what it refuses.

use std::io::Write;
use std::net::TcpStream;

use allot_tests::Cluster;
use allot_tests::mesos::{Events, JSON, Scheduler, amount, request, scalar, task};
use serde_json::{Value, json};

const SMALL: (f64, f64) = (1.0, 64.0);

pub fn subscribe(cluster: &Cluster, info: Value) -> Scheduler {
    Scheduler::subscribe(&cluster.address(), info)
}

pub fn capabilities(names: &[&str]) -> Value {
    names.iter().map(|it| json!({"type": it})).collect()
}

fn error_for(cluster: &Cluster, info: Value) -> String {
    let url = format!("{}/api/v1/scheduler", cluster.address());
    let mut events = Events::open(&url, &[], &Scheduler::subscribe_call(info)).unwrap();
    let error = events.read().unwrap();
    assert_eq!(events.read(), None);
    error["error"]["message"].as_str().unwrap().into()
}

#[test]
fn commands_run_as_described_and_an_id_may_be_used_again() {
    let cluster = Cluster::start();
    let (mut f, scratch) =
        (subscribe(&cluster, json!({"name": "caf\u{e9} one"})), cluster.scratch());
    std::fs::write(scratch.join("input"), "fetched").unwrap();
    let offer = f.offer();
    assert!(offer["resources"].as_array().unwrap().iter().all(|it| it["role"] == "*"));
    assert_eq!((amount(&offer, "cpus"), amount(&offer, "mem")), (4.0, 4096.0));
    let mut argv = task(&offer, "a: b", SMALL, "/bin/sh");
    argv["labels"] = json!({"labels": [{"key": "team", "value": "x"}]});
    argv["command"] = json!({
        "shell": "false",
        "value": "/bin/sh",
        "arguments": ["called-so", "-c", format!("echo $0 $K $(cat in) > {}/out", scratch.display())],
        "environment": {"variables": {"name": "K", "value": "v"}},
        "uris": [{"value": format!("file://{}/input", scratch.display()), "output_file": "in"}],
    });
    f.launch(&offer, &[argv, task(&offer, "bad", SMALL, "exit 3")]);
    assert_eq!(f.status("a: b")["state"], "TASK_STARTING");
    f.until("a: b", "TASK_FINISHED");
    assert_eq!(std::fs::read_to_string(scratch.join("out")).unwrap(), "called-so v fetched\n");
    assert!(f.until("bad", "TASK_FAILED")["message"].as_str().unwrap().contains('3'));
    assert_eq!(cluster.tasks_in("finished")[0]["labels"]["team"], "x");

    let offer = f.offer();
    f.launch(&offer, &[task(&offer, "bad", SMALL, "true")]);
    f.until("bad", "TASK_FINISHED");
}

#[test]
fn invalid_tasks_are_judged_one_by_one_and_what_is_lacking_is_named() {
    let cluster = Cluster::start();
    let mut f = subscribe(&cluster, json!({}));
    let offer = f.offer();
    let with = |id: &str, field: &str, value: Value| {
        let mut task = task(&offer, id, SMALL, "true");
        task[field] = value;
        task
    };
    let port =
        json!({"name": "ports", "type": "RANGES", "ranges": {"range": [{"begin": 80, "end": 80}]}});
    let mut volume = scalar("disk", 1.0);
    volume["disk"] = json!({"persistence": {"id": "v"}});
    let refused = [
        (task(&offer, "live", SMALL, "true"), "a live task already has this id"),
        (task(&offer, "big", (3.5, 1.0), "true"), "what is left of the offer is cpus:3"),
        (task(&offer, "tiny", (0.0004, 1.0), "true"), "below a thousandth"),
        (task(&offer, "a/b", SMALL, "true"), "no slash"),
        (with("port", "resources", port), "ports:[80]"),
        (with("volume", "resources", volume), "persistent volumes"),
        (
            with("docker", "container", json!({"type": "DOCKER", "docker": {"image": "x"}})),
            "container images",
        ),
        (
            with("hdfs", "command", json!({"value": "true", "uris": {"value": "hdfs://x/y"}})),
            "hdfs://",
        ),
        (
            with("image", "container", json!({"type": "MESOS", "docker": {"image": "x"}})),
            "container images",
        ),
        (with("neither", "command", Value::Null), "exactly one"),
    ];
    let mut tasks = vec![task(&offer, "live", SMALL, "sleep 600")];
    tasks.extend(refused.iter().map(|(task, _)| task.clone()));
    tasks.push(with(
        "host",
        "container",
        json!({"type": "MESOS", "network_infos": {"port_mappings": []}}),
    ));
    f.launch(&offer, &tasks);
    for (task, why) in refused {
        let status = f.status(task["task_id"]["value"].as_str().unwrap());
        assert_eq!(
            (&status["state"], &status["reason"]),
            (&json!("TASK_ERROR"), &json!("REASON_TASK_INVALID"))
        );
        assert!(
            status["message"].as_str().unwrap().contains(why) && status["uuid"].is_null(),
            "{status}"
        );
    }
    f.until("host", "TASK_FINISHED");
    assert_eq!(cluster.list(["tasks"]).len(), 2);

    f.launch(&offer, &[task(&offer, "late", SMALL, "true")]);
    assert_eq!(f.until("late", "TASK_LOST")["reason"], "REASON_INVALID_OFFERS");
    let create =
        json!({"offer_ids": [f.offer()["id"]], "operations": [{"type": "CREATE", "create": {}}]});
    f.try_call("ACCEPT", create).is(400, "Allot has no persistent volumes");
}

#[test]
fn a_group_starts_whole_or_not_at_all_and_fails_together() {
    let cluster = Cluster::start();
    let mut f = subscribe(&cluster, json!({}));
    let group = |tasks: Value| {
        let executor = json!({"type": "DEFAULT", "executor_id": {"value": "pod"}});
        json!({"type": "LAUNCH_GROUP", "launch_group": {"executor": executor, "task_group": {"tasks": tasks}}})
    };
    let offer = f.offer();
    let too_large =
        group(json!([task(&offer, "a", SMALL, "true"), task(&offer, "b", (4.0, 1.0), "true")]));
    let fits =
        group(json!([task(&offer, "c", SMALL, "sleep 600"), task(&offer, "d", SMALL, "false")]));
    f.accept(&offer, json!([too_large, fits]));
    for id in ["a", "b"] {
        assert_eq!(f.until(id, "TASK_ERROR")["reason"], "REASON_TASK_GROUP_INVALID");
    }
    assert_eq!(f.until("d", "TASK_FAILED")["executor_id"]["value"], "pod");
    f.until("c", "TASK_KILLED");
}

#[test]
fn health_checks_and_time_limits_end_tasks_with_their_reasons() {
    let cluster = Cluster::start();
    let mut f = subscribe(&cluster, json!({}));
    let offer = f.offer();
    let (mut sick, mut slow) = (
        task(&offer, "sick", SMALL, "touch well; sleep 600"),
        task(&offer, "slow", SMALL, "sleep 600"),
    );
    let command = json!({"value": "rm $FILE", "environment": {"variables": [{"name": "FILE", "value": "well"}]}});
    sick["health_check"] = json!({"type": "COMMAND", "command": command, "interval_seconds": 0.1, "grace_period_seconds": 600});
    slow["max_completion_time"] = json!({"nanoseconds": 100_000_000});
    f.launch(&offer, &[sick, slow]);
    while f.until("sick", "TASK_RUNNING")["healthy"] != true {}
    assert_eq!(f.until("sick", "TASK_KILLED")["healthy"], false);
    assert_eq!(f.until("slow", "TASK_FAILED")["reason"], "REASON_MAX_COMPLETION_TIME_REACHED");
}

#[test]
fn an_update_waits_for_the_one_before_and_reconciliation_tells_no_more() {
    let cluster = Cluster::start();
    let mut f = subscribe(
        &cluster,
        json!({"capabilities": capabilities(&["PARTITION_AWARE", "TASK_KILLING_STATE"])}),
    );
    let offer = f.offer();
    f.launch(&offer, &[task(&offer, "t", SMALL, "true"), task(&offer, "k", SMALL, "sleep 600")]);
    let running = [f.status("t"), f.status("t")][1].clone();
    cluster.wait_until("it has ended", || cluster.tasks_in("finished").len() == 1);
    let mut ask = |task: &str, agent: &Value| {
        f.call("RECONCILE", json!({"tasks": [{"task_id": {"value": task}, "agent_id": agent}]}));
        let status = f.status(task);
        assert!(
            status["reason"] == "REASON_RECONCILIATION" && status["uuid"].is_null(),
            "{status}"
        );
        status["state"].clone()
    };
    assert_eq!(ask("t", &Value::Null), "TASK_RUNNING");
    assert_eq!(ask("x", &offer["agent_id"]), "TASK_GONE");
    assert_eq!(ask("x", &json!({"value": "nobody"})), "TASK_UNKNOWN");
    f.acknowledge(&running);
    f.until("t", "TASK_FINISHED");
    f.call("KILL", json!({"task_id": {"value": "t"}}));
    assert_eq!(f.status("t")["state"], "TASK_UNKNOWN");

    f.until("k", "TASK_RUNNING");
    f.call("KILL", json!({"task_id": {"value": "k"}, "agent_id": {"value": "another"}}));
    f.call("RECONCILE", json!({}));
    assert_eq!(f.status("k")["state"], "TASK_RUNNING");
    f.call("KILL", json!({"task_id": {"value": "k"}}));
    f.until("k", "TASK_KILLING");
    f.until("k", "TASK_KILLED");
}

#[test]
fn a_restarted_master_answers_for_unknown_tasks_while_it_awaits_an_agent() {
    let mut cluster = Cluster::with_master(&["--agent-timeout", "9min"]);
    cluster.add_agent(&[]);
    let agent = subscribe(&cluster, json!({})).offer()["agent_id"].clone();
    cluster.kill_agent(0);
    cluster.restart_master();
    let mut f = subscribe(&cluster, json!({"capabilities": capabilities(&["PARTITION_AWARE"])}));
    for agent in [agent, Value::Null] {
        let unknown = json!({"task_id": {"value": "x"}, "agent_id": agent});
        f.call("KILL", unknown.clone());
        assert_eq!(f.status("x")["state"], "TASK_UNKNOWN");
        f.call("RECONCILE", json!({"tasks": [unknown]}));
        assert_eq!(f.status("x")["state"], "TASK_UNKNOWN");
    }
}

#[test]
fn a_framework_fails_over_outlives_the_master_and_stays_removed() {
    let mut cluster = Cluster::start();
    let mut old = subscribe(&cluster, json!({"failover_timeout": 600}));
    let offer = old.offer();
    old.launch(&offer, &[task(&offer, "t", SMALL, "sleep 600")]);
    let unacknowledged = [old.status("t"), old.status("t")][1].clone();
    let again = json!({"failover_timeout": 600, "id": {"value": old.id}});
    let mut new = subscribe(&cluster, again.clone());
    assert_eq!(old.events.take("ERROR")["message"], "Framework failed over");
    old.try_call("REVIVE", json!({})).is(400, "stale");
    assert_eq!(new.status("t")["uuid"], unacknowledged["uuid"]);

    cluster.restart_master();
    new.try_call("REVIVE", json!({})).is(403, "not subscribed");
    let mut f = subscribe(&cluster, again.clone());
    f.acknowledge(&unacknowledged);
    f.offer();
    f.call("KILL", json!({"task_id": {"value": "t"}}));
    f.until("t", "TASK_KILLED");
    f.call("TEARDOWN", Value::Null);
    assert_eq!(error_for(&cluster, again.clone()), "Framework has been removed");
    cluster.restart_master();
    assert_eq!(error_for(&cluster, again), "Framework has been removed");

    // An id from another cluster is accepted, and by default its tasks end with its stream.
    let brought = json!({"id": {"value": "8a4f-0001"}});
    let mut f = subscribe(&cluster, brought.clone());
    let offer = f.offer();
    f.launch(&offer, &[task(&offer, "u", SMALL, "sleep 600")]);
    f.until("u", "TASK_RUNNING");
    drop(f);
    cluster.wait_until("its task is killed", || cluster.tasks_in("killed").len() == 2);
    assert_eq!(error_for(&cluster, brought), "Framework has been removed");
}

#[test]
fn bad_calls_get_their_status_and_disturb_nobody() {
    let cluster = Cluster::start();
    let mut f = subscribe(&cluster, json!({}));
    let (url, stream) = (f.url.clone(), ("mesos-stream-id", &*f.stream_id.clone()));
    let subscribe = Scheduler::subscribe_call(json!({})).to_string();
    let call =
        |kind: &str, id: &str| json!({"type": kind, "framework_id": {"value": id}}).to_string();
    let protobuf = "application/x-protobuf";
    request("GET", &url, &[], b"").is(405, "POST");
    for (headers, body, status, why) in [
        (&[][..], &*subscribe, 400, "Content-Type"),
        (&[("content-type", "text/plain")], &subscribe, 415, "application/json"),
        (&[("content-type", protobuf)], "\x08\x01", 415, "binary protobuf"),
        (&[JSON, ("accept", protobuf)], &subscribe, 406, "binary protobuf"),
        (&[JSON], "{\"type\":", 400, "not JSON"),
        (&[JSON], &"[".repeat(1 << 20), 400, "recursion limit"),
        (&[JSON], &" ".repeat((16 << 20) + 1), 413, "16 MiB"),
        (&[JSON], "{}", 400, "`type`"),
        (&[JSON], r#"{"type":"SUBSCRIBE"}"#, 400, "'subscribe'"),
        (&[JSON], r#"{"type":"REVIVE"}"#, 400, "'framework_id'"),
        (&[JSON, stream], &subscribe, 400, "must not carry"),
        (&[JSON, stream], &call("REVIVE", "nobody"), 400, "no framework"),
        (&[JSON], &call("REVIVE", &f.id), 400, "is missing"),
        (&[JSON, ("mesos-stream-id", "old")], &call("REVIVE", &f.id), 400, "stale"),
        (&[JSON, stream], &call("KILL", &f.id), 400, "'kill'"),
        (&[JSON, stream], &call("UNKNOWN", &f.id), 501, "unknown"),
    ] {
        request("POST", &url, headers, body.as_bytes()).is(status, why);
    }
    assert!(error_for(&cluster, json!({"role": "-x"})).contains("invalid role"));
    assert!(error_for(&cluster, json!({"roles": "a"})).contains("MULTI_ROLE"));
    let offer = f.offer();
    f.launch(&offer, &[task(&offer, "t", SMALL, "true")]);
    f.until("t", "TASK_FINISHED");
}

#[test]
fn a_subscriber_that_never_reads_is_dropped_and_its_peer_is_served() {
    let cluster = Cluster::start();
    let call = Scheduler::subscribe_call(json!({"name": "mute"})).to_string();
    let mut mute = TcpStream::connect(cluster.address()).unwrap();
    let head =
        "POST /api/v1/scheduler HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json";
    write!(mute, "{head}\r\nContent-Length: {}\r\n\r\n{call}", call.len()).unwrap();
    cluster.wait_until("it holds the offer", || cluster.list(["offers"]).len() == 1);

    // Each answer repeats the id that was asked about.
    let deaf = subscribe(&cluster, json!({"name": "deaf"}));
    let question = json!({"tasks": [{"task_id": {"value": "x".repeat(8 << 20)}}]});
    let refusal =
        (0..20).map(|_| deaf.try_call("RECONCILE", question.clone())).find(|it| it.status != 202);
    assert!(matches!(refusal.unwrap().status, 400 | 403));
    cluster.master.process().wait_for_output("it does not read its stream");
    cluster.allot(["run", "--", "true"]).success();
}
