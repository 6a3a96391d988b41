//! Properties of allocation on random clusters.

use std::collections::BTreeMap;
use std::time::Duration;

use allot_core::Settings;
use allot_core::views::PageRequest;
use allot_model::{Outcome, Quantities, ResourceName, TaskState};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::reference::{Reference, Request};
use crate::script::run;
use crate::world::World;

/// Cpus, and disk in GiB. Unlike memory, a task may take none of that.
type Size = (u64, u64);

fn text((cpus, disk): Size) -> String {
    format!("cpus:{cpus};disk:{disk}GiB")
}

fn shape() -> impl Strategy<Value = Size> {
    (0u64..6, 0u64..6).prop_map(|(cpus, disk)| (cpus.max(u64::from(disk == 0)), disk))
}

fn machines() -> impl Strategy<Value = Vec<Size>> {
    prop::collection::vec((2u64..16, 2u64..16), 1..5)
}

/// Each framework's role, and the shape and count of each of its demands.
fn frameworks(count: u64) -> impl Strategy<Value = Vec<(usize, Vec<(Size, u64)>)>> {
    prop::collection::vec((0usize..4, prop::collection::vec((shape(), 1..count), 1..3)), 2..7)
}

fn world() -> World {
    let mut settings = Settings::default();
    settings.simulation.trace_placements = true;
    settings.task_history = 0;
    settings.revocation = allot_model::RevocationMode::Off;
    World::new(settings)
}

fn add_agents(world: &mut World, machines: &[Size]) {
    for (index, &size) in machines.iter().enumerate() {
        run(world, &format!("agent a{index} has {}", text(size)));
    }
}

fn declare(world: &mut World, name: &str, options: &str, demands: &[(Size, u64)]) {
    run(world, &format!("framework {name} offers=accepts {options}"));
    for (key, &(size, count)) in demands.iter().enumerate() {
        run(world, &format!("{name} declares {count} {} key={key}", text(size)));
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn every_placement_goes_to_the_first_in_the_queue_that_fits(
        machines in machines(),
        weights in [1u64..4, 1..4, 1..4, 1..4],
        frameworks in frameworks(30),
        ends in prop::collection::vec(prop::collection::vec(any::<prop::sample::Index>(), 1..4), 0..20),
    ) {
        let (mut world, mut reference) = (world(), Reference::default());
        for (role, weight) in weights.into_iter().enumerate() {
            run(&mut world, &format!("role r{role} weight={weight}"));
            reference.weights.insert(format!("r{role}"), weight as f64);
        }
        for (index, &size) in machines.iter().enumerate() {
            reference.add_agent(&format!("a{index}"), text(size).parse().unwrap());
        }
        // Half declare before there are agents, and the rest as tasks end.
        let mut ends = ends.into_iter();
        for (index, (role, demands)) in frameworks.iter().enumerate() {
            let (name, role) = (format!("F{index}"), format!("r{role}"));
            declare(&mut world, &name, &format!("roles={role}"), demands);
            reference.requests.extend(demands.iter().enumerate().map(|(key, &(size, count))| Request {
                framework: name.clone(),
                role: role.clone(),
                key: key.to_string(),
                shape: text(size).parse().unwrap(),
                count,
            }));
            if index == frameworks.len() / 2 {
                world.run_until_idle();
                add_agents(&mut world, &machines);
            }
            if index >= frameworks.len() / 2 {
                replay(&mut world, &mut reference, &ends.next().unwrap_or_default());
            }
        }
        ends.for_each(|batch| replay(&mut world, &mut reference, &batch));
    }

    #[test]
    fn nobody_envies_a_bundle_less_one_task(
        machine in (8u64..60, 8u64..60),
        shapes in prop::collection::vec(shape(), 2..6),
        share_a_role: bool,
    ) {
        let mut world = world();
        for (index, &size) in shapes.iter().enumerate() {
            let role = if share_a_role { 0 } else { index };
            declare(&mut world, &format!("F{index}"), &format!("roles=r{role}"), &[(size, 1000)]);
        }
        add_agents(&mut world, &[machine]);
        world.run_until_idle();
        let counts: Vec<_> = world.frameworks.values().map(|framework| framework.launched).collect();
        for (mine, own) in shapes.iter().zip(&counts) {
            for (theirs, other) in shapes.iter().zip(&counts) {
                let bundle = |amount: u64| amount * other.saturating_sub(1);
                let runs = [bundle(theirs.0).checked_div(mine.0), bundle(theirs.1).checked_div(mine.1)];
                prop_assert!(runs.into_iter().flatten().min().unwrap() <= *own, "{counts:?}");
            }
        }
    }

    #[test]
    fn with_finitely_many_tasks_all_that_can_fit_run_and_quotas_hold_throughout(
        machines in machines(),
        frameworks in frameworks(8),
        limit in 3u64..12,
        guarantee in 1u64..3,
        hoarders in 0..3,
    ) {
        let mut world = world();
        add_agents(&mut world, &machines);
        run(&mut world, &format!("role capped limit=cpus:{limit}"));
        run(&mut world, &format!("role idle guarantee=cpus:{guarantee}"));
        let roles = ["capped/x", "capped/y", "a", "b"];
        for (index, role) in roles.iter().enumerate().take(hoarders as usize) {
            run(&mut world, &format!("framework H{index} roles={} offers=hoards", if index == 0 { role } else { "h" }));
            run(&mut world, &format!("H{index} revives"));
        }
        for (index, (role, demands)) in frameworks.iter().enumerate() {
            declare(&mut world, &format!("F{index}"), &format!("roles={} runtime=2s..20s", roles[*role]), demands);
        }
        let cpus: u64 = machines.iter().map(|machine| machine.0).sum();
        let can_fit = |role: usize, (need_cpus, need_disk): Size| {
            machines.iter().any(|&(cpus, disk)| need_cpus <= cpus && need_disk <= disk)
                && need_cpus <= cpus - guarantee
                && (role >= 2 || need_cpus <= limit)
        };
        let expected: Vec<u64> = (frameworks.iter())
            .map(|(role, demands)| demands.iter().filter(|it| can_fit(*role, it.0)).map(|it| it.1).sum())
            .collect();
        let launched = |world: &World| -> Vec<u64> {
            world.frameworks.values().map(|it| it.launched).take(frameworks.len()).collect()
        };
        for _ in 0..500 {
            world.wait(Duration::from_secs(4));
            let core = &world.master.core;
            prop_assert!(core.status().capacity.free.cpu_millis() >= guarantee * 1000);
            let capped = core.list_roles(&PageRequest::default()).items.into_iter().find(|it| it.name.as_str() == "capped").unwrap();
            let held = [capped.used, capped.offered, capped.earmarked].map(|it| it.cpu_millis());
            prop_assert!(held.iter().sum::<u64>() <= limit * 1000);
            if launched(&world) == expected {
                break;
            }
        }
        prop_assert_eq!(launched(&world), expected);
    }

    #[test]
    fn an_idle_cluster_has_no_churn_beyond_the_lease(machines in machines(), hoarders in 1usize..5) {
        let mut world = world();
        add_agents(&mut world, &machines);
        for index in 0..hoarders {
            run(&mut world, &format!("framework H{index} offers=hoards"));
            run(&mut world, &format!("H{index} revives"));
        }
        let offers = |world: &World| world.frameworks.values().map(|it| it.offers_seen).sum::<usize>();
        world.wait(Duration::from_secs(600));
        let (before, leases) = (offers(&world), 20);
        world.wait(world.master.settings.offer_lease * leases);
        let churn = offers(&world) - before;
        // A rival may also take an agent once each time that its penalty, 50 s or more, runs out.
        let per_agent = leases as usize + 1 + if hoarders > 1 { hoarders * 600 / 50 } else { 0 };
        prop_assert!(churn <= machines.len() * per_agent, "{churn} offers");
    }
}

/// Ends some tasks, lets the cluster come to rest, and has the reference check each placement.
fn replay(world: &mut World, reference: &mut Reference, ends: &[prop::sample::Index]) {
    for end in ends {
        let held = world
            .agents
            .iter()
            .flat_map(|(name, it)| it.tasks.values().map(move |task| (name, task)));
        let held: Vec<_> = held.map(|(name, task)| (name.clone(), task.clone())).collect();
        if !held.is_empty() {
            let (agent, task) = end.get(&held);
            let owner = task.id.as_str().split('-').next().unwrap();
            reference.end(owner, agent, task.resources.amounts());
            world.report(agent, &task.id, TaskState::Ended(Outcome::Finished));
        }
    }
    world.run_until_idle();
    let names: BTreeMap<_, _> =
        world.frameworks.iter().map(|(name, it)| (it.id.clone().unwrap(), name.clone())).collect();
    for placement in std::mem::take(&mut world.master.placements) {
        reference.judge(
            &names[&placement.framework],
            placement.demand.unwrap().as_str(),
            placement.agent.as_str(),
        );
    }
    reference.launch_offers();
    let free: Quantities = world.master.core.status().capacity.free;
    assert_eq!(free.get(&ResourceName::Cpus), reference.free().cpu_millis());
}
