//! Properties of revocation on random clusters, with victims that ask again at once.

use std::collections::BTreeMap;
use std::time::Duration;

use allot_core::Settings;
use allot_core::views::{ClusterEvent, TaskView};
use allot_model::{Quantities, Reason};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::script::run;
use crate::world::World;

/// Cpus, and memory in GiB.
type Size = (u64, u64);

fn text((cpus, mem): Size) -> String {
    format!("cpus:{cpus};mem:{mem}GiB")
}

/// Role, shape, count, priority and constraint.
type Asker = (usize, Size, u64, i32, usize);

const ROLES: [&str; 5] = ["a", "b", "c/x", "c/y", "owed"];
const CONSTRAINTS: [&str; 5] = ["", "", "", "where=rack=r0", "where=max_2_per_hostname"];

fn askers() -> impl Strategy<Value = Vec<Asker>> {
    let shape = (1u64..6, 1u64..6);
    prop::collection::vec((0..ROLES.len(), shape, 1u64..20, 0..2, 0..CONSTRAINTS.len()), 2..6)
}

fn machines() -> impl Strategy<Value = Vec<Size>> {
    prop::collection::vec((4u64..12, 4u64..12), 1..4)
}

fn cluster(machines: &[Size], weights: [u64; 2]) -> World {
    cluster_with(Settings::default(), machines, weights)
}

fn cluster_with(settings: Settings, machines: &[Size], weights: [u64; 2]) -> World {
    let mut world = World::new(settings);
    for (index, &size) in machines.iter().enumerate() {
        run(
            &mut world,
            &format!("agent a{index} has {} attributes=rack:r{}", text(size), index % 2),
        );
    }
    run(&mut world, &format!("role a weight={}", weights[0]));
    run(&mut world, &format!("role c weight={}", weights[1]));
    run(&mut world, "role owed guarantee=cpus:3");
    world
}

fn arrive(world: &mut World, index: usize, (role, size, count, priority, constraint): Asker) {
    run(world, &format!("framework F{index} roles={} offers=accepts", ROLES[role]));
    run(
        world,
        &format!(
            "F{index} declares {count} {} priority={priority} {}",
            text(size),
            CONSTRAINTS[constraint]
        ),
    );
}

fn count(events: &[ClusterEvent], what: &str) -> usize {
    events.iter().filter(|event| event.what == what).count()
}

/// Waits a second at a time, and checks each set of victims against the agent as it was.
fn wait_and_judge(world: &mut World, seconds: u64, askers: &[Asker]) {
    for _ in 0..seconds {
        let before: BTreeMap<_, TaskView> =
            world.live_tasks().map(|it| (it.status.task.clone(), it)).collect();
        let seen = world.revocation_events().len();
        world.wait(Duration::from_secs(1));
        let events = world.revocation_events().split_off(seen);
        let mut by_agent = BTreeMap::<_, Vec<_>>::new();
        for event in events.iter().filter(|event| event.what == "signalled") {
            by_agent.entry(event.hostname.clone().unwrap()).or_default().push(event);
        }
        for (host, victims) in by_agent {
            let claimant = victims[0].claimant.as_ref().unwrap();
            let needs: Quantities =
                text(askers[claimant.as_str()[1..].parse::<usize>().unwrap()].1).parse().unwrap();
            for spared in &victims {
                let mut room = world.agents[host.as_str()].info.resources.amounts().clone();
                let is_gone = |task: &TaskView| {
                    victims
                        .iter()
                        .any(|it| it.id != spared.id && it.task.as_ref() == Some(&task.status.task))
                };
                let staying =
                    before.values().filter(|it| it.record.hostname == host && !is_gone(it));
                staying.for_each(|task| room -= task.record.resources.amounts());
                assert!(!needs.fits_within(&room), "it could have been spared: {}", spared.message);
            }
            let is_new_there = |it: &TaskView| {
                it.record.hostname == host
                    && it.record.framework_name == *claimant
                    && !before.contains_key(&it.status.task)
            };
            assert!(
                world.live_tasks().any(|it| is_new_there(&it)),
                "no start followed: {}",
                victims[0].message
            );
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn revocations_stop_take_no_more_than_they_need_and_start_their_claimants(
        machines in machines(),
        weights in [1u64..4, 1..4],
        askers in askers(),
    ) {
        let mut world = cluster(&machines, weights);
        for (index, &asker) in askers.iter().enumerate() {
            arrive(&mut world, index, asker);
            wait_and_judge(&mut world, 20, &askers);
        }
        wait_and_judge(&mut world, 200, &askers);
        world.wait(Duration::from_secs(1200));
        let settled = world.revocation_events();
        world.wait(Duration::from_secs(600));
        prop_assert_eq!(world.revocation_events().len(), settled.len());
        prop_assert_eq!(count(&settled, "unclaimed"), 0);
        // With nothing changing, the only deadlines left are the agents' timeouts.
        let next = world.master.core.next_deadline().unwrap().since(world.master.now);
        prop_assert!(next >= Duration::from_secs(1), "{next:?}");
    }

    #[test]
    fn a_fair_share_takes_long_work_only_for_a_claimant_that_holds_nothing(
        machines in machines(),
        askers in askers(),
    ) {
        let limit = Duration::from_secs(90);
        let mut settings = Settings::default();
        settings.max_lost_work = limit;
        let mut world = cluster_with(settings, &machines, [1, 1]);
        for (index, &asker) in askers.iter().enumerate() {
            arrive(&mut world, index, asker);
            for _ in 0..100 {
                let before: Vec<_> = world.live_tasks().map(|it| it.record).collect();
                let seen = world.revocation_events().len();
                world.wait(Duration::from_secs(1));
                for event in world.revocation_events().split_off(seen) {
                    if event.what != "signalled" || event.reason != Some(Reason::FairShare) {
                        continue;
                    }
                    let victim = before.iter().find(|it| Some(&it.spec.id) == event.task.as_ref());
                    let is_short = event.time.since(victim.unwrap().launched_at) <= limit;
                    let holds = before.iter().any(|it| Some(&it.framework_name) == event.claimant.as_ref());
                    prop_assert!(is_short || !holds, "{}", event.message);
                }
            }
        }
    }

    #[test]
    fn every_guarantee_that_is_asked_for_is_met_in_the_end(
        machines in machines(),
        askers in askers(),
    ) {
        let mut world = cluster(&machines, [1, 1]);
        run(&mut world, "role b guarantee=cpus:1");
        for (index, &asker) in askers.iter().filter(|it| ROLES[it.0] != "owed").enumerate() {
            arrive(&mut world, index, asker);
            world.run_until_idle();
        }
        run(&mut world, "framework Owner roles=owed offers=accepts");
        run(&mut world, "Owner declares 3 cpus:1");
        world.wait(Duration::from_secs(120));
        let own = world.live_tasks().filter(|it| it.record.framework_name.as_str() == "Owner");
        prop_assert_eq!(own.count(), 3);
    }

    #[test]
    fn the_framework_that_holds_the_memory_keeps_its_third_of_the_cpus(
        agents in 1u64..4,
        cpus in 2u64..6,
        arrival in 0usize..3,
        pause in 1u64..100,
    ) {
        let mut world = World::new(Settings::default());
        run(&mut world, &format!("repeat {agents} agent a% has cpus:{};mem:10GiB", 3 * cpus));
        run(&mut world, "framework M roles=m offers=accepts");
        run(&mut world, &format!("M declares {agents} mem:6GiB key=memory"));
        world.run_until_idle();
        let mut names = vec!["X", "Y"];
        names.insert(arrival, "M");
        for name in names {
            if name != "M" {
                run(&mut world, &format!("framework {name} roles={name} offers=accepts"));
            }
            run(&mut world, &format!("{name} declares 999 cpus:1;mem:16MiB"));
            world.wait(Duration::from_secs(pause));
        }
        world.wait(Duration::from_secs(600));
        let settled = world.revocation_events().len();
        world.wait(Duration::from_secs(300));
        prop_assert_eq!(world.revocation_events().len(), settled);
        let own = world.live_tasks().filter(|it| it.record.framework_name.as_str() == "M");
        let held: u64 = own.map(|it| it.record.resources.amounts().cpu_millis()).sum();
        prop_assert_eq!(held, 1000 * agents * cpus);
    }

    #[test]
    fn nothing_is_revoked_for_an_idle_framework_or_a_demand_that_cannot_start(
        machines in machines(),
        size in (1u64..4, 1u64..4),
    ) {
        let mut world = cluster(&machines, [1, 1]);
        arrive(&mut world, 0, (0, size, 100, 0, 0));
        world.run_until_idle();
        for line in [
            "framework Idle roles=owed",
            "framework Open roles=owed offers=declines",
            "Open revives",
            "role capped limit=cpus:1",
            "framework Hopeless roles=owed,capped offers=accepts",
            "Hopeless declares 1 cpus:12 key=big priority=9",
            "Hopeless declares 1 cpus:1 key=nowhere where=rack=r9",
            "Hopeless declares 1 cpus:1;ports:1 key=port",
            "Hopeless declares 1 cpus:2 key=capped role=capped",
            "wait 5min",
        ] {
            run(&mut world, line);
        }
        prop_assert_eq!(world.revocation_events().len(), 0);
    }
}
