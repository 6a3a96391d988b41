//! The commands of `allot`, and the daemons' flags, variables and files.

use std::fs;
use std::path::Path;

use allot_sdk::{Demand, Event, Framework};
use allot_tests::{Cluster, Process, ReservedPort, Signal, Site, within_deadline};
use serde_json::json;

const GIB: u64 = 1 << 30;
const HELLO: [&str; 10] = [
    "-n",
    "20",
    "--cpus",
    "0.1",
    "--mem",
    "64MiB",
    "--",
    "sh",
    "-c",
    "echo hello from $ALLOT_TASK_INDEX",
];

fn assert_twenty_greetings(stdout: &str) {
    let index = |line: &str| line.split_once("hello from ").unwrap().1.parse().unwrap();
    let mut indexes: Vec<u32> = stdout.lines().map(index).collect();
    indexes.sort();
    assert_eq!(indexes, Vec::from_iter(0..20));
}

/// Starts tasks that run `first`, wait for [`release`], and then print `last`.
fn hold(cluster: &Cluster, flags: &str, first: &str) -> Process {
    let file = cluster.scratch().join("release");
    let script = format!("{first}; until [ -e {file:?} ]; do sleep 0.1; done; echo last");
    cluster.spawn(["run"].into_iter().chain(flags.split(' ')).chain(["--", "sh", "-c", &script]))
}

fn release(cluster: &Cluster) {
    fs::write(cluster.scratch().join("release"), "").unwrap();
}

fn running(cluster: &Cluster, count: usize) -> Vec<String> {
    let tasks = cluster.wait_for("the tasks run", || {
        Some(cluster.tasks_in("running")).filter(|tasks| tasks.len() == count)
    });
    tasks.iter().map(|task| task["id"].as_str().unwrap().into()).collect()
}

/// The lines of a table, with one space between cells.
fn table(cluster: &Cluster, args: &[&str]) -> Vec<String> {
    let stdout = cluster.allot(args).success().stdout;
    stdout.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

#[test]
fn the_readmes_job_runs_locally_and_leaves_nothing() {
    let site = Site::new();
    let run = site.run("allot", ["run", "--local"].iter().chain(&HELLO)).success();
    assert_twenty_greetings(&run.stdout);
    assert_eq!(fs::read_dir(site.tmp()).unwrap().count(), 0);
    allot_tests::wait_until("no process is left", || site.processes().is_empty());
}

#[test]
fn the_readmes_job_runs_on_separate_daemons() {
    let cluster = Cluster::start();
    assert_twenty_greetings(&cluster.allot(["run"].iter().chain(&HELLO)).success().stdout);
    assert_eq!(cluster.tasks_in("finished").len(), 20);
}

#[test]
fn fault_24_ten_tenths_fill_one_cpu_and_give_back_exactly_one() {
    let cluster = Cluster::with_agent(&["--resources", "cpus:1;mem:1GiB"]);
    let run = hold(&cluster, "-n 11 --cpus 0.1 --mem 1", ":");
    running(&cluster, 10);
    let status = cluster.json(["status"]);
    assert_eq!(status["capacity"]["used"], json!({"cpus": 1.0, "mem": 10 << 20}));
    assert_eq!(status["capacity"]["free"]["cpus"], 0.0);
    assert_eq!(status["waiting_tasks"], 1);

    release(&cluster);
    run.wait().success();
    let capacity = &cluster.json(["status"])["capacity"];
    assert_eq!(capacity["free"]["cpus"], 1.0);
    assert_eq!(capacity["free"], capacity["total"]);
}

#[test]
fn an_empty_cluster_has_zeros_and_empty_arrays() {
    let cluster = Cluster::with_master(&[]);
    let status = cluster.json(["status"]);
    assert_eq!(status["leader"], cluster.address());
    for part in ["total", "used", "overhead", "offered", "earmarked", "free"] {
        assert_eq!(status["capacity"][part], json!({"cpus": 0.0, "mem": 0}), "{part}");
    }
    for listing in ["agents", "frameworks", "offers", "queue", "roles", "tasks", "top"] {
        assert_eq!(cluster.json([listing]), json!([]));
        assert_eq!(table(&cluster, &[listing]).len(), 1, "only a header");
    }
}

#[test]
fn the_listings_agree_on_what_runs() {
    let resources = "cpus:4;mem:8GiB;disk:0;ports:[4000-4009];gpus:{a,b}";
    let cluster = Cluster::with_agent(&["--resources", resources, "--attributes", "rack:r1"]);
    cluster.allot(["run", "--name", "early", "--", "sh", "-c", "exit 3"]).failure();
    let _run = hold(&cluster, "--name web --role eng --cpus 1 --mem 4g --ports 1", ": \x1b[2J");
    let id = running(&cluster, 1).remove(0);
    let used = json!({"cpus": 1.0, "mem": 4 * GIB, "ports": 1});

    let total = json!({"cpus": 4.0, "mem": 8 * GIB, "ports": 10, "gpus": 2.0});
    assert_eq!(cluster.json(["status"])["capacity"]["total"], total);
    assert!(table(&cluster, &["status"]).contains(&"mem 8GiB 4GiB 0 0 0 4GiB".into()));

    let agent = &cluster.json(["agents"])[0];
    assert_eq!((&agent["resources"], &agent["capacity"]["used"]), (&total, &used));
    assert_eq!(agent["attributes"], json!({"rack": "r1"}));
    assert_eq!(agent["devices"], json!({"gpus": ["a", "b"]}));
    let row = &table(&cluster, &["agents", "--wide"])[1];
    assert!(
        row.starts_with(
            "agent-0 connected 1 1/4 4GiB/8GiB 0/2 - - - cpus:3;mem:4GiB;gpus:2 - rack:r1 - "
        ),
        "{row}"
    );
    assert!(row.contains(" none "), "{row}");

    let framework = &cluster.json(["frameworks"])[0];
    assert_eq!((&framework["name"], &framework["used"]), (&json!("web"), &used));
    assert_eq!(framework["share"], 0.5);
    let row = &table(&cluster, &["frameworks"])[1];
    assert!(row.starts_with("web connected eng 50.0% 1 4GiB 0 1 0 0 "), "{row}");

    let task = cluster.json(["tasks", &id[..5]]);
    assert_eq!((&task["resources"], &task["port_ranges"]), (&used, &json!([[4000, 4000]])));
    assert_eq!(task["options"]["backpressure"], "true");
    assert!(task["started_at"].is_string() && task["ended_at"].is_null());
    let live = cluster.list(["tasks", "--live"]);
    assert_eq!((live.len(), &live[0]["id"]), (1, &task["id"]));
    let early = cluster.list(["tasks", "--framework", "early"]);
    assert_eq!((early.len(), &early[0]["exit_code"]), (1, &json!(3)));

    let rows = table(&cluster, &["tasks"]);
    assert!(rows[1].contains(" failed 3 early agent-0 1 512MiB "), "{rows:?}");
    assert!(rows[1].ends_with(" sh -c 'exit 3'"), "{rows:?}");
    let detail = table(&cluster, &["tasks", &id]);
    assert!(detail.contains(&"Assigned ports:[4000]".into()), "{detail:?}");
    for text in [rows.concat(), detail.concat()] {
        assert!(text.contains(r"\u{1b}[2J") && !text.contains('\x1b'), "{text:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_offer_is_listed_and_never_counted_as_used() {
    let mut cluster = Cluster::with_master(&["--offer-lease", "1h"]);
    cluster.add_agent(&[]);
    let mut framework = Framework::builder("picky").connect(&cluster.address()).await.unwrap();
    let shape = "cpus:0.5;mem:1GiB".parse().unwrap();
    framework.declare(Demand::new("small".parse().unwrap(), shape, 2)).unwrap();
    let event = within_deadline("an offer", framework.wait_for_event()).await.unwrap();
    let Event::Offer(offer) = event else { panic!("{event:?}") };

    let amounts = json!({"cpus": 1.0, "mem": 2 * GIB});
    let listed = &cluster.json(["offers"])[0];
    assert_eq!((&listed["id"], &listed["resources"]), (&json!(offer.id().to_string()), &amounts));
    let row = &table(&cluster, &["offers"])[1];
    assert!(row.contains(" picky default agent-0 ") && row.ends_with("cpus:1;mem:2GiB"), "{row}");
    let capacity = &cluster.json(["status"])["capacity"];
    assert_eq!((&capacity["offered"], &capacity["used"]["cpus"]), (&amounts, &json!(0.0)));
}

#[test]
fn logs_shows_what_is_there_and_follows_to_the_end() {
    let cluster = Cluster::start();
    let run = hold(&cluster, "--quiet", "echo complaint >&2; echo first");
    let id = running(&cluster, 1).remove(0);
    let follower = cluster.spawn(["logs", "-f", &id]);
    follower.wait_for_output("first");
    follower.wait_for_output("complaint");
    let so_far = cluster.allot(["logs", &id]).success();
    assert_eq!((&*so_far.stdout, &*so_far.stderr), ("first\n", "complaint\n"));

    release(&cluster);
    assert_eq!(follower.wait().success().stdout, "first\nlast\n");
    run.wait().success();
    assert_eq!(cluster.allot(["logs", &id]).success().stdout, "first\nlast\n");
}

#[test]
fn kill_and_teardown_take_whole_names_and_end_the_tasks() {
    let cluster = Cluster::start();
    let run = hold(&cluster, "--name doomed -n 2", ":");
    let ids = running(&cluster, 2);
    cluster.allot(["kill", "doomed-"]).failure();
    cluster.allot(["framework", "teardown", "doom"]).failure();

    let partly = cluster.allot(["kill", "no-such-task", &ids[0]]).failure();
    assert!(partly.stderr.contains("no-such-task") && partly.stdout.contains(&ids[0]), "{partly}");
    cluster.wait_until("one task is killed", || cluster.tasks_in("killed").len() == 1);
    assert_eq!(cluster.json(["tasks", &ids[0]])["reason"], "killed_by_operator");
    assert_eq!(cluster.json(["tasks", &ids[1]])["state"], "running");

    cluster.allot(["framework", "teardown", "doomed"]).success();
    run.wait().failure();
    cluster.wait_until("the framework is gone", || cluster.list(["frameworks"]).is_empty());
    assert_eq!(cluster.tasks_in("killed").len(), 2);
    assert_eq!(cluster.task_processes(), [0; 0]);
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    let cluster = Cluster::start();
    cluster.allot(["run", "--name", "talker", "--", "echo", "words"]).success();
    for args in [&["status"][..], &["tasks", "--json"], &["logs", "talker"], &["--help"]] {
        let (_, writer) = std::io::pipe().unwrap();
        let output = cluster.command("allot").args(args).stdout(writer).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{args:?}: {output:?}");
    }
}

#[test]
fn the_master_flag_goes_anywhere_and_wins_over_the_variable() {
    let cluster = Cluster::with_master(&[]);
    let nobody = ReservedPort::reserve();
    let both = format!("{},{}", nobody.address(), cluster.address());
    for args in [["--master", &both, "status"], ["status", "--master", &both]] {
        let mut command = cluster.command("allot");
        command.env("ALLOT_MASTER", nobody.address().to_string()).args(args).arg("--json");
        assert_eq!(cluster.start(&mut command).wait().json()["leader"], cluster.address());
    }
}

#[test]
fn a_flag_wins_over_a_variable_and_a_variable_over_the_file() {
    let cluster = Cluster::with_master(&[]);
    let file = "\u{feff}data_dir = 'agent'\r\nisolation = 'none'\r\nhostname = 'file'\r\n\
                attributes = 'from:file'\r\n[resources]\r\ncpus = 1.5\r\n";
    fs::write(cluster.scratch().join("agent.toml"), file).unwrap();
    let mut command = cluster.command("allot-agent");
    command.env("ALLOT_CONFIG", "agent.toml").env("ALLOT_ATTRIBUTES", "from:variable");
    let _agent = cluster.start(command.env("ALLOT_HOSTNAME", "variable").arg("--hostname=flag"));

    let agent = cluster.wait_for("the agent joins", || cluster.list(["agents"]).pop());
    assert_eq!(agent["hostname"], "flag");
    assert_eq!(agent["attributes"]["from"], "variable");
    assert_eq!(agent["resources"]["cpus"], 1.5);
}

#[test]
fn the_example_files_are_valid_with_every_line_in_use() {
    let site = Site::new();
    let deploy = Path::new(env!("CARGO_MANIFEST_DIR")).join("../deploy");
    site.run("allot", ["init", "init", "--masters", "localhost:5050"]).success();
    for (program, name) in [("allot-master", "master.toml"), ("allot-agent", "agent.toml")] {
        let example = fs::read_to_string(deploy.join(name)).unwrap();
        let uncommented = example.replace("\n# ", "\n## ").replace("\n#", "\n");
        let uncommented = uncommented.replace("/etc/allot/registry-ca.pem", "init/ca.pem");
        for text in [&example, &uncommented] {
            fs::write(site.scratch().join(name), text).unwrap();
            site.run(program, ["--config", name, "--check"]).success();
        }
        let help = site.run(program, ["--help"]).success().stdout;
        let flags = help.lines().filter_map(|line| line.strip_prefix("      --"));
        let keys: Vec<_> = flags.filter_map(|flag| flag.split([' ', '[']).next()).collect();
        assert!(keys.contains(&"data-dir"), "{help}");
        for key in keys.into_iter().filter(|key| !["config", "check"].contains(key)) {
            assert!(uncommented.contains(&format!("\n{key} = ")), "{name} lacks {key}");
        }
    }
}

#[test]
fn the_daemons_stop_cleanly_on_a_signal_and_the_tasks_run_on() {
    let mut cluster = Cluster::start();
    let run = hold(&cluster, "--quiet", ":");
    running(&cluster, 1);
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        for daemon in [&mut cluster.agents[0].daemon, &mut cluster.master] {
            let log = daemon.stop(signal).success().stderr;
            assert!(log.contains(&format!("stopping on {signal}")), "{log}");
            assert!(!log.contains('\x1b'), "colour in a file: {log:?}");
        }
        cluster.restart_master();
        cluster.restart_agent(0);
    }
    release(&cluster);
    assert_eq!(run.wait().success().stdout, "last\n");
}

#[test]
fn dev_serves_its_agents_and_takes_everything_with_it() {
    let (site, port) = (Site::new(), ReservedPort::reserve());
    let address = port.address().to_string();
    let flags = ["dev", "--agents=3", "--resources=cpus:2;ports(eng):10", "--listen", &address];
    let dev = site.start(site.command("allot").args(flags));
    dev.wait_for_output("listening on");
    let agents = site.run("allot", ["agents", "--json", "--master", &address]).json();
    let ports: Vec<_> = agents.as_array().unwrap().iter().map(|a| &a["port_ranges"][0]).collect();
    assert_eq!(json!(ports), json!([[31000, 31332], [31333, 31665], [31666, 31998]]));

    let script = "echo started; sleep 600";
    let args = ["--master", &address, "run", "--cpus", "0.1", "--", "sh", "-c", script];
    let run = site.start(site.command("allot").args(args));
    run.wait_for_output("started\n");
    drop(run);
    dev.signal(Signal::SIGINT);
    dev.wait().success();
    allot_tests::wait_until("no process is left", || site.processes().is_empty());
    assert_eq!(fs::read_dir(site.tmp()).unwrap().count(), 0);
}

#[test]
fn every_command_has_help_with_an_example() {
    let site = Site::new();
    let commands = "run,dev,status,agents,frameworks,offers,roles,queue,tasks,explain,logs,kill,\
                    framework,role,role set,role remove,top,capacity,cp,reserve,unreserve,\
                    trace,trace export,\
                    events,revocation,agent,agent cordon,agent drain,agent activate,agent gone";
    for command in commands.split(',') {
        let help = site.run("allot", command.split(' ').chain(["--help"])).success().stdout;
        assert!(help.contains(&format!("Examples:\n  allot {command}")), "{help}");
    }
}
