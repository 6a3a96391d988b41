//! What containment costs: two clusters with credentials take turns, and one has it switched off.
//!
//! It needs root. docs/contributors/performance.md gives the method.

use std::fs;
use std::time::{Duration, Instant};

use allot_sdk::{Credentials, Event, Framework, Outcome, Task, TaskState};
use allot_tests::{Secured, within_deadline};
use anyhow::{Context, Result, bail, ensure};
use nix::sched::{CloneFlags, unshare};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_bind, mount_change};

const ROUNDS: usize = 5;
const BURST: usize = 2000;
const SLEEPERS: usize = 2000;
const QUIET: [&str; 2] = ["--log-level", "info"];
const HOST_MOUNTS: usize = 1000;

struct Side {
    framework: Framework,
    cluster: Secured,
}

impl Side {
    async fn start(containment: &str) -> Result<Self> {
        let mut cluster = Secured::start(1);
        cluster.masters[0].flags.retain(|flag| flag != QUIET[0] && flag != "debug");
        cluster.restart_master(0);
        let flags = [
            "--isolation",
            "cgroups",
            "--containment",
            containment,
            "--resources",
            "cpus:4;mem:64GiB",
        ];
        cluster.add_agent(&cluster.token("agents --kind agent"), &[&flags[..], &QUIET].concat());
        let token = cluster.token("alice --kind framework").parse()?;
        let builder =
            Framework::builder("bench").credentials(Credentials::none().with_token(token));
        let mut side = Self { framework: builder.connect(&cluster.addresses[0]).await?, cluster };
        side.burst(100).await?;
        Ok(side)
    }

    async fn run(&mut self, count: usize, task: Task, state: TaskState) -> Result<()> {
        (0..count).for_each(|_| drop(self.framework.submit(task.clone())));
        let mut seen = 0;
        while seen < count {
            let event = within_deadline("an event", self.framework.wait_for_event()).await?;
            let (Event::TaskUpdated { status, .. } | Event::TaskEnded { status, .. }) = event
            else {
                continue;
            };
            if status.state == state {
                seen += 1;
            } else if status.state.is_ended() {
                bail!("task {} {}: {}", status.task, status.state, status.message);
            }
        }
        Ok(())
    }

    /// In tasks per second.
    async fn burst(&mut self, count: usize) -> Result<f64> {
        let (task, start) = (
            Task::command(["/bin/true"]).resources("cpus:0.05;mem:32MiB".parse()?),
            Instant::now(),
        );
        self.run(count, task, TaskState::Ended(Outcome::Finished)).await?;
        Ok(count as f64 / start.elapsed().as_secs_f64())
    }

    /// Gives what the whole machine needs for each, in KiB.
    async fn add_sleepers(&mut self) -> Result<f64> {
        let before = settled_kib()?;
        let task = Task::command(["/bin/sleep", "3600"]).resources("cpus:0.001;mem:32MiB".parse()?);
        self.run(SLEEPERS, task, TaskState::Running).await?;
        Ok((settled_kib()? - before) / SLEEPERS as f64)
    }

    /// What an idle supervisor holds. A mount namespace lasts only while a descriptor or a process has it.
    fn holdings(&self) -> Result<String> {
        let is_it = |pid: &u32| {
            fs::read(format!("/proc/{pid}/cmdline"))
                .is_ok_and(|it| it.starts_with(b"allot-supervisor"))
        };
        let pid = self.cluster.processes().into_iter().find(is_it).context("no supervisor")?;
        let children =
            || fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap_or_default();
        allot_tests::wait_until("the cell has ended", || children().is_empty());
        settled_kib()?;
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd"))?.count();
        let directories =
            fs::read_dir(self.cluster.agents[0].daemon.data_dir().join("scratch"))?.count();
        let kib = allot_tests::Memory::Proportional.mib(pid)? * 1024.0;
        Ok(format!("{descriptors} descriptors, {directories} scratch directories, {kib:.0} KiB"))
    }
}

/// Memory that is neither free nor a cache, once the kernel has stopped freeing any.
fn settled_kib() -> Result<f64> {
    let used = || -> Result<f64> {
        let text = fs::read_to_string("/proc/meminfo")?;
        let names = ["AnonPages:", "Shmem:", "Slab:", "PageTables:", "VmallocUsed:", "Percpu:"];
        let kib = |name| {
            text.lines().find_map(|it| {
                it.strip_prefix(name)?.trim_end_matches("kB").trim().parse::<f64>().ok()
            })
        };
        names.into_iter().map(kib).sum::<Option<f64>>().context("cannot read /proc/meminfo")
    };
    let mut last = used()?;
    for _ in 0..30 {
        std::thread::sleep(Duration::from_secs(1));
        let before = std::mem::replace(&mut last, used()?);
        if (before - last).abs() < 500.0 {
            break;
        }
    }
    Ok(last)
}

async fn compare_rates(what: &str, sides: &mut [Side; 2]) -> Result<()> {
    let mut rates = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        for (side, rates) in sides.iter_mut().zip(&mut rates) {
            rates.push(side.burst(BURST).await?);
        }
    }
    let [off, on] = rates.map(|mut rates| {
        rates.sort_by(f64::total_cmp);
        rates[ROUNDS / 2]
    });
    println!("{what:42} {off:6.0} off {on:6.0} on {:6.1} %", 100.0 * on / off);
    Ok(())
}

/// With `closed`, the mounts lie in a directory that only root may enter, as Docker's do.
fn add_host_mounts(closed: bool) -> Result<()> {
    mount(
        "none",
        "/mnt",
        "tmpfs",
        MountFlags::empty(),
        if closed { c"mode=700" } else { c"mode=755" },
    )?;
    for number in 0..HOST_MOUNTS {
        let point = format!("/mnt/{number}");
        fs::create_dir(&point)?;
        mount_bind(&point, &point)?;
    }
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn measure(case: &str) -> Result<()> {
    if case != "plain" {
        add_host_mounts(case == "closed")?;
    }
    let mut sides = [Side::start("off").await?, Side::start("required").await?];
    // First, since memory that a burst has freed would hide the growth.
    let (off, on) = (sides[0].add_sleepers().await?, sides[1].add_sleepers().await?);
    println!(
        "{:42} {off:6.0} off {on:6.0} on {:+6.0} KiB",
        format!("{case}: memory for each task"),
        on - off
    );
    compare_rates(&format!("{case}: tasks/s beside {SLEEPERS} live tasks"), &mut sides).await?;
    drop(sides);

    let mut sides = [Side::start("off").await?, Side::start("required").await?];
    let before = sides[1].holdings()?;
    compare_rates(&format!("{case}: tasks/s"), &mut sides).await?;
    println!("{case}: supervisor before: {before}");
    println!("{case}: after {} tasks: {}", ROUNDS * BURST, sides[1].holdings()?);
    Ok(())
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().collect();
    // `cargo test --all-targets` runs this too, without the flag.
    if !arguments.iter().any(|argument| argument == "--bench") {
        return Ok(());
    }
    ensure!(allot_tests::is_root(), "this benchmark needs root");
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    let cases = ["plain", "closed", "open"];
    let chosen: Vec<_> =
        cases.into_iter().filter(|case| arguments.iter().any(|it| it == case)).collect();
    for case in if chosen.is_empty() { &cases[..] } else { &chosen } {
        measure(case)?;
        if *case != "plain" {
            rustix::mount::unmount("/mnt", rustix::mount::UnmountFlags::DETACH)?;
        }
    }
    Ok(())
}
