//! Jobs, through `allot job` on real clusters.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use allot_sdk::{Framework, NoteSwap, RefusalKind};
use allot_tests::{
    Cluster, Group, ReservedPort, Secured, Site, binary, is_root, mesos, wait_until,
};
use serde_json::{Value, json};

fn file(site: &Site, text: &str) -> String {
    let path = site.root().join("job.toml");
    std::fs::write(&path, text).unwrap();
    path.display().to_string()
}

fn example(name: &str) -> String {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/jobs").join(name).display().to_string()
}

fn status(cluster: &Cluster, name: &str) -> Value {
    cluster.json(["job", "status", name])
}

fn sleepers(name: &str, kind: &str, count: u32, rest: &str) -> String {
    format!(
        "name = '{name}'\nkind = '{kind}'\ncount = {count}\ncommand = 'exec sleep 600'\nmem = 16\n{rest}"
    )
}

fn answers(port: u64) -> bool {
    let mut reply = String::new();
    let exchange = TcpStream::connect(("127.0.0.1", port as u16)).and_then(|mut stream| {
        stream.write_all(b"GET /health HTTP/1.0\r\n\r\n")?;
        stream.read_to_string(&mut reply)
    });
    exchange.is_ok() && reply.contains(" 200 ")
}

#[test]
fn a_service_answers_throughout_an_update_a_drain_a_new_leader_and_a_bad_update() {
    let mut group = Group::start(&[]);
    let ports: Vec<_> = (0..4).map(|_| ReservedPort::reserve()).collect();
    for (port, rack) in ports.iter().zip(["r1", "r2", "r3", "r1"]) {
        let (resources, rack) =
            (format!("cpus:2;mem:2GiB;ports:[{}]", port.address().port()), format!("rack:{rack}"));
        let users: &[&str] = if is_root() { &["--task-users", "root"] } else { &[] };
        group.add_agent(&[&["--resources", &resources, "--attributes", &rack], users].concat());
    }
    // The only HTTP server that every machine with this workspace has.
    let web = |version: &str| {
        let server = format!(
            "exec {} --data-dir {version} --listen 127.0.0.1:$ALLOT_PORT0",
            binary("allot-master").display()
        );
        let rest = "count = 3\nports = 1\nspread = 'rack'\nmin_healthy = '300ms'\n[health]\nhttp = '/health'\ninterval = '100ms'\ntimeout = '1min'";
        file(&group, &format!("name = 'web'\nkind = 'service'\ncommand = '{server}'\n{rest}"))
    };
    let (first, second, bad) = ("v1", "v2", "v3 --no-such-flag");
    group.allot(["job", "run", "--wait", &web(first)]).success();
    let hosts = |group: &Group| -> BTreeSet<_> {
        group
            .list("job endpoints web")
            .iter()
            .map(|it| it["hostname"].as_str().unwrap().to_string())
            .collect()
    };
    assert!(hosts(&group).contains("agent-1") && hosts(&group).contains("agent-2"));

    let (is_over, fewest) = (AtomicBool::new(false), Mutex::new(usize::MAX));
    let texts = [second, bad].map(|version| std::fs::read_to_string(web(version)).unwrap());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let began = std::time::Instant::now();
            while !is_over.load(Ordering::Relaxed) && began.elapsed() < 3 * allot_tests::DEADLINE {
                // A look takes time, in which one instance may come up and the next go down.
                let look = || ports.iter().filter(|it| answers(it.address().port().into())).count();
                let mut fewest = fewest.lock().unwrap();
                *fewest = (*fewest).min(look().max(look()));
                std::thread::sleep(std::time::Duration::from_millis(20));
            }
        });
        let steps = std::panic::AssertUnwindSafe(|| {
            group.allot(["job", "run", "--wait", &file(&group, &texts[0])]).success();
            group.allot(["agent", "drain", "agent-1"]).success();
            assert_eq!(hosts(&group), ["agent-0", "agent-2", "agent-3"].map(String::from).into());

            let (leader, before) =
                (group.leader_among(&[0, 1, 2]), group.list("job endpoints web"));
            group.masters[leader].daemon.kill();
            wait_until("the new leader has it up", || {
                group.json("job status web")["state"] == "running"
            });
            assert_eq!(group.list("job endpoints web"), before);

            let refused = group.allot(["job", "run", "--wait", &file(&group, &texts[1])]).failure();
            assert!(refused.stderr.contains("revision 3 of web was rolled back"), "{refused}");
            wait_until("it is up again", || group.json("job status web")["state"] == "running");
            assert_eq!(group.json("job status web")["revision"], 2);
        });
        let outcome = std::panic::catch_unwind(steps);
        is_over.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });
    assert_eq!(fewest.into_inner().unwrap(), 2);
}

#[test]
fn each_index_of_an_array_succeeds_exactly_once_although_the_master_is_killed() {
    let mut cluster = Cluster::start();
    let log = cluster.scratch().join("done");
    let text = format!(
        "name = 'array'\nkind = 'batch'\ncount = 1000\ncpus = 0.25\nmem = 16\ncommand = 'echo $ALLOT_TASK_INDEX >> {}'",
        log.display()
    );
    let run = cluster.spawn(["job", "run", "--wait", &file(&cluster, &text)]);
    let done = || -> Vec<u64> {
        std::fs::read_to_string(&log)
            .unwrap_or_default()
            .lines()
            .map(|it| it.parse().unwrap())
            .collect()
    };
    for count in [200, 600] {
        cluster.wait_until("it is midway", || done().len() >= count);
        cluster.restart_master();
    }
    assert!(run.wait().success().stdout.contains("array has succeeded: 1000 of 1000"));
    let mut done = done();
    done.sort();
    assert_eq!(done, Vec::from_iter(0..1000));
}

#[test]
fn edits_of_a_running_array_start_no_index_twice() {
    let cluster = Cluster::start();
    let log = cluster.scratch().join("starts");
    let job = |edit: usize| {
        let command = format!("echo $ALLOT_TASK_INDEX >> {}", log.display());
        let rest = format!("cpus = 0.1\nmem = {}\npriority = {}", 16 + edit % 2, edit % 3);
        file(
            &cluster,
            &format!("name = 'a'\nkind = 'batch'\ncount = 400\ncommand = '{command}'\n{rest}"),
        )
    };
    let starts = || std::fs::read_to_string(&log).unwrap_or_default();
    for edit in 0..8 {
        cluster.wait_until("it is midway", || starts().lines().count() >= 30 * edit);
        cluster.allot(["job", "run", &job(edit)]).success();
    }
    cluster.allot(["job", "run", "--wait", &job(8)]).success();
    let mut starts: Vec<u64> = starts().lines().map(|it| it.parse().unwrap()).collect();
    starts.sort();
    assert_eq!(starts, Vec::from_iter(0..400));
    assert_eq!(cluster.tasks_in("killed").len(), 0);
}

#[test]
fn a_command_that_changes_while_it_runs_is_run_and_waited_for_across_a_restart() {
    let mut cluster = Cluster::start();
    let dir = cluster.scratch();
    let job = |cluster: &Cluster, word: &str| {
        let dir = dir.display();
        let command =
            format!("until test -e {dir}/go; do sleep 0.05; done; echo {word} >> {dir}/log");
        file(cluster, &format!("name = 'one'\nkind = 'batch'\ncommand = '{command}'"))
    };
    let waiters = [(1, "old"), (2, "passed-over"), (3, "new")].map(|(revision, word)| {
        let waiter = cluster.spawn(["job", "run", "--wait", &job(&cluster, word)]);
        cluster.wait_until("the job has that revision, and runs", || {
            let jobs = cluster.list(["job", "list"]);
            jobs.first().is_some_and(|it| it["revision"] == revision && it["running"] == 1)
        });
        waiter
    });
    cluster.restart_master();
    assert_eq!(status(&cluster, "one")["run_is_queued"], true);
    std::fs::write(dir.join("go"), "").unwrap();

    let [old, passed_over, new] = waiters;
    new.wait().success();
    assert_eq!(std::fs::read_to_string(dir.join("log")).unwrap(), "old\nnew\n");
    old.wait().success();
    assert!(passed_over.wait().failure().stderr.contains("revision 2 of one never ran"));
    let runs = &status(&cluster, "one")["runs"];
    assert_eq!(runs[0]["revisions"], json!([{"revision": 3, "indices": [[0, 0]]}]));
    assert_eq!(runs[1]["revisions"], json!([{"revision": 1, "indices": [[0, 0]]}]));
    let text = cluster.allot(["job", "status", "one"]).success().stdout;
    assert!(text.contains("revision 1: 0") && text.contains("revision 3: 0"), "{text}");
}

#[test]
fn a_large_array_is_ranges_and_can_be_explained_stopped_and_removed() {
    let cluster = Cluster::start();
    let path = file(&cluster, &sleepers("big", "batch", 100_000, ""));
    let plan = cluster.json(["job", "plan", &path]);
    assert_eq!(
        (&plan["starts"], &plan["room"], &plan["fits"]),
        (&json!(100_000), &json!(4), &json!(false))
    );
    for (rest, room) in
        [("ports = [31005]", 1), ("require = 'mem'", 0), ("max_per = { hostname = 2 }", 2)]
    {
        assert_eq!(
            cluster.json(["job", "plan", &file(&cluster, &sleepers("big", "batch", 5, rest))])["room"],
            room
        );
    }
    cluster
        .allot(["job", "run", &file(&cluster, &sleepers("big", "batch", 100_000, ""))])
        .success();
    cluster.wait_until("four run", || status(&cluster, "big")["running"] == 4);
    assert_eq!(status(&cluster, "bi")["runs"][0]["pending"], json!([[4, 99_999]]));
    assert!(cluster.allot(["job", "status", "big"]).success().stdout.contains("4-99999"));
    assert_eq!(cluster.list(["tasks"]).len(), 4);
    assert_eq!(cluster.json(["explain", "big"])["demands"][0]["causes"][0]["kind"], "busy");

    cluster.allot(["job", "stop", "bi"]).failure();
    cluster.allot(["job", "stop", "big", "--wait"]).success();
    assert_eq!(
        (cluster.tasks_in("killed").len(), &status(&cluster, "big")["state"]),
        (4, &json!("stopped"))
    );
    cluster.allot(["job", "remove", "big", "--wait"]).success();
    assert_eq!(cluster.list(["job", "list"]).len(), 0);
    cluster.wait_until("its framework goes with the last job", || {
        cluster.list(["frameworks"]).is_empty()
    });
}

#[test]
fn a_service_and_a_batch_job_share_a_full_cluster_by_their_weights() {
    let flags = "--revoke-after 200ms --revoke-notice 100ms --min-runtime 1ms";
    let mut cluster = Cluster::with_master(&flags.split(' ').collect::<Vec<_>>());
    cluster.add_agent(&["--resources", "cpus:8"]);
    cluster.allot("role set web --weight 3".split(' ')).success();
    let running = |name| status(&cluster, name)["running"].clone();
    cluster
        .allot([
            "job",
            "run",
            &file(&cluster, &sleepers("crunch", "batch", 100, "role = 'crunch'")),
        ])
        .success();
    cluster.wait_until("the batch job has it all", || running("crunch") == 8);
    cluster
        .allot(["job", "run", &file(&cluster, &sleepers("web", "service", 20, "role = 'web'"))])
        .success();
    cluster.wait_until("they have 6 and 2", || running("web") == 6 && running("crunch") == 2);
    assert_eq!(status(&cluster, "crunch")["runs"][0]["failed_count"], 0);
}

#[test]
fn a_revocation_takes_batch_work_before_an_instance() {
    let mut cluster = Cluster::with_master(&[
        "--revoke-after",
        "200ms",
        "--revoke-notice",
        "5s",
        "--min-runtime",
        "1ms",
    ]);
    cluster.add_agent(&["--resources", "cpus:2"]);
    // The master would take the younger task.
    for (name, kind) in [("crunch", "batch"), ("web", "service")] {
        cluster.allot(["job", "run", &file(&cluster, &sleepers(name, kind, 1, ""))]).success();
        cluster.wait_until("it runs", || status(&cluster, name)["running"] == 1);
    }
    cluster.allot("run --role other --mem 16 -- true".split(' ')).success();
    let revoked: Vec<_> = cluster.tasks_in("revoked").iter().map(|it| it["name"].clone()).collect();
    assert_eq!(revoked, ["crunch.0"]);
}

#[test]
fn a_bad_file_is_refused_with_its_line_and_the_running_job_is_untouched() {
    let cluster = Cluster::start();
    cluster
        .allot([
            "job",
            "run",
            "--wait",
            &file(&cluster, &sleepers("web", "service", 1, "min_healthy = '0s'")),
        ])
        .success();
    cluster
        .allot(["job", "run", &file(&cluster, &sleepers("next", "batch", 1, "after = ['web']"))])
        .success();
    let before = status(&cluster, "web");
    for (kind, rest, message) in [
        ("service", "prot = 1", "line 6: unknown key \"prot\"; did you mean \"ports\"?"),
        (
            "service",
            "priority = '2'",
            "line 6: priority: expected a whole number, and found the text \"2\"; write 2 without quotes",
        ),
        (
            "cron",
            "schedule = '0 25 * * *'",
            "line 6: schedule: \"0 25 * * *\" is not a valid schedule",
        ),
        (
            "service",
            "\nafter = ['next']",
            "line 7: after: web -> next -> web is a cycle; take \"next\" out",
        ),
        ("batch", "", "line 2: kind: web is a service job; remove it first"),
    ] {
        let refused = cluster
            .allot(["job", "run", &file(&cluster, &sleepers("web", kind, 2, rest))])
            .failure();
        assert!(refused.stderr.contains(&format!("job.toml, {message}")), "{refused}");
    }
    assert_eq!(status(&cluster, "web"), before);
}

#[test]
fn the_batch_and_cron_examples_run_and_a_schedule_fires() {
    let cluster = Cluster::start();
    let logs = |args: &str| cluster.allot(format!("job logs {args}").split(' ')).success().stdout;
    cluster.allot(["job", "run", &example("squares.toml")]).success();
    cluster.allot(["job", "run", "--wait", &example("report.toml")]).success();
    assert_eq!(
        (&*logs("squares 12"), &*logs("report")),
        ("144\n", "report: the squares are done\n")
    );
    assert_eq!(status(&cluster, "squares")["runs"][0]["succeeded"], json!([[0, 19]]));
    cluster.allot(["job", "run", "--wait", &example("nightly.toml")]).success();
    cluster.allot(["job", "restart", "--wait", "nightly"]).success();
    assert!(logs("nightly").starts_with("run "));

    cluster
        .allot([
            "job",
            "run",
            &file(
                &cluster,
                "name = 'tick'\nkind = 'cron'\nschedule = '* * * * * *'\ncommand = 'true'",
            ),
        ])
        .success();
    cluster.wait_until("a second run has ended", || {
        status(&cluster, "tick")["runs"][2]["state"] == "succeeded"
    });
    let failing = file(
        &cluster,
        "name = 'bad'\nkind = 'batch'\nretries = 1\nbackoff = '10ms'\ncommand = 'exit 3'",
    );
    assert!(
        cluster
            .allot(["job", "run", "--wait", &failing])
            .failure()
            .stderr
            .contains("bad has failed")
    );
    assert_eq!(cluster.tasks_in("failed").len(), 2);
    cluster
        .allot([
            "job",
            "run",
            &file(
                &cluster,
                "name = 'rare'\nkind = 'cron'\nschedule = '@yearly'\ncommand = 'exit 3'",
            ),
        ])
        .success();
    assert!(
        cluster.allot(["job", "restart", "--wait", "rare"]).failure().stderr.contains("1 failed")
    );
}

#[test]
#[ignore = "needs python3"]
fn the_service_example_runs() {
    let ports: Vec<_> = (0..3).map(|_| ReservedPort::reserve()).collect();
    let list: Vec<_> = ports.iter().map(|it| it.address().port().to_string()).collect();
    let cluster =
        Cluster::with_agent(&["--resources", &format!("cpus:2;ports:[{}]", list.join(","))]);
    cluster.allot(["job", "run", "--wait", &example("web.toml")]).success();
    ports.iter().for_each(|it| mesos::get(&it.address().to_string()).is(200, "hello"));
}

#[test]
fn healthy_instances_are_discovered_and_scaling_restarts_none() {
    let cluster = Cluster::with_agent(&["--attributes", "address:::1"]);
    let get = |path: &str| mesos::get(&format!("{}/discovery/{path}", cluster.address()));
    let rest = "ports = 2\nmin_healthy = '0s'\n[health]\ncommand = 'test $ALLOT_TASK_INDEX != 1'\ninterval = '100ms'\nmax_failures = 0";
    cluster
        .allot(["job", "run", "--wait", &file(&cluster, &sleepers("web", "service", 1, rest))])
        .success();
    let first = get("services/web").json();
    cluster.allot(["job", "scale", "web", "3"]).success();
    cluster.wait_until("two of three are up", || {
        let status = status(&cluster, "web");
        status["done"] == 2 && status["running"] == 3
    });
    let found = get("services").json();
    assert_eq!((&found[0], &found[1]["index"], &found[2]), (&first[0], &json!(2), &Value::Null));
    let targets = get("prometheus/web").json();
    assert_eq!(
        (&targets[1]["targets"], &targets[1]["labels"]["__meta_allot_port_index"]),
        (&json!(["[::1]:31001"]), &json!("1"))
    );
    assert!(
        cluster
            .allot(["job", "endpoints", "web"])
            .success()
            .stdout
            .starts_with("[::1]:31000 [::1]:31001\n")
    );
    get("services/wbe").is(404, "did you mean \"web\"?");
}

#[test]
fn jobs_run_under_their_submitters_rights() {
    let mut cluster = Secured::start(1);
    cluster.add_agent(&cluster.token("agents --kind agent"), &[]);
    let [alice, bob, reader] =
        ["alice --kind framework", "bob --kind framework", "eye --kind read-only"]
            .map(|it| cluster.token(it));
    let run = |token: &str, rest: &str| {
        cluster.allot(
            token,
            &format!(
                "job run --wait {}",
                file(
                    &cluster,
                    &sleepers("web", "service", 1, &format!("min_healthy = '0s'\n{rest}"))
                )
            ),
        )
    };
    assert!(
        run(&alice, "role = 'prod'").failure().stderr.contains("line 7: role: the token of alice")
    );
    assert!(run(&reader, "").failure().stderr.contains("may not use Jobs/RunJob"));
    run(&alice, "").success();
    let job = cluster.allot(&reader, "job status web --json").json();
    assert_eq!((&job["role"], &job["owner"]), (&json!("users/alice"), &json!("alice")));
    let kill = format!("kill {}", job["instances"][0]["task_id"].as_str().unwrap());
    for command in ["job stop web", &kill, "framework teardown allot.jobs.alice"] {
        assert!(cluster.allot(&bob, command).failure().stderr.contains("does not belong to bob"));
    }
    // Its notes are read with an admin's rights, so not even its owner may write them.
    assert!(
        cluster
            .allot(&alice, "run --name allot.jobs.alice -- true")
            .failure()
            .stderr
            .contains("the master's own")
    );
    cluster.allot(&alice, &kill).success();
    cluster.admin("job remove web --wait").success();
}

#[tokio::test]
async fn a_swap_of_notes_is_all_or_nothing_durable_and_fenced() {
    let mut cluster = Cluster::with_master(&[]);
    let swap = |key: &str, expected: &str, value: &str| {
        NoteSwap::new(key.parse().unwrap(), expected.as_bytes(), value.as_bytes())
    };
    let mut first = Framework::builder("kv").connect(&cluster.address()).await.unwrap();
    assert!(first.swap_notes([swap("a", "", "1"), swap("b", "", "1")]).await.unwrap());
    assert!(!first.swap_notes([swap("a", "1", "2"), swap("b", "0", "2")]).await.unwrap());
    cluster.restart_master();
    assert!(first.swap_notes([swap("a", "1", ""), swap("b", "1", "3")]).await.unwrap());
    cluster.restart_master();
    let second = Framework::builder("kv").connect(&cluster.address()).await.unwrap();
    assert_eq!(
        (second.note_keys().len(), &*second.note(&"b".parse().unwrap()).unwrap()),
        (1, &b"3"[..])
    );
    let fenced = first.swap_notes([swap("b", "3", "4")]).await.unwrap_err();
    assert_eq!(fenced.refusal_kind(), Some(RefusalKind::Superseded));
}

#[test]
fn a_stopped_service_takes_changes_and_stays_stopped() {
    let cluster = Cluster::start();
    for grace in ["1s", "2s"] {
        let rest = format!("cpus = 0.1\nmin_healthy = '1ms'\ngrace = '{grace}'");
        let file = file(&cluster, &sleepers("web", "service", 1, &rest));
        cluster.allot(["job", "run", &file, "--wait"]).success();
    }
    cluster.allot(["job", "stop", "web", "--wait"]).success();
    cluster.allot(["job", "rollback", "web", "--wait"]).success();
    let scaled = cluster.allot(["job", "scale", "web", "3", "--wait"]).success();
    assert_eq!(scaled.stdout, "web is stopped: 0 of 3 up\n");
    assert_eq!(status(&cluster, "web")["revision"], 3);
}

#[test]
fn an_owner_that_is_refused_hears_why_and_no_other_notices() {
    let mut cluster = Secured::define(1);
    cluster.init(&format!("--masters {}", cluster.addresses[0])).success();
    cluster.masters[0].flags.extend(["--max-frameworks", "1"].map(Into::into));
    cluster.restart_master(0);
    cluster.add_agent(&cluster.token("agents --kind agent"), &[]);
    let [alice, bob, long] = ["alice".into(), "bob".into(), "x".repeat(245)]
        .map(|name: String| cluster.token(&format!("{name} --kind framework")));
    let run = |token: &str, name: &str, rest: &str| {
        let text = sleepers(name, "service", 1, &format!("min_healthy = '0s'\n{rest}"));
        cluster.allot(token, &format!("job run --wait {}", file(&cluster, &text)))
    };
    run(&alice, "web", "").success();
    let own = cluster.spawn(&bob, "run --name bobs-run -- sleep 600");
    wait_until("bob has his framework", || cluster.admin("tasks").stdout.contains("bobs-run"));

    for _ in 0..3 {
        let refused = run(&bob, "full", "").failure();
        assert!(refused.stderr.contains("bob has its limit of 1 frameworks"), "{refused}");
        let refused = run(&long, "long", "").failure();
        assert!(refused.stderr.contains("at most 242 characters"), "{refused}");
    }
    assert_eq!(cluster.admin("job list --json").json().as_array().unwrap().len(), 1);
    assert_eq!(cluster.masters[0].log().matches("allot.jobs.alice connected").count(), 1);

    own.signal(allot_tests::Signal::SIGINT);
    own.wait();
    run(&bob, "full", "after = ['web']").success();
    cluster.admin("framework teardown allot.jobs.bob").success();
    wait_until("his job is gone", || !cluster.admin("job list").stdout.contains("full"));
    run(&alice, "full", "").success();
    assert_eq!(cluster.masters[0].log().matches("allot.jobs.alice connected").count(), 1);
}

#[tokio::test]
async fn jobs_of_several_owners_are_listed_in_pages_in_the_order_of_their_names() {
    use allot_proto::v1::{ListJobsRequest, Page, jobs_client::JobsClient};

    let cluster = Secured::start(1);
    let [alice, bob] = ["alice", "bob"].map(|it| cluster.token(&format!("{it} --kind framework")));
    for (token, name) in [(&alice, "c"), (&alice, "a"), (&bob, "b")] {
        let path = file(&cluster, &sleepers(name, "batch", 1, ""));
        cluster.allot(token, &format!("job run {path}")).success();
    }
    let credentials = allot_sdk::Credentials::none().with_token(bob.parse().unwrap());
    let route = allot_proto::Route::new(&cluster.addresses[0], &credentials).unwrap();
    let mut client = JobsClient::new(route.connect_lazy());
    let mut page = async |size, token: &str| {
        let request = ListJobsRequest { page: Some(Page { size, token: token.into() }) };
        let page = client.list_jobs(request).await.unwrap().into_inner();
        (String::from_iter(page.jobs.into_iter().map(|it| it.name)), page.next_page_token)
    };
    let (first, token) = page(2, "").await;
    assert_eq!(first, "ab");
    assert_eq!(page(2, &token).await, ("c".into(), "".into()));
    assert_eq!(page(0, "").await, ("abc".into(), "".into()));
}

#[test]
fn scattered_failures_are_counted_once_across_a_restart_of_the_master() {
    let mut cluster = Cluster::start();
    let (ran, gate) = (cluster.scratch().join("ran"), cluster.scratch().join("gate"));
    let (ran_path, gate_path) = (ran.display(), gate.display());
    // By the last index, the progress is large enough to have a log.
    let command = format!(
        "i=$ALLOT_TASK_INDEX; echo $i >> {ran_path}; \
         while [ $i = 699 ] && [ ! -e {gate_path} ]; do sleep 0.1; done; exit $((i % 2))"
    );
    let text = format!(
        "name = 'odd'\nkind = 'batch'\ncount = 700\ncommand = '{command}'\ncpus = 0.1\nmem = 16"
    );
    cluster.allot(["job", "run", &file(&cluster, &text)]).success();
    let wait_for = |cluster: &Cluster, summary: &str| {
        wait_until(summary, || status(cluster, "odd")["summary"] == summary);
    };
    wait_for(&cluster, "350 of 700 succeeded, 349 failed, 1 running");
    cluster.restart_master();
    std::fs::write(&gate, "").unwrap();
    wait_for(&cluster, "350 of 700 succeeded, 350 failed");
    assert_eq!(std::fs::read_to_string(&ran).unwrap().lines().count(), 700);
}
