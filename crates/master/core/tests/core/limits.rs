//! What the core refuses past its stated limits.

use allot_core::Settings;
use allot_model::limits::DEMANDS_PER_FRAMEWORK;

use crate::script::run;
use crate::world::World;

#[test]
fn shapes_past_the_limit_are_refused_and_those_before_stand() {
    let mut world = World::new(Settings::default());
    run(&mut world, "framework F");
    run(&mut world, &format!("repeat {} F wants 1 cpus:% key=%", DEMANDS_PER_FRAMEWORK + 1));
    world.settle();
    assert_eq!(world.seen, ["F: refused: too many demands: 1001, and the limit is 1000"]);
    assert_eq!(world.master.core.status().waiting_tasks, 1000);
}
