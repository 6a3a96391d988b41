//! `allot trace export` on real processes.

use std::fs;

use allot_sim::trace::{read_agents, read_trace};
use allot_tests::Cluster;

use crate::run::{run, start};

#[test]
fn an_export_has_the_tasks_as_they_were_declared_with_the_agents_and_the_settings() {
    let mut cluster = Cluster::with_master(&["--offer-hold=250ms", "--task-history=3"]);
    cluster.add_agent(&[
        "--resources",
        "cpus:0.04;mem:1GiB;disk:1GiB;ports:[31000-31001];mem(ops):64MiB",
        "--attributes=rack:r1",
        "--executor-overhead=mem:8MiB",
    ]);
    let allot = |line: &str| cluster.allot(line.split(' ')).success();
    allot("reserve agent-0 --role ops --resources ports:1");
    allot("role set eng/web --weight 2.5 --limit cpus:8");
    allot("revocation off");
    // One at a time, so that the launches are far apart.
    let flags = ["-n", "3", "--name", "@batch", "--role", "eng/web", "--priority", "7"];
    run(&cluster, &flags, "sleep 0.2").success();
    cluster.restart_master();
    let _service =
        start(&cluster, &["-n2", "--name=service", "--role=ops", "--ports=1"], "sleep 600");
    cluster.wait_until("the service runs", || cluster.tasks_in("running").len() == 1);

    let dir = cluster.scratch().join("new/export");
    let said = cluster.allot(["trace", "export", dir.to_str().unwrap()]).success().stdout;
    for note in ["4 tasks and 1 agent", "1 task still running", "still waiting", "use --since"] {
        assert!(said.contains(note), "{said}");
    }
    let read = |name| fs::read_to_string(dir.join(name)).unwrap();
    let trace = read("trace.csv");
    let rows: Vec<Vec<_>> = trace.lines().skip(1).map(|row| row.splitn(3, ',').collect()).collect();
    let seconds = |cell: &str| cell.parse::<f64>().unwrap();
    for (index, row) in rows[..3].iter().enumerate() {
        let rest = format!("_@batch,0.04,32MiB,1,'@batch.{index},eng/web,7,0,0B,0,");
        assert_eq!(row[2], rest);
        assert!(seconds(row[0]) < seconds(rows[0][1]), "it came before the first ended: {trace}");
        assert!(seconds(row[1]) >= 0.1, "{trace}");
    }
    assert_eq!(rows[3][2], "service,0.04,32MiB,1,service.0,ops,0,0,0B,1,");
    assert!(seconds(rows[3][0]) >= 0.6, "{trace}");
    assert_eq!(
        read("agents.csv"),
        "name,resources,count,attributes,executor_overhead\n\
         agent-0,cpus:0.04;mem:1GiB;disk:1GiB;ports:[31001];mem(ops):64MiB;ports(ops):[31000],\
         1,rack:r1,mem:8MiB\n"
    );
    let tenants = read_trace(&dir.join("trace.csv"), None).unwrap().tenants;
    let tasks = tenants.iter().map(|it| (it.role.as_str(), it.submissions.len()));
    assert_eq!(Vec::from_iter(tasks), [("eng/web", 3), ("ops", 1)]);
    let agent = read_agents(&dir.join("agents.csv")).unwrap().remove(0);
    assert_eq!(agent.resources.to_string(), "cpus:0.04;mem:1088MiB;disk:1GiB;ports:[31000-31001]");

    let scenario = read("scenario.toml");
    for part in [
        "offer_hold = \"250ms\"\n",
        "task_history = 3\n",
        "revocation = \"off\"\n",
        "[roles.\"eng/web\"]\nweight = 2.5\nlimit = \"cpus:8\"\nrevocable = true\n",
        "[trace]\nfile = \"trace.csv\"\nagents_file = \"agents.csv\"\n",
    ] {
        assert!(scenario.contains(part), "{scenario}");
    }
    let replay = cluster.json(["sim", dir.join("scenario.toml").to_str().unwrap()]);
    assert_eq!([&replay["tasks_submitted"], &replay["tasks_finished"]], [4, 4], "{replay}");
}

#[test]
fn nothing_is_written_without_history_or_over_a_file_without_force() {
    let cluster = Cluster::start();
    let dir = cluster.scratch().join("export");
    let export = ["trace", "export", dir.to_str().unwrap()];
    let empty = cluster.allot(export).failure();
    assert!(empty.stderr.contains("no task") && !dir.exists(), "{empty}");

    run(&cluster, &[], "true").success();
    fs::create_dir(&dir).unwrap();
    let (link, mine) = (dir.join("scenario.toml"), cluster.scratch().join("mine"));
    fs::write(&mine, "mine").unwrap();
    std::os::unix::fs::symlink(&mine, &link).unwrap();
    let refused = cluster.allot(export).failure();
    assert!(refused.stderr.contains("scenario.toml exists"), "{refused}");
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 1);

    cluster.allot(export.into_iter().chain(["--force"])).success();
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 3);
    assert!(fs::read_to_string(link).unwrap().starts_with("description"));
    assert_eq!(fs::read_to_string(mine).unwrap(), "mine");
}
