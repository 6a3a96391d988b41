//! Finds the programs under test, and makes sure that they are fresh.
//!
//! Cargo builds no other package's binaries for a test, so the harness asks it to, once. On a
//! machine without cargo, `ALLOT_TEST_PROGRAMS` names a directory that holds them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use anyhow::{Context, ensure};

static PROGRAMS: LazyLock<anyhow::Result<BTreeMap<String, PathBuf>>> = LazyLock::new(build);

/// The path of a binary or an example of this workspace, in the profile of the running test.
pub fn binary(name: &str) -> PathBuf {
    if let Some(dir) = std::env::var_os("ALLOT_TEST_PROGRAMS") {
        return Path::new(&dir).join(name);
    }
    let programs = PROGRAMS.as_ref().unwrap_or_else(|error| panic!("{error:#}"));
    programs.get(name).cloned().unwrap_or_else(|| panic!("no {name} among {:?}", programs.keys()))
}

fn build() -> anyhow::Result<BTreeMap<String, PathBuf>> {
    // Tests and benchmarks run from TARGET/PROFILE/deps.
    let this = std::env::current_exe()?;
    let profile_dir = this.ancestors().nth(2).context("the test is outside a target directory")?;
    let target_dir = profile_dir.parent().context("the test is outside a target directory")?;
    let profile = match profile_dir.file_name().and_then(|name| name.to_str()) {
        Some("debug") | None => "dev",
        // Benchmarks share this directory, and must measure fully optimised programs.
        Some("release") => "bench",
        Some(other) => other,
    };

    // Features are resolved over the packages that are named, and examples bring in their
    // dev-dependencies. This selection therefore shares every library with `test --workspace`.
    let mut cargo = Command::new(env!("CARGO"));
    cargo
        .current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(".."))
        .args(["build", "--workspace", "--bins", "--examples", "--profile", profile])
        .args(["--message-format=json-render-diagnostics", "--target-dir"])
        .arg(target_dir);
    // Build scripts that watch these would see them change, and run again.
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(&name);
        }
    }
    let output = cargo.output().context("cannot run cargo")?;
    let diagnostics = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "cannot build the programs under test:\n{diagnostics}");

    let artifact = |line: &str| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        Some((message["target"]["name"].as_str()?.into(), message["executable"].as_str()?.into()))
    };
    Ok(String::from_utf8_lossy(&output.stdout).lines().filter_map(artifact).collect())
}
