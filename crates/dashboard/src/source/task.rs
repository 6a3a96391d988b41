//! A task as the pages show it, whether it came from the core or from the archive.

use std::time::Duration;

use allot_model::records::OWN_FRAMEWORKS;
use allot_model::{Invalid, Quantities, Resources, TaskStatus, Time};
use allot_proto::v1;

use super::jobs::{Attempt, JobName};
use crate::html::links::RunAddress;

pub struct Task {
    /// Its status, resources and overhead have moved to the fields below.
    pub view: v1::TaskView,
    pub status: TaskStatus,
    pub resources: Resources,
    pub overhead: Quantities,
}

impl TryFrom<v1::TaskView> for Task {
    type Error = Invalid;

    fn try_from(mut view: v1::TaskView) -> Result<Self, Invalid> {
        let status = view.status.take().unwrap_or_default().try_into()?;
        let resources = view.resources.take().unwrap_or_default().try_into()?;
        let overhead = Resources::try_from(view.overhead.take().unwrap_or_default())?;
        Ok(Self { view, status, resources, overhead: overhead.amounts().clone() })
    }
}

impl Task {
    /// Its name, or else its id.
    pub fn title(&self) -> &str {
        if self.view.name.is_empty() { &self.view.id } else { &self.view.name }
    }

    pub fn job(&self) -> Option<JobName<'_>> {
        let v1::TaskView { framework_name, job, .. } = &self.view;
        let is_job = framework_name.starts_with(OWN_FRAMEWORKS) && job != framework_name;
        is_job.then(|| JobName::in_framework(framework_name, job))
    }

    /// The page of its run and its place in that, if it is part of a batch or cron job.
    pub fn run(&self) -> Option<(RunAddress, Attempt<'_>)> {
        let attempt = Attempt::of_any_job(&self.view.id)?;
        Some((RunAddress::new(self.job()?, attempt.run, self.view.launched_unix_micros), attempt))
    }

    pub fn started_at(&self) -> Option<Time> {
        self.view.started_unix_micros.map(Time::from_micros)
    }

    /// Whether it got far enough to have a sandbox of its own.
    pub fn has_had_sandbox(&self) -> bool {
        self.started_at().is_some() || self.status.output_bytes.is_some_and(|it| it != 0)
    }

    pub fn waited(&self) -> Option<Duration> {
        self.view.waited_micros.map(Duration::from_micros)
    }
}
