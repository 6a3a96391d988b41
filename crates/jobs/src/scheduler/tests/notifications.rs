//! `on_failure` and `on_success`.

use super::batch::array;
use super::pipelines::{hourly, pipeline};
use super::*;

fn told(mut job: api::JobSpec, retries: u32) -> api::JobSpec {
    let webhook = "https://chat.example/hook".to_string();
    job.on_failure = Some(api::JobHook { webhook, retries: Some(retries), ..Default::default() });
    job.on_success.clone_from(&job.on_failure);
    job
}

impl World {
    /// The task of the notification that is being delivered, and its section.
    fn notification(&self) -> Option<(TaskId, &'static str)> {
        let of =
            |id: &TaskId| Some((id.clone(), Trigger::of_key(TaskName::parse(id)?.step)?.key()));
        let mut all: Vec<_> = self.tasks.keys().filter_map(of).collect();
        assert!(all.len() <= 1, "{all:?}");
        all.pop()
    }

    /// Delivers every notification, and returns their sections.
    fn deliver(&mut self) -> Vec<&'static str> {
        let delivered = std::iter::from_fn(|| {
            let (id, section) = self.notification()?;
            self.end(&id, Outcome::Finished);
            Some(section)
        });
        delivered.take(100).collect()
    }
}

#[test]
fn a_failure_is_told_across_failovers_until_its_retries_are_used() {
    let mut world = World::new();
    world.run(told(array("b", 1, 0, None), 2));
    world.finish_all_but(&[0]);
    for _ in 0..3 {
        // A queued task is lost with its leader, and uses no retry.
        world.fail_over(SECOND);
        let (id, section) = world.notification().unwrap();
        assert_eq!((section, world.view("b").pending_notifications), ("on_failure", 1));
        world.end(&id, Outcome::Failed);
        assert_eq!(world.notification(), None);
        // The same end again does not count.
        world.report(&id, TaskState::Ended(Outcome::Failed), None);
        world.pass(60 * SECOND);
    }
    let view = world.view("b");
    assert_eq!((world.notification(), view.state()), (None, JobState::Failed));
    assert!(view.notification_error.ends_with("on_failure failed"), "{view:?}");
    let figures = crate::figures::collect(&world.scheduler.directory)[0].runs;
    assert_eq!((figures.failed_runs, figures.notification_failed), (1, true));

    world.change("b", Change::Restart(Restart {}));
    world.end(&world.waiting()[0], Outcome::Finished);
    assert_eq!(world.deliver(), ["on_success"]);
    assert!(crate::figures::collect(&world.scheduler.directory).is_empty());
}

#[test]
fn notifications_keep_their_order_and_a_stopped_run_is_no_news() {
    let mut world = World::new();
    world.run(told(pipeline(hourly(), &[("only", 1, &[])]), 0));
    for outcome in [Outcome::Failed, Outcome::Finished, Outcome::Failed] {
        world.pass(3600 * SECOND);
        let step = world.waiting().into_iter().find(|it| it.as_str().ends_with(".only"));
        world.end(&step.unwrap(), outcome);
    }
    assert_eq!(world.deliver(), ["on_failure", "on_success", "on_failure"]);
    world.pass(3600 * SECOND);
    world.change("p", Change::Stop(Stop {}));
    world.reap();
    assert!(world.tasks.is_empty());
}

#[test]
fn removing_a_job_ends_its_notification() {
    let mut world = World::new();
    world.run(told(array("b", 1, 0, None), 5));
    world.finish_all_but(&[0]);
    world.change("b", Change::Remove(Remove {}));
    world.reap();
    assert!(world.tasks.is_empty() && world.notes.is_empty());
}

#[test]
fn a_service_tells_of_an_update_a_rollback_and_once_of_a_crash_loop() {
    let web = |command| told(spec("web", 2, command, Kind::Service(Default::default())), 0);
    let mut world = World::new();
    world.run(web("v1"));
    world.live(5);
    world.run(web("v2"));
    world.live(15);
    assert_eq!(world.deliver(), ["on_success"]);

    world.run(web("v3"));
    world.reap();
    world.end(&world.waiting()[0], Outcome::Failed);
    assert_eq!(world.deliver(), ["on_failure"]);
    world.live(15);
    let view = world.view("web");
    assert_eq!((view.state(), view.revision, &*view.last_failure), (JobState::Running, 2, ""));
    assert_eq!(view.revisions[0].summary, "changed command; abandoned");

    let mut delivered = Vec::new();
    for _ in 0..6 {
        world.running().iter().for_each(|id| world.end(id, Outcome::Failed));
        delivered.extend(world.deliver());
        world.live(61);
    }
    assert_eq!(delivered, ["on_failure"]);

    world.change("web", Change::Rollback(Rollback {}));
    let view = world.view("web");
    assert_eq!(view.revisions[1].summary, "changed command; abandoned");
    assert_eq!(
        (view.state(), &*view.revisions[0].summary),
        (JobState::RollingBack, "rolled back to revision 1")
    );
}

#[test]
fn a_success_that_cannot_be_delivered_gives_way_to_a_failure() {
    let mut world = World::new();
    world.run(told(pipeline(hourly(), &[("only", 1, &[])]), 1000));
    for outcome in [Outcome::Finished, Outcome::Failed] {
        world.pass(3600 * SECOND);
        let step = world.waiting().into_iter().find(|it| it.as_str().ends_with(".only"));
        world.end(&step.unwrap(), outcome);
        let (id, section) = world.notification().unwrap();
        assert_eq!(section, "on_success");
        world.end(&id, Outcome::Failed);
    }
    assert_eq!(world.deliver(), ["on_failure"]);
}

#[test]
fn a_scheduled_run_that_never_gets_resources_is_told_once() {
    let mut world = World::new();
    world.run(told(pipeline(hourly(), &[("only", 1, &[])]), 0));
    world.pass(5 * 3600 * SECOND);
    assert_eq!((world.deliver(), world.view("p").skipped_runs), (vec!["on_failure"], 4));
}
