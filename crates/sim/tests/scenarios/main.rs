//! Whole runs of the simulator, from a scenario's text to its report.

mod input;
mod random;
mod runs;
mod shipped;

use allot_sim::report::{Run, Tenant};
use allot_sim::{Source, simulate};

fn runs_of(source: &Source) -> Vec<Run> {
    source.scenarios().unwrap().iter().map(|it| simulate(it, |_| {}).unwrap()).collect()
}

fn run(text: &str) -> Run {
    runs_of(&Source::parse("FILE", text).unwrap()).remove(0)
}

fn tenant<'a>(run: &'a Run, name: &str) -> &'a Tenant {
    run.tenants.iter().find(|it| it.name == name).unwrap()
}

fn json(run: &Run) -> String {
    serde_json::to_string(run).unwrap()
}

#[track_caller]
fn assert_near(figure: f64, wanted: f64, tolerance: f64) {
    assert!((figure - wanted).abs() <= tolerance, "{figure} is not {wanted}");
}
