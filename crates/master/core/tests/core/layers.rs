//! The boundaries between the core's top-level modules.

use std::fs;
use std::path::{Path, PathBuf};

/// A module may use only those on earlier lines. So there is no import circle, and the modules on
/// one line do not use each other.
const LOWEST_FIRST: [&[&str]; 10] = [
    &["settings", "small_map", "table", "views"],
    &["extension", "figures"],
    &["io"],
    &["state"],
    &["fit"],
    &["avoidance", "share"],
    &["allocator", "revocation"],
    &["reads"],
    &["handlers"],
    &["core"],
];

fn files(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

/// Each file but `lib.rs`: its path below `src`, its top-level module, and its code without
/// comments.
fn sources() -> Vec<(String, String, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let read = |file: PathBuf| {
        let path = file.strip_prefix(&root).unwrap().to_str().unwrap().to_string();
        let module = path.split(['/', '.']).next().unwrap().to_string();
        let text = fs::read_to_string(&file).unwrap();
        let code: Vec<_> = text.lines().filter(|it| !it.trim_start().starts_with("//")).collect();
        (path, module, code.join("\n"))
    };
    files(&root).into_iter().map(read).filter(|it| it.1 != "lib").collect()
}

/// The first name of each path that starts at the crate's root, also within braces.
fn used_modules(code: &str) -> Vec<&str> {
    let mut used = Vec::new();
    for rest in code.split("crate::").skip(1) {
        match rest.strip_prefix('{') {
            Some(list) => used.extend(list.split('}').next().unwrap().split(',').map(str::trim)),
            None => used.push(rest),
        }
    }
    let is_end = |c: char| !c.is_alphanumeric() && c != '_';
    used.into_iter().filter_map(|it| it.split(is_end).next()).filter(|it| !it.is_empty()).collect()
}

#[test]
fn each_module_uses_only_those_below_it() {
    let level = |module: &str| LOWEST_FIRST.iter().position(|line| line.contains(&module));
    for (path, module, code) in sources() {
        let own = level(&module).unwrap_or_else(|| panic!("{module} is not in LOWEST_FIRST"));
        for used in used_modules(&code).into_iter().filter(|&used| used != module) {
            // This also refuses the names that `lib.rs` exports, which would hide their module.
            assert!(level(used).is_some_and(|it| it < own), "{path} uses crate::{used}");
        }
        assert!(!code.contains("super::super"), "{path} hides what it uses");
    }
}

#[test]
fn only_their_own_modules_add_methods_to_the_main_types() {
    let homes = [
        ("Core", "core.rs"),
        ("State", "state/"),
        ("Cluster", "reads/"),
        ("Allocator", "allocator/"),
    ];
    for (path, _, code) in sources() {
        for (name, home) in homes {
            let adds_methods = code.contains(&format!("impl {name} "));
            assert!(!adds_methods || path.starts_with(home), "{path} has an `impl {name}`");
        }
    }
}

/// Rows have public fields for reading, so this is what keeps other modules from changing them.
#[test]
fn the_state_lends_nothing_mutably() {
    for (path, _, code) in sources().into_iter().filter(|it| it.1 == "state") {
        for block in code.split("\nimpl State {").skip(1) {
            let methods = block.split("\n}").next().unwrap();
            for method in methods.split("pub fn ").skip(1) {
                let signature = method.split('{').next().unwrap();
                assert!(!signature.contains("-> &mut"), "{path}: fn {signature}");
            }
        }
    }
}
