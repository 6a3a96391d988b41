//! The operator's queries of the archive: history, usage and past runs.

use std::collections::BTreeMap;

use allot_model::{ErrorCode, Refusal};
use allot_proto::v1::history_client::HistoryClient;
use allot_proto::{Channel, v1 as api};

use super::{Answer, Operator, all_pages};
use crate::Error;
use crate::api::UsageBy;

impl Operator {
    /// A leader of release 0.1 is refused like any other that has no archive yet.
    async fn query<A, F: Answer<A>>(&self, send: impl Fn(Channel) -> F) -> Result<A, Error> {
        self.wait(send).await.map_err(|error| match error.code() {
            ErrorCode::Unsupported => Refusal::no_archive().into(),
            _ => error,
        })
    }

    /// Reads the tasks that match: the ended ones in the order of their ends, and then the live
    /// ones. Each comes once.
    ///
    /// ```no_run
    /// # async fn example(operator: allot_sdk::Operator) -> Result<(), allot_sdk::Error> {
    /// use allot_sdk::api::HistoryFilter;
    ///
    /// let mut history = operator.history(HistoryFilter { job: "sweep".into(), ..Default::default() });
    /// while let Some(tasks) = history.next().await? {
    ///     tasks.iter().for_each(|task| println!("{} on {}", task.id, task.hostname));
    /// }
    /// # Ok(()) }
    /// ```
    pub fn history(&self, filter: api::HistoryFilter) -> HistoryReader {
        let request = api::ListHistoryRequest { filter: Some(filter), ..Default::default() };
        HistoryReader { operator: self.clone(), request, live: None, has_read_ended: false }
    }

    /// How well the latest 100,000 ended tasks that match have used what they asked for.
    pub async fn history_summary(
        &self,
        filter: api::HistoryFilter,
    ) -> Result<api::HistorySummary, Error> {
        self.query(rpc!(HistoryClient::summarize_history, filter)).await
    }

    /// What was allocated and used in each period. `boundaries` are rising times in microseconds
    /// since 1970, and a period runs from one of them up to the next.
    pub async fn past_usage(
        &self,
        by: UsageBy,
        boundaries: &[u64],
    ) -> Result<Vec<api::UsageRow>, Error> {
        let fetch = |page: Option<api::Page>| {
            let request = api::GetUsageRequest {
                by: by.into(),
                boundaries_unix_micros: boundaries.into(),
                page_token: page.unwrap_or_default().token,
            };
            self.query(rpc!(HistoryClient::get_usage, request))
        };
        all_pages(fetch, |it| (it.rows, it.next_page_token)).await
    }

    /// The latest ended runs of the job with exactly this name, the latest first. There are at most
    /// `most`, which may be up to 500. The job need not exist any more.
    pub async fn past_runs(&self, job: &str, most: u32) -> Result<Vec<api::PastRun>, Error> {
        let page = Some(api::Page { size: most, token: String::new() });
        let request = api::ListRunsRequest { job: job.into(), page };
        Ok(self.query(rpc!(HistoryClient::list_runs, request)).await?.runs)
    }
}

/// Reads tasks from the cluster's history, a page at a time. Made by [`Operator::history`].
#[derive(Debug)]
pub struct HistoryReader {
    operator: Operator,
    request: api::ListHistoryRequest,
    /// The tasks that were live at the start, by launch time and id.
    live: Option<BTreeMap<(u64, String), api::TaskView>>,
    has_read_ended: bool,
}

fn key(task: &api::TaskView) -> (u64, String) {
    (task.launched_unix_micros, task.id.clone())
}

impl HistoryReader {
    /// Reverses the order, so that the live tasks come first.
    #[must_use]
    pub fn latest_first(mut self) -> Self {
        self.request.latest_first = true;
        self
    }

    /// Asks for at most this many ended tasks at a time. The default, and the most, is 5,000.
    #[must_use]
    pub fn page_size(mut self, size: u32) -> Self {
        self.request.page.get_or_insert_default().size = size;
        self
    }

    async fn read_live(&self) -> Result<Vec<api::TaskView>, Error> {
        let fetch = |page| {
            let request = api::ListHistoryRequest { page, live: true, ..self.request.clone() };
            self.operator.query(rpc!(HistoryClient::list_history, request))
        };
        all_pages(fetch, |it| (it.tasks, it.next_page_token)).await
    }

    /// The next tasks, which may be none, or `None` at the end. After an error or a cancellation,
    /// another call goes on from the same position.
    pub async fn next(&mut self) -> Result<Option<Vec<api::TaskView>>, Error> {
        let latest_first = self.request.latest_first;
        // The live tasks are read first, so that one that ends meanwhile is not missed.
        let Some(live) = &mut self.live else {
            let tasks = self.read_live().await?.into_iter();
            let live = self.live.insert(tasks.map(|it| (key(&it), it)).collect());
            return Ok(Some(live.values().rev().filter(|_| latest_first).cloned().collect()));
        };
        if self.has_read_ended {
            let rest = Some(std::mem::take(live)).filter(|it| !it.is_empty() && !latest_first);
            return Ok(rest.map(|it| it.into_values().collect()));
        }
        let read = rpc!(HistoryClient::list_history, self.request.clone());
        let api::ListHistoryResponse { mut tasks, next_page_token } =
            self.operator.query(read).await?;
        tasks.retain(|task| live.remove(&key(task)).is_none() || !latest_first);
        self.has_read_ended = next_page_token.is_empty();
        self.request.page.get_or_insert_default().token = next_page_token;
        Ok(Some(tasks))
    }
}
