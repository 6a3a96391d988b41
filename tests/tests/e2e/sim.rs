//! `allot sim` from its command line, and beside a real cluster.

use std::fs;

use allot_tests::{Cluster, Site};
use serde_json::json;

#[test]
fn a_trace_from_a_spreadsheet_replays_with_flags_alone() {
    let site = Site::new();
    let (trace, page) = (site.scratch().join("jobs.csv"), site.scratch().join("page.html"));
    let rows = "\u{feff}Tenant;Submit;Duration;CPUs;Mem;Count\r\nweb;5;10;0,5;512;8\r\n\r\netl;0;60;2;1g;3\r\netl;1;60;64;1g;1\r\n";
    fs::write(&trace, rows).unwrap();
    let flags = [
        "sim",
        "--trace",
        trace.to_str().unwrap(),
        "--agents",
        "2",
        "--agent-resources",
        "cpus:4;mem:8GiB",
    ];
    let sim = |more: &[&str]| site.run("allot", [&flags, more].concat());

    let report = sim(&["--json", "--sweep", "agents.count=2,1", "--html", page.to_str().unwrap()])
        .success()
        .json();
    assert_eq!([&report["tasks_submitted"], &report["tasks_finished"]], [12, 11]);
    assert_eq!(report["never_fit"][0]["name"], "line 5");
    assert_eq!(report["compared"][0]["agents"], 1);
    assert!(fs::read_to_string(page).unwrap().contains("agents.count=1"));
    let table = sim(&[]).success();
    assert!(table.stdout.contains("can never fit") && table.stderr.is_empty(), "{table}");

    assert!(sim(&["--html", flags[2]]).failure().stderr.contains("would overwrite"));
    assert_eq!(fs::read_to_string(&trace).unwrap(), rows);
    fs::write(&trace, rows.replace(";60;2;", ";soon;2;")).unwrap();
    assert!(sim(&[]).failure().stderr.contains("line 4, column 3"));
}

#[test]
fn a_shipped_scenario_runs_by_name_and_as_its_printed_copy() {
    let site = Site::new();
    let sim = |flags: &[&str]| site.run("allot", [&["sim"], flags].concat()).success().stdout;
    assert!(sim(&["--list"]).contains("fragments"));
    let copy = site.scratch().join("mine.toml");
    fs::write(&copy, sim(&["fragments", "--print"])).unwrap();
    assert_eq!(sim(&["fragments", "--json"]), sim(&[copy.to_str().unwrap(), "--json"]));
    assert!(
        site.run("allot", ["sim", "fragment"]).failure().stderr.contains("hoarding, starvation")
    );
}

#[test]
fn simulated_shares_are_within_a_tenth_of_a_real_clusters() {
    const AGENT: &str = "cpus:2.4;mem:2400MiB";
    const TENANTS: [(&str, &str, &str); 2] = [("a", "0.1", "32MiB"), ("b", "0.05", "100MiB")];
    let mut cluster = Cluster::with_master(&[]);
    cluster.allot(["role", "set", "a", "--weight", "2"]).success();
    let mut scenario =
        format!("duration = '1min'\n[agents.n]\nresources = '{AGENT}'\n[roles.a]\nweight = 2\n");
    let _runs = TENANTS.map(|(name, cpus, mem)| {
        scenario += &format!("[frameworks.{name}]\ntasks = 1000\nshape = 'cpus:{cpus};mem:{mem}'\ntask_duration = '3s'\n");
        let line = format!("run -n 1000 --name {name} --role {name} --cpus {cpus} --mem {mem} -- sleep 3");
        cluster.spawn(line.split(' '))
    });
    cluster.wait_until("both wait", || cluster.json(["status"])["waiting_tasks"] == json!(2000));
    cluster.add_agent(&["--resources", AGENT]);
    let mut samples = [Vec::new(), Vec::new()];
    cluster.wait_until("two waves have finished", || {
        for role in cluster.list(["roles"]) {
            let own = TENANTS.iter().position(|(name, ..)| role["name"] == *name);
            own.into_iter().for_each(|at| samples[at].push(role["share"].as_f64().unwrap()));
        }
        cluster.tasks_in("finished").len() >= 55
    });

    let file = cluster.scratch().join("same.toml");
    fs::write(&file, scenario).unwrap();
    let report = cluster.json(["sim", file.to_str().unwrap()]);
    for (mut samples, simulated) in samples.into_iter().zip(report["tenants"].as_array().unwrap()) {
        // The median, since a busy machine stretches the moments between two waves.
        samples.sort_by(f64::total_cmp);
        let (real, simulated) = (samples[samples.len() / 2], simulated["share"].as_f64().unwrap());
        println!("real {real:.3}, simulated {simulated:.3}");
        assert!((simulated / real - 1.0).abs() <= 0.1, "{simulated} against {samples:?}");
    }
}
