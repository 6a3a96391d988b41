//! Custom executors on a real agent whose master is the test.

use std::io::Read;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use allot_model::{Outcome, Reason, TaskKind, TaskSpec, TaskState, TaskStatus};
use allot_proto::v1::executor_call::{Call, Subscribe, Update};
use allot_proto::v1::executor_event::Event;
use allot_proto::v1::executor_link_client::ExecutorLinkClient;
use allot_proto::v1::{self, ExecutorCall};
use allot_tests::{DEADLINE, Site, binary, wait_until, within_deadline};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::runtime::Runtime;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Code, Streaming};

use crate::rig::{Rig, script, task};

/// Puts an example where the tasks' user can run it, and gives its path.
pub fn install(site: &Site, example: &str) -> String {
    let path = site.scratch().join(example);
    // Not `fs::copy`: another test's fork would inherit the open file, and keep it from running.
    if !path.exists() {
        site.start(std::process::Command::new("cp").arg(binary(example)).arg(&path))
            .wait()
            .success();
    }
    path.display().to_string()
}

fn as_executor(mut spec: TaskSpec) -> TaskSpec {
    spec.kind = TaskKind::Executor;
    spec
}

pub fn puppet(rig: &Rig, id: &str) -> TaskSpec {
    as_executor(task(id, &[&install(&rig.site, "puppet")]))
}

pub fn guest(id: &str, executor: &str, data: &str) -> TaskSpec {
    let mut spec = task(id, &[]);
    let (executor, data) = (executor.parse().unwrap(), data.as_bytes().into());
    spec.kind = TaskKind::InExecutor { executor, data };
    spec
}

pub fn run_guest(rig: &mut Rig, spec: TaskSpec) {
    let id = spec.id.to_string();
    rig.launch(spec);
    let update = rig.next_update(&id);
    assert_eq!(update.state, TaskState::Running, "{update:?}");
}

fn verdict(end: &TaskStatus) -> (Outcome, Option<Reason>) {
    (end.state.outcome().unwrap(), end.reason)
}

/// The test itself as an executor.
struct Stream {
    calls: UnboundedSender<ExecutorCall>,
    events: Streaming<v1::ExecutorEvent>,
    runtime: Runtime,
}

impl Stream {
    /// Launches an executor that only prints its secret.
    fn secret_of(rig: &mut Rig, id: &str) -> String {
        let executor = as_executor(script(id, "echo $ALLOT_EXECUTOR_SECRET; exec sleep 600"));
        rig.run_until_output(executor).trim().into()
    }

    fn subscribe(rig: &Rig, id: &str, secret: &str, held: &[&str]) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let (calls, calls_out) = unbounded_channel();
        let task_ids = held.iter().map(ToString::to_string).collect();
        let subscribe = Subscribe { executor_id: id.into(), secret: secret.into(), task_ids };
        calls.send(ExecutorCall { call: Some(Call::Subscribe(subscribe)) }).unwrap();
        let events = runtime.block_on(async {
            let socket = format!("unix://{}/executors/socket", rig.data_dir.display());
            let mut client = ExecutorLinkClient::connect(socket).await.unwrap();
            client.session(UnboundedReceiverStream::new(calls_out)).await.unwrap().into_inner()
        });
        Self { calls, events, runtime }
    }

    fn next(&mut self) -> Result<Event, Code> {
        let message = self.runtime.block_on(within_deadline("an event", self.events.message()));
        message.map(|event| event.unwrap().event.unwrap()).map_err(|status| status.code())
    }

    fn report(&self, task: &str, state: v1::TaskState) {
        let update = Update { task_id: task.into(), state: state.into(), message: "forged".into() };
        self.calls.send(ExecutorCall { call: Some(Call::Update(update)) }).unwrap();
    }
}

#[test]
fn tasks_outlive_the_agent_start_once_and_report_the_ends_that_it_missed() {
    let mut rig = Rig::new(&["--isolation", "none"]);
    rig.data_dir = rig.site.root().join("long-".repeat(30));
    rig.restart_agent();
    let gate = rig.site.scratch().join("gate");
    let tasks = [
        guest("meanwhile", "e", &format!("fail-after {}", gate.display())),
        guest("lasting", "e", "wait"),
    ];
    rig.launch(puppet(&rig, "e"));
    tasks.iter().for_each(|spec| run_guest(&mut rig, spec.clone()));

    rig.kill_agent();
    rig.open_gate();
    wait_until("the task has ended", || gate.with_extension("seen").exists());
    assert_eq!(rig.restart_agent().tasks.len(), 3);
    tasks.iter().for_each(|spec| rig.launch(spec.clone()));
    let end = rig.end_of("meanwhile");
    assert_eq!((verdict(&end), &*end.message), ((Outcome::Failed, None), "as told"));
    rig.kill("lasting");
    assert_eq!(verdict(&rig.end_of("lasting")).0, Outcome::Killed);

    rig.launch(guest("later", "e", "finish 42"));
    assert_eq!(rig.end_of("later").message, "42");
    rig.kill("e");
    rig.end_of("e");
    assert_eq!(rig.output("e"), "started meanwhile\nstarted lasting\nstarted later\n");
}

#[test]
fn silent_connections_keep_no_executor_out_and_are_closed_while_a_subscribed_one_stays() {
    let mut rig = Rig::start("none");
    let secret = Stream::secret_of(&mut rig, "e");
    let socket = rig.data_dir.join("executors/socket");
    let connect = || UnixStream::connect(&socket).unwrap();
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).unwrap();
    let _silent: Vec<_> = (0..800).map(|_| connect()).collect();
    let mut stream = Stream::subscribe(&rig, "e", &secret, &[]);
    assert!(matches!(stream.next(), Ok(Event::Subscribed(_))));

    let mut later = connect();
    later.set_read_timeout(Some(DEADLINE)).unwrap();
    later.read_to_end(&mut Vec::new()).unwrap();
    rig.launch(guest("t", "e", ""));
    assert!(matches!(stream.next(), Ok(Event::Launch(_))));
}

#[test]
fn an_executor_cannot_speak_for_anothers_tasks() {
    let mut rig = Rig::start("none");
    rig.launch(puppet(&rig, "honest"));
    run_guest(&mut rig, guest("t", "honest", "wait"));
    let secret = Stream::secret_of(&mut rig, "other");
    for (id, secret) in [("honest", &*secret), ("honest", ""), ("other", &secret[1..]), ("t", "")] {
        assert_eq!(Stream::subscribe(&rig, id, secret, &[]).next(), Err(Code::Unauthenticated));
    }
    for task in ["t", "honest", "other"] {
        let mut stream = Stream::subscribe(&rig, "other", &secret, &["t"]);
        assert!(matches!(stream.next(), Ok(Event::Subscribed(_))));
        stream.report(task, v1::TaskState::Finished);
        assert_eq!(stream.next(), Err(Code::PermissionDenied));
    }
    rig.kill("t");
    assert_eq!(verdict(&rig.end_of("t")).0, Outcome::Killed);
}

#[test]
fn a_task_is_never_handed_over_twice_and_its_first_end_counts() {
    let mut rig = Rig::start("none");
    let secret = Stream::secret_of(&mut rig, "e");
    let ids = ["forgotten", "kept", "missed"];
    ids.iter().for_each(|id| rig.launch(guest(id, "e", "")));
    let mut first = Stream::subscribe(&rig, "e", &secret, &[]);
    assert!(matches!(first.next(), Ok(Event::Subscribed(_))));
    ids.iter().for_each(|_| assert!(matches!(first.next(), Ok(Event::Launch(_)))));
    first.report("forgotten", v1::TaskState::Running);
    assert_eq!(rig.next_update("forgotten").state, TaskState::Running);

    let mut second = Stream::subscribe(&rig, "e", &secret, &["kept"]);
    assert!(matches!(second.next(), Ok(Event::Subscribed(_))));
    assert_eq!(first.next(), Err(Code::Aborted));
    assert_eq!(verdict(&rig.end_of("forgotten")).0, Outcome::Lost);
    assert_eq!(verdict(&rig.end_of("missed")).0, Outcome::Dropped);
    for state in [v1::TaskState::Failed, v1::TaskState::Finished] {
        second.report("kept", state);
        assert!(matches!(second.next(), Ok(Event::Acknowledged(it)) if it.task_id == "kept"));
    }
    assert_eq!(verdict(&rig.end_of("kept")).0, Outcome::Failed);
}

#[test]
fn the_tasks_of_an_executor_that_exits_end_with_it_and_later_ones_are_dropped() {
    let mut rig = Rig::start("none");
    rig.launch(puppet(&rig, "e"));
    run_guest(&mut rig, guest("bystander", "e", "wait"));
    rig.launch(guest("fatal", "e", "exit"));
    assert_eq!(rig.next_update("e").state, TaskState::Running);
    assert_eq!(rig.next_update("e").exit_code, Some(3));
    assert!(rig.has_update("bystander"), "a task ends before its executor");
    rig.register("cluster", 5);
    rig.end_of("e");
    for id in ["bystander", "fatal"] {
        assert!(rig.has_update(id), "and so it is when the ends are sent again");
        let end = rig.end_of(id);
        assert_eq!(verdict(&end), (Outcome::Failed, Some(Reason::ExecutorEnded)));
        assert_eq!(end.message, "its executor e ended: exited with code 3");
    }
    rig.launch(guest("late", "e", "finish"));
    assert_eq!(verdict(&rig.end_of("late")), (Outcome::Dropped, Some(Reason::ExecutorEnded)));
}

#[test]
fn an_executor_that_never_subscribes_is_killed_and_its_tasks_are_dropped() {
    let mut rig = Rig::new(&["--isolation", "none", "--executor-timeout", "300ms"]);
    rig.restart_agent();
    rig.launch(as_executor(task("e", &["sleep", "600"])));
    rig.launch(guest("t", "e", ""));
    let end = rig.end_of("e");
    assert_eq!(verdict(&end), (Outcome::Failed, Some(Reason::ExecutorUnresponsive)));
    assert!(end.message.contains("did not subscribe within 300ms"), "{end:?}");
    assert_eq!(verdict(&rig.end_of("t")), (Outcome::Dropped, Some(Reason::ExecutorEnded)));
}

#[test]
fn a_time_limit_stops_a_task_and_one_that_will_not_stop_takes_its_executor_along() {
    let mut rig = Rig::start("none");
    let limited = |id, executor, data, grace| {
        let mut spec = guest(id, executor, data);
        (spec.time_limit, spec.grace) = (Some(Duration::from_millis(500)), grace);
        spec
    };
    rig.launch(puppet(&rig, "a"));
    rig.launch(limited("obedient", "a", "wait", Duration::from_secs(600)));
    assert_eq!(verdict(&rig.end_of("obedient")), (Outcome::Failed, Some(Reason::TimeLimit)));

    let mut stubborn = guest("stubborn", "a", "ignore-kills");
    stubborn.grace = Duration::ZERO;
    run_guest(&mut rig, stubborn);
    rig.kill("stubborn");
    assert_eq!(verdict(&rig.end_of("stubborn")).0, Outcome::Killed);
    let end = rig.end_of("a");
    assert_eq!(verdict(&end), (Outcome::Failed, Some(Reason::ExecutorUnresponsive)));
    assert!(end.message.contains("did not stop task stubborn"), "{end:?}");

    let secret = Stream::secret_of(&mut rig, "deaf");
    let _stream = Stream::subscribe(&rig, "deaf", &secret, &[]);
    rig.launch(limited("overdue", "deaf", "", Duration::ZERO));
    assert_eq!(verdict(&rig.end_of("overdue")), (Outcome::Failed, Some(Reason::TimeLimit)));
    assert_eq!(rig.end_of("deaf").reason, Some(Reason::ExecutorUnresponsive));
}
