//! Saying why the run's tasks wait.

use std::time::Duration;

use allot_model::FrameworkId;
use allot_sdk::Operator;
use tokio::time::{Instant, sleep};

use super::console::Console;

/// An answer costs the master a look at every agent, so the questions soon thin out.
const FIRST_PAUSE: Duration = Duration::from_millis(400);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);
/// A shorter wait is ordinary queueing.
const WORTH_SAYING: Duration = Duration::from_secs(1);
/// On a busy cluster the summary's numbers change all the time.
const SAY_AT_MOST_EVERY: Duration = Duration::from_secs(10);

/// Runs until it is dropped.
pub async fn explain(operator: Operator, framework: FrameworkId, console: Console) {
    let mut said: Option<(String, bool, Instant)> = None;
    let mut pause = FIRST_PAUSE;
    loop {
        sleep(pause).await;
        pause = (pause * 2).min(LONGEST_PAUSE);
        // A master that is away is reported by the run itself.
        let Ok(answer) = operator.explain(framework.as_str()).await else { continue };
        let Some(why) = answer.demands.into_iter().next() else { continue };
        if why.demand.is_some_and(|demand| why.offered >= demand.count) {
            continue;
        }
        let fits_nowhere = why.suitable_agents == 0;
        let has_waited = Duration::from_millis(why.waited_millis) >= WORTH_SAYING;
        let is_news = said.as_ref().is_none_or(|(summary, fitted_nowhere, when)| {
            *summary != why.summary
                && (fits_nowhere || *fitted_nowhere || when.elapsed() >= SAY_AT_MOST_EVERY)
        });
        if is_news && (fits_nowhere || has_waited) {
            // Even a quiet run must not wait for ever without a word.
            let say = if fits_nowhere { Console::warn } else { Console::note };
            say(&console, &format!("waiting: {}", why.summary));
            said = Some((why.summary, fits_nowhere, Instant::now()));
        }
    }
}
