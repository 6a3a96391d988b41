//! What the core refuses past its stated limits.

use allot_core::Settings;
use allot_model::limits::DEMANDS_PER_FRAMEWORK;

use crate::script::run;
use crate::world::World;

#[test]
fn shapes_past_the_limit_are_refused_and_those_before_stand() {
    let mut world = World::new(Settings::default());
    run(&mut world, "framework F");
    run(&mut world, &format!("repeat {} F declares 1 cpus:% key=%", DEMANDS_PER_FRAMEWORK + 1));
    world.run_until_idle();
    assert_eq!(world.seen, ["F: refused: too many demands: 1001, and the limit is 1000"]);
    assert_eq!(world.master.core.status().waiting_tasks, 1000);
}

#[test]
fn one_tenant_cannot_take_all_of_an_agents_executor_slots() {
    let mut world = World::new(Settings::default());
    run(&mut world, "agent a1 has cpus:100");
    for (name, role, count) in [("A1", "a/x", 100), ("A2", "a/y", 100), ("B", "b", 1)] {
        run(&mut world, &format!("framework {name} roles={role} offers=accepts"));
        run(&mut world, &format!("{name} declares {count} cpus:0.01 key=executors"));
        world.run_until_idle();
    }
    assert_eq!(["A1", "A2", "B"].map(|name| world.frameworks[name].launched), [100, 28, 1]);
}
