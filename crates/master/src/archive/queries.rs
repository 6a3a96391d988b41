//! Answers questions from the archive and the live tasks, on threads of their own.

use std::sync::Arc;
use std::time::{Duration, Instant};

use allot_archive::{Charge, Names, Reader, Snapshot, Totals};
use allot_model::records::TaskRecord;
use allot_model::{Invalid, Refusal, RefusalKind, Time};
use allot_proto::status_of;
use allot_proto::v1::get_usage_request::By;
use allot_proto::v1::{self, HistoryFilter};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tonic::Status;

use super::Archive;
use super::live::Live;
use crate::engine::Clock;
use crate::engine_handle::EngineHandle;
use crate::services::{PAGE_BYTES, invalid, views};

/// How many queries run at once, in all and for one principal. The others wait.
const QUERIES: usize = 16;
pub(crate) const QUERIES_OF_ONE: usize = 4;
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(5);
const QUERY_TIMEOUT: Duration = Duration::from_secs(20);
/// A page of usage ends with the period during which this time has passed.
const USAGE_PAGE_TIME: Duration = Duration::from_secs(2);
const BOUNDARIES: usize = 4000;
/// A page looks at this many live tasks.
const LIVE_PAGE: usize = 5000;

/// The archive during one leader term.
pub(crate) struct Term {
    pub archive: Arc<Archive>,
    pub(super) live: Mutex<Live>,
    clock: Clock,
    turns: Arc<Semaphore>,
}

impl Term {
    pub(super) fn new(archive: Arc<Archive>, live: Live, clock: Clock) -> Self {
        Self { archive, live: live.into(), clock, turns: Semaphore::new(QUERIES).into() }
    }

    /// A snapshot, and the tasks that it lacks.
    fn with_live(&self, reader: Reader) -> Answer<(Snapshot, Vec<Charged>)> {
        let mut snapshot = reader.begin()?;
        // Every commit takes this lock, so it is never held while the archive is read.
        let tasks = loop {
            let tasks = self.live.lock().beyond(snapshot.position(), self.clock.now());
            match tasks {
                Some(tasks) => break tasks,
                None => snapshot = snapshot.end()?.begin()?,
            }
        };
        let charge = |(task, end): (Arc<TaskRecord>, Time)| {
            let [start, end] = [task.launched_at, end].map(Time::as_micros);
            let held = [task.resources.amounts(), &task.overhead].map(|it| it.clone().into());
            (task, Charge::of_live(start, end, &held[0], &held[1]))
        };
        Ok((snapshot, tasks.into_iter().map(charge).collect()))
    }
}

type Answer<T> = Result<T, allot_archive::Error>;
type Charged = (Arc<TaskRecord>, Charge);

fn add_live(mut totals: Totals, live: &[Charged]) -> Totals {
    for (task, charge) in live {
        let names = Names {
            role: task.role.as_str(),
            principal: task.principal.as_ref().map_or("", |it| it.as_str()),
            job: task.job(),
            hostname: task.hostname.as_str(),
        };
        totals.add(names, charge);
    }
    totals
}

fn failure(error: allot_archive::Error) -> Status {
    match error {
        allot_archive::Error::Invalid(why) => invalid(why),
        error => Status::internal(format!("cannot read the archive: {error}")),
    }
}

/// Stops a query whose caller has gone.
struct Interrupter<F: Fn()>(F);

impl<F: Fn()> Drop for Interrupter<F> {
    fn drop(&mut self) {
        self.0();
    }
}

/// The cluster's history, as the `History` service gives it. Queries count against their caller.
#[derive(Clone)]
pub struct History {
    engine: EngineHandle,
    term: Arc<Term>,
}

impl History {
    /// Fails if the cluster has no archive.
    pub(crate) fn of(engine: &EngineHandle) -> Result<Self, Status> {
        let term = engine.archive().cloned().ok_or_else(|| status_of(Refusal::no_archive()))?;
        Ok(Self { engine: engine.clone(), term })
    }

    /// Resolves once the archive has the entry with this number.
    pub(crate) async fn has_entry(&self, number: u64) {
        let _ = self.term.archive.progress().wait_for(|it| it.position > number).await;
    }

    /// Runs `query` on a snapshot that has every change that was stored before this call.
    pub async fn read<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Snapshot) -> Answer<T> + Send + 'static,
    ) -> Result<T, Status> {
        self.catch_up().await?;
        self.read_as_it_is(query).await
    }

    /// As [`Self::read`], but the latest changes may be missing.
    pub(crate) async fn read_as_it_is<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Snapshot) -> Answer<T> + Send + 'static,
    ) -> Result<T, Status> {
        self.run(|reader| query(&reader.begin()?)).await
    }

    async fn catch_up(&self) -> Result<(), Status> {
        timeout(CATCH_UP_TIMEOUT, self.term.archive.catch_up()).await.map_err(|_| {
            let why = "the leader's archive is behind; try again later, and see the master's log";
            status_of(Refusal::new(RefusalKind::Busy, why))
        })
    }

    async fn run<T: Send + 'static>(
        &self,
        query: impl FnOnce(Reader) -> Answer<T> + Send + 'static,
    ) -> Result<T, Status> {
        let run = async {
            let turns = (
                self.engine.query_turns().acquire_owned().await,
                self.term.turns.clone().acquire_owned().await,
                self.term.archive.file_lock.clone().read_owned().await,
            );
            let reader = Reader::open(&self.term.archive.path).map_err(failure)?;
            let _interrupter = Interrupter(reader.interrupter());
            let answer = tokio::task::spawn_blocking(move || (query(reader), drop(turns)).0).await;
            answer.map_err(|why| Status::internal(why.to_string()))?.map_err(failure)
        };
        timeout(QUERY_TIMEOUT, run).await.map_err(|_| {
            invalid(Invalid::new(format!(
                "the archive did not answer within {QUERY_TIMEOUT:?}; ask about a shorter time, or \
                 about one job or principal"
            )))
        })?
    }

    /// One page of the ended tasks that match, or of the live ones.
    pub async fn list(
        &self,
        request: v1::ListHistoryRequest,
    ) -> Result<v1::ListHistoryResponse, Status> {
        let v1::ListHistoryRequest { filter, page, latest_first, live } = request;
        let (filter, page) = (filter.unwrap_or_default(), page.unwrap_or_default());
        if !live {
            return self.read(move |it| it.history(&filter, &page, latest_first)).await;
        }
        self.catch_up().await?;
        let term = self.term.clone();
        self.run(move |_| Ok(list_live(&term, &filter, &page))).await
    }

    /// One page of the usage in the request's periods.
    pub async fn usage(
        &self,
        request: v1::GetUsageRequest,
    ) -> Result<v1::GetUsageResponse, Status> {
        let by = request.by();
        let times = request.boundaries_unix_micros;
        Invalid::unless_within("boundaries", times.len(), BOUNDARIES).map_err(invalid)?;
        if by == By::Unspecified || times.len() < 2 || !times.is_sorted_by(|a, b| a < b) {
            return Err(invalid(Invalid::new("give `by`, and two or more rising boundaries")));
        }
        // A token is the number of a period, and how many of its rows have been sent.
        let read_token = |token: &str| {
            let (period, rows) = token.split_once('.')?;
            period.parse().ok().zip(rows.parse().ok())
        };
        let token = Some(&*request.page_token).filter(|it| !it.is_empty()).unwrap_or("0.0");
        let start = read_token(token)
            .ok_or_else(|| invalid(Invalid::new("the page token is not one from this listing")))?;
        self.catch_up().await?;
        let term = self.term.clone();
        self.run(move |reader| usage_page(&term, reader, by, &times, start)).await
    }

    /// What each role has used since the cluster began its archive.
    pub(crate) async fn usage_of_all_time(&self) -> Result<Vec<(String, v1::Usage)>, Status> {
        self.catch_up().await?;
        let term = self.term.clone();
        self.run(move |reader| {
            let (snapshot, live) = term.with_live(reader)?;
            let totals = add_live(snapshot.usage_of_all_time()?, &live);
            Ok(totals.into_rows().map(|(role, _, usage)| (role, usage)).collect())
        })
        .await
    }
}

fn usage_page(
    term: &Term,
    reader: Reader,
    by: By,
    times: &[u64],
    (first_period, mut sent): (usize, usize),
) -> Answer<v1::GetUsageResponse> {
    let began = Instant::now();
    let (snapshot, live) = term.with_live(reader)?;
    let mut rows = Vec::new();
    let mut bytes = 0;
    for (period, ends) in times.windows(2).enumerate().skip(first_period) {
        if period != first_period && began.elapsed() >= USAGE_PAGE_TIME {
            return Ok(v1::GetUsageResponse { rows, next_page_token: format!("{period}.0") });
        }
        let totals = add_live(snapshot.usage(by, ends[0], ends[1])?, &live);
        for (at, (name, principal, usage)) in totals.into_rows().enumerate().skip(sent) {
            if bytes >= PAGE_BYTES {
                return Ok(v1::GetUsageResponse {
                    rows,
                    next_page_token: format!("{period}.{at}"),
                });
            }
            let (since_unix_micros, until_unix_micros, usage) = (ends[0], ends[1], Some(usage));
            let row = v1::UsageRow { since_unix_micros, until_unix_micros, name, principal, usage };
            bytes += row.encoded_len();
            rows.push(row);
        }
        sent = 0;
    }
    Ok(v1::GetUsageResponse { rows, next_page_token: String::new() })
}

fn list_live(term: &Term, filter: &HistoryFilter, page: &v1::Page) -> v1::ListHistoryResponse {
    let size = if page.size == 0 { LIVE_PAGE } else { page.size as usize };
    let now = term.clock.now().as_micros();
    let mut live = term.live.lock();
    live.forget_before(term.archive.position());
    let found = live.after(&page.token, LIVE_PAGE);
    drop(live);
    let mut answer = v1::ListHistoryResponse::default();
    let mut bytes = 0;
    for (seen, task) in (1..).zip(found) {
        let task = views::task(task.into_view());
        let id = task.id.clone();
        if allot_archive::matches_live(filter, &task, now) {
            bytes += task.encoded_len();
            answer.tasks.push(task);
        }
        if seen == LIVE_PAGE || answer.tasks.len() == size || bytes >= PAGE_BYTES / 2 {
            answer.next_page_token = id;
            break;
        }
    }
    answer
}
