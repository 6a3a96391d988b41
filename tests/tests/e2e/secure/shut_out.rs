//! `allot principal shut-out`.

use allot_tests::{Secured, wait_until};

use super::fails_with;

fn running_in(cluster: &Secured, role: &str) -> usize {
    let tasks = cluster.admin("tasks --live --json").json();
    let in_role = tasks.as_array().unwrap().iter().filter(|it| it["role"] == role);
    in_role.filter(|it| it["state"] == "running").count()
}

#[test]
fn one_command_ends_all_that_a_principal_has_and_nothing_of_anothers() {
    let mut cluster = Secured::start(1);
    let agents = cluster.token("agents --kind agent");
    cluster.add_agent(&agents, &[]);
    let [alice, spare, bob] =
        ["alice", "alice", "bob"].map(|name| cluster.token(&format!("{name} --kind framework")));
    for (token, name) in [(&alice, "stubborn"), (&bob, "web")] {
        let file = cluster.file("job.toml");
        let command = "trap '' TERM; echo ready; exec sleep 600";
        let rest = "kind = 'service'\ncpus = 0.1\nmem = 16\ngrace = '24h'";
        cluster.put(&file, &format!("name = '{name}'\ncommand = \"{command}\"\n{rest}"));
        cluster.allot(token, &format!("job run {file}")).success();
    }
    let run = cluster.spawn(&alice, "run --name etl --cpus 0.1 -- sleep 600");
    let watch = cluster.spawn(&spare, "events -f");
    watch.wait_for_output("etl");
    wait_until("all run", || {
        running_in(&cluster, "users/alice") == 2 && running_in(&cluster, "users/bob") == 1
    });
    let job = cluster.admin("job status stubborn --json").json();
    let logs = format!("logs {}", job["instances"][0]["task_id"].as_str().unwrap());
    wait_until("it ignores SIGTERM", || cluster.admin(&logs).stdout.contains("ready"));
    let bobs = cluster.admin("job status web --json").json()["instances"][0]["task_id"].clone();

    fails_with(cluster.allot(&bob, "principal shut-out alice"), "may not use");
    let report = cluster.admin("principal shut-out alice --grace 1h").success().stdout;
    for line in ["revoked 2 tokens", "1 job: stubborn", "1 framework: etl", "killing 2 tasks"] {
        assert!(report.contains(line), "{report}");
    }
    assert_eq!(run.wait().code(), Some(125));
    fails_with(watch.wait(), "has been revoked");
    let only_bobs = |cluster: &Secured, listing: &str| {
        cluster.admin(&format!("{listing} --json")).json().as_array().unwrap().len() == 1
    };
    wait_until("her job is gone", || only_bobs(&cluster, "job list"));
    cluster.admin("principal shut-out alice --grace 0s").success();
    wait_until("her tasks have ended", || only_bobs(&cluster, "tasks --live"));

    cluster.restart_master(0);
    fails_with(cluster.allot(&spare, "status"), "has been revoked");
    assert!(only_bobs(&cluster, "job list") && only_bobs(&cluster, "frameworks"));
    assert_eq!(cluster.admin("tasks --live --json").json()[0]["id"], bobs);
    assert!(
        cluster.admin("principal shut-out alice").success().stdout.contains("nothing was left")
    );
    fails_with(cluster.admin("principal shut-out alcie"), "no token or framework belongs");

    let again = cluster.token("alice --kind framework");
    assert_eq!(cluster.allot(&again, "run -- echo back").success().stdout, "back\n");
}

#[test]
fn the_last_admin_cannot_be_shut_out() {
    let cluster = Secured::start(1);
    cluster.token("admin --kind admin");
    cluster.token("guest --kind admin --expires-in 1h");
    fails_with(cluster.admin("principal shut-out admin"), "without a lasting admin token");
    let heir = cluster.token("heir --kind admin");
    assert!(cluster.admin("principal shut-out admin").success().stdout.contains("revoked 2"));
    fails_with(cluster.admin("status"), "has been revoked");
    fails_with(cluster.allot(&heir, "principal shut-out heir"), "without a lasting admin token");
}
