//! A master whose predecessor's clock was a day ahead.

use std::time::Duration;

use allot_core::Settings;
use allot_model::Time;

use crate::script;
use crate::world::World;

/// Runs `before` a day ahead and `after` on a new master with the right time. Gives what is revoked.
fn revoked(before: &[&str], after: &[&str]) -> Vec<String> {
    let mut world = World::new(Settings::default());
    let run = |world: &mut World, lines: &[&str]| {
        for line in lines {
            script::run(world, line);
            world.run_until_idle();
        }
    };
    world.master.now = Time::default() + Duration::from_secs(24 * 3600);
    run(
        &mut world,
        &["agent a1 has cpus:2", "framework A roles=a offers=accepts", "A declares 2 cpus:1"],
    );
    run(&mut world, before);
    world.master.now = Time::default();
    run(&mut world, &["master restarts", "agent a1 returns", "A resumes"]);
    run(&mut world, after);
    run(&mut world, &["show revoked"]);
    world.seen.into_iter().filter(|it| it.contains("A loses")).collect()
}

#[test]
fn a_task_that_was_launched_in_the_future_does_not_stay_too_young_to_revoke() {
    let after = ["framework B roles=b offers=accepts", "B declares 1 cpus:1", "wait 10min"];
    assert_eq!(revoked(&[], &after).len(), 1);
}

#[test]
fn a_notice_that_ends_in_the_future_is_no_longer_than_any_other() {
    let before = [
        "role b guarantee=cpus:1",
        "framework B roles=b offers=accepts",
        "B declares 1 cpus:1",
        "wait 26s",
    ];
    assert_eq!(revoked(&before, &["B resumes", "B declares 1 cpus:1", "wait 6s"]).len(), 1);
}
