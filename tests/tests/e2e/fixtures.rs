//! Data directories that releases have written, which this one must keep opening.
//!
//! Each directory under `tests/fixtures` holds one release's. Every test also records what this
//! build writes and checks it alike, and keeps it if `RECORD_FIXTURES` names a new directory there.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use allot_model::records::Record;
use allot_model::{Epoch, HealthCheck, Outcome, Probe, TaskState};
use allot_proto::store as stored;
use allot_store::{Batch, Format, Store};
use allot_tests::{Cluster, Signal};
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use prost::Message;
use serde_json::{Value, json};

use crate::executor_link::{guest, puppet, run_guest};
use crate::rig::{Rig, script};

const MASTER_KINDS: &str = "agent cluster framework maintenance note progress reservation \
    revocation revocation-mode role task";

/// Checks a file of this name from every release, and from this build.
fn with_each(name: &str, record: impl FnOnce(&Path), check: impl Fn(&Path)) {
    let releases = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures");
    let scratch = tempfile::tempdir().unwrap();
    let fresh = scratch.path().join(name);
    record(&fresh);
    check(&fresh);
    if let Some(release) = std::env::var_os("RECORD_FIXTURES") {
        let dir = releases.join(release);
        fs::create_dir_all(&dir).unwrap();
        assert!(!dir.join(name).exists(), "a fixture is never recorded again");
        fs::copy(&fresh, dir.join(name)).unwrap();
        return;
    }
    let kept: Vec<PathBuf> = fs::read_dir(releases).unwrap().map(|it| it.unwrap().path()).collect();
    assert!(!kept.is_empty());
    for release in kept {
        println!("checking {name} of {}", release.display());
        check(&release.join(name));
    }
}

fn pack(data_dir: &Path, file: &Path) {
    let packed = GzEncoder::new(File::create(file).unwrap(), flate2::Compression::best());
    let mut archive = tar::Builder::new(packed);
    archive.mode(tar::HeaderMode::Deterministic);
    archive.append_dir_all("state", data_dir.join("state")).unwrap();
    archive.into_inner().unwrap().finish().unwrap();
}

fn unpack(file: &Path, data_dir: &Path) {
    tar::Archive::new(GzDecoder::new(File::open(file).unwrap())).unpack(data_dir).unwrap();
}

/// Opens a store as the version that wrote it.
fn open_as_written(data_dir: &Path, kind: &'static str) -> Store {
    let format = fs::read_to_string(data_dir.join("state/format")).unwrap();
    let version = format.split_whitespace().nth(1).unwrap().parse().unwrap();
    Store::open(data_dir, Format { kind, version }).unwrap()
}

/// A stopped master with no data directory.
fn empty_cluster() -> Cluster {
    let mut cluster = Cluster::with_master(&["--revocation", "off", "--revoke-after", "100ms"]);
    cluster.kill_master();
    fs::remove_dir_all(cluster.master.data_dir()).unwrap();
    cluster
}

/// Starts the master, and waits until it answers as the leader.
pub fn lead(cluster: &mut Cluster) {
    cluster.restart_master();
    cluster.wait_until("it leads", || cluster.allot(["status"]).status.success());
}

/// A cluster with every kind of record, whose master has just been killed.
fn busy_cluster(in_a_group: bool) -> Cluster {
    let mut cluster = empty_cluster();
    if in_a_group {
        let address = cluster.address();
        cluster.master.flags.extend(["--peers".into(), address.into()]);
    }
    lead(&mut cluster);
    cluster.add_agent(&["--resources", "cpus:1;mem:1GiB"]);
    let allot = |cluster: &Cluster, line: &str| cluster.allot(line.split(' ')).success();
    let run = |cluster: &Cluster, flags: &str, script: &str| {
        let line = format!("run --cpus 1 --mem 32MiB {flags} -- sh -c");
        cluster.spawn(line.split(' ').chain([script]))
    };
    allot(&cluster, "revocation on");
    assert_eq!(run(&cluster, "--name ended", "exit 3").wait().code(), Some(3));

    cluster.add_agent(&["--resources", "cpus:0.5;mem:1GiB"]);
    allot(&cluster, "reserve agent-1 --role eng --resources mem:256MiB");
    allot(&cluster, "agent cordon agent-1 --reason fans");
    allot(&cluster, "role set eng --weight 2.5 --limit cpus:7");
    allot(&cluster, "role set owner --guarantee cpus:1");
    let stubborn = "trap 'echo asked' TERM; echo up; while :; do sleep 0.1; done";
    let victim = run(&cluster, "--name victim --role eng --grace 5min --env A=b", stubborn);
    victim.wait_for_output("up\n");
    let _claimant = run(&cluster, "--name claimant --role owner", "true");
    victim.wait_for_output("asked\n");
    cluster.kill_master();
    cluster
}

#[track_caller]
fn assert_lists(cluster: &Cluster, listing: &str, wanted: Value) {
    fn holds(found: &Value, wanted: &Value) -> bool {
        match wanted {
            Value::Object(fields) => fields.iter().all(|(key, value)| holds(&found[key], value)),
            Value::Array(items) => (0..).zip(items).all(|(at, item)| holds(&found[at], item)),
            _ => found == wanted,
        }
    }
    let found = cluster.list([listing]);
    assert!(found.iter().any(|item| holds(item, &wanted)), "no {wanted} in {}", json!(found));
}

/// Starts the master on what [`busy_cluster`] left.
fn check_master(mut cluster: Cluster) {
    lead(&mut cluster);
    let lists = |listing, wanted| assert_lists(&cluster, listing, wanted);
    lists("agents", json!({"hostname": "agent-0"}));
    lists(
        "agents",
        json!({"hostname": "agent-1", "maintenance": {"reason": "fans"}, "reservations": [{"role": "eng"}]}),
    );
    lists("roles", json!({"name": "eng", "weight": 2.5}));
    lists("frameworks", json!({"name": "claimant"}));
    lists("tasks", json!({"state": "failed", "exit_code": 3}));
    lists("tasks", json!({"role": "eng", "hostname": "agent-0", "state": "killing"}));
    assert_eq!(cluster.json(["status"])["revocation"], "on");
    for _ in 0..2 {
        let history = cluster.list(["history", "--job", "ended"]);
        assert_eq!((history.len(), &history[0]["exit_code"]), (1, &json!(3)), "{history:?}");
        let usage = cluster.list(["usage", "--by", "job"]);
        let ended = usage.iter().find(|it| it["name"] == "ended").unwrap();
        assert!(ended["tasks"] == 1 && ended["allocated_cpu_seconds"].as_f64() > Some(0.0));
        lead(&mut cluster);
    }
    cluster.master.stop(Signal::SIGTERM).success();
}

/// A field that is no longer understood would be missing once its record is written again.
fn check_records(data_dir: &Path) {
    let mut kinds = BTreeSet::new();
    let mut values = Vec::new();
    for (key, value) in open_as_written(data_dir, "master").entries().unwrap() {
        if key.starts_with(b"raft/log/") {
            let entry = stored::LogEntry::decode(&*value).unwrap();
            assert_eq!(entry.encoded_len(), value.len());
            if let Some(stored::log_entry::Payload::Changes(changes)) = entry.payload {
                values
                    .extend(changes.writes.into_iter().filter_map(|it| Some((it.key, it.value?))));
            }
        } else if !key.starts_with(b"raft/") {
            values.push((key, value));
        }
    }
    for (key, value) in values {
        let key = String::from_utf8(key).unwrap();
        if key != "cluster" && !key.starts_with("archive") {
            let record = Record::try_from(stored::Record::decode(&*value).unwrap()).unwrap();
            assert!(stored::Record::from(record).encoded_len() >= value.len(), "{key}");
        }
        kinds.insert(key.split('/').next().unwrap().to_string());
    }
    for kind in MASTER_KINDS.split(' ') {
        assert!(kinds.contains(kind), "no {kind} among {kinds:?}");
    }
}

fn check_directory(file: &Path) {
    let (cluster, copy) = (empty_cluster(), tempfile::tempdir().unwrap());
    unpack(file, copy.path());
    check_records(copy.path());
    unpack(file, cluster.master.data_dir());
    check_master(cluster);
}

#[test]
fn a_single_masters_directory_opens() {
    let record = |file: &Path| pack(busy_cluster(false).master.data_dir(), file);
    with_each("master.tar.gz", record, check_directory);
}

#[test]
#[ignore = "needs root, for a network namespace"]
fn a_members_directory_opens() {
    // A member greets the address that it was recorded at, which here could be anybody's.
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNET).unwrap();
    let loopback = std::process::Command::new("ip").args(["link", "set", "lo", "up"]).status();
    assert!(loopback.unwrap().success());
    let record = |file: &Path| {
        let mut cluster = busy_cluster(true);
        // A second term, and a checkpoint.
        lead(&mut cluster);
        cluster.master.stop(Signal::SIGTERM).success();
        pack(cluster.master.data_dir(), file);
    };
    with_each("member.tar.gz", record, check_directory);
}

/// An agent that holds an unacknowledged end, a checked task, an executor and a task in it.
fn record_agent(file: &Path) {
    let mut rig = Rig::start("none");
    rig.launch(script("ended", "exit 3"));
    while !rig.next_update("ended").state.is_ended() {}
    let mut checked = script("checked", "exec sleep 600");
    checked.health = Some(HealthCheck::new(Probe::Command(vec!["true".into()])).into());
    for task in [checked, puppet(&rig, "executor")] {
        let id = task.id.to_string();
        rig.launch(task);
        assert_eq!(rig.next_update(&id).state, TaskState::Running);
    }
    run_guest(&mut rig, guest("guest", "executor", "wait"));
    rig.stop_agent();

    // As of another machine and boot, so that no agent takes its process ids for live ones.
    let own = ["/etc/machine-id", "/proc/sys/kernel/random/boot_id"]
        .map(|path| fs::read_to_string(path).unwrap_or_default().trim().to_string());
    let mut batch = Batch::new();
    for (key, mut value) in open_as_written(&rig.data_dir, "agent").entries().unwrap() {
        for id in own.iter().filter(|id| !id.is_empty()) {
            if let Some(at) = value.windows(id.len()).position(|found| found == id.as_bytes()) {
                value[at..][..id.len()].fill(b'0');
            }
        }
        batch.put(key, value);
    }
    let clean = tempfile::tempdir().unwrap();
    fs::create_dir(clean.path().join("state")).unwrap();
    fs::copy(rig.data_dir.join("state/format"), clean.path().join("state/format")).unwrap();
    open_as_written(clean.path(), "agent").commit(batch).unwrap();
    pack(clean.path(), file);
}

fn check_agent(file: &Path) {
    let mut copy = Rig::new(&["--isolation", "none"]);
    unpack(file, &copy.data_dir);
    assert!(copy.restart_agent().tasks.is_empty(), "its place says that it is a copy");

    let mut rig = Rig::new(&["--isolation", "none"]);
    unpack(file, &rig.data_dir);
    let mut batch = Batch::new();
    batch.delete("place");
    open_as_written(&rig.data_dir, "agent").commit(batch).unwrap();
    let register = rig.restart_agent();
    assert!(copy.agent().stderr().contains(&format!("leaves agent {}", register.info.id)));
    assert_eq!(register.membership, Some(("cluster".parse().unwrap(), Epoch(5))));
    assert_eq!(register.tasks.len(), 4);
    assert_eq!(rig.end_of("ended").exit_code, Some(3));
    for id in ["checked", "executor", "guest"] {
        let end = std::iter::repeat_with(|| rig.next_update(id)).find(|it| it.state.is_ended());
        assert_eq!(end.unwrap().state.outcome(), Some(Outcome::Lost), "{id}");
    }
}

#[test]
fn an_agents_directory_opens() {
    with_each("agent.tar.gz", record_agent, check_agent);
}

#[test]
fn an_agent_keeps_its_key_when_it_writes_its_identity_again() {
    // As release 0.1 writes it: the id, then the key.
    const IDENTITY: &[u8] =
        b"\x0a\x205e318f8cf9cbe249a30812b8ca132d69\x2a\x20kkkkkkkkkkkkkkkkkkkkkkkkkkkkkkkk";
    let mut rig = Rig::start("none");
    rig.stop_agent();
    let mut batch = Batch::new();
    batch.put("identity", IDENTITY);
    open_as_written(&rig.data_dir, "agent").commit(batch).unwrap();

    assert_eq!(rig.restart_agent().info.id.as_str().as_bytes(), &IDENTITY[2..34]);
    // An order is taken only once the agent has stored that it has joined.
    rig.launch(script("t", "true"));
    rig.end_of("t");
    rig.stop_agent();
    let entries = open_as_written(&rig.data_dir, "agent").entries().unwrap();
    let (_, stored) = entries.into_iter().find(|(key, _)| key == b"identity").unwrap();
    assert_ne!(stored, IDENTITY);
    assert!(stored.windows(34).any(|field| field == &IDENTITY[34..]));
}

#[test]
fn a_backup_is_restored() {
    let backup = |cluster: &Cluster, verb: &str, file: &Path| {
        let (file, dir) = (file.to_str().unwrap(), cluster.master.data_dir().to_str().unwrap());
        cluster.allot(["backup", verb, file, "--data-dir", dir]).success();
    };
    let check = |file: &Path| {
        let cluster = empty_cluster();
        backup(&cluster, "restore", file);
        check_master(cluster);
    };
    with_each("backup", |file| backup(&busy_cluster(false), "save", file), check);
}
