//! Revocation as frameworks on the SDK meet it.

use std::collections::BTreeSet;

use allot_sdk::{Event, Framework, Outcome, Reason, Task, TaskId, TaskState};
use allot_tests::{Cluster, within_deadline};
use tokio::sync::mpsc;

use super::{QUICK, cluster, guarantee};
use crate::executor_link::install;
use crate::run::start;

async fn connect(cluster: &Cluster, name: &str) -> Framework {
    Framework::builder(name).role(name).connect(&cluster.address()).await.unwrap()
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

/// Runs a framework in the background, which submits what it is sent.
fn engine(mut framework: Framework) -> mpsc::UnboundedSender<Task> {
    let (sender, mut tasks) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                task = tasks.recv() => match task {
                    Some(task) => drop(framework.submit(task)),
                    None => return,
                },
                event = framework.wait_for_event() => drop(event.unwrap()),
            }
        }
    });
    sender
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn four_engines_end_with_a_quarter_of_the_memory_each_and_idle_executors_go_first() {
    const NAMES: [&str; 4] = ["a", "b", "c", "d"];
    const EXECUTORS: usize = 8;
    let mut cluster = cluster(&QUICK, "cpus:8;mem:1GiB");
    cluster.add_agent(&["--resources", "cpus:8;mem:1GiB"]);
    let executor = Task::executor([install(&cluster, "puppet")])
        .resources("cpus:0.1;mem:256MiB".parse().unwrap());
    let running = |are_executors: bool| {
        let tasks = cluster.tasks_in("running");
        NAMES.map(|name| {
            let own = tasks.iter().filter(|task| task["framework"] == name);
            own.filter(|task| task["is_executor"] == are_executors).count()
        })
    };

    let mut engines = Vec::new();
    for name in NAMES {
        let engine = engine(connect(&cluster, name).await);
        (0..EXECUTORS).for_each(|_| engine.send(executor.clone()).unwrap());
        engines.push(engine);
        let share = EXECUTORS / engines.len();
        cluster.wait_until("each that has come has its share", || {
            running(true)[..engines.len()].iter().all(|&held| held >= share)
        });
        if name == "a" {
            (0..2).for_each(|_| engines[0].send(Task::in_executor("wait")).unwrap());
            cluster.wait_until("the first is at work", || running(false)[0] == 2);
        }
    }

    engines.iter().for_each(|engine| engine.send(Task::in_executor("finish")).unwrap());
    cluster.wait_until("all four make progress", || {
        let finished = cluster.tasks_in("finished");
        finished.iter().map(|task| task["framework"].as_str()).collect::<BTreeSet<_>>().len() == 4
    });
    assert_eq!((running(true), running(false)), ([2; 4], [2, 0, 0, 0]));
    let revoked = cluster.tasks_in("revoked");
    let is_idle_executor = |task: &serde_json::Value| task["is_executor"] == true;
    assert!(revoked.iter().all(is_idle_executor), "{revoked:?}");
    assert!(revoked.iter().all(|task| task["reason"] == "fair_share"), "{revoked:?}");
    // Four for the second, and two for each of the others. If the third takes both from one, that
    // one may win another back before the fourth comes.
    assert!((8..=9).contains(&revoked.len()), "{revoked:?}");
}

#[tokio::test]
async fn a_framework_answers_a_notice_by_giving_up_another_task() {
    let cluster =
        cluster(&["--revoke-after", "10s", "--revoke-notice", "5s"], "cpus:0.08;mem:1GiB");
    guarantee(&cluster, "cpus:0.04");
    let mut framework = connect(&cluster, "borrower").await;
    let task = Task::command(["sleep", "600"]).resources("cpus:0.04;mem:32MiB".parse().unwrap());
    let ids = [(); 2].map(|()| framework.submit(task.clone()));
    let running = |event| match event {
        Event::TaskUpdated { status, .. } if status.state == TaskState::Running => {
            Some(status.task)
        }
        Event::TaskEnded { status, .. } => panic!("{status:?}"),
        _ => None,
    };
    for _ in &ids {
        until(&mut framework, running).await;
    }

    let owner = start(&cluster, &["--role", "owner"], "true");
    let notice = |event| match event {
        Event::Revocation { id, tasks, reason, refusal, .. } => Some((id, tasks, reason, refusal)),
        _ => None,
    };
    let (revocation, chosen, reason, _) = until(&mut framework, notice).await;
    assert_eq!((chosen.len(), reason), (1, Some(Reason::Guarantee)));
    let other: TaskId = ids.into_iter().find(|id| *id != chosen[0]).unwrap();

    framework.substitute(&revocation, []);
    framework.substitute(&revocation, [other.clone()]);
    let (_, tasks, _, refusal) = until(&mut framework, notice).await;
    assert_eq!((&tasks, refusal.as_deref()), (&chosen, Some("those tasks would not free enough")));
    let (id, tasks, _, refusal) = until(&mut framework, notice).await;
    assert_eq!((id, tasks, refusal), (revocation, vec![other.clone()], None));

    // The SDK queues it again, and it starts when the owner is done.
    assert_eq!(until(&mut framework, running).await.as_str(), format!("{other}.rerun-1"));
    owner.wait().success();
    let revoked = cluster.tasks_in(&Outcome::Revoked.to_string());
    assert!(revoked.len() == 1 && revoked[0]["id"] == other.as_str(), "{revoked:?}");
}
