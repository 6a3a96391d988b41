//! The SDK's open offers, roles and watch, against a real master and agent.

use std::time::Duration;

use allot_sdk::{Framework, Operator, Outcome, RoleName};
use allot_tests::{Cluster, within_deadline};

use crate::schedulers::*;

const HOUR: Duration = Duration::from_secs(3600);

#[tokio::test]
async fn open_offers_follow_revive_and_suppress_by_role_and_outlast_the_master() {
    let mut cluster = sixteen(&["--offer-hold", "30min"]);
    let [web, batch]: [RoleName; 2] = ["web", "batch"].map(|name| name.parse().unwrap());
    let builder = Framework::builder("both").role("web").role("batch");
    let mut both = join(&cluster, builder.minimum_offer("cpus:8".parse().unwrap())).await;
    both.revive_roles(std::slice::from_ref(&batch)).unwrap();
    let offer = next_offer(&mut both).await;
    assert_eq!((offer.role(), offer.is_open()), (&batch, true));
    assert!((HOUR / 4..=HOUR / 2).contains(&offer.held_for()));
    assert!(offer.expires_in() > HOUR / 2);
    offer.decline_for(HOUR);
    both.revive();
    both.suppress_roles(std::slice::from_ref(&web)).unwrap();

    cluster.restart_master();
    let reconnected = |event| matches!(event, allot_sdk::Event::Reconnected { .. }).then_some(());
    until(&mut both, "the master is back", reconnected).await;
    let offer = next_offer(&mut both).await;
    assert_eq!(offer.role(), &batch);
    offer.launch([sleep("600", size(12, 1))]);
    next_running(&mut both).await;
    assert!(cluster.list(["offers"]).is_empty(), "4 cpus are below the minimum");
    assert_eq!(cluster.tasks_in("running")[0]["role"], "batch");
    both.set_minimum_offer("cpus:4".parse().unwrap()).unwrap();
    assert_eq!(next_offer(&mut both).await.resources(), size(4, 15));
}

#[tokio::test]
async fn submitted_tasks_run_whatever_the_program_does_with_its_open_offers() {
    let cluster = sixteen(&["--agent-timeout", "8s"]);
    let mut framework = open(&cluster, "mixed").await;
    let kept = next_offer(&mut framework).await;
    framework.submit(sleep("0", size(16, 16)));
    assert_eq!(next_end(&mut framework).await.1, Outcome::Finished);
    assert!(kept.is_rescinded());
    framework.finish().await.unwrap();

    for suppresses in [false, true] {
        let mut framework = open(&cluster, &format!("refuser-{suppresses}")).await;
        next_offer(&mut framework).await.decline_for(HOUR);
        if suppresses {
            framework.suppress();
        }
        framework.submit(sleep("0", size(1, 1)));
        assert_eq!(next_end(&mut framework).await.1, Outcome::Finished);
        framework.finish().await.unwrap();
    }
}

#[tokio::test]
async fn a_watch_follows_the_agents_across_a_restart_of_the_master_and_holds_nothing() {
    let mut cluster = Cluster::start();
    let framework = plain(&cluster, "watcher").await;
    let mut watch = framework.watch_agents();
    assert!(within_deadline("the listing", watch.next()).await.unwrap().reset);
    assert_eq!(watch.agents().len(), 1);
    cluster.restart_master();
    cluster.add_agent(&[]);
    framework.submit(sleep("600", size(1, 1)));
    within_deadline("the watch sees both agents and the task", async {
        while watch.agents().len() < 2 || watch.agents().all(|agent| agent.live_tasks == 0) {
            watch.next().await.unwrap();
        }
    })
    .await;
    let operator = Operator::connect(&cluster.address()).await.unwrap();
    assert!(operator.offers().await.unwrap().is_empty());
}
