//! Runs the files in `tests/scenarios`.
//!
//! A file is a series of steps with blank lines between them: commands (see `script`), a line
//! `----`, and what frameworks, agents and the operator must then see. The core ticks at the end of
//! each step. A line `====` starts again on an empty cluster.

use std::path::Path;

use allot_core::Settings;

use crate::script;
use crate::world::World;

/// Describes each step whose outcome differs.
fn differences(path: &Path) -> Vec<String> {
    let text = std::fs::read_to_string(path).unwrap();
    let mut world = World::new(Settings::default());
    let (mut differences, mut expectations) = (Vec::new(), 0);
    for step in text.split("\n\n") {
        let (commands, expected) = step.split_once("----").unwrap_or((step, ""));
        for line in commands.lines().filter(|line| !line.starts_with('#')) {
            match line {
                "====" => world = World::new(Settings::default()),
                _ => script::run(&mut world, line),
            }
        }
        world.run_until_idle();
        let seen = std::mem::take(&mut world.seen).join("\n");
        expectations += expected.trim().lines().count();
        if seen != expected.trim() {
            differences.push(format!(
                "{}:\n{}\n---- but saw\n{seen}\n",
                path.display(),
                step.trim()
            ));
        }
    }
    assert_ne!(expectations, 0, "{} expects nothing", path.display());
    differences
}

#[test]
fn every_scenario_ends_as_written() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/scenarios");
    let mut paths: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    assert!(!paths.is_empty());
    let differences: Vec<_> = (paths.iter())
        .inspect(|path| println!("{}", path.display()))
        .flat_map(|path| differences(path))
        .collect();
    assert!(differences.is_empty(), "\n{}", differences.join("\n"));
}
