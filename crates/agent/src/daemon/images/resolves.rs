//! Answers the master's requests for the digest that an image's reference stands for.

use std::sync::Arc;
use std::time::Duration;

use allot_model::{Image, Invalid, SecretValue};
use allot_proto::v1::relayed_response::Response;
use allot_proto::v1::{RelayedResolve, RelayedResponse, ResolveImageResponse};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tonic::Code;

use super::opener;
use super::workers::Workers;
use crate::daemon::launch::Launcher;
use crate::image::{Cache, Failure, Fault, Patience, Progress, Pull, Wanted};
use crate::sandbox::browse::Refused;
use crate::sandbox::reads::refusal;

/// Someone is waiting for the answer, and the registry's name may be a typo.
const PATIENCE: Patience =
    Patience { when_unreachable: Duration::from_secs(2), when_throttled: Duration::from_secs(5) };
/// Less than the master waits.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Default)]
pub(crate) struct Resolves(Workers);

impl Resolves {
    /// Sends the answer on `answers` in the background. An error is the answer, to be sent at once.
    pub fn begin(
        &mut self,
        id: u64,
        RelayedResolve { image, user, principal, login }: RelayedResolve,
        cache: &Arc<Cache>,
        launcher: &Launcher,
        answers: mpsc::Sender<RelayedResponse>,
    ) -> Result<(), Refused> {
        let invalid = |why: Invalid| (Code::InvalidArgument, why.to_string());
        let unsuitable = |why: &str| (Code::FailedPrecondition, why.to_string());
        let image = Image::try_from(image.unwrap_or_default()).map_err(invalid)?;
        let user = launcher.users.choose(user.as_deref()).map_err(|why| unsuitable(&why))?;
        let wanted = Wanted::new(&image, &principal, &user.name).map_err(invalid)?;
        // Without principals, at least one stalled repository does not delay another.
        let tenant = if principal.is_empty() { wanted.scope.clone() } else { principal };
        let progress = Arc::<Progress>::default();
        let pull = Pull {
            cache: cache.clone(),
            wanted,
            login: login.map(SecretValue::new),
            open_file: opener(launcher, user).map_err(unsuitable)?,
            progress: progress.clone(),
            patience: PATIENCE,
        };
        let work = self.0.run(&tenant, pull, Pull::resolve);
        tokio::spawn(async move {
            let result = timeout(ANSWER_TIMEOUT, work).await.unwrap_or_else(|_| {
                let silent = || format!("there is no answer after {ANSWER_TIMEOUT:?}");
                Err(Fault::Unreachable.because(progress.delay().unwrap_or_else(silent)))
            });
            progress.cancel();
            let _ = answers.send(answer(id, result)).await;
        });
        Ok(())
    }
}

fn answer(id: u64, result: Result<String, Failure>) -> RelayedResponse {
    let response = match result {
        Ok(digest) => ResolveImageResponse { digest, waiting: String::new() },
        Err(Failure { fault, message }) => match fault {
            Fault::Throttled(_) => ResolveImageResponse { digest: String::new(), waiting: message },
            Fault::Image => return refusal(id, Code::InvalidArgument, message),
            Fault::Unsuitable => return refusal(id, Code::FailedPrecondition, message),
            Fault::Disk | Fault::Unreachable | Fault::Cancelled => {
                return refusal(id, Code::Unavailable, message);
            }
        },
    };
    RelayedResponse { id, response: Some(Response::ResolveImage(response)) }
}
