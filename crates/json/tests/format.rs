//! Pins every JSON object to the form that release 0.1 printed. A release may add a field here,
//! and may not rename or remove one.

use allot_json as json;
use allot_model::Resources;
use allot_proto::v1 as api;
use serde_json::Value;

/// `NONE` and `SOME` in `expected` stand for no resources and for [`some`], `NAMES` for the ports
/// and devices of the latter, and `TIME` for one second after 1970 began.
#[track_caller]
fn assert_json(value: impl serde::Serialize, expected: &str) {
    let expected = expected
        .replace("NONE", r#"{"cpus": 0.0, "mem": 0}"#)
        .replace("SOME", r#"{"cpus": 1.5, "mem": 1024, "disk": 2048, "ports": 2, "gpus": 1.0}"#)
        .replace("NAMES", r#""port_ranges": [[80, 81]], "devices": {"gpus": ["a"]}"#)
        .replace("TIME", r#""1970-01-01T00:00:01.000000Z""#);
    let expected: Value = serde_json::from_str(&expected).unwrap();
    assert_eq!(serde_json::to_value(value).unwrap(), expected);
}

const SECOND: u64 = 1_000_000;
const CAPACITY: &str = r#"{"total": SOME, "used": NONE, "overhead": NONE, "offered": NONE,
    "earmarked": NONE, "free": SOME, "closed": NONE, "overcommitted": NONE}"#;

fn shape() -> Resources {
    "cpus:1.5;mem:1KiB;disk:2KiB;ports:[80-81];gpus:{a}".parse().unwrap()
}

fn some() -> Option<api::Resources> {
    Some(shape().into())
}

fn capacity() -> Option<api::Capacity> {
    Some(api::Capacity { total: some(), free: some(), ..Default::default() })
}

#[test]
fn cluster() {
    let status = api::ClusterStatus {
        leader: "m:1".into(),
        cluster_id: "c".into(),
        epoch: 2,
        capacity: capacity(),
        revocation: api::RevocationMode::DryRun.into(),
        overhead_policy: api::OverheadPolicy::Charged.into(),
        agents: 4,
        connected_agents: 3,
        ..Default::default()
    };
    let expected = r#"{"leader": "m:1", "cluster_id": "c", "epoch": 2, "version": "",
        "capacity": CAPACITY, "revocation": "dry-run", "revocations": 0,
        "overhead_policy": "charged", "measured_overhead": NONE, "agents": 4,
        "connected_agents": 3, "set_aside_agents": 0, "losses_on_hold": 0, "frameworks": 0,
        "connected_frameworks": 0, "live_tasks": 0, "waiting_tasks": 0, "offers": 0, "changes": 0,
        "uncommitted_changes": 0}"#;
    assert_json(json::Status::from(status), &expected.replace("CAPACITY", CAPACITY));

    let master = api::MasterView { address: "m:1".into(), state: 999, ..Default::default() };
    assert_json(
        json::Master::from(master),
        r#"{"address": "m:1", "state": "unknown", "lag": null, "version": null, "problem": null}"#,
    );

    let event = api::ClusterEvent {
        id: "e1-1".into(),
        time_unix_micros: SECOND,
        kind: "task".into(),
        reason: api::Reason::OutOfMemory.into(),
        ..Default::default()
    };
    assert_json(
        json::Event::from(event),
        r#"{"id": "e1-1", "time": TIME, "kind": "task", "what": null, "hostname": null,
        "framework": null, "task_id": null, "reason": "out_of_memory", "claimant": null,
        "principal": null, "job": null, "message": ""}"#,
    );
}

#[test]
fn agents() {
    let info = api::AgentInfo {
        id: "a".into(),
        hostname: "n1".into(),
        resources: some(),
        isolation: api::Isolation::CgroupsV2.into(),
        enforces: Some(api::Enforcement { cpus: false, mem: true, processes: true }),
        containment: Some(api::Containment { why_not: "off".into(), ..Default::default() }),
        ..Default::default()
    };
    let window =
        api::DrainWindow { start_unix_micros: SECOND, no_deadline: true, ..Default::default() };
    let kind = Some(api::maintenance::Kind::Drain(window));
    let agent = api::AgentView {
        info: Some(info),
        state: api::AgentState::Connected.into(),
        capacity: capacity(),
        silent_for_millis: 1500,
        maintenance: Some(api::Maintenance { kind, reason: String::new() }),
        reservations: vec![api::Reservation { resources: some(), ..Default::default() }],
        ..Default::default()
    };
    let expected = r#"{"reset": true, "removed_ids": ["b"], "agents": [{"id": "a",
        "hostname": "n1", "state": "connected", "version": "", "isolation": "cgroups-v2",
        "features": [], "enforces": ["mem", "processes"], "contained": false, "uncontained": "off",
        "one_principal_per_user": false, "user_principals": {}, "attributes": {},
        "resources": SOME, NAMES, "capacity": CAPACITY, "executor_overhead": NONE,
        "measured_overhead": NONE, "set_aside": null, "warnings": [],
        "maintenance": {"state": "drained", "reason": null, "start": TIME, "deadline": null},
        "reservations": [{"role": "", "hostname": "", "agent_id": "", "resources": SOME, NAMES,
        "dynamic": false}], "earmarked_for": null, "live_tasks": 0, "silent_seconds": 1.5}]}"#;
    let changes = json::AgentChanges {
        reset: true,
        removed_ids: vec!["b".into()],
        agents: vec![agent.into()],
    };
    assert_json(changes, &expected.replace("CAPACITY", CAPACITY));
}

#[test]
fn queue() {
    let waits = api::Explanation {
        demand: Some(api::Demand { shape: some(), role: "eng".into(), ..Default::default() }),
        waited_millis: 1500,
        blocked: true,
        summary: "too large".into(),
        brief: "large".into(),
        ..Default::default()
    };
    let run = api::FrameworkView {
        info: Some(api::FrameworkInfo { name: "big".into(), ..Default::default() }),
        principal: "alice".into(),
        waiting_tasks: 2,
        ..Default::default()
    };
    assert_json(
        json::QueueEntry::of_run(&run, &[&waits]),
        r#"{"name": "big", "owner": "alice", "kind": "run", "role": "eng", "state": "unschedulable",
        "running": 0, "waiting": 2, "resources": SOME, "waited_seconds": 1.5,
        "reason": "too large", "brief_reason": "large"}"#,
    );

    let job = api::JobView {
        name: "web".into(),
        kind: api::JobKind::Service.into(),
        state: api::JobState::Running.into(),
        running: 3,
        ..Default::default()
    };
    assert_json(
        json::QueueEntry::of_job(&job, &[]),
        r#"{"name": "web", "owner": null, "kind": "service", "role": "", "state": "running",
        "running": 3, "waiting": 0, "resources": NONE, "waited_seconds": null, "reason": null,
        "brief_reason": null}"#,
    );
}

#[test]
fn frameworks_and_offers() {
    let framework = api::FrameworkView {
        state: api::FrameworkState::Removed.into(),
        used: some(),
        hold_millis: 100,
        ..Default::default()
    };
    assert_json(
        json::Framework::from(framework),
        r#"{"id": "", "name": "", "state": "removed", "roles": [], "share": 0.0, "used": SOME,
        "overhead": NONE, "offered": NONE, "earmarked": NONE, "open_roles": [],
        "hold_seconds": 0.1, "live_tasks": 0, "waiting_tasks": 0, "offers": 0}"#,
    );

    let offer = api::Offer { resources: some(), expires_in_millis: 2000, ..Default::default() };
    let offer = api::OfferView { offer: Some(offer), age_millis: 500, ..Default::default() };
    assert_json(
        json::Offer::from(offer),
        r#"{"id": "", "framework": "", "framework_id": "", "role": "", "hostname": "",
        "agent_id": "", "resources": SOME, NAMES, "open": false, "age_seconds": 0.5,
        "held_for_seconds": 0.0, "expires_in_seconds": 2.0}"#,
    );
}

#[test]
fn roles() {
    let amounts = [("mem".into(), 1024), ("gpus".into(), 0)].into();
    let settings = api::RoleSettings {
        weight_millis: 2500,
        limit: Some(api::Limit { amounts }),
        ..Default::default()
    };
    let role = api::RoleView { name: "eng".into(), settings: Some(settings), ..Default::default() };
    assert_json(
        json::Role::try_from(role).unwrap(),
        r#"{"name": "eng", "weight": 2.5, "guarantee": NONE, "limit": {"mem": 1024, "gpus": 0.0},
        "revocable": false, "share": 0.0, "fair_share": 0.0, "used": NONE, "overhead": NONE,
        "charged": NONE, "owed": NONE, "offered": NONE, "earmarked": NONE, "reserved": NONE,
        "reservations": [], "frameworks": 0}"#,
    );
    assert_json(
        json::Reserved { agent_id: "a".into(), role: "db".into(), resources: some().into() },
        r#"{"agent_id": "a", "role": "db", "resources": SOME}"#,
    );
}

#[test]
fn explanations() {
    let cause = |resource: &str| api::Cause {
        kind: api::cause::Kind::TooSmall.into(),
        resource: resource.into(),
        shortfall: 500,
        ..Default::default()
    };
    let demand = api::Explanation {
        demand: Some(api::Demand { shape: some(), ..Default::default() }),
        earmarks: vec![api::Earmark::default()],
        causes: vec![cause("cpus"), cause("mem")],
        ..Default::default()
    };
    let answer = api::ExplainResponse { demands: vec![demand], ..Default::default() };
    assert_json(
        json::Explanation::from(answer),
        r#"{"framework": "", "framework_id": "", "omitted": 0, "demands": [{"key": "", "job": null,
        "role": "", "open": false, "shape": SOME, NAMES, "count": 0, "offered": 0, "priority": 0,
        "constraints": [], "waited_seconds": 0.0, "blocked": false, "summary": "", "revocation": null,
        "suitable_agents": 0, "place_in_line": 0, "line_length": 0, "framework_share": 0.0,
        "role_share": 0.0, "role_fair_share": 0.0,
        "earmarks": [{"hostname": "", "gathered": NONE, "age_seconds": 0.0}], "causes": [
        {"kind": "too_small", "agents": 0, "resource": "cpus", "shortfall": 0.5, "detail": "",
        "remedy": ""}, {"kind": "too_small", "agents": 0, "resource": "mem", "shortfall": 500,
        "detail": "", "remedy": ""}]}]}"#,
    );

    let answer = api::CountRoomResponse { tasks: 3, causes: vec![cause("")], ..Default::default() };
    assert_json(
        json::Room::new(shape(), None, answer),
        r#"{"shape": SOME, "role": null, "tasks": 3, "tasks_without_overhead": 0,
        "blocked": false, "causes": [
        {"kind": "too_small", "agents": 0, "resource": null, "shortfall": null, "detail": "",
        "remedy": ""}]}"#,
    );
}

#[test]
fn history() {
    let held = |cpus, custom: &[(&str, f64)]| {
        let custom = custom.iter().map(|&(name, amount)| (name.into(), amount)).collect();
        Some(api::ResourceTime { cpus, mem: 8.0, disk: 0.0, custom })
    };
    let usage = api::Usage {
        allocated: held(6.0, &[("gpus", 3.0), ("seats", 1.5)]),
        allocated_to_measured: held(4.0, &[]),
        measured: held(1.0, &[]),
        lost: held(-1e-12, &[("gpus", 2.0)]),
        tasks: 2.0,
        ..Default::default()
    };
    let (since_unix_micros, until_unix_micros, usage) = (SECOND, SECOND, Some(usage));
    let row = api::UsageRow { since_unix_micros, until_unix_micros, usage, ..Default::default() };
    assert_json(
        json::UsageRow::from(row),
        r#"{"name": "", "owner": null, "since": TIME, "until": TIME, "tasks": 2, "failed_tasks": 0,
        "allocated_cpu_seconds": 6.0, "allocated_mem_byte_seconds": 8.0,
        "allocated_disk_byte_seconds": 0.0, "allocated_gpu_seconds": 3.0,
        "allocated_other_seconds": {"seats": 1.5}, "measured_cpu_seconds": 1.0,
        "measured_mem_byte_seconds": 8.0, "cpu_efficiency": 0.25, "mem_efficiency": 1.0,
        "overhead_cpu_seconds": 0.0, "overhead_mem_byte_seconds": 0.0, "lost_cpu_seconds": 0.0,
        "lost_mem_byte_seconds": 8.0, "lost_gpu_seconds": 2.0}"#,
    );
    let summary = api::HistorySummary {
        tasks: 1,
        states: [("failed".into(), 1)].into(),
        mean_run_micros: Some(SECOND),
        suggested_cpu_millis: Some(500),
        ..Default::default()
    };
    assert_json(
        json::HistorySummary::from(summary),
        r#"{"tasks": 1, "states": {"failed": 1}, "out_of_memory": 0, "mean_wait_seconds": null,
        "mean_run_seconds": 1.0, "longest_run_seconds": null, "cpus": 0.0, "cpus_used": null,
        "cpu_efficiency": null, "mem": 0, "mem_peak": null, "suggested_cpus": 0.5,
        "suggested_mem": null}"#,
    );
}

#[test]
fn tasks() {
    let status = api::TaskStatus {
        state: api::TaskState::Failed.into(),
        time_unix_micros: SECOND,
        exit_code: Some(3),
        cpu_micros: Some(250_000),
        ..Default::default()
    };
    let task = api::TaskView {
        id: "t".into(),
        argv: vec!["true".into()],
        resources: some(),
        status: Some(status),
        launched_unix_micros: SECOND,
        ..Default::default()
    };
    assert_json(
        json::Task::new(task, None),
        r#"{"id": "t", "name": "", "state": "failed", "framework": "", "framework_id": "",
        "role": "", "hostname": "", "agent_id": "", "command": ["true"], "labels": {},
        "resources": SOME, NAMES, "launched_at": TIME, "started_at": null, "ended_at": TIME,
        "reason": null, "message": "", "exit_code": 3, "leftover_processes": 0, "signal": null,
        "mem_limit": null, "cpu_seconds": 0.25, "throttled_seconds": null, "mem_used": null,
        "mem_peak": null, "disk_used": null, "processes": null, "overhead": NONE, "healthy": null,
        "is_executor": false, "executor_id": null, "principal": null, "job": "",
        "released_at": null, "wait_seconds": null, "run_seconds": null}"#,
    );

    let usage = api::TaskUsage { mem_bytes: Some(7), processes: Some(1), ..Default::default() };
    let row = json::TopRow {
        id: "t".into(),
        name: "n".into(),
        framework: "f".into(),
        hostname: "h".into(),
        resources: some().into(),
        cpus_used: Some(0.5),
        usage: (&usage).into(),
    };
    assert_json(
        row,
        r#"{"id": "t", "name": "n", "framework": "f", "hostname": "h", "resources": SOME,
        "cpus_used": 0.5, "cpu_seconds": null, "throttled_seconds": null, "mem_used": 7,
        "mem_peak": null, "disk_used": null, "processes": 1}"#,
    );
}

#[test]
fn tokens() {
    let grant = api::Grant { kind: api::TokenKind::ReadOnly.into(), ..Default::default() };
    let token = api::TokenView {
        grant: Some(grant),
        created_unix_micros: SECOND,
        expired: true,
        ..Default::default()
    };
    assert_json(
        json::Token::from(token.clone()),
        r#"{"id": "", "principal": "", "kind": "read-only", "roles": [], "task_users": [],
        "state": "expired", "created_at": TIME, "expires_at": null}"#,
    );
    assert_json(
        json::AgentCredential::from(token),
        r#"{"id": "", "agent_id": "", "hostname": "", "join_token": null, "join_principal": null,
        "state": "expired", "created_at": TIME}"#,
    );
}

#[test]
fn secrets() {
    assert_json(
        json::Secret::from(api::SecretView { set_unix_micros: SECOND, ..Default::default() }),
        r#"{"name": "", "owner": null, "state": "key_missing", "key_id": "", "set_at": TIME}"#,
    );
}

#[test]
fn jobs() {
    let indices = vec![api::IndexRange { first: 0, last: 3 }];
    let state = api::JobState::Blocked.into();
    let step = api::JobRun { state, started_unix_micros: SECOND, ..Default::default() };
    let run = api::JobRun {
        steps: vec![api::JobStepRun { name: "a".into(), after: Vec::new(), run: Some(step) }],
        state: api::JobState::Succeeded.into(),
        started_unix_micros: SECOND,
        succeeded: indices.clone(),
        revisions: vec![api::RevisionIndices { revision: 1, indices }],
        ..Default::default()
    };
    let state = api::job_instance::State::BackingOff.into();
    let job = api::JobView {
        kind: api::JobKind::Cron.into(),
        state: api::JobState::RollingBack.into(),
        resources: some(),
        update: Some(api::JobUpdate::default()),
        rolled_back_revision: 2,
        changed_unix_micros: SECOND,
        instances: vec![api::JobInstance { state, ..Default::default() }],
        runs: vec![run],
        revisions: vec![api::JobRevisionView { made_unix_micros: SECOND, ..Default::default() }],
        ..Default::default()
    };
    assert_json(
        json::job::Job::from(job),
        r#"{"name": "", "kind": "cron", "state": "rolling_back", "summary": "", "role": "",
        "owner": null, "framework": "", "revision": 0, "count": 0, "done": 0, "running": 0,
        "resources": SOME, "after": [], "update": {"from_revision": 0, "updated": 0, "failures": 0},
        "rolled_back": {"revision": 2, "reason": ""}, "schedule": null, "next_run_at": null,
        "skipped_runs": 0, "run_is_queued": false, "last_failure": null, "changed_at": TIME,
        "instances": [{"index": 0, "state": "backing_off", "task_id": null, "hostname": null,
        "ports": [], "outdated": false, "moving": false, "failures": 0, "step": null}],
        "waiting": 0, "waiting_because": null, "pending_notifications": 0, "notification_error": null,
        "revisions": [{"number": 0, "made_at": TIME, "author": null, "summary": "", "is_kept": false}],
        "runs": [{"number": 0, "state": "succeeded", "started_at": TIME, "ended_at": null,
        "count": 0, "succeeded_count": 0, "failed_count": 0, "succeeded": [[0, 3]], "failed": [],
        "running": [], "pending": [], "revisions": [{"revision": 1, "indices": [[0, 3]]}],
        "left_out_count": 0, "steps": [{"name": "a", "after": [], "number": 0, "state": "blocked",
        "started_at": TIME, "ended_at": null, "count": 0, "succeeded_count": 0, "failed_count": 0,
        "succeeded": [], "failed": [], "running": [], "pending": [], "revisions": [],
        "left_out_count": 0, "steps": []}]}]}"#,
    );

    let difference =
        api::job_plan::Difference { key: "count".into(), before: String::new(), after: "3".into() };
    let plan = api::JobPlan {
        differences: vec![difference],
        needed: 3,
        room: Some(2),
        ..Default::default()
    };
    assert_json(
        json::job::Plan::new("web".into(), plan),
        r#"{"name": "web", "is_new": false, "revision": 0, "starts": 0, "replaces": 0, "stops": 0,
        "differences": [{"key": "count", "before": null, "after": "3"}], "needed": 3, "room": 2,
        "fits": false, "blocked": false, "obstacle": null}"#,
    );
    assert_json(
        json::job::Endpoint::from(api::Endpoint { ports: vec![80], ..Default::default() }),
        r#"{"index": 0, "task_id": "", "hostname": "", "address": "", "ports": [80]}"#,
    );
}

#[test]
fn volume() {
    let volume = api::Volume {
        id: "v1-2".into(),
        name: "db".into(),
        size_bytes: 2048,
        created_unix_micros: SECOND,
        ..Default::default()
    };
    let state = api::VolumeState::Unplaced.into();
    assert_json(
        json::Volume::from(api::VolumeView { volume: Some(volume), state, ..Default::default() }),
        r#"{"name": "db", "id": "v1-2", "owner": null, "state": "unplaced", "size": 2048,
        "used": null, "shared": false, "agent_id": null, "hostname": null, "role": null,
        "tasks": [], "created_at": TIME}"#,
    );
}
