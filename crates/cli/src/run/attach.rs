//! `allot attach`: takes over a run whose client was killed or disconnected.

use allot_model::FrameworkName;
use allot_sdk::{RefusalKind, TaskQuery};
use anyhow::{Context, anyhow, bail};

use super::progress::{self, Progress};
use super::{FAILOVER_TIMEOUT, Start, attempt};
use crate::target::TargetFlags;

const AFTER_HELP: &str = "\
Examples:
  allot run -n 1000 --name thumbnails -- ./thumbnail.sh     and then the terminal is lost
  allot attach thumbnails
  allot frameworks                                          lists the runs that had no --name

While a run has no client, its running tasks finish but no new ones start. It is kept for a week
after the last task ends. If the old client is still running, it exits. The last half second of
output may be shown again. Signals and exit codes are the same as for `allot run`.

A task with a terminal is connected to this one. Piped input cannot be continued: a task that needs
more of it fails.";

/// Resume a run whose client was killed, or lost its terminal
#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct AttachArgs {
    /// The run's full name
    name: FrameworkName,
    /// Show only the tasks' output and any problems
    #[arg(short, long)]
    pub(super) quiet: bool,
}

pub async fn take_over(target: &TargetFlags, args: &AttachArgs) -> anyhow::Result<Start> {
    let target = target.resolve()?;
    let name = args.name.as_str();
    let operator = target.operator().await?;
    let frameworks = operator.frameworks().await?.into_iter();
    let mut live = frameworks.filter(|it| it.state() != allot_sdk::api::FrameworkState::Removed);
    let Some(info) = live.find_map(|it| it.info.filter(|info| info.name == name)) else {
        bail!(
            "there is no run named {name}: it has ended, expired after a week without a client or \
             tasks, or never existed; `allot frameworks` lists the runs, and `allot tasks \
             --framework {name}` shows what is known of this one"
        );
    };
    let builder = target.framework(name).failover_timeout(FAILOVER_TIMEOUT);
    let builder = info.roles.iter().fold(builder, |builder, role| builder.role(role));
    let framework = match builder.successor(progress::spec_key()).connect(&target.masters).await {
        Err(error) if error.refusal_kind() == Some(RefusalKind::NotFound) => {
            bail!(
                "{name} is not a run that can be attached to, and is left as it is; `allot \
                 framework teardown {name}` ends it: {error}"
            );
        }
        framework => framework?,
    };
    let note = |key| framework.note(&key).unwrap_or_default();
    let (spec, progress) = Progress::read(note).ok_or_else(|| {
        anyhow!("cannot read the notes of {name}; attach with the release that started it")
    })?;
    let history = (operator.tasks(TaskQuery::default().framework(framework.id().as_str())).await)
        .context("cannot list the run's tasks; they keep running, so attach again")?;
    let history = history.into_iter().filter_map(|task| task.status?.try_into().ok());
    let id_prefix = attempt::new_id_prefix(spec.name());
    let history = Some(history.collect());
    let stdin = super::stdin::Plan::resume(&spec);
    Ok(Start { stdin, operator, framework, spec, progress, id_prefix, history, is_local: false })
}
