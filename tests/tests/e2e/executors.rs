//! Custom executors, with the SDK on both sides of a real master and agent.

use std::collections::BTreeMap;

use allot_sdk::{
    Demand, Event, Framework, Offer, Outcome, Reason, Resources, Task, TaskId, TaskState,
    TaskStatus,
};
use allot_tests::{Cluster, within_deadline};

use crate::executor_link::install;

async fn connect(cluster: &Cluster) -> Framework {
    Framework::builder("engine").connect(&cluster.address()).await.unwrap()
}

fn puppet(cluster: &Cluster) -> Task {
    Task::executor([install(cluster, "puppet")]).resources("cpus:0.5;mem:256MiB".parse().unwrap())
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

async fn until_running(framework: &mut Framework, task: &TaskId) {
    let running = |event| match event {
        Event::TaskUpdated { id, status, .. } => {
            (id == *task && status.state == TaskState::Running).then_some(())
        }
        Event::TaskEnded { status, .. } => panic!("{status:?}"),
        _ => None,
    };
    until(framework, running).await;
}

async fn ends(framework: &mut Framework, count: usize) -> BTreeMap<TaskId, TaskStatus> {
    let mut ends = BTreeMap::new();
    let all = |event| {
        if let Event::TaskEnded { id, status, .. } = event {
            ends.insert(id, status);
        }
        (ends.len() == count).then_some(())
    };
    until(framework, all).await;
    ends
}

/// Waits for an offer of exactly these cpus and memory.
async fn offer_of(framework: &mut Framework, wanted: &str) -> Offer {
    let wanted: Resources = wanted.parse().unwrap();
    let key = "exact".parse().unwrap();
    framework.declare(Demand::new(key, wanted, 1)).unwrap();
    until(framework, |event| if let Event::Offer(offer) = event { Some(offer) } else { None }).await
}

async fn used(cluster: &Cluster) -> Resources {
    let operator = allot_sdk::Operator::connect(&cluster.address()).await.unwrap();
    let capacity = operator.status().await.unwrap().capacity.unwrap();
    capacity.used.unwrap_or_default().try_into().unwrap()
}

#[test]
fn the_spark_example_runs() {
    let cluster = Cluster::start();
    let mut command = std::process::Command::new(install(&cluster, "spark"));
    command.env("ALLOT_MASTER", cluster.address()).env_remove("ALLOT_EXECUTOR_SECRET");
    let stdout = cluster.start(&mut command).wait().success().stdout;
    assert!(stdout.ends_with("the sum of 1000000 rows is 500000500000\n"), "{stdout}");
    assert_eq!(cluster.tasks_in("finished").len(), 20);
    cluster.wait_until("the executors are gone", || cluster.task_processes().is_empty());
}

#[tokio::test]
async fn an_executor_is_charged_once_and_until_it_exits() {
    let cluster = Cluster::with_agent(&["--resources", "cpus:4;mem:4096MiB"]);
    let mut framework = connect(&cluster).await;
    let (executor, gate): (TaskId, _) = ("e".parse().unwrap(), cluster.scratch().join("gate"));
    let task = Task::in_executor(format!("finish-after {}", gate.display()))
        .resources("cpus:1;mem:1024MiB".parse().unwrap())
        .on_executor(executor.clone());
    let offer = offer_of(&mut framework, "cpus:4;mem:4096MiB").await;
    assert_eq!(offer.executors(), []);
    let ids = offer.launch([puppet(&cluster).id(executor.clone()), task.clone(), task]);
    until_running(&mut framework, &ids[2]).await;
    assert_eq!(used(&cluster).await, "cpus:2.5;mem:2304MiB".parse().unwrap());
    let rest = offer_of(&mut framework, "cpus:1.5;mem:1792MiB").await;
    assert_eq!(rest.executors(), std::slice::from_ref(&executor));
    rest.decline();

    std::fs::write(gate, "").unwrap();
    let ended = ends(&mut framework, 2).await;
    assert!(ended.values().all(|end| end.message == "released"), "{ended:?}");
    assert_eq!(used(&cluster).await, "cpus:0.5;mem:256MiB".parse().unwrap());

    framework.send_message(&executor, "leave").unwrap();
    assert_eq!(ends(&mut framework, 1).await[&executor].state.outcome(), Some(Outcome::Finished));
    assert_eq!(used(&cluster).await, Resources::default());
}

#[tokio::test]
async fn messages_and_kills_reach_an_executor_and_its_tasks_have_no_output_of_their_own() {
    let cluster = Cluster::start();
    let mut framework = connect(&cluster).await;
    let task = framework.submit(Task::in_executor("wait"));
    let executor = framework.submit(puppet(&cluster));
    until_running(&mut framework, &task).await;

    for sent in [b"hello".to_vec(), vec![0xff; 64 * 1024]] {
        framework.send_message(&executor, sent.clone()).unwrap();
        let message = |event| match event {
            Event::Message { executor, data, .. } => Some((executor, data)),
            _ => None,
        };
        assert_eq!(until(&mut framework, message).await, (executor.clone(), sent));
    }
    let refusal = framework.send_message(&executor, vec![0; 64 * 1024 + 1]).unwrap_err();
    assert!(refusal.to_string().contains("65536"), "{refusal}");

    let logs = cluster.allot(["logs", task.as_str()]).failure().stderr;
    assert!(logs.contains(executor.as_str()), "{logs}");

    let choosy = framework.submit(Task::in_executor("finish").on_executor(executor.clone()));
    framework.kill(&task);
    let ended = ends(&mut framework, 2).await;
    assert_eq!(ended[&choosy].reason, Some(Reason::InvalidTask));
    assert_eq!(ended[&task].reason, Some(Reason::KilledByFramework));
    assert_eq!(framework.tasks(), [executor]);
}
