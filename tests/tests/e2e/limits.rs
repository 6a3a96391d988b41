//! What a tenant cannot have by asking for none of it, or by being slow to go.

use allot_tests::Cluster;
use allot_tests::mesos::{scalar, task};
use serde_json::json;

use crate::mesos_scheduler::subscribe;
use crate::run::start;

const HOG: &str = "exec dd if=/dev/zero of=/dev/null bs=400M count=1";

/// Runs the script in a role with a limit of 128 MiB, with `--mem 0` and as a Mesos task with no `mem`.
fn run_without_mem(cluster: &Cluster, script: &str, mesos_end: &str) -> String {
    cluster.allot(["role", "set", "small", "--limit", "mem:128MiB"]).success();
    let ran = cluster.allot(["run", "--role", "small", "--mem", "0", "--", "sh", "-c", script]);
    let mut f = subscribe(cluster, json!({"role": "small"}));
    let offer = f.offer();
    let mut task = task(&offer, "t", (1.0, 0.0), script);
    task["resources"] = json!([scalar("cpus", 1.0)]);
    f.launch(&offer, &[task]);
    f.until("t", mesos_end);
    ran.stdout
}

#[test]
fn a_task_that_asks_for_no_memory_is_given_no_more_than_its_role_may_have() {
    let cluster = Cluster::start();
    let script = "echo $ALLOT_MEM; [ $ALLOT_MEM = 128 ]";
    assert_eq!(run_without_mem(&cluster, script, "TASK_FINISHED"), "128\n");
}

#[test]
#[ignore = "needs root and cgroups"]
fn a_task_that_asks_for_no_memory_is_held_to_what_it_is_given() {
    let cluster = Cluster::with_agent(&["--isolation", "cgroups"]);
    run_without_mem(&cluster, HOG, "TASK_FAILED");
    let reasons: Vec<_> =
        cluster.tasks_in("failed").iter().map(|it| it["reason"].clone()).collect();
    assert_eq!(reasons, ["out_of_memory"; 2]);
}

#[test]
fn a_long_grace_period_does_not_keep_a_guarantee_waiting() {
    let mut cluster = Cluster::with_master(&["--revoke-after=400ms", "--max-revoke-grace=200ms"]);
    cluster.add_agent(&["--resources", "cpus:0.04;mem:1GiB"]);
    cluster.allot(["role", "set", "owner", "--guarantee", "cpus:0.04"]).success();
    let script = "[ -e ran ] && exit; touch ran; trap '' TERM; echo up; sleep 600";
    let victim = start(&cluster, &["--grace", "24h"], script);
    victim.wait_for_output("up\n");
    start(&cluster, &["--role", "owner"], "true").wait().success();
    victim.wait().success();
    assert_eq!(cluster.tasks_in("revoked").len(), 1);
}
