//! Volumes, on real clusters.

use std::fs;

use allot_tests::{Cluster, Finished, Secured, Site};
use serde_json::Value;

const CONTAINED: [&str; 2] = ["--containment", "required"];

/// Runs a script with volume `v` at `data`.
fn with_volume(cluster: &Cluster, script: &str) -> Finished {
    cluster.allot(["run", "--volume", "v:data", "--", "sh", "-ec", script])
}

fn volumes(cluster: &Cluster) -> Vec<Value> {
    cluster.list(["volume", "list"])
}

fn wait_for_state(cluster: &Cluster, state: &str) {
    cluster.wait_until(state, || volumes(cluster).first().is_some_and(|it| it["state"] == state));
}

fn job_file(site: &Site, rest: &str) -> String {
    let path = site.root().join("job.toml");
    let keys = "name = 'db'\nkind = 'service'\ncpus = 0.1\nmem = 16\nmin_healthy = '0s'";
    fs::write(&path, format!("{keys}\n{rest}")).unwrap();
    path.display().to_string()
}

#[test]
fn mistakes_are_refused_at_once_with_what_to_do() {
    let cluster = Cluster::with_master(&[]);
    let refused = |run: Finished, text: &str| {
        let run = run.failure();
        assert!(run.stderr.contains(text), "{run}");
    };
    let job = |rest: &str| {
        cluster.allot(["job", "run", &job_file(&cluster, &format!("command = 'true'\n{rest}"))])
    };
    refused(with_volume(&cluster, "true"), "allot volume create v --size");
    refused(job("volumes = ['v:data']"), "allot volume create v --size");
    refused(cluster.allot(["volume", "remove", "v"]), "there is no volume v");

    let created = cluster.json(["volume", "create", "v", "--size", "1GiB"]);
    assert_eq!((&created["state"], &created["size"]), (&"unplaced".into(), &(1 << 30).into()));
    assert_eq!(cluster.json(["volume", "create", "v", "--size", "1GiB"]), created);
    refused(cluster.allot(["volume", "create", "v", "--size", "2GiB"]), "allot volume resize");
    refused(job("volumes = ['v:data']\ncount = 2"), "instance_volumes");
    refused(job("volumes = ['v:data']\nmax_down = 0"), "max_down");
    refused(job("instance_volumes = ['data:data']"), "NAME:PATH:SIZE");
    refused(job("instance_volumes = ['data:data:1GiB']\nafter = ['nothing']"), "nothing");
    assert_eq!(volumes(&cluster), [created]);
}

#[test]
#[ignore = "needs root, and user namespaces"]
fn data_outlives_tasks_daemons_and_a_restore_and_goes_only_by_remove() {
    let mut cluster = Cluster::with_master(&["--agent-timeout", "2s"]);
    cluster.add_agent(&CONTAINED);
    let backup = cluster.scratch().join("backup").display().to_string();
    cluster.allot(["backup", "save", &backup]).success();
    cluster.allot(["volume", "create", "v", "--size", "1GiB"]).success();
    let count = |cluster: &Cluster| {
        with_volume(cluster, "echo >>data/log; wc -l <data/log").success().stdout
    };
    assert_eq!(count(&cluster), "1\n");

    cluster.kill_agent(0);
    cluster.kill_master();
    let dir = cluster.master.data_dir().display().to_string();
    fs::remove_dir_all(&dir).unwrap();
    cluster.allot(["backup", "restore", &backup, "--data-dir", &dir]).success();
    cluster.restart_master();
    cluster.restart_agent(0);
    wait_for_state(&cluster, "idle");
    assert_eq!(count(&cluster), "2\n");

    // A directory that has vanished is not replaced by an empty one.
    let id = volumes(&cluster)[0]["id"].as_str().unwrap().to_owned();
    let directory = cluster.agents[0].daemon.data_dir().join("volumes").join(id);
    let aside = cluster.scratch().join("aside");
    fs::rename(&directory, &aside).unwrap();
    let run = with_volume(&cluster, "true").failure();
    assert!(run.stderr.contains("volume v is missing"), "{run}");
    fs::rename(&aside, &directory).unwrap();
    assert_eq!(count(&cluster), "3\n");

    cluster.kill_agent(0);
    wait_for_state(&cluster, "agent_away");
    cluster.allot(["volume", "remove", "v"]).success();
    cluster.allot(["volume", "create", "v", "--size", "1GiB"]).success();
    assert!(directory.exists());
    cluster.restart_agent(0);
    assert_eq!(count(&cluster), "1\n");
    cluster.wait_until("the old one is deleted", || volumes(&cluster).len() == 1);
    assert!(!directory.exists());
}

#[test]
#[ignore = "needs root, and user namespaces"]
fn a_task_that_overfills_its_volume_is_ended_and_the_next_can_clean_up() {
    let cluster = Cluster::with_agent(&CONTAINED);
    cluster.allot(["volume", "create", "v", "--size", "1MiB"]).success();
    let run = with_volume(&cluster, "head -c 3000000 /dev/zero >data/big; sleep 600").failure();
    assert!(run.stderr.contains("volume v holds"), "{run}");
    wait_for_state(&cluster, "overfull");
    let run = with_volume(&cluster, "echo more >>data/big").failure();
    assert!(run.stderr.contains("could write no files"), "{run}");
    with_volume(&cluster, "rm data/big").success();
    with_volume(&cluster, "echo again >data/small").success();

    // Reserving is quicker than any measurement, so the space is taken back.
    with_volume(&cluster, "fallocate -l 200M data/reserved; sleep 600").failure();
    with_volume(&cluster, "echo again >data/small").success();
}

#[test]
#[ignore = "needs root, and user namespaces"]
fn a_service_that_has_overfilled_its_volume_writes_again_after_a_resize() {
    let cluster = Cluster::with_agent(&CONTAINED);
    cluster.allot(["volume", "create", "v", "--size", "2MiB"]).success();
    with_volume(&cluster, "head -c 3000000 /dev/zero >data/big; sleep 600").failure();
    let keys = "volumes = ['v:data']\ncommand = 'echo >data/new && echo wrote; exec sleep 600'";
    cluster.allot(["job", "run", "--wait", &job_file(&cluster, keys)]).success();
    let message = cluster.tasks_in("running")[0]["message"].to_string();
    assert!(message.contains("can write no files"), "{message}");
    let refused = cluster.allot(["volume", "resize", "v", "--size", "1MiB"]).failure();
    assert!(refused.stderr.contains("delete files from it first"), "{refused}");
    cluster.allot(["volume", "resize", "v", "--size", "1GiB"]).success();
    cluster
        .wait_until("it has written", || cluster.allot(["job", "logs", "db"]).stdout == "wrote\n");
}

#[test]
#[ignore = "needs root, and user namespaces"]
fn without_cgroups_a_daemon_that_hides_its_environment_ends_with_its_task() {
    let cluster = Cluster::with_agent(&CONTAINED);
    cluster.allot(["volume", "create", "v", "--size", "1GiB"]).success();
    let daemon = "setsid env -i flock data/lock sh -c ': >data/up; sleep 600' >/dev/null 2>&1 &";
    let script = format!("{daemon} until test -e data/up; do sleep 0.05; done; kill -9 $$");
    cluster
        .allot(["run", "--grace", "1s", "--volume", "v:data", "--", "sh", "-c", &script])
        .failure();
    with_volume(&cluster, "flock -n data/lock true").success();
}

#[test]
#[ignore = "needs root, and user namespaces"]
fn each_instance_keeps_its_volume_through_an_update_and_never_runs_twice() {
    let mut cluster = Cluster::with_agent(&CONTAINED);
    cluster.add_agent(&CONTAINED);
    let run = |version: u32| {
        let script = format!(
            "echo start {version} of $ALLOT_TASK_INDEX >>data/log; \
             trap 'sleep 0.3; echo stop >>data/log; exit' TERM; touch ready; sleep 600 & wait"
        );
        let keys = "count = 2\ninstance_volumes = ['data:data:1GiB']\nmax_per = { hostname = 1 }";
        let health = "[health]\ncommand = 'test -e ready'\ninterval = '100ms'";
        let file = job_file(&cluster, &format!("command = \"{script}\"\n{keys}\n{health}"));
        cluster.allot(["job", "run", "--wait", &file]).success();
    };
    run(1);
    run(2);
    let first = volumes(&cluster).remove(0);
    let refusal = cluster.allot(["volume", "remove", "db.data.0"]).failure();
    assert!(refusal.stderr.contains(first["tasks"][0].as_str().unwrap()), "{refusal}");
    let host = first["hostname"].as_str().unwrap();
    let drain = cluster.allot(["agent", "drain", host, "--no-wait"]).success();
    assert!(drain.stdout.contains("volume db.data.0 stays on"), "{drain}");
    cluster.allot(["agent", "activate", host]).success();

    cluster.allot(["job", "remove", "db", "--wait"]).success();
    for index in 0..2 {
        let mount = format!("db.data.{index}:data:ro");
        let log = cluster.allot(["run", "--volume", &mount, "--", "cat", "data/log"]).success();
        assert_eq!(log.stdout, format!("start 1 of {index}\nstop\nstart 2 of {index}\nstop\n"));
    }
}

#[test]
#[ignore = "needs root, and user namespaces"]
fn two_principals_use_one_name_and_see_only_their_own() {
    let mut cluster = Secured::start(1);
    cluster.add_agent(&cluster.token("agents --kind agent"), &CONTAINED);
    let [alice, bob] = ["alice", "bob"].map(|it| cluster.token(&format!("{it} --kind framework")));
    let list = |token| cluster.allot(token, "volume list --json").success().json();
    cluster.allot(&alice, "volume create v --size 1GiB").success();
    cluster.allot(&alice, "run --volume v:data -- touch data/of-alice").success();
    assert_eq!(list(&bob), Value::Array(Vec::new()));
    cluster.allot(&bob, "run --volume v:data -- true").failure();
    cluster.allot(&bob, "volume remove v --owner alice").failure();

    cluster.allot(&bob, "volume create v --size 2GiB").success();
    let files = |token| cluster.allot(token, "run --volume v:data -- ls data").success().stdout;
    assert_eq!([files(&alice), files(&bob)], ["of-alice\n", ""]);
    let all = cluster.agents[0].daemon.data_dir().join("volumes");
    cluster.allot(&bob, &format!("run -- ls {}", all.display())).failure();
    assert_eq!(cluster.admin("volume list --json").json().as_array().unwrap().len(), 2);
    cluster.admin("volume remove v --owner bob").success();
    assert_eq!(files(&alice), "of-alice\n");
}
