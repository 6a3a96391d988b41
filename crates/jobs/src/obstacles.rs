//! Adds the master's word on why a job's tasks wait to its view, and on whether they would fit to
//! its plan. Only the master's core knows either.

use std::collections::BTreeMap;
use std::sync::Arc;

use allot_sdk::api::{self, JobState};
use allot_sdk::{Error, Operator};
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::scheduler::RoomQuestion;

/// An answer is reused for this many times as long as it took. So however often jobs are polled,
/// the core spends little of its time on this.
const REUSE_PER_COST: u32 = 10;

/// The explanation of each waiting job, by its framework and its name.
type ByJob = BTreeMap<(String, String), api::Explanation>;

/// The master's latest explanations, and until when they are reused.
#[derive(Default)]
pub struct Obstacles(Mutex<Option<(Instant, Arc<ByJob>)>>);

impl Obstacles {
    async fn all(
        &self,
        operator: impl Future<Output = Result<Operator, Error>>,
    ) -> Result<Arc<ByJob>, Error> {
        let mut latest = self.0.lock().await;
        if let Some((_, all)) = latest.as_ref().filter(|(until, _)| Instant::now() < *until) {
            return Ok(all.clone());
        }
        let began = Instant::now();
        let mut demands = operator.await?.explain("").await?.demands;
        // Of a job's demands, the last one is kept: the oldest of those that are blocked, if any.
        demands.sort_by_key(|it| (it.blocked, it.waited_millis));
        let of_job = |it: api::Explanation| ((it.framework_name.clone(), it.job.clone()), it);
        let all = Arc::new(demands.into_iter().map(of_job).collect::<ByJob>());
        *latest = Some((Instant::now() + began.elapsed() * REUSE_PER_COST, all.clone()));
        Ok(all)
    }

    /// `operator` must not be one that a tenant can have throttled, since all callers wait for it.
    pub async fn add_to(
        &self,
        jobs: &mut [api::JobView],
        operator: impl Future<Output = Result<Operator, Error>>,
    ) -> Result<(), Error> {
        if jobs.iter().all(|it| it.waiting == 0) {
            return Ok(());
        }
        let all = self.all(operator).await?;
        for job in jobs.iter_mut().filter(|it| it.waiting != 0) {
            let Some(why) = all.get(&(job.framework.clone(), job.name.clone())) else { continue };
            job.waiting_because.clone_from(&why.summary);
            let is_active =
                matches!(job.state(), JobState::Running | JobState::Starting | JobState::Degraded);
            if why.blocked && is_active && job.running == 0 {
                job.set_state(JobState::Unschedulable);
                job.summary += &format!("; {}", why.summary);
            }
        }
        Ok(())
    }
}

/// Reports on the step that is furthest from fitting.
pub async fn add_room(
    operator: &Operator,
    plan: &mut api::JobPlan,
    questions: Vec<RoomQuestion>,
) -> Result<(), Error> {
    let mut worst = None;
    for RoomQuestion { step, needed, request } in questions {
        let room = operator.count_room_for(request).await?;
        let blocked = room.blocked && needed != 0;
        let lack = (blocked, room.tasks < needed, room.tasks == 0, needed);
        if worst.is_some_and(|worst| lack <= worst) {
            continue;
        }
        worst = Some(lack);
        plan.needed = needed;
        plan.blocked = blocked;
        plan.room = Some(room.tasks);
        if room.tasks < needed {
            let step = if step.is_empty() { step } else { format!("step {step}: ") };
            plan.obstacle = match room.causes.first() {
                Some(cause) => format!("{step}{}; {}", cause.detail, cause.remedy),
                None => "the cluster has no agents".into(),
            };
        }
    }
    Ok(())
}
