//! The SDK against a real master and agent.

use std::collections::BTreeMap;
use std::fs;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use allot_sdk::{
    Demand, Event, Framework, Offer, Outcome, Reason, RefusalKind, Task, TaskId, TaskState,
};
use allot_tests::{Cluster, ReservedPort, Signal, within_deadline};

const SHAPE: &str = "cpus:1;mem:32MiB";

async fn connect(name: &str, address: &str) -> Framework {
    Framework::builder(name).connect(address).await.unwrap()
}

/// Runs in the scratch directory, and first adds its id to the file `starts` there.
fn script(cluster: &Cluster, script: &str) -> Task {
    Task::command(["sh", "-c", &format!("echo $ALLOT_TASK_ID >> starts; {script}")])
        .cwd(cluster.scratch().to_str().unwrap())
        .resources(SHAPE.parse().unwrap())
}

fn until_released(cluster: &Cluster) -> Task {
    script(cluster, "until [ -e release ]; do sleep 0.05; done")
}

fn release(cluster: &Cluster) {
    fs::write(cluster.scratch().join("release"), "").unwrap();
}

fn starts(cluster: &Cluster) -> Vec<String> {
    let text = fs::read_to_string(cluster.scratch().join("starts")).unwrap_or_default();
    text.lines().map(String::from).collect()
}

async fn next(framework: &mut Framework) -> Option<Event> {
    within_deadline("an event", framework.next_event()).await.unwrap()
}

async fn until<T>(framework: &mut Framework, mut wanted: impl FnMut(Event) -> Option<T>) -> T {
    within_deadline("a certain event", async {
        loop {
            if let Some(found) = wanted(framework.wait_for_event().await.unwrap()) {
                return found;
            }
        }
    })
    .await
}

async fn until_running(framework: &mut Framework) {
    let running = |event| match event {
        Event::TaskUpdated { status, .. } => (status.state == TaskState::Running).then_some(()),
        _ => None,
    };
    until(framework, running).await;
}

async fn offer_for_one(framework: &mut Framework) -> Offer {
    framework.declare(Demand::new("one".parse().unwrap(), SHAPE.parse().unwrap(), 1)).unwrap();
    until(framework, |event| if let Event::Offer(offer) = event { Some(offer) } else { None }).await
}

/// Takes events until there is no more work, and asserts that no task ends twice.
async fn outcomes(framework: &mut Framework) -> BTreeMap<TaskId, Outcome> {
    let mut outcomes = BTreeMap::new();
    within_deadline("every task ends", async {
        while let Some(event) = next(framework).await {
            match event {
                Event::TaskEnded { id, outcome, .. } => {
                    assert!(outcomes.insert(id, outcome).is_none())
                }
                Event::TaskUpdated { id, .. } => assert!(!outcomes.contains_key(&id)),
                Event::LaunchDropped { message, .. } => panic!("a launch was dropped: {message}"),
                _ => {}
            }
        }
    })
    .await;
    outcomes
}

/// Stands between a framework and the master, to lose what either says.
#[derive(Default)]
struct Wire {
    loses_calls: AtomicBool,
    loses_events: AtomicBool,
    sockets: Mutex<Vec<TcpStream>>,
}

impl Wire {
    fn to(cluster: &Cluster) -> (Arc<Self>, String) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, master) = (listener.local_addr().unwrap().to_string(), cluster.address());
        let wire = Arc::new(Self::default());
        let weak = Arc::downgrade(&wire);
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Some(wire) = weak.upgrade() else { return };
                let Ok(master) = TcpStream::connect(&master) else { continue };
                wire.sockets
                    .lock()
                    .unwrap()
                    .extend([&client, &master].map(|s| s.try_clone().unwrap()));
                wire.carry(&client, &master, |wire| &wire.loses_calls);
                wire.carry(&master, &client, |wire| &wire.loses_events);
            }
        });
        (wire, address)
    }

    fn carry(self: &Arc<Self>, from: &TcpStream, to: &TcpStream, loses: fn(&Self) -> &AtomicBool) {
        let (wire, mut from, mut to) =
            (self.clone(), from.try_clone().unwrap(), to.try_clone().unwrap());
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(count @ 1..) = from.read(&mut buffer) {
                if !loses(&wire).load(SeqCst) && to.write_all(&buffer[..count]).is_err() {
                    break;
                }
            }
            let _ = to.shutdown(Shutdown::Both);
        });
    }

    /// Breaks the connections so far, and lets later ones work.
    fn mend(&self) {
        for socket in self.sockets.lock().unwrap().drain(..) {
            let _ = socket.shutdown(Shutdown::Both);
        }
        self.loses_calls.store(false, SeqCst);
        self.loses_events.store(false, SeqCst);
    }
}

#[test]
fn both_examples_run() {
    let cluster = Cluster::start();
    let run = |example| cluster.start(&mut cluster.command(example)).wait().success().stdout;
    assert!(run("hello").ends_with(": finished\n"));
    assert!(run("work_queue").ends_with("10 of 10 items finished\n"));
    assert_eq!(cluster.tasks_in("finished").len(), 11);
    assert!(cluster.list(["frameworks"]).is_empty());
}

#[tokio::test]
async fn the_drf_papers_example_runs_three_and_two() {
    let mut cluster = Cluster::with_master(&[]);
    let mut frameworks = Vec::new();
    for (name, shape) in [("a", "cpus:1;mem:4GiB"), ("b", "cpus:3;mem:1GiB")] {
        let framework = connect(name, &cluster.address()).await;
        for _ in 0..10 {
            framework.submit(Task::command(["sleep", "600"]).resources(shape.parse().unwrap()));
        }
        frameworks.push(framework);
    }
    let waiting = |cluster: &Cluster| cluster.json(["status"])["waiting_tasks"].clone();
    cluster.wait_until("both have declared", || waiting(&cluster) == 20);

    cluster.add_agent(&["--resources", "cpus:9;mem:18GiB"]);
    cluster.wait_until("the cpus are used up", || cluster.tasks_in("running").len() >= 5);
    let tasks = cluster.list(["tasks"]);
    let count = |name| tasks.iter().filter(|task| task["framework"] == name).count();
    assert_eq!((count("a"), count("b")), (3, 2));
    assert_eq!(waiting(&cluster), 15);
}

#[tokio::test]
async fn fault_27_a_kill_ends_a_task_once_at_any_stage() {
    let cluster = Cluster::start();
    let mut framework = connect("kills", &cluster.address()).await;
    let running = framework.submit(until_released(&cluster));
    until_running(&mut framework).await;
    let queued = framework.submit(until_released(&cluster).resources("cpus:99".parse().unwrap()));

    // With the agent stopped, the launch and its kill wait for it side by side.
    let offer = offer_for_one(&mut framework).await;
    cluster.agents[0].daemon.process().signal(Signal::SIGSTOP);
    let launching = offer.launch([until_released(&cluster)]).remove(0);
    let ids = [running, queued.clone(), launching];
    assert!(ids.iter().all(|id| framework.kill(id) && framework.kill(id)));
    cluster.wait_until("the master has the kills", || cluster.tasks_in("killing").len() == 2);
    cluster.agents[0].daemon.process().signal(Signal::SIGCONT);

    assert_eq!(outcomes(&mut framework).await, ids.map(|id| (id, Outcome::Killed)).into());
    assert!(!starts(&cluster).contains(&queued.to_string()));
    assert_eq!(cluster.task_processes(), [0; 0]);
    assert!(!framework.kill(&queued));
}

#[tokio::test]
async fn fault_27_a_kill_that_was_lost_is_repeated() {
    let cluster = Cluster::start();
    let (wire, address) = Wire::to(&cluster);
    let mut framework = connect("kills", &address).await;
    let id = framework.submit(until_released(&cluster));
    until_running(&mut framework).await;
    wire.loses_calls.store(true, SeqCst);
    framework.kill(&id);
    wire.mend();
    assert_eq!(outcomes(&mut framework).await, [(id, Outcome::Killed)].into());
}

#[tokio::test]
async fn fault_28_a_launch_whose_answer_was_lost_runs_once_across_a_restart() {
    let mut cluster = Cluster::start();
    let (wire, address) = Wire::to(&cluster);
    let mut framework = connect("repeats", &address).await;
    let offer = offer_for_one(&mut framework).await;
    wire.loses_events.store(true, SeqCst);
    let id = offer.launch([until_released(&cluster)]).remove(0);
    cluster.wait_until("the task starts", || !starts(&cluster).is_empty());

    cluster.restart_master();
    wire.mend();
    until_running(&mut framework).await;
    release(&cluster);
    assert_eq!(outcomes(&mut framework).await, [(id.clone(), Outcome::Finished)].into());
    assert_eq!(starts(&cluster), [id.to_string()]);

    // Nor does the id start again when it is submitted anew.
    framework.submit(script(&cluster, "true").id(id.clone()));
    assert_eq!(outcomes(&mut framework).await, [(id.clone(), Outcome::Failed)].into());
    assert_eq!(starts(&cluster), [id.to_string()]);
}

#[tokio::test]
async fn fault_29_updates_come_once_and_in_order_although_acknowledgements_are_lost() {
    let mut cluster = Cluster::start();
    let (wire, address) = Wire::to(&cluster);
    let mut framework = connect("updates", &address).await;
    let id = framework.submit(until_released(&cluster));
    until_running(&mut framework).await;

    // Asking for the next event acknowledges the start, into the void. The end finds no master.
    wire.loses_calls.store(true, SeqCst);
    cluster.kill_master();
    let lost = |event| matches!(event, Event::Disconnected { .. }).then_some(());
    until(&mut framework, lost).await;
    release(&cluster);
    cluster.wait_until("the task exits", || cluster.task_processes().is_empty());
    cluster.restart_master();
    wire.mend();
    let about_a_task = |event| match event {
        Event::TaskUpdated { id, status, .. } | Event::TaskEnded { id, status, .. } => {
            Some((id, status.state))
        }
        _ => None,
    };
    let finished = TaskState::Ended(Outcome::Finished);
    assert_eq!(until(&mut framework, about_a_task).await, (id, finished));

    // The end is sent again on the next connection, ahead of any news of a later task.
    wire.loses_calls.store(true, SeqCst);
    assert!(next(&mut framework).await.is_none());
    wire.mend();
    let later = framework.submit(script(&cluster, "true"));
    assert_eq!(outcomes(&mut framework).await, [(later, Outcome::Finished)].into());
    framework.detach().await.unwrap();
    assert_eq!(connect("updates", &cluster.address()).await.tasks(), []);
}

#[tokio::test]
async fn fault_30_a_restarted_program_takes_its_tasks_over_and_fences_the_old_one() {
    let cluster = Cluster::start();
    let mut old = connect("service", &cluster.address()).await;
    let survivor = old.submit(until_released(&cluster));
    until_running(&mut old).await;
    let unhandled = old.submit(script(&cluster, "exit 3"));
    until(&mut old, |event| matches!(event, Event::TaskEnded { .. }).then_some(())).await;

    let rival = Framework::builder("service").exclusive().connect(&cluster.address()).await;
    assert_eq!(rival.unwrap_err().refusal_kind(), Some(RefusalKind::Taken));

    let second = connect("service", &cluster.address()).await;
    assert_eq!(second.id(), old.id());
    let error = within_deadline("the fence", old.next_event()).await.unwrap_err();
    assert_eq!(error.refusal_kind(), Some(RefusalKind::Superseded));
    assert!(error.to_string().contains("newer instance"), "{error}");
    drop((old, second));

    let mut new = connect("service", &cluster.address()).await;
    assert_eq!(new.tasks(), [survivor.clone(), unhandled.clone()]);
    new.submit(until_released(&cluster).id(survivor.clone()));
    release(&cluster);
    let expected = [(survivor, Outcome::Finished), (unhandled, Outcome::Failed)];
    assert_eq!(outcomes(&mut new).await, expected.into());
    assert_eq!(starts(&cluster).len(), 2);
}

#[tokio::test]
async fn detaching_leaves_tasks_running_and_finishing_kills_them() {
    let cluster = Cluster::start();
    let mut framework = connect("leaver", &cluster.address()).await;
    let id = framework.submit(until_released(&cluster));
    until_running(&mut framework).await;
    framework.detach().await.unwrap();

    let framework = connect("leaver", &cluster.address()).await;
    assert_eq!(framework.tasks(), [id]);
    assert_eq!(cluster.tasks_in("running").len(), 1);
    framework.finish().await.unwrap();
    cluster.wait_until("the task is killed", || cluster.tasks_in("killed").len() == 1);
}

/// The test's runtime has one thread, and the harness's waits block it.
#[tokio::test(flavor = "current_thread")]
async fn a_blocked_handler_loses_nothing_and_submitted_work_goes_on() {
    // A heartbeat every half second, and twelve tasks of a second each, two at a time.
    let mut cluster = Cluster::with_master(&["--agent-timeout", "2s"]);
    cluster.add_agent(&["--resources", "cpus:2;mem:1GiB"]);
    let mut framework = connect("slow", &cluster.address()).await;
    let ids: Vec<_> = (0..12).map(|_| framework.submit(script(&cluster, "sleep 1"))).collect();
    until_running(&mut framework).await;

    cluster.wait_until("half have finished", || cluster.tasks_in("finished").len() >= 6);
    cluster.restart_master();
    cluster.wait_until("all have finished", || cluster.tasks_in("finished").len() == 12);

    let expected = ids.into_iter().map(|id| (id, Outcome::Finished)).collect();
    assert_eq!(outcomes(&mut framework).await, expected);
    assert_eq!(starts(&cluster).len(), 12);
}

#[tokio::test]
async fn a_silent_master_is_noticed_and_a_dead_address_is_skipped() {
    let mut cluster = Cluster::with_master(&["--agent-timeout", "2s"]);
    cluster.add_agent(&[]);
    let (dead, (wire, address)) = (ReservedPort::reserve(), Wire::to(&cluster));
    let mut framework = connect("listener", &format!("{},{address}", dead.address())).await;
    wire.loses_events.store(true, SeqCst);
    let lost =
        |event| if let Event::Disconnected { message, .. } = event { Some(message) } else { None };
    assert!(until(&mut framework, lost).await.contains("silent"));

    let id = framework.submit(script(&cluster, "true"));
    wire.mend();
    assert_eq!(outcomes(&mut framework).await, [(id, Outcome::Finished)].into());
}

#[tokio::test]
async fn more_shapes_than_the_master_allows_demands_all_run() {
    let cluster = Cluster::start();
    let mut framework = connect("shapes", &cluster.address()).await;
    let shape = |n| format!("cpus:0.1;mem:{}KiB", 32_768 + n).parse().unwrap();
    for n in 0..1100 {
        framework.submit(Task::command(["true"]).resources(shape(n)));
    }
    let outcomes = outcomes(&mut framework).await;
    assert_eq!(outcomes.values().filter(|&&outcome| outcome == Outcome::Finished).count(), 1100);
}

#[tokio::test]
async fn mistakes_get_clear_answers() {
    let port = ReservedPort::reserve();
    let error = Framework::builder("x").connect(&port.address().to_string()).await.unwrap_err();
    assert!(error.to_string().starts_with(&format!("cannot reach a master at {}", port.address())));

    let cluster = Cluster::with_master(&[]);
    let error = Framework::builder("../x").connect(&cluster.address()).await.unwrap_err();
    assert!(error.to_string().starts_with("invalid framework name"), "{error}");

    let mut framework = connect("mistakes", &cluster.address()).await;
    framework.submit(Task::command([""]));
    let Some(Event::TaskEnded { status, .. }) = next(&mut framework).await else { panic!() };
    assert_eq!(status.reason, Some(Reason::InvalidTask));

    framework.reconcile(["never-launched".parse().unwrap()]);
    assert!(matches!(next(&mut framework).await, Some(Event::Reconciled { status: None, .. })));

    cluster.allot(["framework", "teardown", "mistakes"]).success();
    let error = within_deadline("the teardown", framework.wait_for_event()).await.unwrap_err();
    assert_eq!(error.refusal_kind(), Some(RefusalKind::NotFound));
}
