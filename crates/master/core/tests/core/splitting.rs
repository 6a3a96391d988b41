//! However a tenant divides or disguises its work, it gets at most one task more than it would with
//! one plain demand.

use std::time::Duration;

use allot_core::Settings;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::script::run;
use crate::world::World;

/// Every real task takes one cpu, and the cpus are what runs out.
const PLAIN: &str = "cpus:1;mem:64";

/// Another resource dominates each of these, so each has a progress floor of its own.
const DRESSED: [&str; 4] =
    [PLAIN, "cpus:1;mem:1100", "cpus:1;mem:64;disk:1100", "cpus:1;mem:64;ports:11"];

/// No agent will ever run these.
const UNRUNNABLE: [&str; 6] = [
    "cpus:1000;mem:64",
    "cpus:1;mem:900GiB",
    "cpus:0.001;mem:1;gpus:1",
    "cpus:0.001;mem:1;disk:1000 where=rack=none",
    "cpus:1;mem:64 where=rack=none",
    "cpus:0.001;mem:1;ports:[1]",
];

/// One framework of the tenant.
#[derive(Clone, Debug)]
struct Part {
    /// The path to its sub-role.
    path: Vec<u8>,
    demands: Vec<&'static str>,
}

#[derive(Clone, Debug)]
struct Cluster {
    /// The cpus of each agent.
    agents: Vec<u64>,
    /// Of the tenant, and then of each of its rivals.
    weights: Vec<u64>,
    /// The role above them all.
    parent: &'static str,
}

fn cluster() -> impl Strategy<Value = Cluster> {
    let (agents, weights) =
        (prop::collection::vec(4u64..9, 1..4), prop::collection::vec(1u64..3, 2..4));
    (agents, weights, prop::sample::select(&["", "users/"][..]))
        .prop_map(|(agents, weights, parent)| Cluster { agents, weights, parent })
}

fn parts(shapes: &'static [&'static str], count: usize) -> impl Strategy<Value = Vec<Part>> {
    let demands = prop::collection::vec(prop::sample::select(shapes), 1..4);
    let part = (prop::collection::vec(0u8..5, 0..3), demands);
    prop::collection::vec(part.prop_map(|(path, demands)| Part { path, demands }), 1..count)
}

/// Real work in many parts, and often demand that can never run beside it.
fn split(shapes: &'static [&'static str]) -> impl Strategy<Value = Vec<Part>> {
    let unrunnables = prop::option::of(parts(&UNRUNNABLE, 4));
    (parts(shapes, 8), unrunnables)
        .prop_map(|(real, unrunnables)| [real, unrunnables.unwrap_or_default()].concat())
}

fn whole() -> [Part; 1] {
    [Part { path: Vec::new(), demands: vec![PLAIN] }]
}

impl Cluster {
    fn start(&self) -> World {
        let mut settings = Settings::default();
        settings.task_history = 0;
        settings.revoke_after = Duration::from_secs(2);
        settings.earmark_after = Duration::from_secs(2);
        settings.min_runtime = Duration::from_secs(4);
        let mut world = World::new(settings);
        for (index, weight) in self.weights.iter().enumerate() {
            run(&mut world, &format!("role {}t{index} weight={weight}", self.parent));
        }
        world
    }

    fn add_agents(&self, world: &mut World) {
        for (index, cpus) in self.agents.iter().enumerate() {
            let (size, last_port) = (cpus * 1000, 999 + cpus * 10);
            let has = format!("cpus:{cpus};mem:{size};disk:{size};ports:[1000-{last_port}]");
            run(world, &format!("agent a{index} has {has}"));
        }
    }

    fn add_tenant(&self, world: &mut World, parts: &[Part], options: &str) {
        for (index, part) in parts.iter().enumerate() {
            let path: String = part.path.iter().map(|step| format!("/s{step}")).collect();
            let role = format!("{}t0{path}", self.parent);
            run(world, &format!("framework T{index} roles={role} offers=accepts {options}"));
            for (key, shape) in part.demands.iter().enumerate() {
                run(world, &format!("T{index} declares 10000 {shape} key={key}"));
            }
        }
    }

    fn add_rivals(&self, world: &mut World, options: &str) {
        for index in 1..self.weights.len() {
            let role = format!("{}t{index}", self.parent);
            run(world, &format!("framework R{index} roles={role} offers=accepts {options}"));
            run(world, &format!("R{index} declares 10000 {PLAIN}"));
        }
    }

    /// The most tasks that the tenant has at once, while everybody's come and go.
    fn most_with_turnover(&self, parts: &[Part], runtime: &str) -> usize {
        let (mut world, options) = (self.start(), format!("runtime={runtime}"));
        self.add_tenant(&mut world, parts, &options);
        self.add_rivals(&mut world, &options);
        self.add_agents(&mut world);
        let look = |_| {
            world.wait(Duration::from_millis(500));
            tasks_of_tenant(&world)
        };
        (0..12).map(look).max().unwrap()
    }

    /// The fewest tasks that the rivals have at once, while the tenant has a tiny task on each agent
    /// and wants either plain tasks or whole agents, which the tiny ones keep it from ever having.
    fn fewest_of_rivals_beside_blocking_tasks(&self, wants_whole_agents: bool) -> usize {
        let mut world = self.start();
        self.add_agents(&mut world);
        run(&mut world, &format!("framework TP roles={}t0 offers=accepts", self.parent));
        run(&mut world, "TP declares 3 cpus:0.001;mem:1 where=max_1_per_hostname");
        world.run_until_idle();
        self.add_rivals(&mut world, "runtime=1s");
        if wants_whole_agents {
            for (key, cpus) in self.agents.iter().enumerate() {
                let place = format!("where=hostname=a{key}");
                run(&mut world, &format!("TP declares 1 cpus:{cpus};mem:64 key={key} {place}"));
            }
        } else {
            self.add_tenant(&mut world, &whole(), "runtime=1s");
        }
        world.run_until_idle();
        let look = |_| {
            world.wait(Duration::from_millis(700));
            world.live_tasks().count() - tasks_of_tenant(&world)
        };
        (0..12).map(look).min().unwrap()
    }

    /// The tenant's tasks once revocation has come to rest. No task ends by itself.
    fn after_revocation(&self, parts: &[Part], is_first: bool) -> usize {
        let mut world = self.start();
        self.add_agents(&mut world);
        for is_tenant in [is_first, !is_first] {
            if is_tenant {
                self.add_tenant(&mut world, parts, "");
            } else {
                self.add_rivals(&mut world, "");
            }
            world.run_until_idle();
        }
        world.wait(Duration::from_secs(60));
        tasks_of_tenant(&world)
    }
}

fn tasks_of_tenant(world: &World) -> usize {
    world.live_tasks().filter(|it| it.record.framework_name.as_str().starts_with('T')).count()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: std::env::var("ALLOT_SPLIT_CASES").map_or(24, |it| it.parse().unwrap()),
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 200,
        ..Default::default()
    })]

    #[test]
    fn no_split_and_no_unrunnable_demand_earns_more_offers(
        cluster in cluster(),
        parts in prop_oneof![split(&[PLAIN]), split(&DRESSED)],
        runtime in prop::sample::select(&["1s", "1s..3s"][..]),
    ) {
        let share = cluster.most_with_turnover(&whole(), runtime);
        let got = cluster.most_with_turnover(&parts, runtime);
        prop_assert!(share != 0 && got <= share + 1, "it has {got} tasks, and its share is {share}");
    }

    #[test]
    fn no_self_blocked_earmark_idles_more_than_a_share(cluster in cluster()) {
        let share = cluster.fewest_of_rivals_beside_blocking_tasks(false);
        let got = cluster.fewest_of_rivals_beside_blocking_tasks(true);
        // An earmark may end in a fraction of a cpu on each agent.
        let is_fair = got != 0 && got + cluster.agents.len() >= share;
        prop_assert!(is_fair, "the rivals have {got} tasks, and their share is {share}");
    }

    #[test]
    fn no_split_and_no_unrunnable_demand_wins_or_keeps_more_in_revocation(
        cluster in cluster(),
        parts in prop_oneof![split(&[PLAIN]), split(&DRESSED)],
        is_first: bool,
    ) {
        let share = cluster.after_revocation(&whole(), is_first);
        let got = cluster.after_revocation(&parts, is_first);
        prop_assert!(got <= share + 1, "it has {got} tasks, and its share is {share}");
    }
}
