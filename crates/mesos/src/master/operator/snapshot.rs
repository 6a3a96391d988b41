//! A snapshot of the cluster, read a page at a time, and the limits on concurrent readers.
//!
//! The core keeps running between pages, so a snapshot of a large cluster is not atomic.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use allot_core::Core;
use allot_core::extension::OfferDetails;
use allot_core::views::{
    AgentState, AgentView, ClusterStatus, FrameworkState, FrameworkView, Page, PageRequest,
    RoleView, TaskFilter, TaskView,
};
use allot_master::extension::Leader;
use allot_model::{AgentId, FrameworkName, Refusal, Resources, Time};
use axum::body::Bytes;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::describe;
use crate::http::{self, Failure};
use crate::translate::resources::sum;
use crate::{json, wire};

/// How many snapshots may be in use at one time, and how long a further request waits.
const COPIES: usize = 4;
const TURN_TIMEOUT: Duration = Duration::from_secs(10);
/// The memory for answers of 1 MiB or more that their clients have not read yet.
const UNSENT_MIB: usize = 512;

/// What a snapshot includes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    Agents,
    /// Roles and frameworks.
    Roles,
    /// Agents, frameworks, offers and live tasks.
    LiveTasks,
    /// The same, and the tasks that have ended.
    AllTasks,
    /// Agents, roles and live tasks.
    Figures,
}

pub struct Snapshot {
    pub now: Time,
    pub status: ClusterStatus,
    pub agents: Vec<AgentView>,
    pub frameworks: Vec<FrameworkView>,
    pub offers: Vec<(FrameworkName, OfferDetails)>,
    /// Includes executors.
    pub tasks: Vec<TaskView>,
    pub roles: Vec<RoleView>,
}

/// The tasks and offers of one agent or one framework.
#[derive(Default)]
pub struct Allocation<'a> {
    pub tasks: Vec<&'a TaskView>,
    pub offers: Vec<&'a OfferDetails>,
}

pub struct Framework<'a> {
    pub id: &'a FrameworkName,
    pub info: wire::FrameworkInfo,
    pub state: FrameworkState,
    pub allocation: Allocation<'a>,
}

impl Allocation<'_> {
    pub fn used(&self) -> Resources {
        let holding = self.tasks.iter().filter(|it| describe::is_active(it));
        sum(holding.map(|it| &it.record.resources))
    }

    pub fn offered(&self) -> Resources {
        sum(self.offers.iter().map(|it| &it.offer.resources))
    }
}

impl Snapshot {
    /// Leaves out unreachable agents, as Mesos does.
    pub fn by_agent(&self) -> Vec<(&AgentView, Allocation<'_>)> {
        let mut all = HashMap::<&AgentId, Allocation<'_>>::new();
        self.tasks.iter().for_each(|it| all.entry(&it.record.agent).or_default().tasks.push(it));
        for (_, it) in &self.offers {
            all.entry(&it.offer.agent).or_default().offers.push(it);
        }
        let listed = self.agents.iter().filter(|it| it.state != AgentState::Unreachable);
        listed.map(|it| (it, all.remove(&it.info.id).unwrap_or_default())).collect()
    }

    /// Includes removed frameworks, of which only the name in their tasks may be left.
    pub fn by_framework(&self) -> Vec<Framework<'_>> {
        let removed = |id| Framework {
            id,
            info: describe::forgotten_framework(id),
            state: FrameworkState::Removed,
            allocation: Allocation::default(),
        };
        let mut all = BTreeMap::<_, Framework<'_>>::new();
        for view in &self.frameworks {
            // A native framework may share its name with one that is still being removed.
            let it = all.entry(&view.info.name).or_insert_with(|| removed(&view.info.name));
            if it.state == FrameworkState::Removed {
                it.info = describe::framework_info(&view.info);
                it.state = view.state;
            }
        }
        for task in &self.tasks {
            let name = &task.record.framework_name;
            all.entry(name).or_insert_with(|| removed(name)).allocation.tasks.push(task);
        }
        for (name, offer) in &self.offers {
            all.get_mut(name).into_iter().for_each(|it| it.allocation.offers.push(offer));
        }
        all.into_values().collect()
    }
}

pub struct Reader {
    leader: Leader,
    turns: Arc<Semaphore>,
    unsent: Arc<Semaphore>,
}

/// An answer that releases its share of [`UNSENT_MIB`] once it is sent.
struct Unsent(Vec<u8>, #[expect(dead_code, reason = "held for its drop")] OwnedSemaphorePermit);

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

pub fn busy(why: impl std::fmt::Display) -> Failure {
    Failure(StatusCode::SERVICE_UNAVAILABLE, format!("{why}; try again later"))
}

impl Reader {
    pub fn new(leader: Leader) -> Self {
        let [turns, unsent] = [COPIES, UNSENT_MIB].map(|it| Arc::new(Semaphore::new(it)));
        Self { leader, turns, unsent }
    }

    /// Takes a snapshot, and runs `work` on it on another thread.
    pub async fn with<T: Send + 'static>(
        &self,
        scope: Scope,
        work: impl FnOnce(&Snapshot) -> T + Send + 'static,
    ) -> Result<T, Failure> {
        let turn = tokio::time::timeout(TURN_TIMEOUT, self.turns.clone().acquire_owned()).await;
        let turn = turn.map_err(|_| busy("too many clients are reading the cluster's state"))?;
        let snapshot = take(&self.leader, scope).await?;
        let done = tokio::task::spawn_blocking(move || (work(&snapshot), turn).0).await;
        done.map_err(|why| Failure(StatusCode::INTERNAL_SERVER_ERROR, why.to_string()))
    }

    pub async fn answer<T: Serialize>(
        &self,
        scope: Scope,
        body: impl FnOnce(&Snapshot) -> T + Send + 'static,
    ) -> Result<Response, Failure> {
        let text = self.with(scope, |it| json::write(&body(it))).await?;
        let mib = (text.len() >> 20).min(UNSENT_MIB) as u32;
        let permit = self.unsent.clone().try_acquire_many_owned(mib);
        let permit = permit.map_err(|_| busy("other clients are still reading large answers"))?;
        let body = Bytes::from_owner(Unsent(text, permit));
        Ok(([(header::CONTENT_TYPE, http::JSON)], body).into_response())
    }
}

pub async fn take(leader: &Leader, scope: Scope) -> Result<Snapshot, Refusal> {
    use Scope::*;
    let (now, status) = leader.read(|core, now| Ok((now, core.status()))).await?;
    let (agents, frameworks, offers, tasks, roles) = Default::default();
    let mut it = Snapshot { now, status, agents, frameworks, offers, tasks, roles };
    if scope != Roles {
        it.agents = all(leader, |core, now, page| Ok(core.list_agents(now, page))).await?;
    }
    if matches!(scope, Roles | Figures) {
        it.roles = all(leader, |core, _, page| Ok(core.list_roles(page))).await?;
    }
    if matches!(scope, LiveTasks | AllTasks | Figures) {
        let live_only = scope != AllTasks;
        let tasks = move |core: &Core, _, page: &_| {
            Ok(core.list_tasks(&TaskFilter { framework: None, live_only }, page))
        };
        it.tasks = all(leader, tasks).await?;
    }
    // Read these after the tasks, so that a task's framework is missing only if it was removed.
    if matches!(scope, Roles | LiveTasks | AllTasks) {
        it.frameworks = all(leader, |core, _, page| Ok(core.list_frameworks(page))).await?;
    }
    if matches!(scope, LiveTasks | AllTasks) {
        it.offers = all(leader, |core, now, page| {
            let Page { items, next } = core.list_offers(now, page)?;
            let items = items.into_iter();
            let items = items
                .filter_map(|it| Some((it.framework_name, core.offer_details(now, it.offer.id)?)));
            Ok(Page { items: items.collect(), next })
        })
        .await?;
    }
    Ok(it)
}

async fn all<T: Send + 'static>(
    leader: &Leader,
    list: impl Fn(&Core, Time, &PageRequest) -> Result<Page<T>, Refusal> + Copy + Send + 'static,
) -> Result<Vec<T>, Refusal> {
    let mut items = Vec::new();
    let mut next = Some(String::new());
    while let Some(token) = next {
        let request = PageRequest { size: 0, token };
        let page = leader.read(move |core, now| list(core, now, &request)).await?;
        items.extend(page.items);
        next = page.next;
    }
    Ok(items)
}
