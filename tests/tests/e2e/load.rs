//! Steady work for a group under faults, and the checks that must hold once they are over.

use std::collections::BTreeSet;
use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use allot_tests::{Client, Group, Process, is_alive, wait_for, wait_until};
use serde_json::Value;

const CLIENTS: usize = 2;
const TASKS_PER_RUN: usize = 6;
/// A task locks its port while it runs, so one that is booked twice makes its run fail.
const SCRIPT: &str = r#"echo "$2-$ALLOT_TASK_INDEX" >>"$1/ran"; mkdir "$1/port-$ALLOT_PORT0"
    sleep 0.1; echo "out $ALLOT_TASK_INDEX"; rmdir "$1/port-$ALLOT_PORT0""#;

/// Adds agents with three ports each, which no other has. Ports are what the load runs short of.
pub fn add_agents(group: &mut Group, count: usize, flags: &[&str]) {
    for _ in 0..count {
        let first = 31000 + 10 * group.agents.len();
        let resources = format!("cpus:8;mem:8GiB;ports:[{first}-{}]", first + 2);
        group.add_agent(&[&["--resources", &resources], flags].concat());
    }
}

pub fn lines(client: &Client, file: &str) -> Vec<String> {
    let text = fs::read_to_string(client.scratch().join(file)).unwrap_or_default();
    text.lines().map(Into::into).collect()
}

/// One `allot run` after another from several clients, beside a task that lasts through it all.
pub struct Load {
    client: Client,
    stop: Arc<AtomicBool>,
    /// Each gives the tasks that it has asked for.
    threads: Vec<JoinHandle<Vec<String>>>,
    resident: Option<(Process, u32)>,
}

impl Load {
    pub fn start(client: &Client) -> Self {
        let script = r#"echo $$ >>"$0/resident"; mkdir "$0/port-$ALLOT_PORT0"
            until [ -e "$0/over" ]; do sleep 0.2; done; rmdir "$0/port-$ALLOT_PORT0""#;
        let scratch = client.scratch().display().to_string();
        let run = client.spawn(["run", "--ports", "1", "--", "sh", "-ec", script, &scratch]);
        let pid =
            client.host_pid(&wait_for("the resident runs", || lines(client, "resident").pop()));
        let stop = Arc::new(AtomicBool::new(false));
        let thread = |number| {
            let (client, stop) = (client.clone(), stop.clone());
            std::thread::spawn(move || {
                let runs = (0..10_000).take_while(|_| !stop.load(Ordering::Relaxed));
                runs.flat_map(|run| run_once(&client, &format!("{number}.{run}"))).collect()
            })
        };
        let threads = (0..CLIENTS).map(thread).collect();
        let load = Self { client: client.clone(), stop, threads, resident: Some((run, pid)) };
        load.wait_for_progress();
        load
    }

    /// Waits until more tasks have started than can have been on their way.
    pub fn wait_for_progress(&self) {
        let wanted = lines(&self.client, "ran").len() + 7;
        wait_until("tasks start", || {
            assert!(!self.threads.iter().any(JoinHandle::is_finished), "a run has failed");
            lines(&self.client, "ran").len() >= wanted
        });
    }

    /// Ends the load. Every run must have ended well, every task run once, and nothing be left.
    pub fn finish(mut self, group: &mut Group, members: &[usize]) {
        self.stop.store(true, Ordering::Relaxed);
        let threads = self.threads.drain(..);
        let mut asked: Vec<_> =
            threads.flat_map(|it| it.join().expect("runs that end well")).collect();
        let mut ran = lines(group, "ran");
        asked.sort();
        ran.sort();
        assert_eq!(ran, asked);

        let (run, pid) = self.resident.take().unwrap();
        assert!(is_alive(pid));
        fs::write(group.scratch().join("over"), "").unwrap();
        run.wait().success();
        assert_eq!(lines(group, "resident").len(), 1);
        let tasks = assert_views_agree(group, members);
        let finished = tasks.iter().filter(|it| it.1 == "finished").count();
        assert_eq!(finished, asked.len() + 1, "{tasks:?}");
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}

fn run_once(client: &Client, name: &str) -> Vec<String> {
    let (count, scratch) = (TASKS_PER_RUN.to_string(), client.scratch().display().to_string());
    let args =
        ["run", "-n", &count, "--ports", "1", "--", "sh", "-ec", SCRIPT, "sh", &scratch, name];
    let run = client.allot(args).success();
    for index in 0..TASKS_PER_RUN {
        assert_eq!(run.stdout.matches(&format!("out {index}")).count(), 1, "{run}");
    }
    (0..TASKS_PER_RUN).map(|index| format!("{name}-{index}")).collect()
}

/// In a cluster whose work is over: the members have one log, the leader has nothing booked, the
/// agents run nothing, and the next leader tells the same story. Gives each task's id and state.
pub fn assert_views_agree(group: &mut Group, members: &[usize]) -> BTreeSet<(String, String)> {
    let client = group.client(members);
    let view = |group: &Group| {
        group.wait_for_agents(&client);
        wait_until("nothing is booked, and nothing runs", || {
            let status = client.json("status");
            let capacity = &status["capacity"];
            (status["live_tasks"] == 0 && capacity["free"] == capacity["total"])
                && group.task_processes().is_empty()
        });
        let text = |value: &Value| value.as_str().unwrap().to_string();
        let tasks =
            client.list("tasks").into_iter().map(|it| (text(&it["id"]), text(&it["state"])));
        (client.json("status")["cluster_id"].clone(), tasks.collect::<BTreeSet<_>>())
    };
    let before = view(group);
    wait_until("no member lags", || client.list("masters").iter().all(|it| it["lag"] == 0));
    let leader = group.wait_for_members(members);
    group.masters[leader].daemon.kill();
    assert_eq!(view(group), before);

    for agent in &group.agents {
        let log = agent.daemon.log();
        let epoch = |line: &str| line.rsplit_once(", epoch ")?.1.split(')').next()?.parse().ok();
        let epochs: Vec<u64> = log.lines().filter_map(epoch).collect();
        assert!(epochs.len() > 1 && epochs.is_sorted(), "{log}");
    }
    before.1
}
