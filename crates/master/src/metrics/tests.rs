//! Pages from made-up figures, for crowds and failures that real processes would be slow to show.

use std::collections::BTreeMap;
use std::sync::Arc;

use allot_core::Settings;
use allot_core::figures::{Figures, OfferEnd, ShareFigures};
use allot_core::views::{AgentState, AgentView};
use allot_model::agent::{AgentInfo, Condition, Isolation};
use allot_model::{Epoch, Outcome, Reason, Time};
use axum::body::{Body, to_bytes};
use axum::http::Request;
use tower::ServiceExt;

use super::scrape::{Core, Snapshot, render};
use super::*;
use crate::engine_handle::EngineHandle;

/// Each series with its labels, and its value.
struct Samples(BTreeMap<String, f64>);

impl Samples {
    fn parse(page: &str) -> Self {
        let mut samples = BTreeMap::new();
        for line in page.lines().filter(|line| !line.starts_with('#')) {
            let (series, value) = line.rsplit_once(' ').unwrap();
            assert!(
                samples.insert(series.into(), value.parse().unwrap()).is_none(),
                "{line} twice"
            );
        }
        Self(samples)
    }

    /// With `'` for `"`.
    fn get(&self, series: &str) -> Option<f64> {
        self.0.get(&series.replace('\'', "\"")).copied()
    }

    fn count_and_sum(&self, metric: &str) -> (usize, f64) {
        let values = self.0.iter().filter(|(series, _)| series.split('{').next() == Some(metric));
        values.fold((0, 0.0), |(count, sum), (_, value)| (count + 1, sum + value))
    }
}

fn scrape_at(metrics: &Metrics, now: Instant, figures: Figures, agents: Vec<AgentView>) -> Samples {
    let (cluster, time) = ("c".parse().unwrap(), Time::default());
    let core = allot_core::Core::recover(Settings::default(), cluster, Epoch(1), time, Vec::new());
    let snapshot = Snapshot {
        figures,
        status: core.unwrap().status(),
        usage: Default::default(),
        outgoing: [("c", 0), ("d", 0)],
        agents: agents.into_iter().map(agents::row).collect(),
    };
    let core = Core::Answered(Box::new(snapshot));
    Samples::parse(&render(metrics, now, [("a", 0), ("b", 0)], core).unwrap())
}

fn scrape(metrics: &Metrics, figures: Figures) -> Samples {
    scrape_at(metrics, Instant::now(), figures, Vec::new())
}

fn record(metrics: &Metrics, observations: impl IntoIterator<Item = Observation>) {
    metrics.record_turn(&mut Vec::from_iter(observations), Duration::ZERO);
}

fn rescinded(framework: &str) -> Observation {
    let (framework, held) = (framework.parse().unwrap(), Duration::from_secs(1));
    Observation::OfferEnded { framework, held, end: OfferEnd::Rescinded }
}

fn launched(role: &str) -> Observation {
    Observation::Launched { role: role.parse().unwrap(), waited: Some(Duration::from_secs(2)) }
}

fn waiting(seconds: u64) -> ShareFigures {
    ShareFigures {
        waiting_tasks: 1,
        oldest_wait: Duration::from_secs(seconds),
        ..ShareFigures::default()
    }
}

fn with_frameworks(names: impl IntoIterator<Item = (String, ShareFigures)>) -> Figures {
    let member = |(name, it): (String, _)| (name.parse().unwrap(), Default::default(), it);
    Figures { frameworks: names.into_iter().map(member).collect(), ..Figures::default() }
}

#[test]
fn thousands_of_frameworks_are_all_counted_and_their_series_leave_with_them() {
    let metrics = Metrics::default();
    record(&metrics, (0..5000).map(|number| rescinded(&format!("f{number}"))));
    let stays = || with_frameworks([("f7".into(), ShareFigures::default())]);
    let holds = "allot_offer_hold_seconds_count";
    assert_eq!(
        scrape(&metrics, stays()).count_and_sum(holds),
        (cardinality::FRAMEWORKS + 1, 5000.0)
    );

    record(&metrics, [rescinded("newcomer")]);
    let page = scrape(&metrics, stays());
    assert_eq!(page.count_and_sum(holds).0, 3);
    assert_eq!(page.get("allot_offer_hold_seconds_count{framework='f7'}"), Some(1.0));
    assert_eq!(page.get("allot_offer_hold_seconds_count{framework='newcomer'}"), Some(1.0));
    assert_eq!(page.get("allot_rescinds_total"), Some(5001.0));
}

#[test]
fn a_roles_waits_outlast_a_pause_between_its_jobs_but_not_for_ever() {
    let (metrics, start) = (Metrics::default(), Instant::now());
    let waits = |after| {
        let page = scrape_at(&metrics, start + after, Figures::default(), Vec::new());
        page.get("allot_wait_seconds_sum{role='eng'}")
    };
    record(&metrics, [launched("eng")]);
    assert_eq!([Duration::ZERO, counters::ROLE_LINGER / 2].map(waits), [Some(2.0); 2]);
    assert_eq!([counters::ROLE_LINGER; 2].map(waits), [Some(2.0), None]);
}

#[test]
fn the_longest_waiting_keep_their_names_and_no_task_is_counted_twice() {
    let mut figures = with_frameworks((0..1000).map(|n| (format!("f{n}"), waiting(n))));
    let roles = (0..1000).flat_map(|n| [format!("r{n}"), format!("r{n}/sub")].map(|it| (it, n)));
    figures.roles = roles.map(|(role, n)| (role.parse().unwrap(), waiting(n))).collect();
    figures.capacity.total = (0..100).map(|n| (format!("x{n}").parse().unwrap(), 1000)).collect();
    figures.capacity.free = figures.capacity.total.clone();
    let page = scrape(&Metrics::default(), figures);
    assert_eq!(page.count_and_sum("allot_waiting_tasks"), (cardinality::ROLES + 1, 1000.0));
    assert_eq!(page.get("allot_oldest_wait_seconds{role='r999'}"), Some(999.0));
    let frameworks = page.count_and_sum("allot_framework_waiting_tasks");
    assert_eq!(frameworks, (cardinality::FRAMEWORKS + 1, 1000.0));
    let other = page.get("allot_framework_oldest_wait_seconds{framework='(other)',role='(other)'}");
    assert_eq!(other, Some((999 - cardinality::FRAMEWORKS) as f64));
    assert_eq!(page.count_and_sum("allot_capacity"), (6 * (cardinality::RESOURCES + 1), 100.0));
}

#[test]
fn a_removed_framework_and_its_namesake_are_one_series() {
    let figures = with_frameworks([("f".into(), waiting(1)), ("f".into(), waiting(2))]);
    let page = scrape(&Metrics::default(), figures);
    assert_eq!(page.count_and_sum("allot_framework_waiting_tasks"), (1, 2.0));
}

#[test]
fn among_many_agents_the_one_in_trouble_keeps_its_name() {
    let agent = |number: u64| AgentView {
        info: Arc::new(AgentInfo {
            id: format!("a{number}").parse().unwrap(),
            hostname: format!("n{number}").parse().unwrap(),
            resources: Default::default(),
            reservations: Default::default(),
            overhead: Default::default(),
            attributes: Default::default(),
            isolation: Isolation::None,
            enforces: Default::default(),
            features: allot_model::Features::ALL,
            version: String::new(),
            mesos_address: None,
            task_users: Default::default(),
            containment: Default::default(),
        }),
        state: if number == 999 { AgentState::Unreachable } else { AgentState::Connected },
        capacity: Default::default(),
        live_tasks: 2,
        silent_for: Duration::ZERO,
        reservations: Vec::new(),
        earmarked_for: None,
        condition: Condition::default(),
        maintenance: None,
    };
    let agents = (0..1000).map(agent).collect();
    let page = scrape_at(&Metrics::default(), Instant::now(), Figures::default(), agents);
    assert_eq!(page.count_and_sum("allot_agent_live_tasks"), (cardinality::AGENTS + 1, 2000.0));
    assert_eq!(page.get("allot_agent_state{agent='n999',state='unreachable'}"), Some(1.0));
    assert_eq!(page.get("allot_agents{state='active'}"), Some(999.0));
}

#[test]
fn only_revoked_work_is_lost() {
    let (metrics, lost) = (Metrics::default(), Duration::from_secs(10));
    let ended = |outcome, reason| Observation::Ended {
        outcome,
        reason: Some(reason),
        lost,
        amounts: "cpus:1.5".parse().unwrap(),
    };
    let revoked = ended(Outcome::Revoked, Reason::Priority);
    record(&metrics, [revoked, ended(Outcome::Failed, Reason::Exited)]);
    let page = scrape(&metrics, Figures::default());
    assert_eq!(page.count_and_sum("allot_lost_work_cpu_seconds_total"), (4, 15.0));
    assert_eq!(page.get("allot_tasks_revoked_total{reason='priority'}"), Some(1.0));
}

#[tokio::test]
async fn a_master_whose_core_is_stuck_or_gone_still_has_its_counters() {
    let metrics = Arc::new(Metrics::default());
    record(&metrics, [launched("eng")]);
    let (engine, unserved) = EngineHandle::new(Arc::default());
    let route = route(metrics, engine, Duration::from_millis(1));
    let get = async || {
        let response = route.clone().oneshot(Request::new(Body::empty())).await.unwrap();
        let page = to_bytes(response.into_body(), usize::MAX).await.unwrap();
        let page = Samples::parse(str::from_utf8(&page).unwrap());
        ["allot_leading", "allot_core_stuck", "allot_tasks_launched_total", "allot_epoch"]
            .map(|series| page.get(series))
    };
    assert_eq!(get().await, [Some(1.0), Some(1.0), Some(1.0), None]);
    drop(unserved);
    assert_eq!(get().await, [Some(0.0), Some(0.0), Some(1.0), None]);
}

#[tokio::test]
async fn a_crowd_of_scrapes_asks_the_core_twice_at_most() {
    let (engine, unserved) = EngineHandle::new(Arc::default());
    let route = route(Arc::default(), engine, Duration::from_millis(1));
    let scrapes = (0..50).map(|_| route.clone().oneshot(Request::new(Body::empty())));
    let responses = tokio::task::JoinSet::from_iter(scrapes).join_all().await;
    assert!(responses.into_iter().all(|response| response.unwrap().status() == 200));
    assert!((1..=2).contains(&unserved.reads.try_iter().count()));
}
