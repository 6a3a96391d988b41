//! The stream of changes to agents.

use std::collections::BTreeSet;
use std::time::Duration;

use allot_proto::v1;
use tonic::{Code, Status, Streaming};

use crate::clients::{Agent, Framework, cpus, registration, task};
use crate::fixture::{Fixture, soon, until};

type Watch = Streaming<v1::AgentChanges>;

async fn watch(cluster: &Fixture) -> Result<Watch, Status> {
    Ok(soon(cluster.operator().watch_agents(v1::WatchAgentsRequest {})).await?.into_inner())
}

async fn next(watch: &mut Watch) -> v1::AgentChanges {
    soon(watch.message()).await.unwrap().unwrap()
}

/// Reads on to the first message that `is_it` accepts. None before it may be empty.
async fn read_to(watch: &mut Watch, is_it: impl Fn(&v1::AgentChanges) -> bool) {
    for _ in 0..100 {
        let changes = next(watch).await;
        assert!(!changes.reset && changes.agents.len() + changes.removed_ids.len() > 0);
        if is_it(&changes) {
            return;
        }
    }
    panic!("the change never came");
}

#[tokio::test]
async fn a_watch_lists_then_follows_what_changes_and_ends_with_the_master() {
    let cluster = Fixture::start().await;
    let _idle = Agent::register(&cluster.channel, registration("idle", 0)).await;
    let mut watch = watch(&cluster).await.unwrap();
    let first = next(&mut watch).await;
    assert_eq!((first.reset, first.caught_up, first.agents.len()), (true, true, 1));

    let _agent = Agent::register(&cluster.channel, registration("a", 4)).await;
    let mut framework = Framework::subscribe(&cluster.channel, "f").await;
    framework.launch(vec![task("t")]).await;
    read_to(&mut watch, |changes| {
        let [agent] = &changes.agents[..] else { panic!("{changes:?}") };
        assert_eq!(agent.info.as_ref().unwrap().id, "a");
        agent.live_tasks == 1 && agent.capacity.as_ref().unwrap().free == cpus(3)
    })
    .await;

    cluster.stop().await;
    assert_eq!(soon(watch.message()).await.unwrap_err().code(), Code::Unavailable);
}

#[tokio::test]
async fn a_lost_agent_is_reported_as_removed() {
    let cluster = Fixture::with(|config| {
        config.settings.agent_timeout = Duration::from_millis(400);
        config.settings.lost_after = Duration::from_millis(400);
    })
    .await;
    let mut watch = watch(&cluster).await.unwrap();
    assert_eq!(next(&mut watch).await.agents, []);
    drop(Agent::register(&cluster.channel, registration("a", 1)).await);
    read_to(&mut watch, |changes| changes.removed_ids == ["a"]).await;
}

#[tokio::test]
async fn a_listing_of_several_pages_is_whole_at_its_last() {
    let cluster = Fixture::start().await;
    let mut agents = Vec::new();
    for number in 0..520 {
        agents
            .push(Agent::register(&cluster.channel, registration(&format!("a{number}"), 1)).await);
    }
    let mut watch = watch(&cluster).await.unwrap();
    let pages = [next(&mut watch).await, next(&mut watch).await];
    assert_eq!(pages.each_ref().map(|it| (it.reset, it.caught_up)), [(true, false), (false, true)]);
    let ids = pages.into_iter().flat_map(|page| page.agents).map(|agent| agent.info.unwrap().id);
    assert_eq!(BTreeSet::from_iter(ids).len(), 520);
}

#[tokio::test]
async fn watchers_are_bounded_and_one_that_leaves_makes_room() {
    let cluster = Fixture::start().await;
    let mut watches = Vec::new();
    for _ in 0..128 {
        watches.push(watch(&cluster).await.unwrap());
    }
    let refused = watch(&cluster).await.unwrap_err();
    assert!(refused.code() == Code::Unavailable && refused.message().contains("128"), "{refused}");
    watches.pop();
    until(async || watch(&cluster).await.is_ok()).await;
}
