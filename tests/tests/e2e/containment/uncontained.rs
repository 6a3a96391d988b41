//! An agent that does not contain tasks.

use std::process::Command;

use allot_model::{Outcome, Reason};
use allot_tests::{Secured, Site, wait_until};

use super::run_as;
use crate::rig::{Rig, script};

#[test]
fn a_user_serves_one_principal_for_good_unless_the_operator_lets_them_mix() {
    let mut rig = Rig::new(&["--isolation", "none", "--containment", "off"]);
    let told = rig.restart_agent().info.containment;
    assert!(
        !told.contained && told.one_principal_per_user && told.why_not.contains("switched off")
    );
    run_as(&mut rig, "alice", "first", "true");

    let owners = rig.restart_agent().info.containment.user_principals;
    assert_eq!(owners, [(told.default_user, "alice".parse().unwrap())].into());
    rig.principal = Some("bob".parse().unwrap());
    let (end, _) = rig.run(script("refused", "true"));
    assert_eq!(
        (end.state.outcome(), end.reason),
        (Some(Outcome::Dropped), Some(Reason::AgentFault))
    );
    assert!(end.message.contains("principal alice") && end.message.contains("--mix-principals"));
    run_as(&mut rig, "alice", "second", "true");

    rig.flags.push("--mix-principals".into());
    assert!(!rig.restart_agent().info.containment.one_principal_per_user);
    run_as(&mut rig, "bob", "allowed", "true");

    // The user's sandboxes are now of both.
    rig.flags.pop();
    rig.restart_agent();
    rig.principal = Some("alice".parse().unwrap());
    assert!(rig.run(script("late", "true")).0.message.contains("several-principals"));
}

#[test]
#[ignore = "needs root"]
fn an_agent_that_cannot_contain_says_why_and_starts_only_if_it_need_not() {
    let mut rig = Rig::new(&["--isolation", "none"]);
    let without_rights = |rig: &Rig| {
        let (agent, mut command) = (rig.command(), Command::new("setpriv"));
        command.arg("--bounding-set=-sys_admin").arg(agent.get_program()).args(agent.get_args());
        command
    };
    let told = rig.start_with(without_rights(&rig)).info.containment;
    assert!(!told.contained && told.why_not.contains("CAP_SYS_ADMIN"), "{told:?}");
    assert!(rig.agent().stderr().contains(&told.why_not));
    run_as(&mut rig, "alice", "t", "true");

    rig.stop_agent();
    let refusal = rig.site.start(without_rights(&rig).arg("--containment=required")).wait();
    assert!(refusal.failure().stderr.contains(&told.why_not));
}

#[test]
fn a_local_task_has_the_callers_processes_mounts_and_devices() {
    let look = "readlink /proc/self/ns/mnt /proc/self/ns/pid /proc/self/ns/ipc; grep NoNewPrivs /proc/self/status";
    let site = Site::new();
    let own = site.start(Command::new("sh").args(["-c", look])).wait().success().stdout;
    assert_eq!(site.run("allot", ["run", "--local", "--", "sh", "-c", look]).success().stdout, own);
}

#[test]
fn a_second_principals_task_waits_for_another_agent_and_everybody_is_told_why() {
    let mut cluster = Secured::start(1);
    let agents = cluster.token("agents --kind agent");
    let [alice, bob] = ["alice", "bob"].map(|it| cluster.token(&format!("{it} --kind framework")));
    cluster.add_agent(&agents, &["--containment", "off"]);
    cluster.allot(&alice, "run -- true").success();

    let listing = cluster.admin("agents").success().stdout;
    assert!(listing.contains("does not contain tasks") && listing.contains("switched off"));
    let agent = cluster.admin("agents --json").json()[0].take();
    assert_eq!(agent["contained"], false);
    assert!(agent["user_principals"].as_object().unwrap().values().eq(["alice"]), "{agent}");

    let run = cluster.spawn(&bob, "run --name second -- true");
    wait_until("it says why", || {
        cluster.allot(&bob, "explain second").stdout.contains("belongs to alice")
    });
    cluster.add_agent(&agents, &["--containment", "off"]);
    run.wait().success();
    assert_eq!(cluster.admin("tasks --json").json().as_array().unwrap().len(), 2);
}
