//! A run's image: pins its tag before the first task, and shows how the agents' pulls are going.

use std::time::Duration;

use allot_model::FrameworkId;
use allot_model::display::counted;
use allot_sdk::{Operator, api};
use tokio::time::{Instant, sleep};

use super::console::Console;
use super::spec::RunSpec;
use crate::failure::escaped;
use crate::target::Target;

const FIRST_POLL: Duration = Duration::from_secs(1);
/// The pause doubles up to this while nothing is pulled, or while a tag cannot be resolved.
const LONGEST_POLL: Duration = Duration::from_secs(15);
/// The pause between two lines of progress grows up to this, so that a long pull fills no screen.
const LONGEST_SILENCE: Duration = Duration::from_secs(15);

/// Sets the digest of the run's image. It waits for an agent, and for a registry's rate limit.
pub async fn pin(target: &Target, spec: &mut RunSpec) -> anyhow::Result<()> {
    let Some(request) = spec.template().resolve_request() else { return Ok(()) };
    let operator = target.operator().await?;
    let mut told = String::new();
    let mut pause = FIRST_POLL;
    loop {
        let api::ResolveImageResponse { digest, waiting } =
            operator.resolve_image(&request).await?;
        if let Some(image) = spec.task.template.image.as_mut().filter(|_| !digest.is_empty()) {
            image.digest = Some(digest);
            return Ok(());
        }
        if waiting != told {
            crate::client::output::note(escaped(&format!("allot: waiting: {waiting}")))?;
            told = waiting;
        }
        sleep(pause).await;
        pause = LONGEST_POLL.min(pause * 2);
    }
}

/// Runs until it is dropped.
pub async fn show_pulls(operator: Operator, framework: FrameworkId, console: Console) {
    let mut pause = FIRST_POLL;
    let mut silence = FIRST_POLL;
    let mut told = (String::new(), Instant::now());
    loop {
        sleep(pause).await;
        // The event loop reports an unreachable master.
        let pulls = operator.pulls(framework.as_str(), "").await.unwrap_or_default();
        let Some(line) = describe_pulls(&pulls) else {
            pause = LONGEST_POLL.min(pause * 2);
            continue;
        };
        pause = FIRST_POLL;
        if line != told.0 && told.1.elapsed() >= silence {
            console.note(&line);
            told = (line, Instant::now());
            silence = LONGEST_SILENCE.min(silence * 3 / 2);
        }
    }
}

/// Such as `n1 is pulling redis:7: 12MiB of 40MiB (and 2 other pulls)`.
pub fn describe_pulls(pulls: &[api::PullView]) -> Option<String> {
    let (first, others) = pulls.split_first()?;
    let mut line = format!("{} is {}", first.hostname, first.progress);
    if !others.is_empty() {
        line += &format!(" (and {})", counted(others.len() as u64, "other pull"));
    }
    Some(line)
}
