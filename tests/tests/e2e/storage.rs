//! The master's disk, seen from the command line: a sync that stalls, and `kill -9`.

use std::sync::{Arc, Mutex};

use allot_master::{Config, Master};
use allot_store::{Batch, Error, Sink, Store};
use allot_tests::{Cluster, Site, wait_for};

/// A store whose commits wait for as long as the test holds the lock.
struct Gated(Arc<Mutex<()>>, Arc<Store>);

impl Sink for Gated {
    fn commit(&mut self, batch: Batch) -> Result<(), Error> {
        drop(self.0.lock());
        self.1.commit(batch)
    }
}

#[test]
fn allot_status_answers_while_the_sync_is_blocked() {
    let (site, gate) = (Site::new(), Arc::new(Mutex::new(())));
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let mut config = Config::new(site.root().join("master"));
    config.listen.set_port(0);
    let shared = gate.clone();
    let start = Master::start_with_sink(config, |store| Gated(shared, store));
    let master = runtime.block_on(start).unwrap();
    let address = master.address().to_string();
    let allot =
        |args: &[&str]| site.start(site.command("allot").env("ALLOT_MASTER", &address).args(args));
    let backlog = || allot(&["status", "--json"]).wait().json()["uncommitted_changes"].as_u64();

    let blocked = gate.lock().unwrap();
    // A new framework is a change that has to be stored.
    let run = allot(&["run", "--", "true"]);
    wait_for("a change waits for the disk", || backlog().filter(|&changes| changes > 0));
    assert!(allot(&["status"]).wait().success().stdout.contains(&address));
    assert!(backlog() > Some(0));

    drop(blocked);
    wait_for("the change is stored", || backlog().filter(|&changes| changes == 0));
    drop(run);
    runtime.block_on(master.shutdown());
}

#[test]
fn every_task_runs_exactly_once_though_the_master_is_killed() {
    let mut cluster = Cluster::start();
    let (ledger, go) = (cluster.scratch().join("ledger"), cluster.scratch().join("go"));
    // The last task waits, so that the run cannot be over before the kills.
    let script = r#"echo $ALLOT_TASK_INDEX >> "$0"
        if [ $ALLOT_TASK_INDEX = 999 ]; then until [ -e "$1" ]; do sleep 0.05; done; fi"#;
    let mut command = cluster.command("allot");
    command.args(["run", "-n", "1000", "--cpus", "0.25", "--mem", "32MiB", "--", "sh", "-c"]);
    let run = Site::start(&cluster, command.arg(script).arg(&ledger).arg(&go));
    let started = || {
        let text = std::fs::read_to_string(&ledger).unwrap_or_default();
        text.lines().map(|line| line.parse().unwrap()).collect::<Vec<u32>>()
    };

    for count in [150, 450, 750] {
        cluster.wait_until("more tasks have run", || started().len() >= count);
        cluster.kill_master();
        assert!(run.is_running(), "{}", run.stderr());
        cluster.restart_master();
    }
    std::fs::write(&go, "").unwrap();
    run.wait().success();

    let mut indexes = started();
    indexes.sort_unstable();
    assert_eq!(indexes, (0..1000).collect::<Vec<_>>());
    assert_eq!(cluster.tasks_in("finished").len(), 1000);
}
