//! What large jobs cost, in memory and in bytes written.

use super::*;

fn array(count: u64, retries: u32) -> api::JobSpec {
    let policy = api::BatchSpec { retries, parallelism: Some(20), ..Default::default() };
    spec("b", count, "work", Kind::Batch(policy))
}

/// Ends a task, and gives the scheduler's effects to the caller.
fn end(world: &mut World, id: &TaskId, outcome: Outcome) -> Effects {
    world.tasks.remove(id).unwrap();
    let status = TaskStatus::new(id.clone(), 1, TaskState::Ended(outcome), world.now);
    let mut effects =
        world.scheduler.handle(world.now, Input::Ended(id.clone(), status, Vec::new()));
    effects.extend(world.scheduler.tick(world.now));
    effects
}

#[test]
fn tasks_that_wait_for_their_first_try_have_no_entries() {
    let mut world = World::new();
    world.run(spec("b", 100_000, "work", Kind::Batch(Default::default())));
    world.run(spec("web", 5000, "work", Kind::Service(Default::default())));
    for id in world.waiting().iter().take(50) {
        world.start(id);
        world.end(id, Outcome::Finished);
    }
    assert_eq!(world.tasks.len(), 6000);
    for job in world.scheduler.jobs.values() {
        assert_eq!((job.tasks.len(), job.arrays.len()), (0, 1), "{}", job.name);
    }
    let web = world.view("web");
    assert_eq!((&*web.summary, web.instances.len()), ("0 of 5000 up, 5000 waiting to start", 5000));
    assert!(world.tasks.contains_key(&*web.instances[4999].task_id));
}

#[test]
fn a_task_that_was_launched_unheard_is_killed_with_its_job() {
    let mut world = World::new();
    world.run(array(5, 0));
    let launched = world.waiting()[0].clone();
    world.tasks.get_mut(&launched).unwrap().is_launched = true;
    world.change("b", Change::Stop(Stop {}));
    assert_eq!((world.ids(|it| it.is_killed), world.tasks.len()), (vec![launched], 1));
    assert_eq!(world.state("b"), JobState::Stopping);
}

#[test]
fn the_bytes_written_for_an_end_do_not_grow_with_the_array() {
    let mut world = World::new();
    world.run(array(100_000, 0));
    let mut bytes_for_each = |ends: usize| {
        let mut bytes = 0;
        for _ in 0..ends {
            let id = world.waiting().into_iter().min_by_key(index).unwrap();
            let has_failed = index(&id).is_multiple_of(2);
            let effects =
                end(&mut world, &id, if has_failed { Outcome::Failed } else { Outcome::Finished });
            let size = |it: &Effect| if let Effect::Store(_, value) = it { value.len() } else { 0 };
            bytes += effects.iter().map(size).sum::<usize>();
            world.apply(effects);
        }
        bytes / ends
    };
    let (early, _, late) = (bytes_for_each(2000), bytes_for_each(10_000), bytes_for_each(7000));
    println!("{early} bytes for each end, and later {late}");
    assert!(late < 400 && late < early + early / 4, "{early} and then {late}");
    assert_eq!(world.view("b").runs[0].failed_count, 9500);
}

#[test]
fn a_successor_reads_every_end_whichever_write_was_the_last() {
    let mut most_notes = 0;
    for seed in 0..2 {
        let (mut random, mut world) = (fastrand::Rng::with_seed(seed), World::new());
        world.run(array(100_000, (seed % 2) as u32));
        for step in 0..1500 {
            match random.u32(..500) {
                0 => world.fail_over(SECOND),
                1 => drop(
                    world.run(api::JobSpec { priority: step, ..array(100_000, (seed % 2) as u32) }),
                ),
                2..50 => world.pass(SECOND),
                _ => world.reap(),
            }
            let Some(id) = random.choice(world.waiting()) else { continue };
            let outcomes = [Outcome::Failed, Outcome::Finished, Outcome::Dropped, Outcome::Revoked];
            for effect in end(&mut world, &id, random.choice(outcomes).unwrap()) {
                let is_write = matches!(effect, Effect::Store(..));
                world.apply(vec![effect]);
                let facts = |scheduler: &Scheduler| {
                    let state = &scheduler.jobs["b"].state;
                    let mut run = state.runs[0].clone();
                    run.steps[0].revisions.retain(|_, it| !it.ended.is_empty());
                    (run, state.last_failure.clone())
                };
                assert!(
                    !is_write || facts(&world.successor()) == facts(&world.scheduler),
                    "seed {seed}"
                );
            }
            most_notes =
                most_notes.max(world.notes.keys().filter(|it| it.starts_with("log.")).count());
        }
        world.change("b", Change::Remove(Remove {}));
        world.reap();
        assert_eq!(
            (world.notes.len(), world.scheduler.spare_segments),
            (0, admission::SPARE_NOTES)
        );
    }
    assert!(most_notes > 1, "{most_notes}");
}
