//! What a large input costs: how often it moves, and the memory of the programs that move it.
//!
//! docs/contributors/performance.md gives the method.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::time::Instant;

use allot_tests::{Cluster, Memory, Process};
use anyhow::{Context, Result, ensure};

const AGENTS: usize = 2;
const TASKS: usize = 100;
const MB: u64 = 1_000_000;
const SIZES: [u64; 2] = [20 * MB, 200 * MB];
/// How much more memory a program may need for the larger input.
const GROWTH_MIB: f64 = 16.0;
const PROGRAMS: [&str; 4] = ["master", "agent", "supervisor", "client"];

fn write_input(path: &Path, size: u64) -> Result<()> {
    let mut file = File::create(path)?;
    let mut block = vec![0; MB as usize];
    for _ in 0..size / MB {
        fastrand::fill(&mut block);
        file.write_all(&block)?;
    }
    Ok(())
}

/// The bytes that a process has read from files.
fn bytes_read(pid: u32) -> Result<u64> {
    let text = fs::read_to_string(format!("/proc/{pid}/io"))?;
    Ok(text.lines().find_map(|line| line.strip_prefix("rchar: ")).context("no rchar")?.parse()?)
}

fn bytes_in(dir: &Path) -> u64 {
    let size = |entry: fs::DirEntry| match entry.metadata() {
        Ok(found) if found.is_dir() => bytes_in(&entry.path()),
        found => found.map_or(0, |it| it.len()),
    };
    fs::read_dir(dir).into_iter().flatten().flatten().map(size).sum()
}

/// Waits for the client to succeed, and gives its peak memory.
fn watch(client: Process) -> f64 {
    let mut peak = 0.0;
    while client.is_running() {
        peak = Memory::Peak.mib(client.pid()).unwrap_or(peak);
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
    client.wait().success();
    peak
}

fn highest_peak(pids: impl IntoIterator<Item = u32>) -> Result<f64> {
    pids.into_iter().try_fold(0.0, |most, pid| Ok(Memory::Peak.mib(pid)?.max(most)))
}

/// Runs the tasks on a new cluster, and gives the peak memory of each of [`PROGRAMS`].
fn measure(size: u64) -> Result<[f64; 4]> {
    let mut cluster = Cluster::with_master(&[]);
    (0..AGENTS).for_each(|_| _ = cluster.add_agent(&["--resources", "cpus:2;mem:4GiB"]));
    write_input(&cluster.scratch().join("input"), size)?;
    let check = format!("[ $(wc -c < input) -eq {size} ]");
    let flags = format!("run -n {TASKS} --cpus 1 --file input -- sh -c");
    let start = Instant::now();
    let client = watch(cluster.spawn(flags.split(' ').chain([&*check])));
    let seconds = start.elapsed().as_secs_f64();

    let agents = || cluster.agents.iter().map(|agent| &agent.daemon);
    let count = |log: String| log.matches("of content from the master").count();
    let fetches = Vec::from_iter(agents().map(|agent| count(agent.log())));
    let read = bytes_read(cluster.master.pid()).map_or("?".into(), |it| (it / MB).to_string());
    let left = || agents().map(|it| bytes_in(&it.data_dir().join("sandboxes"))).sum::<u64>();
    cluster.wait_until("the sandboxes hold no input", || left() < size);
    println!(
        "{TASKS} tasks with {} MB ran in {seconds:.1} s; fetches by each agent: {fetches:?}; the \
         master read {read} MB; the sandboxes keep {} bytes",
        size / MB,
        left()
    );
    ensure!(fetches == [1; AGENTS], "each agent must fetch the input once");

    let is_supervisor = |pid: &u32| {
        fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|it| it.starts_with(b"allot-supervisor"))
    };
    Ok([
        Memory::Peak.mib(cluster.master.pid())?,
        highest_peak(agents().map(|agent| agent.pid()))?,
        highest_peak(cluster.processes().into_iter().filter(is_supervisor))?,
        client,
    ])
}

fn main() -> Result<()> {
    // `cargo test --all-targets` runs this too, without the flag.
    if !std::env::args().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let small = measure(SIZES[0])?;
    let large = measure(SIZES[1])?;
    let peaks = || PROGRAMS.into_iter().zip(small.into_iter().zip(large));
    for (program, (small, large)) in peaks() {
        println!("{program:10} peak memory: {small:6.1} MiB, and {large:6.1} MiB for the larger");
    }
    for (program, (small, large)) in peaks() {
        ensure!(large - small <= GROWTH_MIB, "the {program}'s memory grows with the input");
    }
    Ok(())
}
