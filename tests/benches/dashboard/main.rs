//! The dashboard of a large cluster: how long each page takes, and what its followers cost.
//!
//! `cargo bench --workspace --bench dashboard [-- AGENTS TASKS]`.
//! docs/contributors/performance.md gives the method.

mod fleet;

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::{Duration, Instant};

use allot_sdk::{Demand, Framework};
use allot_tests::{Cluster, cpu_seconds};
use anyhow::{Result, bail, ensure};

use self::fleet::{Fleet, TOO_MANY_CPUS};

const ROUNDS: usize = 3;
const DEMANDS: usize = 50;
const JOBS: usize = 20;
const FOLLOWERS: u32 = 20;
/// That of the dashboard's script.
const POLL: Duration = Duration::from_millis(1500);
const POLLS: u32 = 20;

/// Each page with a text that it must have. Those in one group share no large snapshot.
const PAGES: [&[(&str, &str)]; 4] = [
    &[
        ("", "asker"),
        ("agents", "node-0"),
        ("tasks", "service-"),
        ("frameworks", "service-"),
        ("jobs", "job-0"),
    ],
    &[
        ("waiting", "asker"),
        ("agents?sort=load", "node-"),
        ("tasks?q=nowhere", "No task"),
        ("roles", "team-0"),
        ("events", "node-"),
    ],
    &[
        ("frameworks/asker", "waiting for"),
        ("agents?q=rack%3Dr0", "node-0"),
        ("tasks?role=team-3&page=20", "service-"),
        ("events?q=nowhere", "No event"),
        ("jobs/job-0", "Schedule"),
    ],
    &[
        ("roles/askers", "asker"),
        ("agents/node-0", "service-0"),
        ("tasks/service-0.0123456789ab.0", "stdout"),
    ],
];

/// The time to the last byte, and how many there were.
fn fetch(
    client: &ureq::Agent,
    master: &str,
    (page, text): (&str, &str),
) -> Result<(Duration, usize)> {
    let began = Instant::now();
    let body =
        client.get(format!("http://{master}/ui/{page}")).call()?.body_mut().read_to_string()?;
    let took = began.elapsed();
    ensure!(body.contains(text), "/ui/{page} lacks {text:?}");
    Ok((took, body.len()))
}

fn client() -> ureq::Agent {
    ureq::Agent::config_builder().proxy(None).build().into()
}

/// The part of a core that the process uses during `work`.
fn cores(pid: u32, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let seconds = || cpu_seconds(pid);
    let (began, before) = (Instant::now(), seconds()?);
    work()?;
    Ok((seconds()? - before) / began.elapsed().as_secs_f64())
}

fn follow(master: &str) -> Result<()> {
    let follower = |number: u32| {
        let client = client();
        sleep(POLL * number / FOLLOWERS);
        (0..POLLS).try_for_each(|_| fetch(&client, master, PAGES[0][0]).map(|_| sleep(POLL)))
    };
    std::thread::scope(|scope| {
        let all: Vec<_> =
            (0..FOLLOWERS).map(|number| scope.spawn(move || follower(number))).collect();
        all.into_iter().try_for_each(|it| it.join().expect("a follower does not panic"))
    })
}

/// A framework whose demands fit the largest agents, and none as they are.
async fn ask(master: &str) -> Result<Framework> {
    let framework = Framework::builder("asker").role("askers").connect(master).await?;
    for number in 0..DEMANDS {
        let shape = format!("cpus:{TOO_MANY_CPUS};mem:{}MiB", number + 1).parse()?;
        framework.declare(Demand::new(format!("d{number}").parse()?, shape, 10))?;
    }
    Ok(framework)
}

fn main() -> Result<()> {
    let sizes: Vec<u64> = std::env::args().filter_map(|word| word.parse().ok()).collect();
    let fleet = match sizes[..] {
        [] => Fleet { agents: 10_000, tasks: 100_000 },
        [agents, tasks] if agents > 0 && tasks >= 2 * agents => Fleet { agents, tasks },
        _ => bail!("give a number of agents and at least twice as many tasks, or neither"),
    };
    // The search for victims is the core's own work, which has its own benchmark.
    let mut cluster = Cluster::with_master(&[
        "--agent-timeout",
        "10m",
        "--lost-after",
        "1h",
        "--revocation",
        "off",
    ]);
    cluster.kill_master();
    std::fs::remove_dir_all(cluster.master.data_dir())?;
    fleet.store(cluster.master.data_dir())?;
    cluster.restart_master();
    let (master, runtime) = (cluster.address(), tokio::runtime::Runtime::new()?);
    runtime.block_on(fleet.connect(&master))?;
    let _asker = runtime.block_on(ask(&master))?;
    let file = cluster.scratch().join("job.toml");
    for number in 0..JOBS {
        std::fs::write(
            &file,
            format!(
                "name = 'job-{number}'\nkind = 'cron'\nschedule = '0 0 29 2 *'\ncommand = 'true'\n"
            ),
        )?;
        cluster.allot(["job".as_ref(), "run".as_ref(), file.as_os_str()]).success();
    }
    let status = cluster.json(["status"]);
    ensure!(status["live_tasks"] == fleet.tasks, "the master has lost tasks: {status}");
    println!("{} agents and {} tasks at http://{master}/ui/", fleet.agents, fleet.tasks);

    // Longer than anything is kept.
    let staleness = Duration::from_millis(1000 + fleet.agents.max(fleet.tasks / 20));
    let (client, mut times) = (client(), BTreeMap::<_, [Vec<_>; 2]>::new());
    for group in PAGES.iter().cycle().take(ROUNDS * PAGES.len()) {
        sleep(staleness);
        for &page in *group {
            for times in times.entry(page.0).or_default() {
                times.push(fetch(&client, &master, page)?);
            }
        }
    }
    println!("{:36} {:>10} {:>10} {:>10} {:>8}", "page", "first", "slowest", "again", "KiB");
    for (page, [mut first, mut again]) in times {
        first.sort();
        again.sort();
        let ((median, bytes), slowest, again) =
            (first[ROUNDS / 2], first[ROUNDS - 1].0, again[ROUNDS / 2].0);
        println!(
            "/ui/{page:32} {median:>10.1?} {slowest:>10.1?} {again:>10.1?} {:>8}",
            bytes / 1024
        );
    }

    let rest = || {
        sleep(POLL * POLLS);
        Ok(())
    };
    let (alone, followed) =
        (cores(cluster.master.pid(), rest)?, cores(cluster.master.pid(), || follow(&master))?);
    println!(
        "the master uses {:.1}% of a core alone, and {:.1}% with {FOLLOWERS} followers: {:+.1}",
        100.0 * alone,
        100.0 * followed,
        100.0 * (followed - alone)
    );
    Ok(())
}
