//! `allot run --detach`: submits the run as a batch job.

use std::path::Path;

use allot_sdk::{Operator, api};

use super::args::{Args, login_role};
use super::spec::RunSpec;
use crate::client::{job, output};
use crate::target::Target;

/// A name such as `train-3fa9c1`, after the script or else the program.
fn new_name(argv: &[String]) -> String {
    let is_script = |word: &&String| Path::new(word).extension().is_some() && !word.contains(' ');
    let word = argv.iter().take(2).rfind(is_script).or(argv.first());
    let stem = word.and_then(|it| Path::new(it).file_stem()?.to_str()).unwrap_or_default();
    let plain: String =
        stem.chars().filter(|it| it.is_ascii_alphanumeric() || *it == '_').take(40).collect();
    let unique = uuid::Uuid::new_v4().simple().to_string();
    format!("{}-{unique:.6}", if plain.is_empty() { "run" } else { &plain })
}

/// The caller's own job of this name, if it has one. It is refused if it has parts that no flag
/// could give it again.
async fn job_to_replace(operator: &Operator, name: &str) -> anyhow::Result<Option<api::JobView>> {
    let own = operator.identity().await?.map(|it| format!("{}/", it.principal)).unwrap_or_default();
    let qualified = format!("{own}{name}");
    let Some(job) = operator.job_named(&qualified).await? else { return Ok(None) };
    // An archived job has no definition left to lose.
    let Ok(definition) = operator.job_definition(&qualified, None).await else { return Ok(None) };
    let keys: serde_json::Value = serde_json::from_str(&definition.json)?;
    let lost = ["steps", "after", "on_failure", "on_success"]
        .into_iter()
        .find(|it| keys.get(it).is_some());
    if let Some(key) = lost {
        anyhow::bail!(
            "job {name} comes from a file, and would lose its `{key}`; run that file with --again, \
             choose another --name, or remove the job first"
        );
    }
    Ok(Some(job))
}

pub async fn submit(target: &Target, args: &Args, run: RunSpec) -> anyhow::Result<()> {
    let name = run.name().map_or_else(|| new_name(&run.task.command.argv), Into::into);
    let batch = api::BatchSpec { retries: run.retries, ..Default::default() };
    let mut spec = api::JobSpec {
        name: name.clone(),
        role: args.role.as_ref().map(ToString::to_string).unwrap_or_default(),
        count: run.count,
        indices: run.indices.as_ref().map(allot_jobs::index_ranges).unwrap_or_default(),
        priority: run.priority,
        task: Some(run.task.template.into()),
        constraints: run.constraints.into_iter().map(Into::into).collect(),
        kind: Some(api::job_spec::Kind::Batch(batch)),
        ..Default::default()
    };
    allot_jobs::check(&spec)?;
    let operator = target.operator().await?;
    if let Some(old) = job_to_replace(&operator, &name).await?
        && args.count.is_none()
        && !spec.indices.is_empty()
    {
        spec.count = spec.count.max(old.count);
    }
    // A name that was used before runs again, as it does without --detach.
    let request = api::RunJobRequest {
        spec: Some(spec),
        default_role: login_role().to_string(),
        again: true,
        ..Default::default()
    };
    job::submit(&operator, &request, args.quiet).await?;
    output::line(&name)?;
    if args.quiet {
        return Ok(());
    }
    let view = job::first_view(&operator, &name).await?;
    output::note(crate::failure::escaped(&job::headline(&view)))?;
    output::note(format_args!(
        "See `allot job status {name}` and `allot job logs {name}`. `allot cp {name}:PATH DIR` \
         collects its results."
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_is_named_after_its_script() {
        for (argv, stem) in [
            (&["venv/bin/python3.12", "src/train.py", "a.csv"][..], "train"),
            (&["./my job.sh"], "myjob"),
            (&["sleep", "10"], "sleep"),
            (&["sh", "-c", "x.sh"], "sh"),
            (&["日本語"], "run"),
            (&[], "run"),
        ] {
            let name = new_name(&Vec::from_iter(argv.iter().map(ToString::to_string)));
            assert_eq!(name.rsplit_once('-').unwrap().0, stem);
        }
    }
}
