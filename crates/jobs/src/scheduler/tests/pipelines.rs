//! Jobs with steps.

use super::*;

/// Each step is `(name, count, after)`, and its command is its name.
pub(super) fn pipeline(kind: Kind, steps: &[(&str, u64, &[&str])]) -> api::JobSpec {
    let step = |&(name, count, after): &(&str, u64, &[&str])| api::JobStep {
        name: name.into(),
        after: after.iter().map(ToString::to_string).collect(),
        count,
        task: spec("", 1, name, kind.clone()).task,
        ..Default::default()
    };
    api::JobSpec {
        name: "p".into(),
        steps: steps.iter().map(step).collect(),
        kind: Some(kind),
        ..Default::default()
    }
}

const CHAIN: &[(&str, u64, &[&str])] =
    &[("load", 1, &[]), ("train", 3, &["load"]), ("report", 1, &["train"])];

fn batch() -> Kind {
    Kind::Batch(Default::default())
}

pub(super) fn hourly() -> Kind {
    Kind::Cron(api::CronSpec { schedule: "@hourly".into(), ..Default::default() })
}

fn edit(job: &mut api::JobSpec, at: usize, command: &str) {
    job.steps[at].task.as_mut().unwrap().command.as_mut().unwrap().argv = vec![command.into()];
}

impl World {
    /// The tasks that are queued or running, as `STEP.INDEX`.
    fn steps(&self) -> String {
        let name = |id| format!("{}.{}", TaskName::parse(id).unwrap().step, index(id));
        let mut names: Vec<_> = self.tasks.keys().map(name).collect();
        names.sort();
        names.join(" ")
    }

    /// Ends the present tasks. Those with these indices fail.
    pub(super) fn finish_all_but(&mut self, failing: &[u64]) {
        for id in self.ids(|it| !it.is_killed) {
            let fails = failing.contains(&index(&id));
            self.end(&id, if fails { Outcome::Failed } else { Outcome::Finished });
        }
    }

    fn step_states(&self) -> Vec<JobState> {
        crate::parts(&self.view("p").runs[0]).iter().map(|it| it.1.state()).collect()
    }
}

#[test]
fn a_failed_step_blocks_only_those_after_it_and_a_restart_resumes_there() {
    use JobState::{Blocked, Failed, Running, Succeeded, Waiting};
    let mut world = World::new();
    let steps = [CHAIN, &[("aside", 1, &["load"])]].concat();
    assert_eq!(world.run(pipeline(batch(), &steps)).starts, 6);
    assert_eq!(world.step_states(), [Running, Waiting, Waiting, Waiting]);
    world.finish_all_but(&[]);
    assert_eq!(world.steps(), "aside.0 train.0 train.1 train.2");
    world.finish_all_but(&[1]);
    assert_eq!(
        (world.state("p"), world.step_states()),
        (Failed, vec![Succeeded, Failed, Blocked, Succeeded])
    );
    assert_eq!(
        world.view("p").summary,
        "2 of 4 steps succeeded; train: 2 of 3 succeeded, 1 failed"
    );

    world.fail_over(SECOND);
    world.run(pipeline(batch(), &steps));
    assert_eq!((world.state("p"), world.steps()), (Failed, String::new()));
    world.change("p", Change::Restart(Restart {}));
    assert_eq!(world.steps(), "train.1");
    world.finish_all_but(&[]);
    assert_eq!(world.steps(), "report.0");
    world.finish_all_but(&[]);
    assert_eq!((world.state("p"), world.view("p").runs.len()), (Succeeded, 1));
}

#[test]
fn an_edit_runs_its_step_and_the_later_ones_again_and_keeps_the_earlier_ones() {
    let mut world = World::new();
    let mut job = pipeline(batch(), CHAIN);
    world.run(job.clone());
    (0..3).for_each(|_| world.finish_all_but(&[]));
    edit(&mut job, 1, "train better");
    let plan = world.run(job);
    assert_eq!((plan.starts, &*plan.differences[0].key), (4, "steps.train.command"));
    assert_eq!(world.steps(), "train.0 train.1 train.2");
    world.finish_all_but(&[]);
    assert_eq!(world.steps(), "report.0");
}

#[test]
fn a_scheduled_run_resumes_from_its_failed_step_also_after_later_runs() {
    let mut world = World::new();
    world.run(pipeline(hourly(), CHAIN));
    world.pass(3600 * SECOND);
    world.finish_all_but(&[]);
    world.finish_all_but(&[2]);
    assert_eq!(world.state("p"), JobState::Failing);
    world.change("p", Change::Restart(Restart {}));
    assert_eq!(world.steps(), "train.2");
    world.finish_all_but(&[2]);

    world.pass(3600 * SECOND);
    assert_eq!(world.steps(), "load.0");
    (0..3).for_each(|_| world.finish_all_but(&[]));
    assert_eq!(world.state("p"), JobState::Scheduled);
    world.fail_over(SECOND);
    world.change("p", Change::ResumeRun(1));
    assert_eq!(world.steps(), "train.2");
    (0..2).for_each(|_| world.finish_all_but(&[]));
    let states: Vec<_> = world.view("p").runs.iter().map(|it| (it.number, it.state())).collect();
    assert_eq!(states, [(2, JobState::Succeeded), (1, JobState::Succeeded)]);
}

/// Keeps its own account of what each result was computed from: a task's result is its command
/// together with the results that the steps before it had when it started.
#[test]
fn whatever_happens_a_success_means_that_every_step_used_the_final_results_before_it() {
    const STEPS: &[(&str, u64, &[&str])] =
        &[("a", 1, &[]), ("b", 2, &["a"]), ("c", 1, &["a"]), ("d", 1, &["b", "c"])];
    type Results = BTreeMap<(String, u64), String>;
    let inputs = |results: &Results, step: &str| {
        let after = STEPS.iter().find(|it| it.0 == step).unwrap().2;
        format!("{:?}", Vec::from_iter(results.iter().filter(|it| after.contains(&&*it.0.0))))
    };
    for seed in 0..150 {
        let (mut random, mut world) = (fastrand::Rng::with_seed(seed), World::new());
        let mut job = pipeline(batch(), STEPS);
        world.run(job.clone());
        let (mut results, mut read) = (Results::new(), BTreeMap::new());
        for turn in 0..5000 {
            let is_calm = turn > 60;
            match (random.u8(..16), random.choice(world.running())) {
                (0, _) => world.fail_over(SECOND),
                (1, _) if !is_calm => {
                    // Only steps of one index, since an edit may leave a step with mixed revisions.
                    let at = random.choice([0, 2, 3]).unwrap();
                    edit(&mut job, at, &format!("{} {turn}", STEPS[at].0));
                    world.run(job.clone());
                }
                (2, _) if !is_calm => world.change("p", Change::Stop(Stop {})),
                (3, _) if world.state("p") != JobState::Succeeded => {
                    world.change("p", Change::Restart(Restart {}));
                }
                (4, Some(id)) => world.end(&id, Outcome::Failed),
                (5..=9, Some(id)) => {
                    let step = TaskName::parse(&id).unwrap().step.to_string();
                    let result = format!("{} of {}", world.tasks[&id].command, read[&id]);
                    results.insert((step, index(&id)), result);
                    world.end(&id, Outcome::Finished);
                    if random.u8(..4) == 0 {
                        // The next master hears of the same end again.
                        world.fail_over(SECOND);
                        world.handle(Input::Inherited(id.clone(), None));
                        world.report(&id, TaskState::Ended(Outcome::Finished), None);
                    }
                }
                (10, _) => world.pass(30 * SECOND),
                _ => {
                    world.reap();
                    for id in world.waiting() {
                        read.insert(
                            id.clone(),
                            inputs(&results, TaskName::parse(&id).unwrap().step),
                        );
                        world.start(&id);
                    }
                }
            }
            if is_calm && world.state("p") == JobState::Succeeded {
                break;
            }
        }
        assert_eq!((world.state("p"), results.len()), (JobState::Succeeded, 5), "seed {seed}");
        for ((step, _), result) in &results {
            let task = job.steps.iter().find(|it| it.name == *step).unwrap().task.clone().unwrap();
            let command = &task.command.unwrap().argv[0];
            assert_eq!(*result, format!("{command} of {}", inputs(&results, step)), "seed {seed}");
        }
    }
}
