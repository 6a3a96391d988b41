//! SDK frameworks with set habits, and the waits that tests of allocation share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use allot_sdk::{
    Demand, Event, Framework, FrameworkBuilder, Offer, Outcome, Resources, Task, TaskId, TaskState,
};
use allot_tests::{Cluster, within_deadline};
use tokio::task::JoinHandle;

/// Far past the tests' deadline, so that nothing is explained by an offer that expired.
pub const ENDLESS: &str = "1h";

/// One agent with 16 cpus and 16 GiB, and nothing else.
pub fn sixteen(master_flags: &[&str]) -> Cluster {
    let mut cluster = Cluster::with_master(&[&["--offer-lease", ENDLESS], master_flags].concat());
    cluster.add_agent(&["--resources", "cpus:16;mem:16GiB;disk:0;ports:[]"]);
    cluster
}

pub fn size(cpus: u64, gib: u64) -> Resources {
    format!("cpus:{cpus};mem:{gib}GiB").parse().unwrap()
}

pub fn sleep(seconds: &str, resources: Resources) -> Task {
    Task::command(["sleep", seconds]).resources(resources)
}

pub fn demand(resources: Resources, count: u64) -> Demand {
    Demand::new("own".parse().unwrap(), resources, count)
}

pub async fn join(cluster: &Cluster, builder: FrameworkBuilder) -> Framework {
    builder.connect(&cluster.address()).await.unwrap()
}

pub async fn plain(cluster: &Cluster, name: &str) -> Framework {
    join(cluster, Framework::builder(name)).await
}

pub async fn open(cluster: &Cluster, name: &str) -> Framework {
    join(cluster, Framework::builder(name).open_offers()).await
}

pub async fn until<T>(
    framework: &mut Framework,
    what: &str,
    mut wanted: impl FnMut(Event) -> Option<T>,
) -> T {
    within_deadline(what, async {
        loop {
            if let Some(found) = wanted(framework.wait_for_event().await.unwrap()) {
                return found;
            }
        }
    })
    .await
}

pub async fn next_offer(framework: &mut Framework) -> Offer {
    let offer = |event| if let Event::Offer(offer) = event { Some(offer) } else { None };
    until(framework, "an offer", offer).await
}

pub async fn next_running(framework: &mut Framework) -> TaskId {
    let running = |event| match event {
        Event::TaskUpdated { id, status, .. } if status.state == TaskState::Running => Some(id),
        _ => None,
    };
    until(framework, "a task runs", running).await
}

pub async fn next_end(framework: &mut Framework) -> (TaskId, Outcome) {
    let ended = |event| match event {
        Event::TaskEnded { id, outcome, .. } => Some((id, outcome)),
        _ => None,
    };
    until(framework, "a task ends", ended).await
}

/// Polls without blocking the thread, so that frameworks in the background go on.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    within_deadline(what, async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    })
    .await;
}

/// A framework that runs in the background until this is dropped.
pub struct Background {
    count: Arc<AtomicU64>,
    handle: JoinHandle<()>,
}

impl Background {
    /// `counts` deals with each event, and says whether to count it.
    fn new(
        mut framework: Framework,
        mut counts: impl FnMut(&Framework, Event) -> bool + Send + 'static,
    ) -> Self {
        let count = Arc::new(AtomicU64::new(0));
        let counter = count.clone();
        let handle = tokio::spawn(async move {
            loop {
                let event = framework.wait_for_event().await.unwrap();
                counter.fetch_add(counts(&framework, event).into(), SeqCst);
            }
        });
        Self { count, handle }
    }

    /// Keeps every offer and never answers. Counts the offers that are taken from it.
    pub fn hoard(framework: Framework) -> Self {
        let mut hoard = Vec::new();
        Self::new(framework, move |_, event| match event {
            Event::Offer(offer) => {
                hoard.push(offer);
                false
            }
            event => matches!(event, Event::OfferRescinded { .. }),
        })
    }

    /// Always has more of `task` waiting than there is room for. Counts those that finish.
    pub fn churn(framework: Framework, task: Task) -> Self {
        for _ in 0..100 {
            framework.submit(task.clone());
        }
        Self::new(framework, move |framework, event| {
            let Event::TaskEnded { outcome, .. } = event else { return false };
            framework.submit(task.clone());
            outcome == Outcome::Finished
        })
    }

    pub fn count(&self) -> u64 {
        assert!(!self.handle.is_finished(), "a framework in the background has failed");
        self.count.load(SeqCst)
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.handle.abort();
    }
}
