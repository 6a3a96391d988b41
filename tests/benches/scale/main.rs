//! One master at the size of a large cluster, with emulated agents over real gRPC.
//!
//! `cargo bench --workspace --bench scale [-- [churn] [restart] [slow-disk] [AGENTS [TASKS]]]`.
//! docs/contributors/performance.md gives the method.

mod churn;
mod restart;
mod slow_disk;
mod stage;

use anyhow::{Result, bail, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// As in `allot-master`.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// For frameworks, and for the files of this process.
const SPARE_DESCRIPTORS: usize = 1000;

#[tokio::main]
async fn main() -> Result<()> {
    let words: Vec<String> = std::env::args().skip(1).collect();
    if let [first, data_dir, address] = &words[..]
        && first == slow_disk::AS_MASTER
    {
        return slow_disk::serve(data_dir.as_ref(), address).await;
    }
    // `cargo test --all-targets` runs this too, without the flag.
    if !words.iter().any(|word| word == "--bench") {
        return Ok(());
    }
    let words = words.iter().map(String::as_str).filter(|word| *word != "--bench");
    let (sizes, mut parts): (Vec<_>, Vec<_>) = words.partition(|it| it.parse::<usize>().is_ok());
    let size = |index: usize, default| sizes.get(index).map_or(Ok(default), |it| it.parse());
    let (agents, tasks) = (size(0, 10_000)?, size(1, 1_000_000)?);
    ensure!(agents >= 1000 && tasks >= 1000, "give at least 1000 agents and 1000 tasks");
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    ensure!(most as usize >= agents + SPARE_DESCRIPTORS, "`ulimit -Hn` is too low: {most}");
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;

    if parts.is_empty() {
        parts = vec!["churn", "restart", "slow-disk"];
    }
    for part in parts {
        match part {
            "churn" => churn::measure(agents, tasks).await?,
            "restart" => restart::measure(agents).await?,
            "slow-disk" => slow_disk::measure(agents).await?,
            _ => bail!("no part {part:?}; there are churn, restart and slow-disk"),
        }
        println!();
    }
    Ok(())
}
