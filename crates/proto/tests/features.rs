//! Task features, notes, conditions and overhead on the wire: their defaults and their limits.

use std::time::Duration;

use allot_model::agent::{AgentInfo, Condition};
use allot_model::scheduler::{Call, ExecutorMessage};
use allot_model::*;
use allot_proto::v1;

fn spec() -> TaskSpec {
    TaskSpec::new("t".parse().unwrap(), "cpus:1".parse().unwrap(), Command::new(["true"]))
}

#[track_caller]
fn survives(spec: &TaskSpec) {
    assert_eq!(TaskSpec::try_from(v1::TaskSpec::from(spec.clone())).as_ref(), Ok(spec));
}

#[test]
fn every_kind_of_task_file_and_probe_survives() {
    let mut spec = spec();
    survives(&spec);
    spec.kind = TaskKind::InExecutor { executor: "e".parse().unwrap(), data: [1, 2].into() };
    let sources =
        [Source::Content([].into()), Source::AgentPath("/p".into()), Source::Url("u".into())];
    spec.files = sources.map(|source| File::new("f", source)).into();
    (spec.files[0].executable, spec.files[1].unpack) = (true, true);
    spec.files[2].sha256 = Some("0".repeat(64));
    let http = Probe::http(1, "/");
    for probe in [Probe::Command(vec!["true".into()]), http, Probe::tcp(2)] {
        let mut check = HealthCheck::new(probe);
        [check.interval, check.timeout, check.start_period] = [1, 2, 0].map(Duration::from_secs);
        check.max_failures = 0;
        spec.health = Some(check.into());
        survives(&spec);
    }
}

#[test]
fn a_health_check_needs_only_its_probe() {
    let check = HealthCheck::new(Probe::tcp(0));
    let probe = v1::HealthCheck::from(check.clone()).probe;
    assert_eq!(HealthCheck::try_from(v1::HealthCheck { probe, ..Default::default() }), Ok(check));
    assert!(HealthCheck::try_from(v1::HealthCheck::default()).is_err());
}

#[test]
fn notes_and_messages_pass_up_to_their_limits() {
    let passes = |call| Call::try_from(v1::SchedulerCall::from(call)).is_ok();
    for (extra, expected) in [(0, true), (1, false)] {
        let value = vec![0; limits::NOTE_BYTES + extra].into();
        assert_eq!(passes(Call::Note { key: "k".parse().unwrap(), value }), expected);
        let data = vec![0; limits::EXECUTOR_MESSAGE_BYTES + extra];
        assert_eq!(passes(Call::Message(ExecutorMessage { executor: spec().id, data })), expected);
    }
}

#[test]
fn a_wordy_condition_is_cut_and_not_refused() {
    let long = "é".repeat(limits::MESSAGE_BYTES);
    let wordy = v1::Condition {
        set_aside: long.clone(),
        warnings: vec![long; 99],
        measured_overhead: None,
    };
    let Condition { set_aside, warnings, .. } = wordy.try_into().unwrap();
    let lengths: Vec<_> = set_aside.iter().chain(&warnings).map(String::len).collect();
    assert_eq!(lengths, [limits::MESSAGE_BYTES; 1 + limits::WARNINGS]);
}

#[test]
fn an_agents_overhead_lies_within_its_cpus_mem_and_disk() {
    let resources = |text: &str| Some(text.parse::<Resources>().unwrap().into());
    for (overhead, cause) in [("cpus:2", "has only cpus:1"), ("ports:1", "only cpus, mem and disk")]
    {
        let info = v1::AgentInfo {
            resources: resources("cpus:1;mem:1;ports:[80]"),
            overhead: resources(overhead),
            isolation: v1::Isolation::None.into(),
            ..Default::default()
        };
        let error = AgentInfo::try_from(info).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
