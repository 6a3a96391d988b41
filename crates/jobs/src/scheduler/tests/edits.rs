//! Edits of a batch or cron job while it runs.

use super::*;

fn array(count: u64, command: &str) -> api::JobSpec {
    spec("b", count, command, Kind::Batch(Default::default()))
}

fn with_mem(mut job: api::JobSpec, mem: u32) -> api::JobSpec {
    let resources: allot_sdk::Resources = format!("cpus:1;mem:{mem}").parse().unwrap();
    job.task.as_mut().unwrap().resources = Some(resources.into());
    job
}

/// For each run, the oldest first: each revision, and its indices.
fn ran_under(world: &World) -> Vec<String> {
    let part = |it: &api::RevisionIndices| {
        let indices = it.indices.iter().flat_map(|it| it.first..=it.last);
        format!("{}: {:?}", it.revision, Vec::from_iter(indices))
    };
    let run = |it: &api::JobRun| Vec::from_iter(it.revisions.iter().map(part)).join(", ");
    world.view("b").runs.iter().rev().map(run).collect()
}

fn finish(world: &mut World) {
    world.apply_kills_and_starts();
    world.running().iter().for_each(|id| world.end(id, Outcome::Finished));
}

#[test]
fn work_that_no_index_takes_up_gets_a_run_of_its_own_before_later_jobs_start() {
    let mut world = World::new();
    world.run(array(1, "old"));
    world.apply_kills_and_starts();
    world.run(api::JobSpec { name: "next".into(), after: vec!["b".into()], ..array(1, "next") });
    let first = world.running();
    assert_eq!(world.run(array(1, "new")).starts, 1);
    world.fail_over(SECOND);
    assert_eq!(
        world.view("b").summary,
        "0 of 1 succeeded, 1 running; a new run follows, under revision 2"
    );
    assert_eq!(world.ids(|it| !it.is_killed), first);

    world.end(&first[0], Outcome::Finished);
    world.fail_over(SECOND);
    assert_eq!((world.state("b"), world.state("next")), (JobState::Running, JobState::Waiting));
    assert_eq!(world.ids(|it| it.command == "new").len(), 1);
    finish(&mut world);
    assert_eq!((world.state("b"), world.state("next")), (JobState::Succeeded, JobState::Running));
    assert_eq!(ran_under(&world), ["1: [0]", "2: [0]"]);
}

#[test]
fn work_that_some_indices_take_up_is_shown_by_revision() {
    let mut world = World::new();
    world.run(array(3, "old"));
    world.start(&world.waiting()[0]);
    world.run(array(3, "new"));
    world.reap();
    world.apply_kills_and_starts();
    world.fail_over(SECOND);
    assert_eq!(ran_under(&world), ["1: [0], 2: [1, 2]"]);
    finish(&mut world);
    assert_eq!(ran_under(&world), ["1: [0], 2: [1, 2]"]);
    assert_eq!(
        world.view("b").summary,
        "3 of 3 succeeded (1 with the work of an earlier revision)"
    );
}

#[test]
fn an_edit_that_is_undone_or_changes_no_work_starts_no_run() {
    for edits in
        [[array(1, "new"), array(1, "old")], [1, 2].map(|it| with_mem(array(1, "old"), it))]
    {
        let mut world = World::new();
        world.run(array(1, "old"));
        world.apply_kills_and_starts();
        edits.into_iter().for_each(|job| drop(world.run(job)));
        finish(&mut world);
        assert_eq!((world.state("b"), world.tasks.len()), (JobState::Succeeded, 0));
        assert_eq!(ran_under(&world), ["1: [0]"]);
    }
}

#[test]
fn an_index_whose_old_work_fails_tries_the_new() {
    let mut world = World::new();
    world.run(array(1, "broken"));
    world.apply_kills_and_starts();
    world.run(array(1, "mended"));
    world.end(&world.running()[0], Outcome::Failed);
    world.pass(SECOND);
    finish(&mut world);
    assert_eq!(world.state("b"), JobState::Succeeded);
    assert_eq!(ran_under(&world), ["2: [0]"]);
}

#[test]
fn an_index_that_goes_on_to_fail_under_the_old_limits_tries_the_new() {
    let mut world = World::new();
    world.run(array(1, "work"));
    world.apply_kills_and_starts();
    world.run(with_mem(array(1, "work"), 64));
    world.end(&world.running()[0], Outcome::Failed);
    world.pass(SECOND);
    finish(&mut world);
    assert_eq!(world.state("b"), JobState::Succeeded);
    assert_eq!(ran_under(&world), ["2: [0]"]);
}

#[test]
fn more_memory_runs_a_failed_index_again_and_a_priority_does_not() {
    let mut world = World::new();
    world.run(array(1, "work"));
    world.end(&world.waiting()[0], Outcome::Failed);
    world.run(api::JobSpec { priority: 1, ..array(1, "work") });
    assert_eq!(world.state("b"), JobState::Failed);
    world.run(with_mem(array(1, "work"), 64));
    assert_eq!(world.waiting().len(), 1);
}

#[test]
fn a_cron_job_lets_its_tasks_end_and_runs_changed_work_when_it_is_next_due() {
    let hourly = |command| {
        let cron = api::CronSpec { schedule: "@hourly".into(), ..Default::default() };
        spec("b", 1, command, Kind::Cron(cron))
    };
    let mut world = World::new();
    world.run(hourly("old"));
    world.pass(3600 * SECOND);
    world.tasks.values_mut().for_each(|it| it.is_launched = true);
    world.run(hourly("new"));
    finish(&mut world);
    assert_eq!(
        world.view("b").summary,
        "run 1: 1 of 1 succeeded (1 with the work of an earlier revision)"
    );
    // An edit that comes between a run's time and the next tick does not cost that run.
    world.now = world.now + 3600 * SECOND;
    world.run(hourly("newer"));
    finish(&mut world);
    assert_eq!(ran_under(&world), ["1: [0]", "3: [0]"]);
}

#[test]
fn no_edit_starts_an_index_twice_and_success_means_that_the_latest_work_ran() {
    let mut second_runs = 0;
    for seed in 0..500 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut world = World::new();
        let (mut count, mut command) = (random.u64(1..12), "v1");
        world.run(array(count, command));
        // By run and index: the revision and the command.
        let mut starts = BTreeMap::new();
        let mut launch = |world: &mut World, id: &TaskId| {
            let task = world.tasks.get_mut(id).unwrap();
            let name = TaskName::parse(id).unwrap();
            task.is_launched = true;
            let start = (name.revision, task.command.clone());
            let earlier = starts.insert((name.series, name.index), start);
            assert_eq!(earlier, None, "seed {seed}: {id}");
        };
        for step in 0.. {
            assert!(step < 5000, "seed {seed}");
            match random.u8(..12) {
                0..=2 if step < 60 => {
                    if random.u8(..4) == 0 {
                        count = random.u64(1..12);
                    }
                    if random.u8(..4) == 0 {
                        command = random.choice(["v1", "v2", "v3"]).unwrap();
                    }
                    let parallelism = random.bool().then(|| random.u64(1..6));
                    let kind = Kind::Batch(api::BatchSpec { parallelism, ..Default::default() });
                    let job = with_mem(spec("b", count, command, kind), random.u32(1..3));
                    world.run(api::JobSpec { priority: random.i32(0..2), ..job });
                }
                3 if step < 60 => world.fail_over(SECOND),
                4..=6 => {
                    let queued = world.ids(|it| !it.is_launched && !it.is_killed);
                    random.choice(queued).iter().for_each(|id| launch(&mut world, id));
                }
                7..=8 => {
                    let launched = world.ids(|it| it.is_launched && !it.is_running);
                    random.choice(launched).iter().for_each(|id| world.start(id));
                }
                9..=10 => {
                    let launched = world.ids(|it| it.is_launched);
                    random.choice(launched).iter().for_each(|id| world.end(id, Outcome::Finished));
                }
                _ => world.reap(),
            }
            assert_eq!(world.ids(|it| it.is_launched && it.is_killed), [], "seed {seed}");
            if step >= 60 && world.state("b") == JobState::Succeeded {
                break;
            }
        }
        let run = world.view("b").runs.remove(0);
        let of_run = || starts.iter().filter(|((number, _), _)| *number == run.number);
        assert_eq!(of_run().map(|(_, start)| start).max().unwrap().1, command, "seed {seed}");
        let mut shown = BTreeMap::new();
        for it in &run.revisions {
            let indices = it.indices.iter().flat_map(|it| it.first..=it.last);
            shown.extend(indices.map(|index| (index, it.revision)));
        }
        let started = of_run().map(|((_, index), (revision, _))| (*index, *revision));
        assert_eq!(shown, BTreeMap::from_iter(started), "seed {seed}");
        assert!((0..count).all(|index| shown.contains_key(&index)), "seed {seed}");
        second_runs += u32::from(run.number > 1);
    }
    assert!(second_runs > 50, "{second_runs}");
}
