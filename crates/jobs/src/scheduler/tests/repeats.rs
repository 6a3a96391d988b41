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
fn again_starts_a_new_run_unless_one_is_going() {
    let mut world = World::new();
    world.again(only(&[])).unwrap();
    assert!(world.again(only(&[])).unwrap_err().contains("is still running"));
    world.finish_all_but(&[2]);
    world.again(only(&[2, 4])).unwrap();
    world.fail_over(SECOND);
    assert_eq!(world.queued(), [2, 4]);
    world.finish_all_but(&[]);
    let view = world.view("b");
    assert_eq!((view.state(), &*view.summary), (JobState::Succeeded, "2 of 2 succeeded"));
    let runs: Vec<_> =
        view.runs.iter().map(|it| (it.count, it.left_out_count, it.failed_count)).collect();
    assert_eq!(runs, [(2, 4, 0), (6, 0, 1)]);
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
    assert_eq!(world.view("b").summary, "2 of 2 succeeded");
    world.run(only(&[]));
    assert_eq!(world.queued(), [1, 2, 4, 5]);
}
