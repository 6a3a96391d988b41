//! Reads the data for the pages from the core, the archive, the job scheduler and the agents.
//!
//! Listings are read on demand, a page at a time, and cached for all viewers. A larger listing
//! costs the core more, so it is cached for longer.

pub mod accounts;
mod archive;
mod cache;
pub mod events;
pub mod history;
pub mod jobs;
pub mod masters;
pub mod output;
pub mod permits;
pub mod readings;
pub mod rights;
pub mod sandbox;
pub mod task;
pub mod terminal;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::{Arc, Weak};
use std::time::Duration;

use allot_core::Core;
use allot_core::views::{
    AgentView, Explanation, FrameworkView, Page, PageRequest, RoleView, TaskBrief, WaitingDemand,
};
use allot_master::extension::{Handovers, Leader};
use allot_model::{
    AgentId, DemandKey, FrameworkId, FrameworkName, Principal, Quantities, Refusal, RoleName, Time,
};
use allot_sdk::{Operator, api};
use maud::Markup;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::OnceCell;

use self::accounts::{Accounts, Per};
pub use self::cache::Cache;
use self::events::Events;
use self::history::History;
use self::masters::KnownMasters;
use self::permits::Permits;
use self::readings::{Readings, Sums};
use crate::CurrentJobs;
use crate::html::format::natural_key;

/// The most pages being rendered at once: half of the core's quota of reads.
const PAGES_AT_ONCE: usize = 128;
/// A page may wait seconds for an agent, so one principal must not be able to take every permit.
const PAGES_PER_PRINCIPAL: usize = 32;
/// A download holds about one piece of 1 MiB, for as long as the browser takes.
const DOWNLOADS_AT_ONCE: usize = 64;
const DOWNLOADS_PER_PRINCIPAL: usize = 4;
/// The frameworks whose owners one read of the core looks up.
const OWNERS_AT_ONCE: usize = 50;
/// The shortest time for which anything is cached.
pub const MIN_TTL: Duration = Duration::from_millis(500);
/// Predicting a revocation may examine every task. One page examines at most this many in all.
const PREDICTION_TASK_BUDGET: usize = 20_000;

pub struct Source {
    pub leader: Leader,
    current_jobs: CurrentJobs,
    /// `None` on a master without credentials.
    pub handovers: Option<Handovers>,
    pub page_permits: Permits,
    pub download_permits: Permits,
    operator: OnceCell<Operator>,
    history: Mutex<History>,
    masters: Mutex<KnownMasters>,
    sums: Sums,
    pub caches: Caches,
}

#[derive(Default)]
pub struct Caches {
    pub overview: Cache<Markup>,
    roles: Cache<Vec<Role>>,
    frameworks: Cache<Vec<FrameworkView>>,
    agents: Cache<Vec<AgentView>>,
    tasks: Cache<Vec<TaskBrief>>,
    jobs: Cache<Vec<api::JobView>>,
    stranded: Cache<Quantities>,
    explanations: Cache<Option<Explanation>, (FrameworkId, DemandKey, bool)>,
    open_offers: Cache<Option<Explanation>, FrameworkId>,
    owners: Cache<Owners>,
    readings: Cache<Readings, AgentId>,
    accounts: Cache<Accounts, (api::UsageBy, Per)>,
    summaries: Cache<api::HistorySummary, String>,
    runs: Cache<allot_proto::v1::ListRunsResponse, (String, usize, String)>,
    has_history: Cache<bool, String>,
    past_owners: Cache<BTreeSet<String>, String>,
    events: Cache<Events, String>,
}

/// How much detail the explanation of a demand has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    Causes,
    /// Also whether revocation will help. In a large cluster only the first demands get this.
    Revocation,
}

pub struct Role {
    pub view: RoleView,
    /// The waiting tasks, including those of sub-roles.
    pub waiting: u64,
    /// Whether a limit blocks all of the waiting tasks.
    pub is_limited: bool,
    pub takes_open_offers: bool,
}

/// The name and the owner of each framework.
type Owners = HashMap<FrameworkId, (FrameworkName, Option<Principal>)>;

/// A waiting demand and its explanation, which is `None` if the demand was served meanwhile.
pub type Wait = (WaitingDemand, Arc<Option<Explanation>>);

/// How long to cache `rows` rows, so that at most `each_second` rows are read a second.
fn lifetime(rows: usize, each_second: usize) -> Duration {
    MIN_TTL + Duration::from_secs_f64(rows as f64 / each_second as f64)
}

impl Source {
    pub fn start(leader: Leader, current_jobs: CurrentJobs) -> Arc<Self> {
        let source = Arc::new(Self {
            handovers: leader.handovers(),
            leader,
            current_jobs,
            page_permits: Permits::new("pages", PAGES_AT_ONCE, PAGES_PER_PRINCIPAL),
            download_permits: Permits::new("downloads", DOWNLOADS_AT_ONCE, DOWNLOADS_PER_PRINCIPAL),
            sums: Sums::default(),
            operator: OnceCell::new(),
            history: Mutex::default(),
            masters: Mutex::default(),
            caches: Caches::default(),
        });
        tokio::spawn(sample_and_evict(Arc::downgrade(&source)));
        source
    }

    /// An in-process client with an admin's rights. Check the viewer's own rights before using it.
    async fn operator(&self) -> Result<&Operator, allot_sdk::Error> {
        let connect =
            || Operator::connect_with(self.leader.address(), self.leader.credentials(None));
        self.operator.get_or_try_init(connect).await
    }

    pub fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock()
    }

    pub async fn now(&self) -> Result<Time, Refusal> {
        self.leader.read(|_, now| Ok(now)).await
    }

    async fn all<T: Send + 'static>(
        &self,
        list: fn(&Core, Time, &PageRequest) -> Page<T>,
    ) -> Result<Vec<T>, Refusal> {
        let mut all = Vec::new();
        let mut next = Some(String::new());
        while let Some(token) = next {
            let request = PageRequest { size: 0, token };
            let page = self.leader.read(move |core, now| Ok(list(core, now, &request))).await?;
            all.extend(page.items);
            next = page.next;
        }
        Ok(all)
    }

    /// All roles, each before its sub-roles.
    pub async fn roles(&self) -> Result<Arc<Vec<Role>>, Refusal> {
        let make = |_| async {
            let mut roles = self.all(|core, _, page| core.list_roles(page)).await?;
            roles.sort_by(|a, b| a.name.as_str().split('/').cmp(b.name.as_str().split('/')));
            let figures = self.leader.read(|core, now| Ok(core.figures(now).roles)).await?;
            let with_waiting = |view: RoleView| {
                let found = figures.binary_search_by(|it| it.0.cmp(&view.name));
                let it = found.map(|at| figures[at].1).unwrap_or_default();
                let is_limited = it.waiting_tasks > 0 && it.limited_tasks == it.waiting_tasks;
                Role {
                    waiting: it.waiting_tasks,
                    is_limited,
                    takes_open_offers: it.open_takers > 0,
                    view,
                }
            };
            let roles: Vec<_> = roles.into_iter().map(with_waiting).collect();
            let lifetime = lifetime(roles.len(), 1000);
            Ok((roles, lifetime))
        };
        self.caches.roles.get((), make).await
    }

    /// All frameworks, largest share first.
    pub async fn frameworks(&self) -> Result<Arc<Vec<FrameworkView>>, Refusal> {
        let make = |_| async {
            let mut all = self.all(|core, _, page| core.list_frameworks(page)).await?;
            all.sort_by(|a, b| {
                b.share.total_cmp(&a.share).then_with(|| a.info.name.cmp(&b.info.name))
            });
            let lifetime = lifetime(all.len(), 5000);
            Ok((all, lifetime))
        };
        self.caches.frameworks.get((), make).await
    }

    /// All agents, by hostname.
    pub async fn agents(&self) -> Result<Arc<Vec<AgentView>>, Refusal> {
        let make = |_| async {
            let mut agents = self.all(|core, now, page| core.list_agents(now, page)).await?;
            agents.sort_by_cached_key(|it| natural_key(it.info.hostname.as_str()));
            let lifetime = lifetime(agents.len(), 4000);
            Ok((agents, lifetime))
        };
        self.caches.agents.get((), make).await
    }

    /// All tasks, by id. That is close to their order in memory, which makes a search faster.
    pub async fn tasks(&self) -> Result<Arc<Vec<TaskBrief>>, Refusal> {
        let make = |_| async {
            let tasks = self.all(|core, _, page| core.task_briefs(page)).await?;
            let lifetime = lifetime(tasks.len(), 20_000);
            Ok((tasks, lifetime))
        };
        self.caches.tasks.get((), make).await
    }

    /// The names of this principal's frameworks.
    pub async fn frameworks_of(
        &self,
        principal: &Principal,
    ) -> Result<HashSet<FrameworkName>, Refusal> {
        // A framework keeps its owner, so only new ones are looked up.
        let make = |earlier: Option<Arc<Owners>>| async move {
            let mut owners = Owners::new();
            let mut unknown = Vec::new();
            for id in self.frameworks().await?.iter().map(|it| it.id.clone()) {
                match earlier.as_ref().and_then(|it| it.get(&id)) {
                    Some(known) => drop(owners.insert(id, known.clone())),
                    None => unknown.push(id),
                }
            }
            for ids in unknown.chunks(OWNERS_AT_ONCE) {
                let ids = ids.to_vec();
                let look = move |core: &Core, now| {
                    let found = ids.iter().flat_map(|id| core.framework_details(now, id.as_str()));
                    Ok(Vec::from_iter(
                        found.map(|it| (it.view.id, (it.view.info.name, it.principal))),
                    ))
                };
                owners.extend(self.leader.read(look).await?);
            }
            Ok::<_, Refusal>((owners, MIN_TTL))
        };
        let owners = self.caches.owners.get((), make).await?;
        let own = owners.values().filter(|it| it.1.as_ref() == Some(principal));
        Ok(own.map(|it| it.0.clone()).collect())
    }

    pub async fn stranded(&self) -> Result<Arc<Quantities>, Refusal> {
        let look =
            |core: &Core, _| Ok((core.stranded(), lifetime(core.status().agents as usize, 4000)));
        self.caches.stranded.get((), |_| self.leader.read(look)).await
    }

    /// Counts the demands that `keep` selects, and explains the `most` oldest after skipping
    /// `skip`.
    pub async fn waiting(
        &self,
        keep: impl Fn(&FrameworkName, &RoleName, &DemandKey) -> bool + Send + 'static,
        skip: usize,
        most: usize,
        depth: Depth,
    ) -> Result<(usize, Vec<Wait>), Refusal> {
        let look = move |core: &Core, now| {
            Ok((core.longest_waiting(now, keep, skip, most), core.status()))
        };
        let ((all, demands), status) = self.leader.read(look).await?;
        let mut waits = Vec::new();
        let agents = status.agents as usize;
        let tasks = status.live_tasks as usize;
        for (index, waiting) in demands.into_iter().enumerate() {
            let predict_revocation =
                depth == Depth::Revocation && (index + 1) * tasks <= PREDICTION_TASK_BUDGET;
            let lifetime =
                lifetime(if predict_revocation { agents.max(tasks / 2) } else { agents }, 1000);
            let key = (waiting.framework.clone(), waiting.demand.key.clone(), predict_revocation);
            let (framework, demand, _) = key.clone();
            let explain = move |core: &Core, now| {
                Ok((
                    core.explain_demand(now, framework.as_str(), &demand, predict_revocation),
                    lifetime,
                ))
            };
            waits.push((
                waiting,
                self.caches.explanations.get(key, |_| self.leader.read(explain)).await?,
            ));
        }
        Ok((all, waits))
    }

    /// Why a framework that takes open offers is not offered more.
    pub async fn open_offers(&self, id: &FrameworkId) -> Result<Arc<Option<Explanation>>, Refusal> {
        let own = id.clone();
        let explain = move |core: &Core, now| {
            Ok((
                core.explain_open_offers(now, own.as_str()),
                lifetime(core.status().agents as usize, 1000),
            ))
        };
        self.caches.open_offers.get(id.clone(), |_| self.leader.read(explain)).await
    }

    fn evict(self: &Arc<Self>) {
        self.caches.overview.evict();
        self.caches.roles.evict();
        self.caches.frameworks.evict();
        self.caches.agents.evict();
        self.caches.tasks.evict();
        self.caches.jobs.evict();
        self.caches.stranded.evict();
        self.caches.explanations.evict();
        self.caches.open_offers.evict();
        self.caches.owners.evict();
        self.caches.readings.evict();
        self.caches.accounts.evict();
        self.caches.summaries.evict();
        self.caches.runs.evict();
        self.caches.has_history.evict();
        self.caches.past_owners.evict();
        self.caches.events.evict();
        self.sums.evict();
        self.refresh_masters();
    }
}

/// Samples shares and evicts caches, until leadership ends.
async fn sample_and_evict(source: Weak<Source>) {
    while let Some(source) = source.upgrade() {
        let sample = source.leader.read(|core, now| Ok((now, core.busy_roles()))).await;
        let Ok((now, roles)) = sample else { return };
        source.history().add(now, roles);
        source.evict();
        drop(source);
        tokio::time::sleep(history::INTERVAL).await;
    }
}
