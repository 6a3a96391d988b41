//! A master whose every sync is slow: the time from a decline to the next offer, among launches.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use allot_master::{Config, Master};
use allot_sdk::{Demand, Event, Framework};
use allot_store::{Batch, Sink, Store};
use allot_tests::{ReservedPort, Site, within_deadline};
use anyhow::{Result, ensure};

use crate::stage::{FRAMEWORKS, Stage, hear, task, until};

/// The first argument of this program when it is to be the master.
pub const AS_MASTER: &str = "slow-master";
const SYNC: Duration = Duration::from_millis(100);
const LAUNCHES_PER_SECOND: u32 = 1000;
const DECLINES: usize = 2000;
const BETWEEN_DECLINES: Duration = Duration::from_millis(5);

struct SlowDisk(Arc<Store>);

impl Sink for SlowDisk {
    fn commit(&mut self, batch: Batch) -> Result<(), allot_store::Error> {
        std::thread::sleep(SYNC);
        self.0.commit(batch)
    }
}

pub async fn serve(data_dir: &Path, address: &str) -> Result<()> {
    let mut config = Config::new(data_dir);
    config.listen = address.parse()?;
    let mut master = Master::start_with_sink(config, SlowDisk).await?;
    println!("listening");
    Err(master.failed().await.into())
}

/// Submits this framework's part of the launches, for ever.
async fn launch_steadily(mut framework: Framework) -> Result<Framework> {
    let (task, period) = (task("/bin/true")?, Duration::from_secs(FRAMEWORKS as u64));
    let period = period / LAUNCHES_PER_SECOND;
    // Frameworks do not keep in step.
    tokio::time::sleep(period.mul_f64(fastrand::f64())).await;
    let mut due = tokio::time::interval(period);
    loop {
        tokio::select! {
            _ = due.tick() => drop(framework.submit(task.clone())),
            heard = hear(&mut framework, |_| false) => heard?,
        }
    }
}

/// Sorted.
async fn times_to_the_next_offer(master: &str) -> Result<Vec<Duration>> {
    let mut framework = Framework::builder("decliner").role("decliners").connect(master).await?;
    framework.declare(Demand::new("one".parse()?, "cpus:1;mem:1GiB".parse()?, 1))?;
    let (mut times, mut declined) = (Vec::new(), None::<Instant>);
    while times.len() < DECLINES {
        if let Event::Offer(offer) = within_deadline("an offer", framework.wait_for_event()).await?
        {
            times.extend(declined.map(|at| at.elapsed()));
            tokio::time::sleep(BETWEEN_DECLINES).await;
            declined = Some(Instant::now());
            offer.decline();
        }
    }
    times.sort();
    Ok(times)
}

pub async fn measure(agents: usize) -> Result<()> {
    let (site, port) = (Site::new(), ReservedPort::reserve());
    let address = port.address().to_string();
    let mut command = std::process::Command::new(std::env::current_exe()?);
    let master = site.start(command.arg(AS_MASTER).arg(site.root().join("master")).arg(&address));
    master.wait_for_output("listening");
    let mut stage = Stage::connect(&address, agents).await?;
    let launched = stage.agents.tally.clone();
    let launched = || launched.launched.load(Relaxed);

    let mut working = stage.spread(launch_steadily);
    until("tasks are launched", || launched() >= LAUNCHES_PER_SECOND as usize).await?;
    let (began, before) = (Instant::now(), launched());
    let times = times_to_the_next_offer(&address).await?;
    let rate = (launched() - before) as f64 / began.elapsed().as_secs_f64();
    ensure!(working.try_join_next().is_none(), "a framework has stopped launching");

    println!("syncs of {SYNC:?} on {agents} agents, among {rate:.0} launches a second");
    for (name, percent) in [("median", 50), ("p99", 99), ("longest", 100)] {
        let millis = times[(times.len() * percent).div_ceil(100) - 1].as_secs_f64() * 1000.0;
        println!("decline to offer, {name:8} {millis:8.1} ms");
    }
    Ok(())
}
