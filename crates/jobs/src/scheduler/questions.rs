//! What must be asked of the master before a request is carried out: whether the tasks fit, what
//! their images are, and which volumes they need. The pure scheduler only says what to ask.

use allot_sdk::api::change_job_request::Change;
use allot_sdk::{Constraint, Grant, Refusal, TaskTemplate, Time, api};

use super::job::Job;
use super::{Scheduler, framework_of};
use crate::JOB_LABEL;
use crate::images::ImageQuestion;
use crate::spec::Step;

/// Whether `needed` tasks of a step would fit.
pub struct RoomQuestion {
    pub step: String,
    pub needed: u64,
    pub request: api::CountRoomRequest,
}

fn on_the_wire(constraints: &[Constraint]) -> Vec<api::Constraint> {
    constraints.iter().cloned().map(Into::into).collect()
}

impl Scheduler {
    pub fn plan(
        &self,
        now: Time,
        grant: Option<&Grant>,
        request: api::RunJobRequest,
    ) -> Result<(api::JobPlan, Vec<RoomQuestion>), Refusal> {
        let (plan, job) = self.try_run(now, grant, request)?;
        let question = |(Step { name, task, constraints, .. }, needed): (&Step, u64)| {
            let mut requires = task.requires;
            requires.cpus |= task.cpu_cap;
            let request = api::CountRoomRequest {
                shape: Some(task.resources.clone().into()),
                role: job.spec().role.to_string(),
                constraints: on_the_wire(constraints),
                requires: Some(requires.into()),
                needs: allot_proto::write_features(task.needs()),
                user: task.command.user.clone(),
                principal: self.owner.as_ref().map(ToString::to_string),
                replaces: Some(api::TaskSelector {
                    framework_name: framework_of(&self.owner),
                    labels: [(JOB_LABEL.into(), job.name.clone())].into(),
                }),
            };
            RoomQuestion { step: name.clone(), needed, request }
        };
        Ok((
            plan,
            job.spec()
                .steps
                .iter()
                .zip(job.needed().into_iter().chain(std::iter::repeat(0)))
                .map(question)
                .collect(),
        ))
    }

    /// Checks the request as `run` would, and says what to ask about the image of each of its tasks
    /// that has one.
    pub fn image_questions(
        &self,
        now: Time,
        grant: Option<&Grant>,
        request: api::RunJobRequest,
    ) -> Result<Vec<ImageQuestion>, Refusal> {
        let (_, job) = self.try_run(now, grant, request)?;
        let question = |(task, constraints): (&TaskTemplate, &[Constraint])| {
            let image = task.image.as_deref()?;
            let present = self.jobs.get(&job.name).into_iter().flat_map(|it| it.spec().tasks());
            let mut present = present.filter_map(|it| it.0.image.as_deref());
            let present = present.find(|it| it.reference == image.reference);
            let fallback = image.pinned_digest().or(present.and_then(|it| it.pinned_digest()));
            let request = api::ResolveImageRequest {
                image: Some(image.clone().into()),
                user: task.command.user.clone(),
                constraints: on_the_wire(constraints),
            };
            Some(ImageQuestion { request, fallback: fallback.map(Into::into) })
        };
        Ok(job.spec().tasks().filter_map(question).collect())
    }

    /// The tasks of the job's present revision.
    pub fn tasks_of(&self, name: &str) -> Result<Vec<TaskTemplate>, Refusal> {
        Ok(self.named(name)?.spec().tasks().map(|it| it.0.clone()).collect())
    }

    /// The instance volumes that the job needs if this request is carried out.
    pub fn volumes_for_run(
        &self,
        now: Time,
        grant: Option<&Grant>,
        request: api::RunJobRequest,
    ) -> Result<Vec<api::CreateVolumeRequest>, Refusal> {
        let (_, job) = self.try_run(now, grant, request)?;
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
            (Change::Restart(_) | Change::ResumeRun(_), _) => (state.revision, state.count),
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
}
