//! Backups: saving them, and what a restore does to a cluster at work.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use allot_tests::Cluster;

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

pub fn restore(cluster: &mut Cluster, file: &Path) {
    cluster.kill_master();
    let dir = cluster.master.data_dir();
    fs::remove_dir_all(dir).unwrap();
    cluster.allot(["backup", "restore", text(file), "--data-dir", text(dir)]).success();
    cluster.restart_master();
}

fn epoch(cluster: &Cluster) -> u64 {
    cluster.json(["status"])["epoch"].as_u64().unwrap()
}

#[test]
fn a_run_that_began_after_the_backup_comes_through_two_restores_of_it() {
    let mut cluster = Cluster::with_master(&["--agent-timeout", "4s"]);
    cluster.add_agent(&[]);
    let [file, ledger, go] = ["backup", "ledger", "go"].map(|name| cluster.scratch().join(name));
    cluster.allot(["role", "set", "eng", "--weight", "3"]).success();
    cluster.allot(["backup", "save", text(&file)]).success();
    cluster.restart_master();

    // The first two end before the restore, four run through it, and two start after it.
    let script = r#"echo $ALLOT_TASK_INDEX >> "$0"
        [ $ALLOT_TASK_INDEX -lt 2 ] || until [ -e "$1" ]; do sleep 0.05; done
        echo done $ALLOT_TASK_INDEX"#;
    let args = ["run", "-n", "8", "--cpus", "1", "--role", "eng", "--", "sh", "-c", script];
    let run = cluster.spawn(args.into_iter().chain([text(&ledger), text(&go)]));
    run.wait_for_output("done 0");
    run.wait_for_output("done 1");
    let running = || cluster.tasks_in("running");
    let before = cluster.wait_for("four run", || Some(running()).filter(|it| it.len() == 4));

    let mut epochs = vec![epoch(&cluster)];
    for _ in 0..2 {
        restore(&mut cluster, &file);
        epochs.push(epoch(&cluster));
        cluster.wait_until("they are adopted", || cluster.tasks_in("running").len() == 4);
        for (before, after) in before.iter().zip(cluster.tasks_in("running")) {
            for key in ["id", "framework", "role", "resources", "hostname"] {
                assert!(!before[key].is_null() && before[key] == after[key], "{before} {after}");
            }
        }
        // What it tells the next master has then been on its disk.
        cluster.restart_agent(0);
    }
    assert!(epochs.is_sorted_by(|a, b| a < b), "{epochs:?}");
    fs::write(&go, "").unwrap();
    let output = run.wait().success().stdout;

    let mut started: Vec<_> =
        fs::read_to_string(&ledger).unwrap().lines().map(String::from).collect();
    started.sort();
    assert_eq!(started, ["0", "1", "2", "3", "4", "5", "6", "7"]);
    assert_eq!(output.matches("done").count(), 8, "{output}");
    assert!(cluster.list(["roles"]).iter().any(|it| it["name"] == "eng" && it["weight"] == 3.0));
}

#[test]
fn a_task_that_ends_while_there_is_no_master_gives_its_run_its_exit_code() {
    let mut cluster = Cluster::with_master(&["--agent-timeout", "4s"]);
    let [file, go] = ["backup", "go"].map(|name| cluster.scratch().join(name));
    cluster.kill_master();
    let dir = text(cluster.master.data_dir());
    cluster.allot(["backup", "save", text(&file), "--data-dir", dir]).success();
    cluster.restart_master();
    cluster.add_agent(&[]);
    let script = r#"until [ -e "$0" ]; do sleep 0.05; done; echo last words; exit 7"#;
    let run = cluster.spawn(["run", "--", "sh", "-c", script, text(&go)]);
    cluster.wait_until("the task runs", || cluster.tasks_in("running").len() == 1);
    cluster.kill_master();
    fs::write(&go, "").unwrap();
    cluster.wait_until("the task has ended", || cluster.task_processes().is_empty());

    restore(&mut cluster, &file);
    let run = run.wait();
    assert_eq!((run.code(), run.stdout.as_str()), (Some(7), "last words\n"), "{run}");
}

#[test]
fn nothing_is_overwritten_and_every_refusal_names_its_cause() {
    let cluster = Cluster::with_master(&[]);
    let folder = cluster.scratch().join("backups");
    fs::create_dir(&folder).unwrap();
    let [file, other, dir] = ["file", "other", "dir"].map(|name| folder.join(name));
    let refused = |args: &[&str], cause: &str| {
        let run = cluster.allot([&["backup"], args].concat()).failure();
        assert!(run.stderr.contains(cause), "{run}");
    };
    fs::write(&file, "precious").unwrap();
    refused(&["save", text(&file)], "pass --force");
    refused(&["save", text(&folder), "--force"], "not a regular file");
    refused(&["save", text(&file), "--force", "--data-dir", text(&dir)], "no master's state");
    let live = text(cluster.master.data_dir());
    refused(&["save", text(&other), "--data-dir", live], "a master is running");
    refused(&["restore", text(&file), "--data-dir", text(&dir)], "is not a backup");
    assert_eq!(fs::read(&file).unwrap(), b"precious");

    cluster.allot(["backup", "save", text(&file), "--force"]).success();
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
    refused(&["restore", text(&file), "--data-dir", live], "is not empty");
    let mut bytes = fs::read(&file).unwrap();
    bytes[50] ^= 1;
    for (bytes, cause) in [(&bytes[..], "checksum"), (&bytes[..60], "cut short")] {
        fs::write(&file, bytes).unwrap();
        refused(&["restore", text(&file), "--data-dir", text(&dir)], cause);
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1, "a refusal leaves nothing behind");
}
