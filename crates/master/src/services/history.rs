//! The `History` service, and finding a task that may be in the archive.

use allot_archive::Lookup;
use allot_model::{ErrorCode, Refusal, RefusalKind};
use allot_proto::v1::{self, history_server};
use tonic::{Code, Request, Response, Status};

use super::{Answer, views};
use crate::archive::History;
use crate::engine_handle::EngineHandle;

/// The task with this id or name, or with a unique prefix of either. The core's tasks come before
/// the archive's, except that a whole id or name comes before a prefix.
pub(crate) async fn find_task(engine: &EngineHandle, text: String) -> Result<v1::TaskView, Status> {
    let asked = text.clone();
    let recent = engine.read(move |at| at.core.find_task(&asked)).await.map(views::task_in_detail);
    let is_named = |task: &v1::TaskView| task.id == text || task.name == text;
    let Some(history) = History::of(engine).ok().filter(|_| !recent.as_ref().is_ok_and(is_named))
    else {
        return recent;
    };
    let is_unknown = recent.as_ref().is_err_and(|why| why.code() == Code::NotFound);
    let asked = text.clone();
    match history.read(move |it| it.find(&asked)).await {
        Ok(Lookup::One(found)) if is_unknown || found.task.id == text => Ok(found.task),
        // The core has only found a task of which this is a prefix.
        Ok(Lookup::One(found)) if recent.is_ok() && is_named(&found.task) => Ok(found.task),
        Ok(Lookup::Several(ids)) if is_unknown => {
            let why = format!("{text:?} matches several tasks; use an id: {}", ids.join(", "));
            let refusal = Refusal::new(RefusalKind::Conflict, why);
            Err(allot_proto::status_of(refusal.with_code(ErrorCode::AmbiguousName)))
        }
        Err(why) if is_unknown => Err(why),
        _ => recent,
    }
}

pub(crate) struct HistoryService {
    pub(crate) engine: EngineHandle,
}

#[tonic::async_trait]
impl history_server::History for HistoryService {
    async fn list_history(
        &self,
        request: Request<v1::ListHistoryRequest>,
    ) -> Answer<v1::ListHistoryResponse> {
        History::of(&self.engine)?.list(request.into_inner()).await.map(Response::new)
    }

    async fn summarize_history(
        &self,
        request: Request<v1::HistoryFilter>,
    ) -> Answer<v1::HistorySummary> {
        let filter = request.into_inner();
        History::of(&self.engine)?.read(move |it| it.summary(&filter)).await.map(Response::new)
    }

    async fn get_usage(
        &self,
        request: Request<v1::GetUsageRequest>,
    ) -> Answer<v1::GetUsageResponse> {
        History::of(&self.engine)?.usage(request.into_inner()).await.map(Response::new)
    }

    async fn list_runs(
        &self,
        request: Request<v1::ListRunsRequest>,
    ) -> Answer<v1::ListRunsResponse> {
        let v1::ListRunsRequest { job, page } = request.into_inner();
        let history = History::of(&self.engine)?;
        history.read(move |it| it.runs(&job, &page.unwrap_or_default())).await.map(Response::new)
    }
}
