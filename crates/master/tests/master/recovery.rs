//! What a master finds in its data directory.

use std::time::Duration;

use allot_master::{Error, FORMAT, Master};
use allot_proto::v1::{self, TaskState};
use allot_store::{Batch, Format, Store};
use tonic::Code;

use crate::clients::{Agent, Framework, registration, task};
use crate::fixture::{Fixture, config, until};

#[tokio::test]
async fn a_restart_on_the_same_port_keeps_the_cluster_and_raises_the_epoch() {
    let cluster = Fixture::start().await;
    let mut agent = Agent::register(&cluster.channel, registration("a", 4)).await;
    let mut framework = Framework::subscribe(&cluster.channel, "f").await;
    let offer = framework.launch(vec![task("t")]).await;
    agent.assignment().await;
    agent.report("t", 1, TaskState::Running).await;
    let before = cluster.status().await;

    // With both streams open, and the update not acknowledged.
    let cluster = cluster.stop().await.start().await;
    assert_eq!(agent.error().await.code(), Code::Unavailable);
    assert_eq!(framework.error().await.code(), Code::Unavailable);
    let after = cluster.status().await;
    assert_eq!((&after.cluster_id, after.epoch), (&before.cluster_id, before.epoch + 1));
    assert_eq!((after.agents, after.frameworks, after.live_tasks), (1, 1, 1));
    assert_eq!(after.capacity.unwrap().used, before.capacity.unwrap().used);

    let mut framework = Framework::subscribe(&cluster.channel, "f").await;
    assert_eq!(framework.update().await.state(), TaskState::Running);
    framework.accept(&offer, vec![task("t")]);
    framework.accepted().await;
    assert_eq!(cluster.status().await.live_tasks, 1);

    let cluster = cluster.stop().await.start().await;
    assert_eq!(cluster.status().await.epoch, before.epoch + 2);
}

#[tokio::test]
async fn history_on_disk_is_bounded() {
    let cluster = Fixture::with(|config| config.settings.task_history = 5).await;
    let mut agent = Agent::register(&cluster.channel, registration("a", 1)).await;
    let mut framework = Framework::subscribe(&cluster.channel, "f").await;
    for number in 10..40 {
        let id = format!("t{number}");
        framework.launch(vec![task(&id)]).await;
        agent.assignment().await;
        agent.report(&id, 1, TaskState::Finished).await;
        assert_eq!(framework.update().await.state(), TaskState::Finished);
    }
    let listed = async || {
        let response = cluster.operator().list_tasks(v1::ListTasksRequest::default()).await;
        response.unwrap().into_inner().tasks.len()
    };
    until(async || listed().await == 5).await;

    let entries = cluster.stop().await.store().entries().unwrap();
    let keys: Vec<_> = entries.iter().map(|(key, _)| str::from_utf8(key).unwrap()).collect();
    let ids = |prefix| keys.iter().filter_map(|key| key.strip_prefix(prefix)).collect::<Vec<_>>();
    assert_eq!(ids("task/"), ["t35", "t36", "t37", "t38", "t39"]);
    assert_eq!(ids("progress/"), ids("task/"));
    let others = keys.len() - ids("archive").len();
    assert_eq!(others, 10 + 3, "besides: the cluster, the agent and the framework");
}

#[tokio::test]
async fn a_data_directory_in_use_is_refused() {
    let cluster = Fixture::start().await;
    let error = Master::start(config(&cluster.stopped.config.data_dir)).await.unwrap_err();
    assert!(error.to_string().contains("is in use by another process"), "{error}");
    assert_eq!(cluster.status().await.epoch, 1);
}

#[tokio::test]
async fn a_newer_format_and_an_agents_directory_are_refused() {
    let newer = Format { version: FORMAT.version + 1, ..FORMAT };
    for (format, words) in [(newer, "newer"), (Format { kind: "agent", ..FORMAT }, "another kind")]
    {
        let dir = tempfile::tempdir().unwrap();
        drop(Store::open(dir.path(), format).unwrap());
        let error = Master::start(config(dir.path())).await.unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[tokio::test]
async fn a_damaged_record_is_named_and_not_skipped() {
    let stopped = Fixture::start().await.stop().await;
    let mut batch = Batch::new();
    batch.put("task/t", [0xff; 3]);
    stopped.store().commit(batch).unwrap();
    let error = Master::start(config(&stopped.config.data_dir)).await.unwrap_err();
    assert!(
        matches!(&error, Error::Damaged { detail, .. } if detail.contains("task/t")),
        "{error}"
    );
}

#[tokio::test]
async fn a_timeout_of_zero_is_refused() {
    let dir = tempfile::tempdir().unwrap();
    let mut config = config(dir.path());
    config.settings.offer_lease = Duration::ZERO;
    assert!(matches!(Master::start(config).await, Err(Error::ZeroDuration("offer-lease"))));
}
