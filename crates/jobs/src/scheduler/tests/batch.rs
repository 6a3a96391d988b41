use allot_sdk::{Grant, TokenKind};

use super::*;

pub(super) fn array(
    name: &str,
    count: u64,
    retries: u32,
    parallelism: Option<u64>,
) -> api::JobSpec {
    spec(
        name,
        count,
        "work",
        Kind::Batch(api::BatchSpec { retries, parallelism, ..Default::default() }),
    )
}

fn after(name: &str, other: &str) -> api::JobSpec {
    api::JobSpec { after: vec![other.into()], ..array(name, 1, 0, None) }
}

#[test]
fn only_failures_spend_retries_and_a_restart_runs_only_what_failed() {
    let mut world = World::new();
    world.run(array("b", 2, 1, None));
    world.end(&world.waiting()[0], Outcome::Finished);
    for outcome in
        [Outcome::Revoked, Outcome::Failed, Outcome::Revoked, Outcome::Dropped, Outcome::Lost]
    {
        assert_eq!(world.state("b"), JobState::Running);
        let id = world.waiting()[0].clone();
        world.end(&id, outcome);
        // The next master hears of the same end again.
        world.fail_over(SECOND);
        world.handle(Input::Inherited(id.clone(), None));
        world.report(&id, TaskState::Ended(outcome), None);
        world.pass(60 * SECOND);
    }
    assert_eq!(
        (world.state("b"), &*world.view("b").summary),
        (JobState::Failed, "1 of 2 succeeded, 1 failed")
    );
    world.run(array("b", 2, 1, None));
    assert!(world.tasks.is_empty());
    world.change("b", Change::Restart(Restart {}));
    assert_eq!(world.waiting().iter().map(index).collect::<Vec<_>>(), [1]);
}

#[test]
fn a_large_array_is_stored_and_shown_as_ranges() {
    let mut world = World::new();
    world.run(array("b", 100_000, 0, None));
    assert_eq!(world.tasks.len(), 1000);
    world.start(&world.waiting()[0]);
    let pending = &world.view("b").runs[0].pending;
    assert_eq!(
        (pending.len(), pending[0].first, pending[0].last, world.tasks.len()),
        (1, 1, 99_999, 1001)
    );
    assert!(world.notes.values().map(Vec::len).sum::<usize>() < 200);
}

#[test]
fn a_job_waits_for_others_and_a_cycle_changes_nothing() {
    let mut world = World::new();
    world.run(array("load", 1, 0, None));
    world.run(after("clean", "load"));
    world.run(after("report", "clean"));
    let notes = world.notes.clone();
    let error = world.try_run(after("load", "report")).unwrap_err();
    assert_eq!(error, "after: load -> report -> clean -> load is a cycle; take \"report\" out");
    assert!(world.try_run(after("x", "laod")).unwrap_err().ends_with("did you mean \"load\"?"));
    assert_eq!(
        (&world.notes, world.tasks.len(), world.state("clean")),
        (&notes, 1, JobState::Waiting)
    );

    world.end(&world.waiting()[0], Outcome::Failed);
    assert_eq!(world.state("clean"), JobState::Blocked);
    world.change("load", Change::Restart(Restart {}));
    for name in ["load", "clean", "report"] {
        assert_eq!((world.tasks.len(), world.state(name)), (1, JobState::Running));
        world.end(&world.waiting()[0], Outcome::Finished);
    }
    assert_eq!(world.state("report"), JobState::Succeeded);
}

#[test]
fn a_job_has_no_more_rights_than_its_submitter() {
    let grant =
        |name: &str| Grant::new(name.parse().unwrap(), TokenKind::Framework).checked().unwrap();
    let mut alice = grant("alice");
    let mut scheduler = Scheduler::new(Some(alice.principal.clone()), Arc::default(), "n".into());
    let mut run = |grant: &Grant, change: fn(&mut api::JobSpec)| {
        let mut spec = array("b", 1, 0, None);
        change(&mut spec);
        let request = api::RunJobRequest {
            spec: Some(spec),
            default_role: "elsewhere".into(),
            ..Default::default()
        };
        scheduler.run(Time::default(), Some(grant), request).map(drop).map_err(|it| it.message)
    };
    assert!(run(&alice, |it| it.role = "prod".into()).unwrap_err().starts_with("role: "));
    let as_root = |it: &mut api::JobSpec| {
        it.task.as_mut().unwrap().command.as_mut().unwrap().user = Some("root".into())
    };
    assert!(run(&alice, as_root).unwrap_err().starts_with("user: "));
    alice.task_users.push("daemon".into());
    run(&alice, |_| {}).unwrap();
    // Nor does an admin's run change its user.
    run(&Grant::new("root".parse().unwrap(), TokenKind::Admin), |_| {}).unwrap();
    assert!(run(&grant("bob"), |_| {}).unwrap_err().contains("does not belong to bob"));
    assert!(
        scheduler.change(Time::default(), Some(&grant("bob")), "b", Change::Stop(Stop {})).is_err()
    );
    let view = scheduler.view(Time::default(), "b").unwrap();
    assert_eq!((&*view.role, view.revision), ("users/alice", 1));
}

#[test]
fn whatever_happens_each_index_succeeds_exactly_once_and_within_the_cap() {
    for seed in 0..200 {
        let (mut random, mut world) = (fastrand::Rng::with_seed(seed), World::new());
        let (count, cap) = (random.u64(1..30), random.u64(1..8));
        let job = array("b", count, u32::MAX, Some(cap));
        world.run(job.clone());
        let mut successes = Vec::new();
        for _ in 0..20_000 {
            let task = random.choice(world.ids(|it| it.is_running));
            match (random.u8(..20), task) {
                (0, _) => world.fail_over(SECOND),
                (1, _) => world.change("b", Change::Stop(Stop {})),
                (2..=4, _) => drop(world.run(job.clone())),
                (5, Some(id)) => world.end(
                    &id,
                    random.choice([Outcome::Failed, Outcome::Revoked, Outcome::Lost]).unwrap(),
                ),
                (6..=10, Some(id)) => {
                    successes.push(index(&id));
                    world.end(&id, Outcome::Finished);
                }
                (11, _) => world.pass(30 * SECOND),
                _ => world.apply_kills_and_starts(),
            }
            assert!(world.tasks.len() as u64 <= cap, "seed {seed}");
            if world.state("b") == JobState::Succeeded {
                break;
            }
        }
        successes.sort();
        assert_eq!(successes, Vec::from_iter(0..count), "seed {seed}");
    }
}

#[test]
fn only_new_work_runs_again_and_it_waits_for_its_inputs_again() {
    let mut world = World::new();
    let edited = |mut job: api::JobSpec| {
        job.task.as_mut().unwrap().command.as_mut().unwrap().argv.push("--new".into());
        job
    };
    for job in [array("load", 1, 0, None), after("report", "load")] {
        world.run(job);
        world.end(&world.waiting()[0], Outcome::Finished);
    }
    world.run(api::JobSpec { priority: 1, ..array("load", 1, 0, None) });
    assert!(
        world.tasks.is_empty()
            && world
                .scheduler
                .change(world.now, None, "load", Change::Rollback(Rollback {}))
                .is_err()
    );

    world.run(edited(array("load", 1, 0, None)));
    assert_eq!(world.run(edited(after("report", "load"))).starts, 1);
    world.fail_over(SECOND);
    assert_eq!((world.tasks.len(), world.state("report")), (1, JobState::Waiting));
    world.end(&world.waiting()[0], Outcome::Finished);
    assert_eq!((world.tasks.len(), world.view("report").runs[0].number), (1, 2));
}

#[test]
fn a_task_that_is_lost_while_its_job_stops_spends_no_retry() {
    let mut world = World::new();
    world.run(array("b", 1, 0, None));
    world.apply_kills_and_starts();
    world.change("b", Change::Stop(Stop {}));
    world.end(&world.ids(|_| true)[0], Outcome::Lost);
    world.run(array("b", 1, 0, None));
    assert_eq!(world.waiting().len(), 1);
}

#[test]
fn three_restarts_of_its_machine_spend_no_retry_and_a_silent_agent_does() {
    for (reason, starts) in [(Reason::AgentRestarted, 4), (Reason::AgentLost, 1)] {
        let mut world = World::new();
        world.run(array("b", 1, 0, None));
        for _ in 0..starts {
            world.apply_kills_and_starts();
            let id = world.running()[0].clone();
            world.tasks.clear();
            world.report(&id, TaskState::Ended(Outcome::Lost), Some(reason));
            // The next master hears of the same end again.
            world.fail_over(SECOND);
            world.handle(Input::Inherited(id.clone(), None));
            world.report(&id, TaskState::Ended(Outcome::Lost), Some(reason));
            world.pass(60 * SECOND);
        }
        assert_eq!(world.state("b"), JobState::Failed);
    }
}

#[test]
fn a_failure_past_max_failed_stops_the_rest() {
    let mut world = World::new();
    let strict = api::BatchSpec { max_failed: Some(0), ..Default::default() };
    world.run(spec("b", 3, "work", Kind::Batch(strict)));
    world.apply_kills_and_starts();
    world.end(&world.running()[0], Outcome::Failed);
    assert_eq!(world.ids(|it| it.is_killed).len(), 2);
    world.reap();
    assert_eq!(world.state("b"), JobState::Failed);
}
