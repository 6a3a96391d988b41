//! The operator's calls about container images.

use allot_model::{Features, Refusal, RefusalKind};
use allot_proto::v1::ListPullsRequest;
use allot_proto::v1::images_client::ImagesClient;

use super::Operator;
use crate::{Error, Task, api};

impl Operator {
    /// Resolves the tag of the task's image, and returns the task with that digest. All its clones
    /// then run the same bytes, even if the tag moves. A task without an image is returned as it is.
    ///
    /// A wrong name, login, platform or digest is refused as invalid. The error
    /// [is transient](Error::is_transient) if the registry cannot be reached or limits its rate, or
    /// if no agent that could run the task is connected.
    pub async fn pin_image(&self, task: Task) -> Result<Task, Error> {
        let Some(request) = task.resolve_request() else { return Ok(task) };
        let api::ResolveImageResponse { digest, waiting } = self.resolve_image(&request).await?;
        if digest.is_empty() {
            return Err(Refusal::new(RefusalKind::Busy, waiting).about(Some("image")).into());
        }
        Ok(task.with_image_digest(digest))
    }

    /// The call behind [`pin_image`](Self::pin_image).
    pub async fn resolve_image(
        &self,
        request: &api::ResolveImageRequest,
    ) -> Result<api::ResolveImageResponse, Error> {
        let mut needs = Features::default();
        needs.images = true;
        Error::unless_known(needs, self.status().await?.features.unwrap_or_default().into())?;
        self.wait(rpc!(ImagesClient::resolve_image, request.clone())).await
    }

    /// The pulls that a framework's tasks are waiting for. `framework` is an id, a name or a unique
    /// prefix. Only tasks whose ids start with `task_prefix` count.
    pub async fn pulls(
        &self,
        framework: &str,
        task_prefix: &str,
    ) -> Result<Vec<api::PullView>, Error> {
        let request =
            ListPullsRequest { framework: framework.into(), task_prefix: task_prefix.into() };
        Ok(self.read(rpc!(ImagesClient::list_pulls, request)).await?.pulls)
    }
}
