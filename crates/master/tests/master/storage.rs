//! Offers never wait for storage, and nothing that depends on storage runs ahead of it.

use allot_master::Error;
use allot_proto::v1::{self, scheduler_event::Event};
use tonic::Code;

use crate::clients::{Agent, Framework, registration, task};
use crate::fixture::{Fixture, soon, until};

#[tokio::test]
async fn a_stalled_sync_holds_back_a_launch_and_nothing_else() {
    let cluster = Fixture::start().await;
    let mut agent = Agent::register(&cluster.channel, registration("a", 2)).await;
    let mut launcher = Framework::subscribe(&cluster.channel, "launcher").await;
    let mut peer = Framework::subscribe(&cluster.channel, "peer").await;
    cluster.settle().await;

    let before = cluster.disk.batches();
    cluster.disk.set(|disk| disk.stalled = true);
    launcher.declare(1);
    let offer = launcher.offer().await;
    launcher.accept(&offer, vec![task("held")]);
    until(async || cluster.disk.batches() > before).await;

    peer.declare(1);
    let first = peer.offer().await;
    peer.decline(first.clone());
    assert_ne!(peer.offer().await.id, first.id, "the decline was heard, and its filter ran out");
    assert!(matches!(launcher.next().await, Event::Heartbeat(_)), "Launched must wait");
    agent.heartbeat().await;
    let status = cluster.status().await;
    assert!(status.uncommitted_changes > 0 && status.live_tasks == 1, "{status:?}");

    cluster.disk.set(|disk| disk.stalled = false);
    assert_eq!(agent.assignment().await.id, "held");
    launcher.accepted().await;
}

#[tokio::test]
async fn a_thousand_offers_write_nothing() {
    let cluster = Fixture::start().await;
    let mut agents = Vec::new();
    for number in 0..250 {
        let register = registration(&format!("a{number}"), 1);
        agents.push(Agent::register(&cluster.channel, register).await);
    }
    let mut framework = Framework::subscribe(&cluster.channel, "picky").await;
    cluster.settle().await;
    let (batches, changes) = (cluster.disk.batches(), cluster.status().await.changes);
    assert!(changes > 250 && batches > 1, "the counters see the registrations");

    framework.declare(1000);
    let mut seen = std::collections::BTreeSet::new();
    for _ in 0..1000 {
        let offer = framework.offer().await;
        assert!(seen.insert(offer.id.clone()));
        framework.decline(offer);
    }
    for agent in &mut agents {
        agent.heartbeat().await;
    }
    assert_eq!(cluster.status().await.changes, changes);
    let disk = cluster.disk.clone();
    cluster.stop().await;
    assert_eq!(disk.batches(), batches);
}

#[tokio::test]
async fn an_agent_is_written_only_when_it_has_changed() {
    // With an archive, each connection is also stored as an event.
    let cluster = Fixture::with(|config| config.has_archive = false).await;
    let mut agent = Agent::register(&cluster.channel, registration("a", 1)).await;
    cluster.settle().await;
    let before = cluster.disk.batches();

    for (rack, writes) in [("r1", 0), ("r1", 0), ("r2", 1), ("r2", 1)] {
        drop(agent);
        until(async || cluster.status().await.connected_agents == 0).await;
        let mut register = registration("a", 1);
        register.info.as_mut().unwrap().attributes.insert("rack".into(), rack.into());
        agent = Agent::register(&cluster.channel, register).await;
        cluster.settle().await;
        assert_eq!(cluster.disk.batches(), before + writes);
    }
}

#[tokio::test]
async fn a_failed_write_stops_the_master_and_its_launch_never_happened() {
    let mut cluster = Fixture::start().await;
    let mut agent = Agent::register(&cluster.channel, registration("a", 1)).await;
    let mut framework = Framework::subscribe(&cluster.channel, "f").await;
    cluster.settle().await;
    cluster.disk.set(|disk| disk.full = true);
    framework.declare(1);
    let offer = framework.offer().await;
    framework.accept(&offer, vec![task("doomed")]);

    let error = soon(cluster.master.failed()).await;
    assert!(matches!(error, Error::WriteFailed(_)), "{error}");
    assert!(error.to_string().contains("no storage space"), "{error}");
    assert_eq!(soon(agent.stream.message()).await.unwrap_err().code(), Code::Unavailable);
    assert_eq!(framework.error().await.code(), Code::Unavailable);

    let cluster = cluster.stop().await.start().await;
    let v1::ClusterStatus { agents, live_tasks, .. } = cluster.status().await;
    assert_eq!((agents, live_tasks), (1, 0));
}
