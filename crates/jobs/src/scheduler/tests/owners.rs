//! Two owners' schedulers, which share a directory.

use allot_sdk::{Grant, TokenKind};

use super::*;

fn run(scheduler: &mut Scheduler, name: &str, after: &[&str]) -> Result<(), String> {
    let grant = Grant::new(scheduler.owner.clone().unwrap(), TokenKind::Admin);
    let mut spec = spec(name, 1, "work", Kind::Batch(Default::default()));
    spec.role = "any".into();
    spec.after = after.iter().map(ToString::to_string).collect();
    let request = api::RunJobRequest { spec: Some(spec), ..Default::default() };
    scheduler.run(Time::default(), Some(&grant), request).map(drop).map_err(|it| it.message)
}

fn machines<const N: usize>(owners: [&str; N]) -> [Scheduler; N] {
    let directory = Arc::<Directory>::default();
    owners.map(|it| Scheduler::new(it.parse().ok(), directory.clone(), "n".into()))
}

fn submitted(effects: Effects) -> Vec<TaskId> {
    let id =
        |it| if let Effect::SubmitArray(array, ..) = it { Some(array.task_id(0)) } else { None };
    effects.into_iter().filter_map(id).collect()
}

#[test]
fn a_job_waits_for_another_owners_and_a_cycle_through_both_is_refused() {
    let ([mut alice, mut bob], now) = (machines(["alice", "bob"]), Time::default());
    run(&mut alice, "load", &[]).unwrap();
    run(&mut bob, "report", &["load"]).unwrap();
    assert!(run(&mut alice, "load", &["report"]).unwrap_err().contains("is a cycle"));
    let load = submitted(alice.tick(now)).remove(0);
    assert_eq!(submitted(bob.tick(now)), []);
    assert_eq!(submitted(bob.tick(bob.next_deadline().unwrap())), []);

    let status = TaskStatus::new(load.clone(), 1, TaskState::Ended(Outcome::Finished), now);
    alice.handle(now, Input::Ended(load, status, Vec::new()));
    alice.tick(now);
    assert_eq!(submitted(bob.tick(bob.next_deadline().unwrap())).len(), 1);
    assert_eq!(bob.next_deadline(), None);
}

#[test]
fn each_owner_has_its_own_names_and_the_first_job_keeps_the_plain_one() {
    let [mut alice, mut bob, carol] = machines(["alice", "bob", "carol"]);
    run(&mut bob, "b", &[]).unwrap();
    ["c", "b", "a"].into_iter().for_each(|name| run(&mut alice, name, &[]).unwrap());
    let directory = carol.directory.clone();
    let page = |token| Vec::from_iter(directory.page(token, 2).iter().map(|it| it.0.to_string()));
    assert_eq!([page(""), page("alice/b")], [["alice/a", "alice/b"], ["bob/b", "alice/c"]]);

    let meant = |by: &Owner, text| directory.referred_to(by, text).map(|it| it.to_string());
    assert_eq!(meant(&alice.owner, "b").unwrap(), "alice/b");
    assert_eq!(meant(&carol.owner, "b").unwrap(), "bob/b");
    assert!(directory.named(&carol.owner, "b").is_err());

    // Alice's job does not inherit the clients of Bob's.
    bob.load(Time::default(), "m".into(), &BTreeMap::new());
    run(&mut alice, "b", &[]).unwrap();
    assert_eq!(meant(&carol.owner, "b"), None);
    assert_eq!(meant(&carol.owner, "alice/b").unwrap(), "alice/b");
    assert_eq!(directory.owners(), [alice.owner.clone()]);
}

#[test]
fn a_principal_whose_name_fits_no_framework_is_told_so() {
    let [mut longest, mut longer] = machines([&"a".repeat(242), &"a".repeat(243)]);
    run(&mut longest, "a", &[]).unwrap();
    assert!(run(&mut longer, "b", &[]).unwrap_err().contains("at most 242 characters"));
}

#[test]
fn another_owner_cannot_stand_in_for_an_awaited_job() {
    let ([mut alice, mut bob, mut carol], now) =
        (machines(["alice", "bob", "carol"]), Time::default());
    run(&mut alice, "load", &[]).unwrap();
    run(&mut bob, "report", &["load"]).unwrap();
    alice.load(now, "m".into(), &BTreeMap::new());
    run(&mut carol, "load", &[]).unwrap();
    let load = submitted(carol.tick(now)).remove(0);
    let status = TaskStatus::new(load.clone(), 1, TaskState::Ended(Outcome::Finished), now);
    carol.handle(now, Input::Ended(load, status, Vec::new()));
    carol.tick(now);
    assert_eq!(submitted(bob.tick(now)), []);
    assert!(bob.view(now, "report").unwrap().summary.starts_with("waits for alice/load, which"));
    assert!(
        run(&mut bob, "report", &["load"]).unwrap_err().contains("did you mean \"carol/load\"?")
    );
}
