//! Offers cannot be hoarded, fragmented or starved: SDK frameworks against a real master and agent.

use std::time::Duration;

use allot_proto::v1;
use allot_sdk::{Event, Framework, Operator, Outcome, Resources, TaskId, TaskState, api};
use allot_tests::{Cluster, within_deadline};

use crate::schedulers::*;

fn small() -> Resources {
    "cpus:1;mem:32MiB".parse().unwrap()
}

fn amount(resources: &Option<api::Resources>) -> Resources {
    resources.clone().unwrap_or_default().try_into().unwrap()
}

async fn operator(cluster: &Cluster) -> Operator {
    Operator::connect(&cluster.address()).await.unwrap()
}

async fn view(operator: &Operator, name: &str) -> api::FrameworkView {
    let mut all = operator.frameworks().await.unwrap().into_iter();
    all.find(|view| view.info.as_ref().unwrap().name == name).unwrap()
}

async fn peer_runs_beside(count: usize) {
    let cluster = sixteen(&[]);
    let operator = operator(&cluster).await;
    let mut hoarders = vec![Background::hoard(open(&cluster, "hoarder-0").await)];
    let has_all = async || amount(&view(&operator, "hoarder-0").await.offered) == size(16, 16);
    eventually("the hoarder is offered everything", has_all).await;
    assert_eq!(cluster.json(["status"])["capacity"]["used"]["cpus"], 0.0);
    assert_eq!(cluster.list(["frameworks"])[0]["share"], 0.0);
    for number in 1..count {
        hoarders.push(Background::hoard(open(&cluster, &format!("hoarder-{number}")).await));
    }

    let mut peer = plain(&cluster, "peer").await;
    for _ in 0..48 {
        peer.submit(sleep("0", small()));
    }
    for _ in 0..48 {
        assert_eq!(next_end(&mut peer).await.1, Outcome::Finished);
    }
    for number in 0..count {
        let hoarder = view(&operator, &format!("hoarder-{number}")).await;
        assert_eq!((hoarder.share, amount(&hoarder.used)), (0.0, Resources::default()));
    }
    let was_told = async || hoarders.iter().any(|hoarder| hoarder.count() > 0);
    eventually("a hoarder hears of a rescind", was_told).await;
}

#[tokio::test]
async fn a_hoarder_uses_nothing_and_a_peers_tasks_all_run() {
    peer_runs_beside(1).await;
}

#[tokio::test]
async fn a_peers_tasks_all_run_beside_ten_hoarders() {
    peer_runs_beside(10).await;
}

#[tokio::test]
async fn a_framework_that_needs_two_seconds_for_each_decision_launches_under_contention() {
    let cluster = sixteen(&[]);
    let rival = Background::churn(plain(&cluster, "rival").await, sleep("0.3", size(4, 1)));
    eventually("the rival is at work", async || rival.count() > 0).await;
    let mut slow = plain(&cluster, "slow").await;
    slow.declare(demand(size(4, 1), 1)).unwrap();
    let mut too_late = 0;
    within_deadline("the slow framework's task runs", async {
        loop {
            match slow.wait_for_event().await.unwrap() {
                Event::Offer(offer) => {
                    tokio::time::sleep(Duration::from_secs(2)).await;
                    // On a busy machine the rescind may take longer than the decision.
                    let is_due = async || too_late > 0 || offer.is_rescinded();
                    eventually("the first offer goes to the rival", is_due).await;
                    offer.launch([sleep("600", size(4, 1))]);
                }
                Event::LaunchDropped { .. } => too_late += 1,
                Event::TaskUpdated { status, .. } if status.state == TaskState::Running => break,
                _ => {}
            }
        }
    })
    .await;
    assert!(too_late > 0);
    assert!(view(&operator(&cluster).await, "slow").await.hold_millis >= 4000);
}

/// Launches one task on the whole agent, which must be the framework's next offer.
async fn launch_on_everything(framework: &mut Framework, resources: Resources) -> TaskId {
    let offer = next_offer(framework).await;
    assert_eq!(offer.resources(), size(16, 16));
    offer.launch([sleep("600", resources)]).remove(0)
}

async fn assert_next_offer_is_the_only_one_and_whole(cluster: &Cluster, first: &mut Framework) {
    let offer = next_offer(first).await;
    assert_eq!(offer.resources(), size(16, 16));
    let offers = cluster.list(["offers"]);
    assert_eq!(offers.len(), 1, "{offers:?}");
    assert_eq!(offers[0]["id"], offer.id().to_string());
}

#[tokio::test]
async fn the_leftover_of_sixteen_and_eight_comes_back_in_one_offer() {
    let cluster = sixteen(&[]);
    let mut first = open(&cluster, "first").await;
    let task = launch_on_everything(&mut first, size(16, 8)).await;
    next_running(&mut first).await;
    assert!(cluster.list(["offers"]).is_empty());
    first.kill(&task);
    assert_next_offer_is_the_only_one_and_whole(&cluster, &mut first).await;
}

#[tokio::test]
async fn a_leftover_that_is_declined_for_an_hour_comes_back_in_one_offer() {
    let cluster = sixteen(&[]);
    let mut first = open(&cluster, "first").await;
    let task = launch_on_everything(&mut first, size(12, 8)).await;
    let leftover = next_offer(&mut first).await;
    assert_eq!(leftover.resources(), size(4, 8));
    leftover.decline_for(Duration::from_secs(3600));
    first.kill(&task);
    assert_next_offer_is_the_only_one_and_whole(&cluster, &mut first).await;
}

#[tokio::test]
async fn a_leftover_on_offer_to_another_is_joined_for_demand_that_needs_it() {
    let cluster = sixteen(&["--offer-hold", "3s"]);
    let mut first = plain(&cluster, "first").await;
    let task = first.submit(sleep("600", size(12, 8)));
    next_running(&mut first).await;
    let mut other = open(&cluster, "other").await;
    let leftover = next_offer(&mut other).await;
    assert_eq!(leftover.resources(), size(4, 8));
    first.declare(demand(size(16, 16), 1)).unwrap();
    cluster.wait_until("it has declared", || cluster.json(["status"])["waiting_tasks"] == 1);
    first.kill(&task);
    // The other wants it back, so the listing would be a race against the hold.
    assert_eq!(next_offer(&mut first).await.resources(), size(16, 16));
    eventually("the other's piece is rescinded", async || leftover.is_rescinded()).await;
}

#[tokio::test]
async fn a_framework_with_most_of_the_memory_gets_a_third_of_the_cpus() {
    let mut cluster = Cluster::with_master(&["--offer-lease", ENDLESS]);
    cluster.add_agent(&["--resources", "cpus:12;mem:100GiB"]);
    let mut holder = plain(&cluster, "holder").await;
    holder.submit(sleep("600", "mem:60GiB".parse().unwrap()));
    next_running(&mut holder).await;
    let task = sleep("0.2", small());
    let rivals = [plain(&cluster, "one").await, plain(&cluster, "two").await];
    let [one, two] = rivals.map(|rival| Background::churn(rival, task.clone()));
    eventually("the rivals are at work", async || one.count() > 0 && two.count() > 0).await;
    let holder = Background::churn(holder, task);

    let counts = || (holder.count(), holder.count() + one.count() + two.count());
    eventually("the holder is at work", async || holder.count() >= 8).await;
    let before = counts();
    eventually("300 more tasks finish", async || counts().1 >= before.1 + 300).await;
    let after = counts();
    let part = (after.0 - before.0) as f64 / (after.1 - before.1) as f64;
    assert!((0.25..=0.42).contains(&part), "the holder ran {part} of the tasks");
}

#[tokio::test]
async fn a_large_task_starts_among_endless_small_ones_and_an_earmark_goes_with_its_demand() {
    let cluster = sixteen(&["--earmark-after", "300ms"]);
    let operator = operator(&cluster).await;
    let earmarked = async || amount(&operator.status().await.unwrap().capacity.unwrap().earmarked);
    // While these run, 12 cpus cannot gather, so the earmark stays to be seen.
    let mut blocker = plain(&cluster, "blocker").await;
    let block = blocker.submit(sleep("600", size(5, 1)));
    next_running(&mut blocker).await;
    // Of uneven lengths, so that they do not all end together.
    let uneven = allot_sdk::Task::command(["sh", "-c", "sleep 0.$(($$ % 5 + 2))"]);
    let stream = Background::churn(plain(&cluster, "stream").await, uneven.resources(small()));
    eventually("the stream flows", async || stream.count() > 11).await;

    let mut large = plain(&cluster, "large").await;
    let given_up = large.submit(sleep("600", size(12, 1)));
    let has_all = async || earmarked().await.amounts().cpu_millis() == 11_000;
    eventually("all the other cpus are earmarked", has_all).await;
    large.kill(&given_up);
    assert_eq!(next_end(&mut large).await.1, Outcome::Killed);
    eventually("it has no demand", async || view(&operator, "large").await.waiting_tasks == 0)
        .await;
    assert!(earmarked().await.is_empty());

    blocker.kill(&block);
    next_end(&mut blocker).await;
    let is_full = async || view(&operator, "stream").await.live_tasks == 16;
    eventually("the stream fills the agent", is_full).await;
    let mut large = plain(&cluster, "second").await;
    large.submit(sleep("600", size(12, 1)));
    next_running(&mut large).await;
    assert!(earmarked().await.is_empty());
    let so_far = stream.count();
    eventually("the stream flows on", async || stream.count() > so_far + 8).await;
}

#[tokio::test]
async fn kinds_that_fit_nowhere_do_not_block_one_that_fits() {
    let cluster = sixteen(&[]);
    let mut framework = plain(&cluster, "many").await;
    for cpus in 17..1017 {
        framework.submit(sleep("0", size(cpus, 1)));
    }
    let fits = framework.submit(sleep("0", small()));
    assert_eq!(next_end(&mut framework).await, (fits, Outcome::Finished));
    assert_eq!(framework.tasks().len(), 1000);
}

#[tokio::test]
async fn an_absurd_demand_count_is_refused_with_its_cause() {
    let cluster = sixteen(&[]);
    let mut framework = plain(&cluster, "greedy").await;
    let cause = "asks for 9223372036854775808 tasks, and the limit is 1000000000";
    let error = framework.declare(demand(small(), 1 << 63)).unwrap_err();
    assert!(error.to_string().contains(cause), "{error}");
    framework.declare(demand(small(), 1_000_000_000)).unwrap();
    assert_eq!(next_offer(&mut framework).await.slots(&"own".parse().unwrap()), 16);

    // A client without the SDK's checks gets the same answer from the master.
    use v1::scheduler_call::Call;
    let info = Some(v1::FrameworkInfo { name: "raw".into(), ..Default::default() });
    let subscribe = v1::Subscribe { info, instance_id: "one".into(), claim: None };
    let declare =
        v1::SchedulerCall::from(allot_model::scheduler::Call::Declare(demand(small(), 1 << 63)));
    let (calls, sent) = tokio::sync::mpsc::unbounded_channel();
    calls.send(v1::SchedulerCall { call: Some(Call::Subscribe(subscribe)) }).unwrap();
    let address = format!("http://{}", cluster.address());
    let mut client = v1::scheduler_client::SchedulerClient::connect(address).await.unwrap();
    let sent = tokio_stream::wrappers::UnboundedReceiverStream::new(sent);
    let mut events = client.session(sent).await.unwrap().into_inner();
    let refusal = within_deadline("the refusal", async {
        loop {
            use v1::scheduler_event::Event::{DemandRefused, Subscribed};
            match events.message().await.unwrap().unwrap().event {
                Some(Subscribed(_)) => calls.send(declare.clone()).unwrap(),
                Some(DemandRefused(refusal)) => return refusal.message,
                _ => {}
            }
        }
    });
    assert!(refusal.await.contains(cause));
}
