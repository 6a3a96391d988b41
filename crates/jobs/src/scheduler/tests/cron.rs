use api::cron_spec::Overlap;

use super::*;

const HOUR: Duration = Duration::from_secs(3600);

pub(super) fn hourly(overlap: Overlap, skip_missed: bool) -> World {
    let cron = api::CronSpec {
        schedule: "@hourly".into(),
        overlap: overlap.into(),
        skip_missed,
        ..Default::default()
    };
    let mut world = World::new();
    world.run(spec("c", 1, "work", Kind::Cron(cron)));
    world
}

fn runs(world: &World) -> Vec<JobState> {
    world.view("c").runs.iter().rev().map(|it| it.state()).collect()
}

#[test]
fn a_run_that_is_due_while_another_goes_on_follows_the_policy() {
    use JobState::{Running, Stopped, Succeeded};
    for (overlap, expected, skipped) in [
        (Overlap::Skip, &[Succeeded][..], 2),
        (Overlap::Queue, &[Succeeded, Running], 1),
        (Overlap::Replace, &[Stopped, Stopped, Succeeded], 0),
        (Overlap::Allow, &[Succeeded, Running, Running], 0),
    ] {
        let mut world = hourly(overlap, false);
        for _ in 0..3 {
            world.pass(HOUR);
            world.apply_kills_and_starts();
        }
        world.end(&world.running()[0], Outcome::Finished);
        assert_eq!(
            (&runs(&world)[..], world.view("c").skipped_runs),
            (expected, skipped),
            "{overlap:?}"
        );
    }
}

#[test]
fn runs_missed_while_down_are_made_up_for_by_one_or_none() {
    for (skip_missed, outage, made) in
        [(false, 5 * HOUR + HOUR / 2, 1), (true, 5 * HOUR + HOUR / 2, 0), (true, HOUR + SECOND, 1)]
    {
        let mut world = hourly(Overlap::Allow, skip_missed);
        world.fail_over(outage);
        world.apply_kills_and_starts();
        world.fail_over(SECOND);
        assert_eq!((runs(&world).len(), world.tasks.len()), (made, made));
    }
}

#[test]
fn history_is_bounded_and_a_stopped_job_misses_nothing() {
    let mut world = hourly(Overlap::Skip, false);
    for _ in 0..30 {
        world.pass(HOUR);
        world.end(&world.waiting()[0], Outcome::Finished);
    }
    assert_eq!((runs(&world), world.view("c").runs[0].number), (vec![JobState::Succeeded; 10], 30));
    world.change("c", Change::Stop(Stop {}));
    world.pass(5 * HOUR);
    assert!(world.tasks.is_empty());
    world.change("c", Change::Restart(Restart {}));
    assert_eq!(world.tasks.len(), 1);
}
