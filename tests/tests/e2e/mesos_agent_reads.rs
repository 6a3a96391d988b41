//! What an agent shows through the Mesos API, and to whom.

use allot_tests::mesos::{get, post, request, task};
use allot_tests::{Cluster, ReservedPort, Secured, is_root};
use serde_json::{Value, json};

use crate::mesos_agent::{Executor, LISTEN};
use crate::mesos_scheduler::subscribe;

#[test]
fn state_statistics_and_metrics_show_an_executor_and_no_environment() {
    let cluster = Cluster::with_agent(&LISTEN);
    let mut f = subscribe(&cluster, json!({"name": "mine"}));
    let e = Executor::launch(&cluster, &mut f);
    let agent = &e.variables["MESOS_AGENT_ENDPOINT"];
    let read = |path: &str| get(&format!("{agent}{path}"));
    read("/health").is(200, "");
    assert_eq!(read("/slave(1)/version/").json()["version"], "1.11.0");
    read("/nothing").is(404, "no such endpoint");
    post(&format!("{agent}/api/v1"), &json!({"type": "GET_STATE"})).is(501, "no operator API");
    request("GET", &format!("{agent}/state"), &[("host", "page.example")], &[]).is(403, "only to");

    let state = cluster.wait_for("the task is there", || {
        Some(read("/state").json())
            .filter(|it| it["frameworks"][0]["executors"][0]["tasks"][0].is_object())
    });
    assert_eq!(
        state["resources"],
        json!({"cpus": 4.0, "mem": 4096.0, "gpus": 0.0, "disk": state["resources"]["disk"], "ports": state["resources"]["ports"]})
    );
    let (framework, executor) = (&state["frameworks"][0], &state["frameworks"][0]["executors"][0]);
    assert_eq!((&framework["id"], &framework["name"]), (&json!(f.id), &json!("mine")));
    assert_eq!(executor["directory"], e.variables["MESOS_SANDBOX"]);
    assert_eq!(executor["tasks"][0]["state"], "TASK_STAGING");
    let secret = &e.variables["MESOS_EXECUTOR_AUTHENTICATION_TOKEN"];
    assert!(!state.to_string().contains("swordfish") && !state.to_string().contains(secret));

    let measured =
        cluster.wait_for("it is measured", || read("/monitor/statistics").json().get(0).cloned());
    assert_eq!(
        (&measured["executor_id"], &measured["statistics"]["cpus_limit"]),
        (&json!("e"), &json!(0.5))
    );
    assert!(measured["statistics"]["mem_rss_bytes"].as_u64().unwrap() > 0);
    let metrics = read("/metrics/snapshot").json();
    for (name, value) in
        [("registered", 1.0), ("cpus_percent", 0.125), ("executors_registering", 1.0)]
    {
        assert_eq!(metrics[format!("slave/{name}")], value, "{name}");
    }
}

#[test]
fn files_are_read_after_the_task_has_ended_and_only_inside_its_sandbox() {
    let cluster = Cluster::with_agent(&LISTEN);
    cluster.allot(["run", "--", "echo", "native"]).success();
    let mut f = subscribe(&cluster, json!({}));
    let (offer, outside) = (f.offer(), cluster.scratch());
    std::fs::write(outside.join("private"), "private").unwrap();
    let script = format!(
        "printf 'caf\\303\\251\\n'; mkdir d; seq 100000 > d/numbers; mkfifo pipe; ln -s {} link",
        outside.display()
    );
    f.launch(&offer, &[task(&offer, "t", (1.0, 64.0), &script)]);
    let container =
        f.until("t", "TASK_FINISHED")["container_status"]["container_id"]["value"].take();
    let agent = format!("127.0.0.1:{}/slave(1)/files", offer["url"]["address"]["port"]);
    let known = get(&format!("{agent}/debug")).json();
    let [(root, real)] = Vec::from_iter(known.as_object().unwrap())[..] else { panic!("{known}") };
    let latest = format!("/frameworks/{}/executors/t/runs/latest", f.id);
    assert!(root.ends_with(&latest.replace("latest", container.as_str().unwrap())), "{root}");

    let ask = |endpoint: &str, path: &str| get(&format!("{agent}/{endpoint}?path={root}/{path}"));
    assert_eq!(ask("read", "stdout").json(), json!({"data": "", "offset": 6}));
    assert_eq!(ask("read", "stdout&offset=1&length=3").json(), json!({"data": "af", "offset": 1}));
    assert_eq!(ask("read", "stdout&offset=3").json()["data"], "\u{e9}\n");
    assert_eq!(ask("read", "stderr&offset=9").json(), json!({"data": "", "offset": 0}));
    assert_eq!(ask("read", "d/numbers&offset=0").json()["data"].as_str().unwrap().len(), 65536);
    let numbers: String = (1..=100_000).map(|it| format!("{it}\n")).collect();
    assert!(ask("download", "d/numbers").text == numbers);
    get(&format!("{agent}/download?path={latest}/stdout")).is(200, "caf\u{e9}");
    let listed = ask("browse", "").json();
    let name = |it: &Value| it["path"].as_str().unwrap().strip_prefix(root).unwrap().to_string();
    let names: Vec<_> = listed.as_array().unwrap().iter().map(name).collect();
    assert_eq!(names, ["/.tmp", "/d", "/link", "/pipe", "/stderr", "/stdout"]);

    ask("read", "missing").is(404, "missing");
    ask("read", "d").is(400, "directory");
    ask("read", "stdout&offset=-2").is(400, "negative");
    ask("download", "a%00b").is(400, "");
    for endpoint in ["read", "download", "browse"] {
        ask(endpoint, "link/private").is(400, "link");
        ask(endpoint, "pipe").is(400, "special file");
        ask(endpoint, "d/%2e%2e/../../supervisor").is(400, "'..'");
        let real = real.as_str().unwrap();
        let beside = real.rsplit_once('/').unwrap().0;
        for path in [beside, &format!("{real}x"), &format!("{}/private", outside.display())] {
            get(&format!("{agent}/{endpoint}?path={path}")).is(404, "no sandbox");
        }
    }
}

#[test]
fn the_master_says_whose_a_token_is() {
    let (mut cluster, port) = (Secured::start(1), ReservedPort::reserve());
    let agents = cluster.token("--kind agent agents");
    cluster.add_agent(&agents, &["--mesos-listen", &port.address().to_string()]);
    let url = format!("{}/state", port.address());
    let read =
        |token: &str| request("GET", &url, &[("authorization", &format!("Bearer {token}"))], &[]);
    let reader = cluster.token("--kind read-only monitor");
    read(&reader).is(200, "frameworks");
    read(&agents).is(403, "agent's token");
    read("nonsense").is(401, "unknown");
    let mut forged: Vec<_> = reader.split('.').collect();
    forged[2] = agents.split('.').nth(2).unwrap();
    read(&forged.join(".")).is(401, "unknown");
    // Under root its tasks run as another user. Otherwise any of them could be calling.
    let (status, text) = if is_root() { (200, "frameworks") } else { (401, "send a token") };
    get(&url).is(status, text);
}
