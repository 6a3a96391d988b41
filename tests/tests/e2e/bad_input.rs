//! Mistakes that people make. Each gets one line that names it, and harms no daemon.
//!
//! The harness fails any test in which a program panics.

use std::fs;

use allot_tests::{Cluster, Finished, ReservedPort, Signal, Site};

/// Asserts the exit code, and one line of error that holds each of `words`.
#[track_caller]
fn assert_refused(finished: Finished, code: i32, words: &[&str]) {
    assert_eq!(finished.code(), Some(code), "{finished}");
    assert!(finished.stdout.is_empty(), "{finished}");
    assert!(finished.stderr.starts_with("error: "), "{finished}");
    assert_eq!(finished.stderr.lines().count(), 1, "{finished}");
    for word in words {
        assert!(finished.stderr.contains(word), "no {word:?} in {finished}");
    }
}

/// Runs a command line whose words hold no space.
fn run(cluster: &Cluster, line: &str) -> Finished {
    let mut words = line.split(' ');
    cluster.start(cluster.command(words.next().unwrap()).args(words)).wait()
}

#[test]
fn a_missing_program() {
    let cluster = Cluster::start();
    let finished = run(&cluster, "allot run --quiet -- no-such-program");
    assert_eq!((finished.code(), finished.stderr.lines().count()), (Some(127), 1), "{finished}");
    assert!(finished.stderr.contains("no-such-program"), "{finished}");
    run(&cluster, "allot run -- true").success();
}

#[test]
fn amounts_and_durations_that_mean_nothing() {
    let cluster = Cluster::with_master(&[]);
    for (line, code, words) in [
        ("allot run --cpus -1 -- true", 125, ["--cpus", "negative"]),
        ("allot run --cpus NaN -- true", 125, ["\"NaN\"", "expected a number"]),
        ("allot run --mem -1g -- true", 125, ["--mem", "negative"]),
        ("allot run --mem 1073741824 -- true", 125, ["--mem", "probably bytes"]),
        ("allot-agent --resources cpus:-1", 2, ["--resources", "negative"]),
        ("allot-agent --resources cpus:NaN", 2, ["\"NaN\"", "expected a number"]),
        ("allot-agent --max-processes 0", 2, ["--max-processes", "above zero"]),
        ("allot-master --offer-lease 0s", 2, ["--offer-lease", "at least 1ms"]),
        ("allot-master --offer-lease -1s", 2, ["--offer-lease", "negative"]),
        ("allot-master --lost-after 10", 2, ["--lost-after", "write 10s"]),
        ("allot-master --lost-after 10s", 2, ["--lost-after (10s)", "--agent-timeout (1m)"]),
        ("allot-master", 2, ["--data-dir", "ALLOT_DATA_DIR"]),
        ("allot stauts", 2, ["stauts", "'status'"]),
    ] {
        assert_refused(run(&cluster, line), code, &words);
    }
}

#[test]
fn an_id_that_climbs_out_of_its_directory() {
    let cluster = Cluster::start();
    for (line, code) in [
        ("allot run --name ../x -- true", 125),
        ("allot run --role ../x -- true", 125),
        ("allot kill ../x", 2),
        ("allot framework teardown ../x", 2),
        ("allot logs ../x", 1),
        ("allot tasks ../x", 1),
        ("allot-agent --hostname ../x", 2),
    ] {
        assert_refused(run(&cluster, line), code, &["../x"]);
    }
    assert_eq!(cluster.json(["status"])["connected_agents"], 1);
}

#[test]
fn a_bad_configuration_file_or_variable() {
    let site = Site::new();
    fs::write(site.scratch().join("a.toml"), "data-dir = 'd'\nlog-levle = 'info'\n").unwrap();
    let exposed = ["--data-dir=d", "--listen=0.0.0.0:0", "--check"];
    assert_refused(site.run("allot-master", exposed), 2, &["--insecure"]);
    for program in ["allot-master", "allot-agent"] {
        let words = ["a.toml, line 2", "unknown key \"log-levle\"", "did you mean \"log-level\""];
        assert_refused(site.run(program, ["--config", "a.toml", "--check"]), 2, &words);
        assert_refused(site.run(program, ["--config", "b.toml"]), 2, &["cannot read", "b.toml"]);
        let finished = site.start(site.command(program).env("ALLOT_LOG_LEVEL", "loud")).wait();
        assert_refused(finished, 2, &["ALLOT_LOG_LEVEL", "loud", "debug"]);
    }
}

#[test]
fn an_unreachable_master() {
    let (site, nobody) = (Site::new(), ReservedPort::reserve());
    let address = nobody.address().to_string();
    for (command, code) in [("status", 1), ("logs x", 1), ("kill x", 1), ("run -- true", 125)] {
        let args = ["--master", &address].into_iter().chain(command.split(' '));
        assert_refused(site.run("allot", args), code, &["cannot reach a master", &address]);
    }
}

#[test]
fn a_data_directory_or_a_port_in_use() {
    let cluster = Cluster::start();
    for (line, words) in [
        ("allot-master --listen 127.0.0.1:0 --data-dir ../master".into(), ["master", "in use"]),
        ("allot-agent --isolation none --data-dir ../agent-0".into(), ["agent-0", "in use"]),
        (
            format!("allot-master --data-dir new --listen {}", cluster.address()),
            ["--listen", "in use"],
        ),
    ] {
        assert_refused(run(&cluster, &line), 1, &words);
    }
    run(&cluster, "allot run -- true").success();
}

#[test]
fn a_data_directory_of_a_newer_format() {
    let mut cluster = Cluster::start();
    cluster.agents[0].daemon.stop(Signal::SIGTERM).success();
    cluster.master.stop(Signal::SIGTERM).success();
    for (daemon, kind) in [(&cluster.master, "master"), (&cluster.agents[0].daemon, "agent")] {
        let (marker, newer) = (daemon.data_dir().join("state/format"), format!("{kind} 999\n"));
        fs::write(&marker, &newer).unwrap();
        assert_refused(cluster.start(&mut daemon.command()).wait(), 1, &["version 999", "newer"]);
        assert_eq!(fs::read_to_string(marker).unwrap(), newer);
    }
}

#[test]
fn an_address_beyond_loopback_without_insecure() {
    let site = Site::new();
    let args = ["--data-dir", "master", "--listen", "0.0.0.0:0"];
    assert_refused(site.run("allot-master", args), 2, &["no authentication", "--insecure"]);
    assert_refused(site.run("allot", ["dev", "--listen", "0.0.0.0:0"]), 2, &["loopback"]);
}
