//! A cluster with credentials, as its users meet it: tokens, and where their secrets go.

mod certificates;
mod joining;
mod shut_out;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use allot_proto::v1::agent_link_client::AgentLinkClient;
use allot_proto::v1::masters_client::MastersClient;
use allot_proto::{Credentials, Route, agent_id_of, v1};
use allot_sdk::{Framework, Operator, RefusalKind};
use allot_tests::{Finished, Secured, wait_for, wait_until, within_deadline};
use serde_json::json;
use tonic::Code;

fn part(token: &str, index: usize) -> &str {
    token.split('.').nth(index).unwrap()
}

#[track_caller]
fn fails_with(finished: Finished, text: &str) {
    let finished = finished.failure();
    assert!(finished.stderr.contains(text), "no {text:?} in {finished}");
}

fn wait_for_a_task(cluster: &Secured) {
    wait_until("a task runs", || {
        cluster.admin("tasks --live --json").json()[0]["state"] == "running"
    });
}

/// Returns the index of the leader.
fn wait_for_three_members(cluster: &Secured) -> usize {
    wait_for("all three are members", || {
        let views = cluster.admin("masters --json").json();
        let views = views.as_array().filter(|all| {
            all.len() == 3 && all.iter().all(|it| it["lag"].is_u64() && it["problem"].is_null())
        })?;
        let leader = views.iter().find(|it| it["state"] == "leader")?;
        cluster.addresses.iter().position(|it| leader["address"] == *it)
    })
}

#[test]
fn a_task_runs_over_tls_and_no_secret_gets_out() {
    let mut cluster = Secured::start(1);
    let agents = cluster.token("agents --kind agent");
    let alice =
        cluster.token("alice --kind framework --role eng/etl --role ops --expires-in 2years");
    let admin = cluster.admin_token();
    cluster.add_agent(&agents, &["--health-command", "env > health.env"]);

    let mut seen = vec![fs::read_to_string(cluster.scratch().join("health.env")).unwrap()];
    for (token, command) in
        [(&alice, "run -- env"), (&admin, "run -- env"), (&alice, "run --local -- env")]
    {
        let run = cluster.allot(token, command).success();
        assert!(run.stdout.contains("ALLOT_TASK_ID="), "{run}");
        seen.push(run.to_string());
    }
    fails_with(cluster.allot(&alice, "run --env ALLOT_TOKEN -- env"), "not passed on");
    fails_with(cluster.allot(&alice, "token list"), "may not use");
    let tasks = cluster.admin("tasks --json").json();
    assert_eq!([&tasks[0]["role"], &tasks[1]["role"]], ["eng/etl", "users/admin"]);
    assert_eq!(
        cluster.allot(&alice, "token whoami --json").json(),
        json!({"principal": "alice", "kind": "framework", "roles": ["eng/etl", "ops"], "task_users": []})
    );
    assert_eq!(cluster.admin("events --kind admin --json").json()[0]["principal"], "admin");
    assert!(cluster.masters[0].log().contains("from=127.0.0.1:"));

    let agent = &cluster.agents[0].daemon;
    for pid in cluster.processes().into_iter().filter(|&pid| pid != agent.pid()) {
        seen.push(fs::read_to_string(format!("/proc/{pid}/environ")).unwrap_or_default());
    }
    seen.extend([
        agent.log(),
        cluster.masters[0].log(),
        cluster.init("--renew").success().to_string(),
    ]);
    seen.extend(
        ["token list --json", "events --json"].map(|it| cluster.admin(it).success().stdout),
    );
    seen.push(cluster.allot("", &format!("--token-file {alice} status")).failure().to_string());
    let peer = fs::read_to_string(cluster.file("127.0.0.1/peer.token")).unwrap();
    for token in [&agents, &alice, &admin, &peer] {
        assert_eq!(seen.iter().find(|it| it.contains(part(token.trim(), 2))), None);
    }
}

#[test]
fn tokens_survive_a_change_of_leader() {
    let mut cluster = Secured::start(3);
    let agents = cluster.token("agents --kind agent");
    cluster.add_agent(&agents, &[]);
    let leader = wait_for_three_members(&cluster);
    let (alice, bob) = (cluster.token("alice --kind framework"), cluster.token("bob --kind admin"));
    // A follower may not have heard of a new token, and leaves the refusal to the leader.
    let at_follower = format!("--master {} status", cluster.addresses[(leader + 1) % 3]);
    cluster.allot(&bob, &at_follower).success();
    cluster.admin(&format!("token revoke {}", part(&bob, 1))).success();
    fails_with(
        cluster.allot(&bob.replace(part(&bob, 1), "000000000000"), &at_follower),
        "error: this cluster does not know",
    );

    cluster.masters[leader].kill();
    assert_eq!(cluster.allot(&alice, "run -- echo again").success().stdout, "again\n");
    fails_with(cluster.allot(&bob, "status"), "has been revoked");
}

#[test]
fn a_member_without_a_quorum_neither_forgets_a_token_nor_revives_one() {
    let mut cluster = Secured::start(3);
    let first = cluster.admin_token();
    let leader = wait_for_three_members(&cluster);
    let (heir, bob) = (cluster.token("heir --kind admin"), cluster.token("bob --kind admin"));
    // The first admin's token is also in the credentials directory, which knows of no revocation.
    for token in [&bob, &first] {
        cluster.allot(&heir, &format!("token revoke {}", part(token, 1))).success();
    }
    cluster.masters.iter_mut().for_each(|master| master.kill());
    cluster.restart_master(leader);

    wait_until("it lists the masters", || {
        cluster.allot(&heir, "masters").stdout.contains("unreachable")
    });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let answer = |token: &str| {
        let credentials = Credentials::none().with_token(token.parse().unwrap());
        runtime.block_on(async {
            let route = Route::new(&cluster.addresses[leader], &credentials).unwrap();
            let mut client = MastersClient::new(route.connect().await.unwrap());
            client.list_masters(v1::ListMastersRequest {}).await.map(drop).map_err(|it| it.code())
        })
    };
    // The two members that are away may know a token that this one does not.
    let unheard_of = heir.replace(part(&heir, 1), "000000000000");
    assert_eq!(
        [&heir, &bob, &first, &unheard_of].map(|token| answer(token)),
        [Ok(()), Err(Code::Unauthenticated), Err(Code::Unauthenticated), Err(Code::Unavailable)]
    );

    let waiting = cluster.spawn(&heir, "status");
    cluster.restart_master((leader + 1) % 3);
    waiting.wait().success();
    fails_with(cluster.allot(&bob, "status"), "has been revoked");
}

#[test]
fn a_revoked_token_ends_a_run_but_not_its_tasks() {
    let mut cluster = Secured::start(1);
    let (agents, alice) =
        (cluster.token("agents --kind agent"), cluster.token("alice --kind framework"));
    cluster.add_agent(&agents, &[]);
    let run = cluster.spawn(&alice, "run -- sleep 600");
    wait_for_a_task(&cluster);
    let tasks = cluster.task_processes();

    cluster.admin(&format!("token revoke {}", part(&alice, 1))).success();
    let run = run.wait();
    assert_eq!(run.code(), Some(125), "{run}");
    fails_with(run, "has been revoked");

    cluster.admin(&format!("token expire {} --in 1ms", part(&agents, 1))).success();
    let listed = cluster.admin("token list --json").json();
    let state = |token| {
        &listed.as_array().unwrap().iter().find(|it| it["id"] == part(token, 1)).unwrap()["state"]
    };
    assert_eq!([state(&alice), state(&agents)], ["revoked", "expired"]);
    assert_eq!(cluster.task_processes(), tasks);
}

#[test]
fn a_saved_token_is_private_and_goes_only_to_its_own_masters() {
    let (cluster, other) = (Secured::start(1), Secured::start(1));
    let usual = cluster.root().join("config/allot/config.toml");
    fs::create_dir_all(usual.parent().unwrap()).unwrap();
    fs::copy(cluster.file("admin.toml"), &usual).unwrap();
    cluster.run("allot", ["status"]).success();
    fails_with(cluster.run("allot", ["status", "--master", &other.addresses[0]]), "needs a token");
    let reader = cluster.token("reader --kind read-only");
    assert_eq!(cluster.allot(&reader, "token whoami --json").json()["kind"], "read-only");

    fs::set_permissions(&usual, Permissions::from_mode(0o644)).unwrap();
    fails_with(cluster.run("allot", ["status"]), "chmod 600");
    fs::remove_file(usual).unwrap();
    fails_with(cluster.allot(&reader[..40], "status"), "ALLOT_TOKEN: the token is malformed");
}

#[test]
fn init_overwrites_nothing_and_replaces_a_lost_admin_token() {
    let mut cluster = Secured::start(1);
    let first = cluster.admin_token();
    fails_with(cluster.init("--masters localhost"), "is not empty");
    fails_with(cluster.init("--renew --masters .."), "not a name or address");
    assert_eq!(cluster.admin_token(), first);

    fs::remove_file(cluster.file("admin.toml")).unwrap();
    let printed = cluster.init("--new-admin").success().to_string();
    assert!(!printed.contains(part(&cluster.admin_token(), 2)));
    cluster.restart_master(0);
    cluster.admin(&format!("token revoke {}", part(&first, 1))).success();
    fails_with(cluster.allot(&first, "status"), "has been revoked");

    cluster.init("--renew --masters m4.example:7000").success();
    let read = |name: &str| fs::read(cluster.file(name)).unwrap();
    for name in ["ca.pem", "peer.token", "admin.hashes"] {
        assert_eq!(read(&format!("m4.example/{name}")), read(&format!("127.0.0.1/{name}")));
    }
    for name in
        ["", "ca.key", "admin.toml", "m4.example", "m4.example/key.pem", "m4.example/peer.token"]
    {
        assert_eq!(
            fs::metadata(cluster.file(name)).unwrap().permissions().mode() & 0o077,
            0,
            "{name}"
        );
    }
    for name in ["key.pem", "peer.token"] {
        fs::set_permissions(
            cluster.file(&format!("127.0.0.1/{name}")),
            Permissions::from_mode(0o644),
        )
        .unwrap();
        cluster.masters[0].spawn();
        fails_with(cluster.masters[0].wait(), &format!("{name} holds a secret"));
    }
}

#[tokio::test]
async fn a_framework_takes_its_tokens_role_and_a_denial_is_final() {
    let cluster = Secured::start(1);
    let token = cluster.token("alice --kind framework --role eng").parse().unwrap();
    let builder = Framework::builder("etl").credentials(Credentials::none().with_token(token));
    let denied = builder.clone().role("ops").connect(&cluster.addresses[0]).await.err().unwrap();
    assert_eq!(denied.refusal_kind(), Some(RefusalKind::Denied), "{denied}");
    let _framework = builder.connect(&cluster.addresses[0]).await.unwrap();
    assert_eq!(cluster.admin("frameworks --json").json()[0]["roles"], json!(["eng"]));
}

#[tokio::test]
async fn an_agent_cannot_register_under_anothers_id() {
    let mut cluster = Secured::start(1);
    let agents = cluster.token("agents --kind agent");
    cluster.add_agent(&agents, &[]);
    let taken = cluster.admin("agents --json").json()[0]["id"].as_str().unwrap().to_owned();
    let credentials = Credentials::none().with_token(agents.parse().unwrap());
    let channel = Route::new(&cluster.addresses[0], &credentials).unwrap().connect().await.unwrap();
    let register = async |id: &str, key: &[u8]| {
        let resources = Some("cpus:1;mem:1GiB".parse::<allot_model::Resources>().unwrap().into());
        let info = Some(v1::AgentInfo {
            id: id.into(),
            hostname: "other".into(),
            isolation: v1::Isolation::None.into(),
            resources,
            ..Default::default()
        });
        let register =
            v1::Register { info, instance_id: "i".into(), key: key.into(), ..Default::default() };
        let report = v1::AgentReport { report: Some(v1::agent_report::Report::Register(register)) };
        let reports =
            tokio_stream::StreamExt::chain(tokio_stream::once(report), tokio_stream::pending());
        let mut orders = AgentLinkClient::new(channel.clone()).session(reports).await?.into_inner();
        within_deadline("an answer", orders.message()).await
    };
    let key = [7; 32];
    assert!(register(&taken, &key).await.unwrap_err().message().contains("does not match"));
    assert!(register(&taken, &[]).await.unwrap_err().message().contains("has no key"));
    assert!(register(&agent_id_of(&key), &key).await.unwrap().is_some());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_call_over_a_limit_waits_for_room() {
    let mut cluster = Secured::start(1);
    let token = cluster.token("alice --kind framework").parse().unwrap();
    cluster.masters[0].flags.push("--max-streams=1".into());
    cluster.restart_master(0);
    let (master, credentials) = (&cluster.addresses[0], Credentials::none().with_token(token));
    let operator = Operator::connect_with(master, credentials.clone()).await.unwrap();
    let holder =
        Framework::builder("holder").credentials(credentials).connect(master).await.unwrap();
    let refusals = || cluster.masters[0].log().matches("refused: ").count();
    let before = refusals();
    let call = tokio::spawn(async move { operator.status().await });
    wait_until("the call is refused twice", || refusals() >= before + 2);
    holder.finish().await.unwrap();
    call.await.unwrap().unwrap();
}
