//! Constraints, from `allot run` and from the SDK, over three agents in two racks.

use allot_sdk::{Operator, api};
use allot_tests::{Cluster, Process, Signal};

use crate::schedulers::*;

fn two_racks() -> Cluster {
    let mut cluster = Cluster::with_master(&[]);
    for attributes in ["rack:r1", "rack:r1;ssd:yes", "rack:r2"] {
        cluster.add_agent(&["--attributes", attributes]);
    }
    cluster
}

fn start(cluster: &Cluster, count: usize, constraints: &[&str]) -> Process {
    let count = count.to_string();
    let mut args = vec!["run", "-n", &count, "--cpus", "0.1", "--mem", "32MiB"];
    args.extend(constraints.iter().flat_map(|constraint| ["--constraint", constraint]));
    cluster.spawn(args.into_iter().chain(["--", "sleep", "600"]))
}

/// The agent of each live task, by its index, once there are `count` of them.
fn hosts(cluster: &Cluster, count: usize) -> String {
    let tasks = cluster.wait_for("the tasks are launched", || {
        Some(cluster.list(["tasks", "--live"])).filter(|tasks| tasks.len() >= count)
    });
    let names = tasks.iter().map(|task| task["hostname"].as_str().unwrap());
    let mut indices: Vec<_> = names.map(|name| name.trim_start_matches("agent-")).collect();
    indices.sort_unstable();
    indices.concat()
}

fn stop(run: Process) {
    run.signal(Signal::SIGTERM);
    assert_eq!(run.wait().code(), Some(143));
}

#[test]
fn a_run_goes_where_its_constraints_allow() {
    let cluster = two_racks();
    for (constraints, expected) in [
        (&["rack=r2"][..], "222"),
        (&["rack!=r2", "hostname != agent-1"], "000"),
        (&["ssd exists"], "111"),
        (&["rack in (r1,r9)", "spread over hostname"], "0011"),
        (&["max 2 per hostname"], "001122"),
        (&["spread over rack", "hostname!=agent-0"], "1122"),
    ] {
        let run = start(&cluster, expected.len(), constraints);
        assert_eq!(hosts(&cluster, expected.len()), expected, "{constraints:?}");
        stop(run);
    }
}

#[test]
fn a_run_that_its_constraint_holds_up_says_why_and_what_would_change_that() {
    let cluster = two_racks();
    let run = start(&cluster, 3, &["max 1 per rack"]);
    run.wait_for_output("'max 1 per rack' is not met; wait for one of its own tasks to end");
    let hosts = hosts(&cluster, 2);
    assert!(hosts == "02" || hosts == "12", "{hosts}");
    stop(run);

    let run = start(&cluster, 1, &["rack=r9"]);
    run.wait_for_output("waiting: fits no agent: the constraint 'rack=r9' is not met; drop the");
    stop(run);

    let ran = start(&cluster, 1, &["rack>3"]).wait();
    assert_eq!((ran.code(), ran.stderr.lines().count()), (Some(125), 1), "{ran}");
    assert!(ran.stderr.contains("rack>3") && ran.stderr.contains("write 'rack=r1'"), "{ran}");
    let ran = start(&cluster, 1, &["rack exists"; 17]).wait();
    assert!(ran.code() == Some(125) && ran.stderr.contains("16"), "{ran}");
}

#[tokio::test]
async fn one_per_host_holds_across_restarts_of_the_master_and_the_scheduler() {
    let mut cluster = two_racks();
    let operator = Operator::connect(&cluster.address()).await.unwrap();
    let replica = sleep("600", "cpus:0.1;mem:32MiB".parse().unwrap())
        .constraint("max 1 per hostname".parse().unwrap());
    let web = replica.clone().group("web");
    let is_held_everywhere = async || {
        let answer = operator.explain("service").await.ok();
        let why = answer.and_then(|answer| answer.demands.into_iter().next()).unwrap_or_default();
        why.causes.iter().any(|it| it.kind() == api::cause::Kind::Constraint && it.agents == 3)
    };

    let mut service = plain(&cluster, "service").await;
    for _ in 0..4 {
        service.submit(web.clone());
    }
    let first = next_running(&mut service).await;
    for _ in 0..2 {
        next_running(&mut service).await;
    }
    assert_eq!(hosts(&cluster, 3), "012");

    cluster.restart_master();
    eventually("the fourth waits for the new master", is_held_everywhere).await;
    assert_eq!(hosts(&cluster, 3), "012");

    service.detach().await.unwrap();
    let mut service = plain(&cluster, "service").await;
    let fourth = service.submit(web);
    eventually("the successor's fourth waits", is_held_everywhere).await;
    assert_eq!(hosts(&cluster, 3), "012");

    service.kill(&first);
    assert_eq!(next_end(&mut service).await.0, first);
    assert_eq!(next_running(&mut service).await, fourth);
    for _ in 0..3 {
        service.submit(replica.clone().group("db"));
    }
    assert_eq!(hosts(&cluster, 6), "001122");
}
