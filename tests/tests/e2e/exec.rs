//! `allot exec` without a terminal: what its command gets, who may run one, and how it ends.

use std::fs;

use allot_sdk::{
    ErrorCode, ExecCommand, ExecEvent, Framework, Operator, Stdin, Stream, Task, TaskId,
};
use allot_tests::{Cluster, Process, Secured, Signal, binary, emulated, within_deadline};

use crate::executor_link::install;

/// Runs a script in `sh`, in which `allot` is the program under test.
pub fn shell(cluster: &Cluster, script: &str) -> Process {
    let programs = binary("allot").with_file_name("");
    let path = format!("{}:{}", programs.display(), std::env::var("PATH").unwrap());
    let mut command = cluster.command_at("sh".into());
    command.env("PATH", path).env("ALLOT_MASTER", cluster.address());
    cluster.start(command.args(["-c", script]))
}

/// Starts the task `box.0`, which ends with code 0 once its sandbox has the file `done`.
pub fn start_box(cluster: &Cluster, flags: &[&str]) -> Process {
    let script = "echo ready; until [ -e \"$ALLOT_SANDBOX/done\" ]; do sleep 0.05; done";
    let run =
        cluster.spawn([&["run", "--name", "box"], flags, &["--", "sh", "-c", script]].concat());
    run.wait_for_output("ready");
    run
}

/// Ends the task, and checks that no exec has changed its result.
pub fn finish_box(cluster: &Cluster, run: Process) {
    exec(cluster, "touch \"$ALLOT_SANDBOX/done\"").wait();
    let run = run.wait().success();
    assert!(!run.stderr.contains("left behind"), "{run}");
}

fn exec(cluster: &Cluster, script: &str) -> Process {
    cluster.spawn(["exec", "box.0", "--", "sh", "-c", script])
}

/// How many of the site's processes run `sleep 601`.
fn sleepers(cluster: &Cluster) -> usize {
    let command = |pid| fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    cluster.processes().into_iter().filter(|&pid| command(pid).ends_with(b"\x00601\0")).count()
}

/// Starts an exec with two processes. One has left its session and cleared its environment.
fn start_sleepers(cluster: &Cluster) -> Process {
    let client = exec(cluster, "(setsid env -i SITE=$HOME /bin/sleep 601 &); exec sleep 601");
    cluster.wait_until("both sleep", || sleepers(cluster) == 2);
    client
}

/// What a process has of its task. An exec and the task's command must print the same.
const SETTING: &str =
    "id; pwd; env | sort; cat /proc/self/cgroup; cd /proc/self/ns; readlink ipc mnt pid";

fn check_setting_and_ends(flags: &[&str]) {
    let mut cluster = Cluster::with_agent(flags);
    let script =
        format!("({SETTING}); echo ready; until [ -e $ALLOT_SANDBOX/done ]; do sleep 0.05; done");
    let run = cluster.spawn([
        "run", "--name", "box", "--env", "A=b c", "--cwd", "/usr", "--", "sh", "-c", &script,
    ]);
    run.wait_for_output("ready");
    let expected = run.stdout().replace("ready\n", "");
    let setting =
        |cluster: &Cluster| exec(cluster, &format!("({SETTING})")).wait().success().stdout;
    assert_eq!(setting(&cluster), expected);

    let ended = exec(&cluster, "sleep 601 >/dev/null 2>&1 & echo out; echo err >&2; exit 7").wait();
    assert_eq!((ended.code(), &*ended.stdout), (Some(7), "out\n"));
    assert!(ended.stderr.starts_with("err\nallot: 1 process that the command left"), "{ended}");
    let missing = cluster.allot(["exec", "box.0", "--", "no-such-program"]);
    assert!(
        missing.code() == Some(127) && missing.stderr.contains("not found in PATH"),
        "{missing}"
    );

    drop(start_sleepers(&cluster));
    cluster.wait_until("they end with their client", || sleepers(&cluster) == 0);
    let client = start_sleepers(&cluster);
    cluster.kill_agent(0);
    cluster.wait_until("they end with their agent", || sleepers(&cluster) == 0);
    assert_eq!(client.wait().code(), Some(125));
    cluster.restart_agent(0);
    assert_eq!(setting(&cluster), expected);

    let client = start_sleepers(&cluster);
    finish_box(&cluster, run);
    let client = client.wait();
    assert!(client.code() == Some(125) && client.stderr.contains("task has ended"), "{client}");
    assert_eq!(sleepers(&cluster), 0);
    assert!(exec(&cluster, "true").wait().failure().stderr.contains("has ended"));
}

#[test]
fn an_exec_has_the_setting_of_an_uncontained_task_and_leaves_nothing_behind() {
    check_setting_and_ends(&["--containment", "off"]);
}

#[test]
#[ignore = "needs root and cgroups"]
fn an_exec_has_the_setting_of_a_contained_task_and_leaves_nothing_behind() {
    check_setting_and_ends(&["--containment", "required", "--isolation", "cgroups"]);
}

#[test]
#[ignore = "needs root and cgroups"]
fn an_exec_that_runs_out_of_memory_does_not_fail_its_task() {
    let cluster = Cluster::with_agent(&["--isolation", "cgroups"]);
    let run = start_box(&cluster, &["--mem", "32MiB"]);
    let hog = "dd if=/dev/zero of=/dev/null bs=256M count=1";
    assert_eq!(exec(&cluster, &format!("exec {hog}")).wait().code(), Some(137));
    finish_box(&cluster, run);
}

#[test]
fn input_and_signals_reach_the_command_and_a_stalled_reader_holds_up_nothing() {
    let cluster = Cluster::start();
    let run = start_box(&cluster, &[]);
    let stalled = shell(&cluster, "yes | allot exec box.0 -- cat | (head -c 1; exec sleep 600)");
    stalled.wait_for_output("y");

    let script =
        "seq 700000 > in; allot exec box.0 -- cat < in | allot exec box.0 -- cat | cmp - in";
    shell(&cluster, script).wait().success();
    assert_eq!(shell(&cluster, "yes | allot exec box.0 -- head -1").wait().success().stdout, "y\n");
    assert_eq!(cluster.allot(["run", "--", "echo", "hi"]).success().stdout, "hi\n");

    let client = exec(&cluster, "trap 'echo usr1' USR1; echo ready; while :; do sleep 0.05; done");
    client.wait_for_output("ready");
    client.signal(Signal::SIGUSR1);
    client.wait_for_output("usr1");
    client.signal(Signal::SIGTERM);
    assert_eq!(client.wait().code(), Some(143));
    finish_box(&cluster, run);
}

#[test]
fn only_the_owner_and_admins_get_in_also_through_a_follower_and_it_is_an_event() {
    let mut cluster = Secured::start(3);
    let join_token = cluster.token("agents --kind agent");
    cluster.add_agent(&join_token, &[]);
    let [alice, bob] = ["alice", "bob"].map(|it| cluster.token(&format!("{it} --kind framework")));
    let job = "name = 'web'\nkind = 'service'\ncount = 2\ncpus = 0.1\ncommand = ['sleep', '600']";
    fs::write(cluster.scratch().join("web.toml"), job).unwrap();
    cluster.allot(&alice, "job run web.toml").success();
    let command = "exec web 1 -- printenv ALLOT_TASK_ID";
    allot_tests::wait_until("it runs", || cluster.allot(&alice, command).status.success());

    let mut task = String::new();
    for master in &cluster.addresses {
        task = cluster.allot(&alice, &format!("--master {master} {command}")).success().stdout;
        assert!(task.starts_with("web.1."), "{task}");
    }
    assert_eq!(cluster.admin(command).success().stdout, task);
    let reader = cluster.token("alice --kind read-only");
    for (token, why) in [(&bob, "does not belong to bob"), (&reader, "read-only token may not")] {
        let refused = cluster.allot(token, &format!("exec {} -- true", task.trim()));
        assert!(refused.code() == Some(125) && refused.stderr.contains(why), "{refused}");
    }
    let events = cluster.admin(&format!("events --kind admin --task {}", task.trim())).stdout;
    assert!(events.contains("alice ran \"printenv\" in task web.1."), "{events}");
    assert!(!events.contains("bob") && !events.contains("ALLOT_TASK_ID"), "{events}");
}

async fn running_task(cluster: &Cluster, operator: &Operator, name: &str) -> TaskId {
    let is_running = |it: &serde_json::Value| it["name"] == name;
    let tasks = || cluster.tasks_in("running");
    tokio::task::block_in_place(|| {
        cluster.wait_until("it runs", || tasks().iter().any(is_running))
    });
    operator.task(name).await.unwrap().id.parse().unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn the_sdk_enters_the_executor_of_a_task_and_sessions_are_limited() {
    let cluster = Cluster::start();
    let operator = Operator::connect(&cluster.address()).await.unwrap();
    let mut framework = Framework::builder("engine").connect(&cluster.address()).await.unwrap();
    let executor = Task::executor([install(&cluster, "puppet")]).name("executor");
    framework.submit(executor);
    let executor = running_task(&cluster, &operator, "executor").await;
    framework.submit(Task::in_executor("wait").name("inner"));
    tokio::spawn(async move { while framework.wait_for_event().await.is_ok() {} });
    let task = running_task(&cluster, &operator, "inner").await;

    let command = ExecCommand::new(["sh", "-c", "echo $ALLOT_TASK_ID $B $(cat)"]).env("B", "b");
    let mut exec = operator.exec(&task, command.stdin(Stdin::Pipe)).await.unwrap();
    let mut input = exec.input();
    assert!(input.write(b"c").await.unwrap());
    input.close().await.unwrap();
    let ExecEvent::Output(output) = exec.next().await.unwrap() else { panic!("no output") };
    assert_eq!((output.stream, output.data), (Stream::Stdout, format!("{executor} b c\n").into()));
    assert!(matches!(exec.next().await, Ok(ExecEvent::Exited(it)) if it.exit_code == Some(0)));

    let mut open = Vec::new();
    let refusal = loop {
        match operator.exec(&task, ExecCommand::new(["sleep", "600"])).await {
            Ok(exec) => open.push(exec),
            Err(error) => break error,
        }
    };
    assert_eq!((open.len(), refusal.code()), (128, ErrorCode::LimitExceeded), "{refusal}");
    // The executor lives on, and the execs end with the task that they were started in.
    operator.kill_task(task.as_str()).await.unwrap();
    for mut exec in open {
        let error = within_deadline("its end", exec.next()).await.unwrap_err();
        assert!(error.to_string().contains("task has ended"), "{error}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_old_agent_refuses_an_exec_and_still_takes_a_run_whose_stdin_is_silent() {
    let cluster = Cluster::with_master(&[]);
    let agents =
        emulated::Agents::start(&cluster.address(), 1, &allot_sdk::Credentials::none()).unwrap();
    cluster.wait_until("it is there", || cluster.list(["agents"]).len() == 1);
    // The run holds both ends of its pipe, which so never has input and never ends.
    let script = format!("mkfifo in; exec allot run --name box -- {} 600 <>in", emulated::LASTING);
    let _run = shell(&cluster, &script);
    cluster.wait_until("it runs", || cluster.tasks_in("running").len() == 1);
    let refused = exec(&cluster, "true").wait();
    assert!(
        refused.code() == Some(125) && refused.stderr.contains("upgrade the agent"),
        "{refused}"
    );

    fs::write(cluster.scratch().join("in"), "late").unwrap();
    let killed = || agents.tally.killed.load(std::sync::atomic::Ordering::Relaxed);
    cluster.wait_until("the run stops, because its input would be lost", || killed() > 0);
}
