//! Offers through the Mesos API: the promises hold for its frameworks, and its own rules for
//! filters, capabilities, reservations and maintenance.

use std::collections::HashMap;

use allot_tests::Cluster;
use allot_tests::mesos::{Scheduler, amount, scalar, task};
use serde_json::{Value, json};

use crate::mesos_scheduler::{capabilities, subscribe};

const FOREVER: &str = "sleep 600";

fn size(offer: &Value) -> (f64, f64) {
    (amount(offer, "cpus"), amount(offer, "mem"))
}

fn kill(f: &mut Scheduler, id: &str) {
    f.call("KILL", json!({"task_id": {"value": id}}));
    f.until(id, "TASK_KILLED");
}

fn decline(f: &Scheduler, offer: &Value, seconds: f64) {
    f.call("DECLINE", json!({"offer_ids": [offer["id"]], "filters": {"refuse_seconds": seconds}}));
}

/// The cpus that each framework's tasks use, by the start of its name.
fn cpus_used(cluster: &Cluster) -> HashMap<String, f64> {
    let row = |it: &Value| {
        (
            it["name"].as_str().unwrap().split('-').next().unwrap().into(),
            it["used"]["cpus"].as_f64().unwrap_or(0.0),
        )
    };
    cluster.list(["frameworks"]).iter().map(row).collect()
}

/// Launches one lasting task of this size from the next offer, and waits until it is stored.
fn take_one(f: &mut Scheduler, id: &str, needs: (f64, f64)) {
    loop {
        let offer = f.offer();
        f.launch(&offer, &[task(&offer, id, needs, FOREVER)]);
        if f.status(id)["state"] == "TASK_STARTING" {
            return;
        }
    }
}

#[test]
fn a_hoarder_uses_nothing_and_keeps_nobody_waiting() {
    let cluster = Cluster::start();
    let mut hoarder = subscribe(&cluster, json!({"name": "hoarder"}));
    let held = hoarder.offer();
    let row = &cluster.list(["frameworks"])[0];
    assert_eq!((row["share"].as_f64(), row["offered"]["cpus"].as_f64()), (Some(0.0), Some(4.0)));
    take_one(&mut subscribe(&cluster, json!({})), "peer", (1.0, 64.0));
    assert_eq!(hoarder.events.take("RESCIND")["offer_id"], held["id"]);
    cluster.allot(["run", "--", "true"]).success();
}

#[test]
fn a_late_accept_earns_a_longer_hold() {
    let mut cluster = Cluster::with_master(&["--offer-hold", "1ms"]);
    cluster.add_agent(&[]);
    let mut slow = subscribe(&cluster, json!({"name": "slow"}));
    let (offer, hold) =
        (slow.offer(), || cluster.list(["frameworks"])[0]["hold_seconds"].as_f64().unwrap());
    cluster.allot(["run", "--", "true"]).success();
    slow.events.take("RESCIND");
    assert_eq!(hold(), 0.001);
    slow.launch(&offer, &[task(&offer, "t", (1.0, 64.0), FOREVER)]);
    slow.until("t", "TASK_LOST");
    cluster.wait_until("its hold is longer", || hold() > 0.001);
}

#[test]
fn a_slow_framework_is_not_shown_growth_while_it_decides() {
    let cluster = Cluster::start();
    let mut f = subscribe(&cluster, json!({}));
    // What it has shown to need is what the test is about, so it takes its time.
    let decide = |seconds| std::thread::sleep(std::time::Duration::from_secs_f64(seconds));
    let offer = f.offer();
    decide(2.5);
    f.launch(&offer, &[task(&offer, "first", (3.0, 64.0), "true")]);
    let offer = f.offer();
    f.until("first", "TASK_FINISHED");
    decide(1.2);
    f.launch(&offer, &[task(&offer, "second", (1.0, 64.0), "true")]);
    f.until("second", "TASK_FINISHED");
    assert!(f.events.skipped.iter().all(|it| it["type"] != "RESCIND"));
}

#[test]
fn the_machine_comes_back_as_one_offer_whatever_became_of_the_leftover() {
    let cluster = Cluster::with_agent(&["--resources", "cpus:16;mem:16GiB"]);
    let mut f = subscribe(&cluster, json!({}));
    let for_an_hour = |f: &Scheduler, offer: &Value, task: Value| {
        let launch = json!({"type": "LAUNCH", "launch": {"task_infos": [task]}});
        f.call("ACCEPT", json!({"offer_ids": [offer["id"]], "operations": [launch], "filters": {"refuse_seconds": 3600}}));
    };
    let mut offer = f.offer();
    for cpus in [16.0, 12.0] {
        for_an_hour(&f, &offer, task(&offer, "t", (cpus, 8192.0), FOREVER));
        f.until("t", "TASK_RUNNING");
        assert_eq!(cluster.list(["offers"]).len(), 0);
        kill(&mut f, "t");
        offer = f.offer();
        assert_eq!(size(&offer), (16.0, 16384.0));
    }
    f.call("REVIVE", json!({}));
    f.launch(&offer, &[task(&offer, "t", (12.0, 8192.0), FOREVER)]);
    let leftover = f.offer();
    assert_eq!(size(&leftover), (4.0, 8192.0));
    decline(&f, &leftover, 4294967295.0);
    kill(&mut f, "t");
    assert_eq!(size(&f.offer()), (16.0, 16384.0));
}

#[test]
fn growth_replaces_the_offer_and_an_accept_that_crosses_it_succeeds() {
    let cluster = Cluster::start();
    let mut f = subscribe(&cluster, json!({}));
    take_one(&mut f, "first", (3.0, 1024.0));
    let small = f.offer();
    kill(&mut f, "first");
    let grown = f.offer();
    assert_eq!((size(&small), size(&grown)), ((1.0, 3072.0), (4.0, 4096.0)));
    assert_eq!(
        f.events.skipped.iter().filter(|it| it["rescind"]["offer_id"] == small["id"]).count(),
        1
    );
    f.launch(&small, &[task(&small, "second", (1.0, 64.0), FOREVER)]);
    f.until("second", "TASK_RUNNING");
    assert!(f.events.skipped.iter().any(|it| it["rescind"]["offer_id"] == grown["id"]));
    assert_eq!(size(&f.offer()), (3.0, 4032.0));
}

/// Takes one task from each offer that fits, and declines the others, until `is_done`.
fn fill(f: &mut Scheduler, needs: (f64, f64), mut is_done: impl FnMut() -> bool) {
    for number in 0..500 {
        if is_done() {
            return;
        }
        let event = f.events.skipped.pop_front().or_else(|| f.events.read()).unwrap();
        for offer in event["offers"]["offers"].as_array().into_iter().flatten() {
            match size(offer) {
                (cpus, mem) if cpus >= needs.0 && mem >= needs.1 => {
                    f.launch(offer, &[task(offer, &format!("t{number}"), needs, FOREVER)])
                }
                _ => decline(f, offer, 3600.0),
            }
        }
    }
    panic!("the cluster did not fill");
}

#[test]
fn a_mesos_framework_and_a_native_one_split_the_cluster_by_drf() {
    let mut cluster = Cluster::with_master(&["--offer-hold", "30s"]);
    let _native = cluster
        .spawn("run --name native --role b -n 10 --cpus 3 --mem 1GiB -- sleep 600".split(' '));
    let mut f = subscribe(&cluster, json!({"name": "mesos", "role": "a"}));
    // Whole offers would hide the native demand's turns, so this one says what it wants.
    f.call("SUPPRESS", json!({}));
    f.call("REQUEST", json!({"requests": vec![json!({"resources": [scalar("cpus", 1.0), scalar("mem", 4096.0)]}); 10]}));
    cluster.wait_until("both wait", || cluster.json(["status"])["waiting_tasks"] == 20);
    cluster.add_agent(&["--resources", "cpus:9;mem:18GiB"]);
    let offer = f.offer();
    assert_eq!(size(&offer), (3.0, 12288.0));
    f.launch(&offer, &["a", "b", "c"].map(|id| task(&offer, id, (1.0, 4096.0), FOREVER)));
    cluster.wait_until("five tasks run", || cluster.tasks_in("running").len() == 5);
    assert_eq!(cpus_used(&cluster), [("mesos".into(), 3.0), ("native".into(), 6.0)].into());
    assert_eq!(cluster.json(["status"])["waiting_tasks"], 15);
}

#[test]
fn open_offers_get_their_drf_share_beside_native_demand() {
    let mut cluster = Cluster::with_master(&["--offer-hold", "30s"]);
    let _native = cluster
        .spawn("run --name native --role b -n 20 --cpus 1 --mem 64MiB -- sleep 600".split(' '));
    let mut f = subscribe(&cluster, json!({"name": "mesos", "role": "a"}));
    cluster.wait_until("the run waits", || cluster.json(["status"])["waiting_tasks"] == 20);
    cluster.add_agent(&["--resources", "cpus:8;mem:8GiB"]);
    fill(&mut f, (1.0, 64.0), || cpus_used(&cluster).values().sum::<f64>() == 8.0);
    assert_eq!(cpus_used(&cluster), [("mesos".into(), 4.0), ("native".into(), 4.0)].into());
}

#[test]
fn the_framework_that_holds_the_memory_still_gets_its_third_of_the_cpus() {
    let mut cluster = Cluster::with_master(&["--offer-hold", "30s", "--revocation", "off"]);
    cluster.add_agent(&["--resources", "cpus:9.1;mem:10GiB"]);
    let mut f = subscribe(&cluster, json!({"name": "spark", "role": "spark"}));
    take_one(&mut f, "memory", (0.1, 6144.0));
    take_one(&mut f, "first", (1.0, 32.0));
    f.call("SUPPRESS", json!({}));
    let rest = f.offer();
    decline(&f, &rest, 0.0);
    let churn = |name: &str| {
        let flags = format!(
            "run --name {name} --role {name} -n 100000 --cpus 1 --mem 32MiB --quiet -- sleep 0.5"
        );
        cluster.spawn(flags.split(' '))
    };
    let _others = [churn("x"), churn("y")];
    cluster.wait_until("they have filled the cluster", || {
        let used = cpus_used(&cluster);
        used.len() == 3 && used.values().sum::<f64>() > 9.0
    });
    // Its dominant share is 60% and theirs 44%, so under plain DRF it would get nothing more.
    f.call("REVIVE", json!({}));
    fill(&mut f, (1.0, 32.0), || cpus_used(&cluster)["spark"] > 3.0);
}

#[test]
fn capabilities_constraints_and_minimums_gate_offers() {
    let mut cluster = Cluster::with_master(&["--offer-hold", "30s"]);
    cluster.add_agent(&[
        "--resources",
        "cpus:4;mem:4GiB;gpus:{0}",
        "--attributes",
        "rack:r1;level:2",
    ]);
    cluster.add_agent(&["--resources", "cpus:2;mem:1GiB", "--attributes", "rack:r2"]);
    let only_offer = |f: &mut Scheduler| {
        let offer = f.offer();
        cluster.wait_until("the other is returned", || cluster.list(["offers"]).len() == 1);
        assert_eq!(cluster.list(["offers"])[0]["hostname"], offer["hostname"]);
        offer
    };
    let mut f = subscribe(&cluster, json!({}));
    assert_eq!(only_offer(&mut f)["hostname"], "agent-1");

    let mut info = json!({"user": "", "name": "test", "roles": ["a"], "capabilities": capabilities(&["GPU_RESOURCES", "MULTI_ROLE"])});
    let rack = json!({"selector": {"attribute_name": "rack"}, "predicate": {"text_matches": {"regex": "r[01]"}}});
    let constraints =
        json!({"role_constraints": {"a": {"groups": [{"attribute_constraints": [rack]}]}}});
    f.call("UPDATE_FRAMEWORK", json!({"framework_info": info, "offer_constraints": constraints}));
    f.events.take("RESCIND");
    let offer = only_offer(&mut f);
    assert_eq!((amount(&offer, "gpus"), &offer["allocation_info"]["role"]), (1.0, &json!("a")));
    assert_eq!(offer["attributes"][0], scalar("level", 2.0));

    let least = |name: &str, value: f64| json!({"quantities": {name: {"value": value}}});
    info["offer_filters"] = json!({"a": {"min_allocatable_resources": {"quantities": [least("cpus", 8.0), least("mem", 2048.0)]}}});
    f.call("UPDATE_FRAMEWORK", json!({"framework_info": info}));
    assert_eq!(only_offer(&mut f)["hostname"], "agent-0");
    info["user"] = "another".into();
    f.try_call("UPDATE_FRAMEWORK", json!({"framework_info": info})).is(400, "cannot change");
}

#[test]
fn overhead_is_overcommitted_so_that_a_whole_offer_launches() {
    let cluster = Cluster::with_agent(&["--executor-overhead", "cpus:0.25;mem:128MiB"]);
    let mut f = subscribe(&cluster, json!({}));
    take_one(&mut f, "all", (4.0, 4096.0));
    f.until("all", "TASK_RUNNING");
    let capacity = cluster.json(["status"])["capacity"].take();
    assert_eq!(
        (&capacity["used"]["cpus"], &capacity["overcommitted"]["cpus"]),
        (&json!(4.0), &json!(0.25))
    );
}

#[test]
fn reservations_are_made_used_and_undone_in_either_format() {
    let cluster = Cluster::with_agent(&["--resources", "cpus:4;cpus(a):1;mem:4GiB"]);
    let cpus = |offer: &Value| -> Vec<Value> {
        offer["resources"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|it| it["name"] == "cpus")
            .cloned()
            .collect()
    };
    let marked = |value: f64, marks: Value| {
        let mut resource = scalar("cpus", value);
        resource.as_object_mut().unwrap().extend(marks.as_object().unwrap().clone());
        resource
    };
    let mut f = subscribe(&cluster, json!({"role": "a"}));
    let (offer, dynamic) = (f.offer(), json!({"role": "a", "reservation": {}}));
    assert_eq!(
        cpus(&offer),
        [marked(4.0, json!({"role": "*"})), marked(1.0, json!({"role": "a"}))]
    );
    let mut on_it = task(&offer, "t", (0.0, 64.0), FOREVER);
    on_it["resources"][0] = marked(1.0, dynamic.clone());
    let reserve = json!({"type": "RESERVE", "id": {"value": "op"}, "reserve": {"resources": [marked(3.0, dynamic)]}});
    let tasks = [on_it, task(&offer, "swapped", (2.0, 64.0), FOREVER)];
    f.accept(&offer, json!([reserve, {"type": "LAUNCH", "launch": {"task_infos": tasks}}]));
    assert_eq!(f.events.take("UPDATE_OPERATION_STATUS")["status"]["state"], "OPERATION_FINISHED");
    f.until("swapped", "TASK_ERROR");
    f.until("t", "TASK_RUNNING");
    drop(f);
    cluster.wait_until("its task is killed", || cluster.tasks_in("killed").len() == 1);

    let mut other = subscribe(&cluster, json!({"role": "b"}));
    assert_eq!(amount(&other.offer(), "cpus"), 1.0);
    other.call("TEARDOWN", Value::Null);
    let mut f = subscribe(
        &cluster,
        json!({"role": "a/x", "capabilities": capabilities(&["RESERVATION_REFINEMENT"])}),
    );
    let stack = |kind: &str| json!({"reservations": [{"type": kind, "role": "a"}]});
    let offer = f.offer();
    assert_eq!(
        cpus(&offer),
        [scalar("cpus", 1.0), marked(1.0, stack("STATIC")), marked(3.0, stack("DYNAMIC"))]
    );
    f.accept(
        &offer,
        json!([{"type": "UNRESERVE", "unreserve": {"resources": [marked(2.0, stack("DYNAMIC"))]}}]),
    );
    assert_eq!(
        cpus(&f.offer()),
        [scalar("cpus", 3.0), marked(1.0, stack("STATIC")), marked(1.0, stack("DYNAMIC"))]
    );
}

#[test]
fn a_planned_drain_brings_one_inverse_offer_and_a_gone_agent_a_failure() {
    let cluster = Cluster::start();
    let mut f = subscribe(&cluster, json!({"capabilities": capabilities(&["PARTITION_AWARE"])}));
    take_one(&mut f, "t", (1.0, 64.0));
    let before = f.offer();
    cluster.allot("agent drain agent-0 --in 1h --deadline 2h".split(' ')).success();
    assert_eq!(f.events.take("RESCIND")["offer_id"], before["id"]);
    let window = f.offer()["unavailability"].take();
    assert_eq!(window["duration"]["nanoseconds"], 7_200_000_000_000_u64);
    let inverse = f.events.take("INVERSE_OFFERS")["inverse_offers"][0].take();
    assert_eq!((&inverse["agent_id"], &inverse["unavailability"]), (&before["agent_id"], &window));
    f.call(
        "DECLINE_INVERSE_OFFERS",
        json!({"inverse_offer_ids": [inverse["id"]], "filters": {"refuse_seconds": 0}}),
    );
    let next = f.events.take("INVERSE_OFFERS")["inverse_offers"][0].take();
    cluster.allot(["agent", "activate", "agent-0"]).success();
    assert_eq!(f.events.take("RESCIND_INVERSE_OFFER")["inverse_offer_id"], next["id"]);
    assert!(f.events.skipped.iter().all(|it| it["type"] != "INVERSE_OFFERS"));

    cluster.allot(["agent", "gone", "agent-0", "--force"]).success();
    f.until("t", "TASK_GONE_BY_OPERATOR");
    assert_eq!(f.events.take("FAILURE"), json!({"agent_id": before["agent_id"]}));
}
