//! Revocation on real processes, with `allot run` as the victim and the claimant.

mod frameworks;

use std::fs;

use allot_proto::v1::WatchEventsRequest;
use allot_proto::v1::operator_client::OperatorClient;
use allot_tests::{Cluster, Process, ReservedPort, Signal, within_deadline};

use crate::executor_link::install;
use crate::run::{sorted, start};

const QUICK: [&str; 4] = ["--revoke-after", "400ms", "--min-runtime", "1ms"];
const GATE: &str = "until [ -e gate ]; do sleep 0.05; done";
/// Room for one of the tasks that [`start`] runs.
const ONE: &str = "cpus:0.04;mem:1GiB";

fn cluster(flags: &[&str], resources: &str) -> Cluster {
    let mut cluster = Cluster::with_master(flags);
    cluster.add_agent(&["--resources", resources]);
    cluster
}

fn guarantee(cluster: &Cluster, resources: &str) {
    cluster.allot(["role", "set", "owner", "--guarantee", resources]).success();
}

fn touch(cluster: &Cluster, name: &str) {
    fs::write(cluster.scratch().join(name), "").unwrap();
}

fn count(cluster: &Cluster, state: &str) -> usize {
    cluster.tasks_in(state).len()
}

/// Starts a run of one task, which has printed "up" once this returns.
fn victim(cluster: &Cluster, flags: &[&str], script: &str) -> Process {
    let run = start(cluster, &[&["--name", "victim"], flags].concat(), script);
    run.wait_for_output("up\n");
    run
}

#[test]
fn a_borrowed_guarantee_returns_and_no_more_is_revoked_than_is_needed() {
    // The minimum runtime is no protection against a guarantee.
    let cluster =
        cluster(&["--revoke-after", "400ms", "--min-runtime", "1h"], "cpus:0.16;mem:1GiB");
    guarantee(&cluster, "cpus:0.12");
    let script = format!("echo $ALLOT_TASK_INDEX >> starts; {GATE}; echo done");
    let borrower = start(&cluster, &["-n", "4", "--role", "borrower"], &script);
    let starts = || fs::read_to_string(cluster.scratch().join("starts")).unwrap_or_default();
    cluster.wait_until("the borrower has it all", || starts().lines().count() == 4);

    start(&cluster, &["--role", "owner", "--name", "claim"], "true").wait().success();
    cluster.wait_until("the victim runs again", || starts().lines().count() == 5);
    touch(&cluster, "gate");
    let ran = borrower.wait().success();
    assert_eq!(sorted(ran.stdout.lines()), sorted((0..4).map(|i| format!("[{i}] done"))));
    let note = "was revoked for the guarantee of claim's role owner; it is queued again\n";
    assert_eq!(ran.stderr.matches(note).count(), 1, "{ran}");
    let revoked = cluster.tasks_in("revoked");
    assert!(revoked.len() == 1 && revoked[0]["reason"] == "guarantee", "{revoked:?}");
}

#[test]
fn a_fair_share_takes_services_and_tasks_that_checkpoint_and_says_what_protects_the_rest() {
    let flags = ["--revoke-after=400ms", "--min-runtime=0s", "--max-lost-work=0s"];
    let mut cluster = cluster(&flags, "cpus:0.24;mem:1GiB");
    cluster.allot(["role", "set", "newcomer", "--weight", "100"]).success();
    let script = format!("echo up; {GATE}");
    let plain = victim(&cluster, &["--role", "first"], &script);
    let saves = start(&cluster, &["--role", "first", "--name", "saves", "--checkpoints"], &script);
    saves.wait_for_output("up\n");
    for (name, keys) in [
        ("web", "kind = 'service'"),
        ("restartable", "kind = 'batch'\ncheckpoints = true"),
        ("crunch", "kind = 'batch'"),
    ] {
        let file = cluster.root().join("job.toml");
        let common = "role = 'first'\ncommand = 'exec sleep 600'\ncpus = 0.04\nmem = 16";
        fs::write(&file, format!("name = '{name}'\n{keys}\n{common}")).unwrap();
        cluster.allot(["job", "run", file.to_str().unwrap()]).success();
    }
    cluster.wait_until("all run", || count(&cluster, "running") == 5);
    cluster.restart_master();

    // The first of these tasks needs no revocation, so their framework holds something.
    let late = start(&cluster, &["-n", "6", "--role", "newcomer", "--name", "late"], GATE);
    let why =
        "revocation cannot help: the work in its way has run longer than --max-lost-work (0s)";
    cluster.wait_until("only protected work is left", || {
        let explained = cluster.allot(["explain", "late"]).stdout;
        count(&cluster, "revoked") == 3 && explained.contains(why)
    });
    let name = |task: &serde_json::Value| task["name"].as_str().unwrap().to_string();
    let revoked = cluster.tasks_in("revoked");
    let revoked = sorted(revoked.iter().map(name));
    assert_eq!(revoked, ["restartable.0", "saves.0", "web.0"]);
    touch(&cluster, "gate");
    assert_eq!(plain.wait().success().stdout, "up\n");
    for run in [saves, late] {
        run.wait().success();
    }
}

#[test]
fn a_port_passes_on_only_once_a_victim_that_ignores_sigterm_is_gone() {
    let reserved = ReservedPort::reserve();
    let port = reserved.address().port();
    let cluster = cluster(&QUICK, &format!("cpus:1;mem:1GiB;ports:[{port}]"));
    let listener = install(&cluster, "listener");
    let script = format!("trap '' TERM; exec {listener}");
    let holder = start(&cluster, &["--ports", "1", "--grace", "2s"], &script);
    holder.wait_for_output(&format!("listening on {port}"));

    let newcomer = start(&cluster, &["--ports", "1", "--priority", "1"], &listener);
    newcomer.wait_for_output(&format!("listening on {port}"));
    let revoked = cluster.tasks_in("revoked");
    assert!(revoked.len() == 1 && revoked[0]["signal"] == 9, "{revoked:?}");
    assert_eq!(count(&cluster, "failed"), 0);
}

#[test]
fn a_victim_that_exits_with_zero_is_revoked_all_the_same_and_spends_no_retry() {
    let cluster = cluster(&QUICK, ONE);
    let script = format!(
        "echo >> tries; case $(wc -l < tries) in
            1) trap 'echo saved; exit 0' TERM; echo up; {GATE};;
            2) echo second; exit 1;;
            *) echo third;;
        esac"
    );
    let victim = victim(&cluster, &["--retries", "1"], &script);
    start(&cluster, &["--priority", "1", "--name", "urgent"], "true").wait().success();
    let ran = victim.wait().success();
    assert_eq!(sorted(ran.stdout.lines()), ["saved", "second", "third", "up"]);
    assert!(ran.stderr.contains("revoked for urgent's higher priority"), "{ran}");
    let revoked = cluster.tasks_in("revoked");
    assert!(revoked.len() == 1 && revoked[0]["exit_code"] == 0, "{revoked:?}");
}

#[test]
fn a_revocation_for_a_job_names_the_job_and_its_role() {
    let cluster = cluster(&QUICK, ONE);
    guarantee(&cluster, "cpus:0.04");
    let victim = victim(&cluster, &[], &format!("echo up; {GATE}"));
    let file = cluster.root().join("job.toml");
    let keys = "kind = 'batch'\nrole = 'owner'\ncommand = 'true'\ncpus = 0.04\nmem = 16";
    fs::write(&file, format!("name = 'report'\n{keys}")).unwrap();
    cluster.allot(["job", "run", file.to_str().unwrap()]).success();

    let words = "revoked for the guarantee of job report's role owner";
    victim.wait_for_output(words);
    let events = cluster.allot(["events", "--kind", "revocation"]).success();
    assert!(events.stdout.contains(words), "{events}");
}

#[test]
fn a_waiting_run_says_when_revocation_will_help() {
    let cluster = cluster(&["--revoke-after", "1h"], ONE);
    guarantee(&cluster, "cpus:0.04");
    let _victim = victim(&cluster, &[], &format!("echo up; {GATE}"));
    let owner = start(&cluster, &["--role", "owner"], "true");
    owner.wait_for_output("1 task on agent-0 will be revoked for it in ");
}

#[test]
fn a_revocation_outlives_the_master() {
    let mut cluster = cluster(&QUICK, ONE);
    let script = format!("trap 'echo term' TERM; echo up; {GATE}; echo victim >> order");
    let victim = victim(&cluster, &["--grace", "1h"], &script);
    let claimant = start(&cluster, &["--priority", "1"], "echo claimant >> order");
    victim.wait_for_output("term\n");

    cluster.kill_master();
    touch(&cluster, "gate");
    cluster.wait_until("the victim has exited", || cluster.task_processes().is_empty());
    // The victim is back first, and asks for the room again.
    claimant.signal(Signal::SIGSTOP);
    cluster.restart_master();
    victim.wait_for_output("it is queued again");
    claimant.signal(Signal::SIGCONT);

    claimant.wait().success();
    victim.wait().success();
    let order = fs::read_to_string(cluster.scratch().join("order")).unwrap();
    assert_eq!(order, "victim\nclaimant\nvictim\n");
    assert_eq!(count(&cluster, "revoked"), 1);
}

#[test]
fn an_attached_run_queues_again_what_was_drained_without_a_client_or_is_drained_later() {
    let cluster = cluster(&QUICK, ONE);
    let drain = || {
        cluster.allot(["agent", "drain", "agent-0", "--deadline", "1ms"]).success();
        cluster.allot(["agent", "activate", "agent-0"]).success();
    };
    let script = format!("echo >> tries; echo try $(wc -l < tries) is up; {GATE}");
    drop(victim(&cluster, &[], &script));
    drain();
    let second = cluster.spawn(["attach", "victim"]);
    second.wait_for_output("try 2 is up\n");
    drop(second);

    let third = cluster.spawn(["attach", "victim"]);
    third.wait_for_output("1 are taken over");
    drain();
    third.wait_for_output("try 3 is up\n");
    touch(&cluster, "gate");
    let ran = third.wait().success();
    let note = "was revoked: agent agent-0 is being drained; it is queued again";
    assert!(ran.stderr.contains(note), "{ran}");
    assert_eq!((count(&cluster, "revoked"), count(&cluster, "finished")), (2, 1));
}

#[tokio::test]
async fn a_dry_run_reports_and_revokes_nothing() {
    let cluster = cluster(&[&QUICK[..], &["--revocation", "dry-run"]].concat(), ONE);
    let _victim = victim(&cluster, &[], &format!("echo up; {GATE}"));
    let claimant = start(&cluster, &["--priority", "1", "--name", "urgent"], "true");

    let address = format!("http://{}", cluster.address());
    let mut client = OperatorClient::connect(address).await.unwrap();
    let request = WatchEventsRequest { after: String::new(), follow: true, ..Default::default() };
    let mut batches = client.watch_events(request).await.unwrap().into_inner();
    let first = within_deadline("an event about revocation", async {
        loop {
            let events = batches.message().await.unwrap().unwrap().events;
            if let Some(event) = events.into_iter().find(|it| it.kind == "revocation") {
                return event;
            }
        }
    });
    let first = first.await;
    let told = [&first.what, &first.framework_name, &first.claimant];
    assert_eq!(told, ["would_revoke", "victim", "urgent"]);
    // A run says why it waits after a second, which is well past the time for the signal.
    claimant.wait_for_output("would, but for the dry run, be revoked");
    assert_eq!((cluster.list(["tasks"]).len(), count(&cluster, "running")), (1, 1));

    cluster.allot(["revocation", "on"]).success();
    claimant.wait().success();
    assert_eq!(count(&cluster, "revoked"), 1);
}
