//! Conversions for an agent's report of its images.

use allot_model::{ImageKey, ImageReport, Invalid, Pull, limits};

use crate::{fields, v1};

impl From<ImageReport> for v1::ImageReport {
    fn from(ImageReport { cached, pulls }: ImageReport) -> Self {
        let pull = |Pull { progress, tasks }| v1::image_report::Pull {
            progress,
            task_ids: tasks.iter().map(ToString::to_string).collect(),
        };
        Self {
            cached: cached.into_iter().map(|key| key.0).collect(),
            pulls: pulls.into_iter().map(pull).collect(),
        }
    }
}

impl TryFrom<v1::ImageReport> for ImageReport {
    type Error = Invalid;

    fn try_from(v1::ImageReport { cached, pulls }: v1::ImageReport) -> Result<Self, Invalid> {
        let tasks = pulls.iter().map(|pull| pull.task_ids.len().max(1)).sum();
        Invalid::unless_within("tasks that wait for images", tasks, limits::TASKS_PER_AGENT)?;
        let pull = |v1::image_report::Pull { progress, task_ids }| {
            let tasks = task_ids.iter().map(|id| id.parse()).collect::<Result<_, Invalid>>()?;
            Ok(Pull { progress: fields::message(progress), tasks })
        };
        Ok(Self {
            cached: cached.into_iter().take(Self::KEYS).map(ImageKey).collect(),
            pulls: pulls.into_iter().map(pull).collect::<Result<_, Invalid>>()?,
        })
    }
}
