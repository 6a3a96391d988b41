//! The `Content` service.

use std::collections::BTreeSet;

use allot_model::units::format_size;
use allot_model::{ContentId, Invalid, TaskId, limits};
use allot_proto::v1::{self, content_server::Content};
use tokio::task::JoinSet;
use tonic::{Request, Response, Status};

use super::{Answer, invalid, owner_in, streams};
use crate::access::Caller;
use crate::content::{ContentKeeper, Key};
use crate::engine_handle::EngineHandle;

const IDS_PER_CALL: usize = 1000;
/// Toward a principal's rate, checking one item counts for as much as a call.
const BYTES_PER_ID: usize = 10 * 1024;

pub(crate) struct ContentService {
    engine: EngineHandle,
    keeper: ContentKeeper,
    _background: JoinSet<()>,
}

impl ContentService {
    /// The size limit of a request.
    pub(crate) const REQUEST_BYTES: usize = limits::CONTENT_PART_BYTES + 1024;

    pub(crate) fn start(engine: EngineHandle, keeper: ContentKeeper) -> Self {
        Self { engine, _background: keeper.start(), keeper }
    }
}

fn read_id(message: Option<v1::ContentId>) -> Result<ContentId, Status> {
    let id = ContentId::try_from(message.unwrap_or_default()).map_err(invalid)?;
    if id.size > limits::CONTENT_BYTES {
        let why = format!("content may have at most {}", format_size(limits::CONTENT_BYTES));
        return Err(invalid(Invalid::new(why).about("files")));
    }
    Ok(id)
}

#[tonic::async_trait]
impl Content for ContentService {
    type ReadContentStream = streams::Stream<v1::ContentPart>;

    async fn check_content(
        &self,
        request: Request<v1::CheckContentRequest>,
    ) -> Answer<v1::CheckContentResponse> {
        let caller = Caller::of(&request)?;
        let v1::CheckContentRequest { owner, content } = request.into_inner();
        let owner = owner_in(&caller, &owner, "files")?;
        Invalid::unless_within("files in one call", content.len(), IDS_PER_CALL)
            .map_err(invalid)?;
        let ids = content.into_iter().map(Some).map(read_id).collect::<Result<BTreeSet<_>, _>>()?;
        caller.pace(ids.len() * BYTES_PER_ID).await;
        let missing = self.keeper.check(&owner, ids).await?.into_iter().map(Into::into).collect();
        Ok(Response::new(v1::CheckContentResponse { missing }))
    }

    async fn write_content(
        &self,
        request: Request<v1::WriteContentRequest>,
    ) -> Answer<v1::WriteContentResponse> {
        let caller = Caller::of(&request)?;
        let v1::WriteContentRequest { owner, content, offset, data } = request.into_inner();
        let key = Key { owner: owner_in(&caller, &owner, "files")?, id: read_id(content)? };
        caller.pace(data.len()).await;
        self.keeper.write(key, offset, data).await.map(Response::new)
    }

    async fn read_content(
        &self,
        request: Request<v1::ReadContentRequest>,
    ) -> Answer<Self::ReadContentStream> {
        let caller = Caller::of(&request)?;
        let v1::ReadContentRequest { task_id, content, offset } = request.into_inner();
        let task: TaskId = task_id.parse().map_err(invalid)?;
        let id = read_id(content)?;
        let agent = caller.token().and_then(|it| it.agent).map(|it| it.id);
        if agent.is_none() && caller.grant().is_some() {
            let why = "an agent needs its own credential to read content, and not a join token";
            return Err(Status::permission_denied(why));
        }
        let owner = self.engine.read(move |at| at.core.owner_of_content(&task, agent.as_ref(), id));
        let (parts, turn) = self.keeper.read(Key { owner: owner.await?, id }, offset).await?;
        Ok(Response::new(streams::of_parts(parts, move |data| {
            let _held_by_the_stream = &turn;
            v1::ContentPart { data }
        })))
    }
}
