//! Users' requests: run, plan and change.
//!
//! Each request is applied to a copy of the job, so a refused one changes nothing. A plan is a run
//! whose copy is not committed.

use allot_proto::store::JobEdit;
use allot_sdk::api::change_job_request::Change;
use allot_sdk::api::cron_spec::Overlap;
use allot_sdk::api::job_plan::Difference;
use allot_sdk::{Grant, Invalid, Refusal, RefusalKind, Time, api};

use super::admission::check_rights;
use super::job::{Job, Revision, State};
use super::{Effects, Owner, Scheduler, refuse};
use crate::directory::JobId;
use crate::spec::{Kind, Spec, tasks_of};

pub fn with_warning(plan: api::JobPlan, warning: String) -> api::JobPlan {
    let warnings = [plan.warning.as_str(), &warning].into_iter().filter(|it| !it.is_empty());
    api::JobPlan { warning: Vec::from_iter(warnings).join("; "), ..plan }
}

/// Refuses unless the grant may change the owner's job of this name.
pub fn check_owner(grant: Option<&Grant>, name: &str, owner: &Owner) -> Result<(), Refusal> {
    match grant.filter(|it| !it.may_manage(owner.as_ref())) {
        Some(it) => {
            refuse(RefusalKind::Denied, format!("job {name} does not belong to {}", it.principal))
        }
        None => Ok(()),
    }
}

const NO_OVERLAP: &str = "has a run going, and its `overlap` setting allows no other";

fn conflict<T>(job: &Job, why: &str) -> Result<T, Refusal> {
    refuse(RefusalKind::Conflict, format!("job {} {why}", job.name))
}

impl Scheduler {
    pub(super) fn owned(&self, grant: Option<&Grant>, name: &str) -> Result<&Job, Refusal> {
        let job = self.named(name)?;
        check_owner(grant, name, &self.owner)?;
        if job.state.is_removed {
            return refuse(
                RefusalKind::Conflict,
                format!(
                    "job {name} is being removed; wait for its tasks to end or, if their agent is \
                     dead, run `allot agent gone`"
                ),
            );
        }
        Ok(job)
    }

    pub fn run(
        &mut self,
        now: Time,
        grant: Option<&Grant>,
        request: api::RunJobRequest,
    ) -> Result<(api::JobPlan, Effects), Refusal> {
        let (plan, job) = self.try_run(now, grant, request)?;
        Ok((plan, self.commit(now, grant, job)))
    }

    fn commit(&mut self, now: Time, grant: Option<&Grant>, mut job: Job) -> Effects {
        self.publish(now, &mut job);
        let made = self.jobs.get(&job.name).map_or(0, |it| it.state.revisions_made);
        if let Some(edit) = job.state.edits.last_mut().filter(|it| it.revision > made) {
            edit.made_unix_micros = self.clock.at(now).as_micros();
            edit.author = grant.map(|it| it.principal.to_string()).unwrap_or_default();
        }
        job.state.is_archived = false;
        self.may_have_surplus = true;
        if self.jobs.get(&job.name).is_none_or(|old| old.state != job.state) {
            job.state.changed_at = self.clock.at(now);
            job.saved.needs_snapshot = true;
        }
        let effects = job.store(&mut self.spare_segments);
        self.dirty.insert(job.name.clone());
        self.jobs.insert(job.name.clone(), job);
        effects
    }

    pub(super) fn try_run(
        &self,
        now: Time,
        grant: Option<&Grant>,
        request: api::RunJobRequest,
    ) -> Result<(api::JobPlan, Job), Refusal> {
        let mut message = request.spec.unwrap_or_default();
        let old = self
            .jobs
            .contains_key(&message.name)
            .then(|| self.owned(grant, &message.name))
            .transpose()?;
        if message.role.is_empty() {
            message.role = match (old, grant) {
                (Some(old), _) => old.spec().role.to_string(),
                (_, Some(it)) => it.default_role()?.to_string(),
                _ => Some(request.default_role)
                    .filter(|it| !it.is_empty())
                    .unwrap_or("default".into()),
            };
        }
        if let Some(grant) = grant {
            // When an admin updates another principal's job, the tasks keep running as the same
            // user.
            let usual = match old.filter(|_| self.owner.as_ref() != Some(&grant.principal)) {
                Some(old) => old.spec().steps[0].task.command.user.as_ref(),
                None => grant.task_users.first(),
            };
            for task in tasks_of(&mut message) {
                let command = task.command.get_or_insert_default();
                command.user = command.user.take().or(usual.cloned());
            }
        }
        // An owner's own jobs go by their plain names.
        for text in &mut message.after {
            if let Some(id) = JobId::qualified(text).filter(|it| it.owner == self.owner) {
                *text = id.name;
            }
        }
        let spec = Spec::read(message)?;
        check_rights(grant, &spec)?;
        self.check_after(&spec, request.again)?;
        if request.again && spec.service().is_some() {
            return Err(
                Invalid::new("a service has no runs to repeat; use `allot job restart`").into()
            );
        }

        let count = spec.message.count;
        let mut plan = api::JobPlan { is_new: old.is_none(), ..Default::default() };
        let mut job = match old {
            None if grant.map(|it| &it.principal) != self.owner.as_ref() => {
                return Err(self
                    .directory
                    .no_such_job(&self.id_of(&spec.message.name).to_string()));
            }
            None => {
                let name = spec.message.name.clone();
                plan.warning = self.describe_namesake(&name, grant).unwrap_or_default();
                let edits = vec![JobEdit { revision: 1, ..JobEdit::default() }];
                let state =
                    State { count, revision: 1, revisions_made: 1, edits, ..State::default() };
                let first = Revision { generation: 1, works: vec![1; spec.steps.len()], spec };
                Job::new(name, [(1, first)].into(), state)
            }
            Some(old) if old.spec().kind_name() != spec.kind_name() => {
                let why = format!(
                    "{} is a {} job; remove it first, or choose another name",
                    old.name,
                    old.spec().kind_name()
                );
                return Err(Invalid::in_field("kind", why).into());
            }
            Some(old) => {
                plan.differences = spec.differences(old.spec());
                let mut job = old.clone();
                if request.again && matches!(spec.kind, Kind::Batch) {
                    job.prepare_repetition(&spec)?;
                }
                if !plan.differences.is_empty() {
                    job.revise(spec, false);
                }
                if count != old.state.count && !job.spec().is_pipeline() {
                    let before = old.state.count.to_string();
                    let after = count.to_string();
                    plan.differences.push(Difference { key: "count".into(), before, after });
                }
                job.set_count(count);
                job.resume();
                job
            }
        };
        if let (true, Kind::Cron(cron)) = (request.again, job.spec().kind.clone()) {
            job.run_now(self.clock.at(now), cron.overlap)?;
        }
        plan = with_warning(plan, self.bind_after(&mut job));
        self.check_size(&job)?;
        job.count_changes(old, &mut plan);
        if request.again && matches!(job.spec().kind, Kind::Cron(_)) {
            plan.starts = job.sizes().sum();
        }
        Ok((plan, job))
    }

    /// What to tell someone who adds a job under a name that another owner's job holds.
    fn describe_namesake(&self, name: &str, grant: Option<&Grant>) -> Option<String> {
        let other = self.directory.holder(name)?.owner?;
        let mut text = format!(
            "{other} also has a job named {name}, so others reach yours as {}",
            self.id_of(name)
        );
        if grant.is_some_and(|it| it.may_manage(Some(&other))) {
            text += &format!("; to update theirs instead, use --owner {other}");
        }
        Some(text)
    }

    pub fn change(
        &mut self,
        now: Time,
        grant: Option<&Grant>,
        name: &str,
        change: Change,
    ) -> Result<Effects, Refusal> {
        let mut job = self.owned(grant, name)?.clone();
        let has_succeeded = matches!(job.spec().kind, Kind::Batch) && job.is_ready(now);
        match change {
            Change::Restart(_) | Change::Rollback(_) if has_succeeded => {
                let why = "has already succeeded; to repeat it, use `allot job run FILE --again`";
                return conflict(&job, why);
            }
            Change::Scale(count) => {
                job.spec().check_count(count)?;
                job.state.update.iter_mut().for_each(|it| it.from_count = count);
                job.set_count(count);
            }
            Change::Restart(_) => match job.spec().kind.clone() {
                Kind::Service(_) if job.state.is_stopped => job.resume(),
                Kind::Service(_) => job.revise(job.spec().clone(), true),
                Kind::Batch => {
                    if let Some(at) = job.latest_batch_run() {
                        job.resume_run(at, |_| true, None);
                    }
                    job.resume();
                }
                Kind::Cron(cron) => {
                    let unfinished = job.state.runs.last().filter(|it| {
                        it.is_pipeline() && it.ended_at.is_some() && !it.has_succeeded()
                    });
                    match unfinished.map(|it| it.number) {
                        Some(number) => job.resume_cron_run(number, cron.overlap)?,
                        None => job.run_now(self.clock.at(now), cron.overlap)?,
                    }
                }
            },
            Change::ResumeRun(number) => match job.spec().kind.clone() {
                Kind::Cron(cron) => job.resume_cron_run(number, cron.overlap)?,
                _ => return conflict(&job, "is not a cron job; leave out --run"),
            },
            Change::Rollback(_) if job.state.update.is_some() => {
                job.roll_back("a rollback was requested".into())
            }
            Change::Rollback(_) => {
                let Some(previous) = job.state.previous else {
                    return conflict(&job, "has no earlier revision to roll back to");
                };
                let spec = job.revisions[&previous].spec.clone();
                self.check_after(&spec, false)?;
                // A pipeline's count is that of its steps. Any other job keeps its count.
                let has_steps = spec.is_pipeline() || job.spec().is_pipeline();
                let count = if has_steps { spec.message.count } else { job.state.count };
                spec.check_count(count)?;
                job.revise(spec, false);
                job.set_count(count);
                self.bind_after(&mut job);
                job.state.edits.last_mut().into_iter().for_each(|it| it.restores = Some(previous));
            }
            Change::Stop(_) => {
                job.roll_back("the job was stopped during the update".into());
                job.state.is_stopped = true;
            }
            Change::Remove(_) => {
                let awaits = |it: &&Job| {
                    !it.state.has_started && it.spec().message.after.contains(&job.name)
                };
                if let Some(other) =
                    self.jobs.values().find(|it| awaits(it) && !it.state.is_removed)
                {
                    return conflict(
                        &job,
                        &format!(
                            "cannot be removed while {} waits for it; remove that job first",
                            other.name
                        ),
                    );
                }
                job.state.is_stopped = true;
                job.state.is_removed = true;
            }
        }
        if !job.state.is_stopped {
            check_rights(grant, job.spec())?;
            self.check_size(&job)?;
        }
        Ok(self.commit(now, grant, job))
    }
}

impl Job {
    /// Makes a batch job's work unfinished again, before `spec` is applied to it.
    fn prepare_repetition(&mut self, spec: &Spec) -> Result<(), Refusal> {
        let Some(at) = self.latest_batch_run() else { return Ok(()) };
        let run = &self.state.runs[at];
        if run.ended_at.is_none() {
            let is_untouched = run.steps.iter().all(|step| {
                step.batch.finished() == 0 && self.started_tasks(run, step).next().is_none()
            });
            let remedy = format!("wait for it, or run `allot job stop {}`", self.name);
            return if is_untouched {
                Ok(())
            } else {
                conflict(self, &format!("has not ended; {remedy}"))
            };
        }
        match &spec.indices {
            // In the same run, so that the job has not succeeded while other indices have failed.
            Some(chosen) if !run.is_pipeline() => {
                let run = &mut self.state.runs[at];
                run.steps[0].forget_results(chosen);
                run.reopen();
            }
            _ => self.queue_run(),
        }
        Ok(())
    }

    fn run_now(&mut self, wall: Time, overlap: Overlap) -> Result<(), Refusal> {
        self.resume();
        let skipped = self.state.skipped_runs;
        self.run_is_due(wall, overlap);
        if self.state.skipped_runs != skipped {
            return conflict(self, NO_OVERLAP);
        }
        Ok(())
    }

    fn resume_cron_run(&mut self, number: u64, overlap: Overlap) -> Result<(), Refusal> {
        let Some(at) = self.state.runs.iter().position(|it| it.number == number) else {
            return conflict(self, &format!("has no run {number} among those that it keeps"));
        };
        let run = &self.state.runs[at];
        if run.ended_at.is_none() || run.has_succeeded() {
            return conflict(self, &format!("has nothing to resume: run {number} has not failed"));
        }
        if !self.has_room_for_run(overlap) {
            return conflict(self, NO_OVERLAP);
        }
        if !self.state.runs[at].steps.iter_mut().all(|it| it.expand()) {
            return conflict(
                self,
                &format!("no longer knows which indices of run {number} failed"),
            );
        }
        self.resume();
        self.resume_run(at, |_| true, None);
        Ok(())
    }
}
