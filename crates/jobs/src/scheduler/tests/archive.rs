use allot_proto::store::archive_entry::Entry;

use super::batch::array;
use super::cron::hourly;
use super::services::{service, up};
use super::*;

/// The events since the last call.
fn events(world: &mut World) -> Vec<String> {
    let event = |it: allot_proto::store::ArchiveEntry| match it.entry? {
        Entry::Event(event) => Some(format!("{}: {}", event.what, event.message)),
        _ => None,
    };
    world.archived.drain(..).filter_map(event).collect()
}

#[test]
fn each_start_and_end_of_a_run_is_one_event_also_across_failovers() {
    let mut world = World::new();
    world.run(array("b", 2, 0, None));
    world.apply_kills_and_starts();
    world.end(&world.running()[0], Outcome::Finished);
    world.fail_over(SECOND);
    world.end(&world.running()[0], Outcome::Failed);
    world.fail_over(SECOND);
    world.change("b", Change::Restart(Restart {}));
    world.apply_kills_and_starts();
    world.end(&world.running()[0], Outcome::Finished);
    world.change("b", Change::Remove(Remove {}));
    assert_eq!(
        events(&mut world),
        [
            "run_started: run 1 of job b has started",
            "run_failed: run 1 of job b has failed: 1 of 2 succeeded, 1 failed",
            "run_started: run 1 of job b has started again",
            "run_succeeded: run 1 of job b has succeeded: 2 of 2 succeeded",
        ]
    );
}

#[test]
fn a_skipped_run_and_the_end_of_a_removed_one_are_events() {
    let mut world = hourly(api::cron_spec::Overlap::Skip, false);
    world.pass(3600 * SECOND);
    world.apply_kills_and_starts();
    world.pass(3600 * SECOND);
    world.change("c", Change::Remove(Remove {}));
    world.reap();
    assert_eq!(
        events(&mut world),
        [
            "run_started: run 1 of job c has started",
            "run_skipped: a run of job c was skipped: an earlier run is still going",
            "run_stopped: run 1 of job c was stopped: 0 of 1 succeeded",
        ]
    );
}

#[test]
fn an_update_begins_and_then_ends_or_is_rolled_back() {
    let mut world = up(2, 1);
    world.run(service(2, "v2", 1));
    world.live(20);
    world.run(service(2, "v3", 1));
    world.change("web", Change::Rollback(Rollback {}));
    world.live(20);
    assert_eq!(
        events(&mut world),
        [
            "update_began: job web is being updated to revision 2",
            "update_ended: job web is at revision 2",
            "update_began: job web is being updated to revision 3",
            "update_rolled_back: revision 3 of job web was rolled back, because a rollback was \
             requested",
        ]
    );
}

#[test]
fn the_jobs_that_ended_first_make_room_unless_another_waits_for_them() {
    let mut world = World::new();
    for number in 0..1010 {
        world.run(array(&format!("b{number}"), 1, 0, None));
        world.apply_kills_and_starts();
        world.end(
            &world.running()[0],
            if number == 0 { Outcome::Failed } else { Outcome::Finished },
        );
        if number == 0 {
            world.run(api::JobSpec { after: vec!["b0".into()], ..array("waits", 1, 0, None) });
        }
        world.pass(SECOND);
    }
    let is_kept = |name: &&str| world.scheduler.jobs.contains_key(*name);
    let kept = Vec::from_iter(["b0", "b1", "b111", "b112", "waits"].into_iter().filter(is_kept));
    assert_eq!((world.scheduler.jobs.len(), kept), (900, vec!["b0", "b112", "waits"]));
    assert_eq!(world.successor().jobs.len(), 900);
    let has_left = |it: &&allot_proto::store::ArchiveEntry| matches!(&it.entry, Some(Entry::JobLeft(left)) if left.is_archived);
    assert_eq!(world.archived.iter().filter(has_left).count(), 111);
}
