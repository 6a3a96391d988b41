//! Pins the tag of a job's image before a revision is made, so that all its tasks get the same
//! bytes. A tag that has moved therefore makes a new revision, and only `job run` looks at it again.

use std::collections::BTreeMap;

use allot_sdk::{Error, Operator, Refusal, RefusalKind, api};

use crate::spec::tasks_of;

/// What to ask the master about a job's image.
pub struct ImageQuestion {
    pub request: api::ResolveImageRequest,
    /// The digest to use if there is no answer: the one that the job names, or else the one that
    /// its present revision has for the same reference.
    pub fallback: Option<String>,
}

/// In the order of the questions about them.
pub fn images_of(request: &mut api::RunJobRequest) -> impl Iterator<Item = &mut api::Image> {
    request.spec.iter_mut().flat_map(tasks_of).filter_map(|it| it.image.as_mut())
}

/// Sets the digests, and returns a warning or an empty text. Steps with the same image get the same
/// digest, even if its tag moves meanwhile.
pub async fn pin(
    operator: &Operator,
    request: &mut api::RunJobRequest,
    questions: Vec<ImageQuestion>,
) -> Result<String, Error> {
    let mut digests = BTreeMap::new();
    let mut warnings = Vec::new();
    let mut pinned = Vec::new();
    for question in questions {
        let image =
            question.request.image.as_ref().map(|it| (it.reference.clone(), it.digest.clone()));
        if !digests.contains_key(&image) {
            let (digest, warning) = resolve(operator, question).await?;
            digests.insert(image.clone(), digest);
            warnings.extend(Some(warning).filter(|it| !it.is_empty()));
        }
        pinned.push(digests[&image].clone());
    }
    images_of(request).zip(pinned).for_each(|(image, digest)| image.digest = Some(digest));
    Ok(warnings.join("; "))
}

/// Returns the digest, and a warning if it could not be checked. A registry that is down must not
/// keep anyone from scaling or mending a job.
async fn resolve(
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
