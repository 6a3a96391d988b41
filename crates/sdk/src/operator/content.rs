//! The operator's calls about content: what the masters lack, and uploading it.

use std::collections::BTreeSet;
use std::time::Duration;

use allot_model::{ContentId, Features, Invalid, Refusal, RefusalKind, TaskTemplate};
use allot_proto::v1::content_client::ContentClient;
use allot_proto::v1::{CheckContentRequest, WriteContentRequest};
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use super::{Operator, Repeat, SecretOwner};
use crate::{Content, Error};

/// An answer may wait for the masters to copy a gibibyte.
const TIMEOUT: Duration = Duration::from_secs(900);
/// A part is sized to take about this long. A much longer one would hold up the connection's pings.
const PART_TIME: Duration = Duration::from_millis(250);
const SMALLEST_PART: usize = 32 * 1024;
/// How often an upload may have to start again, as after a change of leader.
const RESTARTS: u32 = 5;

impl Operator {
    /// Sends the content to the masters, unless they have it. When this returns, a majority of them
    /// has it on disk.
    ///
    /// It belongs to this operator's principal, and only that principal's tasks can use it. If it
    /// does not fit the quota, the error's code is
    /// [`LimitExceeded`](crate::ErrorCode::LimitExceeded).
    pub async fn upload(&self, content: &Content) -> Result<(), Error> {
        let owner = SecretOwner::Own;
        if self.missing_content(&owner, &[content.id()].into()).await?.is_empty() {
            return Ok(());
        }
        self.write_content(&owner, content, |_| {}).await
    }

    /// Those of `wanted` that have yet to be uploaded. It fails if they would not fit.
    #[doc(hidden)]
    pub async fn missing_content(
        &self,
        owner: &SecretOwner,
        wanted: &BTreeSet<ContentId>,
    ) -> Result<Vec<ContentId>, Error> {
        if wanted.is_empty() {
            return Ok(Vec::new());
        }
        let mut needs = Features::default();
        needs.content = true;
        Error::unless_known(needs, self.status().await?.features.unwrap_or_default().into())?;
        let content = wanted.iter().copied().map(Into::into).collect();
        let request = CheckContentRequest { owner: owner.text(), content };
        let check = rpc!(ContentClient::check_content, request);
        let missing = self.0.call(Repeat::Safe, TIMEOUT, check).await?.missing;
        Ok(missing.into_iter().map(TryInto::try_into).collect::<Result<_, Invalid>>()?)
    }

    /// Fails unless the masters have all the content of the owner's task. A task without any needs
    /// no call.
    #[doc(hidden)]
    pub async fn check_content(
        &self,
        owner: &SecretOwner,
        task: &TaskTemplate,
    ) -> Result<(), Error> {
        let missing = self.missing_content(owner, &task.content().collect()).await?;
        let mut files = task.files.iter();
        let Some(file) = files.find(|it| it.stored().is_some_and(|id| missing.contains(&id)))
        else {
            return Ok(());
        };
        let why = format!(
            "the masters do not have the content of {:?}; send it with `allot job run`, or with \
             Operator::upload",
            file.path
        );
        Err(Invalid::new(why).about("files").into())
    }

    /// Uploads the content, and tells `progress` how many of its bytes the leader has.
    #[doc(hidden)]
    pub async fn write_content(
        &self,
        owner: &SecretOwner,
        content: &Content,
        mut progress: impl FnMut(u64),
    ) -> Result<(), Error> {
        let mut packer = content.packer();
        let mut part_bytes = 2 * SMALLEST_PART;
        let mut offset = 0;
        let mut restarts = 0;
        while restarts <= RESTARTS {
            let read = spawn_blocking(move || (packer.read_at(offset, part_bytes), packer)).await;
            let (data, rest) = read.map_err(|why| Error::Internal(why.to_string()))?;
            packer = rest;
            let data = data.map_err(|why| {
                Invalid::new(format!("cannot send {}: {why}", content.path().display()))
            })?;
            let is_last = offset + data.len() as u64 >= content.id().size;
            let id = Some(content.id().into());
            let request = WriteContentRequest { owner: owner.text(), content: id, offset, data };
            let began = Instant::now();
            let write = rpc!(ContentClient::write_content, request);
            let answer = match self.0.call(Repeat::Safe, TIMEOUT, write).await {
                Err(error) if is_last && error.refusal_kind() == Some(RefusalKind::Invalid) => {
                    return Err(content.changed().into());
                }
                answer => answer?,
            };
            progress(answer.offset);
            if answer.is_stored {
                return Ok(());
            }
            restarts += u32::from(answer.offset <= offset);
            offset = answer.offset;
            part_bytes = if began.elapsed() < PART_TIME { part_bytes * 2 } else { part_bytes / 2 };
            part_bytes = part_bytes.clamp(SMALLEST_PART, allot_model::limits::CONTENT_PART_BYTES);
        }
        let why = format!(
            "the upload of {} had to start again {RESTARTS} times; see `allot masters`",
            content.path().display()
        );
        Err(Refusal::new(RefusalKind::Busy, why).into())
    }
}
