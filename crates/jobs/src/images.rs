//! Pins the tag of a job's image before a revision is made, so that all its tasks get the same
//! bytes. A tag that has moved therefore makes a new revision, and only `job run` looks at it again.

use allot_sdk::{Error, Operator, Refusal, RefusalKind, api};

/// What to ask the master about a job's image.
pub struct ImageQuestion {
    pub request: api::ResolveImageRequest,
    /// The digest to use if there is no answer: the one that the job names, or else the one that
    /// its present revision has for the same reference.
    pub fallback: Option<String>,
}

pub fn image_of(request: &mut api::RunJobRequest) -> Option<&mut api::Image> {
    request.spec.as_mut()?.task.as_mut()?.image.as_mut()
}

/// Returns the digest, and a warning if it could not be checked. A registry that is down must not
/// keep anyone from scaling or mending a job.
pub async fn resolve(
    operator: &Operator,
    ImageQuestion { request, fallback }: ImageQuestion,
) -> Result<(String, String), Error> {
    let why = match operator.resolve_image(&request).await {
        Ok(answer) if !answer.digest.is_empty() => return Ok((answer.digest, String::new())),
        Ok(answer) => answer.waiting,
        Err(error) if error.is_transient() => error.to_string(),
        Err(error) => return Err(error),
    };
    let Some(digest) = fallback else {
        let why = format!("{why}; try again later, or name the image by its digest");
        return Err(Refusal::new(RefusalKind::Busy, why).about(Some("image")).into());
    };
    let warning = format!("the image was not checked, and is taken to be {digest}: {why}");
    Ok((digest, warning))
}
