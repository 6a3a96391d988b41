//! `allot agent cordon`, `drain`, `activate` and `gone`, against a real master and agents.

use std::time::Duration;

use allot_sdk::{Event, Operator, Outcome, Reason, RefusalKind};
use allot_tests::{Cluster, Signal};
use serde_json::{Value, json};

use crate::schedulers::*;

fn allot(cluster: &Cluster, line: &str) -> String {
    cluster.allot(line.split(' ')).success().stdout
}

fn maintenance(cluster: &Cluster, hostname: &str) -> Value {
    let agent = cluster.list(["agents"]).into_iter().find(|agent| agent["hostname"] == hostname);
    agent.unwrap()["maintenance"].clone()
}

fn restart_master(cluster: &mut Cluster) {
    cluster.restart_master();
    let agents = cluster.agents.len();
    cluster.wait_until("agents return", || cluster.json(["status"])["connected_agents"] == agents);
}

#[tokio::test]
async fn a_cordon_kills_nothing_outlives_the_master_and_holds_tasks_back_until_it_ends() {
    let mut cluster = sixteen(&[]);
    let mut framework = plain(&cluster, "web").await;
    framework.submit(sleep("600", size(1, 1)));
    next_running(&mut framework).await;
    let watch = cluster.spawn(["agents", "--watch"]);
    watch.wait_for_output("connected");
    cluster.allot(["agent", "cordon", "agent-0", "--reason", "bad\x1b[2J\ndisk"]).success();
    watch.wait_for_output("cordoned");

    restart_master(&mut cluster);
    assert_eq!(
        maintenance(&cluster, "agent-0"),
        json!({"state": "cordoned", "reason": "bad\x1b[2J\ndisk", "start": null, "deadline": null})
    );
    let table = allot(&cluster, "agents");
    assert!(table.ends_with("\nagent-0 is cordoned: bad\\u{1b}[2J\\ndisk\n"), "{table}");
    assert!(table.lines().all(|line| line.len() <= 120), "{table}");

    let second = framework.submit(sleep("0", size(1, 1)));
    cluster.wait_until("the cordon is to blame", || {
        cluster.json(["explain", "web"])["demands"][0]["causes"][0]["kind"] == "maintenance"
    });
    let operator = Operator::connect(&cluster.address()).await.unwrap();
    let [why] = operator.explain("").await.unwrap().demands.try_into().unwrap();
    assert_eq!((why.framework_name.as_str(), why.blocked), ("web", true));
    assert_eq!(why.summary, "no agent that suits it takes tasks: agent-0 is cordoned");
    let capacity = &cluster.json(["status"])["capacity"];
    assert_eq!([&capacity["free"]["cpus"], &capacity["closed"]["cpus"]], [0.0, 15.0]);
    assert!(allot(&cluster, "status").contains("CLOSED"));

    assert_eq!(allot(&cluster, "agent activate agent-0"), "activated 1 agent\n");
    assert_eq!(next_end(&mut framework).await, (second, Outcome::Finished));
    assert_eq!(cluster.tasks_in("running").len(), 1);
    restart_master(&mut cluster);
    assert_eq!(maintenance(&cluster, "agent-0"), Value::Null);
}

#[tokio::test]
async fn a_drain_moves_work_to_another_agent_even_with_revocation_off() {
    let mut cluster = sixteen(&["--revocation", "off"]);
    let mut framework = plain(&cluster, "web").await;
    framework.submit(sleep("600", size(1, 1)));
    next_running(&mut framework).await;
    cluster.add_agent(&[]);

    let drain = cluster.spawn(["agent", "drain", "agent-0", "--deadline", "1h"]);
    drain.wait_for_output("draining: 1 task left on 1 agent; the deadline is in ");
    let notice = |event| match event {
        Event::Revocation { reason, tasks, .. } => Some((reason, tasks.len())),
        _ => None,
    };
    assert_eq!(until(&mut framework, "notice", notice).await, (Some(Reason::Drained), 1));
    assert_eq!(maintenance(&cluster, "agent-0")["state"], "draining");

    // The waiting command sits out a restart, and a sooner deadline replaces the first.
    restart_master(&mut cluster);
    assert_eq!(cluster.tasks_in("running")[0]["hostname"], "agent-0");
    assert!(allot(&cluster, "agent drain agent-0 --deadline 1ms").ends_with("drained 1 agent\n"));
    assert!(drain.wait().success().stdout.ends_with("drained 1 agent\n"));
    assert_eq!(maintenance(&cluster, "agent-0")["state"], "drained");
    assert_eq!(cluster.tasks_in("revoked")[0]["reason"], "drained");
    next_running(&mut framework).await;
    assert_eq!(cluster.tasks_in("running")[0]["hostname"], "agent-1");
}

#[tokio::test]
async fn a_plain_drain_kills_nothing_and_says_what_it_waits_for_until_it_gets_a_deadline() {
    let mut cluster = sixteen(&["--revoke-notice", "1ms"]);
    let mut framework = plain(&cluster, "deaf").await;
    framework.submit(sleep("600", size(1, 1)));
    next_running(&mut framework).await;
    let script = "echo up; until [ -e gate ]; do sleep 0.05; done; echo done";
    let run = crate::run::start(&cluster, &["--name", "long"], script);
    run.wait_for_output("up\n");

    let drain = cluster.spawn(["agent", "drain", "agent-0"]);
    drain.wait_for_output("draining: 2 tasks left on 1 agent; there is no deadline");
    drain.wait_for_output("  waiting for 1 task of framework deaf to end\n");
    drain.wait_for_output("  waiting for 1 task of framework long to end\n");
    let notice = |event| match event {
        Event::Revocation { has_deadline, deadline, .. } => Some((has_deadline, deadline)),
        _ => None,
    };
    let (has_deadline, deadline) = until(&mut framework, "notice", notice).await;
    let year = Duration::from_secs(365 * 86400);
    assert!(!has_deadline && deadline > std::time::Instant::now() + year);

    restart_master(&mut cluster);
    let shown = maintenance(&cluster, "agent-0");
    assert_eq!([&shown["state"], &shown["deadline"]], [&json!("draining"), &Value::Null]);
    std::fs::write(cluster.scratch().join("gate"), "").unwrap();
    assert_eq!(run.wait().success().stdout, "up\ndone\n");
    drain.wait_for_output("draining: 1 task left");
    assert_eq!(cluster.tasks_in("revoked").len(), 0);

    // A plain repeat does not take the deadline away again.
    allot(&cluster, "agent drain agent-0 --deadline 1h --no-wait");
    drain.wait_for_output("the deadline is in ");
    assert!(allot(&cluster, "agent drain agent-0 --no-wait").contains("with the deadline 2"));
    allot(&cluster, "agent drain agent-0 --deadline 0s");
    assert!(drain.wait().success().stdout.ends_with("drained 1 agent\n"));
    assert_eq!(cluster.tasks_in("revoked").len(), 1);
}

#[test]
fn draining_every_agent_leaves_a_service_up_until_it_has_somewhere_to_go() {
    let mut cluster = sixteen(&["--revoke-notice", "1ms"]);
    cluster.add_agent(&[]);
    let file = cluster.root().join("web.toml");
    let text = "name = 'web'\nkind = 'service'\ncount = 2\ncommand = 'exec sleep 600'\nmem = 16\n\
                spread = 'hostname'\nmax_down = 2\nmin_healthy = '100ms'";
    std::fs::write(&file, text).unwrap();
    cluster.allot(["job", "run", "--wait", file.to_str().unwrap()]).success();

    let drain = cluster.spawn(["agent", "drain", "agent-0", "agent-1"]);
    drain.wait_for_output("waiting for 1 instance of service web to move (1 of 2 up, 2 waiting");
    restart_master(&mut cluster);
    let summary = || cluster.json(["job", "status", "web"])["summary"].clone();
    cluster.wait_until("it is up", || summary() == "1 of 2 up, 2 waiting to start");

    cluster.add_agent(&[]);
    assert!(drain.wait().success().stdout.ends_with("drained 2 agents\n"));
    cluster.wait_until("both run on the new agent", || {
        let running = cluster.tasks_in("running");
        running.len() == 2 && running.iter().all(|it| it["hostname"] == "agent-2")
    });
    assert_eq!(cluster.tasks_in("revoked").len(), 0);
}

#[tokio::test]
async fn a_window_is_announced_in_offers_and_no_repeat_puts_it_off() {
    let mut cluster = sixteen(&[]);
    let mut framework = open(&cluster, "web").await;
    let before = next_offer(&mut framework).await;
    assert_eq!(before.drain(), None);

    let drain = "agent drain agent-0 --in 2h --deadline 30min --reason kernel";
    let said = allot(&cluster, drain);
    assert!(said.starts_with("agent-0 is to be drained from 2"), "{said}");
    let window = next_offer(&mut framework).await.drain().unwrap();
    assert_eq!(window.deadline.since(window.start), Duration::from_secs(1800));
    assert!(before.is_rescinded());
    let planned = maintenance(&cluster, "agent-0");
    assert_eq!([&planned["state"], &planned["reason"]], ["drain_planned", "kernel"]);

    assert_eq!(allot(&cluster, drain), said);
    restart_master(&mut cluster);
    assert_eq!(allot(&cluster, drain), said);
    assert_eq!(maintenance(&cluster, "agent-0"), planned);

    // Until the window, the agent takes tasks. A window that comes needs no further command.
    framework.submit(sleep("600", size(1, 1)));
    next_running(&mut framework).await;
    allot(&cluster, "agent drain agent-0 --in 200ms --deadline 200ms");
    cluster.wait_until("it is drained", || maintenance(&cluster, "agent-0")["state"] == "drained");
    assert_eq!(cluster.tasks_in("revoked").len(), 1);
}

#[tokio::test]
async fn activating_calls_a_drain_off_and_fails_the_command_that_waits_for_it() {
    let cluster = sixteen(&[]);
    let mut framework = plain(&cluster, "web").await;
    framework.submit(sleep("600", size(1, 1)));
    next_running(&mut framework).await;
    let drain = cluster.spawn(["agent", "drain", "agent-0", "--deadline", "1h"]);
    drain.wait_for_output("draining");
    allot(&cluster, "agent activate agent-0");
    assert!(drain.wait().failure().stderr.contains("called off the drain of agent-0"));
    let called_off = |event| matches!(event, Event::RevocationCalledOff { .. }).then_some(());
    until(&mut framework, "it is called off", called_off).await;
    assert_eq!(cluster.tasks_in("running").len(), 1);
}

#[tokio::test]
async fn only_a_dead_agent_is_gone_without_force_and_it_stays_gone() {
    let mut cluster = sixteen(&[]);
    let mut framework = plain(&cluster, "web").await;
    let task = framework.submit(sleep("600", size(1, 1)));
    next_running(&mut framework).await;
    let refusal = cluster.allot(["agent", "gone", "agent-0"]).failure().stderr;
    assert!(refusal.contains("agent-0 is connected"), "{refusal}");
    assert_eq!(cluster.tasks_in("running").len(), 1);

    cluster.agents[0].daemon.stop(Signal::SIGKILL);
    cluster.wait_until("it is missed", || cluster.json(["status"])["connected_agents"] == 0);
    allot(&cluster, "agent gone agent-0 --reason fire");
    assert_eq!(next_end(&mut framework).await, (task, Outcome::Lost));
    assert_eq!(cluster.tasks_in("lost")[0]["reason"], "agent_gone");

    cluster.restart_master();
    cluster.agents[0].daemon.spawn();
    cluster.wait_until("it is refused", || cluster.agents[0].daemon.log().contains("as gone"));
    assert_eq!(cluster.json(["agents"]), json!([]));
}

#[tokio::test]
async fn a_bad_request_changes_no_agent() {
    let cluster = sixteen(&[]);
    let operator = Operator::connect(&cluster.address()).await.unwrap();
    let (one, now, long) = (["agent-0".to_string()], Duration::ZERO, "x".repeat(2049));
    for (refused, cause) in [
        (operator.drain(&one[..0], now, None, "").await, "no agent is named"),
        (operator.drain(&one, Duration::MAX, None, "").await, "at most a year"),
        (operator.cordon(&one, &long).await, "bytes in a reason"),
    ] {
        let error = refused.unwrap_err();
        assert_eq!(error.refusal_kind(), Some(RefusalKind::Invalid), "{error}");
        assert!(error.to_string().contains(cause), "{error}");
    }
    assert_eq!(cluster.allot(["agent", "drain"]).code(), Some(2));
    for other in ["agent-9", "agent-"] {
        let error = cluster.allot(["agent", "drain", "agent-0", other]).failure().stderr;
        assert!(error.contains(other), "{error}");
    }
    assert_eq!(maintenance(&cluster, "agent-0"), Value::Null);
}
