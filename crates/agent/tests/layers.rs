//! Each top-level module of the agent uses only those below it.

use std::fs;
use std::path::{Path, PathBuf};

const LOWEST_FIRST: [&str; 6] = ["host", "sandbox", "image", "runtime", "tasks", "daemon"];

fn files(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

#[test]
fn no_module_uses_one_above_it() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    for (index, layer) in LOWEST_FIRST.iter().enumerate() {
        for file in files(&source.join(layer)) {
            let text = fs::read_to_string(&file).unwrap();
            for above in &LOWEST_FIRST[index + 1..] {
                assert!(!text.contains(&format!("crate::{above}")), "{file:?} uses {above}");
            }
        }
    }
}

#[test]
fn the_task_table_touches_no_clock_socket_or_file() {
    let impure =
        ["crate::host", "crate::sandbox", "crate::image", "crate::runtime", "allot_store", "tokio"];
    let impure_std = ["std::fs", "std::io", "std::net", "std::env", "SystemTime", "Instant"];
    for file in files(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src/tasks")) {
        let text = fs::read_to_string(&file).unwrap();
        for name in impure.iter().chain(&impure_std) {
            assert!(!text.contains(name), "{file:?} uses {name}");
        }
    }
}
