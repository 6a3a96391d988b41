use super::*;

pub(super) fn service(count: u64, command: &str, max_down: u64) -> api::JobSpec {
    spec(
        "web",
        count,
        command,
        Kind::Service(api::ServiceSpec { max_down: Some(max_down), ..Default::default() }),
    )
}

pub(super) fn up(count: u64, max_down: u64) -> World {
    let mut world = World::new();
    world.run(service(count, "v1", max_down));
    world.live(4);
    assert_eq!(world.state("web"), JobState::Running);
    world
}

fn generations(world: &World) -> Vec<u64> {
    world.running().iter().map(|id| TaskName::parse(id).unwrap().series).collect()
}

fn drain(world: &mut World, name: &str, tasks: &[TaskId]) {
    world.handle(Input::Revocation {
        id: name.parse().unwrap(),
        tasks: tasks.to_vec(),
        protected: Vec::new(),
        is_drain: true,
        signal_at: None,
    });
    world.pass(Duration::ZERO);
}

#[test]
fn an_instance_that_fails_comes_back_after_a_wait_that_doubles() {
    let mut world = up(1, 1);
    for seconds in [1, 2, 4] {
        world.end(&world.running()[0], Outcome::Failed);
        world.pass(seconds * SECOND - Duration::from_millis(1));
        assert_eq!((world.tasks.len(), world.state("web")), (0, JobState::Degraded));
        world.pass(Duration::from_millis(1));
        world.apply_kills_and_starts();
    }
    for outcome in [Outcome::Revoked, Outcome::Lost] {
        world.end(&world.running()[0], outcome);
        assert_eq!(world.waiting().len(), 1);
        world.apply_kills_and_starts();
    }
}

#[test]
fn the_wait_grows_for_an_instance_that_is_slow_to_fail_until_it_stays_up() {
    let mut world = up(1, 1);
    for (uptime, wait) in [(90, 1), (90, 2), (599, 4), (90, 8), (600, 1), (90, 2)] {
        world.pass(uptime * SECOND);
        world.end(&world.running()[0], Outcome::Failed);
        world.pass(wait * SECOND - Duration::from_millis(1));
        assert!(world.tasks.is_empty(), "after {uptime} s");
        world.pass(Duration::from_millis(1));
        world.apply_kills_and_starts();
    }
}

#[test]
fn an_update_goes_a_batch_at_a_time_and_only_what_changed_is_restarted() {
    let mut world = up(3, 1);
    let before = world.running();
    assert!(world.run(service(3, "v1", 1)).differences.is_empty());
    let plan = world.run(service(4, "v1", 2));
    world.live(4);
    assert_eq!((plan.starts, plan.replaces, &world.running()[..3]), (1, 0, &before[..]));

    assert_eq!(world.run(service(4, "v2", 2)).replaces, 4);
    world.live(2);
    assert_eq!((generations(&world), world.state("web")), (vec![3, 3, 1, 1], JobState::Updating));
    world.live(6);
    assert_eq!((generations(&world), world.state("web")), (vec![3; 4], JobState::Running));
    world.change("web", Change::Rollback(Rollback {}));
    world.live(8);
    assert_eq!(
        world.run(service(4, "v1", 2)),
        api::JobPlan { revision: 4, needed: 4, ..Default::default() }
    );
}

#[test]
fn a_failure_or_the_deadline_rolls_an_update_back_and_spares_the_rest() {
    for fails in [true, false] {
        let mut world = up(3, 1);
        let before = world.running();
        world.run(service(3, "bad", 1));
        world.reap();
        if fails {
            world.end(&world.waiting()[0], Outcome::Failed)
        } else {
            world.pass(300 * SECOND)
        }
        world.live(5);
        let view = world.view("web");
        assert_eq!(
            (view.state(), view.revision, view.rolled_back_revision),
            (JobState::Running, 1, 2)
        );
        assert!(view.rolled_back_because.contains(if fails { "failed" } else { "not up within" }));
        assert_eq!((generations(&world), &world.running()[1..]), (vec![1; 3], &before[1..]));
    }
}

#[test]
fn a_drain_starts_the_replacement_first_and_without_room_keeps_to_the_limit() {
    let mut world = up(3, 1);
    let before = world.running();
    drain(&mut world, "drain-a", &before[..2]);
    assert_eq!((world.running().len(), world.waiting().len()), (3, 2));
    world.pass(60 * SECOND);
    assert_eq!(world.running(), before[1..]);
    // Nor may an update take another meanwhile.
    world.run(service(3, "v2", 1));
    world.pass(60 * SECOND);
    assert_eq!(world.running(), before[1..]);
    world.live(20);
    assert_eq!(generations(&world), [2; 3]);

    let before = world.running();
    drain(&mut world, "drain-b", &before[..1]);
    drain(&mut world, "drain-b", &[]);
    world.live(5);
    assert_eq!(world.ids(|_| true), before);
}

#[test]
fn a_drain_that_finds_no_room_leaves_the_last_instance_serving() {
    for (count, max_down) in [(1, 1), (3, 3)] {
        let mut world = up(count, max_down);
        let before = world.running();
        drain(&mut world, "drain-a", &before);
        world.pass(3600 * SECOND);
        assert_eq!(world.running(), before[before.len() - 1..]);
        world.live(5);
        assert_eq!(world.running().len(), before.len());
        assert!(world.running().iter().all(|id| !before.contains(id)));
    }
}

#[test]
fn an_unreachable_instance_is_replaced_and_kept_if_it_returns_first() {
    let mut world = up(1, 1);
    let first = world.running()[0].clone();
    world.report(&first, TaskState::Unreachable, None);
    world.pass(SECOND);
    assert_eq!(
        (
            world.waiting().len(),
            world.scheduler.endpoints(world.now, Some("web")).unwrap()[0].endpoints.len()
        ),
        (1, 0)
    );
    world.start(&first);
    world.live(4);
    assert_eq!(world.ids(|_| true), [first]);
}

#[test]
fn batch_work_is_offered_once_in_place_of_an_instance() {
    let mut world = up(1, 1);
    let instance = world.running();
    world.run(spec("b", 2, "work", Kind::Batch(Default::default())));
    for id in world.waiting() {
        world.start(&id);
        world.pass(SECOND);
    }
    for _ in 0..2 {
        world.handle(Input::Revocation {
            id: "r1".parse().unwrap(),
            tasks: instance.clone(),
            protected: Vec::new(),
            is_drain: false,
            signal_at: None,
        });
    }
    assert_eq!(world.substitutes, [[world.running()[1].clone()]]);

    // Batch work that has run long would lose more than the instance.
    let batch = world.running()[..2].to_vec();
    for (id, protected) in [("r2", &batch[..]), ("r3", &batch[1..])] {
        world.handle(Input::Revocation {
            id: id.parse().unwrap(),
            tasks: instance.clone(),
            protected: protected.to_vec(),
            is_drain: false,
            signal_at: None,
        });
    }
    assert_eq!(world.substitutes[1..], [[batch[0].clone()]]);
}

#[test]
fn whatever_the_order_no_more_are_down_than_allowed_and_all_end_up_to_date() {
    for seed in 0..1000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (count, max_down) = (random.u64(1..6), random.u64(0..3));
        let (mut world, mut command) = (up(count, max_down), "v1");
        for step in 0..60 {
            match random.u8(..12) {
                0 => {
                    command = random.choice(["v1", "v2", "v3"]).unwrap();
                    world.run(service(count, command, max_down));
                }
                1 => world.change("web", Change::Restart(Restart {})),
                2 => world.fail_over(SECOND),
                3 => {
                    let task = random.choice(world.running());
                    drain(&mut world, &format!("drain-{step}"), task.as_slice());
                }
                4..=6 => random.choice(world.waiting()).iter().for_each(|id| world.start(id)),
                7..=8 => random
                    .choice(world.ids(|it| it.is_killed))
                    .iter()
                    .for_each(|id| world.end(id, Outcome::Killed)),
                _ => world.pass(2 * SECOND),
            }
            let serving: BTreeSet<_> = world.running().iter().map(index).collect();
            assert!(count - serving.len() as u64 <= max_down, "seed {seed}, step {step}");
        }
        world.live(60);
        let (view, plan) = (world.view("web"), world.run(service(count, command, max_down)));
        assert_eq!(
            (view.state(), world.tasks.len() as u64),
            (JobState::Running, count),
            "seed {seed}"
        );
        assert_eq!((plan.differences.len(), plan.replaces), (0, 0), "seed {seed}");
        world.change("web", Change::Remove(Remove {}));
        world.apply_kills_and_starts();
        assert!(world.notes.is_empty() && world.tasks.is_empty(), "seed {seed}");
    }
}

#[test]
fn an_update_that_changes_the_count_needs_no_more_room_than_before_or_after() {
    for (before, after) in [(3, 2), (2, 4)] {
        let mut world = World::new();
        world.run(service(before, "v1", 1));
        // There is room for two.
        let live = |world: &mut World| {
            for _ in 0..20 {
                world.reap();
                let room = 2 - world.running().len();
                world.waiting().iter().take(room).for_each(|id| world.start(id));
                world.pass(SECOND);
            }
        };
        live(&mut world);
        world.run(service(after, "v2", 1));
        live(&mut world);
        assert_eq!((generations(&world), world.tasks.len() as u64), (vec![2, 2], after));
    }
}

#[test]
fn a_stop_rolls_an_update_back_and_a_scale_outlasts_that() {
    let mut world = up(2, 1);
    world.run(service(2, "unproven", 1));
    for change in [Change::Scale(3), Change::Stop(Stop {}), Change::Restart(Restart {})] {
        world.change("web", change);
    }
    world.live(5);
    assert_eq!(generations(&world), [1; 3]);
}

#[test]
fn tasks_of_a_job_that_a_backup_lacks_run_on_until_it_is_run_again() {
    let mut world = up(2, 1);
    world.notes.clear();
    world.fail_over(SECOND);
    let orphans = world.running();
    assert_eq!(world.scheduler.orphans().count(), 2);
    world.run(service(2, "v1", 1));
    assert_eq!((world.ids(|it| it.is_killed), world.waiting().len()), (orphans, 2));
}

fn stopping_first(count: u64, command: &str) -> api::JobSpec {
    let service = api::ServiceSpec { stop_first: true, ..Default::default() };
    spec("web", count, command, Kind::Service(service))
}

/// Like `World::live`, and no instance may have two tasks at any step.
fn live_singly(world: &mut World, seconds: u32) {
    for _ in 0..seconds {
        let indices: BTreeSet<_> = world.tasks.keys().map(index).collect();
        assert_eq!(indices.len(), world.tasks.len(), "{:?}", world.tasks.keys());
        world.pass(SECOND);
        assert!(world.tasks.len() <= indices.len(), "{:?}", world.tasks.keys());
        world.apply_kills_and_starts();
    }
}

#[test]
fn an_instance_that_stops_first_has_one_task_through_updates_drains_and_partitions() {
    let mut world = World::new();
    world.run(stopping_first(2, "v1"));
    world.live(4);
    world.run(stopping_first(2, "v2"));
    live_singly(&mut world, 12);
    assert_eq!(generations(&world), [2; 2]);

    let before = world.running();
    drain(&mut world, "drain-a", &before);
    assert_eq!((world.running().len(), world.waiting().len()), (1, 0));
    live_singly(&mut world, 12);
    assert_eq!(world.running().iter().filter(|id| !before.contains(id)).count(), 2);

    let silent = world.running()[0].clone();
    world.report(&silent, TaskState::Unreachable, None);
    world.pass(3600 * SECOND);
    assert_eq!((world.tasks.len(), world.waiting().len()), (2, 0));
    world.end(&silent, Outcome::Lost);
    assert_eq!(world.waiting().len(), 1);
}

#[test]
fn an_instance_with_a_volume_stops_first_and_stays_through_a_drain() {
    let with_volumes = |command| {
        let volume =
            api::InstanceVolume { name: "data".into(), path: "data".into(), size_bytes: 1 << 30 };
        api::JobSpec { instance_volumes: vec![volume], ..service(2, command, 1) }
    };
    let mut world = World::new();
    world.run(with_volumes("v1"));
    world.live(4);
    world.run(with_volumes("v2"));
    live_singly(&mut world, 12);
    assert_eq!(generations(&world), [2; 2]);

    let before = world.running();
    drain(&mut world, "drain-a", &before);
    world.live(60);
    assert_eq!(world.ids(|_| true), before);

    let needed = world.scheduler.volumes_for_change(None, "web", Change::Scale(3)).unwrap();
    let names: Vec<_> = needed.iter().map(|it| it.name.as_str()).collect();
    assert_eq!(names, ["web.data.0", "web.data.1", "web.data.2"]);
}
