//! `allot queue`, the filters of `allot tasks`, tables on a narrow terminal, and hints for mistakes.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use allot_tests::{Cluster, Secured, Site, binary, wait_for};
use serde_json::{Value, json};

use crate::terminal::Window;

/// These fields of each item of a listing.
fn fields(listing: &Value, names: &[&str]) -> Value {
    let of = |item: &Value| Value::from_iter(names.iter().map(|&name| item[name].clone()));
    listing.as_array().unwrap().iter().map(of).collect()
}

#[test]
fn the_queue_says_what_waits_and_why_and_every_listing_fits_80_columns() {
    let cluster = Cluster::with_agent(&["--resources", "cpus:2;mem:8GiB;gpus:{a,b}"]);
    let allot = |line: &str| cluster.allot(line.split(' ')).success().stdout;
    let narrow = |line: &str| {
        let mut command = cluster.command("allot");
        cluster.start(command.env("COLUMNS", "80").args(line.split(' '))).wait().success().stdout
    };
    cluster.allot("run --name early -- false".split(' ')).failure();
    allot("run --detach --name sweep -n 3 --time-limit 1-12:00:00 -- sleep 600");
    cluster.wait_until("two tasks run", || cluster.tasks_in("running").len() == 2);
    let _huge = cluster.spawn("run --name huge --gpus 8 -- true".split(' '));

    let expected =
        json!([["sweep", "batch", "running", 2, 1], ["huge", "run", "unschedulable", 0, 1]]);
    let queue = cluster.wait_for("both are explained", || {
        let queue = cluster.json(["queue", "--mine"]);
        let rows = fields(&queue, &["name", "kind", "state", "running", "waiting"]);
        (rows == expected && queue[0]["reason"].as_str()?.contains("busy")).then_some(queue)
    });
    let reason = queue[1]["reason"].as_str().unwrap();
    assert!(reason.to_lowercase().contains("gpu"), "{reason}");
    assert!(allot("queue").contains(reason) && narrow("queue --wide").contains(reason));
    let table = narrow("queue");
    assert!(
        table.contains("waiting for its turn") && table.contains("needs 8 gpus, at most 2"),
        "{table}"
    );

    let ids = |filters: &str| fields(&cluster.json(filters.split(' ')), &["job", "state"]);
    assert_eq!(ids("tasks --state failed,lost"), json!([["early", "failed"]]));
    assert_eq!(ids("tasks --job sweep"), json!([["sweep", "running"], ["sweep", "running"]]));
    assert_eq!(ids("tasks --job early --state running"), json!([]));

    for listing in [
        "queue",
        "tasks",
        "agents",
        "frameworks",
        "offers",
        "roles",
        "history",
        "usage",
        "job list",
        "top --interval=100ms",
    ] {
        let table = narrow(listing);
        assert!(table.lines().next().unwrap().contains("GPU"), "{listing}:\n{table}");
        // Below its table, `agents` has sentences.
        let mut rows = table.lines().take_while(|line| !line.is_empty());
        assert!(rows.all(|line| line.chars().count() <= 80), "{listing}:\n{table}");
    }
    let table = narrow("tasks");
    for task in cluster.list(["tasks"]) {
        assert!(table.contains(&format!("\n{} ", task["id"].as_str().unwrap())), "{table}");
    }
    assert!(!table.contains("THROTTLED"), "{table}");
    assert!(allot("tasks").contains("THROTTLED") && narrow("tasks --wide").contains("THROTTLED"));

    let variables = [("ALLOT_MASTER", &*cluster.address()), ("COLUMNS", "")];
    let program = binary("allot");
    Window::open_at(&cluster, program.to_str().unwrap(), &["history"], &variables)
        .expect("(--wide shows");
}

#[test]
fn a_plain_name_means_the_callers_own_job() {
    let mut cluster = Secured::start(1);
    cluster.add_agent(&cluster.token("n1 --kind agent"), &["--mix-principals"]);
    let [alice, bob, carol] =
        ["alice", "bob", "carol"].map(|it| cluster.token(&format!("{it} --kind framework")));
    let list = |token: &str, line: &str, names: &[&str]| {
        fields(&cluster.allot(token, &format!("{line} --json")).json(), names)
    };
    cluster.allot(&alice, "run --detach --name sweep -- echo hers").success();
    cluster.allot(&bob, "run --detach --name sweep --cpus 64 -- true").success();
    let _run = cluster.spawn(&carol, "run --name idle -- sleep 600");
    wait_for("one has ended, one is stuck and one runs", || {
        let rows = list(&alice, "queue", &["owner", "name", "state"]);
        let expected = json!([["carol", "idle", "running"], ["bob", "sweep", "unschedulable"]]);
        (rows == expected).then_some(())
    });
    assert_eq!(list(&alice, "queue --mine", &["name"]), json!([]));
    assert_eq!(list(&bob, "queue --mine", &["name"]), json!([["sweep"]]));
    assert_eq!(list(&carol, "queue --mine", &["name"]), json!([["idle"]]));

    assert_eq!(list(&alice, "tasks --job sweep", &["principal"]), json!([["alice"]]));
    assert_eq!(list(&bob, "tasks --job sweep", &["principal"]), json!([]));
    assert_eq!(list(&bob, "tasks --job alice/sweep", &["principal"]), json!([["alice"]]));

    for (token, name) in [(&bob, "sweep"), (&alice, "bob/sweep")] {
        let said = cluster.allot(token, &format!("explain {name}")).success().stdout;
        assert!(said.starts_with("sweep is unschedulable"), "{said}");
    }
    assert!(cluster.allot(&carol, "explain sweep").failure().stderr.contains("bob/sweep"));
    assert_eq!(cluster.allot(&alice, "logs sweep").success().stdout, "hers\n");
    assert_eq!(cluster.admin("logs alice/sweep").success().stdout, "hers\n");
    assert!(cluster.allot(&bob, "logs sweep").failure().stderr.contains("no task of sweep"));

    assert_eq!(list(&bob, "history --job sweep", &["principal"]), json!([]));
    assert_eq!(list(&carol, "history --job sweep", &["principal"]), json!([["alice"]]));
    let none = cluster.allot(&bob, "tasks --job nope").success().stderr;
    assert!(none.contains("No job or run named nope"), "{none}");

    for (token, word) in [(&alice, "hers"), (&bob, "his")] {
        cluster.allot(token, &format!("run --detach --name same -- echo {word}")).success();
    }
    for (token, word) in [(&alice, "hers\n"), (&bob, "his\n")] {
        let name = wait_for("its task has finished", || {
            let names = list(token, "tasks --job same --state finished", &["name"]);
            names[0][0].as_str().map(String::from)
        });
        assert_eq!(cluster.allot(token, &format!("logs {name}")).success().stdout, word);
    }

    let file = cluster.scratch().join("dep.toml");
    fs::write(&file, "name = 'dep'\nkind = 'batch'\nafter = ['sweep']\ncommand = 'true'").unwrap();
    cluster.allot(&bob, &format!("job run {}", file.display())).success();
    let said = cluster.allot(&bob, "explain dep").success().stdout;
    assert!(said.contains("sweep is unschedulable") && !said.contains("for nothing"), "{said}");
    fs::write(&file, "name = 'vast'\nkind = 'batch'\ncpus = 64\ncommand = 'true'").unwrap();
    let said = cluster.allot(&bob, &format!("job plan {}", file.display())).success().stdout;
    assert!(said.contains("It cannot start until something is changed"), "{said}");
}

#[test]
fn a_mistake_in_a_script_is_named_once_before_the_job_is_submitted() {
    let cluster = Cluster::with_master(&[]);
    let steps = "name = 'steps'\nkind = 'batch'\ntime_limit = 01:30:00\n\
                 [steps.a]\ncommand = 'python3 train.py a'\n[steps.b]\ncommand = 'python3 train.py b'";
    for (name, text) in [
        ("train.py", "print(1)\n"),
        ("job.sh", "#!/bin/sh\r\n#SBATCH --gres=gpu:1\r\n"),
        ("steps.toml", steps),
        ("job.yaml", "name: web\n"),
    ] {
        fs::write(cluster.scratch().join(name), text).unwrap();
    }
    fs::set_permissions(cluster.scratch().join("job.sh"), fs::Permissions::from_mode(0o755))
        .unwrap();
    for (line, hints) in [
        ("run --detach -- python3 train.py", &["add --file train.py"][..]),
        ("run --detach --file train.py -- python3 train.py", &[]),
        ("run --detach -- ./job.sh", &["(CRLF)", "use --gpus for --gres"]),
        ("job run steps.toml", &["add \"train.py\" to `files`", "the cluster has no agents"]),
    ] {
        let said = cluster.allot(line.split(' ')).success().stderr;
        assert_eq!(said.matches("warning: ").count(), hints.len(), "{line}: {said}");
        assert!(hints.iter().all(|it| said.contains(it)), "{line}: {said}");
    }
    assert!(cluster.allot(["job", "show", "steps"]).success().stdout.contains("1h 30m"));
    assert!(cluster.allot(["job", "run", "job.yaml"]).failure().stderr.contains("looks like YAML"));
}

#[test]
fn the_help_has_groups_and_other_tools_words_get_ours() {
    let site = Site::new();
    for flag in ["--help", "-h", "help"] {
        let help = site.run("allot", [flag]).success().stdout;
        assert!(
            help.contains("\nSee your work:\n  queue  ") && help.contains("--master"),
            "{help}"
        );
    }
    for (line, code, hint) in [
        ("nodes", 2, "`allot agents`"),
        ("job cancel web", 2, "`allot job stop NAME`"),
        ("run --array=0-9 -- true", 125, "-n COUNT or --indices"),
        ("run --time-limit 1:30 -- true", 125, "write 1m30s or 1h30m"),
    ] {
        let refused = site.run("allot", line.split(' '));
        assert!(refused.code() == Some(code) && refused.stderr.contains(hint), "{refused}");
    }
}
