//! Secrets: who gets a value, where it never appears, and what happens to the key.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use allot_proto::v1::agent_link_client::AgentLinkClient;
use allot_proto::v1::{self, agent_order::Order, agent_report::Report};
use allot_proto::{Credentials, Route};
use allot_tests::{Cluster, Finished, Group, Secured, Site, wait_until, within_deadline};
use nix::sys::termios::{LocalFlags, tcgetattr};
use prost::Message;
use tokio_stream::StreamExt;

/// Writes a file outside every directory that is searched for values, and returns its path.
fn file(site: &Site, name: &str, content: impl AsRef<[u8]>) -> String {
    let path = site.tmp().join(name);
    fs::write(&path, content).unwrap();
    path.display().to_string()
}

/// A script that prints `$PW` in capitals and brackets, so that the value is not in its output.
const SHOW: &str = "echo \"[$PW]\" | tr a-z A-Z";

fn show(secret: &str) -> [&str; 7] {
    ["run", "--secret", secret, "--", "sh", "-c", SHOW]
}

#[track_caller]
fn fails_with(finished: Finished, text: &str) {
    let finished = finished.failure();
    assert!(finished.stderr.contains(text), "no {text:?} in {finished}");
}

#[track_caller]
pub(crate) fn assert_nowhere_in(path: &Path, text: &str) {
    let kind = fs::symlink_metadata(path).map(|it| it.file_type());
    if kind.as_ref().is_ok_and(|it| it.is_dir()) {
        let entries = fs::read_dir(path).into_iter().flatten().flatten();
        entries.for_each(|entry| assert_nowhere_in(&entry.path(), text));
    } else if kind.is_ok_and(|it| it.is_file()) {
        let bytes = fs::read(path).unwrap_or_default();
        assert!(!String::from_utf8_lossy(&bytes).contains(text), "{text} is in {path:?}");
    }
}

fn run_as(cluster: &Secured, token: &str, args: &[&str]) -> Finished {
    let mut allot = cluster.command("allot");
    allot.env("ALLOT_MASTER", cluster.addresses.join(",")).env("ALLOT_TOKEN", token).args(args);
    Site::start(cluster, &mut allot).wait()
}

#[test]
fn a_value_reaches_only_its_owners_tasks_and_is_in_no_directory_backup_or_log() {
    let mut cluster = Secured::start(1);
    let [alice, bob] = ["alice", "bob"].map(|it| cluster.token(&format!("{it} --kind framework")));
    let set = |cluster: &Secured, value: &[u8]| {
        cluster.allot(&alice, &format!("secret set db {}", file(cluster, "value", value)))
    };
    // There is no agent yet, so these cannot have waited for an offer.
    let remedy = "alice has no secret named db; set it with `allot secret set db";
    fails_with(run_as(&cluster, &alice, &show("db=PW")), &format!("{remedy}`"));
    let job = format!(
        "name = 'db'\nkind = 'service'\nsecrets = ['db=PW']\nmin_healthy = '10ms'\n\
         command = '{SHOW}; exec sleep 600'\n[health]\ncommand = 'true'\ninterval = '100ms'"
    );
    let job = file(&cluster, "db.toml", job);
    fails_with(cluster.allot(&alice, &format!("job run {job}")), &format!("line 3: {remedy}`"));
    fails_with(set(&cluster, b"\n"), "empty");
    fails_with(set(&cluster, &[b'x'; 65537]), "limit of 64KiB");
    set(&cluster, b"a\0b").success();
    fails_with(run_as(&cluster, &alice, &show("db=PW")), "is not text");

    let agents = cluster.token("agents --kind agent");
    cluster.add_agent(&agents, &[]);
    set(&cluster, b"first-hunter\n").success();
    assert_eq!(run_as(&cluster, &alice, &show("db=PW")).success().stdout, "[FIRST-HUNTER]\n");
    fails_with(run_as(&cluster, &bob, &show("db=PW")), "bob has no secret named db");
    fails_with(cluster.allot(&bob, "secret remove db --owner alice"), "only an admin");
    assert_eq!(cluster.allot(&bob, "secret list --json").json(), serde_json::json!([]));
    assert_eq!(cluster.admin("secret list --json").json()[0]["owner"], "alice");

    cluster.allot(&alice, &format!("job run --wait {job}")).success();
    set(&cluster, b"second-hunter").success();
    cluster.admin(&format!("secret set db {}", file(&cluster, "value", "admins-hunter"))).success();
    cluster.admin("job restart db --wait").success();
    wait_until("it has the owner's new value", || {
        cluster.allot(&alice, "job logs db").stdout == "[SECOND-HUNTER]\n"
    });

    let backup = cluster.scratch().join("backup");
    cluster.admin(&format!("backup save {}", backup.display())).success();
    for listing in ["tasks", "events", "job status db", "secret list"] {
        cluster.admin(&format!("{listing} --json")).success();
    }
    let data_dirs = [cluster.masters[0].data_dir(), cluster.agents[0].daemon.data_dir()];
    for place in data_dirs.into_iter().chain([&*backup, &*cluster.root().join("logs")]) {
        assert!(place.exists());
        assert_nowhere_in(place, "-hunter");
        assert_nowhere_in(place, "allot-task.");
    }

    cluster.allot(&alice, "secret remove db").success();
    fails_with(cluster.admin("job restart db"), &format!("{remedy} --owner alice`"));
}

#[test]
fn credentials_of_the_first_release_work_and_renewing_them_saves_their_key() {
    let mut cluster = Secured::define(1);
    cluster.init(&format!("--masters {}", cluster.addresses[0])).success();
    let key = cluster.file("127.0.0.1/secrets.key");
    fs::remove_file(&key).unwrap();
    cluster.restart_master(0);
    cluster.admin(&format!("secret set db {}", file(&cluster, "value", "x"))).success();

    cluster.init("--renew").success();
    cluster.put(&cluster.file("127.0.0.1/peer.token"), &allot_proto::Token::generate().reveal());
    let state = |cluster: &mut Secured| {
        cluster.restart_master(0);
        cluster.admin("secret list --json").json()[0]["state"].clone()
    };
    assert_eq!(state(&mut cluster), "ready");
    fs::remove_file(&key).unwrap();
    assert_eq!(state(&mut cluster), "key_missing");
}

#[test]
fn a_follower_with_another_key_is_named_before_it_leads() {
    let mut cluster = Secured::start(3);
    let followers = |cluster: &Secured, problem: bool| {
        let views = cluster.admin("masters --json").json();
        let views = views.as_array().unwrap().iter().filter(|it| it["state"] == "follower");
        let is_named = |it: &&serde_json::Value| it["problem"].to_string().contains("secrets.key");
        Vec::from_iter(views.filter(|it| is_named(it) == problem).map(|it| it["address"].clone()))
    };
    wait_until("both followers have the key", || followers(&cluster, false).len() == 2);
    let address = followers(&cluster, false).remove(0);
    cluster.put(&cluster.file("127.0.0.1/secrets.key"), &allot_master::new_secrets_key());
    cluster.restart_master(cluster.addresses.iter().position(|it| address == *it).unwrap());
    wait_until("a follower is named", || !followers(&cluster, true).is_empty());
}

#[test]
#[ignore = "needs root, and user namespaces"]
fn a_file_has_the_exact_bytes_and_is_not_on_the_agents_disk() {
    let cluster = Cluster::start();
    cluster.allot(["secret", "set", "key", &file(&cluster, "value", b"\xff\0-hunter\n")]).success();
    let script = "od -An -tx1 $ALLOT_SECRETS/key; stat -fc %T $ALLOT_SECRETS/key; exec sleep 600";
    let run = cluster.spawn(["run", "--secret", "key", "--", "sh", "-c", script]);
    run.wait_for_output("tmpfs");
    assert_eq!(run.stdout(), " ff 00 2d 68 75 6e 74 65 72 0a\ntmpfs\n");
    assert_nowhere_in(cluster.agents[0].daemon.data_dir(), "-hunter");
}

/// Restores a backup of the master in place of its data directory. Returns the old key file.
fn restore(cluster: &mut Cluster) -> Vec<u8> {
    let backup = cluster.scratch().join("backup").display().to_string();
    cluster.allot(["backup", "save", &backup]).success();
    cluster.kill_master();
    let dir = cluster.master.data_dir();
    let key = fs::read(dir.join("secrets.key")).unwrap();
    fs::remove_dir_all(dir).unwrap();
    let restored =
        cluster.allot(["backup", "restore", &backup, "--data-dir", dir.to_str().unwrap()]);
    assert!(restored.success().stdout.contains("need the old secrets.key"));
    key
}

#[test]
fn a_restore_without_the_key_says_so_and_works_once_the_key_is_back() {
    let mut cluster = Cluster::with_master(&["--agent-timeout", "1s"]);
    cluster.allot(["secret", "set", "db", &file(&cluster, "value", "hunter")]).success();
    let key = restore(&mut cluster);
    cluster.restart_master();
    assert!(cluster.master.log().contains("tasks cannot get 1 of the stored secrets"));
    fails_with(cluster.allot(show("db=PW")), "which the leading master does not have");

    let path = cluster.master.data_dir().join("secrets.key");
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    File::options().append(true).open(path).unwrap().write_all(&key).unwrap();
    cluster.restart_master();
    cluster.add_agent(&[]);
    wait_until("the restore lets it run", || cluster.allot(show("db=PW")).stdout == "[HUNTER]\n");
}

#[test]
fn in_a_group_without_credentials_the_next_leader_has_the_key() {
    let mut group = Group::start(&[]);
    group.add_agent(&[]);
    group.allot(["secret", "set", "db", &file(&group, "value", "the-hunter")]).success();
    let leader = group.leader_among(&[0, 1, 2]);
    group.masters[leader].daemon.kill();
    assert_eq!(group.allot(show("db=PW")).success().stdout, "[THE-HUNTER]\n");
    group.masters.iter().for_each(|it| assert_nowhere_in(it.daemon.data_dir(), "the-hunter"));
}

/// Registers a stand-in for an agent, and returns the first launch that it gets. Unless it `waits`,
/// that is only one which its registration has caused.
async fn launches(cluster: &Cluster, tasks: Vec<v1::HeldTask>, waits: bool) -> Vec<v1::Assignment> {
    let info = v1::AgentInfo {
        id: "a".into(),
        hostname: "a".into(),
        resources: Some("cpus:2;mem:2GiB".parse::<allot_model::Resources>().unwrap().into()),
        isolation: v1::Isolation::None.into(),
        features: Some(v1::Features { secrets: true, ..Default::default() }),
        ..Default::default()
    };
    let register =
        v1::Register { info: Some(info), instance_id: "i".into(), tasks, ..Default::default() };
    // The answer to an update waits for the disk, as a launch does.
    let ended = v1::TaskStatus {
        task_id: "other".into(),
        state: v1::TaskState::Finished.into(),
        ..Default::default()
    };
    let reports = [Report::Register(register), Report::Update(ended)];
    let reports = tokio_stream::iter(reports.map(|it| v1::AgentReport { report: Some(it) }));
    let channel = Route::new(&cluster.address(), &Credentials::none()).unwrap().connect_lazy();
    let mut client = AgentLinkClient::new(channel);
    let mut orders =
        client.session(reports.chain(tokio_stream::pending())).await.unwrap().into_inner();
    loop {
        match within_deadline("an order", orders.message()).await.unwrap().unwrap().order {
            Some(Order::Launch(assignment)) => return vec![assignment],
            Some(Order::Acknowledge(_)) if !waits => return Vec::new(),
            _ => {}
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_launch_that_is_sent_again_has_the_value_and_a_task_that_an_agent_reports_gets_none() {
    let mut cluster = Cluster::with_master(&[]);
    cluster.allot(["secret", "set", "db", &file(&cluster, "value", "hunter")]).success();
    let run = cluster.spawn(show("db=PW"));
    let first = launches(&cluster, Vec::new(), true).await.remove(0);
    assert_eq!(first.secrets.as_ref().unwrap().values["db"], b"hunter");
    assert!(!format!("{first:?}").contains("values"));
    assert_eq!(launches(&cluster, Vec::new(), false).await, std::slice::from_ref(&first));
    drop(run);

    // A restored master adopts a task on its agent's word alone.
    let key = restore(&mut cluster);
    let path = cluster.master.data_dir().join("secrets.key");
    fs::write(&path, key).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o600)).unwrap();
    cluster.restart_master();
    let mut receipt = v1::Assignment { secrets: None, ..first };
    receipt.task.as_mut().unwrap().id = "reported".into();
    let held = v1::HeldTask {
        id: "reported".into(),
        resources: receipt.resources.clone(),
        receipt: receipt.encode_to_vec(),
        ..Default::default()
    };
    assert_eq!(launches(&cluster, vec![held], false).await, []);
    assert_eq!(cluster.json(["tasks", "reported"])["id"], "reported");
    assert_eq!(launches(&cluster, Vec::new(), false).await, []);
}

#[test]
fn a_terminal_does_not_show_the_value_and_gets_its_echo_back() {
    let cluster = Cluster::start();
    let pty = nix::pty::openpty(None, None).unwrap();
    let mut allot = cluster.command("allot");
    allot.args(["secret", "set", "db"]).stdin(pty.slave.try_clone().unwrap());
    allot.stdout(pty.slave.try_clone().unwrap()).stderr(pty.slave.try_clone().unwrap());
    let mut child = allot.spawn().unwrap();
    let has_echo = || tcgetattr(&pty.slave).unwrap().local_flags.contains(LocalFlags::ECHO);
    wait_until("the echo is off", || !has_echo());
    let mut terminal = File::from(pty.master);
    terminal.write_all(b"hunter\n").unwrap();
    assert!(child.wait().unwrap().success() && has_echo());
    let mut shown = String::new();
    while !shown.contains("set secret db") {
        let mut bytes = [0; 256];
        let length = terminal.read(&mut bytes).unwrap();
        shown += &String::from_utf8_lossy(&bytes[..length]);
    }
    assert!(!shown.contains("hunter"), "{shown}");
    assert_eq!(cluster.allot(show("db=PW")).success().stdout, "[HUNTER]\n");
}

#[test]
fn a_failing_health_check_does_not_publish_a_value() {
    let cluster = Cluster::start();
    cluster.allot(["secret", "set", "db", &file(&cluster, "value", "the-hunter")]).success();
    let job = "name = 'db'\nkind = 'service'\nsecrets = ['db=PW']\ncommand = 'exec sleep 600'\n\
               [health]\ncommand = 'echo $PW; exit 3'\ninterval = '100ms'\nstart_period = '0s'";
    cluster.allot(["job", "run", &file(&cluster, "db.toml", job)]).success();
    wait_until("it has failed", || !cluster.tasks_in("failed").is_empty());
    let message = cluster.tasks_in("failed")[0]["message"].to_string();
    assert!(message.contains("exit status: 3") && !message.contains("hunter"), "{message}");
}
