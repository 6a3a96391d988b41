//! The master's older, unversioned read endpoints, such as `/state` and `/slaves`.

use std::collections::{BTreeMap, BTreeSet};

use allot_core::views::{AgentState, AgentView, FrameworkState, TaskView};
use allot_model::{ResourceName, Resources, TaskState, Time};
use axum::http::request::Parts as Head;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;

use super::snapshot::{Allocation, Framework, Scope, Snapshot};
use super::{Operator, describe, metrics, roles};
use crate::http::{self, Failure};
use crate::translate::cluster::{self, write_role};
use crate::translate::resources::{self, Parts, flat, flat_ranges, sum};
use crate::translate::status::Names;
use crate::wire::v0::{self, Value};
use crate::wire::{self, CapabilityType, operator};
use crate::{VERSION, version};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Page {
    Version,
    Health,
    Flags,
    State,
    Summary,
    Slaves,
    Frameworks,
    Tasks,
    Roles,
    Metrics,
}

#[derive(Deserialize)]
struct Query {
    slave_id: Option<String>,
    framework_id: Option<String>,
    task_id: Option<String>,
    /// A negative limit means no limit.
    limit: Option<i64>,
    offset: Option<usize>,
    order: Option<Order>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Order {
    Asc,
    #[serde(alias = "desc")]
    Des,
}

const DEFAULT_LIMIT: i64 = 100;

fn admits(wanted: &Option<String>, id: &str) -> bool {
    wanted.as_ref().is_none_or(|it| it == id)
}

impl Operator {
    pub async fn page(&self, page: Page, head: &Head) -> Result<Response, Failure> {
        http::require_method(head, Method::GET)?;
        let query: Query = http::query(&head.uri)?;
        let reader = &self.reader;
        let flags = v0::Flags { flags: self.flags().into_iter().collect() };
        match page {
            Page::Version => Ok(http::answer(&version())),
            Page::Health => {
                self.leader.read(|_, _| Ok(())).await?;
                Ok(StatusCode::OK.into_response())
            }
            Page::Flags => Ok(http::answer(&flags)),
            Page::State => {
                let master = self.master().await?;
                reader.answer(Scope::AllTasks, |it| state(it, master, flags)).await
            }
            Page::Summary => {
                let hostname = self.master().await?.master_info.hostname;
                reader.answer(Scope::AllTasks, |it| summary(it, hostname)).await
            }
            Page::Slaves => {
                reader.answer(Scope::LiveTasks, move |it| slaves(it, &query.slave_id)).await
            }
            Page::Frameworks => {
                reader.answer(Scope::AllTasks, move |it| frameworks(it, &query.framework_id)).await
            }
            Page::Tasks => reader.answer(Scope::AllTasks, move |it| tasks(it, &query)).await,
            Page::Roles => reader.answer(Scope::Roles, list_roles).await,
            Page::Metrics => {
                let counts = self.leader.counts();
                reader.answer(Scope::Figures, move |it| metrics::all(it, &counts)).await
            }
        }
    }
}

fn slave(view: &AgentView, allocation: &Allocation<'_>, now: Time) -> v0::Slave {
    let mut unreserved = Resources::default();
    let mut reserved = BTreeMap::<_, Resources>::new();
    for (holder, part) in Parts::of(&view.info.resources, &view.reservations).0 {
        match holder {
            None => unreserved = part,
            Some(it) => *reserved.entry(it.role.to_string()).or_default() += &part,
        }
    }
    let attributes = resources::attributes(&view.info.attributes).into_iter().filter_map(|it| {
        let value = it.scalar.map(|it| Value::Number(it.value));
        let value = value.or(it.ranges.map(|it| flat_ranges(&it.range)));
        Some((it.name, value.or(it.text.map(|it| Value::Text(it.value)))?))
    });
    v0::Slave {
        id: view.info.id.to_string(),
        hostname: view.info.hostname.to_string(),
        port: cluster::agent_port(&view.info),
        pid: cluster::agent_pid(&view.info),
        active: describe::is_agent_active(view, now),
        deactivated: describe::is_deactivated(view, now),
        version: VERSION,
        attributes: attributes.collect(),
        resources: flat(&view.info.resources),
        used_resources: flat(&allocation.used()),
        offered_resources: flat(&allocation.offered()),
        unreserved_resources: flat(&unreserved),
        reserved_resources: reserved.into_iter().map(|(role, it)| (role, flat(&it))).collect(),
    }
}

fn slaves(snapshot: &Snapshot, id: &Option<String>) -> v0::Slaves {
    let wanted = snapshot.by_agent().into_iter().filter(|(it, _)| admits(id, it.info.id.as_str()));
    let slaves = wanted.map(|(it, allocation)| slave(it, &allocation, snapshot.now)).collect();
    v0::Slaves { slaves, recovered_slaves: Vec::new() }
}

fn task(view: &TaskView) -> v0::Task {
    let record = &view.record;
    let statuses = describe::statuses(view);
    v0::Task {
        id: Names::of(record).task,
        name: record.spec.name.clone(),
        framework_id: record.framework_name.to_string(),
        executor_id: describe::executor_of(view).unwrap_or_default(),
        slave_id: record.agent.to_string(),
        state: statuses.last().map(|it| it.state).unwrap_or_default(),
        role: write_role(&record.role),
        resources: flat(&record.resources),
        labels: describe::labels(view),
        statuses: Vec::from_iter(statuses.into_iter().map(|it| v0::Status {
            state: it.state,
            timestamp: it.timestamp,
            healthy: it.healthy,
            container_status: it.container_status,
        })),
    }
}

fn tasks(snapshot: &Snapshot, query: &Query) -> v0::Tasks {
    let mut wanted = Vec::from_iter(snapshot.tasks.iter().filter(|it| {
        !describe::is_executor(it)
            && admits(&query.framework_id, it.record.framework_name.as_str())
            && query.task_id.as_ref().is_none_or(|id| *id == Names::of(&it.record).task)
    }));
    wanted.sort_by_key(|it| it.record.launched_at);
    if query.order != Some(Order::Asc) {
        wanted.reverse();
    }
    let limit = usize::try_from(query.limit.unwrap_or(DEFAULT_LIMIT)).unwrap_or(usize::MAX);
    let shown = wanted.into_iter().skip(query.offset.unwrap_or(0)).take(limit);
    v0::Tasks { tasks: shown.map(task).collect() }
}

fn framework_head(it: &Framework<'_>) -> v0::FrameworkHead {
    let info = it.info.clone();
    let connected = it.state == FrameworkState::Connected;
    let used = it.allocation.used();
    let offered = it.allocation.offered();
    let has_roles = info.can(CapabilityType::MultiRole) || !info.roles.is_empty();
    v0::FrameworkHead {
        id: it.id.to_string(),
        name: info.name,
        user: info.user,
        hostname: info.hostname.unwrap_or_default(),
        webui_url: info.webui_url.unwrap_or_default(),
        principal: info.principal,
        active: connected,
        connected,
        recovered: false,
        role: (!has_roles).then(|| info.role.unwrap_or_else(|| "*".into())),
        roles: has_roles.then_some(info.roles),
        capabilities: info.capabilities.iter().map(|it| it.r#type).collect(),
        failover_timeout: info.failover_timeout.unwrap_or(0.0),
        checkpoint: info.checkpoint.unwrap_or(false),
        resources: flat(&sum([&used, &offered])),
        used_resources: flat(&used),
        offered_resources: flat(&offered),
    }
}

fn framework(it: &Framework<'_>) -> v0::Framework {
    let offers = it.allocation.offers.iter().map(|details| v0::Offer {
        id: details.offer.id.to_string(),
        framework_id: it.id.to_string(),
        slave_id: details.offer.agent.to_string(),
        resources: flat(&details.offer.resources),
    });
    let (tasks, unreachable_tasks, completed_tasks, executors) = Default::default();
    let head = framework_head(it);
    let offers = offers.collect();
    let mut all =
        v0::Framework { head, tasks, unreachable_tasks, completed_tasks, offers, executors };
    for view in &it.allocation.tasks {
        match view.status.state {
            _ if describe::is_executor(view) => {
                all.executors.extend(describe::is_active(view).then(|| executor(view)));
            }
            TaskState::Ended(_) => all.completed_tasks.push(task(view)),
            TaskState::Unreachable => all.unreachable_tasks.push(task(view)),
            _ => all.tasks.push(task(view)),
        }
    }
    all
}

fn executor(view: &TaskView) -> v0::Executor {
    let info = describe::executor(view);
    v0::Executor {
        executor_id: info.executor_id.value,
        name: info.name.unwrap_or_default(),
        framework_id: view.record.framework_name.to_string(),
        slave_id: view.record.agent.to_string(),
        role: write_role(&view.record.role),
        resources: flat(&view.record.resources),
    }
}

fn frameworks(snapshot: &Snapshot, id: &Option<String>) -> v0::Frameworks {
    let mut all = v0::Frameworks { frameworks: Vec::new(), completed_frameworks: Vec::new() };
    for it in snapshot.by_framework().iter().filter(|it| admits(id, it.id.as_str())) {
        match it.state {
            FrameworkState::Removed => all.completed_frameworks.push(framework(it)),
            _ => all.frameworks.push(framework(it)),
        }
    }
    all
}

fn state(snapshot: &Snapshot, master: operator::Master, flags: v0::Flags) -> v0::State {
    let wire::MasterInfo { id, pid, hostname, port, .. } = master.master_info;
    let slaves = slaves(snapshot, &None);
    let activated_slaves = slaves.slaves.iter().filter(|it| it.active).count();
    let unreachable = snapshot.agents.iter().filter(|it| it.state == AgentState::Unreachable);
    v0::State {
        version: VERSION,
        id: id.clone(),
        pid: pid.clone(),
        leader: pid.clone(),
        hostname: hostname.clone(),
        leader_info: v0::Leader { id, pid, hostname, port },
        cluster: snapshot.status.cluster.to_string(),
        start_time: master.start_time,
        elected_time: master.elected_time,
        activated_slaves,
        deactivated_slaves: slaves.slaves.len() - activated_slaves,
        unreachable_slaves: unreachable.count(),
        flags,
        slaves,
        frameworks: frameworks(snapshot, &None),
    }
}

fn counts(allocation: &Allocation<'_>) -> v0::Counts {
    use wire::TaskState::*;
    let states = [
        TaskStaging,
        TaskStarting,
        TaskRunning,
        TaskKilling,
        TaskFinished,
        TaskKilled,
        TaskFailed,
        TaskLost,
        TaskError,
        TaskUnreachable,
    ];
    let mut counts = states.map(|it| (it, 0));
    for task in allocation.tasks.iter().filter(|it| !describe::is_executor(it)) {
        let state = describe::statuses(task).last().map(|it| it.state).unwrap_or_default();
        let state = if states.contains(&state) { state } else { TaskLost };
        counts.iter_mut().filter(|it| it.0 == state).for_each(|it| it.1 += 1);
    }
    v0::Counts(counts.into())
}

fn summary(snapshot: &Snapshot, hostname: String) -> v0::Summary {
    let ids = |allocation: &Allocation<'_>, id: fn(&TaskView) -> &str| {
        let ids: BTreeSet<_> = allocation.tasks.iter().map(|it| id(it)).collect();
        ids.into_iter().map(String::from).collect()
    };
    let slaves = snapshot.by_agent().into_iter().map(|(it, allocation)| v0::SlaveSummary {
        slave: slave(it, &allocation, snapshot.now),
        tasks: counts(&allocation),
        framework_ids: ids(&allocation, |it| it.record.framework_name.as_str()),
    });
    let current =
        snapshot.by_framework().into_iter().filter(|it| it.state != FrameworkState::Removed);
    let frameworks = current.map(|it| v0::FrameworkSummary {
        head: framework_head(&it),
        tasks: counts(&it.allocation),
        slave_ids: ids(&it.allocation, |it| it.record.agent.as_str()),
    });
    let cluster = snapshot.status.cluster.to_string();
    v0::Summary { hostname, cluster, slaves: slaves.collect(), frameworks: frameworks.collect() }
}

fn list_roles(snapshot: &Snapshot) -> v0::Roles {
    let mut members = roles::members(snapshot);
    let all = |amounts: &_| flat(&roles::without_ports(amounts).into());
    let number = |(name, amount): (&ResourceName, u64)| {
        (name.to_string(), Value::Number(resources::scalar(name, amount)))
    };
    let roles = snapshot.roles.iter().map(|it| {
        let mut held = it.used.clone();
        held += &it.offered;
        let frameworks = members.remove(&it.name).into_iter().flatten();
        v0::Role {
            name: write_role(&it.name),
            weight: roles::weight(it),
            frameworks: frameworks.map(ToString::to_string).collect(),
            resources: all(&held),
            allocated: all(&it.used),
            offered: all(&it.offered),
            reserved: all(&it.reserved),
            quota: v0::Quota {
                role: write_role(&it.name),
                guarantee: it.settings.guarantee.iter().map(number).collect(),
                limit: it.settings.limit.iter().map(number).collect(),
                consumed: all(&it.charged),
            },
        }
    });
    v0::Roles { roles: roles.collect() }
}
