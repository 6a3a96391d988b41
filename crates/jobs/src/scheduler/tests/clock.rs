//! Steps of the wall clock. Each world begins at midnight.

use super::*;

const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;

fn scheduled(schedule: &str) -> World {
    let cron = api::CronSpec { schedule: schedule.into(), ..Default::default() };
    let mut world = World::new();
    world.run(spec("c", 1, "work", Kind::Cron(cron)));
    world
}

/// Lets so many seconds pass, in which tasks succeed at once, and says how many did.
fn runs_in(world: &mut World, seconds: i64) -> usize {
    let end = world.now + seconds as u32 * SECOND;
    let mut runs = 0;
    loop {
        while let Some(id) = world.waiting().pop() {
            world.end(&id, Outcome::Finished);
            runs += 1;
        }
        if world.now == end {
            return runs;
        }
        let next = world.scheduler.next_deadline().map_or(end, |it| it.min(end));
        world.pass(next.since(world.now));
    }
}

/// Corrects the clock while no master runs.
fn restart_with_step(world: &mut World, seconds: i64) {
    world.clock_error += seconds;
    world.fail_over(Duration::ZERO);
}

#[test]
fn after_a_clock_was_ahead_the_real_run_comes_at_the_real_time() {
    for correct in [World::step_clock, restart_with_step] {
        for ahead in [2 * HOUR, 2 * HOUR + 30, 3 * HOUR, DAY, 3650 * DAY] {
            let mut world = scheduled("0 3 * * *");
            world.pass(3600 * SECOND);
            world.step_clock(ahead);
            assert_eq!(runs_in(&mut world, 5), 1, "{ahead}");
            correct(&mut world, -ahead);
            assert_eq!(runs_in(&mut world, 2 * HOUR - 6), 0, "{ahead}");
            assert_eq!(runs_in(&mut world, 1), 1, "{ahead}");
            assert_eq!(runs_in(&mut world, 2 * DAY), 2, "{ahead}");
        }
    }
}

#[test]
fn a_real_run_is_made_up_for_if_no_master_led_at_its_time() {
    let mut world = scheduled("0 3 * * *");
    world.step_clock(DAY);
    runs_in(&mut world, 5);
    world.step_clock(-DAY);
    world.fail_over(4 * 3600 * SECOND);
    assert_eq!(runs_in(&mut world, 1), 1);
}

#[test]
fn a_real_run_waits_for_one_that_a_wrong_clock_began() {
    let mut world = scheduled("0 3 * * *");
    world.step_clock(DAY);
    world.apply_kills_and_starts();
    world.step_clock(-DAY);
    world.pass(4 * 3600 * SECOND);
    world.end(&world.running()[0], Outcome::Finished);
    assert_eq!((runs_in(&mut world, 1), world.view("c").skipped_runs), (1, 0));
}

#[test]
fn an_interval_keeps_its_pace_whatever_the_clock_does() {
    for seed in 0..100 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut world = scheduled("*/10 * * * * *");
        for _ in 0..10 {
            let most = random.choice([5, 100, HOUR, 400 * DAY]).unwrap();
            let step = random.i64(-most..=most);
            random.choice([World::step_clock, restart_with_step]).unwrap()(&mut world, step);
            // One more may make up for missed ones, and one may have been done already.
            let runs = runs_in(&mut world, 50);
            assert!((4..=6).contains(&runs), "seed {seed}: {runs} after {step}");
            runs_in(&mut world, random.i64(0..10));
        }
    }
}

#[test]
fn a_clock_that_goes_back_a_little_repeats_no_run() {
    for correct in [World::step_clock, restart_with_step] {
        for (schedule, back) in [("0 3 * * *", 2), ("0 2,3 * * *", 2 * HOUR), ("@hourly", 2)] {
            let mut world = scheduled(schedule);
            runs_in(&mut world, 3 * HOUR + 1);
            correct(&mut world, -back);
            assert_eq!(runs_in(&mut world, back + 60), 0, "{schedule}");
            assert_ne!(runs_in(&mut world, DAY), 0, "{schedule}");
        }
    }
}

#[test]
fn a_clock_that_was_behind_has_missed_nothing() {
    for back_off in [World::step_clock, restart_with_step] {
        let mut world = scheduled("0 3 * * *");
        back_off(&mut world, -400 * DAY);
        assert_eq!(runs_in(&mut world, 5), 0);
        world.step_clock(400 * DAY);
        assert_eq!(runs_in(&mut world, 3 * HOUR - 6), 0);
        assert_eq!(runs_in(&mut world, 1), 1);
    }
}

#[test]
fn a_next_run_that_0_1_stored_in_the_future_is_planned_again() {
    let dir = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/notes/0.1");
    let mut world = World::new();
    for key in ["job.cron", "spec.cron.1"] {
        world.notes.insert(key.into(), std::fs::read(dir.join(key)).unwrap());
    }
    restart_with_step(&mut world, -DAY);
    // One run was under way.
    assert_eq!(runs_in(&mut world, 1), 1);
    assert_eq!(runs_in(&mut world, 3 * HOUR), 3);
}

#[test]
fn no_step_hastens_or_holds_up_a_service() {
    for step in [DAY, -DAY] {
        let mut world = World::new();
        let web = |command| spec("web", 1, command, Kind::Service(Default::default()));
        world.run(web("v1"));
        world.end(&world.waiting()[0], Outcome::Failed);
        world.step_clock(step);
        assert!(world.tasks.is_empty());
        world.live(5);
        assert_eq!(world.state("web"), JobState::Running);

        world.run(web("v2"));
        world.live(2);
        world.step_clock(step);
        assert_eq!(world.state("web"), JobState::Updating);
        world.live(3);
        assert_eq!((world.state("web"), world.view("web").revision), (JobState::Running, 2));
    }
}
