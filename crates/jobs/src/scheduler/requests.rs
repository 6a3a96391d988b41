//! Users' requests: run, plan and change.
//!
//! Each request is applied to a copy of the job, so a refused one changes nothing. A plan is a run
//! whose copy is not committed.

use allot_sdk::api::change_job_request::Change;
use allot_sdk::api::job_plan::Difference;
use allot_sdk::{Grant, Invalid, Refusal, RefusalKind, Time, api};

use super::admission::check_rights;
use super::job::{Job, Revision, State};
use super::{Effects, Owner, Scheduler, framework_of, refuse};
use crate::JOB_LABEL;
use crate::images::ImageQuestion;
use crate::spec::{Kind, Spec};

/// Refuses unless the grant may change the owner's job of this name.
pub fn check_owner(grant: Option<&Grant>, name: &str, owner: &Owner) -> Result<(), Refusal> {
    match grant.filter(|it| !it.may_manage(owner.as_ref())) {
        Some(it) => {
            refuse(RefusalKind::Denied, format!("job {name} does not belong to {}", it.principal))
        }
        None => Ok(()),
    }
}

/// While this request was queued, another one changed who owns the name.
fn name_taken_meanwhile<T>(name: &str) -> Result<T, Refusal> {
    refuse(RefusalKind::Conflict, format!("job {name} has just been added or removed; try again"))
}

impl Scheduler {
    fn owned(&self, grant: Option<&Grant>, name: &str) -> Result<&Job, Refusal> {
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

    /// Also returns the question for the master: how many of the job's tasks would fit.
    pub fn plan(
        &self,
        grant: Option<&Grant>,
        request: api::RunJobRequest,
    ) -> Result<(api::JobPlan, api::CountRoomRequest), Refusal> {
        let (plan, job) = self.try_run(grant, request)?;
        let Spec { task, role, message, .. } = job.spec();
        let mut requires = task.requires;
        requires.cpus |= task.cpu_cap;
        let question = api::CountRoomRequest {
            shape: Some(task.resources.clone().into()),
            role: role.to_string(),
            constraints: message.constraints.clone(),
            requires: Some(requires.into()),
            needs: allot_proto::write_features(task.needs()),
            user: task.command.user.clone(),
            principal: self.owner.as_ref().map(ToString::to_string),
            replaces: Some(api::TaskSelector {
                framework_name: framework_of(&self.owner),
                labels: [(JOB_LABEL.into(), job.name.clone())].into(),
            }),
        };
        Ok((plan, question))
    }

    /// Checks the request as `run` would, and says what to ask about its image.
    pub fn image_question(
        &self,
        grant: Option<&Grant>,
        request: api::RunJobRequest,
    ) -> Result<Option<ImageQuestion>, Refusal> {
        let (_, job) = self.try_run(grant, request)?;
        let Spec { task, message, .. } = job.spec();
        let Some(image) = task.image.as_deref() else { return Ok(None) };
        let present = self.jobs.get(&job.name).and_then(|it| it.spec().task.image.as_deref());
        let present = present.filter(|it| it.reference == image.reference);
        let fallback = image.pinned_digest().or(present.and_then(|it| it.pinned_digest()));
        let request = api::ResolveImageRequest {
            image: Some(image.clone().into()),
            user: task.command.user.clone(),
            constraints: message.constraints.clone(),
        };
        Ok(Some(ImageQuestion { request, fallback: fallback.map(Into::into) }))
    }

    pub fn run(
        &mut self,
        now: Time,
        grant: Option<&Grant>,
        request: api::RunJobRequest,
    ) -> Result<(api::JobPlan, Effects), Refusal> {
        let (plan, job) = self.try_run(grant, request)?;
        Ok((plan, self.commit(now, job)?))
    }

    fn commit(&mut self, now: Time, mut job: Job) -> Result<Effects, Refusal> {
        if !self.publish(now, &job) {
            return name_taken_meanwhile(&job.name);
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
        Ok(effects)
    }

    fn try_run(
        &self,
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
        let command = message.task.as_mut().and_then(|it| it.command.as_mut());
        if let Some((command, grant)) = command.zip(grant) {
            // When an admin updates another principal's job, the tasks keep running as the same
            // user.
            let usual = match old.filter(|_| self.owner.as_ref() != Some(&grant.principal)) {
                Some(old) => old.spec().task.command.user.as_ref(),
                None => grant.task_users.first(),
            };
            command.user = command.user.take().or(usual.cloned());
        }
        let spec = Spec::read(message)?;
        check_rights(grant, &spec)?;
        self.check_after(&spec)?;
        let count = spec.message.count;
        let mut plan = api::JobPlan { is_new: old.is_none(), ..Default::default() };
        let job = match old {
            None if grant.map(|it| &it.principal) != self.owner.as_ref() => {
                return name_taken_meanwhile(&spec.message.name);
            }
            None => {
                let state = State { count, revision: 1, revisions_made: 1, ..State::default() };
                Job::new(spec.message.name.clone(), [(1, Revision::new(spec, 1, 1))].into(), state)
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
                if !plan.differences.is_empty() {
                    job.revise(spec, false);
                }
                if count != old.state.count {
                    let before = old.state.count.to_string();
                    let after = count.to_string();
                    plan.differences.push(Difference { key: "count".into(), before, after });
                }
                job.set_count(count);
                job.resume();
                job
            }
        };
        self.check_size(&job)?;
        job.count_changes(old, &mut plan);
        Ok((plan, job))
    }

    /// The instance volumes that the job needs if this request is carried out.
    pub fn volumes_for_run(
        &self,
        grant: Option<&Grant>,
        request: api::RunJobRequest,
    ) -> Result<Vec<api::CreateVolumeRequest>, Refusal> {
        let (_, job) = self.try_run(grant, request)?;
        Ok(job.spec().instance_volumes(job.state.count))
    }

    /// The instance volumes that the job needs after this change.
    pub fn volumes_for_change(
        &self,
        grant: Option<&Grant>,
        name: &str,
        change: Change,
    ) -> Result<Vec<api::CreateVolumeRequest>, Refusal> {
        let Job { state, revisions, .. } = self.owned(grant, name)?;
        let (revision, count) = match (change, &state.update) {
            (Change::Stop(_) | Change::Remove(_), _) => return Ok(Vec::new()),
            (Change::Scale(count), _) => (state.revision, count),
            (Change::Restart(_), _) => (state.revision, state.count),
            (Change::Rollback(_), Some(update)) => (update.from, update.from_count),
            (Change::Rollback(_), None) => (state.previous.unwrap_or(state.revision), state.count),
        };
        let spec = &revisions[&revision].spec;
        if spec.message.instance_volumes.is_empty() {
            return Ok(Vec::new());
        }
        spec.check_count(count)?;
        let mut volumes = spec.instance_volumes(count);
        // Until an update reaches them, added instances run the revision that it started from.
        if let Some(update) = state.update.as_ref().filter(|it| it.from != revision) {
            let mut earlier = revisions[&update.from].spec.instance_volumes(count);
            earlier.retain(|old| volumes.iter().all(|new| new.name != old.name));
            volumes.append(&mut earlier);
        }
        Ok(volumes)
    }

    pub fn change(
        &mut self,
        now: Time,
        grant: Option<&Grant>,
        name: &str,
        change: Change,
    ) -> Result<Effects, Refusal> {
        let mut job = self.owned(grant, name)?.clone();
        let conflict = |why: &str| refuse(RefusalKind::Conflict, format!("job {name} {why}"));
        let has_succeeded = matches!(job.spec().kind, Kind::Batch(_)) && job.is_ready(now);
        match change {
            Change::Restart(_) | Change::Rollback(_) if has_succeeded => {
                return conflict("has already succeeded; to repeat it, remove it and run it again");
            }
            Change::Scale(count) => {
                job.spec().check_count(count)?;
                job.state.update.iter_mut().for_each(|it| it.from_count = count);
                job.set_count(count);
            }
            Change::Restart(_) => match job.spec().kind.clone() {
                Kind::Service(_) if job.state.is_stopped => job.resume(),
                Kind::Service(_) => job.revise(job.spec().clone(), true),
                Kind::Batch(_) => {
                    job.state.runs.last_mut().into_iter().for_each(|it| it.resume(true));
                    job.resume();
                }
                Kind::Cron(cron) => {
                    job.resume();
                    let skipped = job.state.skipped_runs;
                    job.run_is_due(self.clock.at(now), cron.overlap);
                    if job.state.skipped_runs != skipped {
                        return conflict(
                            "has a run going, and its `overlap` setting allows no other",
                        );
                    }
                }
            },
            Change::Rollback(_) if job.state.update.is_some() => {
                job.roll_back("a rollback was requested".into())
            }
            Change::Rollback(_) => {
                let Some(previous) = job.state.previous else {
                    return conflict("has no earlier revision to roll back to");
                };
                let spec = job.revisions[&previous].spec.clone();
                self.check_after(&spec)?;
                job.revise(spec, false);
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
                    return conflict(&format!(
                        "cannot be removed while {} waits for it; remove that job first",
                        other.name
                    ));
                }
                job.state.is_stopped = true;
                job.state.is_removed = true;
            }
        }
        if !job.state.is_stopped {
            check_rights(grant, job.spec())?;
            self.check_size(&job)?;
        }
        self.commit(now, job)
    }
}
