//! What is settled with the master before a job is stored: its images, volumes, secrets and files.

use allot_sdk::api::change_job_request::Change as JobChange;
use allot_sdk::{Error, SecretOwner, TaskTemplate, api};

use super::{Caller, Jobs, principal};
use crate::images;
use crate::scheduler::{Owner, Scheduler};
use crate::volumes::{OwnVolumes, has_volumes};

impl Jobs {
    /// Sets the digest of each of the request's images. Returns a warning, or an empty text.
    pub(crate) async fn pin_images(
        &self,
        caller: &Caller,
        request: &mut api::RunJobRequest,
    ) -> Result<String, Error> {
        if images::images_of(request).next().is_none() {
            return Ok(String::new());
        }
        let asked = self.throttled_call(caller, async {
            let owner = self.owner_for(caller, request)?;
            let grant = caller.clone();
            let request = request.clone();
            let read =
                move |it: &Scheduler, now| it.image_questions(now, grant.as_deref(), request);
            Ok((self.read(caller, &owner, read).await?, owner))
        });
        let (questions, owner) = asked.await?;
        // The login and the right to a cached image are the owner's, also when an admin submits.
        images::pin(&self.owners.cluster.operator(owner).await?, request, questions).await
    }

    async fn volumes_of(&self, owner: &Owner) -> Result<OwnVolumes, Error> {
        OwnVolumes::list(self.owners.cluster.operator(owner.clone()).await?).await
    }

    /// Checks the volumes that the job names. Also returns the owner's volumes, if the job has any.
    pub(super) async fn check_volumes(
        &self,
        owner: &Owner,
        mut request: api::RunJobRequest,
    ) -> Result<(api::RunJobRequest, Option<OwnVolumes>), Error> {
        let Some(spec) = request.spec.as_mut().filter(|it| has_volumes(it)) else {
            return Ok((request, None));
        };
        let volumes = self.volumes_of(owner).await?;
        volumes.check(spec)?;
        Ok((request, Some(volumes)))
    }

    /// Like `check_volumes`, and creates the instance volumes unless the job would be refused.
    pub(super) async fn provide_volumes(
        &self,
        caller: &Caller,
        owner: &Owner,
        request: api::RunJobRequest,
    ) -> Result<api::RunJobRequest, Error> {
        let (request, volumes) = self.check_volumes(owner, request).await?;
        if let Some(volumes) = volumes {
            let grant = caller.clone();
            let trial = request.clone();
            let read = move |it: &Scheduler, now| it.volumes_for_run(now, grant.as_deref(), trial);
            volumes.provide(self.read(caller, owner, read).await?).await?;
        }
        Ok(request)
    }

    pub(super) async fn provide_volumes_for_change(
        &self,
        caller: &Caller,
        owner: &Owner,
        name: &str,
        change: JobChange,
    ) -> Result<(), Error> {
        // Anyone can fill the queue of reads, which must not delay stopping a job.
        if matches!(change, JobChange::Stop(_) | JobChange::Remove(_)) {
            return Ok(());
        }
        let grant = caller.clone();
        let name = name.to_string();
        let read = move |it: &Scheduler, _| it.volumes_for_change(grant.as_deref(), &name, change);
        let wanted = self.read(caller, owner, read).await?;
        if wanted.is_empty() { Ok(()) } else { self.volumes_of(owner).await?.provide(wanted).await }
    }

    /// Fails unless the tasks' secrets and stored files exist. They are the owner's, also when an
    /// admin submits the job. The job's notes keep the files from then on.
    pub(super) async fn check_inputs(
        &self,
        caller: &Caller,
        owner: &Owner,
        tasks: Vec<TaskTemplate>,
    ) -> Result<(), Error> {
        let owner = owner.clone().map_or(SecretOwner::Nobody, SecretOwner::Principal);
        for task in tasks.iter().filter(|it| it.needs().secrets || it.needs().content) {
            let operator = self.owners.cluster.operator(principal(caller)).await?;
            if task.needs().secrets {
                operator.check_secrets(&owner, task).await?;
            }
            operator.check_content(&owner, task).await?;
        }
        Ok(())
    }
}
