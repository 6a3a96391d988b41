//! What `allot dev --demo` runs: a few teams that compete for the cluster, with tasks that sleep.

use std::convert::Infallible;
use std::time::Duration;

use allot_master::Settings;
use allot_sdk::api::job_spec::Kind;
use allot_sdk::{Credentials, Event, Framework, Operator, Resources, RoleUpdate, Task, api};
use tokio::time::{Instant, sleep, timeout_at};

pub const AGENTS: u16 = 8;
pub const RACKS: u16 = 2;
pub const RESOURCES: &str = "cpus:8;mem:24GiB;disk:200GiB";

/// Prints a line every three seconds, `$1` times, and exits with `$2`.
const WORK: &str = r#"for step in $(seq "$1"); do echo "$(date +%T) step $step of $1"; sleep 3; done
[ "$2" = 0 ] || echo "error: the input is cut short" >&2; exit "$2""#;
const SERVE: &str = r#"echo "release $RELEASE has started"
while sleep 3; do echo "$(date +%T) GET /checkout 200"; done"#;
/// Fails for one index in eleven.
const SWEEP: &str = r#"echo "seed $ALLOT_TASK_INDEX" | tee result.txt; sleep 5
[ $((ALLOT_TASK_INDEX % 11)) != 7 ] || { echo "error: the loss has diverged" >&2; exit 1; }"#;
const RELEASE_INTERVAL: Duration = Duration::from_secs(90);

/// A framework that keeps some tasks running or waiting.
struct Team {
    name: &'static str,
    role: &'static str,
    shape: &'static str,
    /// How many tasks it wants in each half minute. The list repeats.
    wanted_tasks: &'static [usize],
    /// The least number of steps in one of its tasks.
    steps: usize,
}

const TEAMS: [Team; 3] = [
    Team {
        name: "etl",
        role: "analytics",
        shape: "cpus:1;mem:4GiB;disk:10GiB",
        wanted_tasks: &[40, 40, 24, 8, 8, 30],
        steps: 8,
    },
    Team {
        name: "training",
        role: "research/vision",
        shape: "cpus:3;mem:6GiB;disk:40GiB",
        wanted_tasks: &[2, 7, 9, 9, 3],
        steps: 12,
    },
    // No agent has this, so one demand always waits.
    Team {
        name: "gpu-sweep",
        role: "research/speech",
        shape: "cpus:2;mem:8GiB;gpus:1",
        wanted_tasks: &[4],
        steps: 1,
    },
];

/// Settings with which revocation happens soon enough to watch.
pub fn settings() -> Settings {
    let mut settings = Settings::default();
    settings.revoke_after = Duration::from_secs(10);
    settings.min_runtime = Duration::from_secs(10);
    settings
}

/// Ends only if something fails.
pub async fn run(masters: &str) -> anyhow::Result<Infallible> {
    let operator = Operator::connect_with(masters, Credentials::none()).await?;
    let role = async |name: &str, weight: &str, guarantee: &str, limit: &str| {
        let mut update = RoleUpdate::default();
        update.weight = Some(weight.parse()?);
        update.guarantee = (!guarantee.is_empty()).then(|| guarantee.parse()).transpose()?;
        update.limit = (!limit.is_empty()).then(|| limit.parse()).transpose()?;
        // The cluster may have been made smaller than the guarantee.
        update.force = true;
        anyhow::Ok(operator.set_role(&name.parse()?, update).await?)
    };
    role("prod", "1", "cpus:12;mem:24GiB", "").await?;
    role("research", "2", "", "").await?;
    role("research/vision", "3", "", "").await?;
    role("media", "0.5", "", "cpus:6").await?;
    let [first, second, third] = TEAMS.each_ref().map(|team| team.run(masters));
    let ended = tokio::try_join!(run_jobs(&operator), idle(masters), first, second, third);
    Ok(ended?.0)
}

fn work(steps: usize, exit_code: u8) -> Vec<String> {
    ["sh", "-c", WORK, "work", &steps.to_string(), &exit_code.to_string()].map(String::from).into()
}

impl Team {
    async fn run(&self, masters: &str) -> anyhow::Result<Infallible> {
        let builder = Framework::builder(self.name).role(self.role);
        let mut framework = builder.credentials(Credentials::none()).connect(masters).await?;
        let shape = self.shape.parse::<Resources>()?;
        let mut open = 0;
        let mut made = 0;
        loop {
            for &wanted in self.wanted_tasks {
                let until = Instant::now() + Duration::from_secs(30);
                loop {
                    while open < wanted {
                        open += 1;
                        made += 1;
                        let task = Task::command(work(
                            self.steps + made * 7 % 11,
                            u8::from(made % 13 == 0),
                        ));
                        framework.submit(
                            task.name(format!("{}-{made}", self.name)).resources(shape.clone()),
                        );
                    }
                    let Ok(event) = timeout_at(until, framework.wait_for_event()).await else {
                        break;
                    };
                    open -= usize::from(matches!(event?, Event::TaskEnded { .. }));
                }
            }
        }
    }
}

/// A framework that holds each open offer for a moment, and then declines it.
async fn idle(masters: &str) -> anyhow::Result<Infallible> {
    let builder = Framework::builder("notebooks").role("analytics").open_offers();
    let mut framework = builder.credentials(Credentials::none()).connect(masters).await?;
    loop {
        if let Event::Offer(offer) = framework.wait_for_event().await? {
            tokio::spawn(async move {
                sleep(Duration::from_secs(4)).await;
                offer.decline_for(Duration::from_secs(10));
            });
        }
    }
}

/// Two batch arrays, a cron job, and a service that is updated again and again.
async fn run_jobs(operator: &Operator) -> anyhow::Result<Infallible> {
    let run = async |name: &str, role: &str, count, shape: &str, command, kind| {
        let resources = Some(shape.parse::<Resources>()?.into());
        let task = Some(api::TaskSpec { command: Some(command), resources, ..Default::default() });
        let name = name.into();
        let role = role.into();
        let kind = Some(kind);
        let spec = Some(api::JobSpec { name, role, count, task, kind, ..Default::default() });
        anyhow::Ok(operator.run_job(&api::RunJobRequest { spec, ..Default::default() }).await?)
    };
    let working = |steps| api::Command { argv: work(steps, 0), ..Default::default() };
    let cron = api::CronSpec { schedule: "* * * * *".into(), ..Default::default() };
    run("thumbnails", "media", 500, "cpus:1;mem:1GiB", working(7), Kind::Batch(Default::default()))
        .await?;
    let argv = ["sh", "-c", SWEEP].map(String::from).into();
    let sweep = api::Command { argv, ..Default::default() };
    run(
        "sweep",
        "research/speech",
        60,
        "cpus:0.5;mem:1GiB",
        sweep,
        Kind::Batch(Default::default()),
    )
    .await?;
    run("report", "analytics", 2, "cpus:0.5;mem:512MiB", working(3), Kind::Cron(cron)).await?;
    let mut release = 0;
    loop {
        release += 1;
        let argv = ["sh", "-c", SERVE].map(String::from).into();
        let env = [("RELEASE".into(), format!("{release}"))].into();
        let command = api::Command { argv, env, ..Default::default() };
        run(
            "storefront",
            "prod/web",
            6,
            "cpus:1.5;mem:2GiB",
            command,
            Kind::Service(Default::default()),
        )
        .await?;
        sleep(RELEASE_INTERVAL).await;
    }
}
