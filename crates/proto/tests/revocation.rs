//! Revocation and maintenance on the wire and on disk: what survives, and what is refused.

use std::fmt::Debug;
use std::str::FromStr;
use std::time::Duration;

use allot_model::records::{Record, RevocationRecord, Victim};
use allot_model::scheduler::{Call, Event};
use allot_model::*;
use allot_proto::{store, v1};
use prost::Message;

const REASONS: [Reason; 5] =
    [Reason::Guarantee, Reason::FairShare, Reason::Priority, Reason::Drained, Reason::AgentGone];

fn read<T: FromStr<Err: Debug>>(text: &str) -> T {
    text.parse().unwrap()
}

#[track_caller]
fn survives<W, T>(value: T)
where
    W: Message + Default + From<T>,
    T: TryFrom<W, Error = Invalid> + Clone + Debug + PartialEq,
{
    let bytes = W::from(value.clone()).encode_to_vec();
    assert_eq!(T::try_from(W::decode(&*bytes).unwrap()), Ok(value));
}

fn revocation(signalled: bool) -> RevocationRecord {
    let victim = |(index, reason)| Victim {
        task: read(&format!("t{index}")),
        reason,
        volunteered: index == 1,
    };
    RevocationRecord {
        id: read("r1-2"),
        agent: read("a"),
        claimant: read("f1-1"),
        demand: read("k"),
        victims: REASONS.into_iter().enumerate().map(victim).collect(),
        signal_at: Time::from_micros(7),
        signalled,
    }
}

fn drain(deadline: Option<u64>, expected_end: Option<u64>) -> MaintenanceKind {
    MaintenanceKind::Drain(allot_model::DrainWindow {
        start: Time::from_micros(5),
        deadline: deadline.map(Time::from_micros),
        expected_end: expected_end.map(Time::from_micros),
    })
}

#[test]
fn a_stored_drain_keeps_its_deadline_unless_a_mesos_schedule_set_it() {
    for (reason, kind) in [
        ("new kernel", drain(Some(7), None)),
        ("in the Mesos maintenance schedule", drain(None, Some(7))),
    ] {
        let stored = Maintenance { kind: drain(Some(7), None), reason: reason.into() };
        let stored = store::Record::from(Record::Maintenance(read("a"), stored));
        let expected = Record::Maintenance(read("a"), Maintenance { kind, reason: reason.into() });
        assert_eq!(Record::try_from(stored).unwrap(), expected);
    }
}

#[test]
fn every_record_survives() {
    for signalled in [false, true] {
        survives::<store::Record, _>(Record::Revocation(Box::new(revocation(signalled))));
    }
    let drains = [drain(Some(7), None), drain(None, Some(7)), drain(None, None)];
    for kind in [MaintenanceKind::Cordon, MaintenanceKind::Gone].into_iter().chain(drains) {
        for reason in [String::new(), "é\n\x1b".repeat(512)] {
            let maintenance = Maintenance { kind, reason };
            survives::<store::Record, _>(Record::Maintenance(read("a"), maintenance));
        }
    }
    let modes = [RevocationMode::On, RevocationMode::DryRun, RevocationMode::Off];
    for chosen in modes {
        for configured in modes {
            survives::<store::Record, _>(Record::RevocationMode { chosen, configured });
        }
    }
}

#[test]
fn a_record_that_lacks_its_meaning_is_refused() {
    let mut stored = store::Revocation::from(revocation(false));
    stored.victims[0].reason = 0;
    assert!(RevocationRecord::try_from(stored).is_err());
    assert!(Maintenance::try_from(v1::Maintenance::default()).is_err());
    assert!(RevocationMode::try_from(v1::RevocationMode::Unspecified).is_err());
}

#[test]
fn a_notice_survives_and_so_does_its_calling_off() {
    let mut notice = RevocationNotice::new(RevocationId::of_drain(&read("a")));
    survives::<v1::SchedulerEvent, _>(Event::Revocation(notice.clone()));
    (notice.tasks, notice.signal_in) = (vec![read("t1"), read("t2")], Duration::from_millis(1500));
    (notice.message, notice.refusal) = ("why".into(), Some("too small".into()));
    (notice.has_deadline, notice.protected) = (false, vec![read("t3")]);
    for reason in REASONS {
        notice.reason = Some(reason);
        survives::<v1::SchedulerEvent, _>(Event::Revocation(notice.clone()));
    }
}

#[test]
fn a_substitution_passes_up_to_its_limit() {
    let call = |count| Call::Substitute { revocation: read("r1-2"), tasks: vec![read("t"); count] };
    survives::<v1::SchedulerCall, _>(call(limits::TASKS_PER_CALL));
    assert!(Call::try_from(v1::SchedulerCall::from(call(limits::TASKS_PER_CALL + 1))).is_err());
}
