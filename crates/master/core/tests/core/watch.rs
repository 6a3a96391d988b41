//! A watcher's picture of the agents follows the master's, however it falls behind.

use std::collections::BTreeMap;

use allot_core::Settings;
use allot_core::views::WatchCursor;

use crate::script::run;
use crate::world::World;

#[derive(Default)]
struct Watcher {
    cursor: WatchCursor,
    free: BTreeMap<String, String>,
}

impl Watcher {
    /// Reads one message, and says how many agents it named and whether it caught up.
    fn read(&mut self, world: &mut World) -> (usize, bool) {
        world.run_until_idle();
        let changes = world.master.core.watch_agents(world.master.now, self.cursor);
        self.cursor = changes.cursor;
        self.free
            .retain(|id, _| !changes.reset && !changes.removed.iter().any(|it| it.as_str() == id));
        let free =
            changes.agents.iter().map(|it| (it.info.id.to_string(), it.capacity.free.to_string()));
        self.free.extend(free);
        (changes.agents.len() + changes.removed.len(), changes.caught_up)
    }
}

#[test]
fn a_watcher_is_sent_each_change_once_and_nothing_while_there_is_none() {
    let (mut world, mut watcher) = (World::new(Settings::default()), Watcher::default());
    run(&mut world, "agent a has cpus:4");
    run(&mut world, "agent b has mem:1");
    assert_eq!(watcher.read(&mut world), (2, true));
    run(&mut world, "wait 1min");
    assert_eq!(watcher.read(&mut world), (0, true));
    for line in
        ["framework F offers=accepts", "F declares 3 cpus:1", "agent b disconnects", "wait 11min"]
    {
        run(&mut world, line);
    }
    assert_eq!(watcher.read(&mut world), (2, true));
    assert_eq!(format!("{:?}", watcher.free), r#"{"a": "cpus:1"}"#);
}

#[test]
fn a_change_during_the_first_listing_is_not_missed() {
    let (mut world, mut watcher) = (World::new(Settings::default()), Watcher::default());
    (0..501).for_each(|index| run(&mut world, &format!("agent a{index} has cpus:1")));
    assert_eq!(watcher.read(&mut world), (500, false));
    run(&mut world, "agent a0 has cpus:2");
    assert_eq!(watcher.read(&mut world), (2, true));
    assert_eq!((watcher.free.len(), watcher.free["a0"].as_str()), (501, "cpus:2"));
}
