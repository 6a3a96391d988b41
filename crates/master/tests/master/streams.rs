//! Peers that misbehave lose their own stream, and nothing more.

use std::time::Duration;

use allot_model::limits::WIRE_BYTES;
use allot_proto::v1::operator_client::OperatorClient;
use allot_proto::v1::{self, agent_report::Report, scheduler_call::Call, scheduler_event::Event};
use tonic::Code;

use crate::clients::{Agent, Framework, registration, subscribe, task};
use crate::fixture::{Fixture, soon, until};

async fn impatient_master() -> Fixture {
    Fixture::with(|config| config.settings.agent_timeout = Duration::from_millis(600)).await
}

fn task_ref(id: String) -> v1::TaskRef {
    v1::TaskRef { task_id: id, ..Default::default() }
}

#[tokio::test]
async fn a_malformed_call_ends_its_stream_with_the_cause() {
    let cluster = Fixture::start().await;
    let kill = |id: String| Some(Call::Kill(task_ref(id)));
    for (call, cause) in [
        (kill("../etc".into()), "invalid task id \"../etc\""),
        (Some(subscribe("a/../b")), "invalid framework name"),
        (kill("x".repeat(WIRE_BYTES)), "too large"),
        (None, "call"),
    ] {
        let channel = cluster.stopped.endpoint().connect().await.unwrap();
        let mut framework = Framework::subscribe(&channel, "f").await;
        framework.sender.send(v1::SchedulerCall { call }).unwrap();
        let error = framework.error().await;
        assert_eq!(error.code(), Code::InvalidArgument, "{error}");
        assert!(error.message().contains(cause), "{error}");
    }

    let mut agent = Agent::open(&cluster.channel).await;
    agent.send(Report::Register(registration("../a", 1)));
    let error = agent.error().await;
    assert_eq!(error.code(), Code::InvalidArgument);
    assert!(error.message().contains("\"../a\""), "{error}");
    until(async || cluster.status().await.connected_frameworks == 0).await;
    assert_eq!(cluster.status().await.agents, 0);
}

#[tokio::test]
async fn nothing_counts_after_a_refusal() {
    let cluster = Fixture::start().await;
    let mut framework = Framework::open(&cluster.channel).await;
    framework.declare(1);
    framework.send(subscribe("late"));
    assert_eq!(framework.error().await.code(), Code::InvalidArgument);
    assert_eq!(cluster.status().await.frameworks, 0);
}

#[tokio::test]
async fn a_stream_that_says_nothing_gets_no_heartbeat_and_is_ended() {
    let cluster = impatient_master().await;
    let mut framework = Framework::open(&cluster.channel).await;
    let mut agent = Agent::open(&cluster.channel).await;
    let error = soon(framework.stream.message()).await.unwrap_err();
    assert!(error.message().starts_with("no Subscribe within"), "{error}");
    assert!(agent.error().await.message().starts_with("no Register within"));
}

#[tokio::test]
async fn a_subscriber_that_never_reads_is_disconnected_and_told_why() {
    let cluster = impatient_master().await;
    let narrow = cluster.stopped.endpoint().initial_stream_window_size(16 * 1024);
    let mut deaf = Framework::subscribe(&narrow.connect().await.unwrap(), "deaf").await;
    let mut attentive = Framework::subscribe(&cluster.channel, "attentive").await;
    let tasks: Vec<_> = (0..1000).map(|number| task_ref(format!("{number:0>200}"))).collect();
    for _ in 0..20 {
        deaf.send(Call::Reconcile(v1::Reconcile { tasks: tasks.clone() }));
    }
    until(async || {
        assert!(matches!(attentive.next().await, Event::Heartbeat(_)));
        cluster.status().await.connected_frameworks == 1
    })
    .await;
    let error = deaf.error().await;
    assert_eq!(error.code(), Code::ResourceExhausted);
    assert!(error.message().contains("not reading"), "{error}");
}

#[tokio::test]
async fn a_framework_that_hangs_up_frees_its_offer() {
    let cluster = Fixture::start().await;
    let _agent = Agent::register(&cluster.channel, registration("a", 1)).await;
    let mut framework = Framework::subscribe(&cluster.channel, "f").await;
    framework.declare(1);
    framework.offer().await;
    drop(framework);
    until(async || cluster.status().await.connected_frameworks == 0).await;
    assert_eq!(cluster.status().await.offers, 0);
}

#[tokio::test]
async fn a_teardown_is_answered_though_the_caller_has_stopped_sending() {
    let cluster = Fixture::start().await;
    let mut agent = Agent::register(&cluster.channel, registration("a", 1)).await;
    let mut framework = Framework::subscribe(&cluster.channel, "f").await;
    framework.launch(vec![task("t")]).await;
    agent.assignment().await;
    framework.send(Call::Teardown(v1::Teardown {}));
    framework.sender = tokio::sync::mpsc::unbounded_channel().0;
    until(async || matches!(framework.next().await, Event::TornDown(_))).await;
    assert_eq!(soon(framework.stream.message()).await.unwrap(), None);
    assert!(matches!(agent.next().await, v1::agent_order::Order::Kill(_)));
}

#[tokio::test]
async fn a_launch_goes_through_while_more_callers_poll_than_there_is_room_for() {
    let cluster = Fixture::start().await;
    let mut agent = Agent::register(&cluster.channel, registration("a", 1)).await;
    let mut framework = Framework::subscribe(&cluster.channel, "f").await;
    let (answered, mut answers) = tokio::sync::mpsc::unbounded_channel();
    let mut pollers = tokio::task::JoinSet::new();
    for _ in 0..4 {
        let client = OperatorClient::new(cluster.stopped.endpoint().connect().await.unwrap());
        for (mut client, answered) in vec![(client, answered.clone()); 100] {
            pollers.spawn(async move {
                while client.list_agents(v1::ListAgentsRequest::default()).await.is_ok() {
                    let _ = answered.send(());
                }
            });
        }
    }
    soon(answers.recv()).await;
    framework.launch(vec![task("t")]).await;
    assert_eq!(agent.assignment().await.id, "t");
    assert!(pollers.try_join_next().is_none(), "a poller was refused");
}
