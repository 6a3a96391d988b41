//! The Mesos executor API. The test plays the executor, whose process only leaves its variables.

use std::collections::HashMap;
use std::fs;

use allot_tests::mesos::{Events, JSON, Reply, Scheduler, post, request, scalar, task};
use allot_tests::{Cluster, is_alive};
use serde_json::{Value, json};

use crate::mesos_scheduler::{capabilities, subscribe};

pub const LISTEN: [&str; 2] = ["--mesos-listen", "127.0.0.1:0"];

pub struct Executor {
    pub variables: HashMap<String, String>,
    info: Value,
    pub url: String,
    pid: u32,
}

/// It runs any file `script` that appears in its sandbox, and exits once the file `exit` is there.
fn executor_info(cluster: &Cluster, id: &str) -> Value {
    let file = cluster.scratch().join(id).display().to_string();
    let script = format!(
        "(echo PID=$$; env) > {file}.new; mv {file}.new {file}; until [ -e exit ]; do sleep 0.05; [ ! -e script ] || {{ sh script; rm script; }}; done"
    );
    let environment = json!({"variables": [{"name": "PASSWORD", "value": "swordfish"}]});
    json!({"executor_id": {"value": id}, "command": {"value": script, "environment": environment}})
}

fn guest(offer: &Value, id: &str, executor: &Value) -> Value {
    let mut task = task(offer, id, (0.5, 64.0), "");
    (task["command"], task["executor"], task["data"]) =
        (Value::Null, executor.clone(), "aGk=".into());
    task
}

/// Sixteen bytes in base64.
fn uuid(number: usize) -> String {
    format!("{number:021}A==")
}

fn status(task: &str, state: &str, number: usize) -> Value {
    json!({"task_id": {"value": task}, "state": state, "source": "SOURCE_EXECUTOR", "uuid": uuid(number), "message": number.to_string()})
}

impl Executor {
    /// With a first task, `t`.
    pub fn launch(cluster: &Cluster, f: &mut Scheduler) -> Self {
        Self::launch_as(cluster, f, executor_info(cluster, "e"))
    }

    fn launch_as(cluster: &Cluster, f: &mut Scheduler, info: Value) -> Self {
        let offer = f.offer();
        f.launch(&offer, &[guest(&offer, "t", &info)]);
        Self::started(cluster, info)
    }

    fn started(cluster: &Cluster, info: Value) -> Self {
        let file = cluster.scratch().join(info["executor_id"]["value"].as_str().unwrap());
        let text = cluster.wait_for("the executor starts", || fs::read_to_string(&file).ok());
        fs::remove_file(file).unwrap();
        let pairs = text.lines().filter_map(|line| line.split_once('='));
        let variables: HashMap<_, _> = pairs.map(|(k, v)| (k.to_string(), v.to_string())).collect();
        let url = format!("{}/api/v1/executor", variables["MESOS_AGENT_ENDPOINT"]);
        Self { pid: cluster.host_pid(&variables["PID"]), variables, info, url }
    }

    pub fn envelope(&self, kind: &str, payload: Value) -> Value {
        let id = |name: &str| json!({"value": self.variables[name]});
        json!({"type": kind, "framework_id": id("MESOS_FRAMEWORK_ID"), "executor_id": id("MESOS_EXECUTOR_ID"), kind.to_lowercase(): payload})
    }

    fn subscribe(&self, payload: Value) -> Events {
        Events::open(&self.url, &[], &self.envelope("SUBSCRIBE", payload)).unwrap()
    }

    /// Subscribes, and takes `t`.
    pub fn begin(&self) -> Events {
        let mut events = self.subscribe(json!({}));
        assert_eq!(events.take("LAUNCH")["task"]["task_id"]["value"], "t");
        events
    }

    fn update(&self, status: Value) -> Reply {
        post(&self.url, &self.envelope("UPDATE", json!({"status": status})))
    }

    #[track_caller]
    fn report(&self, task: &str, state: &str, number: usize) {
        self.update(status(task, state, number)).is(202, "");
    }

    fn add_task(&self, f: &mut Scheduler, id: &str) {
        let offer = f.offer();
        f.launch(&offer, &[guest(&offer, id, &self.info)]);
    }

    fn exit(&self) {
        fs::write(format!("{}/exit", self.variables["MESOS_SANDBOX"]), "").unwrap();
    }

    fn is_alive(&self) -> bool {
        is_alive(self.pid)
    }
}

/// The state and message of the task's next update, which is acknowledged.
fn next(f: &mut Scheduler, task: &str) -> String {
    let status = f.status(task);
    f.acknowledge(&status);
    format!("{} {}", status["state"].as_str().unwrap(), status["message"].as_str().unwrap_or(""))
}

#[test]
fn an_executor_runs_a_task_and_all_that_it_says_reaches_the_framework_once() {
    let cluster = Cluster::with_agent(&[&LISTEN[..], &["--mesos-env", "A=b c"]].concat());
    let mut f = subscribe(&cluster, json!({"name": "mine"}));
    let e = Executor::launch(&cluster, &mut f);
    let path = std::env::var("PATH").unwrap();
    for (name, value) in [
        ("MESOS_FRAMEWORK_ID", &*f.id),
        ("MESOS_EXECUTOR_ID", "e"),
        ("MESOS_DIRECTORY", &e.variables["PWD"]),
        ("MESOS_EXECUTOR_SHUTDOWN_GRACE_PERIOD", "5secs"),
        ("PATH", &path),
        ("A", "b c"),
    ] {
        assert_eq!(e.variables[name], value, "{name}");
    }
    e.update(status("t", "TASK_RUNNING", 0)).is(403, "not subscribed");
    let mut events = e.subscribe(json!({}));
    let subscribed = events.take("SUBSCRIBED");
    assert_eq!(subscribed["framework_info"]["id"]["value"], f.id);
    assert_eq!(subscribed["agent_info"]["id"]["value"], e.variables["MESOS_SLAVE_ID"]);
    let task = events.take("LAUNCH")["task"].take();
    assert_eq!((&task["data"], &task["executor"]), (&"aGk=".into(), &subscribed["executor_info"]));

    f.call(
        "MESSAGE",
        json!({"agent_id": task["agent_id"], "executor_id": {"value": "e"}, "data": "cGluZw=="}),
    );
    assert_eq!(events.take("MESSAGE")["data"], "cGluZw==");
    post(&e.url, &e.envelope("MESSAGE", json!({"data": "cG9uZw=="}))).is(202, "");
    assert_eq!(f.events.take("MESSAGE")["data"], "cG9uZw==");

    e.report("t", "TASK_STARTING", 1);
    (2..40).chain([7]).for_each(|number| e.report("t", "TASK_RUNNING", number));
    let mut end = status("t", "TASK_FAILED", 40);
    (end["data"], end["labels"]) = ("c2VjcmV0".into(), json!({"labels": [{"key": "wallTime"}]}));
    e.update(end.clone()).is(202, "");
    e.report("t", "TASK_FINISHED", 41);
    for number in (1..40).chain([7, 40, 41]) {
        assert_eq!(events.take("ACKNOWLEDGED")["uuid"], uuid(number));
    }
    assert_eq!(next(&mut f, "t"), "TASK_STARTING 1");
    (2..40).for_each(|number| assert_eq!(next(&mut f, "t"), format!("TASK_RUNNING {number}")));
    let last = f.until("t", "TASK_FAILED");
    assert_eq!((&last["data"], &last["labels"]), (&end["data"], &end["labels"]));
    assert_eq!(last["container_status"]["container_id"], subscribed["container_id"]);

    e.add_task(&mut f, "t");
    events.take("LAUNCH");
    e.report("t", "TASK_RUNNING", 42);
    assert_eq!(next(&mut f, "t"), "TASK_RUNNING 42");
    e.exit();
    assert_eq!(f.until("t", "TASK_FAILED")["reason"], "REASON_EXECUTOR_TERMINATED");
    assert_eq!(f.events.take("FAILURE")["executor_id"]["value"], "e");
}

#[test]
fn restarts_of_the_agent_and_the_master_lose_and_repeat_nothing() {
    let mut cluster = Cluster::with_agent(&LISTEN);
    let mut f = subscribe(&cluster, json!({"failover_timeout": 600}));
    let e = Executor::launch(&cluster, &mut f);
    let mut events = e.begin();
    for id in ["silent", "missed"] {
        e.add_task(&mut f, id);
        events.take("LAUNCH");
    }
    e.report("t", "TASK_RUNNING", 1);
    events.take("ACKNOWLEDGED");
    e.report("t", "TASK_RUNNING", 2);
    cluster.restart_agent(0);

    let updates = [1, 2, 3].map(|number| json!({"status": status("t", "TASK_RUNNING", number)}));
    let held = json!({"unacknowledged_updates": updates, "unacknowledged_tasks": [{"task_id": {"value": "silent"}}]});
    let mut events = e.subscribe(held);
    (1..=3).for_each(|number| assert_eq!(events.take("ACKNOWLEDGED")["uuid"], uuid(number)));
    (1..=3).for_each(|number| assert_eq!(next(&mut f, "t"), format!("TASK_RUNNING {number}")));
    f.until("missed", "TASK_LOST");
    e.report("silent", "TASK_FINISHED", 4);
    f.until("silent", "TASK_FINISHED");

    e.report("t", "TASK_RUNNING", 5);
    assert_eq!(f.status("t")["message"], "5");
    cluster.kill_master();
    e.report("t", "TASK_RUNNING", 6);
    e.report("t", "TASK_FINISHED", 7);
    cluster.restart_master();
    let mut f = subscribe(&cluster, json!({"id": {"value": f.id}, "failover_timeout": 600}));
    let rest = [(); 3].map(|()| next(&mut f, "t"));
    assert_eq!(rest, ["TASK_RUNNING 5", "TASK_RUNNING 6", "TASK_FINISHED 7"]);
}

#[test]
fn a_kill_brings_its_policy_and_a_shutdown_comes_before_any_signal() {
    let cluster = Cluster::with_agent(&LISTEN);
    let mut f = subscribe(&cluster, json!({}));
    let mut info = executor_info(&cluster, "e");
    info["shutdown_grace_period"] = json!({"nanoseconds": 600e9});
    let e = Executor::launch_as(&cluster, &mut f, info);
    let mut events = e.begin();
    e.report("t", "TASK_RUNNING", 1);
    f.until("t", "TASK_RUNNING");
    for seconds in [900u64, 800] {
        let policy = json!({"grace_period": {"nanoseconds": seconds * 1_000_000_000}});
        f.call("KILL", json!({"task_id": {"value": "t"}, "kill_policy": policy}));
        assert_eq!(events.take("KILL"), json!({"task_id": {"value": "t"}, "kill_policy": policy}));
    }
    e.report("t", "TASK_KILLED", 2);
    assert_eq!(f.until("t", "TASK_KILLED")["message"], "2");

    let agent = json!({"value": e.variables["MESOS_SLAVE_ID"]});
    f.call("SHUTDOWN", json!({"executor_id": {"value": "e"}, "agent_id": agent}));
    events.take("SHUTDOWN");
    post(&e.url, &e.envelope("MESSAGE", json!({"data": "Ynll"}))).is(202, "");
    f.events.take("MESSAGE");
    assert!(e.is_alive());
    e.exit();
    f.events.take("FAILURE");

    let mut info = executor_info(&cluster, "deaf");
    info["shutdown_grace_period"] = json!({"nanoseconds": 50e6});
    let deaf = Executor::launch_as(&cluster, &mut f, info);
    f.call("TEARDOWN", Value::Null);
    cluster.wait_until("the executor is killed", || !deaf.is_alive());
}

#[test]
fn the_policy_of_a_kill_replaces_a_commands_own() {
    let cluster = Cluster::start();
    let mut f = subscribe(&cluster, json!({}));
    let (offer, ready) = (f.offer(), cluster.scratch().join("ready"));
    let script = format!("trap '' TERM; echo $MESOS_EXECUTOR_ID > {}; sleep 600", ready.display());
    let mut stubborn = task(&offer, "t", (1.0, 64.0), &script);
    stubborn["kill_policy"] = json!({"grace_period": {"nanoseconds": 600e9}});
    f.launch(&offer, &[stubborn]);
    cluster.wait_until("it is ready", || fs::read_to_string(&ready).is_ok_and(|it| it == "t\n"));
    f.call("KILL", json!({"task_id": {"value": "t"}}));
    let policy = json!({"grace_period": {"nanoseconds": 1e6}});
    f.call("KILL", json!({"task_id": {"value": "t"}, "kill_policy": policy}));
    assert!(f.until("t", "TASK_KILLED")["message"].as_str().unwrap().contains("SIGKILL"));
}

#[test]
fn a_group_comes_as_one_event_even_without_a_task_that_was_killed_first() {
    let cluster = Cluster::with_agent(&LISTEN);
    let mut f = subscribe(&cluster, json!({}));
    let mut info = executor_info(&cluster, "e");
    (info["type"], info["framework_id"]) = ("CUSTOM".into(), json!({"value": f.id}));
    info["resources"] = json!([scalar("cpus", 0.1), scalar("mem", 32.0)]);
    let launch = |f: &mut Scheduler, ids: &[&str]| {
        let offer = f.offer();
        let tasks: Vec<_> = ids.iter().map(|id| guest(&offer, id, &Value::Null)).collect();
        f.accept(&offer, json!([{"type": "LAUNCH_GROUP", "launch_group": {"executor": info, "task_group": {"tasks": tasks}}}]));
    };
    let names = |events: &mut Events| {
        let tasks = events.take("LAUNCH_GROUP")["task_group"]["tasks"].take();
        let mut names: Vec<_> =
            tasks.as_array().unwrap().iter().map(|it| it["name"].to_string()).collect();
        names.sort();
        names.concat().replace('"', "")
    };
    launch(&mut f, &["a", "b", "c"]);
    let e = Executor::started(&cluster, info.clone());
    let listed = cluster.list(["tasks"]);
    let b = listed.iter().find(|it| it["name"] == "b").unwrap();
    cluster.allot(["kill", b["id"].as_str().unwrap()]).success();
    f.until("b", "TASK_KILLED");
    let mut events = e.subscribe(json!({}));
    assert_eq!(names(&mut events), "ac");
    launch(&mut f, &["x", "y", "z"]);
    assert_eq!(names(&mut events), "xyz");
}

#[test]
fn an_executor_fails_with_the_cause_if_it_cannot_or_does_not_subscribe() {
    let impatient = [&LISTEN[..], &["--executor-timeout", "100ms"]].concat();
    for (flags, cause) in [(&[][..], "--mesos-listen"), (&impatient, "$MESOS_AGENT_ENDPOINT")] {
        let cluster = Cluster::with_agent(flags);
        let mut f =
            subscribe(&cluster, json!({"capabilities": capabilities(&["PARTITION_AWARE"])}));
        let offer = f.offer();
        f.launch(&offer, &[guest(&offer, "t", &executor_info(&cluster, "e"))]);
        let end = f.until("t", "TASK_FAILED");
        assert!(end["message"].as_str().unwrap().contains(cause), "{end}");
    }
}

#[test]
fn bad_calls_get_their_status_and_cost_the_executor_nothing() {
    let cluster = Cluster::with_agent(&LISTEN);
    let mut f = subscribe(&cluster, json!({}));
    let e = Executor::launch(&cluster, &mut f);
    let mut events = e.begin();
    let heartbeat = e.envelope("HEARTBEAT", Value::Null);
    let beat = |headers: &[_]| request("POST", &e.url, headers, heartbeat.to_string().as_bytes());
    let bearer = format!("Bearer {}", e.variables["MESOS_EXECUTOR_AUTHENTICATION_TOKEN"]);
    beat(&[JSON, ("authorization", &bearer), ("host", "any.example")]).is(202, "");
    beat(&[JSON, ("authorization", "Bearer guess")]).is(401, "AUTHENTICATION_TOKEN");
    beat(&[JSON, ("origin", "http://page.example")]).is(403, "another site");
    beat(&[JSON, ("host", "page.example")]).is(403, "answers only to");
    beat(&[("content-type", "application/x-protobuf")]).is(415, "protobuf");
    request("GET", &e.url, &[], &[]).is(405, "POST");
    let protobuf = [("accept", "application/x-protobuf")];
    let refused = Events::open(&e.url, &protobuf, &e.envelope("SUBSCRIBE", json!({})));
    refused.err().unwrap().is(406, "protobuf");

    let raw = |body: &[u8]| request("POST", &e.url, &[JSON], body);
    raw(b"{\"type\":").is(400, "not JSON");
    raw(&[b'['; 100_000]).is(400, "recursion limit");
    raw(&vec![b' '; (16 << 20) + 1]).is(413, "16 MiB");
    let mut stranger = heartbeat.clone();
    stranger["executor_id"]["value"] = "other".into();
    post(&e.url, &stranger).is(400, "no live executor");
    post(&e.url, &e.envelope("UPDATE", Value::Null)).is(400, "'update'");
    post(&e.url, &e.envelope("MESSAGE", json!({"data": "AAAA".repeat(30_000)}))).is(413, "64 KiB");
    let with = |state: &str, field: &str, value: Value| {
        let mut status = status("t", state, 1);
        status[field] = value;
        e.update(status)
    };
    with("TASK_STAGING", "data", Value::Null).is(400, "TASK_STAGING");
    with("TASK_RUNNING", "uuid", "AAAA".into()).is(400, "16 bytes");
    with("TASK_RUNNING", "source", Value::Null).is(400, "SOURCE_EXECUTOR");
    with("TASK_RUNNING", "data", "AAAA".repeat(70_000).into()).is(413, "256 KiB");

    e.report("t", "TASK_RUNNING", 2);
    assert_eq!(events.take("ACKNOWLEDGED")["uuid"], uuid(2));
    assert_eq!(next(&mut f, "t"), "TASK_RUNNING 2");
    with("TASK_FINISHED", "data", "AAAA".repeat(70_000).into()).is(413, "256 KiB");
    assert!(f.until("t", "TASK_FAILED")["message"].as_str().unwrap().contains("256 KiB"));
}

#[test]
fn an_executor_that_never_reads_and_a_framework_that_never_acknowledges_hold_up_nobody() {
    let cluster = Cluster::with_agent(&LISTEN);
    let mut f = subscribe(&cluster, json!({}));
    let e = Executor::launch(&cluster, &mut f);
    let _unread = e.begin();
    let (agent, data) = (&e.variables["MESOS_SLAVE_ID"], "AAAA".repeat(20_000));
    for _ in 0..200 {
        f.call(
            "MESSAGE",
            json!({"agent_id": {"value": agent}, "executor_id": {"value": "e"}, "data": data}),
        );
    }
    cluster.allot(["run", "--", "true"]).success();

    for number in 1..=30 {
        let mut status = status("t", "TASK_RUNNING", number);
        status["data"] = data.clone().into();
        e.update(status).is(202, "");
    }
    e.report("t", "TASK_FINISHED", 31);
    cluster.wait_until("the task has ended", || cluster.tasks_in("finished").len() == 2);
    let mut seen = Vec::new();
    while seen.last() != Some(&31) {
        seen.push(next(&mut f, "t").split_once(' ').unwrap().1.parse().unwrap());
    }
    assert_eq!(seen, Vec::from_iter([1].into_iter().chain(19..=31)));
}

#[test]
#[ignore = "needs root and cgroups"]
fn an_executor_that_asks_for_no_memory_has_a_limit_that_follows_what_it_is_charged() {
    let cluster = Cluster::with_agent(&[&LISTEN[..], &["--isolation", "cgroups"]].concat());
    let mut f = subscribe(&cluster, json!({}));
    let e = Executor::launch(&cluster, &mut f);
    let _events = e.begin();
    let cgroups =
        crate::isolation::cgroups_with(&format!("{}/t-e-", e.variables["MESOS_SLAVE_ID"]));
    let files = ["memory.max", "memory.limit_in_bytes"];
    let has = |mib: u64| {
        let mut paths = cgroups.iter().flat_map(|dir| files.map(|file| dir.join(file)));
        let limit = paths.find_map(|path| fs::read_to_string(path).ok()).unwrap();
        let charged = cluster.list(["agents"])[0]["capacity"]["used"]["mem"].clone();
        limit.trim() == (mib << 20).to_string() && charged == mib << 20
    };
    cluster.wait_until("it has the default and its task's memory", || has(256 + 64));
    e.report("t", "TASK_FINISHED", 0);
    cluster.wait_until("it has only the default", || has(256));
}
