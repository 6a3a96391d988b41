//! Builds the API's views of jobs, runs, instances and endpoints.

use std::collections::BTreeMap;

use allot_sdk::api::job_instance::State as InstanceState;
use allot_sdk::api::{self, JobKind, JobState};
use allot_sdk::{Indices, MountSource, Refusal, RefusalKind, TaskId, TaskTemplate, Time};

use super::job::{Job, LiveTask, Phase};
use super::run::{Run, UNKNOWN_REVISION};
use super::{Scheduler, framework_of};
use crate::spec::{Kind, Service};

const INSTANCES_SHOWN: usize = 5000;

pub(super) fn ranges(indices: &Indices) -> Vec<api::IndexRange> {
    indices.ranges().map(|it| api::IndexRange { first: it.start, last: it.end - 1 }).collect()
}

fn ports(task: &LiveTask) -> Vec<u32> {
    task.placement.iter().flat_map(|it| it.resources.ports().iter()).map(u32::from).collect()
}

impl Scheduler {
    /// The summaries of those named jobs that still exist.
    pub fn summaries(&self, now: Time, names: &[String]) -> Vec<api::JobView> {
        names.iter().filter_map(|it| self.jobs.get(it)).map(|it| self.summary(now, it)).collect()
    }

    pub fn view(&self, now: Time, name: &str) -> Result<api::JobView, Refusal> {
        let job = self.named(name)?;
        let runs = job.state.runs.iter().rev().map(|run| job.run_view(run, true)).collect();
        Ok(api::JobView { instances: job.instances(now), runs, ..self.summary(now, job) })
    }

    /// The task of the job's present revision.
    pub fn task_of(&self, name: &str) -> Result<TaskTemplate, Refusal> {
        Ok(self.named(name)?.spec().task.clone())
    }

    /// The endpoints of the service with exactly this name, or of all services.
    pub fn endpoints(
        &self,
        now: Time,
        name: Option<&str>,
    ) -> Result<Vec<api::ListEndpointsResponse>, Refusal> {
        let named = name.map(|name| self.named(name)).transpose()?;
        if let Some(job) = named.filter(|it| it.spec().service().is_none()) {
            let message = format!(
                "{} is a {} job; only a service has endpoints",
                job.name,
                job.spec().kind_name()
            );
            return Err(Refusal::new(RefusalKind::Invalid, message));
        }
        let all = self.jobs.values().filter(|it| named.is_none() && it.spec().service().is_some());
        let of_job = |job: &Job| {
            let endpoint = |(id, task): (&TaskId, &LiveTask)| {
                let placement =
                    task.placement.clone().filter(|_| task.is_listed(now, job.shutdown_delay()))?;
                let address = placement.address.unwrap_or(placement.hostname.clone());
                Some(api::Endpoint {
                    index: task.index,
                    task_id: id.to_string(),
                    hostname: placement.hostname,
                    address,
                    ports: ports(task),
                })
            };
            let mut endpoints: Vec<_> = job.tasks.iter().filter_map(endpoint).collect();
            endpoints.sort_by_key(|it| it.index);
            api::ListEndpointsResponse { job: job.name.clone(), endpoints }
        };
        Ok(named.into_iter().chain(all).map(of_job).collect())
    }

    fn summary(&self, now: Time, job: &Job) -> api::JobView {
        let spec = job.spec();
        let state = &job.state;
        let latest = job.latest_run().map(|run| job.run_view(run, false));
        let (rolled_back_revision, rolled_back_because) =
            state.rolled_back.clone().unwrap_or_default();
        let mut view = api::JobView {
            name: job.name.clone(),
            role: spec.role.to_string(),
            owner: self.owner.as_ref().map(ToString::to_string).unwrap_or_default(),
            framework: framework_of(&self.owner),
            revision: state.revision,
            count: state.count,
            resources: Some(spec.task.resources.clone().into()),
            done: latest.as_ref().map_or(0, |it| it.succeeded_count),
            running: job.tasks.values().filter(|it| it.phase == Phase::Running).count() as u64,
            rolled_back_revision,
            rolled_back_because,
            schedule: spec.schedule_text(),
            next_run_unix_micros: state.next_run.map(Time::as_micros),
            skipped_runs: state.skipped_runs,
            after: spec.message.after.clone(),
            last_failure: state.last_failure.clone(),
            changed_unix_micros: state.changed_at.as_micros(),
            work_changed_in_revision: state.work_changed_in,
            run_is_queued: state.run_is_queued || job.needs_another_run(),
            runs: latest.clone().into_iter().collect(),
            ..api::JobView::default()
        };
        let progress = latest.as_ref().map(|run| {
            let mut rest = String::new();
            if run.failed_count != 0 {
                rest += &format!(", {} failed", run.failed_count);
            }
            if view.running != 0 || run.state() == JobState::Running {
                rest += &format!(", {} running", view.running);
            }
            let work = job.target().work;
            let earlier = match job.latest_run().map_or(0, |it| it.succeeded_at_other_than(work)) {
                0 => String::new(),
                count => format!(" ({count} with the work of an earlier revision)"),
            };
            let mut text =
                format!("{} of {} succeeded{earlier}{rest}", run.succeeded_count, run.count);
            if view.run_is_queued {
                text += &format!("; a new run follows, under revision {}", state.revision);
            }
            text
        });
        let (kind, usual, summary) = match &spec.kind {
            Kind::Service(policy) => {
                let (state, summary) = job.service_state(now, *policy, &mut view);
                (JobKind::Service, state, summary)
            }
            Kind::Batch(_) => (
                JobKind::Batch,
                latest.map_or(JobState::Running, |it| it.state()),
                progress.unwrap_or("not started".into()),
            ),
            Kind::Cron(_) => {
                let is_running = state.runs.iter().any(|it| it.ended_at.is_none());
                let state = if is_running { JobState::Running } else { JobState::Scheduled };
                let summary =
                    latest.zip(progress).map(|(run, it)| format!("run {}: {it}", run.number));
                (JobKind::Cron, state, summary.unwrap_or("no run yet".into()))
            }
        };
        let (job_state, summary) = match self.awaited_by(job, now).filter(|_| !state.has_started) {
            _ if state.is_removed => (JobState::Removing, summary),
            _ if state.is_stopped && job.has_tasks() => (JobState::Stopping, summary),
            _ if state.is_stopped && usual != JobState::Succeeded => (JobState::Stopped, summary),
            Some((other, false)) => (JobState::Waiting, format!("waits for {other}")),
            Some((other, true)) => (
                JobState::Blocked,
                format!("waits for {other}, which has failed, is stopped or is gone"),
            ),
            None => (usual, summary),
        };
        api::JobView { kind: kind.into(), state: job_state.into(), summary, ..view }
    }
}

impl Job {
    fn service_state(
        &self,
        now: Time,
        policy: Service,
        view: &mut api::JobView,
    ) -> (JobState, String) {
        let count = self.state.count;
        let up = self.instances_up(now, policy);
        let updated = self.instances_updated(now, policy).count().min(count);
        view.done = up.count_below(count);
        view.update = (self.state.update.as_ref()).map(|it| api::JobUpdate {
            from_revision: it.from,
            updated,
            failures: it.failures,
        });
        let generation = self.target().generation;
        let reachable = self.tasks.values().filter(|it| it.phase != Phase::Unreachable);
        let mut series =
            reachable.map(|it| it.series).chain(self.arrays.values().map(|it| it.series));
        let has_outdated = series.any(|it| it != generation);
        let has_failed =
            up.gaps(0..count).flatten().any(|index| self.backoffs.contains_key(&(0, index)));
        let state = match &self.state {
            it if it.update.is_some() => JobState::Updating,
            it if has_outdated && it.rolled_back.is_some() => JobState::RollingBack,
            _ if has_outdated => JobState::Updating,
            _ if view.done == count => JobState::Running,
            _ if has_failed => JobState::Degraded,
            _ => JobState::Starting,
        };
        let waiting =
            self.tasks.values().filter(|it| it.phase == Phase::Waiting && !it.is_stopping);
        let waiting =
            waiting.count() as u64 + self.arrays.values().map(|it| it.indices.count()).sum::<u64>();
        let mut summary = format!("{} of {count} up", view.done);
        if matches!(state, JobState::Updating | JobState::RollingBack) {
            summary += &format!(", {updated} on revision {}", self.state.revision);
        }
        if waiting != 0 {
            summary += &format!(", {waiting} waiting to start");
        }
        let stays = self.tasks.values().find(|it| it.drain.is_some() && !it.is_stopping);
        if let Some((task, placement)) = stays.and_then(|it| Some((it, it.placement.as_ref()?))) {
            let mounts = self.spec().instance_mounts(task.index);
            let mut mounts = self.spec().task.mounts.iter().cloned().chain(mounts);
            let volume = mounts.find_map(|it| match it.source {
                MountSource::Volume(name) => Some(name),
                _ => None,
            });
            if let Some(volume) = volume {
                summary += &format!(
                    "; instance {} cannot be replaced, because volume {volume} pins it to {}, \
                     which is being drained",
                    task.index, placement.hostname
                );
            }
        }
        (state, summary)
    }

    fn instances(&self, now: Time) -> Vec<api::JobInstance> {
        let policy = self.spec().service();
        let mut all = BTreeMap::new();
        for (id, task) in
            self.tasks.iter().filter(|(_, it)| policy.is_some() || it.phase != Phase::Waiting)
        {
            let state = match task.phase {
                Phase::Unreachable => InstanceState::Unreachable,
                _ if task.is_stopping => InstanceState::Stopping,
                Phase::Waiting => InstanceState::Waiting,
                _ if task.healthy == Some(false) => InstanceState::Unhealthy,
                _ if policy.is_some_and(|it| !task.is_up(now, it)) => InstanceState::Starting,
                _ => InstanceState::Running,
            };
            let run = if policy.is_some() { 0 } else { task.series };
            let instance = api::JobInstance {
                index: task.index,
                state: state.into(),
                task_id: id.to_string(),
                hostname: task.placement.as_ref().map(|it| it.hostname.clone()).unwrap_or_default(),
                ports: ports(task),
                outdated: policy.is_some() && task.series != self.target().generation,
                moving: task.drain.is_some(),
                failures: self.backoffs.get(&(run, task.index)).map_or(0, |it| it.failures),
            };
            all.insert((task.index, Some(id.clone())), instance);
        }
        for array in self.arrays.values().filter(|_| policy.is_some()) {
            for index in array.indices.ranges().flatten() {
                let id = array.id.task_id(index);
                let instance = api::JobInstance {
                    index,
                    state: InstanceState::Waiting.into(),
                    task_id: id.to_string(),
                    outdated: array.series != self.target().generation,
                    ..Default::default()
                };
                all.insert((index, Some(id)), instance);
            }
        }
        for (&(_, index), it) in self.backoffs.iter().filter(|(_, it)| now < it.retry_at) {
            let state = InstanceState::BackingOff.into();
            let instance =
                api::JobInstance { index, state, failures: it.failures, ..Default::default() };
            all.insert((index, None), instance);
        }
        all.into_values().take(INSTANCES_SHOWN).collect()
    }

    /// For each revision, the indices that have ended or are running under it.
    fn indices_by_revision(&self, run: &Run) -> Vec<api::RevisionIndices> {
        let mut all: BTreeMap<_, _> =
            run.revisions.iter().map(|(&revision, it)| (revision, it.ended.clone())).collect();
        for task in self.started_tasks(run) {
            all.entry(task.revision).or_default().insert(task.index);
        }
        all.remove(&UNKNOWN_REVISION);
        all.retain(|_, indices| run.totals.is_some() || indices.count() != 0);
        let view =
            |(revision, indices)| api::RevisionIndices { revision, indices: ranges(&indices) };
        all.into_iter().map(view).collect()
    }

    fn run_view(&self, run: &Run, with_indices: bool) -> api::JobRun {
        let mut view = run.view();
        if with_indices {
            view.revisions = self.indices_by_revision(run);
        }
        if with_indices && run.totals.is_none() {
            let running: Indices = self.started_tasks(run).map(|it| it.index).collect();
            let batch = &run.batch;
            view.pending =
                ranges(&Indices::of(0..batch.count).without(&batch.ended).without(&running));
            view.succeeded = ranges(&batch.succeeded_among(&batch.ended));
            view.failed = ranges(&batch.within_count(&batch.failed));
            view.running = ranges(&running);
        }
        view
    }
}

impl Run {
    /// Without its indices.
    pub(super) fn view(&self) -> api::JobRun {
        let (succeeded_count, failed_count) = self.totals();
        let state = match (self.ended_at, self.is_cancelled) {
            (None, false) => JobState::Running,
            (None, true) => JobState::Stopping,
            _ if self.has_succeeded() => JobState::Succeeded,
            (Some(_), true) => JobState::Stopped,
            (Some(_), false) => JobState::Failed,
        };
        api::JobRun {
            number: self.number,
            state: state.into(),
            started_unix_micros: self.started_at.as_micros(),
            ended_unix_micros: self.ended_at.map(Time::as_micros),
            count: self.batch.count,
            succeeded_count,
            failed_count,
            ..api::JobRun::default()
        }
    }
}
