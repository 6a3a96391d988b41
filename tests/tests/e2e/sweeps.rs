//! A sweep from start to end: `--detach`, `--indices`, `--again`, `allot cp` from every index, and
//! names that two owners share.

use std::path::Path;

use allot_tests::{Cluster, Finished, Secured};

/// Each index's file under `directory`, as `INDEX=CONTENT`.
fn collected(directory: &Path, file: &str) -> String {
    let entries = std::fs::read_dir(directory).unwrap().map(|it| it.unwrap().path());
    let of = |index: std::path::PathBuf| {
        let content = std::fs::read_to_string(index.join(file)).unwrap();
        format!("{}={}", index.file_name().unwrap().display(), content.trim())
    };
    let mut all: Vec<_> = entries.map(of).collect();
    all.sort();
    all.join(" ")
}

/// Indices 2 and 4 fail unless `word` is `mended`. Each of the others writes `word` to `out`.
fn sweep(cluster: &Cluster, flags: &str, word: &str) -> Finished {
    let script =
        format!("case {word}$ALLOT_TASK_INDEX in first[24]) exit 3;; esac; echo {word} > out");
    let flags = "run --name sweep --cpus 0.1 --mem 32".split(' ').chain(flags.split(' '));
    cluster.allot(flags.chain(["--", "sh", "-c", &script]))
}

#[test]
fn results_come_from_the_latest_run_and_from_the_runs_that_it_completes() {
    let cluster = Cluster::start();
    let collect = |to: &str| {
        let copy = cluster.allot(["cp", "sweep:out", to]);
        (copy.code(), collected(&cluster.scratch().join(to), "out"), copy.stderr)
    };
    let ended = || {
        cluster.wait_until("the job has ended", || {
            cluster.json(["job", "status", "sweep"])["runs"][0]["ended_at"].is_string()
        });
    };

    let first = sweep(&cluster, "-n 5", "first").failure();
    assert!(first.stderr.contains("add --indices 2,4"), "{}", first.stderr);
    let (code, files, said) = collect("a");
    assert_eq!((code, &*files), (Some(1), "0=first 1=first 3=first"));
    assert!(said.contains("index 2,4: "), "{said}");

    sweep(&cluster, "--indices 4", "mended").success();
    assert_eq!(sweep(&cluster, "--detach --indices 2", "detached").success().stdout, "sweep\n");
    ended();
    let (code, files, _) = collect("b");
    assert_eq!((code, &*files), (Some(0), "0=first 1=first 2=detached 3=first 4=mended"));

    // A whole run leaves out the results before it, also those of higher indices.
    sweep(&cluster, "--detach -n 2", "second").success();
    ended();
    assert_eq!(collect("c").1, "0=second 1=second");

    let shown = cluster.allot(["job", "show", "sweep"]).success().stdout;
    std::fs::write(cluster.scratch().join("sweep.toml"), shown).unwrap();
    let done = cluster.allot(["job", "run", "sweep.toml"]).success();
    assert!(done.stdout.contains("--again"), "{}", done.stdout);
    cluster.allot(["job", "run", "sweep.toml", "--again", "--wait"]).success();
    assert_eq!(cluster.json(["job", "status", "sweep"])["runs"][0]["number"], 3);

    // The old results are not passed off as those of a run that cannot start.
    cluster.allot(["run", "--detach", "--name", "sweep", "--cpus", "64", "--", "true"]).success();
    let job = cluster.wait_for("it is known to be stuck", || {
        Some(cluster.json(["job", "status", "sweep"])).filter(|it| it["state"] == "unschedulable")
    });
    assert!(job["waiting_because"].as_str().unwrap().contains("cpus"), "{job}");
    assert!(cluster.allot(["cp", "sweep:out", "d"]).failure().stderr.contains("--run 3"));

    // Following the remedy replaces it. The job has succeeded only once every index has.
    sweep(&cluster, "--detach -n 5", "first").success();
    ended();
    for (indices, state) in [("0", "failed"), ("2", "failed"), ("4", "succeeded")] {
        sweep(&cluster, &format!("--detach --indices {indices}"), "mended").success();
        ended();
        assert_eq!(cluster.json(["job", "status", "sweep"])["state"], state);
    }
    let (code, files, said) = collect("e");
    assert_eq!((code, &*files), (Some(0), "0=mended 1=first 2=mended 3=first 4=mended"));
    assert!(said.contains("index 1,3: ran before"), "{said}");

    // A removed job's results are not mixed into those of a new one.
    cluster.allot(["job", "remove", "sweep", "--wait"]).success();
    sweep(&cluster, "--detach --indices 1", "new").success();
    ended();
    assert_eq!(collect("f").1, "1=new");
}

#[test]
fn a_copy_fails_if_results_are_void_or_were_never_made() {
    let cluster = Cluster::start();
    let submit = |first: &str| {
        let job = format!(
            "name = 'p'\nkind = 'batch'\n[steps.a]\ncommand = '{first}'\n\
             [steps.b]\ncommand = 'echo old > out'\n[on_failure]\ncommand = 'true'"
        );
        std::fs::write(cluster.scratch().join("p.toml"), job).unwrap();
        cluster.allot(["job", "run", "p.toml", "--wait"])
    };
    submit("true").success();
    submit("false").failure();
    assert!(cluster.allot(["cp", "p:out", "all"]).failure().stderr.contains("b 0: not started"));
    cluster.allot(["cp", "p:out", "one", "--step", "b"]).failure();
    assert!(!cluster.scratch().join("all/b").exists() && !cluster.scratch().join("one").exists());
    let replaced = cluster.allot(["run", "--detach", "--name", "p", "--", "true"]).failure();
    assert!(replaced.stderr.contains("would lose its `steps`"), "{replaced}");

    let script = "touch out; echo started; exec sleep 600";
    let run =
        cluster.spawn(["run", "--name", "r", "-n", "3", "--cpus", "4", "--", "sh", "-c", script]);
    run.wait_for_output("started");
    run.signal(nix::sys::signal::Signal::SIGINT);
    run.wait();
    let copy = cluster.allot(["cp", "r:out", "cut"]).failure();
    assert!(copy.stderr.contains("index 1-2: not started"), "{copy}");
    assert!(copy.stderr.contains("index 0: did not succeed"), "{copy}");
}

#[test]
fn two_owners_each_have_their_own_job_of_one_name() {
    let mut cluster = Secured::start(1);
    cluster.add_agent(&cluster.token("n1 --kind agent"), &["--mix-principals"]);
    let [alice, bob, carol] =
        ["alice", "bob", "carol"].map(|it| cluster.token(&format!("{it} --kind framework")));
    for (token, word) in [(&alice, "hers"), (&bob, "his")] {
        let job = format!(
            "name = 'sweep'\nkind = 'batch'\nenv.WORD = '{word}'\ncommand = 'echo $WORD | tee out'"
        );
        std::fs::write(cluster.scratch().join("sweep.toml"), job).unwrap();
        cluster.allot(token, "job run sweep.toml --wait").success();
    }
    for (token, word) in [(&alice, "hers\n"), (&bob, "his\n")] {
        assert_eq!(cluster.allot(token, "job logs sweep").success().stdout, word);
        cluster.allot(token, "cp sweep:out .").success();
        assert_eq!(std::fs::read_to_string(cluster.scratch().join("out")).unwrap(), word);
    }
    assert!(cluster.allot(&alice, "job show sweep").success().stdout.contains("hers"));
    let seen = cluster.allot(&bob, "job show alice/sweep").success().stdout;
    assert!(seen.contains("WORD = \"(hidden)\""), "{seen}");
    assert!(
        cluster
            .allot(&carol, "job status sweep")
            .failure()
            .stderr
            .contains("alice/sweep, bob/sweep")
    );
    cluster.admin("job remove sweep").failure();
    cluster.allot(&bob, "job remove alice/sweep").failure();
    cluster.allot(&bob, "job run sweep.toml --owner alice").failure();
    cluster.allot(&bob, "cp alice/sweep:out stolen").failure();

    cluster.restart_master(0);
    cluster.allot(&bob, "job remove sweep --wait").success();
    assert_eq!(cluster.allot(&carol, "job status sweep --json").json()["owner"], "alice");
    cluster.admin("job run sweep.toml --owner alice").success();
    assert!(cluster.allot(&alice, "job show sweep").success().stdout.contains("\"his\""));
}
