//! `allot principal shut-out` and `allot agent shut-out`.

use std::time::Duration;

use allot_model::display::counted;
use allot_sdk::{Operator, Principal, api};
use anyhow::ensure;

use super::output;
use crate::daemon::values::{Span, span_or_zero};

/// Short, because the jobs' names are only for the report and must not delay the shut-out.
const JOB_LIST_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(clap::Subcommand)]
pub enum PrincipalOperation {
    /// Revoke a principal's tokens, remove its jobs and frameworks, and kill their tasks
    #[command(after_help = "Examples:\n  allot principal shut-out alice")]
    ShutOut {
        /// As `allot token list` shows it
        principal: Principal,
        /// The longest grace period that its tasks get between SIGTERM and SIGKILL
        #[arg(long, value_name = "DURATION", default_value = "30s", allow_hyphen_values = true)]
        #[arg(value_parser = span_or_zero)]
        grace: Span,
    },
}

/// A line such as `revoked 2 tokens: a, b`, or `None` if there are no names.
fn list_line(verb: &str, noun: &str, names: &[String]) -> Option<String> {
    let count = counted(names.len(), noun);
    (!names.is_empty()).then(|| format!("{verb} {count}: {}", names.join(", ")))
}

fn print(lines: impl IntoIterator<Item = Option<String>>) -> anyhow::Result<()> {
    output::escaped_lines(lines.into_iter().flatten())
}

pub async fn operate(operator: &Operator, operation: PrincipalOperation) -> anyhow::Result<()> {
    let PrincipalOperation::ShutOut { principal, grace } = operation;
    let jobs = tokio::time::timeout(JOB_LIST_TIMEOUT, operator.jobs()).await;
    let mut jobs = jobs.ok().and_then(Result::ok).unwrap_or_default();
    jobs.retain(|job| job.owner == principal.as_str());

    let api::ShutOutPrincipalResponse {
        revoked_token_ids,
        mut framework_names,
        live_tasks,
        joined_agents,
        ..
    } = operator.shut_out_principal(&principal, grace.0).await?;
    framework_names.retain(|name| jobs.iter().all(|job| job.framework != *name));
    let jobs: Vec<_> = jobs.into_iter().map(|job| job.name).collect();
    let ended = [
        list_line("revoked", "token", &revoked_token_ids),
        list_line("removed", "job", &jobs),
        list_line("tore down", "framework", &framework_names),
        (live_tasks != 0).then(|| format!("killing {}", counted(live_tasks, "task"))),
    ];
    let already = if ended.iter().all(Option::is_none) { "; nothing was left to end" } else { "" };
    let agents = (joined_agents != 0).then(|| {
        format!(
            "kept {} that joined with its tokens; see `allot token list --agents` and `allot \
             agent shut-out`",
            counted(joined_agents, "agent")
        )
    });
    print(ended.into_iter().chain([agents, Some(format!("{principal} is shut out{already}"))]))
}

pub async fn agents(
    operator: &Operator,
    names: &[String],
    keep_join_tokens: bool,
    reason: &str,
) -> anyhow::Result<()> {
    let done = operator.shut_out_agents(names, keep_join_tokens, reason).await?;
    let agents: Vec<_> =
        done.agents.iter().map(|it| format!("{} ({})", it.hostname, it.id)).collect();
    let valid = list_line("a machine can still join with", "token", &done.valid_token_ids);
    print([
        list_line("shut out", "agent", &agents),
        (done.lost_tasks != 0).then(|| format!("lost {}", counted(done.lost_tasks, "task"))),
        list_line("revoked", "join token", &done.revoked_token_ids),
        valid.or_else(|| Some("no machine can join until you create a join token".into())),
    ])?;
    ensure!(
        done.agents_needing_join_token == 0,
        "the machine can join again under a new id: its join token is left valid for {} with no \
         credential of their own; upgrade those and repeat this, or revoke the token to cut them off",
        counted(done.agents_needing_join_token, "other agent")
    );
    Ok(())
}
