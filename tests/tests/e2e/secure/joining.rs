//! An agent's own credential: getting it, keeping it and losing it.

use std::fs;

use allot_proto::v1::access_client::AccessClient;
use allot_proto::{Credentials, Route, v1};
use allot_store::{Batch, Format, Store};
use allot_tests::{Secured, Signal, wait_until};
use serde_json::Value;

use super::{fails_with, part, wait_for_a_task};

fn connected(cluster: &Secured) -> Value {
    cluster.admin("status --json").json()["connected_agents"].clone()
}

/// The hostname and state of each credential.
fn credentials(cluster: &Secured) -> Vec<String> {
    let all = cluster.admin("token list --agents --json").json();
    let line = |it: &Value| format!("{} {}", it["hostname"], it["state"]).replace('"', "");
    let mut lines: Vec<_> = all.as_array().unwrap().iter().map(line).collect();
    lines.sort();
    lines
}

fn restart_agent(cluster: &mut Secured, index: usize, expected: &str) {
    let daemon = &mut cluster.agents[index].daemon;
    daemon.spawn();
    daemon.process().wait_for_output(expected);
}

fn wipe_agent(cluster: &mut Secured, index: usize) {
    let daemon = &mut cluster.agents[index].daemon;
    daemon.stop(Signal::SIGTERM).success();
    fs::remove_dir_all(daemon.data_dir()).unwrap();
}

#[test]
fn an_agent_outlives_its_join_token_and_a_wiped_or_copied_one_needs_another() {
    let mut cluster = Secured::start(1);
    let token = cluster.token("agents --kind agent");
    let lasting = cluster.token("images --kind agent --expires-in never");
    let listed = cluster.admin("token list --json").json();
    assert!(listed[1]["expires_at"].is_string() && listed[2]["expires_at"].is_null(), "{listed}");
    let file = cluster.file("agent.token");
    cluster.put(&file, &format!("\u{feff}{token}\r\n"));
    cluster.add_agent("", &["--token-file", &file]);
    assert_eq!(cluster.admin("token list --json").json(), listed);
    let own = cluster.admin("token list --agents --json").json()[0].clone();
    assert_eq!(own["join_token"], part(&token, 1));
    assert_eq!(own["agent_id"], cluster.admin("agents --json").json()[0]["id"]);

    cluster.admin(&format!("token expire {} --in 1ms", part(&token, 1))).success();
    assert_eq!(cluster.allot(&cluster.admin_token(), "run -- echo one").success().stdout, "one\n");
    assert_eq!(cluster.agents[0].daemon.log().matches("registered with the master").count(), 1);
    fs::remove_file(&file).unwrap();
    cluster.restart_master(0);
    restart_agent(&mut cluster, 0, "registered with the master");
    fails_with(cluster.admin(&format!("token revoke {}", own["id"].as_str().unwrap())), "shut-out");

    // A copy, as in a machine's image, must not pass for the original.
    let daemon = &mut cluster.agents[0].daemon;
    daemon.stop(Signal::SIGTERM).success();
    let (dir, copy) = (daemon.data_dir().to_owned(), cluster.root().join("agent-1"));
    let mut cp = std::process::Command::new("cp");
    assert!(cp.arg("-a").arg(&dir).arg(&copy).status().unwrap().success());
    cluster.add_agent(&lasting, &[]);
    assert_eq!(credentials(&cluster), ["agent-0 valid", "agent-1 valid"]);

    fs::remove_dir_all(dir).unwrap();
    cluster.agents[0].daemon.spawn();
    fails_with(cluster.agents[0].daemon.wait(), "cannot read");
    cluster.put(&file, &token);
    restart_agent(&mut cluster, 0, "has expired");
    cluster.put(&file, &lasting);
    wait_until("it has joined again", || connected(&cluster) == 2);
}

#[test]
fn an_agent_that_crashed_before_storing_its_credential_gets_it_again() {
    let mut cluster = Secured::start(1);
    let token = cluster.token("agents --kind agent");
    cluster.add_agent(&token, &[]);
    let before = cluster.admin("token list --agents --json").json();
    cluster.agents[0].daemon.stop(Signal::SIGTERM).success();

    // This is also what an agent of 0.1 has stored.
    let format = Format { kind: "agent", version: 1 };
    let store = Store::open(cluster.agents[0].daemon.data_dir(), format).unwrap();
    assert_eq!(store.entries_where(|key| key == b"credential").unwrap().len(), 1);
    let mut batch = Batch::new();
    batch.delete("credential");
    store.commit(batch).unwrap();
    drop(store);

    restart_agent(&mut cluster, 0, "registered with the master");
    assert_eq!(cluster.admin("token list --agents --json").json(), before);
    cluster.agents[0].daemon.variables.clear();
    restart_agent(&mut cluster, 0, "registered with the master");
}

#[test]
fn one_machine_is_shut_out_for_good_and_the_others_stay() {
    let mut cluster = Secured::start(1);
    let token = cluster.token("agents --kind agent");
    cluster.add_agent(&token, &[]);
    let run = cluster.spawn(&cluster.admin_token(), "run -- sleep 600");
    wait_for_a_task(&cluster);
    cluster.add_agent(&token, &[]);

    let report = cluster.admin("agent shut-out agent-0").success().stdout;
    let revoked = format!("revoked 1 join token: {}", part(&token, 1));
    assert!(report.contains("lost 1 task") && report.contains(&revoked), "{report}");
    assert_eq!(cluster.agents[0].daemon.wait().code(), Some(2));
    drop(run);
    assert_eq!(credentials(&cluster), ["agent-0 revoked", "agent-1 valid"]);

    cluster.restart_master(0);
    cluster.agents[0].daemon.spawn();
    fails_with(cluster.agents[0].daemon.wait(), "as gone");
    fs::remove_dir_all(cluster.agents[0].daemon.data_dir()).unwrap();
    restart_agent(&mut cluster, 0, "has been revoked");
    wait_until("only the other is back", || connected(&cluster) == 1);

    let newer = cluster.token("agents --kind agent");
    let repeat = cluster.admin("agent shut-out agent-0").success().stdout;
    assert!(repeat.contains(&format!("can still join with 1 token: {}", part(&newer, 1))));
    fails_with(cluster.admin("agent shut-out nobody"), "no agent has");

    // A machine that is only retired leaves the join token alone.
    cluster.admin("agent gone agent-1 --force").success();
    assert_eq!(cluster.agents[1].daemon.wait().code(), Some(2));
    assert_eq!(credentials(&cluster), ["agent-0 revoked", "agent-1 revoked"]);
    cluster.add_agent(&newer, &[]);
    wipe_agent(&mut cluster, 2);
    restart_agent(&mut cluster, 2, "registered with the master");
}

#[tokio::test]
async fn a_restored_master_takes_back_an_agent_that_joined_after_the_backup() {
    let mut cluster = Secured::start(1);
    let backup = cluster.file("backup");
    cluster.admin(&format!("backup save {backup}")).success();
    let token = cluster.token("agents --kind agent");
    cluster.add_agent(&token, &[]);
    let _run = cluster.spawn(&cluster.admin_token(), "run -- sleep 600");
    wait_for_a_task(&cluster);
    let tasks = cluster.task_processes();

    let credentials_of = |text: &str| Credentials::none().with_token(text.parse().unwrap());
    let address = cluster.addresses[0].clone();
    let join = async |token: &str| {
        let channel = Route::new(&address, &credentials_of(token)).unwrap().connect().await;
        let request = v1::JoinAgentRequest {
            key: vec![7; 32],
            hostname: "late".into(),
            ..Default::default()
        };
        AccessClient::new(channel.unwrap()).join_agent(request).await
    };
    let late = join(&token).await.unwrap().into_inner().credential + "." + part(&token, 3);

    cluster.masters[0].kill();
    let dir = cluster.masters[0].data_dir().display().to_string();
    fs::remove_dir_all(&dir).unwrap();
    cluster.run("allot", ["backup", "restore", &backup, "--data-dir", &dir]).success();
    cluster.masters[0].flags.extend(["--agent-timeout=4s".into(), "--lost-after=6s".into()]);
    cluster.restart_master(0);
    wait_for_a_task(&cluster);
    assert_eq!(cluster.task_processes(), tasks);
    assert_eq!(credentials(&cluster), ["agent-0 valid"]);

    wait_until("the restore is over", || {
        cluster.admin("events --kind master --json").success().stdout.contains("restore_over")
    });
    assert!(join(&late).await.unwrap_err().message().contains("give it a join token"));
}
