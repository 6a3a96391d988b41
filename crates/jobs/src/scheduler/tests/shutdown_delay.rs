use super::*;

const DELAY: Duration = Duration::from_secs(5);

fn service(count: u64, command: &str, max_down: u64) -> api::JobSpec {
    let settings = api::ServiceSpec {
        max_down: Some(max_down),
        shutdown_delay_millis: DELAY.as_millis() as u64,
        ..Default::default()
    };
    spec("web", count, command, Kind::Service(settings))
}

fn up(count: u64, max_down: u64) -> World {
    let mut world = World::new();
    world.run(service(count, "v1", max_down));
    world.live(4);
    world
}

fn listed(world: &World) -> Vec<TaskId> {
    let endpoints = world.scheduler.endpoints(world.now, None).unwrap();
    endpoints.iter().flat_map(|it| &it.endpoints).map(|it| it.task_id.parse().unwrap()).collect()
}

fn notice(world: &mut World, id: &str, tasks: &[TaskId], signal_in: Option<Duration>) {
    world.handle(Input::Revocation {
        id: id.parse().unwrap(),
        tasks: tasks.to_vec(),
        protected: Vec::new(),
        is_drain: id == "drain",
        signal_at: signal_in.map(|span| world.now + span),
    });
    world.pass(Duration::ZERO);
}

#[test]
fn whatever_stops_an_instance_and_whenever_the_leader_changes_it_is_unlisted_for_the_delay_first() {
    let causes: [fn(&mut World, u64); 6] = [
        |world, max_down| _ = world.run(service(3, "v2", max_down)),
        |world, _| world.change("web", Change::Restart(Restart {})),
        |world, _| world.change("web", Change::Scale(2)),
        |world, _| world.change("web", Change::Stop(Stop {})),
        |world, _| world.change("web", Change::Remove(Remove {})),
        |world, _| notice(world, "drain", &world.running()[2..], None),
    ];
    for (cause, stop) in causes.iter().enumerate() {
        for (max_down, failover) in
            [0, 1].into_iter().flat_map(|it| (0..12).map(move |at| (it, at)))
        {
            let mut world = up(3, max_down);
            let last = world.running()[2].clone();
            let mut listed_at =
                BTreeMap::from_iter(listed(&world).into_iter().map(|id| (id, world.now)));
            stop(&mut world, max_down);
            for second in 0..60 {
                if second == failover {
                    world.fail_over(Duration::ZERO);
                    // The master repeats a drain's notice.
                    if cause == 5 && world.tasks.contains_key(&last) {
                        notice(&mut world, "drain", std::slice::from_ref(&last), None);
                    }
                }
                listed_at.extend(listed(&world).into_iter().map(|id| (id, world.now)));
                for id in world.ids(|it| it.is_killed) {
                    let unlisted_for = world.now.since(listed_at[&id]);
                    assert!(
                        unlisted_for >= DELAY,
                        "{cause} {max_down} {failover}: {id} {unlisted_for:?}"
                    );
                }
                world.live(1);
            }
            assert!(!world.tasks.contains_key(&last), "{cause} {max_down} {failover}");
        }
    }
}

#[test]
fn an_instance_that_was_never_listed_is_killed_at_once() {
    let mut world = World::new();
    world.run(service(1, "v1", 1));
    let id = world.waiting()[0].clone();
    world.tasks.get_mut(&id).unwrap().is_launched = true;
    world.report(&id, TaskState::Staging, None);
    world.change("web", Change::Stop(Stop {}));
    assert_eq!(world.ids(|it| it.is_killed), [id]);
}

#[test]
fn a_revoked_instance_is_unlisted_ahead_of_its_signal_and_listed_again_if_that_is_called_off() {
    let mut world = up(2, 1);
    let all = world.running();
    notice(&mut world, "r1", &all[..1], Some(2 * SECOND));
    assert_eq!(listed(&world), all[1..]);
    notice(&mut world, "r1", &[], None);
    assert_eq!(listed(&world), all);

    notice(&mut world, "r2", &all[..1], Some(DELAY + 2 * SECOND));
    world.pass(SECOND);
    assert_eq!(listed(&world), all);
    world.pass(SECOND);
    assert_eq!((listed(&world), world.running()), (all[1..].to_vec(), all));
}

#[test]
fn a_delay_that_no_update_could_outlast_is_refused() {
    let settings = api::ServiceSpec { shutdown_delay_millis: 298_000, ..Default::default() };
    let refusal = World::new().try_run(spec("web", 1, "v1", Kind::Service(settings))).unwrap_err();
    assert!(refusal.starts_with("shutdown_delay: "), "{refusal}");
}
