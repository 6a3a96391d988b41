//! `/metrics` on real processes, and its agreement with the docs and the alert rules.

use std::collections::BTreeSet;
use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use allot_tests::{Cluster, DEADLINE};

use crate::run::{run, start};

const DOCS: &str = include_str!("../../../docs/operators/reference/metrics.md");
const RULES: &str = include_str!("../../../deploy/alerts.yml");

struct Page(String);

impl Page {
    fn of(cluster: &Cluster) -> Self {
        let mut stream = TcpStream::connect(cluster.address()).unwrap();
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        assert!(response.starts_with("HTTP/1.0 200"), "{response}");
        Self(response.split_once("\r\n\r\n").unwrap().1.into())
    }

    /// With `'` for `"`.
    #[track_caller]
    fn get(&self, series: &str) -> f64 {
        let start = series.replace('\'', "\"") + " ";
        let value = self.0.lines().find_map(|line| line.strip_prefix(&start));
        value.unwrap_or_else(|| panic!("no {series} in\n{}", self.0)).parse().unwrap()
    }

    #[track_caller]
    fn has(&self, expected: &[(&str, f64)]) {
        for &(series, value) in expected {
            assert_eq!(self.get(series), value, "{series}");
        }
    }
}

fn words<'a>(text: &'a str, prefix: &str) -> BTreeSet<&'a str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.filter(|word| word.starts_with(prefix) && word.len() > prefix.len()).collect()
}

/// Calls `look` while a task runs and another waits, so that every metric has a series.
fn with_a_busy_page(look: impl FnOnce(&Cluster, Page)) {
    let cluster = Cluster::with_agent(&["--resources", "cpus:0.04;mem:1GiB"]);
    let _run = start(&cluster, &["-n", "2", "--role", "eng/web"], "sleep 600");
    cluster.wait_until("a task runs", || cluster.tasks_in("running").len() == 1);
    look(&cluster, Page::of(&cluster));
}

#[test]
fn the_figures_follow_a_queue_a_revocation_and_an_agent_that_goes() {
    let mut cluster = Cluster::with_master(&["--revoke-after=400ms", "--min-runtime=1ms"]);
    cluster.add_agent(&["--resources", "cpus:0.08;mem:1GiB"]);
    let hog = start(&cluster, &["-n", "5", "--name", "hog", "--role", "eng/web"], "sleep 600");
    cluster.wait_until("two tasks run", || cluster.tasks_in("running").len() == 2);
    let page = Page::of(&cluster);
    page.has(&[
        ("allot_waiting_tasks{role='eng'}", 3.0),
        ("allot_framework_waiting_tasks{framework='hog',role='eng/web'}", 3.0),
        ("allot_share{role='eng/web'}", 1.0),
        ("allot_fair_share_gap{role='eng/web'}", 0.0),
        ("allot_capacity{resource='cpus',state='used'}", 0.08),
        ("allot_capacity{resource='mem',state='free'}", f64::from(960 << 20)),
        ("allot_utilisation{resource='mem'}", 0.0625),
        ("allot_idle_while_wanted{resource='cpus'}", 0.0),
        ("allot_idle_while_wanted{resource='mem'}", f64::from(96 << 20)),
        ("allot_tasks_launched_total", 2.0),
        ("allot_wait_seconds_count{role='eng/web'}", 2.0),
        ("allot_start_seconds_count", 2.0),
        ("allot_agents{state='active'}", 1.0),
        ("allot_agent_live_tasks{agent='agent-0'}", 2.0),
        ("allot_agent_used{agent='agent-0',resource='cpus'}", 0.08),
    ]);
    for series in [
        "allot_oldest_wait_seconds{role='eng'}",
        "allot_offers_ended_total{framework='hog',end='accepted'}",
        "allot_allocation_seconds_sum",
        "allot_commit_seconds_sum",
    ] {
        assert!(page.get(series) > 0.0, "{series}");
    }

    run(&cluster, &["--role", "ops", "--name", "brief"], "true").success();
    let page = Page::of(&cluster);
    page.has(&[
        ("allot_tasks_revoked_total{reason='fair_share'}", 1.0),
        ("allot_tasks_ended_total{outcome='revoked'}", 1.0),
        ("allot_tasks_ended_total{outcome='finished'}", 1.0),
    ]);
    assert!(page.get("allot_wait_seconds_sum{role='ops'}") >= 0.4);
    assert!(page.get("allot_lost_work_cpu_seconds_total{reason='fair_share'}") >= 0.4 * 0.04);
    cluster.wait_until("its series are gone", || !Page::of(&cluster).0.contains("brief"));

    drop(hog);
    cluster.kill_agent(0);
    let state = "allot_agents{state='disconnected'}";
    cluster.wait_until("the agent is missed", || Page::of(&cluster).get(state) == 1.0);
    cluster.allot(["agent", "cordon", "agent-0"]).success();
    Page::of(&cluster).has(&[(state, 0.0), ("allot_agents{state='cordoned'}", 1.0)]);
}

#[test]
fn the_docs_and_the_rules_name_what_exists_and_the_docs_leave_nothing_out() {
    with_a_busy_page(|_, Page(page)| {
        let types = page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next());
        assert_eq!(words(DOCS, "allot_"), types.collect());
        let samples = page.lines().filter_map(|line| line.split(['{', ' ']).next()).collect();
        // The page has no job, so their families have no samples.
        let unknown = &(&words(RULES, "allot_") - &samples) - &words(DOCS, "allot_job_");
        assert!(unknown.is_empty(), "{unknown:?}");
    });
    assert_eq!(words(DOCS, "Allot"), words(RULES, "Allot"));
}

#[test]
#[ignore = "needs promtool"]
fn promtool_finds_no_fault_in_a_live_scrape() {
    with_a_busy_page(|cluster, Page(page)| {
        let path = cluster.scratch().join("metrics");
        fs::write(&path, page).unwrap();
        let mut check = Command::new("promtool");
        check.args(["check", "metrics"]).stdin(fs::File::open(path).unwrap());
        let checked = check.output().expect("promtool on the PATH");
        assert!(checked.status.success(), "{}", String::from_utf8_lossy(&checked.stderr));
    });
}
