//! Roles, reservations, `allot explain` and the watch, through the command line.

use allot_tests::{Cluster, Process};
use serde_json::{Value, json};

const GIB: u64 = 1 << 30;

/// A master with no agent. Its hold is so long that no framework is late on a busy machine.
fn master() -> Cluster {
    Cluster::with_master(&["--offer-lease=10min", "--offer-hold=10min", "--earmark-after=1h"])
}

fn add_agent(cluster: &mut Cluster, resources: &str) {
    cluster.add_agent(&["--resources", &format!("mem:8GiB;disk:0;{resources}")]);
}

#[track_caller]
fn allot(cluster: &Cluster, words: &str) -> String {
    cluster.allot(words.split(' ')).success().stdout
}

/// A framework of endless tasks, each of 1 cpu unless `flags` say otherwise.
fn run(cluster: &Cluster, name: &str, flags: &str) -> Process {
    cluster.spawn(format!("run --name {name} --mem 16 {flags} -- sleep 600").split(' '))
}

/// Waits until each of these frameworks is connected, with that many tasks live and waiting.
#[track_caller]
fn settle(cluster: &Cluster, expected: &[(&str, u64, u64)]) {
    cluster.wait_until(&format!("the tasks are {expected:?}"), || {
        let frameworks = cluster.list(["frameworks"]);
        expected.iter().all(|&(name, live, waiting)| {
            frameworks.iter().any(|it| {
                it["name"] == name
                    && it["state"] == "connected"
                    && (it["live_tasks"] == live && it["waiting_tasks"] == waiting)
                    && it["offers"] == 0
            })
        })
    });
}

/// `kill -9`, and a new start that the agents have found.
fn crash_master(cluster: &mut Cluster) {
    cluster.restart_master();
    let agents = cluster.agents.len();
    cluster
        .wait_until("the agents return", || cluster.json(["status"])["connected_agents"] == agents);
}

#[track_caller]
fn role(cluster: &Cluster, name: &str) -> Value {
    cluster.list(["roles"]).into_iter().find(|role| role["name"] == name).expect("the role")
}

/// The kinds of cause that stop a framework's one demand, with their counts of agents.
fn causes(cluster: &Cluster, framework: &str) -> Value {
    let report = cluster.json(["explain", framework]);
    let causes = report["demands"][0]["causes"].as_array().expect("a demand").iter();
    causes.map(|cause| json!([cause["kind"], cause["agents"]])).collect()
}

fn squeezed(text: &str) -> String {
    let lines = text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "));
    lines.collect::<Vec<_>>().join("\n")
}

#[test]
fn weights_divide_the_cluster_from_the_moment_they_are_set() {
    let mut cluster = master();
    let said = allot(&cluster, "role set a --weight 3");
    assert_eq!(said, "role a now has weight 3, guarantee none, limit none, revocable true\n");
    let _runs = ["a", "b"].map(|name| run(&cluster, name, &format!("--role {name} -n 20")));
    settle(&cluster, &[("a", 0, 20), ("b", 0, 20)]);
    add_agent(&mut cluster, "cpus:4");
    settle(&cluster, &[("a", 3, 17), ("b", 1, 19)]);
    let table = squeezed(&allot(&cluster, "roles"));
    assert!(
        table.contains("\na 3 75.0% 75.0% cpus:3;mem:48MiB - - - cpus:3;mem:48MiB - - - true 1\n"),
        "{table}"
    );

    allot(&cluster, "role remove a");
    allot(&cluster, "role set b --weight 3");
    add_agent(&mut cluster, "cpus:4");
    settle(&cluster, &[("a", 3, 17), ("b", 5, 15)]);

    crash_master(&mut cluster);
    settle(&cluster, &[("a", 3, 17), ("b", 5, 15)]);
    add_agent(&mut cluster, "cpus:4");
    settle(&cluster, &[("a", 3, 17), ("b", 9, 11)]);
}

#[test]
fn sub_roles_divide_their_parents_share() {
    let mut cluster = master();
    allot(&cluster, "role set eng/web --weight 3");
    crash_master(&mut cluster);
    let _runs = [("web", "eng/web"), ("etl", "eng/etl"), ("ops", "ops")]
        .map(|(name, role)| run(&cluster, name, &format!("--role {role} -n 8")));
    settle(&cluster, &[("web", 0, 8), ("etl", 0, 8), ("ops", 0, 8)]);
    add_agent(&mut cluster, "cpus:8");
    settle(&cluster, &[("web", 3, 5), ("etl", 1, 7), ("ops", 4, 4)]);
    let shares = |role: &Value| json!([role["name"], role["share"], role["fair_share"]]);
    assert_eq!(
        Value::from_iter(cluster.list(["roles"]).iter().map(shares)),
        json!([
            ["eng", 0.5, 0.5],
            ["eng/etl", 0.125, 0.125],
            ["eng/web", 0.375, 0.375],
            ["ops", 0.5, 0.5]
        ])
    );
}

#[test]
fn an_idle_guarantee_is_held_back_from_work_that_cannot_be_revoked() {
    let mut cluster = master();
    add_agent(&mut cluster, "cpus:4");
    allot(&cluster, "role set batch --revocable no");
    allot(&cluster, "role set db --guarantee cpus:3 --revocable no");
    let _batch = run(&cluster, "batch", "--role batch -n 4");
    settle(&cluster, &[("batch", 1, 3)]);
    assert_eq!(causes(&cluster, "batch"), json!([["guarantee", 1]]));

    crash_master(&mut cluster);
    let _db = run(&cluster, "db", "--role db -n 2");
    settle(&cluster, &[("batch", 1, 3), ("db", 2, 0)]);
    assert_eq!(causes(&cluster, "batch"), json!([["guarantee", 1]]));
    assert_eq!(role(&cluster, "db")["revocable"], false);

    allot(&cluster, "role set db --guarantee none");
    settle(&cluster, &[("batch", 2, 2)]);
}

#[test]
fn a_limit_binds_sub_roles_and_kills_nothing() {
    let mut cluster = master();
    add_agent(&mut cluster, "cpus:4");
    let set = cluster.json(["role", "set", "eng", "--limit", "cpus:1;mem:1g;gpus:0"]);
    assert_eq!(set["limit"], json!({"cpus": 1.0, "mem": GIB, "gpus": 0.0}));
    let _run = run(&cluster, "web", "--role eng/web -n 4");
    settle(&cluster, &[("web", 1, 3)]);
    allot(&cluster, "role set eng --limit cpus:2");
    settle(&cluster, &[("web", 2, 2)]);

    let refused = cluster.allot(["role", "set", "eng", "--limit", "cpus:1"]).failure();
    assert!(refused.stderr.contains("holds cpus:2") && refused.stderr.contains("--force"));
    for (words, code) in [
        ("role set eng --limit cpus:1 --json", "needs_force"),
        ("role set eng --weight heavy --json", "invalid"),
        ("role remove nobody --json", "not_found"),
    ] {
        let refused = cluster.allot(words.split(' ')).failure();
        let json: Value = serde_json::from_str(&refused.stderr).unwrap();
        assert!(json["error"]["code"] == code && refused.stdout.is_empty(), "{refused}");
    }
    allot(&cluster, "role set eng --limit cpus:1 --force");
    crash_master(&mut cluster);
    settle(&cluster, &[("web", 2, 2)]);
    assert_eq!(causes(&cluster, "web"), json!([["limit", 1]]));

    allot(&cluster, "role set eng --limit none");
    settle(&cluster, &[("web", 4, 0)]);
    assert!(cluster.master.log().contains("role eng set by an operator"));
}

#[test]
fn static_and_dynamic_reservations_are_kept_for_their_roles() {
    let mut cluster = master();
    add_agent(&mut cluster, "cpus:3;cpus(db):1;gpus:2");
    allot(&cluster, "reserve agent-0 --role ml --resources cpus:2;gpus:1");
    let _other = run(&cluster, "other", "--role other -n 4");
    settle(&cluster, &[("other", 1, 3)]);

    crash_master(&mut cluster);
    settle(&cluster, &[("other", 1, 3)]);
    assert_eq!(causes(&cluster, "other"), json!([["reserved", 1]]));
    let agent = &cluster.json(["agents"])[0];
    assert_eq!(
        (&agent["resources"]["cpus"], &agent["devices"]["gpus"]),
        (&json!(4.0), &json!(["0", "1"]))
    );
    let table = allot(&cluster, "agents");
    assert!(table.contains("cpus(db):1") && table.contains("cpus(ml):2;gpus(ml):1"), "{table}");
    for (name, cpus, dynamic) in [("db", 1.0, false), ("ml", 2.0, true)] {
        let role = role(&cluster, name);
        assert_eq!(role["reserved"]["cpus"], cpus);
        assert_eq!(role["reservations"][0]["dynamic"], dynamic);
    }

    let _db = run(&cluster, "db", "--role db/main -n 2");
    settle(&cluster, &[("db", 1, 1)]);
    allot(&cluster, "unreserve agent-0 --role ml");
    cluster.wait_until("the agent is full", || cluster.json(["status"])["live_tasks"] == 4);
    crash_master(&mut cluster);
    assert_eq!(cluster.json(["agents"])[0]["reservations"].as_array().unwrap().len(), 1);
}

#[test]
fn explain_counts_each_cause_and_says_what_would_change_it() {
    let mut cluster = master();
    add_agent(&mut cluster, "cpus:2");
    let _early = run(&cluster, "early", "--role early --cpus 1.5");
    settle(&cluster, &[("early", 1, 0)]);
    assert!(allot(&cluster, "explain early").contains("waits for nothing"));
    for resources in ["cpus:0.5", "cpus:1", "cpus:1;cpus(db):1", "cpus:1"] {
        add_agent(&mut cluster, resources);
    }
    let _late = run(&cluster, "late", "--role late --cpus 2 --constraint hostname!=agent-4");
    settle(&cluster, &[("late", 0, 1)]);

    let expected = json!([["busy", 1], ["reserved", 1], ["too_small", 2], ["constraint", 1]]);
    assert_eq!(causes(&cluster, "lat"), expected);
    let demand = &cluster.json(["explain", "late"])["demands"][0];
    let small = &demand["causes"][2];
    assert_eq!((&small["resource"], &small["shortfall"]), (&json!("cpus"), &json!(1.0)));
    let text = allot(&cluster, "explain late");
    let text = squeezed(&text);
    for part in [
        "1 task of cpus:2;mem:16MiB, in role late, waiting for ".into(),
        "\nConstraints hostname!=agent-4\nIn line 1 of 1\n".into(),
        "framework 0.0%, role 0.0%, the role's fair share 50.0%".into(),
        format!(
            "\n2 agents {}\n-> {}\n",
            small["detail"].as_str().unwrap(),
            small["remedy"].as_str().unwrap()
        ),
    ] {
        assert!(text.contains(&part), "no {part:?} in:\n{text}");
    }
}

#[test]
fn an_earmark_is_explained_and_listed_apart_from_use() {
    let mut cluster = Cluster::with_master(&["--offer-hold=30s", "--earmark-after=1ms"]);
    add_agent(&mut cluster, "cpus:4");
    let _first = run(&cluster, "first", "--role small");
    settle(&cluster, &[("first", 1, 0)]);
    let _big = run(&cluster, "big", "--role big --cpus 4");
    settle(&cluster, &[("big", 0, 1)]);
    let _second = run(&cluster, "second", "--role small");
    let agent = cluster.wait_for("an earmark", || {
        cluster.list(["agents"]).pop().filter(|agent| agent["earmarked_for"] == "big")
    });
    let gathered = &agent["capacity"]["earmarked"];
    assert!(gathered["cpus"].as_f64() >= Some(2.0), "{agent}");
    let big = role(&cluster, "big");
    assert_eq!((&big["used"]["cpus"], &big["share"]), (&json!(0.0), &json!(0.0)));
    assert!(big["earmarked"]["cpus"].as_f64() >= Some(2.0), "{big}");
    assert!(allot(&cluster, "explain big").contains("agent-0 has gathered cpus:"));
}

#[test]
fn the_watch_follows_free_capacity_across_a_crash_of_the_master() {
    let mut cluster = master();
    add_agent(&mut cluster, "cpus:4");
    let table = cluster.spawn(["agents", "--watch"]);
    let lines = cluster.spawn(["agents", "--watch", "--json"]);
    table.wait_for_output("cpus:4;mem:8GiB");
    lines.wait_for_output("\n");
    let _run = run(&cluster, "web", "--cpus 1.5");
    table.wait_for_output("cpus:2.5;");
    lines.wait_for_output(r#""free":{"cpus":2.5"#);

    crash_master(&mut cluster);
    add_agent(&mut cluster, "cpus:1");
    table.wait_for_output("agent-1");
    lines.wait_for_output("agent-1");
    let output = lines.stdout();
    let whole = output.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    let changes: Vec<Value> = whole.map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(changes[0]["agents"][0]["hostname"], "agent-0");
    assert_eq!(changes.iter().filter(|change| change["reset"] == true).count(), 2);
}

#[test]
fn bad_settings_get_one_clear_message_and_change_nothing() {
    let mut cluster = master();
    add_agent(&mut cluster, "cpus:8;cpus(db):1");
    allot(&cluster, "role set eng --guarantee cpus:2 --limit cpus:4");
    let before = cluster.json(["roles"]);
    for (words, code, cause) in [
        ("role set eng --weight 0", 2, "0.001 to 1000000"),
        ("role set eng --weight -1", 2, "0.001 to 1000000"),
        ("role set eng --weight 1e30", 2, "0.001 to 1000000"),
        ("role set eng --weight NaN", 2, "0.001 to 1000000"),
        ("role set eng --revocable maybe", 2, "true or false"),
        ("role set eng --guarantee gpus:{0}", 2, "allot reserve"),
        ("role set eng --limit cpu:1", 2, "write cpus"),
        ("role set eng", 2, "--weight"),
        ("role set eng//web --weight 2", 2, "invalid role"),
        ("role set ../eng --weight 2", 2, "invalid role"),
        ("role set e\x1b[2Jng --weight 2", 2, "invalid role"),
        ("role set eng --guarantee cpus:5", 1, "above its limit of 4"),
        ("role set eng --limit cpus:1 --force", 1, "above its limit of 1"),
        ("role set eng/web --guarantee cpus:3", 1, "above their parent's guarantee of 2"),
        ("role set ops --guarantee cpus:8", 1, "the cluster has only 9"),
        ("role remove nobody", 1, "no role nobody"),
        ("reserve agent-0 --role ml --resources cpus:9", 1, "cannot have cpus:9 reserved"),
        ("reserve agent-0 --role ml --resources cpus:0", 1, "a reservation cannot be empty"),
        ("reserve agent --role ml --resources cpus:1", 1, "agent"),
        ("unreserve agent-0 --role db", 1, "static reservation"),
        ("explain nobody", 1, "nobody"),
    ] {
        let refused = cluster.allot(words.split(' ')).failure();
        assert_eq!((refused.code(), refused.stderr.lines().count()), (Some(code), 1), "{refused}");
        assert!(refused.stderr.contains(cause) && !refused.stderr.contains('\x1b'), "{refused}");
    }
    assert_eq!(cluster.json(["roles"]), before);
}
