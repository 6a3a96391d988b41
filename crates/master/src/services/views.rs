//! Converts the core's views to gRPC messages.

use std::sync::Arc;

use allot_core::Settings;
use allot_core::views::{
    AgentState, AgentView, Capacity, Cause, CauseKind, ClusterEvent, ClusterStatus, EarmarkView,
    Explanation, Explanations, FrameworkState, FrameworkView, OfferView, ReservationView, RoleView,
    RoomCount, TaskView,
};
use allot_model::{TaskKind, Time};
use allot_proto::{millis, v1};
use prost::Message;

use super::PAGE_BYTES;

fn text(name: Option<impl ToString>) -> String {
    name.map(|name| name.to_string()).unwrap_or_default()
}

fn capacity(capacity: Capacity) -> v1::Capacity {
    v1::Capacity {
        total: Some(capacity.total.into()),
        used: Some(capacity.used.into()),
        overhead: Some(capacity.overhead.into()),
        offered: Some(capacity.offered.into()),
        earmarked: Some(capacity.earmarked.into()),
        free: Some(capacity.free.into()),
        closed: Some(capacity.closed.into()),
        overcommitted: Some(capacity.overcommitted.into()),
    }
}

pub(super) fn status(
    status: ClusterStatus,
    now: Time,
    leader: String,
    mut settings: Settings,
) -> v1::ClusterStatus {
    settings.revocation = status.revocation;
    v1::ClusterStatus {
        features: allot_proto::write_features(allot_model::Features::ALL),
        cluster_id: status.cluster.to_string(),
        epoch: status.epoch.0,
        leader,
        version: env!("CARGO_PKG_VERSION").into(),
        capacity: Some(capacity(status.capacity)),
        agents: status.agents,
        connected_agents: status.connected_agents,
        frameworks: status.frameworks,
        connected_frameworks: status.connected_frameworks,
        live_tasks: status.live_tasks,
        waiting_tasks: status.waiting_tasks,
        offers: status.offers,
        changes: status.changes,
        uncommitted_changes: status.uncommitted_changes,
        overhead_policy: v1::OverheadPolicy::from(status.overhead_policy).into(),
        measured_overhead: Some(status.measured_overhead.into()),
        revocation: v1::RevocationMode::from(status.revocation).into(),
        revocations: status.revocations,
        losses_on_hold: status.losses_on_hold,
        set_aside_agents: status.set_aside_agents,
        settings: settings.entries().into_iter().map(|(key, value)| (key.into(), value)).collect(),
        time_unix_micros: now.as_micros(),
    }
}

pub(super) fn agent(view: AgentView) -> v1::AgentView {
    let state = match view.state {
        AgentState::Connected => v1::AgentState::Connected,
        AgentState::Disconnected => v1::AgentState::Disconnected,
        AgentState::Unreachable => v1::AgentState::Unreachable,
    };
    v1::AgentView {
        info: Some(Arc::unwrap_or_clone(view.info).into()),
        state: state.into(),
        capacity: Some(capacity(view.capacity)),
        live_tasks: view.live_tasks,
        silent_for_millis: millis(view.silent_for),
        reservations: view.reservations.into_iter().map(reservation).collect(),
        earmarked_for: view.earmarked_for.map(|name| name.to_string()).unwrap_or_default(),
        maintenance: view.maintenance.map(Into::into),
        condition: Some(view.condition.into()),
    }
}

fn reservation(view: ReservationView) -> v1::Reservation {
    v1::Reservation {
        role: view.role.to_string(),
        agent_id: view.agent.to_string(),
        hostname: view.hostname.to_string(),
        resources: Some(view.resources.into()),
        dynamic: view.dynamic,
    }
}

pub(super) fn role(view: RoleView) -> v1::RoleView {
    v1::RoleView {
        name: view.name.to_string(),
        settings: Some(view.settings.into()),
        used: Some(view.used.into()),
        offered: Some(view.offered.into()),
        earmarked: Some(view.earmarked.into()),
        share: view.share,
        fair_share: view.fair_share,
        frameworks: view.frameworks,
        reservations: view.reservations.into_iter().map(reservation).collect(),
        reserved: Some(view.reserved.into()),
        overhead: Some(view.overhead.into()),
        charged: Some(view.charged.into()),
        owed: Some(view.owed.into()),
    }
}

pub(super) fn framework(view: FrameworkView) -> v1::FrameworkView {
    let state = match view.state {
        FrameworkState::Connected => v1::FrameworkState::Connected,
        FrameworkState::Disconnected => v1::FrameworkState::Disconnected,
        FrameworkState::Removed => v1::FrameworkState::Removed,
    };
    v1::FrameworkView {
        id: view.id.to_string(),
        info: Some(view.info.into()),
        state: state.into(),
        used: Some(view.used.into()),
        offered: Some(view.offered.into()),
        share: view.share,
        live_tasks: view.live_tasks,
        waiting_tasks: view.waiting_tasks,
        offers: view.offers,
        earmarked: Some(view.earmarked.into()),
        open_roles: view.open_roles.iter().map(ToString::to_string).collect(),
        hold_millis: millis(view.hold),
        principal: view.principal.as_ref().map(ToString::to_string).unwrap_or_default(),
        overhead: Some(view.overhead.into()),
    }
}

pub(super) fn offer(view: OfferView) -> v1::OfferView {
    v1::OfferView {
        offer: Some(view.offer.into()),
        framework_id: view.framework.to_string(),
        framework_name: view.framework_name.to_string(),
        age_millis: millis(view.age),
    }
}

/// The environment is left out, because it may hold secrets.
pub(crate) fn task(view: TaskView) -> v1::TaskView {
    let record = &*view.record;
    v1::TaskView {
        id: record.spec.id.to_string(),
        name: record.spec.name.clone(),
        framework_id: record.framework.to_string(),
        framework_name: record.framework_name.to_string(),
        role: record.role.to_string(),
        agent_id: record.agent.to_string(),
        hostname: record.hostname.to_string(),
        resources: Some(record.resources.clone().into()),
        argv: record.spec.command.argv.clone(),
        labels: record.spec.labels.clone(),
        status: Some(view.status.into()),
        launched_unix_micros: record.launched_at.as_micros(),
        started_unix_micros: view.started_at.map(Time::as_micros),
        overhead: Some(record.overhead.clone().into()),
        waited_micros: record.waited.map(|span| span.as_micros() as u64),
        priority: record.priority,
        options: Default::default(),
        principal: record.principal.as_ref().map(ToString::to_string).unwrap_or_default(),
        job: record.job().into(),
        released_unix_micros: None,
        is_executor: record.spec.kind == TaskKind::Executor,
        executor_id: record.spec.executor().map(ToString::to_string).unwrap_or_default(),
    }
}

/// As [`task`], with its options.
pub(crate) fn task_in_detail(view: TaskView) -> v1::TaskView {
    v1::TaskView { options: view.record.spec.options(), ..task(view) }
}

pub(super) fn explanations(found: Explanations) -> v1::ExplainResponse {
    let explanation = |one: Explanation| v1::Explanation {
        demand: Some(one.demand.into()),
        offered: one.offered,
        waited_millis: millis(one.waited),
        since_launch_millis: Some(millis(one.since_launch)),
        blocked: one.blocked,
        framework_id: one.framework.to_string(),
        framework_name: one.framework_name.to_string(),
        principal: text(one.principal),
        job: text(one.job),
        suitable_agents: one.suitable_agents,
        summary: one.summary,
        brief: one.brief,
        open: one.open,
        causes: one.causes.into_iter().map(cause).collect(),
        place_in_line: one.place_in_line,
        line_length: one.line_length,
        framework_share: one.framework_share,
        role_share: one.role_share,
        role_fair_share: one.role_fair_share,
        revocation: one.revocation,
        earmarks: one.earmarks.into_iter().map(earmark).collect(),
    };
    let all = found.demands.len();
    let mut bytes = 0;
    let fits = |one: &v1::Explanation| {
        bytes += one.encoded_len();
        bytes <= PAGE_BYTES
    };
    let demands: Vec<_> = found.demands.into_iter().map(explanation).take_while(fits).collect();
    let (id, name) = found.framework.unzip();
    v1::ExplainResponse {
        framework_id: text(id),
        framework_name: text(name),
        omitted: found.omitted + (all - demands.len()) as u64,
        demands,
    }
}

pub(super) fn room(room: RoomCount) -> v1::CountRoomResponse {
    v1::CountRoomResponse {
        tasks: room.tasks,
        blocked: room.blocked,
        tasks_without_overhead: room.tasks_without_overhead,
        causes: room.causes.into_iter().map(cause).collect(),
    }
}

fn cause(cause: Cause) -> v1::Cause {
    use v1::cause::Kind;
    let kind = match cause.kind {
        CauseKind::Disconnected => Kind::Disconnected,
        CauseKind::Unsupported => Kind::Unsupported,
        CauseKind::Unenforced => Kind::Unenforced,
        CauseKind::User => Kind::User,
        CauseKind::Avoided => Kind::Avoided,
        CauseKind::Volume => Kind::Volume,
        CauseKind::Constraint => Kind::Constraint,
        CauseKind::TooSmall => Kind::TooSmall,
        CauseKind::Full => Kind::Full,
        CauseKind::Busy => Kind::Busy,
        CauseKind::Taken => Kind::Taken,
        CauseKind::Reserved => Kind::Reserved,
        CauseKind::Earmarked => Kind::Earmarked,
        CauseKind::Offered => Kind::Offered,
        CauseKind::Filter => Kind::Filter,
        CauseKind::Limit => Kind::Limit,
        CauseKind::Guarantee => Kind::Guarantee,
        CauseKind::Overhead => Kind::Overhead,
        CauseKind::SetAside => Kind::SetAside,
        CauseKind::Maintenance => Kind::Maintenance,
        CauseKind::NoExecutor => Kind::NoExecutor,
    };
    let remedy = cause.remedy();
    let (resource, shortfall) =
        cause.shortfall.map(|(name, amount)| (name.to_string(), amount)).unwrap_or_default();
    v1::Cause {
        kind: kind.into(),
        agents: cause.agents,
        resource,
        shortfall,
        detail: cause.detail,
        remedy,
    }
}

fn earmark(view: EarmarkView) -> v1::Earmark {
    v1::Earmark {
        hostname: view.hostname.to_string(),
        gathered: Some(view.gathered.into()),
        age_millis: millis(view.age),
    }
}

pub(crate) fn event(event: ClusterEvent) -> v1::ClusterEvent {
    v1::ClusterEvent {
        id: event.id,
        time_unix_micros: event.time.as_micros(),
        kind: event.subject.into(),
        what: event.what,
        hostname: text(event.hostname),
        framework_name: text(event.framework),
        task_id: text(event.task),
        reason: allot_proto::write_reason(event.reason),
        claimant: text(event.claimant),
        message: event.message,
        principal: text(event.principal),
        job: String::new(),
    }
}
