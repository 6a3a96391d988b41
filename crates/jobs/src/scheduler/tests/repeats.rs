//! `again` and `indices`.

use super::batch::array;
use super::*;

fn only(indices: &[u64]) -> api::JobSpec {
    let indices = indices.iter().map(|&it| api::IndexRange { first: it, last: it }).collect();
    api::JobSpec { indices, ..array("b", 6, 0, None) }
}

impl World {
    fn again(&mut self, spec: api::JobSpec) -> Result<(), String> {
        self.request(api::RunJobRequest { spec: Some(spec), again: true, ..Default::default() })
            .map(drop)
    }

    fn queued(&self) -> Vec<u64> {
        self.waiting().iter().map(index).collect()
    }
}

#[test]
fn again_starts_a_new_run_unless_one_has_begun_and_not_ended() {
    let mut world = World::new();
    world.again(only(&[])).unwrap();
    // Nothing has run, so this only edits the waiting run.
    world.again(api::JobSpec { priority: 1, ..only(&[]) }).unwrap();
    world.start(&world.waiting()[0]);
    assert!(world.again(only(&[])).unwrap_err().contains("has not ended"));
    world.finish_all_but(&[2]);
    world.again(only(&[])).unwrap();
    assert_eq!((world.queued().len(), world.view("b").runs.len()), (6, 2));
}

#[test]
fn again_with_indices_repeats_those_within_the_run() {
    let mut world = World::new();
    world.run(only(&[]));
    world.finish_all_but(&[2, 3]);
    let mut mended = only(&[2, 4]);
    mended.task = spec("b", 1, "mended", Kind::Batch(Default::default())).task;
    world.again(mended).unwrap();
    world.fail_over(SECOND);
    assert_eq!(world.queued(), [2, 4]);
    world.finish_all_but(&[]);
    let view = world.view("b");
    assert_eq!((view.state(), view.runs.len()), (JobState::Failed, 1));
    assert_eq!(view.summary, "5 of 6 succeeded (3 with the work of an earlier revision), 1 failed");
}

#[test]
fn chosen_indices_run_if_they_have_not_succeeded_and_other_failures_stay() {
    let mut world = World::new();
    world.run(only(&[]));
    world.finish_all_but(&[2, 4, 5]);
    assert_eq!(world.run(only(&[1, 2, 4])).starts, 2);
    assert_eq!(world.queued(), [2, 4]);
    world.finish_all_but(&[]);
    assert_eq!(world.view("b").summary, "5 of 6 succeeded, 1 failed");
}

#[test]
fn leaving_an_index_out_stops_no_launched_task_and_its_success_counts() {
    let mut world = World::new();
    world.run(only(&[]));
    let first = world.waiting()[0].clone();
    world.start(&first);
    world.run(only(&[3]));
    assert_eq!((world.running(), world.queued()), (vec![first.clone()], vec![3]));
    world.end(&world.waiting()[0], Outcome::Finished);
    world.end(&first, Outcome::Finished);
    world.fail_over(SECOND);
    assert_eq!(world.view("b").summary, "2 of 2 succeeded, 4 left out");
    world.run(only(&[]));
    assert_eq!(world.queued(), [1, 2, 4, 5]);
}
