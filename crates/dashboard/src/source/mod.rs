//! Where the pages get their facts.
//!
//! What costs a pass over agents or tasks is read a slice at a time, only when someone asks, and is
//! shared by all who ask. The larger it is, the longer it is kept.

mod cache;
pub mod history;
pub mod sandbox;

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use allot_core::Core;
use allot_core::views::{
    AgentView, ClusterEvent, Explanation, FrameworkView, Page, PageRequest, RoleView, TaskBrief,
    WaitingDemand,
};
use allot_jobs::Jobs;
use allot_master::extension::Leader;
use allot_model::{
    AgentId, DemandKey, FrameworkId, FrameworkName, Principal, Quantities, Refusal, RefusalKind,
    RoleName, Time,
};
use allot_sdk::{Operator, api};
use maud::Markup;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{OnceCell, OwnedSemaphorePermit, Semaphore};

pub use self::cache::Cache;
use self::history::History;
use self::sandbox::Readings;
use crate::CurrentJobs;
use crate::html::format::natural_key;
use crate::request::PageError;

/// Half of the core's queue of reads.
const PAGES_AT_ONCE: usize = 128;
/// A page may wait seconds for an agent, and one principal must not take all the places so.
const PAGES_PER_PRINCIPAL: usize = 32;
/// The shortest lifetime of what is shared.
pub const MIN_TTL: Duration = Duration::from_millis(500);
/// Foreseeing a revocation may cost a look at every task. A page takes no more looks than this.
const PREDICTION_TASK_BUDGET: usize = 20_000;
const MASTERS_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Source {
    pub leader: Leader,
    current_jobs: CurrentJobs,
    permits: Arc<Semaphore>,
    /// No more than there are tokens.
    principal_permits: Mutex<BTreeMap<Principal, Arc<Semaphore>>>,
    operator: OnceCell<Operator>,
    history: Mutex<History>,
    /// The latest answer, and whether a page has shown it.
    masters: Mutex<(Option<Arc<Masters>>, bool)>,
    pub overview: Cache<Markup>,
    roles: Cache<Vec<Role>>,
    frameworks: Cache<Vec<FrameworkView>>,
    agents: Cache<Vec<AgentView>>,
    tasks: Cache<Vec<TaskBrief>>,
    jobs: Cache<Vec<api::JobView>>,
    stranded: Cache<Quantities>,
    explanations: Cache<Option<Explanation>, (FrameworkId, DemandKey, bool)>,
    open_offers: Cache<Option<Explanation>, FrameworkId>,
    usage: Cache<Readings, AgentId>,
}

/// How far demands are explained.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    Causes,
    /// Also whether revocation will help. The larger the cluster, the fewer are told.
    Revocation,
}

pub struct Role {
    pub view: RoleView,
    /// Tasks, with those of its sub-roles.
    pub waiting: u64,
    /// A limit holds all of those up.
    pub is_limited: bool,
    pub takes_open_offers: bool,
}

/// The masters, or why they could not be listed.
pub type Masters = Result<Vec<api::MasterView>, String>;

/// A demand that waits, and why. The reason is missing if it has been served meanwhile.
pub type Wait = (WaitingDemand, Arc<Option<Explanation>>);

/// For what has `rows`, of which `each_second` are worth reading again each second.
fn lifetime(rows: usize, each_second: usize) -> Duration {
    MIN_TTL + Duration::from_secs_f64(rows as f64 / each_second as f64)
}

impl Source {
    pub fn start(leader: Leader, current_jobs: CurrentJobs) -> Arc<Self> {
        let source = Arc::new(Self {
            leader,
            current_jobs,
            permits: Arc::new(Semaphore::new(PAGES_AT_ONCE)),
            principal_permits: Mutex::default(),
            operator: OnceCell::new(),
            history: Mutex::default(),
            masters: Mutex::default(),
            overview: Cache::default(),
            roles: Cache::default(),
            frameworks: Cache::default(),
            agents: Cache::default(),
            tasks: Cache::default(),
            jobs: Cache::default(),
            stranded: Cache::default(),
            explanations: Cache::default(),
            open_offers: Cache::default(),
            usage: Cache::default(),
        });
        tokio::spawn(sample_and_evict(Arc::downgrade(&source)));
        source
    }

    /// One of all the places, and one of the principal's.
    pub fn acquire_permits(
        &self,
        principal: Option<&Principal>,
    ) -> Result<Vec<OwnedSemaphorePermit>, Refusal> {
        let own = principal.map(|it| {
            let mut all = self.principal_permits.lock();
            all.entry(it.clone())
                .or_insert_with(|| Semaphore::new(PAGES_PER_PRINCIPAL).into())
                .clone()
        });
        let permits =
            own.into_iter().chain([self.permits.clone()]).map(Semaphore::try_acquire_owned);
        permits.collect::<Result<_, _>>().map_err(|_| {
            let why = format!("the master makes {PAGES_AT_ONCE} pages at once, and {PAGES_PER_PRINCIPAL} for one principal; try again");
            Refusal::new(RefusalKind::Busy, why)
        })
    }

    /// It has an admin's rights, so check the visitor's first.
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
        let (mut all, mut next) = (Vec::new(), Some(String::new()));
        while let Some(token) = next {
            let request = PageRequest { size: 0, token };
            let page = self.leader.read(move |core, now| Ok(list(core, now, &request))).await?;
            all.extend(page.items);
            next = page.next;
        }
        Ok(all)
    }

    /// Each before its sub-roles.
    pub async fn roles(&self) -> Result<Arc<Vec<Role>>, Refusal> {
        let make = |_| async {
            let mut roles = self.all(|core, _, page| core.list_roles(page)).await?;
            roles.sort_by(|a, b| a.name.as_str().split('/').cmp(b.name.as_str().split('/')));
            let standings = self.leader.read(|core, now| Ok(core.figures(now).roles)).await?;
            let with_waiting = |view: RoleView| {
                let found = standings.binary_search_by(|it| it.0.cmp(&view.name));
                let it = found.map(|at| standings[at].1).unwrap_or_default();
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
        self.roles.get((), make).await
    }

    /// The largest share first.
    pub async fn frameworks(&self) -> Result<Arc<Vec<FrameworkView>>, Refusal> {
        let make = |_| async {
            let mut all = self.all(|core, _, page| core.list_frameworks(page)).await?;
            all.sort_by(|a, b| {
                b.share.total_cmp(&a.share).then_with(|| a.info.name.cmp(&b.info.name))
            });
            let lifetime = lifetime(all.len(), 5000);
            Ok((all, lifetime))
        };
        self.frameworks.get((), make).await
    }

    /// By hostname.
    pub async fn agents(&self) -> Result<Arc<Vec<AgentView>>, Refusal> {
        let make = |_| async {
            let mut agents = self.all(Core::list_agents).await?;
            agents.sort_by_cached_key(|it| natural_key(it.info.hostname.as_str()));
            let lifetime = lifetime(agents.len(), 4000);
            Ok((agents, lifetime))
        };
        self.agents.get((), make).await
    }

    /// By id. That is near their order in memory, which a search through all of them feels.
    pub async fn tasks(&self) -> Result<Arc<Vec<TaskBrief>>, Refusal> {
        let make = |_| async {
            let tasks = self.all(|core, _, page| core.task_briefs(page)).await?;
            let lifetime = lifetime(tasks.len(), 20_000);
            Ok((tasks, lifetime))
        };
        self.tasks.get((), make).await
    }

    pub fn scheduler(&self) -> Result<Jobs, Refusal> {
        let none = || Refusal::new(RefusalKind::NotFound, "this master runs no scheduler of jobs");
        (self.current_jobs)().ok_or_else(none)
    }

    /// By name, and without their instances.
    pub async fn jobs(&self) -> Result<Arc<Vec<api::JobView>>, PageError> {
        let make = |_| async {
            let (scheduler, mut jobs, mut token) = (self.scheduler()?, Vec::new(), String::new());
            loop {
                let page = scheduler.list(api::Page { size: 0, token }).await?;
                jobs.extend(page.jobs);
                token = page.next_page_token;
                if token.is_empty() {
                    let lifetime = lifetime(jobs.len(), 2000);
                    return Ok((jobs, lifetime));
                }
            }
        };
        self.jobs.get((), make).await
    }

    pub async fn stranded(&self) -> Result<Arc<Quantities>, Refusal> {
        let look =
            |core: &Core, _| Ok((core.stranded(), lifetime(core.status().agents as usize, 4000)));
        self.stranded.get((), |_| self.leader.read(look)).await
    }

    /// How many demands `keep` takes and, past `skip`, those that have waited longest.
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
        let (((all, demands), status), mut waits) = (self.leader.read(look).await?, Vec::new());
        let (agents, tasks) = (status.agents as usize, status.live_tasks as usize);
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
            waits.push((waiting, self.explanations.get(key, |_| self.leader.read(explain)).await?));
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
        self.open_offers.get(id.clone(), |_| self.leader.read(explain)).await
    }

    /// The latest first, each with its number.
    pub async fn events(
        &self,
        most: usize,
        keep: impl Fn(u64, &ClusterEvent) -> bool + Send + 'static,
    ) -> Result<Vec<(u64, ClusterEvent)>, Refusal> {
        self.leader.read(move |core, _| Ok(core.latest_events(most, keep))).await
    }

    /// A member that is silent takes seconds to be found so. Hence they are asked in the
    /// background, and a page waits only a moment for the first answer.
    pub async fn masters(self: &Arc<Self>) -> Option<Arc<Masters>> {
        let latest = || self.masters.lock();
        let was_shown = std::mem::replace(&mut latest().1, true);
        let is_first = !was_shown && latest().0.is_none();
        if is_first {
            let asking = tokio::spawn(self.clone().ask_masters());
            let _ = tokio::time::timeout(Duration::from_millis(40), asking).await;
        }
        latest().0.clone()
    }

    async fn ask_masters(self: Arc<Self>) {
        let list = async { self.operator().await?.masters().await };
        let masters = match tokio::time::timeout(MASTERS_TIMEOUT, list).await {
            Ok(answer) => answer.map_err(|why| why.to_string()),
            Err(_) => Err("the masters did not answer in time".into()),
        };
        self.masters.lock().0 = Some(Arc::new(masters));
    }

    fn evict(self: &Arc<Self>) {
        self.overview.evict();
        self.roles.evict();
        self.frameworks.evict();
        self.agents.evict();
        self.tasks.evict();
        self.jobs.evict();
        self.stranded.evict();
        self.explanations.evict();
        self.open_offers.evict();
        self.usage.evict();
        let mut masters = self.masters.lock();
        match std::mem::take(&mut masters.1) {
            true => drop(tokio::spawn(self.clone().ask_masters())),
            false => masters.0 = None,
        }
    }
}

/// All that runs while nobody looks. It ends with the lead.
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
