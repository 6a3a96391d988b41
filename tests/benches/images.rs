//! What an image costs: starts with and without one, beside runc's, and the time to unpack a layer.
//!
//! It needs root and `.ci/image-tools`. docs/contributors/performance.md gives the method.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use allot_sdk::{Credentials, Event, Framework, Operator, Outcome, Task};
use allot_tests::images::{Compression, Image, Layer, Registry, tool};
use allot_tests::{Secured, within_deadline};
use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, unshare};
use rustix::mount::{MountPropagationFlags, mount_change};
use serde_json::{Value, json};

const ROUNDS: usize = 5;
const BURST: usize = 2000;
const RUNC_STARTS: usize = 100;
const LAYER_BYTES: usize = 200_000_000;
const WRITE: [&str; 3] = ["/bin/sh", "-c", ": > /tmp/file"];

/// The starts in a second, and the whole machine's CPU time for each in milliseconds.
#[derive(Clone, Copy)]
struct Cost {
    rate: f64,
    cpu: f64,
}

/// The time that the machine's cores have been busy, including the kernel's threads.
fn busy_millis() -> Result<f64> {
    let stat = fs::read_to_string("/proc/stat")?;
    let ticks = stat.split_whitespace().skip(1).take(7).map(str::parse::<f64>);
    let [user, nice, system, _idle, _waiting, irq, soft_irq] =
        ticks.collect::<Result<Vec<_>, _>>()?[..]
    else {
        anyhow::bail!("cannot read /proc/stat")
    };
    Ok((user + nice + system + irq + soft_irq) * 10.0)
}

async fn cost_of(count: usize, work: impl Future<Output = Result<()>>) -> Result<Cost> {
    let busy = busy_millis()?;
    let start = Instant::now();
    work.await?;
    let rate = count as f64 / start.elapsed().as_secs_f64();
    // What is removed in the background counts too.
    std::thread::sleep(std::time::Duration::from_millis(500));
    Ok(Cost { rate, cpu: (busy_millis()? - busy) / count as f64 })
}

async fn run(framework: &mut Framework, count: usize, task: &Task) -> Result<()> {
    (0..count).for_each(|_| drop(framework.submit(task.clone())));
    let mut ended = 0;
    while ended < count {
        let event = within_deadline("an event", framework.wait_for_event()).await?;
        if let Event::TaskEnded { status, .. } = event {
            ensure!(status.state.outcome() == Some(Outcome::Finished), "{}", status.message);
            ended += 1;
        }
    }
    Ok(())
}

/// An OCI bundle of the image that, like Allot's tasks, has cgroups and the host's network.
fn make_bundle(image: &Image, dir: &Path) -> Result<PathBuf> {
    image.write_archive(&dir.join("image.tar"));
    tar::Archive::new(fs::File::open(dir.join("image.tar"))?).unpack(dir.join("layout"))?;
    let unpack = ["unpack", "--image", "layout:latest", "bundle"];
    ensure!(Command::new(tool("umoci")).args(unpack).current_dir(dir).status()?.success());
    let path = dir.join("bundle/config.json");
    let mut config: Value = serde_json::from_slice(&fs::read(&path)?)?;
    config["process"]["terminal"] = false.into();
    config["process"]["args"] = json!(["/bin/true"]);
    let namespaces = config["linux"]["namespaces"].as_array_mut().context("no namespaces")?;
    namespaces.retain(|namespace| namespace["type"] != "network");
    fs::write(path, config.to_string())?;
    Ok(dir.join("bundle"))
}

/// Two at a time. A relative name puts each cgroup beneath this process's own.
fn run_runc(bundle: &Path) -> Result<()> {
    // Not the wrapper in bin/, whose shell would count as runc's time.
    let runc = tool("runc").with_file_name("../root/usr/sbin/runc");
    let half = |side: &str| {
        (0..RUNC_STARTS / 2).try_for_each(|_| {
            let name = format!("allot-bench-{}-{side}", std::process::id());
            let mut command = Command::new(&runc);
            command.args(["--root", "state", "run", &name]).current_dir(bundle);
            ensure!(command.status()?.success(), "runc failed");
            Ok(())
        })
    };
    std::thread::scope(|scope| {
        let other = scope.spawn(|| half("a"));
        half("b").and(other.join().expect("it does not panic"))
    })
}

async fn measure_starts(
    framework: &mut Framework,
    operator: &Operator,
    registry: &Registry,
    dir: &Path,
) -> Result<()> {
    let image = Image::new().layer(Layer::new().programs(["true", "sh"]).directory("tmp", 0o1777));
    let reference = registry.push("small:1", &image);
    let bundle = make_bundle(&image, dir)?;
    let small = "cpus:0.05;mem:32MiB".parse::<allot_sdk::Resources>()?;
    let task = |argv: &[&str]| Task::command(argv.iter().copied()).resources(small.clone());
    let in_image = |argv| operator.pin_image(task(argv).image(&*reference));
    let cases = [
        ("true", task(&["/bin/true"])),
        ("true, in an image", in_image(&["/bin/true"]).await?),
        ("a write to /tmp", task(&WRITE)),
        ("a write to /tmp, in an image", in_image(&WRITE).await?),
    ];
    for (_, task) in &cases {
        run(framework, 100, task).await?;
    }
    let mut costs = vec![Vec::new(); cases.len() + 1];
    for _ in 0..ROUNDS {
        for (index, (_, task)) in cases.iter().enumerate() {
            costs[index].push(cost_of(BURST, run(framework, BURST, task)).await?);
        }
        costs[cases.len()].push(cost_of(RUNC_STARTS, async { run_runc(&bundle) }).await?);
    }
    let median = |costs: &[Cost], part: fn(&Cost) -> f64| {
        let mut values = Vec::from_iter(costs.iter().map(part));
        values.sort_by(f64::total_cmp);
        values[ROUNDS / 2]
    };
    let runc = median(&costs[cases.len()], |it| it.cpu);
    for (name, costs) in cases.iter().map(|it| it.0).chain(["true, in runc"]).zip(&costs) {
        let rate = median(costs, |it| it.rate);
        let cpu = median(costs, |it| it.cpu);
        println!(
            "{name:30} {rate:5.0} starts/s {cpu:6.2} ms of CPU, {:3.0} % of runc's",
            100.0 * cpu / runc
        );
    }
    Ok(())
}

/// The machine's own files, which compress as a real image's do.
fn large_layer() -> Result<Vec<u8>> {
    let mut layer = Layer::new().programs(["true"]);
    let mut bytes = 0;
    let mut files = 0;
    let mut unseen = vec![PathBuf::from("/usr")];
    while let Some(path) = unseen.pop().filter(|_| bytes < LAYER_BYTES) {
        let kind = fs::symlink_metadata(&path)?.file_type();
        if kind.is_dir() {
            unseen.extend(fs::read_dir(path)?.flatten().map(|entry| entry.path()));
        } else if kind.is_file() {
            let content = fs::read(&path)?;
            bytes += content.len();
            files += 1;
            layer = layer.file(&format!("copy{}", path.display()), content);
        }
    }
    println!("the layer has {files} files and {} MB", bytes / 1_000_000);
    Ok(layer.into_tar())
}

async fn measure_unpacking(
    framework: &mut Framework,
    registry: &Registry,
    agent: u32,
) -> Result<()> {
    let tar = large_layer()?;
    let peak = || -> Result<String> {
        let status = fs::read_to_string(format!("/proc/{agent}/status"))?;
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
        Ok(line.context("no VmHWM")?.trim().into())
    };
    println!("the agent's peak memory so far is {}", peak()?);
    for (name, compression) in [("gzip", Compression::Gzip), ("zstd", Compression::Zstd)] {
        // A different first layer, so that nothing is cached.
        let image = Image::new().layer(Layer::new().file(name, "")).tar_layer(&tar, compression);
        let task = Task::command(["/bin/true"]).image(registry.push(&format!("{name}:1"), &image));
        let start = Instant::now();
        run(framework, 1, &task).await?;
        let seconds = start.elapsed().as_secs_f64();
        println!(
            "{name}: pulled, unpacked, synced and run in {seconds:.2} s; peak memory {}",
            peak()?
        );
    }
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn measure() -> Result<()> {
    let mut cluster = Secured::start(1);
    cluster.masters[0].flags.retain(|flag| flag != "--log-level" && flag != "debug");
    cluster.restart_master(0);
    let flags =
        ["--isolation", "cgroups", "--resources", "cpus:4;mem:64GiB", "--log-level", "info"];
    cluster.add_agent(&cluster.token("agents --kind agent"), &flags);
    let token = cluster.token("alice --kind framework").parse()?;
    let credentials = Credentials::none().with_token(token);
    let operator = Operator::connect_with(&cluster.addresses[0], credentials.clone()).await?;
    let builder = Framework::builder("bench").credentials(credentials);
    let mut framework = builder.connect(&cluster.addresses[0]).await?;
    let registry = Registry::start();
    measure_unpacking(&mut framework, &registry, cluster.agents[0].daemon.process().pid()).await?;
    measure_starts(&mut framework, &operator, &registry, &cluster.scratch()).await
}

fn main() -> Result<()> {
    // `cargo test --all-targets` runs this too, without the flag.
    if !std::env::args().any(|argument| argument == "--bench") {
        return Ok(());
    }
    ensure!(allot_tests::is_root(), "this benchmark needs root");
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    measure()
}
