//! The Mesos operator API and the master's read endpoints, over raw HTTP.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use allot_tests::mesos::{self, Events, Reply, Scheduler, get, post, scalar};
use allot_tests::{Cluster, Group, Secured};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde_json::{Value, json};

const HOUR: u64 = 3_600_000_000_000;

fn call(cluster: &Cluster, kind: &str, payload: Value) -> Reply {
    // This is where pymesos posts.
    let url = format!("{}/api/v1/operator", cluster.address());
    post(&url, &json!({"type": kind, kind.to_lowercase(): payload}))
}

#[track_caller]
fn read(cluster: &Cluster, kind: &str) -> Value {
    let mut answer = call(cluster, kind, json!({})).json();
    assert_eq!(answer["type"], kind);
    answer[kind.to_lowercase()].take()
}

#[track_caller]
fn page(cluster: &Cluster, path: &str) -> Value {
    get(&format!("{}{path}", cluster.address())).json()
}

fn agent_id(cluster: &Cluster) -> Value {
    json!({"value": cluster.json(["agents"])[0]["id"]})
}

fn column(list: &Value, pointer: &str) -> Value {
    list.as_array().unwrap().iter().map(|it| it.pointer(pointer).unwrap().clone()).collect()
}

#[test]
fn the_state_has_mesos_and_native_work_and_no_secret() {
    let cluster =
        Cluster::with_agent(&["--attributes=rack:r1;level:2", "--executor-overhead=cpus:0.25"]);
    cluster.allot("run --name over --mem 16 -- true".split(' ')).success();
    let mut scheduler = Scheduler::subscribe(&cluster.address(), json!({"name": "My jobs"}));
    let offer = scheduler.offer();
    let secret = json!({"variables": [{"name": "KEY", "value": "hunter2"}]});
    let mut web = mesos::task(&offer, "web 1", (1.0, 64.0), "sleep 600");
    web["labels"] = json!({"labels": [{"key": "tier", "value": "front"}]});
    web["command"]["environment"] = secret;
    let ports = json!({"range": [{"begin": 31000, "end": 31001}]});
    let ports = json!({"name": "ports", "type": "RANGES", "ranges": ports});
    web["resources"].as_array_mut().unwrap().push(ports);
    scheduler.call("SUPPRESS", json!({}));
    scheduler.launch(&offer, &[web]);
    scheduler.until("web 1", "TASK_RUNNING");

    let state = read(&cluster, "GET_STATE");
    for part in ["GET_TASKS", "GET_EXECUTORS", "GET_FRAMEWORKS", "GET_AGENTS"] {
        assert_eq!(read(&cluster, part), state[part.to_lowercase()]);
    }
    let (tasks, frameworks) = (&state["get_tasks"], &state["get_frameworks"]);
    assert_eq!(column(&tasks["tasks"], "/task_id/value"), json!(["web 1"]));
    assert_eq!(tasks["tasks"][0]["labels"]["labels"][0]["value"], "front");
    let history = column(&tasks["completed_tasks"][0]["statuses"], "/state");
    assert_eq!(history, json!(["TASK_RUNNING", "TASK_FINISHED"]));
    assert_eq!(column(&frameworks["frameworks"], "/framework_info/name"), json!(["My jobs"]));
    assert_eq!(
        column(&frameworks["completed_frameworks"], "/framework_info/name"),
        json!(["over"])
    );

    let old = page(&cluster, "/master/state.json");
    assert!(!format!("{state}{old}").contains("hunter2"));
    assert_eq!(old["leader"], format!("master@{}", cluster.address()));
    assert_eq!(old["id"], read(&cluster, "GET_MASTER")["master_info"]["id"]);
    let used =
        json!({"cpus": 1.0, "mem": 64.0, "disk": 0.0, "gpus": 0.0, "ports": "[31000-31001]"});
    let (slave, framework) = (&old["slaves"][0], &old["frameworks"][0]);
    assert_eq!([&slave["used_resources"], &framework["used_resources"]], [&used, &used]);
    assert_eq!(slave["attributes"], json!({"rack": "r1", "level": 2.0}));
    assert_eq!([&framework["id"], &framework["role"]], [&json!(scheduler.id), &json!("*")]);
    assert_eq!(framework["tasks"][0]["executor_id"], "");
    assert_eq!(page(&cluster, "/slaves")["slaves"], old["slaves"]);
    assert_eq!(page(&cluster, "/slaves?slave_id=other")["slaves"], json!([]));
    assert_eq!(page(&cluster, "/master/frameworks/")["frameworks"], old["frameworks"]);
    let summary = &page(&cluster, "/state-summary")["slaves"][0];
    assert_eq!([&summary["TASK_RUNNING"], &summary["TASK_FINISHED"]], [1, 1]);

    let (running, finished) = ("TASK_RUNNING", "TASK_FINISHED");
    for (query, states) in [
        ("limit=-1", json!([running, finished])),
        ("order=asc&limit=1", json!([finished])),
        ("offset=1", json!([finished])),
        ("task_id=web+1", json!([running])),
        ("framework_id=over", json!([finished])),
    ] {
        assert_eq!(column(&page(&cluster, &format!("/tasks?{query}"))["tasks"], "/state"), states);
    }
    get(&format!("{}/tasks?order=up", cluster.address())).is(400, "`asc`");

    let metrics = page(&cluster, "/metrics/snapshot");
    let names = ["cpus_total", "cpus_percent", "mem_used", "tasks_running", "tasks_finished"];
    assert_eq!(
        names.map(|it| metrics[format!("master/{it}")].clone()),
        [4.0, 0.25, 64.0, 1.0, 1.0]
    );
    let listed = read(&cluster, "GET_METRICS")["metrics"].take();
    assert!(listed.as_array().unwrap().contains(&json!({"name": "master/elected", "value": 1.0})));
    assert_eq!(page(&cluster, "/version"), read(&cluster, "GET_VERSION")["version_info"]);
    assert_eq!(page(&cluster, "/flags")["flags"]["task_history"], "10000");

    let capacity = &cluster.json(["agents"])[0]["capacity"];
    assert_eq!([&capacity["overcommitted"]["cpus"], &capacity["free"]["cpus"]], [0.25, 3.0]);
    assert!(cluster.allot(["status"]).success().stdout.contains(" overcommitted,"));
    get(&format!("{}/metrics", cluster.address()))
        .is(200, "allot_overcommitted{resource=\"cpus\"} 0.25");

    call(&cluster, "TEARDOWN", json!({"framework_id": {"value": scheduler.id}})).is(200, "");
    cluster.wait_until("its task is killed", || cluster.tasks_in("killed").len() == 1);
    assert_eq!(page(&cluster, "/frameworks")["frameworks"], json!([]));
}

#[test]
fn a_subscriber_follows_agents_frameworks_and_even_the_shortest_tasks() {
    let mut cluster = Cluster::with_master(&[]);
    let url = format!("{}/api/v1", cluster.address());
    let subscribe = || Events::open(&url, &[], &json!({"type": "SUBSCRIBE"}));
    let mut events = subscribe().unwrap();
    assert_eq!(events.take("SUBSCRIBED")["get_state"]["get_agents"]["agents"], json!([]));
    cluster.add_agent(&[]);
    let agent = agent_id(&cluster);
    assert_eq!(events.take("AGENT_ADDED")["agent"]["agent_info"]["id"], agent);

    cluster.allot("run --name quick --mem 16 -- true".split(' ')).success();
    assert_eq!(events.take("FRAMEWORK_REMOVED")["framework_info"]["id"]["value"], "quick");
    let told = events.skipped.drain(..).filter(|it| it["type"] != "FRAMEWORK_UPDATED");
    let told: Vec<_> =
        told.map(|it| it.pointer("/task_updated/state").unwrap_or(&it["type"]).clone()).collect();
    assert_eq!(told, ["FRAMEWORK_ADDED", "TASK_ADDED", "TASK_RUNNING", "TASK_FINISHED"]);

    let _job = cluster.spawn("run --name long --mem 16 -- sleep 600".split(' '));
    assert_eq!(events.take("TASK_UPDATED")["state"], "TASK_RUNNING");
    let mut late = subscribe().unwrap();
    let tasks = late.take("SUBSCRIBED")["get_state"]["get_tasks"]["tasks"].take();
    assert_eq!(column(&tasks, "/state"), json!(["TASK_RUNNING"]));
    call(&cluster, "MARK_AGENT_GONE", json!({"agent_id": agent})).is(200, "");
    for events in [&mut events, &mut late] {
        assert_eq!(events.take("TASK_UPDATED")["state"], "TASK_GONE_BY_OPERATOR");
        assert_eq!(events.take("AGENT_REMOVED")["agent_id"], agent);
    }
    assert!(late.skipped.iter().all(|it| it["type"] != "TASK_ADDED"));

    let others: Vec<_> = (0..30).map(|_| subscribe().unwrap()).collect();
    subscribe().err().unwrap().is(503, "32 operators");
    drop(others);
    cluster.wait_until("there is room again", || subscribe().is_ok());
}

#[test]
fn weights_and_quotas_are_set_whole_or_not_at_all() {
    let cluster = Cluster::with_agent(&[]);
    let weights =
        json!({"weight_infos": [{"role": "*", "weight": 0.5}, {"role": "eng", "weight": 2.5}]});
    call(&cluster, "UPDATE_WEIGHTS", weights.clone()).is(200, "");
    let bad = json!([{"role": "a", "weight": 3}, {"role": "b", "weight": 0}]);
    call(&cluster, "UPDATE_WEIGHTS", json!({"weight_infos": bad})).is(400, "weight");
    assert_eq!(read(&cluster, "GET_WEIGHTS"), weights);
    assert_eq!(column(&cluster.json(["roles"]), "/weight"), json!([0.5, 2.5]));
    assert_eq!(column(&read(&cluster, "GET_ROLES")["roles"], "/name"), json!(["*", "eng"]));

    let config = |role: &str, cpus: f64| {
        let (guarantees, limits) =
            (json!({"cpus": {"value": cpus}}), json!({"gpus": {"value": 0.0}}));
        json!({"role": role, "guarantees": guarantees, "limits": limits})
    };
    let update =
        |configs: &Value| call(&cluster, "UPDATE_QUOTA", json!({"quota_configs": configs}));
    let configs = || read(&cluster, "GET_QUOTA")["status"]["configs"].take();
    update(&json!([config("eng/web", 3.0), config("eng", 3.0)])).is(200, "");
    let lower = json!([config("eng", 1.0), config("eng/web", 1.0)]);
    update(&lower).is(200, "");
    update(&json!([config("eng", 2.0), config("ops", 3.0)])).is(409, "the cluster has only 4");
    assert_eq!(configs(), lower);

    let request = json!({"role": "ops", "guarantee": [scalar("mem", 512.0)]});
    call(&cluster, "SET_QUOTA", json!({"quota_request": request})).is(200, "");
    let quota = &page(&cluster, "/roles")["roles"][3]["quota"];
    assert_eq!([&quota["guarantee"], &quota["limit"]], [&json!({"mem": 512.0}); 2]);
    call(&cluster, "REMOVE_QUOTA", json!({"role": "ops"})).is(200, "");
    assert_eq!(configs(), lower);
}

#[test]
fn reservations_grow_and_shrink_and_what_allot_lacks_is_named() {
    let cluster = Cluster::with_agent(&[]);
    let agent = agent_id(&cluster);
    let change = |kind, cpus| {
        let mut cpus = scalar("cpus", cpus);
        cpus["reservations"] = json!([{"type": "DYNAMIC", "role": "eng"}]);
        call(&cluster, kind, json!({"agent_id": agent, "resources": [cpus]}))
    };
    change("RESERVE_RESOURCES", 1.0).is(202, "");
    change("RESERVE_RESOURCES", 2.0).is(202, "");
    change("RESERVE_RESOURCES", 2.0).is(409, "free and unreserved");
    change("UNRESERVE_RESOURCES", 0.5).is(202, "");
    let slave = &page(&cluster, "/slaves")["slaves"][0];
    let parts = [&slave["reserved_resources"]["eng"], &slave["unreserved_resources"]];
    assert_eq!(parts.map(|it| &it["cpus"]), [2.5, 1.5]);

    let plain = json!({"agent_id": agent, "resources": [scalar("cpus", 1.0)]});
    call(&cluster, "RESERVE_RESOURCES", plain).is(400, "dynamic reservation");
    call(&cluster, "CREATE_VOLUMES", json!({})).is(400, "persistent volumes");
    call(&cluster, "DRAIN_AGENT", json!({"agent_id": agent, "mark_gone": true}))
        .is(400, "mark_gone");
    call(&cluster, "DRAIN_AGENT", json!({"agent_id": {"value": "agent-0"}})).is(400, "no agent");
    call(&cluster, "UPDATE_QUOTA", Value::Null).is(400, "'update_quota' is missing");
    call(&cluster, "GET_RICH", json!({})).is(501, "");
    get(&format!("{}/api/v1", cluster.address())).is(405, "POST");
}

#[test]
fn a_schedule_replaces_the_last_and_maintenance_drains() {
    let mut cluster = Cluster::with_master(&["--revoke-notice=100ms"]);
    cluster.add_agent(&[]);
    let _job = cluster.spawn("run --name long --mem 16 -- sleep 600".split(' '));
    cluster.wait_until("it runs", || cluster.tasks_in("running").len() == 1);
    cluster.add_agent(&[]);
    let soon =
        SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() * 1_000_000_000 + HOUR;
    let window = |host: &str, start: u64| {
        let span = json!({"start": {"nanoseconds": start}, "duration": {"nanoseconds": HOUR}});
        json!({"machine_ids": [{"hostname": host}], "unavailability": span})
    };
    let plan = |windows: &[Value]| {
        call(&cluster, "UPDATE_MAINTENANCE_SCHEDULE", json!({"schedule": {"windows": windows}}))
    };
    let planned = || read(&cluster, "GET_MAINTENANCE_SCHEDULE")["schedule"]["windows"].take();
    let status = || read(&cluster, "GET_MAINTENANCE_STATUS")["status"].take();

    let both = [window("agent-0", soon), window("agent-1", soon + HOUR)];
    plan(&both).is(200, "");
    plan(&[window("agent-0", soon + HOUR), window("agent-9", soon)]).is(400, "agent-9");
    plan(&[window("agent-0", soon), window("AGENT-0", soon)]).is(400, "two windows");
    plan(&[window("agent-0", soon - 3 * HOUR)]).is(400, "is over");
    assert_eq!(planned(), json!(both));
    plan(&both[..1]).is(200, "");
    assert_eq!(status()["draining_machines"], json!([{"id": {"hostname": "agent-0"}}]));
    assert_eq!(cluster.tasks_in("running").len(), 1);

    // A window that opens and closes kills nothing, and the machine is not down.
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() * 1_000_000_000;
    let mut short = window("agent-0", now);
    short["unavailability"]["duration"]["nanoseconds"] = json!(4_000_000_000u64);
    plan(&[short.clone()]).is(200, "");
    let is_over = || UNIX_EPOCH.elapsed().unwrap().as_nanos() > u128::from(now) + 4_500_000_000;
    cluster.wait_until("the window is over", is_over);
    assert_eq!(planned(), json!([short]));
    assert_eq!(status()["draining_machines"], json!([{"id": {"hostname": "agent-0"}}]));
    assert_eq!(cluster.tasks_in("running")[0]["hostname"], "agent-0");

    let machines = json!({"machines": [{"hostname": "agent-0", "ip": "192.0.2.1"}]});
    call(&cluster, "START_MAINTENANCE", machines.clone()).is(200, "");
    cluster.wait_until("its task is revoked", || cluster.tasks_in("revoked").len() == 1);
    plan(&[]).is(200, "");
    assert_eq!(status()["down_machines"], json!([{"hostname": "agent-0"}]));
    call(&cluster, "STOP_MAINTENANCE", machines).is(200, "");
    assert_eq!(planned(), json!([]));

    let agent = json!({"agent_id": agent_id(&cluster)});
    for (kind, active, is_drained) in [
        ("DEACTIVATE_AGENT", false, false),
        ("REACTIVATE_AGENT", true, false),
        ("DRAIN_AGENT", false, true),
        ("DEACTIVATE_AGENT", false, true),
    ] {
        call(&cluster, kind, agent.clone()).is(200, "");
        let all = read(&cluster, "GET_AGENTS")["agents"].take();
        let is_it = |it: &&Value| it["agent_info"]["id"] == agent["agent_id"];
        let listed = all.as_array().unwrap().iter().find(is_it).unwrap();
        assert_eq!(
            (&listed["active"], listed["drain_info"].is_object()),
            (&json!(active), is_drained)
        );
    }
}

/// The status of a GET, or of a POST if there is a call.
fn status_over_tls(
    cluster: &Secured,
    token: Option<&str>,
    path: &str,
    call: Option<&Value>,
) -> u16 {
    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(cluster.file("ca.pem")).unwrap()).unwrap();
    #[allow(deprecated, reason = "ring is the only provider that is built")]
    let config = rustls::ClientConfig::builder();
    let config = config.with_root_certificates(roots).with_no_client_auth();
    let tls = rustls::ClientConnection::new(Arc::new(config), "127.0.0.1".try_into().unwrap());
    let socket = TcpStream::connect(&cluster.addresses[0]).unwrap();
    socket.set_read_timeout(Some(allot_tests::DEADLINE)).unwrap();
    socket.set_nodelay(true).unwrap();
    let mut stream = rustls::StreamOwned::new(tls.unwrap(), socket);
    let (method, body) = call.map_or(("GET", String::new()), |it| ("POST", it.to_string()));
    let token = token.map(|it| format!("authorization: Bearer {it}\r\n")).unwrap_or_default();
    let request = format!(
        "{method} {path} HTTP/1.1\r\nhost: 127.0.0.1\r\n{token}content-type: application/json\r\n\
         content-length: {}\r\n\r\n{body}",
        body.len()
    );
    stream.write_all(request.as_bytes()).unwrap();
    let mut head = [0; 12];
    stream.read_exact(&mut head).unwrap();
    str::from_utf8(&head[9..]).unwrap().parse().unwrap()
}

#[test]
fn each_door_admits_its_kinds_of_token() {
    let cluster = Secured::start(1);
    let [agent, bob, alice, reader] = [
        "agents --kind agent",
        "bob --kind framework",
        "alice --kind framework",
        // The principal alone gives no right to write.
        "alice --kind read-only",
    ]
    .map(|it| cluster.token(it));
    let admin = cluster.admin_token();
    let tokens = [None, Some(&*agent), Some(&*bob), Some(&*reader), Some(&*admin)];
    let statuses = |path, call| tokens.map(|token| status_over_tls(&cluster, token, path, call));
    let (readers, monitors) = ([401, 403, 200, 200, 200], [401, 403, 403, 200, 200]);

    for path in ["/version", "/master/health"] {
        assert_eq!(statuses(path, None), [200; 5], "{path}");
    }
    for path in ["/state", "/state-summary", "/slaves", "/frameworks", "/tasks", "/roles", "/flags"]
    {
        assert_eq!(statuses(path, None), readers, "{path}");
    }
    assert_eq!(statuses("/metrics/snapshot", None), monitors);
    let calls = [
        (json!({"type": "GET_STATE"}), readers),
        (json!({"type": "SUBSCRIBE"}), readers),
        (json!({"type": "GET_METRICS"}), monitors),
        (json!({"type": "UPDATE_WEIGHTS", "update_weights": {}}), [401, 403, 403, 403, 200]),
        (json!({"type": "DRAIN_AGENT"}), [401, 403, 403, 403, 400]),
    ];
    for (call, expected) in &calls {
        assert_eq!(statuses("/api/v1", Some(call)), *expected, "{call}");
    }

    let _job = cluster.spawn(&alice, "run --name hers -- true");
    allot_tests::wait_until("it subscribes", || {
        cluster.admin("frameworks").stdout.contains("hers")
    });
    let call = json!({"type": "TEARDOWN", "teardown": {"framework_id": {"value": "hers"}}});
    let tear_down = |token: &str| status_over_tls(&cluster, Some(token), "/api/v1", Some(&call));
    assert_eq!([&*bob, &*reader, &*alice].map(tear_down), [403, 403, 200]);
}

#[test]
fn a_follower_sends_readers_and_writers_to_the_leader() {
    let group = Group::start(&[]);
    let leader = group.wait_for_members(&[0, 1, 2]);
    let [leader, follower] = [leader, (leader + 1) % 3].map(|it| &group.masters[it].address);
    let write = json!({"type": "REMOVE_QUOTA", "remove_quota": {"role": "r"}});
    let redirected = |reply: Reply| Some(reply).filter(|it| it.status == 307);
    for (path, call) in [("/master/tasks?limit=1", None), ("/api/v1", Some(&write))] {
        let ask = |master| {
            let url = format!("{master}{path}");
            call.map_or_else(|| get(&url), |call| post(&url, call))
        };
        let reply = allot_tests::wait_for("a redirect", || redirected(ask(follower)));
        assert_eq!(reply.headers["location"], format!("//{leader}{path}"));
        ask(leader).is(200, "");
    }
}
