//! `allot sim`: builds a scenario from the flags, runs it, and prints or writes the report.

use std::path::PathBuf;

use allot_sim::report::{self, Report, Run, tables};
use allot_sim::scenario::shipped;
use allot_sim::{Scenario, Source};
use anyhow::Context;
use indicatif::{ProgressBar, ProgressStyle};

use super::output;
use crate::failure::escaped;

const EXAMPLES: &str = "\
Examples:
  allot sim --list
  allot sim hoarding --html report.html
  allot sim hoarding --sweep offer_hold=100ms,1s,10s
  allot sim starvation --print > mine.toml
  allot sim --trace jobs.csv --agents 20 --agent-resources 'cpus:16;mem:64GiB' --json";

/// Replay a workload through the master's own code on virtual time, with no cluster
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A TOML file, or the name of a built-in scenario
    #[arg(required_unless_present_any = ["trace", "list"])]
    scenario: Option<PathBuf>,
    /// A recorded workload: CSV, Slurm's sacct --parsable2, SWF, Alibaba's pods or Cook's JSON
    #[arg(long, value_name = "FILE")]
    trace: Option<String>,
    /// csv, alibaba, cook, swf or sacct [default: detected from the content]
    #[arg(long, value_name = "FORMAT")]
    trace_format: Option<String>,
    /// Submit all of the trace at the start
    #[arg(long, conflicts_with = "speedup")]
    at_once: bool,
    /// Let the trace's tasks arrive this many times as fast; their durations stay
    #[arg(long, value_name = "FACTOR")]
    speedup: Option<String>,
    /// How many agents have --agent-resources [default: 1]
    #[arg(long, value_name = "N", requires = "agent_resources", allow_hyphen_values = true)]
    agents: Option<String>,
    /// What each of those agents has, such as 'cpus:16;mem:64GiB'
    #[arg(long, value_name = "RESOURCES")]
    agent_resources: Option<String>,
    /// A list of agents: CSV as `allot trace export` writes it, Alibaba's nodes or Cook's hosts
    #[arg(long, value_name = "FILE")]
    agents_file: Option<String>,
    /// Replace a value, such as offer_hold=1s or frameworks.web.rate=5
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Run once for each value, and compare
    #[arg(long, value_name = "KEY=A,B,...")]
    sweep: Vec<String>,
    /// Run only this one of the scenario's variants
    #[arg(long, value_name = "NAME")]
    variant: Option<String>,
    /// The same seed gives the same report [default: the scenario's, or 1]
    #[arg(long, value_name = "NUMBER", allow_hyphen_values = true)]
    seed: Option<String>,
    /// Also write the report as one page with plots
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    format: output::Format,
    /// List the built-in scenarios
    #[arg(long, conflicts_with_all = ["scenario", "trace", "json"])]
    list: bool,
    /// Print a built-in scenario, as a starting point for your own
    #[arg(long, requires = "scenario")]
    #[arg(conflicts_with_all = ["json", "html", "set", "sweep", "variant", "seed", "trace"])]
    print: bool,
}

impl Args {
    fn source(&self) -> anyhow::Result<Source> {
        let mut source =
            self.scenario.as_deref().map(Source::open).transpose()?.unwrap_or_default();
        if let Some(variant) = &self.variant {
            source.choose(variant)?;
        }
        let at_once = self.at_once.then(|| "true".to_string());
        for (flag, key, value) in [
            ("--trace", ["trace", "", "file"], &self.trace),
            ("--trace-format", ["trace", "", "format"], &self.trace_format),
            ("--at-once", ["trace", "", "at_once"], &at_once),
            ("--speedup", ["trace", "", "speedup"], &self.speedup),
            ("--agents-file", ["trace", "", "agents_file"], &self.agents_file),
            ("--agents", ["agents", "agent", "count"], &self.agents),
            ("--agent-resources", ["agents", "agent", "resources"], &self.agent_resources),
            ("--seed", ["", "", "seed"], &self.seed),
        ] {
            value.iter().for_each(|value| source.put(flag, key, value));
        }
        self.set.iter().try_for_each(|it| source.set(it))?;
        self.sweep.iter().try_for_each(|it| source.sweep(it))?;
        Ok(source)
    }

    fn title(&self) -> String {
        let path = self.scenario.clone().or(self.trace.clone().map(PathBuf::from));
        path.unwrap_or_default().file_name().unwrap_or_default().display().to_string()
    }
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    if args.list {
        return output::table(
            shipped::ALL.map(|(name, text)| [name.into(), shipped::description(text)]),
        );
    } else if args.print {
        let name = args.title();
        let text = shipped::text(&name)
            .with_context(|| format!("no shipped scenario is named {name:?}; see --list"))?;
        return output::line(text.trim_end());
    }
    let scenarios = args.source()?.scenarios()?;
    // Open the report now, so that a wrong path fails before a long run.
    let unwritable = |path: &PathBuf| format!("cannot write {}", path.display());
    if let Some(path) = &args.html {
        let is_input = |input: PathBuf| {
            input.canonicalize().is_ok_and(|it| path.canonicalize().is_ok_and(|own| own == it))
        };
        let inputs = scenarios.iter().flat_map(|it| &it.inputs).cloned();
        anyhow::ensure!(
            !inputs.chain(args.scenario.clone()).any(is_input),
            "--html would overwrite the input {}",
            path.display()
        );
        std::fs::File::options()
            .create(true)
            .append(true)
            .open(path)
            .with_context(|| unwritable(path))?;
    }
    let runs = scenarios.iter().map(simulate).collect::<anyhow::Result<Vec<_>>>()?;
    if let Some(path) = &args.html {
        std::fs::write(path, report::page(&args.title(), &runs))
            .with_context(|| unwritable(path))?;
    }
    match runs.split_first() {
        Some((first, compared)) if args.format.json => output::json(&Report { first, compared }),
        _ => show(&runs),
    }
}

fn simulate(scenario: &Scenario) -> anyhow::Result<Run> {
    const STEPS: u64 = 1000;
    let style = ProgressStyle::with_template("{msg} [{wide_bar}] {percent}%, {eta} left")?;
    let bar = ProgressBar::new(STEPS)
        .with_style(style.progress_chars("=> "))
        .with_message(escaped(&scenario.name));
    let run = allot_sim::simulate(scenario, |done| {
        // A short run is over before a bar would help.
        if bar.elapsed().as_millis() > 300 {
            bar.set_position((done * STEPS as f64) as u64);
        }
    });
    bar.finish_and_clear();
    run.context("the master refuses this scenario")
}

fn show(runs: &[Run]) -> anyhow::Result<()> {
    let description = runs.first().map(|run| &run.description).filter(|it| !it.is_empty());
    let mut parts: Vec<_> = description.into_iter().map(|it| escaped(it)).collect();
    for table in tables::tables(runs) {
        parts.push(
            format!("{}\n{}", table.title, super::table::aligned(table.rows)).trim_start().into(),
        );
    }
    let notes = tables::notes(runs).into_iter().map(|note| format!("note: {}", escaped(note)));
    parts.extend(Some(notes.collect::<Vec<_>>().join("\n")).filter(|it| !it.is_empty()));
    output::line(parts.join("\n\n"))
}
