//! Builds the API's views of jobs, revisions, instances and endpoints.

use std::collections::BTreeMap;

use allot_model::display::counted;
use allot_proto::store::JobEdit;
use allot_sdk::api::job_instance::State as InstanceState;
use allot_sdk::api::{self, JobKind, JobState};
use allot_sdk::{Grant, MountSource, Refusal, RefusalKind, TaskId, Time};

use super::job::{Job, LiveTask, Phase, Series};
use super::run_views::progress;
use super::{Scheduler, framework_of};
use crate::definition;
use crate::spec::{Kind, Service, Step};

const INSTANCES_SHOWN: usize = 5000;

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
        Ok(api::JobView {
            instances: job.instances(now),
            runs,
            revisions: job.revision_views(),
            ..self.summary(now, job)
        })
    }

    pub fn definition(
        &self,
        grant: Option<&Grant>,
        name: &str,
        revision: Option<u64>,
    ) -> Result<api::JobDefinition, Refusal> {
        let job = self.named(name)?;
        let number = revision.unwrap_or(job.state.revision);
        let Some(spec) = job.revisions.get(&number).map(|it| &it.spec) else {
            let kept = Vec::from_iter(job.revisions.keys().map(u64::to_string)).join(" and ");
            let message = format!("job {name} does not keep revision {number}; it has {kept}");
            return Err(Refusal::new(RefusalKind::NotFound, message));
        };
        let count = if number == job.state.revision { job.state.count } else { spec.message.count };
        let shows_private = grant.is_none_or(|it| it.may_manage(self.owner.as_ref()));
        Ok(definition::write(spec, count, number, shows_private))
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
            let name = &job.name;
            let job =
                if job.state.shares_name { self.id_of(name).to_string() } else { name.clone() };
            api::ListEndpointsResponse { job, endpoints }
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
            resources: Some(job.present_step().task.resources.clone().into()),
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
            waiting: job.waiting_tasks(),
            pending_notifications: state.notifications.pending.len() as u32,
            notification_error: state.notifications.error.clone(),
            shares_name: state.shares_name,
            ..api::JobView::default()
        };
        let so_far = latest.as_ref().map(|run| {
            let steps = job.latest_run().into_iter().flat_map(|it| &it.steps);
            let earlier = steps.filter(|it| !it.is_stale).filter_map(|step| {
                Some(step.succeeded_at_other_than(job.target().works[spec.position(&step.name)?]))
            });
            let earlier = match earlier.sum::<u64>() {
                0 => String::new(),
                count if run.steps.is_empty() => {
                    format!(" ({count} with the work of an earlier revision)")
                }
                count => {
                    format!(" ({} with the work of an earlier revision)", counted(count, "task"))
                }
            };
            let mut text = progress(run, &earlier);
            if view.running != 0 || run.state() == JobState::Running {
                text += &format!(", {} running", view.running);
            }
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
            Kind::Batch => (
                JobKind::Batch,
                latest.map_or(JobState::Running, |it| it.state()),
                so_far.unwrap_or("not started".into()),
            ),
            Kind::Cron(_) => {
                let is_running = state.runs.iter().any(|it| it.ended_at.is_none());
                let has_failed = job.figures().last_run_failed;
                let between = if has_failed { JobState::Failing } else { JobState::Scheduled };
                let state = if is_running { JobState::Running } else { between };
                let summary =
                    latest.zip(so_far).map(|(run, it)| format!("run {}: {it}", run.number));
                (JobKind::Cron, state, summary.unwrap_or("no run yet".into()))
            }
        };
        let awaited = self.awaited_by(job, now).filter(|_| !state.has_started);
        let (job_state, summary) = match awaited.map(|(id, it)| (self.shown(&id), it)) {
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
    /// The first step that has tasks, or else the first.
    fn present_step(&self) -> &Step {
        let names =
            self.tasks.values().map(|it| &it.step).chain(self.arrays.values().map(|it| &it.step));
        let is_pipeline = self.spec().is_pipeline();
        let at = names.take_while(|_| is_pipeline).filter_map(|it| self.spec().position(it)).min();
        &self.spec().steps[at.unwrap_or(0)]
    }

    pub(super) fn waiting_tasks(&self) -> u64 {
        let waiting =
            self.tasks.values().filter(|it| it.phase == Phase::Waiting && !it.is_stopping);
        waiting.count() as u64 + self.arrays.values().map(|it| it.indices.count()).sum::<u64>()
    }

    fn revision_views(&self) -> Vec<api::JobRevisionView> {
        let view = |edit: JobEdit| {
            let JobEdit { revision, made_unix_micros, author, changed, restores, is_abandoned } =
                edit;
            let mut summary = match restores {
                Some(old) => format!("rolled back to revision {old}"),
                None if revision == 1 => "added".into(),
                None if changed.is_empty() => "restarted".into(),
                None => format!("changed {changed}"),
            };
            if is_abandoned {
                summary += "; abandoned";
            }
            let is_kept = self.revisions.contains_key(&revision);
            api::JobRevisionView { number: revision, made_unix_micros, author, summary, is_kept }
        };
        self.state.edits.iter().rev().cloned().map(view).collect()
    }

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
        let has_failed = up
            .gaps(0..count)
            .flatten()
            .any(|index| self.backoffs.contains_key(&Series::instance(index)));
        let edit = self.state.edits.iter().find(|it| it.revision == self.state.revision);
        let is_rollback = edit.is_some_and(|it| it.restores.is_some());
        let state = match &self.state {
            it if it.update.is_some() && is_rollback => JobState::RollingBack,
            it if it.update.is_some() => JobState::Updating,
            it if has_outdated && it.rolled_back.is_some() => JobState::RollingBack,
            _ if has_outdated => JobState::Updating,
            _ if view.done == count => JobState::Running,
            _ if has_failed => JobState::Degraded,
            _ => JobState::Starting,
        };
        let waiting = view.waiting;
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
            let mut mounts = self.spec().steps[0].task.mounts.iter().cloned().chain(mounts);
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
            let instance = api::JobInstance {
                index: task.index,
                state: state.into(),
                task_id: id.to_string(),
                hostname: task.placement.as_ref().map(|it| it.hostname.clone()).unwrap_or_default(),
                ports: ports(task),
                outdated: policy.is_some() && task.series != self.target().generation,
                moving: task.drain.is_some(),
                failures: self.backoffs.get(&self.backoff_key(task)).map_or(0, |it| it.failures),
                step: task.step.to_string(),
            };
            all.insert((task.step.clone(), task.index, Some(id.clone())), instance);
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
                all.insert((array.step.clone(), index, Some(id)), instance);
            }
        }
        for ((series, index), it) in self.backoffs.iter().filter(|(_, it)| now < it.retry_at) {
            let instance = api::JobInstance {
                index: *index,
                state: InstanceState::BackingOff.into(),
                failures: it.failures,
                step: series.step.to_string(),
                ..Default::default()
            };
            all.insert((series.step.clone(), *index, None), instance);
        }
        all.into_values().take(INSTANCES_SHOWN).collect()
    }
}
