//! Other users of the machine, where no token says who is calling or who answers.

use std::fs;
use std::os::unix::fs::{chown, lchown, symlink};
use std::os::unix::process::CommandExt;
use std::process::Command;

use allot_tests::mesos::{get, task};
use allot_tests::{Cluster, Finished, Process, ReservedPort, Secured, Site, wait_for, wait_until};
use nix::sched::{CloneFlags, unshare};
use serde_json::json;

use crate::mesos_agent::{Executor, LISTEN};
use crate::mesos_scheduler::subscribe;

const ALICE: u32 = 64001;
const BOB: u32 = 64002;
const NOBODY: u32 = 65534;
const CURL: [&str; 6] = ["-q", "-s", "--noproxy", "*", "-w", " status=%{http_code}"];

#[track_caller]
fn curl_as(site: &Site, uid: u32, args: &[&str]) -> String {
    site.start(Command::new("curl").args(CURL).args(args).uid(uid).gid(uid)).wait().success().stdout
}

#[track_caller]
fn has(text: &str, wanted: &[&str]) {
    assert!(wanted.iter().all(|it| text.contains(it)), "no {wanted:?} in {text}");
}

fn allot_as(site: &Site, uid: u32, master: &str, command: &str) -> Finished {
    site.start(site.command_as(uid, "allot").args(["--master", master]).args(command.split(' ')))
        .wait()
}

fn daemon_as(site: &Site, uid: u32, program: &str, name: &str, flags: &[&str]) -> Process {
    let dir = site.root().join(name);
    fs::create_dir_all(&dir).unwrap();
    chown(&dir, Some(uid), Some(uid)).unwrap();
    site.start(site.command_as(uid, program).arg("--data-dir").arg(dir).args(flags))
}

#[test]
fn a_local_run_has_no_tcp_socket() {
    let site = Site::new();
    let script = "echo up; until [ -e done ]; do sleep 0.05; done";
    let run = site.start(site.command("allot").args(["run", "--local", "--", "sh", "-c", script]));
    run.wait_for_output("up\n");
    let table = |name| fs::read_to_string(format!("/proc/net/{name}")).unwrap_or_default();
    let tables = table("tcp") + &table("tcp6");
    let inodes = tables.lines().filter_map(|line| line.split_whitespace().nth(9));
    let sockets: Vec<_> = inodes.map(|inode| format!("socket:[{inode}]")).collect();
    let files = fs::read_dir(format!("/proc/{}/fd", run.pid())).unwrap().flatten();
    let links: Vec<_> = files.filter_map(|it| fs::read_link(it.path()).ok()).collect();
    assert!(!links.is_empty());
    assert!(!links.iter().any(|link| sockets.contains(&link.display().to_string())), "{links:?}");
    fs::write(site.scratch().join("done"), "").unwrap();
    run.wait().success();
}

#[test]
fn a_list_of_users_that_cannot_work_is_refused() {
    let site = Site::new();
    for (flags, message) in [
        ("--allow-users no-such-user", "no such user"),
        ("--allow-users root --insecure", "would keep nobody out"),
    ] {
        let flags =
            ["--data-dir", "d", "--listen", "127.0.0.1:0"].into_iter().chain(flags.split(' '));
        has(&site.run("allot-master", flags).failure().stderr, &[message]);
    }
}

#[test]
#[ignore = "needs root, to be other users, and curl"]
fn dev_serves_its_own_user_root_and_those_allowed_on_every_protocol() {
    let (site, port) = (Site::new(), ReservedPort::reserve());
    let master = port.address().to_string();
    let flags = ["dev", "--listen", &master, "--allow-users", &BOB.to_string()];
    let dev = site.start(site.command("allot").args(flags));
    dev.wait_for_output("is listening");
    assert_eq!(allot_as(&site, BOB, &master, "run -- id -u").success().stdout, "0\n");
    let refused = allot_as(&site, ALICE, &master, "run -- id -u").failure();
    has(&refused.stderr, &["--allow-users 64001"]);
    has(&allot_as(&site, NOBODY, &master, "status").failure().stderr, &["--allow-users 65534"]);

    let pid = get(&format!("{master}/slaves")).json()["slaves"][0]["pid"].take();
    let agent = pid.as_str().unwrap().split_once('@').unwrap().1;
    let call = r#"{"type": "GET_STATE"}"#;
    for args in [
        &[&*format!("{master}/ui")][..],
        &[&format!("{master}/state")],
        &[&format!("{master}/api/v1"), "-H", "content-type: application/json", "-d", call],
        &[&format!("{agent}/state")],
        &[&format!("{agent}/files/debug")],
    ] {
        has(&curl_as(&site, ALICE, args), &["--allow-users 64001", "status=403"]);
        has(&curl_as(&site, BOB, &[args, &["-L"]].concat()), &["status=200"]);
    }
    for url in ["health", "metrics"].map(|path| format!("{master}/{path}")) {
        has(&curl_as(&site, ALICE, &[&url]), &["status=200"]);
    }
    for url in ["health", "metrics/snapshot"].map(|path| format!("{agent}/{path}")) {
        has(&curl_as(&site, ALICE, &[&url]), &["status=200"]);
    }
    dev.signal(allot_tests::Signal::SIGINT);
    dev.wait();
}

#[test]
#[ignore = "needs root, to be other users"]
fn a_data_directory_that_a_stranger_has_made_first_is_not_used() {
    let site = Site::new();
    let (dir, link) = (site.tmp().join("dir"), site.tmp().join("link"));
    fs::create_dir(&dir).unwrap();
    symlink(site.scratch(), &link).unwrap();
    let port = ReservedPort::reserve();
    for (program, flag, path) in
        [("allot-master", "--listen", dir), ("allot-agent", "--master", link)]
    {
        lchown(&path, Some(ALICE), None).unwrap();
        let flags =
            ["--data-dir", &format!("{}/", path.display()), flag, &port.address().to_string()];
        has(&site.run(program, flags).failure().stderr, &["belongs to uid 64001"]);
        assert_eq!(fs::read_dir(path).unwrap().count(), 0);
    }
}

#[test]
#[ignore = "needs root, to be other users"]
fn an_insecure_master_serves_everyone() {
    let cluster = Cluster::with_master(&["--insecure"]);
    allot_as(&cluster, ALICE, &cluster.address(), "status").success();
}

#[test]
#[ignore = "needs root, to be other users, and user namespaces"]
fn a_strangers_master_is_neither_obeyed_nor_trusted_until_it_is_named() {
    let (site, port) = (Site::new(), ReservedPort::reserve());
    let address = port.address().to_string();
    let master =
        daemon_as(&site, ALICE, "allot-master", "m", &["--listen", &address, "--allow-users", "*"]);
    master.wait_for_output("listening on");
    for uid in [0, BOB] {
        has(&allot_as(&site, uid, &address, "status").failure().stderr, &["--master-user 64001"]);
    }
    let flags = ["--master", &address, "--isolation", "none"];
    let agent = daemon_as(&site, BOB, "allot-agent", "a", &flags);
    agent.wait_for_output("--master-user 64001");
    assert_eq!(allot_as(&site, ALICE, &address, "agents --json").json(), json!([]));
    drop(agent);

    let flags = [&flags[..], &["--master-user", "64001"]].concat();
    let agent = daemon_as(&site, BOB, "allot-agent", "a", &flags);
    agent.wait_for_output("registered with the master");
    // A task that sees no other user's id still reaches its own cluster, and only thanks to its agent.
    let allot = site.public_copy("allot");
    let status =
        format!("unshare --map-current-user {} --master {address} status", allot.display());
    let run = format!("--master-user 64001 run --mem 256 --cwd / -- {status}");
    allot_as(&site, BOB, &address, &run).success();
    let alone = run.replace("-- ", "-- env -u ALLOT_MASTER_USER ");
    has(&allot_as(&site, BOB, &address, &alone).failure().stderr, &["outside this user namespace"]);
}

#[test]
#[ignore = "needs root, to be other users, and curl"]
fn an_executor_is_known_by_its_processes_or_its_secret_and_not_by_its_user() {
    let cluster = Cluster::with_agent(&LISTEN);
    let mut f = subscribe(&cluster, json!({}));
    let e = Executor::launch(&cluster, &mut f);
    let _events = e.begin();
    let beat = e.envelope("HEARTBEAT", json!(null)).to_string();
    let args = [&*e.url, "-H", "content-type: application/json", "-d", &beat];
    let bearer =
        format!("authorization: Bearer {}", e.variables["MESOS_EXECUTOR_AUTHENTICATION_TOKEN"]);
    for uid in [NOBODY, ALICE] {
        has(&curl_as(&cluster, uid, &args), &["status=401", "own processes"]);
        has(&curl_as(&cluster, uid, &[&args[..], &["-H", &bearer]].concat()), &["status=202"]);
    }

    // In a session of its own, as a wrapper script may start it.
    let curl = format!("setsid -w curl '{}' '{}'", CURL.join("' '"), args.join("' '"));
    let (sandbox, answer) = (&e.variables["MESOS_SANDBOX"], |it| fs::read_to_string(it).ok());
    fs::write(format!("{sandbox}/draft"), format!("{curl} > new; mv new answer")).unwrap();
    fs::rename(format!("{sandbox}/draft"), format!("{sandbox}/script")).unwrap();
    has(&wait_for("it has called", || answer(format!("{sandbox}/answer"))), &["status=202"]);

    let offer = f.offer();
    f.launch(&offer, &[task(&offer, "other", (0.5, 64.0), &format!("{curl} | grep status=401"))]);
    f.until("other", "TASK_FINISHED");
}

#[test]
#[ignore = "needs root, for a network namespace, with ip and curl"]
fn an_agents_port_takes_a_token_only_over_loopback_and_never_trusts_a_task_user() {
    // Only this thread and its children.
    unshare(CloneFlags::CLONE_NEWNET).unwrap();
    let script = "ip link set lo up; for n in 1 2; do ip addr add 192.0.2.$n dev lo; done";
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success());
    let mut cluster = Secured::start(1);
    let agents = cluster.token("--kind agent agents");
    cluster.add_agent(&agents, &["--mesos-listen", "0.0.0.0:5051", "--task-users", "nobody,root"]);
    let bearer = format!("authorization: Bearer {}", cluster.token("--kind read-only monitor"));
    let curl = |args: &[&str]| curl_as(&cluster, 0, &[&["-i"], args].concat());
    wait_until("it is served", || curl(&["127.0.0.1:5051/state", "-H", &bearer]).contains("=200"));
    has(&curl(&["127.0.0.1:5051/state"]), &["status=401", "www-authenticate"]);

    for from in ["192.0.2.1", "192.0.2.2"] {
        let args = ["--interface", from, "192.0.2.1:5051/state"];
        has(&curl(&[&args[..], &["-H", &bearer]].concat()), &["status=403", "Revoke the token"]);
        assert!(!curl(&args).contains("www-authenticate"));
    }
    let afar = |path| curl(&["--interface", "192.0.2.2", "-d", "{}", path, "-H", &bearer]);
    has(&afar("192.0.2.1:5051/api/v1/executor"), &["status=403", "no TLS"]);
}
